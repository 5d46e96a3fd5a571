"""Makes each call of a `tf.function`, records it, and has what it returned and wrote checked."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from whynan.frameworks.keras import compat as keras_compat
from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.compat import Graph, Tensor
from whynan.frameworks.tensorflow.detect import evaluation, functions
from whynan.frameworks.tensorflow.detect.eager import Recorder
from whynan.frameworks.tensorflow.detect.evaluation import Result
from whynan.frameworks.tensorflow.detect.functions import FunctionPlan
from whynan.frameworks.tensorflow.detect.updates import Writes
from whynan.frameworks.tensorflow.record import gradients, graphs, sites
from whynan.frameworks.tensorflow.record.recording import FunctionCall, Recording
from whynan.frameworks.tensorflow.record.variables import Variable


def call(recorder: Recorder, original: Callable[..., Any], function: Any, args: Sequence[Tensor]) -> Any:
    """Call the function, or the copy of it that also returns what is checked, and give its own results."""
    session = recorder.session
    prepared = None
    with session.guard("preparing a tf.function"):
        prepared = _Call(recorder, function, args)
    if prepared is None:
        return original(function, *args)
    plan = prepared.plan
    if prepared.variables:
        recorder.steps.start()
    try:
        if plan.copy is None:
            results = original(function, *args) or []
        else:
            results = compat.call_in_place_of(function, plan.copy, args, prepared.count)
    except BaseException as error:
        with session.guard("keeping a step that raised"):
            prepared.raised(error)
        raise
    with session.guard("checking a tf.function"):
        prepared.returned(results)
    return results[: plan.outputs] or None


class _Call:
    """One call. It is made before the function runs, and keeps the values that the function will replace."""

    def __init__(self, recorder: Recorder, function: Any, args: Sequence[Tensor]) -> None:
        self._recorder, self._graph, self._args = recorder, function.graph, args
        self.plan = plan = _plan(recorder, function, args)
        self.variables = {i: variable for i in plan.resources if (variable := recorder.variables.behind(args[i]))}
        for index in plan.trained:
            self.variables[index].role = "weight"
        self._written: list[Variable] = [self.variables[index] for index in plan.written]
        self._writes_weights = any(variable.role == "weight" for variable in self._written)
        self._in_tape = compat.tape_is_recording() or sites.current.backward
        if not self._in_tape and plan.checks.differentiates:
            recorder.begin_step()
        elif not self._in_tape and self.variables and not plan.written:
            recorder.settle()
        self._floating = [variable for variable in self._written if variable.floating]
        self._returned = 0 if plan.is_repeatable else len(self._written)
        self.count = plan.outputs + self._returned + len(plan.extra) + bool(self._floating)
        run = functools.partial(compat.call_by_name, plan.copy or b"", self.count)
        self._is_in_journal = plan.is_repeatable and recorder.earlier.begin(run, args, self.variables, self._written)
        self._before = {variable: variable.peek() for variable in self._written}
        for index in plan.stored:
            self.variables[index].value = None

    def _record(self, outputs: Sequence[Tensor], kept: dict[str, Any], symptoms: Any) -> None:
        window, variables = self._recorder.window, self.variables
        plain = iter(window.inputs(arg for index, arg in enumerate(self._args) if index not in variables))
        args = [variables.get(index) or next(plain) for index in range(len(self._args))]
        site = sites.here(preparing=not (self._in_tape or variables or self._recorder.has_gradients))
        window.add(FunctionCall(self._graph, args, window.outputs(outputs), site, kept, symptoms, self.plan.compiled))
        for variable, before in self._before.items():
            window.wrote(variable, before)

    def raised(self, error: BaseException) -> None:
        if isinstance(error, tf.errors.InvalidArgumentError):
            self._record((), {}, self.plan.checks.symptoms)
            self._recorder.crashes.op_raised(error, self._recorder.window.recording())
        for variable in self._written:
            variable.value = None

    def returned(self, results: Sequence[Tensor]) -> None:
        plan, recorder = self.plan, self._recorder
        outputs, added = results[: plan.outputs], results[plan.outputs :]
        for index, variable in enumerate(self._written):
            variable.value = added[index] if plan.copy and self._returned else None
        norms = self._norms(added)
        if self._is_in_journal:
            recorder.earlier.returned(norms)
        elif plan.is_repeatable:
            for variable in self._written:
                variable.peek()  # an eager write is only heard of once it has been made
        kept = dict(zip(plan.extra, added[self._returned :], strict=False))
        checks = plan.checks
        symptoms = checks.symptoms if checks.differentiates and not self._in_tape else {}
        self._record(outputs, {name: value for name, value in kept.items() if name not in checks.symptoms}, symptoms)
        if checks.differentiates and not self._in_tape:
            self._differentiated([kept[name] for name in symptoms if name in kept], outputs)
        elif not checks.learns and not self._in_tape:
            evaluation.review(recorder.steps, evaluation.of_graph(checks, kept, outputs), self._recording_of)
        if self._written:
            self._review_writes(norms, kept, outputs)
        else:
            recorder.failed.follow(self._args, outputs)
        if recorder.window.is_long:
            recorder.trim(self._in_tape)

    def _differentiated(self, losses: list[Tensor], outputs: Sequence[Tensor]) -> None:
        checks, recorder = self.plan.checks, self._recorder
        recorder.has_gradients = True
        if not (self._writes_weights or checks.trained):
            return  # a sampler, or a saliency map
        returned = () if self._writes_weights else (t for t in outputs if graphs.is_plain(t) and compat.shape(t))
        is_finite = all(map(kernels.is_finite, returned))
        if recorder.updates.differentiated(losses, recorder.window.recording, is_finite=is_finite):
            recorder.failed.include(outputs)

    def _review_writes(self, norms: dict[Variable, float], kept: dict[str, Tensor], outputs: Sequence[Tensor]) -> None:
        checks, recorder = self.plan.checks, self._recorder
        learns = checks.learns or (recorder.has_gradients and self._writes_weights)
        if not learns and not self.plan.moves and self._writes_weights:
            for variable in self._written:
                variable.set_at, variable.origin = sites.here(), None
            return
        writes = Writes(recorder.window.recording, self._before, norms)
        writes.is_update = self._writes_weights and (learns or not recorder.updates.has_seen_gradients)
        writes.batch_shapes = [compat.shape(arg)[:1] for i, arg in enumerate(self._args) if i not in self.variables]
        writes.checks = checks
        writes.learning_rate = recorder.variables.learning_rate(checks.optimizer)
        if checks.trains_in_loop:
            writes.repeats = self._repeats(kept)
        has_failed = recorder.failed.follow(self._args, outputs)
        writes.uses_gradients = checks.differentiates or has_failed
        recorder.review_call(writes, outputs, has_failed)

    def _repeats(self, kept: dict[str, Tensor]) -> int:
        checks = self.plan.checks
        counter = self._recorder.variables.of(keras_compat.iterations(checks.optimizer))
        if counter and self._before.get(counter) is not None:
            return int(compat.view(counter.current()) - kernels.as_array(self._before[counter]))
        return int(compat.view(kept[checks.step_counter])) if checks.step_counter in kept else 1

    def _norms(self, added: Sequence[Tensor]) -> dict[Variable, float]:
        """A sum of squares can overflow on finite values, so one that is not finite is measured again."""
        halves = compat.view(added[-1]).tolist() if self.plan.copy and self._floating else itertools.repeat(math.inf)
        pairs = zip(self._floating, halves, strict=False)
        return {variable: (2 * half) ** 0.5 if half < math.inf else variable.norm() for variable, half in pairs}

    def _recording_of(self, result: Result) -> Recording:
        recording = self._recorder.window.recording()
        *earlier, last = recording.records
        assert isinstance(last, FunctionCall)
        records = [*earlier, last._replace(symptoms={result.key: result.checked_as})]
        return replace(recording, records=records, start=len(earlier))


def _plan(recorder: Recorder, function: Any, args: Sequence[Tensor]) -> FunctionPlan:
    """The function's plan. It lives with the graph, but each new `watch` block must be told of the variables again."""
    plans, variables = graphs.notes(function.graph).plans, recorder.variables
    if function.name in variables.introduced:
        return plans[function.name]
    known = compat.graph_variables(function.graph)
    owners = {index: known.get(compat.identity(arg)) for index, arg in enumerate(args) if arg.dtype == tf.resource}
    records = {}
    for index, owner in owners.items():
        if variable := variables.behind(args[index], getattr(owner, "dtype", None)):
            records[index] = variable
    if function.name not in plans:
        plans[function.name] = functions.plan(function, args, records)
    plan, graph = plans[function.name], function.graph
    weights = _assign_roles(recorder, plan, graph, records, owners)
    if not plan.checks.symptoms:
        plan.checks.smooth = evaluation.smooth_outputs(graph.get_operations(), graph.outputs[: plan.outputs], weights)
    variables.introduced.add(function.name)
    return plan


