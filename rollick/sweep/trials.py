"""From a sweep's settings to its trials, each checked as `train` would check it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from policies.errors import UsageError
from rollick.algorithms import resolve
from rollick.config.ml_agents.translation import separate
from rollick.config.nested import is_arguments, merge
from rollick.config.schema import Settings
from rollick.config.validation import BadSetting
from rollick.loading import trust
from rollick.sweep import search
from rollick.sweep.folder import VERSION
from rollick.sweep.schema import MOST_TRIALS, SweepSettings, seed_of
from rollick.training import tasks
from rollick.training.plan import Plan, make_plan

Values = Mapping[str, Any]

# By default, the first check of early stopping and a population's round are this part of `steps`.
FIRST_CHECK, ROUND = 1 / 8, 1 / 10
FIXED_IN_A_POPULATION = "algo", "env", "steps", "workers", "learners", "device", "eval", "model"
# A round with fewer steps than this for each environment may be too short for its episodes.
SHORT_ROUND = 2000
OF_EPISODES = (
    "return_mean",
    "total_return_mean",
    "length_mean",
    "learner_return_mean",
    "win_rate",
    "info_",
)


@dataclass(frozen=True)
class Trial:
    """`values` are the swept settings. `settings` are all that were given, for `train`.

    `resolved` also has the defaults, and `stored` is that as a run stores it.
    """

    values: dict[str, Any]
    seed: int
    settings: dict[str, Any]
    resolved: Settings
    stored: dict[str, Any]
    in_scene: bool


@dataclass(frozen=True)
class Sweep:
    """`base` has the settings that all trials share. Each reports to Tune after `every_steps`.

    `begun_in` is the version of the sweep's files when it began.
    """

    base: dict[str, Any]
    section: SweepSettings
    trials: list[Trial]
    metric: str
    every_steps: int | None
    begun_in: int

    @property
    def is_evaluated(self) -> bool:
        return self.metric.startswith("eval_")


def plain(value: Any) -> str:
    """A value as JSON, by which values are compared."""
    return json.dumps(value, default=str)


def describe(values: Values) -> str:
    return ", ".join(f"{key}={plain(value)}" for key, value in values.items())


def plan_sweep(base: Values, section: SweepSettings, begun_in: int = VERSION) -> Sweep:
    """A sweep that began in version 1 goes on with the metric that it has acted on."""
    if separate([base])[0]:
        raise UsageError(
            "A sweep takes Rollick's settings, and this is a trainer file. Train with it once, and "
            "add the `sweep` section to a copy of that run's config.yaml."
        )
    # Many small runs use cores better than few large ones, and do not depend on the machine.
    base = merge({"workers": 0}, base)
    draws = section.samples if section.ranges and not section.population else 1
    count = math.prod(map(len, section.lists.values())) * draws * len(section.seeds or [0])
    if count > MOST_TRIALS:
        raise UsageError(f"The sweep has {count:,} trials. Narrow it to at most {MOST_TRIALS:,}.")
    seed = seed_of(base)
    if section.population:
        trials = _members(base, section, seed, section.population.size)
    else:
        found = search.candidates(section.lists, section.ranges, draws, seed)
        trials = []
        for values in {plain(values): values for values in found}.values():
            settings, plan = _check(base, values)
            for one in dict.fromkeys(section.seeds or [seed]):
                trials.append(_trial(values, one, settings, plan))
    all_settings = [trial.resolved for trial in trials]
    has_env = all(trial.stored["env"] for trial in trials)
    needs_evaluation = has_env and (section.population or any(map(_needs_evaluation, all_settings)))
    metric = _metric(section, trials, bool(needs_evaluation) and begun_in > 1)
    interval = _interval(section, metric, all_settings)
    sweep = Sweep(dict(base), section, trials, metric, interval, begun_in)
    if interval and begun_in > 1:
        _refuse_unlike_scores(sweep)
    return sweep


def _trial(values: dict[str, Any], seed: int, settings: Values, plan: Plan) -> Trial:
    given, stored = {**settings, "seed": seed}, plan.stored_settings()
    return Trial(values, seed, given, plan.settings, stored, plan.env_spec.is_scene)


def _refuse_unlike_scores(sweep: Sweep) -> None:
    """Early stopping and a population compare trials with each other while they train."""
    kind = "sweep.population" if sweep.section.population else "sweep.early_stopping"
    found = {task_of(sweep, trial) for trial in sweep.trials}
    first = sweep.trials[0]
    if sweep.section.population:
        for key, one in sweep.section.ranges.items():
            varied = (merge(first.stored, {key: value}) for value in one.values)
            found |= {task_of(sweep, replace(first, stored=stored)) for stored in varied}
    if not sweep.is_evaluated and any(_moves(trial.resolved) for trial in sweep.trials):
        raise UsageError(
            f"`{kind}` cannot compare `{sweep.metric}`, as each trial has its own stage or "
            "opponents. Leave `sweep.metric` out, so that trials are evaluated on one task."
        )
    if any(key.partition(".")[0] == "constraints" for key in sweep.section.swept):
        raise UsageError(f"`{kind}` cannot compare scores under different limits. Leave one out.")
    if len(found) > 1:
        raise UsageError(
            f"`{kind}` cannot compare scores from different environments or opponents. Set "
            "`eval.every_steps`, and fix what the sweep varies for evaluation, in `eval.env_args`, "
            "`eval.env`, `eval.wrappers` or `eval.opponents`."
        )
    each = (sweep.every_steps or 0) // (first.resolved.envs_per_worker * first.resolved.all_workers)
    if sweep.section.population and sweep.metric.startswith(OF_EPISODES) and each < SHORT_ROUND:
        raise UsageError(
            f"Each environment is reset after a round, which is about {each} of its steps, so "
            f"`{sweep.metric}` would miss longer episodes. Leave `sweep.metric` out, so that "
            "members are evaluated, or raise `sweep.population.every_steps`."
        )


def task_of(sweep: Sweep, trial: Trial) -> str:
    """Equal for trials whose scores compare, once they are in the same stage."""
    limits = repr(sorted(trial.stored["constraints"].items()))
    if sweep.is_evaluated:
        return tasks.evaluated_task(trial.stored) + limits
    own_past = trial.stored.get("self_play") and trial.values
    return repr([tasks.trained_task(trial.stored, -1), trial.stored.get("data"), own_past]) + limits


def _needs_evaluation(settings: Settings) -> bool:
    """Training's episodes do not show if a policy keeps its limits in its own mode of play."""
    return _moves(settings) or bool(settings.constraints)


