"""Adds up the episodes of a simulator on a device, after its rollout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from policies.parts import snapshot
from rollout.batch import map_arrays
from rollout.device.tensors import TensorEnvs
from rollout.envs.base import GroupStep, TimeStep
from rollout.envs.by_copy import last_numbers
from rollout.episodes import Episode, EpisodeTracker


class _Played(NamedTuple):
    stepped: Tensor
    live: Tensor
    rewards: dict[str, Tensor]
    entries: dict[str, dict[str, Tensor]]


class DeviceEpisodes(EpisodeTracker):
    """It keeps the steps that it is given, and reads them back from the device in `flush`."""

    def __init__(self, envs: TensorEnvs, summed: Sequence[str] = ()) -> None:
        super().__init__(envs.env_spec, envs.count, summed)
        self._envs, self._summed = envs, summed
        self._played: list[_Played] = []
        self._rest: list[TimeStep] = []  # what else each step had, without its observations

    def add(self, stepped: Any, time_step: TimeStep) -> list[Episode]:
        rewards = {group: step.reward for group, step in time_step.groups.items()}
        entries = {  # a simulator that was replaced has none, and has paid nothing
            group: {name: step.info[name] if step.info else step.reward for name in self._summed}
            for group, step in time_step.groups.items()
        }
        self._played.append(_Played(stepped, time_step.live, rewards, entries))
        self._rest.append(time_step._replace(groups={}, state={}, restarted=None))
        return []

    def flush(self) -> list[Episode]:
        self._envs.refuse_faults()
        played, rest, self._played, self._rest = self._played, self._rest, [], []
        if not played:
            return []
        host: Any = map_arrays(lambda *steps: snapshot(torch.stack(steps)), *played)
        episodes = []
        for row, time_step in enumerate(rest):
            live = host.live[row]
            ends = np.flatnonzero(~live).tolist()
            infos = last_numbers(time_step.infos, ends, len(live)) if ends else {}
            groups = {group: _paid(host, group, row) for group in host.rewards}
            time_step = time_step._replace(groups=groups, live=live, infos=infos)
            episodes += super().add(host.stepped[row], time_step)
        return episodes


def _paid(host: Any, group: str, row: int) -> GroupStep:
    nobody, info = np.zeros(0, bool), {name: x[row] for name, x in host.entries[group].items()}
    return GroupStep({}, None, nobody, nobody, host.rewards[group][row], nobody, info=info)
