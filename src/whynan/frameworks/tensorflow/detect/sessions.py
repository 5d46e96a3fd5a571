"""TensorFlow 1 sessions. The graph is never changed: whynan only fetches more from it."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.compat import Graph, Operation, Tensor
from whynan.frameworks.tensorflow.detect import evaluation
from whynan.frameworks.tensorflow.detect.crashes import Crashes
from whynan.frameworks.tensorflow.detect.evaluation import Result
from whynan.frameworks.tensorflow.detect.updates import Updates, Writes
from whynan.frameworks.tensorflow.record import checks, gradients, graphs, sites
from whynan.frameworks.tensorflow.record.checks import GraphChecks
from whynan.frameworks.tensorflow.record.recording import Record, Recording, SessionRun
from whynan.frameworks.tensorflow.record.variables import Variable
from whynan.model.trace import SymptomKind
from whynan.runtime.adapter import Adapter

_LOSS: SymptomKind = "loss"
_MAX_PLANS = 256
_GROUP_BYTES = 2**24
_ASSIGNS = ("Assign", "AssignVariableOp")


@dataclass
class _RunPlan:
    """For one set of fetches and feeds."""

    ops: list[Operation]  # with those that the extra fetches need
    checks: GraphChecks
    variables: dict[str, Variable]
    written: list[Variable]
    groups: list[tuple[list[Variable], Callable[[Any], list[Any]]]]  # the same, with a way to read several at once
    setters: dict[Variable, sites.OpSite | None]  # non-empty if it only initializes or restores; None for "the caller"
    extra: list[Tensor]
    names: list[str]  # of the fetches, then the extra ones
    batch: list[Tensor]  # fetched ahead and fed, so that it outlives an error
    rate_tensor: Tensor | None
    fixed_rate: float | None

    @property
    def writes_weights(self) -> bool:
        return any(variable.role == "weight" for variable in self.written)


def install(adapter: Adapter, updates: Updates, crashes: Crashes) -> None:
    watched: weakref.WeakKeyDictionary[Any, _WatchedSession] = weakref.WeakKeyDictionary()

    def do_run(original: Callable[..., Any], live: Any, handle: Any, *request: Any) -> Any:
        if handle is not None or updates.session.busy:
            return original(live, handle, *request)
        if live.sess_str:
            updates.session.warn("a Session with a remote target is not watched, as its variables are shared.")
            return original(live, handle, *request)
        if live not in watched:
            watched[live] = _WatchedSession(weakref.proxy(live), updates, crashes)
        return watched[live].run(functools.partial(original, live, None), *request)

    def make_callable(_: Any, live: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False) -> Any:
        """The real one goes round `Session.run`."""
        return lambda *values, **options: live.run(fetches, dict(zip(feed_list or (), values, strict=False)), **options)

    gradients.wrap(adapter, compat.SESSION_RUN, do_run)
    gradients.wrap(adapter, compat.SESSION_CALLABLE, make_callable)


class _WatchedSession:
    def __init__(self, live: Any, updates: Updates, crashes: Crashes) -> None:
        self._live = live
        self._updates, self._crashes = updates, crashes
        self._plans: dict[tuple[int, ...], _RunPlan | None] = {}
        self._variables: dict[str, Variable] = {}
        self._unapplied: Record | None = None  # it gave Python gradients that are not finite
        self._has_gradients = False  # a run computed them, and none has made an update since
        self._readers: dict[Variable, Tensor] = {}

    def run(self, original: Callable[..., Any], targets: Any, fetches: Any, feeds: Any, *options: Any) -> Any:
        """Make the program's run with the extra fetches, check it, and return the values that the program asked for."""
        guard = self._updates.session.guard
        plan = before = None
        with guard("preparing a Session.run"):
            plan = self._plan(targets, fetches, feeds)
            if plan and plan.checks.differentiates:
                self._updates.end_step()
            before = self._snapshot(plan) if plan else None
        if plan is None:
            return original(targets, fetches, feeds, *options)
        self._updates.steps.start()
        if before is None:
            return self._run_setting(plan, original, targets, fetches, feeds, *options)
        fetched: dict[str, Any] = {}
        recording = functools.partial(self._recording, plan, feeds, fetched, before)
        try:
            fed = feeds
            if plan.batch:
                batch = original([], plan.batch, feeds, None, None)
                fetched.update(zip((tensor.name for tensor in plan.batch), batch, strict=True))
                fed = feeds | dict(zip((tensor.ref() for tensor in plan.batch), batch, strict=True))
            values = original(targets, [*fetches, *plan.extra], fed, *options)
        except BaseException as error:
            if isinstance(error, tf.errors.InvalidArgumentError):
                with guard("keeping a step that raised"):
                    kept = recording()
                    kept.keep_variables()
                    self._crashes.op_raised(error, kept)
            for variable in plan.written:
                variable.value = None
            raise
        with guard("checking a Session.run"):
            fetched.update(zip(plan.names, values, strict=True))
            norms = self._measure(plan)
            self._review_results(plan, recording, fetched, values[: len(fetches)])
            self._review_writes(plan, Writes(recording, before, norms), feeds)
        return values[: len(fetches)]

    def _recording(
        self,
        plan: _RunPlan,
        feeds: Any,
        fetched: dict[str, Any],
        before: dict[Variable, Any],
        result: Result | None = None,
    ) -> Recording:
        """A recording of the run, with `result` as its only symptom if that is given.

        A run that applies gradients which came through Python is preceded by the one that computed them.
        """
        fed = {reference.deref().name: value for reference, value in feeds.items()}
        kept = {tensor.name: fetched.get(tensor.name) for tensor in plan.checks.unrepeatable}
        marked = {result.key: result.checked_as} if result else plan.checks.symptoms
        if self._updates.session.checker and not marked:  # an update by hand has no loss that is known as one
            marked = dict.fromkeys(plan.checks.smooth.values(), _LOSS)
        run = SessionRun(plan.ops[0].graph, plan.ops, fed, plan.variables, sites.here(), kept, marked)
        applies = plan.written and not plan.checks.differentiates
        return Recording([self._unapplied, run] if self._unapplied and applies else [run], dict(before))

    def _review_results(
        self, plan: _RunPlan, recording: Callable[..., Recording], fetched: dict[str, Any], values: list[Any]
    ) -> None:
        """Check the losses and gradients of a run that trains, or the results of one that does not."""
        checks, updates = plan.checks, self._updates
        if checks.differentiates and (plan.writes_weights or checks.trained):
            is_finite = plan.writes_weights or all(kernels.is_finite(value) for value in values if np.ndim(value))
            losses = [fetched[name] for name in checks.symptoms if name in fetched]
            updates.differentiated(losses, recording, is_finite=is_finite)
            if not is_finite:
                self._unapplied = recording().records[-1]
        elif not checks.learns:
            evaluation.review(updates.steps, evaluation.of_graph(checks, fetched, values), recording)

    def _review_writes(self, plan: _RunPlan, writes: Writes, feeds: Any) -> None:
        checks, updates, writes_weights = plan.checks, self._updates, plan.writes_weights
        writes.is_update = writes_weights and (checks.learns or self._has_gradients or not updates.has_seen_gradients)
        writes.checks, writes.uses_gradients = checks, checks.learns or writes_weights
        writes.batch_shapes = [np.shape(value)[:1] for value in feeds.values()]
        fed_rate = None if plan.rate_tensor is None else feeds.get(plan.rate_tensor.ref())
        writes.learning_rate = plan.fixed_rate if fed_rate is None else float(fed_rate)
        self._has_gradients = (self._has_gradients or checks.differentiates) and not writes.is_update
        if plan.written:
            updates.review(writes)
        if writes.is_update:
            self._unapplied = None

    def _measure(self, plan: _RunPlan) -> dict[Variable, float]:
        """The norm of each written variable.

        The old values are still held, so a large model's new ones are let go, and read again for the next run.
        """
        norms = {}
        for variables, read in plan.groups:
            for variable, value in zip(variables, read(self._live), strict=True):
                variable.value = value if len(plan.groups) == 1 else None
                if variable.floating:
                    norms[variable] = kernels.norm(value)
        return norms

    def _run_setting(self, plan: _RunPlan, original: Callable[..., Any], *request: Any) -> Any:
        """Make a run that initializes or restores variables, and note where each was set."""
        try:
            return original(*request)
        finally:
            for variable in plan.written:
                variable.value = variable.origin = None
                variable.set_at = plan.setters.get(variable) or sites.here()

    def _snapshot(self, plan: _RunPlan) -> dict[Variable, Any] | None:
        """The values that the run will replace. None for a run that is no step, such as one that initializes."""
        if plan.setters:
            return None
        for variables, read in plan.groups:
            if any(variable.value is None for variable in variables):
                try:
                    values = read(self._live)
                except tf.errors.OpError:
                    return None  # the program's own run will say which variable was not initialized
                for variable, value in zip(variables, values, strict=True):
                    variable.value = value
        return {variable: variable.value for variable in plan.written}

    def _plan(self, targets: list[Operation], fetches: list[Tensor], feeds: Any) -> _RunPlan | None:
        key = (*map(id, targets), 0, *map(id, fetches), 0, *(id(reference.deref()) for reference in feeds))
        if key not in self._plans:
            if len(self._plans) == _MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = None  # a plan that cannot be made is not tried again
            self._plans[key] = self._make_plan(targets, fetches, {reference.deref().name for reference in feeds})
        return self._plans[key]

    def _make_plan(self, targets: list[Operation], fetches: list[Tensor], fed: set[str]) -> _RunPlan | None:
        """Work out what to fetch and read for such a run. None if it touches no variable."""
        roots = [*targets, *(tensor.op for tensor in fetches)]
        ops, graph = graphs.needed(roots, fed), roots[0].graph
        if not any(op.type in graphs.VARIABLES for op in ops):
            return None
        found = checks.find(graph, ops)
        ops = _with_symptoms(found, ops, fed)
        self._updates.has_seen_gradients |= bool(found.trained)
        variables = {op.outputs[0].name: self._variable(op, found) for op in ops if op.type in graphs.VARIABLES}
        writers = _writers(ops, variables)
        written = list(dict.fromkeys(variable for _, variable in writers if variable in self._readers))
        weights = {name.partition(":")[0] for name, variable in variables.items() if variable.role == "weight"}
        found.smooth = evaluation.smooth_outputs(ops, fetches, weights)
        batch, extra = _extra_fetches(graph, found, fetches, fed)
        return _RunPlan(
            ops,
            found,
            variables,
            written,
            [(group, compat.session_reader([self._readers[v] for v in group])) for group in self._in_groups(written)],
            _setters(writers, fed),
            extra,
            [tensor.name for tensor in [*fetches, *extra]],
            batch,
            *_learning_rate(ops),
        )

    def _in_groups(self, variables: list[Variable]) -> list[list[Variable]]:
        readers = (self._readers[variable] for variable in variables)
        ends = itertools.accumulate((reader.shape.num_elements() or 0) * reader.dtype.size for reader in readers)
        groups = itertools.groupby(zip(variables, ends, strict=True), key=lambda pair: pair[1] // _GROUP_BYTES)
        return [[variable for variable, _ in group] for _, group in groups]

    def _variable(self, op: Operation, found: GraphChecks) -> Variable:
        handle = op.outputs[0]
        if handle.name not in self._variables:
            reader = _reader(handle)
            variable = self._variables[handle.name] = Variable(
                functools.partial(self._read, reader),
                functools.partial(self._write, handle),
                op.get_attr("dtype"),
                op.name,
            )
            if reader is not None:
                self._readers[variable] = reader
        variable = self._variables[handle.name]
        trainable = {other.name for other in op.graph.get_collection_ref("trainable_variables")}
        known = graphs.notes(op.graph).trained
        if handle.name in (known or trainable) and (known or found.differentiates or op.get_attr("shape").dim):
            variable.role = "weight"
        return variable

    def _read(self, reader: Tensor | None) -> Any:
        if reader is None:
            raise ValueError("the graph has no op that reads the variable")
        return compat.session_reader([reader])(self._live)[0]

    def _write(self, handle: Tensor, value: Any) -> None:
        """As `Variable.load` does it, by feeding the initializer."""
        assign = min((op for op in handle.consumers() if op.type in _ASSIGNS), key=compat.creation_order)
        self._live.run(assign, {assign.inputs[1]: value})


def _writers(ops: list[Operation], variables: dict[str, Variable]) -> list[tuple[Operation, Variable]]:
    """Each op that writes a variable, with that variable. What an optimizer's kernel writes is its state."""
    writers = [(op, variables[t.name]) for op in ops for t in graphs.writes(op) if t.name in variables]
    for op, variable in writers:
        if variable.role == "buffer" and "Apply" in op.type:
            variable.role = "state"
    return writers


def _extra_fetches(
    graph: Graph, found: GraphChecks, fetches: list[Tensor], fed: set[str]
) -> tuple[list[Tensor], list[Tensor]]:
    """What a check or a replay needs and the program does not fetch: before the run, and with it."""
    at_hand = fed | {fetch.name for fetch in fetches}
    ahead: list[Tensor] = []
    along: list[Tensor] = []
    for tensor in [*map(graph.get_tensor_by_name, found.symptoms), *found.unrepeatable]:
        if tensor.name not in at_hand:
            (ahead if found.may_raise and _is_batch(tensor.op, fetches) else along).append(tensor)
    return ahead, along


def _reader(handle: Tensor) -> Tensor | None:
    if compat.is_reference(handle):
        return handle
    for op in sorted(handle.consumers(), key=compat.creation_order):
        is_read = op.type == "ReadVariableOp" and graphs.is_plain(op.outputs[0])
        if is_read and not op.control_inputs and not compat.in_v1_control_flow(op):
            return op.outputs[0]
    return None


def _with_symptoms(found: GraphChecks, ops: list[Operation], fed: set[str]) -> list[Operation]:
    """Add the ops that the losses need. Drop a loss that would need another feed, or have an effect."""
    running = {op.name for op in ops}
    for name in list(found.symptoms):
        more = [op for op in graphs.needed([ops[0].graph.get_tensor_by_name(name).op], fed) if op.name not in running]
        if any(op.type == "Placeholder" or graphs.has_effect(op) for op in graphs.with_nested(more)):
            del found.symptoms[name]
        else:
            ops = graphs.needed([*ops, *more], fed)
    return ops


def _setters(writers: list[tuple[Operation, Variable]], fed: set[str]) -> dict[Variable, Any]:
    """Where each variable is set, if the run computes no new value from an old one."""
    if any(op.type not in _ASSIGNS for op, _ in writers):
        return {}
    setters = {}
    for op, variable in writers:
        feeding = graphs.needed([op.inputs[1].op], fed) if op.inputs[1].name not in fed else []
        initializes = op.name == f"{variable.name}/Assign"
        if not initializes and any(other.type in graphs.VARIABLES for other in feeding):
            return {}
        by_caller = not feeding or any(other.type.startswith("Restore") for other in feeding)
        setters[variable] = None if by_caller else graphs.site(op)
    return setters


def _is_batch(op: Operation, fetches: list[Tensor]) -> bool:
    takes = op.type.startswith(("IteratorGetNext", "QueueDequeue"))
    return takes and all(map(graphs.is_plain, op.outputs)) and not any(fetch.op is op for fetch in fetches)


def _learning_rate(ops: list[Operation]) -> tuple[Tensor | None, float | None]:
    """The tensor, and its value if it is a constant."""
    for op in ops:
        if "Apply" in op.type and (definition := compat.op_def(op.type)) is not None:
            for argument, tensor in zip(definition.input_arg, op.inputs, strict=False):
                if argument.name in ("lr", "alpha"):
                    return tensor, float(tf.get_static_value(tensor)) if tensor.op.type == "Const" else None
    return None, None
