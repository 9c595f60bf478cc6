"""What every worker has to evaluate with, and a worker that only evaluates."""

from contextlib import closing, nullcontext
from functools import partial
from typing import Any

from policies.backends.compiled import choose_backend
from policies.config import ModelConfig, Weights
from policies.model import acting_tensors, make_policies, unpack
from policies.spec import EnvSpec
from rollout.config import WorkerConfig
from rollout.envs.pool import Pool, Slot
from rollout.envs.watchdog import Watchdog
from rollout.episodes import Episode
from rollout.evaluate import MOST_COPIES, Evaluator, play_if_ending
from rollout.opponents import Opposition, Trained
from rollout.process_state import ProcessState


class PolicyHolder:
    """A run's policies on the CPU, which it plays with the weights that it is given."""

    def __init__(
        self,
        env_spec: EnvSpec,
        model_config: ModelConfig,
        config: WorkerConfig,
        opposition: Opposition | None,
    ) -> None:
        self.env_spec, self.model_config = env_spec, model_config
        self.config, self.opposition = config, opposition
        compiled, self.backend_notice = choose_backend(config.backend)
        self.make_policies = partial(
            make_policies, env_spec, model_config, config.precision, compiled
        )
        with ProcessState(ours=True):
            self.policies = self.make_policies()
        self._tensors = acting_tensors(self.policies.values())
        self.watchdog = Watchdog(config.step_timeout_s, interrupts=not config.workers)

    def load(self, weights: Weights) -> None:
        unpack(weights.vector, self._tensors)

    def evaluator(self, pool: Pool, greedy: bool, **how: Any) -> Evaluator:
        """It plays the loaded policies in `pool`. `how` has its other fields."""
        return Evaluator(
            name=pool.name,
            make_env=pool.make_env,
            env_spec=self.env_spec,
            player=Trained(self.policies, greedy),
            pool=pool,
            **how,
        )


class EvaluationWorker(PolicyHolder):
    kept: tuple[object, Pool] | None = None  # a batched simulator is made only once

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
        self.load(weights)
        batched = bool(self.env_spec.batched)
        envs = envs or (self.config.envs_per_worker if batched else 1)
        slot = Slot(envs, self.config.index, 0, batched)
        key = make_env.name, repr(make_env.args)
        if self.kept and self.kept[0] != key:
            self.kept[1].close()
            self.kept = None
        new = Pool(make_env.name, make_env, MOST_COPIES, seed, self.watchdog, slot)
        pool = self.kept[1] if self.kept else new
        self.kept = (key, pool) if batched else None
        match = self.evaluator(
            pool, greedy, episodes=episodes, seed=seed, longest=longest, envs=envs
        )
        with self.watchdog.watching(), nullcontext() if self.kept else pool:
            return play_if_ending(match, self.opposition)

    def close(self) -> None:
        with closing(self.watchdog):
            if self.kept:
                self.kept[1].close()
