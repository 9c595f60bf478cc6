"""The keys of a trainer file, with the defaults that ML-Agents 1.1 gives them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, ValidationError

from policies.errors import nearest
from rollick.config.scalars import Written
from rollick.config.types import (
    Maybe,
    MayBeEmpty,
    Positive,
    Proportion,
    Rate,
    Real,
    Rows,
    Seconds,
    Section,
    Steps,
    Weight,
    Whole,
    Width,
)
from rollick.config.validation import BadSetting, explained, section_in

S = TypeVar("S", bound=Section)
Count = Annotated[Whole, Field(ge=0, le=10**15)]
Schedule = Literal["constant", "linear"]


def _as_written(value: Any) -> Any:
    if isinstance(value, Written):
        return value.text
    return str(value) if isinstance(value, int | float) else value


Text = Annotated[str, BeforeValidator(_as_written)]


class Memory(Section):
    sequence_length: Annotated[Whole, Field(ge=1, le=65_536)] = 64
    memory_size: Annotated[Width, Field(multiple_of=2)] = 128


class Network(Section):
    normalize: bool = False
    hidden_units: Width = 128
    num_layers: Annotated[Whole, Field(ge=0, le=32)] = 2
    vis_encode_type: Literal["simple", "nature_cnn", "resnet", "match3", "fully_connected"] = (
        "simple"
    )
    memory: Memory | None = None
    goal_conditioning_type: Literal["hyper", "none"] | None = None  # which is hyper there
    deterministic: bool = False

    @property
    def hidden(self) -> list[int]:
        """ML-Agents builds one layer even for `num_layers` 0."""
        return [self.hidden_units] * max(self.num_layers, 1)


class Poca(Section):
    batch_size: Rows = 1024
    buffer_size: Rows = 10_240
    learning_rate: Positive = 3e-4
    learning_rate_schedule: Schedule = "linear"
    num_epoch: Annotated[Whole, Field(ge=1, le=1000)] = 3
    beta: Weight = 5e-3
    beta_schedule: Schedule = "linear"
    epsilon: Positive = 0.2
    epsilon_schedule: Schedule = "linear"
    lambd: Proportion = 0.95


class Ppo(Poca):
    shared_critic: bool = False


class Sac(Section):
    batch_size: Rows = 128
    buffer_size: Steps = 50_000
    learning_rate: Positive = 3e-4
    learning_rate_schedule: Schedule = "constant"
    buffer_init_steps: Count = 0
    tau: Rate = 0.005
    steps_per_update: Annotated[Real, Field(ge=0.001)] = 1.0
    save_replay_buffer: bool = False
    init_entcoef: Positive = 1.0
    reward_signal_steps_per_update: Maybe[Positive] = None


class Signal(Section):
    gamma: Proportion = 0.99
    strength: Real = 1.0
    network_settings: Network = Network()


class Curiosity(Signal):
    learning_rate: Positive = 3e-4
    encoding_size: Maybe[Width] = None

    @property
    def hidden(self) -> list[int]:
        if self.encoding_size and "network_settings" not in self.model_fields_set:
            return Network(hidden_units=self.encoding_size).hidden
        return self.network_settings.hidden


class Rnd(Curiosity):
    learning_rate: Positive = 1e-4


class Gail(Curiosity):
    demo_path: str
    use_actions: bool = False
    use_vail: bool = False


class Signals(Section):
    extrinsic: Signal | None = None
    curiosity: Curiosity | None = None
    rnd: Rnd | None = None
    gail: Gail | None = None


class Cloning(Section):
    demo_path: str
    steps: Count = 0
    strength: Weight = 1.0
    samples_per_update: Count = 0
    num_epoch: Maybe[Count] = None
    batch_size: Maybe[Rows] = None


class SelfPlay(Section):
    save_steps: Steps = 20_000
    team_change: Maybe[Steps] = None
    swap_steps: Steps = 2000
    window: Annotated[Whole, Field(ge=1, le=999)] = 10
    play_against_latest_model_ratio: Proportion = 0.5
    initial_elo: Real = 1200.0

    @property
    def side_steps(self) -> int:
        return self.team_change or 5 * self.save_steps


class Behaviour(Section):
    trainer_type: Literal["ppo", "sac", "poca"] = "ppo"
    hyperparameters: Any = None  # the section that `trainer_type` names, once it has been read
    network_settings: Network = Network()
    reward_signals: Signals = Signals(extrinsic=Signal())
    max_steps: Steps = 500_000
    time_horizon: Steps = 64
    self_play: SelfPlay | None = None
    behavioral_cloning: Cloning | None = None
    init_path: Maybe[str] = None
    threaded: bool = False
    checkpoint_interval: Steps = 500_000
    even_checkpoints: bool = False
    keep_checkpoints: Steps = 5
    summary_freq: Count = 50_000
    framework: Any = None


HYPERPARAMETERS: dict[str, type[Poca | Sac]] = {"ppo": Ppo, "poca": Poca, "sac": Sac}


class Criteria(Section):
    behavior: Text
    measure: Literal["progress", "reward"] = "reward"
    threshold: Real = 0.0
    min_lesson_length: Annotated[Whole, Field(ge=0, le=10**9)] = 0
    signal_smoothing: bool = True
    require_reset: bool = False


class Lesson(Section):
    name: Text
    value: Any
    completion_criteria: Criteria | None = None


class Curriculum(Section):
    curriculum: Annotated[list[Lesson], Field(min_length=1)]


class Environment(Section):
    env_path: Maybe[str] = None
    env_args: list[Text] | None = None
    base_port: Maybe[Whole] = None
    num_envs: Annotated[Whole, Field(ge=1, le=4096)] = 1
    num_areas: Maybe[Rows] = None
    timeout_wait: Maybe[Seconds] = None
    seed: Annotated[Whole, Field(ge=-1)] = -1
    max_lifetime_restarts: Whole = 10
    restarts_rate_limit_n: Whole = 1
    restarts_rate_limit_period_s: Whole = 60


class Engine(Section):
    """What is left out has the default of the `unity:` environment, which is ML-Agents' own."""

    width: Maybe[Whole] = None
    height: Maybe[Whole] = None
    quality_level: Maybe[Whole] = None
    time_scale: Maybe[Positive] = None
    target_frame_rate: Maybe[Whole] = None
    capture_frame_rate: Maybe[Whole] = None
    no_graphics: Maybe[bool] = None
    no_graphics_monitor: bool = False