def _moves(settings: Settings) -> bool:
    """Whether the task on which it trains depends on how far it has come."""
    return bool(settings.curriculum or getattr(settings, "self_play", False))


def _members(base: Values, section: SweepSettings, seed: int, size: int) -> list[Trial]:
    """Members take turns at the points of the grid, and draw the settings that it lacks."""
    drawn = {key: one for key, one in section.ranges.items() if key not in section.lists}
    starts = search.candidates(section.lists, {}, 1, seed)
    if len(starts) > size:
        raise UsageError(
            f"`sweep.grid` has {len(starts)} points to start from. Raise `sweep.population.size` "
            "to that."
        )
    members = []
    for index, draw in enumerate(search.candidates({}, drawn, size, seed)):
        values = starts[index % len(starts)] | draw
        settings, plan = _check(base, values)
        members.append(_trial(values, seed + index, settings, plan))
    for key, one in section.ranges.items():
        for value in one.values:
            # A member goes on with all that it has stored, the defaults too.
            other = _check(plan.stored_settings(), {key: value})[1]
            fixed = key.partition(".")[0] in FIXED_IN_A_POPULATION
            if fixed or (other.model_config.to_data(), other.env_spec) != (
                plan.model_config.to_data(),
                plan.env_spec,
            ):
                raise UsageError(
                    f"A population cannot vary `{key}`, because its members take over each "
                    "other's runs. Search for it without `sweep.population`."
                )
    return members


