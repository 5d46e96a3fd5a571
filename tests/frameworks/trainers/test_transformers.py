import textwrap

import pytest

from support.inprocess import run_script, watch_script
from whynan import NonFiniteError
from whynan.runtime import watcher

pytestmark = pytest.mark.slow

SETUP = """
import torch
import torch.nn.functional as F
import transformers
import whynan.transformers
from transformers import Trainer

transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=2, n_head=2)
model = transformers.GPT2LMHeadModel(config)
rows = [{"input_ids": row, "labels": row.clone()} for row in torch.randint(1, 31, (8, 8))]

class Weighted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs, labels = model(inputs["input_ids"]), inputs["labels"]
        each = F.cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="none")
        loss = each.sum() / (labels >= 0).sum()
        return (loss, outputs) if return_outputs else loss

def make(kind=Trainer, callbacks=None, **options):
    usual = dict(num_train_epochs=1, per_device_train_batch_size=1, per_device_eval_batch_size=1, report_to=[],
                 save_strategy="no", use_cpu=True, disable_tqdm=True, logging_steps=1,
                 train_sampling_strategy="sequential")
    arguments = transformers.TrainingArguments("out", **usual | options)
    return kind(model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=callbacks)

def train(*args, **options):
    global trainer, weights
    trainer = make(*args, **options)
    trainer.train()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
"""
STYLES = {  # and the updates that are made before the sixth batch
    "": 5,
    "bf16=True, eval_strategy='steps', eval_steps=2": 5,
    "gradient_accumulation_steps=4": 1,
    "gradient_checkpointing=True": 5,
    "gradient_checkpointing=True, gradient_checkpointing_kwargs={'use_reentrant': True}": 5,
    "optim='adafactor', label_smoothing_factor=0.1": 5,
    "Weighted": 5,
}
NO_LABELS = "rows[5]['labels'][:] = -100\n"
LONG_ROW_FAILS = """
class Taper(torch.nn.Module):
    def forward(self, x):
        return x * torch.sqrt(10.0 - torch.arange(x.shape[1]))[:, None].to(x.dtype)

model.transformer.h[1].mlp.act = Taper()
rows[5] = {name: torch.arange(1, 15) for name in rows[5]}
"""


def program(*parts):
    return SETUP + "".join(map(textwrap.dedent, parts))


@pytest.mark.parametrize("style", STYLES)
def test_a_healthy_run_is_bit_identical(style, tmp_path):
    code = program(f"train({style})")
    watched = watch_script(tmp_path, code)
    assert (watched.findings, watched.error) == ([], None)
    assert watched.variables["weights"] == run_script(tmp_path, code).variables["weights"]


@pytest.mark.parametrize("style", STYLES)
def test_a_deep_fault_is_named_by_module_and_skipped(style, tmp_path):
    watched = watch_script(tmp_path, program(LONG_ROW_FAILS, f"train({style})"), on_nan="skip")
    assert watched.error is None
    assert [(f.cause, f.step, f.module) for f in watched.findings] == [
        ("out-of-domain", STYLES[style], "transformer.h.1.mlp.act")
    ]
    assert watched.line.startswith("return x * ")
    assert abs(sum(watched.variables["weights"])) < 1000


def test_a_loss_that_the_trainers_log_would_hide_gets_a_warning(tmp_path):
    watched = watch_script(tmp_path, program(NO_LABELS, "train(Weighted)"))
    assert (watched.error, watched.finding.level) == (None, "warning")
    assert watched.finding.cause in ("divide-by-zero", "empty-reduction")
    assert (watched.finding.step, watched.line) == (5, "loss = each.sum() / (labels >= 0).sum()")


@pytest.mark.parametrize(
    ("fault", "call", "cause"),
    [
        (NO_LABELS, "make().evaluate(rows)", "empty-reduction divide-by-zero"),
        (NO_LABELS, "make(Weighted).evaluate(rows)", "empty-reduction divide-by-zero"),
        (LONG_ROW_FAILS, "model.eval().generate(rows[5]['input_ids'][None], max_new_tokens=3, do_sample=True)",
         "out-of-domain"),
        ("model.transformer.h[0].ln_2.bias.data[3] = torch.inf\n", "train()", "bad-weights"),
        ("", "train(optim='sgd', learning_rate=1e6, max_grad_norm=0)", "divergence"),
        ("model.half()\n", "train(optim='adamw_torch')", "optimizer-epsilon"),
    ],
)  # fmt: skip
def test_other_ways_to_fail(fault, call, cause, tmp_path, to_the_end):
    assert watch_script(tmp_path, program(fault, call)).finding.cause in cause.split()


def test_the_callback_logs_to_what_the_trainer_reports_to(tmp_path, tensorboard):
    ending = "train(callbacks=[whynan.transformers.Callback('skip')], report_to='tensorboard')"
    ran = run_script(tmp_path, program(LONG_ROW_FAILS, ending))
    logged = tensorboard(tmp_path / "out")
    assert logged["train/whynan/skipped_steps"] == [(5, 1)]
    assert "[out-of-domain]" in logged["whynan/finding/text_summary"][0][1]
    assert len(logged["train/loss"]) == 8
    assert {"whynan/findings": 1, "whynan/skipped_steps": 1, "step": 5} in ran.variables["trainer"].state.log_history
    assert watcher.active is None


@pytest.mark.parametrize(("call", "logged"), [("train()", "error[out-of-domain]"), ("evaluate(rows)", "note[unknown]")])
def test_a_finding_is_logged_and_only_a_stop_raises(call, logged, tmp_path, tensorboard):
    ending = f"make(callbacks=[whynan.transformers.Callback], report_to='tensorboard').{call}"
    ran = run_script(tmp_path, program(LONG_ROW_FAILS, ending))
    assert isinstance(ran.error, NonFiniteError) if call == "train()" else ran.error is None
    text = tensorboard(tmp_path)["whynan/finding/text_summary"][0][1]
    assert logged in text and "why:" not in text  # the explanation quotes the data
    assert watcher.active is None


@pytest.mark.parametrize("policy", ["skip", "stop"])
@pytest.mark.filterwarnings("error:Seems like `optimizer.step")
def test_the_callback_can_be_added_later(policy, tmp_path):
    ending = f"trainer = make()\ntrainer.add_callback(whynan.transformers.Callback({policy!r}))\ntrainer.train()"
    ran = run_script(tmp_path, program(LONG_ROW_FAILS, ending))
    assert "[out-of-domain]" in ran.stderr
    assert isinstance(ran.error, NonFiniteError) == (policy == "stop")
    assert watcher.active is None


def test_the_callback_follows_the_policy_of_a_run_that_is_watched_already(tmp_path):
    ending = "train(callbacks=[whynan.transformers.Callback()])"
    watched = watch_script(tmp_path, program(LONG_ROW_FAILS, ending), on_nan="skip")
    assert (watched.error, watched.finding.action) == (None, "skip")
    assert any("whynan/skipped_steps" in entry for entry in watched.variables["trainer"].state.log_history)
