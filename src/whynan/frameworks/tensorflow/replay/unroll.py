"""Plays a recording on the interpreter: calls are inlined, branches are taken and loops are unrolled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.compat import Graph, Operation
from whynan.frameworks.tensorflow.record import checks, graphs
from whynan.frameworks.tensorflow.record.recording import EagerCall, FunctionCall, Marks, Record, Recording, SessionRun
from whynan.frameworks.tensorflow.record.sites import OpSite
from whynan.frameworks.tensorflow.record.variables import Variable
from whynan.frameworks.tensorflow.replay import interpreter, streams
from whynan.frameworks.tensorflow.replay.dataflow import Dataflow
from whynan.frameworks.tensorflow.replay.interpreter import Interpreter
from whynan.frameworks.tensorflow.replay.nodes import Candidate, Missing, Slot
from whynan.model.trace import ReplayError, SymptomKind


class _FailedInLoop(Exception):
    """What follows the first failed update of a loop is of no interest."""


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Eager execution, even in a TensorFlow 1 program, of which no tape takes note."""
    with compat.eager_mode(), compat.stop_recording():
        yield


def computed(candidates: list[Candidate]) -> list[Candidate]:
    """Those that are not missing."""
    return [candidate for candidate in candidates if isinstance(candidate[1], Slot)]


