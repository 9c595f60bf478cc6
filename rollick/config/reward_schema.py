"""The settings of reward streams and cloning."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from rollick.config.types import (
    Arguments,
    Layers,
    Maybe,
    Place,
    Positive,
    Real,
    Rows,
    Section,
    Share,
    Steps,
    Weight,
    Whole,
    Word,
)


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

    demos: Place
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


class CustomStreamSettings(SignalSettings):
    """A stream of your own"""

    signal: Any
    """Your subclass of `rollick.RewardSignal`, as `path/to/file.py:Class` or `module:Class`."""
    args: Arguments = Field({})
    """Keyword arguments for it."""


class RewardSettings(Section):
    """Any other name is a stream of the user's own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, CustomStreamSettings] = Field(init=False)

    env: StreamSettings = StreamSettings()
    curiosity: NoveltySettings | None = None
    rnd: NoveltySettings | None = None
    gail: GailSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _switched(cls, given: Any) -> Any:
        """Naming a stream turns it on, also with nothing after the name. `false` turns it off."""
        if not isinstance(given, dict):
            return given
        on: dict[str, Any] = {
            name: {} if x is None or x is True else x for name, x in given.items()
        }
        if on.get("env") is False:  # it is always the first stream
            on["env"] = {"weight": 0.0}
        return {name: stream for name, stream in on.items() if stream is not False}

    def streams(self) -> dict[str, StreamSettings]:
        """Those that are on. The environment's comes first."""
        own = sorted(self.__pydantic_extra__.items())
        known = [(name, getattr(self, name)) for name in type(self).model_fields]
        return {name: stream for name, stream in known + own if stream is not None}

    def to_dict(self, given_only: bool = False) -> dict[str, Any]:
        return {name: x for name, x in super().to_dict(given_only).items() if x is not None}


class CloningSettings(Section):
    demos: Maybe[Place] = None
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
