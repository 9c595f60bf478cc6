"""A JAX environment as a Gymnasium vector environment, in numpy arrays, with next-step resets."""

from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from policies.errors import UsageError
from policies.spec import MASK_KEY
from rollout.envs.jax.adapter import Seen
from rollout.envs.jax.programs import Programs
from rollout.envs.jax.spaces import space_of


class JaxVectorEnv(VectorEnv[Any, Any, Any]):
    """Each copy has a start in reserve. All are drawn anew when a copy needs a second one."""

    def __init__(self, programs: Programs) -> None:
        self._programs, adapter = programs, programs.adapter
        self.num_envs, self.is_jax_team = programs.copies, adapter.is_team
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        if adapter.time_limit:
            self.spec = EnvSpec("jax", max_episode_steps=int(adapter.time_limit))
        self.single_observation_space = space_of(programs.seen.like.obs, adapter.observation_space)
        self.single_action_space = adapter.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._state: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._draw_starts()
        self._episodes = self._starts.episodes
        self._has_used_start[:] = True
        seen = self._programs.seen.to_numpy(self._starts.seen)
        return seen.obs, self._with_mask(seen, {})

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        programs = self._programs
        self._episodes, results = programs.step(self._episodes, *self._starts, actions)
        seen, (reward, terminated, truncated, info, is_refused) = programs.results.to_numpy(results)
        if is_refused is not None and is_refused.any():
            raise UsageError(programs.adapter.refusal)
        if np.count_nonzero(ended := terminated | truncated):
            if np.count_nonzero(ended & self._has_used_start):
                self._draw_starts()
            self._has_used_start |= ended
        return seen.obs, reward, terminated, truncated, self._with_mask(seen, info)

    def state(self) -> Any:
        """The global state of all copies, or None if the environment has none."""
        return self._state

    def _draw_starts(self) -> None:
        keys = self.np_random.integers(2**32, size=self._programs.keys_shape, dtype=np.uint32)
        self._starts = self._programs.reset(keys)
        self._has_used_start = np.zeros(self.num_envs, bool)

    def _with_mask(self, seen: Seen, info: dict[str, Any]) -> dict[str, Any]:
        """Also keeps the global state."""
        self._state = seen.state
        return info if seen.mask is None else info | {MASK_KEY: seen.mask}
