"""A call can only be run again while its inputs exist, so those that it consumes are copied first."""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import jax

from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.compat import Copies, Program
from whynan.frameworks.jax.record.plan import plan_program

_CHEAP_TO_COPY = 2**26  # bytes
_MAX_FILL = 0.85  # of a device's memory, since an allocator cannot use all of it

# Whether each program's copies stay on the device. None until it has run once, and shown what it needs itself.
_stays: weakref.WeakKeyDictionary[Program, bool | None] = weakref.WeakKeyDictionary()


def consumed(inputs: Sequence[Any], donated: Sequence[bool]) -> list[Any]:
    """JAX has its own error for an array that is gone already."""
    given = (array for array in itertools.compress(inputs, donated) if isinstance(array, jax.Array))
    return [array for array in given if not array.is_deleted()]


def is_worth_copying(program: Program, donated: list[Any]) -> bool:
    """Outside training, a large buffer such as a cache matters more than a replay."""
    return plan_program(program) is not None or sum(array.nbytes for array in donated) <= _CHEAP_TO_COPY


def copy(program: Program, donated: list[Any]) -> Copies:
    if _stays.get(program) is None:
        _stays[program] = _has_room(donated) if program in _stays else None
    staying = donated if _stays[program] else list(filter(arrays.is_key, donated))
    leaving = [] if _stays[program] else list(itertools.filterfalse(arrays.is_key, donated))
    with jax.transfer_guard("allow"):
        copies = [*(compat.copy_on_device(staying) if staying else ()), *(arrays.to_numpy(array).copy() for array in leaving)]
    return dict(zip(map(id, (*staying, *leaving)), copies, strict=True))


def _has_room(donated: list[Any]) -> bool:
    """A CPU reports no memory, and its copy is quickest in NumPy."""
    needed: collections.Counter[Any] = collections.Counter()
    for array in itertools.filterfalse(arrays.is_key, donated):
        for shard in array.addressable_shards:
            needed[shard.device] += shard.data.nbytes
    return all(fits(size, device.memory_stats() or {}) for device, size in needed.items())


def fits(size: int, memory: dict[str, int]) -> bool:
    return memory.get("peak_bytes_in_use", 0) + size < _MAX_FILL * memory.get("bytes_limit", 0)
