"""What an exported file computes: from raw observations to what the environment takes."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from policies import action_selection
from policies.controls import Control
from policies.parts import Part
from policies.policy import Inputs, Output, Policy
from policies.spec import AGENT_PART, MASK_KEY

EXAMPLE_ROWS = 3  # torch would fix a size of 1 for good
# The discrete action of a row whose input was not valid. Unlike -1, it indexes no list.
INVALID = -(2**31)
# Further from zero than this many deviations, float32 rounds by over a thousandth of one.
FLOAT32_REACH = 2**14


def tensor_name(root: str, leaf: Part | Control) -> str:
    return ".".join([root, *map(str, leaf.path)])


class Graph(nn.Module):
    """`state [N, S]` is zeros at an episode's start. After that it holds a one, the memory, and
    the action before.

    A graph cannot raise an error. A row that `act` would refuse gets NaN and `INVALID` instead.
    """

    def __init__(self, policy: Policy, greedy: bool) -> None:
        super().__init__()
        self.policy, self.spec, self.greedy = policy, policy.spec, greedy
        self.scalings = [control.scaling.tolist() for control in self.spec.controls]
        self.outputs = [tensor_name("action", control) for control in self.spec.controls]
        shapes = {
            tensor_name("observation", part): (part.shape, _input_type(policy, part))
            for part in self.spec.seen
        }
        if self.spec.mask:
            shapes[MASK_KEY] = (policy.choices,), torch.bool
        if self.spec.has_identity:
            shapes["agent"] = (), torch.int64
        if policy.memory_size:
            shapes["state"] = (sum(state_sizes(policy)),), torch.float32
            self.outputs.append("next_state")
        self.examples = {k: torch.zeros(EXAMPLE_ROWS, *s, dtype=t) for k, (s, t) in shapes.items()}

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        inputs, valid = self._read(dict(zip(self.examples, tensors, strict=True)))
        output = self.policy.forward(inputs)
        if self.greedy:
            continuous, discrete = self.policy.greedy(output)
        else:
            continuous, discrete = action_selection.sample(self.policy, output)[:2]

        controls = self.spec.controls
        ranges = continuous.split([len(control.low) for control in controls], dim=1)
        choices = discrete.split([len(control.sizes) for control in controls], dim=1)
        outputs = []
        actions = map(decoded, controls, self.scalings, ranges, choices)
        for control, action in zip(controls, actions, strict=True):
            marked = torch.where(valid, action, INVALID if control.sizes else torch.nan)
            outputs.append(marked.reshape(-1, *control.shape))
        if output.memory is not None:
            state = next_state(output, continuous, discrete)
            outputs.append(torch.where(valid, state, torch.nan))
        return outputs

    def _read(self, given: Mapping[str, Tensor]) -> tuple[Inputs, Tensor]:
        """With `valid [N, 1]`. A wrong value becomes 0, so that it cannot fail the other rows."""
        checks = []

        def checked(x: Tensor, fits: Tensor) -> Tensor:
            checks.append(fits.flatten(1))
            return torch.where(fits, x, 0)

        obs = {}
        for part in self.spec.inputs:
            name = "agent" if part.name == AGENT_PART else tensor_name("observation", part)
            x = _stored(part, given[name])
            if part.sizes:
                x = checked(x, (x >= 0) & (x < torch.tensor(part.sizes)))
            elif x.is_floating_point():
                x = checked(x, x.float().abs() < torch.inf)
            obs[part.name] = x
        if (mask := given.get(MASK_KEY)) is not None:
            checks.append(self.policy.branches.sum(mask.float()) > 0)
        inputs = Inputs(obs, mask)
        if (state := given.get("state")) is not None:
            inputs = with_state(self.policy, inputs, checked(state, state.abs() < torch.inf))
        if not checks:  # any bytes are a valid image
            return inputs, torch.ones(1, 1, dtype=torch.bool)
        return inputs, torch.cat(checks, dim=1).float().amin(1, keepdim=True) > 0


def state_sizes(policy: Policy) -> list[int]:
    return [1, policy.memory_size, policy.continuous, policy.branches.count]


def with_state(policy: Policy, inputs: Inputs, state: Tensor) -> Inputs:
    begun, memory, continuous, discrete = state.split(state_sizes(policy), dim=1)
    return Inputs(inputs.obs, inputs.mask, begun[:, 0] == 0, continuous, discrete.long(), memory)


def next_state(output: Output, continuous: Tensor, discrete: Tensor) -> Tensor:
    assert output.memory is not None
    pieces = torch.ones_like(output.memory[:, :1]), output.memory, continuous, discrete.float()
    return torch.cat([piece for piece in pieces if piece.shape[1]], dim=1)


def _input_type(policy: Policy, part: Part) -> torch.dtype:
    """Numbers come as float32, unless that would blur those that the policy learned from."""
    if part.sizes:
        return torch.int64
    normalizer = policy.encoder.normalizer_of(part) if part.wide else None
    if normalizer and (normalizer.center * normalizer.scale).abs().max() > FLOAT32_REACH:
        return torch.float64
    return torch.uint8 if part.dtype == "uint8" else torch.float32


def _stored(part: Part, x: Tensor) -> Tensor:
    """Lays out an observation as `Part.encode` does, in torch."""
    x = x.movedim(-1, -3) if part.channels_last else x
    x = x.reshape(-1, *part.stored_shape)
    return x - torch.tensor(part.start) if part.sizes else x


def decoded(
    control: Control, scaling: list[list[float]], continuous: Tensor, discrete: Tensor
) -> Tensor:
    """Converts an action as `Control.decode` does, in torch, but leaves it `[N, size]`."""
    if control.sizes:
        return discrete + torch.tensor(control.start)
    centre, half, low, high = torch.tensor(scaling)
    return (centre + half * continuous).maximum(low).minimum(high)
