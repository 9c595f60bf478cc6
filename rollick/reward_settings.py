"""The settings of reward streams and cloning."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_serializer

from rollick.setting_types import (
    Layers,
    Maybe,
    Positive,
    Real,
    Rows,
    Section,
    Share,
    Steps,
    T,
    Weight,
    Whole,
    Word,
)

# `curiosity:` with nothing after it names the stream too.
Named = Annotated[T, BeforeValidator(lambda value: {} if value is None else value)]


class StreamSettings(Section):
    """Every reward stream"""

    weight: Real = 1.0
    """Of this stream in the sum."""
    gamma: Maybe[Share] = None
    """Actor-critic only: this stream's own discount. By default `gamma`."""


class SignalSettings(StreamSettings):
    """Every stream but env"""

    lr: Positive = 1e-3
    """Of the signal's networks."""
    minibatch: Rows = 256
    """Rows in one of their gradient steps. They pass once over what the policy learns from."""


class NoveltySettings(SignalSettings):
    """The streams curiosity and rnd"""

    weight: Real = 0.1
    """Of this stream in the sum. Its rewards have a deviation of about 1."""
    hidden: Layers = (64, 64)
    """Layer sizes of its networks."""


class GailSettings(SignalSettings):
    """The stream gail"""

    demos: str
    """A demonstrations file, a Minari dataset's folder, or `minari:ID`."""
    actions: bool = True
    """The discriminator sees actions as well as observations."""
    vail: bool = False
    """The variational form: a noisy bottleneck whose KL is held near 0.5."""
    form: Word[Literal["positive", "logit"]] = "positive"
    """The reward: -log(1 - D), which pays for staying alive, or the logit of D."""
    penalty: Weight = 1.0
    """Of the gradient penalty. With less, a policy loses its noise before it has learned."""
    hidden: Layers = (64, 64)
    """Layer sizes of the discriminator."""


class OwnSettings(SignalSettings):
    """A stream of your own"""

    signal: Any
    """Your subclass of `rollick.RewardSignal`, as `path/to/file.py:Class` or `module:Class`."""
    args: dict[str, Any] = Field({})
    """Keyword arguments for it."""


class RewardSettings(Section):
    """Any other name is a stream of the user's own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, OwnSettings] = Field(init=False)

    env: Named[StreamSettings] = StreamSettings()
    curiosity: Named[NoveltySettings | None] = None
    rnd: Named[NoveltySettings | None] = None
    gail: Named[GailSettings | None] = None

    def streams(self) -> dict[str, StreamSettings]:
        """Those that are on. The environment's comes first."""
        own = sorted(self.__pydantic_extra__.items())
        known = [(name, getattr(self, name)) for name in type(self).model_fields]
        return {name: stream for name, stream in known + own if stream is not None}

    @model_serializer(mode="wrap")
    def _without_those_off(self, plain: Any) -> Any:
        return {name: stream for name, stream in plain(self).items() if stream is not None}


class CloningSettings(Section):
    demos: Maybe[str] = None
    """A demonstrations file, a Minari dataset's folder, or `minari:ID`, to clone."""
    sequence: Annotated[Whole, Field(ge=2, le=65_536)] = 32
    """With memory: rows in one sequence. Its first half may serve only to warm the memory."""


class CloningLossSettings(CloningSettings):
    weight: Weight = 1.0
    """Of the cloning loss at the start."""
    steps: Maybe[Steps] = None
    """Steps over which that weight falls to 0. By default `steps`."""
    minibatch: Rows = 128
    """Demonstrated rows beside each gradient step."""
