"""Running one op on its own, with no effect on the program's variables or random state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.compat import Tensor

_NARROW = frozenset(dtype.as_datatype_enum for dtype in (tf.float16, tf.bfloat16, tf.float32))
SPARSE_CROSS_ENTROPY = "SparseSoftmaxCrossEntropyWithLogits"
_WIDE = tf.float64.as_datatype_enum


def normal_attrs(op_type: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Attributes as `run` takes them, from a graph's or an eager call's."""
    kinds = {attr.name: attr.type for attr in compat.op_def(op_type).attr}
    return {name: _normal(kinds[name], value) for name, value in pairs if name in kinds and value is not None}


def attrs_of(op: compat.Operation) -> dict[str, Any]:
    """The attributes of a graph's op, as `run` takes them. Those with an underscore are only notes for the runtime."""
    names = (name for name in op.node_def.attr if not name.startswith("_"))
    return normal_attrs(op.type, ((name, op.get_attr(name)) for name in names))


def _normal(kind: str, value: Any) -> Any:
    if kind.startswith("list("):
        return [_normal(kind[5:-1], item) for item in value]
    if kind == "type":
        return tf.as_dtype(value).as_datatype_enum
    if kind == "shape":
        shape = tf.TensorShape(value)
        return None if shape.rank is None else shape.as_list()
    return value.decode("utf-8", "replace") if isinstance(value, bytes) and value.isascii() else value


def run(
    op_type: str, attrs: dict[str, Any], inputs: Sequence[Tensor], outputs: int, variables: Sequence[int] = ()
) -> list[Tensor]:
    """The inputs at `variables` are put in scratch variables. For an op without outputs, their new values come back."""
    if op_type == SPARSE_CROSS_ENTROPY:
        inputs = _with_labels_in_range(*map(as_array, inputs))
    handles = {index: scratch(inputs[index]) for index in variables}
    results = compat.run_op(op_type, attrs, [handles.get(i, tensor) for i, tensor in enumerate(inputs)], outputs)
    return results if outputs else [read(handles[index], inputs[index].dtype.as_datatype_enum) for index in variables]


def _with_labels_in_range(logits: Any, labels: Any) -> list[Tensor]:
    """Operands on which the CPU's kernel gives NaN for a label out of range, as XLA and a GPU do. Its own raises."""
    beyond, logits = (labels < 0) | (labels >= logits.shape[-1]), logits.copy()
    logits[beyond] = np.nan
    return [tf.constant(logits), tf.constant(labels * ~beyond)]


def run_wide(
    op_type: str, attrs: dict[str, Any], inputs: Sequence[Tensor], outputs: int, variables: Sequence[int] = ()
) -> list[Tensor]:
    """The same in float64. Raises where there is no such kernel."""
    types = {attr.name for attr in compat.op_def(op_type).attr if attr.type == "type"}
    wide = {name: _WIDE if name in types and value in _NARROW else value for name, value in attrs.items()}
    return run(op_type, wide, [widen(tensor) for tensor in inputs], outputs, variables)


def widen(tensor: Tensor) -> Tensor:
    return cast(tensor, tf.float64) if tensor.dtype.as_datatype_enum in _NARROW else tensor


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    attrs = {"SrcT": tensor.dtype.as_datatype_enum, "DstT": dtype.as_datatype_enum}
    return compat.run_op("Cast", attrs, [tensor], 1)[0]


def read(handle: Tensor, dtype: int) -> Tensor:
    return compat.run_op("ReadVariableOp", {"dtype": dtype}, [handle], 1)[0]


def assign(handle: Tensor, value: Tensor) -> None:
    compat.run_op("AssignVariableOp", {"dtype": value.dtype.as_datatype_enum}, [handle, value], 0)


def scratch(value: Tensor) -> Tensor:
    """The handle of a new variable."""
    attrs = {
        "dtype": value.dtype.as_datatype_enum,
        "shape": list(compat.shape(value)),
        "shared_name": compat.anonymous_name(),
    }
    handle = compat.run_op("VarHandleOp", attrs, [], 1)[0]
    assign(handle, value)
    return handle


def known(value: Any) -> Any:
    """A variable's earlier value, which may have to be computed again. It is None if that fails."""
    return value() if callable(value) else value


def as_array(value: Any) -> Any:
    value = known(value)
    return np.asarray(compat.view(value) if isinstance(value, compat.EagerTensor) else value)


def is_float(array: Any) -> bool:
    return array.dtype.kind == "f" or array.dtype.name == "bfloat16"


def is_finite(value: Any) -> bool:
    array = as_array(value)
    if not is_float(array) and array.dtype.kind != "c":
        return True
    with np.errstate(all="ignore"):
        return bool(np.isfinite(array).all())


def has_nan(value: Any) -> bool:
    array = as_array(value)
    with np.errstate(all="ignore"):
        return is_float(array) and bool(np.isnan(array).any())


def norm(value: Any) -> float:
    """Not finite exactly when an element is not, or in float64 when the norm itself overflows."""
    array = as_array(value)
    if array.itemsize == 2:
        array = array.astype(np.float32)
    squares = float(np.vdot(array, array))
    if squares == np.inf:
        wide = array.astype(np.float64)
        squares = float(np.vdot(wide, wide))
    return squares**0.5


def mean(value: Any) -> float:
    array = as_array(value)
    if array.ndim == 0:
        return float(array)
    with np.errstate(all="ignore"):
        return float(array.sum(dtype=np.float64)) / max(array.size, 1)