class Unroller:
    """Plays the recording as it is made, which must be in eager mode. `may_read` lets it read a dataset again."""

    def __init__(
        self, recording: Recording, may_read: bool = False, folds_constants: bool = False, first_update: bool = False
    ) -> None:
        if not recording.complete:
            raise ReplayError("it has too many ops to record")
        self.recording, self._may_read = recording, may_read
        self._first_update = first_update  # of a loop is wanted, even if it is sound
        self.interpreter = Interpreter(recording.before, folds_constants)
        self.marked: list[Candidate] = []
        self.sound_losses: list[float] = []  # of the updates that a loop made before the one that failed
        self.reread = False  # a dataset was iterated again
        with contextlib.suppress(_FailedInLoop):
            for index, record in enumerate(recording.records):
                if index == recording.start:
                    self.marked.clear()
                    self.interpreter.checked.clear()
                self._play(record)
        self.candidates = self._candidates()
        self.fails = not all(kernels.is_finite(slot.tensor) for _, slot, _ in computed(self.candidates))

    def _candidates(self) -> list[Candidate]:
        """What may be the symptom of a failed step. Where it spoiled other state than weights, only that counts."""
        also = self.recording.also
        candidates = [] if also else list(self.marked)
        for variable, cell in self.interpreter.cells.items():
            if cell.written and (variable in also if also else variable.role == "weight"):
                candidates.append(("weight", cell.content, variable.name))
        return candidates + self.interpreter.checked if self.recording.crashed else candidates

    def _play(self, record: Record) -> None:
        if isinstance(record, SessionRun):
            self._session_run(record)
        elif isinstance(record, FunctionCall):
            self._function_call(record)
        elif isinstance(record, Marks):
            self.marked += [(record.kind, self._eager(item), name) for item, name in record.tensors]
        else:
            self._eager_call(record)

    def _eager(self, item: Any, name: str | None = None, *, literal: bool = False) -> Any:
        if isinstance(item, Variable):
            return self.interpreter.cell(item)
        known = self.interpreter.eager
        if isinstance(item, int):
            return known.get(item, Missing("the step began before the recording did"))
        key = compat.identity(item)
        if key not in known or isinstance(known[key], Missing):
            known[key] = interpreter.outside(item, name, literal=literal)
        return known[key]

    def _eager_call(self, call: EagerCall) -> None:
        attrs = kernels.normal_attrs(call.type, zip(call.attrs[::2], call.attrs[1::2], strict=True))
        inputs = [self._eager(item) for item in call.inputs]
        outputs = self.interpreter.apply(call.type, attrs, inputs, len(call.outputs), call.site, kept=call.kept)
        self.interpreter.eager.update(zip(call.outputs, outputs, strict=True))

    def _function_call(self, call: FunctionCall) -> None:
        passed = len(call.inputs) - len(call.graph.captures)
        args = [
            self._eager(item, placeholder.op.name if index < passed else None, literal=index >= passed)
            for index, (item, placeholder) in enumerate(zip(call.inputs, call.graph.inputs, strict=False))
        ]
        outputs = self.call(call.graph, args, call.site, call.kept, call.symptoms)
        self.interpreter.eager.update(zip(call.outputs, outputs, strict=False))

    def _session_run(self, run: SessionRun) -> None:
        values: dict[str, Any] = {name: self.interpreter.cell(variable) for name, variable in run.variables.items()}
        values |= {name: interpreter.outside(value, name.removesuffix(":0")) for name, value in run.feeds.items()}
        self._run(run.ops, values, run.site, run.kept)
        self._mark(run.graph, values, run.symptoms)

    def call(
        self,
        graph: Graph | None,
        args: Sequence[Any],
        caller: OpSite,
        kept: Mapping[str, Any] | None = None,
        symptoms: Mapping[str, SymptomKind] | None = None,
    ) -> list[Any]:
        if graph is None:
            return []
        values = {placeholder.name: item for placeholder, item in zip(graph.inputs, args, strict=False)}
        self._run(graphs.needed(graph.get_operations()), values, caller, kept or {})
        self._mark(graph, values, symptoms or {})
        return [values[tensor.name] for tensor in graph.outputs]

    def _mark(self, graph: Graph, values: dict[str, Any], symptoms: Mapping[str, SymptomKind]) -> None:
        notes = graphs.notes(graph)
        kinds: dict[str, SymptomKind] = {**symptoms, **dict.fromkeys(notes.losses, "loss")}
        if not notes.seen_built and "loss" not in kinds.values():
            kinds |= dict.fromkeys(checks.likely_loss(graph), "loss")
        kinds |= dict.fromkeys(notes.gradients, "gradient")
        self.marked += [
            (kind, interpreter.content(values[name]), notes.gradients.get(name))
            for name, kind in kinds.items()
            if name in values
        ]

    def _run(self, ops: list[Operation], values: dict[str, Any], caller: OpSite, kept: Mapping[str, Any]) -> None:
        def evaluate(op: Operation, inputs: list[Any]) -> list[Any]:
            outputs = self._evaluate(op, inputs, graphs.site(op).within(caller), kept)
            lost = Missing(f"the function that `{op.name}` runs is not at hand")
            return [*outputs, *[lost] * len(op.outputs)][: len(op.outputs)]

        if any(op.type in ("Switch", "RefSwitch") for op in ops):
            Dataflow(ops, values, evaluate, self.interpreter).run()
            return
        for op in ops:
            if not op.outputs or any(tensor.name not in values for tensor in op.outputs):
                outputs = evaluate(op, [values[tensor.name] for tensor in op.inputs])
                for tensor, item in zip(op.outputs, outputs, strict=True):
                    values.setdefault(tensor.name, item)

    def _evaluate(self, op: Operation, inputs: list[Any], site: OpSite, kept: Mapping[str, Any]) -> list[Any]:
        if op.type == "Const":
            slot = interpreter.outside(tf.make_ndarray(op.get_attr("value")), literal=True)
            if slot.source and slot.source.role == "constant":
                slot.source.location = site.location
            return [slot]
        if op.type in graphs.CALLS:
            return self.call(graphs.called(op, "f"), inputs, site)
        if op.type in graphs.BRANCHES:
            return self._branch(op, inputs, site)
        if op.type in ("While", "StatelessWhile"):
            return self._loop(op, inputs, site)
        if op.type in streams.OPS:
            self.reread = True
            outputs = streams.apply(op, inputs, lambda graph, args: self._iterate(graph, args, site), self._may_read)
            return self._give_up(op, inputs, outputs) if isinstance(outputs, Missing) else outputs
        if compat.op_def(op.type) is None:
            return self.call(compat.called_graph(op, op.type), inputs, site)
        real = [kept.get(tensor.name) for tensor in op.outputs]
        was_kept = any(value is not None for value in real)
        attrs = kernels.attrs_of(op)
        return self.interpreter.apply(op.type, attrs, inputs, len(op.outputs), site, op, real if was_kept else None)

    def _branch(self, op: Operation, inputs: list[Any], site: OpSite) -> list[Any]:
        choice = interpreter.content(inputs[0])
        if not isinstance(choice, Slot):
            return self._give_up(op, inputs, choice)
        if op.type.endswith("If"):
            graph = graphs.called(op, "then_branch" if choice.tensor.numpy().all() else "else_branch")
        else:
            index, branches = int(choice.tensor), op.get_attr("branches")
            graph = compat.called_graph(op, branches[index if 0 <= index < len(branches) else -1].name)
        return self.call(graph, inputs[1:], site)

    def _loop(self, op: Operation, state: list[Any], site: OpSite) -> list[Any]:
        condition, body = graphs.called(op, "cond"), graphs.called(op, "body")
        if condition is None or body is None:
            return []
        outer, self.interpreter.iteration = self.interpreter.iteration, 0
        try:
            while True:
                going = self.call(condition, state, site)[0]
                if not isinstance(going, Slot):
                    return self._give_up(op, state, going)
                if not going.tensor.numpy().all():
                    return state
                state = self._iterate(body, state, site)[: len(state)]
                self.interpreter.iteration += 1
        finally:
            self.interpreter.iteration = outer

    def _iterate(self, body: Graph, args: Sequence[Any], site: OpSite) -> list[Any]:
        """Run a loop's body. If that is a whole training step, it is either the failed one or forgotten."""
        nodes, marks = len(self.interpreter.nodes), len(self.marked)
        results = self.call(body, args, site)
        losses = [item for kind, item, _ in self.marked[marks:] if kind == "loss"]
        weights = [c.content for c in self.interpreter.cells.values() if c.written and c.variable.role == "weight"]
        if losses and weights:
            is_sound = all(isinstance(item, Slot) and kernels.is_finite(item.tensor) for item in losses + weights)
            if self._first_update or not is_sound:
                raise _FailedInLoop
            self.sound_losses.append(kernels.mean(losses[0].tensor))
            self.interpreter.forget_from(nodes)
            del self.marked[marks:]
        return results

    def _give_up(self, op: Operation, inputs: list[Any], lost: Missing) -> list[Any]:
        written = {tensor.name for tensor in compat.written_inputs(op)}
        for tensor, item in zip(op.inputs, inputs, strict=True):
            if tensor.name in written and hasattr(item, "written"):
                item.content, item.written = lost, True
        return [lost] * len(op.outputs)
