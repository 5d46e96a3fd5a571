"""The odd batches that real data holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from whynan.analysis.birth import place
from whynan.analysis.graph import ancestors, makers, nearest, role_of
from whynan.analysis.numbers import is_float, show
from whynan.causes import empty_reduction
from whynan.hazards.baseline import Baseline, is_weight, row_peaks
from whynan.hazards.perturbation import TRAINED, Perturbation, scaled, shifted, single
from whynan.hazards.suspects import Risk, RiskyOp
from whynan.model.trace import Value
from whynan.ops.vocabulary import MOVES

_MAX_INPUTS = 4
_OUTLIER = 100.0  # times a usual sample
_OFFSETS = (1e4, 1.7e4, 3.1e4)  # times the data's size. Whether rounding errs downwards is luck, so there are several
_SPARSE = 0.25
_NEVER = 1e-9  # the chance of a batch
_NEAR_VALUES = 40


@dataclass
class DataFacts:
    """What is known of the data beyond the batch."""

    names: dict[Value, str]
    is_partly_read: bool = False  # there is a dataset, and not all of it was seen
    batch_of_one: str | None = None  # when there will be one


class Batches:
    """Proposes changes to the batch of a sound step."""

    def __init__(self, baseline: Baseline, data: DataFacts) -> None:
        self._baseline, self._batch, self._names, self._data = baseline, baseline.batch, data.names, data

    def _behind(self, value: Value) -> list[Value]:
        """The parts of the batch that it is computed from, nearest first."""
        found = [one for one in ancestors([value], self._baseline.from_batch.__contains__) if one in self._batch]
        return found[:_MAX_INPUTS]

    def degenerate(self, suspect: RiskyOp) -> Iterator[Perturbation]:
        """The odd batches that could make this op fail, the likeliest first."""
        inputs, risk = self._behind(suspect.operand), suspect.risk
        if risk is Risk.MISSING:
            yield from (self._missing(value) for value in inputs[:1] if is_float(value.dtype))
        elif risk is Risk.MASKED:
            yield from self._blanks(suspect, inputs, is_doubtful=self._is_mask_proven(suspect))
        elif risk not in (Risk.OVERFLOW, Risk.NARROW):
            all_zero = (self._all_zero(value) for value in inputs if self._can_be_all_zero(value, suspect))
            if risk is Risk.EMPTY:
                yield from all_zero
            yield from self._offsets(suspect, inputs)
            yield from self._without_variety(suspect, inputs)
            yield from all_zero  # unless they came first
            for value in inputs:
                if 0.5 < self._baseline.peak(value) < 1:  # a fraction
                    yield self._setting(value, 0, "the first row", 1, f"when {self._names[value]} reaches 1")
        yield from self._lone_labels(inputs)

    def _without_variety(self, suspect: RiskyOp, inputs: list[Value]) -> Iterator[Perturbation]:
        """The batches in which a length, a distance or a spread is 0."""
        samples = self._baseline.samples
        if suspect.op.name in ("var", "std") and self._data.batch_of_one and inputs:
            yield self._first_sample(self._data.batch_of_one)
        yield from self._blanks(suspect, inputs, is_doubtful=suspect.is_in_a_librarys_layer)
        if inputs and all(len(samples(value)) > 1 for value in inputs):
            arrays = {value: self._baseline.with_sample(value, 1, samples(value)[0]) for value in inputs}
            words = f"the second sample of {self._name(inputs)} made a copy of the first"
            yield single(arrays, words, "when a batch holds the same sample twice")
        for table in inputs:
            if len(table.shape) == 2 and table.shape[1] > 1:
                condition = "when a column is constant throughout a batch"
                yield self._setting(table, np.s_[:, 0], "the first column", 0, condition)

    def _name(self, values: list[Value]) -> str:
        return " and ".join(dict.fromkeys(map(self._names.__getitem__, values)))

    def _blanks(self, suspect: RiskyOp, inputs: list[Value], is_doubtful: bool) -> Iterator[Perturbation]:
        """A first sample of zeros: in each input by itself, and then in all at once."""
        is_doubtful = is_doubtful and not self._data.is_partly_read
        blank = "nearly blank" if suspect.nothing else "blank or all padding"
        for values in [[value] for value in inputs] + [inputs] * (len(inputs) > 1):
            subject = self._name(values)
            arrays = {
                v: self._baseline.with_sample(v, 0, suspect.nothing and suspect.nothing * self._baseline.samples(v)[0])
                for v in values
            }
            is_number = len(values) == 1 and math.prod(values[0].shape[1:]) == 1
            condition = f"when {subject} is 0 for a sample" if is_number else f"when a sample is {blank}"
            yield single(arrays, f"the first sample of {subject} {suspect.emptied}", condition, is_doubtful=is_doubtful)

    def _lone_labels(self, inputs: list[Value]) -> Iterator[Perturbation]:
        """The first sample keeps its label, and those that shared it get another."""
        for value in inputs:
            labels = self._batch[value]
            if labels.dtype.kind == "i" and labels.size == len(labels) and len(others := labels[labels != labels[0]]):
                lone = np.where(labels == labels[0], others[0], labels)
                lone[0] = labels[0]
                words = f"the first sample made the only one with its value of {self._names[value]}"
                yield single({value: lone}, words, "when no other sample of a batch is of a sample's kind")

    def _offsets(self, suspect: RiskyOp, inputs: list[Value]) -> Iterator[Perturbation]:
        """Data far from 0, for a difference of two positive terms, as in `mean(x * x) - mean(x) ** 2`. They cancel."""
        baseline, difference = self._baseline, nearest(suspect.operand, ["sub"], {"add", "mul", "div"})
        terms = filter(baseline.varies, difference.operands) if difference else ()
        if sum(baseline.ranges.get(term, (-1,))[0] >= 0 for term in terms) == 2:
            for value in inputs:
                if is_float(value.dtype) and (size := baseline.peak(value)):
                    yield from shifted(baseline, value, self._names[value], tuple(size * np.array(_OFFSETS)), size)

    def outliers(self, suspect: RiskyOp) -> Iterator[Perturbation]:
        """Data that is scaled to 1 has none, unless the step has no weights, so that it stands for a model's output."""
        baseline = self._baseline
        for value in self._behind(suspect.operand):
            if is_float(value.dtype) and (baseline.peak(value) > 1 or not baseline.from_weights):
                samples = baseline.samples(value)
                row = int(row_peaks(samples).argmax())
                part = np.repeat(np.arange(len(samples)) == row, samples.shape[1]).reshape(value.shape)
                yield scaled(baseline, [value], f"sample {row} of {self._names[value]}", _OUTLIER, part)

    def meetings(self, suspect: RiskyOp, parameters: dict[Value, str]) -> Iterator[Perturbation]:
        """Give an input or a parameter the rows of what it is compared with, so that a distance or an angle is 0.

        The last row is left as it is, because a whole batch never fits to the last bit.
        """
        baseline = self._baseline
        near = list(itertools.islice(ancestors([suspect.operand], baseline.varies), _NEAR_VALUES))
        inputs = [value for value in near if value in self._batch]
        results = [
            op.outputs[0] for op in makers(near) if op.name not in MOVES and op.outputs[0] in baseline.from_weights
        ]
        # A program that trains on all its data in every step has no batch, but it has a target.
        fixed = [] if self._batch else [v for op in makers(near) for v in op.operands if role_of(v) == "data"]
        names = dict.fromkeys(fixed, "the target") | self._names | parameters
        for target in (*inputs, *fixed, *parameters):
            for other in [one for one in (*results, *inputs) if _can_meet(target, one)][-_MAX_INPUTS:]:
                array, given = baseline.array(target).copy(), baseline.array(other)[:-1]
                rows = array if array.shape[1:] == given.shape[1:] else array.T
                rows[: len(given)] = given[: len(rows)]
                op = other.producer
                source = names[other] if other in names or not op else f"the result of the {op.name}{place(op)}"
                words = f"the first {min(len(rows), len(given))} vectors of {names[target]} copied from {source}"
                yield single(
                    {target: array}, words, f"once a vector of {names[target]} matches one of {source}", TRAINED
                )

    def _is_mask_proven(self, suspect: RiskyOp) -> bool:
        """It already hides more of one sample than of another."""
        hidden = np.isinf(self._baseline.array(suspect.operand))
        size = self._baseline.size if self._baseline.size and hidden.size % self._baseline.size == 0 else len(hidden)
        samples = hidden.reshape(size, -1)
        return bool((samples != samples[0]).any())

    def _first_sample(self, condition: str) -> Perturbation:
        arrays = {value: array[:1] for value, array in self._batch.items()}
        return single(arrays, "its first sample alone", condition, reshapes=True, cause=empty_reduction.CAUSE)

    def _setting(self, value: Value, index: Any, part: str, number: float, condition: str) -> Perturbation:
        """The change that sets the elements at `index` to a number. `part` names them, as in "the first column"."""
        array = self._batch[value].copy()
        array[index] = number
        return single({value: array}, f"{part} of {self._names[value]} set to {show(number)}", condition)

    def _all_zero(self, value: Value) -> Perturbation:
        return self._setting(value, ..., "all", 0, f"when {self._names[value]} is 0 throughout a batch")

    def _can_be_all_zero(self, value: Value, suspect: RiskyOp) -> bool:
        """Labels, weights and rare positives can be. A mask that is mostly set cannot, and nor can features."""
        if suspect.is_in_a_librarys_layer:
            return False  # a library's model is written for batches that have something to learn from
        if (mask := self._mask_behind(suspect)) and math.prod(mask.shape) > len(self._batch[value]):
            chosen = self._baseline.array(mask)
            share, rows = float(chosen.mean()), chosen.reshape(len(chosen), -1)
            return share <= _SPARSE or (1 - share) ** chosen.size > _NEVER or not rows.any(axis=1).all()
        is_of_data_alone = suspect.operand not in self._baseline.from_weights
        is_per_sample = math.prod(value.shape[1:]) == 1
        return (
            is_per_sample
            or (is_of_data_alone and self._batch[value].min() >= 0)
            or bool(mask and mask not in self._baseline.from_weights)
        )

    def _mask_behind(self, suspect: RiskyOp) -> Value | None:
        near = ancestors([suspect.operand], lambda value: self._baseline.varies(value) and not is_weight(value))
        for value in itertools.islice(near, 6):
            is_flags = value in self._batch and np.isin(self._batch[value], (0, 1)).all()
            if value.shape and (value.dtype == "bool" or is_flags):
                return value
        return None

    def _missing(self, value: Value) -> Perturbation:
        condition = f"when a value of {self._names[value]} is missing, which the program expects, as it tests for NaN"
        return self._setting(value, (0,) * len(value.shape), "the first element", np.nan, condition)


def _can_meet(target: Value, other: Value) -> bool:
    """Whether the rows of `other` fit into `target`. A weight may hold its vectors as columns."""
    shapes = (target.shape[1:], target.shape[-2::-1]) if is_weight(target) else (target.shape[1:],)
    is_alike = is_float(target.dtype) and other.dtype == target.dtype and other.shape[1:] in shapes
    return is_alike and len(target.shape) > 1 and other is not target
