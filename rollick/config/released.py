"""The values that stored runs take for settings that were added after they were trained."""

from collections.abc import Mapping
from typing import Any

from policies.roles import USUAL_MAX_ITEMS
from rollick.config.nested import merge

# The setting, the algorithms whose stored runs may lack it, and how those runs behaved.
BEHAVIOUR = [
    ("normalize_rewards", ("dqn", "apex", "r2d2", "iql", "vdn", "qmix", "sac"), False),
    ("her", ("dqn", "apex", "r2d2", "iql", "vdn", "qmix", "sac"), False),
    ("popart", ("appo", "impala", "a2c", "a3c"), True),
    ("prior_steps", ("cql", "offline_iql"), None),
]
# Before version 3 this default of `eval.longest` was stored, and it was not the user's limit.
FORMER_LONGEST = 100_000
OF_EVERY_RUN = {
    "backend": "torch",
    "learners": 1,
    "worker_resources": {},
    "env_files": [],
    "curriculum": [],
    "tracker": None,
    "worker_device": "cpu",
    "data": None,
    "model": {
        "critic_hidden": None,
        "layer_norm": False,
        "board": False,
        "sets": {},
        "pick": None,
        "max_items": USUAL_MAX_ITEMS,
        "critic_only": None,
    },
    "eval": {
        "env": None,
        "env_args": {},
        "wrappers": None,
        "envs": None,
        "parallel": False,
        "opponents": [],
    },
}


def with_released_behaviour(stored: Mapping[str, Any], version: int = 1) -> dict[str, Any]:
    """A run that was stored before a setting existed does not take that setting's default."""
    then = {key: value for key, algos, value in BEHAVIOUR if stored.get("algo") in algos}
    settings = merge(stored, OF_EVERY_RUN | then, stored)
    return without_former_limit(settings) if version < 3 else settings


def without_former_limit(settings: dict[str, Any]) -> dict[str, Any]:
    section = settings.get("eval")
    if isinstance(section, dict) and section.get("longest") == FORMER_LONGEST:
        return settings | {"eval": section | {"longest": None}}
    return settings
