"""Reads the log of `rollick serve` as episodes.

An episode is used up to its first decision that has no reward. It counts as cut there, with that
decision's observation as its final one. What follows has no known start, and is left out too.
"""

import dataclasses
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from policies.errors import UsageError
from policies.spec import EnvSpec, Spec
from policies.table import Column, folded, values_of
from rollick.demos import service_files, service_rows
from rollick.demos.file import Track
from rollick.demos.service_files import Decision, Reward
from rollick.store.object_store import parse_url
from rollick.system import paths

MOST_CATEGORIES = 1000  # as in an imported table
WAITING = "have no reward yet"
UNREADABLE = "have a category that the policy cannot take"
REPEATED = "repeat a step that has its reward"
AFTER_GAP = "follow a gap in their episode"

log = logging.getLogger("rollick")


class Episode(NamedTuple):
    """`final` is the decision after the last of the `steps`, if it was cut and one is known."""

    steps: list[Decision]
    terminated: bool
    final: Decision | None


class Entries(NamedTuple):
    """The newest spaces, the decisions by time, and the last reward that each was given."""

    env_spec: EnvSpec
    decisions: list[Decision]
    rewards: dict[str, Reward]
    notes: list[str]


def names_log(reference: str) -> bool:
    return not parse_url(reference) and bool(service_files.listed(paths.existing(reference)))


def tracks_of(
    reference: str, entries: Entries, wanted: EnvSpec | None
) -> tuple[EnvSpec, list[Track]]:
    """A table gets the new categories that were logged, or of those the ones in `wanted`.

    With `wanted`, the episodes are going to be used, and it says what was left out.
    """
    env_spec, decisions, rewards, notes = entries
    unreadable: set[str] = set()
    if env_spec.table:
        ((group, spec),) = env_spec.groups.items()
        spec, unreadable = _with_new_categories(spec, decisions, wanted)
        env_spec = dataclasses.replace(env_spec, groups={group: spec})

    left_out: Counter[str] = Counter()
    by_agent: dict[tuple[str, int], list[Episode]] = defaultdict(list)
    for whole in _episodes(decisions, rewards, left_out):
        if (episode := _usable(whole, rewards, unreadable, left_out)).steps:
            group, agent = whole[0].group, whole[0].agent
            by_agent[group, env_spec.groups[group].index_of(agent)].append(episode)
    if left_out:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())
        counts = f"{left_out.total():,} of {len(decisions):,}"
        notes = [f"{counts} decisions are left out: {reasons}.", *notes]
    if not by_agent:
        raise UsageError(
            f"{reference} has no decision to use. {' '.join(notes or ['It is empty.'])} "
            "Post a reward for each decision, also where it is 0."
        )
    for note in notes if wanted else ():
        log.warning("%s: %s", reference, note)

    specs = dict(env_spec.groups)
    for group, spec in env_spec.groups.items():
        specs[group] = service_rows.spec_for(spec, [one for one in decisions if one.group == group])
    tracks = [
        _track(specs[group], specs[group].agents[index], episodes, rewards)
        for (group, index), episodes in by_agent.items()
    ]
    return dataclasses.replace(env_spec, groups=specs), tracks


def gather(reference: str) -> Entries:
    files = service_files.listed(paths.existing(reference))
    env_spec = service_files.read_spaces(files[-1])
    decisions, given = list[Decision](), list[Reward]()
    for path in files:
        service_files.refuse_other_spaces(
            path, service_files.read_spaces(path), files[-1], env_spec
        )
        for entry in service_files.entries(path):
            if isinstance(entry, Decision):
                decisions.append(entry)
            else:
                given.append(entry)
    rewards = {reward.id: reward for reward in sorted(given, key=attrgetter("time"))}
    changed = {one.id for one in given if one.reward != rewards[one.id].reward}
    by_id = {decision.id: decision for decision in decisions}  # a file may have been copied
    notes = []
    if changed:
        notes.append(f"{len(changed):,} decisions got different rewards, and the last one holds.")
    if stray := rewards.keys() - by_id.keys():
        notes.append(f"{len(stray):,} rewards are for decisions that are not in the folder.")
    return Entries(env_spec, sorted(by_id.values(), key=attrgetter("time")), rewards, notes)


