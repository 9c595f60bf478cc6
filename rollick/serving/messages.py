"""The bodies of requests and answers."""

from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from policies.parts import LARGEST_FLOAT32

LONGEST_NAME, LONGEST_NUMBER, LONGEST_ERROR = 200, 64, 600

Name = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)]
Whole = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class Refusal(Exception):
    """A request that gets an error. `field` is the part of it that is at fault, if one is."""

    def __init__(self, field: str | None, message: str, status: int = 422) -> None:
        if len(message) > LONGEST_ERROR:  # it quotes the input, and ends with the fix
            message = f"{message[: LONGEST_ERROR // 2]} ... {message[-LONGEST_ERROR // 2 :]}"
        super().__init__(message)
        self.field, self.status = field and field[:LONGEST_NAME], status


class Act(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    observation: Any
    mask: Any = None
    episode: Name | Whole | None = Field(
        None, description="A new name for each episode. Without it, this decision is a whole one."
    )
    step: Annotated[int, Field(ge=0, lt=2**63)] | None = Field(
        None, description="How many decisions the episode has had. It reveals lost ones."
    )

    @property
    def episode_name(self) -> str | None:
        return None if self.episode is None else str(self.episode)


class Reward(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    id: Name = Field(description="As /act gave it.")
    reward: float = Field(allow_inf_nan=False, ge=-LARGEST_FLOAT32, le=LARGEST_FLOAT32)
    terminated: bool = Field(False, description="No reward can follow in this episode.")


class Answer(NamedTuple):
    action: Any
    id: str
    propensity: float | None
    version: str
    explored: bool
    fallback: bool
    reason: str | None
    step: int | None


Body = TypeVar("Body", Act, Reward)


def parse(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = str(first["loc"][0]) if first["loc"] else "body"
        takes = ", ".join(kind.model_fields)
        message = f"`{field}`: {first['msg']}. The body is a JSON object of: {takes}."
        raise Refusal(field, message, 400 if first["type"] == "json_invalid" else 422) from None


def refuse_long_texts(body: bytes, observation: Any) -> None:
    """numpy would make each entry of an array as wide as its longest text, and use gigabytes."""
    texts = body.split(b'"')[1::2]
    if b"\\" not in body and max(map(len, texts)) <= LONGEST_NUMBER:
        return
    unseen = [observation]
    while unseen:
        if isinstance(value := unseen.pop(), dict):
            unseen += value.values()
        elif isinstance(value, list):
            if any(isinstance(entry, str) and len(entry) > LONGEST_NUMBER for entry in value):
                raise Refusal("observation", "`observation` has a long text in a list of numbers.")
            unseen += value
