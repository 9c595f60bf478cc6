"""The settings of training that algorithms share, with their types, ranges and meanings.

An algorithm's spec has its own settings and defaults.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from policies.config import BUILT_IN_MEMORIES
from policies.spec import EnvSpec
from rollick.config.env_schema import EnvSettings
from rollick.config.reward_schema import (
    CloningLossSettings,
    CloningSettings,
    RewardSettings,
    StreamSettings,
)
from rollick.config.types import (
    ActionRange,
    Choice,
    Entries,
    Items,
    Maybe,
    MayBeEmpty,
    PathText,
    Positive,
    Proportion,
    Real,
    Resources,
    Rows,
    Seconds,
    Seed,
    Several,
    Steps,
    Weight,
    Whole,
)

# The keys of settings that have no effect, separated by spaces, and the reason.
Unused = tuple[str, str]


class Settings(EnvSettings):
    """Training, under every algorithm"""

    algo: str
    """The name of a built-in algorithm, or `path/to/file.py:NAME` for your own."""
    tracker: Maybe[Choice[Literal["mlflow", "wandb"]]] = None
    """Also send the settings, the metrics and the final policy to MLflow or Weights & Biases."""
    callback: Maybe[str] = None
    """A function, as `path/to/file.py:name`, that gets each line of metrics. It stops the run by
    returning True. If it requires a second argument, that is the live run."""
    steps: Steps = 1_000_000
    """Total number of environment steps to train for, or without `env` of gradient steps. Schedules
    run over this many."""
    stop_return: Maybe[Real] = None
    """Training stops when the mean return of the last 100 episodes reaches this value, and they
    keep the `constraints`. In a Unity scene, that includes group rewards."""
    seed: Seed = 0
    """Random seed of the networks, the environments and the sampling of actions."""
    out: Maybe[PathText] = None
    """The run folder. By default it is a new folder under `runs/`."""
    max_workers: Maybe[Annotated[Whole, Field(ge=1, le=4096)]] = None
    """Most workers to ask the cluster for. Training starts with those that fit, and uses each
    further one as it arrives."""
    worker_resources: Resources = Field({})
    """What each worker takes on a cluster, as `worker_resources.NAME`: `CPU` (1 unless set), `GPU`,
    `memory` in bytes, or a custom resource. A fraction shares one among workers."""
    learners: Annotated[Whole, Field(ge=1, le=64)] = 1
    """Number of data-parallel learners, each with a GPU if there are enough. They divide every
    batch, every minibatch and the replay between them."""
    wait_timeout_s: Seconds = 900.0
    """The run ends if it has waited this many seconds for a cluster's resources. A learner waits
    this long for the others, and then all restart."""
    address: Maybe[str] = None
    """Address of the Ray cluster to join. By default it is `RAY_ADDRESS`, else a live cluster on
    this machine, else a new local Ray. `local` always starts a new one."""
    unroll: Annotated[Whole, Field(ge=1, le=65_536)] = 32
    """Rollout length: the steps of each environment in one rollout. It is also the sequence length
    for training `model.memory`."""
    device: Choice[Literal["auto", "cpu", "cuda"]] = "auto"
    """The learner's device. `auto` takes a GPU if one is free and works. The log gives the choice
    and the reason."""
    worker_device: Choice[Literal["auto", "cpu", "cuda"]] = "auto"
    """Where workers compute their actions. `auto` is the CPU, unless a batched simulator's tensors
    are on a GPU. `cuda` can pay for a large network."""
    precision: Choice[Literal["auto", "fp32", "bf16"]] = "auto"
    """Floating-point precision. Where the hardware supports it, `auto` computes the CNN of large
    images in bf16, and on a GPU all else in TF32. `bf16` also uses bf16 for small images and, on
    the compiled back end, for dense layers that are too wide for its kernels."""
    backend: Choice[Literal["auto", "torch", "compiled"]] = "auto"
    """What computes the networks. `torch` is the plain reference. `compiled` is C kernels on the
    CPU, and is refused where they cannot run. `auto` takes them on a CPU if they were built."""
    graphs: bool = True
    """On a GPU, replay the gradient step as a CUDA graph, if that agrees with the plain step. With
    `backend` torch it is off by default."""
    threads: Maybe[Annotated[Whole, Field(ge=1, le=1024)]] = None
    """Number of CPU threads of the learner. By default it is one where a small network
    learns little from each step, and otherwise the number of idle cores."""
    lr: Positive = 1e-3
    """Adam's learning rate at the start of training."""
    lr_final: Proportion = 0.0
    """Learning rate at the last step, as a fraction of `lr`."""
    lr_schedule: Choice[Literal["linear", "constant", "cosine", "adaptive"]] = "linear"
    """Schedule of the learning rate. `linear` and `cosine` fall from `lr` to `lr` x `lr_final`.
    `adaptive` changes the rate after each batch, to keep `approx_kl` near `target_kl`."""
    losses: Items = Field([])
    """Custom terms to add to the algorithm's loss. Each is `path/to/file.py:Class`, or with
    arguments `{path/to/file.py:Class: {argument: value}}`."""
    minibatch: Rows = 256
    """Number of samples in one gradient step. With memory, it is rounded down to whole
    sequences."""
    max_grad_norm: Positive = 0.5
    """Gradient clipping: the gradient is scaled down to at most this norm."""
    normalize_observations: bool = True
    """Standardise observations with running statistics: vectors by entry, and images by channel."""
    observation_statistics: Choice[Literal["update", "freeze", "reset"]] = "update"
    """Whether the running statistics of observations are updated or frozen. `reset` discards the
    stored ones once, when a run resumes or starts from another, and then updates them."""
    start_from: Maybe[PathText] = None
    """A run folder or checkpoint, whose policy and `model` settings this run begins with. Or a
    scripted policy, as `path/to/file.py:name`, which is recorded and cloned first."""
    data: Maybe[PathText] = None
    """Logged episodes to learn from: a file, a service's log, a folder of `.demo` files or of a
    Minari dataset, or `minari:ID`. `bc`, `offline_iql` and `cql` then need no `env`. Beside a
    replay, they are half of each minibatch."""
    held_out: Annotated[Real, Field(ge=0, le=0.5)] = 0.1
    """Share of the episodes of `data` on which losses are only reported in the first half of the
    run, if it has 10 or more. The second half learns from them too. It does not apply beside a
    replay."""
    bc: MayBeEmpty[CloningSettings] = CloningSettings()
    groups: MayBeEmpty[dict[str, MayBeEmpty[dict[str, Any]]]] = Field({})
    """Settings that one group of agents has for itself, as `groups.NAME.lr`: those of its networks,
    its update, its rewards and its cloning. Its own `steps` counts its own decisions. In a run of
    ppo, its `algo` may be sac."""
    checkpoint_every_s: Seconds = 60.0
    """Seconds between checkpoints."""
    checkpoint_every_steps: Maybe[Steps] = None
    """Environment steps between further checkpoints, each with a line of metrics."""

    @property
    def all_workers(self) -> int:
        """The largest number of workers. With `workers` 0, this process counts as one."""
        return self.max_workers or self.workers or 1

    def streams(self) -> dict[str, StreamSettings]:
        return {}

    def info_shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def derived_defaults(self) -> dict[str, Any]:
        """The defaults that follow from other settings."""
        return {"graphs": self.backend != "torch"}

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        """The settings that have no effect, given the others and the environment."""
        if self.model.memory == "none":
            yield "model.memory_size bc.sequence", "without `model.memory`"
        if self.model.memory != "attention":
            yield "model.memory_window", "unless `model.memory` is attention"
        if self.model.memory in BUILT_IN_MEMORIES:
            yield "model.memory_args", "without a custom `model.memory`"
        if not self.model.encoder:
            yield "model.encoder_args", "without `model.encoder`"
        if self.model.network:
            yield "model.hidden", "with `model.network`"
        else:
            yield "model.network_args", "without `model.network`"
        if not any(part.sequence for part in env_spec.parts):
            yield "model.max_items", "without a Sequence in the observation"
        if env_spec.kind == "single":
            yield "model.share", "with one agent"
        if not self.workers:
            yield (
                "address wait_timeout_s worker_resources eval.parallel",
                "with `workers` 0, which uses no Ray",
            )
        if not self.eval.every_steps:
            yield "eval.episodes eval.parallel", "without `eval.every_steps`"
        if self.device == "cpu":
            yield "graphs replay_on_device", "with `device` cpu"
        if self.learners > 1:
            yield "graphs", "with several `learners`"
        if not self.data:
            yield "held_out", "without `data`"
        if not self.normalize_observations:
            yield "observation_statistics", "without `normalize_observations`"
        if self.lr_schedule in ("constant", "adaptive"):
            yield "lr_final", f"with `lr_schedule` {self.lr_schedule}"


