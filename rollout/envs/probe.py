"""Looks at one environment to learn its EnvSpec, before anything heavy is started."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from policies.errors import UsageError
from policies.parts import BadValue, snapshot
from policies.spaces import Layout, read_parts, read_spec
from policies.spec import MASK_KEY, EnvSpec, Spec, Stack, flatten_mask
from rollout.envs.base import FAILURES, MakeEnv, blame, crashed
from rollout.envs.masks import find_mask, mask_source, read_mask, split_team_mask
from rollout.envs.pool import Pool
from rollout.envs.returned import by_agent, is_info_list, read_info, reset_values, step_values
from rollout.envs.watchdog import Watchdog
from rollout.process_state import ProcessState


def probe(
    name: str,
    make_env: MakeEnv,
    layout: Layout = "auto",
    share: bool = True,
    timeout_s: float | None = None,
) -> EnvSpec:
    """With `share`, agents with equal spaces form one group; otherwise each is its own."""
    watchdog = Watchdog(timeout_s, interrupts=True)
    pool = Pool(name, make_env, 1, None, watchdog)
    with ProcessState(), closing(watchdog), watchdog.watching(), pool:
        try:
            return describe(name, pool.open(0, 0), layout, share)
        except FAILURES as error:
            raise crashed(name, error) from None


def describe(name: str, env: Any, layout: Layout = "auto", share: bool = True) -> EnvSpec:
    """Resets `env`, and may step it."""
    read = _gymnasium if isinstance(env, gymnasium.Env) else _pettingzoo
    if read is _pettingzoo and not hasattr(env, "possible_agents"):
        raise UsageError(f"{name} gave {type(env).__name__}. {_advice_for_unknown_type(env)}")
    with blame(name, [None], UsageError):
        env_spec = read(name, env, layout, share)
    keys = {str(key) for part in env_spec.parts for key in part.path}
    if isinstance(layout, Mapping) and (unknown := layout.keys() - keys):
        raise UsageError(
            f"`model.image_layout` names {min(unknown)!r}, which is no key of an observation of "
            f"{name}. The keys are: {', '.join(sorted(keys)) or 'none'}."
        )
    return env_spec


def _advice_for_unknown_type(env: Any) -> str:
    if any(kind.__module__.startswith("gym.") for kind in type(env).__mro__):
        return "It is written for the old `gym`. Port it to Gymnasium, or wrap it with Shimmy."
    if hasattr(env, "step") and not hasattr(env, "num_envs") and not isinstance(env, type):
        return "Derive that from gymnasium.Env, or from PettingZoo's and set `possible_agents`."
    return "It must give one Gymnasium or PettingZoo environment; Rollick makes the copies itself."


def _gymnasium(name: str, env: Any, layout: Layout, share: bool) -> EnvSpec:
    obs, info = reset_values(env.reset(seed=0))
    for needed in ("observation_space", "action_space"):
        if not isinstance(found := getattr(env, needed, None), spaces.Space):
            raise BadValue(0, f"`{needed}` is {found!r}, not a space from gymnasium.spaces")
    observations, actions = env.observation_space, env.action_space
    if (
        isinstance(observations, spaces.Tuple)
        and isinstance(actions, spaces.Tuple)
        and len(observations) == len(actions)
    ):
        if not hasattr(obs, "__len__") or len(obs) != len(observations):
            raise BadValue(
                0, f"the observation is not a tuple of {len(observations)}, as its space says"
            )
        infos = info if info and is_info_list(info) else [read_info(info)] * len(observations)
        sources = [mask_source(env, obs[i], infos[i]) for i in range(len(observations))]
        masks = [s and read_mask(s, env, obs[i], infos[i]) for i, s in enumerate(sources)]
        for i, source in enumerate(sources):
            if source == "method" or infos is not info:
                masks[i] = split_team_mask(env, i, masks[i], source)
        if _rewards_each_agent(env, masks):
            agents = {i: (observations[i], actions[i], source) for i, source in enumerate(sources)}
            return EnvSpec("tuple", _groups(agents, layout, share))
        obs, info = reset_values(env.reset(seed=0))
    info = read_info(info)
    spec = read_spec((None,), observations, actions, mask_source(env, obs, info), layout)
    _check(name, spec, None, obs, find_mask(spec, env, obs, info))
    return EnvSpec("single", {"group_0": spec}, stack=_stack(env, spec))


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


def _rewards_each_agent(env: Any, masks: list[Any]) -> bool:
    """Tuples of spaces may be one agent's or a team's. Only a step's reward tells them apart."""
    action = []
    for space, mask in zip(env.action_space, masks, strict=True):
        spec = read_spec((None,), spaces.Discrete(1), space)
        discrete = np.zeros((1, len(spec.branches)), dtype=np.int64)
        if spec.branches and mask is not None:
            branches = np.split(flatten_mask(mask) > 0, spec.branch_starts[1:])
            discrete[0] = [np.argmax(legal) if legal.any() else 0 for legal in branches]
        action += spec.decode(np.zeros((1, spec.continuous)), discrete)
    reward = snapshot(step_values(env.step(tuple(action)))[1])
    return bool(len(reward) > 1 if isinstance(reward, list | dict) else np.size(reward) > 1)


