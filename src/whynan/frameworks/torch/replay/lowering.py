"""Turn a program, which writes in place through views, into the Trace's ops on unchanging values."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from whynan.frameworks.torch.replay import names
from whynan.frameworks.torch.replay.program import Instruction, Program, Ref, refs_in
from whynan.model.trace import Op, Source, Symptom, Value


@dataclass
class Stage:
    """An instruction, with the values to visit round it and the slots that are dead after it."""

    instruction: Instruction
    before: list[tuple[Ref, Value]] = field(default_factory=list)
    after: list[tuple[Ref, Value]] = field(default_factory=list)
    dead: list[int] = field(default_factory=list)


@dataclass
class _Slot:
    views: dict[Ref, Value] = field(default_factory=dict)  # those read since the last write
    writes: list[tuple[Ref, Value]] = field(default_factory=list)  # together they make up the contents


def _note_deaths(stages: list[Stage]) -> list[Stage]:
    last_use: dict[int, Stage] = {}
    for stage in stages:
        instruction = stage.instruction
        for ref in refs_in([instruction.args, instruction.kwargs, instruction.results]):
            last_use[ref.slot] = stage
    for slot, stage in last_use.items():
        stage.dead.append(slot)
    return stages


class Lowering:
    def __init__(self, program: Program) -> None:
        self.ops: list[Op] = []
        self.symptoms: list[Symptom] = []
        self.stages: list[Stage] = []
        self.instructions: dict[Op, Instruction] = {}
        self.refs: dict[Value, Ref] = {}
        self._inputs = program.inputs
        self._slots: dict[int, _Slot] = {}
        self._lowered: dict[Instruction | None, Op] = {}
        for instruction in program.instructions:
            self.stages.append(Stage(instruction))
            self._lower(self.stages[-1])
        _note_deaths(self.stages)

    def forward_stages(self) -> list[Stage]:
        """Those before the first backward op, which keep nothing alive for it."""
        forward = itertools.takewhile(lambda stage: stage.instruction.phase != "backward", self.stages)
        return _note_deaths([Stage(stage.instruction, stage.before, stage.after) for stage in forward])

    def _lower(self, stage: Stage) -> None:
        instruction = stage.instruction
        if instruction.symptom:
            ref = instruction.args[0]
            is_buffer = ref.slot in self._inputs and self._inputs[ref.slot].source.role == "buffer"
            subject = "the running statistics" if instruction.symptom == "weight" and is_buffer else None
            subject = instruction.name if instruction.symptom in ("output", "loss") else subject
            self.symptoms.append(Symptom(instruction.symptom, self._read(ref, stage), instruction.name, subject))
            return
        parts = [
            (name, [self._read(a, stage) if isinstance(a, Ref) else a for a in operands], results)
            for name, operands, results in names.split(instruction)
        ]
        for name, inputs, results in parts:
            outputs = [self._write(ref, stage) for ref in results]
            for scratch in outputs[1:] if name in names.ONE_RESULT else ():
                scratch.dtype = "scratch"
            op = self._emit(name, inputs, outputs, instruction)
            op.attrs = names.attributes(name, instruction)
            given = self._inputs.get(results[0].slot) if results else None
            if given and given.source.role in ("weight", "buffer"):
                op.attrs["sets"] = given.source.name
            op.forward = self._lowered.get(instruction.forward)
            self.instructions[op], self._lowered[instruction] = instruction, op

    def _emit(self, name: str, inputs: list[Value | float], outputs: list[Value], at: Instruction) -> Op:
        op = Op(name, inputs, outputs, at.phase, at.location, at.library, at.module, step=at.step)
        self.ops.append(op)
        return op

    def _value(self, ref: Ref, source: Source | None = None) -> Value:
        value = Value(ref.shape, str(ref.dtype).removeprefix("torch."), source=source)
        self.refs[value] = ref
        return value

    def _read(self, ref: Ref, stage: Stage) -> Value:
        slot = self._slots.setdefault(ref.slot, _Slot())
        if ref in slot.views:
            return slot.views[ref]
        given = self._inputs.get(ref.slot)
        value = slot.views[ref] = self._value(ref)
        if given and not slot.writes and given.unwritten:
            self._emit("empty", [], [value], Instruction(None, [], phase="input", location=given.source.location))
        elif given and not slot.writes:
            value.source = given.source
        else:
            start, end = ref.byte_range
            overlapping = [v for r, v in slot.writes if r.byte_range[0] < end and start < r.byte_range[1]]
            parts = overlapping or [v for _, v in slot.writes]
            if any(part.dtype == "scratch" for part in parts):
                value.dtype = "scratch"
            maker = parts[-1].producer
            op = self._emit("move", list(parts), [value], stage.instruction)
            if maker is not None:  # a view belongs with the op that filled the storage
                op.phase, op.location, op.library, op.module = maker.phase, maker.location, None, maker.module
        stage.before.append((ref, value))
        return value

    def _write(self, ref: Ref, stage: Stage) -> Value:
        slot = self._slots.setdefault(ref.slot, _Slot())
        given = self._inputs.get(ref.slot)
        if given and not slot.writes and ref.stride is not None and ref.size < given.tensor.numel():
            whole = Ref(ref.slot, given.tensor.dtype, (given.tensor.numel(),), (1,), given.start // ref.dtype.itemsize)
            slot.writes.append((whole, self._read(whole, stage)))
        start, end = ref.byte_range
        if ref.size * ref.dtype.itemsize == end - start:
            slot.writes = [(r, v) for r, v in slot.writes if not start <= r.byte_range[0] <= r.byte_range[1] <= end]
        value = self._value(ref)
        slot.writes = [(r, v) for r, v in slot.writes if r != ref] + [(ref, value)]
        slot.views = {ref: value}
        stage.after.append((ref, value))
        return value
