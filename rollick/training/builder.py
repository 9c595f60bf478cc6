"""Builds the worker and the learner. torch is imported only there, not in the driver."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from policies.config import ModelConfig
from policies.spec import EnvSpec
from rollick.training import capacity

if TYPE_CHECKING:
    from learner.algorithms.base import Algorithm
    from learner.algorithms.cloning import Cloning
    from learner.demos import DemoSampler
    from learner.learner import Learner
    from learner.replay.buffer import Replay
    from learner.rewards.signal import RewardSignal
    from learner.rewards.streams import Streams
    from policies.model import Model
    from rollick.training.learner_inputs import LearnerInputs
    from rollout.worker import Worker

Config = TypeVar("Config")
# Below this many parameters a second thread costs more than it saves.
WORTH_THREADS = 100_000

log = logging.getLogger("rollick")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Builder:
    values: Mapping[str, Any]
    env_spec: EnvSpec
    model_config: ModelConfig
    name: str
    make_env: Callable[[], Any]
    make_vector: Callable[[int], Any] | None

    @property
    def all_envs(self) -> int:
        return int(self.values["envs_per_worker"] * self.values["all_workers"])

    def pick(self, config: type[Config], **more: Any) -> Config:
        """Hands a part the settings that its own dataclass names."""
        values = {**self.values, **more}
        names = [field.name for field in dataclasses.fields(config)]  # type: ignore[arg-type]
        return config(**{name: values[name] for name in names if name in values})

    def worker(self, start: int = 0, index: int = 0, generation: int = 0) -> "Worker":
        """Neither a resumed run nor a replacement plays the same episodes again.

        `start` is the global step. A seed's last part is odd, and evaluation's is not.
        """
        from rollick.loading.environments import timeout_here
        from rollout.exploration import Exploration
        from rollout.worker import Worker, WorkerConfig

        exploration = self.pick(Exploration)
        if self.model_config.family == "cloning":
            exploration = Exploration("greedy")
        seed = (self.values["seed"], index, start, 2 * generation + 1)
        timeout_s = timeout_here(self.values)
        own = {"index": index, "seed": seed, "step_timeout_s": timeout_s}
        config = self.pick(WorkerConfig, self_play=self.values.get("self_play", False), **own)
        described = self.name, self.make_env, self.make_vector, self.env_spec, self.model_config
        sizes = self.env_spec, self.model_config, self.values
        room = capacity.host_room()
        room.after([capacity.rollout_need(*sizes), *capacity.model_needs(*sizes, trained=False)])
        return Worker(*described, exploration, config)

    def for_learner(self) -> "Builder":
        """Without the environment, whose code the learner's node may lack."""
        return dataclasses.replace(self, make_env=object, make_vector=None)

    def learner(
        self, learner_inputs: "LearnerInputs", state: Mapping[str, Any] | None = None
    ) -> "Learner":
        import torch

        from learner.device.choice import choose_device

        device = choose_device(self.values["device"])
        seed = (self.values["seed"] + (state["steps"] if state else 0)) % 2**63
        # `torch.manual_seed` also seeds the GPU, which a learner on the CPU must leave alone.
        (torch.manual_seed if device.name == "cuda" else torch.default_generator.manual_seed)(seed)
        with capacity.explaining_out_of_memory("learner"):
            learner = self.learner_on(device.name, learner_inputs)
            learner.notices.append(device.notice)
            if state:
                learner.restore(state)
        return learner

    def logging_learner(self, learner_inputs: "LearnerInputs") -> "Learner":
        """A learner that logs its notices itself, for a loop that has no driver."""
        learner = self.learner(learner_inputs)
        for level, message in learner.standing().notices:
            log.log(level, "%s", message)
        if learner.step.recorded:
            learner.step.recorded.notify = log.log
        return learner

    def learner_on(self, device: str, learner_inputs: "LearnerInputs") -> "Learner":
        import torch

        from learner import self_play
        from learner.algorithms.cloning import CloningAlone
        from learner.device.cuda_graphs import CudaRecorder
        from learner.learner import Learner, LearnerConfig
        from policies.model import Model, load_arrays, set_precision, to_arrays

        # What cannot fit is refused first, because initialising a large model takes minutes.
        replay = self._replay(device, self._spare_memory(device))
        # Parts of a user's module may be frozen later, and then have no gradient or moments.
        copies = capacity.ACTING_COPIES if any(self.model_config.own) else capacity.TRAINED_COPIES
        with capacity.weights_within(capacity.room_on(device), copies, self.model_config):
            model = Model(self.env_spec, self.model_config, self.values.get("std_start", 1.0))
        if learner_inputs.policy:
            others = {k: a for k, a in to_arrays(model).items() if not k.startswith("policy.")}
            load_arrays(model, others | learner_inputs.policy)
        set_precision(model.to(device), self.values["precision"], torch.device(device))
        torch.set_flush_denormal(True)  # Adam's moments of idle units decay into these slow numbers
        torch.set_num_threads(self._threads(model))
        recorder = CudaRecorder() if device == "cuda" and self.values["graphs"] else None
        cloning = self._cloning(model, learner_inputs)
        if cloning and self.model_config.family == "cloning":
            alone = CloningAlone(cloning, self.values["updates_per_step"])
            return Learner(model, alone, self.pick(LearnerConfig), recorder=recorder)
        streams = self._streams(model, learner_inputs)
        algorithm = self._algorithm(model, streams, replay)
        learner = Learner(model, algorithm, self.pick(LearnerConfig), streams, cloning, recorder)
        if self.values["self_play"]:
            pool = self.values["self_play_pool"], self.values["self_play_every_steps"] or 10**15
            config = self_play.SelfPlayConfig(self.values["seed"], *pool)
            learner.opponent_pool = self_play.OpponentPool(config, learner.weights().vector)
        return learner

    def _threads(self, model: "Model") -> int:
        if self.values["threads"]:
            return int(self.values["threads"])
        if sum(parameter.numel() for parameter in model.parameters()) < WORTH_THREADS:
            return 1
        # With replay and a large network, workers spend most of their time waiting.
        busy = self.values["workers"] // (1 if self.model_config.family == "actor_critic" else 2)
        return max(cores() - int(busy), 1)

    def _spare_memory(self, device: str) -> dict[str, capacity.Room]:
        """By device, what the model and the batches leave for a replay."""
        sizes = self.env_spec, self.model_config, self.values
        batch = capacity.batch_need(*sizes)
        needs = [*capacity.model_needs(*sizes, trained=True), *capacity.minibatch_needs(*sizes)]
        # The batch is there twice: as it arrived, and joined into one.
        needs.append(batch._replace(nbytes=2 * batch.nbytes))
        spare = {device: capacity.room_on(device).after(needs)}
        return spare if device == "cpu" else spare | {"cpu": capacity.host_room().after([batch])}

    def _replay(self, device: str, spare: Mapping[str, capacity.Room]) -> "Replay | None":
        if "replay_size" not in self.values:
            return None
        import torch

        from learner.replay.buffer import Replay, ReplayConfig

        device = device if self.values["replay_on_device"] else "cpu"
        free = spare[device].nbytes
        config = self.pick(ReplayConfig, all_envs=self.all_envs, free_bytes=free, device=device)
        return Replay(self.env_spec, self.model_config, config, torch.initial_seed())

    def _algorithm(
        self, model: "Model", streams: "Streams", replay: "Replay | None"
    ) -> "Algorithm":
        from learner.algorithms import off_policy, ppo, q_learning, sac

        if replay is None:
            return ppo.ActorCritic(model, streams, self.pick(ppo.PPOConfig))
        objective: off_policy.Objective
        if self.model_config.family == "sac":
            objective = sac.SoftActorCritic(model, self.pick(sac.SACConfig))
        else:
            objective = q_learning.QLearning(model, self.pick(q_learning.QLearningConfig))
        return off_policy.OffPolicy(
            model, objective, streams, replay, self.pick(off_policy.OffPolicyConfig)
        )

    def _cloning(self, model: "Model", learner_inputs: "LearnerInputs") -> "Cloning | None":
        from learner.algorithms.cloning import Cloning, CloningConfig

        if "bc" not in learner_inputs.demos:
            return None
        alone = {"weight": 1.0, "steps": None}
        config = self.pick(CloningConfig, **(alone | self.values["bc"]))
        return Cloning(model, _samplers(model, learner_inputs, "bc"), config)

    def _streams(self, model: "Model", learner_inputs: "LearnerInputs") -> "Streams":
        from learner.rewards import curiosity, gail, rnd
        from learner.rewards.streams import Stream, Streams

        def signal(name: str, own: Mapping[str, Any], group: str) -> "RewardSignal":
            spec = self.env_spec.groups[group]
            if name in learner_inputs.signals:
                make, args = learner_inputs.signals[name]
                return make(spec, **args)
            if name == "gail":
                demos = _samplers(model, learner_inputs, "gail")[group]
                return gail.Gail(spec, demos, self.pick(gail.GailConfig, **own))
            return (rnd.Rnd if name == "rnd" else curiosity.Curiosity)(spec, own["hidden"])

        streams = []
        for name in self.model_config.streams:
            own = self.values["rewards"][name]
            gamma = self.values["gamma"] if own["gamma"] is None else own["gamma"]
            make = None if name == "env" else partial(signal, name, own)
            streams.append(self.pick(Stream, **own | {"name": name, "gamma": gamma, "make": make}))
        return Streams(model, streams)


def _samplers(
    model: "Model", learner_inputs: "LearnerInputs", section: str
) -> dict[str, "DemoSampler"]:
    from learner.demos import DemoSampler

    device = next(model.parameters()).device
    return {
        group: DemoSampler(demos, device) for group, demos in learner_inputs.demos[section].items()
    }
