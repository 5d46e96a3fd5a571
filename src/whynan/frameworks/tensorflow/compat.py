"""Every use of TensorFlow's private API, so that a new release can break only this file."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from tensorflow.python import pywrap_tfe
from tensorflow.python.checkpoint import checkpoint
from tensorflow.python.client import session
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import backprop, context, execute, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import auto_control_deps_utils, errors, func_graph, op_callbacks, op_def_registry, ops
from tensorflow.python.ops import control_flow_util, gradients_util
from tensorflow.python.util import tf_stack, traceback_utils

Tensor = Any
Operation = Any
Graph = Any

# Where the hooks go, as (owner, attribute).
SESSION_RUN = (session.BaseSession, "_do_run")
SESSION_CALLABLE = (session.BaseSession, "make_callable")
FUNCTION_CALL = (atomic_function.AtomicFunction, "call_flat")
DATASET_MAP = (dataset_ops.DatasetV2, "map")
DATASET_MAP_V1 = (dataset_ops.DatasetV1, "map")
CHECKPOINT_SAVE = (checkpoint.TrackableSaver, "save")
OP_CREATED = (ops.Graph, "_create_op_helper")
GRAPH_GRADIENTS = (gradients_util, "_GradientsHelper")
GRAPH_OP_GRADIENT = (gradients_util, "_MaybeCompile")

TRACING_CODE = func_graph.func_graph_from_py_func.__code__
# The wrapper that hides TensorFlow's frames from a traceback. Its `args` are those of the public function.
FILTERING_CODE = traceback_utils.filter_traceback(lambda: None).__code__
EagerTensor = ops.EagerTensor
SymbolicTensor = ops.SymbolicTensor
anonymous_name = context.anonymous_name  # gives the name of a resource that lives only as long as its handle
eager_mode = context.eager_mode
executing_eagerly = context.executing_eagerly
stop_recording = record.stop_recording
tape_is_recording = record.could_possibly_record
tape_op_gradient = backprop._gradient_function
set_tape_op_gradient = pywrap_tfe.TFE_Py_RegisterGradientFunction


class OpCallback:
    """Has `callback` called after each op of this thread, for as long as it lives. Any thread may remove it."""

    def __init__(self, callback: Callable[..., Any]) -> None:
        self._callbacks = context.context().op_callbacks
        op_callbacks.add_op_callback(callback)
        self._take_out = weakref.finalize(self, _discard, self._callbacks, callback)
        self._take_out.atexit = False

    def remove(self) -> None:
        self._take_out()
        if not self._callbacks:
            execute.execute = execute.quick_execute


def _discard(items: list[Any], item: Any) -> None:
    if item in items:
        items.remove(item)


@functools.cache
def op_def(op_type: str) -> Any:
    """None for a function's name."""
    return op_def_registry.get(op_type)


def run_op(op_type: str, attrs: Mapping[str, Any], inputs: Sequence[Tensor], outputs: int) -> list[Tensor]:
    """Run one kernel, unseen by tapes and op callbacks."""
    flat = tuple(item for pair in attrs.items() for item in pair)
    return list(execute.quick_execute(op_type, outputs, list(inputs), flat, context.context()) or ())


def gradient_code(op_type: str) -> CodeType | None:
    """The code of the function that is registered as the op's gradient."""
    with contextlib.suppress(LookupError):
        return getattr(ops._gradient_registry.lookup(op_type), "__code__", None)
    return None


def view(tensor: Tensor) -> Any:
    """An eager tensor's array, not copied where it is on the CPU."""
    return tensor._numpy()


# A number that no other eager tensor of this process ever has.
identity: Callable[[Tensor], int] = operator.attrgetter("_id")


def shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor._shape_tuple()


def own_handle(variable: Any) -> Tensor | None:
    """That of a TensorFlow or Keras variable. A reference variable and a distributed one have none."""
    return vars(getattr(variable, "_value", variable)).get("_handle")


def replicas(variable: Any) -> Sequence[Any]:
    """The plain variables behind a Keras or a distributed one."""
    variable = getattr(variable, "_value", variable)
    return getattr(variable, "_values", None) or [variable]


