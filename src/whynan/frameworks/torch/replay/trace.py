"""The Trace of a PyTorch step: it runs a flat program, with no autograd and no code of the user's but kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from whynan.analysis.runs import collect, survey
from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import randomness
from whynan.frameworks.torch.replay.lowering import Lowering, Stage
from whynan.frameworks.torch.replay.modes import plain_pytorch
from whynan.frameworks.torch.replay.program import Input, Instruction, Program, Ref, allocates, op_name
from whynan.frameworks.torch.tensors import (
    has_storage,
    is_finite,
    is_float,
    is_out_of_memory,
    map_nested,
    tensors_in,
    to_numpy,
    window,
)
from whynan.model.trace import Op, ReplayError, Trace, Value, Visitor
from whynan.runtime.guard import belongs_to_program

if TYPE_CHECKING:
    from whynan.frameworks.torch.replay.player import Replay
    from whynan.model.trace import Array


class ProgramTrace(Trace):
    def __init__(self, program: Program, step: int, *, framework: str = "torch", **details: Any) -> None:
        self.program = program
        self.lowering = Lowering(program)
        self.replay: Replay | None = None  # the recorded calls, while the user's program is still there
        self.failure: Any = None  # the `Failure` that made this trace, and can make it again with patched code
        self.unwritten_fill = 0.0  # what `torch.empty` holds, as real leftovers differ from run to run
        super().__init__(
            framework=framework, step=step, ops=self.lowering.ops, symptoms=self.lowering.symptoms, **details
        )

    def run(self, visit: Visitor, *, precise: bool = False) -> None:
        # No tensor here requires a gradient, but the RNN kernels only keep what their backward needs in grad mode.
        draws = any(instruction.random_state is not None for instruction in self.program.instructions)
        with compat.functions_unhooked(), plain_pytorch(draws=draws), torch.enable_grad():
            try:
                if precise:
                    self._run_precisely(visit)
                else:
                    self._run_stages(self.lowering.stages, visit, precise)
            except (RuntimeError, ReplayError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                # After a ReplayError the analysis would go on, and the blame would rest on half a step.
                raise MemoryError("there was not enough memory") from None

    def _run_stages(self, stages: list[Stage], visit: Visitor, precise: bool) -> None:
        machine = _Machine(self.program.inputs, precise, self.unwritten_fill)
        for stage in stages:
            machine.advance(stage, visit)

    def _run_precisely(self, visit: Visitor) -> None:
        """Activations are large in float64, and most runs end early. So keep none until the backward pass is due."""
        forward, answers = self.lowering.forward_stages(), dict[Value, "Array | None"]()
        self._run_stages(forward, lambda value, tensor: answers.setdefault(value, visit(value, tensor)), precise=True)
        if len(forward) < len(self.lowering.stages):
            self._run_stages(self.lowering.stages, lambda v, t: answers[v] if v in answers else visit(v, t), True)

    def reference(self, op: Op, operands: list[Array]) -> list[Array] | None:
        instruction = self.lowering.instructions.get(op)
        if instruction is None or instruction.random_state is not None or "foreach" in op_name(instruction.op):
            return None
        arrays = dict(zip(op.operands, operands, strict=True))
        if "opaque" in op.attrs:  # a Triton kernel is told its strides, so it needs the step's own layout and device
            return list(collect(self, op.outputs, lambda value, _: arrays.get(value), precise=True).values())
        given = {self.lowering.refs[value]: array for value, array in arrays.items()}

        def on_cpu(ref: Ref) -> torch.Tensor:
            tensor = torch.tensor(given[ref]) if ref in given else torch.zeros(ref.shape)
            return tensor.to(_wide(ref.dtype))

        with compat.functions_unhooked(), plain_pytorch(draws=False), contextlib.suppress(RuntimeError):
            args, kwargs = map_nested(
                map_nested((instruction.args, instruction.kwargs), Ref, on_cpu), torch.dtype, _wide
            )
            kwargs = map_nested(kwargs, torch.device, lambda _: torch.device("cpu"))
            return [to_numpy(t) for t in tensors_in(instruction.op(*args, **kwargs))]
        return None

    def export(self) -> Any:
        from whynan.frameworks.torch.replay.portable import export

        with compat.functions_unhooked():
            data, stored, tensors = export(self.program, self.lowering)
        facts = {"step": self.step, "batch_size": self.batch_size, "notes": self.notes}
        return facts | {"unwritten_fill": self.unwritten_fill} | data, stored, tensors

    @classmethod
    def restore(cls, data: dict[str, Any], tensors: dict[str, Array], framework: str) -> ProgramTrace:
        """The reverse of `export`."""
        from whynan.frameworks.torch.replay.portable import restore

        details = {"batch_size": data["batch_size"], "notes": list(data["notes"])}
        trace = cls(restore(data, tensors), data["step"], framework=framework, **details)
        trace.unwritten_fill = float(data["unwritten_fill"])
        return trace

    def suspect_unwritten_memory(self) -> None:
        """If the fault only comes back when unwritten memory holds NaN, run the step that way from now on."""
        unwritten = {op for op in self.lowering.instructions if op.name == "empty"}
        if any(value.producer in unwritten for op in self.ops for value in op.operands) and not self._fails():
            self.unwritten_fill = float("nan")
            if self._fails():
                self.notes.append("the fault came back once the memory from `empty` was filled with NaN.")

    def _fails(self) -> bool:
        taints = survey(self).taints
        return any(symptom.value in taints for symptom in self.symptoms)


def overwrite(view: torch.Tensor, array: Array) -> None:
    """Copy an array into a view. PyTorch refuses to write to an expanded axis, so only its first element is written."""
    distinct = tuple(slice(1) if step == 0 else slice(None) for step in view.stride())
    view[distinct].copy_(torch.as_tensor(array.copy()).reshape(view.shape)[distinct])


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


class _Contents(NamedTuple):
    machine: _Machine
    ref: Ref

    def is_finite(self) -> bool:
        return is_finite(self.machine.view(self.ref))

    def numpy(self) -> Array:
        return to_numpy(self.machine.view(self.ref))


@dataclass
class _Machine:
    """One run. The inputs are shared with the user's program, so each is copied before it is first changed."""

    _inputs: dict[int, Input]
    _precise: bool
    _unwritten_fill: float
    _slots: dict[int, torch.Tensor] = field(default_factory=dict)

    def advance(self, stage: Stage, visit: Visitor) -> None:
        self._visit(stage.before, visit)
        instruction = stage.instruction
        if instruction.op is not None:
            try:
                self._execute(instruction)
            except Exception as error:  # a kernel has errors of its own, as when it does not compile in float64
                if belongs_to_program(error) or is_out_of_memory(error):
                    raise
                raise ReplayError(f"{op_name(instruction.op)} failed: {error}".splitlines()[0]) from error
        self._visit(stage.after, visit)
        for slot in stage.dead:
            self._slots.pop(slot, None)

    def _visit(self, values: list[tuple[Ref, Value]], visit: Visitor) -> None:
        for ref, value in values:
            replacement = visit(value, _Contents(self, ref))
            if replacement is None:
                continue
            self._own(ref.slot)
            target = self.view(ref)
            if ref.stride is None:
                dense = torch.as_tensor(replacement.copy()).to(target.device, target.dtype)
                self._slots[ref.slot] = dense.to_sparse(layout=target.layout)
            else:
                overwrite(target, replacement)

    def _own(self, slot: int) -> None:
        if slot not in self._slots:
            tensor = self._inputs[slot].tensor
            self._slots[slot] = tensor.to(_wide(tensor.dtype) if self._precise else tensor.dtype, copy=True)

    def view(self, ref: Ref) -> torch.Tensor:
        given = self._inputs.get(ref.slot)
        if given and self._precise and is_float(given.tensor):
            self._own(ref.slot)
        base = self._slots.get(ref.slot)
        if base is None:
            base = self._inputs[ref.slot].tensor
        if ref.stride is None:
            return base
        dtype, offset = _wide(ref.dtype) if self._precise else ref.dtype, ref.offset
        if given:
            offset += (base.storage_offset() * base.element_size() - given.start) // ref.dtype.itemsize
        if dtype == base.dtype:
            tensor = base.as_strided(ref.shape, ref.stride, offset)
        else:
            tensor = window(base.untyped_storage(), dtype, offset, ref.shape, ref.stride)
        tensor = tensor.conj() if ref.conjugate else tensor
        return compat.negated_view(tensor) if ref.negative else tensor

    def _execute(self, instruction: Instruction) -> None:
        for ref in instruction.writes:
            self._own(ref.slot)
        if not self._precise:
            result = self._call(instruction, self.view)
        elif instruction.random_state is not None:
            result = self._call_unwidened(instruction)  # another dtype would draw other numbers
        else:
            try:
                result = self._call(
                    instruction, lambda a: self.view(a) if type(a) is Ref else _wide(a), (Ref, torch.dtype)
                )
            except RuntimeError:
                if "opaque" in instruction.attrs:  # narrowed copies would not have the strides that it is told
                    raise
                result = self._call_unwidened(instruction)
        for made, tensor in zip(instruction.results, tensors_in(result), strict=False):
            if made is not None:
                self._slots[made.slot] = self._laid_out(tensor, made)
                if allocates(instruction.op):
                    tensor.fill_(self._unwritten_fill if is_float(tensor) else 0)

    def _call(self, instruction: Instruction, convert: Callable[[Any], Any], kinds: Any = Ref) -> Any:
        """Run the op, with each argument of these kinds converted."""
        args, kwargs = map_nested((instruction.args, instruction.kwargs), kinds, convert)
        if instruction.random_state is not None:
            randomness.default_generator(torch.device(instruction.device)).set_state(instruction.random_state)
        return instruction.op(*args, **kwargs)

    def _call_unwidened(self, instruction: Instruction) -> Any:
        narrow: dict[Ref, torch.Tensor] = {}

        def narrowed(ref: Ref) -> torch.Tensor:
            return narrow.setdefault(ref, self.view(ref).to(ref.dtype))

        result = self._call(instruction, narrowed)
        for ref in instruction.writes:
            self.view(ref).copy_(narrow[ref])
        return result

    def _laid_out(self, tensor: torch.Tensor, ref: Ref) -> torch.Tensor:
        """Later ops address the result's storage, so it must have the layout that it had when it was captured."""
        dtype = _wide(ref.dtype) if self._precise else ref.dtype
        if ref.stride is None or not has_storage(tensor):
            return tensor.to(dtype)
        if tensor.shape != ref.shape:
            raise ValueError(f"its result has shape {list(tensor.shape)}, and had {list(ref.shape)}")
        if (tensor.dtype, tensor.stride(), tensor.storage_offset()) == (dtype, ref.stride, ref.offset):
            return tensor
        flat = torch.empty(ref.byte_range[1] // ref.dtype.itemsize, dtype=dtype, device=tensor.device)
        flat.as_strided(ref.shape, ref.stride, ref.offset).copy_(tensor)
        return flat
