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
