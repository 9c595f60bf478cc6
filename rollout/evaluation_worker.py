"""A worker that only evaluates, beside those that gather for training."""

from contextlib import closing, nullcontext
from typing import Any

from policies.action_selection import greedy
from policies.backends.compiled import choose_backend
from policies.config import ModelConfig, Weights
from policies.model import acting_tensors, make_policies, unpack
from policies.spec import EnvSpec
from rollout.envs.pool import Pool, Slot
from rollout.envs.watchdog import Watchdog
from rollout.episodes import Episode
from rollout.evaluate import MOST_SLOTS, Evaluator, play_against
from rollout.opponents import Opposition
from rollout.worker import WorkerConfig


class EvaluationWorker:
    def __init__(
        self,
        env_spec: EnvSpec,
        model_config: ModelConfig,
        config: WorkerConfig,
        opposition: Opposition | None,
    ) -> None:
        self.opposition = opposition
        self.env_spec, self.config = env_spec, config
        compiled = choose_backend(config.backend)[0]
        self.policies = make_policies(env_spec, model_config, config.precision, compiled)
        self.watchdog = Watchdog(config.step_timeout_s, interrupts=False)
        self.kept: tuple[object, Pool] | None = None  # a batched simulator is made only once

    def evaluate(
        self, weights: Weights, episodes: int, seed: int, longest: int, make_env: Any, envs: int
    ) -> list[Episode]:
        """As `Worker.evaluate` does."""
        unpack(weights.vector, acting_tensors(self.policies.values()))
        described = make_env.name, make_env, self.env_spec, self.policies, greedy
        slot = Slot(envs, self.config.index, 0, bool(self.env_spec.batched))
        key = make_env.name, repr(make_env.args)
        if self.kept and self.kept[0] != key:
            self.kept[1].close()
            self.kept = None
        new = Pool(make_env.name, make_env, MOST_SLOTS, seed, self.watchdog, slot)
        pool = self.kept[1] if self.kept else new
        self.kept = (key, pool) if self.env_spec.batched else None
        evaluator = Evaluator(*described, episodes, seed, longest, pool=pool, envs=envs)
        with self.watchdog.watching(), nullcontext() if self.kept else pool:
            return play_against(evaluator, self.opposition)

    def close(self) -> None:
        with closing(self.watchdog):
            if self.kept:
                self.kept[1].close()
