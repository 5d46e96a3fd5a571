"""Run a flat graph of pure ops with changed code."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from whynan.analysis.graph import role_of
from whynan.analysis.graph_trace import GraphTrace, reachable
from whynan.model.trace import Op, Value
from whynan.model.trial import Changes, Formula, Outcome, Trial, TrialError


class GraphTrial(Trial):
    """The trial of a `GraphTrace`, which gives it the tensors and says what each op reads.

    The recorded backward pass belongs to the old code. So only the way to the loss is run, and the framework
    differentiates it anew. A change to the update needs no new gradient, and runs with all the recorded ops.
    """

    def __init__(self, trace: GraphTrace, in_update: bool) -> None:
        self.trace = trace
        self._symptoms = trace.symptoms
        self._ops = trace.ops
        self._differentiates = not in_update and any(op.phase == "backward" for op in trace.ops)
        if self._differentiates:
            self._symptoms = [symptom for symptom in trace.symptoms if symptom.kind == "loss"]
            behind = reachable((symptom.value for symptom in self._symptoms), self._made_from)
            needed = {value.producer for value in behind if not self.is_weight(value)}
            self._ops = [op for op in trace.ops if op in needed]
        self.calls = [op for op in self._ops if op.phase != "backward"]

    def unobserved(self) -> AbstractContextManager[Any]:
        """Return the context in which the ops run. It must let `differentiate` see them."""
        return self.trace.unobserved()

    def is_weight(self, value: Value) -> bool:
        return role_of(value) == "weight"

    def source(self, value: Value) -> Any:
        """The tensor of a weight, or of a value that no op makes."""
        return self.trace.sources[value]

    @abstractmethod
    def compute(self, op: Op, given: dict[Value, Any], changes: Changes) -> list[Any]:
        """The op's outputs, with the changes to its numbers and keywords."""

    def differentiate(self, function: Callable[..., Any], weights: list[Any]) -> tuple[Any, Any, list[Any]]:
        """`function` gives the losses and other tensors from the weights. Returns both, and each gradient."""
        raise TrialError("this framework computes no gradients")

    def run(self, changes: Changes, keep: Collection[Value] = ()) -> Outcome:
        with self.unobserved():
            return self._run(changes, list(keep))

    def _run(self, changes: Changes, keep: list[Value]) -> Outcome:
        outcome = Outcome.of(changes)
        read = dict.fromkeys(value for op in self._ops for value in self.trace.reads(op))
        made = {value for op in self._ops for value in op.outputs}
        weights = [v for v in read if v not in made and self.is_weight(v) and "float" in v.dtype]

        def forward(tensors: list[Any]) -> tuple[list[Any], list[Any]]:
            held = self._execute(dict(zip(weights, tensors, strict=True)), changes, keep)
            return [held[symptom.value] for symptom in self._symptoms], [held[value] for value in keep]

        start = [self.source(weight) for weight in weights]
        for number, shift in (changes.shifts or {}).items():
            start[number] = start[number] + shift
        if not self._differentiates:
            (ends, kept), gradients = forward(start), list[Any]()
        elif weights:
            ends, kept, gradients = self.differentiate(forward, start)
        else:
            raise TrialError("the loss or the weights are not known")
        for symptom, tensor in zip(self._symptoms, ends, strict=True):
            outcome.add(symptom.kind, self.trace.numpy(tensor))
        for number, gradient in enumerate(gradients):
            if gradient is not None:
                outcome.add_gradient(number, self.trace.numpy(gradient))
        outcome.kept = {value: self.trace.numpy(tensor) for value, tensor in zip(keep, kept, strict=True)}
        return outcome

    def _execute(self, held: dict[Value, Any], changes: Changes, keep: list[Value]) -> dict[Value, Any]:
        ends = [*keep, *(symptom.value for symptom in self._symptoms)]
        pinned = {*ends, *(value for formula in changes.formulas() for value in formula.operands)}
        last_reader = {value: op for op in self._ops for value in self.trace.reads(op)}

        def read(value: Value) -> Any:
            return held[value] if value in held else self.source(value)

        def evaluate(formula: Formula, old: Any) -> Any:
            new = formula.function(*map(read, formula.operands))
            if (tuple(np.shape(new)), getattr(new, "dtype", None)) != (tuple(np.shape(old)), old.dtype):
                raise TrialError("the new expression has another shape or dtype")
            return new

        for op in self._ops:
            given = {value: read(value) for value in self.trace.reads(op)}
            given |= {value: evaluate(new, given[value]) for value, new in changes.arguments.get(op, {}).items()}
            for value, tensor in zip(op.outputs, self.compute(op, given, changes), strict=True):
                held[value] = tensor
                if value in changes.results:
                    held[value] = evaluate(changes.results[value], tensor)
            for value in given:
                if last_reader[value] is op and value not in pinned:
                    held.pop(value, None)
        return {value: read(value) for value in ends}

    def _made_from(self, value: Value) -> list[Value]:
        """What a value is computed from. A weight is a start, even where the step holds the ops that made it."""
        return [] if value.producer is None or self.is_weight(value) else self.trace.reads(value.producer)
