"""A trainer file's `environment_parameters`, as the `parameters` and `curriculum` of a run.

There each parameter has its own lessons, and here a run has one row of stages. So a stage ends
where the next lesson of any parameter does.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any

from rollick.config.ml_agents.schema import Criteria, Curriculum, Lesson, read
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
        for lesson in found[name][:-1]:
            if not (criteria := lesson.completion_criteria):
                message = f"The lesson {lesson.name} of `{key}` never ends"
                raise BadSetting(f"{message}. Give it `completion_criteria`.", key)
            if criteria.measure == "progress" and not 0 <= criteria.threshold <= 1:
                message = f"In the lesson {lesson.name} of `{key}`, the `threshold` of progress"
                raise BadSetting(f"{message} must be from 0 to 1.", key)
    return found


def first_values(lessons: Lessons) -> dict[str, Any]:
    return {name: own[0].value for name, own in lessons.items()}


def stages(lessons: Lessons, clocks: Mapping[str, tuple[str, int]]) -> list[dict[str, Any]]:
    """`clocks` has, for each of the build's behaviours, the metric that counts its steps and its
    `max_steps`. It is empty if no parameter ever changes.
    """
    ends = {name: _ends(name, own, clocks) for name, own in lessons.items()}
    _refuse_independent(ends)
    places, found = {name: 0 for name in lessons if ends[name]}, list[dict[str, Any]]()
    while places:
        values = {name: lessons[name][at].value for name, at in places.items()}
        found.append({"env_args": {"parameters": values}})
        waiting = {name: ends[name][at] for name, at in places.items() if at < len(ends[name])}
        if not waiting:
            break
        first = min(waiting.values(), key=lambda one: (one.threshold, one.min_lesson_length))
        found[-1] |= _condition(first, clocks)
        for name, criteria in waiting.items():
            is_met = criteria.min_lesson_length <= first.min_lesson_length
            places[name] += is_met and criteria.threshold == first.threshold
    return found


def _ends(name: str, lessons: list[Lesson], clocks: Mapping[str, Any]) -> list[Criteria]:
    """Of the lessons that can end."""
    ends = []
    for lesson in lessons[:-1]:
        assert lesson.completion_criteria
        if (behaviour := lesson.completion_criteria.behavior) not in clocks:
            message = "`%s` stays in the lesson %s, which waits for %s. The build has only %s."
            log.warning(message, name, lesson.name, behaviour, ", ".join(clocks))
            break
        ends.append(lesson.completion_criteria)
    return ends


def _refuse_independent(ends: Mapping[str, list[Criteria]]) -> None:
    """Thresholds have an order only if they are of one measure, or all parameters have the same."""
    measures = {name: [(one.behavior, one.measure) for one in own] for name, own in ends.items()}
    changing = [name for name in ends if ends[name]]
    are_alike = all(ends[name] == ends[changing[0]] for name in changing)
    if not are_alike and len({one for own in measures.values() for one in own}) > 1:
        key = f"environment_parameters.{changing[-1]}"
        raise BadSetting(
            f"Rollick cannot honour `{key}` beside `{changing[0]}`: a run has one row of stages. "
            "Give the `completion_criteria` of all parameters one `behavior` and one `measure`.",
            key,
        )


def _condition(criteria: Criteria, clocks: Mapping[str, tuple[str, int]]) -> dict[str, Any]:
    """A lesson ends above its threshold, and a stage at it."""
    until: dict[str, float]
    if criteria.measure == "progress":
        metric, max_steps = clocks[criteria.behavior]
        until = {metric: math.floor(criteria.threshold * max_steps) + 1}
        if criteria.min_lesson_length:  # which is known only after `min_episodes`
            until["length_mean"] = 0
    else:
        metric = "return_mean" if len(clocks) == 1 else f"{criteria.behavior}/return_mean"
        until = {metric: math.nextafter(criteria.threshold, math.inf)}
    return {"until": until, "min_episodes": max(criteria.min_lesson_length, 1)}
