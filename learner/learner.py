"""The learner: takes rollouts, runs the algorithm, and hands out versioned weights."""

import logging
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from learner.algorithms.base import Algorithm, Delivery, Found, Stats, decayed
from learner.algorithms.cloning import Cloning
from learner.device.cuda_graphs import Recorder
from learner.device.upload import Uploader
from learner.inputs import global_state, mean_where
from learner.optimizer import Adam
from learner.report import Report
from learner.rewards.streams import Streams
from learner.self_play import OpponentPool
from learner.step import GradientStep, Loss
from policies.config import Weights
from policies.errors import RunError
from policies.model import Model, acting_tensors, load_arrays, pack, to_arrays
from policies.networks.normalizer import ObservationNormalizer
from policies.spec import CLOCK_PART
from rollout.batch import MultiAgentBatch, Rollout, join, map_arrays

MOST_SKIPPED_IN_A_ROW = 100
STATISTICS_EVERY_S = 0.5
HELD = (
    "The observations are far from those that the policy learned on, so their statistics are held "
    "as they were, and the policy responds as it did. `observation_statistics: reset` refits them."
)


@dataclass(frozen=True)
class LearnerConfig:
    steps: int
    lr: float
    lr_final: float
    max_grad_norm: float
    reward_clip: float | None = None
    overlap: bool = True
    observation_statistics: str = "update"


