"""The worker that evaluates a run's policies while it trains. A gathering worker is one too."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

from policies.backends.compiled import choose_backend
from policies.config import ModelConfig, Weights
from policies.model import acting_tensors, make_policies, unpack
from policies.spec import EnvSpec
from rollout.config import WorkerConfig
from rollout.envs.base import MakeEnv
from rollout.envs.pool import Pool, Slot
from rollout.envs.watchdog import Watchdog
from rollout.episodes import Episode
from rollout.evaluate import MOST_COPIES, Evaluator, play_if_ending
from rollout.opponents import Opposition, Trained
from rollout.process_state import ProcessState


class EvaluationWorker:
    """Holds the policies on the CPU, and plays them with the weights that it is given."""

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
        self._kept: tuple[object, Pool] | None = None  # a batched simulator is made only once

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
            summed=[part for part in self.config.info if part.path[0] in self.config.costs],
            **how,
        )

    def evaluate(
        self,
        weights: Weights,
        episodes: int,
        seed: int,
        longest: int | None,
        make_env: MakeEnv | None = None,
        envs: int | None = None,
        greedy: bool = True,
    ) -> list[Episode]:
        """Plays in up to `envs` copies, and in a game against the opponents that are for
        evaluation. If an episode does not end, there are none.
        """
        self.load(weights)
        with self.copies_to_play(make_env, envs, seed) as (pool, copies):
            evaluator = self.evaluator(
                pool, greedy, episodes=episodes, seed=seed, longest=longest, envs=copies
            )
            return play_if_ending(evaluator, self.opposition)

    @contextmanager
    def copies_to_play(
        self, make_env: Any, envs: int | None, seed: int
    ) -> Iterator[tuple[Pool, int]]:
        """The pool that an evaluation plays in, and how many of its copies it may open."""
        batched = bool(self.env_spec.batched)
        envs = envs or (self.config.envs_per_worker if batched else 1)
        key = make_env.name, repr(make_env.args)
        if self._kept and self._kept[0] != key:
            self._kept[1].close()
            self._kept = None
        if self._kept:
            pool = self._kept[1]
        else:
            slot = Slot(envs, self.config.index, 0, batched)
            pool = Pool(make_env.name, make_env, MOST_COPIES, seed, self.watchdog, slot)
        self._kept = (key, pool) if batched else None
        with self.watchdog.watching(), nullcontext() if batched else pool:
            yield pool, envs

    def close(self) -> None:
        with closing(self.watchdog):
            if self._kept:
                self._kept[1].close()
