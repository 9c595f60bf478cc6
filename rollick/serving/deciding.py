"""Decisions: reading each one's request, and who answers it.

A request goes through the steps of `Agent.act`. It is read on its own, so what is refused does not
depend on other requests. The policy then runs once for all that are alike.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from policies.action_selection import Choice
from policies.errors import UsageError
from policies.spec import Spec
from policies.table import Table, values_of
from rollick.agent import Agent, Decision
from rollick.agent_inputs import Encoded, Query, inputs_of, row_counts
from rollick.demos.observations import as_given, unrounded
from rollick.demos.table_scripts import runner_of
from rollick.serving.messages import Refusal
from rollick.serving.mixture import Chance, Proposal, mix, propose, propose_any
from rollick.serving.novelty import Ranges, with_known_categories
from rollout.batch import Tree, map_arrays
from rollout.inference import RecurrentState, acting_threads
from rollout.process_state import Acting
from rollout.scripts import Instance, Reply, Script, ScriptRunner

# Attention over a set costs the square of its rows, and each size has a network of its own.
MOST_ROWS, MOST_SIZES = 1024, 128
# The decisions in one forward pass. More would save little time, and large sets need the memory.
MOST_AT_ONCE = 16
# What reading any JSON as an observation may raise.
BAD_INPUT = ValueError, TypeError, LookupError, AttributeError, ArithmeticError


class Carried(NamedTuple):
    """What one agent's episode takes from a decision to the next."""

    state: RecurrentState | None = None
    script: Instance | None = None


class Decided(NamedTuple):
    """All but `carried` are plain values. `reason` says why the fallback answered, if it did."""

    action: Any
    propensity: float | None
    explored: bool
    reason: str | None
    group: str
    items: dict[str, int] | None
    mask: list[bool] | None
    carried: Carried


class Read(NamedTuple):
    """`agent` fits the query's sets. `new` has the categories for which known ones stand in."""

    agent: Agent
    group: str
    query: Query
    encoded: Encoded
    new: dict[str, Any]


class Question(NamedTuple):
    """One agent's decision, ready for the policy. It has a `reply` if a script was asked."""

    player: "Player"
    read: Read
    reason: str | None
    instance: Instance | None
    reply: Reply | None

    @property
    def kind(self) -> tuple[Any, ...]:
        """Questions of one kind can share a forward pass."""
        agent, group, _, encoded, new = self.read
        layout = tuple(encoded.obs), encoded.mask is None
        return self.player, agent, group, layout, self.reason is None, bool(new)


def decide(questions: Sequence[Question], chance: Chance) -> list[Decided]:
    """It changes nothing but `chance`, so the same questions can be asked again."""
    by_kind = defaultdict(list)
    for place, question in enumerate(questions):
        by_kind[question.kind].append(place)
    decided: dict[int, Decided] = {}
    for (player, *_), places in by_kind.items():
        for start in range(0, len(places), MOST_AT_ONCE):
            some = places[start : start + MOST_AT_ONCE]
            found = player.decide([questions[place] for place in some], chance)
            decided.update(zip(some, found, strict=True))
    return [decided[place] for place in range(len(questions))]


