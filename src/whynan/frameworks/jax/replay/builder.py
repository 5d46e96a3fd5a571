"""Build the trace of a stretch that went wrong."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.dataflow.graph import Slot, place_of
from whynan.frameworks.jax.dataflow.passes import Passes, upstream
from whynan.frameworks.jax.record.origins import Origin, Origins
from whynan.frameworks.jax.record.stretch import Stretch
from whynan.frameworks.jax.replay.rounding import round_as_compiled
from whynan.frameworks.jax.replay.symptoms import evaluation_symptoms, label_outside_training, step_symptoms
from whynan.frameworks.jax.replay.trace import JaxTrace
from whynan.frameworks.jax.replay.unroll import FailedUpdate, Unrolling
from whynan.frameworks.jax.tape import Ref, Tape
from whynan.model.finding import Finding
from whynan.model.trace import ReplayError, Role, Symptom, SymptomKind, Value
from whynan.runtime.session import Session


class TraceBuilder:
    """Each method runs the tape once to flatten it, and raises `ReplayError` if that cannot be done."""

    def __init__(self, session: Session, origins: Origins) -> None:
        self._session = session
        self._origins = origins

    def of_step(self, stretch: Stretch, number: int, dropped: bool = False) -> JaxTrace:
        """It has no symptoms if the step turns out to be sound. `dropped` makes its gradients count."""

        def count_update(sound: Stretch) -> None:
            nonlocal number
            self._session.history.add(sound.stats(number))
            number += sound.plan.updates
            self._session.report.steps = max(self._session.steps, number)

        tape, notes = stretch.tape, []
        graph = Unrolling(tape, stretch.has_symptom, count_update)
        with compat.aside():
            try:
                graph.add_tape(tape)
                inputs, results = graph.sources, [graph.result(ref) for ref in stretch.refs]
            except FailedUpdate as failed:
                stretch, inputs, results, notes = failed.stretch, failed.inputs, failed.results, [failed.note]
        if stretch.has_symptom and graph.spoiled.isdisjoint(_pick(results, stretch.bad)):
            with self._session.guard("repeating the rounding of compiled code"):
                round_as_compiled(graph)
        _give_roles(inputs, stretch.plan.roles)
        passes = Passes(graph, filter(None, results))
        passes.label()
        return self._trace(graph, tape, number, step_symptoms(graph, passes, stretch, results, dropped), notes)

    def of_sound_step(self, stretch: Stretch, number: int, iteration: int) -> JaxTrace:
        """`iteration` chooses among the updates of a compiled loop."""
        tape = stretch.tape
        graph = Unrolling(tape, False, lambda _: None)
        graph.wanted_update = iteration
        with compat.aside():
            try:
                graph.add_tape(tape)
                inputs, results = graph.sources, [graph.result(ref) for ref in stretch.refs]
            except FailedUpdate as entered:
                stretch, inputs, results = entered.stretch, entered.inputs, entered.results
        _give_roles(inputs, stretch.plan.roles)
        passes = Passes(graph, filter(None, results))
        passes.label()
        symptoms = [Symptom("loss", value) for value in passes.losses]
        symptoms += [Symptom("gradient", value) for value in dict.fromkeys(passes.gradients)]
        return self._trace(graph, tape, number + iteration, symptoms)

    def of_evaluation(self, stretch: Stretch, number: int, weights: frozenset[int], suspects: list[int]) -> JaxTrace:
        graph, results = _unroll(stretch.tape, stretch.refs, weights, is_certain=False)
        _give_roles(graph.sources, stretch.plan.roles)
        trained = _pick(results, stretch.plan.weights) or _weights_of(graph)
        label_outside_training(graph, trained, preparing=False)
        symptoms = evaluation_symptoms(graph, trained, [*filter(None, results)], _pick(results, suspects))
        return self._trace(graph, stretch.tape, number, symptoms)

    def of_results(
        self, tape: Tape, number: int, refs: Sequence[Ref], kind: SymptomKind, weights: frozenset[int]
    ) -> JaxTrace:
        graph, results = _unroll(tape, refs, weights)
        return self._trace(graph, tape, number, [Symptom(kind, value) for value in results if value], reads_data=False)

    def of_origin(self, origin: Origin, preparing: bool = False) -> JaxTrace:
        """`preparing` says that its result became a model's data."""
        graph, results = _unroll(origin.tape, [origin.ref], origin.weights)
        if preparing and not origin.tape.has_gradient:
            label_outside_training(graph, _weights_of(graph), preparing)
        symptoms = [Symptom("weight", value) for value in results if value]
        return self._trace(graph, origin.tape, origin.step, symptoms, reads_data=preparing)

    def _trace(
        self,
        graph: Unrolling,
        tape: Tape,
        number: int,
        symptoms: list[Symptom],
        notes: Sequence[str] = (),
        reads_data: bool = True,
    ) -> JaxTrace:
        needed = set(upstream(symptom.value for symptom in symptoms))
        for value in needed & graph.spoiled & graph.arrays.keys():
            self._explain_source(value, graph.contents[value], graph.arrays[value], reads_data)
        nodes = [node for node in graph.nodes if node.place.derivatives or not needed.isdisjoint(node.outputs)]
        kept = set(upstream(value for node in nodes for value in node.outputs)) | needed
        nodes = [node for node in graph.nodes if not kept.isdisjoint(node.outputs)]
        return JaxTrace(
            framework=place_of(tape).framework,
            step=number,
            ops=[*nodes],
            symptoms=symptoms,
            batch_size=_batch_size(graph),
            notes=[*notes],
            sources={value: array for value, array in graph.arrays.items() if value in kept},
            tape=tape,
        )

    def _explain_source(self, value: Value, contents: Any, array: Any, reads_data: bool) -> None:
        source, origin = value.source, self._origins.of(contents)
        assert source is not None
        if origin is not None and origin.finding is None and not origin.is_deliberate:
            with contextlib.suppress(ReplayError):
                self._diagnose(origin, preparing=reads_data and source.role == "data")
        if origin is None or origin.finding is None:
            if source.role == "data" and (arrays.looks_deliberate(array) or (origin and origin.is_deliberate)):
                source.role = "constant"
        elif source.role in ("weight", "buffer") and not (
            origin.tape.has_gradient or origin.weights or origin.is_iteration
        ):
            source.location = origin.finding.location  # they were set up that way
        elif origin.finding.cause != "unknown":
            source.origin = origin.finding
            if source.role == "data":  # it was harmless until a batch used it
                origin.finding.step = None

    def _diagnose(self, origin: Origin, preparing: bool) -> None:
        """Leaves no finding for an infinity that the program wrote out, as in a mask."""
        trace = self.of_origin(origin, preparing)
        literals = (operand for op in trace.ops for operand in op.inputs if isinstance(operand, float))
        origin.is_deliberate = not origin.has_nan and (not trace.symptoms or any(map(math.isinf, literals)))
        if not origin.is_deliberate:
            seen = Finding("unknown", "", step=origin.step, location=place_of(origin.tape, origin.ref.call).location)
            origin.finding = self._session.examine(lambda: trace, seen, with_fixes=False).finding


