"""What to call the parts of the batch."""

from __future__ import annotations

import math

import numpy as np

from whynan.analysis.birth import place
from whynan.hazards.baseline import Baseline
from whynan.model.trace import Value
from whynan.records import objects
from whynan.records.tables import numbers


def names_of(baseline: Baseline, tables: dict[Value, str]) -> dict[Value, str]:
    """The variable that holds it, or the table that it is cut from, or else its shape and the line that reads it."""
    variables = [(name, thing) for name, thing in objects.variables() if not name.startswith("_")]
    arrays = [(name, thing) for name, thing in variables if objects.is_table(thing) and None not in thing.shape]
    names = {}
    for value, array in baseline.batch.items():
        alike = ((name, numbers(thing)) for name, thing in arrays if math.prod(thing.shape) == array.size)
        equal = (name for name, own in alike if own is not None and np.array_equal(own.ravel(), array.ravel(), True))
        name = next(equal, None) or tables.get(value) or (value.source and value.source.name)
        use = next((op for op in baseline.readers.of(value) if op.location), None)
        names[value] = f"`{name}`" if name else f"the {value.dtype} input{place(use) if use else ''}"
    return names
