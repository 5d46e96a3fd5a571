"""A stop has the trainer write its own checkpoint, and `whynan rerun` goes straight to the step under it."""

import json
import os

import pytest

from support.inprocess import run_script, watch_script
from support.programs import ROOT, WHYNAN, execute, write_script

pytestmark = pytest.mark.slow

TRAINER = """
import torch, transformers as T
T.set_seed(0)
model = T.GPT2LMHeadModel(T.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
rows = [dict.fromkeys(["input_ids", "labels"], torch.randint(15, (3 + number % 4,))) for number in range(16)]
def fail(module, arguments, output):
    return output / float({is_sound})
model.lm_head.register_forward_hook(fail)
arguments = T.TrainingArguments(
    "out", per_device_train_batch_size=1, gradient_accumulation_steps=2, num_train_epochs=2, learning_rate=0.01,
    save_steps=2, save_total_limit=1, eval_strategy="steps", eval_steps=5, per_device_eval_batch_size=1, report_to=[],
    use_cpu=True, disable_tqdm=True,
)
trainer = T.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2])
trainer.train(resume_from_checkpoint={path!r})
weights = [weight.tolist() for weight in model.parameters()]
"""


@pytest.mark.parametrize(("step", "options"), [(3, {"save_on_stop": "rescued"}), (5, {}), (8, {})])
def test_a_resumed_trainer_ends_on_the_weights_of_one_that_never_stopped(step, options, tmp_path):
    pytest.importorskip("transformers")
    is_sound = f"trainer.state.global_step != {step} or not module.training"
    for _ in range(1 + len(options)):  # the second stop replaces the folder of the first
        finding = watch_script(tmp_path, TRAINER.format(is_sound=is_sound, path=None), **options).finding
    assert f"resume_from_checkpoint={finding.saved_state!r}" in finding.resume
    assert os.listdir(tmp_path / "out") == [f"checkpoint-{step // 2 * 2}"]
    resumed = run_script(tmp_path, TRAINER.format(is_sound=True, path=os.path.join(ROOT, finding.saved_state)))
    whole = run_script(tmp_path, TRAINER.format(is_sound=True, path=None))
    assert resumed.variables["weights"] == whole.variables["weights"]


LIGHTNING = """
import lightning as L, torch
L.seed_everything(0)
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.head, self.unused = (torch.nn.Linear(4, 4) for _ in range(3))
    def training_step(self, x, number):
        print("step", self.global_step, flush=True)
        return (self.head(self.encoder(x)) * x[:, :1]).square().sqrt().mean()
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [dict(scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), interval="step")]
data = torch.rand(128, 4) + 1
data[90] *= {factor}
trainer = L.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
trainer.fit(Model(), torch.utils.data.DataLoader(data, 8), ckpt_path={path!r})
"""


def test_lightning_resumes_from_the_step_with_its_schedule(tmp_path):
    pytest.importorskip("lightning")
    finding = watch_script(tmp_path, LIGHTNING.format(factor=0, path=None)).finding
    resumed = run_script(tmp_path, LIGHTNING.format(factor=1, path=os.path.join(ROOT, finding.saved_state)))
    assert resumed.stdout.split()[1::2] == ["11", "12", "13", "14", "15"], resumed.error
    assert resumed.variables["trainer"].optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-3 * 0.9**16)


ACCELERATE = """
import accelerate, torch
torch.manual_seed(0)
accelerator, model, data = accelerate.Accelerator(cpu=True), torch.nn.Linear(4, 1), torch.rand(8, 2, 4)
optimizer = torch.optim.Adam(model.parameters())
model, optimizer, schedule = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9))
{start}
for step in range(start, 8):
    optimizer.zero_grad()
    accelerator.backward(model(torch.nn.functional.dropout(data[step])).mean() / float(step != {faulty}))
    optimizer.step(); schedule.step()
print(model.weight.tolist())
"""


def test_accelerate_resumes_to_the_same_weights(tmp_path):
    pytest.importorskip("accelerate")
    finding = watch_script(tmp_path, ACCELERATE.format(start="start = 0", faulty=5)).finding
    load = f"accelerator.load_state({os.path.join(ROOT, finding.saved_state)!r}); start = 5"
    resumed, whole = (
        run_script(tmp_path, ACCELERATE.format(start=start, faulty=None)) for start in (load, "start = 0")
    )
    assert resumed.stdout == whole.stdout != ""


FAILS_ON_A_ROW = "not torch.equal(seen[-1], rows[9]['input_ids'][None]) or not module.training"
SEEING = "seen = []\nmodel.transformer.wte.register_forward_hook(lambda m, a, o: seen.append(a[0]))\n"
RERUNS = {
    "lightning": LIGHTNING.format(factor=0, path=None),
    "transformers": TRAINER.format(is_sound=FAILS_ON_A_ROW, path=None).replace("def fail", SEEING + "def fail"),
}


@pytest.mark.parametrize("package", RERUNS)
def test_rerun_fails_in_its_first_step_and_leaves_the_trainers_files(package, tmp_path):
    pytest.importorskip(package)
    write_script(tmp_path, RERUNS[package])
    assert execute([WHYNAN, "run", "--json", "first.json", "train.py"], tmp_path).status == 3
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("[!.]*/**/*") if path.is_file()}
    again = execute([WHYNAN, "rerun", "--json", "again.json"], tmp_path)
    first, second = (json.loads((tmp_path / name).read_text())["findings"][0] for name in ("first.json", "again.json"))
    assert again.status == 3 and "going straight" in again.stderr and "from the start" not in again.stderr, again.stderr
    assert [second[key] for key in ("cause", "step", "counters")] == [
        first[key] for key in ("cause", "step", "counters")
    ]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("[!.]*/**/*") if path.is_file()} == files != {}
