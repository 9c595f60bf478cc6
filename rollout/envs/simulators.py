"""The protocols of batched simulators: Gymnasium's vector environments, SB3's and rsl_rl's.

Each reads what its simulator returns into numpy arrays `[B, ...]`, nested as the spaces are.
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
from rollout.arrays import library, where
from rollout.envs.entries import state_method
from rollout.envs.returned import (
    FINAL_KEYS,
    final_obs_in,
    read_flag_array,
    read_info,
    reset_values,
    shown,
    step_values,
)

# Gymnasium batches these into arrays, and any other leaf into a tuple with an entry for each copy.
ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
FINAL_STATE = "final_state"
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
    """One step of all copies. `terminated` and `truncated` are `[B]`, or `[B, A]` by agent.

    If the simulator `restarts`, `view` shows the copies that ended in their next episode already,
    and `final` shows those alone in their last state, if that is known. `info_of` gives the info
    of a copy that ended. `entries` has those of `info` that are kept, with NaN where none came.
    """

    view: View
    reward: Any
    terminated: np.ndarray
    truncated: np.ndarray
    final: View | None = None
    info_of: Callable[[int], Mapping[str, Any]] | None = None
    entries: Mapping[str, Any] | None = None


class RawStep(NamedTuple):
    """The same in the simulator's own tensors. `final` has a row for every copy."""

    view: View
    reward: Any
    terminated: Any
    truncated: Any
    final: View | None
    info: Mapping[str, Any]
    entries: Mapping[str, Any] | None = None


