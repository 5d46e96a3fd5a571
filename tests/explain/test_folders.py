"""`whynan explain FOLDER`."""

import argparse
import json
import math
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from whynan.cli import main

NAN, INF = math.nan, math.inf


@pytest.fixture
def explain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(folder="out", *options):
        result = CliRunner().invoke(main, ["explain", folder, "--json", "r.json", *options], catch_exceptions=False)
        result.text = " ".join(result.output.split())
        result.json = json.loads(Path("r.json").read_text()) if Path("r.json").exists() else {}
        result.run = result.json.get("run")
        return result

    return invoke


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def text_log(losses, norms=None, first=1):
    norms = norms or [1.0] * len(losses)
    rows = enumerate(zip(losses, norms, strict=True), first)
    return "".join(f"step {step} loss {loss} grad_norm {norm}\n" for step, (loss, norm) in rows)


def trainer_state(rows):
    history = [{"grad_norm": norm, "loss": loss, "step": 10 * index} for index, (loss, norm) in enumerate(rows, 1)]
    return json.dumps({"global_step": 10 * len(rows), "log_history": history, "max_steps": 900}, indent=2)


def checkpoint(folder, value=1.0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file({"embed": np.ones(2), "head": np.full(2, value)}, f"{folder}/model.safetensors")


def events(folder, losses, first=1, suffix=""):
    writer = pytest.importorskip("tensorboard.summary.writer.record_writer")
    from tensorboard.compat.proto.event_pb2 import Event

    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"events.out.tfevents.17000000{suffix}.host")
    with path.open("wb") as file:
        for step, loss in enumerate(losses, first):
            event = Event(step=step, summary={"value": [{"tag": "epoch_loss", "simple_value": loss}]})
            writer.RecordWriter(file).write(event.SerializeToString())
    return path


def steps(result):
    return result.run["last_finite_step"], result.run["first_bad_step"]


@pytest.mark.slow
def test_a_folder_of_the_trainer(explain):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("tensorboard")

    class Trainer(transformers.Trainer):
        def compute_loss(self, *arguments, **options):
            return super().compute_loss(*arguments, **options) * (NAN if self.state.global_step + 1 == 10 else 1)

    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    options = transformers.TrainingArguments(
        "out", max_steps=16, logging_steps=4, save_steps=4, report_to="tensorboard", use_cpu=True, disable_tqdm=True
    )
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    Trainer(transformers.GPT2LMHeadModel(config), options, train_dataset=data).train()
    result = explain()
    assert (result.exit_code, steps(result), result.json["gaps"]) == (0, (8, 12), [])
    assert "in steps 9 to 12" in result.text and "tfevents" in result.text
    assert result.text.endswith("--resume_from_checkpoint out/checkpoint-8")
    assert steps(explain("out/checkpoint-16")) == (8, 12)  # from trainer_state.json alone
    assert CliRunner().invoke(main, ["check", "out/checkpoint-8"]).exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
def test_a_folder_of_lightning(explain, logger):
    torch, lightning = pytest.importorskip("torch"), pytest.importorskip("lightning.pytorch")
    pytest.importorskip("tensorboard")

    class Model(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.weight = torch.nn.Parameter(torch.ones(2))

        def training_step(self, batch, index):
            loss = self.weight.square().sum() * (NAN if self.global_step == 9 else 1)
            self.log("train_loss", loss, on_epoch=True)
            return loss

        def on_before_optimizer_step(self, optimizer):
            self.log_dict(lightning.utilities.grad_norm(self, 2))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    saver = lightning.callbacks.ModelCheckpoint(save_top_k=-1, save_last=True)
    log = getattr(lightning.loggers, logger)("out", name="")
    trainer = lightning.Trainer(max_epochs=4, logger=log, log_every_n_steps=1, callbacks=[saver], accelerator="cpu")
    trainer.fit(Model(argparse.Namespace(best=np.float64(1))), torch.utils.data.DataLoader(torch.ones(4, 1)))
    result = explain()
    assert (steps(result), result.json["gaps"]) == ((8, 9), [])
    assert result.run["last_clean_checkpoint"] == "out/version_0/checkpoints/epoch=1-step=8.ckpt"
    assert result.run["trend"]["gradient_norm"][0] == pytest.approx(8**0.5)


def test_a_plain_loop_whose_gradients_grew_first(explain):
    torch = pytest.importorskip("torch")
    write(
        "out/train.log", text_log([1.0] * 22 + [9, 90, 900, NAN], [1.0] * 18 + [10.0**n for n in range(1, 8)] + [NAN])
    )
    for name, step in (("a", 10), ("latest", 20), ("b", 30)):
        torch.save({"w": torch.full((2,), NAN if step > 25 else 1.0), "step": step}, f"out/{name}.pt")
    torch.save({"moment": torch.ones(2), "step": 30}, "out/optimizer.pt")
    result = explain()
    assert (steps(result), result.run["last_clean_checkpoint"]) == ((25, 26), "out/latest.pt")
    assert "The gradient norm grew first" in result.text and "with 1 of 1 tensors bad: w." in result.text
    assert "was saved after step 18, where the log last looks calm" in result.text
    assert "The last one from before that is out/a.pt" in result.text
    assert [(match["file"], match["line"]) for match in result.json["matches"]] == [("out/train.log", 26)]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(2, 1), (2, 1), (2, NAN), (0, NAN)], (20, 30)),
        ([(2, INF), (2, 1), (2, 1), (0, NAN)], (30, 40)),  # a loss scaler's, and then the real one
        ([(2, 1), (2, INF), (2, NAN), (0, NAN)], (10, 30)),  # the two side by side
        ([(0, NAN), (0, NAN)], (None, 10)),
        ([(2, INF), (2, 1), (2, 1), (2, INF)], (None, None)),
    ],
)
def test_the_start_is_told_from_a_loss_scaler(explain, rows, expected):
    write("out/trainer_state.json", trainer_state(rows))
    result = explain()
    assert (steps(result), result.exit_code) == (expected, 0 if expected[1] else 1)


