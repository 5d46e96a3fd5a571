"""Modes for a replay: one that leaves the user's tensors as they were, and one that also lists the ops."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.parallel.collectives import act_alone
from whynan.frameworks.torch.record import randomness
from whynan.frameworks.torch.record.sites import SHARDING, locations, running_module, site_of
from whynan.frameworks.torch.replay.program import Input, Instruction, Program, Ref, op_name, written_arguments
from whynan.frameworks.torch.tensors import PLAIN, has_storage, is_finite, is_float, map_nested, tensors_in, window
from whynan.model.finding import Location
from whynan.model.trace import ReplayError, Source, SymptomKind

# Picking a batch out of a dataset. The batch is then taken as the input, so that the dataset is not carried along.
_GATHERS = frozenset({"index", "index_select", "stack", "cat", "clone"})


def _key(tensor: torch.Tensor) -> int:
    return compat.storage_key(tensor) if has_storage(tensor) else compat.tensor_key(tensor)


@functools.cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or "Generator" in str(compat.schema(op))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    if not has_storage(tensor):
        return tensor.detach()
    storage = tensor.untyped_storage()
    return window(storage, tensor.dtype, 0, (storage.nbytes() // tensor.element_size(),), (1,))


class Sandbox(compat.TorchDispatchMode):
    """Undoes every write to a tensor that existed before it, and lets no op talk to another process."""

    def __init__(self) -> None:
        super().__init__()
        self.has_guessed = False  # at what the other processes sent
        self._own: dict[int, object] = {}  # each value keeps its key from being given to another storage
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def has_made(self, tensor: torch.Tensor) -> bool:
        return _key(tensor) in self._own

    def protect(self, tensor: torch.Tensor) -> None:
        """Copy a tensor that is about to be written to, so that `restore` can put it back."""
        key = _key(tensor)
        if key not in self._own and key not in self._saved:
            flat = _flat(tensor)
            self._saved[key] = flat, flat.clone()

    def restore(self) -> None:
        for flat, saved in self._saved.values():
            flat.copy_(saved)
        self._saved.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in PLAIN for kind in types):
            return NotImplemented  # a subclass comes back here with the plain tensors inside it
        if "c10d" in func.namespace:
            if site_of(sys._getframe(1)) is SHARDING:
                raise ReplayError("it needs weights that FSDP has freed")
            self.has_guessed = True
            with self:
                return act_alone(func, args)
        kwargs = kwargs or {}
        with compat.functions_unhooked():
            for tensor in tensors_in(written_arguments(func, args, kwargs)):
                self.protect(tensor)
            return self.execute(func, args, kwargs)

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        given = set(map(_key, tensors_in((args, kwargs) if kwargs else args)))
        for tensor in tensors_in(result):
            if (key := _key(tensor)) not in given:
                self._own[key] = StorageWeakRef(tensor.untyped_storage()) if has_storage(tensor) else tensor
        return result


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
        self._slot_count = 0
        self._pins: list[object] = []
        self._written: set[int] = set()
        self._literals: set[int] = set()
        self._by_sequence_number: dict[int, Instruction] = {}
        self._next_number = compat.next_sequence_number()

    def mark(self, kind: SymptomKind, tensor: torch.Tensor, name: str | None = None) -> None:
        with compat.functions_unhooked(), compat.dispatch_modes_off():
            tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            self.program.instructions.append(Instruction(None, [self._ref(tensor)], symptom=kind, name=name))

    def note_shapes(self, weights: list[torch.Tensor]) -> None:
        for weight in weights:
            if type(weight) in PLAIN and has_storage(weight) and self._slots.get(_key(weight)) in self.program.inputs:
                ref = self._ref(weight)
                self.program.inputs[ref.slot].whole = ref

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        instruction = self._describe_op(func, args, kwargs)
        if draws := is_random(func):
            self._save_random_state(instruction, args, kwargs)
        written = list(tensors_in(written_arguments(func, args, kwargs)))
        grown = [tensor for tensor in written if has_storage(tensor) and not tensor.numel()]
        for tensor in written:
            self._copy_input_before_write(self._ref(tensor).slot)
        kwargs_before = map_nested(kwargs, torch.Tensor, self._ref) if grown else None
        given = set(map(_key, tensors_in((args, kwargs) if kwargs else args))).difference(map(_key, grown))
        result = super().execute(func, args, kwargs)
        outputs = list(tensors_in(result))
        if not written and all(_key(tensor) in given for tensor in outputs):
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
            self.program.inputs[self._new_slot(outputs[0])] = Input(_flat(outputs[0]), source)
            return result
        for tensor in outputs:
            is_new = _key(tensor) not in given
            if is_new:
                self._new_slot(tensor)
                given.add(_key(tensor))
            instruction.results.append(self._ref(tensor) if is_new else None)
        self.program.instructions.append(instruction)
        return result

    def _describe_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Instruction:
        context, node = self.context, compat.running_node()
        own_line, library = locations(site_of(sys._getframe(1)))
        instruction = Instruction(func, [], module=context.module, step=context.step, attrs=dict(context.attrs))
        instruction.location = own_line or context.location
        if self.has_guessed:
            instruction.attrs["guessed"] = True
        instruction.library = library if own_line or library else context.library
        recomputing = torch.is_grad_enabled() and not context.keeps_graph  # a checkpoint runs its forward again
        if node is not None and not recomputing:
            instruction.phase = "backward"
            forward = self._by_sequence_number.get(compat.sequence_number(node))
            if forward is not None:
                instruction.module = forward.module
                if own_line is None:
                    instruction.location, instruction.library = forward.location, library or forward.library
                if forward.op is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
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
        generators = [g for g in randomness.generators(device) if g.device.type == device.type]
        own = [given for given in (*args, *kwargs.values()) if isinstance(given, torch.Generator)]
        generator = next(iter(own + generators), None)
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

    def _copy_input_before_write(self, slot: int) -> None:
        if slot in self.program.inputs and slot not in self._written:
            self.program.inputs[slot].tensor = self.program.inputs[slot].tensor.clone()
        self._written.add(slot)

    def _new_slot(self, tensor: torch.Tensor) -> int:
        self._slots[_key(tensor)] = slot = self._slot_count
        self._slot_count += 1
        return slot

    def _ref(self, tensor: torch.Tensor) -> Ref:
        key = _key(tensor)
        slot = self._slots.get(key)
        if slot is None:
            slot = self._new_slot(tensor)
            self._pins.append(tensor)
            source, unwritten = (Source("constant"), False) if key in self._literals else self._describe(tensor)
            self.program.inputs[slot] = Input(_flat(tensor), source, unwritten=unwritten)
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
