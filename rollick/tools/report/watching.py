"""Follows the evaluator's steps, and keeps a bounded part of what a policy saw and did."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np

from policies.action_selection import Choice, Noise
from policies.spec import EnvSpec, Spec
from rollick.demos.file import Track
from rollick.demos.recorder import Recorder
from rollout.batch import leaves, map_arrays
from rollout.envs.base import GroupStep, TimeStep
from rollout.episodes import Episode
from rollout.evaluate import Evaluator, Step
from rollout.inference import PolicyRunner, RecurrentState
from rollout.opponents import Trained

# Recording stops after this many decisions, or numbers, and keeps this many of each observation.
MOST_DECISIONS, MOST_NUMBERS, MOST_ENTRIES = 60_000, 10**7, 128
# Whole observations are kept of at most this many decisions of a group, in this many bytes.
MOST_SITUATIONS, FEWEST_SITUATIONS, MOST_BYTES = 512, 8, 2**24
ENTRIES = "entries"


class Situations(NamedTuple):
    """All that `N` decisions were made from. `agent` is each one's place in its group."""

    obs: dict[str, np.ndarray]
    mask: np.ndarray | None
    first: np.ndarray
    state: RecurrentState
    agent: np.ndarray


@dataclass(frozen=True)
class Probed(Trained):
    """Notes each group's memory before it chooses. It holds continuous actions within `limits`,
    `[2, C]` by group, where there are any.
    """

    limits: Mapping[str, np.ndarray] = field(default_factory=dict)
    states: dict[str, RecurrentState] = field(default_factory=dict)

    def runners(self, env_spec: EnvSpec, envs: int, noise: Noise) -> dict[str, PolicyRunner]:
        plain = super().runners(env_spec, envs, noise)
        return {g: cast(PolicyRunner, _Probe(self, g, runner)) for g, runner in plain.items()}


class _Probe:
    def __init__(self, side: Probed, group: str, runner: PolicyRunner) -> None:
        self.policy, self._side, self._group, self._runner = runner.policy, side, group, runner

    def choose(self, step: GroupStep) -> Choice:
        self._runner.fit(len(step.live))
        self._side.states[self._group] = self._runner.state
        choice = self._runner.choose(step)
        if (limits := self._side.limits.get(self._group)) is None:
            return choice
        return choice._replace(continuous=choice.continuous.clip(*limits))


class Watched(NamedTuple):
    """By group. A track's only observation is `ENTRIES`. The last tracks may be `unfinished`."""

    env_spec: EnvSpec
    episodes: list[Episode]
    tracks: dict[str, list[Track]]
    unfinished: dict[str, list[Track]]
    situations: dict[str, Situations]

    def actions(self, group: str) -> tuple[np.ndarray, np.ndarray] | None:
        """`continuous [N, C]` and `discrete [N, K]`, unless the group never chose."""
        if not (tracks := self.tracks[group] + self.unfinished[group]):
            return None
        continuous, discrete = zip(*((one.continuous, one.discrete) for one in tracks), strict=True)
        return np.concatenate(continuous), np.concatenate(discrete)


def recorded_parts(spec: Spec) -> dict[str, int]:
    """How many of its first entries are recorded of each vector and category."""
    counts, room = {}, MOST_ENTRIES
    for part in spec.seen:
        if part.kind in ("vector", "category") and room:
            counts[part.name] = min(part.stored_shape[0], room)
            room -= counts[part.name]
    return counts


def room_for(row_bytes: int) -> int:
    return min(max(MOST_BYTES // max(row_bytes, 1), FEWEST_SITUATIONS), MOST_SITUATIONS)


def watch(match: Evaluator) -> Watched:
    """Plays the same episodes as `match.play` does."""
    probed = None
    if isinstance(match.player, Trained):
        probed = Probed(match.player.policies, match.player.greedy)
        match = replace(match, player=probed)
    recording, episodes = _Recording(match.env_spec), []
    samples = {group: _Sample(spec) for group, spec in match.env_spec.groups.items()}
    for step in match.steps():
        episodes += step.counted
        recording.add(step)
        for group, state in probed.states.items() if probed else ():
            samples[group].add(step.before.groups[group], state)
    situations = {group: one.joined() for group, one in samples.items() if one.rows}
    episodes.sort(key=attrgetter("number"))
    return Watched(match.env_spec, episodes, recording.tracks, recording.unfinished, situations)


class _Recording:
    def __init__(self, env_spec: EnvSpec) -> None:
        self._env_spec, self._recorder = env_spec, Recorder(env_spec)
        specs = env_spec.groups.items()
        self._parts = {group: recorded_parts(spec) for group, spec in specs}
        widest = max(spec.continuous + len(spec.branches) for _, spec in specs) + MOST_ENTRIES
        self._room = min(MOST_DECISIONS, MOST_NUMBERS // widest)
        self.tracks: dict[str, list[Track]] = defaultdict(list)
        self.unfinished: dict[str, list[Track]] = defaultdict(list)

    def add(self, step: Step) -> None:
        if self._room <= 0:
            return
        recorder = self._recorder
        recorder.add(step._replace(before=self._slim(step.before), after=self._slim(step.after)))
        for episode in step.counted:
            self._keep(episode.env, self.tracks)
        for env in step.ended:
            recorder.forget(env)
        self._room -= sum(int(one.live.sum()) for one in step.before.groups.values())
        if self._room <= 0:
            for env in list(recorder.episodes):
                self._keep(env, self.unfinished)

    def _keep(self, env: int, tracks: dict[str, list[Track]]) -> None:
        for group, track in self._recorder.tracks_by_group(env):
            tracks[group].append(track)

    def _slim(self, time_step: TimeStep) -> TimeStep:
        groups = {}
        for group, step in time_step.groups.items():
            entries = [step.obs[name][:, :count] for name, count in self._parts[group].items()]
            joined = np.concatenate([np.zeros((len(step.live), 0)), *entries], axis=1)
            groups[group] = step._replace(obs={ENTRIES: joined}, mask=None)
        return time_step._replace(groups=groups)


class _Sample:
    """A uniform sample of a group's decisions, by Vitter's algorithm R."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._rng = spec, np.random.default_rng(0)
        self._seen = self._room = 0
        self.rows: list[Situations] = []

    def add(self, step: GroupStep, state: RecurrentState) -> None:
        columns = np.flatnonzero(step.live)
        obs = {part.name: step.obs[part.name] for part in self._spec.seen}
        agents = np.arange(len(step.live)) % len(self._spec.agents)
        every = Situations(obs, step.mask, step.first, state, agents)
        self._room = self._room or room_for(sum(array[:1].nbytes for array in leaves(every)))
        counts = self._seen + 1 + np.arange(len(columns))
        self._seen += len(columns)
        places = np.where(counts <= self._room, counts - 1, self._rng.integers(counts))
        taken = places < self._room
        for place, column in zip(places[taken], columns[taken], strict=True):
            self.rows[place : place + 1] = [rows_at(every, [column])]

    def joined(self) -> Situations:
        return map_arrays(lambda *rows: np.concatenate(rows), *self.rows)


def rows_at(situations: Situations, rows: Any) -> Situations:
    return map_arrays(lambda array: array[rows], situations)
