"""The section `model`: how observations are read, and the shape of the networks."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, WrapValidator

from policies.roles import USUAL_MAX_ITEMS, Roles
from rollick.config.types import (
    Arguments,
    CallableOrName,
    Choice,
    Keys,
    Layers,
    Maybe,
    Section,
    Sets,
    Whole,
    Width,
)

Layout = Choice[Literal["auto", "channels_first", "channels_last", "table"]]
MemoryKind = Choice[Literal["none", "gru", "lstm", "attention"]]


def _or_module(value: Any, as_word: Callable[[Any], Any]) -> Any:
    is_module = callable(value) or (isinstance(value, str) and ":" in value)
    return value if is_module else as_word(value)


class ModelSettings(Section):
    hidden: Layers = (64, 64)
    """Sizes of the hidden layers of the policy and of each critic, after the encoder and the
    memory."""
    critic_hidden: Maybe[Layers] = None
    """Sizes of the hidden layers of each critic, if they are not those of `model.hidden`."""
    layer_norm: bool = False
    """Layer normalisation before the activation of each hidden layer, and of a CNN's features."""
    activation: Choice[Literal["tanh", "relu"]] = "tanh"
    """Activation function of the hidden layers."""
    memory: Annotated[MemoryKind, WrapValidator(_or_module)] = "none"
    """The layer after the encoder that remembers earlier steps, and also gets the previous action.
    It may be a custom module, as `path/to/file.py:Class`."""
    memory_args: Arguments = Field(default={})
    """Keyword arguments for a custom `model.memory`."""
    memory_size: Width = 64
    """Number of units in the memory's layer."""
    memory_window: Annotated[Whole, Field(ge=1, le=1024)] = 64
    """With `model.memory` attention, the number of earlier steps that each step can read."""
    image_layout: Layout | dict[str, Layout] = "auto"
    """How a Box of two or more axes is read: as an image with `channels_first` or `channels_last`,
    or as a `table` of numbers. A mapping gives this by key of a Dict observation, as
    `{jobs: table}`."""
    board: Maybe[bool] = None
    """Convolve images of 4 to 19 cells a side as boards, cell by cell. By default it is on in
    turn-based games."""
    sets: Sets = Field(default={})
    """Keys of the observation whose value is `[items, features]`, in no order. In a list of keys, a
    row of zeros is absent. `{jobs: present}` names the key that says which rows are there."""
    pick: Maybe[str] = None
    """The set whose rows the first discrete choices stand for. Further choices, such as waiting,
    are ordinary ones."""
    score_rows: bool = True
    """If a table `[rows, features]` has a row for each choice, or for all but three, score each of
    them from its row too, with weights that all rows share."""
    max_items: Annotated[Whole, Field(ge=1, le=4096)] = USUAL_MAX_ITEMS
    """Most items in an observation's `Sequence`, which is read as a set with this many rows."""
    critic_only: Maybe[Keys] = None
    """Keys of a Dict observation that critics see, and the policy neither sees nor needs. By
    default there are none, but for the group `critic` of an rsl_rl simulator."""
    clock: bool = False
    """Give the episode's step count to the critics and the dueling value from the start. Without
    it, a horizon that the observation does not show is found during training."""
    share: bool = True
    """Agents with equal spaces share one network. `false` gives each agent its own."""
    encoder: CallableOrName = None
    """Custom module that turns the observation's parts into features, as
    `path/to/file.py:Class`."""
    encoder_args: Arguments = Field(default={})
    """Keyword arguments for `model.encoder`."""
    network: CallableOrName = None
    """Custom module that replaces the `model.hidden` layers, as `path/to/file.py:Class`."""
    network_args: Arguments = Field(default={})
    """Keyword arguments for `model.network`."""

    def roles(self) -> Roles:
        named = self.sets, self.pick, self.max_items, self.critic_only
        board, score_rows = (False, False) if self.encoder else (self.board, self.score_rows)
        return Roles(self.image_layout, *named, board, score_rows=score_rows)
