"""The protocols of batched simulators: Gymnasium's vector environments, SB3's and rsl_rl's.

Each says where its simulator keeps the parts of a step. `rollout.envs.batched` copies those into
numpy arrays, and `rollout.device.tensors` reads them where they are.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from policies.errors import UsageError
from policies.parts import BadValue, snapshot
from policies.roles import Roles
from policies.spec import MASK_KEY, EnvSpec
from rollout.arrays import library
from rollout.envs.by_copy import (
    as_objects,
    has_only_arrays,
    map_leaves,
    stacked,
    take,
    with_object_arrays,
)
from rollout.envs.entries import state_method
from rollout.envs.returned import (
    FINAL_STATE,
    final_obs_in,
    read_flag_array,
    read_info,
    reset_values,
    shown,
    step_values,
)

EARLY_RESET = (
    "info holds a final observation, so copies seem to reset in the step that ends them: set "
    "metadata['autoreset_mode'] to AutoresetMode.SAME_STEP"
)


class View(NamedTuple):
    """Some copies' observations, the masks that came in their `info`, and their global state."""

    obs: Any
    mask: Any = None
    state: Any = None


class Stepped(NamedTuple):
    """One step of all copies, in the simulator's own arrays, which its next call may overwrite.

    `terminated` and `truncated` are `[B]`, or `[B, A]` by agent. If the simulator `restarts`,
    `view` shows the copies that ended in their next episode already. `final` then has their last
    state, if that is known, and `last_info` their last info, if that is apart. Both have a row for
    every copy. An info is a dict of arrays, or a dict for each copy.
    """

    view: View
    reward: Any
    terminated: Any
    truncated: Any
    info: Any
    final: View | None = None
    last_info: Any = None


# Reads flags, which have this name, as an array or a tensor of truth values.
ReadFlags = Callable[[str, Any], Any]


class Simulator:
    """The spaces are those of one copy. If it `restarts`, a copy's last step also resets it.

    A step that `stays_on_device` reads no value on the host. `device` is that of its tensors.
    """

    restarts, stays_on_device = True, False
    masks_by_method = reads_state = False
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]

    def __init__(self, env: Any) -> None:
        self.env, self.count = env, int(env.num_envs)
        self.device: Any = None

    def choose_parts(self, roles: Roles) -> Roles:
        """Narrows `observation_space` to what is to be read, and fills in the protocol's roles."""
        return roles

    def read_as(self, env_spec: EnvSpec) -> None:
        """Call this before the simulator is played."""
        self.reads_state = bool(env_spec.state)
        self.masks_by_method = any(spec.mask == "method" for spec in env_spec.groups.values())

    def reset(self, seed: int) -> View:
        raise NotImplementedError

    def step(self, action: Any, read_flags: ReadFlags) -> Stepped:
        raise NotImplementedError

    def step_on_host(self, action: Any) -> Stepped:
        return self.on_host(self.step(self._given(action), self.read_flags))

    def on_host(self, stepped: Stepped) -> Stepped:
        """With copies in numpy arrays, and in `final` only the rows of the copies that ended."""
        (obs, mask, _), reward, terminated, truncated, info, final, last_info = stepped
        view = View(self._by_copy(snapshot(obs)), snapshot(mask))
        final = final and self._of_ended(final, ended_of(stepped))
        return Stepped(view, snapshot(reward), terminated, truncated, info, final, last_info)

    def read_flags(self, name: str, flags: Any) -> np.ndarray:
        return read_flag_array(name, flags, self.count)

    def _of_ended(self, final: View, ended: np.ndarray) -> View | None:
        if not ended.any():
            return None
        obs = snapshot(final.obs)
        is_listed = isinstance(obs, list) and not isinstance(self.observation_space, spaces.Tuple)
        if is_listed or getattr(obs, "dtype", None) == np.dtype(object):
            finals = [snapshot(obs[index]) for index in np.flatnonzero(ended)]
            obs = stacked(finals, self.observation_space)
        else:
            obs = take(self._by_copy(obs), ended)
        return View(obs, *(take(snapshot(one), ended) for one in (final.mask, final.state)))

    def _by_copy(self, obs: Any) -> Any:
        return obs

    def midway(self) -> np.ndarray | None:
        """The copies that `reset` has left in the middle of an episode."""
        return None

    def has_mask_method(self) -> bool:
        return hasattr(getattr(self.env, "unwrapped", self.env), "action_masks")

    def method_masks(self) -> Any:
        return snapshot(self.raw_masks())

    def raw_masks(self) -> Any:
        holder = self.env if hasattr(self.env, "action_masks") else self.env.unwrapped
        masks = holder.action_masks
        return masks() if callable(masks) else masks

    def state(self) -> Any:
        """That of all copies, or None if there is no such method."""
        return method() if (method := state_method(self.env)) else None

    def _seed(self, seed: int) -> None:
        """A simulator may have no way to be seeded once it runs, as godot-rl's has not."""
        if callable(seed_with := getattr(self.env, "seed", None)):
            with suppress(NotImplementedError):
                seed_with(seed)

    def _opening(self, obs: Any) -> Any:
        """Notes whether the observations are tensors, and on which device."""
        leaf = obs
        while isinstance(leaf, Mapping | tuple | list) and len(leaf):
            leaf = next(iter(leaf.values() if isinstance(leaf, Mapping) else leaf))
        self.device = leaf.device if hasattr(leaf, "detach") else None
        return snapshot(obs)

    def _given(self, action: Any) -> Any:
        """In the observations' kind of array, and on their device."""
        if self.device is None:
            return action
        import torch

        return map_leaves(partial(torch.as_tensor, device=self.device), action)


