"""A rollout while it is gathered: a buffer for each group, and for a team one for its state."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce

from policies.action_selection import Choice
from policies.config import ModelConfig
from policies.parts import Part
from policies.spec import CLOCK_PART, EnvSpec
from rollout.arrays import for_columns, zeros
from rollout.batch import Array, Batch, MultiAgentBatch, map_arrays
from rollout.buffer import Buffer
from rollout.config import WorkerConfig
from rollout.envs.base import GroupStep, TimeStep
from rollout.inference import PolicyRunner, RecurrentState
from rollout.time_limits import TimeLimits


class Rows:
    """They begin at `time_step`. `runners` hold the agents' memory."""

    def __init__(
        self,
        env_spec: EnvSpec,
        model_config: ModelConfig,
        config: WorkerConfig,
        runners: Mapping[str, PolicyRunner],
        time_step: TimeStep,
    ) -> None:
        self.env_spec, self.config, self.runners = env_spec, model_config, runners
        self._envs, self._is_team = len(time_step.live), model_config.team != "none"
        self._clock = zeros(time_step.live, self._envs, 1, dtype="float32")
        may_lack_finals = env_spec.kind == "parallel" or (
            env_spec.batched and env_spec.batched.restarts
        )
        settles = may_lack_finals and not env_spec.is_scene
        self._time_limits = TimeLimits(config.costs) if settles else None
        # A team's agents share their environment's time. In a batched simulator they always do.
        joint = self._is_team and env_spec.has_waiting
        time_step = self._with_clock(time_step)
        self.buffers = {}
        for group, runner in runners.items():
            step = time_step.groups[group]
            runner.fit(len(step.live))
            row = _first_row(step, runner.state, runner.policy.example_extras(), config.info)
            if config.marks_waits:
                row = row._replace(waits=zeros(step.live, len(step.live)))
            self.buffers[group] = Buffer(config.unroll, row, joint)
        self._team: Buffer | None = None
        if self._is_team:
            none = zeros(self._clock, self._envs, 0)
            self._no_state, self._no_choice = RecurrentState(none, none, none), Choice(none, none)
            row = _first_row(self._team_step(time_step), self._no_state, {}, ())
            self._team = Buffer(config.unroll, row, joint)

    @property
    def full(self) -> bool:
        return any(buffer.full for buffer in self.buffers.values())

    @property
    def are_plain(self) -> bool:
        """Whether they hold only the steps of a single agent."""
        return self.env_spec.kind == "single" and not (self._is_team or self.config.clock)

    def write(self, before: TimeStep, choices: Mapping[str, Choice], after: TimeStep) -> None:
        if self.config.clock:
            self._clock = (self._clock + 1) * before.live[:, None]
            after = self._with_clock(after)
        for group, buffer in self.buffers.items():
            step, runner = after.groups[group], self.runners[group]
            runner.fit(len(step.live))
            buffer.write(before.groups[group], choices[group], step, runner.state)
        if self._team:
            steps = self._team_step(before), self._team_step(after)
            self._team.write(steps[0], self._no_choice, steps[1], self._no_state)
        if after.restarted:
            self.restart(after.restarted, after.live)

    def restart(self, time_step: TimeStep, going_on: Array | None = None) -> None:
        """New episodes begin but in the environments `going_on`, whose rows stay as they are."""
        if self.config.clock:
            self._clock = self._clock * (0 if going_on is None else going_on[:, None])
            time_step = self._with_clock(time_step)
        for group, buffer in self.buffers.items():
            step, runner = time_step.groups[group], self.runners[group]
            runner.fit(len(step.live))
            buffer.observe(step, runner.state)
        if self._team:
            present = None if going_on is None else ~going_on
            self._team.observe(self._team_step(time_step)._replace(present=present), self._no_state)

    def _with_clock(self, time_step: TimeStep) -> TimeStep:
        """Only the learner gets the clock, so it is added on the way into the batch."""
        if not self.config.clock:
            return time_step
        groups = {}
        for group, step in time_step.groups.items():
            clock = for_columns(self._clock, len(step.live), time_step.lanes)
            groups[group] = step._replace(obs=step.obs | {CLOCK_PART: clock})
        timed = {CLOCK_PART: self._clock} if self.config.reads_state else {}
        return time_step._replace(groups=groups, state=time_step.state | timed)

    def _team_step(self, time_step: TimeStep) -> GroupStep:
        """The team as one agent, which sees the state. Its rewards stay with its agents."""
        live, reward = time_step.live, zeros(self._clock, len(time_step.live))
        step = GroupStep(time_step.state, None, live & False, live, reward, time_step.terminated)
        return step._replace(paused=time_step.paused)

    def take(self) -> MultiAgentBatch:
        groups, unobserved = {}, {}
        for group, buffer in self.buffers.items():
            batch, lacking = buffer.take()
            agents = len(self.env_spec.groups[group].agents)

            def by_agent(array: Array, agents: int = agents) -> Array:
                return array.reshape(len(array), array.shape[1] // agents, agents, *array.shape[2:])

            groups[group], unobserved[group] = map_arrays(by_agent, batch), by_agent(lacking)
        if self._team:
            team = self._team.take()[0]
            rows = MultiAgentBatch(groups, team.obs, team.live, team.terminated)
        else:
            live = reduce(operator.or_, [batch.live.any(2) for batch in groups.values()])
            rows = MultiAgentBatch(groups, {}, live, live & False)
        if self._time_limits:
            return self._time_limits.settle(rows, unobserved, self._is_team)
        return rows


def _first_row(
    step: GroupStep, state: RecurrentState, extras: Mapping[str, Array], entries: Sequence[Part]
) -> Batch:
    count = len(step.live)

    def floats(*shape: int) -> Array:
        return zeros(step.live, count, *shape, dtype="float32")

    def like(extra: Array) -> Array:
        dtype = str(extra.dtype).removeprefix("torch.")
        return zeros(step.live, count, *extra.shape[1:], dtype=dtype)

    return Batch(
        obs=step.obs,
        mask=step.mask,
        first=step.first,
        live=step.live,
        continuous=state.continuous,
        discrete=state.discrete,
        log_prob=floats(state.continuous.shape[1] + state.discrete.shape[1]),
        reward=floats(),
        terminated=step.terminated,
        memory=state.memory,
        previous_continuous=state.continuous,
        previous_discrete=state.discrete,
        extras={name: like(extra) for name, extra in extras.items()} or None,
        info={str(part.path[0]): floats(*part.shape) for part in entries} or None,
    )