def test_a_trainer_state_of_many_blocks(explain):
    write("out/trainer_state.json", trainer_state([(2.5, 1)] * 9000 + [(0, NAN)]))
    assert steps(explain()) == (90000, 90010)


@pytest.mark.parametrize(
    "log",
    [
        "epoch;step;loss\n0;1000;0,5\n0;1100;0,4\n1;1200;nan\n",
        "# step loss\n1.00e+03 5.00e-01\n1.10e+03 4.00e-01\n1.20e+03 nan\n",
        "Iter 1,000: loss 0.5\nIter 1,100: loss 0.4\nIter 1,200: loss nan\n",
        '{"loss": 0.5, "step": 1000}\n{"loss": 0.4, "step": 1100}\n{"loss": NaN, "step": 1200}\n',
    ],
)
def test_steps_are_read_from_text(explain, log):
    write("out/logs/train.txt", log)
    assert steps(explain()) == (1100, 1200)


def test_a_resumed_run_is_judged_by_its_last_attempt(explain):
    events("out", [1, 1, 1, NAN, NAN], suffix="1")
    events("out", [1, 1, 1, 1], first=3, suffix="2")
    result = explain()
    assert result.exit_code == 1 and "not finite in step 4, but that was not seen to last" in result.text
    events("out", [1, 1, NAN], first=6, suffix="3")
    assert steps(explain()) == (7, 8)


def test_steps_that_count_within_an_epoch_are_not_trusted(explain):
    write("out/train.log", text_log([1, 1, 1]) + text_log([1, NAN, NAN]))
    result = explain()
    assert (result.exit_code, steps(result), result.json["matches"][0]["line"]) == (0, (None, None), 5)
    assert "could not be placed at a step" in result.text and "start again from 1" in result.text


def test_runs_are_kept_apart(explain):
    for version, last in ((2, NAN), (10, NAN), (11, 1)):
        events(f"out/version_{version}/train", [1] * version + [last])
        events(f"out/version_{version}/validation", [1, 1])
        checkpoint(f"out/version_{version}/checkpoint-1")
    result = explain()
    assert (steps(result), result.run["last_clean_checkpoint"]) == ((10, 11), "out/version_10/checkpoint-1")
    assert {run["path"]: run["first_bad_step"] for run in result.json["other_runs"]} == {
        "out/version_2": 3,
        "out/version_11": None,
    }


def test_a_model_saved_beside_its_log_belongs_to_that_run(explain):
    for name, value in (("high", NAN), ("low", 1)):
        write(f"out/{name}/train.log", text_log([1, value]))
        checkpoint(f"out/{name}", value)
    result = explain()
    assert (result.run["path"], steps(result), result.run["last_clean_checkpoint"]) == ("out/high", (1, 2), None)


def test_a_checkpoint_that_was_not_read_whole_is_not_clean(explain):
    for step, value in ((9, 1), (10, 1), (11, NAN)):
        checkpoint(f"out/checkpoint-{step}", value)
    write("out/checkpoint-10/optimizer.pt", "PK\x03\x04 cut short")
    result = explain()
    assert (result.run["last_clean_checkpoint"], result.run["first_bad_step"]) == ("out/checkpoint-9", 11)
    assert "not read: out/checkpoint-10/optimizer.pt is damaged" in result.text and "tensors bad: head." in result.text


def test_a_log_that_is_cut_short_gives_what_it_holds_and_no_clean_bill(explain):
    path = events("out", [1, 1, NAN])
    path.write_bytes(path.read_bytes()[:-9])
    result = explain()
    assert result.exit_code == 2 and "cut short" in result.text and "is that of step 2." in result.text
    write("other/trainer_state.json", trainer_state([(2, 1), (0, NAN), (0, NAN)])[:-70])
    result = explain("other")
    assert steps(result) == (10, 20) and "cut short" in result.text


def test_a_missing_library_is_named(explain, monkeypatch):
    events("out", [1, NAN])
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    result = explain()
    assert result.exit_code == 2 and "pip install tensorboard" in result.text


def test_loops_pipes_data_and_whynans_own_folder_are_passed_over(explain):
    checkpoint("out/checkpoint-1")
    checkpoint("out/.whynan/checkpoint-2", NAN)
    checkpoint("beside/checkpoint-3", NAN)
    write("out/data.csv", "step,cost\n1,2\n2,nan\n")
    os.mkfifo("out/pipe.log")
    for name, target in (("again", "."), ("up", ".."), ("a-link", "checkpoint-1")):
        os.symlink(target, f"out/{name}")
    result = explain()
    assert (result.exit_code, [saved["path"] for saved in result.run["checkpoints"]]) == (1, ["out/checkpoint-1"])


def test_names_stay_text(explain):
    folder = "<b>it's $(x)\x1b[2J"
    write(f"{folder}/train.log", text_log([1, 2, 1, NAN]))
    checkpoint(f"{folder}/checkpoint-2")
    result = explain(folder, "--html", "page.html")
    page = Path("page.html").read_text()
    assert shlex.split(result.run["command"])[-1] == f"{folder}/checkpoint-2" and "[2J" in result.output
    assert "\x1b" not in result.output + page and "<b>" not in page and "<polyline" in page


def test_a_report_replaces_no_file_of_the_run(explain):
    write("out/train.log", text_log([1, NAN]))
    assert explain("out", "--html", "out/train.log").exit_code == 2
    assert Path("out/train.log").read_text() == text_log([1, NAN]) and os.listdir("out") == ["train.log"]
