"""Chooses the range of a new run's continuous actions, which its spec then keeps."""

import logging
from contextlib import closing

import numpy as np

from policies.controls import rescaled
from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.algorithms.spec import Algorithm
from rollick.config.schema import Settings
from rollick.loading.environments import EnvSource, timeout_here
from rollick.store.checkpoints import Checkpoint
from rollick.training.learner_inputs import LearnerInputs
from rollout.batch import Demos
from rollout.envs.pool import Pool
from rollout.envs.watchdog import Watchdog
from rollout.process_state import ProcessState
from rollout.range_trial import Player, find_range

# The share of `steps` that the trial may take.
TRIAL_SHARE = 0.1
# A range reaches this far beyond the demonstrated actions, as a share of their span.
MARGIN = 0.1
# Demonstrated actions that span less than this share of the range are too fine for its scale.
SLIVER = 1 / 16

log = logging.getLogger("rollick")


def choose(
    settings: Settings, algorithm: Algorithm, env_spec: EnvSpec, source: EnvSource
) -> tuple[EnvSpec, int]:
    """With the steps that count towards the run's. Those of a trial that changes nothing do not,
    so that such a run is the very one that it would be without a trial.
    """
    given = getattr(settings, "action_range", "bounds")
    if given == "bounds" or not any(spec.continuous for spec in env_spec.groups.values()):
        return env_spec, 0
    if given != "auto":
        return env_spec.with_range(_checked(given, env_spec)), 0
    # A later stage may need larger actions than the first.
    is_left = algorithm.is_offline or settings.curriculum or settings.groups
    if is_left or env_spec.kind != "single" or env_spec.batched:
        return env_spec, 0
    watchdog = Watchdog(timeout_here(settings.to_dict()), interrupts=True)
    pool = Pool(source.name, source, 1, None, watchdog)
    with ProcessState(), closing(watchdog), watchdog.watching(), pool:
        player = Player(pool, env_spec, settings.seed)
        is_cap = algorithm.head != "stochastic"
        ends = find_range(player, int(TRIAL_SHARE * settings.steps), is_cap)
    if (ends != player.spec.range).any():
        return env_spec.with_range(ends), player.steps
    if player.steps:
        log.info("A trial of %s steps leaves the actions' range as it is.", f"{player.steps:,}")
    return env_spec, 0


def _checked(given: object, env_spec: EnvSpec) -> np.ndarray:
    if env_spec.kind != "single":
        raise UsageError("`action_range` is for a single agent. Narrow these agents' own spaces.")
    assert isinstance(given, list)
    low, high = env_spec.spec_of(None).range
    try:
        ends = np.array([np.broadcast_to(end, low.shape) for end in given])
    except ValueError:
        raise UsageError(
            f"`action_range` needs one number for low and for high, or {len(low)} for each."
        ) from None
    # A bound of float32 is seldom the very number that its Box was given.
    ends = np.where(np.isclose(ends, [low, high], atol=0), [low, high], ends)
    is_inside = np.isfinite(ends).all(0) & (low <= ends[0]) & (ends[1] <= high)
    if not (is_inside & ((ends[0] < ends[1]) | (low == high))).all():
        raise UsageError(
            f"`action_range` must be finite, with low under high, and within the bounds, which go "
            f"from {_shown(low)} to {_shown(high)}."
        )
    return ends


def around(inputs: LearnerInputs, env_spec: EnvSpec) -> EnvSpec:
    """With its range widened to hold all that was demonstrated."""
    if not _demos(inputs):
        return env_spec
    own, shown = env_spec.spec_of(None).range, _demonstrated(inputs, env_spec, MARGIN)
    return env_spec.with_range(np.array([np.fmin(own[0], shown[0]), np.fmax(own[1], shown[1])]))


def of_demos(
    settings: Settings, inputs: LearnerInputs, env_spec: EnvSpec, margin: float = MARGIN
) -> EnvSpec:
    """Narrowed to the demonstrated actions, in the dimensions where those are a sliver of it."""
    if getattr(settings, "action_range", "auto") != "auto" or env_spec.kind != "single":
        return env_spec
    own, span = env_spec.spec_of(None).range, np.ptp(_demonstrated(inputs, env_spec, 0), axis=0)
    is_sliver = np.isfinite(own).all(0) & (span > 0) & (span < SLIVER * (own[1] - own[0]))
    if not is_sliver.any():
        return env_spec
    ends = np.where(is_sliver, _demonstrated(inputs, env_spec, margin), own)
    log.info("The actions that were shown set their range: from %s to %s.", *map(_shown, ends))
    return env_spec.with_range(ends)


def _demonstrated(inputs: LearnerInputs, env_spec: EnvSpec, margin: float) -> np.ndarray:
    """`[2, C]`: the least and the greatest actions, with a `margin` within the bounds."""
    shown = [one.continuous[one.live] for _, one in _demos(inputs)]
    centre, half, low, high = env_spec.spec_of(None).scaling
    actions = centre + half * np.concatenate(shown).astype(float)
    reach = margin * np.ptp(actions, axis=0)
    return np.array([actions.min(0) - reach, actions.max(0) + reach]).clip(low, high)


def rescale(inputs: LearnerInputs, was: EnvSpec, now: EnvSpec) -> None:
    """Puts the demonstrated actions on the new scale, in place."""
    for group, one in _demos(inputs) if now is not was else ():
        one.continuous[:] = rescaled(one.continuous, *(s.groups[group].scaling for s in (was, now)))


def _demos(inputs: LearnerInputs) -> list[tuple[str, Demos]]:
    sections = [own for each in (inputs, *inputs.groups.values()) for own in each.demos.values()]
    return [pair for own in sections for pair in own.items()]


def announce(env_spec: EnvSpec, steps: int) -> None:
    log.info(
        "The actions' bounds are far too wide, as a trial of %s steps shows. They are explored "
        "from %s to %s. `action_range` sets another range.",
        f"{steps:,}",
        *map(_shown, env_spec.spec_of(None).range),
    )


def refuse_change(trained: Checkpoint, settings: Settings) -> None:
    """A trained policy keeps the range that it has."""
    allowed = ["auto", trained.settings.get("action_range")]
    if not any(one.range for spec in trained.env_spec.groups.values() for one in spec.controls):
        allowed.append("bounds")
    if getattr(settings, "action_range", "auto") not in allowed:
        raise UsageError(
            "`action_range` cannot change for a trained policy. Leave it out, or train a new run."
        )


def _shown(values: np.ndarray) -> str:
    words = [f"{value:.4g}" for value in values]
    return words[0] if len(set(words)) == 1 else f"[{', '.join(words)}]"
