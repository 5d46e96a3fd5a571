"""What a run leaves in `.whynan`, and resuming a plain loop from it."""

import json
import os
import shutil
import stat
import types

import pytest

from support.inprocess import run_script, watch_script
from support.programs import ROOT, WHYNAN, execute, write_script

torch = pytest.importorskip("torch")

LOOP = """
import copy, os, torch
from torch import nn
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)
net, data = Net(), torch.randn(12, 8, 4)
average = copy.deepcopy(net).requires_grad_(False)
first, second = torch.optim.Adam(net.encoder.parameters()), torch.optim.SGD(net.head.parameters(), 0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.MultiStepLR(first, [3, 9])
start = 5000
{resume}
for step in range(start, 5012):
    if step == {left_out}:
        continue
    x = data[step - 5000] * (torch.nan if step == {faulty} else 1)
    first.zero_grad(); second.zero_grad()
    net.head(net.encoder(x)).square().mean().backward()
    first.step(); second.step(); schedule.step()
    with torch.no_grad():
        for old, new in zip(average.parameters(), net.parameters()):
            old.lerp_(new, 0.1)
print([tensor.tolist() for model in (net, average) for tensor in model.state_dict().values()])
"""
FAULT, HEALTHY = (LOOP.format(resume="", left_out=None, faulty=step) for step in (5007, None))
RESUME = """
saved = torch.load({path!r})
for name, state in saved["named"].items():
    globals()[name].load_state_dict(state)
start = saved["step"] + 1
"""


def test_a_plain_loop_resumes_as_if_it_had_left_the_batch_out(tmp_path):
    finding = watch_script(tmp_path, FAULT).finding
    path = os.path.join(ROOT, finding.saved_state)
    assert list(torch.load(path)["named"]) == ["net", "average", "first", "second", "schedule"]
    resumed = run_script(tmp_path, LOOP.format(resume=RESUME.format(path=path), left_out=None, faulty=None))
    assert resumed.stdout == run_script(tmp_path, LOOP.format(resume="", left_out=5007, faulty=None)).stdout != ""


def test_the_folder_is_private_and_ignored_by_git(tmp_path):
    watch_script(tmp_path, FAULT)
    (run,) = tmp_path.glob(".whynan/2*")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (run.parent, run)] == [0o700, 0o700]
    assert json.loads((run / "report.json").read_text())["findings"][0]["cause"] == "bad-input"
    execute(["git", "init", "-q"], tmp_path)
    assert execute(["git", "status", "--short"], tmp_path).stdout == "?? train.py\n"


@pytest.mark.parametrize(("code", "keep"), [(HEALTHY, None), (FAULT, False)])
def test_nothing_is_made_without_a_finding_or_if_it_is_turned_off(code, keep, tmp_path):
    assert bool(watch_script(tmp_path, code, keep=keep).findings) == (code == FAULT)
    assert os.listdir(tmp_path) == ["train.py"]


def test_only_the_last_three_runs_keep_their_state(tmp_path):
    states = [os.path.join(ROOT, watch_script(tmp_path, FAULT).finding.saved_state) for _ in range(4)]
    assert list(map(os.path.exists, states)) == [False, True, True, True]
    assert len(list(tmp_path.glob(".whynan/*/report.json"))) == 4


def test_a_disk_is_not_filled(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(total=10**12, free=2**30 + 100))
    watched = watch_script(tmp_path, FAULT)
    assert watched.finding.saved_state is None and "would fill the disk" in watched.stderr
    assert [path.name for path in tmp_path.glob(".whynan/2*/**/*") if path.is_file()] == ["report.json"]


def test_a_folder_that_cannot_be_made_costs_a_warning(tmp_path):
    (tmp_path / ".whynan").write_text("a file of the user's")
    watched = watch_script(tmp_path, FAULT)
    assert watched.finding.cause == "bad-input" and watched.stderr.count("the report was not kept") == 1
    assert (tmp_path / ".whynan").read_text() == "a file of the user's"


KILLED = """
import os, signal, time, torch
class Dies(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if has_run:
            time.sleep(2)
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(20)
        return x.clone()
    @staticmethod
    def backward(ctx, gradient):
        return gradient
weight, has_run = torch.zeros(2, requires_grad=True), False
optimizer = torch.optim.SGD([weight], 0.1)
Dies.apply(weight).sqrt().sum().backward()
has_run = True
optimizer.step()
"""


@pytest.mark.slow
def test_a_kill_during_the_diagnosis_leaves_the_step_and_the_symptom(tmp_path):
    assert execute([WHYNAN, "run", write_script(tmp_path, KILLED)], tmp_path).status == -9
    shown = execute([WHYNAN, "report"], tmp_path).stdout
    assert "a gradient is not finite in step 0" in shown and "ended before whynan had diagnosed" in shown


def test_a_file_of_the_first_release_with_save_on_stop_still_loads():
    saved, model = torch.load(ROOT / "tests/fixtures/saved_on_stop.pt"), torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model.load_state_dict(saved["models"][0])
    optimizer.load_state_dict(saved["optimizers"][0])
    assert saved["step"] == optimizer.state[model.weight]["step"] == 3