class GymnasiumVector(Simulator):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self._is_arrays = has_only_arrays(self.observation_space)
        mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
        if mode is None:
            raise UsageError(
                f"{type(env).__name__} has several copies, and does not say when it resets one "
                "that has ended. Where you make it, set env.metadata = {'autoreset_mode': MODE}. "
                "MODE is 'SameStep' if the step that ends an episode already returns the next "
                "one's first observation, as in gymnax, or 'NextStep' if the step after does, as "
                "in EnvPool."
            )
        self.mode = AutoresetMode(mode)
        self.restarts = self.mode != AutoresetMode.NEXT_STEP
        self.stays_on_device = self.mode != AutoresetMode.DISABLED

    def reset(self, seed: int) -> View:
        obs, info = reset_values(self.env.reset(seed=seed))
        return View(self._by_copy(self._opening(obs)), snapshot(read_info(info).get(MASK_KEY)))

    def step(self, action: Any, read_flags: ReadFlags) -> Stepped:
        obs, reward, terminated, truncated, info = step_values(self.env.step(action))
        flags = read_flags("terminated", terminated), read_flags("truncated", truncated)
        info = read_info(info)
        stepped = Stepped(View(obs, info.get(MASK_KEY)), reward, *flags, info)
        if not (info or self.restarts):
            return stepped
        final_obs = final_obs_in(info)
        if self.mode == AutoresetMode.SAME_STEP:
            last_info = info.get("final_info")
            mask = last_info.get(MASK_KEY) if isinstance(last_info, Mapping) else None
            final = None if final_obs is None else View(final_obs, mask, info.get(FINAL_STATE))
            return stepped._replace(final=final, last_info=last_info)
        if final_obs is not None:
            raise BadValue(0, EARLY_RESET)
        return self._reset_ended(stepped) if self.mode == AutoresetMode.DISABLED else stepped

    def _reset_ended(self, stepped: Stepped) -> Stepped:
        if not (ended := ended_of(stepped)).any():
            return stepped
        last = View(*map(snapshot, stepped.view))
        reward, info = snapshot(stepped.reward), snapshot(stepped.info)
        final = last._replace(state=snapshot(self.state())) if self.reads_state else last
        if self.masks_by_method:
            with suppress(Exception):  # nobody acts there, so it may have none
                final = final._replace(mask=self.method_masks())
        obs, opening = reset_values(self.env.reset(options={"reset_mask": ended.copy()}))
        mask = snapshot(read_info(opening).get(MASK_KEY))
        if last.mask is not None:  # the reset's info speaks only of the copies that it reset
            mask = map_leaves(partial(_with_rows, ended), last.mask, mask)
        return stepped._replace(view=View(obs, mask), reward=reward, info=info, final=final)

    def state(self) -> Any:
        inner = getattr(self.env, "unwrapped", self.env)
        if state_method(self.env) or not hasattr(inner, "call"):
            return super().state()
        return (
            stacked(inner.call("state")) if all(inner.call("has_wrapper_attr", "state")) else None
        )

    def _by_copy(self, obs: Any) -> Any:
        return obs if self._is_arrays else with_object_arrays(obs, self.observation_space)

    def has_mask_method(self) -> bool:
        if super().has_mask_method():
            return True
        inner = getattr(self.env, "unwrapped", self.env)
        return hasattr(inner, "call") and all(inner.call("has_wrapper_attr", "action_masks"))

    def method_masks(self) -> Any:
        if super().has_mask_method():
            return super().method_masks()
        return stacked(snapshot(self.env.unwrapped.call("action_masks")))


