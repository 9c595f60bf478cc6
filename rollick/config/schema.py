"""Every setting, with its type, range and meaning. An algorithm's spec has its own defaults."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from policies.spec import EnvSpec
from rollick.config.reward_schema import (
    CloningLossSettings,
    CloningSettings,
    RewardSettings,
    StreamSettings,
)
from rollick.config.types import (
    Arguments,
    Bare,
    Callee,
    Layers,
    Listed,
    Maybe,
    Place,
    Positive,
    Real,
    Rows,
    Seconds,
    Section,
    Share,
    Steps,
    Weight,
    Whole,
    Width,
    Word,
)

Layout = Word[Literal["auto", "channels_first", "channels_last", "table"]]
# Keys, with spaces between them, that nothing reads, and why.
Unused = tuple[str, str]


class ModelSettings(Section):
    hidden: Layers = (64, 64)
    """Layer sizes of each head, after the encoders and the memory."""
    activation: Word[Literal["tanh", "relu"]] = "tanh"
    """Between those layers."""
    memory: Word[Literal["none", "gru", "lstm"]] = "none"
    """The recurrent core. It also sees the previous action."""
    memory_size: Width = 64
    """Units in the core."""
    image_layout: Layout | dict[str, Layout] = "auto"
    """How a Box of two or more axes is read: as an image with `channels_first` or `channels_last`,
    or as a `table` of numbers. A mapping gives this by key of a Dict observation, as
    `{jobs: table}`."""
    clock: bool = False
    """Critics and the dueling value also see the episode's step count. For a real horizon that the
    observation does not show."""
    share: bool = True
    """Agents with equal spaces share one network. `false` gives each its own."""
    encoder: Callee = None
    """Your module from the observation's parts to features, as `path/to/file.py:Class`."""
    encoder_args: Arguments = Field(default={})
    """Keyword arguments for it."""
    network: Callee = None
    """Your module in place of the `hidden` layers of each head."""
    network_args: Arguments = Field(default={})
    """Keyword arguments for it."""


class EvalSettings(Section):
    every_steps: Maybe[Steps] = None
    """Judge the policy greedily in separate environments this often, and keep the best."""
    episodes: Annotated[Whole, Field(ge=1, le=10**6)] = 20
    """Episodes each time."""
    longest: Steps = 100_000
    """An episode that is judged, recorded or watched is cut after this many steps."""


