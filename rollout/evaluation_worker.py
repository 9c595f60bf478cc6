"""A worker that only evaluates, beside those that gather for training."""

from typing import Any

from policies.action_selection import greedy
from policies.backends.compiled import choose_backend
from policies.config import ModelConfig, Weights
from policies.model import acting_tensors, make_policies, unpack
from policies.spec import EnvSpec
from rollout.envs.pool import Pool
from rollout.envs.watchdog import Watchdog
from rollout.episodes import Episode
from rollout.evaluate import MOST_SLOTS, Evaluator, random_play
from rollout.worker import WorkerConfig


class EvaluationWorker:
    def __init__(self, env_spec: EnvSpec, model_config: ModelConfig, config: WorkerConfig) -> None:
        self.env_spec, self.config = env_spec, config
        compiled = choose_backend(config.backend)[0]
        self.policies = make_policies(env_spec, model_config, config.precision, compiled)
        self.watchdog = Watchdog(config.step_timeout_s, interrupts=False)

    def evaluate(
        self, weights: Weights, episodes: int, seed: int, longest: int, make_env: Any, envs: int
    ) -> list[Episode]:
        """As `Worker.evaluate` does."""
        unpack(weights.vector, acting_tensors(self.policies.values()))
        opponent = (self.policies, random_play(seed)) if self.config.self_play else None
        described = make_env.name, make_env, self.env_spec, self.policies, greedy
        pool = Pool(make_env.name, make_env, MOST_SLOTS, seed, self.watchdog)
        with self.watchdog.watching(), pool:
            return Evaluator(*described, episodes, seed, longest, opponent, pool, envs=envs).play()

    def close(self) -> None:
        self.watchdog.close()
