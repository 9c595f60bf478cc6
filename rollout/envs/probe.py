"""Looks at one environment to learn its EnvSpec, before anything heavy is started."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from policies.errors import UsageError
from policies.parts import BadValue, Part, snapshot
from policies.roles import Roles
from policies.spaces import PLAIN, read_parts, read_spec
from policies.spec import MASK_KEY, Batching, EnvSpec, Spec, Stack, flatten_mask, kind_of
from rollout.envs.base import FAILURES, MakeEnv, blame, crashed
from rollout.envs.batched import joint_action
from rollout.envs.by_copy import take
from rollout.envs.copies import is_pettingzoo, unwrapped
from rollout.envs.entries import state_method
from rollout.envs.masks import find_mask, mask_source, read_mask, split_team_mask
from rollout.envs.pool import ALONE, Pool, Slot
from rollout.envs.returned import (
    by_agent,
    is_info_list,
    is_one_reward,
    read_info,
    reset_values,
    step_values,
)
from rollout.envs.simulators import Simulator, View, protocol_of, simulator_of
from rollout.envs.unity.scene import UnityScene
from rollout.envs.unity.survey import survey
from rollout.envs.watchdog import Watchdog
from rollout.process_state import ProcessState

# Listed agents are pooled if there are more than this, and at most half of them after a reset.
MANY_LISTED = 32
# A team's networks cannot grow. So a pooled group of one gets this many columns for each agent
# that is there after a reset, and at least the second number.
TEAM_ROOM, SMALLEST_TEAM_ROOM = 4, 16


def probe(
    name: str,
    make_env: MakeEnv,
    roles: Roles = PLAIN,
    share: bool = True,
    timeout_s: float | None = None,
    slot: Slot = ALONE,
    keep: bool = False,
    team: bool = False,
) -> EnvSpec:
    """With `share`, agents with equal spaces form one group; otherwise each is its own.

    With `keep`, a batched simulator is not closed, but put into `make_env.kept`. With `team`, a
    Tuple of spaces is one of agents even if they share one reward.
    """
    watchdog = Watchdog(timeout_s, interrupts=True)
    pool = Pool(name, make_env, 1, None, watchdog, slot)
    with ProcessState(), closing(watchdog), watchdog.watching(), pool:
        try:
            env_spec = describe(name, pool.open(0, 0), roles, share, team)
        except FAILURES as error:
            raise crashed(name, error) from None
        if keep and env_spec.batched:
            getattr(make_env, "kept", []).append(pool.release(0))
        return env_spec


def describe(
    name: str, env: Any, roles: Roles = PLAIN, share: bool = True, team: bool = False
) -> EnvSpec:
    """Resets `env`, and may step it."""
    with blame(name, [None], UsageError):
        if isinstance(env, UnityScene):
            env_spec = survey(env, roles, share, team)
        elif protocol_of(env):
            env_spec = _batched(env, roles, share, team)
        elif isinstance(env, gymnasium.Env):
            env_spec = _gymnasium(name, env, roles, share, team)
        elif is_pettingzoo(env):
            env_spec = _pettingzoo(name, env, roles, share, team)
        else:
            raise UsageError(f"{name} gave {type(env).__name__}. {_advice_for_unknown_type(env)}")
    roles.refuse_unknown(name, env_spec.parts)
    return env_spec


def _advice_for_unknown_type(env: Any) -> str:
    if any(kind.__module__.startswith("gym.") for kind in type(env).__mro__):
        return "It is written for the old `gym`. Port it to Gymnasium, or wrap it with Shimmy."
    if hasattr(env, "step") and not hasattr(env, "num_envs") and not isinstance(env, type):
        return "Derive that from gymnasium.Env, or from PettingZoo's ParallelEnv or AECEnv."
    return (
        "It must give one Gymnasium or PettingZoo environment, a batched one of Gymnasium, SB3 "
        "or rsl_rl, or one of gymnax, Brax, Jumanji, pgx or JaxMARL."
    )


def _batched(env: Any, roles: Roles, share: bool, team: bool) -> EnvSpec:
    """A Tuple or a Dict of spaces may be a team's. Unless `team` says so, a step's reward tells."""
    simulator = simulator_of(env)
    roles = simulator.choose_parts(roles)
    view, batching = simulator.reset(0), Batching(simulator.count, simulator.restarts)
    elsewhere = "method" if simulator.has_mask_method() else None

    def source(obs: Any) -> Any:
        is_given = None if view.mask is None else "info"
        return mask_source(None, obs, {}) or is_given or elsewhere

    both = simulator.observation_space, simulator.action_space
    seen, done = (getattr(one, "spaces", None) for one in both)
    names = [list(one if isinstance(one, dict) else range(len(one or ()))) for one in (seen, done)]
    if seen and done and set(names[0]) == set(names[1]):
        agents = {agent: (seen[agent], done[agent], source(view.obs[agent])) for agent in names[1]}
        kind: Any = "parallel" if isinstance(done, dict) else "tuple"
        blind = {agent: (spaces.Discrete(1), *one[1:]) for agent, one in agents.items()}
        # A JAX environment knows, and its step would have to be compiled.
        is_team = team or getattr(getattr(env, "unwrapped", env), "is_jax_team", False)
        if is_team or _pays_each_agent(
            simulator, EnvSpec(kind, _groups(blind, PLAIN, False)), view
        ):
            groups = _groups(agents, roles.with_examples(*(view.obs[a] for a in agents)), share)
            declared = getattr(env, "single_state_space", None)
            state = _state_parts(simulator.state, declared, roles, team, batched=True)
            return EnvSpec(kind, groups, state, batched=batching)
    spec = read_spec((None,), *both, source(view.obs), roles.with_examples(view.obs))
    spec.encode_batch(view.obs, simulator.count)
    return EnvSpec("single", {"group_0": spec}, batched=batching)


def _pays_each_agent(simulator: Simulator, env_spec: EnvSpec, view: View) -> bool:
    """Takes one step with each agent's first legal choices."""
    masks = simulator.method_masks() if simulator.has_mask_method() else view.mask
    actions, count = {}, simulator.count
    for place, (group, spec) in enumerate(env_spec.groups.items()):
        (agent,), discrete = spec.agents, np.zeros((count, len(spec.branches)), np.int64)
        with suppress(LookupError, TypeError, ValueError):  # then they are no team's masks
            own = view.obs[agent][MASK_KEY] if spec.mask == "observation" else masks
            if spec.mask != "observation":
                own = own[:, place] if isinstance(own, np.ndarray) else own[agent]
            branches = np.split(spec.read_masks(own), spec.branch_starts[1:], axis=1)
            discrete = np.stack([legal.argmax(1) for legal in branches], axis=1)
        actions[group] = np.zeros((count, spec.continuous)), discrete
    reward = simulator.step_on_host(joint_action(env_spec, actions)).reward
    return isinstance(reward, dict) or np.size(reward) > count


