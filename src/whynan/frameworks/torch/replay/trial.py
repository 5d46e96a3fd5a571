"""Make a step's recorded calls again, with changed code and real autograd."""

from __future__ import annotations

import contextlib
import gc
import math
import os
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import torch

from whynan.analysis.graph import role_of
from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.sites import locations
from whynan.frameworks.torch.record.snapshot import Snapshot
from whynan.frameworks.torch.record.tape import Call, Made
from whynan.frameworks.torch.replay.failure import Failure
from whynan.frameworks.torch.replay.player import Player, Replay
from whynan.frameworks.torch.replay.sandbox import Sandbox
from whynan.frameworks.torch.replay.trace import ProgramTrace
from whynan.frameworks.torch.tensors import map_nested, tensors_in, to_numpy
from whynan.model.finding import Phase
from whynan.model.trace import Op, Role, Source, Tensor, Value
from whynan.model.trial import Changes, Formula, Outcome, Trial, TrialError, outcome_of

if TYPE_CHECKING:
    from whynan.model.trace import Array

_REFLECTED = frozenset(f"__r{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod", "matmul"))
_CASTS = ("to", "type", "type_as", "half")
_PACKED = (Made, torch.Tensor)


def prepare(trace: ProgramTrace, in_update: bool) -> Trial | None:
    if in_update and trace.failure and (update := trace.failure.update):
        return UpdateTrial(trace.failure, trace.ops, update.before)
    outputs_only = any(symptom.kind == "output" for symptom in trace.symptoms)
    return TorchTrial(trace.replay, "output" if outputs_only else "weight") if trace.replay else None


class UpdateTrial(Trial):
    """An optimizer's step is not on the tape. So the optimizer itself is called again, with its patched source."""

    backend = "torch"

    def __init__(self, failure: Failure, ops: list[Op], before: Snapshot | None) -> None:
        self._failure, self._before, self.calls, self.whole_calls = failure, before, [], ops

    def run(self, changes: Changes, keep: Collection[Value] = ()) -> Outcome:
        with _patched_functions(changes.files):
            return Outcome(results=outcome_of(self._failure.trace(), self._stand_in).results)

    def _stand_in(self, value: Value, tensor: Tensor) -> Array | None:
        """With no copy from before the update, a spoiled weight is 0. That would hide a term that grows with it."""
        if self._before or role_of(value) != "weight":
            return None
        weights = tensor.numpy()
        return weights + (weights == 0)


class TorchTrial(Trial):
    """`calls` has one op for each call on the tape, in the same position. Its values do not know their shapes."""

    backend = "torch"

    def __init__(self, replay: Replay, result_kind: str = "weight", weights: list[torch.Tensor] | None = None) -> None:
        self._replay, self._result_kind = replay, result_kind
        self._weights = replay.weights if weights is None else weights  # whose gradients are read
        self.values: dict[int, Value] = {}  # by the id of what the tape holds for a tensor
        self._buffers = {id(buffer) for tape in replay.tapes for model in tape.models() for buffer in model.buffers()}
        self.calls = [self._describe(call) for call in replay.calls]
        self.whole_calls = {op for op, call in zip(self.calls, replay.calls, strict=True) if call.kind & kinds.OPAQUE}
        self._errors: int | None = None  # of the calls that fail even without a change

    def _describe(self, call: Call) -> Op:
        name, inputs = kinds.name_of(call.func), []
        for argument in call.args:
            is_number = isinstance(argument, int | float)
            inputs += self._values_in(argument, call) or [float(argument) if is_number else math.nan]
        inputs = (inputs[::-1] if name in _REFLECTED else inputs) + self._values_in(call.kwargs, call)
        outputs = self._values_in(call.outputs, call)
        phase: Phase = "backward" if call.kind & kinds.BACKWARD else "forward"
        attrs = {"autocast": bool(call.autocast)}
        passed_on = {value: value.producer for value in outputs if value in inputs}  # as by `broadcast_tensors`
        op = Op(name.strip("_"), inputs, outputs, phase, *locations(call.site), attrs=attrs)
        for value, producer in passed_on.items():
            value.producer = producer
        return op

    def _values_in(self, packed: Any, call: Call) -> list[Any]:
        found = []

        def note(item: Any) -> None:
            if id(item) not in self.values:
                source = Source(_role(item, call, self._buffers)) if isinstance(item, torch.Tensor) else None
                self.values[id(item)] = Value((), "", source=source)
            found.append(self.values[id(item)])

        map_nested(packed, _PACKED, note)
        return found

    def run(self, changes: Changes, keep: Collection[Value] = ()) -> Outcome:
        outcome, replay = Outcome.of(changes), self._replay
        with _patched_functions(changes.files if self.whole_calls else {}), replay.playing(Sandbox()) as player:
            for number, shift in (changes.shifts or {}).items():
                weight = player.stand_in(self._weights[number])
                weight.add_(torch.as_tensor(shift).to(weight))  # the sandbox undoes it
            player.play(_Splice(self, player, changes, set(keep), outcome.kept).invoke)
            self._errors = len(player.errors) if self._errors is None else self._errors
            if len(player.errors) > self._errors:
                raise TrialError(str(player.errors[-1][1]))
            scalars = self._go_back(player)
            losses = {id(packed) for packed, _ in replay.tape.losses} or scalars
            gradients = {id(packed) for packed, _ in replay.tape.gradients}
            with compat.dispatch_modes_off():
                for packed in replay.wanted:
                    if (tensor := player.result(packed)) is not None:
                        kind = "gradient" if id(packed) in gradients else self._result_kind
                        outcome.add("loss" if id(packed) in losses else kind, to_numpy(tensor))
                for number, weight in enumerate(self._weights):
                    if (gradient := player.gradient(weight)) is not None:
                        outcome.add_gradient(number, to_numpy(gradient))
        return outcome

    def _go_back(self, player: Player) -> set[int]:
        """The program stopped short of its backward pass. A patch must bear one, so make it from each scalar."""
        ends = {id(packed): end for packed in self._replay.wanted if (end := player.result(packed)) is not None}
        losses = {key: end for key, end in ends.items() if end.numel() == 1 and end.grad_fn is not None}
        if losses and not any(call.kind & kinds.BACKWARD for call in self._replay.calls):
            torch.autograd.backward(list(losses.values()))
        return set(losses)