def _pettingzoo(name: str, env: Any, layout: Layout, share: bool) -> EnvSpec:
    turns = hasattr(env, "agent_iter")
    start = env.reset(seed=0)
    obs: Mapping[Any, Any]
    if turns:
        obs, infos = {env.agent_selection: env.observe(env.agent_selection)}, env.infos
    else:
        obs, infos = reset_values(start)
    if not (obs := by_agent("observations", obs, dict.fromkeys(env.possible_agents))):
        raise BadValue(0, "reset() gave no agent an observation")
    infos = {agent: read_info(read_info(infos).get(agent)) for agent in obs}
    # Agents that are not here yet keep their masks as the first one does.
    first = next(iter(obs))
    agents = {}
    for agent in env.possible_agents:
        observations, known = env.observation_space(agent), agent if agent in obs else first
        source = mask_source(None, obs[known], infos[known])
        if isinstance(observations, spaces.Dict) and MASK_KEY in observations.spaces:
            source = "observation"
        agents[agent] = (observations, env.action_space(agent), source)
    state = () if turns else _state_space(env)
    groups = _groups(agents, layout, share)
    for spec in groups.values():
        for agent in (one for one in spec.agents if obs.get(one) is not None):
            mask = find_mask(spec, env, obs[agent], infos[agent])
            _check(name, spec, agent, obs[agent], mask)
    parts = read_parts(state, "state", layout) if isinstance(state, spaces.Space) else ()
    return EnvSpec("turns" if turns else "parallel", groups, parts)


def _state_space(env: Any) -> Any:
    """None if there is no global state, as where `self.state` is the environment's own data."""
    if not callable(getattr(getattr(env, "unwrapped", env), "state", env.step)):
        return None
    try:
        state = snapshot(env.state())
    except (NotImplementedError, AttributeError):
        return None
    if state is None:
        return None
    return getattr(env, "state_space", None) or _space_around(state)


def _space_around(value: Any) -> spaces.Space[Any]:
    if isinstance(value, dict):
        return spaces.Dict({key: _space_around(child) for key, child in value.items()})
    try:
        return spaces.Box(-np.inf, np.inf, np.shape(value))
    except ValueError:  # arrays of several shapes
        return spaces.Tuple([_space_around(child) for child in value])


def _groups(agents: Mapping[Any, tuple[Any, ...]], layout: Layout, share: bool) -> dict[str, Spec]:
    groups: list[list[Any]] = []
    for agent, described in agents.items():
        alike = next((group for group in groups if share and agents[group[0]] == described), None)
        if alike is None:
            groups.append([agent])
        else:
            alike.append(agent)
    specs = {}
    for index, group in enumerate(groups):
        observations, actions, source = agents[group[0]]
        specs[f"group_{index}"] = read_spec(tuple(group), observations, actions, source, layout)
    return specs


def _check(name: str, spec: Spec, agent: Any, obs: Any, mask: Any) -> None:
    """Refuses a first observation or mask that does not fit."""
    with blame(name, [agent], UsageError):
        spec.encode([obs])
        if spec.mask:
            spec.encode_masks([mask])
