"""What the learner asks of an algorithm's update, and what it gives it."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from learner.horizon.shaping import Horizon
from learner.inputs import mean_where, unbind_tree
from learner.optimizer import ParameterGroup
from learner.replay.buffer import Replay
from learner.replay.dataset import Dataset
from learner.replay.hindsight import Hindsight
from learner.rewards.streams import Streams
from learner.statistics import Statistics, Stats
from policies.model import Model
from policies.policy import Inputs, Output, Policy
from rollout.batch import Batch, MultiAgentBatch, map_arrays

# A schedule's value: a number, or under a CUDA graph a tensor of one.
Scalar = Any
# The key of a minibatch's entry that belongs to all agents together.
TEAM = "team"
HELD_OUT = "held_out_"
# Updates for each minibatch of held-out episodes.
HELD_OUT_EVERY = 16
# From this share of the run on, they are learned from too.
HELD_OUT_UNTIL = 0.5


class Samples(NamedTuple):
    """`N` steps of one group of agents. Only those that are `live [N]` may count in a loss.

    `continuous [N, C]` and `discrete [N, K]` are the action. The other fields are there where an
    update has them: the value to regress on, each sample's share of the loss under prioritised
    replay, the advantage, and the log-probability and the value from before the update.

    A user's update or loss also gets the rest of each step: its `reward` in the environment's
    units, whether it is an episode's `first` or `terminated` it, the `next_obs` by part, the
    policy's `extras` and the named entries of `info`. `advantages` has each stream's own.
    """

    inputs: Inputs
    continuous: Tensor
    discrete: Tensor
    live: Tensor
    target: Any = None
    weight: Any = None
    advantage: Any = None
    log_prob: Any = None
    value: Any = None
    reward: Any = None
    first: Any = None
    terminated: Any = None
    next_obs: Any = None
    extras: Any = None
    info: Any = None
    advantages: Any = None

    def mean(self, losses: Tensor, weighted: bool = False) -> Tensor:
        """The mean of `losses [N]` over the live samples, `weighted` for a TD loss."""
        if losses.shape != self.live.shape:
            raise ValueError(
                f"mean() takes one loss for each sample, {tuple(self.live.shape)}, and got "
                f"{tuple(losses.shape)}"
            )
        if weighted:
            return losses.where(self.live, 0).dot(self.weight)
        return mean_where(self.live, losses)


class TeamSamples(NamedTuple):
    """`N` steps of a whole team, with the global `state`. The other fields are as in Samples.

    `groups` has the agents' own samples, `[N * A, ...]`, unless they are entries of the minibatch.
    """

    state: dict[str, Tensor]
    live: Tensor
    target: Tensor
    groups: dict[str, Samples]
    weight: Any = None
    value: Any = None


# Samples by group, or TeamSamples under `TEAM`.
Minibatch = dict[str, Any]
# Takes one entry of a minibatch with its key, and gives one number and statistics.
LossFunction = Callable[[str, Any], tuple[Tensor, Stats]]


class Step(Protocol):
    def __call__(
        self, loss: LossFunction, minibatch: Minibatch, groups: Collection[str] | None = None
    ) -> dict[str, Stats]:
        """One gradient step on the sum of `loss` over the minibatch's entries.

        Only the parameter `groups` named move, by default all. It returns each entry's statistics,
        with its `live` among them.
        """

    def compiled_steps(self, stack: Minibatch, count: int) -> dict[str, Stats] | None:
        """What `Update.learn_each` does, if the kernels know the update's loss, or else None."""

    def compiled_targets(self, rows: MultiAgentBatch) -> Minibatch | None:
        """Likewise, what `OnPolicyUpdate.with_targets` does for an update."""

    def compiled_draw(
        self, rows: MultiAgentBatch, weight: Scalar, count: int
    ) -> dict[str, Stats] | None:
        """Likewise, the targets and the steps of `count` minibatches from a replay."""


class TrainBatch(NamedTuple):
    """New rows as tensors. Each column has its environment's name, and its rollout's serial.

    `on_host` gives the same rows on the CPU, and reads back only those that were gathered on a GPU.
    Among several learners, `rows` are this one's share and may end with padding, which `on_host`
    and `columns` leave out. `steps` counts those of all learners. If `more_follow`, further rows
    come before any worker gets new weights.
    """

    rows: MultiAgentBatch
    on_host: Callable[[], MultiAgentBatch]
    columns: list[tuple[Hashable, int]]
    steps: int
    more_follow: bool = False


class Context(NamedTuple):
    """What an update is built from, beside its settings. `replay` is there if it asks for one.

    `data` and `held_out` are the logged episodes to learn from, and those only to report on.
    """

    model: Model
    streams: Streams
    statistics: Statistics
    replay: Replay | None = None
    cloning: Any = None
    data: Dataset | None = None
    held_out: Dataset | None = None
    hindsight: Hindsight | None = None


