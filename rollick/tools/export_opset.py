"""Rewrites an ONNX model for Unity's engine. torch writes opset 18, and Unity documents 7 to 15."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from policies.errors import RunError

OPSET = 15
# The operators that the manual of Sentis 2.1 lists, as far as that opset has them.
OPERATORS = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
    Bernoulli Cast CastLike Ceil Celu Clip Compress Concat Constant ConstantOfShape Conv
    ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp Expand Flatten
    Floor Gather GatherElements GatherND Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    Hardmax HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LeakyRelu Less
    LessOrEqual Log LogSoftmax LRN LSTM MatMul Max MaxPool Mean Min Mod Mul Multinomial Neg
    NonMaxSuppression NonZero Not OneHot Or Pad Pow PRelu RandomNormal RandomNormalLike
    RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RoiAlign
    Round ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax
    Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK
    Transpose Trilu Unsqueeze Where Xor
"""
# Attributes that came after opset 15. Where they say more than the default, the checker objects.
NEW_ATTRIBUTES = {"num_outputs": None, "reduction": b"none", "noop_with_empty_axes": 0}


def for_unity(model: Any, constants: Mapping[str, list[Any]]) -> Any:
    """Changes `model`, and adds the `constants` to its outputs."""
    graph = model.graph
    nodes = [new for node in graph.node for new in _lowered(node, graph)]
    if others := sorted({node.op_type for node in nodes} - set(OPERATORS.split())):
        raise RunError(f"Unity does not document the operator {others[0]}, which it needs")
    for name, values in constants.items():
        array = np.array(values, np.float32)
        nodes.append(helper.make_node("Identity", [_stored(graph, f"{name}.1", array)], [name]))
        output = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)
        graph.output.append(output)
    read = {name for node in nodes for name in node.input} | {one.name for one in graph.output}
    stored = [one for one in graph.initializer if one.name in read]
    for field, entries in (graph.node, nodes), (graph.initializer, stored):
        del field[:]
        field.extend(entries)
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", OPSET))
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise RunError(f"It does not fit opset {OPSET}: {error}") from None
    return model


def _stored(graph: Any, name: str, array: np.ndarray) -> str:
    graph.initializer.append(numpy_helper.from_array(array, name))
    return name


def _lowered(node: Any, graph: Any) -> Iterator[Any]:
    inputs = list(node.input)
    attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
    if node.op_type == "LayerNormalization" and attributes.get("axis", -1) == -1:
        yield from _layer_norm(node, graph, attributes.get("epsilon", 1e-5))
        return
    if node.op_type == "Constant" and "value" not in attributes:  # the only form that Unity reads
        ((name, value),) = attributes.items()
        array = np.array(value, np.int64 if name.startswith("value_int") else np.float32)
        attributes = {"value": numpy_helper.from_array(array)}
    if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
        for axes in (one for one in graph.initializer if one.name in node.input[1:]):
            attributes["axes"], inputs = numpy_helper.to_array(axes).tolist(), inputs[:1]
    for name, default in NEW_ATTRIBUTES.items():
        if name in attributes and default in (None, attributes[name]):
            del attributes[name]
    yield helper.make_node(node.op_type, inputs, node.output, node.name, **attributes)


def _layer_norm(node: Any, graph: Any, epsilon: float) -> Iterator[Any]:
    (x, weight, *bias), y = node.input, node.output[0]
    small = _stored(graph, f"{y}.epsilon", np.array(epsilon, np.float32))
    yield helper.make_node("ReduceMean", [x], [f"{y}.mean"], axes=[-1])
    yield helper.make_node("Sub", [x, f"{y}.mean"], [f"{y}.centered"])
    yield helper.make_node("Mul", [f"{y}.centered"] * 2, [f"{y}.square"])
    yield helper.make_node("ReduceMean", [f"{y}.square"], [f"{y}.variance"], axes=[-1])
    yield helper.make_node("Add", [f"{y}.variance", small], [f"{y}.floored"])
    yield helper.make_node("Sqrt", [f"{y}.floored"], [f"{y}.deviation"])
    yield helper.make_node("Div", [f"{y}.centered", f"{y}.deviation"], [f"{y}.standard"])
    yield helper.make_node("Mul", [f"{y}.standard", weight], [f"{y}.scaled"])
    yield helper.make_node("Add" if bias else "Identity", [f"{y}.scaled", *bias], [y])
