"""Lets a script speak in an imported table's columns and values, as a trained agent does."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from policies.errors import UsageError
from policies.spec import Spec
from policies.table import Table
from rollout.envs.returned import shown
from rollout.scripts import Script, ScriptRunner


class Row(dict[Any, Any]):
    """By column name, and also by position, so that a rule for an array fits its table too."""

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(f"{key}, as the observed columns are {', '.join(self)}")
        return list(self.values())[key]


def rows_of(spec: Spec, obs: Mapping[str, np.ndarray]) -> list[Row]:
    """From `[N, ...]` arrays by part."""
    assert spec.table
    stored = {part.kind: as_written(obs[part.name]).tolist() for part in spec.parts}
    nothing: list[Any] = [()] * len(next(iter(stored.values())))
    as_row = Table((), spec.table.observation).answer
    pairs = zip(stored.get("vector", nothing), stored.get("category", nothing), strict=True)
    return [Row(as_row(numbers, categories)) for numbers, categories in pairs]


def as_written(stored: np.ndarray) -> np.ndarray:
    """By their shortest decimals. In float32, 0.1 is above 0.1, and a rule's limit would move."""
    return stored.astype(str).astype(np.float64) if stored.dtype == np.float32 else stored


def runner_of(script: Script, spec: Spec, seed: tuple[int, ...]) -> ScriptRunner:
    as_action = partial(_action_of, script, spec) if spec.table else None
    return ScriptRunner(script, spec, seed, as_action)


def _action_of(script: Script, spec: Spec, answer: Any) -> Any:
    """The script answers by column name, or with the values in the columns' order."""
    assert spec.table
    try:
        action = spec.table.action_of(answer)
        for control in (one for one in spec.controls if one.low):
            amounts = np.array(action[control.path[0]] if control.path else action)
            if (amounts < control.low).any() or (amounts > control.high).any():
                raise UsageError(f"Its amounts go from {control.low} to {control.high}.")
    except UsageError as error:
        raise UsageError(
            f"{script.name} returned {shown(answer)}, which is not an action of the table. {error}"
        ) from None
    return action