@dataclass(eq=False)
class Player:
    """One version of what is served. With `far`, the `script` is the agent's fallback.

    Without, the script answers everything, and the agent is untrained: it only reads requests,
    and knows which actions are legal.
    """

    agent: Agent
    version: str
    script: Script | None = None
    far: float | None = None

    def __post_init__(self) -> None:
        self.env_spec, policies = self.agent._env_spec, self.agent._model.policies
        self.threads = acting_threads(policies.values())
        self._acting = Acting(self.threads)
        far = math.inf if self.far is None else self.far
        self._ranges = {group: Ranges(policy, far) for group, policy in policies.items()}
        self._is_class = bool(self.script and isinstance(self.script.policy, type))
        self.remembers = self._is_class or any(one.memory_size for one in policies.values())
        self._runner = functools.lru_cache(MOST_SIZES)(self._new_runner)

    def question(self, name: Any, obs: Any, mask: Any, carried: Carried) -> Question:
        """For the agent `name`, which is None if there is only one. A script is asked at once."""
        read = self._read(Query(0, name, obs, carried.state, mask))
        reason = self._unfamiliar(read)
        if not (self.script and self.script.policy and (self._is_class or self._by_script(reason))):
            return Question(self, read, reason, None, None)
        items = _set_sizes(read.agent._env_spec.groups[read.group])
        runner, spec = self._runner(read.group, tuple(items.items()))
        stored, legal = read.encoded
        (given,) = as_given(spec, stored if spec.table else unrounded(spec, obs, stored), legal)
        if spec.table:
            given.update(_numbers(spec.table, read.query.obs) | read.new)
        with self._acting:
            instance = carried.script or runner.begin(name)
            reply = runner.ask(instance, given, None if legal is None else legal[0])
        return Question(self, read, reason, instance, reply)

    def decide(self, questions: Sequence[Question], chance: Chance) -> list[Decided]:
        """They are of one kind, so the first speaks for all."""
        first, queries = questions[0], [one.read.query for one in questions]
        agent, group = first.read.agent, first.read.group
        policy = agent._model.policies[group]
        encoded = _joined([one.read.encoded for one in questions])
        replies = [one.reply for one in questions if one.reply and self._by_script(one.reason)]
        with self._acting:
            output = policy.forward(inputs := inputs_of(policy, queries, encoded, step=0))
            if not math.isfinite(output.raw.sum()):
                raise Refusal("observation", "`observation` has numbers too large for the policy.")
            if replies:
                own = _joined([Choice(one.continuous[None], one.discrete[None]) for one in replies])
                proposal = Proposal(own._replace(continuous=own.continuous.astype(np.float32)))
            elif self._by_script(first.reason):
                proposal = propose_any(policy, output, chance)
            else:
                proposal = propose(policy, output, self.agent.greedy, chance)
            mixed = mix(policy, output, proposal, chance)

        if first.read.new and output.memory is not None:  # what was not read is not remembered
            output = output._replace(memory=inputs.memory)
        states = Decision(group, queries, inputs, output, mixed.choice).states()
        actions = agent._decode(policy.spec, queries, mixed.choice)
        if replies and policy.continuous:
            exact = agent._decode(policy.spec, queries, own)
            actions = [
                (actions if drawn else exact)[row] for row, drawn in enumerate(mixed.explored)
            ]
        items = _set_sizes(policy.spec) or None
        return [
            Decided(
                action=plain(actions[row]),
                propensity=mixed.propensities[row],
                explored=mixed.explored[row],
                reason=question.reason,
                group=group,
                items=items,
                mask=None if encoded.mask is None else encoded.mask[row].tolist(),
                carried=Carried(states[row], question.instance),
            )
            for row, question in enumerate(questions)
        ]

    def _by_script(self, reason: str | None) -> bool:
        return self.script is not None and (self.far is None or reason is not None)

    def _unfamiliar(self, read: Read) -> str | None:
        if self.far is None:
            return None
        reasons = [
            f"The column `{name}` has {value!r}, which is new." for name, value in read.new.items()
        ]
        return " ".join(reasons) or self._ranges[read.group].exceeded_by(read.encoded.obs)

    def _read(self, query: Query) -> Read:
        try:
            return self._read_known(query)
        except Refusal:
            if not (self.script and (table := self.env_spec.table)):
                raise
            with _blaming("observation"):
                row, new = with_known_categories(table, query.obs)
            return self._read_known(query._replace(obs=row))._replace(new=new)

    def _read_known(self, query: Query) -> Read:
        with _blaming("observation"):
            group = self.agent._group_of(query)
            agent = self._sized_for(self.env_spec.groups[group], query)
            try:
                return Read(agent, group, query, agent._encode(group, [query], True), {})
            except BAD_INPUT:
                agent._encode(group, [query._replace(mask=None)], False)
                with _blaming("mask"):
                    raise

    def _sized_for(self, spec: Spec, query: Query) -> Agent:
        if not self.agent._has_sets:
            return self.agent
        for name, rows in row_counts(spec, query.obs).items():
            if rows > (most := max(MOST_ROWS, _set_sizes(spec)[name])):
                raise UsageError(f"{name} has {rows:,} rows, and may have {most:,}.")
        if len(resized := self.agent._resized) >= MOST_SIZES:
            del resized[next(iter(resized))]
        is_single = self.env_spec.kind == "single"
        return self.agent._sized_for([query.obs if is_single else {query.agent: query.obs}])

    def _new_runner(
        self, group: str, items: tuple[tuple[str, int], ...]
    ) -> tuple[ScriptRunner, Spec]:
        """With the spaces that the script sees."""
        assert self.script
        spec = self.env_spec.groups[group].with_items(dict(items))
        spec = replace(spec, parts=spec.seen)
        return runner_of(self.script, spec, (0,)), spec


def _joined(rows: list[Tree]) -> Tree:
    return rows[0] if len(rows) == 1 else map_arrays(lambda *each: np.concatenate(each), *rows)


def _numbers(table: Table, row: Any) -> dict[str, float]:
    """As they were sent, which may be more exactly than a policy reads them."""
    pairs = zip(table.observation, values_of(row, table.observation), strict=True)
    return {column.name: column.number(value) for column, value in pairs if not column.values}


def _set_sizes(spec: Spec) -> dict[str, int]:
    return {p.name: p.shape[0] for p in spec.parts if p.kind == "set" and not p.sequence}


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise Refusal(field, f"`{field}`: {error}") from None
    except BAD_INPUT:
        raise Refusal(field, f"`{field}` does not have the form in /openapi.json.") from None


def plain(value: Any) -> Any:
    """With lists and numbers in place of arrays."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(child) for key, child in value.items()}
    return list(map(plain, value)) if isinstance(value, tuple | list) else value
