"""An agent that learned from an imported table, and speaks in its columns and values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from policies.action_selection import Choice
from policies.errors import UsageError
from policies.spec import Spec
from policies.table import Table, folded, is_named, listed
from rollick.agent import Agent
from rollick.agent_inputs import Encoded, Query
from rollick.demos.table_spaces import answers


class TableAgent(Agent):
    """A row by column name gets a dict. Values in the columns' order get an array in theirs."""

    def act_batch(
        self, observations: Any, states: Any = None, masks: Any = None, *args: Any, **kwargs: Any
    ) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """`observations` and `masks` may also be a DataFrame, or a dict of columns."""
        return super().act_batch(_rows(observations), states, _rows(masks), *args, **kwargs)

    def _encode(self, group: str, queries: list[Query], needs_mask: bool) -> Encoded:
        table = self._model.policies[group].spec.table
        assert table
        rows = [
            query._replace(obs=table.observe(query.obs), mask=_mask(table, query, needs_mask))
            for query in queries
        ]
        return super()._encode(group, rows, needs_mask)

    def _decode(self, spec: Spec, queries: list[Query], choice: Choice) -> list[Any]:
        found = answers(spec, choice.continuous, choice.discrete)
        actions: list[Any] = []
        for query, answer in zip(queries, found, strict=True):
            values = list(answer.values())
            dtype = None if len(set(map(type, values))) == 1 else object
            actions.append(answer if is_named(query.obs) else np.array(values, dtype))
        return actions


def _rows(given: Any) -> Any:
    """Column by column, because a DataFrame's own rows turn large whole numbers into floats."""
    if not (hasattr(given, "columns") or isinstance(given, Mapping)):
        return given
    names = list(getattr(given, "columns", given))
    try:
        rows = zip(*(given[name] for name in names), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]
    except (TypeError, ValueError):
        raise UsageError("Give a list of rows, a DataFrame, or columns of equal length.") from None


def _mask(table: Table, query: Query, needed: bool) -> Any:
    """The call's, or else the row's own columns."""
    given = query.obs if query.mask is None else query.mask
    if not table.mask or (query.mask is not None and not is_named(given)):
        return query.mask
    if is_named(given) and set(map(folded, table.mask)) & set(map(folded, given.keys())):
        return table.legal(given)
    if needed:
        raise UsageError(
            f"This policy learned with a mask. Give the row {listed(table.mask)} too, or pass "
            "their values as `mask`."
        )
    return None
