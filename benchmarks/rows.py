"""What Rollick must learn, and within how many steps."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import yaml

from benchmarks.teachers import Demos, Teacher, brake


@dataclass(frozen=True)
class Row:
    """A `control` must stay under `target`, and a row that `settles` must end at exactly that.

    `quick` rows, which cover every algorithm, are `--quick`. A `normalised` score is 0 for random
    play and 1 for the teacher of `demos`. With `unbeaten`, it is the share of 1,000 games against
    random play that are not lost. Against an `opponent` it is the share that are won. Returns are
    divided by `unit`, and `metric` is what stands for them. With a `rival`, the policy must also
    lead that script by two standard errors on the same episodes, played with `rival_settings`.
    With `cases`, which are settings, the score is the share of them in which the policy's return is
    above that of all `rules`. A row is left out unless the package that it `needs` is installed.
    A row that is `reported` shows how the defaults do on a further task, and cannot fail.
    """

    algo: str
    env: str
    target: float
    steps: int
    settings: dict = field(default_factory=dict)
    control: bool = False
    quick: bool = False
    settles: bool = False
    demos: Demos | None = None
    normalised: bool = False
    unbeaten: bool = False
    unit: float = 1.0
    metric: str = "return_mean"
    episodes: int = 100
    opponent: str | None = None
    rival: str | None = None
    rival_settings: dict = field(default_factory=dict)
    cases: tuple[dict, ...] = ()
    rules: tuple[str, ...] = ()
    needs: str | None = None
    reported: bool = False


CARTPOLE = "CartPole-v1"
TAXI = "benchmarks/tasks.py:strict_taxi"
REPEAT = "popgym:popgym-RepeatPreviousEasy-v0"
LONG_REPEAT = "popgym:popgym-RepeatPreviousMedium-v0"
VAULT = "examples/vault.py:Vault"
LOCK = yaml.safe_load((Path(__file__).parent.parent / "examples/lock.yaml").read_text())
PREDICTING = "examples/next_observation.py:NextObservation"
GRU = {"model.memory": "gru"}
ATTENTION = {"model.memory": "attention"}
ALONE = {"workers": 0}
TWO = {"workers": 2}
DOORS_ONLY = {"env_args.pixels": False, "env_args.dial": False}
TWO_STEP = "examples/two_step.py:TwoStep"
RANDOM_PLAY = {"epsilon_end": 1, "n_step": 1}
FORAGING = "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3"
DUNGEON, ESCAPED = "examples/dungeon.py:Dungeon", "info_escaped"
SKIRMISH, CHARGE = "examples/skirmish.py:Skirmish", "examples/skirmish.py:charge"
SPARRING = ALONE | {"self_play": True, "opponents": [CHARGE], "eval.episodes": 20}
SPARSE = "benchmarks/tasks.py:hurried_car"
WIDE = "benchmarks/tasks.py:wide_pendulum"
SPARSE_SOLVED, SPARSE_STEPS = 90, 200_000
PENDULUM = Teacher("pendulum", "sac", "Pendulum-v1", 15_000)
LANDER = Teacher("lander", "ppo", "LunarLander-v3", 1_000_000)
LOCKSMITH = Teacher("vault", "ppo", VAULT, 150_000, GRU)
DRIVER = Teacher("sparse", "ppo", SPARSE, 100_000, {"rewards.rnd": {}})
SWINGS = Demos(PENDULUM, 20, "rewards.gail.demos")
HANGING = Demos(PENDULUM, 20, "rewards.gail.demos", script=brake)


def mixed(teacher, half_trained, episodes):
    other = replace(teacher, name=f"{teacher.name}-half", steps=half_trained)
    return Demos(teacher, episodes, "data", others=(other,))


SWINGING = mixed(PENDULUM, 3000, 150)
BALANCING = mixed(Teacher("cartpole", "ppo", CARTPOLE, 30_000), 2000, 150)
HOPPING = mixed(Teacher("hopper", "ppo", "Hopper-v5", 200_000), 50_000, 300)
BITS, SUCCESS = "examples/bits.py:Bits", "info_is_success"
MAZE = "gymnasium_robotics:PointMaze_UMaze-v3"
MINATAR = "minatar.gym:BaseEnv"
SPEED_LIMIT, STRAIN = "benchmarks/tasks.py:SpeedLimit", "examples/strain.py:Strain"
REAL = "benchmarks/simulators.py:{}".format
INVENTORY = "gym_invmgmt:GymInvMgmt/Serial-v0"
CELLS = "mobile_env:mobile-small-central-v0"
STOCK_OUTS = "benchmarks/tasks.py:StockOuts"
NO_REWARD = {"rewards.env.weight": 0}


def sparse(settings=None, **more):
    return Row("ppo", SPARSE, SPARSE_SOLVED, SPARSE_STEPS, ALONE | (settings or {}), **more)


def rescaled(algo, task, target, steps, reward, **env_args):
    env = f"benchmarks/tasks.py:rescaled_{task}"
    settings = ALONE | {"env_args": {"reward": reward, **env_args}}
    return Row(algo, env, target, steps, settings, unit=reward)


def imitation(algo, demos, steps, settings=None, control=False, quick=False):
    more = {"control": control, "quick": quick, "demos": demos, "normalised": True}
    target = 0.2 if control else 0.9
    return Row(algo, demos.teacher.env, target, steps, ALONE | (settings or {}), **more)


def smax(algo, name, steps, more=None):
    env, settings = "benchmarks/tasks.py:smax", {"env_args.name": name} | (more or {})
    return Row(algo, env, 0.9, steps, settings, metric="info_won", needs="jaxmarl")


def real(env, rule, steps, needs, target=-math.inf, **more):
    """With no `target`, it must only lead the `rule`."""
    return Row("ppo", env, target, steps, rival=REAL(rule), needs=needs, **more)


reported = partial(real, reported=True)


def limited(algo, env, target, steps, limits, **more):
    return Row(algo, env, target, steps, ALONE | {"constraints": limits}, **more)


def minatar(game):
    return {"env_args": {"game": game, "use_minimal_action_set": True}}


def example(name):
    return yaml.safe_load(Path(f"examples/{name}.yaml").read_text())


def from_example(name, target, **more):
    settings = example(name)
    return Row(settings["algo"], settings["env"], target, settings["steps"], settings, **more)


ROWS = {
    "ppo-cartpole": Row("ppo", CARTPOLE, 475, 200_000, quick=True),
    "appo-cartpole": Row("appo", CARTPOLE, 475, 1_000_000, TWO, quick=True),
    "impala-cartpole": Row("impala", CARTPOLE, 475, 1_000_000, TWO, quick=True),
    "a2c-cartpole": Row("a2c", CARTPOLE, 475, 1_000_000, quick=True),
    "own-pendulum": Row("examples/own_algorithm.py:DDPG", "Pendulum-v1", -200, 30_000),
    "grpo-cartpole": Row("examples/grpo.py:GRPO", CARTPOLE, 475, 1_000_000),
    "ppo-next-observation": Row("ppo", CARTPOLE, 475, 200_000, GRU | {"losses": [PREDICTING]}),
    "a3c-cartpole": Row("a3c", CARTPOLE, 475, 1_000_000, TWO, quick=True),
    "ppo-acrobot": Row("ppo", "Acrobot-v1", -100, 500_000),
    "ppo-pendulum": Row("ppo", "Pendulum-v1", -250, 1_000_000),
    "ppo-lunarlander": Row("ppo", "LunarLander-v3", 200, 3_000_000),
    "ppo-taxi": Row("ppo", TAXI, 7, 500_000),
    "ppo-repeat": Row("ppo", REPEAT, 0.9, 1_000_000, GRU),
    "ppo-repeat-control": Row("ppo", REPEAT, 0, 1_000_000, control=True),
    "ppo-long-repeat": Row("ppo", LONG_REPEAT, 0.8, 300_000, ATTENTION),
    "ppo-long-repeat-control": Row("ppo", LONG_REPEAT, 0, 300_000, GRU, control=True),
    "ppo-doorkey": Row("ppo", "minigrid:MiniGrid-DoorKey-5x5-v0", 0.9, 300_000),
    "ppo-vault": Row("ppo", VAULT, 0.9, 300_000, GRU, quick=True),
    "appo-vault": Row("appo", VAULT, 0.9, 300_000, GRU),
    "impala-vault": Row("impala", VAULT, 0.9, 300_000, GRU),
    "a3c-vault": Row("a3c", VAULT, 0.9, 300_000, GRU),
    "ppo-tictactoe": from_example("tictactoe", 0.981, unbeaten=True),
    "ppo-connect-four": from_example(
        "connect_four", 0.7, opponent="examples/connect_four.py:win_or_block"
    ),
    "ppo-tours": from_example(
        "tours",
        -4.3,
        episodes=1000,
        rival="examples/tours.py:nearest_neighbour",
        rival_settings={"env_args.points": 30},
    ),
    "ppo-dispatch": from_example(
        "dispatch", -20, episodes=1000, rival="examples/dispatch.py:apparent_cost"
    ),
    "dqn-cartpole": Row("dqn", CARTPOLE, 475, 300_000, quick=True),
    "apex-cartpole": Row("apex", CARTPOLE, 475, 300_000, quick=True),
    "dqn-taxi": Row("dqn", TAXI, 7, 500_000),
    "dqn-mountaincar": Row("dqn", "MountainCar-v0", -120, 300_000, example("mountaincar")),
    "r2d2-repeat": Row("r2d2", REPEAT, 0.8, 2_000_000),
    "sac-pendulum": Row("sac", "Pendulum-v1", -200, 30_000, quick=True),
    "sac-cartpole": Row("sac", CARTPOLE, 450, 150_000),
    "sac-vault": Row("sac", VAULT, 0.9, 100_000, GRU | {"env_args.pixels": False}),
    "td3-pendulum": Row("td3", "Pendulum-v1", -200, 30_000, quick=True),
    "xqc-pendulum": Row("xqc", "Pendulum-v1", -200, 30_000, quick=True),
    "pqn-cartpole": Row("pqn", CARTPOLE, 475, 1_000_000, quick=True),
    "pqn-breakout": Row("pqn", MINATAR, 20, 5_000_000, minatar("breakout")),
    "pqn-invaders": Row("pqn", MINATAR, 90, 5_000_000, minatar("space_invaders")),
    "rainbow-cartpole": Row("rainbow", CARTPOLE, 475, 300_000, quick=True),
    "dqn-bits-her": Row("dqn", BITS, 0.9, 300_000, {"her": True}, metric=SUCCESS),
    "dqn-bits-control": Row("dqn", BITS, 0.05, 300_000, control=True, metric=SUCCESS),
    "sac-maze-her": Row(
        "sac",
        MAZE,
        0.9,
        200_000,
        {"her": True, "env_args.continuing_task": False},
        metric="info_success",
    ),
    "r2d2-vault": Row("r2d2", VAULT, 0.9, 100_000, DOORS_ONLY, quick=True),
    "iql-vault": Row("iql", VAULT, 0.9, 100_000, DOORS_ONLY, quick=True),
    "qmix-two-step": Row("qmix", TWO_STEP, 8, 20_000, RANDOM_PLAY, quick=True, settles=True),
    "vdn-two-step": Row("vdn", TWO_STEP, 7, 20_000, RANDOM_PLAY, quick=True, settles=True),
    "qmix-foraging": Row("qmix", FORAGING, 0.45, 5_000_000),
    "mappo-foraging": Row("mappo", FORAGING, 0.45, 5_000_000),
    "mappo-spread": Row("mappo", "mpe2.simple_spread_v4:parallel_env", -20, 2_000_000, quick=True),
    "poca-dungeon": Row("poca", DUNGEON, 0.95, 200_000, ALONE, quick=True, metric=ESCAPED),
    "ppo-dungeon-control": Row("ppo", DUNGEON, 0.5, 200_000, ALONE, control=True, metric=ESCAPED),
    "poca-skirmish": Row("poca", SKIRMISH, 0.55, 500_000, SPARRING, opponent=CHARGE),
    "qmix-smax-3m": smax("qmix", "3m", 3_000_000),
    "mappo-smax-3m": smax("mappo", "3m", 5_000_000),
    "qmix-smax-2s3z": smax("qmix", "2s3z", 1_500_000, ALONE | {"threads": 1}),
    "mappo-smax-2s3z": smax("mappo", "2s3z", 3_000_000, ALONE | {"threads": 1}),
    "nashpg-cartpole": Row("nashpg", CARTPOLE, 475, 500_000, quick=True),
    "impala-recall": Row(
        "impala", "benchmarks/tasks.py:Recall", 1, 1_000_000, GRU | TWO, settles=True
    ),
    "ppo-tiny-rewards": rescaled("ppo", "cartpole", 475, 200_000, 1e-8),
    "dqn-huge-rewards": rescaled("dqn", "cartpole", 475, 300_000, 1e8),
    "sac-tiny-rewards": rescaled("sac", "pendulum", -200, 30_000, 1e-8),
    "dqn-constant-entry": rescaled("dqn", "cartpole", 475, 300_000, 1, constant=101325),
    "ppo-sparse-curiosity": sparse({"rewards.curiosity": {}}),
    "ppo-sparse-rnd": sparse({"rewards.rnd": {}}),
    "ppo-sparse-cloning": sparse(demos=Demos(DRIVER, 10)),
    "ppo-sparse-control": sparse(control=True),
    "ppo-gail": imitation("ppo", SWINGS, 1_000_000, NO_REWARD),
    "ppo-vail": imitation("ppo", SWINGS, 1_000_000, NO_REWARD | {"rewards.gail.vail": True}),
    "ppo-gail-control": imitation("ppo", HANGING, 1_000_000, NO_REWARD, control=True),
    "sac-gail": imitation("sac", SWINGS, 30_000, NO_REWARD),
    "sac-gail-control": imitation("sac", HANGING, 30_000, NO_REWARD, control=True),
    "bc-pendulum": imitation("bc", Demos(PENDULUM, 50), 40_000),
    "bc-pendulum-control": imitation(
        "bc", Demos(PENDULUM, 50, shuffled=True), 40_000, control=True
    ),
    "bc-lunarlander": imitation("bc", Demos(LANDER, 50), 40_000),
    "bc-lunarlander-control": imitation(
        "bc", Demos(LANDER, 50, shuffled=True), 40_000, control=True
    ),
    "bc-vault": imitation("bc", Demos(LOCKSMITH, 200), 40_000, GRU, quick=True),
    "offline_iql-pendulum": imitation("offline_iql", SWINGING, 20_000, quick=True),
    "cql-cartpole": imitation("cql", BALANCING, 20_000, quick=True),
    "ppo-inventory": real(INVENTORY, "base_stock", 300_000, "gym_invmgmt", 900),
    "ppo-job-shop": Row(
        "ppo",
        REAL("JobShop"),
        1,
        100_000,
        settles=True,  # the instances are fixed, so a lucky tenth must not count
        cases=tuple({"env_args.instances": [number]} for number in (8, 9, 10)),
        rules=(REAL("first_in_first_out"), REAL("least_work_done")),
        needs="JSSEnv",
    ),
    "ppo-insulin": real(
        REAL("Insulin"), "constant_dose", 100_000, "simglucose", 1, metric="info_alive", episodes=20
    ),
    "ppo-battery": reported(
        REAL("battery"), "self_consumption", 500_000, "building_energy_storage_simulation"
    ),
    "ppo-motor": reported(REAL("motor"), "deadbeat", 100_000, "gym_electric_motor", episodes=20),
    "ppo-cells": reported(CELLS, "strongest_cell", 30_000, "mobile_env", episodes=10),
    "ppo-wide-bounds": Row("ppo", WIDE, -250, 1_000_000),
    "sac-wide-bounds": Row("sac", WIDE, -200, 30_000),
    "ppo-speed-limit": limited("ppo", SPEED_LIMIT, 2500, 2_000_000, {"cost": 25}, episodes=20),
    "sac-strain": limited("sac", STRAIN, -250, 20_000, {"strain": 10}, episodes=40),
    "ppo-stock-outs": limited(  # 1% of 30 periods
        "ppo", STOCK_OUTS, 850, 300_000, {"stockout": 0.3}, episodes=500, needs="gym_invmgmt"
    ),
    "ppo-lock-curriculum": Row("ppo", LOCK["env"], 1, 200_000, {"curriculum": LOCK["curriculum"]}),
    "ppo-lock-control": Row("ppo", LOCK["env"], 1, 200_000, control=True),
}
