"""The section `sweep` of a settings file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from policies.errors import UsageError, nearest
from rollick.config.files import naming_lines, read_settings
from rollick.config.nested import KeyPath, dotted, joined, merge, walk
from rollick.config.types import (
    Choice,
    Maybe,
    MayBeEmpty,
    Proportion,
    Real,
    Section,
    Seed,
    Steps,
    Whole,
)
from rollick.config.validation import BadSetting, explained, keys, validate

MOST_TRIALS = 10_000
KINDS = "uniform", "log_uniform", "integers", "choice"
NOT_SWEPT = {
    "seed": "List the seeds in `sweep.seeds`",
    "out": "Each trial gets a folder under --out",
    "address": "All trials run on one cluster. Set it outside `sweep`",
}

Count = Annotated[Whole, Field(ge=1, le=MOST_TRIALS)]
ListedSeed = Annotated[Whole, Field(ge=0, lt=2**62)]
# `true` turns a section on with its defaults.
Switch = BeforeValidator(lambda value: {} if value is True else None if value is False else value)


class Range(NamedTuple):
    """`values` are the lowest and the highest, or for the kind `choice` all of them."""

    kind: str
    values: list[Any]

    def limit(self, number: float) -> float:
        """The number inside the range, to three digits, or more if the range is narrow."""
        low, high = self.values
        if self.kind != "integers":
            size = max(abs(low), abs(high)) / (high - low)
            number = float(f"{number:.{2 + len(str(int(size)))}g}")
        return min(max(number, low), high)


class EarlyStopping(Section):
    after_steps: Maybe[Steps] = None
    reduction: Annotated[Whole, Field(ge=2)] = 3


class Population(Section):
    size: Annotated[Count, Field(ge=2)] = 8
    every_steps: Maybe[Steps] = None
    resample: Proportion = 0.25


class SweepSettings(Section):
    """docs/sweeps.md describes each of these."""

    seeds: Annotated[list[ListedSeed], Field(min_length=1)] | None = None
    grid: MayBeEmpty[dict[str, Any]] = Field({})
    random: MayBeEmpty[dict[str, Any]] = Field({})
    samples: Count = 10
    metric: Maybe[str] = None
    mode: Choice[Literal["max", "min"]] = "max"
    concurrent: Maybe[Count] = None
    early_stopping: Annotated[EarlyStopping | None, Switch] = None
    population: Annotated[Population | None, Switch] = None

    @property
    def lists(self) -> dict[str, list[Any]]:
        """The grid, by dotted key."""
        return {key: _list(key, values) for key, values in dotted(self.grid)}

    @property
    def ranges(self) -> dict[str, Range]:
        given = {joined(path): one for path, one in walk(self.random, enters=_is_section)}
        return {key: _range(f"sweep.random.{key}", one) for key, one in given.items()}

    @property
    def swept(self) -> list[str]:
        return list(self.lists | self.ranges)


def read_sweep(path: Path, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], SweepSettings]:
    """The settings that all trials share, and the checked section."""
    base = merge(read_settings(path), overrides)
    if not isinstance(given := base.pop("sweep", None), Mapping) or not given:
        example = "sweep: {seeds: [0, 1], grid: {lr: [1e-3, 3e-4]}}"
        raise UsageError(f"{path} needs a section such as `{example}`.")
    base.pop("out", None)
    with naming_lines([path], overrides):
        section = _validate(given)
        _refuse_combinations(section)
    for key in dict(dotted(merge(overrides))):
        if key in section.swept or (key == "seed" and section.seeds):
            where = f"{'grid' if key in section.lists else 'random'}.{key}"
            raise UsageError(
                f"--set {key} would have no effect, because the sweep chooses it. "
                f"Set `sweep.{'seeds' if key == 'seed' else where}` instead."
            )
    return base, section


class _Seeded(Section):
    seed: Seed


def seed_of(base: Mapping[str, Any]) -> int:
    """The shared settings' seed. It draws the trials, so it is read before they are checked."""
    return validate(_Seeded, {"seed": base.get("seed", 0)}).seed