class Learner:
    """Public: `learn`, `weights`, `compute_gradients` and `apply_gradients`.

    The loss of `cloning` is added to the algorithm's. `bc` itself has neither that nor `streams`.
    With a `recorder`, gradient steps are recorded and replayed.
    """

    def __init__(
        self,
        model: Model,
        algorithm: Algorithm,
        config: LearnerConfig,
        streams: Streams | None = None,
        cloning: Cloning | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.model, self.algorithm, self.config = model, algorithm, config
        self.streams, self.cloning = streams, cloning
        self.optimizer = Adam(model, config.max_grad_norm)
        self.device = self.optimizer.flat.device
        self.steps = self.updates = self.version = 0
        self.opponent_pool: OpponentPool | None = None
        self.uploader = Uploader(self.device)
        self.notices: list[tuple[int, str]] = []  # log levels and messages, for the driver
        self.step = GradientStep(self.optimizer, cloning, recorder, self.notices)
        self._acting = acting_tensors(model.policies.values())
        self._normalizers = [m for m in model.modules() if isinstance(m, ObservationNormalizer)]
        self._stats: Stats = {}
        self._taken = self._updates_then = 0
        self._reported = 0.0

    @property
    def progress(self) -> float:
        return min(self.steps / self.config.steps, 1.0)

    @property
    def lr(self) -> float:
        return decayed(self.config.lr, self.config.lr_final, self.progress)

    def weights(self) -> Weights:
        vector, opponent = pack(self._acting), None
        if self.opponent_pool:
            self.opponent_pool.enter(self.steps, vector)
            opponent = self.opponent_pool.opponent(self.version)
        return Weights(self.version, self.steps, vector, opponent)

    def stage(self, rollout: Rollout) -> None:
        """Uploads a rollout ahead of `learn`. Another thread may call this."""
        self.uploader.stage(rollout)

    def learn(self, *rollouts: Rollout) -> tuple[Weights, Report]:
        """Learns from the rollouts, joined in the order given."""
        began = time.perf_counter()
        lag = self.version - sum(rollout.version for rollout in rollouts) / len(rollouts)
        rows = self._clipped(self.uploader.joined(rollouts))
        learning = time.perf_counter()
        if self.streams:
            self.streams.observe(rows)
        if self.config.overlap:
            self._observe(rows)
        self.step.schedule(self.progress, self.lr, self._cloning_weight)
        if self.opponent_pool:
            self.opponent_pool.rate([game for rollout in rollouts for game in rollout.games])
        columns: list[tuple[Hashable, int]] = [
            ((s.source, b), s.serial) for s in rollouts for b in range(s.rows.live.shape[1])
        ]

        def on_host() -> MultiAgentBatch:
            if rows.live.is_cpu:
                return rows
            return self._clipped(map_arrays(torch.from_numpy, join(rollouts)))

        delivery = Delivery(rows, on_host, columns, sum(rollout.steps for rollout in rollouts))
        self._stats = (
            self.algorithm.update(delivery, self.progress, self._gradient_step) or self._stats
        )
        if not self.config.overlap:  # only now, so that the update began at the policy that acted
            self._observe(rows)
        self.steps += delivery.steps
        self.version += 1
        weights, now, statistics = self.weights(), time.perf_counter(), {}
        if now > self._reported + STATISTICS_EVERY_S:
            self._reported, statistics = now, self.statistics()
        seconds = {"shipping_s": learning - began, "learning_s": now - learning}
        return weights, self._report(lag, seconds, statistics)

    def compute_gradients(self, batch: Rollout) -> dict[str, np.ndarray]:
        """The gradient of the loss on one rollout, by parameter name. Nothing is changed."""
        rows = self._clipped(self.uploader.joined([batch]))
        loss = self.algorithm.whole_loss(rows, self.progress)
        loss = self.step.with_cloning(loss, self._cloning_weight)
        gradients = zip(self.optimizer.parameters, self.optimizer.gradients(loss), strict=True)
        return {name: gradient.cpu().numpy().copy() for name, gradient in gradients}

    def apply_gradients(self, gradients: Mapping[str, np.ndarray]) -> None:
        """Takes one optimiser step. Gradients that are not finite are passed over."""
        parameters = self.optimizer.parameters
        shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        if shapes != {name: np.shape(gradient) for name, gradient in gradients.items()}:
            raise ValueError(f"Expected what compute_gradients returns, with the shapes {shapes}.")
        tensors = [torch.tensor(gradients[name]).to(self.optimizer.flat) for name in parameters]
        self.optimizer.apply(tensors, self.lr)
        self.updates += 1
        self.version += 1

    @property
    def _cloning_weight(self) -> float:
        return self.cloning.weight(self.steps) if self.cloning else 0.0

    def _gradient_step(self, loss: Loss[Found], samples: Any) -> Found:
        self.updates += 1
        return self.step(loss, samples)

    def _clipped(self, rows: MultiAgentBatch) -> MultiAgentBatch:
        if (clip := self.config.reward_clip) is None:
            return rows
        groups = {g: b._replace(reward=b.reward.clamp(-clip, clip)) for g, b in rows.groups.items()}
        return rows._replace(groups=groups)

    def _observe(self, rows: MultiAgentBatch) -> None:
        """Each observation that was acted on enters the normalisers once."""
        if self.streams is None or self.config.observation_statistics == "freeze":
            return
        for group, batch in rows.groups.items():
            obs = map_arrays(lambda part: part[:-1].flatten(0, 2), batch.obs)
            self.model.policies[group].encoder.observe(obs, batch.live.flatten())
            if self.model.clock:
                self.model.clock.observe(obs[CLOCK_PART], batch.live.flatten())
        if judge := self.model.team or self.model.mixer:
            state = map_arrays(lambda part: part[:-1].flatten(0, 2), global_state(rows))
            judge.encoder.observe(state, rows.live.flatten())

    @torch.no_grad()
    def statistics(self) -> dict[str, float]:
        """Of the latest gradient step. This is the one place that reads the device's numbers."""
        stats, schedules = self._stats, {"lr": self.lr}
        schedules["device_cuda"] = int(self.device.type == "cuda")
        if self.streams:
            self.streams.refuse_faults()
            stats = stats | self.streams.stats
        if self.cloning:
            stats, schedules["bc_weight"] = stats | self.cloning.stats, self._cloning_weight
        if any(normalizer.held.any() for normalizer in self._normalizers):
            self.notices.append((logging.WARNING, HELD))
        if self.opponent_pool:
            schedules["elo"] = self.opponent_pool.rating
        tensors = {name: mean_where(live, values) for name, (values, live) in stats.items()}
        state = self.optimizer.state
        tensors |= {"grad_norm": self.optimizer.grad_norm, "skipped_updates": state["skipped"]}
        *values, taken = torch.stack([*tensors.values(), state["step"]]).tolist()
        if taken != self._taken or taken >= 2**24:  # where a float32 stops counting
            self._taken, self._updates_then = taken, self.updates
        elif self.updates - self._updates_then >= MOST_SKIPPED_IN_A_ROW:
            raise RunError(
                "The loss is no longer finite, so nothing is being learned. "
                "Lower `lr`, and keep `normalize_rewards` and `normalize_observations` on."
            )
        return dict(zip(tensors, values, strict=True)) | schedules

    def state(self) -> dict[str, Any]:
        """All that continuing needs, as plain data and numpy copies."""
        return {
            "steps": self.steps,
            "updates": self.updates,
            "version": self.version,
            "model": to_arrays(self.model),
            "optimizer": self.optimizer.to_arrays(),
            "algorithm": self.algorithm.to_arrays(),
            "streams": self.streams.to_arrays() if self.streams else {},
            "league": self.opponent_pool.to_arrays() if self.opponent_pool else None,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.steps, self.updates, self.version = state["steps"], state["updates"], state["version"]
        self._updates_then = self.updates
        load_arrays(self.model, state["model"])
        self.optimizer.load_arrays(state["optimizer"])
        if self.streams:
            self.streams.load_arrays(state["streams"])
        if self.opponent_pool and state["league"]:
            self.opponent_pool.load_arrays(state["league"], list(self.model.policies.values()))
        if notice := self.algorithm.load_arrays(state["algorithm"]):
            self.notices.append((logging.WARNING, notice))

    def standing(self) -> Report:
        """The counters, and what the user should know about how the learner started."""
        return self._report(0.0, {}, {})

    def _report(
        self, lag: float, seconds: dict[str, float], statistics: dict[str, float]
    ) -> Report:
        notices = self.notices.copy()
        self.notices.clear()
        return Report(self.steps, self.updates, self.version, lag, seconds, statistics, notices)
