"""Gathers rollouts on the device of a simulator's tensors. The host waits only after a rollout."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from policies.config import Exploration
from policies.parts import snapshot
from policies.policy import Inputs
from policies.spec import CLOCK_PART
from rollout.batch import Batch, map_arrays
from rollout.device.buffer import DeviceBuffer, State
from rollout.device.policies import DevicePolicies, Select, log_prob_of
from rollout.device.tensors import Seen, TensorEnvs, TensorStep, side_by_side
from rollout.envs.base import FAILURES, GroupStep, TimeStep
from rollout.envs.batched import BatchedEnvs
from rollout.envs.returned import numbers_in
from rollout.envs.simulators import info_by_copy
from rollout.inference import PolicyRunner
from rollout.process_state import Acting


class Played(NamedTuple):
    """What the episodes' statistics need of a step."""

    stepped: Tensor
    ended: Tensor
    rewards: dict[str, Tensor]
    info: dict[str, Tensor]


class DeviceGatherer:
    """It goes on from a reset of `host`, which still serves resets and evaluations.

    `runners` are the host's, and give the blank memory and each agent's identity.
    """

    def __init__(
        self,
        host: BatchedEnvs,
        networks: DevicePolicies,
        runners: Mapping[str, PolicyRunner],
        acting: Acting,
        unroll: int,
        has_clock: bool,
    ) -> None:
        self.host, self.networks, self.acting = host, networks, acting
        self.unroll, self.has_clock = unroll, has_clock
        self.identity = {group: self._upload(runner.identity) for group, runner in runners.items()}
        self.states: dict[str, State] = {g: self._upload(one.state) for g, one in runners.items()}
        self.buffers: dict[str, DeviceBuffer] = {}
        self.played: list[Played] = []
        self.ahead, self.stepping_s = 0, 0.0
        self.restart()

    def _upload(self, arrays: Any) -> Any:
        return map_arrays(lambda array: torch.tensor(array).to(self.networks.device), arrays)

    def restart(self) -> None:
        """After a reset of the host. The present observations become final ones."""
        host = self.host
        self.envs = TensorEnvs(
            host.simulator, host.env_spec, self.networks.device, host.pool.needs_final_masks
        )
        self.live = self.first = self._upload(host.current.live)
        self.clock = self.live.new_zeros(len(self.live), 1, dtype=torch.float32)
        self.seen = {
            group: Seen(self._upload(step.obs), self._upload(step.mask))
            for group, step in host.current.groups.items()
        }
        self.ahead += bool(self.buffers)
        for group, seen in self.seen.items():
            row = self._with_clock(group, seen), self._by_agent(group, self.first)
            if buffer := self.buffers.get(group):
                buffer.skip(row[1])
                buffer.observe(*row, self.states[group])
            else:
                self.buffers[group] = DeviceBuffer(self.unroll, *row, self.states[group])

    def play(
        self, exploration: Exploration, steps: int, places: np.ndarray, with_log_prob: bool
    ) -> BaseException | None:
        """Steps until every column could be full. It returns the simulator's exception, if any."""
        selects = {
            group: self.networks.selector(exploration, steps, places.repeat(len(spec.agents)))
            for group, spec in self.host.env_spec.groups.items()
        }
        draws = with_log_prob and exploration.kind == "softmax" and steps >= exploration.warmup
        self.stepping_s = 0.0
        for _ in range(self.unroll - self.ahead):
            if error := self.step(selects, exploration.temperature if draws else None):
                return error
        return None

    def step(self, selects: Mapping[str, Select], temperature: float | None) -> Any:
        with self.acting:
            chosen = {
                group: self._choose(group, one, temperature) for group, one in selects.items()
            }
        began = time.perf_counter()
        self.host.pool.watchdog.beats += 1
        try:
            after = self.envs.step({g: (c["continuous"], c["discrete"]) for g, c in chosen.items()})
        except FAILURES as error:
            return error
        self.stepping_s += time.perf_counter() - began
        stepped, restarts = self.live, self.host.simulator.restarts
        self.clock = (self.clock + 1) * stepped[:, None]
        rewards = {g: paid * self._by_agent(g, stepped) for g, paid in after.rewards.items()}
        for group, buffer in self.buffers.items():
            live, terminated = self._by_agent(group, stepped), after.terminated[group]
            if after.unobserved is not None:  # for TimeLimits to settle
                unobserved = self._by_agent(group, after.unobserved)
                live, terminated = live & ~unobserved, terminated | unobserved
            buffer.write(live=live, reward=rewards[group], terminated=terminated, **chosen[group])
            first = self._by_agent(group, ~stepped)
            buffer.observe(self._last_seen(group, after), first, self.states[group])
        self.seen, self.first, self.live = after.seen, ~stepped, ~after.ended
        if restarts:
            self.first, self.live = after.ended, stepped
            self.clock = self.clock * ~after.ended[:, None]
            for group, buffer in self.buffers.items():
                buffer.skip(first := self._by_agent(group, after.ended))
                buffer.observe(
                    self._with_clock(group, after.seen[group]), first, self.states[group]
                )
        self.played.append(Played(stepped, after.ended, rewards, after.info))
        return None

    def _choose(self, group: str, select: Select, temperature: float | None) -> dict[str, Any]:
        """Without a `temperature` there is no log-probability."""
        policy, (obs, mask) = self.networks.policies[group], self.seen[group]
        memory, continuous, discrete = self.states[group]
        obs, first = obs | self.identity[group], self._by_agent(group, self.first)
        output = policy.forward(Inputs(obs, mask, first, continuous, discrete, memory))
        continuous, discrete = select(policy, output)
        log_prob = None
        if temperature is not None and policy.has_log_prob:
            log_prob = log_prob_of(policy, output, continuous, discrete, temperature)
        if output.memory is not None:
            self.states[group] = output.memory, continuous, discrete
        return {"continuous": continuous, "discrete": discrete, "log_prob": log_prob}

    def _last_seen(self, group: str, after: TensorStep) -> Seen:
        """As it would be, had the copies that ended not been reset."""
        seen, ended = after.seen[group], self._by_agent(group, after.ended)

        def final(last: Tensor, now: Tensor) -> Tensor:
            return torch.where(ended.view(-1, *[1] * (now.dim() - 1)), last, now)

        if self.host.simulator.restarts:
            seen = map_arrays(final, (after.finals or self.seen)[group], seen)
        if seen.mask is not None:
            seen = seen._replace(mask=seen.mask | after.terminated[group][:, None])
        return self._with_clock(group, seen)

    def _by_agent(self, group: str, by_copy: Tensor) -> Tensor:
        agents = len(self.host.env_spec.groups[group].agents)
        return by_copy if agents == 1 else side_by_side([by_copy] * agents)

    def _with_clock(self, group: str, seen: Seen) -> Seen:
        if not self.has_clock:
            return seen
        return seen._replace(obs=seen.obs | {CLOCK_PART: self._by_agent(group, self.clock)})

    def steps_played(self) -> Iterator[tuple[np.ndarray, TimeStep]]:
        """For an EpisodeTracker, the steps since the last call. This waits for the device."""
        self.envs.refuse_faults()
        played, self.played = self.played, []
        if not played:
            return
        columns = (step._replace(info={}) for step in played)
        host: Any = map_arrays(lambda *steps: snapshot(torch.stack(steps)), *columns)
        for row, step in enumerate(played):
            ends, infos = np.flatnonzero(host.ended[row]).tolist(), {}
            if ends and (info_of := info_by_copy(step.info, len(step.ended))):
                infos = {env: numbers_in(info_of(env)) for env in ends}
            groups = {group: _paid(paid[row]) for group, paid in host.rewards.items()}
            yield (
                host.stepped[row],
                TimeStep(groups, {}, ~host.ended[row], host.ended[row], (), infos),
            )

    def take(self) -> dict[str, Batch]:
        furthest = next(iter(self.buffers.values())).at.max().cpu()
        self.ahead = max(int(furthest) - self.unroll, 0)
        return {group: buffer.take(self.ahead) for group, buffer in self.buffers.items()}


def _paid(reward: np.ndarray) -> GroupStep:
    nobody = np.zeros(0, bool)
    return GroupStep({}, None, nobody, nobody, reward, nobody)


def can_gather(host: BatchedEnvs, device: torch.device) -> bool:
    is_listed = any(part.sequence for part in host.env_spec.parts)
    has_constants = any(spec.left_out for spec in host.env_spec.groups.values())
    is_tensors = host.simulator.device == device and not (is_listed or has_constants)
    return is_tensors and host.simulator.steps_raw
