"""Which of a DataLoader's recent batches a step used, and which records were in it."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from whynan.frameworks.torch.record import randomness
from whynan.frameworks.torch.record.loaders import Handed, Mark
from whynan.model.finding import Record
from whynan.model.loading import Delivery
from whynan.records import datasets, objects
from whynan.records.matching import same
from whynan.records.tables import numbers, shape_of
from whynan.runtime.python_state import preserved
from whynan.source import is_user_file

if TYPE_CHECKING:
    from whynan.model.trace import Array


def delivery_of(fields: Sequence[Array], recent: list[Handed], step: int) -> Delivery | None:
    """The batch that is most like a step's fields."""
    size = len(fields[0])
    fitting = [handed for handed in reversed(recent) if _length(handed.keys) in (None, size) or _owners(handed, size)]
    scores = [_likeness(handed, fields) for handed in fitting]
    if any(scores):
        return _Delivery(fitting[scores.index(max(scores))], size)
    # The program has changed the batch and dropped the original. A library may fetch ahead, but a plain loop does not.
    own = [handed for handed in recent if handed.step == step]
    is_only = len(own) == 1 and _length(own[0].keys) == size
    return _Delivery(own[0], size) if is_only and is_user_file(own[0].taken_by.co_filename) else None


def records_of(handed: Handed) -> tuple[list[Record], list[int]]:
    """The records of a batch, and the positions of those that hold NaN, as far as the program still has the batch."""
    size = _length(handed.keys) or 0
    delivery = _Delivery(handed, size) if size else None
    leaves = (numbers(reference()) for reference in handed.leaves)
    gaps = [
        np.isnan(leaf.reshape(size, -1)).any(1) for leaf in leaves if leaf is not None and leaf.shape[:1] == (size,)
    ]
    records = [delivery.records(sample)[0] for sample in range(size)] if delivery else []
    return records, np.flatnonzero(np.any(gaps, axis=0)).tolist()


def _owners(handed: Handed, size: int) -> list[int] | None:
    """The sample that each of `size` rows belongs to, where a batch joins samples of several rows, as graphs are.

    Such a batch holds that very list: it is sorted, and ends with the last sample.
    """
    for leaf in (numbers(reference()) for reference in handed.leaves):
        if leaf is not None and leaf.shape == (size,) and leaf.dtype.kind == "i":
            owners: list[int] = leaf.tolist()
            if owners == sorted(owners) and len(set(owners)) == owners[-1] + 1 == _length(handed.keys):
                return owners
    return None


def _length(keys: Any) -> int | None:
    """The length of a builtin sequence or of a vector. None for a single key, and for a class of the program's."""
    if type(keys) in (list, range):
        return len(keys)
    shape = shape_of(keys) if objects.is_table(keys) else ()
    return shape[0] if len(shape) == 1 else None


def _key_at(keys: Any, position: int) -> Any:
    """One of a sequence of keys, as a plain integer if it is a whole number."""
    return _whole((np.asarray(keys) if objects.is_a(keys, np.ndarray) or objects.is_pandas(keys) else keys)[position])


def _whole(key: Any) -> Any:
    number = numbers(key)
    return int(number) if number is not None and not number.ndim and number.dtype.kind in "iu" else key


def _likeness(handed: Handed, fields: Sequence[Array]) -> float:
    """How much of a batch is among a step's fields."""
    leaves = (numbers(reference()) for reference in handed.leaves)
    score = sum(_leaf_likeness(leaf, fields) for leaf in leaves if leaf is not None and leaf.size)
    return score or any(_has_mark(array, mark) for mark in handed.marks for array in fields)


def _leaf_likeness(leaf: Array, fields: Sequence[Array]) -> float:
    """A tensor's size if it is one of the fields, and a little if only its gaps are in the same samples."""
    if leaf.shape[:1] != fields[0].shape[:1]:
        return 0
    rows = leaf.reshape(len(leaf), -1)
    others = [array.reshape(len(leaf), -1) for array in fields]
    if _tells_apart(rows) and any(other.shape == rows.shape and same(rows, other).all() for other in others):
        return leaf.size
    gaps = ~np.isfinite(rows).all(axis=1)
    return 0.5 * bool(gaps.any() and any((np.isfinite(other).all(axis=1) != gaps).all() for other in others))


def _has_mark(array: Array, mark: Mark) -> bool:
    cells = np.array(mark.cells)
    return array.shape == mark.shape and _tells_apart(cells) and bool(same(cells, array.T[mark.position[::-1]]).all())


def _tells_apart(rows: Array) -> bool:
    """Whether a tensor can tell one batch from another. One that is the same in every row cannot."""
    return len(rows) == 1 or bool((rows != rows[0]).any())


class _Delivery(Delivery):
    def __init__(self, handed: Handed, size: int) -> None:
        self._owners = _owners(handed, size) or range(size)
        self._handed, self.dataset = handed, handed.during.find_dataset()
        self._is_batched = _length(handed.keys) is not None
        self._is_stream = IterableDataset in type(self.dataset).__mro__ or self._key(0) is None

    def _key(self, sample: int) -> Any:
        keys = self._handed.keys
        return _key_at(keys, self._owners[sample]) if self._is_batched else _whole(keys)

    def records(self, sample: int) -> list[Record]:
        if self._is_stream:
            index = self._handed.samples_before + self._owners[sample] * self._is_batched
            return [Record(index, source=datasets.name_of(self.dataset), streamed=True)]
        dataset, key, joined = self.dataset, self._key(sample), []
        while type(key) is int:
            own = objects.attributes(dataset)
            if _is_subset(dataset) and _length(own["indices"]):
                dataset, key = own["dataset"], _key_at(own["indices"], key)
            elif type(dataset) is ConcatDataset:
                joined.append(Record(key, source=datasets.name_of(dataset)))
                part = bisect.bisect_right(dataset.cumulative_sizes, key)
                dataset, key = dataset.datasets[part], key - [0, *dataset.cumulative_sizes][part]
            else:
                break
        return [datasets.record_in(dataset, key), *joined]

    def fetch(self, sample: int) -> Any:
        if self._is_stream or self.dataset is None:
            return None
        with randomness.rewound(randomness.save((), None)), preserved([]):
            return self.dataset[self._key(sample)]


def _is_subset(dataset: Any) -> bool:
    """Whether it is a `Subset` that picks its records as PyTorch's does."""
    return objects.is_a(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__