class Settings(Section):
    """Every algorithm"""

    algo: str
    """The name of a built-in algorithm, or `path/to/file.py:NAME` for your own."""
    env: str | None = None
    """A Gymnasium id, `module:callable` or `path/to/file.py:callable`."""
    env_args: Arguments = Field({})
    """Keyword arguments for the environment, as `env_args.NAME`, or `env_args.NAME.KEY` for a
    key of a dict."""
    wrappers: Listed = Field([])
    """Applied in order: `path/to/file.py:Class`, `module:Class`, or `{that: {argument: value}}`."""
    callback: Maybe[str] = None
    """A function, as `path/to/file.py:name`, that gets each line of metrics. True stops the run."""
    steps: Steps = 1_000_000
    """Environment steps to train for. Schedules run over these."""
    stop_return: Maybe[Real] = None
    """Stop when the mean return of the last 100 episodes reaches this."""
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    """Seeds the networks, every environment and every choice of action."""
    out: Maybe[Place] = None
    """The run folder. By default a new one under `runs/`."""
    workers: Annotated[Whole, Field(ge=0, le=4096)] = 0
    """Ray workers. 0 runs in this process, without Ray."""
    max_workers: Maybe[Annotated[Whole, Field(ge=1, le=4096)]] = None
    """Start with the workers that fit, ask for up to this many, and use each as it arrives."""
    step_timeout_s: Seconds = 300.0
    """A worker is replaced if one step or reset of an environment takes longer. With `workers` 0
    it ends the run, and holds only if it is not the default."""
    wait_timeout_s: Seconds = 900.0
    """The run ends if it has waited this long for a cluster to find room."""
    address: Maybe[str] = None
    """The cluster to join: by default `RAY_ADDRESS`, then a live cluster on this machine, then a
    Ray of our own. `local` forces the last."""
    envs_per_worker: Annotated[Whole, Field(ge=1, le=65_536)] = 1
    """Environments in each worker. Evaluation opens no more, and with 1 it plays in training's own
    environment."""
    unroll: Annotated[Whole, Field(ge=1, le=65_536)] = 32
    """Rows of each environment in one rollout. Memory is learned across this many."""
    vectorize: Word[Literal["auto", "loop", "native"]] = "auto"
    """`loop` steps one Python environment after another, and `native` the environment's own
    vector form. `auto` takes that form where it behaves the same, from 8 environments up."""
    device: Word[Literal["auto", "cpu", "cuda"]] = "auto"
    """Where the learner computes. `auto` takes a GPU if one is free and works. The log says which,
    and why."""
    precision: Word[Literal["auto", "fp32", "bf16"]] = "auto"
    """Where the hardware has it, `auto` computes the CNN of large images in bf16, and on a GPU
    all else in TF32. `bf16` adds small images and, on a CPU, wide dense layers."""
    graphs: bool = True
    """On a GPU, replay the gradient step as a CUDA graph, if that agrees with the plain step."""
    threads: Maybe[Annotated[Whole, Field(ge=1, le=1024)]] = None
    """The learner's CPU threads. By default one for a small network, else the idle cores."""
    model: Bare[ModelSettings] = ModelSettings()
    lr: Positive = 1e-3
    """Adam's learning rate at the start."""
    lr_final: Share = 0.0
    """The share of `lr` that is left at the last step."""
    lr_schedule: Word[Literal["linear", "constant", "cosine", "adaptive"]] = "linear"
    """`linear` and `cosine` fall from `lr` to `lr_final`. `adaptive` changes the rate after each
    round, to keep `approx_kl` near `target_kl`."""
    losses: Listed = Field([])
    """Your own terms to add to the loss: `path/to/file.py:Class` or `{that: {argument: value}}`."""
    minibatch: Rows = 256
    """Rows in one gradient step. With memory, it is rounded down to whole sequences."""
    max_grad_norm: Positive = 0.5
    """The gradient is scaled down to at most this norm."""
    normalize_observations: bool = True
    """Standardise vectors by entry and images by channel, with running statistics."""
    observation_statistics: Word[Literal["update", "freeze", "reset"]] = "update"
    """Whether those statistics follow new observations. `reset` forgets the stored ones once, when
    a run resumes or starts from another, and then updates them."""
    start_from: Maybe[Place] = None
    """A run folder or checkpoint, whose policy and `model` settings this run begins with."""
    bc: Bare[CloningSettings] = CloningSettings()
    eval: Bare[EvalSettings] = EvalSettings()
    checkpoint_every_s: Seconds = 60.0
    """Seconds between checkpoints."""
    checkpoint_every_steps: Maybe[Steps] = None
    """Also save, and report, whenever this many more steps are done."""

    @property
    def all_workers(self) -> int:
        """The most that will step environments. With `workers` 0, this process is one."""
        return self.max_workers or self.workers or 1

    def streams(self) -> dict[str, StreamSettings]:
        return {}

    def derived_defaults(self) -> dict[str, Any]:
        """The defaults that follow from other settings."""
        return {}

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        """The settings that nothing reads, given the others and the environment."""
        if self.model.memory == "none":
            yield "model.memory_size bc.sequence", "without `model.memory`"
        if not self.model.encoder:
            yield "model.encoder_args", "without `model.encoder`"
        if self.model.network:
            yield "model.hidden", "with `model.network`"
        else:
            yield "model.network_args", "without `model.network`"
        if env_spec.kind == "single":
            yield "model.share", "with one agent"
        if not self.workers:
            yield "address wait_timeout_s", "with `workers` 0, which uses no Ray"
        if not self.eval.every_steps:
            yield "eval.episodes", "without `eval.every_steps`"
        if self.device == "cpu":
            yield "graphs replay_on_device", "with `device` cpu"
        if not self.normalize_observations:
            yield "observation_statistics", "without `normalize_observations`"
        if self.lr_schedule in ("constant", "adaptive"):
            yield "lr_final", f"with `lr_schedule` {self.lr_schedule}"


