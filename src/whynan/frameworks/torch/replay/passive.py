"""As much of a step as may be run again while the program goes on: the recorded ops before and after its models.

It calls none of the program's Python, draws no random number and writes to none of the program's tensors. Each call
that would is left out, and the ops that follow it start from the result that it gave.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.origins import MAX_PASSIVE_ELEMENTS
from whynan.frameworks.torch.record.sites import ModuleNames, locations
from whynan.frameworks.torch.record.tape import ATOMS, Call, Made, Mark, Tape, leaves, made_in
from whynan.frameworks.torch.replay.failure import Recall
from whynan.frameworks.torch.replay.modes import plain_pytorch
from whynan.frameworks.torch.replay.phases import assign_phases
from whynan.frameworks.torch.replay.player import Player, Replay
from whynan.frameworks.torch.replay.program import is_opaque
from whynan.frameworks.torch.replay.sandbox import Capture, Context, is_random
from whynan.frameworks.torch.replay.trace import ProgramTrace
from whynan.frameworks.torch.tensors import (
    PLAIN,
    has_nan,
    has_storage,
    has_weights,
    in_memory,
    is_finite,
    is_float,
    map_nested,
)
from whynan.model.trace import ReplayError, Source
from whynan.runtime.signals import signals_held

_NOT_REPEATED = kinds.OPAQUE | kinds.RANDOM | kinds.BACKWARD | kinds.CLEARS | kinds.SWAPS_DATA | kinds.ENABLES_GRAD
_INERT = (*ATOMS, *PLAIN, Made, list, tuple, complex, np.ndarray, type(...), torch.layout, torch.memory_format)
_MAX_INPUTS = 4
_LEFT_OUT = "That left the model out, since the program went on."


class _ReadOnly(Capture):
    """Refuses each op that the program could notice, should a call that looked harmless make one."""

    def protect(self, tensor: torch.Tensor) -> None:
        if not self.has_made(tensor):
            raise ReplayError("it writes to one of the program's tensors")

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_opaque(func) or is_random(func):
            raise ReplayError("it draws random numbers, or is the program's own op")
        return super().execute(func, args, kwargs)


@dataclasses.dataclass
class PassiveStep:
    tape: Tape
    recall: Recall
    marks: list[Mark]
    framework: str

    def __post_init__(self) -> None:
        models = list(filter(has_weights, self.tape.models()))
        self._names = ModuleNames(models)
        self._in_models = {id(module) for module in self._names.modules}
        self._before_models = len(self.tape.calls)  # how many of the calls that are made again
        self._given: dict[int, torch.Tensor] = {}  # the results of the calls that are left out, by their Made's id
        self._carried: dict[int, Any] = {}  # how the previous tape refers to a tensor, by the id of that
        self._outputs: set[int] = set()  # the storages of those that were computed from other tensors

    def trace(self) -> ProgramTrace:
        with signals_held(), plain_pytorch(draws=False), compat.function_modes_off(), compat.functions_unhooked():
            part, inputs = self._without_models(), self._inputs()
            wanted = self._resolved([packed for _, packed, _ in self.marks] + inputs)
            capture, player = _ReadOnly(self._describe, self._names.path), Player(Replay(part, wanted=wanted))

            def invoke(position: int, call: Call, args: Any, kwargs: Any) -> Any:
                capture.context = Context(*locations(call.site), module=self._names.path(call.module))
                capture.context.in_model = position >= self._before_models  # so it counts as the forward pass
                return player.invoke(position, call, args, kwargs)

            with capture:
                player.play(invoke)
                results = [_affordable(player.result(packed)) for packed in wanted]
            batch = [tensor for tensor in results[len(self.marks) :] if tensor is not None]
            marked = self._mark(capture, results, batch)
        assign_phases(capture.program, capture.outside_model, self.tape.step)
        capture.program.prune()
        trace = ProgramTrace(capture.program, self.tape.step, framework=self.framework, batch_size=self.tape.batch_size)
        trace.batch = [symptom.value for symptom in trace.symptoms[marked:]]
        del trace.symptoms[marked:]
        trace.known_difference = _LEFT_OUT
        trace.suspect_unwritten_memory()
        return trace

    def _is_in_model(self, call: Call) -> bool:
        return call.module is not None and call.module[0] in self._in_models

    def _without_models(self) -> Tape:
        part = Tape(self.tape.step)
        if self.tape.previous:
            part.calls = self._preparation(self.tape.previous)
            self._before_models += len(part.calls)
        for call in self.tape.calls:
            if call.kind & kinds.LAUNCH and not self._is_in_model(call):  # the ops after it would read an empty tensor
                raise ReplayError("it needs a Triton kernel, which is not run again while the program goes on")
            if self._is_in_model(call) or not _is_inert(call):
                self._take_results(call)
                if self._is_in_model(call):
                    self._before_models = min(self._before_models, len(part.calls))
            else:
                args, kwargs = self._resolved((call.args, call.kwargs))
                part.calls.append(call._replace(args=args, kwargs=kwargs, grad_enabled=False))
        return part

    def _preparation(self, previous: Tape) -> list[Call]:
        """The calls of the previous tape that made a non-finite tensor which this one reads.

        In an evaluation a tape begins with the model's call, so the batch has been prepared on the one before.
        """
        needed: set[int] = set()
        for tensor in self.tape.outside.values():
            made = previous.pack(tensor) if isinstance(tensor, torch.Tensor) else tensor
            if made is tensor or _affordable(tensor) is None or is_finite(tensor):
                continue
            calls = previous.calls_behind(made)
            if all(call.module is None and _is_inert(call) for call in calls):
                needed.update(map(id, calls))
                self._carried[id(tensor)] = made
            else:
                self._outputs.add(compat.storage_key(tensor))
        return [call._replace(grad_enabled=False) for call in previous.calls if id(call) in needed]

    def _take_results(self, call: Call) -> None:
        reads_tensors = any(isinstance(leaf, Made | torch.Tensor) for leaf in leaves([call.args, call.kwargs]))
        for made in made_in(call.outputs):
            tensor = _affordable(self.tape.results.get(id(made), made()))
            if tensor is not None:
                self._given[id(made)] = tensor.detach()
                if reads_tensors or call.kind & kinds.OPAQUE:
                    self._outputs.add(compat.storage_key(tensor))

    def _resolved(self, packed: Any) -> Any:
        def resolve(item: Any) -> Any:
            return (self._given if type(item) is Made else self._carried).get(id(item), item)

        return map_nested(packed, (Made, torch.Tensor), resolve)

    def _inputs(self) -> list[Any]:
        """What the models behind the symptoms were given, as the tape refers to it."""
        behind = (call for _, packed, _ in self.marks for call in reversed(self.tape.calls_behind(packed)))
        calls = list(filter(self._is_in_model, behind))
        passed_over = {id(made) for call in calls for made in made_in(call.outputs)}
        passed_over.update(id(tensor) for _, tensor, _ in self._names.tensors)
        read = (leaf for call in calls for leaf in leaves([call.args, call.kwargs]))
        found = {id(leaf): leaf for leaf in read if type(leaf) in (Made, torch.Tensor) and id(leaf) not in passed_over}
        return list(found.values())[:_MAX_INPUTS]

    def _describe(self, tensor: torch.Tensor) -> tuple[Source, bool]:
        key = compat.storage_key(tensor) if has_storage(tensor) else None
        if key in self._outputs:
            return Source("output"), False
        weights = (t for t in self.tape.outside.values() if type(t) in PLAIN and t.requires_grad and has_storage(t))
        source = Source("weight" if key in set(map(compat.storage_key, weights)) else "data")
        return source, self.recall(tensor, source)

    def _mark(self, capture: Capture, results: list[torch.Tensor | None], batch: list[torch.Tensor]) -> int:
        """Mark the symptoms, and after them the batch. Returns the number of symptoms."""
        marked = [(mark, tensor) for mark, tensor in zip(self.marks, results, strict=False) if tensor is not None]
        if not marked:
            raise ReplayError("it needs the model, which is not run again while the program goes on")
        for (kind, packed, name), tensor in marked:
            passed_on = self._passed_through_model(packed, batch)
            capture.mark(kind, tensor if passed_on is None else passed_on, name)
        for tensor in batch:
            capture.mark("output", tensor)
        return len(marked)

    def _passed_through_model(self, packed: Any, batch: list[torch.Tensor]) -> torch.Tensor | None:
        """The model's input, if it holds NaN in the very samples in which the output behind a symptom does."""
        results = (made for call in self.tape.calls_behind(packed) for made in made_in(call.outputs))
        outputs = [self._given[id(made)] for made in results if id(made) in self._given]
        spoiled = [_rows_with_nan(tensor) for tensor in outputs if compat.storage_key(tensor) in self._outputs]
        return next((tensor for tensor in batch if any(rows := _rows_with_nan(tensor)) and rows in spoiled), None)


def _is_inert(call: Call) -> bool:
    """Whether it is a function of PyTorch's own, on arguments that have no code of the program's behind them."""
    home = getattr(call.func, "__module__", None) or "torch"
    is_plain = all(type(leaf) in _INERT for leaf in leaves([call.args, call.kwargs]))
    return is_plain and home.partition(".")[0] == "torch" and not call.kind & _NOT_REPEATED


def _affordable(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return next((plain for plain in in_memory(tensor) if plain.numel() <= MAX_PASSIVE_ELEMENTS), None)


def _rows_with_nan(tensor: torch.Tensor) -> list[bool]:
    if not tensor.dim() or not is_float(tensor) or not has_nan(tensor):
        return []
    return tensor.isnan().reshape(len(tensor), -1).any(dim=1).tolist()
