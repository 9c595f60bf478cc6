"""Environments of gymnax, Brax, Jumanji, pgx and JaxMARL, as simulators of our other protocols.

JAX is imported only once one of them has been made.
"""

import importlib
import os
import warnings
from typing import Any

# JAX would take most of a GPU's memory, which the learner needs. It reads this with its first
# array, which importing the user's file may make.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# By a library's base class, the module of this package that adapts it.
LIBRARIES = {
    "gymnax.environments.environment.Environment": "gymnax",
    "gymnax.wrappers.purerl.GymnaxWrapper": "gymnax",
    "brax.envs.base.Env": "brax",
    "jumanji.env.Environment": "jumanji",
    "pgx.core.Env": "pgx",
    "jaxmarl.environments.multi_agent_env.MultiAgentEnv": "jaxmarl",
    "jaxmarl.wrappers.baselines.JaxMARLWrapper": "jaxmarl",
}


def library_of(made: Any) -> str | None:
    """None for all but a JAX environment, or gymnax's pair of an environment and parameters."""
    if isinstance(made, tuple) and len(made) == 2 and hasattr(made[0], "default_params"):
        return "gymnax"
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(made).__mro__)
    return next((LIBRARIES[name] for name in names if name in LIBRARIES), None)


def presented(made: Any, copies: int) -> Any:
    """A JAX environment as a vector environment of `copies`, or as one turn-based game. Any other
    is returned as it is.
    """
    if (library := library_of(made)) is None:
        return made
    # JAX warns of every fork. Those that start Ray run another program at once, and so are safe.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning, "subprocess")
    return importlib.import_module(f"{__name__}.{library}").present(made, copies)