class Checkpoints(Section):
    run_id: Maybe[Text] = None
    results_dir: Text = "results"
    initialize_from: Maybe[Text] = None
    resume: bool = False
    load_model: bool = False
    force: bool = False
    inference: bool = False
    train_model: bool = False


class Torch(Section):
    device: Maybe[str] = None


class TrainerFile(Section):
    default_settings: dict[str, Any] | None = None
    behaviors: MayBeEmpty[dict[Text, MayBeEmpty[dict[str, Any]]]] = Field({})
    environment_parameters: MayBeEmpty[dict[Text, Any]] = Field({})
    env_settings: MayBeEmpty[Environment] = Environment()
    engine_settings: MayBeEmpty[Engine] = Engine()
    checkpoint_settings: MayBeEmpty[Checkpoints] = Checkpoints()
    torch_settings: MayBeEmpty[Torch] = Torch()
    debug: bool = False


def read_behaviour(given: Mapping[str, Any], defaults: Behaviour | None, key: str) -> Behaviour:
    """`defaults` are the file's `default_settings`. They have all keys by then, so a schedule of
    theirs no longer follows a behaviour's `learning_rate_schedule`.
    """
    inherited = defaults.to_dict() if defaults else {}
    if given.get("trainer_type", inherited.get("trainer_type")) != inherited.get("trainer_type"):
        inherited.pop("hyperparameters", None)
    behaviour = read(Behaviour, overlaid(inherited, given), key)
    section, own = HYPERPARAMETERS[behaviour.trainer_type], behaviour.hyperparameters or {}
    if section is not Sac and isinstance(own, Mapping) and "learning_rate_schedule" in own:
        schedules = "beta_schedule", "epsilon_schedule"
        own = {**own, **{name: own.get(name, own["learning_rate_schedule"]) for name in schedules}}
    return behaviour.with_value("hyperparameters", read(section, own, f"{key}.hyperparameters"))


def overlaid(base: Any, over: Any) -> Any:
    """Key by key at every level. Unlike `merge`, it gives a dot in a key no meaning."""
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    return {**base, **{key: overlaid(base.get(key), value) for key, value in over.items()}}


def read(section: type[S], values: Any, place: str = "") -> S:
    """`place` is the key under which the file has `values`."""
    try:
        return section.model_validate(values)
    except ValidationError as invalid:
        errors = invalid.errors()
    error = next((one for one in errors if one["type"] == "extra_forbidden"), errors[0])
    path = [part for part in error["loc"] if isinstance(part, str)]
    key = ".".join(filter(None, [place, *path]))
    if error["type"] != "extra_forbidden":
        raise BadSetting(explained(error, key), key)
    inner: Any = section
    for name in path[:-1]:
        inner = section_in(inner.model_fields[name].annotation)
    close = nearest(path[-1], inner.model_fields)
    raise BadSetting(f"A trainer file has no key `{key}`. The nearest there is `{close}`.", key)
