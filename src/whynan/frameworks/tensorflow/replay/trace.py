"""The `Trace` of a TensorFlow step."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from whynan.analysis.graph_trace import GraphTrace
from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.record import graphs
from whynan.frameworks.tensorflow.record.recording import FunctionCall, Recording
from whynan.frameworks.tensorflow.replay import names
from whynan.frameworks.tensorflow.replay.nodes import Candidate, Missing, Node, Slot, ancestors
from whynan.frameworks.tensorflow.replay.unroll import Unroller, computed, unobserved
from whynan.model.finding import Phase
from whynan.model.history import History, StepStats
from whynan.model.trace import Op, ReplayError, Symptom, Trace, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

_DRAWS = 8
_OWN_SCOPE = re.compile(r"(while|cond|scan|map|compile_loss)(_\d+)?")


@dataclass(eq=False, kw_only=True)
class TensorFlowTrace(GraphTrace):
    """The kernels that a step unrolled into. Plain numbers and strings have no `Value`, and stay as they were."""

    nodes: dict[Op, Node]
    values: dict[Slot, Value]
    fails: bool  # one of the symptoms was not finite when the step was unrolled

    def reads_weights(self) -> bool:
        """Whether the symptoms depend on a weight."""
        return any(slot.starts_a_weight or (slot.source and slot.source.role == "weight") for slot in self.values)

    def reads(self, op: Op) -> list[Value]:
        return [self.values[slot] for slot in self.nodes[op].inputs if slot in self.values]

    def inputs(self, op: Op, given: dict[Value, Any]) -> list[Tensor]:
        """All the inputs of the op's kernel: those that are `given`, and the others as they were recorded."""
        slots = self.nodes[op].inputs
        replaced = {slot: given[self.values[slot]] for slot in slots if self.values.get(slot) in given}
        return [tf.convert_to_tensor(replaced.get(slot, slot.tensor)) for slot in slots]

    def outputs(self, op: Op, results: list[Tensor]) -> list[Tensor]:
        """Those of the kernel's results that are the op's outputs."""
        return [tensor for slot, tensor in zip(self.nodes[op].outputs, results, strict=True) if slot in self.values]

    def compute(self, op: Op, given: dict[Value, Any], precise: bool) -> list[Tensor]:
        node, inputs = self.nodes[op], self.inputs(op, given)
        if precise and not node.frozen:
            with contextlib.suppress(tf.errors.OpError):  # not every kernel has a float64 form
                return self.outputs(op, node.run(inputs, kernels.run_wide))
            inputs = [kernels.cast(tensor, slot.tensor.dtype) for tensor, slot in zip(inputs, node.inputs, strict=True)]
        try:
            return self.outputs(op, node.run(inputs))
        except tf.errors.OpError as error:
            raise ReplayError(f"`{node.type}` failed: {error.message[:200]}") from None

    def reference(self, op: Op, operands: list[Array]) -> list[Array] | None:
        """Compute one op in float64 on the CPU. Unlike `compute`, it never falls back to a narrower kernel."""
        node, given = self.nodes[op], dict(zip(op.operands, operands, strict=True))
        if not node.frozen:
            with unobserved(), tf.device("CPU"), contextlib.suppress(tf.errors.OpError, ValueError):
                return list(map(self.numpy, self.outputs(op, node.run(self.inputs(op, given), kernels.run_wide))))
        return None

    unobserved = staticmethod(unobserved)
    widen = staticmethod(kernels.widen)
    is_finite = staticmethod(kernels.is_finite)

    def numpy(self, tensor: Tensor) -> Array:
        return np.array(kernels.as_array(tensor))

    def like(self, tensor: Tensor, array: Array) -> Tensor:
        if np.shape(array) != compat.shape(tensor):
            return tensor
        return tf.constant(np.asarray(array).astype(tensor.dtype.as_numpy_dtype))


@contextlib.contextmanager
def changed(trace: Trace, values: dict[Value, Array]) -> Iterator[Trace]:
    """Give the step other contents in its batch or weights, for the length of the block."""
    assert isinstance(trace, TensorFlowTrace)
    ops = [op for op in trace.ops if values.keys().isdisjoint(op.outputs)]
    made = {value for op in ops for value in op.outputs}
    sources = {value: slot.tensor for slot, value in trace.values.items() if value not in made}
    with unobserved():
        sources |= {value: trace.like(sources[value], array) for value, array in values.items()}
    yield replace(trace, ops=ops, sources=sources)


def build(recording: Recording, step: int, framework: str, history: History, may_read: bool = False) -> TensorFlowTrace:
    """The trace of a step that failed. `may_read` lets it read a dataset again.

    Sound updates that a loop made before the failing one are added to `history`, and left out of the trace.
    """
    with unobserved():
        unroller = _unroll(recording, may_read)
        if not unroller.fails and (folded := _unroll(recording, may_read, folds_constants=True)).fails:
            unroller = folded
        lost = next((item.reason for _, item, _ in unroller.candidates if isinstance(item, Missing)), None)
        if not unroller.fails and (reason := lost or _why_it_may_differ(unroller)):
            raise ReplayError(reason)
        if unroller.sound_losses:
            history.forget_from(step)
        for loss in unroller.sound_losses:
            history.add(StepStats(step, loss))
            step += 1
        trace = _lower(unroller, unroller.candidates, step, framework)
    trace.notes += _notes(unroller, lost)
    return trace


def _why_it_may_differ(unroller: Unroller) -> str | None:
    """Why a replay that came out finite does not show that the real step was."""
    if unroller.interpreter.redrew:
        return f"its random numbers could not be kept, and with {_DRAWS} other draws it was finite"
    if unroller.recording.compiled:
        return "op by op it is finite, so the fault depends on how XLA compiled it"
    if unroller.reread:
        return "it was finite when its dataset was read again, which may have given other batches"
    return None