def _unroll(
    tape: Tape, refs: Sequence[Ref], weights: frozenset[int], is_certain: bool = True
) -> tuple[Unrolling, list[Value | None]]:
    graph = Unrolling(tape, is_certain)
    with compat.aside():
        graph.add_tape(tape)
        results = [graph.result(ref) for ref in refs]
    for value, contents in graph.contents.items():
        if id(contents) in weights and value.source:
            value.source.role = "weight"
    Passes(graph, filter(None, results)).label()
    return graph, results


def _weights_of(graph: Unrolling) -> list[Value]:
    return [value for value in graph.contents if value.source and value.source.role == "weight"]


def _pick(values: Sequence[Any], indices: Any) -> list[Value]:
    return [values[index] for index in indices if isinstance(values[index], Value)]


def _give_roles(inputs: Sequence[Slot], roles: dict[int, Role]) -> None:
    for position, role in roles.items():
        value = inputs[position].value
        if isinstance(value, Value) and value.source is not None:
            value.source.role = role


def _batch_size(graph: Unrolling) -> int | None:
    """The commonest length of the data that meets the model."""
    lengths: Counter[int] = Counter()
    differentiated = any(node.place.derivatives for node in graph.nodes)
    for node in graph.nodes:
        if node.phase == "forward" and (node.place.derivatives or not differentiated):
            lengths.update(value.shape[0] for value in node.operands if _is_batch(value))
    return max(lengths, key=lengths.__getitem__, default=None)


def _is_batch(value: Value) -> bool:
    is_selected = value.producer is not None and value.producer.name == "index"
    return value.shape[:1] > (2,) and (is_selected or (value.source is not None and value.source.role == "data"))