class Simulator:
    """The spaces are those of one copy. If it `restarts`, a copy's last step also resets it.

    If it `steps_raw`, a step needs no value on the host. `device` is that of its tensors, if any.
    """

    restarts, steps_raw = True, False
    masks_by_method = reads_state = False
    kept: Sequence[str] = ()  # the keys of `info`
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]

    def __init__(self, env: Any) -> None:
        self.env, self.count = env, int(env.num_envs)
        self.device: Any = None

    def choose_parts(self, roles: Roles) -> Roles:
        """Narrows `observation_space` to what is to be read, and fills in the protocol's roles."""
        return roles

    def read_as(self, env_spec: EnvSpec, kept: Sequence[str] = ()) -> None:
        """Call this before the simulator is played."""
        self.reads_state, self.kept = bool(env_spec.state), kept
        self.masks_by_method = any(spec.mask == "method" for spec in env_spec.groups.values())

    def reset(self, seed: int) -> View:
        raise NotImplementedError

    def step(self, action: Any) -> Stepped:
        raise NotImplementedError

    def step_raw(self, action: Any) -> RawStep:
        raise NotImplementedError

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

    def _entries(self, info: Mapping[str, Any], last: Any = None, ended: Any = None) -> Any:
        """`last` is the info of the copies that `ended`, where `info` is from their reset."""
        if not self.kept:
            return None
        if last is not None and not isinstance(last, Mapping):
            last = _by_key(self.kept, [one or {} for one in last])
        found = {}
        for key in self.kept:
            values, final = _given(info, key), _given(last or {}, key)
            if final is not None:
                values = where(ended, final, final * np.nan if values is None else values)
            found[key] = values
        return found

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
        self._is_arrays = _has_only_arrays(self.observation_space)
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
        self.steps_raw = self.mode != AutoresetMode.DISABLED

    def reset(self, seed: int) -> View:
        obs, info = reset_values(self.env.reset(seed=seed))
        return View(self._by_copy(self._opening(obs)), snapshot(read_info(info).get(MASK_KEY)))

    def step(self, action: Any) -> Stepped:
        obs, reward, terminated, truncated, info = step_values(self.env.step(self._given(action)))
        terminated = read_flag_array("terminated", terminated, self.count)
        truncated, info = read_flag_array("truncated", truncated, self.count), read_info(info)
        view = View(self._by_copy(snapshot(obs)), snapshot(info.get(MASK_KEY)))
        stepped = Stepped(view, snapshot(reward), terminated, truncated)
        if self.kept:
            own = {key: info[key] for key in info if key.removeprefix("_") in self.kept}
            last = snapshot(info.get("final_info"))
            stepped = stepped._replace(
                entries=self._entries(snapshot(own), last, ended_of(stepped))
            )
        if not (info or self.restarts) or not (ended := ended_of(stepped)).any():
            return stepped
        final_obs = final_obs_in(info)
        if self.mode == AutoresetMode.SAME_STEP:
            last = info.get("final_info", {})
            mask = last.get(MASK_KEY) if isinstance(last, Mapping) else None
            stepped = self._with_finals(stepped, View(final_obs, mask, info.get(FINAL_STATE)))
            if not isinstance(last, Mapping):  # one dict for each copy
                return stepped._replace(info_of=last.__getitem__)
            info = last or info
        elif final_obs is not None:
            raise BadValue(0, EARLY_RESET)
        stepped = stepped._replace(info_of=info_by_copy(info, self.count))
        return self._reset_ended(stepped, ended) if self.mode == AutoresetMode.DISABLED else stepped

    def step_raw(self, action: Any) -> RawStep:
        obs, reward, terminated, truncated, info = step_values(self.env.step(action))
        view, final = View(obs, (info := read_info(info)).get(MASK_KEY)), None
        last = info.get("final_info")
        last = last if isinstance(last, Mapping) else {}
        if (final_obs := final_obs_in(info)) is not None:
            if not self.restarts:
                raise BadValue(0, EARLY_RESET)
            final = View(final_obs, last.get(MASK_KEY), info.get(FINAL_STATE))
        raw = RawStep(view, reward, terminated, truncated, final, last or info)
        return raw._replace(entries=self._entries(info, last, ended_of(raw))) if self.kept else raw

    def _with_finals(self, stepped: Stepped, final: View) -> Stepped:
        """`final` has a row for every copy."""
        if final.obs is None:
            return stepped
        ended, obs = ended_of(stepped), snapshot(final.obs)
        is_listed = isinstance(obs, list) and not isinstance(self.observation_space, spaces.Tuple)
        if is_listed or getattr(obs, "dtype", None) == np.dtype(object):
            finals = [snapshot(obs[index]) for index in np.flatnonzero(ended)]
            obs = stacked(finals, self.observation_space)
        else:
            obs = take(self._by_copy(obs), ended)
        mask, state = (take(snapshot(one), ended) for one in final[1:])
        return stepped._replace(final=View(obs, mask, state))

    def _reset_ended(self, stepped: Stepped, ended: np.ndarray) -> Stepped:
        last, last_mask = stepped.view, stepped.view.mask
        if self.masks_by_method:
            with suppress(Exception):  # nobody acts there, so it may have none
                last_mask = self.method_masks()
        state = snapshot(self.state()) if self.reads_state else None
        obs, info = reset_values(self.env.reset(options={"reset_mask": ended.copy()}))
        mask = snapshot(read_info(info).get(MASK_KEY))
        if last.mask is not None:  # the reset's info speaks only of the copies that it reset
            mask = map_leaves(partial(_with_rows, ended), last.mask, mask)
        final = View(take(last.obs, ended), take(last_mask, ended), take(state, ended))
        return stepped._replace(view=View(self._by_copy(snapshot(obs)), mask), final=final)

    def state(self) -> Any:
        inner = getattr(self.env, "unwrapped", self.env)
        if state_method(self.env) or not hasattr(inner, "call"):
            return super().state()
        return (
            stacked(inner.call("state")) if all(inner.call("has_wrapper_attr", "state")) else None
        )

    def _by_copy(self, obs: Any) -> Any:
        return obs if self._is_arrays else _with_object_arrays(obs, self.observation_space)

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

    def step(self, action: Any) -> Stepped:
        obs, reward, done, infos = _four(self.env.step(self._given(action)))
        done = read_flag_array("dones", done, self.count)
        ended = np.flatnonzero(done).tolist()
        last = [read_info(infos[index]) for index in ended]
        truncated, final = np.zeros_like(done), None
        truncated[ended] = [bool(info.get("TimeLimit.truncated")) for info in last]
        if last and all("terminal_observation" in info for info in last):
            finals = [snapshot(info["terminal_observation"]) for info in last]
            final = View(stacked(finals, self.observation_space), _listed_masks(last))
        opening, mask = self._reset_infos(), None
        if opening and MASK_KEY in opening[0]:
            mask = _listed_masks([opening[i] if done[i] else one for i, one in enumerate(infos)])
        view = View(snapshot(obs), mask)
        flags, entries = (done & ~truncated, truncated), self._entries(_by_key(self.kept, infos))
        return Stepped(view, snapshot(reward), *flags, final, infos.__getitem__, entries)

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

    steps_raw = True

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

    def read_as(self, env_spec: EnvSpec, kept: Sequence[str] = ()) -> None:
        super().read_as(env_spec, kept)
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

    def step(self, action: Any) -> Stepped:
        obs, reward, done, extras = _four(self.env.step(self._given(action)))
        done, extras = read_flag_array("dones", done, self.count), read_info(extras)
        truncated = done & read_flag_array("time_outs", extras.get("time_outs"), self.count)
        stepped = Stepped(View(snapshot(obs)), snapshot(reward), done & ~truncated, truncated)
        stepped = stepped._replace(entries=snapshot(self._entries(extras)))
        if not done.any():
            return stepped
        own = {key: value for key, value in extras.items() if key != "time_outs"}
        if (final := self._final(extras)) is not None:
            stepped = stepped._replace(final=View(take(snapshot(final), done)))
        return stepped._replace(info_of=info_by_copy(own, self.count))

    def step_raw(self, action: Any) -> RawStep:
        obs, reward, done, extras = _four(self.env.step(action))
        done, own = done.flatten() != 0, dict(read_info(extras))
        time_outs = own.pop("time_outs", None)
        truncated = done & (False if time_outs is None else time_outs.flatten() != 0)
        final = None if (last := self._final(own)) is None else View(last)
        own.pop("final_obs", None)
        return RawStep(
            View(obs), reward, done & ~truncated, truncated, final, own, self._entries(own)
        )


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


