"""A NaN in an evaluation gets a note, and changes neither the run nor how it ends."""

import pytest

from support.inprocess import watch_script
from support.programs import whynan_run, write_script

pytest.importorskip("torch")

EVALUATES = """
import torch
model = torch.nn.Linear(2, 1)
torch.nn.init.ones_(model.weight)  # its output is all -inf then, which looks like a mask and is none
with torch.no_grad():
    loss = torch.nn.functional.mse_loss(model(torch.zeros(3, 2).log()), torch.ones(3, 1))
    print("loss", loss.item())
print("went on")
"""


@pytest.mark.parametrize("policy", ["stop", "skip"])
@pytest.mark.parametrize(("ending", "error"), [("", type(None)), ("raise SystemExit(0)", SystemExit)])
def test_watch_raises_nothing_of_its_own(ending, error, policy, tmp_path):
    ran = watch_script(tmp_path, EVALUATES + ending, on_nan=policy)
    assert (type(ran.error), ran.stdout.splitlines()[-1], ran.finding.level) == (error, "went on", "note")


@pytest.mark.slow
@pytest.mark.parametrize(("options", "status", "in_full"), [([], 0, 0), (["--strict"], 3, 1)])
def test_run_keeps_the_programs_status_unless_it_is_strict(options, status, in_full, tmp_path):
    outcome = whynan_run([*options, write_script(tmp_path, EVALUATES)], tmp_path)
    assert (outcome.status, outcome.report["exit_status"], outcome.stdout.splitlines()[-1]) == (status, 0, "went on")
    assert (outcome.stderr.count("log-of-zero"), outcome.stderr.count("note[log-of-zero]")) == (1, in_full)
