"""Which values of a replay must be finite, among the many that may be NaN without harm."""

from __future__ import annotations

import math
from collections.abc import Iterable

from whynan.frameworks.jax.dataflow.passes import Passes, is_outside_derivatives, keeps_floats
from whynan.frameworks.jax.record.computation import Computation
from whynan.frameworks.jax.replay.unroll import Unrolling
from whynan.model.trace import Symptom, Value


def step_symptoms(
    graph: Unrolling, passes: Passes, computation: Computation, results: list[Value | None], dropped: bool
) -> list[Symptom]:
    """The losses, gradients and new state of a step, or nothing if it turns out to be sound.

    The gradients count if they were `dropped` or spoiled something. Under a loss scale they may otherwise overflow.
    """
    plan, gradients = computation.plan, passes.gradients
    if not computation.has_symptom and graph.non_finite.isdisjoint([*passes.losses, *(gradients if dropped else ())]):
        return []
    symptoms = [Symptom("loss", value) for value in passes.losses]
    if dropped or computation.spoiled or not plan.may_overflow:
        if graph.non_finite.isdisjoint(gradients):
            gradients = [value for index in computation.unapplied if (value := results[index])]
        symptoms += [Symptom("gradient", value, plan.name_of(value.shape)) for value in dict.fromkeys(gradients)]
    return symptoms + _new_state(graph, computation, results)


def _new_state(graph: Unrolling, computation: Computation, results: list[Value | None]) -> list[Symptom]:
    """The new weights, but for those that are trained at -inf. Other state counts only if they are all sound."""
    plan, symptoms = computation.plan, []
    for index, name in zip(plan.weights, plan.names, strict=True):
        if (value := results[index]) and (index in computation.bad or value not in graph.non_finite):
            symptoms.append(Symptom("weight", value, name))
    for index in () if computation.failed("weight") else computation.spoiled:
        if value := results[index]:
            symptoms.append(Symptom("weight", value, subject=plan.lasting[index]))
    return symptoms


def evaluation_symptoms(graph: Unrolling, weights: Iterable[Value], suspects: Iterable[Value]) -> list[Symptom]:
    """The suspects that come from the model, through floats alone and not only from its weights.

    That leaves out a metric that is NaN for an absent class, since it is computed from counts.
    """
    from_model = set(graph.downstream(weights, keeps_floats)) & _from_data(graph)
    return [
        Symptom("loss", value, subject="the result") if math.prod(value.shape) == 1 else Symptom("output", value)
        for value in suspects
        if value in from_model and value in graph.non_finite
    ]


def label_outside_training(graph: Unrolling, weights: list[Value], preparing: bool) -> None:
    """Set the phases of the ops that no derivative covers. `preparing` says that ops without weights prepare data."""
    from_data = _from_data(graph)
    from_weights = set(graph.downstream(weights, is_outside_derivatives)) - set(weights)
    for node in graph.nodes:
        if not from_weights.isdisjoint(node.outputs):
            node.phase = "forward" if node.outputs[0] in from_data else "update"
        elif preparing:
            node.phase = "input"


def _from_data(graph: Unrolling) -> set[Value]:
    data = [value for value in graph.arrays if value.shape and value.source and value.source.role == "data"]
    return set(graph.downstream(data, is_outside_derivatives))