def _validate(given: Mapping[str, Any]) -> SweepSettings:
    try:
        return SweepSettings.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = ".".join(["sweep", *(part for part in error["loc"] if isinstance(part, str))])
    if error["type"] == "extra_forbidden":
        known = [*keys(SweepSettings, "sweep."), "sweep.early_stopping", "sweep.population"]
        raise BadSetting(
            f"There is no setting `{key}`. The nearest is `{nearest(key, known)}`. The settings "
            "to vary go under `sweep.grid` or `sweep.random`.",
            key,
        )
    raise BadSetting(explained(error, key), key)


def _list(name: str, values: Any) -> list[Any]:
    key = f"sweep.grid.{name}"
    if not isinstance(values, list) or not values:
        raise BadSetting(
            f"`{key}` cannot be {values!r:.80}: list the values to try, in [brackets]. A range "
            "goes under `sweep.random`.",
            key,
        )
    return values


def _is_section(_path: KeyPath, given: Mapping[str, Any]) -> bool:
    """Whether it holds ranges, and is not itself one, as `{uniform: [0, 1]}` is."""
    return bool(given) and all(isinstance(value, Mapping) for value in given.values())


def _range(key: str, given: Any) -> Range:
    def refusal(fix: str) -> BadSetting:
        return BadSetting(f"`{key}` cannot be {given!r:.80}: {fix}.", key)

    if not isinstance(given, Mapping) or len(given) != 1 or next(iter(given)) not in KINDS:
        raise refusal(
            "write one of {uniform: [LOW, HIGH]}, {log_uniform: [LOW, HIGH]}, "
            "{integers: [LOW, HIGH]} or {choice: [A, B, C]}"
        )
    ((kind, values),) = given.items()
    if kind == "choice":
        if not isinstance(values, list) or not values:
            raise refusal("list the values to choose from, in [brackets]")
        return Range(kind, values)
    ends: Any = tuple[Whole, Whole] if kind == "integers" else tuple[Real, Real]
    try:
        low, high = TypeAdapter(ends, config={"allow_inf_nan": False}).validate_python(values)
    except ValidationError:
        numbers = "whole numbers" if kind == "integers" else "numbers"
        raise refusal(f"give two {numbers}, as [LOW, HIGH]") from None
    if low >= high:
        raise refusal("the first number must be below the second")
    if kind == "log_uniform" and low <= 0:
        raise refusal("both numbers must be above 0. For a range from 0, use `uniform`")
    return Range(kind, [low, high])


def _refuse_combinations(section: SweepSettings) -> None:
    lists, ranges, given = section.lists, section.ranges, section.model_fields_set
    for key in section.swept:
        if key in NOT_SWEPT:
            raise UsageError(f"A sweep cannot vary `{key}`. {NOT_SWEPT[key]}.")
    if "samples" in given and not ranges:
        raise UsageError("`sweep.samples` counts draws from `sweep.random`. Give that too.")
    if not section.population:
        if both := [key for key in lists if key in ranges]:
            raise UsageError(f"`{both[0]}` is in both `sweep.grid` and `sweep.random`. Keep one.")
        return
    if not ranges:
        raise UsageError("`sweep.population` varies the settings in `sweep.random`. Give some.")
    for name in ("seeds", "samples", "early_stopping", "concurrent"):
        if name in given and getattr(section, name):
            raise UsageError(f"`sweep.{name}` does not go with `sweep.population`. Leave it out.")
    for key, values in lists.items():
        if key not in ranges:
            raise UsageError(
                f"In a population, `sweep.grid.{key}` gives the values to start from. Give its "
                f"range too, as `sweep.random.{key}`."
            )
        kind, ends = ranges[key]
        for value in values if kind != "choice" else ():
            if not isinstance(value, int | float) or not ends[0] <= value <= ends[1]:
                raise UsageError(
                    f"`sweep.grid.{key}` starts from {value!r}, which is not within "
                    f"`sweep.random.{key}`. Give a number from {ends[0]} to {ends[1]}."
                )
