"""A tripped step: the tape and what was seen to be non-finite, ready to become a Trace."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.sites import ModuleNames, Site, locations
from whynan.frameworks.torch.record.snapshot import Snapshot
from whynan.frameworks.torch.record.tape import Call, Mark, Tape
from whynan.frameworks.torch.record.whole.plan import ModelCall
from whynan.frameworks.torch.replay.expansion import expanded
from whynan.frameworks.torch.replay.functions import functions_as_kernels
from whynan.frameworks.torch.replay.phases import assign_phases
from whynan.frameworks.torch.replay.player import Player, Replay
from whynan.frameworks.torch.replay.sandbox import Capture, Context, Sandbox
from whynan.frameworks.torch.replay.trace import ProgramTrace
from whynan.frameworks.torch.tensors import (
    has_storage,
    in_memory,
    is_finite,
    is_out_of_memory,
    is_readable,
    is_trainable,
    tensors_in,
)
from whynan.model.trace import ReplayError, Role, Source
from whynan.runtime.signals import signals_held

Recall = Callable[[torch.Tensor, Source], bool]

_NO_COPY = (
    "the update was run again from the state that it left, as no earlier copy was kept, so it may have taken another "
    "course."
)
_COMPILED_DRAWS = (
    "Its compiled code draws random numbers, as dropout does, and Inductor draws other ones than a replay. With "
    "`torch._inductor.config.fallback_random = True` they are the same, and whynan can follow the next failure."
)


@dataclass
class Update:
    """An optimizer's step that has already run. Without `before`, it is redone from the state that it left."""

    optimizer: torch.optim.Optimizer
    site: Site
    before: Snapshot | None


