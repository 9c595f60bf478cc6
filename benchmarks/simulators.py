"""Simulators that other people wrote, and a simple rule for each.

The glue only adapts an interface. Spaces, observations, actions and rewards are the simulator's.
`benchmarks/simulators.txt` lists the packages.
"""

from pathlib import Path

import gymnasium
import numpy as np

# For the retailer, the distributor and the factory. They come from a search in steps of 5.
LEVELS = np.array([120, 215, 230])


def base_stock(obs):
    """Each stage orders up to a level of its own and its customers' stock."""
    _, backlog, retailer, distributor, factory = obs[:5]
    on_the_way = obs[5:9].sum(), obs[9:13].sum()
    echelons = np.cumsum([retailer + on_the_way[0] - backlog, distributor + on_the_way[1], factory])
    return np.maximum(LEVELS - echelons, 0)


class JobShop(gymnasium.Env):
    """JSSEnv on Taillard's instances, one of `instances` for each episode.

    Its `reset` takes no seed and gives no info. The last `info` here has the makespan.
    """

    def __init__(self, instances=(1, 2, 3, 4, 5, 6, 7)):
        from JSSEnv.envs import jss_env

        folder = Path(jss_env.__file__).with_name("instances")
        self.shops = [jss_env.JssEnv({"instance_path": folder / f"ta{n:02}"}) for n in instances]
        self.observation_space = self.shops[0].observation_space
        self.action_space = self.shops[0].action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shop = self.shops[self.np_random.integers(len(self.shops))]
        return self.shop.reset(), {}

    def step(self, action):
        obs, reward, done, _, _ = self.shop.step(action)
        return obs, reward, done, False, {"makespan": self.shop.current_time_step} if done else {}


def first_in_first_out(obs, mask):
    """The job that has waited longest since its last operation."""
    return int(np.where(mask[:-1], obs["real_obs"][:, 5], -np.inf).argmax())


def least_work_done(obs, mask):
    """What the observation allows of "most work remaining", as it has no job's whole length."""
    return int(np.where(mask[:-1], obs["real_obs"][:, 3], np.inf).argmin())


class Insulin(gymnasium.Env):
    """simglucose's basal dose for one patient, over eight hours.

    Its own Gymnasium class ignores seeds, and replays one day for ever. This one draws a day for
    each episode, as its class for the old `gym` does. The last `info` says if the patient lives.
    """

    def __init__(self, patient="adult#001", steps=160):
        from simglucose.envs import T1DSimEnv

        self.simulator, self.steps = T1DSimEnv(patient_name=patient), steps
        self.observation_space = gymnasium.spaces.Box(0, 1000, (1,))
        self.action_space = gymnasium.spaces.Box(0, self.simulator.max_basal, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.simulator.np_random, self.time = np.random.RandomState(self.np_random.bit_generator), 0
        return np.float32([self.simulator.reset().CGM]), {}

    def step(self, action):
        obs, reward, died, _ = self.simulator.step(float(action[0]))
        self.time += 1
        return np.float32([obs.CGM]), reward, died, self.time == self.steps, {"alive": not died}


def constant_dose(obs):
    """The basal rate that holds this patient steady without meals."""
    return [0.0211]


def battery():
    """A building with solar panels and a battery, for a week that begins at any hour of a year."""
    from building_energy_storage_simulation import BuildingSimulation, Environment

    return Environment(BuildingSimulation(), max_timesteps=168, randomize_start_time_step=True)


def self_consumption(obs):
    """Stores the sun's surplus, and covers the load from the battery. Full power is 20 kW."""
    load, solar = obs[1], obs[5]
    return [np.clip((solar - load) / 20, -1, 1)]


def motor():
    """Current control of a DC motor, for 200 cycles. Only too much current ends it sooner."""
    import gym_electric_motor

    env = gym_electric_motor.make("Cont-CC-PermExDc-v0", visualization=(), disable_env_checker=True)
    return gymnasium.wrappers.TimeLimit(env, 200)


def deadbeat(obs):
    """The voltage that would reach the reference in one cycle, by the motor's own parameters."""
    (omega, _, current, _, _), (reference,) = obs
    resistance, inductance, flux, cycle = 16e-3, 19e-6, 0.165, 1e-4
    amperes, gap = 210 * current, 210 * (reference - current)
    volts = flux * 400 * omega + resistance * (amperes + gap / 2) + inductance * gap / cycle
    return [np.clip(volts / 60, -1, 1)]


def strongest_cell(obs):
    """Each of five users connects to the strongest of three cells, and then drops the others."""
    actions = []
    for user in obs.reshape(5, 7):
        connected, best = user[:3] > 0, user[3:6].argmax()
        others = [cell for cell in np.flatnonzero(connected) if cell != best]
        actions.append(1 + best if not connected[best] else 1 + others[0] if others else 0)
    return actions
