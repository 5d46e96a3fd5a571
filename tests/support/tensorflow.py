"""Shared by the tests of TensorFlow and Keras. It imports neither."""

import numpy as np
import pytest

import whynan


def batches(count=6):
    """Features of shape (count, 8, 4), and targets."""
    features = np.random.default_rng(0).normal(size=(count, 8, 4)).astype(np.float32)
    return features, features.sum(axis=-1, keepdims=True)


def stopped_by(program):
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.watch():
        program()
    return caught.value.finding


def passed(program, **options):
    """The level, cause, phase and step of each finding of a program that whynan lets run to its end."""
    with whynan.watch(**options) as run:
        program()
    return outcomes(run)


def outcomes(run):
    return [(finding.level, *verdict(finding)) for finding in run.findings]


def verdict(finding):
    return finding.cause, finding.phase, finding.step


def assert_blames(finding, expression):
    """Python 3.10 knows no columns, so there the line must hold the expression."""
    where = finding.location
    if where.column is None:
        assert expression in where.source
    else:
        assert where.source[where.column : where.end_column] == expression


def assert_same_bits(left, right):
    assert [np.asarray(item).tobytes() for item in left] == [np.asarray(item).tobytes() for item in right]
