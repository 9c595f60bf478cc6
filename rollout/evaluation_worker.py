"""A worker that only evaluates, beside those that gather for training."""

from contextlib import closing, nullcontext
from typing import Any

from policies.backends.compiled import choose_backend
from policies.config import ModelConfig, Weights
from policies.model import acting_tensors, make_policies, unpack
from policies.spec import EnvSpec
from rollout.envs.pool import Pool, Slot
from rollout.envs.watchdog import Watchdog
from rollout.episodes import Episode
from rollout.evaluate import MOST_COPIES, Evaluator, play_if_ending
from rollout.opponents import Opposition, Trained
from rollout.process_state import ProcessState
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
        with ProcessState(ours=True):
            self.policies = make_policies(env_spec, model_config, config.precision, compiled)
        self.watchdog = Watchdog(config.step_timeout_s, interrupts=False)
        self.kept: tuple[object, Pool] | None = None  # a batched simulator is made only once

    def evaluate(
        self,
        weights: Weights,
        episodes: int,
        seed: int,
        longest: int | None,
        make_env: Any,
        envs: int | None,
        greedy: bool,
    ) -> list[Episode]:
        """As `Worker.evaluate` does."""
        unpack(weights.vector, acting_tensors(self.policies.values()))
        batched = bool(self.env_spec.batched)
        envs = envs or (self.config.envs_per_worker if batched else 1)
        slot = Slot(envs, self.config.index, 0, batched)
        key = make_env.name, repr(make_env.args)
        if self.kept and self.kept[0] != key:
            self.kept[1].close()
            self.kept = None
        new = Pool(make_env.name, make_env, MOST_COPIES, seed, self.watchdog, slot)
        pool = self.kept[1] if self.kept else new
        self.kept = (key, pool) if self.env_spec.batched else None
        evaluator = Evaluator(
            name=make_env.name,
            make_env=make_env,
            env_spec=self.env_spec,
            player=Trained(self.policies, greedy),
            episodes=episodes,
            seed=seed,
            longest=longest,
            envs=envs,
            pool=pool,
        )
        with self.watchdog.watching(), nullcontext() if self.kept else pool:
            return play_if_ending(evaluator, self.opposition)

    def close(self) -> None:
        with closing(self.watchdog):
            if self.kept:
                self.kept[1].close()