def _check(base: Values, values: Values) -> tuple[dict[str, Any], Plan]:
    """The settings that were given, in their stored form, which holds in any folder."""
    try:
        given = merge(base, values)
        checked = resolve.check(given)
        if checked.max_workers:
            raise UsageError("A trial has a fixed share of the cluster. Leave `max_workers` out.")
        plan = make_plan(checked, None)
    except UsageError as error:
        key = getattr(error, "key", "")
        if not values or (key and not any(f"{key}.".startswith(f"{one}.") for one in values)):
            raise
        line = f"sweep.grid.{key}" if isinstance(error, BadSetting) else ""
        raise BadSetting(f"In the sweep, with {describe(values)}: {error}", line) from None
    trust.remember(None, plan.stored_settings(), plan.code)  # trials may run under another home
    return _only(plan.stored_settings(), checked.to_dict(given_only=True)), plan


def _only(stored: Values, given: Values) -> dict[str, Any]:
    kept = {}
    for key, value in stored.items():
        if key in given:
            section = isinstance(value, Mapping) and isinstance(given[key], Mapping)
            kept[key] = _only(value, given[key]) if section and not is_arguments(key) else value
    return kept


def _metric(section: SweepSettings, trials: list[Trial], needs_evaluation: bool) -> str:
    evaluated = needs_evaluation or all(trial.resolved.eval.every_steps for trial in trials)
    usual = "total_return_mean" if all(trial.in_scene for trial in trials) else "return_mean"
    metric = section.metric or (f"eval_{usual}" if evaluated else usual)
    if metric.startswith("eval_") and not evaluated:
        raise UsageError(f"`sweep.metric` is {metric}, which needs `eval.every_steps`. Set that.")
    return metric


def _interval(section: SweepSettings, metric: str, trials: list[Settings]) -> int | None:
    """The steps between two reports. Each must fall on a line of metrics that has `metric`."""
    if section.population:
        key, given, part = "population.every_steps", section.population.every_steps, ROUND
    elif section.early_stopping:
        key, given = "early_stopping.after_steps", section.early_stopping.after_steps
        part = FIRST_CHECK
    else:
        return None
    evaluated = metric.startswith("eval_")
    periods = [one.eval.every_steps if evaluated else one.checkpoint_every_steps for one in trials]
    unit, steps = math.lcm(*filter(None, periods)), max(one.steps for one in trials)
    interval = given or max(math.ceil(steps * part / unit), 1) * unit
    if interval % unit:
        source = "eval.every_steps" if evaluated else "checkpoint_every_steps"
        raise UsageError(f"`sweep.{key}` is {interval}. Make it a multiple of `{source}`, {unit}.")
    if interval >= steps:
        raise UsageError(f"`sweep.{key}` is {interval}. Set it below `steps`, which is {steps}.")
    return interval


def to_train(sweep: Sweep, trial: Trial) -> dict[str, Any]:
    """The trial's settings, with those that it needs to share a machine and to report."""
    needed: dict[str, Any] = {"device": "cuda" if trial.resolved.device == "cuda" else "cpu"}
    needed |= {"threads": trial.resolved.threads or 1, "steps": trial.resolved.steps}
    if sweep.is_evaluated:
        every = trial.resolved.eval.every_steps or sweep.every_steps or trial.resolved.steps
        needed["eval"] = trial.settings.get("eval", {}) | {"every_steps": every}
        if sweep.every_steps:  # the trial waits for its score at each check
            needed["eval"]["parallel"] = False
    elif sweep.every_steps:
        needed["checkpoint_every_steps"] = (
            trial.resolved.checkpoint_every_steps or sweep.every_steps
        )
    cluster_only = "address", "wait_timeout_s"
    return {key: x for key, x in trial.settings.items() if key not in cluster_only} | needed
