"""Builds the worker and the learner. torch is imported only there, not in the driver."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from policies.design import Design
from policies.errors import UsageError
from policies.spec import World

if TYPE_CHECKING:
    from learner.algorithm import Algorithm
    from learner.learner import Learner
    from policies.model import Model
    from rollout.ticks import MakeEnv
    from rollout.worker import Worker

Config = TypeVar("Config")
# Below this many parameters a second thread costs more than it saves.
WORTH_THREADS = 100_000


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Recipe:
    values: Mapping[str, Any]
    world: World
    design: Design

    @property
    def all_envs(self) -> int:
        return int(self.values["envs_per_worker"] * max(self.values["workers"], 1))

    def pick(self, config: type[Config], **more: Any) -> Config:
        """Hands a part the settings that its own dataclass names."""
        values = {**self.values, **more}
        names = [field.name for field in dataclasses.fields(config)]  # type: ignore[arg-type]
        return config(**{name: values[name] for name in names if name in values})

    def worker(self, name: str, make_env: "MakeEnv", index: int, start: int = 0) -> "Worker":
        """`start` is the global step: a resumed run does not play the same episodes again."""
        from rollout.exploration import Exploration
        from rollout.worker import Worker

        envs, unroll = self.values["envs_per_worker"], self.values["unroll"]
        exploration = self.pick(Exploration, all_envs=self.all_envs)
        seed = (self.values["seed"], index, start, 1)
        return Worker(
            name, make_env, self.world, self.design, exploration, envs, unroll, index, seed
        )

    def learner(self, state: Mapping[str, Any] | None = None) -> "Learner":
        import torch

        from learner.learner import Config, Learner
        from policies.model import Model

        device = self.values["device"]
        if device == "cuda" and not torch.cuda.is_available():
            raise UsageError(
                "`device` is cuda, but torch finds no GPU here. Set it to auto or cpu."
            )
        torch.manual_seed((self.values["seed"] + (state["steps"] if state else 0)) % 2**63)
        model = Model(self.world, self.design)
        model.to("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
        torch.set_flush_denormal(True)  # Adam's moments of idle units decay into these slow numbers
        torch.set_num_threads(self._threads(model))
        learner = Learner(model, self._algorithm(model), self.pick(Config))
        if state:
            learner.restore(state)
        return learner

    def _threads(self, model: "Model") -> int:
        if self.values["threads"]:
            return int(self.values["threads"])
        if sum(parameter.numel() for parameter in model.parameters()) < WORTH_THREADS:
            return 1
        # With replay and a large network, workers spend most of their time waiting.
        busy = self.values["workers"] // (1 if self.design.family == "actor_critic" else 2)
        return max(cores() - int(busy), 1)

    def _algorithm(self, model: "Model") -> "Algorithm":
        if self.design.family == "actor_critic":
            from learner import actor_critic

            return actor_critic.ActorCritic(model, self.pick(actor_critic.Config))
        import psutil
        import torch

        from learner import off_policy, q_learning, replay, sac

        objective: off_policy.Objective
        if self.design.family == "sac":
            objective = sac.SoftActorCritic(model, self.pick(sac.Config))
        else:
            objective = q_learning.QLearning(model, self.pick(q_learning.Config))
        free = psutil.virtual_memory().available
        config = self.pick(replay.Config, all_envs=self.all_envs, free_bytes=free)
        memory_size = next(iter(model.policies.values())).memory_size
        ring = replay.Replay(self.world, memory_size, config, torch.initial_seed())
        return off_policy.OffPolicy(model, objective, ring, self.pick(off_policy.Config))
