"""Rollick: reinforcement learning on one small data path, from a laptop to a Ray cluster.

The names in `__all__` are the public interface. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from learner.rewards.signal import RewardSignal, Transitions
    from policies.errors import RunError, UsageError
    from rollick.agent import Agent, load
    from rollick.api import build, make_env, resume, save, train
    from rollick.demos.writer import DemoWriter
    from rollick.evaluation import evaluate
    from rollick.tools.recording import record
    from rollick.training.live_run import Run
    from rollick.training.running import Result
    from rollout.envs.external import ExternalEnv

__version__ = "0.1.0"
__all__ = [
    "Agent",
    "DemoWriter",
    "ExternalEnv",
    "Result",
    "RewardSignal",
    "Run",
    "RunError",
    "Transitions",
    "UsageError",
    "build",
    "evaluate",
    "load",
    "make_env",
    "record",
    "resume",
    "save",
    "train",
]

_HOMES = {
    "Agent": "rollick.agent",
    "load": "rollick.agent",
    "Result": "rollick.training.running",
    "Run": "rollick.training.live_run",
    "evaluate": "rollick.evaluation",
    "record": "rollick.tools.recording",
    "DemoWriter": "rollick.demos.writer",
    "ExternalEnv": "rollout.envs.external",
    "RewardSignal": "learner.rewards.signal",
    "Transitions": "learner.rewards.signal",
    "RunError": "policies.errors",
    "UsageError": "policies.errors",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `rollick --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'rollick' has no attribute {name!r}")
    from rollick.system.shadowing import refuse_shadows

    refuse_shadows()  # first, as the next import needs `policies`
    from rollick.system.process import let_threads_sleep

    let_threads_sleep()  # a program may load or record first, and train afterwards
    return getattr(importlib.import_module(_HOMES.get(name, "rollick.api")), name)
