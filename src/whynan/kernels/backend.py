"""What a framework gives to `whynan probe`: a catalogue of calls, and the source code that runs one of them.

A call is text. The probe runs that text and prints the same text as the reproducer, so the two cannot drift apart.
"""

from __future__ import annotations

import platform
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from whynan.model.trace import Array

Direction = Literal["forward", "backward"]
Scale = Literal["small", "wide", "deep"]
SCALES: tuple[Scale, ...] = ("small", "wide", "deep")
DTYPES = ("float32", "float64", "bfloat16", "float16")
UPSTREAM = "grad"  # the operand that only a backward pass has

# Each named axis at the three scales. Kernels choose their code by size: small fits in no SIMD register, and the
# large sizes are odd, so that they fill some registers and leave a tail.
AXES = {
    "length": (3, 37, 37),
    "rows": (2, 5, 5),
    "queries": (2, 5, 5),
    "features": (4, 8, 8),
    "height": (4, 13, 4),
    "width": (5, 83, 5),
    "channels": (2, 2, 19),
}


@dataclass(frozen=True)
class Argument:
    """Random values from `low` to `high`. An axis is a number, or a name from `AXES` whose size is varied."""

    shape: tuple[int | str, ...]
    low: float = -2
    high: float = 2
    integer: bool = False
    differentiable: bool = True


def real(*shape: int | str) -> Argument:
    return Argument(shape)


def positive(*shape: int | str) -> Argument:
    return Argument(shape, 0.5, 2)


def fraction(*shape: int | str) -> Argument:
    return Argument(shape, 0.1, 0.9)


def fixed(*shape: int | str) -> Argument:
    """A positive operand that has no gradient, such as a running variance."""
    return Argument(shape, 0.5, 2, differentiable=False)


def indices(*shape: int | str, below: int) -> Argument:
    return Argument(shape, 0, below, integer=True, differentiable=False)


@dataclass(frozen=True, eq=False)
class Kernel:
    """One op in one of its modes. `call` is an expression of the operands' names that gives one tensor."""

    op: str
    call: str
    operands: Mapping[str, Argument]
    documented: str | None = None  # what the op is meant to do with NaN, if that is not to pass it on

    @property
    def floats(self) -> list[str]:
        return [name for name, operand in self.operands.items() if not operand.integer]

    @property
    def trained(self) -> list[str]:
        return [name for name, operand in self.operands.items() if operand.differentiable]

    def sizes(self, scale: Scale) -> dict[str, int]:
        axes = (axis for operand in self.operands.values() for axis in operand.shape if isinstance(axis, str))
        return {axis: AXES[axis][SCALES.index(scale)] for axis in axes}


def family(
    names: str, call: str, modes: Sequence[str] = ("",), /, documented: str | None = None, **operands: Argument
) -> list[Kernel]:
    """A kernel for each of the space-separated `names` in each mode. `call` holds `{op}` and `{mode}`."""
    return [
        Kernel(name.rpartition(".")[2], call.format(op=name, mode=mode).replace(", )", ")"), operands, documented)
        for name in names.split()
        for mode in modes
    ]


@dataclass(frozen=True)
class Setting:
    """How a kernel is run."""

    dtype: str = "float32"
    direction: Direction = "forward"
    execution: str = "eager"
    layout: str = "contiguous"


@dataclass(frozen=True)
class KernelCode:
    """`setup` runs once. `body` starts from NumPy arrays, and sets `y`, or `grads` in a backward pass."""

    setup: list[str]
    body: list[str]


@dataclass(frozen=True)
class Round:
    """One pass over the catalogue, or over the ops named in `only`."""

    setting: Setting
    scales: tuple[Scale, ...] = SCALES
    only: tuple[str, ...] | None = None


class Backend(ABC):
    """A framework on one device. A device that it does not have raises `InputError`."""

    kernels: Sequence[Kernel]
    rounds: Sequence[Round]  # the default sweep, with what matters most first
    executions: Sequence[str]
    layouts: Sequence[str] = ("contiguous",)
    compiling: Sequence[str]  # the executions in which each new shape costs a compilation
    device: str

    @abstractmethod
    def __init__(self, device: str | None) -> None: ...

    @abstractmethod
    def hardware(self) -> dict[str, str]:
        """What decides, with the libraries' versions, which kernel runs."""

    @abstractmethod
    def program(self, kernel: Kernel, setting: Setting) -> KernelCode: ...

    def numpy(self, tensor: Any) -> Array:
        """The tensor's values in float64."""
        return np.asarray(tensor).astype(np.float64)

    def shape_program(self, kernel: Kernel, dtype: str) -> KernelCode:
        """The cheapest program whose `y` has the shape of the kernel's output."""
        return self.program(kernel, Setting(dtype))


def processor() -> str:
    """The CPU's architecture and its widest vector instructions, where the system tells."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as file:
            flags = file.read(8192).split()
    except OSError:
        flags = []
    names = {"avx512f": "AVX-512", "avx2": "AVX2", "sve": "SVE", "asimd": "NEON"}
    return " ".join([platform.machine(), *[name for flag, name in names.items() if flag in flags][:1]])
