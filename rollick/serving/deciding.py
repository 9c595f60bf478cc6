"""One decision: reading its request, and who answers it.

A request goes through the steps of `Agent.act`, which are taken one by one here.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from policies.errors import UsageError
from policies.policy import Inputs
from policies.spec import Spec
from rollick.agent import Agent, Decision
from rollick.agent_inputs import Query, row_counts
from rollick.serving.messages import Refusal
from rollick.serving.mixture import Chance, Proposal, mix, propose, propose_any
from rollick.serving.novelty import Ranges, with_known_categories
from rollick.serving.scripted import Instance, Scripted
from rollout.inference import RecurrentState, acting_threads
from rollout.process_state import Acting
from rollout.scripts import Script

# Attention over a set costs the square of its rows, and each size has a network of its own.
MOST_ROWS, MOST_SIZES = 1024, 128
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
    inputs: Inputs
    new: dict[str, Any]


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
        self._scripted = functools.lru_cache(MOST_SIZES)(self._new_scripted)

    def decide(self, name: Any, obs: Any, mask: Any, carried: Carried, chance: Chance) -> Decided:
        """For the agent `name`, which is None if there is only one."""
        with self._acting:
            agent, group, query, inputs, new = self._read(Query(0, name, obs, carried.state, mask))
            policy = agent._model.policies[group]
            output = policy.forward(inputs)
            if not math.isfinite(output.raw.sum()):
                raise Refusal("observation", "`observation` has numbers too large for the policy.")
            reason = self._unfamiliar(group, inputs, new)
            items = _set_sizes(policy.spec)

            instance, scripted = carried.script, None
            by_script = self.script is not None and (self.far is None or reason is not None)
            if self.script and self.script.policy and (by_script or self._is_class):
                runner = self._scripted(group, tuple(items.items()))
                instance = instance or runner.begin(name)
                scripted = runner.answer(instance, inputs, new)
            if by_script:
                proposal = Proposal(scripted) if scripted else propose_any(policy, output, chance)
            else:
                proposal = propose(policy, output, self.agent.greedy, chance)
            choice, propensity, explored = mix(policy, output, proposal, chance)

            if new and output.memory is not None:  # what could not be read is not remembered
                output = output._replace(memory=inputs.memory)
            decision = Decision(group, [query], inputs, output, choice)
            (answer,), (state,) = agent._actions([decision], 1), decision.states()
        if self.env_spec.kind != "single":
            (answer,) = answer.values() if isinstance(answer, dict) else answer
        return Decided(
            action=plain(answer),
            propensity=propensity,
            explored=explored,
            reason=reason,
            group=group,
            items=items or None,
            mask=None if inputs.mask is None else inputs.mask.tolist()[0],
            carried=Carried(state, instance),
        )

    def _unfamiliar(self, group: str, inputs: Inputs, new: dict[str, Any]) -> str | None:
        if self.far is None:
            return None
        reasons = [
            f"The column `{name}` has {value!r}, which is new." for name, value in new.items()
        ]
        return " ".join(reasons) or self._ranges[group].exceeded_by(inputs.obs)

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
                return Read(agent, group, query, agent._inputs(group, [query], True), {})
            except BAD_INPUT:
                agent._inputs(group, [query._replace(mask=None)], False)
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

    def _new_scripted(self, group: str, items: tuple[tuple[str, int], ...]) -> Scripted:
        assert self.script
        return Scripted(self.script, self.env_spec.groups[group].with_items(dict(items)))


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
