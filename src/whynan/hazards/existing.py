"""Hazards that need no change: a record of the program's data, or a row of its weights, that a later step will use."""

from __future__ import annotations

import numpy as np

from whynan import causes
from whynan.analysis.graph import ancestors
from whynan.analysis.numbers import first, show
from whynan.hazards.baseline import Baseline, is_weight
from whynan.hazards.dataset import Dataset, OddRecords
from whynan.hazards.search import WitnessSearch, as_hazard
from whynan.model.finding import Hazard, Record
from whynan.model.trace import Value

_FACTS = {
    "non-finite": "holds NaN or Inf",
    "blank": "holds only 0",
    "constant": "holds one value throughout",
    "zero": "holds a 0",
    "negative": "holds a negative value",
}


def prove_record(search: WitnessSearch, dataset: Dataset, odd: OddRecords, words: str) -> Hazard | None:
    """Run the step with an odd record as its first sample. Returns the hazard if it fails for a known cause."""
    values = {value: search.baseline.with_sample(value, 0, row) for value, row in odd.record.items()}
    finding = search.diagnose(values, lambda found: found.finding.is_explained) if search.fails_with(values) else None
    if finding is None:
        return None
    if len(values) > 1 and not search.fails_with({odd.part: values[odd.part]}):
        words, odd.indices = f"record {odd.indices[0]}", odd.indices[:1]  # it is another part that does it
    source = dataset.tables.get(odd.part, dataset.name)
    finding.records = [Record(index, source=source) for index in odd.indices]
    finding.samples, finding.pictures = [], []
    change = f"record {odd.indices[0]} in place of its first sample"
    return as_hazard(finding, f"when the run gets to {words}", change)


def describe(odd: OddRecords, name: str) -> str:
    others = f" ({odd.count} records do)" if odd.count > 1 else ""
    fact = _FACTS.get(odd.kind) or f"reaches {show(odd.size)}"
    return f"record {odd.indices[0]}, which {fact} in {name}{others}"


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
            condition = f"when a batch looks up row {row} of {name_of(weight)}, which is not finite already"
            return as_hazard(finding, condition, f"the first sample's indices set to {row}")
    return None


def name_of(weight: Value) -> str:
    return f"`{weight.source.name}`" if weight.source and weight.source.name else f"a weight of shape {weight.shape}"
