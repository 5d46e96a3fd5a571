"""Patches inside an installed library."""

import math
import subprocess
import sys

import pytest

from support.columns import needs_columns
from whynan.fixes import diffs

pytest.importorskip("torch")
pytestmark = needs_columns

PROGRAM = """\
import torch
from torch.utils.data import DataLoader, TensorDataset
import {name} as library

torch.manual_seed(0)
X = torch.randn(32, 3)
X[21] = 0
model = torch.nn.Linear(3, 3, bias=False)
optimizer = {optimizer}(model.parameters(), lr=0.01)
for (x,) in DataLoader(TensorDataset(X), batch_size=4):
    loss = {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
final = loss.item() + model.weight.sum().item()
"""
LENGTH = """\
import torch

def unit(vector):
    assert vector.type() == "torch.FloatTensor"
    square: torch.Tensor = (vector * vector).sum(1, keepdim=True)
    length: torch.Tensor = torch.sqrt(square)
    return torch.where(square > 0, torch.sin(length) / length, 1.0)

def elsewhere(square):
    return torch.sqrt(square)
"""
OPTIMIZER = """\
import torch

class Scaled(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, dict(lr=lr, eps=1e-8))

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        square = weight.grad * weight.grad
        weight.sub_(0.01 * weight.{top} * square.rsqrt().add(1e-8))
"""


@pytest.fixture
def installed(mend, tmp_path, monkeypatch):
    """Train with a library. A verified patch to it is applied by git, and the program must then end finite."""
    folder, name = tmp_path / "site-packages", f"lib_{tmp_path.name}"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def train(library, loss, optimizer="torch.optim.SGD"):
        (folder / f"{name}.py").write_text(library)
        mended = mend(PROGRAM.format(name=name, loss=loss, optimizer=optimizer))
        del sys.modules[name]
        assert (folder / f"{name}.py").read_text() == library and mended.after is None
        for fix in (fix for fix in mended.finding.fixes if fix.verified):
            subprocess.run(["git", "apply", "-"], input=fix.library_patch, text=True, cwd=folder, check=True)
            exec(mended.before, scope := {})
            del sys.modules[name]
            assert math.isfinite(scope["final"])
        return mended.finding.fixes

    return train


def test_a_guard_goes_into_the_library_after_the_record_is_named(installed):
    record, fix, *_ = installed(LENGTH, "library.unit(model(x)).mean()")
    assert record.title.startswith("First check the data") and fix.verified and fix.patch is None
    assert diffs.applied(fix.library_patch, LENGTH) == LENGTH.replace("(square)\n ", "(square.clamp_min(1e-12))\n ")


def test_a_librarys_optimizer_is_run_again_with_the_patch(installed):
    (fix,) = installed(OPTIMIZER.format(top="grad"), "model(x)[:, 0].sum()", "library.Scaled")
    assert fix.verified and "square.clamp_min(1e-12).rsqrt()" in fix.library_patch


def test_an_update_that_is_finite_and_throws_the_weights_far_is_not_verified(installed):
    *_, fix = installed(OPTIMIZER.format(top="data"), "model(x)[:, 0].sum()", "library.Scaled")
    assert not fix.verified and "the update then takes a weight to" in fix.caveat


def test_the_framework_itself_is_not_patched(mend):
    mended = mend("""
        import torch
        w = torch.nn.Parameter(torch.zeros(2))
        optimizer = torch.optim.SGD([w], lr=0.1)
        torch.distributions.transforms.PowerTransform(torch.tensor(0.5))(w).sum().backward()
        optimizer.step()
        final = w.sum().item()
    """)
    assert mended.finding.library and not any(fix.library_patch for fix in mended.finding.fixes)
