"""A policy in the layout that ML-Agents' C# side loads: its names, shapes and constants."""

from typing import Any

import torch
from torch import Tensor, nn

from policies import action_selection
from policies.errors import UsageError
from policies.parts import Part
from policies.policy import Inputs, Policy
from policies.spec import Spec
from rollick.tools.export_graph import EXAMPLE_ROWS, decoded, next_state, state_sizes, with_state
from rollout.envs.unity.behaviours import unity_inputs

MODEL_VERSION = 3
MASKS, MEMORY_IN, MEMORY_OUT = "action_masks", "recurrent_in", "recurrent_out"


def sensors_of(spec: Spec) -> dict[str, Part]:
    """By input. For a run that did not learn in Unity, they are the policy's parts in order."""
    return {f"obs_{at}": part for at, part in enumerate(unity_inputs(spec) or spec.seen)}


def sensor_shape(part: Part) -> tuple[int, ...]:
    """Unity gives an image with its channels first, and knows no single numbers."""
    return part.stored_shape if part.kind == "image" or not part.shape else part.shape


class UnityGraph(nn.Module):
    """Unity executes either the drawn actions or their `deterministic_` twins, and does not say
    which. Our memory reads the action before, so each kind has a state of its own, and
    `recurrent_in` holds the two side by side. A `greedy` file has the likeliest actions in both.
    """

    def __init__(self, policy: Policy, greedy: bool) -> None:
        super().__init__()
        self.policy, self.spec, self.greedy = policy, policy.spec, greedy
        if self.spec.has_identity or any(part.wide for part in self.spec.seen):
            needs = "which agent it acts for" if self.spec.has_identity else "float64 observations"
            raise UsageError(f"This policy needs {needs}, which Unity cannot give. Export as onnx.")
        self.sensors = sensors_of(self.spec)
        self.scalings = [one.scaling.tolist() for one in self.spec.controls if one.low]
        self.memory_size = sum(state_sizes(policy)) * (2 - greedy) if policy.memory_size else 0
        shapes = {name: sensor_shape(part) for name, part in self.sensors.items()}
        kinds = ["continuous"] if policy.continuous else []
        if policy.choices:
            shapes[MASKS] = (policy.choices,)
            kinds.append("discrete")
        self.outputs = [f"{how}{kind}_actions" for how in ("", "deterministic_") for kind in kinds]
        if self.memory_size:
            shapes[MEMORY_IN] = 1, self.memory_size
            self.outputs.append(MEMORY_OUT)
        self.examples = {name: torch.zeros(EXAMPLE_ROWS, *shape) for name, shape in shapes.items()}

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given, policy = dict(zip(self.examples, tensors, strict=True)), self.policy
        obs = {part.name: _stored(part, given[name]) for name, part in self.sensors.items()}
        inputs = Inputs(obs, given[MASKS] > 0 if policy.choices else None)
        if self.memory_size:
            states = given[MEMORY_IN].flatten(1).split(sum(state_sizes(policy)), dim=1)
            outputs = [policy.forward(with_state(policy, inputs, state)) for state in states]
        else:
            outputs = [policy.forward(inputs)]
        likeliest = policy.greedy(outputs[-1])
        drawn = likeliest if self.greedy else action_selection.sample(policy, outputs[0])[:2]
        results = [*self._actions(*drawn), *self._actions(*likeliest)]
        if self.memory_size:
            pairs = zip(outputs, (drawn, likeliest), strict=False)
            state = torch.cat([next_state(output, *action) for output, action in pairs], dim=1)
            results.append(state.unsqueeze(1))
        return results

    def _actions(self, continuous: Tensor, discrete: Tensor) -> list[Tensor]:
        """Continuous ones within their bounds, and choices counted from zero."""
        actions = []
        if controls := [control for control in self.spec.controls if control.low]:
            ranges = continuous.split([len(control.low) for control in controls], dim=1)
            parts = zip(controls, self.scalings, ranges, strict=True)
            actions.append(torch.cat([decoded(*part, discrete) for part in parts], dim=1))
        return [*actions, discrete] if self.policy.choices else actions

    def constants(self) -> dict[str, list[Any]]:
        """The outputs from which Unity reads what kind of model this is."""
        found: dict[str, list[Any]] = {"version_number": [MODEL_VERSION]}
        found["memory_size"] = [self.memory_size]
        if self.spec.continuous:
            found["continuous_action_output_shape"] = [self.spec.continuous]
        if self.spec.branches:
            found["discrete_action_output_shape"] = [list(self.spec.branches)]
        return found


def _stored(part: Part, x: Tensor) -> Tensor:
    """Every sensor gives floats, and a camera gives them from 0 to 1."""
    x = x.reshape(-1, *part.stored_shape)
    if part.sizes:
        return x.long() - torch.tensor(part.start)
    return 255 * x if part.kind == "image" and part.dtype == "uint8" else x
