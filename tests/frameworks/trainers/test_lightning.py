import pickle
import textwrap

import pytest

from support.inprocess import run_script, watch_script
from whynan import NonFiniteError
from whynan.model.errors import InputError
from whynan.runtime import watcher

pytestmark = pytest.mark.slow

MODULE = """
import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
import whynan.lightning

torch.manual_seed(0)
x, counts = torch.randn(64, 4), torch.rand(64, 1) + 1

def loader():
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, counts), batch_size=8)

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 1, bias=False))

    def forward(self, batch):
        return self.net(batch[0])

    def loss(self, batch):
        prediction = self(batch)
        error = (prediction - batch[1].log()).square().mean()
        return error + prediction.float().abs().sqrt().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[layer].parameters()) for layer in (0, 2)]

def make(**options):
    quiet = dict(enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False, logger=False)
    return L.Trainer(**{"max_epochs": 1, "accelerator": "cpu", "log_every_n_steps": 1, **quiet, **options})

def fit(model=Model, **options):
    global trainer, weights
    trainer, model = make(**options), model()
    trainer.fit(model, loader())
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
"""
SCALED = "plugins=L.pytorch.plugins.MixedPrecision('16-mixed', 'cpu', torch.amp.GradScaler('cpu', init_scale=8.0))"
STYLES = {  # and the steps that are made before the sixth batch
    "": 5,
    "precision='bf16-mixed', gradient_clip_val=0.5": 5,
    "precision='bf16-true'": 5,
    "precision='64-true'": 5,
    "accumulate_grad_batches=4": 1,
    "Manual": 5,  # two optimizers after one backward pass make one step
    SCALED: 5,
}
ZERO_COUNT, BLANK_SAMPLE = "counts[42] = 0\n", "x[42] = 0\n"


def program(*parts):
    return MODULE + "".join(map(textwrap.dedent, parts))


@pytest.mark.parametrize("style", STYLES)
def test_a_healthy_fit_is_bit_identical(style, tmp_path):
    code = program(f"fit({style})")
    watched = watch_script(tmp_path, code)
    assert (watched.findings, watched.error) == ([], None)
    assert watched.variables["weights"] == run_script(tmp_path, code).variables["weights"]


@pytest.mark.parametrize("style", STYLES)
def test_a_bad_batch_is_named_and_skipped(style, tmp_path):
    watched = watch_script(tmp_path, program(ZERO_COUNT, f"fit({style})"), on_nan="skip")
    assert watched.error is None
    assert [(f.cause, f.step, f.count) for f in watched.findings] == [("log-of-zero", STYLES[style], 1)]
    assert watched.line.startswith("error = ")
    assert abs(sum(watched.variables["weights"])) < 100


@pytest.mark.parametrize("style", [style for style in STYLES if style != SCALED])
def test_a_fault_in_the_gradient_stops_the_fit(style, tmp_path):
    watched = watch_script(tmp_path, program(BLANK_SAMPLE, f"fit({style})"))
    assert isinstance(watched.error, NonFiniteError)
    assert (watched.finding.cause, watched.finding.step) == ("singular-gradient", STYLES[style])
    assert watched.line.startswith("return error + ")


@pytest.mark.parametrize(
    ("fault", "call", "cause"),
    [
        (ZERO_COUNT, "make().validate(Model(), loader())", "log-of-zero"),
        ("x[42, 1] = torch.nan\n", "make().predict(Model(), loader())", "bad-input"),
        (BLANK_SAMPLE, "fit(detect_anomaly=True)", "singular-gradient"),
        ("Model.configure_optimizers = lambda m: torch.optim.Adam(m.parameters())\nx[:, 0] = 0\n",
         "fit(precision='16-true')", "optimizer-epsilon"),
    ],
)  # fmt: skip
def test_other_ways_to_fail(fault, call, cause, tmp_path):
    assert watch_script(tmp_path, program(fault, call)).finding.cause == cause


def test_the_callback_logs_findings_and_skipped_steps(tmp_path, tensorboard):
    ending = """
        counts[18] = 0
        callback = whynan.lightning.Callback("skip")
        fit(callbacks=[callback], logger=[TensorBoardLogger("board"), CSVLogger("table")])
    """
    ran = run_script(tmp_path, program(ZERO_COUNT, ending))
    logged = tensorboard(tmp_path / "board")
    assert [value for _, value in logged["whynan/skipped_steps"]] == [1, 2]
    ((step, text),) = logged["whynan/finding/text_summary"]
    assert step == 2 and "[log-of-zero]" in text
    assert "whynan/skipped_steps" in next((tmp_path / "table").rglob("metrics.csv")).read_text()
    assert [finding.count for finding in ran.variables["callback"].findings] == [2]
    assert watcher.active is None