def _notes(unroller: Unroller, lost: str | None) -> Iterator[str]:
    """What the reader must know of how the step was run again."""
    if any(isinstance(r, FunctionCall) and not graphs.notes(r.graph).seen_built for r in unroller.recording.records):
        yield "the function was traced before whynan was watching, so its gradients have no forward line."
    yield from unroller.interpreter.folded[:1]
    if unroller.reread:
        yield "the dataset was read again for this. If it shuffles, the step's number will differ."
    if lost:
        yield f"only part of the step could be run again: {lost}"
    if unroller.interpreter.redrew:
        yield "the step's random numbers could not be kept, so the values shown come from a new draw."


def build_sound(recording: Recording, step: int, framework: str, exact: bool = True) -> TensorFlowTrace:
    """The trace of a step that came out finite.

    `whynan check` needs no `exact` one: other random numbers do, or a loop's first update with its dataset read again.
    It gets the sums as the graph optimizer leaves them.
    """
    with unobserved():
        unroller = Unroller(recording, may_read=not exact, folds_constants=not exact, first_update=not exact)
        if exact and unroller.interpreter.redrew:
            raise ReplayError("it was not recorded in full")
        trace = _lower(unroller, unroller.marked or unroller.candidates, step, framework)
    trace.notes += unroller.interpreter.folded
    return trace


def _unroll(recording: Recording, may_read: bool, folds_constants: bool = False) -> Unroller:
    """Play the recording. If it draws new random numbers, try a few times to make it fail."""
    for _ in range(_DRAWS):
        unroller = Unroller(recording, may_read, folds_constants)
        if unroller.fails or not unroller.interpreter.redrew:
            break
    return unroller


def _lower(unroller: Unroller, candidates: list[Candidate], step: int, framework: str) -> TensorFlowTrace:
    """Make a trace of the nodes that the candidates for a symptom depend on."""
    candidates = computed(candidates)
    used = _nodes_behind(candidates)
    nodes = [node for node in unroller.interpreter.nodes if node in used]
    phases = _phases(nodes, candidates + computed(unroller.marked), asks_of_weights=not unroller.recording.also)
    values: dict[Slot, Value] = {}

    def value(slot: Slot) -> Value:
        if slot not in values:
            values[slot] = Value(compat.shape(slot.tensor), slot.tensor.dtype.name, source=slot.source)
        return values[slot]

    ops: dict[Node, Op] = {}
    for node in nodes:
        site = node.site
        ops[node] = Op(
            names.name(node),
            [float(s.tensor) if names.is_number(s) else value(s) for s in names.operands(node) if _is_numeric(s)],
            [value(slot) for slot in node.outputs if _is_numeric(slot)],
            phases[node],
            location=(node.forward or node).site.location,
            library=site.library and site.library.locate(),
            module=_module(node.forward or node),
            forward=ops.get(node.forward),  # type: ignore[arg-type]
            attrs=names.attrs(node),
        )
    symptoms = [Symptom(kind, value(slot), name, unroller.recording.subject) for kind, slot, name in candidates]
    return TensorFlowTrace(
        framework=framework,
        step=step,
        ops=list(ops.values()),
        symptoms=symptoms,
        batch_size=_batch_size(values.values()),
        sources={value: slot.tensor for slot, value in values.items() if slot.node is None},
        nodes={op: node for node, op in ops.items()},
        values=values,
        fails=unroller.fails,
    )


def _nodes_behind(candidates: list[Candidate]) -> set[Node]:
    """The nodes that computed the candidates, and those behind the forward nodes that they differentiate."""
    used = ancestors(slot for _, slot, _ in candidates)
    return used | ancestors(slot for node in used if node.forward for slot in node.forward.outputs)


def _batch_size(values: Iterable[Value]) -> int | None:
    """The commonest length of the data."""
    sizes = [item.shape[0] for item in values if item.source and item.source.role == "data" and item.shape]
    return max(set(sizes), key=sizes.count, default=None)


def _module(node: Node) -> str | None:
    """The Keras layer, or else the name scope without those that TensorFlow opens for control flow."""
    if node.site.owner:
        return node.site.owner.path
    if node.site.backward:
        return None
    return "/".join(part for part in node.scope.split("/") if not _OWN_SCOPE.fullmatch(part)) or None


def _is_numeric(slot: Slot) -> bool:
    return slot.tensor.dtype.is_numeric or slot.tensor.dtype.is_bool


def _phases(nodes: list[Node], candidates: list[Candidate], asks_of_weights: bool) -> dict[Node, Phase]:
    """Whatever a loss, an output or a gradient is computed from is forward; the rest is the update."""
    forward = ancestors(slot for kind, slot, _ in candidates if kind != "weight")
    forward |= ancestors(slot for node in nodes if node.site.backward for slot in node.inputs)
    phases: dict[Node, Phase] = {}
    for node in nodes:
        if node.site.backward:
            phases[node] = "backward"
        elif node.site.by_optimizer or names.name(node) == "optimizer_update":
            phases[node] = "update"
        elif (node.site.preparing or node.type in graphs.PYTHON) and all(
            _is_input(slot, phases) for slot in node.inputs
        ):
            phases[node] = "input"
        else:
            follows = any(phases.get(slot.node) in ("backward", "update") for slot in node.inputs if slot.node)
            phases[node] = "update" if node not in forward and (follows or asks_of_weights) else "forward"
    return phases


def _is_input(slot: Slot, phases: dict[Node, Phase]) -> bool:
    if slot.node is not None:
        return phases[slot.node] == "input"
    return slot.source is None or slot.source.role in ("data", "constant")
