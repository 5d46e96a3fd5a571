"""A call can only be run again while its inputs exist, so those that it consumes are copied, or computed again."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.compat import Copies, Program
from whynan.frameworks.jax.dataflow import primitives
from whynan.frameworks.jax.record.plan import plan_program
from whynan.runtime.journal import Journal

_CHEAP_TO_COPY = 2**26  # bytes
_MAX_FILL = 0.85  # of a device's memory, since an allocator cannot use all of it


def consumed(inputs: Sequence[Any], donated: Sequence[bool]) -> list[Any]:
    """JAX has its own error for an array that is gone already."""
    given = (array for array in itertools.compress(inputs, donated) if isinstance(array, jax.Array))
    return [array for array in given if not array.is_deleted()]


def is_worth_copying(program: Program, donated: list[Any]) -> bool:
    """Outside training, a large buffer such as a cache matters more than a replay."""
    return plan_program(program) is not None or _size(donated) <= _CHEAP_TO_COPY


class _Input:
    """A value that no call of the journal made. It stays where it is for as long as the program passes it again."""

    def __init__(self, value: Any) -> None:
        self.value, self._format = value, None
        self.is_copy = False

    def copy(self) -> None:
        array, self.is_copy = self.value, True
        self.value = _copy(array)
        if isinstance(array, compat.ArrayImpl) and array.committed:
            self._format = array.format

    def load(self) -> Any:
        if arrays.is_key(self.value):  # a run may consume it
            return _copy(self.value)
        return jax.device_put(self.value, self._format) if self._format else self.value


class _Call(NamedTuple):
    run: Callable[..., Sequence[Any]]
    inputs: list[Any]  # each an `_Input`, or a position among the results of the call before


class Donations:
    """One thread's. A step that is fed the results of the one before goes into the journal, and is not copied."""

    def __init__(self) -> None:
        self._journal = Journal()
        self._results: list[weakref.ref[Any]] = []  # of the latest step
        self._weight: int | None = None  # where the call under way gives one, if it is such a step
        self._has_run: weakref.WeakSet[Program] = weakref.WeakSet()

    def keep(self, program: Program, run: Callable[..., Any], inputs: Sequence[Any], donated: list[Any]) -> Copies:
        """Prepare for a call that consumes `donated`. `run` makes that call again, on other inputs."""
        journal, gone, self._weight = self._journal, set(map(id, donated)), _weight_of(program)
        if self._weight is not None:
            made, self._results = {id(weak()): position for position, weak in enumerate(self._results)}, []
            if len(gone & made.keys()) > len(gone) / 2 and not journal.is_resting():
                return self._add(run, inputs, gone, made)
            journal.end()
        # This may happen in every step, so the copy stays on the device once a run has shown that there is room.
        stays = program in self._has_run and _has_room(donated)
        self._has_run.add(program)
        return dict(
            zip(map(id, donated), compat.copy_on_device(donated) if stays else map(_copy, donated), strict=True)
        )

    def note_results(self, outputs: Sequence[Any]) -> None:
        """The call that `keep` was last told of has returned. If the program drops its weights, the journal ends."""
        if self._weight is not None:
            self._results = list(map(weakref.ref, outputs))
            self._results[self._weight] = weakref.ref(outputs[self._weight], lambda _: self._journal.end())

    def _add(self, run: Any, inputs: Sequence[Any], gone: set[int], made: dict[int, int]) -> Copies:
        """Add a step to the journal, with the batch of the one before. If there is no room, copy its state instead."""
        journal = self._journal
        # A program may refill a NumPy array.
        lasting = {id(value) for value in inputs if not isinstance(value, np.ndarray)} - gone

        held = {id(item.value): item for call in journal.calls[-1:] for item in _outside(call.inputs)}
        known: dict[int, Any] = held | made
        items = [known[id(value)] if id(value) in known else _Input(value) for value in inputs]
        leaving = [item.value for item in {*held.values(), *_outside(items)} if id(item.value) not in lasting]
        goes_on = journal.has_room(_size(leaving)) and not any(map(arrays.is_gone, leaving))
        if not goes_on:
            held, items = {}, list(map(_Input, inputs))
        with contextlib.nullcontext() if goes_on else journal.copying(_size(a for a in inputs if id(a) in made)):
            for item in {*held.values(), *_outside(items)}:
                if id(item.value) not in lasting:
                    item.copy()
        journal.calls.append(_Call(run, items))
        compute = functools.cache(functools.partial(self._inputs_of, journal.calls, len(journal.calls)))

        def contents(position: int, array: Any) -> Any:
            return compute()[position] if compute() else array

        return {id(a): functools.partial(contents, position, a) for position, a in enumerate(inputs) if id(a) in gone}

    def _inputs_of(self, calls: list[_Call], count: int) -> list[Any]:
        """Compute again what the last of `count` calls was given. It is empty if that cannot be done."""
        self._journal.was_needed()
        for making_room in (contextlib.nullcontext, self._parked):
            with contextlib.suppress(RuntimeError, TypeError, ValueError), compat.aside(), making_room():
                return _run_to_last(calls[:count])
        return []

    @contextlib.contextmanager
    def _parked(self) -> Iterator[None]:
        """Move the program's state to the host for a while. A device that it fills has no room to run the steps."""
        live = (array for weak in self._results if isinstance(array := weak(), compat.ArrayImpl))
        parked = [(array, _copy(array)) for array in live if not array.is_deleted()]
        try:
            for array, _ in parked:
                compat.free(array)
            yield
        finally:
            for array, values in parked:
                compat.replace_contents(array, values)


def _run_to_last(calls: list[_Call]) -> list[Any]:
    """The same compiled code runs on the same values, and no Python of the program's."""
    results: Sequence[Any] = ()
    for run, inputs in calls[:-1]:
        results = run(*(results[item] if type(item) is int else item.load() for item in inputs))
    return [_copy(results[item]) if type(item) is int else item.value for item in calls[-1].inputs]


def _outside(items: list[Any]) -> list[_Input]:
    """The inputs that are still the program's own objects."""
    return [item for item in items if type(item) is _Input and not item.is_copy]


_weights: weakref.WeakKeyDictionary[Program, int | None] = weakref.WeakKeyDictionary()


def _weight_of(program: Program) -> int | None:
    """The position of a new weight among the results of a whole step that only computes, and in one process."""
    if program not in _weights:
        plan = plan_program(program)
        does_more = program.effects or any(primitives.calls_to_python(program.jaxpr.eqns)) or jax.process_count() > 1
        _weights[program] = plan.weights[0] if plan and plan.weights and not does_more else None
    return _weights[program]


def _size(values: Iterable[Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)


def _copy(value: Any) -> Any:
    """A copy on the host, but for a random key, which NumPy cannot hold. A Python number needs none."""
    if arrays.is_key(value):
        return compat.copy_on_device([value])[0]
    with jax.transfer_guard_device_to_host("allow"):
        return np.array(arrays.to_numpy(value)) if hasattr(value, "shape") else value


def _has_room(donated: list[Any]) -> bool:
    """A CPU reports no memory, and its copy is quickest in NumPy."""
    needed: collections.Counter[Any] = collections.Counter()
    for array in itertools.filterfalse(arrays.is_key, donated):
        for shard in array.addressable_shards:
            needed[shard.device] += shard.data.nbytes
    return all(fits(size, device.memory_stats() or {}) for device, size in needed.items())


def fits(size: int, memory: dict[str, int]) -> bool:
    return memory.get("peak_bytes_in_use", 0) + size < _MAX_FILL * memory.get("bytes_limit", 0)
