"""Build the trace of a computation."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.dataflow.graph import Slot, place_of
from whynan.frameworks.jax.dataflow.passes import LAYERS, Passes, upstream
from whynan.frameworks.jax.record.computation import Computation
from whynan.frameworks.jax.record.origins import Origin, Origins
from whynan.frameworks.jax.replay.rounding import round_as_compiled
from whynan.frameworks.jax.replay.symptoms import evaluation_symptoms, label_outside_training, step_symptoms
from whynan.frameworks.jax.replay.trace import JaxTrace
from whynan.frameworks.jax.replay.unroll import UnrolledStep, Unrolling, UpdateEntered
from whynan.frameworks.jax.tape import Ref, Tape
from whynan.model.step import Step
from whynan.model.trace import ReplayError, Role, Symptom, SymptomKind, Value
from whynan.runtime.session import Session

_ALONE = (
    "this process ran the step again alone, with copies of its own part of each array in place of the other "
    "processes' parts. Counts include those copies, indices start at its own part, and a value that depends on the "
    "other parts is not the one that the run had."
)
_RECEIVED = "a value came into it non-finite, and may have been received from another process."


class TraceBuilder:
    """Each method runs the tape once to flatten it, and raises `ReplayError` if that cannot be done."""

    def __init__(self, session: Session, origins: Origins) -> None:
        self._session = session
        self._origins = origins

    def of_step(self, computation: Computation, number: int, dropped: bool = False) -> JaxTrace:
        """Trace a suspect step. It has no symptoms if it is sound. `dropped` makes gradients count."""

        def count_update(sound: Computation) -> None:
            nonlocal number
            self._session.history.add(sound.stats(number))
            number += sound.plan.updates
            self._session.report.steps = max(self._session.steps, number)

        graph = self._graph(computation.tape, count_update)
        step = _unroll_step(graph, computation)
        if step.computation.has_symptom and graph.non_finite.isdisjoint(_pick(step.results, step.computation.bad)):
            with self._session.guard("repeating the rounding of compiled code"):
                round_as_compiled(graph)
        symptoms = step_symptoms(graph, _label(graph, step), step.computation, step.results, dropped)
        return self._trace(graph, number, symptoms, step.notes)

    def of_sound_step(self, computation: Computation, number: int, iteration: int) -> JaxTrace:
        """Trace a step that came out finite. `iteration` chooses among the updates of a compiled loop."""
        graph = self._graph(computation.tape, lambda _: None)
        graph.wanted_update = iteration
        passes = _label(graph, _unroll_step(graph, computation))
        symptoms = [Symptom("loss", value) for value in passes.losses]
        symptoms += [Symptom("gradient", value) for value in dict.fromkeys(passes.gradients)]
        return self._trace(graph, number + iteration, symptoms)

    def of_evaluation(
        self, computation: Computation, number: int, weights: frozenset[int], suspects: list[int]
    ) -> JaxTrace:
        """Trace calls that read the `weights` and made no update. `suspects` are their non-finite results."""
        graph, results = self._unroll(computation.tape, computation.refs, weights)
        _give_roles(graph.sources, computation.plan.roles)
        trained = _pick(results, computation.plan.weights) or _weights_of(graph)
        label_outside_training(graph, trained, preparing=False)
        # Without a function of the program's or a layer, it is only arithmetic that happens to touch a weight.
        is_model = computation.tape.users_programs or any(node.name in LAYERS for node in graph.nodes)
        symptoms = evaluation_symptoms(graph, trained, _pick(results, suspects)) if is_model else []
        return self._trace(graph, number, symptoms)

    def of_results(
        self,
        tape: Tape,
        number: int,
        refs: Sequence[Ref],
        kind: SymptomKind,
        weights: frozenset[int],
        preparing: bool = False,
    ) -> JaxTrace:
        """Trace the way to some results, all symptoms of one `kind`. `preparing` says that they became data."""
        graph, results = self._unroll(tape, refs, weights)
        if preparing and not tape.has_gradient:
            label_outside_training(graph, _weights_of(graph), preparing)
        return self._trace(graph, number, [Symptom(kind, value) for value in results if value], reads_data=preparing)

    def of_origin(self, origin: Origin, preparing: bool = False) -> JaxTrace:
        """Trace the making of a non-finite array."""
        return self.of_results(origin.tape, origin.step, [origin.ref], "weight", origin.weights, preparing)

    def _trace(
        self,
        graph: Unrolling,
        number: int,
        symptoms: list[Symptom],
        notes: Sequence[str] = (),
        reads_data: bool = True,
    ) -> JaxTrace:
        """Keep the ops behind the symptoms, and those under a derivative, which may be their forward ops."""
        needed = set(upstream(symptom.value for symptom in symptoms))
        for value in needed & graph.non_finite & graph.arrays.keys():
            self._explain_source(value, graph.contents[value], graph.arrays[value], reads_data)
            source: Any = value.source
            if self._origins.has_received and source.role != "constant" and not (source.origin or source.location):
                raise ReplayError(_RECEIVED)
        differentiated = [value for node in graph.nodes if node.place.derivatives for value in node.outputs]
        kept = needed.union(upstream(differentiated))
        return JaxTrace(
            framework=place_of(graph.tape).framework,
            step=number,
            ops=[node for node in graph.nodes if not kept.isdisjoint(node.outputs)],
            symptoms=symptoms,
            batch_size=_batch_size(graph),
            own_samples=next((rows for value, rows in graph.own_rows.items() if _is_batch(value)), None),
            notes=[*notes, _ALONE] if graph.own_rows else [*notes],
            known_difference="It may have been born in another process." if graph.own_rows else None,
            sources={value: array for value, array in graph.arrays.items() if value in kept},
        )

    def _explain_source(self, value: Value, contents: Any, array: Any, reads_data: bool) -> None:
        """Say where a non-finite input came from: it is deliberate, or an earlier tape made it, or it is bad data."""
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
        elif origin.finding.is_explained:
            source.origin = origin.finding
            if source.role == "data":  # it was harmless until a batch used it
                origin.finding.step = None

    def _diagnose(self, origin: Origin, preparing: bool) -> None:
        """Fill in the origin's finding. There is none for an infinity that the program wrote out, as in a mask."""
        trace = self.of_origin(origin, preparing)
        literals = (operand for op in trace.ops for operand in op.inputs if isinstance(operand, float))
        origin.is_deliberate = not origin.has_nan and (not trace.symptoms or any(map(math.isinf, literals)))
        if not origin.is_deliberate:
            step = Step(framework=trace.framework, number=origin.step, symptom="it is not finite", trace=lambda: trace)
            step.location = place_of(origin.tape, origin.ref.call).location
            origin.finding = self._session.diagnoser.examine(step.trace, step.as_seen()).finding

    def _graph(self, tape: Tape, count_update: Callable[[Computation], None] | None = None) -> Unrolling:
        return Unrolling(tape, self._session.diagnoser.may_call_program, count_update)

    def _unroll(self, tape: Tape, refs: Sequence[Ref], weights: frozenset[int]) -> tuple[Unrolling, list[Value | None]]:
        """Unroll a tape that is no training step. `weights` are the ids of the trained arrays among its sources."""
        graph = self._graph(tape)
        with compat.aside():
            results = graph.flatten(refs)
        for value, contents in graph.contents.items():
            if id(contents) in weights and value.source:
                value.source.role = "weight"
        Passes(graph, results).label()
        return graph, results


def _unroll_step(graph: Unrolling, computation: Computation) -> UnrolledStep:
    """Unroll the whole step, or the one update of its compiled loop that matters."""
    try:
        with compat.aside():
            results = graph.flatten(computation.refs)
            return UnrolledStep(computation, graph.sources, results)
    except UpdateEntered as entered:
        return entered.step


def _label(graph: Unrolling, step: UnrolledStep) -> Passes:
    """Give the step's inputs their roles, and its ops their phases."""
    _give_roles(step.inputs, step.computation.plan.roles)
    passes = Passes(graph, step.results)
    passes.label()
    return passes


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
