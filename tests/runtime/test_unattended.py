"""Trackers, the checkpoint of a stop, and the time limit of a diagnosis."""

import types

import pytest

import whynan
from frameworks.torch.scenarios import one_loss, program
from support.inprocess import run_script, watch_script
from support.programs import whynan_run, write_script
from whynan.analysis import deadline

torch = pytest.importorskip("torch")
FAULT = one_loss("(out.exp() * gate).log().mean()")
# A NumPy program starts quickly, and the trackers do not care whose finding it is.
NUMPY_FAULT = """
import numpy as np
weights = np.ones(2)
for step in range(20):
    loss = np.log(weights - step / 2 - 0.2).sum()
    weights = weights - 0.01 * loss * weights
print("loss", loss)
"""
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


def test_a_function_gets_each_finding_once(tmp_path):
    received = []
    watched = watch_script(tmp_path, program(FAULT.replace("i != 3", "i < 3")), on_nan="skip", send_to=received.append)
    assert [finding.origin for finding in received] == [watched.finding.origin]
    assert watched.finding.count == 3


def test_a_function_that_fails_does_not_end_the_run(tmp_path):
    watched = watch_script(tmp_path, program(FAULT), on_nan="skip", send_to=lambda item: 1 / 0)
    assert watched.error is None
    assert "ZeroDivisionError" in watched.stderr


def test_a_tracker_that_the_program_does_not_use_is_named_and_not_imported(tmp_path):
    script = write_script(
        tmp_path, "import atexit, sys\natexit.register(lambda: print('wandb' in sys.modules))" + NUMPY_FAULT
    )
    outcome = whynan_run(["--send-to", "wandb", script], tmp_path)
    assert "nothing was sent to wandb" in outcome.stderr
    assert outcome.stdout == "False\n"


def test_a_destination_that_is_none_is_refused():
    with pytest.raises(ValueError, match="tensorboard, wandb, mlflow"), whynan.watch(send_to="slack"):
        pytest.fail("the block ran")


WRITERS = {
    "torch": "from torch.utils.tensorboard import SummaryWriter as make",
    "tensorflow": "import tensorflow as tf\nmake = tf.summary.create_file_writer",
}


@pytest.mark.slow
@pytest.mark.parametrize("library", WRITERS)
def test_tensorboard_gets_the_finding(library, tmp_path):
    pytest.importorskip(library)
    code = program(f"{WRITERS[library]}\nwriter = make('events')\n{FAULT}")
    finding = watch_script(tmp_path, code, send_to="tensorboard").finding
    (events,) = (tmp_path / "events").iterdir()
    assert f"error[{finding.cause}]: log made".encode() in events.read_bytes()


@pytest.mark.slow
def test_weights_and_biases_gets_the_finding(tmp_path):
    pytest.importorskip("wandb")
    script = write_script(tmp_path, "import wandb\nwandb.init()" + NUMPY_FAULT)
    outcome = whynan_run(["--send-to", "wandb", script], tmp_path, OFFLINE | {"HOME": str(tmp_path)})
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"whynan: log made" in log.read_bytes()
    assert outcome.report["warnings"] == []


@pytest.mark.slow
def test_mlflow_gets_the_finding(tmp_path):
    pytest.importorskip("mlflow")
    script = write_script(tmp_path, "import mlflow\nmlflow.start_run()" + NUMPY_FAULT)
    local = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    outcome = whynan_run(["--send-to", "mlflow", script], tmp_path, OFFLINE | local)
    (text,) = tmp_path.glob("mlruns/*/*/artifacts/whynan/finding-1.txt")
    assert f"[{outcome.finding['cause']}]: log made" in text.read_text(encoding="utf-8")


RESUMABLE = """
    model[1] = nn.BatchNorm1d(8)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    X.numpy()[3, 1] = np.nan
    {start}
    for i in {batches}:
        optimizer.zero_grad()
        F.mse_loss(model(X[i]), Y[i]).backward()
        optimizer.step()
    print([tensor.sum().item() for tensor in model.state_dict().values()])
"""


def test_a_run_resumes_from_the_state_that_a_stop_saved(tmp_path):
    path = tmp_path / "rescued.pt"
    finding = watch_script(tmp_path, program(RESUMABLE.format(start="", batches="range(6)")), save_on_stop=path).finding
    assert finding.saved_state.endswith("rescued.pt")
    load = (
        "saved = torch.load('rescued.pt'); model.load_state_dict(saved['models'][0]); "
        "optimizer.load_state_dict(saved['optimizers'][0])"
    )
    resumed = run_script(tmp_path, program(RESUMABLE.format(start=load, batches="range(saved['step'] + 1, 6)")))
    assert (
        resumed.stdout
        == run_script(tmp_path, program(RESUMABLE.format(start="", batches="(0, 1, 2, 4, 5)"))).stdout
        != ""
    )


def test_weights_that_have_blown_up_are_not_saved(tmp_path):
    body = "fit(lambda i: model[0](X[i]).square().mean(), model, torch.optim.SGD(model.parameters(), 99), 99)"
    watched = watch_script(tmp_path, program(body), save_on_stop=tmp_path / "rescued.pt")
    assert "the weights were not saved: they are not sound" in watched.stderr
    assert not (tmp_path / "rescued.pt").exists()


def test_a_slow_diagnosis_shows_progress_and_ends_with_what_it_has(tmp_path, monkeypatch):
    clock = iter(range(0, 10**6, 400))
    monkeypatch.setattr(deadline, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    watched = watch_script(tmp_path, program(FAULT))
    assert "still diagnosing step 3" in watched.stderr
    assert watched.finding.cause == "unknown"
    assert "the time limit came before the origin was found" in " ".join(watched.finding.notes)
    assert isinstance(watched.error, whynan.NonFiniteError)
