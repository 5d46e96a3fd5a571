"""Read a safetensors file a piece at a time. The library's own reader has no bfloat16 without a framework."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from whynan.hazards.checkpoint import CHUNK_ELEMENTS, Stored
from whynan.model.errors import InputError

if TYPE_CHECKING:
    from whynan.model.trace import Array

# How each dtype is stored, and how to get from there to floats that are NaN, infinite and negative in the same places.
_FLOATS: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "F64": ("<f8", np.asarray),
    "F32": ("<f4", np.asarray),
    "F16": ("<f2", np.asarray),
    "BF16": ("<u2", lambda bits: (bits.astype(np.uint32) << 16).view(np.float32)),
    "F8_E5M2": ("u1", lambda bits: (bits.astype(np.uint16) << 8).view(np.float16)),
    "F8_E4M3": ("i1", lambda bits: np.where(bits & 0x7F == 0x7F, np.nan, np.sign(bits) * (bits & 0x7F))),
    "F8_E4M3FNUZ": ("i1", lambda bits: np.where(bits == -128, np.nan, bits)),
    "F8_E5M2FNUZ": ("i1", lambda bits: np.where(bits == -128, np.nan, bits)),
    "F8_E8M0": ("u1", lambda bits: np.where(bits == 255, np.nan, 1.0)),
    "C64": ("<c8", np.asarray),
}


def read(path: Path, gaps: list[str]) -> Iterator[Stored]:
    """The tensors that it cannot read are added to `gaps`."""
    try:
        safe_open(path, framework="numpy")  # it checks the header against the file's length
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is no safetensors file: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        start = file.tell()
        for name, entry in header.items():
            dtype, (first, last) = entry["dtype"], entry["data_offsets"]
            if dtype in _FLOATS:
                yield Stored(name, tuple(entry["shape"]), _chunks(file, start + first, start + last, dtype))
            elif not dtype.startswith(("I", "U", "BOOL", "F4", "F6_")):  # these have no NaN or Inf
                gaps.append(f"the tensors of dtype {dtype} in {path}")


def _chunks(file: BinaryIO, start: int, end: int, dtype: str) -> Iterator[Array]:
    stored, decode = _FLOATS[dtype]
    size = CHUNK_ELEMENTS * np.dtype(stored).itemsize
    for offset in range(start, end, size):
        file.seek(offset)
        yield decode(np.frombuffer(file.read(min(size, end - offset)), stored))
