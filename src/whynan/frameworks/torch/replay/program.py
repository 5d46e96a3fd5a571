"""A step as a flat list of ATen ops on numbered storages. Of the user's code it needs only the kernels."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record.kernels import Kernel
from whynan.frameworks.torch.tensors import map_nested
from whynan.model.finding import Location, Phase
from whynan.model.trace import Source, SymptomKind
from whynan.ops.vocabulary import names

_UPDATES_STATISTICS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_impl_index")
_DOES_NOT_READ = names(
    "copy_ fill_ zero_ uniform_ normal_ bernoulli_ random_ exponential_ empty_like zeros_like ones_like full_like "
    "rand_like randn_like randint_like new_empty new_empty_strided new_zeros new_ones new_full"
)


@dataclass(frozen=True)
class Ref:
    """A tensor, as a view of a slot. A slot is a storage; a sparse tensor has one to itself, and no `stride`."""

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None = None
    offset: int = 0
    conjugate: bool = False
    negative: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_range(self) -> tuple[int, int]:
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.stride or (), strict=False)) + 1
        return self.offset * self.dtype.itemsize, (self.offset + reach * bool(self.size)) * self.dtype.itemsize


@dataclass(eq=False)
class Instruction:
    op: Any  # an OpOverload or a Kernel; None marks a symptom in `args[0]`
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: list[Ref | None] = field(default_factory=list)  # for each returned tensor, unless it is an argument
    phase: Phase = "forward"
    location: Location | None = None
    library: Location | None = None
    module: str | None = None
    forward: Instruction | None = None
    step: int | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    random_state: torch.Tensor | None = None
    device: str = "cpu"  # whose generator `random_state` belongs to
    symptom: SymptomKind | None = None
    name: str | None = None  # the symptom's

    @functools.cached_property
    def writes(self) -> list[Ref]:
        return [] if self.op is None else refs_in(written_arguments(self.op, self.args, self.kwargs))

    @functools.cached_property
    def reads(self) -> list[Ref]:
        """The tensors whose values matter, which leaves out those that only give a shape or take the result."""
        if self.op is None:
            return list(self.args)
        outs = () if is_opaque(self.op) else _out_arguments(self.op)
        args = self.args[1:] if op_name(self.op) in _DOES_NOT_READ else self.args
        return refs_in([args, [value for name, value in self.kwargs.items() if name not in outs]])


@dataclass
class Input:
    """A slot's contents before the step."""

    tensor: torch.Tensor  # flat, unless it is sparse
    source: Source
    start: int = 0  # the byte of the slot at which `tensor` begins
    unwritten: bool = False  # allocated at `source.location`, and never filled
    whole: Ref | None = None  # the parameter or buffer in its own shape


@dataclass
class Program:
    inputs: dict[int, Input] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)

    def prune(self) -> None:
        """Drop what no symptom depends on, and the parts of the inputs that nothing reads."""
        needed: set[int] = set()
        kept: list[Instruction] = []
        forwards = {id(instruction.forward) for instruction in self.instructions}
        ranges: dict[int, list[tuple[int, int]]] = {}
        for instruction in reversed(self.instructions):
            made = [*instruction.writes, *filter(None, instruction.results)]
            if instruction.op is None or id(instruction) in forwards or any(ref.slot in needed for ref in made):
                kept.append(instruction)
                for ref in refs_in([instruction.args, instruction.kwargs]):
                    needed.add(ref.slot)
                    if ref.slot in self.inputs and ref.stride is not None:
                        ranges.setdefault(ref.slot, []).append(ref.byte_range)
        self.instructions = kept[::-1]
        self.inputs = {slot: given for slot, given in self.inputs.items() if slot in needed}
        for slot, spans in ranges.items():
            given = self.inputs[slot]
            spans += [given.whole.byte_range] if given.whole else []
            size = given.tensor.element_size()
            given.start = min(start for start, _ in spans) // 16 * 16
            given.tensor = given.tensor[given.start // size : -(-max(end for _, end in spans) // size)]


def refs_in(item: Any) -> list[Ref]:
    found: list[Ref] = []
    map_nested(item, Ref, found.append)
    return found


def op_name(op: Any) -> str:
    return op.name if type(op) is Kernel else _name_in_schema(op)


def is_opaque(op: Any) -> bool:
    """Whether it is a `Kernel`, or an operator that an extension or the program has registered."""
    return getattr(op, "namespace", None) not in ("aten", "prim", "prims")


def allocates(op: Any) -> bool:
    """Whether its result is memory that nothing has written."""
    return op_name(op).startswith(("empty", "new_empty"))


@functools.cache
def _name_in_schema(op: Any) -> str:
    return compat.schema(op).name.removeprefix("aten::")


@functools.cache
def _out_arguments(op: Any) -> set[str]:
    return {argument.name for argument in compat.schema(op).arguments if argument.is_out}


@functools.cache
def _written_positions(op: Any) -> list[tuple[int, str]]:
    if torch.Tag.inplace_view in op.tags:
        return []
    arguments = enumerate(compat.schema(op).arguments)
    return [(i, argument.name) for i, argument in arguments if argument.alias_info and argument.alias_info.is_write]


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if op_name(op) in _UPDATES_STATISTICS:  # their schemas do not admit it
        return list(args[3:5]) if args[5] else []
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_positions(op)]


def argument(instruction: Instruction, name: str, default: Any = None) -> Any:
    for position, declared in enumerate(compat.schema(instruction.op).arguments):
        if declared.name == name:
            given = instruction.args[position] if position < len(instruction.args) else instruction.kwargs.get(name)
            return default if given is None else given
    return default
