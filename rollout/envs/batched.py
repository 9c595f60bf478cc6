"""Steps a batched simulator, of any protocol. Only the copies that end are looked at one by one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from policies.controls import Control, Decode
from policies.errors import RunError, UsageError
from policies.parts import FLOAT32, BadValue, Part, all_true, snapshot
from policies.spec import MASK_KEY, EnvSpec, Spec
from rollout.arrays import side_by_side, where
from rollout.envs.base import FAILURES, Actions, GroupStep, Stretch, TimeStep, blamed
from rollout.envs.by_copy import entry, last_numbers, take
from rollout.envs.entries import GIVE_IT, OptionalEntry
from rollout.envs.masks import NO_FINAL_MASK
from rollout.envs.pool import Pool
from rollout.envs.returned import finite_rewards, shown
from rollout.envs.simulators import Simulator, Stepped, View, ended_of, last_info_of, simulator_of


class BatchedEnvs:
    """The pool holds one simulator. If that raises, all its episodes are dropped."""

    def __init__(self, pool: Pool, env_spec: EnvSpec, info: Sequence[Part] = ()) -> None:
        self.pool, self.env_spec, self.info = pool, env_spec, info
        self.simulator: Simulator
        self.current: TimeStep

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        """The simulator takes the first seed for all its copies."""
        self.env_spec = self.env_spec.afresh()
        self.current = self.pool.begin(0, self._start, seeds[0])
        if self.simulator.count != len(seeds):
            raise UsageError(
                f"{self.pool.name} has {self.simulator.count} copies, and `envs_per_worker` is "
                f"{len(seeds)}. Make as many as its parameter `num_envs` says."
            )
        return self.current

    def step(self, actions: Actions) -> TimeStep:
        self.pool.watchdog.beats += 1
        try:
            after = self._after(self.simulator.step_on_host(joint_action(self.env_spec, actions)))
        except FAILURES as error:
            return self.replace(error)
        self.current = after.restarted or after
        return after

    @property
    def steps_directly(self) -> bool:
        (spec, *others), simulator = self.env_spec.groups.values(), self.simulator
        is_alone = spec.agents == (None,) and not (others or self.env_spec.state)
        return is_alone and not (spec.mask or self.info or simulator.restarts or simulator.device)

    def step_into(self, action: tuple[Any, Any], stretch: Stretch, row: int) -> TimeStep | None:
        (spec,), simulator = self.env_spec.groups.values(), self.simulator
        self.pool.watchdog.beats += 1
        try:
            stepped = simulator.step(spec.decode_batch(*action), simulator.read_flags)
            (obs, mask, _), reward, terminated, truncated, info, _, _ = stepped
            part, count = spec.parts[0], simulator.count
            is_usual = mask is None and not part.path and terminated.ndim == truncated.ndim == 1
            if is_usual and _is_floats(obs, (count, *part.shape)) and part.kind == "vector":
                stretch.obs[part.name][row + 1] = obs.reshape(count, -1)
            else:
                stepped = simulator.on_host(stepped)
                truncated = ended_of(stepped)
                terminated = terminated.reshape(count, -1).all(1)
                for name, values in self._seen_by(None, spec, stepped.view, truncated)[1].items():
                    stretch.obs[name][row + 1] = values
            if not _is_floats(reward, (count,)):
                reward = self._rewards(spec, snapshot(reward))
            stretch.reward[row] = reward
            stretch.terminated[row], stretch.truncated[row] = terminated, truncated
            if info and (ends := (terminated | truncated).nonzero()[0].tolist()):
                for env, numbers in last_numbers(info, ends, count).items():
                    stretch.infos[row, env] = numbers
        except FAILURES as error:
            return self.replace(error)
        return None

    def go_on_from(self, time_step: TimeStep) -> None:
        self.current = time_step

    def replace(self, error: BaseException) -> TimeStep:
        self.current = self.pool.replace(0, self._start, error)
        return self.current._replace(broken=range(self.simulator.count))

    def _start(self, env: Any, seed: int) -> TimeStep:
        self.simulator = simulator_of(env)
        self.simulator.read_as(self.env_spec)
        view = self.simulator.reset(seed % 2**30)  # ALE counts on from it, in 32 signed bits
        every = np.ones(self.simulator.count, bool)
        groups = self._groups(self._with_method_masks(view), every, every)
        return TimeStep(groups, self._state(), every, ~every, midway=self.simulator.midway())

    def _after(self, stepped: Stepped) -> TimeStep:
        ended, view, before = ended_of(stepped), self._with_method_masks(stepped.view), self.current
        ends, live, terminated = ended.nonzero()[0].tolist(), ~ended, stepped.terminated
        if terminated.ndim > 1:  # by agent
            terminated = terminated.all(1)
        restarted, state = None, self._state()
        if ends and self.simulator.restarts:
            every = ended | live
            begun = self._groups(view, ended, every)
            begun = {group: step._replace(present=step.first) for group, step in begun.items()}
            restarted = TimeStep(begun, state, every, ~every)
            groups = self._finals(begun, stepped.final, ended, terminated)
            state = self._final_state(state, stepped.final, ended)
        else:
            groups = self._groups(view, ~before.live, live)
        for group, spec in self.env_spec.groups.items():
            step, chose = groups[group], before.groups[group].live
            if ends:
                step = step._replace(terminated=self._terminated(spec, stepped, ended))
                step = step if step.mask is None else self._with_final_masks(spec, step)
            if self.info:
                step = step._replace(info=self._entries(spec, stepped, chose))
            np.multiply(self._rewards(spec, stepped.reward), chose, out=step.reward)
            groups[group] = step
        infos = last_numbers(last_info_of(stepped), ends, len(live)) if ends else {}
        return TimeStep(groups, state, live, terminated, (), infos, restarted)

    def _terminated(self, spec: Spec, stepped: Stepped, ended: np.ndarray) -> np.ndarray:
        """An agent's own flag counts once its copy has ended."""
        if stepped.terminated.ndim == 1:
            return stepped.terminated.repeat(len(spec.agents))
        return side_by_side([self._own(stepped.terminated, a) & ended for a in spec.agents])

    def _state(self) -> dict[str, np.ndarray]:
        if not self.env_spec.state:
            return {}
        state = snapshot(self.simulator.state())
        return {p.name: p.encode_batch(state, self.simulator.count) for p in self.env_spec.state}

    def _final_state(
        self, state: dict[str, np.ndarray], final: View | None, ended: np.ndarray
    ) -> dict[str, np.ndarray]:
        """As it would be, had the copies that ended not been reset, if that is known."""
        state = {name: part.copy() for name, part in state.items()}
        if final and final.state is not None:
            for part in self.env_spec.state:
                state[part.name][ended] = part.encode_batch(final.state, int(ended.sum()))
        return state

    def _entries(self, spec: Spec, stepped: Stepped, chose: np.ndarray) -> dict[str, np.ndarray]:
        entries = {}
        for part in self.info:
            key = str(part.path[0])
            values = entry(key, stepped.info, stepped.last_info, ended_of(stepped), _floats)
            if values is None:
                values = np.full((self.simulator.count, *part.shape), np.nan, np.float32)
            entries[key] = entry_by_agent(part, values, spec, self._own, chose)
            if not (isinstance(part, OptionalEntry) or all_true(np.isfinite(entries[key]))):
                raise BadValue(0, f"{part.name} is missing or not finite. {GIVE_IT}")
        return entries

    def _finals(
        self,
        restarted: dict[str, GroupStep],
        final: View | None,
        ended: np.ndarray,
        terminated: np.ndarray,
    ) -> dict[str, GroupStep]:
        """The groups as they would be, had the copies that ended not been reset."""
        nobody, truncated = np.zeros(np.count_nonzero(ended), bool), ended & ~terminated
        groups, finals = {}, self._groups(final, nobody, nobody) if final else None
        for group, step in restarted.items():
            rows = step.first
            last = finals[group] if finals else self.current.groups[group]
            source = slice(None) if finals else rows
            obs = {name: part.copy() for name, part in step.obs.items()}
            for name, part in obs.items():
                part[rows] = last.obs[name][source]
            if (mask := step.mask) is not None and last.mask is not None:
                (mask := mask.copy())[rows] = last.mask[source]
            step = GroupStep(obs, mask, rows & False, ~rows, step.reward.copy(), step.terminated)
            if not is_whole(final, self.env_spec) and truncated.any():
                step = step._replace(unobserved=truncated.repeat(len(rows) // len(truncated)))
            groups[group] = step
        return groups

    def _with_final_masks(self, spec: Spec, step: GroupStep) -> GroupStep:
        """Where no mask is needed or known, one that allows everything keeps the losses finite."""
        assert step.mask is not None
        has_choice = np.logical_or.reduceat(step.mask, spec.branch_starts, axis=1).all(1)
        unmasked = ~(has_choice | step.terminated)
        step.mask[step.terminated | unmasked] = True
        if not unmasked.any():
            return step
        if self.pool.needs_final_masks:
            problem = BadValue(int(unmasked.argmax()), NO_FINAL_MASK)
            raise RunError(blamed(self.pool.name, spec.agents, problem))
        return step._replace(unmasked=unmasked)

    def _with_method_masks(self, view: View) -> View:
        if self.simulator.masks_by_method:
            return view._replace(mask=self.simulator.method_masks())
        return view

    def _groups(self, view: View, first: np.ndarray, live: np.ndarray) -> dict[str, GroupStep]:
        """With no reward, and nobody terminated."""
        groups = {}
        for group, spec in self.env_spec.groups.items():
            own = [self._seen_by(agent, spec, view, live) for agent in spec.agents]
            (_, obs, mask), begins, chooses, count = own[0], first, live, len(own)
            if count > 1:
                obs = {name: side_by_side([one[1][name] for one in own]) for name in obs}
                mask = side_by_side([one[2] for one in own]) if spec.mask else None
                begins, chooses = first.repeat(count), live.repeat(count)
            nothing = np.zeros(len(begins), np.float32), np.zeros(len(begins), bool)
            groups[group] = GroupStep(obs, mask, begins, chooses, *nothing, None, _Given(own))
        return groups

    def _seen_by(self, agent: Any, spec: Spec, view: View, live: np.ndarray) -> tuple[Any, ...]:
        """One agent's observations as they were given, the same by part, and its masks."""
        given, mask = view[:2] if agent is None else (self._own(x, agent) for x in view[:2])
        try:
            obs = spec.encode_batch(given, len(live), agent)
            return given, obs, self._mask(spec, given, mask, live)
        except BadValue as error:
            raise RunError(blamed(self.pool.name, [agent], error)) from None

    def _own(self, values: Any, agent: Any) -> Any:
        return own_values(values, agent, lambda: agent_order(self.env_spec, self.simulator))

    def _mask(self, spec: Spec, obs: Any, given: Any, live: np.ndarray) -> Any:
        """Where nobody acts, a mask may be missing, and then allows nothing."""
        if not spec.mask:
            if given is not None and spec.branches:
                raise BadValue(0, f"info[{MASK_KEY!r}] comes from step() but not from reset()")
            return None
        if (given := obs.get(MASK_KEY) if spec.mask == "observation" else given) is None:
            given = np.zeros((len(live), sum(spec.branches)))
        elif isinstance(given, Mapping | list | tuple) and not isinstance(given, np.ndarray):
            given = spec.join_masks(given)
        elif given.dtype == object:
            given = [np.zeros(sum(spec.branches)) if one is None else one for one in given]
        if len(given) != len(live):
            raise BadValue(0, f"the action masks are not one for each of {len(live)} copies")
        legal = spec.read_masks(given)
        has_choice = np.logical_or.reduceat(legal, spec.branch_starts, axis=1)
        if not all_true(has_choice):
            spec.encode_masks(legal[live])  # raises if that is so for a live copy
        return legal

    def _rewards(self, spec: Spec, rewards: Any) -> np.ndarray:
        count, found = self.simulator.count, []
        if is_shared(rewards, count):
            return side_by_side([finite_rewards(rewards)] * len(spec.agents))
        for agent in spec.agents:
            if np.shape(own := self._own(rewards, agent))[:1] != (count,):
                raise BadValue(0, f"the rewards are not one for each of {count} environments")
            found.append(finite_rewards(own))
        return side_by_side(found)


class _Given:
    """By row, the observations in the form that one copy would give them."""

    def __init__(self, by_agent: list[Any]) -> None:
        self._by_agent = by_agent

    def __getitem__(self, row: int) -> Any:
        env, agent = divmod(row, len(self._by_agent))
        return take(self._by_agent[agent][0], env)


def _is_floats(values: Any, shape: tuple[int, ...]) -> bool:
    return type(values) is np.ndarray and values.dtype is FLOAT32 and values.shape == shape


def _floats(values: Any) -> np.ndarray:
    return np.asarray(snapshot(values), np.float32)


def is_whole(final: View | None, env_spec: EnvSpec) -> bool:
    """Whether the last view of a copy has all that a value is computed from."""
    return final is not None and (final.state is not None or not env_spec.state)


def entry_by_agent(
    part: Part, values: Any, spec: Spec, own: Callable[[Any, Any], Any], chose: Any
) -> Any:
    """An entry of `info`, for each copy or for each of its agents, in the columns that `chose`."""
    copies, agents = len(chose) // len(spec.agents), spec.agents
    shared = (copies, *part.shape)
    if tuple(values.shape) in (shared, (*shared, 1)):
        by_agent = [values.reshape(shared)] * len(agents)
    elif agents != (None,) and tuple(values.shape[:1] + values.shape[2:]) == shared:
        by_agent = [own(values, agent) for agent in agents]
    else:
        shape = tuple(values.shape[1:])
        raise BadValue(
            0, f"{part.name} has shape {shape}, but the setting `info` says {part.shape}"
        )
    return where(chose, side_by_side(by_agent), 0)


def is_shared(rewards: Any, count: int) -> bool:
    """Whether there is one reward for each copy, which then goes to all its agents."""
    if isinstance(rewards, list):
        return len(rewards) == count and all(map(np.isscalar, rewards))
    return getattr(rewards, "shape", None) in ((count,), (count, 1))


def own_values(values: Any, agent: Any, order: Callable[[], list[Any]]) -> Any:
    """One agent's values, from a list or a dict by agent, or from an array `[B, A, ...]`."""
    if agent is None or values is None:
        return values
    try:
        if isinstance(values, Mapping | list | tuple):
            return values[agent]
        return values[:, order().index(agent)]
    except (LookupError, TypeError):
        raise BadValue(0, f"{shown(values)} has nothing for agent {agent!r}") from None


def agent_order(env_spec: EnvSpec, simulator: Simulator) -> list[Any]:
    """That of the simulator's spaces, which an axis of agents follows."""
    agents: Any = simulator.action_space
    return list(agents.spaces) if env_spec.kind == "parallel" else list(range(len(agents)))


def joint_action(env_spec: EnvSpec, actions: Actions, decode: Decode = Control.decode_batch) -> Any:
    if env_spec.kind == "single":
        ((group, spec),) = env_spec.groups.items()
        return spec.decode_batch(actions[group][0], actions[group][1], decode)
    by_agent = {}
    for group, spec in env_spec.groups.items():
        continuous, discrete, *_ = actions[group]
        for index, agent in enumerate(spec.agents):
            rows = slice(index, None, len(spec.agents))
            by_agent[agent] = spec.decode_batch(continuous[rows], discrete[rows], decode)
    if env_spec.kind == "tuple":
        return tuple(by_agent[agent] for agent in sorted(by_agent))
    return by_agent
