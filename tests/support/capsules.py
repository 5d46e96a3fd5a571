"""What a capsule must give, whatever framework wrote it."""

import numpy as np

import whynan
from whynan.launch.replaying import replay
from whynan.reports.storage import to_json


def assert_holds(folder, cause, batch, weights):
    """`batch` is the failing step's, and `weights` are those from before it."""
    capsule = whynan.load_capsule(folder)
    assert capsule.finding.cause == cause
    for expected, stored in ((batch, capsule.batch), (weights, capsule.weights)):
        assert any(np.array_equal(expected, array, equal_nan=True) for array in stored.values()), list(stored)
    report = replay(folder)
    assert to_json(report.findings) == [to_json(capsule.finding)]  # in which NaN equals NaN
    assert "the saved one" in report.warnings[0]
