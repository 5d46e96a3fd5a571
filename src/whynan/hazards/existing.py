"""Hazards that need no change: a record of the program's data, or a row of its weights, that a later step will use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from whynan import causes
from whynan.analysis.graph import ancestors
from whynan.analysis.numbers import first
from whynan.hazards.baseline import Baseline, is_weight
from whynan.hazards.dataset import ALARMING, UNALIGNED, UNLABELLED, Dataset, OddRecords
from whynan.hazards.search import WitnessSearch, as_hazard
from whynan.hazards.weights import name_of
from whynan.model.finding import Hazard, Record
from whynan.model.trace import Value

if TYPE_CHECKING:
    from whynan.model.trace import Array

_LISTED = 20


def prove_records(search: WitnessSearch, dataset: Dataset, odd: OddRecords, name: str) -> Hazard | str | None:
    """Run the step with an odd record. Gives the hazard if it fails for a known cause, and else a note or nothing."""
    others = f" ({odd.count} records do)" if odd.count > 1 else ""
    fact = f"which {odd.kind} in {name}{others}"
    views = [value for value in odd.record if dataset.names.get(value, value) == dataset.names.get(odd.part, odd.part)]
    for values, change in _with_record(search.baseline, odd, name, views):
        if search.fails_with(values) and (finding := search.diagnose(values, lambda one: one.finding.is_explained)):
            words, indices = f"record {odd.index}, {fact}", odd.indices
            if odd.kind != UNALIGNED and not search.fails_with({value: values[value] for value in views}):
                words, indices = f"record {odd.index}", [odd.index]  # it is another part that does it
            finding.records = [Record(index, source=dataset.name or dataset.names.get(odd.part)) for index in indices]
            finding.samples, finding.pictures = [], []
            return as_hazard(finding, f"when the run gets to {words}", change)
    listed = ", ".join(map(str, odd.indices[:_LISTED]))
    note = f"look at record {listed}, {fact}, though that is not shown to make a step fail"
    return note if odd.kind in ALARMING else None


def _with_record(
    baseline: Baseline, odd: OddRecords, name: str, views: list[Value]
) -> Iterator[tuple[dict[Value, Array], str]]:
    """The ways to put a record into the step, each with its words. The step's shapes cannot change.

    `views` are the values that hold the odd part.
    """
    record = {value: row for value, row in odd.record.items() if value in baseline.batch}
    if odd.part not in record:
        return
    values = {value: baseline.with_sample(value, 0, row) for value, row in record.items()}
    words = f"{name} of record {odd.index}, cut or repeated to fit, in place of"
    if all(row.size == baseline.samples(value).shape[1] for value, row in record.items()):
        yield values, f"record {odd.index} in place of its first sample"
    elif odd.kind == UNALIGNED:
        frames = next(op for op in baseline.ops if op.name == "ctc_loss").operands[2]
        yield {frames: np.r_[1, baseline.array(frames)[1:]]}, "one frame for its first sample, which is too few as well"
    elif odd.kind in ALARMING or not odd.size:  # any other record would not be itself any more
        yield {value: values[value] for value in views}, f"{words} its first sample's"
    if odd.kind == UNLABELLED and odd.count >= baseline.size:
        yield {value: np.resize(record[value], value.shape) for value in views}, f"{words} each sample's"


def spoiled_weights(baseline: Baseline) -> list[Value]:
    """The weights that are not finite although the step is, each once."""
    by_source = {id(value.source): value for value in reversed(baseline.severities) if is_weight(value)}
    return list(by_source.values())


def prove_weight(search: WitnessSearch, weight: Value) -> Hazard | None:
    """Run the step with a look-up of the weight's first bad row. In an embedding it does no harm until then."""
    baseline = search.baseline
    table = baseline.array(weight)
    row = first(~np.isfinite(np.atleast_1d(table)))[0]
    lookups = [op for op in baseline.readers.of(weight) if op.name == "index" and len(op.operands) > 1]
    for keys in (value for op in lookups[:1] for value in ancestors(op.operands[1:]) if value in baseline.batch):
        values = {keys: baseline.with_sample(keys, 0, row)}
        if finding := search.diagnose(values, lambda found: causes.named(found.finding.cause).came_with_weights):
            condition = f"when a batch looks up row {row} of {name_of(weight, baseline)}, which is not finite already"
            return as_hazard(finding, condition, f"the first sample's indices set to {row}")
    return None
