"""The comparison of plain and watched runs must notice each kind of difference, or the tests that use it are blind."""

import pytest

from support.differential import assert_left_alone, assert_left_alone_in_process

PROGRAM = """
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np

watched = getattr(sys.modules.get("whynan.runtime.watcher"), "active", None) is not None
warnings.warn("given in both runs")
weights = np.zeros(3)
for _ in range(4):
    weights -= 0.5 * (weights - 1)
print(weights.sum(), np.log(0 * weights).max() < 0)
"""

either_way = pytest.mark.parametrize("compare", [assert_left_alone, assert_left_alone_in_process])


@either_way
def test_equal_runs_pass(compare, tmp_path):
    assert compare(tmp_path, PROGRAM).stdout == "2.8125 True\n"


@either_way
@pytest.mark.parametrize(
    "ending",
    [
        "print(watched)",
        "assert not watched",
        "if watched: warnings.warn('one more')",
        "if not watched: warnings.warn('one fewer')",
        "raise ValueError('fails in both runs')",
        "if watched: print('one more', file=sys.stderr)",
        "if not watched: print('one fewer', file=sys.stderr)",
        "print('twice\\n' * (1 + watched), file=sys.stderr)",
        "print('loss', 1 + watched, file=sys.stderr)",
        "if watched: Path('extra').touch()",
        "if not watched: os.mkdir('missing')",
        "os.mkdir('logs'); Path('logs/loss').write_text(str(1 + watched))",
        "Path('key').touch(0o644 if watched else 0o600)",
        "os.symlink(f'step-{1 + watched}', 'latest')",
        "if watched: os.remove('data')",
    ],
)
def test_a_difference_is_noticed(compare, ending, tmp_path):
    (tmp_path / "data").touch()
    with pytest.raises(AssertionError):
        compare(tmp_path, PROGRAM + ending)


@either_way
def test_both_runs_start_from_the_same_files(compare, tmp_path):
    (tmp_path / "log").write_text("old\n")
    compare(tmp_path, PROGRAM + "with open('log', 'a') as log: print('new', file=log)")
    assert (tmp_path / "log").read_text() == "old\nnew\n"


@either_way
def test_what_differs_between_plain_runs_is_no_difference(compare, tmp_path):
    ending = "now = time.time_ns(); print('at', now, file=sys.stderr); Path(f'events.{now}').write_text(str(now))"
    compare(tmp_path, PROGRAM + ending)


SWALLOWS_A_NAN = """
import torch

model = torch.nn.Linear(2, 1)
with torch.no_grad():
    loss = torch.nn.functional.mse_loss(model.eval()(torch.full((4, 2), torch.nan)), torch.zeros(4, 1))
print(loss.item())
"""


def test_a_note_passes_only_where_notes_are_allowed(tmp_path):
    pytest.importorskip("torch")
    assert assert_left_alone_in_process(tmp_path, SWALLOWS_A_NAN, notes=True).finding.level == "note"
    with pytest.raises(AssertionError):
        assert_left_alone_in_process(tmp_path, SWALLOWS_A_NAN)


def test_allowing_notes_allows_nothing_graver(tmp_path):
    pytest.importorskip("torch")
    update = "model(torch.full((4, 2), torch.nan)).sum().backward(); torch.optim.SGD(model.parameters()).step()"
    with pytest.raises(AssertionError, match="error"):
        assert_left_alone_in_process(tmp_path, SWALLOWS_A_NAN + update, notes=True)