def graph_variables(graph: Graph) -> dict[int, Any]:
    """The variables that a function uses and that still exist, by the identity of their handles."""
    owners = [owner for reference in graph._weak_variables if (owner := reference()) is not None]
    handles = ((own_handle(replica), replica) for owner in owners for replica in replicas(owner))
    return {identity(handle): replica for handle, replica in handles if isinstance(handle, EagerTensor)}


def variable_dtype(handle: Tensor) -> int | None:
    """The dtype enum behind an eager resource handle, if it has one as a variable's does."""
    data = getattr(handle, "_handle_data", None)
    return data.shape_and_type[0].dtype if data is not None and len(data.shape_and_type) == 1 else None


def source_map() -> Mapping[tuple[str, int], tuple[str, int, str]]:
    """From lines of the AutoGraph code that this thread is running to the user's file, line and function."""
    return tf_stack._source_mapper_stacks[threading.get_ident()][-1].get_effective_source_map()


def creation_order(op: Operation) -> int:
    return op._id


def differentiated_op(op: Operation) -> Operation | None:
    """The forward op of one that `tf.gradients` made."""
    return op._original_op


def in_v1_control_flow(op: Operation) -> bool:
    return op._control_flow_context is not None


def in_v1_loop(op: Operation) -> bool:
    """Whether the op's outputs belong to a loop's frame. Those of `Exit` belong to the frame around it."""
    return control_flow_util.GetContainingWhileContext(control_flow_util.GetOutputContext(op)) is not None


def called_graph(op: Operation, function: str) -> Graph | None:
    graph = op.graph
    while graph is not None:
        found = graph._get_function(function)
        if found is not None:
            return found.graph
        graph = getattr(graph, "outer_graph", None)
    return None


def written_inputs(op: Operation) -> list[Tensor]:
    """The resources and reference variables that `op` may change."""
    references = [tensor for tensor, dtype in zip(op.inputs, op._input_types, strict=True) if dtype._is_ref_dtype]
    return [*references, *auto_control_deps_utils.get_read_write_resource_inputs(op)[1]]


def is_reference(tensor: Tensor) -> bool:
    return tensor.dtype._is_ref_dtype


def session_reader(tensors: Sequence[Tensor]) -> Callable[[Any], list[Any]]:
    """A function that fetches `tensors` from a session, without the cost of `Session.run`."""
    outputs = [tensor._as_tf_output() for tensor in tensors]

    def read(live_session: Any) -> list[Any]:
        live_session._extend_graph()
        return live_session._call_tf_sessionrun(None, {}, outputs, [], None)

    return read


def map_parts(mapped: Any) -> tuple[Any, Any]:
    """The input dataset and the concrete function of what `Dataset.map` returned."""
    mapped = getattr(mapped, "_dataset", mapped)  # TensorFlow 1 wraps it
    return mapped._input_dataset, mapped._map_func.function


def variant(dataset: Any) -> Tensor:
    return dataset._variant_tensor


def call_flat(function: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Call a concrete function on its arguments and then its captures."""
    return list(function._inference_function.call_flat(*inputs))


def calls_python(dataset: Any) -> bool:
    """Whether reading the dataset runs the program's own Python code, such as a generator."""
    ops = (op for wrapper in dataset._functions() for op in wrapper.function.graph.get_operations())
    return any("PyFunc" in op.type or "Generator" in op.type for op in ops) or any(map(calls_python, dataset._inputs()))


def add_function(definition: Any) -> Callable[[], None]:
    """Register a FunctionDef, and return the function that removes it."""
    owner, name = context.context(), definition.signature.name
    owner.add_function_def(definition)

    def remove() -> None:
        with contextlib.suppress(Exception):  # the context may be gone already
            owner.remove_function(name)

    return remove


def call_by_name(name: bytes, outputs: int, args: Sequence[Tensor]) -> None:
    """Call a registered function with the options that the program's own calls get, as they decide what is fused."""
    with stop_recording():
        context.context().call_function(name, list(args), outputs)


def call_in_place_of(function: Any, name: bytes, args: Sequence[Tensor], outputs: int) -> list[Tensor]:
    """Call a registered copy of `function`. An error reads as if the original had raised it."""
    with atomic_function.InterpolateRuntimeError(function), stop_recording():
        try:
            return function._bound_context.call_function(name, list(args), outputs) or []
        except errors.OpError as error:
            error._message = error.message.replace(name.decode(), function.name.decode())
            raise
