"""The learner: takes rollouts, runs the algorithm's update, and hands out versioned weights."""

import dataclasses
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from learner import sharing
from learner.algorithms.base import TEAM, TrainBatch, Update
from learner.cloning import Cloning
from learner.decisions import DecisionBatches
from learner.device.upload import Uploader
from learner.horizon.shown import ShownLimit
from learner.inputs import as_samples, global_state
from learner.optimizer import Optimizer
from learner.replay.dataset import Dataset
from learner.report import Means, Report
from learner.schedules import Schedule, learning_rate
from learner.self_play import OpponentPool
from learner.statistics import NO_GROUP
from learner.step import AddedLosses, GradientStep
from learner.user_errors import naming_files
from policies import data_parallel
from policies.config import Game, Weights
from policies.errors import RunError, UsageError
from policies.model import acting_tensors, load_arrays, pack, to_arrays, use_kernels
from policies.networks.normalizer import ObservationNormalizer
from rollout.batch import MultiAgentBatch, Rollout, Series, join, map_arrays

MOST_SKIPPED_IN_A_ROW = 100
STATISTICS_EVERY_S = 0.5
OBSERVED_ROWS, OBSERVED_BYTES = 2**16, 2**26
HELD = (
    "The observations are far from those that the policy learned on, so their statistics are held "
    "as they were, and the policy responds as it did. `observation_statistics: reset` refits them."
)


@dataclass(frozen=True)
class LearnerConfig:
    """`user_files` hold the user's algorithm and losses, and are named in their errors."""

    steps: int
    lr: float
    lr_final: float
    lr_schedule: Schedule
    max_grad_norm: float
    reward_clip: float | None
    overlap: bool
    freeze_statistics: bool
    user_files: Collection[str]
    share: sharing.Share
    peer_timeout_s: float