def _assign_roles(
    recorder: Recorder, plan: FunctionPlan, graph: Graph, records: dict[int, Variable], owners: dict[int, Any]
) -> set[str]:
    """Give each variable its name and role. Returns the placeholders of those that are or may be weights.

    Both mappings are by position: whynan's record of a variable, and the program's own object if that is known.
    """
    recorder.updates.has_seen_gradients |= bool(plan.checks.trained)
    optimizers = filter(None, (optimizer() for optimizer in plan.checks.optimizers))
    states = {recorder.variables.of(slot) for optimizer in optimizers for slot in optimizer.variables}
    weights = set()
    for index, variable in records.items():
        placeholder, owner, trainable = graph.inputs[index], owners[index], False
        if owner is not None:
            variable.name = variable.name or gradients.name_of(owner)
            trainable = owner.trainable and bool(owner.shape.rank or plan.checks.differentiates)
        if index in plan.trained:
            variable.role = "weight"
        elif variable in states:
            variable.role = "state"
        elif trainable and not recorder.updates.has_seen_gradients:
            variable.role = "weight"
        elif variable.role == "buffer" and any("Apply" in op.type for op in placeholder.consumers()):
            variable.role = "state"
        if variable.role == "weight" or trainable:
            weights.add(placeholder.op.name)
    return weights