def ended_of(stepped: Stepped | RawStep) -> Any:
    """`[B]`. A copy ends when all its agents have."""
    terminated, truncated = stepped.terminated, stepped.truncated
    if terminated.ndim == truncated.ndim == 1:
        return library(terminated).logical_or(terminated, truncated)
    terminated, truncated = (flags.reshape(len(flags), -1) != 0 for flags in stepped[2:4])
    return (terminated | truncated).all(1)


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple | list):
        return tuple(map_leaves(function, *nodes) for nodes in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)


def take(tree: Any, rows: Any) -> Any:
    return map_leaves(lambda leaf: leaf[rows], tree)


def stacked(values: Sequence[Any], space: spaces.Space[Any] | None = None) -> Any:
    """The values of single copies as one batch. Only a `space` tells a list from a Tuple."""
    if _is_ragged(space):
        return _objects(values)
    if isinstance(first := values[0], Mapping):
        known: Any = space.spaces if isinstance(space, spaces.Dict) else {}
        return {key: stacked([value[key] for value in values], known.get(key)) for key in first}
    if isinstance(space, spaces.Tuple):
        return tuple(stacked([value[i] for value in values], one) for i, one in enumerate(space))
    if space is None and isinstance(first, list | tuple) and not all(map(np.isscalar, first)):
        return tuple(stacked(column) for column in zip(*values, strict=True))
    return np.array(values)


def _is_ragged(space: spaces.Space[Any] | None) -> bool:
    return space is not None and not isinstance(space, (*ARRAY_SPACES, spaces.Dict, spaces.Tuple))


def _has_only_arrays(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_has_only_arrays, space.values() if isinstance(space, Mapping) else space))
    return not _is_ragged(space)


def _with_object_arrays(obs: Any, space: spaces.Space[Any] | None) -> Any:
    """A batch whose Sequences and Texts can be indexed by copy, as its arrays can."""
    if isinstance(space, spaces.Dict) and isinstance(obs, Mapping):
        return {key: _with_object_arrays(obs[key], space.spaces.get(key)) for key in obs}
    if isinstance(space, spaces.Tuple) and isinstance(obs, list):
        return list(map(_with_object_arrays, obs, space))
    return _objects(obs) if _is_ragged(space) and isinstance(obs, list) else obs


def _objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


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
    return _objects(masks) if missing else stacked(masks)


def info_by_copy(info: Mapping[str, Any], count: int) -> Callable[[int], dict[str, Any]] | None:
    """`info` has an array for each key, and may say under `_key` which copies gave it."""
    arrays = {
        str(key): snapshot(values)
        for key, values in info.items()
        if getattr(values, "shape", None) in ((count,), (count, 1))
        if key not in ("env_id", MASK_KEY, FINAL_STATE, *FINAL_KEYS)
    }
    if not arrays:
        return None
    return lambda index: {
        key: values[index]
        for key, values in arrays.items()
        if not key.startswith("_") and (f"_{key}" not in arrays or arrays[f"_{key}"][index])
    }


def _given(info: Mapping[str, Any], key: str) -> Any:
    """An entry of all copies as floats, with NaN for those that gave none, or None if none did."""
    if (values := info.get(key)) is None:
        return None
    try:
        values = values.float() if hasattr(values, "detach") else np.asarray(values, np.float32)
    except (TypeError, ValueError):
        raise BadValue(0, f"info[{key!r}] is {shown(values)}, not numbers for each copy") from None
    given = info.get(f"_{key}")
    return values if given is None else where(given, values, values * np.nan)


def _by_key(keys: Sequence[str], infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One info for each copy as Gymnasium would give them."""
    joined = {}
    for key in keys:
        if found := [snapshot(info[key]) for info in infos if key in info]:
            joined[key] = [snapshot(info.get(key, found[0])) for info in infos]
            joined[f"_{key}"] = np.array([key in info for info in infos])
    return joined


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
