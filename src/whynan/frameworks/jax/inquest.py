"""Build the trace of a stretch that went wrong."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from whynan.finding import Finding
from whynan.frameworks.jax import arrays, private
from whynan.frameworks.jax.evaluation import evaluation_symptoms, label_outside_training
from whynan.frameworks.jax.frames import Place
from whynan.frameworks.jax.graph import Slot
from whynan.frameworks.jax.origins import Origin, Origins
from whynan.frameworks.jax.outcome import Outcome
from whynan.frameworks.jax.passes import Passes, upstream
from whynan.frameworks.jax.replay import JaxTrace
from whynan.frameworks.jax.tape import Ref, Tape
from whynan.frameworks.jax.unroll import FailedUpdate, Unrolling
from whynan.session import Session
from whynan.trace import ReplayError, Role, Symptom, SymptomKind, Value


class Inquest:
    """Each method runs the tape once to flatten it, and raises `ReplayError` if that cannot be done."""

    def __init__(self, session: Session, origins: Origins, count_update: Callable[[Outcome], None]) -> None:
        self._session = session
        self._origins = origins
        self._count_update = count_update

    def of_step(self, outcome: Outcome) -> JaxTrace:
        """Its symptoms are empty if the loss, the gradients and the weights turn out to be sound."""
        graph, tape, notes = Unrolling(self._count_update), outcome.tape, []
        with private.aside():
            try:
                graph.add_tape(tape)
                inputs, results = graph.sources, [graph.result(ref) for ref in outcome.refs]
            except FailedUpdate as failed:
                outcome, inputs, results, notes = failed.outcome, failed.inputs, failed.results, [failed.note]
        plan = outcome.plan
        _give_roles(inputs, plan.roles)
        passes = Passes(graph, filter(None, results))
        passes.label()
        names = {value.shape: name for value, name in zip(_pick(results, plan.weights), plan.names, strict=False)}
        shapes = Counter(value.shape for value in _pick(results, plan.weights))
        symptoms = [Symptom("loss", value) for value in passes.losses]
        if not (plan.may_overflow and plan.weights):
            symptoms += [
                Symptom("gradient", v, names[v.shape] if shapes[v.shape] == 1 else None) for v in passes.gradients
            ]
        elif outcome.failed("weight"):
            symptoms += [Symptom("gradient", value) for value in passes.gradients]
        for index, name in zip(plan.weights, plan.names, strict=True):
            value = results[index]
            if value is not None and (index in outcome.bad or value not in graph.spoiled):
                symptoms.append(Symptom("weight", value, name))
        if not plan.weights:
            symptoms += [Symptom("gradient", value) for value in _pick(results, outcome.failed("gradient", "state"))]
        if not outcome.failed("loss", "weight", "gradient", "state") and graph.spoiled.isdisjoint(passes.losses):
            symptoms = []
        return self._trace(graph, tape, symptoms, notes)

    def of_evaluation(self, outcome: Outcome, weights: frozenset[int], suspects: Sequence[int]) -> JaxTrace:
        graph, results = self._unroll(outcome.tape, outcome.refs, weights)
        _give_roles(graph.sources, outcome.plan.roles)
        trained = _pick(results, outcome.plan.weights) or _pick([slot.value for slot in graph.sources], weights)
        label_outside_training(graph, trained, preparing=False)
        return self._trace(graph, outcome.tape, evaluation_symptoms(graph, trained, _pick(results, suspects)))

    def of_results(
        self, tape: Tape, refs: Sequence[Ref], kind: SymptomKind, weights: frozenset[int], preparing: bool = False
    ) -> JaxTrace:
        graph, results = self._unroll(tape, refs, weights)
        if not tape.has_gradient and preparing:
            label_outside_training(graph, _pick([slot.value for slot in graph.sources], weights), preparing)
        return self._trace(graph, tape, [Symptom(kind, value) for value in results if value is not None])

    def _unroll(self, tape: Tape, refs: Sequence[Ref], weights: frozenset[int]) -> tuple[Unrolling, list[Value | None]]:
        graph = Unrolling(None)
        with private.aside():
            graph.add_tape(tape)
            results = [graph.result(ref) for ref in refs]
        _give_roles(graph.sources, dict.fromkeys(weights, "weight"))
        Passes(graph, filter(None, results)).label()
        return graph, results

    def _trace(self, graph: Unrolling, tape: Tape, symptoms: list[Symptom], notes: Sequence[str] = ()) -> JaxTrace:
        needed = set(upstream(symptom.value for symptom in symptoms))
        for value in needed & graph.spoiled & graph.arrays.keys():
            self._explain_source(value, graph.contents[value], graph.arrays[value])
        nodes = [node for node in graph.nodes if node.place.derivatives or not needed.isdisjoint(node.outputs)]
        kept = set(upstream(value for node in nodes for value in node.outputs)) | needed
        nodes = [node for node in graph.nodes if not kept.isdisjoint(node.outputs)]
        return JaxTrace(
            framework=place_of(tape).framework,
            step=self._session.steps,
            ops=[*nodes],
            symptoms=symptoms,
            batch_size=_batch_size(graph),
            notes=[*notes],
            nodes=nodes,
            sources={value: array for value, array in graph.arrays.items() if value in kept},
            tape=tape,
        )

    def _explain_source(self, value: Value, contents: Any, array: Any) -> None:
        source, origin = value.source, self._origins.of(contents)
        assert source is not None
        if origin is not None and origin.finding is None and not origin.is_deliberate:
            with contextlib.suppress(ReplayError):
                self._diagnose(origin, preparing=source.role == "data")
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
        trace = self.of_results(origin.tape, [origin.ref], "weight", origin.weights, preparing)
        trace.step = origin.step
        literals = (operand for op in trace.ops for operand in op.inputs if isinstance(operand, float))
        origin.is_deliberate = not origin.has_nan and (not trace.symptoms or any(map(math.isinf, literals)))
        if not origin.is_deliberate:
            seen = Finding("unknown", "", step=origin.step, location=place_of(origin.tape, origin.ref.call).location)
            origin.finding = self._session.examine(lambda: trace, seen, with_fixes=False).finding


def place_of(tape: Tape, call: int | None = None) -> Place:
    """Where the program made a call: by default its last to a function of its own."""
    if call is None:
        call = next((number for number in reversed(range(len(tape.calls))) if tape.calls[number].is_users), 0)
    return Place().enter(tape.calls[call].source)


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
            for value in node.operands:
                from_outside = value.source.role == "data" if value.source else value.producer.name == "index"  # type: ignore[union-attr]
                if from_outside and value.shape and value.shape[0] > 2:
                    lengths[value.shape[0]] += 1
    return max(lengths, key=lengths.__getitem__, default=None)
