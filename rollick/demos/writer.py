"""Takes episodes from a script or a person's play."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from policies.errors import UsageError
from policies.parts import BadValue
from policies.spec import MASK_KEY, Spec
from rollick.demos import file
from rollick.demos.file import Track
from rollick.loading.environments import find_env
from rollick.store import places
from rollick.store.object_store import parse_url
from rollout.envs.probe import describe, probe
from rollout.envs.returned import finite_rewards


class DemoWriter:
    """Writes each episode to a demonstrations file as it is added, so a crash loses none.

    As a context manager it closes itself. A file that was not closed is read with a warning. A URL
    gets the file when it is closed.

    `env` is what `rollick.train` takes, or an environment, which is reset once to see its masks.
    """

    def __init__(
        self, path: str | os.PathLike[str], env: Any, env_args: Mapping[str, Any] | None = None
    ) -> None:
        self._open = ExitStack()
        # Also in a job, a relative path is in the script's own folder.
        place = path if parse_url(path) else Path(path).expanduser().absolute()
        local = self._open.enter_context(places.new_file(place))
        if isinstance(env, str) or callable(env):
            source = find_env(env, env_args or {})
            self._env_spec = probe(source.name, source)
        else:
            self._env_spec = describe(type(env).__name__, env)
        self._file = file.Appender(local, self._env_spec)

    def add_episode(
        self,
        observations: Sequence[Any],
        actions: Sequence[Any],
        rewards: Sequence[float] | None = None,
        masks: Sequence[Any] | None = None,
        terminated: bool = True,
        agent: Any = None,
    ) -> None:
        """One episode of one agent, in the values that the environment gives and takes.

        `observations` and `masks` may end with the final one. `terminated` is false if a time limit
        ended it. Without `rewards`, it can only be imitated.
        """
        if self._env_spec.pooled and (group := self._env_spec.group_of(agent)):
            agent = self._env_spec.groups[group].agents[0]
        if agent not in self._env_spec.agents:
            raise UsageError(f"`agent` is {agent!r}, but must be one of {self._env_spec.agents}.")
        spec = self._env_spec.spec_of(agent)
        track = to_track(spec, observations, actions, rewards, masks, terminated)
        self._file.append([track._replace(agent=agent)])

    def close(self) -> None:
        """With no episode, nothing is written."""
        with self._open:
            self._file.finish()

    def __enter__(self) -> "DemoWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def to_track(
    spec: Spec,
    observations: Sequence[Any],
    actions: Sequence[Any],
    rewards: Sequence[float] | np.ndarray | None,
    masks: Sequence[Any] | None,
    terminated: bool,
) -> Track:
    length, counts = len(actions), [len(x) for x in (observations, masks) if x is not None]
    paid = length if rewards is None else len(rewards)
    if not length or paid != length or not set(counts) <= {length, length + 1}:
        raise UsageError(
            f"An episode has {length} actions, {len(observations)} observations and {paid} "
            "rewards. Give at least one action, and an observation, reward and mask for each."
        )
    if masks is None and spec.mask == "observation":
        masks = [obs.get(MASK_KEY) for obs in observations]
    try:
        obs = spec.encode([*observations, observations[-1]][: length + 1])
        continuous, discrete = spec.encode_actions(actions)
        mask = final_mask = None
        if masks is not None and spec.branches:
            mask = spec.encode_masks(masks[:length])
            if len(masks) > length and masks[length] is not None and not terminated:
                with suppress(BadValue):  # an episode may end where nothing is legal
                    final_mask = spec.encode_masks(masks[length:])[0]
            legal = np.take_along_axis(mask, discrete + spec.branch_starts, axis=1).all(1)
            if not legal.all():
                raise BadValue(int(legal.argmin()), "the action is illegal under its mask")
        unknown = np.full(length, np.nan, np.float32)
        reward = unknown if rewards is None else finite_rewards(list(rewards))
    except BadValue as error:
        raise UsageError(f"At step {error.index} of an episode, {error}.") from None
    track = Track(None, obs, mask, continuous, discrete, reward, bool(terminated))
    return track._replace(has_final=len(observations) > length, final_mask=final_mask)
