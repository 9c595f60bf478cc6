"""The usual preprocessing of Atari games (Machado et al. 2018)."""

from typing import Any

import gymnasium
from gymnasium.envs import registration

from policies.errors import UsageError

FRAME_SKIP = 4
FRAMES = 4
MOST_FRAMES = 108_000
NO_LIMIT = -1  # as gymnasium.make writes it


def is_atari(spec: registration.EnvSpec, env_args: dict[str, Any]) -> bool:
    """Whether this is a game of the Arcade Learning Environment that shows its screen."""
    screen = (spec.kwargs | env_args).get("obs_type", "rgb") != "ram"
    return str(spec.entry_point).startswith("ale_py.") and screen


def make_atari(spec: registration.EnvSpec, env_args: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """Random no-ops, every fourth frame with the maximum of two, 84 x 84 grey, four stacked.

    `max_episode_steps` counts the agent's steps, so the limit goes outside the frame skip.
    """
    limit = env_args.get("max_episode_steps") or spec.max_episode_steps or NO_LIMIT
    fixed: dict[str, Any] = {
        "frameskip": 1,
        "max_episode_steps": NO_LIMIT,
        "disable_env_checker": True,
    }
    # The wrapper reads the screen itself, so the game's own observation should cost the least.
    arguments: dict[str, Any] = {"obs_type": "grayscale"} | env_args | fixed
    env = gymnasium.make(spec, **arguments)
    skip = env_args.get("frameskip", FRAME_SKIP)
    no_ops = 30 if isinstance(env.action_space, gymnasium.spaces.Discrete) else 0
    try:
        env = gymnasium.wrappers.AtariPreprocessing(env, noop_max=no_ops, frame_skip=skip)
    except gymnasium.error.DependencyNotInstalled:
        raise UsageError("Atari needs OpenCV: install Rollick with its `atari` extra.") from None
    if limit != NO_LIMIT:
        env = gymnasium.wrappers.TimeLimit(env, limit)
    return gymnasium.wrappers.FrameStackObservation(env, FRAMES, padding_type="zero")


def make_atari_vector(spec: registration.EnvSpec, env_args: dict[str, Any], count: int) -> Any:
    """ALE's own vector environment, set to do what `make_atari` does."""
    same = {"stack_num": FRAMES, "use_fire_reset": False, "reward_clipping": False}
    args: dict[str, Any] = {"frameskip": FRAME_SKIP} | env_args | same | {"num_threads": 1}
    if (limit := args.pop("max_episode_steps", None) or NO_LIMIT) != NO_LIMIT:
        key = "max_num_frames_per_episode"  # which leaves out the no-ops in the vector environment
        args[key] = min(limit * args["frameskip"], (spec.kwargs | args).get(key) or MOST_FRAMES)
    return gymnasium.make_vec(spec, count, "vector_entry_point", **args)
