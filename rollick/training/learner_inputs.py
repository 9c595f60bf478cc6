"""What only the learner is sent: demonstrations, the user's signals, and a policy to start from.

The driver reads and checks all of it before anything is started.
"""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.config import arguments, values
from rollick.config.reward_schema import CustomStreamSettings, GailSettings
from rollick.config.schema import Settings
from rollick.demos import fitting
from rollick.loading import user_code
from rollick.store import paths
from rollout.batch import Demos

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class LearnerInputs:
    """`demos` is by section (`bc`, `gail`) and group, and `signals` has each class with its
    arguments. `stored` is how the stored settings name all of it.
    """

    demos: dict[str, dict[str, Demos]] = field(default_factory=dict)
    signals: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = field(default_factory=dict)
    stored: dict[str, Any] = field(default_factory=dict)
    policy: dict[str, np.ndarray] = field(default_factory=dict)


def gather(settings: Settings, env_spec: EnvSpec) -> LearnerInputs:
    learner_inputs = LearnerInputs()

    def add_demos(section: str, key: str, reference: str) -> None:
        if not reference.startswith(fitting.MINARI):
            reference = paths.lasting(paths.existing(reference))
        learner_inputs.demos[section], learner_inputs.stored[key] = (
            fitting.load(reference, env_spec),
            reference,
        )

    if settings.bc.demos:
        add_demos("bc", "bc.demos", settings.bc.demos)
    for name, stream in settings.streams().items():
        if isinstance(stream, GailSettings):
            add_demos("gail", "rewards.gail.demos", stream.demos)
            if any(map(fitting.lengths_vary, learner_inputs.demos["gail"].values())):
                log.warning(
                    "These episodes vary in length, which alone can give the task away to GAIL: "
                    "a positive reward pays for staying alive. See `rewards.gail.form`."
                )
        elif isinstance(stream, CustomStreamSettings):
            key = f"rewards.{name}.signal"
            if stream.signal is None:
                raise UsageError(f"The run could not store `{key}`. {values.give_again(key)}")
            learner_inputs.stored[key], signal = user_code.find(key, stream.signal)
            args = arguments.to_pass(f"rewards.{name}.args", stream.args, signal)
            learner_inputs.stored[f"rewards.{name}.args"] = arguments.to_store(args)
            learner_inputs.signals[name] = signal, args
            _check_signal(name, user_code.loaded(signal), args)
    return learner_inputs


def _check_signal(name: str, signal: Any, args: dict[str, Any]) -> None:
    from learner.rewards.signal import RewardSignal  # the user's file has imported torch already

    if not (isinstance(signal, type) and issubclass(signal, RewardSignal)):
        raise UsageError(f"`rewards.{name}.signal` must be a subclass of rollick.RewardSignal.")
    try:
        inspect.signature(signal).bind(None, **args)
    except TypeError as error:
        raise UsageError(
            f"`rewards.{name}.args` do not fit {signal.__name__}(spec, ...): {error}."
        ) from None
