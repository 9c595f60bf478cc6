"""Takes from an environment what relabelling goals needs, and refuses one that cannot give it."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from learner.replay.goal_watch import STEPS_JUDGED, GoalWatch, OfGoals
from learner.replay.hindsight import Hindsight
from policies.errors import UsageError
from policies.parts import Part
from policies.spec import EnvSpec
from rollout.envs.masks import find_mask
from rollout.process_state import ProcessState
from rollout.scripts import RANDOM, ScriptRunner

KEYS = "achieved_goal", "desired_goal"


def open_hindsight(make_env: Callable[[], Any], env_spec: EnvSpec, share: float) -> Hindsight:
    """The environment is played for a few steps, and then kept for its two functions."""
    achieved, desired = _goal_parts(env_spec)
    with ProcessState(0):
        env = make_env()
        if not (hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("compute_reward")):
            raise UsageError(
                "`her` needs the environment's compute_reward(achieved_goal, desired_goal, info)."
            )
        reached, wanted, paid, ended = _trial(env, env_spec, achieved, desired)
        dtype = env.observation_space[KEYS[0]].dtype
        reward = _of_goals(env, "compute_reward", achieved, dtype, float, reached, wanted)
        terminated = None
        if env.has_wrapper_attr("compute_terminated"):
            terminated = _of_goals(
                env, "compute_terminated", achieved, dtype, bool, reached, wanted
            )
    goals = wanted, reached, np.roll(reached, 1, axis=0)
    values = np.unique([reward(reached, goal) for goal in goals]).tolist()
    watch = GoalWatch(reward, terminated, (values[0], values[1]) if len(values) == 2 else None)
    watch.add(reached, wanted, paid, ended)
    hindsight = Hindsight(achieved.name, desired.name, watch, share)
    weakref.finalize(hindsight, env.close)
    return hindsight


def _goal_parts(env_spec: EnvSpec) -> tuple[Part, Part]:
    if env_spec.kind != "single" or env_spec.batched:
        raise UsageError("`her` needs a single Gymnasium environment with one agent.")
    parts = {part.path: part for part in env_spec.parts}
    found = [parts[key,] for key in KEYS if (key,) in parts]
    if len(found) < 2 or len({(p.kind, p.shape, p.dtype, p.sizes, p.start) for p in found}) > 1:
        raise UsageError(
            "`her` needs a Dict observation whose `achieved_goal` and `desired_goal` are arrays of "
            f"one space. This one has: {'; '.join(map(str, env_spec.parts))}."
        )
    return found[0], found[1]


def _trial(env: Any, env_spec: EnvSpec, achieved: Part, desired: Part) -> list[np.ndarray]:
    """Of some random steps: the stored goals reached and wanted, the rewards, and the ends."""
    spec, steps = env_spec.spec_of(None), []
    player, (obs, info) = ScriptRunner(RANDOM, spec, (0,)), env.reset(seed=0)
    for _ in range(STEPS_JUDGED):
        mask = find_mask(spec, env, obs, info)
        continuous, discrete = player.random(None if mask is None else spec.encode_masks([mask])[0])
        wanted = desired.encode([obs])
        (action,) = spec.decode(continuous[None], np.array([discrete], np.int64))
        obs, reward, terminated, truncated, info = env.step(action)
        steps.append((achieved.encode([obs]), wanted, np.ravel(reward), np.ravel(terminated) != 0))
        if terminated or truncated:
            obs, info = env.reset()
    return [np.concatenate(column) for column in zip(*steps, strict=True)]


def _of_goals(
    env: Any, name: str, part: Part, dtype: Any, kind: type, reached: np.ndarray, wanted: np.ndarray
) -> OfGoals:
    """The environment's function takes whole arrays if that gives what it does row by row."""
    function = env.get_wrapper_attr(name)

    def own(stored: np.ndarray) -> np.ndarray:
        return part.restore(stored + part.start if part.sizes else stored).astype(dtype)

    def by_row(reached: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        pairs = zip(own(reached), own(wanted), strict=True)
        return np.array([function(*pair, {}) for pair in pairs], kind).reshape(len(reached))

    def at_once(reached: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        infos = np.full(len(reached), {})
        return np.asarray(function(own(reached), own(wanted), infos), kind).reshape(len(reached))

    # Half of these pairs have reached their goal.
    pairs = np.concatenate([reached, reached]), np.concatenate([wanted, reached])
    try:
        expected = by_row(*pairs)
    except Exception as error:
        raise UsageError(
            f"`her` calls {name}(achieved_goal, desired_goal, info) with an empty info, as none is "
            f"stored. It gave {type(error).__name__}: {error}"
        ) from error
    try:
        return at_once if np.allclose(at_once(*pairs), expected, atol=0) else by_row
    except Exception:  # it is written for one goal
        return by_row