def _gymnasium(name: str, env: Any, roles: Roles, share: bool, team: bool) -> EnvSpec:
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
        if team or _rewards_each_agent(env, masks):
            agents = {i: (observations[i], actions[i], source) for i, source in enumerate(sources)}
            groups = _groups(agents, roles.with_examples(*obs), share)
            declared = getattr(env.unwrapped, "state_space", None)
            return EnvSpec("tuple", groups, _state_parts(state_method(env), declared, roles, team))
        obs, info = reset_values(env.reset(seed=0))
    info, roles = read_info(info), roles.with_examples(obs)
    if any(isinstance(one, gymnasium.wrappers.FrameStackObservation) for one in unwrapped(env)):
        roles = dataclasses.replace(roles, score_rows=False)  # its rows are times
    spec = read_spec((None,), observations, actions, mask_source(env, obs, info), roles)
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
    return len(masks) > 1 and not is_one_reward(reward)


def _pettingzoo(name: str, env: Any, roles: Roles, share: bool, team: bool) -> EnvSpec:
    turns = hasattr(env, "agent_iter")
    if roles.board is None:
        roles = dataclasses.replace(roles, board=turns)
    start = env.reset(seed=0)
    obs: Mapping[Any, Any]
    if turns:
        obs, infos = {env.agent_selection: env.observe(env.agent_selection)}, env.infos
    else:
        obs, infos = reset_values(start)
    listed = list(getattr(env, "possible_agents", None) or ())
    there = list(getattr(env, "agents", ()))
    if not (obs := by_agent("observations", obs, dict.fromkeys(listed or there))):
        raise BadValue(0, "reset() gave no agent an observation")
    infos = {agent: read_info(read_info(infos).get(agent)) for agent in obs}
    # Agents that are not here yet keep their masks as the first one does.
    first = next(iter(obs))
    agents = {}
    for agent in listed or there:
        observations, known = env.observation_space(agent), agent if agent in obs else first
        source = mask_source(None, obs[known], infos[known])
        if isinstance(observations, spaces.Dict) and MASK_KEY in observations.spaces:
            source = "observation"
        agents[agent] = (observations, env.action_space(agent), source)
    groups = _groups(agents, roles.with_examples(*obs.values()), share)
    for spec in groups.values():
        for agent in (one for one in spec.agents if obs.get(one) is not None):
            mask = find_mask(spec, env, obs[agent], infos[agent])
            _check(name, spec, agent, obs[agent], mask)

    are_few_there = len(listed) > MANY_LISTED and 2 * len(there) <= len(listed)
    if not listed or roles.pooled or (roles.pooled is None and are_few_there and share):
        if not share:
            raise UsageError(
                f"{name} has no `possible_agents`, so its agents cannot each have a network. List "
                "them there, or leave `model.share` on."
            )
        groups = _pooled(groups, there, team)
    declared = getattr(env, "state_space", None)
    state = _state_parts(state_method(env), declared, roles, team or not turns)
    return EnvSpec("turns" if turns else "parallel", groups, state)


