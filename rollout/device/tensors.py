"""Steps a batched simulator in its own tensors. No step reads a value back from their device."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from policies.branches import Branches
from policies.parts import BadValue, Part, follow
from policies.spec import MASK_KEY, Control, EnvSpec, Spec
from rollout.envs.batched import agent_order, is_shared, joint_action, own_values
from rollout.envs.masks import NO_FINAL_MASK
from rollout.envs.simulators import Simulator, View


class Seen(NamedTuple):
    """One group's observations and masks, `[N, ...]`."""

    obs: dict[str, Tensor]
    mask: Tensor | None


class TensorStep(NamedTuple):
    """`ended` is `[B]`, and the others are by group. `finals` are those of copies that were reset.

    `info` has the tensors with a number for each copy. The copies that are `unobserved` were
    truncated and reset, and gave no final observation.
    """

    seen: dict[str, Seen]
    finals: dict[str, Seen] | None
    rewards: dict[str, Tensor]
    terminated: dict[str, Tensor]
    ended: Tensor
    info: dict[str, Tensor]
    unobserved: Tensor | None


class TensorEnvs:
    """A wrong value is made harmless and noted, and `refuse_faults` then raises BadValue for it."""

    def __init__(
        self, simulator: Simulator, env_spec: EnvSpec, device: torch.device, needs_final_masks: bool
    ) -> None:
        self.simulator, self.env_spec, self.device = simulator, env_spec, device
        self.count, specs = simulator.count, env_spec.groups.values()
        self.needs_final_masks = needs_final_masks
        self._faults: dict[str, Tensor] = {}
        self._branches = {spec.branches: Branches(spec.branches).to(device) for spec in specs}
        leaves: list[Part | Control] = [one for s in specs for one in s.parts + s.controls]
        self._tables = {leaf: torch.tensor(_table(leaf)).to(device) for leaf in leaves}

    def step(self, actions: Mapping[str, tuple[Tensor, ...]]) -> TensorStep:
        raw = self.simulator.step_raw(joint_action(self.env_spec, actions, self._decode))
        terminated, truncated = (self._flags(one) for one in (raw.terminated, raw.truncated))
        ended = (terminated | truncated).all(1)
        terminated = terminated & ended[:, None]
        view, groups = raw.view, self.env_spec.groups
        if self.simulator.masks_by_method:
            view = view._replace(mask=self.simulator.raw_masks())
        live = torch.ones_like(ended) if self.simulator.restarts else ~ended
        seen = {g: self._seen(spec, view, live, None, terminated) for g, spec in groups.items()}
        finals = unobserved = None
        if raw.final:
            finals = {
                group: self._seen(spec, raw.final, torch.zeros_like(ended), ended, terminated)
                for group, spec in groups.items()
            }
        elif self.simulator.restarts:
            unobserved = ended & ~terminated.all(1)
        rewards, ends = {}, {}
        for group, spec in groups.items():
            own = [self._reward(raw.reward, agent) for agent in spec.agents]
            if any(one.numel() != self.count for one in own):
                raise BadValue(0, f"the rewards are not one for each of {self.count} environments")
            rewards[group] = side_by_side([one.flatten().float() for one in own])
            self._note("the reward is NaN or infinite", ~rewards[group].isfinite())
            ends[group] = side_by_side([self._own_flag(terminated, a) for a in spec.agents])
        info = {
            key: value.detach().clone()
            for key, value in raw.info.items()
            if isinstance(value, Tensor) and value.shape in ((self.count,), (self.count, 1))
        }
        return TensorStep(seen, finals, rewards, ends, ended, info, unobserved)

    def refuse_faults(self) -> None:
        faults, self._faults = self._faults, {}
        if faults:
            found = torch.stack(list(faults.values())).cpu().tolist()
            if any(found):
                raise BadValue(0, list(faults)[found.index(True)])

    def _note(self, problem: str, wrong: Tensor, counts: Tensor | None = None) -> None:
        wrong = wrong if counts is None else wrong.reshape(self.count, -1) & counts[:, None]
        self._faults[problem] = wrong.any() | self._faults.get(problem, False)

    def _own(self, values: Any, agent: Any) -> Any:
        return own_values(values, agent, lambda: agent_order(self.env_spec, self.simulator))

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

    def _flags(self, value: Any) -> Tensor:
        """`[B, 1]`, or `[B, A]` if each agent has its own."""
        if isinstance(value, Mapping):
            value = [value[agent] for agent in agent_order(self.env_spec, self.simulator)]
        if isinstance(value, list | tuple):
            value = torch.stack([self._tensor(one).flatten() for one in value], dim=1)
        return self._tensor(value).reshape(self.count, -1) != 0

    def _seen(
        self, spec: Spec, view: View, live: Tensor, counts: Tensor | None, terminated: Tensor
    ) -> Seen:
        """Only the copies that are `live` need a legal choice. Only those in `counts` are read."""
        obs, masks = [], []
        for agent in spec.agents:
            own = self._own(view.obs, agent)
            obs.append({part.name: self._encode(part, own, counts) for part in spec.parts})
            given = own.get(MASK_KEY) if spec.mask == "observation" else self._own(view.mask, agent)
            if spec.mask:
                legal, closed = self._legal(spec, given, live)
                masks.append(legal)
                if self.needs_final_masks:
                    truncated = ~(live | self._own_flag(terminated, agent))
                    self._note(NO_FINAL_MASK, closed & truncated[:, None], counts)
            elif given is not None and spec.branches:
                raise BadValue(0, f"info[{MASK_KEY!r}] comes from step() but not from reset()")
        parts = {name: side_by_side([one[name] for one in obs]) for name in obs[0]}
        return Seen(parts, side_by_side(masks) if masks else None)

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


def side_by_side(by_agent: list[Tensor]) -> Tensor:
    """`A` tensors `[B, ...]` as a new one, `[B * A, ...]`."""
    return torch.stack(by_agent, dim=1).flatten(0, 1)
