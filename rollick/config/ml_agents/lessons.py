"""A trainer file's `environment_parameters`, as the `parameters` and `curriculum` of a run."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from rollick.config.ml_agents.schema import Criteria, Curriculum, Lesson, read
from rollick.config.types import GROUPED_BY_POINT
from rollick.config.validation import BadSetting

Lessons = Mapping[str, list[Lesson]]

log = logging.getLogger("rollick")


def read_lessons(parameters: Mapping[str, Any]) -> Lessons:
    """A parameter without a curriculum has one lesson."""
    found = {}
    for name, given in parameters.items():
        key = f"environment_parameters.{name}"
        if isinstance(given, Mapping) and "curriculum" in given:
            found[name] = read(Curriculum, given, key).curriculum
        else:
            found[name] = [Lesson(name=name, value=given)]
        found[name] = [one.with_value("value", _numbers(one.value)) for one in found[name]]
        for lesson in found[name][:-1]:
            if not (criteria := lesson.completion_criteria):
                message = f"The lesson {lesson.name} of `{key}` never ends"
                raise BadSetting(f"{message}. Give it `completion_criteria`.", key)
            if criteria.measure == "progress" and not 0 <= criteria.threshold <= 1:
                message = f"In the lesson {lesson.name} of `{key}`, the `threshold` of progress"
                raise BadSetting(f"{message} must be from 0 to 1.", key)
    return found


def _numbers(value: Any) -> Any:
    """A settings file leaves `9.810` as text, since a count might mean thousands by it."""
    if isinstance(value, Mapping):
        return {key: _numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_numbers, value))
    return float(value) if isinstance(value, str) and GROUPED_BY_POINT.fullmatch(value) else value


def stages(lessons: Lessons, clocks: Mapping[str, tuple[str, int]]) -> list[dict[str, Any]]:
    """A track for each parameter that changes. `clocks` has, for each of the build's behaviours,
    the metric that counts its steps, and its `max_steps`.
    """
    found = []
    for name, own in lessons.items():
        ends = [_condition(criteria, clocks, lessons) for criteria in _ends(name, own, clocks)]
        for lesson, end in zip(own, [*ends, {}] if ends else [], strict=False):
            found.append({"track": name, "env_args": {"parameters": {name: lesson.value}}} | end)
    return found


def _ends(name: str, lessons: list[Lesson], clocks: Mapping[str, Any]) -> Iterator[Criteria]:
    """Of the lessons that can end."""
    for lesson in lessons[:-1]:
        assert lesson.completion_criteria
        if (behaviour := lesson.completion_criteria.behavior) not in clocks:
            message = "`%s` stays in the lesson %s, which waits for %s. The build has only %s."
            log.warning(message, name, lesson.name, behaviour, ", ".join(clocks))
            return
        yield lesson.completion_criteria


def _condition(
    criteria: Criteria, clocks: Mapping[str, tuple[str, int]], lessons: Lessons
) -> dict[str, Any]:
    """A lesson ends above its threshold, and a stage at it."""
    stage: dict[str, Any] = {"min_episodes": max(criteria.min_lesson_length, 1)}
    if criteria.measure == "progress":
        metric, max_steps = clocks[criteria.behavior]
        until = {metric: math.floor(criteria.threshold * max_steps) + 1}
        if criteria.min_lesson_length:  # which is known only after `min_episodes`
            until["length_mean"] = 0
        return stage | {"until": until}
    metric = "return_mean" if len(clocks) == 1 else f"{criteria.behavior}/return_mean"
    stage["until"] = {metric: math.nextafter(criteria.threshold, math.inf)}
    window = _kept_returns(criteria.behavior, lessons)
    return stage | {"window": window, "smoothing": criteria.signal_smoothing}


def _kept_returns(behaviour: str, lessons: Lessons) -> int:
    """ML-Agents keeps as many as the longest of all the lessons that wait for the behaviour."""
    ends = filter(None, (one.completion_criteria for own in lessons.values() for one in own))
    return max(1, *(end.min_lesson_length for end in ends if end.behavior == behaviour))