def _with_new_categories(
    spec: Spec, decisions: Sequence[Decision], wanted: EnvSpec | None
) -> tuple[Spec, set[str]]:
    """Also gives the ids of the decisions that have a category beyond those."""
    assert spec.table
    columns, unreadable = list(spec.table.observation), set()
    allowed = (
        {folded(c.name): c for c in wanted.table.observation} if wanted and wanted.table else {}
    )
    rows = [values_of(decision.observation, spec.table.observation) for decision in decisions]
    for at, column in enumerate(spec.table.observation):
        if not column.values:
            continue
        other = allowed.get(folded(column.name))
        values = [value for value in column.values if not other or _has(other, value)]
        known, beyond = Column(column.name, tuple(values) or column.values), set()
        for value in dict.fromkeys(row[at] for row in rows):
            if _has(known, value):
                continue
            if _has(other, value) if other else len(known.values) < MOST_CATEGORIES:
                known = Column(column.name, (*known.values, value))
            else:
                beyond.add(value)
        columns[at] = known
        unreadable |= {
            one.id for one, row in zip(decisions, rows, strict=True) if row[at] in beyond
        }
    sizes = tuple(len(column.values) for column in columns if column.values)
    parts = tuple(dataclasses.replace(p, sizes=sizes) if p.sizes else p for p in spec.parts)
    table = dataclasses.replace(spec.table, observation=tuple(columns))
    return dataclasses.replace(spec, parts=parts, table=table), unreadable


def _has(column: Column, value: Any) -> bool:
    with suppress(UsageError):
        return column.index(value) >= 0
    return False


def _episodes(
    decisions: Sequence[Decision], rewards: Mapping[str, Reward], left_out: Counter[str]
) -> Iterator[list[Decision]]:
    """Each agent's. A name is free again after a termination, or with step 0."""
    going: dict[tuple[str, Any], list[Decision]] = {}
    paid: dict[tuple[str, Any, int | None], Decision] = {}
    for decision in decisions:
        if decision.episode is None:
            yield [decision]
            continue
        key = decision.episode, decision.agent
        is_open = key in going and decision.id not in rewards
        if is_open and _repeats(decision, paid.get((*key, decision.step))):
            left_out[REPEATED] += 1
            continue
        if decision.id in rewards and decision.step is not None:
            paid[*key, decision.step] = decision
        if decision.step == 0 and key in going:
            yield going.pop(key)
        going.setdefault(key, []).append(decision)
        if decision.id in rewards and rewards[decision.id].terminated:
            yield going.pop(key)
    yield from going.values()


def _repeats(decision: Decision, earlier: Decision | None) -> bool:
    """A request that the client gave up on may still arrive, after the one that replaced it."""
    return earlier is not None and earlier.observation == decision.observation


def _usable(
    whole: Sequence[Decision],
    rewards: Mapping[str, Reward],
    unreadable: set[str],
    left_out: Counter[str],
) -> Episode:
    steps: list[Decision] = []
    final, is_broken = None, False
    for decision, following in zip(whole, [*whole[1:], None], strict=True):
        is_paid, is_readable = decision.id in rewards, decision.id not in unreadable
        is_next = not is_broken and is_readable and decision.step in (None, len(steps))
        if is_next and is_paid:
            steps.append(decision)
            continue
        left_out[WAITING if not is_paid else AFTER_GAP if is_readable else UNREADABLE] += 1
        # A client that got no answer asks again, with the same step.
        is_repeated = following and decision.step is not None and following.step == decision.step
        if is_paid or not is_repeated:
            final, is_broken = decision if is_next else final, True
    terminated = bool(steps) and (steps[-1].episode is None or rewards[steps[-1].id].terminated)
    return Episode(steps, terminated, final)


def _track(
    spec: Spec, agent: Any, episodes: Sequence[Episode], rewards: Mapping[str, Reward]
) -> Track:
    rows = [row for one in episodes for row in (*one.steps, one.final or one.steps[-1])]
    lengths = np.array([len(one.steps) for one in episodes])
    is_step = np.ones(len(rows), bool)
    is_step[(lengths + 1).cumsum() - 1] = False
    obs, mask, continuous, discrete = service_rows.encode(spec, rows)
    steps = [step for one in episodes for step in one.steps]
    propensities = [step.propensity for step in steps]
    return Track(
        agent,
        obs,
        mask[is_step] if spec.mask else None,
        continuous[is_step],
        discrete[is_step],
        reward=np.array([rewards[step.id].reward for step in steps], np.float32),
        terminated=np.array([one.terminated for one in episodes]),
        lengths=lengths,
        has_final=np.array([one.final is not None for one in episodes]),
        final_mask=mask[~is_step] if spec.mask else None,
        propensity=None if None in propensities else np.array(propensities, np.float64),
    )
