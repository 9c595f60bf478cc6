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
from policies.spec import World
from rollick import arguments, places, user_code, values
from rollick.demos import fitting
from rollick.reward_settings import GailSettings, OwnSettings
from rollick.settings import Settings
from rollout.batch import Demos

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Lessons:
    """`demos` is by section (`bc`, `gail`) and group, and `signals` has each class with its
    arguments. `stored` is how the stored settings name all of it.
    """

    demos: dict[str, dict[str, Demos]] = field(default_factory=dict)
    signals: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = field(default_factory=dict)
    stored: dict[str, Any] = field(default_factory=dict)
    policy: dict[str, np.ndarray] = field(default_factory=dict)


def gather(settings: Settings, world: World) -> Lessons:
    lessons = Lessons()

    def add_demos(section: str, key: str, reference: str) -> None:
        if not reference.startswith(fitting.MINARI):
            reference = places.lasting(places.existing(reference))
        lessons.demos[section], lessons.stored[key] = fitting.load(reference, world), reference

    if settings.bc.demos:
        add_demos("bc", "bc.demos", settings.bc.demos)
    for name, stream in settings.streams().items():
        if isinstance(stream, GailSettings):
            add_demos("gail", "rewards.gail.demos", stream.demos)
            if any(map(fitting.lengths_vary, lessons.demos["gail"].values())):
                log.warning(
                    "These episodes vary in length, which alone can give the task away to GAIL: "
                    "a positive reward pays for staying alive. See `rewards.gail.form`."
                )
        elif isinstance(stream, OwnSettings):
            key = f"rewards.{name}.signal"
            if stream.signal is None:
                raise UsageError(f"The run could not store `{key}`. {values.give_again(key)}")
            lessons.stored[key], signal = user_code.find(key, stream.signal)
            args = arguments.to_pass(f"rewards.{name}.args", stream.args, signal)
            lessons.stored[f"rewards.{name}.args"] = arguments.to_store(args)
            lessons.signals[name] = signal, args
            _check_signal(name, user_code.loaded(signal), args)
    return lessons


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
