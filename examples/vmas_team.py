"""VMAS, a batched simulator of teams, as a Gymnasium vector environment. It needs `vmas`.

rollick train mappo examples/vmas_team.py:Vmas --steps 500000
"""

import gymnasium
import torch
import vmas
from gymnasium.vector import AutoresetMode


class Vmas(gymnasium.vector.VectorEnv):
    """Tuples of spaces, and a list of rewards, have one entry for each agent."""

    def __init__(self, num_envs, scenario="navigation", device="cpu", **options):
        options = {"max_steps": 100, "terminated_truncated": True} | options
        self.world = vmas.make_env(scenario, num_envs, device, **options)
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space = as_gymnasium(self.world.observation_space)
        self.single_action_space = as_gymnasium(self.world.action_space)

    def reset(self, *, seed=None, options=None):
        if not options or options["reset_mask"].all():
            return self.world.reset(seed=seed), {}
        for index in options["reset_mask"].nonzero()[0].tolist():
            self.world.reset_at(index, return_observations=False)
        return self.world.get_from_scenario(True, False, False, False)[0], {}

    @torch.no_grad()
    def step(self, actions):
        obs, rewards, terminated, truncated, _ = self.world.step(list(actions))
        return obs, rewards, terminated, truncated, {}


def as_gymnasium(boxes):
    """VMAS has the spaces of the old `gym`."""
    return gymnasium.spaces.Tuple([gymnasium.spaces.Box(box.low, box.high) for box in boxes])