def _role(tensor: torch.Tensor, call: Call, buffers: set[int]) -> Role:
    if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad:
        return "weight"
    return "buffer" if call.module is not None and id(tensor) in buffers else "data"


class _Splice:
    """One pass over the calls, which puts the changes in as it goes."""

    def __init__(
        self, trial: TorchTrial, player: Player, changes: Changes, keep: set[Value], kept: dict[Value, Array]
    ) -> None:
        """A copy of each value in `keep` is put into `kept`."""
        self._trial, self._player, self._changes = trial, player, changes
        self._keep, self._kept = keep, kept
        self._pinned = {value for formula in changes.formulas() for value in formula.operands}
        self._held: dict[Value, torch.Tensor] = {}
        self._converted: dict[Value, torch.Tensor] = {}

    def invoke(self, position: int, call: Call, args: Any, kwargs: Any) -> Any:
        """Make one call with its changes. The arguments are resolved anew, since some of them are replaced."""
        op, changes = self._trial.calls[position], self._changes
        if op in changes.skipped:
            return None
        if op in changes.without_autocast:
            call = call._replace(autocast=())

        def evaluate(formula: Formula) -> Any:
            as_a_call = call._replace(func=formula.function, kind=0)
            return self._player.invoke(position, as_a_call, [self._held[value] for value in formula.operands], {})

        def argument(packed: Any) -> Any:
            value = self._trial.values[id(packed)]
            tensor = self._converted[value] if value in self._converted else self._player.resolve(packed)
            self._note(value, tensor)
            formula = changes.arguments.get(op, {}).get(value)
            return tensor if formula is None else evaluate(formula)

        args, kwargs = map_nested((call.args, call.kwargs or {}), _PACKED, argument)
        if op in changes.numbers:
            args, kwargs = _renumbered(args, kwargs, *changes.numbers[op])
        if op.name == "mul" and _is_loss_scaling(call):
            args = [args[0], 1.0]  # a scale that is too large is no fault of the code, and the scaler would lower it
        result = self._player.invoke(position, call, args, kwargs | changes.keywords.get(op, {}))
        if op.name in _CASTS and not op.outputs and op.operands and torch.is_tensor(result) and result is not args[0]:
            self._converted[op.operands[0]] = result  # it changed nothing at first, so the tape has no result for it
        if op.outputs and op.outputs[0] in changes.results and op.outputs[0].producer is op:
            self._note(op.outputs[0], result)
            result = evaluate(changes.results[op.outputs[0]])
        for value, tensor in zip(op.outputs, tensors_in(result), strict=False):
            self._note(value, tensor)
        return result

    def _note(self, value: Value, tensor: torch.Tensor) -> None:
        """Hold a tensor that a formula will read, and copy one that the caller asked to keep."""
        if value in self._pinned:
            self._held[value] = tensor
        if value in self._keep and (value not in self._kept or value in self._changes.results):
            with compat.dispatch_modes_off():
                self._kept[value] = to_numpy(tensor)


def _renumbered(args: Any, kwargs: Any, old: float, new: float) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments, with `new` for each plain number that equals `old`."""

    def swap(item: Any) -> Any:
        return new if isinstance(item, int | float) and item == old else item

    return [*map(swap, args)], {key: swap(item) for key, item in kwargs.items()}


def _is_loss_scaling(call: Call) -> bool:
    library = locations(call.site)[1]
    return library is not None and os.path.basename(library.file) == "grad_scaler.py" and library.function == "scale"


@contextlib.contextmanager
def _patched_functions(files: dict[str, str]) -> Iterator[None]:
    """Give the functions that a patch changes their new code for a while."""
    with contextlib.ExitStack() as undo:
        for path, text in files.items():
            for function, new in _changed_functions(path, text):
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = new
        yield


def _changed_functions(path: str, text: str) -> list[tuple[FunctionType, CodeType]]:
    """The live functions whose code differs in the new text of their file, each with its new code."""
    with open(path, "rb") as file:
        before = list(_code_objects(compile(file.read(), path, "exec", dont_inherit=True)))
    after = list(_code_objects(compile(text, path, "exec", dont_inherit=True)))
    changed = {
        (old.co_name, old.co_firstlineno): new
        for old, new in zip(before, after, strict=True)
        if (old.co_code, old.co_names, old.co_consts) != (new.co_code, new.co_names, new.co_consts)
    }
    return [
        (thing, changed[key])
        for thing in gc.get_objects()
        if type(thing) is FunctionType
        and (key := (thing.__code__.co_name, thing.__code__.co_firstlineno)) in changed
        and os.path.abspath(thing.__code__.co_filename) == path
    ]


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_objects(constant)
