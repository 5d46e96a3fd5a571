"""The `Trace` of a TensorFlow step."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from whynan.analysis.graph_trace import GraphTrace
from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.record import graphs
from whynan.frameworks.tensorflow.record.recording import FunctionCall, Recording
from whynan.frameworks.tensorflow.replay import folding, names
from whynan.frameworks.tensorflow.replay.nodes import Missing, Node, Slot, ancestors
from whynan.frameworks.tensorflow.replay.unroll import Unroller, unobserved
from whynan.model.finding import Phase
from whynan.model.history import History, StepStats
from whynan.model.trace import Op, ReplayError, Symptom, SymptomKind, Trace, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

_DRAWS = 8
_OWN_SCOPE = re.compile(r"(while|cond|scan|map|compile_loss)(_\d+)?")
Candidate = tuple[SymptomKind, Any, "str | None"]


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
    with contextlib.ExitStack() as undo:
        for slot, value in trace.values.items():
            if value in values:
                undo.callback(setattr, slot, "tensor", slot.tensor)
                with unobserved():
                    slot.tensor = tf.constant(np.asarray(values[value]).astype(slot.tensor.dtype.as_numpy_dtype))
                if slot.node is not None:
                    undo.callback(setattr, slot.node, "frozen", slot.node.frozen)
                    slot.node.frozen = True
        undo.callback(setattr, trace, "sources", trace.sources)
        trace.sources = _sources(trace.values)
        yield trace


def _sources(values: dict[Slot, Value]) -> dict[Value, Tensor]:
    return {value: slot.tensor for slot, value in values.items() if slot.node is None}


def build(recording: Recording, step: int, framework: str, history: History, may_read: bool = False) -> TensorFlowTrace:
    """The trace of a step that failed. `may_read` lets it read a dataset again.

    Sound updates that a loop made before the failing one are added to `history`, and left out of the trace.
    """
    if not recording.complete:
        raise ReplayError("it has too many ops to record")
    with unobserved():
        unroller, candidates, failed = _unroll(recording, may_read)
        if not failed and (folded := _unroll(recording, may_read, folds_constants=True))[2]:
            unroller, candidates, failed = folded
        lost = next((item for _, item, _ in candidates if isinstance(item, Missing)), None)
        if not failed and (reason := lost.reason if lost else _why_it_may_differ(unroller, recording)):
            raise ReplayError(reason)
        if unroller.sound_losses:
            history.forget_from(step)
        for loss in unroller.sound_losses:
            history.add(StepStats(step, loss))
            step += 1
        trace = _lower(unroller, candidates, recording, step, framework, failed)
    trace.notes += _notes(unroller, recording, lost)
    return trace


def _why_it_may_differ(unroller: Unroller, recording: Recording) -> str | None:
    """Why a replay that came out finite does not show that the real step was."""
    if unroller.interpreter.redrew:
        return f"its random numbers could not be kept, and with {_DRAWS} other draws it was finite"
    if recording.compiled:
        return "op by op it is finite, so the fault depends on how XLA compiled it"
    if unroller.reread:
        return "it was finite when its dataset was read again, which may have given other batches"
    return None


def _notes(unroller: Unroller, recording: Recording, lost: Missing | None) -> Iterator[str]:
    """What the reader must know of how the step was run again."""
    if any(isinstance(r, FunctionCall) and not graphs.notes(r.graph).seen_built for r in recording.records):
        yield "the function was traced before whynan was watching, so its gradients have no forward line."
    yield from folding.notes(unroller.interpreter.folded)
    if unroller.reread:
        yield "the dataset was read again for this. If it shuffles, the step's number will differ."
    if lost is not None:
        yield f"only part of the step could be run again: {lost.reason}"
    if unroller.interpreter.redrew:
        yield "the step's random numbers could not be kept, so the values shown come from a new draw."


def build_sound(recording: Recording, step: int, framework: str, exact: bool = True) -> TensorFlowTrace:
    """The trace of a step that came out finite.

    `whynan check` needs no `exact` one: other random numbers do, or a loop's first update with its dataset read again.
    """
    with unobserved():
        unroller = Unroller(recording, may_read=not exact, first_update=not exact)
        if not recording.complete or (exact and unroller.interpreter.redrew):
            raise ReplayError("it was not recorded in full")
        return _lower(unroller, unroller.marked, recording, step, framework, False)


def _unroll(
    recording: Recording, may_read: bool, folds_constants: bool = False
) -> tuple[Unroller, list[Candidate], bool]:
    """Play the recording, and say whether it failed. If it draws new random numbers, try a few times."""
    for _ in range(_DRAWS):
        unroller = Unroller(recording, may_read, folds_constants)
        candidates = _candidates(unroller, recording)
        failed = any(not kernels.is_finite(slot.tensor) for _, slot, _ in _computed(candidates))
        if failed or not unroller.interpreter.redrew:
            break
    return unroller, candidates, failed


def _computed(candidates: list[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if isinstance(candidate[1], Slot)]


def _candidates(unroller: Unroller, recording: Recording) -> list[Candidate]:
    candidates = list(unroller.marked)
    if recording.also:  # what spoiled these variables is asked, whatever else is not finite
        candidates = []
    for variable, cell in unroller.interpreter.cells.items():
        if cell.written and (variable in recording.also if recording.also else variable.role == "weight"):
            candidates.append(("weight", cell.content, variable.name))
    if recording.crashed:
        candidates += [("exception", item, name) for name, item in unroller.interpreter.checked]
    return candidates


def _lower(
    unroller: Unroller, candidates: list[Candidate], recording: Recording, step: int, framework: str, fails: bool
) -> TensorFlowTrace:
    """Make a trace of the nodes that the candidates for a symptom depend on."""
    candidates = _computed(candidates)
    used = ancestors(slot for _, slot, _ in candidates)
    used |= ancestors(slot for node in used if node.forward for slot in node.forward.outputs)
    nodes = [node for node in unroller.interpreter.nodes if node in used]
    phases = _phases(nodes, candidates + _computed(unroller.marked), asks_of_weights=not recording.also)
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
    symptoms = [Symptom(kind, value(slot), name, recording.subject) for kind, slot, name in candidates]
    return TensorFlowTrace(
        framework=framework,
        step=step,
        ops=list(ops.values()),
        symptoms=symptoms,
        batch_size=_batch_size(values.values()),
        sources=_sources(values),
        nodes={op: node for node, op in ops.items()},
        values=values,
        fails=fails,
    )


def _batch_size(values: Iterable[Value]) -> int | None:
    """The commonest length of the data."""
    sizes = [item.shape[0] for item in values if item.source and item.source.role == "data" and item.shape]
    return max(set(sizes), key=sizes.count, default=None)


def _module(node: Node) -> str | None:
    """The Keras layer, or else the name scope without those that TensorFlow opens for control flow."""
    if node.site.owner is not None or node.site.backward:
        return node.site.owner.path if node.site.owner else None
    return "/".join(part for part in (node.scope or "").split("/") if not _OWN_SCOPE.fullmatch(part)) or None


def _is_numeric(slot: Slot) -> bool:
    dtype = slot.tensor.dtype
    return dtype.is_floating or dtype.is_integer or dtype.is_bool or dtype.is_complex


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
        elif node.site.preparing and all(_is_input(slot, phases) for slot in node.inputs):
            phases[node] = "input"
        else:
            follows = any(phases.get(slot.node) in ("backward", "update") for slot in node.inputs if slot.node)
            phases[node] = "update" if node not in forward and (follows or asks_of_weights) else "forward"
    return phases


def _is_input(slot: Slot, phases: dict[Node, Phase]) -> bool:
    if slot.node is not None:
        return phases[slot.node] == "input"
    return slot.source is None or slot.source.role in ("data", "constant")
