"""Make a tape's calls again, on stand-ins for the user's tensors and with autograd, inside a sandbox."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.parallel.wrappers import unwrapped
from whynan.frameworks.torch.record import kinds, randomness
from whynan.frameworks.torch.record.borrowing import WeakMethod, WeakModule
from whynan.frameworks.torch.record.tape import Call, Made, ReachedUpdate, Tape, made_in
from whynan.frameworks.torch.replay.modes import autocasting, plain_pytorch
from whynan.frameworks.torch.replay.sandbox import Sandbox, WithStandIns
from whynan.frameworks.torch.tensors import (
    PLAIN,
    has_graph,
    has_storage,
    in_memory,
    is_finite,
    is_readable,
    is_trainable,
    map_nested,
    tensors_in,
    window,
)
from whynan.model.trace import ReplayError
from whynan.runtime import python_state
from whynan.runtime.guard import belongs_to_program

_Invoke = Callable[[int, Call, Any, Any], Any]


class _Missing(Exception):
    """An argument was to come from a call that could not be made again."""


@dataclass
class Replay:
    """What to run again. It can be played any number of times."""

    tape: Tape
    weights: list[torch.Tensor] = field(default_factory=list)  # every tensor whose `.grad` must be left alone
    wanted: list[Any] = field(default_factory=list)  # the packed tensors that are read when the calls are done

    def __post_init__(self) -> None:
        tape, previous = self.tape, self.tape.previous
        self.calls = list(tape.calls)
        self.earlier = 0  # how many of the calls are from the previous tape
        self.tapes = [tape]
        if previous is not None and self._needs(previous):
            # One backward pass can serve two optimizers. Otherwise the earlier one is over and done with.
            skipped = kinds.BACKWARD if tape.has_backward() or not previous.backwards else 0
            earlier = [call for call in previous.calls if not call.kind & skipped]
            self.calls, self.earlier, self.tapes = earlier + self.calls, len(earlier), [previous, tape]
        self.last_opaque = max((i for i, call in enumerate(self.calls) if call.kind & kinds.OPAQUE), default=0)
        self.last_use: dict[int, int] = {}
        self.uses = [made_in([call.args, call.kwargs, call.outputs]) for call in self.calls]
        for position, used in enumerate([*self.uses, made_in(self.wanted)]):
            self.last_use.update(dict.fromkeys(map(id, used), position))

    def _needs(self, previous: Tape) -> bool:
        if self.weights and previous.backwards and not self.tape.has_backward() and self.tape.batch_size is None:
            return True
        carried = [tensor for tensor in self._outside_that_matters() if previous.pack(tensor) is not tensor]
        if previous.step == self.tape.step and not previous.backwards:
            return bool(carried)  # the weights have not changed, so the earlier calls come out the same
        return any(has_graph(t) or (is_readable(t) and not is_finite(t)) for t in carried)

    def _outside_that_matters(self) -> list[torch.Tensor]:
        """The outside tensors behind a symptom, unlike last step's loss that is only printed."""
        reached: dict[int, Any] = {}

        def reach(item: Any) -> None:
            reached[id(item)] = item

        map_nested(self.wanted, (Made, torch.Tensor), reach)
        for call in reversed(self.calls):
            results = [*(call.outputs if isinstance(call.outputs, list) else [call.outputs])]
            results += call.args[:1] if call.kind & kinds.WRITES else ()
            if call.kind & kinds.BACKWARD or any(id(result) in reached for result in results):
                map_nested((call.args, call.kwargs), (Made, torch.Tensor), reach)
        return [item for item in reached.values() if isinstance(item, torch.Tensor)]

    @contextlib.contextmanager
    def playing(self, sandbox: Sandbox) -> Iterator[Player]:
        gradients = [(weight, weight.grad) for weight in self.weights if weight.is_leaf]
        roots = [root for tape in self.tapes for root in tape.models()]
        with plain_pytorch(), compat.function_modes_off(), unwrapped(roots), self._python_preserved(roots):
            try:
                for weight, _ in gradients:
                    weight.grad = None  # code that is run as a whole can reach the real parameters
                self._rewind(sandbox)
                sandbox.deliveries, player = self.tape.deliveries or sandbox.deliveries, Player(self)
                with player.whole_weights_in(roots), sandbox:
                    yield player
            finally:
                sandbox.restore()
                for weight, gradient in gradients:
                    weight.grad = gradient

    def look_at_forward_pass(self, look: _Invoke) -> None:
        """Make all calls but the backward passes. After each, call `look(position, call, arguments, result)`."""
        with self.playing(Sandbox()) as player:

            def invoke(position: int, call: Call, args: Any, kwargs: Any) -> Any:
                if call.kind & kinds.BACKWARD:
                    return None
                result = player.invoke(position, call, args, kwargs)
                with compat.dispatch_modes_off():
                    look(position, call, (args, kwargs), result)
                return result

            player.play(invoke)

    @contextlib.contextmanager
    def _python_preserved(self, roots: list[torch.nn.Module]) -> Iterator[None]:
        """Compiled code, custom Functions and hooks are the program's own Python, and run again."""
        reached: list[Any] = [hook for weight in self.weights for hook in compat.backward_hooks(weight)]
        for call in self.calls:
            if call.kind & kinds.WHOLE:
                reached.append(None)  # its expansion sees to the model's own state
            elif call.kind & kinds.OPAQUE:
                reached += [call.func, call.args, call.kwargs]
            else:
                reached += [arg for arg in call.args if callable(arg) and type(arg) is not Made]
        # Setting `.data` is no op, so the sandbox does not see it.
        held = [tensor for root in roots if reached for tensor in (*root.parameters(), *root.buffers())]
        memory = [(tensor, tensor.data) for tensor in in_memory(held)]
        try:
            with python_state.preserved(reached, (torch.Tensor,)):
                yield
        finally:
            for tensor, data in memory:
                if compat.storage_key(tensor) != compat.storage_key(data):
                    tensor.data = data

    def _rewind(self, sandbox: Sandbox) -> None:
        for target, before in reversed([undo for tape in self.tapes for undo in tape.writes.undo]):
            sandbox.protect(target)
            if before is not None:
                _alias(target).copy_(before)
            elif is_readable(target):
                _alias(target).nan_to_num_(0.0, 0.0, 0.0)  # the nearest that is known to what it held


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) not in PLAIN or not has_storage(tensor) or tensor.is_conj() or tensor.is_neg():
        return tensor.detach()
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ReplayError("a weight's memory has been freed, as sharding does")
    return window(tensor.untyped_storage(), tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())


