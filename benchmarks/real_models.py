"""whynan on real models, which this downloads from Hugging Face. It needs Linux, for the memory figures.

    python benchmarks/real_models.py [distilgpt2] [flan-t5-small] [resnet-50]

A healthy run must be silent and bit-identical. A fault planted deep inside must be named by module path and line, in
at most 10 steps' time plus 5 seconds, and with at most twice a step's peak memory. It exits with 1 if any is missed.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from torch import nn

import whynan

STEPS = 3
TEXT = "The river rose through the night, and by morning the lower fields were a lake with fence posts in it. " * 40
HEADER = (
    "| model | fault | named | step, s | diagnosis, s | allowed, s | step's peak, MB | diagnosis's peak, MB | met |\n"
    + "| --- " * 9
    + "|"
)


class Planted(nn.Module):
    """Leaves a layer's output as it is, until `fault` is set."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.fault = layer, None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.layer(x)
        if self.fault == "forward":
            return y / y.mean(-1, keepdim=True).relu()  # divide-by-zero
        if self.fault == "backward":
            return y + (y * (y > 0)).sqrt()  # singular-gradient
        return y


# Each trains for STEPS steps. It calls `plant(model)` once, and `begin()` before every step.
def distilgpt2(plant: Callable[[nn.Module], None], begin: Callable[[], None]) -> nn.Module:
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[0, :768]
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    plant(model)

    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            begin()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=STEPS, per_device_train_batch_size=2, save_strategy="no", report_to=[], use_cpu=True
        )
        rows = [{"input_ids": row, "labels": row} for row in tokens.view(6, 128)]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Steps()])
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return model


def flan_t5_small(plant: Callable[[nn.Module], None], begin: Callable[[], None]) -> nn.Module:
    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer([f"Summarize: {TEXT[:200]}", "Translate to German: Good day"], padding=True, return_tensors="pt")
    labels = tokenizer(["The fields flooded.", "Guten Tag"], padding=True, return_tensors="pt").input_ids
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float16)
    plant(model)
    model.register_buffer("generated", model.generate(**batch, max_new_tokens=6))
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4)
    for _ in range(STEPS):
        begin()
        model(**batch, labels=labels.masked_fill(labels == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def resnet_50(plant: Callable[[nn.Module], None], begin: Callable[[], None]) -> nn.Module:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    plant(model)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3, momentum=0.9)
    for _ in range(STEPS):
        begin()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(8, 3, 224, 224), labels=torch.randint(1000, (8,))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


MODELS = {
    "distilgpt2": (distilgpt2, "transformer.h.4.mlp.c_fc"),
    "flan-t5-small": (flan_t5_small, "decoder.block.5.layer.2.DenseReluDense.wi_1"),
    "resnet-50": (resnet_50, "resnet.encoder.stages.2.layers.3.layer.1.normalization"),
}
CAUSES = {"forward": "divide-by-zero", "backward": "singular-gradient"}


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


class Trial:
    """One run, with the CPU time and the peak memory of each step."""

    def __init__(self, name: str, fault: str | None) -> None:
        self._train, self.path = MODELS[name]
        self._fault = fault
        self._started: float | None = None
        self.seconds: list[float] = []
        self.peaks: list[float] = []

    def run(self) -> str:
        gc.collect()
        transformers.set_seed(0)
        try:
            model = self._train(self._plant, self._begin)
        finally:
            self._begin()
            del self._planted
        digest = hashlib.sha1()
        for tensor in model.state_dict().values():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def _plant(self, model: nn.Module) -> None:
        self._planted = Planted(model.get_submodule(self.path))
        model.set_submodule(self.path, self._planted)

    def _begin(self) -> None:
        if self._started is not None:
            self.seconds.append(time.process_time() - self._started)
            self.peaks.append(megabytes("VmHWM"))
        self._planted.fault = self._fault if len(self.seconds) == STEPS - 1 else None
        Path("/proc/self/clear_refs").write_text("5")  # starts a new peak
        self._started = time.process_time()


def measure(name: str) -> Iterator[tuple[str, bool]]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.Trainer, transformers.AutoModel  # noqa: B018 (loads them)
    interpreter = megabytes("VmRSS")  # left out of both peaks
    plain = Trial(name, None)
    weights = plain.run()
    with contextlib.redirect_stderr(io.StringIO()) as printed, whynan.watch() as run:
        same = Trial(name, None).run() == weights
    silent = not run.findings and not printed.getvalue() and run.steps == STEPS
    yield f"| {name} | none | silent: {silent}, bit-identical: {same} | | | | | |", silent and same

    step, step_peak = statistics.median(plain.seconds), max(plain.peaks) - interpreter
    for fault, cause in CAUSES.items():
        trial = Trial(name, fault)
        with contextlib.suppress(whynan.NonFiniteError), contextlib.redirect_stderr(printed), whynan.watch() as run:
            trial.run()
        (finding,) = run.findings
        right = (finding.cause, finding.module) == (cause, trial.path) and finding.location.source.endswith(cause)
        seconds, peak = trial.seconds[-1], trial.peaks[-1] - interpreter  # both include the failing step itself
        named = f"{finding.cause} in `{finding.module}`"
        figures = f"{step:.2f} | {seconds:.1f} | {10 * step + 5:.1f} | {step_peak:.0f} | {peak:.0f}"
        yield (
            f"| {name} | {fault} | {named} | {figures} |",
            right and seconds <= 10 * step + 5 and peak <= 2 * step_peak,
        )
    print(printed.getvalue(), file=sys.stderr)


def main(names: list[str]) -> int:
    if "MALLOC_MMAP_THRESHOLD_" in os.environ:
        rows = list(measure(names[0]))
        print("\n".join(f"{row} {'yes' if met else 'NO'} |" for row, met in rows))
        return not all(met for _, met in rows)
    print(HEADER, flush=True)
    # A fixed threshold makes glibc hand freed tensors back, so that the resident size is the memory in use.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "1048576", "OMP_NUM_THREADS": "1"}
    return max(subprocess.call([sys.executable, __file__, name], env=environment) for name in names or MODELS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