class Sb3Vector(Simulator):
    """Its infos are a list, so masks in them are read one by one."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, seed: int) -> View:
        self._seed(seed)
        obs = self._opening(self.env.reset())
        return View(obs, _listed_masks(self._reset_infos()))

    def step(self, action: Any, read_flags: ReadFlags) -> Stepped:
        obs, reward, done, infos = _four(self.env.step(action))
        done = read_flags("dones", done)
        ended = np.flatnonzero(done).tolist()
        last = [read_info(infos[index]) for index in ended]
        truncated, final = np.zeros_like(done), None
        truncated[ended] = [bool(info.get("TimeLimit.truncated")) for info in last]
        if last and all("terminal_observation" in info for info in last):
            finals, masks = np.empty((2, self.count), object)
            finals[ended] = as_objects([info["terminal_observation"] for info in last])
            masks[ended] = as_objects([snapshot(info.get(MASK_KEY)) for info in last])
            final = View(finals, masks if any(MASK_KEY in info for info in last) else None)
        opening, mask = self._reset_infos(), None
        if opening and MASK_KEY in opening[0]:
            mask = _listed_masks([opening[i] if done[i] else one for i, one in enumerate(infos)])
        return Stepped(View(obs, mask), reward, done & ~truncated, truncated, infos, final)

    def _reset_infos(self) -> Sequence[Mapping[str, Any]]:
        """A wrapper's own stay empty."""
        return getattr(getattr(self.env, "unwrapped", self.env), "reset_infos", ())

    def has_mask_method(self) -> bool:
        has_attr = getattr(self.env, "has_attr", None)
        if super().has_mask_method():
            return True
        with suppress(NotImplementedError):  # `has_attr` calls `get_attr`
            return bool(has_attr and has_attr("action_masks"))
        return False

    def method_masks(self) -> Any:
        if super().has_mask_method():
            return super().method_masks()
        return stacked(snapshot(self.env.env_method("action_masks")))