class Player:
    """One pass over the calls."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._results: dict[int, torch.Tensor] = {}
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._gathered: set[int] = set()  # the ids of the weights whose stand-ins were gathered from the ranks
        self.errors: list[tuple[Call, Exception]] = []

    @contextlib.contextmanager
    def whole_weights_in(self, roots: list[torch.nn.Module]) -> Iterator[None]:
        """Lend sharded modules their whole weights, for Python that a backward pass runs again."""
        whole = self._replay.tape.whole_weights
        with contextlib.ExitStack() as undo:
            if whole and whole.are_streamed:
                undo.enter_context(saved_tensors_hooks(whole.pack, whole.unpack))
            elif whole:
                modules = [module for root in roots for module in root.modules()]
                tables: list[Any] = [*map(compat.parameter_table, modules), *map(vars, modules)]
                for table in tables:
                    held = {name: item for name, item in table.items() if isinstance(item, torch.Tensor)}
                    undo.callback(table.update, held)
                    table.update({name: self._reached_unseen(item) for name, item in held.items()})
            yield

    def play(self, invoke: _Invoke | None = None) -> None:
        """Make every call. `invoke(position, call, args, kwargs)` may stand in for `self.invoke`."""
        self._play(enumerate(self._replay.calls), invoke or self.invoke)

    def _play(self, calls: Iterator[tuple[int, Call]], invoke: _Invoke) -> None:
        for position, call in calls:
            if call.kind & kinds.CHECKPOINT:
                self._play_checkpoint(call, calls, invoke)
            if call.kind & (kinds.READS_OUT | kinds.COLLECTIVE):
                continue
            try:
                args, kwargs = self.resolve((call.args, call.kwargs or {}))
                result = invoke(position, call, args, kwargs)
            except (_Missing, ReachedUpdate):
                continue
            except Exception as error:
                if belongs_to_program(error):
                    raise
                self.errors.append((call, error.with_traceback(None)))
                continue
            outputs = call.outputs if isinstance(call.outputs, list) else [call.outputs]
            for made, tensor in zip(outputs, tensors_in(result), strict=False):
                if made is not None:
                    self._results[id(made)] = tensor
            for made in self._replay.uses[position]:
                self._drop(made, position)

    def _play_checkpoint(self, opening: Call, calls: Iterator[tuple[int, Call]], invoke: _Invoke) -> None:
        """Make the calls up to the checkpoint's end now, and again when the backward pass asks for their results."""
        inside, inputs = list(takewhile(lambda entry: entry[1].func is not opening.func, calls)), self._results

        def run() -> dict[int, torch.Tensor]:
            outer, self._results = self._results, dict(inputs)
            self._play(iter(inside), invoke)
            results, self._results = self._results, outer
            return results

        with torch.enable_grad(), set_checkpoint_early_stop(False):  # it stops by an error, which `_play` would keep
            self._results = checkpoint(run, use_reentrant=False)

    def _drop(self, made: Made[torch.Tensor], position: int) -> None:
        may_be_reached = position < max(self._replay.earlier, self._replay.last_opaque) and made() is not None
        if self._replay.last_use[id(made)] == position and not may_be_reached:
            self._results.pop(id(made), None)

    def invoke(self, position: int, call: Call, args: Any, kwargs: Any) -> Any:
        with torch.set_grad_enabled(call.grad_enabled), autocasting(call.autocast), contextlib.ExitStack() as stack:
            if call.random_state:
                stack.enter_context(randomness.rewound(call.random_state))
            if call.kind & kinds.OPAQUE and not call.kind & kinds.FUSED:
                stack.enter_context(WithStandIns(self._reached_unseen))
            return call.func(*args, **kwargs)

    def _reached_unseen(self, tensor: torch.Tensor) -> torch.Tensor:
        whole = self._replay.tape.whole_weights
        if isinstance(tensor, torch.nn.Parameter) or (whole and whole.of(tensor) is not None):
            return self._given_for(whole.unsharded(tensor) if whole else tensor)
        return self._results.get(id(self._replay.tape.pack(tensor)), tensor)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run more of the program. Lines are looked for only in the frames beneath this file's."""
        return function(*args)

    def resolve(self, packed: Any) -> Any:
        """The tensors of this pass, for arguments as the tape keeps them."""
        return map_nested(packed, (Made, torch.Tensor), self._resolve_one)

    def result(self, packed: Any) -> torch.Tensor | None:
        try:
            return self._resolve_one(packed)
        except _Missing:
            return None

    def gradient(self, weight: torch.Tensor) -> torch.Tensor | None:
        gradient = (self.stand_in(weight) if id(weight) in self._gathered else self._resolve_one(weight)).grad
        return weight.grad if gradient is None and is_trainable(weight) else gradient

    def _resolve_one(self, item: Any) -> torch.Tensor:
        if isinstance(item, torch.Tensor) and self._replay.earlier:
            earlier = self._replay.tapes[0].pack(item)
            item = earlier if id(earlier) in self._results else item
        if isinstance(item, torch.Tensor):
            return self._given_for(item)
        if type(item) in (WeakModule, WeakMethod) and (referent := item()) is not None:
            return referent
        if id(item) not in self._results:
            if not isinstance(item(), torch.Tensor | None):
                return item  # the program's own weak reference, such as DDP passes to its Function
            raise _Missing
        return self._results[id(item)]

    def _given_for(self, tensor: torch.Tensor) -> torch.Tensor:
        stand_in = self.stand_in(tensor)
        return (
            self._replay.tape.whole_weights.for_one_call(stand_in, tensor) if id(tensor) in self._gathered else stand_in
        )

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same memory with a gradient of its own, and none of the hooks that would reach other processes."""
        if id(tensor) not in self._stand_ins:
            with compat.dispatch_modes_off():
                swaps = (old for tape in self._replay.tapes for target, old in tape.writes.swaps if target is tensor)
                whole = self._replay.tape.whole_weights
                alias = whole and whole.of(tensor)
                if alias is None:
                    alias = _alias(next(swaps, tensor))
                else:
                    self._gathered.add(id(tensor))
                alias.requires_grad_(tensor.requires_grad)
            if tensor.requires_grad and isinstance(tensor, torch.nn.Parameter):
                for hook in compat.backward_hooks(tensor):
                    alias.register_hook(hook)
            self._stand_ins[id(tensor)] = tensor, alias
        return self._stand_ins[id(tensor)][1]
