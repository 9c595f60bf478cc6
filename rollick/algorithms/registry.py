"""Finds the algorithm that `algo` names: a built-in one, or one in the user's file."""

from typing import Any, get_args

from policies.config import CriticKind, HeadKind, Team
from policies.errors import UsageError, nearest
from rollick.algorithms import ALGORITHMS
from rollick.algorithms.spec import Algorithm, Defaults
from rollick.code import user_code
from rollick.config.schema import BcSettings, OfflineSettings, OnPolicySettings, ReplaySettings
from rollick.config.validation import BadSetting

# Algorithms that people ask for by another name, or that a built-in one comes close to.
INSTEAD = {
    "ddqn": "Use dqn, which is double by default",
    "ippo": "Use ppo, which takes several agents",
    **dict.fromkeys(("mapoca", "ma-poca", "ma_poca", "coma"), "Use poca"),
    **dict.fromkeys(("nfsp", "rnad", "mmd", "cfr"), "For hidden information, use nashpg"),
    "gail": "Use ppo or sac, and set `rewards.gail.demos`",
    "her": "Use dqn or sac, and set her=true",
    **dict.fromkeys(("ddpg", "maddpg"), "Use td3"),
    **dict.fromkeys(("tqc", "crossq", "simba"), "Use xqc"),
    **dict.fromkeys(("c51", "qrdqn"), "Use rainbow"),
    **dict.fromkeys(("td3_bc", "td3bc", "awac", "bcq"), "To learn from logs, use offline_iql"),
    **dict.fromkeys(("trpo", "reinforce", "vpg", "pg"), "For a policy gradient, use ppo"),
    **dict.fromkeys(("recurrentppo", "ppo_lstm"), "Use ppo, with model.memory=lstm"),
    "maskableppo": "Use ppo, which finds action masks by itself",
}
SETTINGS_FOR = {
    "rollouts": OnPolicySettings,
    "replay": ReplaySettings,
    "offline": OfflineSettings,
    "demonstrations": BcSettings,
}


def find_algorithm(given: Any) -> tuple[str, Algorithm]:
    """The name to store, and the algorithm. `given` is a name, `file.py:NAME` or an Algorithm."""
    if isinstance(given, Algorithm):
        given = _name_of(given)
    name = str(given or "").strip()
    if ":" in name:
        return _users(name)
    if name.endswith(".py"):
        raise BadSetting(f"Say which algorithm in {name}, as {name}:NAME.", "algo")
    if (name := name.lower()) in ALGORITHMS:
        return name, ALGORITHMS[name]
    advice = INSTEAD.get(name) or f"The nearest is {nearest(name, ALGORITHMS)!r}"
    said = f"There is no algorithm {name!r}. {advice}" if name else "No `algo` is given"
    raise BadSetting(f"{said}. All are: {', '.join(ALGORITHMS)}, or path/to/file.py:NAME.", "algo")


def _name_of(algorithm: Algorithm) -> str:
    for name, built_in in ALGORITHMS.items():
        if built_in is algorithm:
            return name
    if (reference := user_code.reference_to_value(algorithm)) is None:
        raise UsageError(
            "An Algorithm must have a name at the top of a file other than the running script, or "
            "the run could not be resumed. Move it to one."
        )
    return reference


def _users(given: str) -> tuple[str, Algorithm]:
    place, _, name = given.rpartition(":")
    reference, module, _ = user_code.look_in(given)
    if not isinstance(algorithm := getattr(module, name, None), Algorithm):
        there = [key for key, value in vars(module).items() if isinstance(value, Algorithm)]
        hint = f"It has {', '.join(there)}" if there else "Make one with rollick.extend.Algorithm"
        raise BadSetting(f"{place} has no Algorithm named {name!r}. {hint}.", "algo")
    if problem := _problem(algorithm):
        raise UsageError(f"In {place}, {name} {problem}.")
    return reference, algorithm


def _problem(algorithm: Algorithm) -> str | None:
    from policies.networks.critics import Critic
    from policies.policy import Policy

    def is_a(value: Any, base: type) -> bool:
        return isinstance(value, type) and issubclass(value, base)

    if algorithm.data not in SETTINGS_FOR:
        return f"needs `data` to be one of {list(SETTINGS_FOR)}"
    if not is_a(algorithm.settings, base := SETTINGS_FOR[algorithm.data]):
        return f"learns from {algorithm.data}, so its `settings` must subclass {base.__name__}"
    if algorithm.head not in get_args(HeadKind) and not is_a(algorithm.head, Policy):
        return f"needs `head` to be one of {get_args(HeadKind)}, or a subclass of Policy"
    if algorithm.critic not in get_args(CriticKind) and not is_a(algorithm.critic, Critic):
        return f"needs `critic` to be one of {get_args(CriticKind)}, or a subclass of Critic"
    if algorithm.team not in get_args(Team):
        return f"needs `team` to be one of {get_args(Team)}"
    if not set(algorithm.refuses) <= (kinds := {"discrete", "continuous", "unbounded"}):
        return f"needs `refuses` to be a tuple of some of {sorted(kinds)}"
    if not isinstance(algorithm.defaults, Defaults):
        return "needs `defaults` to be a Defaults, such as Defaults(always={'lr': 1e-3})"
    return None
