"""Modes for a replay: one that leaves the user's tensors as they were, and one that also lists the ops."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.parallel.collectives import Deliveries
from whynan.frameworks.torch.record import randomness
from whynan.frameworks.torch.record.kernels import Kernel
from whynan.frameworks.torch.record.recorder import autocast_state
from whynan.frameworks.torch.record.sites import SHARDING, locations, running_module, site_of
from whynan.frameworks.torch.replay.modes import autocasting
from whynan.frameworks.torch.replay.program import (
    Input,
    Instruction,
    Program,
    Ref,
    allocates,
    is_opaque,
    op_name,
    written_arguments,
)
from whynan.frameworks.torch.replay.raw_writes import UNWRITTEN_BYTE, checksum, have_changed
from whynan.frameworks.torch.tensors import (
    PLAIN,
    flat,
    has_storage,
    in_memory,
    is_finite,
    is_float,
    map_nested,
    tensors_in,
)
from whynan.model.finding import Location
from whynan.model.trace import ReplayError, Source, SymptomKind

# Picking a batch out of a dataset. The batch is then taken as the input, so that the dataset is not carried along.
_GATHERS = frozenset({"index", "index_select", "stack", "cat", "clone"})

_Write = tuple[torch.Tensor, torch.Tensor]  # a tensor, and what its storage held before


def _key(tensor: torch.Tensor) -> int:
    return compat.storage_key(tensor) if has_storage(tensor) else compat.tensor_key(tensor)


@functools.cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or "Generator" in str(compat.schema(op))


def _keys(item: Any) -> set[int]:
    return set(map(_key, tensors_in(item)))


class Sandbox(compat.TorchDispatchMode):
    """Undoes every write to a tensor that existed before it, and lets no op talk to another process."""

    def __init__(self) -> None:
        super().__init__()
        self.deliveries = Deliveries()
        self.has_healed = False  # a non-finite value that another rank sent
        self._collectives: Counter[bool] = Counter()
        self._own: dict[int, object] = {}  # each value keeps its key from being given to another storage
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def has_made(self, tensor: torch.Tensor) -> bool:
        return _key(tensor) in self._own

    def protect(self, tensor: torch.Tensor) -> None:
        """Copy a tensor that is about to be written to, so that `restore` can put it back."""
        key = _key(tensor)
        if key not in self._own and key not in self._saved:
            self._saved[key] = flat(tensor), flat(tensor).clone()

    def restore(self) -> None:
        for memory, saved in self._saved.values():
            memory.copy_(saved)
        self._saved.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in PLAIN for kind in types):
            return NotImplemented  # a subclass comes back here with the plain tensors inside it
        kwargs = kwargs or {}
        if "c10d" in func.namespace or func.namespace == "_dtensor":
            if site_of(sys._getframe(1)) is SHARDING:
                raise ReplayError("it needs weights that have been sharded")
            with self:
                return self.deliveries.stand_in(func, args, kwargs, self._collectives)
        with compat.functions_unhooked():
            for tensor in tensors_in(written_arguments(func, args, kwargs)):
                self.protect(tensor)
            return self.execute(func, args, kwargs)

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        given = _keys((args, kwargs))
        for tensor in tensors_in(result):
            if (key := _key(tensor)) not in given:
                self._own[key] = StorageWeakRef(tensor.untyped_storage()) if has_storage(tensor) else tensor
        return result

    def call_kernel(self, kernel: Kernel, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[_Write]]:
        """Returns the result, and the arguments that the kernel changed. Nothing says in advance which they are."""
        with compat.dispatch_modes_off():
            copies = [(tensor, flat(tensor).clone()) for tensor in in_memory((args, kwargs))]
        with compat.dispatch_modes_off() if kernel.launch else contextlib.nullcontext():
            result = kernel.run(*args, **kwargs)
        with compat.dispatch_modes_off():
            writes = [(tensor, before) for tensor, before in copies if checksum(tensor) != checksum(before)]
            for tensor, before in writes:
                if not self.has_made(tensor):
                    self._saved.setdefault(_key(tensor), (flat(tensor), before))
        return result, writes


@dataclass
class Context:
    """What the replay knows about the call that is running."""

    location: Location | None = None
    library: Location | None = None
    module: str | None = None
    step: int | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    in_model: bool = False
    runs_modules: bool = False  # Python that was not recorded, and may call modules of its own
    keeps_graph: bool = False  # a backward pass with create_graph


class Capture(Sandbox):
    """Writes down a `Program`. `describe` tells what an outside tensor is, and whether it was never written."""

    def __init__(self, describe: Callable[[torch.Tensor], tuple[Source, bool]], path_of: Callable[[Any], str | None]):
        super().__init__()
        self._path_of = path_of
        self.program = Program()
        self.context = Context()
        self.outside_model: set[Instruction] = set()
        self._describe = describe
        self._slots: dict[int, int] = {}
        self._slot_numbers = itertools.count()
        self._pins: list[object] = []
        self._written: set[int] = set()
        self._literals: set[int] = set()
        self._by_sequence_number: dict[int, Instruction] = {}
        self._next_number = compat.next_sequence_number()
        self._checksums: dict[int, int] = {}
        self._raw_writes = [False]  # whether one has been found: outside any kernel, then in each that is running

    def mark(self, kind: SymptomKind, tensor: torch.Tensor, name: str | None = None) -> None:
        with compat.functions_unhooked(), compat.dispatch_modes_off():
            tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            self.program.instructions.append(Instruction(None, [self._ref(tensor)], symptom=kind, name=name))

    def note_shapes(self, weights: list[torch.Tensor]) -> None:
        for weight in in_memory(weights):
            if self._slots.get(_key(weight)) in self.program.inputs:
                ref = self._ref(weight)
                self.program.inputs[ref.slot].whole = ref

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if in_kernel := len(self._raw_writes) > 1:
            self._look_for_raw_writes((args, kwargs))
        result = self._record_op(func, args, kwargs)
        # The last replay may have left a kernel's result in this memory, and then its write would not show.
        if allocates(func) and has_storage(result):
            flat(result).view(torch.uint8).fill_(UNWRITTEN_BYTE)
        if in_kernel:
            have_changed((written_arguments(func, args, kwargs), result), self._checksums)
        return result

    def call_kernel(self, kernel: Kernel, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[_Write]]:
        """Write down the ops inside the call. If they do not account for its results, write down the call instead."""
        given = args, kwargs
        if any(type(tensor) not in PLAIN for tensor in tensors_in(given)):  # a subclass may have no memory of its own
            return super().call_kernel(kernel, *given)
        with compat.dispatch_modes_off():
            instruction = self._describe_op(kernel._replace(run=autocasting(autocast_state())(kernel.run)))
            instruction.args, instruction.kwargs = map_nested(given, torch.Tensor, self._ref)
            if not kernel.launch:
                self._save_random_state(instruction, *given)
            self._look_for_raw_writes(given)
        ops, slots = len(self.program.instructions), dict(self._slots)
        self._raw_writes.append(False)
        result, writes = super().call_kernel(kernel, *given)
        with compat.dispatch_modes_off():
            self._look_for_raw_writes((given, result))
            if self._raw_writes.pop():
                del self.program.instructions[ops:]
                self._slots = slots
                instruction.writes = []
                for tensor, before in writes:
                    instruction.writes.append(ref := self._ref(tensor))
                    self._copy_input_before_write(ref.slot, before)
                self._add(instruction, result, _keys(given))
        return result, writes

    def _look_for_raw_writes(self, item: Any) -> None:
        self._raw_writes[-1] |= have_changed(item, self._checksums)

    def _record_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        instruction = self._describe_op(func)
        if draws := is_random(func):
            self._save_random_state(instruction, args, kwargs)
        written = list(tensors_in(written_arguments(func, args, kwargs)))
        grown = [tensor for tensor in written if has_storage(tensor) and not tensor.numel()]
        for tensor in written:
            self._copy_input_before_write(self._ref(tensor).slot)
        kwargs_before = map_nested(kwargs, torch.Tensor, self._ref) if grown else None
        given = _keys((args, kwargs)) - _keys(grown)
        result = super().execute(func, args, kwargs)
        outputs = list(tensors_in(result))
        if not written and _keys(outputs) <= given:
            if op_name(func) == "lift_fresh" and outputs[0].numel() == 1:
                self._literals.add(_key(outputs[0]))
                self._pins.append(outputs[0])
            instruction.op = None  # a view, or a number for Python: nothing to run again
            return result
        instruction.args = map_nested(list(args), torch.Tensor, self._ref)
        instruction.kwargs = kwargs_before or map_nested(kwargs, torch.Tensor, self._ref)
        if draws:  # it draws from the default generator instead, which is given the saved state
            instruction.args, instruction.kwargs = map_nested(
                (instruction.args, instruction.kwargs), torch.Generator, lambda _: None
            )
        if source := self._gathered_from(instruction, outputs):
            instruction.op = None
            self.program.inputs[self._new_slot(outputs[0])] = Input(flat(outputs[0]), source)
        else:
            self._add(instruction, outputs, given)
        return result

    def _add(self, instruction: Instruction, result: Any, given: set[int]) -> None:
        """Append an instruction. Each tensor of its result gets a slot, unless its storage is among the `given`."""
        for tensor in tensors_in(result):
            is_new = _key(tensor) not in given
            if is_new:
                self._new_slot(tensor)
                given.add(_key(tensor))
            instruction.results.append(self._ref(tensor) if is_new else None)
        self.program.instructions.append(instruction)

    def _describe_op(self, func: Any) -> Instruction:
        context, node = self.context, compat.running_node()
        own_line, library = locations(site_of(sys._getframe(1)))
        instruction = Instruction(func, [], module=context.module, step=context.step, attrs=dict(context.attrs))
        instruction.location = own_line or context.location
        if is_opaque(func):
            instruction.attrs["opaque"] = True
        if self.has_healed:
            instruction.attrs["healed"] = True
        instruction.library = library if own_line or library else context.library
        recomputing = torch.is_grad_enabled() and not context.keeps_graph  # a checkpoint runs its forward again
        if node is not None and not recomputing:
            instruction.phase = "backward"
            forward = self._by_sequence_number.get(compat.sequence_number(node))
            if forward is not None:
                instruction.module = forward.module
                if own_line is None:
                    instruction.location, instruction.library = forward.location, library or forward.library
                if forward.op is not None and not (is_opaque(func) or isinstance(node, BackwardCFunction)):
                    instruction.forward = forward
        elif context.runs_modules:
            instruction.module = self._path_of(running_module(sys._getframe(1))) or context.module
        number = compat.next_sequence_number()
        differentiable = number != self._next_number
        self._by_sequence_number.update(dict.fromkeys(range(self._next_number, number), instruction))
        self._next_number = number
        if node is None and not context.in_model and not differentiable:
            self.outside_model.add(instruction)
        return instruction

    def _save_random_state(self, instruction: Instruction, args: Any, kwargs: dict[str, Any]) -> None:
        device = next((t.device for t in tensors_in(args)), None) or kwargs.get("device") or torch.device("cpu")
        own = [given for given in (*args, *kwargs.values()) if isinstance(given, torch.Generator)]
        generator = own[0] if own else randomness.default_generator(device)
        if generator is not None:
            instruction.random_state, instruction.device = generator.get_state(), str(device)

    def _gathered_from(self, instruction: Instruction, outputs: list[torch.Tensor]) -> Source | None:
        if op_name(instruction.op) not in _GATHERS or instruction.writes or not has_storage(outputs[0]):
            return None
        datasets = [ref for ref in instruction.reads if ref.dtype == outputs[0].dtype]
        inputs = [self.program.inputs.get(ref.slot) for ref in datasets if ref.slot not in self._written]
        sources = [given.source for given in inputs if given and given.source.role == "data" and not given.unwritten]
        if not sources or len(sources) < len(datasets):
            return None
        spoiled = is_float(outputs[0]) and not is_finite(outputs[0])
        return next((s for s in sources if spoiled and (s.origin or s.set_at)), Source("data"))

    def _copy_input_before_write(self, slot: int, before: torch.Tensor | None = None) -> None:
        """`before` is the copy, if the write has happened already."""
        if slot not in self._written and (given := self.program.inputs.get(slot)):
            given.tensor = given.tensor.clone() if before is None else before
        self._written.add(slot)

    def _new_slot(self, tensor: torch.Tensor) -> int:
        self._slots[_key(tensor)] = slot = next(self._slot_numbers)
        return slot

    def _ref(self, tensor: torch.Tensor) -> Ref:
        key = _key(tensor)
        slot = self._slots.get(key)
        if slot is None:
            slot = self._new_slot(tensor)
            self._pins.append(tensor)
            source, unwritten = (Source("constant"), False) if key in self._literals else self._describe(tensor)
            self.program.inputs[slot] = Input(flat(tensor), source, unwritten=unwritten)
            if key in self._saved:  # it was rewound, and will be put back when the replay ends
                self._copy_input_before_write(slot)
                self._written.discard(slot)
        if not has_storage(tensor):
            return Ref(slot, tensor.dtype, () if tensor.is_nested else tuple(tensor.shape))
        geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Ref(slot, tensor.dtype, *geometry, tensor.is_conj(), tensor.is_neg())


class WithStandIns(TorchFunctionMode):
    """Swaps in stand-ins for the tensors that Python code reads from its modules and closures."""

    def __init__(self, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._stand_in = stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_nested((args, kwargs or {}), torch.Tensor, self._stand_in)
        return func(*args, **kwargs)