class BcSettings(Settings):
    """bc"""

    updates_per_step: Annotated[Real, Field(gt=0, le=1000)] = 0.25
    """Gradient steps for each environment step. The steps themselves only show the return."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        yield "model.clock", "without a critic"


class RewardedSettings(Settings):
    """Every algorithm but bc"""

    gamma: Share = 0.99
    """The discount."""
    reward_clip: Maybe[Positive] = None
    """Learn from the environment's rewards cut to this size. Reported returns are never cut."""
    normalize_rewards: bool = True
    """Learn values in a unit that follows the size of the rewards, so that any size works."""
    self_play: bool = False
    """In a game of two, one seat is taken by a past policy from a pool."""
    self_play_pool: Annotated[Whole, Field(ge=2, le=1000)] = 12
    """Policies in that pool: the untrained one, and the latest."""
    self_play_every_steps: Maybe[Steps] = None
    """Steps between additions to it. By default a fortieth of `steps`."""
    rewards: Bare[RewardSettings] = RewardSettings()
    bc: Bare[CloningLossSettings] = CloningLossSettings()

    def streams(self) -> dict[str, StreamSettings]:
        return self.rewards.streams()

    def derived_defaults(self) -> dict[str, Any]:
        if not self.self_play:
            return {}
        evaluation = {"every_steps": max(self.steps // 20, 1), "episodes": 500}
        return {"self_play_every_steps": max(self.steps // 40, 1), "eval": evaluation}

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        if not self.self_play:
            yield "self_play_pool self_play_every_steps", "without `self_play`"


class OnPolicySettings(RewardedSettings):
    """Algorithms that learn from fresh rollouts"""

    batch: Rows = 2048
    """Rows in one round: a whole number of rollouts."""
    epochs: Annotated[Whole, Field(ge=1, le=1000)] = 1
    """Passes over each batch."""
    overlap: bool = True
    """Gather the next batch while this one is learned."""
    max_lag: Annotated[Whole, Field(ge=0)] = 20
    """Except in rounds: a rollout is dropped if it is this many versions older than usual."""
    lam: Share = 0.95
    """Lambda of GAE or V-trace. 1 gives n-step returns."""
    value_clip: Maybe[Positive] = None
    """How far a value may move in a round, on the critic's scale."""
    value_weight: Weight = 0.5
    """Of the critic's loss."""
    std_start: Positive = 1.0
    """The first deviation of continuous actions, in halves of their range. It is learned."""
    normalize_advantages: bool = True
    """Standardise the advantages of each batch."""
    center_values: bool = False
    """Shift the critic so that each batch's mean error is 0. For short episodes cut by a limit."""
    target_kl: Maybe[Positive] = None
    """A round's remaining epochs are left out once an epoch's mean `approx_kl` is above this."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        if not any(spec.continuous for spec in env_spec.groups.values()):
            yield "std_start", "without continuous actions"


class ActorCriticSettings(OnPolicySettings):
    """ppo, mappo, appo, impala, a2c and a3c"""

    clip: Maybe[Positive] = 0.2
    """How far the probability ratio may move in a round. `null` is the plain policy gradient."""
    clip_final: Share = 1.0
    """The share of `clip` that is left at the last step."""
    clip_each_part: bool = False
    """Clip the ratio of each branch and continuous dimension, not of the joint action."""
    entropy_weight: Weight = 0.01
    """Of the entropy bonus at the start."""
    entropy_final: Share = 0.0
    """The share of `entropy_weight` that is left at the last step."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        if self.clip is None:
            yield "clip_final", "without `clip`"
        if not self.entropy_weight:
            yield "entropy_final", "with `entropy_weight` 0"


class ReplaySettings(RewardedSettings):
    """Algorithms with a replay"""

    updates_per_step: Annotated[Real, Field(gt=0, le=1000)] = 0.125
    """Gradient steps for each environment step after the warm-up, whatever the workers."""
    warmup: Annotated[Whole, Field(ge=0, le=10**15)] = 1000
    """Steps of uniformly random actions before learning starts."""
    replay_size: Annotated[Whole, Field(ge=1, le=10**12)] = 100_000
    """Rows kept."""
    save_replay: bool = False
    """Save the replay with each checkpoint, up to 2 GB. Otherwise `resume` refills it."""
    replay_on_device: bool = False
    """Keep the replay in the GPU's memory, if the learner has one."""
    n_step: Annotated[Whole, Field(ge=1, le=1000)] = 3
    """Rewards to add up before bootstrapping."""
    burn_in: Annotated[Whole, Field(ge=0, le=65_536)] = 0
    """With memory: rows that warm it before each sequence of `unroll` rows."""
    prioritized: bool = False
    """Draw rows or sequences by the size of their last error."""
    priority_exponent: Share = 0.6
    """0 draws uniformly, and 1 in proportion to the error."""
    priority_correction: Share = 0.4
    """The exponent of the importance weights at the start. It rises to 1."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        if not self.prioritized:
            yield "priority_exponent priority_correction", "without `prioritized`"


class QSettings(ReplaySettings):
    """dqn, apex, r2d2, iql, vdn and qmix"""

    double: bool = True
    """The online network chooses the next action, and the target network values it."""
    dueling: bool = True
    """Separate outputs for the state's value and the actions' advantages."""
    huber: bool = False
    """Huber loss in place of the squared error. It discounts rare large errors, such as those at
    an episode's end."""
    lam: Maybe[Share] = None
    """Use TD(lambda) targets: over the sequence, or without memory over `n_step` rows."""
    target_every: Steps = 200
    """Updates between copies to the target network."""
    exploration: Word[Literal["epsilon", "ladder", "softmax"]] = "epsilon"
    """Epsilon-greedy on a schedule; the same with a fixed epsilon for each environment, from 0.4
    down to 0.4^8; or a softmax over the legal Q-values."""
    epsilon_start: Share = 1.0
    """Epsilon at the first step."""
    epsilon_end: Share = 0.05
    """Epsilon from `epsilon_steps` on."""
    epsilon_steps: Steps = 1
    """Steps over which epsilon falls. By default a tenth of `steps`."""
    temperature: Positive = 1.0
    """Of the softmax, in reward units."""

    def derived_defaults(self) -> dict[str, Any]:
        return super().derived_defaults() | {"epsilon_steps": max(self.steps // 10, 1)}

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        why = f"with `exploration` {self.exploration}"
        if self.exploration != "epsilon":
            yield "epsilon_start epsilon_end epsilon_steps", why
        if self.exploration != "softmax":
            yield "temperature", why


class SacSettings(ReplaySettings):
    """sac"""

    tau: Annotated[Real, Field(gt=0, le=1)] = 0.005
    """How far the target critics move to the online ones at each update."""
    entropy_weight: Positive = 0.2
    """The temperatures at the start. They are learned."""
    entropy_share: Annotated[Real, Field(ge=0, lt=1)] = 0.3
    """A branch's target entropy, as a share of the log of its number of legal choices."""

    def unused(self, env_spec: EnvSpec) -> Iterator[Unused]:
        yield from super().unused(env_spec)
        if not any(spec.branches for spec in env_spec.groups.values()):
            yield "entropy_share", "without discrete actions"


BUILT_IN_SETTINGS = ActorCriticSettings, QSettings, SacSettings, BcSettings
