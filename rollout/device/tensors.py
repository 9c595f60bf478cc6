"""Steps a batched simulator in its own tensors. No step reads a value back from their device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from policies.branches import Branches
from policies.controls import Control
from policies.parts import BadValue, Part, follow
from policies.spec import MASK_KEY, Spec
from rollout.arrays import for_columns, side_by_side, where
from rollout.batch import map_arrays
from rollout.envs.base import FAILURES, Actions, GroupStep, TimeStep, blame
from rollout.envs.batched import (
    BatchedEnvs,
    agent_order,
    entry_by_agent,
    is_shared,
    is_whole,
    joint_action,
    own_values,
)
from rollout.envs.by_copy import entry
from rollout.envs.entries import GIVE_IT
from rollout.envs.masks import NO_FINAL_MASK
from rollout.envs.simulators import Stepped, View, ended_of, last_info_of


def can_step(host: BatchedEnvs, device: torch.device) -> bool:
    is_listed = any(part.sequence for part in host.env_spec.parts)
    has_constants = any(spec.left_out for spec in host.env_spec.groups.values())
    is_tensors = host.simulator.device == device and not (is_listed or has_constants)
    return is_tensors and host.simulator.stays_on_device


class TensorEnvs:
    """It gives what its `host` would, in tensors. The host still resets and replaces the simulator.

    A wrong value is made harmless and noted, and `refuse_faults` then raises an error for it. The
    `infos` of a step are its tensors with a number for each copy.
    """

    def __init__(self, host: BatchedEnvs, device: torch.device) -> None:
        self.host, self.env_spec, self.device = host, host.env_spec, device
        self.count, specs = host.simulator.count, host.env_spec.groups.values()
        self._faults: dict[str, Tensor] = {}
        self._branches = {spec.branches: Branches(spec.branches).to(device) for spec in specs}
        leaves: list[Part | Control] = [
            *self.env_spec.parts,
            *(c for s in specs for c in s.controls),
        ]
        self._tables = {leaf: torch.tensor(_table(leaf)).to(device) for leaf in leaves}
        self.current = self._uploaded(host.current)

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        self.current = self._uploaded(self.host.reset(seeds))
        return self.current

    def _uploaded(self, time_step: TimeStep) -> TimeStep:
        def upload(arrays: Any) -> Any:
            return map_arrays(lambda array: torch.tensor(array).to(self.device), arrays)

        groups = {g: upload(step._replace(given=None)) for g, step in time_step.groups.items()}
        state, live, terminated = map(upload, time_step[1:4])
        return time_step._replace(groups=groups, state=state, live=live, terminated=terminated)

    def step(self, actions: Actions) -> TimeStep:
        self.host.pool.watchdog.beats += 1
        try:
            action = joint_action(self.env_spec, actions, self._decode)
            after = self._after(self.host.simulator.step(action, self._flags))
        except FAILURES as error:
            after = self._uploaded(self.host.replace(error))
        self.current = after.restarted or after
        return after

    def _after(self, raw: Stepped) -> TimeStep:
        simulator, before = self.host.simulator, self.current
        ended = ended_of(raw)
        terminated = raw.terminated & ended[:, None]
        view = raw.view._replace(state=simulator.state() if self.env_spec.state else None)
        if simulator.masks_by_method:
            view = view._replace(mask=simulator.raw_masks())
        restarts, nobody = simulator.restarts, torch.zeros_like(ended)
        first, live = (ended, ~nobody) if restarts else (~before.live, ~ended)
        after = self._seen(view, first, live, terminated)
        if restarts:
            begun = {g: step._replace(present=step.first) for g, step in after.groups.items()}
            last = self._seen(raw.final, nobody, nobody, terminated, ended) if raw.final else before
            after = self._finals(after._replace(groups=begun), last, ended)

        groups = {}
        for group, spec in self.env_spec.groups.items():
            step, chose = after.groups[group], before.groups[group].live
            ends = side_by_side([self._own_flag(terminated, agent) for agent in spec.agents])
            if restarts and not is_whole(raw.final, self.env_spec):
                step = step._replace(unobserved=for_columns(ended & ~terminated.all(1), len(ends)))
            groups[group] = step._replace(
                mask=None if step.mask is None else step.mask | ends[:, None],
                reward=self._rewards(spec, raw.reward) * chose,
                terminated=ends,
                info=self._entries(spec, raw, chose) if self.host.info else None,
            )
        info = last_info_of(raw)
        infos = {
            key: value.detach().clone()
            for key, value in (info if isinstance(info, Mapping) else raw.info).items()
            if isinstance(value, Tensor) and value.shape in ((self.count,), (self.count, 1))
        }
        return after._replace(groups=groups, terminated=terminated.all(1), infos=infos)

    def _finals(self, restarted: TimeStep, last: TimeStep, ended: Tensor) -> TimeStep:
        """As it would be, had the copies that ended not been reset."""
        groups = {}
        for group, step in restarted.groups.items():
            final, over = last.groups[group], step.first
            groups[group] = step._replace(
                obs={name: where(over, final.obs[name], part) for name, part in step.obs.items()},
                mask=None if step.mask is None else where(over, final.mask, step.mask),
                first=torch.zeros_like(over),
                live=~over,
                present=None,
            )
        state = {k: where(ended, last.state.get(k, x), x) for k, x in restarted.state.items()}
        return TimeStep(groups, state, ~ended, ended, restarted=restarted)

    def _rewards(self, spec: Spec, rewards: Any) -> Tensor:
        own = [self._reward(rewards, agent) for agent in spec.agents]
        if any(one.numel() != self.count for one in own):
            raise BadValue(0, f"the rewards are not one for each of {self.count} environments")
        reward: Tensor = side_by_side([one.flatten().float() for one in own])
        self._note("the reward is NaN or infinite", ~reward.isfinite())
        return reward

    def _entries(self, spec: Spec, raw: Stepped, chose: Tensor) -> dict[str, Tensor]:
        def floats(values: Any) -> Tensor:
            return self._tensor(values).float()

        entries = {}
        for part in self.host.info:
            key = str(part.path[0])
            values = entry(key, raw.info, raw.last_info, ended_of(raw), floats)
            if values is None:
                values = torch.full((self.count, *part.shape), torch.nan, device=self.device)
            entries[key] = entry_by_agent(part, values, spec, self._own, chose)
            self._note(f"{part.name} is missing or not finite. {GIVE_IT}", ~entries[key].isfinite())
        return entries

    def refuse_faults(self) -> None:
        faults, self._faults = self._faults, {}
        found = torch.stack(list(faults.values())).cpu().tolist() if faults else []
        with blame(self.host.pool.name, [None]):
            if any(found):
                raise BadValue(0, list(faults)[found.index(True)])

    def _note(self, problem: str, wrong: Tensor, counts: Tensor | None = None) -> None:
        wrong = wrong if counts is None else wrong.reshape(self.count, -1) & counts[:, None]
        self._faults[problem] = wrong.any() | self._faults.get(problem, False)

    def _own(self, values: Any, agent: Any) -> Any:
        return own_values(values, agent, lambda: agent_order(self.env_spec, self.host.simulator))

    def _own_flag(self, flags: Tensor, agent: Any) -> Any:
        return flags[:, 0] if flags.shape[1] == 1 else self._own(flags, agent)

    def _reward(self, rewards: Any, agent: Any) -> Tensor:
        return self._tensor(
            rewards if is_shared(rewards, self.count) else self._own(rewards, agent)
        )

    def _tensor(self, value: Any) -> Tensor:
        try:
            return torch.as_tensor(value, device=self.device).detach()
        except (TypeError, ValueError, RuntimeError):
            raise BadValue(
                0,
                f"a {type(value).__name__} came where a tensor for all copies was needed (with "
                "`worker_device` cpu, other forms are read too)",
            ) from None

    def _flags(self, name: str, value: Any) -> Tensor:
        """`[B, 1]`, or `[B, A]` if each agent has its own."""
        if isinstance(value, Mapping):
            value = [value[agent] for agent in agent_order(self.env_spec, self.host.simulator)]
        if isinstance(value, list | tuple):
            value = torch.stack([self._tensor(one).flatten() for one in value], dim=1)
        return self._tensor(value).reshape(self.count, -1) != 0

    def _seen(
        self,
        view: View,
        first: Tensor,
        live: Tensor,
        terminated: Tensor,
        counts: Tensor | None = None,
    ) -> TimeStep:
        """With no reward, and nobody terminated. Only the copies in `counts` are read."""
        groups = {}
        for group, spec in self.env_spec.groups.items():
            obs, mask = self._observations(spec, view, live, counts, terminated)
            begins, chooses = (for_columns(x, self.count * len(spec.agents)) for x in (first, live))
            nobody = torch.zeros_like(begins)
            groups[group] = GroupStep(obs, mask, begins, chooses, nobody.float(), nobody)
        parts = () if view.state is None else self.env_spec.state
        state = {part.name: self._encode(part, view.state, counts) for part in parts}
        return TimeStep(groups, state, live, torch.zeros_like(live))

    def _observations(
        self, spec: Spec, view: View, live: Tensor, counts: Tensor | None, terminated: Tensor
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """And the masks. Only the copies that are `live` need a legal choice."""
        obs, masks = [], []
        for agent in spec.agents:
            own = self._own(view.obs, agent)
            obs.append({part.name: self._encode(part, own, counts) for part in spec.parts})
            given = own.get(MASK_KEY) if spec.mask == "observation" else self._own(view.mask, agent)
            if spec.mask:
                legal, closed = self._legal(spec, given, live)
                masks.append(legal)
                if self.host.pool.needs_final_masks:
                    truncated = ~(live | self._own_flag(terminated, agent))
                    self._note(NO_FINAL_MASK, closed & truncated[:, None], counts)
            elif given is not None and spec.branches:
                raise BadValue(0, f"info[{MASK_KEY!r}] comes from step() but not from reset()")
        parts = {name: side_by_side([one[name] for one in obs]) for name in obs[0]}
        return parts, side_by_side(masks) if masks else None

    def _encode(self, part: Part, obs: Any, counts: Tensor | None) -> Tensor:
        """As `Part.encode_batch` does."""
        try:
            x = self._tensor(follow(obs, part.path))
        except (LookupError, TypeError):
            raise BadValue(0, f"{part.name} is missing") from None
        is_single = x.numel() == self.count and math.prod(part.shape) == 1
        if x.shape != (self.count, *part.shape) and not is_single:
            shape = tuple(x.shape[1:])
            raise BadValue(0, f"{part.name} has shape {shape}, but its space says {part.shape}")
        x = (x.movedim(-1, -3) if part.channels_last else x).reshape(-1, *part.stored_shape)
        if part.kind == "category":
            start, sizes = self._tables[part]
            counted = x.to(torch.promote_types(x.dtype, torch.int64)) - start
            wrong = ~((counted >= 0) & (counted < sizes) & (counted % 1 == 0))
            self._note(f"{part.name} is outside its space", wrong, counts)
            return torch.where(wrong, 0, counted).int()
        if part.dtype == "uint8":
            if x.dtype != torch.uint8:
                wrong = ~((x > -1) & (x < 256))
                self._note(f"{part.name} has pixels outside 0 to 255", wrong, counts)
            return x.to(torch.uint8, copy=True)
        x = x.double() if part.wide else x.float()
        self._note(f"{part.name} holds NaN or infinity", ~x.isfinite(), counts)
        return x.nan_to_num(0, 0, 0)

    def _legal(self, spec: Spec, given: Any, live: Tensor) -> tuple[Tensor, Tensor]:
        """The mask, and the branches that allowed nothing. Those allow everything in the mask."""
        choices, branches = sum(spec.branches), self._branches[spec.branches]
        if isinstance(given, Mapping):
            given = [follow(given, control.path) for control in spec.controls if control.sizes]
        if given is None:
            given = live.new_zeros(self.count, choices)
        pieces = given if isinstance(given, list | tuple) else [given]
        mask = torch.cat([self._tensor(one).float().reshape(self.count, -1) for one in pieces], 1)
        if mask.shape[1] != choices:
            raise BadValue(0, f"the action mask has {mask.shape[1]} entries, and needs {choices}")
        self._note("the action mask holds negative numbers or NaN", ~(mask >= 0), live)
        closed = branches.max((mask > 0).float()) == 0
        self._note("the action mask allows nothing, where one choice must be legal", closed, live)
        return (mask > 0) | closed.index_select(1, branches.owner), closed

    def _decode(self, control: Control, values: Tensor) -> Tensor:
        """As `Control.decode_batch` does."""
        if control.sizes:
            values = values + self._tables[control]
        else:
            centre, half, low, high = self._tables[control]
            values = (centre + half * values).clamp(low, high)
        return values.to(getattr(torch, control.dtype)).reshape(len(values), *control.shape)


def _table(leaf: Part | Control) -> np.ndarray:
    if isinstance(leaf, Part):
        return np.array([leaf.start, leaf.sizes], np.int64)
    return np.array(leaf.start, np.int64) if leaf.sizes else leaf.scaling