class BcSettings(Settings):
    """bc"""

    updates_per_step: Annotated[Real, Field(gt=0, le=1000)] = 0.25
    """Gradient steps for each environment step. The environment is played only to report the
    return."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        yield "model.clock", "without a critic"


class RewardedSettings(Settings):
    """Every algorithm but bc"""

    gamma: Proportion = 0.99
    """Discount factor of future rewards."""
    reward_clip: Maybe[Positive] = None
    """The environment's rewards are clipped to this magnitude for learning. Reported returns are
    never clipped."""
    normalize_rewards: bool = True
    """Scale rewards and value targets by running statistics, so that rewards of any magnitude are
    learned alike."""
    action_range: ActionRange = "auto"
    """The part of the bounds in which continuous actions are explored, as `[low, high]`, each a
    number or a list. `auto` narrows bounds that a short trial finds far too wide, and `bounds`
    keeps them. Only for a single agent."""
    self_play: bool = False
    """In a game of two sides or more, train against earlier policies from an opponent pool."""
    opponents: Several = Field([])
    """Runs, scripted policies as `path/to/file.py:name`, or `random`, to train against. With
    `self_play` they play half of the games."""
    teams: Maybe[list[list[Any]]] = None
    """The sides of a game, as lists of agents. By default, agents named like `red_0` and `blue_0`
    form teams, and others each play alone."""
    self_play_pool: Annotated[Whole, Field(ge=2, le=1000)] = 12
    """Number of policies in the opponent pool, which keeps the untrained one and the latest
    ones."""
    self_play_every_steps: Maybe[Steps] = None
    """Environment steps between additions to the opponent pool. By default it is `steps` / 40."""
    self_play_latest: Maybe[Proportion] = None
    """Share of the opponents that are the present policy. The others are then drawn evenly from
    the pool. By default, opponents that we lose to are drawn more often."""
    self_play_swap_steps: Maybe[Steps] = None
    """Environment steps between draws of the opponent. By default one is drawn for each batch."""
    self_play_side_steps: Maybe[Steps] = None
    """In a Unity scene, the steps for which the policy learns on one side before it takes the
    next. By default each worker changes sides every few episodes."""
    info: Entries = Field([])
    """Keys of each step's `info` that reach a custom loss or update. Each is a number, or with a
    shape, as `{target: [3]}`, an array."""
    rewards: MayBeEmpty[RewardSettings] = RewardSettings()
    bc: MayBeEmpty[CloningLossSettings] = CloningLossSettings()

    @property
    def is_game(self) -> bool:
        return self.self_play or bool(self.opponents)

    def streams(self) -> dict[str, StreamSettings]:
        return self.rewards.streams()

    def info_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, Any] = dict.fromkeys(self.limits(), ())
        for entry in self.info:
            shapes |= {entry: ()} if isinstance(entry, str) else entry
        return {key: tuple(shape) for key, shape in shapes.items()}

    def derived_defaults(self) -> dict[str, Any]:
        defaults = super().derived_defaults()
        if self.constraints:  # the last policy must have settled, and a cost may be rare
            defaults |= {"lr_final": 0.0, "eval": {"episodes": 100}}
        if not self.is_game:
            return defaults
        evaluation = {"every_steps": max(self.steps // 20, 1), "episodes": 500}
        return defaults | {"self_play_every_steps": max(self.steps // 40, 1), "eval": evaluation}

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        if not any(spec.continuous for spec in env_spec.groups.values()):
            yield "action_range", "without continuous actions"
        if not self.self_play:
            keys = "self_play_pool self_play_every_steps self_play_latest self_play_swap_steps"
            yield f"{keys} self_play_side_steps", "without `self_play`"
        elif not env_spec.is_scene:
            yield "self_play_side_steps", "outside a Unity scene"
        if not self.is_game:
            yield "teams eval.opponents", "without `self_play` or `opponents`"


class OnPolicySettings(RewardedSettings):
    """Algorithms that learn from fresh rollouts"""

    batch: Rows = 2048
    """Number of samples that are gathered for one update. It must be a whole number of rollouts."""
    batch_decisions: Maybe[Rows] = None
    """For agents that come, go and wait, whose rows are partly empty: batches are joined until they
    hold about this many decisions, and then make one update. `minibatch` counts decisions too."""
    epochs: Annotated[Whole, Field(ge=1, le=1000)] = 1
    """Number of passes over each batch."""
    overlap: bool = True
    """Gather the next batch while the learner trains on this one."""
    max_lag: Annotated[Whole, Field(ge=0)] = 20
    """A rollout is dropped if its policy lag exceeds the usual one by this many versions. It does
    not apply to algorithms that run in rounds, such as `ppo`."""
    lam: Proportion = 0.95
    """Lambda of GAE or V-trace. 1 gives n-step returns."""
    value_clip: Maybe[Positive] = None
    """Clip range of the value loss: how far a value may move in one batch's update, on the critic's
    scale."""
    value_weight: Weight = 0.5
    """Weight of the critic's loss in the total."""
    std_start: Positive = 1.0
    """Initial standard deviation of continuous actions, in units of half their range. It is then
    learned."""
    normalize_advantages: bool = True
    """Standardise the advantages of each batch."""
    center_values: bool = False
    """Shift the critic's values so that each batch's mean error is 0. It helps where short episodes
    end at a time limit."""
    popart: bool = True
    """When the running statistics of returns move, convert the critic so that its values stay the
    same (PopArt). Without it they move too, which helps a critic that gets few gradient steps."""
    target_kl: Maybe[Positive] = None
    """A batch's remaining epochs are skipped once an epoch's mean `approx_kl` is above this
    value."""
    episodes_per_start: Maybe[Annotated[Whole, Field(ge=1, le=65_536)]] = None
    """Makes each rollout one whole episode of each environment, and begins this many neighbouring
    environments from the same seed. `unroll` must hold the longest episode."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        if not any(spec.continuous for spec in env_spec.groups.values()):
            yield "std_start", "without continuous actions"
        if not self.normalize_rewards:
            yield "popart", "without `normalize_rewards`"


class OffPolicySettings(RewardedSettings):
    """Algorithms that learn from a replay or from logs"""

    updates_per_step: Annotated[Real, Field(gt=0, le=1000)] = 0.125
    """Gradient steps for each environment step after `warmup`, for any number of workers."""
    n_step: Annotated[Whole, Field(ge=1, le=1000)] = 3
    """Number of rewards in an n-step target, before it bootstraps."""
    burn_in: Annotated[Whole, Field(ge=0, le=65_536)] = 0
    """With memory, the number of steps that warm up the recurrent state before each sequence of
    `unroll` steps. With attention and `data`, the default is `model.memory_window`."""


class OfflineSettings(OffPolicySettings):
    """An environment is played only to report the return, and not learned from."""


class ReplaySettings(OffPolicySettings):
    """Algorithms with a replay"""

    warmup: Annotated[Whole, Field(ge=0, le=10**15)] = 1000
    """Environment steps with uniformly random actions before learning starts."""
    replay_size: Annotated[Whole, Field(ge=1, le=10**12)] = 100_000
    """Capacity of the replay buffer, in steps."""
    save_replay: Maybe[bool] = None
    """By default the replay is saved when the run ends or is interrupted, if the disk has room.
    `true` saves it with each checkpoint, and `false` never. Without a saved replay, `resume`
    refills it."""
    replay_on_device: bool = False
    """Keep the replay buffer in GPU memory, if the learner has a GPU."""
    her: bool = False
    """Hindsight experience replay: learn also as if the goal had been one that the episode reached
    later. `n_step` is then 1 by default."""
    her_share: Proportion = 0.8
    """Share of the drawn steps that get such a goal."""
    prioritized: bool = False
    """Prioritised replay: sample steps or sequences by the magnitude of their last TD error."""
    priority_exponent: Proportion = 0.6
    """Exponent of the priorities (alpha). 0 samples uniformly, and 1 in proportion to the TD
    error."""
    priority_correction: Proportion = 0.4
    """Exponent of prioritised replay's importance weights (beta) at the start. It rises to 1."""

    def derived_defaults(self) -> dict[str, Any]:
        return super().derived_defaults() | ({"n_step": 1} if self.her else {})

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        yield "held_out", "beside a replay"
        if not self.her:
            yield "her_share", "without `her`"
        if not self.prioritized:
            yield "priority_exponent priority_correction", "without `prioritized`"
