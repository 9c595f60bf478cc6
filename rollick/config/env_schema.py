"""The settings that say how an environment is made, read and played. They need no algorithm."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rollick.config.model_schema import ModelSettings
from rollick.config.types import (
    Arguments,
    CallableOrName,
    Choice,
    Items,
    Maybe,
    MayBeEmpty,
    Paths,
    Real,
    Seconds,
    Section,
    Several,
    Steps,
    Whole,
)

# The prefix of the metrics of an evaluation in a curriculum's present stage.
STAGE_EVAL = "stage_eval_"


class EvalSettings(Section):
    every_steps: Maybe[Steps] = None
    """Environment steps between evaluations of the policy. The one with the highest return is
    kept as the best checkpoint. With `self_play` or `opponents`, the default is `steps` / 20."""
    episodes: Annotated[Whole, Field(ge=1, le=10**6)] = 20
    """Number of episodes in each evaluation during training. With `self_play` or `opponents`, the
    default is 500."""
    longest: Maybe[Steps] = None
    """An episode that is evaluated or recorded is truncated after this many steps, and scored as it
    stands. If this is not set, an episode of over 100,000 steps gives no score."""
    env: CallableOrName = None
    """The environment that evaluation plays, during training and afterwards. By default it is
    training's."""
    env_args: Arguments = Field(default={})
    """Arguments that replace training's in evaluation, such as the file of held-out data."""
    wrappers: Maybe[list[Any]] = None
    """The wrappers of evaluation, in place of training's. `[]` is none."""
    envs: Maybe[Annotated[Whole, Field(ge=1, le=65_536)]] = None
    """Copies of the environment that an evaluation steps side by side. By default it is 1, or up to
    8 for an installed package's id without wrappers."""
    opponents: Several = Field(default=[])
    """In a game, the opponents that evaluation during training plays, and so those on which the
    best checkpoint is chosen. By default they are `opponents`, or else `random`."""
    parallel: bool = False
    """Evaluate on a worker of its own while training goes on. An evaluation that is due while the
    one before is still playing is left out."""


class Stage(Section):
    env_args: Arguments = Field(default={})
    """In each stage of a curriculum, the arguments that replace those of `env_args`."""
    until: MayBeEmpty[dict[str, Real]] = Field(default={})
    """The stage ends when every metric named is at least its value, as `{return_mean: 0.8}`."""
    min_episodes: Annotated[Whole, Field(ge=1, le=10**9)] = 100
    """Number of episodes that must have ended in the stage before its training metrics count."""
    window: Maybe[Annotated[Whole, Field(ge=1, le=10**9)]] = None
    """With this, the stage's `return_mean` is over so many of the last episodes to end, and is
    checked for every step, as in a lesson of ML-Agents."""
    smoothing: bool = False
    """With `window`, each step takes three quarters of that mean and a quarter of its own last
    value, so that a peak of a step or two ends no stage."""
    track: Maybe[str] = None
    """The stages of one track follow each other. Several tracks advance independently, and the
    arguments of each one's present stage apply."""

    @property
    def windowed(self) -> str | None:
        """The key of `until` that `window` is for."""
        keys = [key for key in self.until if re.fullmatch("(?!eval_)(.+/)?return_mean", key)]
        return keys[0] if self.window and len(keys) == 1 else None


def tracks_of(names: Iterable[str | None]) -> list[list[int]]:
    """From each stage's `track`, the numbers of each track's stages."""
    tracks: dict[str | None, list[int]] = {}
    for number, name in enumerate(names):
        tracks.setdefault(name, []).append(number)
    return list(tracks.values())


Stages = Annotated[list[Stage], BeforeValidator(lambda value: value or [])]


class EnvSettings(Section):
    """The environment and the model, under every algorithm"""

    env: str | None = None
    """The environment: a Gymnasium id, `module:callable` or `path/to/file.py:callable`."""
    env_args: Arguments = Field(default={})
    """Keyword arguments for the environment, as `env_args.NAME`, or `env_args.NAME.KEY` for a
    key of a dict."""
    env_files: Paths = Field(default=[])
    """Data files or folders that the environment opens by a relative path. They are copied, with
    its code, to the nodes that lack them."""
    wrappers: Items = Field(default=[])
    """Environment wrappers, applied in order. Each is `path/to/file.py:Class` or `module:Class`, or
    with arguments `{module:Class: {argument: value}}`."""
    curriculum: Stages = Field(default=[])
    """A list of stages, through which all workers move together."""
    constraints: MayBeEmpty[dict[str, Real]] = Field(default={})
    """Limits, as `constraints.NAME`: the mean over episodes of the sum of `info[NAME]` is to be at
    most this. The actor-critics and sac learn to keep them, and evaluations check them."""
    workers: Annotated[Whole, Field(ge=0, le=4096)] = 0
    """Number of Ray rollout workers. 0 trains in this process, without Ray. The default is 1 for a
    batched simulator, and for an id with a native vector environment other than Atari's."""
    envs_per_worker: Annotated[Whole, Field(ge=1, le=65_536)] = 1
    """Number of environments in each worker, or of copies in its batched simulator. With 1,
    evaluation plays in the training environment itself, unless it has an environment or `eval.envs`
    of its own."""
    vectorize: Choice[Literal["auto", "loop", "native"]] = "auto"
    """How a worker steps its environments: `loop` one after another, `native` as the id's own
    vector environment. `auto` is `native` from 8 environments up, if both behave the same."""
    step_timeout_s: Seconds = 300.0
    """A worker is replaced if one step or reset of an environment takes more than this many
    seconds. With `workers` 0 the run ends instead, and only a value other than the default
    applies."""
    model: MayBeEmpty[ModelSettings] = ModelSettings()
    eval: MayBeEmpty[EvalSettings] = EvalSettings()

    def limits(self) -> dict[str, float]:
        """`constraints` by name, which is the order of their streams."""
        return dict(sorted(self.constraints.items()))

    @property
    def tracks(self) -> list[list[int]]:
        return tracks_of(stage.track for stage in self.curriculum)

    @property
    def last_stage(self) -> int:
        """The number of stages that end, which is the last value of the metric `stage`."""
        return len(self.curriculum) - len(self.tracks)

    @property
    def is_evaluated_apart(self) -> bool:
        """Whether evaluation may play another environment than training does."""
        own = self.eval.env is not None or self.eval.wrappers is not None or self.eval.env_args
        return bool(own or self.curriculum)
