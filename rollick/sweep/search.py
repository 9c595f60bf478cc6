"""A sweep's grid, ranges and schedulers, as Ray Tune has them."""

import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search.variant_generator import generate_variants

from rollick.sweep.schema import Range, SweepSettings

# The keys of a trial's report that the schedulers read.
ROUND, SCORE = "round", "score"
WAITING = "PENDING", "PAUSED"


def candidates(
    lists: Mapping[str, list[Any]], ranges: Mapping[str, Range], draws: int, seed: int
) -> list[dict[str, Any]]:
    """Each draw from `ranges`, with each point of the grid. More `draws` leave the first alone."""
    # Tune gets indices, as it would look for ranges inside a value that is a list or a dict.
    space = {key: tune.grid_search(list(range(len(values)))) for key, values in lists.items()}
    space |= {key: _domain(ranges[key]) for key in sorted(ranges)}
    found = []
    for draw in range(draws):
        generator = np.random.default_rng([seed, draw])
        for _, point in generate_variants(space, constant_grid_search=True, random_state=generator):
            values = {key: values[point[key]] for key, values in lists.items()}
            found.append(values | from_tune(ranges, point))
    return found


def _domain(one: Range) -> Any:
    if one.kind == "choice":
        return tune.choice(_choices(one))
    low, high = one.values
    if one.kind == "integers":
        return tune.randint(low, high + 1)
    return tune.loguniform(low, high) if one.kind == "log_uniform" else tune.uniform(low, high)


def _choices(one: Range) -> list[str]:
    return [json.dumps(value, default=str) for value in one.values]


def to_tune(ranges: Mapping[str, Range], values: Mapping[str, Any]) -> dict[str, Any]:
    """A choice becomes text. Tune keeps an int whole, so other numbers become floats."""
    forms: dict[str, Any] = {"choice": partial(json.dumps, default=str), "integers": int}
    return {key: forms.get(one.kind, float)(values[key]) for key, one in ranges.items()}


def from_tune(ranges: Mapping[str, Range], config: Mapping[str, Any]) -> dict[str, Any]:
    """Tune's perturbations may leave a range, and are brought back into it."""
    values = {}
    for key, one in ranges.items():
        if one.kind == "choice":
            values[key] = json.loads(config[key])
        else:
            values[key] = (int if one.kind == "integers" else float)(one.limit(config[key]))
    return values


def space(ranges: Mapping[str, Range]) -> dict[str, Any]:
    return {key: _domain(one) for key, one in ranges.items()}


class _InTurns(PopulationBasedTraining):  # type: ignore[misc]
    """Of the members that wait for room, the one that has waited longest goes next.

    Tune takes the one with the fewest rounds. A member that has gone back to a waiting donor's
    round ties with it, and may then be chosen again and again, so that neither advances.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        waiting = (one for one in tune_controller.get_trials() if one.status in WAITING)
        return min(waiting, key=lambda one: one.run_metadata.last_result_time, default=None)


def scheduler(section: SweepSettings, rounds: float) -> Any:
    """None for a sweep that runs every trial to its end, which comes after `rounds`."""
    common = {"time_attr": ROUND, "metric": SCORE, "mode": section.mode}
    if section.early_stopping:
        factor, most = section.early_stopping.reduction, math.ceil(rounds)
        return ASHAScheduler(**common, max_t=most, reduction_factor=factor, stop_last_trials=False)
    if not section.population:
        return None
    ranges = section.ranges
    # Given a list, Tune moves to a neighbour in it.
    lists = {key: _choices(one) for key, one in ranges.items() if one.kind == "choice"}
    # It is asynchronous, because the synchronous form waits for ever for a member that has failed.
    return _InTurns(
        **common,
        perturbation_interval=1,
        hyperparam_mutations=space(ranges) | lists,
        resample_probability=section.population.resample,
        custom_explore_fn=lambda config: config | to_tune(ranges, from_tune(ranges, config)),
        require_attrs=False,
        log_config=False,
    )
