"""TensorFlow's kernels in the common vocabulary."""

from __future__ import annotations

from typing import Any

from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.record import graphs
from whynan.frameworks.tensorflow.replay.nodes import Node, Slot

_SAME_IN_LOWER_CASE = (
    "Log Log1p Exp Expm1 Sinh Cosh Add Sub Mul Div Mod Neg Abs Square Pow Sqrt Rsqrt Reciprocal Cast Xlogy Lgamma "
    "Digamma Erfinv Sin Cos Tan Asin Acos Atan2 Tanh Atanh Acosh Sigmoid Softplus Maximum Minimum Relu Softmax Mean "
    "Sum Prod Max Min Cholesky Svd"
)
_GROUPS = {
    "add": "AddV2 AddN",
    "div": "RealDiv FloorDiv TruncateDiv",
    "mod": "FloorMod TruncateMod",
    "reciprocal": "Inv",
    "where": "Select SelectV2",
    "clamp": "ClipByValue Relu6",
    "log_softmax": "LogSoftmax",
    "norm": "EuclideanNorm",
    "max": "MaxPool MaxPoolV2 MaxPool3D TopKV2",
    "index": "Gather GatherV2 GatherNd ResourceGather ResourceGatherNd StridedSlice Slice DynamicPartition "
    "MatrixBandPart MatrixDiagPartV3 MatrixSetDiagV3 TensorScatterUpdate",
    "move": "Reshape ExpandDims Squeeze Transpose Pack Unpack ConcatV2 Split SplitV Tile BroadcastTo Pad PadV2 "
    "MirrorPad ReverseV2 ReverseSequence Roll StridedSliceGrad DynamicStitch SpaceToBatchND BatchToSpaceND "
    "DepthToSpace SpaceToDepth MatrixDiagV3 Fill",
    "fill": "ZerosLike OnesLike OneHot",
    "empty": "Empty",
    "matmul": "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum",
    "conv": "Conv Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput",
    "batch_norm": "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    "ctc_loss": "CTCLoss CTCLossV2",
    "logdet": "LogMatrixDeterminant",
    "inverse": "MatrixInverse",
    "eigh": "SelfAdjointEigV2",
    "cross_entropy": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
}
_NAMES = {op_type: op_type.lower() for op_type in _SAME_IN_LOWER_CASE.split()} | {
    op_type: name for name, op_types in _GROUPS.items() for op_type in op_types.split()
}
_REDUCTIONS = ("Mean", "Sum", "Prod", "Max", "Min", "EuclideanNorm")


def name(node: Node) -> str:
    if node.type == "BiasAdd" and node.attrs.get("data_format", "NHWC") == "NHWC":
        return "add"
    if node.type == "Fill" and is_number(node.inputs[1]):
        return "fill"
    return "optimizer_update" if _fused_optimizer(node) else _NAMES.get(node.type, node.type)


def operands(node: Node) -> list[Slot]:
    """The inputs that the result is computed from, as opposed to axes and shapes."""
    if node.type in graphs.SHAPE_ONLY:
        return []
    if node.type in _REDUCTIONS:
        return node.inputs[:1]
    if _NAMES.get(node.type) == "move" and node.outputs[0].tensor.dtype.is_floating:
        return [slot for slot in node.inputs if slot.tensor.dtype.is_floating]
    return node.inputs


def is_number(slot: Slot) -> bool:
    literal = slot.source is not None and slot.source.role == "constant"
    return literal and slot.tensor.shape.rank == 0 and slot.tensor.dtype.is_floating


def attrs(node: Node) -> dict[str, Any]:
    found: dict[str, Any] = {"kernel": node.type}
    owner, library = node.site.owner, node.site.library
    if owner and library and "optimizers" in library.code.co_filename:  # and not a constraint that it calls
        found |= owner.optimizer
    if optimizer := _fused_optimizer(node):
        found["optimizer"] = optimizer
        for argument, slot in zip(compat.op_def(node.type).input_arg, node.inputs, strict=False):
            # An epsilon that was rounded to 0 on its way into the graph is no longer known.
            if argument.name == "epsilon" and (float(slot.tensor) or slot.tensor.dtype.size > 2):
                found["eps"] = float(slot.tensor)
    if node.type in _REDUCTIONS:
        found["axis"] = tuple(node.inputs[1].tensor.numpy().reshape(-1).tolist())
    elif node.type in ("Softmax", "LogSoftmax"):
        found["axis"] = -1
    elif node.type == kernels.SPARSE_CROSS_ENTROPY:
        found["extent"] = node.inputs[0].tensor.shape[-1]
    elif node.type.startswith("FusedBatchNorm"):
        found["eps"] = node.attrs.get("epsilon")
    if node.type in graphs.PYTHON:
        found["opaque"] = True
    if node.iteration is not None:
        found["iteration"] = node.iteration
    return found


def _fused_optimizer(node: Node) -> str:
    return node.type.partition("Apply")[2] if node.type.startswith("Resource") else ""
