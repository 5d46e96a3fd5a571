"""`--light` records no op, and still stops, skips, alerts and keeps what `whynan rerun` needs."""

import json

import pytest
import torch
from torch import nn

import whynan
from support.programs import WHYNAN, execute, whynan_run, write_script
from whynan.frameworks.torch import compat
from whynan.frameworks.torch.detect import cost
from whynan.frameworks.torch.record.tape import Tape

TRAINING = """
import torch
from torch import nn
torch.manual_seed(0)
rows = torch.rand(4000, 4) + 1
rows[2345, 1] = 0
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
for step, (x,) in enumerate(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows), 8)):
    print("ran", step)
    loss = (model(x) * x.log()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def train(steps, factor=lambda step: 1.0):
    """Returns the model's whole state."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        (model(x * factor(step)) - factor(step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [tensor.tolist() for tensor in model.state_dict().values()]


def nan_in_step_5(step):
    return float("nan") if step == 5 else 1.0


def test_it_changes_nothing_and_stands_in_for_no_op_or_module():
    call = nn.Module.__call__
    with whynan.watch(light=True) as run:
        watched = train(range(20))
        assert (compat.has_modes(), nn.Module.__call__) == (0, call)
    assert (watched, run.steps, run.findings) == (train(range(20)), 20, [])


def test_a_skip_leaves_the_weights_and_statistics_of_a_run_without_the_batch():
    with whynan.watch("skip", light=True) as run:
        skipped = train(range(9), nan_in_step_5)
    assert skipped == train([0, 1, 2, 3, 4, 6, 7, 8])
    assert "the first are those of `2.bias`, `2.weight`, `1.bias`" in " ".join(run.findings[0].notes)


def test_a_spike_gets_an_alert():
    with whynan.watch(light=True) as run:
        train(range(60), lambda step: 300.0 if step == 50 else 1.0)
    assert [(alert.kind, alert.step) for alert in run.alerts] == [("loss-spike", 50)]


def test_an_update_by_hand_is_stopped_in_the_step_after():
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(whynan.NonFiniteError) as raised, whynan.watch(light=True):
        for step in range(9):
            (weight * nan_in_step_5(step)).sum().backward()
            weight.data -= 0.1 * weight.grad
    assert (raised.value.finding.step, raised.value.finding.weights, step) == (5, "spoiled", 6)


def test_a_samplers_new_tensors_are_no_weights():
    position = torch.ones(2)
    with whynan.watch(light=True) as run:
        for step in range(9):
            proposal = (position * nan_in_step_5(step)).requires_grad_()
            torch.autograd.grad(proposal.square().sum(), proposal)
    assert run.findings == []


@pytest.mark.parametrize(("divisor", "findings"), [(0, 1), (1, 0)])
def test_an_error_is_only_a_finding_while_a_non_finite_value_is_live(divisor, findings):
    with pytest.raises(RuntimeError), whynan.watch(light=True) as run:
        loss = torch.ones(1, requires_grad=True).sum() / divisor
        raise RuntimeError(f"the loss is {loss}")
    assert len(run.findings) == findings


def test_it_takes_over_when_recording_fails(monkeypatch):
    monkeypatch.delenv("WHYNAN_DEBUG")
    monkeypatch.setattr(Tape, "hold", lambda *_: 1 / 0)
    with pytest.raises(whynan.NonFiniteError) as raised, whynan.watch() as run:
        train(range(9), nan_in_step_5)
    assert raised.value.finding.step == 5 and "no op is recorded" in " ".join(run._report.warnings)


@pytest.mark.parametrize(("seconds_a_call", "warnings"), [(1.0, 1), (0.0, 0)])
def test_costly_recording_is_mentioned_once(monkeypatch, seconds_a_call, warnings):
    measure = cost.RecordingCost._cost_of_a_call
    monkeypatch.setattr(cost, "_WINDOW_S", 0)
    monkeypatch.setattr(cost.RecordingCost, "_cost_of_a_call", lambda self: 0 * measure(self) + seconds_a_call)
    with whynan.watch() as run:
        assert train(range(9)) == train(range(9))
    assert sum("--light" in warning for warning in run._report.warnings) == warnings


@pytest.mark.slow
def test_rerun_goes_straight_to_the_line(tmp_path):
    light = whynan_run(["--light", write_script(tmp_path, TRAINING)], tmp_path)
    assert (light.status, light.finding["cause"], light.finding["step"]) == (3, "unknown", 293)
    assert "records 2344, 2345" in " ".join(light.finding["notes"]) and "next: whynan rerun" in light.stderr

    again = execute([WHYNAN, "rerun", "--json", "again.json"], tmp_path)
    finding = json.loads((tmp_path / "again.json").read_text())["findings"][0]
    assert (finding["cause"], finding["step"], finding["records"][0]["index"]) == ("log-of-zero", 293, 2345)
    assert again.stdout == "ran 0\n"
