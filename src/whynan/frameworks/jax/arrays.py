"""Looking at JAX arrays from the host.

Of an array that spans processes, only this process's part is ever read. To ask for more would take a collective, which
the other processes do not expect.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from whynan.frameworks.jax import compat


@functools.cache
def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and _is_key_dtype(array.dtype)


@functools.cache
def _is_key_dtype(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def spans_processes(array: Any) -> bool:
    return not getattr(array, "is_fully_addressable", True)


def to_numpy(array: Any) -> Any:
    """The values that this process holds, laid out as `jax.make_array_from_process_local_data` takes them."""
    array = jax.random.key_data(array) if is_key(array) else array
    if not spans_processes(array):
        return np.asarray(array)
    parts = _own_parts(array)

    def block(corner: tuple[int, ...]) -> Any:
        if corner in parts:
            return np.asarray(parts[corner])
        return [block((*corner, start)) for start in sorted({other[len(corner)] for other in parts})]

    return np.block(block(()))


def _own_parts(array: Any) -> dict[tuple[int, ...], Any]:
    """This process's different shards, by where each begins."""
    return {tuple(axis.start or 0 for axis in shard.index): shard.data for shard in array.addressable_shards}


def is_finite(array: Any) -> bool:
    return not is_float(array.dtype) or bool(np.isfinite(to_numpy(array)).all())


def has_nan(array: Any) -> bool:
    return is_float(array.dtype) and bool(np.isnan(to_numpy(array)).any())


def is_spoiled(weight: Any) -> bool:
    """Whether a weight is known to hold NaN or +inf. Log-probabilities may be trained at -inf."""
    return not (is_gone(weight) or (to_numpy(weight) < math.inf).all())


def is_gone(array: Any) -> bool:
    """Whether it was donated or deleted."""
    return isinstance(array, jax.Array) and array.is_deleted()


def looks_deliberate(array: Any) -> bool:
    """Whether the infinities in an array are those of a mask, of log-probabilities, or of a best score so far."""
    if is_finite(array) or has_nan(array):
        return False
    values = to_numpy(array).astype(np.float64)
    return bool((values <= 0).all() or not values[np.isfinite(values)].any())


def on_one_device(value: Any, aval: Any) -> Any:
    """An argument as JAX itself would have converted it, gathered from its shards."""
    if is_key(value):
        return jax.random.wrap_key_data(to_numpy(value), impl=jax.random.key_impl(value))
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    return to_numpy(value).astype(aval.dtype, copy=False)


class Measurement:
    """One number for each array: the value of a scalar, or else the sum of squares. Asking for it does not wait.

    It is computed apart from the program's own step. Folded into that step, it would change how XLA fuses the step,
    and with that the last bits of its results.
    """

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._arrays = arrays
        self._parts: list[tuple[Sequence[int], Any]] = []
        if not _only_one_cpu():
            groups: dict[Any, list[tuple[int, Any]]] = {}
            for index, array in enumerate(arrays):
                for part in _own_parts(array).values() if spans_processes(array) else [array]:
                    groups.setdefault(compat.device_order(part), []).append((index, part))
            with compat.aside():
                for group in groups.values():
                    indices, parts = zip(*group, strict=True)
                    self._parts.append((indices, _measure(parts)))

    def is_ready(self) -> bool:
        awaited = [numbers for _, numbers in self._parts] or self._arrays[-1:]
        return all(array.is_deleted() or array.is_ready() for array in awaited)

    def numbers(self) -> list[float]:
        if not self._parts:
            with np.errstate(all="ignore"):
                return [0.0 if array.is_deleted() else _measure_on_host(array) for array in self._arrays]
        numbers = [0.0] * len(self._arrays)
        for group, measured in self._parts:
            for index, number in zip(group, jax.device_get(measured).tolist(), strict=True):
                numbers[index] += number
        return numbers


def is_sound(arrays: Sequence[Any]) -> bool:
    """Whether the floats among the arrays have finite sums of squares. It waits for them."""
    floats = [array for array in arrays if is_float(array.dtype) and not is_gone(array)]
    return math.isfinite(sum(Measurement(floats).numbers()))


def norm(array: Any, number: float) -> float:
    """An array's norm from its number in a measurement, which can overflow although the array is finite."""
    if math.prod(array.shape) == 1:
        return abs(number)
    if math.isinf(number):
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(np.abs(to_numpy(array)).astype(np.float64).ravel()))
    return math.sqrt(abs(number))


@functools.cache
def _only_one_cpu() -> bool:
    return [device.platform for device in jax.devices()] == ["cpu"]


def _measure_on_host(array: Any) -> float:
    values = np.asarray(array)  # a view; this thread reads it while JAX's threads run the next step
    if values.itemsize < 4:
        values = values.astype(np.float32)
    return float(values.item().real if values.size == 1 else np.vdot(values, values).real)


@jax.jit
def _measure(arrays: Sequence[Any]) -> Any:
    wide = [array.astype(jnp.float32) if array.dtype.itemsize < 4 else array for array in arrays]
    numbers = [jnp.sum(array.real if array.size == 1 else jnp.square(jnp.abs(array))) for array in wide]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.stack(numbers)
