"""What to call the parts of the batch."""

from __future__ import annotations

import numpy as np

from whynan.analysis.birth import place
from whynan.hazards.baseline import Baseline
from whynan.model.trace import Value
from whynan.records import objects
from whynan.records.tables import numbers


def names_of(baseline: Baseline, tables: dict[Value, str]) -> dict[Value, str]:
    """The variable that holds it, or the table that it is cut from, or else its shape and the line that reads it."""
    names: dict[Value, str] = {}
    for name, thing in objects.variables():
        if not name.startswith("_") and (own := numbers(thing)) is not None:
            for value, array in baseline.batch.items():
                if own.size == array.size and np.array_equal(own.ravel(), array.ravel(), equal_nan=True):
                    names.setdefault(value, f"`{name}`")
    for value in baseline.batch:
        known = tables.get(value) or (value.source and value.source.name)
        uses = "".join(map(place, baseline.readers.of(value)[:1]))
        names.setdefault(value, f"`{known}`" if known else f"the {value.dtype} input{uses}")
    return names