class RslRlVector(Simulator):
    """It need have neither spaces, nor a `reset`, nor final observations."""

    stays_on_device = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if isinstance(obs := env.get_observations(), tuple):
            raise UsageError(
                f"{type(env).__name__}.get_observations() returns a tuple, as before rsl_rl 3. "
                "Return only the observations there and from step(), as one tensor or as a dict "
                "of groups such as {'policy': ..., 'critic': ...}."
            )
        self.observation_space = _space_around(snapshot(obs))
        self._needed: set[Any] = set()  # the groups that a final observation must have
        self.action_space = spaces.Box(-np.inf, np.inf, (int(env.num_actions),))
        for name in ("action_space", "single_action_space"):
            declared = getattr(env, name, None)
            if isinstance(declared, spaces.Space) and declared.shape in (
                (),
                self.action_space.shape,
            ):
                self.action_space = declared

    def choose_parts(self, roles: Roles) -> Roles:
        """As in rsl_rl, the policy reads the group `actor`, or else `policy`, and the critic the
        group `critic`, or else `policy`. Other groups are read only if `critic_only` names them.
        """
        if not isinstance(self.observation_space, spaces.Dict):
            return roles
        groups = self.observation_space.spaces
        actor = next((name for name in ("actor", "policy") if name in groups), None)
        if isinstance(roles.images, tuple):  # a stored run reads what it learned from
            read = {part.path[0] for part in roles.images if part.path} & groups.keys()
        else:
            named = roles.critic_only
            if named is None:
                critics = (name for name in ("critic", "policy") if name in groups)
                named = [name for name in list(critics)[:1] if name != actor]
            roles, read = replace(roles, critic_only=named), {actor, *named} if actor else set()
        if read:
            kept = {name: space for name, space in groups.items() if name in read}
            self.observation_space = spaces.Dict(kept)
        return roles

    def read_as(self, env_spec: EnvSpec) -> None:
        super().read_as(env_spec)
        self._needed = {part.path[0] for part in env_spec.parts if part.path}

    def _final(self, extras: Mapping[str, Any]) -> Any:
        """None unless it has every group that is read."""
        final = extras.get("final_obs")
        groups = final.keys() if isinstance(final, Mapping) else ()
        return final if self._needed.issubset(groups) else None

    def reset(self, seed: int) -> View:
        self._seed(seed)
        if hasattr(self.env, "reset"):
            self.env.reset()
        return View(self._opening(self.env.get_observations()))

    def midway(self) -> np.ndarray | None:
        if hasattr(self.env, "reset"):
            return None
        return np.asarray(snapshot(self.env.episode_length_buf)) != 0

    def step(self, action: Any, read_flags: ReadFlags) -> Stepped:
        obs, reward, done, extras = _four(self.env.step(action))
        done, info = read_flags("dones", done), dict(read_info(extras))
        time_outs = info.pop("time_outs", None)
        truncated = done & (False if time_outs is None else read_flags("time_outs", time_outs))
        final = None if (last := self._final(info)) is None else View(last)
        return Stepped(View(obs), reward, done & ~truncated, truncated, info, final)


# By an attribute that only this protocol has. Isaac Lab's rsl_rl wrapper also has Gymnasium's.
PROTOCOLS: dict[str, type[Simulator]] = {
    "get_observations": RslRlVector,
    "single_observation_space": GymnasiumVector,
    "step_async": Sb3Vector,
}


def protocol_of(env: Any) -> type[Simulator] | None:
    """None for all but a batched simulator."""
    if isinstance(env, type) or not hasattr(env, "num_envs"):
        return None
    return next((kind for name, kind in PROTOCOLS.items() if hasattr(env, name)), None)


def simulator_of(env: Any) -> Simulator:
    if (kind := protocol_of(env)) is None:
        raise UsageError(
            f"A {type(env).__name__} came where a batched simulator came before. Make the same "
            "kind of environment at each call."
        )
    return kind(env)


def ended_of(stepped: Stepped) -> Any:
    """`[B]`. A copy ends when all its agents have."""
    terminated, truncated = stepped.terminated, stepped.truncated
    if terminated.ndim == truncated.ndim == 1:
        return library(terminated).logical_or(terminated, truncated)
    terminated, truncated = (flags.reshape(len(flags), -1) != 0 for flags in stepped[2:4])
    return (terminated | truncated).all(1)


def last_info_of(stepped: Stepped) -> Any:
    """The info in which the copies that ended have their last numbers."""
    is_apart = stepped.last_info is not None and len(stepped.last_info) > 0
    return stepped.last_info if is_apart else stepped.info


def _with_rows(rows: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    joined = old.copy()
    joined[rows] = new[rows]
    return joined


def _listed_masks(infos: Sequence[Mapping[str, Any]]) -> Any:
    """With None for a copy that gave none."""
    masks = [snapshot(info.get(MASK_KEY)) for info in infos]
    missing = sum(mask is None for mask in masks)
    if missing == len(masks):
        return None
    return as_objects(masks) if missing else stacked(masks)


def _four(returned: Any) -> Sequence[Any]:
    if not (isinstance(returned, tuple | list) and len(returned) == 4):
        raise BadValue(
            0, f"step() returned {shown(returned)}, not observations, rewards, dones and infos"
        )
    return returned


def _space_around(obs: Any) -> spaces.Space[Any]:
    if isinstance(obs, Mapping):
        return spaces.Dict({key: _space_around(child) for key, child in obs.items()})
    if obs.dtype == np.uint8:
        return spaces.Box(0, 255, obs.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, obs.shape[1:])
