"""The settings of reward streams and cloning."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from rollick.config.types import (
    Arguments,
    Choice,
    Layers,
    Maybe,
    PathText,
    Positive,
    Proportion,
    Real,
    Rows,
    Section,
    Steps,
    Weight,
    Whole,
)


class StreamSettings(Section):
    """Every reward stream"""

    weight: Real = 1.0
    """Weight of this stream's reward in the total."""
    gamma: Maybe[Proportion] = None
    """Discount factor of this stream, for actor-critic algorithms only. By default it is
    `gamma`."""


class SignalSettings(StreamSettings):
    """Every stream but env"""

    lr: Positive = 1e-3
    """Learning rate of the reward signal's networks."""
    minibatch: Rows = 256
    """Number of samples in one gradient step of the reward signal's networks. They make one pass
    over the data that the policy learns from."""


class NoveltySettings(SignalSettings):
    """The streams curiosity and rnd"""

    weight: Real = 0.1
    """Weight of this stream's reward in the total. That reward has a standard deviation of about
    1."""
    hidden: Layers = (64, 64)
    """Sizes of the hidden layers of the reward signal's networks."""


class GailSettings(SignalSettings):
    """The stream gail"""

    demos: PathText
    """The demonstrations to imitate, in any form that `data` takes."""
    actions: bool = True
    """The discriminator sees actions as well as observations."""
    vail: bool = False
    """Use VAIL: the discriminator has a variational bottleneck, whose KL is held near 0.5."""
    form: Choice[Literal["positive", "logit"]] = "positive"
    """Form of the reward. `positive` is -log(1 - D), and `logit` is the logit of the
    discriminator's output D."""
    penalty: Weight = 1.0
    """Weight of the discriminator's gradient penalty. With a lower one, the policy may stop
    exploring before it has learned."""
    hidden: Layers = (64, 64)
    """Sizes of the discriminator's hidden layers."""


class CustomStreamSettings(SignalSettings):
    """A stream of your own"""

    signal: Any
    """Your subclass of `rollick.RewardSignal`, as `path/to/file.py:Class` or `module:Class`."""
    args: Arguments = Field({})
    """Keyword arguments for the class in `signal`."""


class RewardSettings(Section):
    """The reward streams by name. A name that is not built in is a custom stream."""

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
        if on.get("env") is False:  # stream 0 is always the environment's, so it stays
            on["env"] = {"weight": 0.0}
        return {name: stream for name, stream in on.items() if stream is not False}

    def streams(self) -> dict[str, StreamSettings]:
        """The streams that are on, with the environment's first."""
        custom = sorted(self.__pydantic_extra__.items())
        known = [(name, getattr(self, name)) for name in type(self).model_fields]
        return {name: stream for name, stream in known + custom if stream is not None}

    def to_dict(self, given_only: bool = False) -> dict[str, Any]:
        return {name: x for name, x in super().to_dict(given_only).items() if x is not None}


class CloningSettings(Section):
    demos: Maybe[PathText] = None
    """The demonstrations to clone, in any form that `data` takes."""
    sequence: Annotated[Whole, Field(ge=2, le=65_536)] = 32
    """With memory, the length of a demonstrated sequence. Its first half may serve only to warm up
    the recurrent state. With attention, it is at least twice `model.memory_window`."""


class CloningLossSettings(CloningSettings):
    weight: Weight = 1.0
    """Weight of the behavioural cloning loss at the start of training."""
    steps: Maybe[Steps] = None
    """Environment steps over which `bc.weight` falls to 0. By default it is `steps`."""
    minibatch: Rows = 128
    """Number of demonstrated samples in the cloning loss of each gradient step."""
