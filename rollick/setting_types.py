"""The types that settings have, read as people write them."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _number(value: Any) -> Any:
    """Reads `1e6` and `1_000` typed as text. `true` is no number."""
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    if isinstance(value, str) and not value.strip().isdigit():
        try:
            return float(value)
        except ValueError:
            raise ValueError("it should be a number") from None
    return value


def _nothing(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("none", "null") else value


def _word(value: Any) -> Any:
    return "none" if value is None else value.lower() if isinstance(value, str) else value


T = TypeVar("T")
Maybe = Annotated[T | None, BeforeValidator(_nothing)]
Word = Annotated[T, BeforeValidator(_word)]
Whole = Annotated[int, BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[Real, Field(gt=0)]
Weight = Annotated[Real, Field(ge=0)]
Share = Annotated[Real, Field(ge=0, le=1)]
Steps = Annotated[Whole, Field(ge=1, le=10**15)]
Rows = Annotated[Whole, Field(ge=1, le=2**24)]
Width = Annotated[Whole, Field(ge=1, le=16_384)]
Layers = Annotated[tuple[Width, ...], Field(max_length=32)]


class Section(BaseModel):
    """The text under a field is its entry in the settings reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )
