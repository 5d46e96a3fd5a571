"""Notice the writes that no op makes. A kernel of an extension writes through a pointer, which no mode sees."""

from __future__ import annotations

from typing import Any

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.tensors import flat, in_memory

UNWRITTEN_BYTE = 3  # a tiny number in every float format, which no kernel is likely to write throughout


def checksum(tensor: torch.Tensor) -> int:
    """Of its whole storage. It is reduced on the device."""
    data = flat(tensor).view(torch.uint8)
    return int((data if len(data) % 4 else data.view(torch.int32)).sum(dtype=torch.int32))


def have_changed(item: Any, checksums: dict[int, int]) -> bool:
    """Whether one of these tensors differs from its entry in `checksums`, which is then brought up to date.

    One that has no entry counts if PyTorch does not own its memory, since another library has filled it then.
    """
    found = False
    for tensor in in_memory(item):
        key, now = compat.storage_key(tensor), checksum(tensor)
        found |= checksums.get(key, now if tensor.untyped_storage().resizable() else None) != now
        checksums[key] = now
    return found
