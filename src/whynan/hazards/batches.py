"""The odd batches that real data holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan.analysis.birth import place
from whynan.analysis.graph import ancestors, makers, role_of
from whynan.analysis.numbers import first, is_float, show
from whynan.causes import empty_reduction
from whynan.hazards.baseline import Baseline, is_weight, row_peaks
from whynan.hazards.perturbation import Perturbation, single
from whynan.hazards.suspects import Risk, RiskyOp
from whynan.model.trace import Op, Value
from whynan.ops.spec import SIGNED_UNIT
from whynan.ops.table import spec_of
from whynan.ops.vocabulary import MOVES

if TYPE_CHECKING:
    pass

_MAX_INPUTS = 4
_OUTLIER = 100.0  # times a usual sample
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
        return ([one for one in found if one not in self._baseline.pieces] or found)[:_MAX_INPUTS]

    def degenerate(self, suspect: RiskyOp) -> Iterator[Perturbation]:
        """The odd batches that could make this op fail, the likeliest first."""
        inputs, risk = self._behind(suspect.operand), suspect.risk
        if risk is Risk.MISSING:
            yield from (self._missing(value) for value in inputs[:1] if is_float(value.dtype))
        elif risk is Risk.MASKED:
            yield from self._blanks(inputs, is_doubtful=self._is_mask_proven(suspect))
        elif risk not in (Risk.OVERFLOW, Risk.NARROW):
            all_zero = (self._all_zero(value, suspect) for value in inputs if self._can_be_all_zero(value, suspect))
            if risk is Risk.EMPTY:
                yield from all_zero
            yield from self._without_variety(suspect, inputs)
            yield from all_zero  # unless they came first
            if risk is Risk.EDGE:
                yield from map(self._at_one, filter(self._is_fraction, inputs))
            if spec_of(suspect.op.name).domain == SIGNED_UNIT or suspect.op.name == "acosh":
                yield from self._perfect_fits(suspect, inputs)

    def _without_variety(self, suspect: RiskyOp, inputs: list[Value]) -> Iterator[Perturbation]:
        """The batches in which a length, a distance or a spread is 0."""
        if suspect.op.name in ("var", "std") and self._data.batch_of_one and inputs:
            yield self._first_sample(self._data.batch_of_one)
        is_doubtful = _is_in_a_librarys_layer(suspect.op) and not self._data.is_partly_read
        yield from self._blanks(inputs, is_doubtful=is_doubtful)
        if inputs and all(len(self._baseline.samples(value)) > 1 for value in inputs):
            yield self._duplicate(inputs)
        yield from (self._twin(*pair) for pair in itertools.combinations(inputs, 2) if _are_alike(*pair))
        for table in inputs:
            if len(table.shape) == 2 and table.shape[1] > 1:
                condition = "when a column is constant throughout a batch"
                yield self._setting(table, np.s_[:, 0], "the first column", 0, condition)

    def _blanks(self, inputs: list[Value], is_doubtful: bool) -> Iterator[Perturbation]:
        """A first sample of zeros: in each input by itself, and then in all at once."""
        for values in [[value] for value in inputs] + [inputs] * (len(inputs) > 1):
            subject = self._names[values[0]] if len(values) == 1 else "every input"
            arrays = {value: self._baseline.with_sample(value, 0, 0) for value in values}
            is_number = len(values) == 1 and math.prod(values[0].shape[1:]) == 1
            condition = f"when {subject} is 0 for a sample" if is_number else "when a sample is blank or all padding"
            yield single(arrays, f"the first sample of {subject} set to 0", condition, is_doubtful=is_doubtful)

    def outliers(self, suspect: RiskyOp) -> Iterator[Perturbation]:
        for value in self._behind(suspect.operand):
            if is_float(value.dtype) and self._baseline.peak(value) > 1:
                yield self._outlier(value)

    def _is_mask_proven(self, suspect: RiskyOp) -> bool:
        """It already hides more of one sample than of another, and whatever data there is leaves each something."""
        hidden = np.isinf(self._baseline.array(suspect.operand))
        size = self._baseline.size if self._baseline.size and hidden.size % self._baseline.size == 0 else len(hidden)
        samples = hidden.reshape(size, -1)
        return bool((samples != samples[0]).any()) and not self._data.is_partly_read

    def _first_sample(self, condition: str) -> Perturbation:
        arrays = {value: array[:1] for value, array in self._batch.items()}
        return single(arrays, "its first sample alone", condition, reshapes=True, cause=empty_reduction.CAUSE)

    def _setting(self, value: Value, index: Any, part: str, number: float, condition: str) -> Perturbation:
        """The change that sets the elements at `index` to a number. `part` names them, as in "the first column"."""
        array = self._batch[value].copy()
        array[index] = number
        return single({value: array}, f"{part} of {self._names[value]} set to {show(number)}", condition)

    def _duplicate(self, values: list[Value]) -> Perturbation:
        arrays = {v: self._baseline.with_sample(v, 1, self._baseline.samples(v)[0]) for v in values}
        words = "the second sample made a copy of the first"
        return single(arrays, words, "when a batch holds the same sample twice")

    def _twin(self, one: Value, other: Value) -> Perturbation:
        words = f"the first sample of {self._names[other]} made a copy of that of {self._names[one]}"
        arrays = {other: self._baseline.with_sample(other, 0, self._baseline.samples(one)[0])}
        return single(arrays, words, "when the two halves of a pair are equal")

    def _all_zero(self, value: Value, suspect: RiskyOp) -> Perturbation:
        condition = f"when {self._names[value]} is 0 throughout a batch"
        if (mask := self._mask_behind(suspect)) and suspect.risk is Risk.EMPTY:
            chosen = self._baseline.array(mask)
            condition = f"when the mask selects nothing in a batch; it now selects {chosen.sum()} of {chosen.size}"
        return self._setting(value, ..., "all", 0, condition)

    def _can_be_all_zero(self, value: Value, suspect: RiskyOp) -> bool:
        """Labels, weights and rare positives can be. A mask that is mostly set cannot, and nor can features."""
        if _is_in_a_librarys_layer(suspect.op):
            return False  # a library's model is written for batches that have something to learn from
        if (mask := self._mask_behind(suspect)) and math.prod(mask.shape) > len(self._batch[value]):
            chosen = self._baseline.array(mask)
            share, rows = float(chosen.mean()), chosen.reshape(len(chosen), -1)
            return share <= _SPARSE or (1 - share) ** chosen.size > _NEVER or not rows.any(axis=1).all()
        is_of_data_alone = suspect.operand not in self._baseline.from_weights
        is_per_sample = math.prod(value.shape[1:]) == 1
        return is_per_sample or mask is not None or (is_of_data_alone and self._batch[value].min() >= 0)

    def _mask_behind(self, suspect: RiskyOp) -> Value | None:
        near = ancestors([suspect.operand], lambda value: self._baseline.varies(value) and not is_weight(value))
        for value in itertools.islice(near, 6):
            is_flags = value in self._batch and np.isin(self._batch[value], (0, 1)).all()
            if value.shape and (value.dtype == "bool" or is_flags):
                return value
        return None

    def _is_fraction(self, value: Value) -> bool:
        return is_float(value.dtype) and 0.5 < self._baseline.peak(value) < 1

    def _at_one(self, value: Value) -> Perturbation:
        array = self._batch[value]
        condition = f"when {self._names[value]} reaches 1; its largest value now is {show(float(array.max()))}"
        return self._setting(value, first(array), "the largest element", 1, condition)

    def _missing(self, value: Value) -> Perturbation:
        condition = f"when a value of {self._names[value]} is missing, which the program expects, as it tests for NaN"
        return self._setting(value, (0,) * len(value.shape), "the first element", np.nan, condition)

    def _perfect_fits(self, suspect: RiskyOp, inputs: list[Value]) -> Iterator[Perturbation]:
        """A cosine reaches 1 once the model's output meets its target."""
        near = list(itertools.islice(ancestors([suspect.operand], self._baseline.varies), _NEAR_VALUES))
        outputs = [v for v in near if v in self._baseline.from_weights and v.producer and v.producer.name not in MOVES]
        # A program that trains on all its data in every step has no batch, but it has a target.
        read = dict.fromkeys(operand for op in makers(near) for operand in op.operands)
        fixed = [] if self._batch else [value for value in read if role_of(value) == "data"]
        for target in (value for value in (*inputs, *fixed) if value in read):
            for output in [value for value in outputs if _are_alike(value, target)][-3:]:
                assert output.producer is not None
                name = self._names.get(target, "the target")
                words = f"{name} set to the result of the {output.producer.name}{place(output.producer)}"
                arrays = {target: self._baseline.array(output)}
                yield single(arrays, words, "once a prediction matches its target")

    def _outlier(self, value: Value) -> Perturbation:
        array, name = self._baseline.samples(value), self._names[value]
        row = int(row_peaks(array).argmax())
        return Perturbation(
            lambda factor: {value: self._baseline.with_sample(value, row, array[row] * factor)},
            lambda factor: f"sample {row} of {name} multiplied by {factor:.3g}",
            amounts=(_OUTLIER,),
            least=1.0,
        )


def _is_in_a_librarys_layer(op: Op) -> bool:
    """Whether a library's module made the op. A function that only carries the op out, such as `norm`, is no layer."""
    if op.library is None or op.module is None:
        return False
    return not (op.library.function or "").endswith((op.name, *spec_of(op.name).synonyms))


def _are_alike(one: Value, other: Value) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype) and is_float(one.dtype)
