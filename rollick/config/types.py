"""The types of settings, with parsers for the usual ways of writing numbers and words."""

import os
import re
from decimal import Decimal
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from policies.errors import UsageError

# `100.000` is a hundred to some people, and a hundred thousand to others.
GROUPED_BY_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}")
GROUPED = re.compile(r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?:[\s']\d{3})+|(?:\.\d{3}){2,})")
SMALLEST_RESOURCE = 0.0001
MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}


def _number(value: Any) -> Any:
    """Reads `1e6` and `1_000` typed as text. A bool is refused."""
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    if not isinstance(value, str):
        return value
    try:
        return int(value) if value.strip().isdigit() else float(value)
    except ValueError:
        hint = ", with a point before its decimals" if "," in value else ""
        raise ValueError(f"it should be a number{hint}") from None


def _count(value: Any) -> Any:
    """Reads a number, and also counts such as `100k`, `1.5M` and `1,000,000`."""
    text = value.strip() if isinstance(value, str) else ""
    if GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    if found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmbg])", text.lower()):
        return Decimal(found[1]) * MULTIPLES[found[2]]
    if GROUPED_BY_POINT.fullmatch(text):
        raise ValueError(
            f"it should be a whole number with no point, such as {text.replace('.', '')}"
        )
    return _number(value)


def as_whole(key: str, value: float | str) -> int:
    try:
        if (number := _count(value)) == int(number):
            return int(number)
    except (ValueError, OverflowError):
        pass
    raise UsageError(f"`{key}` cannot be {value!r}: it should be a whole number.")


def _seconds(value: Any) -> Any:
    """Reads `1:30` as 90."""
    if isinstance(value, str) and re.fullmatch(r"\d+(:[0-5]?\d)+(\.\d*)?", value):
        return sum(float(part) * 60**n for n, part in enumerate(reversed(value.split(":"))))
    return value


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _action_range(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in ("auto", "bounds"):
        return value.lower()
    value = value.tolist() if hasattr(value, "tolist") else value
    if not (isinstance(value, list | tuple) and len(value) == 2):
        raise ValueError("it should be auto, bounds, or [low, high]")
    try:
        return [[*map(float, end)] if np.ndim(end) else float(end) for end in value]
    except (TypeError, ValueError):
        raise ValueError("low and high should each be a number, or a list of numbers") from None


def _nothing(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("none", "null") else value


def _word(value: Any) -> Any:
    return "none" if value is None else value.strip().lower() if isinstance(value, str) else value


def _resources(given: dict[str, float]) -> dict[str, float]:
    """Ray would take `cpu` for a custom resource, and wait for a node that has it."""
    usual = {"cpu": "CPU", "gpu": "GPU", "memory": "memory"}
    resources = {}
    for name, amount in given.items():
        name = usual.get(name.lower().removeprefix("num_").removesuffix("s"), name)
        if 0 < amount < SMALLEST_RESOURCE or (amount > 1 and amount % 1):
            raise ValueError(
                f"Ray takes a whole number of {name}, or a fraction from {SMALLEST_RESOURCE} to 1"
            )
        resources[name] = amount
    return resources


def _several(value: Any) -> Any:
    is_one = isinstance(value, str | os.PathLike) or callable(value)
    return [] if value is None else [value] if is_one else value


def _sets(value: Any) -> Any:
    """A list of keys names no key for the rows that are there."""
    listed = _several(value)
    is_keys = isinstance(listed, list | tuple) and all(isinstance(key, str) for key in listed)
    return dict.fromkeys(listed) if is_keys else value


T = TypeVar("T")
Maybe = Annotated[T | None, BeforeValidator(_nothing)]
Choice = Annotated[T, BeforeValidator(_word)]
# A section may be empty in YAML, as when all the lines under its key are commented out.
MayBeEmpty = Annotated[T, BeforeValidator(lambda value: {} if value is None else value)]
Arguments = MayBeEmpty[dict[str, Any]]
Items = Annotated[list[Any], BeforeValidator(lambda value: [] if value is None else value)]
CallableOrName = Annotated[Any, BeforeValidator(_nothing)]
PathText = Annotated[str, BeforeValidator(_path)]
Whole = Annotated[int, BeforeValidator(_count)]
Real = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[Real, Field(gt=0)]
Seconds = Annotated[Positive, BeforeValidator(_seconds)]
Weight = Annotated[Real, Field(ge=0)]
Resources = Annotated[MayBeEmpty[dict[str, Weight]], AfterValidator(_resources)]
Paths = Annotated[list[PathText], BeforeValidator(_several)]
Several = Annotated[list[Any], BeforeValidator(_several)]
Keys = Annotated[list[str], BeforeValidator(_several)]
ActionRange = Annotated[Any, BeforeValidator(_action_range)]
Sets = Annotated[dict[str, Maybe[str]], BeforeValidator(_sets)]
Proportion = Annotated[Real, Field(ge=0, le=1)]
Rate = Annotated[Real, Field(gt=0, le=1)]
Bins = Annotated[Whole, Field(ge=2, le=1001)]
Steps = Annotated[Whole, Field(ge=1, le=10**15)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]
Rows = Annotated[Whole, Field(ge=1, le=2**24)]
Width = Annotated[Whole, Field(ge=1, le=16_384)]
Entries = Annotated[list[str | dict[str, list[Width]]], BeforeValidator(_several)]
Layers = Annotated[tuple[Width, ...], Field(max_length=32)]


class Section(BaseModel):
    """A group of settings. A field's docstring is its entry in the settings reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def to_dict(self, given_only: bool = False) -> dict[str, Any]:
        """Unlike `model_dump`, it leaves the values of the user's arguments as they are."""
        return {
            name: _as_plain(value, given_only)
            for name, value in self
            if not given_only or name in self.model_fields_set
        }

    def with_value(self, key: str, value: Any) -> Self:
        """A copy with `value` at the dotted `key`. It is not checked, so it must be our own."""
        name, _, rest = key.partition(".")
        if rest:
            value = dict(self)[name].with_value(rest, value)
        return self.model_copy(update={name: value})


def _as_plain(value: Any, given_only: bool) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], Section):
        return [section.to_dict(given_only) for section in value]
    return value.to_dict(given_only) if isinstance(value, Section) else value