def _pooled(groups: Mapping[str, Spec], there: list[Any], team: bool) -> dict[str, Spec]:
    """The columns are named after the kinds of agent, by which `act` finds a new name's group."""
    pooled, number = {}, 0
    for group, spec in groups.items():
        kinds = list(dict.fromkeys(kind_of(agent) for agent in spec.agents))
        width = max(len(set(there).intersection(spec.agents)), 1)
        if team:
            width = max(TEAM_ROOM * width, SMALLEST_TEAM_ROOM)
        names = tuple(f"{kinds[at % len(kinds)]}{number + at}" for at in range(width))
        pooled[group], number = dataclasses.replace(spec, agents=names, pooled=True), number + width
    return pooled


def _state_parts(
    read: Callable[[], Any] | None, declared: Any, roles: Roles, wanted: bool, batched: bool = False
) -> tuple[Part, ...]:
    """Those of the global state, if there is one. A stored run has one only if it had then."""
    if isinstance(roles.images, tuple):
        wanted = any(part.name.startswith("state") for part in roles.images)
    try:
        state = snapshot(read()) if read and wanted else None
    except (NotImplementedError, AttributeError):
        return ()
    if state is None:
        return ()
    if not isinstance(declared, spaces.Space):
        declared = _space_around(take(state, 0) if batched else state)
    return read_parts(declared, "state", roles.with_examples(state))


def _space_around(value: Any) -> spaces.Space[Any]:
    if isinstance(value, dict):
        return spaces.Dict({key: _space_around(child) for key, child in value.items()})
    try:
        return spaces.Box(-np.inf, np.inf, np.shape(value))
    except ValueError:  # arrays of several shapes
        return spaces.Tuple([_space_around(child) for child in value])


def _groups(agents: Mapping[Any, tuple[Any, ...]], roles: Roles, share: bool) -> dict[str, Spec]:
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
        specs[f"group_{index}"] = read_spec(tuple(group), observations, actions, source, roles)
    return specs


def _check(name: str, spec: Spec, agent: Any, obs: Any, mask: Any) -> None:
    """Refuses a first observation or mask that does not fit."""
    with blame(name, [agent], UsageError):
        spec.encode([obs], [agent])
        if spec.mask:
            spec.encode_masks([mask])
