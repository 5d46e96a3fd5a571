"""A `watch` block that lies inside a loop of the program's."""

import numpy as np
import pytest

import whynan


def fit(zero_at):
    x, w = np.random.default_rng(0).normal(size=(40, 10)), np.zeros(10)
    for step in range(30):
        error = x @ w - 1
        w -= 0.1 * x.T @ error / np.float64(40 * (step != zero_at))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_loop_around_the_block_need_not_go_round():
    found = []
    for zero_at in (None, 5):
        with whynan.watch("continue", keep=False) as run:
            fit(zero_at)
        found.append([(finding.cause, finding.step) for finding in run.findings])
    assert found == [[], [("divide-by-zero", 5)]]
