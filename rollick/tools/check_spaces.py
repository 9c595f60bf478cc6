"""For `rollick check`: describes an environment's spaces, and finds values that leave them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from policies.controls import Control
from policies.parts import Part, follow, name_of
from policies.spaces import read_controls
from policies.spec import EnvSpec, Spec
from rollout.envs.base import GroupStep, TimeStep

MASK_PLACES = {"observation": "the observation", "info": "info", "method": "action_masks()"}
PROTOCOLS = {
    "single": "Gymnasium, one agent",
    "tuple": "Gymnasium, a tuple of agents",
    "parallel": "PettingZoo, parallel",
    "turns": "PettingZoo, turn-based",
}


def described(name: str, env_spec: EnvSpec) -> Iterator[str]:
    if env_spec.is_scene:
        yield f"{name}: a Unity scene, with the behaviours {', '.join(env_spec.groups)}."
    elif batched := env_spec.batched:
        agents = "one agent" if env_spec.kind == "single" else "several agents"
        when = "in the step that ends it" if batched.restarts else "in the step after its end"
        yield f"{name}: batched, {agents}, {batched.copies:,} copies, each reset {when}."
    else:
        yield f"{name}: {PROTOCOLS[env_spec.kind]}."
    for spec in env_spec.groups.values():
        if spec.pooled:
            yield f"Agents that come and go, and share a network: like {spec.agents[0]}"
        elif env_spec.kind != "single":
            yield f"Agents that share a network: {', '.join(map(str, spec.agents))}"
        yield from (f"  Sees {_seen(part)}" for part in spec.parts)
        for path in spec.left_out:
            yield f"  Leaves out {name_of('observation', path)}, which must stay constant"
        yield from (f"  Chooses {_chosen(control)}" for control in spec.controls)
        yield f"  Masks: {'in ' + MASK_PLACES[spec.mask] if spec.mask else 'none'}"
    yield from (f"Global {part}" for part in env_spec.state)


def _seen(part: Part) -> str:
    if part.kind == "image":
        return f"{part}, channels {'last' if part.channels_last else 'first'}"
    if part.kind == "category" and not part.shape:
        return f"{part.name}, {_one_of(part)}{', for critics only' if part.critic_only else ''}"
    return str(part)


def _chosen(control: Control) -> str:
    if control.sizes and not control.shape:
        return f"{name_of('action', control.path)}, {_one_of(control)}"
    return str(control)


def _one_of(leaf: Part | Control) -> str:
    (size,), (start,) = leaf.sizes, leaf.start
    return f"a whole number from {start} to {start + size - 1}"


class Inspector:
    """Looks for what training does not: values outside their spaces, and spaces that change."""

    def __init__(self, env: Any, env_spec: EnvSpec, faults: dict[object, str]) -> None:
        self.env, self.env_spec, self.faults = env, env_spec, faults
        self.brightest: dict[str, int] = {}
        self.bounds = {
            (agent, part.name): _bounds(part, follow(self._space("observation", agent), part.path))
            for agent in (() if env_spec.pooled else env_spec.agents)
            for part in env_spec.spec_of(agent).parts
        }

    def _space(self, kind: str, agent: Any) -> Any:
        space = getattr(self.env, f"{kind}_space")
        return space(agent) if callable(space) else space if agent is None else space[agent]

    def inspect(self, time_step: TimeStep) -> None:
        """It cannot ask for the spaces of pooled agents, which it knows only by their columns."""
        for group, spec in self.env_spec.groups.items():
            for row, agent in enumerate(() if spec.pooled else spec.agents):
                who = "" if agent is None else f"For agent {agent!r}, "
                self._within_bounds(spec, time_step.groups[group], row, who)
                if time_step.groups[group].live[row]:
                    self._same_actions(spec, agent, who)

    def _within_bounds(self, spec: Spec, step: GroupStep, row: int, who: str) -> None:
        for part in spec.parts:
            given, bounds = step.obs[part.name][row], self.bounds[spec.agents[row], part.name]
            if part.dtype == "uint8":
                self.brightest[part.name] = max(given.max(), self.brightest.get(part.name, 0))
            if bounds is None or not (step.live[row] or given.any()):  # an absent agent has zeros
                continue
            if (outside := (given < bounds[0]) | (given > bounds[1])).any():
                found, low, high = (array[outside][0] for array in (given, *bounds))
                fault = f"{who}{part.name} was {found:g}, outside its space of {low:g} to {high:g}."
                self.faults.setdefault(part.name, fault)

    def _same_actions(self, spec: Spec, agent: Any, who: str) -> None:
        if read_controls(space := self._space("action", agent))[0] != spec.controls:
            self.faults.setdefault(
                "action_space",
                f"{who}`action_space` changed to {space} during play, but Rollick reads it once "
                "and would choose illegal actions. Keep the action space fixed, and give the "
                "legal actions as a mask in info['action_mask'].",
            )

    def dark_images(self) -> list[str]:
        return [
            f"No pixel of {name} was above 1, so the image is black. Pixels go from 0 to 255."
            for name, brightest in self.brightest.items()
            if brightest <= 1
        ]


def _bounds(part: Part, space: spaces.Space[Any]) -> np.ndarray | None:
    """The lowest and highest values, laid out and rounded as the part's own are."""
    if not isinstance(space, spaces.Box):
        return None
    dtype = np.float64 if part.wide else np.float32
    with np.errstate(over="ignore"):
        return part.arrange(np.array([space.low, space.high]).astype(dtype))
