"""The evaluations that a run makes while it trains."""

import logging

from policies.errors import RunError
from rollick.runtime import POLL_S, Future, Lost, Runtime
from rollick.training.interrupts import Interrupts
from rollick.training.plan import Plan
from rollick.training.summary import summarize
from rollick.training.workers import WorkerHandle

log = logging.getLogger("rollick")


def evaluate_on_worker(
    plan: Plan, runtime: Runtime, worker: WorkerHandle, weights: Future, interrupts: Interrupts
) -> dict[str, float]:
    """Has `worker` play with `weights`. Returns the `eval_` metrics, or none if it is lost."""
    settings = plan.settings
    arguments = weights, settings.eval.episodes, settings.seed, settings.eval.longest
    try:
        with interrupts.abandoning():
            episodes = runtime.call(worker.handle, "evaluate", *arguments)
        while not runtime.wait([episodes], POLL_S):
            if interrupts.cause:
                raise KeyboardInterrupt
        summary = summarize(plan.env_spec, runtime.get(episodes))
    except Lost as error:
        log.warning("An evaluation was lost with its worker, and is left out. %s", error)
        return {}
    except RunError as error:
        raise RunError(f"An evaluation failed. {error}") from None
    return {f"eval_{name}": value for name, value in summary.items() if isinstance(value, float)}
