"""What only the learner is sent: demonstrations, the user's signals, and a policy to start from.

The driver reads and checks all of it before anything is started.
"""

import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.algorithms.groups import settings_of
from rollick.code import user_code
from rollick.config import arguments, values
from rollick.config.nested import dotted, merge
from rollick.config.reward_schema import CustomStreamSettings, GailSettings
from rollick.config.schema import BcSettings, ReplaySettings, Settings
from rollick.demos import fitting
from rollick.demos.fingerprints import Fingerprint, fingerprint_of
from rollick.store import places
from rollout.batch import Demos

FEWEST_TO_SPLIT = 10

log = logging.getLogger("rollick")


class ScriptStart(NamedTuple):
    """The demonstrations under `bc` are a script's. They are cloned with this `noise`, before the
    first step and then until the step `until`.
    """

    noise: float
    until: int


@dataclass(frozen=True)
class LearnerInputs:
    """`demos` is by section (`bc`, `gail`, `data`, `held_out`) and group, and `signals` and
    `losses` have each class with its arguments. `stored` is how the stored settings name all of it.
    In a run with `groups`, each group has inputs of its own. A new run has `spent` some of its
    steps on finding its `action_range`, and on recording the script that it starts from. By the
    `fingerprints`, an estimate knows the data that were learned from.
    """

    demos: dict[str, dict[str, Demos]] = field(default_factory=dict)
    signals: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = field(default_factory=dict)
    losses: list[tuple[Callable[..., Any], dict[str, Any]]] = field(default_factory=list)
    stored: dict[str, Any] = field(default_factory=dict)
    policy: dict[str, np.ndarray] = field(default_factory=dict)
    groups: dict[str, "LearnerInputs"] = field(default_factory=dict)
    spent: int = 0
    script: ScriptStart | None = None
    fingerprints: list[Fingerprint] = field(default_factory=list)


def gather(settings: Settings, env_spec: EnvSpec) -> LearnerInputs:
    if not settings.groups:
        return _gather(settings, env_spec)
    inputs = LearnerInputs()
    inputs.stored["groups"] = stored = {g: merge(own) for g, own in settings.groups.items()}
    for group in env_spec.groups:
        inputs.groups[group] = own = _gather(settings_of(settings, group), env_spec, group)
        inputs.signals.update(own.signals)
        inputs.losses[:] = own.losses
        own_keys = dict(dotted(stored.get(group, {})))
        for key, value in own.stored.items():
            if key in own_keys:
                stored[group] = merge(stored[group], {key: value})
            else:
                inputs.stored[key] = value
    return inputs


def _gather(settings: Settings, env_spec: EnvSpec, only: str | None = None) -> LearnerInputs:
    learner_inputs = LearnerInputs()

    def add_demos(section: str, key: str, reference: str) -> None:
        if not reference.startswith(fitting.MINARI):
            reference = places.persistent_path(reference)
        learner_inputs.demos[section], learner_inputs.stored[key] = (
            fitting.load(reference, env_spec, needs_values=section == "data", only=only),
            reference,
        )
        for group, demos in learner_inputs.demos[section].items():
            learner_inputs.fingerprints.append(fingerprint_of(demos, env_spec.groups[group]))

    if settings.bc.demos:
        add_demos("bc", "bc.demos", settings.bc.demos)
    if settings.data:
        add_demos(
            section := "bc" if isinstance(settings, BcSettings) else "data", "data", settings.data
        )
        if settings.held_out and not isinstance(settings, ReplaySettings):
            _hold_out(learner_inputs.demos, section, settings.held_out)
        if clip := getattr(settings, "reward_clip", None):
            for groups in (learner_inputs.demos.get(key, {}) for key in ("data", "held_out")):
                for demos in groups.values():
                    demos.reward.clip(-clip, clip, out=demos.reward)
    for name, stream in settings.streams().items():
        if isinstance(stream, GailSettings):
            add_demos("gail", "rewards.gail.demos", stream.demos)
        elif isinstance(stream, CustomStreamSettings):
            from learner.rewards.signal import RewardSignal  # the user's file imports torch anyway

            key = f"rewards.{name}.signal"
            if stream.signal is None:
                raise UsageError(f"The run could not store `{key}`. {values.give_again(key)}")
            learner_inputs.stored[key], signal = user_code.find(key, stream.signal)
            args = arguments.to_pass(f"rewards.{name}.args", stream.args, signal)
            learner_inputs.stored[f"rewards.{name}.args"] = arguments.to_store(args)
            learner_inputs.signals[name] = signal, args
            _check_class(f"`{key}`", user_code.loaded(signal), RewardSignal, args)
    learner_inputs.stored["losses"] = [_add_loss(learner_inputs, one) for one in settings.losses]
    return learner_inputs


def _hold_out(demos: dict[str, dict[str, Demos]], section: str, share: float) -> None:
    episodes = min(int(own.first.sum()) for own in demos[section].values())
    parts = {group: fitting.split(own, share) for group, own in demos[section].items()}
    if episodes < FEWEST_TO_SPLIT or not all(
        d.followed.any() for two in parts.values() for d in two
    ):
        log.info("`data` has too few episodes to hold some out, so all are learned from.")
        return
    demos[section], demos["held_out"] = ({g: two[at] for g, two in parts.items()} for at in (0, 1))


def _add_loss(inputs: LearnerInputs, given: Any) -> Any:
    """Returns the entry to store for it."""
    from learner.algorithms.base import Loss  # the user's file imports torch anyway

    args: Any = {}
    if isinstance(given, Mapping) and len(given) == 1:
        ((given, args),) = given.items()
    if given is None:
        raise UsageError("The run could not store one of its `losses`. Give them again.")
    reference, loss = user_code.find("losses", given)
    passed = arguments.to_pass("losses", args or {}, loss)
    _check_class(f"`losses`: {reference or loss}", user_code.loaded(loss), Loss, passed)
    inputs.losses.append((loss, passed))
    return {reference: arguments.to_store(passed)} if reference and passed else reference


def _check_class(what: str, found: Any, base: type, args: dict[str, Any]) -> None:
    public = "rollick.extend.Loss" if base.__name__ == "Loss" else f"rollick.{base.__name__}"
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"{what} must be a subclass of {public}.")
    try:
        inspect.signature(found).bind(None, **args)
    except TypeError as error:
        raise UsageError(f"{what}: the arguments do not fit {found.__name__}: {error}.") from None