class Update(nn.Module):
    """An algorithm's learning rule. Modules and parameters that it keeps as attributes are moved
    to the device, trained and saved.

    `run_progress` runs from 0 to 1 over the run's steps. A loss must read it as `progress`, which
    under a CUDA graph is a tensor. `lr_factor` multiplies the learning rates.
    """

    model: Model
    step: Step
    # Whether the workers' observations enter the normalisers.
    observes_rollouts = True
    # Whether Samples have all of each step. The built-in losses need less, which is quicker.
    whole_steps = True

    def __init__(self, context: Context) -> None:
        super().__init__()
        vars(self)["model"] = context.model  # not a submodule: the learner saves it apart
        self.streams, self.statistics = context.streams, context.statistics
        self.replay, self.data = context.replay, context.data
        self.horizon = Horizon(self.model)
        self.progress: Scalar = 0.0
        self.run_progress, self.lr_factor, self.updates = 0.0, 1.0, 0

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        """Groups that can step apart. All other parameters are the group `main`."""
        return {}

    def update(self, train_batch: TrainBatch) -> None:
        """Learns from new rows, calling `self.step` for each gradient step."""
        raise NotImplementedError

    def samples_of(self, batch: Batch, inputs: Inputs, length: int) -> Samples:
        """The first `length` rows, still `[length, B, A, ...]`, with no targets yet."""
        samples = Samples(inputs, batch.continuous, batch.discrete, batch.live)
        if self.whole_steps:
            samples = samples._replace(
                reward=batch.env_reward,
                first=batch.first,
                terminated=batch.terminated,
                next_obs=map_arrays(lambda part: part[1:], inputs.obs),
                extras=batch.extras or {},
                info=batch.info or {},
            )
        return map_arrays(lambda tensor: tensor[:length], samples)

    def keeping_rewards(self, rows: MultiAgentBatch) -> MultiAgentBatch:
        """Call it before `reward` is scaled or joined by other streams."""
        if not self.whole_steps:
            return rows
        groups = {g: batch._replace(env_reward=batch.reward) for g, batch in rows.groups.items()}
        return rows._replace(groups=groups)

    def start_clocks(self) -> None:
        """From now on the rows that it draws must have their step count, as new rows do."""

    def learn(self, minibatch: Minibatch) -> dict[str, Stats]:
        """Learns from one minibatch, and returns its statistics. By default in one step."""
        return self.step(self.loss, minibatch)

    def learn_each(self, stack: Minibatch) -> list[dict[str, Stats]]:
        """Learns from each minibatch of `stack [count, N, ...]` in turn. `updates` counts them.

        It returns their statistics in order. Those of several minibatches may be joined into one.
        """
        count, found = len(next(iter(stack.values())).live), []
        if (joined := self.step.compiled_steps(stack, count)) is not None:
            self.updates += count
            return [joined]
        for minibatch in unbind_tree(stack, count):
            found.append(self.learn(minibatch))
            self.updates += 1
        return found

    def loss(self, group: str, samples: Any) -> tuple[Tensor, Stats]:
        """The loss on one group's samples, and numbers for the metrics: `[N]`, or single ones.

        It must not read a tensor's value or change shapes, so that it can be a CUDA graph.
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs a method loss(self, group, samples)."
        )

    @torch.no_grad()
    def report_held_out(self, minibatch: Minibatch) -> None:
        """Adds the losses on samples that are not learned from to the metrics."""
        for group, samples in minibatch.items():
            stats = self.loss(group, samples)[1].items()
            found = {HELD_OUT + name: value for name, value in stats if name.endswith("_loss")}
            self.statistics.add(group, found, samples.live)

    def whole_batch(self, rows: MultiAgentBatch) -> Minibatch:
        """All of `rows` as one minibatch, for `compute_gradients`. It changes nothing."""
        raise NotImplementedError

    def metric_units(self) -> dict[tuple[str, str], float]:
        """By name and group, the factor that takes a statistic to the environment's units."""
        return {}

    def to_arrays(self) -> dict[str, Any]:
        """What continuing needs, besides the modules and the optimiser."""
        return {}

    def load_arrays(self, arrays: Mapping[str, Any]) -> str | None:
        """Returns what the user should know of the restored state, if anything."""
        return None


class Loss(nn.Module):
    """A term that is added to the algorithm's loss. Each group of agents gets its own.

    Its parameters are trained and saved with the run.
    """

    policy: Policy

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        vars(self)["policy"] = policy  # not a submodule: it belongs to the model

    def forward(self, output: Output, samples: Samples) -> torch.Tensor:
        """The term for each sample, `[N]`, from the policy's `output` on `samples.inputs`."""
        raise NotImplementedError(f"{type(self).__name__} needs forward(self, output, samples).")