@pytest.fixture
def mlruns(tmp_path, monkeypatch):
    """The folder of a local store, which `MLFLOW` logs to."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    yield tmp_path / "mlruns"
    mlflow.set_tracking_uri(None)


MLFLOW = """
import os
from lightning.pytorch.loggers import MLFlowLogger
logger, unused = (MLFlowLogger(tracking_uri=os.environ["MLFLOW_TRACKING_URI"]) for _ in range(2))
"""


def test_send_to_reaches_the_run_of_an_mlflow_logger_and_starts_no_other(tmp_path, mlruns):
    watched = watch_script(tmp_path, program(ZERO_COUNT, MLFLOW, "fit(logger=logger)"), send_to="mlflow")
    (text,) = mlruns.glob("*/*/artifacts/whynan/finding-1.txt")
    assert "error[log-of-zero]" in text.read_text(encoding="utf-8")
    assert list(mlruns.glob("*/*/artifacts")) == [text.parents[1]]
    assert "nothing was sent" not in watched.stderr


def test_the_callback_gives_an_mlflow_logger_the_finding(tmp_path, mlruns):
    run_script(tmp_path, program(ZERO_COUNT, MLFLOW, "fit(callbacks=[whynan.lightning.Callback()], logger=logger)"))
    (text,) = mlruns.glob("*/*/artifacts/whynan/finding-in-step-5.txt")
    assert "error[log-of-zero]" in text.read_text(encoding="utf-8")
    assert list(mlruns.glob("*/*/metrics/whynan/findings"))


def test_a_stop_is_logged_and_leaves_no_hook(tmp_path, tensorboard):
    ending = "fit(callbacks=[whynan.lightning.Callback()], logger=TensorBoardLogger('board'))"
    ran = run_script(tmp_path, program(ZERO_COUNT, ending))
    assert ran.error.finding.cause == "log-of-zero"
    assert "error[log-of-zero]" in tensorboard(tmp_path / "board")["whynan/finding/text_summary"][0][1]
    assert watcher.active is None


def test_the_callback_notes_a_nan_in_a_validation_unless_the_table_exempts_it(tmp_path):
    ending = """
        class Progress(L.Callback):
            def on_validation_batch_end(self, *args):
                print("batch")
        make(callbacks=[whynan.lightning.Callback(), Progress()]).validate(Model(), loader(), verbose=False)
    """
    ran = run_script(tmp_path, program(ZERO_COUNT, ending))
    assert (ran.error, ran.stdout.count("batch"), watcher.active) == (None, 8, None)
    assert "whynan: note: log(0)" in ran.stderr
    (tmp_path / "pyproject.toml").write_text('[tool.whynan]\nignore-causes = ["log-of-zero"]')
    assert "whynan: " not in run_script(tmp_path, program(ZERO_COUNT, ending)).stderr


def test_a_healthy_fit_logs_nothing(tmp_path, tensorboard):
    run_script(tmp_path, program("fit(callbacks=[whynan.lightning.Callback()], logger=TensorBoardLogger('board'))"))
    tags = tensorboard(tmp_path / "board")
    assert "loss_step" in tags and not any("whynan" in tag for tag in tags)


@pytest.mark.parametrize(("outer", "own"), [("skip", ""), ("stop", "'skip'")])
def test_the_callback_joins_a_run_that_is_watched_already(outer, own, tmp_path):
    ending = f"callback = whynan.lightning.Callback({own})\nfit(callbacks=[callback])"
    watched = watch_script(tmp_path, program(ZERO_COUNT, ending), on_nan=outer)
    assert (watched.error, watched.finding.action) == (None, "skip")
    assert watched.variables["callback"].findings == watched.findings


def test_the_callback_is_checked_at_once_and_can_be_pickled():
    import whynan.lightning

    with pytest.raises(InputError, match="on_nan must be"):
        whynan.lightning.Callback("retry")
    assert pickle.loads(pickle.dumps(whynan.lightning.Callback("skip"))).findings == []
