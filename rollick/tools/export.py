"""Writes a policy as ONNX."""

import dataclasses
import io
import json
import logging
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import nn

from policies.errors import RunError
from rollick.agent import Agent, restore_model
from rollick.loading.stored_run import open_run
from rollick.store import places
from rollick.store.object_store import Url
from rollick.tools.export_check import Session, UnitySession, refuse_difference
from rollick.tools.export_graph import Graph
from rollick.tools.export_unity import UnityGraph
from rollick.tools.output import prepare
from rollout.process_state import ProcessState

# The lowest IR version that this opset allows. torch would write one that older runtimes refuse.
OPSET, IR_VERSION = 18, 8
LONGEST_PROBLEM = 400

AnyGraph = Graph | UnityGraph


def export(
    run: str,
    out: str,
    best: bool = False,
    greedy: bool | None = None,
    trust: bool = False,
    layout: str = "onnx",
) -> dict[Path | Url, str]:
    """The files, one for each group of agents, and what each takes and gives.

    Without `greedy`, they choose actions as the run is played. Unity has a switch of its own for
    that, so in its `layout` a policy that has a distribution is drawn from.
    """
    path = prepare(out, {".onnx": ["onnx", "onnxscript", "onnxruntime"]}, "onnx")
    checkpoint = open_run(run, best, trust=trust)
    model, make = restore_model(checkpoint), UnityGraph if layout == "unity" else Graph
    if greedy is None:
        has_distribution = all(policy.has_log_prob for policy in model.policies.values())
        greedy = checkpoint.greedy and not (layout == "unity" and has_distribution)
    with ProcessState(ours=True):
        graphs: dict[str, AnyGraph] = {g: make(p, greedy).eval() for g, p in model.policies.items()}
        contents = {group: _checked(graph, Agent(model)) for group, graph in graphs.items()}
    written = {}
    for group, graph in graphs.items():
        target = path.with_suffix(f".{group}.onnx") if len(graphs) > 1 else path
        places.write(target, contents[group])
        takes = [
            f"{name} as float64" if example.dtype == torch.float64 else name
            for name, example in graph.examples.items()
        ]
        verb = "gives" if greedy else "samples"
        written[target] = f"takes {', '.join(takes)}; {verb} {', '.join(graph.outputs)}"
    return written


def _checked(graph: AnyGraph, agent: Agent) -> bytes:
    """torch's usual tracing fixes the batch size at `len(x)`. Its strict tracing does not, but
    understands less of Python, so it comes second.
    """
    problems = []
    # Two draws cannot be compared, so the network of a file that samples is checked by its twin.
    # A file for Unity holds its twin.
    for_unity = isinstance(graph, UnityGraph)
    twins = [] if graph.greedy or for_unity else [Graph(graph.policy, greedy=True).eval()]
    for strict in False, True:
        try:
            for one in (*twins, graph):
                content = _serialized(one, strict)
                session = (UnitySession if for_unity else Session)(content, one.spec)
                refuse_difference(session, agent, one.greedy or for_unity)
            return content
        except RunError as error:
            problems.append(" ".join(str(error).split())[:LONGEST_PROBLEM].rstrip("."))
    raise RunError(
        f"This policy cannot be exported, and nothing was written. {problems[0]}. A module of "
        "your own must treat each row alike and alone: use tensor operations only, and take the "
        "batch size as `x.shape[0]`."
    )


def _serialized(graph: AnyGraph, strict: bool) -> bytes:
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
    program.model.ir_version = IR_VERSION
    program.model.metadata_props["greedy"] = json.dumps(graph.greedy)
    program.model.metadata_props["agents"] = json.dumps(graph.spec.agents, default=str)
    if table := graph.spec.table:
        program.model.metadata_props["table"] = json.dumps(dataclasses.asdict(table))
    # These notes need a later IR version, and hold tracebacks with this machine's paths.
    whole = program.model.graph
    values = [value for node in whole.all_nodes() for value in node.outputs]
    noted: list[Any] = [whole, *whole.all_nodes(), *whole.inputs, *whole.initializers.values()]
    for one in noted + values:
        one.metadata_props.clear()
    if isinstance(graph, UnityGraph):
        from rollick.tools import export_opset  # imports onnx, which `export` has looked for

        return export_opset.for_unity(program.model_proto, graph.constants()).SerializeToString()
    return program.model_proto.SerializeToString()
