"""Small numeric helpers that hold for every dtype."""

from __future__ import annotations

import math
from enum import Enum
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from whynan.model.trace import Array

Index = tuple[int, ...]
_MAX_LISTED = 6


class Taint(Enum):
    """The worst that an array holds."""

    NAN = "NaN"
    PLUS = "inf"
    MINUS = "-inf"
    BOTH = "±inf"


def ordinary(array: Any) -> Array:
    """The array in a dtype that NumPy itself computes with, which bfloat16 and float8 are not."""
    array = np.asarray(array)
    return array if array.dtype.isbuiltin == 1 or array.dtype.kind in "biuc" else array.astype(np.float32)


def taint_of(array: Array) -> Taint | None:
    if array.size == 0 or array.dtype.kind not in "fc":
        return None
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag])
    high = array.max()  # unlike some frameworks' kernels, NumPy's max keeps a NaN
    if np.isnan(high):
        return Taint.NAN
    plus, minus = high == math.inf, array.min() == -math.inf
    return Taint.BOTH if plus and minus else Taint.PLUS if plus else Taint.MINUS if minus else None


def is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


# The formats that NumPy lacks: the largest value, the bits after the point, and the smallest normal exponent.
NARROW_FLOATS = {
    "bfloat16": ((2 - 2.0**-7) * 2.0**127, 7, -126),
    "float8_e3m4": (15.5, 4, -2),
    "float8_e4m3": (240.0, 3, -6),
    "float8_e4m3b11fnuz": (30.0, 3, -10),
    "float8_e4m3fn": (448.0, 3, -6),
    "float8_e4m3fnuz": (240.0, 3, -7),
    "float8_e5m2": (57344.0, 2, -14),
    "float8_e5m2fnuz": (57344.0, 2, -15),
}


def limits(dtype: str) -> Any:
    """`finfo` of a floating-point dtype, and of float64 for any other."""
    if dtype in ("float16", "float32", "float64", "complex64", "complex128"):
        return np.finfo(dtype)
    if dtype not in NARROW_FLOATS:
        return np.finfo("float64")
    largest, bits, exponent = NARROW_FLOATS[dtype]
    return SimpleNamespace(
        max=largest, eps=2.0**-bits, smallest_normal=2.0**exponent, smallest_subnormal=2.0 ** (exponent - bits)
    )


def peak(array: Array | float) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(np.asarray(array)).astype(np.float64, copy=False)
    return float(magnitudes.max(initial=0.0, where=np.isfinite(magnitudes)))


def first(mask: Array) -> Index:
    return tuple(int(i) for i in np.unravel_index(int(np.argmax(mask)), np.shape(mask)))


def broadcast_index(index: Index, shape: tuple[int, ...]) -> Index | None:
    """The element of an operand with this shape that broadcasting puts at `index`."""
    if len(shape) > len(index):
        return None
    own = tuple(0 if size == 1 else i for i, size in zip(index[len(index) - len(shape) :], shape, strict=True))
    return own if all(i < size for i, size in zip(own, shape, strict=True)) else None


def scalar(element: Any) -> float:
    return float(abs(element) if np.iscomplexobj(element) else element)


def show(number: float) -> str:
    """Few digits, but never so few that 1.0000001 reads as 1."""
    if math.isnan(number):
        return "NaN"
    text = f"{number + 0.0:.4g}" if abs(number) < 1e4 or abs(number) >= 1e6 else f"{number:.0f}"
    if abs(float(text)) == 1 != abs(number):
        return f"{number:.9g}" if abs(abs(number) - 1) > 1e-8 else repr(number)
    return text


def show_index(index: tuple[Any, ...]) -> str:
    return f"[{', '.join(map(str, index))}]" if index else ""


def every_one(count: int) -> str:
    return "both" if count == 2 else f"all {count}"


def listed(noun: str, numbers: list[int] | Array) -> str:
    more = f" and {len(numbers) - _MAX_LISTED} more" if len(numbers) > _MAX_LISTED else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MAX_LISTED]))}{more}"