class Learner:
    """Public: `learn`, `weights`, `compute_gradients` and `apply_gradients`.

    The loss of `cloning` and the `added` ones are minimised together with the update's own.
    """

    def __init__(
        self, update: Update, config: LearnerConfig, cloning: Cloning | None, added: AddedLosses
    ) -> None:
        self.update, self.config, self.cloning = update, config, cloning
        self.model, self.streams = update.model, update.streams
        self.added = nn.ModuleDict({group: nn.ModuleDict(own) for group, own in added.items()})
        update.whole_steps = bool(added) or not type(update).__module__.startswith("learner.")
        self.optimizer = Optimizer(
            self.model,
            update,
            self.added,
            update.parameter_groups(),
            config.lr,
            config.max_grad_norm,
        )
        self.device = self.optimizer.device
        self.steps = self.version = self._replayed_env_version = 0
        self.opponent_pool: OpponentPool | None = None
        self.batches: DecisionBatches | None = None
        self.uploader, self.shown_limit = Uploader(self.device), ShownLimit(self.model.env_spec)
        self.group: data_parallel.Group | None = None
        self.notices: list[tuple[int, str]] = []  # log levels and messages, for the driver
        update.step = self.step = GradientStep(update, self.optimizer, cloning, added, self.notices)
        self._acting = acting_tensors(self.model.policies.values())
        self._normalizers = [m for m in self.model.modules() if type(m) is ObservationNormalizer]
        self._taken, self._updates_then, self._reported = 0.0, 0, 0.0

    def use_kernels(self) -> None:
        """From now on the compiled back end computes all that it has kernels for."""
        for module in (self.model, self.update, self.added):
            use_kernels(module)
        self.streams.use_kernels()
        self.step.use_kernels()

    @property
    def updates(self) -> int:
        return self.step.updates

    @property
    def progress(self) -> float:
        return min(self.steps / self.config.steps, 1.0)

    @property
    def lr(self) -> float:
        config = self.config
        scheduled = learning_rate(config.lr_schedule, config.lr, config.lr_final, self.progress)
        return scheduled * self.update.lr_factor

    @property
    def _cloning_weight(self) -> float:
        return self.cloning.weight(self.steps) if self.cloning else 0.0

    def weights(self) -> Weights:
        weights = Weights(self.version, self.steps, pack(self._acting))
        return self.opponent_pool.with_opponent(weights) if self.opponent_pool else weights

    def stage(self, rollout: Rollout | Series) -> None:
        """Uploads a rollout ahead of `learn`. Another thread may call this."""
        for one in rollout if isinstance(rollout, list) else [rollout]:
            self.uploader.stage(one)

    def learn(self, *rollouts: Rollout) -> tuple[Weights, Report]:
        """Learns from the rollouts, joined in the order given."""
        report = self.learn_share(*rollouts)
        return self.weights(), report

    def learn_share(self, *rollouts: Any) -> Report:
        """The same without the weights. Several learners are all given the same rollouts.

        In their place, both methods take one Series.
        """
        if not isinstance(rollouts[0], list):
            return self._learn_from(rollouts, more_follow=False)
        *earlier, last = rollouts[0]
        reports = [self._learn_from((rollout,), more_follow=True) for rollout in earlier]
        return Report.of_series([*reports, self._learn_from((last,), more_follow=False)])

    def _learn_from(self, rollouts: tuple[Rollout, ...], more_follow: bool) -> Report:
        began = time.perf_counter()
        lag = self.version - sum(rollout.version for rollout in rollouts) / len(rollouts)
        batch = self.batches.add(rollouts) if self.batches else rollouts
        learning = self._learn_batch(batch, more_follow) if batch else began
        self.steps += sum(rollout.steps for rollout in rollouts)
        self.version += 1
        now, statistics = time.perf_counter(), Means()
        if now > self._reported + STATISTICS_EVERY_S:
            self._reported, statistics = now, self.statistics()
        seconds = {"shipping_s": learning - began, "learning_s": now - learning}
        return self._report(lag, seconds, statistics)

    def _learn_batch(self, rollouts: tuple[Rollout, ...], more_follow: bool) -> float:
        """Returns the time at which the rows were ready, and learning began."""
        self._watch_horizon(rollouts)
        train_batch = self._train_batch(rollouts)._replace(more_follow=more_follow)
        if self.batches:
            in_sequences = self.model.config.memory != "none"
            self._set({"minibatch": self.batches.minibatch_rows(train_batch.rows, in_sequences)})
        learning = time.perf_counter()
        if self.updates:  # no multiplier could have changed what was played before
            self.streams.add_episodes(rollouts)
        with data_parallel.learning_in(self.group):
            self._learn(train_batch, [game for rollout in rollouts for game in rollout.games])
        if any(rollout.env_version < self._replayed_env_version for rollout in rollouts):
            self.clear_replay(self._replayed_env_version)
        if self.group:
            self._agree(self.group)
        return learning

    def _watch_horizon(self, rollouts: Sequence[Rollout]) -> None:
        horizon, data = self.update.horizon, self.update.data
        self.notices += self.shown_limit.watch(rollouts)
        found = horizon.watch_data(data.demos) if data and not self.version else []
        if found := found + horizon.watch(rollouts):
            self.notices += found
            self.update.start_clocks()

    def _learn(self, train_batch: TrainBatch, games: Sequence[Game]) -> None:
        if self.update.data and not self.version:
            self._observe_data(self.update.data)
        if self.update.observes_rollouts:
            self.streams.observe(train_batch.rows)
        if self.config.overlap:
            self._observe(train_batch.rows)
        if self.opponent_pool:
            self.opponent_pool.rate(games)
        self.step.schedule(self.progress, self.lr, self._cloning_weight)
        with naming_files(self.config.user_files):
            self.update.update(train_batch)
        if not self.config.overlap:  # only now, so that the update began at the policy that acted
            self._observe(train_batch.rows)

    def configure(self, changes: Mapping[str, Any]) -> None:
        """Takes new values of settings that are read anew for each batch."""
        own = {key: value for key, value in changes.items() if key in ("lr", "lr_final")}
        self.config = dataclasses.replace(self.config, **own)
        self._set(changes)
        if self.step.recorded and changes.keys() - own.keys():  # a graph holds the old numbers
            self.step.recorded.graphs.clear()

    def _set(self, changes: Mapping[str, Any]) -> None:
        update: Any = self.update
        if hasattr(update, "settings"):
            update.settings = update.settings.model_copy(update=changes)

    def model_arrays(self) -> dict[str, np.ndarray]:
        return to_arrays(self.model)

    def computes_with(self) -> str:
        kernels = " with compiled gradients" if self.step.compiled else ""
        return f"{'a GPU' if self.device.type == 'cuda' else 'a CPU'}{kernels}"

    def join(self) -> None:
        """Learns with the other learners from now on. `torch.distributed` must be set up."""
        share = self.config.share
        self.group = data_parallel.Group(share.rank, share.learners, self.device)
        self._agree(self.group)

    def _agree(self, group: data_parallel.Group) -> None:
        """Equal steps keep the learners equal, except for a user's own buffers, such as batch
        norm's, and the rounding of different CPUs.
        """
        modules = self.model, self.update, self.added, *self.streams.modules()
        own = [t for module in modules for t in (*module.parameters(), *module.buffers())]
        group.agree(own, [*own, *self.optimizer.moments()])

    def compute_gradients(self, batch: Rollout) -> dict[str, np.ndarray]:
        """The gradient of the loss on one rollout, by parameter name. Nothing is changed."""
        rows = self._as_learned(self.uploader.joined([batch]))
        if self.update.horizon.is_found:
            rows = self.update.horizon.with_clock(rows, [batch], range(rows.live.shape[1]))
        self.update.progress = self.progress
        with naming_files(self.config.user_files):
            minibatch = self.update.whole_batch(rows)
            loss, _ = self.step.total_loss(self.update.loss, minibatch, self._cloning_weight)
            gradients = self.optimizer.gradients(loss)
        return {name: gradient.cpu().numpy().copy() for name, gradient in gradients.items()}

    def apply_gradients(self, gradients: Mapping[str, np.ndarray]) -> None:
        """Takes one optimiser step. Gradients that are not finite are passed over."""
        if self.streams.costs:
            raise UsageError("Only `learn` sets the multipliers of `constraints`. Call that.")
        shapes = {name: tuple(p.shape) for name, p in self.optimizer.parameters.items()}
        if shapes != {name: np.shape(gradient) for name, gradient in gradients.items()}:
            raise ValueError(f"Expected what compute_gradients returns, with the shapes {shapes}.")
        tensors = {k: torch.tensor(a).to(self.device, torch.float32) for k, a in gradients.items()}
        self.optimizer.apply(tensors, self.lr)
        self.step.updates += 1
        self.version += 1

    def _train_batch(self, rollouts: tuple[Rollout, ...]) -> TrainBatch:
        share, columns = self.config.share, sharing.names(rollouts)
        kept = share.kept(len(columns))
        is_padded = len(share.own(len(columns))) < share.width(len(columns))
        rows = self._as_learned(
            self.uploader.joined(share.padded(rollouts) if self.group else rollouts)
        )
        if self.update.horizon.is_found:
            rows = self.update.horizon.with_clock(rows, rollouts, share.own(len(columns)))

        def on_host() -> MultiAgentBatch:
            if rows.live.is_cpu and not is_padded:
                return rows
            if isinstance(rollouts[0].rows.live, torch.Tensor):
                return map_arrays(lambda tensor: tensor.cpu(), rows)
            return self._as_learned(
                map_arrays(torch.from_numpy, join(sharing.select(rollouts, kept)))
            )

        columns = columns[kept.start : kept.stop]
        return TrainBatch(rows, on_host, columns, sum(rollout.steps for rollout in rollouts))

    def _as_learned(self, rows: MultiAgentBatch) -> MultiAgentBatch:
        rows = self.shown_limit.ended(rows)
        if (clip := self.config.reward_clip) is None:
            return rows
        groups = {g: b._replace(reward=b.reward.clamp(-clip, clip)) for g, b in rows.groups.items()}
        return rows._replace(groups=groups)

    def _observe(self, rows: MultiAgentBatch) -> None:
        """Each observation that was acted on enters the normalisers once."""
        if self.update.observes_rollouts:
            self._fit_normalizers(rows)

    def _observe_data(self, data: Dataset) -> None:
        """A sample of it is enough, and leaves weight to the steps that are played later."""
        count = max(min(OBSERVED_ROWS, OBSERVED_BYTES // data.row_bytes) // data.window, 1)
        rows = map_arrays(lambda tensor: tensor.to(self.device), data.draw(count))
        self.streams.observe(rows)
        self._fit_normalizers(rows)

    def _fit_normalizers(self, rows: MultiAgentBatch) -> None:
        if self.config.freeze_statistics:
            return
        for group, batch in rows.groups.items():
            obs = map_arrays(lambda part: as_samples(part[:-1]), batch.obs)
            self.model.observe(group, obs, batch.live.flatten())
        if reader := self.model.state_reader:
            state = map_arrays(lambda part: as_samples(part[:-1]), global_state(rows))
            reader.encoder.observe(state, rows.live.flatten())

    def statistics(self) -> Means:
        """Means over the gradient steps since the last call. Only this reads the device's numbers.

        With several groups, `GROUP/NAME` is one group's, and `NAME` is over all of them.
        """
        self.streams.refuse_faults()
        means, units = Means(), self.update.metric_units()
        for name, by_group in self.update.statistics.take().items():
            for group, (total, count) in by_group.items():
                if not count:
                    continue
                mean = total / count * units.get((name, group), 1)
                means.add(name, mean, count)
                if len(self.model.policies) > 1 and group not in (NO_GROUP, TEAM):
                    means.add(f"{group}/{name}", mean, count)
        means.update(
            self.streams.multipliers(), lr=self.lr, device_cuda=int(self.device.type == "cuda")
        )
        means["skipped_updates"] = self._skipped_updates()
        if self.cloning:
            means["bc_weight"] = self._cloning_weight
        if self.opponent_pool:
            means["elo"] = self.opponent_pool.rating
        if any(normalizer.held.any() for normalizer in self._normalizers):
            self.notices.append((logging.WARNING, HELD))
        return means

    def _skipped_updates(self) -> float:
        """Ends the run if no step has been taken for long."""
        taken, skipped = self.optimizer.counts()
        if taken != self._taken or taken >= 2**24:  # where a float32 stops counting
            self._taken, self._updates_then = taken, self.updates
        elif self.updates - self._updates_then >= MOST_SKIPPED_IN_A_ROW:
            files = "".join(f" Check the losses in {file}." for file in self.config.user_files)
            raise RunError(
                "The loss is no longer finite, so nothing is being learned. Lower `lr`, and keep "
                f"`normalize_rewards` and `normalize_observations` on.{files}"
            )
        return skipped

    def state(self) -> dict[str, Any]:
        """All that continuing needs, as plain data and numpy copies."""
        return {
            "steps": self.steps,
            "updates": self.updates,
            "version": self.version,
            "lr_factor": self.update.lr_factor,
            "model": to_arrays(self.model),
            "modules": to_arrays(self.update),
            "losses": {name: to_arrays(loss) for name, loss in self._added_losses().items()},
            "optimizer": self.optimizer.to_arrays(),
            "algorithm": self.update.to_arrays(),
            "streams": self.streams.to_arrays(),
            "horizon": self.update.horizon.to_arrays(),
            "league": self.opponent_pool.to_arrays() if self.opponent_pool else None,
        }

    def replay(self) -> dict[str, Any] | None:
        """The only state in which several learners differ. `state` has it with `save_replay`."""
        return self.update.replay.to_arrays() if self.update.replay else None

    def clear_replay(self, env_version: int) -> None:
        """Also of the rollouts from before that `env_version` that are still on their way."""
        self._replayed_env_version = env_version
        if self.update.replay:
            self.update.replay.clear()

    def replay_bytes(self) -> int:
        """The size of what `replay` would give."""
        return self.update.replay.saved_bytes() if self.update.replay else 0

    def restore(self, state: Mapping[str, Any]) -> None:
        """A checkpoint of version 1 has no `lr_factor`, `modules` or `losses`."""
        self.steps, self.version = state["steps"], state["version"]
        self.step.updates = self._updates_then = state["updates"]
        self.update.lr_factor = state.get("lr_factor", 1.0)
        load_arrays(self.model, state["model"])
        load_arrays(self.update, state.get("modules", {}))
        for name, loss in self._added_losses().items():
            if name in state.get("losses", {}):  # otherwise it was added on resuming
                load_arrays(loss, state["losses"][name])
        self.optimizer.load_arrays(state["optimizer"])
        self.streams.load_arrays(state["streams"])
        if self.opponent_pool and state["league"]:
            self.opponent_pool.load_arrays(state["league"], list(self.model.policies.values()))
        if notice := self.update.load_arrays(state["algorithm"]):
            self.notices.append((logging.WARNING, notice))
        if moments := state.get("horizon"):
            self.update.horizon.load_arrays(moments)
            self.update.start_clocks()

    def _added_losses(self) -> dict[str, nn.Module]:
        return {f"{g}/{k}": loss for g, own in self.step.added.items() for k, loss in own.items()}

    def status(self) -> Report:
        """The counters, and what the user should know about how the learner started."""
        return self._report(0.0, {}, Means())

    def _report(self, lag: float, seconds: dict[str, float], statistics: Means) -> Report:
        notices = self.notices.copy()
        self.notices.clear()
        return Report(self.steps, self.updates, self.version, lag, seconds, statistics, notices)