@dataclass
class Failure:
    tape: Tape
    recall: Recall  # adds what is known of an outside tensor's past, and says if it was never written
    marks: list[Mark] = field(default_factory=list)  # packed tensors
    weights: list[torch.Tensor] = field(default_factory=list)  # whose gradients are symptoms
    written: list[torch.Tensor] = field(default_factory=list)  # whose new values are symptoms
    update: Update | None = None
    framework: str = "torch"

    def __post_init__(self) -> None:
        tapes = filter(None, (self.tape.previous, self.tape))
        self.names = ModuleNames([root for tape in tapes for root in tape.models()])
        self._names = {id(tensor): name for name, tensor, _ in self.names.tensors}
        self._known: dict[int, tuple[Role, str | None]] = {}
        for weight in self.weights + self.written:
            self._learn(weight, "weight" if weight.requires_grad else "buffer", None)
        for tensor in self.tape.outside_tensors():
            if isinstance(tensor, torch.nn.Parameter):
                self._learn(tensor, "weight", None)
        for name, tensor, is_parameter in self.names.tensors:
            if self.tape.whole_weights:
                self._names[id(self.tape.whole_weights.unsharded(tensor))] = name
            self._learn(tensor, "weight" if is_parameter else "buffer", name)
        parameters = [tensor for _, tensor, is_parameter in self.names.tensors if is_parameter]
        trained = [weight for weight in parameters + self.weights if is_trainable(weight)]
        self._leaves = list({id(w): w for w in (self.weights if self.tape.whole_weights else trained)}.values())

    @functools.cached_property
    def replay(self) -> Replay:
        wanted, sandbox = [packed for _, packed, _ in self.marks] + self.tape.pack(self.written), Sandbox()
        with signals_held(), self._before_the_update(sandbox, []):
            try:
                return expanded(self.tape, self._leaves, wanted)
            finally:
                sandbox.restore()

    def _learn(self, tensor: torch.Tensor, role: Role, name: str | None) -> None:
        whole = self.tape.whole_weights
        gathered = whole and whole.of(whole.unsharded(tensor))
        tensor = compat.local_part(tensor) if gathered is None else gathered
        if in_memory(tensor):
            self._known[compat.storage_key(tensor)] = role, name

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(id(tensor))

    def _describe(self, tensor: torch.Tensor) -> tuple[Source, bool]:
        key = compat.storage_key(tensor) if has_storage(tensor) else None
        source = Source(*self._known.get(key or 0, ("data", None)))
        return source, self.recall(tensor, source)

    def trace(self) -> ProgramTrace:
        try:
            return self._capture()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError from None
            raise

    def _capture(self) -> ProgramTrace:
        capture, replay = Capture(self._describe, self.names.path), self.replay
        notes = ["the step began before the last update, so it was run again with newer weights."] * (
            replay.tapes[0].step != self.tape.step
        )
        gradients = [weight.grad for weight in self.weights if self.update]
        with signals_held(), self._before_the_update(capture, notes), replay.playing(capture) as player:

            def invoke(position: int, call: Call, args: Any, kwargs: Any) -> Any:
                outer, capture.context = capture.context, self._context(position, call)
                result = player.invoke(position, call, args, kwargs)
                capture.context = outer  # a checkpoint makes its calls again inside the backward pass
                return result

            with functions_as_kernels():
                player.play(invoke)
            self._mark(capture, player)
            if self.update:
                self._redo_update(capture, player, self.update, gradients)
            for position, weight in enumerate(self.written):
                if (new := weight if self.update else player.result(self.tape.pack(weight))) is not None:
                    capture.mark("weight", new, self.name_of(weight))
                    capture.program.instructions[-1].attrs["written"] = position
        self._check_errors(capture, player, notes)
        assign_phases(capture.program, capture.outside_model, self.tape.step)
        capture.note_shapes([tensor for _, tensor, _ in self.names.tensors] + self.weights)
        capture.program.prune()
        trace = ProgramTrace(
            capture.program, self.tape.step, framework=self.framework, batch_size=self.tape.batch_size, notes=notes
        )
        trace.replay, trace.failure = replay, self
        drawing = (i.attrs.get("call") for i in capture.program.instructions if i.random_state is not None)
        if any(isinstance(call, int) and replay.calls[call].kind & kinds.COMPILED for call in drawing):
            trace.known_difference = _COMPILED_DRAWS
        trace.suspect_unwritten_memory()
        return trace

    def _check_errors(self, capture: Capture, player: Player, notes: list[str]) -> None:
        """Raise if the replay has lost its symptoms, and add a note if it has lost anything else."""
        has_symptom = any(instruction.symptom for instruction in capture.program.instructions)
        if player.errors:
            call, error = player.errors[0]
            reason = f"{call.name or 'a call'} failed when it was run again: {str(error)[:200]}"
            if isinstance(call.func, ModelCall):
                raise ReplayError(call.func.problem)
            if any(is_out_of_memory(error) for _, error in player.errors):
                raise ReplayError("there was not enough memory")
            if not has_symptom:
                raise ReplayError(reason)
            if call.outputs or call.kind & kinds.BACKWARD:
                notes.append(f"{reason}. What depends on it was left out.")
        if self.marks and not has_symptom:
            raise ReplayError("a part of it was not recorded")

    def _context(self, position: int, call: Call) -> Context:
        earlier = position < self.replay.earlier
        return Context(
            *locations(call.site),
            module=self.names.path(call.module),
            step=self.replay.tapes[0].step if earlier else None,
            attrs={"call": position},
            in_model=call.module is not None or bool(call.kind & kinds.OPAQUE),
            runs_modules=bool(call.kind & (kinds.OPAQUE | kinds.BACKWARD)),
            keeps_graph=bool(call.kind & kinds.BACKWARD and call.kwargs and call.kwargs.get("create_graph")),
        )

    def _mark(self, capture: Capture, player: Player) -> None:
        for kind, packed, name in self.marks:
            if (tensor := player.result(packed)) is not None:
                capture.mark(kind, tensor, name)
        for position, weight in enumerate(self.weights):
            if (gradient := player.gradient(weight)) is not None:
                capture.mark("gradient", gradient, self.name_of(weight))
                capture.program.instructions[-1].attrs["weight"] = position

    @contextlib.contextmanager
    def _before_the_update(self, sandbox: Sandbox, notes: list[str]) -> Iterator[None]:
        if self.update is None:
            yield
            return
        optimizer, before = self.update.optimizer, self.update.before
        state, groups = dict(optimizer.state), [dict(group) for group in optimizer.param_groups]
        with torch.no_grad():
            for weight in self.written:
                sandbox.protect(weight)
            if before is None:
                notes.append(_NO_COPY)
                optimizer.state.update({weight: copy.copy(own) for weight, own in state.items()})
                for tensor in tensors_in([self.written, list(state.values())]):
                    if is_readable(tensor) and has_storage(tensor):
                        sandbox.protect(tensor)
                        tensor.data.nan_to_num_(0.0, 0.0, 0.0)
            else:
                before.restore()
        for name, tensor in ((name, t) for own in optimizer.state.values() for name, t in own.items()):
            if isinstance(tensor, torch.Tensor):
                self._learn(tensor, "state", name)
        try:
            yield
        finally:
            optimizer.state.clear()
            optimizer.state.update(state)
            for group, saved in zip(optimizer.param_groups, groups, strict=True):
                group.update(saved)

    def _redo_update(self, capture: Capture, player: Player, update: Update, live: list[Any]) -> None:
        optimizer = update.optimizer
        attrs = {"optimizer": type(optimizer).__name__}
        if isinstance(eps := optimizer.param_groups[0].get("eps"), int | float):
            attrs["eps"] = eps  # type: ignore[assignment]
        capture.context = Context(*locations(update.site), attrs=attrs)
        for weight, gradient in zip(self.weights, live, strict=True):
            with compat.dispatch_modes_off():
                was_overwritten = gradient is not None and not is_finite(gradient)  # it was finite before the update
            replayed = player.gradient(weight) if update.before or was_overwritten else None
            weight.grad = gradient if replayed is None else replayed
        try:
            player.call(compat.unhooked_step(optimizer), optimizer)
        except TypeError as error:
            raise ReplayError(f"{attrs['optimizer']}.step cannot be called without its closure") from error

    def signature(self) -> Hashable:
        """The calls at which non-finite values enter the forward pass. It costs a small part of a diagnosis."""
        entries: list[Hashable] = []
        spoiled: set[int] = set()

        def look(position: int, call: Call, arguments: Any, result: Any) -> None:
            if not call.kind & kinds.VIEW and (bad := _non_finite(result)):
                given = _non_finite(arguments)
                if not given or not given <= spoiled:
                    entries.append((locations(call.site), bool(given)))
                spoiled.update(bad)

        self.replay.look_at_forward_pass(look)
        return frozenset(entries)


def _non_finite(item: Any) -> set[int]:
    """The ids of those of its tensors that are not finite."""
    return {id(tensor) for tensor in tensors_in(item) if is_readable(tensor) and not is_finite(tensor)}
