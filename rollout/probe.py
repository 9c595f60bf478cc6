"""Looks at one environment to learn its World, before anything heavy is started."""

from collections.abc import Mapping
from typing import Any, Literal

import gymnasium
from gymnasium import spaces

from policies.errors import RunError, UsageError
from policies.spaces import Layout, read_parts, read_spec
from policies.spec import MASK_KEY, Spec, World
from rollout.ticks import MakeEnv, blame, crashed, find_mask

MaskSource = Literal["observation", "info", "method"] | None


def probe(name: str, make_env: MakeEnv, layout: Layout = "auto", share: bool = True) -> World:
    """With `share`, agents with equal spaces form one group; otherwise each is its own."""
    try:
        env = make_env()
        try:
            if isinstance(env, gymnasium.Env):
                return _gymnasium(name, env, layout, share)
            if hasattr(env, "possible_agents"):
                return _pettingzoo(name, env, layout, share)
            raise UsageError(
                f"{name} gave {type(env).__name__}. It must give one Gymnasium or PettingZoo "
                "environment; Rollick makes the copies itself."
            )
        finally:
            if hasattr(env, "close"):
                env.close()
    except (UsageError, RunError):
        raise
    except Exception as error:
        raise crashed(name, error) from error


def _gymnasium(name: str, env: Any, layout: Layout, share: bool) -> World:
    start = env.reset(seed=0)
    if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)):
        raise UsageError(f"reset() of {name} must return (observation, info), as Gymnasium's does.")
    obs, info = start
    seen, done = env.observation_space, env.action_space
    method: MaskSource = "method" if env.has_wrapper_attr("action_masks") else None
    if isinstance(seen, spaces.Tuple) and isinstance(done, spaces.Tuple) and len(seen) == len(done):
        sources = [_source(one, info) or method for one in obs]
        if _rewards_each_agent(env, sources, obs, info):
            agents = {i: (seen[i], done[i], sources[i]) for i in range(len(seen))}
            return World("tuple", _groups(agents, layout, share))
    spec = read_spec((None,), seen, done, _source(obs, info) or method, layout)
    _check(name, spec, obs, find_mask(spec, env, obs, info) if spec.mask else None)
    return World("single", {"group_0": spec})


def _rewards_each_agent(env: Any, sources: list[MaskSource], obs: Any, info: Any) -> bool:
    """Tuples of spaces may be one agent's or a team's. Only a step's reward tells them apart."""
    action = list(env.action_space.sample())
    for index, source in enumerate(sources):
        space = env.action_space[index]
        if source and isinstance(space, spaces.Discrete):
            holder = obs[index] if source == "observation" else info
            mask = (
                holder[MASK_KEY] if source != "method" else env.get_wrapper_attr("action_masks")()
            )
            legal = [bool(entry) for entry in _own_mask(env, index, mask, source)]
            action[index] = int(space.start) + (legal.index(True) if True in legal else 0)
    reward = env.step(tuple(action))[1]
    return hasattr(reward, "__len__") and getattr(reward, "ndim", 1) > 0 and len(reward) > 1


def _own_mask(env: Any, index: int, mask: Any, source: MaskSource) -> Any:
    """The part of `mask` that belongs to entry `index` of a Tuple action."""
    if source == "observation":
        return mask
    if hasattr(mask[0], "__len__") and len(mask) == len(env.action_space):
        return mask[index]
    specs = [read_spec((None,), spaces.Discrete(1), space) for space in env.action_space]
    start = sum(sum(spec.branches) for spec in specs[:index])
    joined = [entry for row in mask for entry in (row if hasattr(row, "__len__") else [row])]
    return joined[start : start + sum(specs[index].branches)]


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
        source = _source(obs[known], infos.get(known) or {})
        if isinstance(seen, spaces.Dict) and MASK_KEY in seen.spaces:
            source = "observation"
        agents[agent] = (seen, env.action_space(agent), source)
    state = () if turns else _state_space(env)
    groups = _groups(agents, layout, share)
    for spec in groups.values():
        for agent in set(spec.agents) & set(obs):
            info = infos.get(agent) or {}
            mask = find_mask(spec, env, obs[agent], info) if spec.mask else None
            _check(name, spec, obs[agent], mask, spec.agents.index(agent))
    parts = read_parts(state, "state", layout) if isinstance(state, spaces.Space) else ()
    return World("turns" if turns else "parallel", groups, parts)


def _state_space(env: Any) -> Any:
    try:
        state = env.state()
    except (NotImplementedError, AttributeError):
        return None
    return getattr(env, "state_space", None) or spaces.Box(-1e38, 1e38, (*state.shape,))


def _source(obs: Any, info: Mapping[str, Any]) -> MaskSource:
    if isinstance(obs, Mapping) and MASK_KEY in obs:
        return "observation"
    return "info" if MASK_KEY in info else None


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


def _check(name: str, spec: Spec, obs: Any, mask: Any, agent: int = 0) -> None:
    """Refuses a first observation or mask that does not fit."""
    with blame(name, Spec((spec.agents[agent],), (), (), 0), UsageError):
        spec.encode([obs])
        if spec.mask:
            spec.encode_masks([mask])
