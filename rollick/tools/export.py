"""Writes a policy's greedy action as ONNX, from raw observations to what the environment takes."""

import dataclasses
import io
import json
import logging
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch
from torch import Tensor, nn

from policies.errors import RunError
from policies.parts import Part
from policies.policy import Inputs, Policy
from policies.spec import AGENT_PART, MASK_KEY, Control
from rollick.agent import Agent, restore_model
from rollick.store import places
from rollick.store.object_store import Url
from rollick.store.stored_run import open_run
from rollick.tools.export_check import refuse_difference, tensor_name
from rollick.tools.output import prepare

OPSET = 18
EXAMPLE_ROWS = 3  # torch would fix a size of 1 for good
LONGEST_PROBLEM = 400
DTYPES = {"uint8": torch.uint8, "int32": torch.int64, "float32": torch.float32}
DTYPES["float64"] = torch.float32


def export(run: str, out: str, best: bool = False) -> dict[Path | Url, str]:
    """The files, one for each group of agents, and what each takes and gives."""
    path = prepare(out, {".onnx": ["onnx", "onnxscript", "onnxruntime"]}, "onnx")
    model = restore_model(open_run(run, best))
    graphs = {group: Graph(policy).eval() for group, policy in model.policies.items()}
    contents = {group: _checked(graph, Agent(model)) for group, graph in graphs.items()}
    written = {}
    for group, graph in graphs.items():
        target = path.with_suffix(f".{group}.onnx") if len(graphs) > 1 else path
        places.write(target, contents[group])
        written[target] = f"takes {', '.join(graph.examples)}; gives {', '.join(graph.outputs)}"
    return written


class Graph(nn.Module):
    """`state [N, S]` is zeros at an episode's start. After that it holds a one, the memory, and
    the action before.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.spec = policy, policy.spec
        self.state_sizes = [1, policy.memory_size, policy.continuous, policy.branches.count]
        self.scalings = [control.scaling.tolist() for control in self.spec.controls]
        self.outputs = [tensor_name("action", control) for control in self.spec.controls]
        shapes = {tensor_name("observation", p): (p.shape, DTYPES[p.dtype]) for p in self.spec.seen}
        if self.spec.mask:
            shapes[MASK_KEY] = (policy.choices,), torch.bool
        if len(self.spec.agents) > 1:
            shapes["agent"] = (), torch.int64
        if policy.memory_size:
            shapes["state"] = (sum(self.state_sizes),), torch.float32
            self.outputs.append("next_state")
        self.examples = {k: torch.zeros(EXAMPLE_ROWS, *s, dtype=t) for k, (s, t) in shapes.items()}

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given = dict(zip(self.examples, tensors, strict=True))
        obs = {p.name: _stored(p, given[tensor_name("observation", p)]) for p in self.spec.seen}
        if "agent" in given:
            obs[AGENT_PART] = given["agent"].unsqueeze(1)
        inputs = Inputs(obs, given.get(MASK_KEY))
        if "state" in given:
            begun, memory, continuous, discrete = given["state"].split(self.state_sizes, dim=1)
            inputs = Inputs(obs, inputs.mask, begun[:, 0] == 0, continuous, discrete.long(), memory)
        output = self.policy.forward(inputs)
        continuous, discrete = self.policy.greedy(output)

        controls = self.spec.controls
        ranges = continuous.split([len(control.low) for control in controls], dim=1)
        choices = discrete.split([len(control.sizes) for control in controls], dim=1)
        outputs = list(map(_decoded, controls, self.scalings, ranges, choices))
        if output.memory is not None:
            pieces = torch.ones_like(begun), output.memory, continuous, discrete.float()
            outputs.append(torch.cat([piece for piece in pieces if piece.shape[1]], dim=1))
        return outputs


def _stored(part: Part, x: Tensor) -> Tensor:
    """Lays out an observation as `Part.encode` does, in torch."""
    x = x.movedim(-1, -3) if part.channels_last else x
    x = x.reshape(-1, *part.stored_shape)
    return x - torch.tensor(part.start) if part.sizes else x


def _decoded(
    control: Control, scaling: list[list[float]], continuous: Tensor, discrete: Tensor
) -> Tensor:
    """Converts an action as `Control.decode` does, in torch."""
    if control.sizes:
        return (discrete + torch.tensor(control.start)).reshape(-1, *control.shape)
    centre, half, low, high = torch.tensor(scaling)
    return (centre + half * continuous).maximum(low).minimum(high).reshape(-1, *control.shape)


def _checked(graph: Graph, agent: Agent) -> bytes:
    """torch's usual tracing fixes the batch size at `len(x)`. Its strict tracing does not, but
    understands less of Python, so it comes second.
    """
    problems = []
    for strict in False, True:
        try:
            content = _serialized(graph, strict)
            refuse_difference(content, agent, graph.spec)
            return content
        except RunError as error:
            problems.append(" ".join(str(error).split())[:LONGEST_PROBLEM].rstrip("."))
    raise RunError(
        f"This policy cannot be exported, and nothing was written. {problems[0]}. A module of "
        "your own must treat each row alike and alone: use tensor operations only, and take the "
        "batch size as `x.shape[0]`."
    )


def _serialized(graph: Graph, strict: bool) -> bytes:
    examples = (list(graph.examples.values()),)
    shapes = ([{0: torch.export.Dim("batch")}] * len(graph.examples),)
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)  # torch logs and prints each attempt that fails
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            traced: nn.Module | torch.export.ExportedProgram = graph
            if strict:
                traced = torch.export.export(graph, examples, dynamic_shapes=shapes, strict=True)
            program = torch.onnx.export(
                traced,
                examples,
                input_names=list(graph.examples),
                output_names=graph.outputs,
                dynamic_shapes=shapes,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # tracing runs the user's code
        raise RunError(f"torch says: {error.__cause__ or error}") from None
    finally:
        logging.disable(disabled)
    assert program
    program.model.metadata_props["agents"] = json.dumps(graph.spec.agents, default=str)
    if table := graph.spec.table:
        program.model.metadata_props["table"] = json.dumps(dataclasses.asdict(table))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with this machine's paths
    return program.model_proto.SerializeToString()
