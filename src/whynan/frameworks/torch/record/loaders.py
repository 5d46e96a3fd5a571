"""Remembers the keys of the batches that a DataLoader has just handed out.

It keeps no batch and no dataset alive, and calls none of the program's Python.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from whynan.frameworks.torch import compat
from whynan.model.history import Change
from whynan.model.step import Loaded
from whynan.records import objects
from whynan.runtime.adapter import Adapter
from whynan.runtime.session import Session
from whynan.source import is_user_file

_RECENT_BATCHES = 128  # enough for a step that accumulates many
_MAX_WAITING = 2**16
_MAX_LEAVES = 12
_MAX_MARKED = 1024
_NOTHING = contextlib.nullcontext()
_CONTAINERS: Any = ((list, list.__iter__), (dict, dict.values), (tuple, tuple.__iter__))
_INHERITED: list[object] = []  # what a forked process has of its parent's bookkeeping


@dataclass
class Pass:
    """One pass over a dataset."""

    iterator: Callable[[], Any]
    dataset: Callable[[], Any]
    waiting: dict[int, Any] = field(default_factory=dict)  # the keys that were asked for, by the batch's number
    samples: int = 0
    turns: int = 0  # the batches that it has handed out, plus the backward passes that came before it
    began_at: int | None = None  # the step of its first batch, until it is seen to be one for training

    def find_dataset(self) -> Any:
        """None if the program has dropped it. A list has no weak reference, and is only found through the iterator."""
        iterator = self.iterator()
        return self.dataset() if iterator is None else compat.dataset_of(iterator)


class Mark(NamedTuple):
    """One element of each sample in a tensor."""

    shape: tuple[int, ...]
    position: tuple[int, ...]
    cells: list[float]


class Handed(NamedTuple):
    """One batch that the program was given."""

    during: Pass
    keys: Any
    samples_before: int
    leaves: list[weakref.ref[Any]]
    step: int
    taken_by: CodeType
    marks: list[Mark]  # stand in for the leaves, once the program may have dropped them


class Loaders:
    """Wraps the two methods by which a DataLoader's iterator draws keys and hands out a batch."""

    def __init__(self, adapter: Adapter, session: Session) -> None:
        self._session, self._pid = session, os.getpid()
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self.recent: deque[Handed] = deque(maxlen=_RECENT_BATCHES)
        self.backwards = 0  # they are only counted where no op is recorded
        # Under `whynan rerun`, it is given the dataset, the batch's number and its keys, and returns other keys.
        self.choose_keys: Callable[[Any, int, Any], Any] | None = None
        for name, wrap in ((compat.NEXT_KEYS, self._next_keys), ("__next__", self._next_batch)):
            original = getattr(compat.LOADER_ITERATOR, name)
            wrapper = wrap(original)
            compat.never_compile(wrapper)
            adapter.patch(compat.LOADER_ITERATOR, name, functools.wraps(original)(wrapper))

    def _next_keys(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def next_keys(iterator: Any) -> Any:
            keys = original(iterator)
            if not is_dynamo_compiling():
                with self._session.guard("noting a batch's keys"):
                    if self.choose_keys:
                        keys = self.choose_keys(compat.dataset_of(iterator), compat.batches_asked_for(iterator), keys)
                    self._asked(iterator, keys)
            return keys

        return next_keys

    def _next_batch(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def next_batch(iterator: Any) -> Any:
            batch = original(iterator)
            if not is_dynamo_compiling():
                taken_by = (sys._getframe().f_back or sys._getframe()).f_code
                with self._session.guard("noting a batch's keys"):
                    self._handed(iterator, batch, taken_by)
            return batch

        return next_batch

    def _asked(self, iterator: Any, keys: Any) -> None:
        """Note the keys of a batch that has been ordered. With workers, it is handed out some batches later."""
        if self._pid != os.getpid():
            self._start_afresh()
        number, current = compat.batches_asked_for(iterator), self._passes.get(iterator)
        if current is None or number == 0:  # persistent workers use one iterator for every pass
            current = Pass(weakref.ref(iterator), _weakly(compat.dataset_of(iterator)), turns=self.backwards)
            self._passes[iterator] = current
        current.waiting[number] = keys[:] if type(keys) is list else keys  # a sampler may use its list again
        if len(current.waiting) > _MAX_WAITING:  # a subclass hands its batches out in a way of its own
            current.waiting.clear()

    def _start_afresh(self) -> None:
        """Begin a forked process's own bookkeeping. The parent's is kept, as its keys may be tensors.

        A child that frees a pinned tensor of its parent's is aborted by CUDA.
        """
        _INHERITED.append((self._passes, self.recent))
        self._pid, self._passes, self.recent = os.getpid(), weakref.WeakKeyDictionary(), deque(maxlen=_RECENT_BATCHES)

    def _handed(self, iterator: Any, batch: Any, taken_by: CodeType) -> None:
        """Note which batch the program has been given, and when a new pass over the training data begins."""
        current = self._passes.get(iterator)
        number = compat.batch_handed_out(iterator, current.waiting) if current else None
        if current is None or number is None or number not in current.waiting:
            return
        keys, leaves = current.waiting.pop(number), list(map(weakref.ref, _leaves(batch)))
        if self._session.checker and type(keys) is list:
            self._session.checker.loaded.appendleft(Loaded(batch, len(keys), *compat.how_it_loads(iterator)))
        step = self._session.steps
        if self.recent and self.recent[-1].step == step and torch.is_grad_enabled():  # a step of several batches
            _mark(self.recent[-1])
        if number == 0:
            current.began_at = step
        elif current.began_at is not None and step > current.began_at:
            if current.began_at:
                self._session.history.changes.append(Change(current.began_at, "a new pass over the data began"))
            current.began_at = None
        self.recent.append(Handed(current, keys, current.samples, leaves, step, taken_by, []))
        current.samples += len(keys) if type(keys) is list else 1
        current.turns += 1

    def used_by(self, step: int, backwards: int) -> list[Handed]:
        """The batches of a step whose ops are not known: one for each backward pass, from each loader.

        A trainer that has taken one batch more than it has made backward passes has fetched that one ahead.
        """
        by_pass: dict[int, list[Handed]] = {}
        for batch in (batch for batch in self.recent if batch.step >= step - 1):
            by_pass.setdefault(id(batch.during), []).append(batch)
        used = []
        for *earlier, latest in by_pass.values():
            is_ahead = latest.during.turns == self.backwards + 1 and not is_user_file(latest.taken_by.co_filename)
            is_over = latest.step < step and latest.during.turns != self.backwards
            used += [] if is_over else (earlier if is_ahead else [*earlier, latest])[-max(backwards, 1) :]
        return used


def signature_of(dataset: Any) -> str | None:
    """Equal for a dataset and its counterpart in another run. It calls the program's Python. None for a stream."""
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, torch.utils.data.IterableDataset)
    return f"{type(dataset).__name__} of {len(dataset)}" if is_indexed else None


def _mark(handed: Handed) -> None:
    """Keep one element of each sample, by which the batch can be known after the program has dropped it."""
    with compat.functions_unhooked(), compat.dispatch_modes_off() if compat.has_dispatch_modes() else _NOTHING:
        for reference in handed.leaves[:2]:
            leaf: Any = reference()
            is_plain = type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested
            if is_plain and leaf.is_cpu and leaf.dim() and leaf.numel() and len(leaf) <= _MAX_MARKED:
                position = tuple(side // 3 for side in leaf.shape[1:])
                handed.marks.append(Mark(tuple(leaf.shape), position, leaf[(slice(None), *position)].tolist()))


def _weakly(thing: Any) -> Callable[[], Any]:
    with contextlib.suppress(TypeError):
        return weakref.ref(thing)
    return lambda: None


def _leaves(batch: Any, depth: int = 3) -> list[Any]:
    """The first few tensors or arrays in a batch. A container is read through its base class, past any override."""
    kind = type(batch)
    if kind is torch.Tensor or kind.__name__ == "ndarray":
        return [batch]
    if held := objects.attributes(batch) if not issubclass(kind, list | dict | tuple) else None:
        return _leaves(held, depth)  # a tokenizer's output, a batch of graphs, a dataclass
    found: list[Any] = []
    for base, read in _CONTAINERS if depth else ():
        if issubclass(kind, base):
            for part in itertools.islice(read(batch), _MAX_LEAVES):
                found += [part] if type(part) is torch.Tensor else _leaves(part, depth - 1)
            break
    return found[:_MAX_LEAVES]
