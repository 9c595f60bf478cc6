"""The evaluations that a run makes while it trains: on one of its workers, or beside them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

from policies.errors import RunError
from rollick.code import user_code
from rollick.config.env_schema import STAGE_EVAL
from rollick.loading.environments import EnvSource
from rollick.runtime import POLL_S, Future, Handle, Lost, Runtime
from rollick.store.checkpoints import Checkpoint
from rollick.system.interrupts import Interrupts
from rollick.training.plan import Plan
from rollick.training.play_mode import PlayMode
from rollick.training.steering import Steering
from rollick.training.summary import summarize
from rollout.episodes import refuse_crashes
from rollout.sampling_trial import Trial

SIDE_BY_SIDE = 8

log = logging.getLogger("rollick")


def default_copies(source: EnvSource, envs_per_worker: int) -> int | None:
    """How many copies an evaluation steps side by side, or None for no more than it needs.

    Copies of the user's own code may share a state, such as a list of scenarios, and then only one
    plays the episodes in order.
    """
    module = user_code.module_of(getattr(source.target, "entry_point", None))
    is_installed = module and not user_code.is_users(module) and not source.wrappers
    return min(envs_per_worker, SIDE_BY_SIDE) if is_installed and envs_per_worker > 1 else None


class Request(NamedTuple):
    """`episodes` are by the prefix of their metrics. `checkpoint` holds the policy that plays."""

    worker: Handle
    episodes: dict[str, Future]
    stage: int
    checkpoint: Checkpoint | None = None

    @property
    def last(self) -> Future:
        return list(self.episodes.values())[-1]


@contextmanager
def _naming_evaluation() -> Iterator[None]:
    try:
        yield
    except Lost:
        raise
    except RunError as error:
        raise RunError(f"An evaluation failed. {error}") from None


class Evaluations:
    """With `eval.parallel` it has a worker of its own, and at most one request is `under_way`."""

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        build: Callable[[], Any],
        steering: Steering,
        interrupts: Interrupts,
        resumed: Checkpoint | None = None,
    ) -> None:
        self.mode = PlayMode(plan, resumed)
        self._plan, self._runtime, self._build = plan, runtime, build
        self._steering, self._interrupts = steering, interrupts
        settings = plan.settings
        self.parallel = bool(
            settings.eval.parallel and settings.eval.every_steps and settings.workers
        )
        self.under_way: Request | None = None
        self._own: Handle = None
        if self.parallel:
            self._own, self._built = runtime.start("evaluator", build)

    @property
    def own_worker(self) -> Handle:
        """None until it has started."""
        return self._own if self.parallel and self._runtime.wait([self._built], 0) else None

    def begin(self, weights: Future, checkpoint: Checkpoint | None) -> None:
        """Nobody waits for it."""
        self.under_way = self.request(self._own, weights)._replace(checkpoint=checkpoint)

    def request(self, worker: Handle, weights: Future) -> Request:
        settings, envs, stage = self._plan.settings, self._plan.envs, self._steering.stage
        # Without an environment of its own, a training worker may play in its own copies.
        apart = envs.evaluation or worker is self._own or self._steering.has_changed_envs
        sources = {"eval_": (envs.evaluation or envs.stages[0]).source if apart else None}
        if stage in envs.stage_evaluations:
            sources[STAGE_EVAL] = envs.stage_evaluations[stage].source
        how = weights, settings.eval.episodes, settings.seed, settings.eval.longest
        with _naming_evaluation(), self._interrupts.abandoning():  # `workers` 0 plays here
            episodes = {
                prefix: self._runtime.call(
                    worker, "evaluate", *how, source, self._copies(source), self.mode.greedy
                )
                for prefix, source in sources.items()
            }
        return Request(worker, episodes, stage)

    def try_sampling(
        self, worker: Handle, weights: Future, trial: Trial, *, last: bool, evaluating: bool
    ) -> bool | None:
        """Whether sampling wins. It gives None rather than hold up or fail the save after it."""
        # Such an evaluation plays in training's own environment if it must, so this may too.
        may_cut = evaluating and not (self.parallel or self._plan.envs.evaluation)
        how = weights, trial, self._copies(None) or 1, last, may_cut
        try:
            with self._interrupts.abandoning():
                wins = self._runtime.call(worker, "try_sampling", *how)
            self._wait_for(wins)
            return cast(bool | None, self._runtime.get(wins))
        except KeyboardInterrupt:
            if not self._interrupts.cause:
                raise
        except RunError as error:
            log.warning("Sampling could not be compared with greedy play. %s", error)
        return None

    def _copies(self, source: EnvSource | None) -> int | None:
        settings = self._plan.settings
        played = source or self._steering.source
        return settings.eval.envs or default_copies(played, settings.envs_per_worker)

    def _wait_for(self, future: Future) -> None:
        while not self._runtime.wait([future], POLL_S):
            if self._interrupts.cause:
                raise KeyboardInterrupt

    def scores(self, request: Request) -> dict[str, float]:
        """Waits for the `eval_` metrics. There are none if the worker is lost, or an episode
        does not end.
        """
        self._wait_for(request.last)
        scores: dict[str, float] = {}
        try:
            if request.worker is self._own:
                self._runtime.get(self._built)
            for prefix, episodes in request.episodes.items():
                with _naming_evaluation():
                    refuse_crashes(played := self._runtime.get(episodes))
                if not played:
                    log.warning(
                        "An evaluation has no score, as one of its episodes did not end. Set "
                        "`eval.longest` to the number of steps that are to be scored."
                    )
                    return {}
                summary = summarize(self._plan.env_spec, played, self._plan.settings.limits())
                scores |= {prefix + name: x for name, x in summary.items() if isinstance(x, float)}
        except Lost as error:
            log.warning("An evaluation was lost with its worker, and is left out. %s", error)
            if request.worker is self._own and error.actor_died:
                self._runtime.stop(self._own)
                self._own, self._built = self._runtime.start("evaluator", self._build)
            return {}
        if request.stage == self._steering.stage:
            self._steering.scores = scores
        if request.checkpoint:
            return scores | {"eval_steps": request.checkpoint.learner["steps"]}
        return scores
