"""Looks at one environment to learn its World, before anything heavy is started."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from policies.errors import RunError, UsageError
from policies.spaces import Layout, read_parts, read_spec
from policies.spec import MASK_KEY, Spec, Stack, World, flatten_mask
from rollout.masks import find_mask, mask_source, read_mask, split_team_mask
from rollout.ticks import MakeEnv, blame, crashed


def probe(name: str, make_env: MakeEnv, layout: Layout = "auto", share: bool = True) -> World:
    """With `share`, agents with equal spaces form one group; otherwise each is its own."""
    try:
        env = make_env()
        try:
            return describe(name, env, layout, share)
        finally:
            if hasattr(env, "close"):
                env.close()
    except (UsageError, RunError):
        raise
    except Exception as error:
        raise crashed(name, error) from error


def describe(name: str, env: Any, layout: Layout = "auto", share: bool = True) -> World:
    """Resets `env`, and may step it."""
    if isinstance(env, gymnasium.Env):
        return _gymnasium(name, env, layout, share)
    if hasattr(env, "possible_agents"):
        return _pettingzoo(name, env, layout, share)
    raise UsageError(
        f"{name} gave {type(env).__name__}. It must give one Gymnasium or PettingZoo "
        "environment; Rollick makes the copies itself."
    )


def _gymnasium(name: str, env: Any, layout: Layout, share: bool) -> World:
    start = env.reset(seed=0)
    if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)):
        raise UsageError(f"reset() of {name} must return (observation, info), as Gymnasium's does.")
    obs, info = start
    seen, done = env.observation_space, env.action_space
    if isinstance(seen, spaces.Tuple) and isinstance(done, spaces.Tuple) and len(seen) == len(done):
        agents = {i: (seen[i], done[i], mask_source(env, obs[i], info)) for i in range(len(seen))}
        if _rewards_each_agent(env, obs, info):
            return World("tuple", _groups(agents, layout, share))
        obs, info = env.reset(seed=0)
    spec = read_spec((None,), seen, done, mask_source(env, obs, info), layout)
    _check(name, spec, None, obs, find_mask(spec, env, obs, info))
    return World("single", {"group_0": spec}, stack=_stack(env, spec))


def _stack(env: Any, spec: Spec) -> Stack | None:
    """Only a stack that is the outermost wrapper is known to reach us unchanged."""
    if type(env) is not gymnasium.wrappers.FrameStackObservation:
        return None
    part, *others = spec.parts
    # With channels last and three axes, the frames would be an image's rows.
    leads = part.kind == "image" and not (part.channels_last and len(part.shape) == 3)
    if env.padding_type == "zero" and np.any(env.padding_value):
        return None
    if others or part.path or not leads or env.padding_type not in ("zero", "reset"):
        return None
    return Stack(env.stack_size, env.padding_type)  # type: ignore[arg-type]


def _rewards_each_agent(env: Any, obs: Any, info: Any) -> bool:
    """Tuples of spaces may be one agent's or a team's. Only a step's reward tells them apart."""
    action = []
    for index, space in enumerate(env.action_space):
        spec = read_spec((None,), spaces.Discrete(1), space)
        discrete = np.zeros((1, len(spec.branches)), dtype=np.int64)
        if spec.branches and (source := mask_source(env, obs[index], info)):
            mask = split_team_mask(env, index, read_mask(source, env, obs[index], info), source)
            masks = np.split(flatten_mask(mask) != 0, np.cumsum(spec.branches)[:-1])
            discrete[0] = [np.argmax(legal) if legal.any() else 0 for legal in masks]
        action += spec.decode(np.zeros((1, spec.continuous)), discrete)
    return bool(np.size(env.step(tuple(action))[1]) > 1)


def _pettingzoo(name: str, env: Any, layout: Layout, share: bool) -> World:
    turns = hasattr(env, "agent_iter")
    start = env.reset(seed=0)
    if turns:
        obs, infos = {env.agent_selection: env.observe(env.agent_selection)}, env.infos
    else:
        obs, infos = start
    # Agents that are not here yet keep their masks as the first one does.
    first = next(iter(obs))
    agents = {}
    for agent in env.possible_agents:
        seen, known = env.observation_space(agent), agent if agent in obs else first
        source = mask_source(None, obs[known], infos.get(known) or {})
        if isinstance(seen, spaces.Dict) and MASK_KEY in seen.spaces:
            source = "observation"
        agents[agent] = (seen, env.action_space(agent), source)
    state = () if turns else _state_space(env)
    groups = _groups(agents, layout, share)
    for spec in groups.values():
        for agent in set(spec.agents) & set(obs):
            mask = find_mask(spec, env, obs[agent], infos.get(agent) or {})
            _check(name, spec, agent, obs[agent], mask)
    parts = read_parts(state, "state", layout) if isinstance(state, spaces.Space) else ()
    return World("turns" if turns else "parallel", groups, parts)


def _state_space(env: Any) -> Any:
    try:
        state = env.state()
    except (NotImplementedError, AttributeError):
        return None
    if state is None:
        return None
    return getattr(env, "state_space", None) or spaces.Box(-np.inf, np.inf, np.shape(state))


def _groups(agents: Mapping[Any, tuple[Any, ...]], layout: Layout, share: bool) -> dict[str, Spec]:
    members: list[list[Any]] = []
    for agent, own in agents.items():
        alike = next((group for group in members if share and agents[group[0]] == own), None)
        if alike is None:
            members.append([agent])
        else:
            alike.append(agent)
    specs = {}
    for index, group in enumerate(members):
        seen, done, source = agents[group[0]]
        specs[f"group_{index}"] = read_spec(tuple(group), seen, done, source, layout)
    return specs


def _check(name: str, spec: Spec, agent: Any, obs: Any, mask: Any) -> None:
    """Refuses a first observation or mask that does not fit."""
    with blame(name, [agent], UsageError):
        spec.encode([obs])
        if spec.mask:
            spec.encode_masks([mask])
