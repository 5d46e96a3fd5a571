"""What watching costs the training loops of real libraries, used as their own manuals show.

Each needs its package: peft, stable-baselines3 or torchdiffeq. One that is not installed is left out.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

import harness
import whynan

Workload = tuple[nn.Module, Callable[[], object]]


def trainer_with_lora() -> Workload:
    """A call is ten steps of `Trainer.train`."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments

    config = LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4
    )
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(task_type="CAUSAL_LM"))
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(512, (80, 32))]
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    trainer = Trainer(model, TrainingArguments(tempfile.gettempdir(), num_train_epochs=1, **quiet), train_dataset=rows)
    trainer.remove_callback(PrinterCallback)
    return model, trainer.train


def ppo() -> Workload:
    """A call is a rollout of 256 actions on CartPole, and its 40 updates."""
    from stable_baselines3 import PPO

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=0, device="cpu")
    return agent.policy.value_net, partial(agent.learn, 256, reset_num_timesteps=False)


def neural_ode() -> Workload:
    from torchdiffeq import odeint

    class Field(nn.Sequential):
        def forward(self, time, y):
            return super().forward(y**3)

    field, times = Field(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2)), torch.linspace(0, 0.25, 10)
    optimizer, start = torch.optim.RMSprop(field.parameters(), lr=1e-5), torch.randn(20, 1, 2)

    def step() -> None:
        optimizer.zero_grad()
        (odeint(field, start, times) - start).abs().mean().backward()
        optimizer.step()

    return field, step


@contextlib.contextmanager
def unwatched(build: Callable[[], Workload], peer: Callable = contextlib.nullcontext) -> Iterator[Callable]:
    torch.manual_seed(0)
    with peer():
        yield build()[1]


@contextlib.contextmanager
def watched(build: Callable[[], Workload], light: bool) -> Iterator[Callable]:
    torch.manual_seed(0)
    with contextlib.redirect_stderr(io.StringIO()), whynan.watch(light=light, keep=False) as run:
        model, step = build()
        yield step
        assert not run.findings
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        trained[-1].register_hook(lambda gradient: gradient * math.nan)
        with contextlib.suppress(whynan.NonFiniteError):
            step()
    assert run.findings, "it was not watching"


WORKLOADS = {"peft": trainer_with_lora, "stable_baselines3": ppo, "torchdiffeq": neural_ode}


def run(packages: list[str]) -> Iterator[harness.Timing]:
    torch.set_num_threads(1)
    harness.keep_to_one_core()
    for package in filter(importlib.util.find_spec, packages or WORKLOADS):
        build = WORKLOADS[package]
        importlib.import_module(package)  # so that the variants share it
        variants = {
            "plain": partial(unwatched, build),
            "whynan": partial(watched, build, False),
            "--light": partial(watched, build, True),
            "detect_anomaly": partial(unwatched, build, partial(torch.autograd.set_detect_anomaly, True)),
        }
        is_short = build is neural_ode
        yield from harness.compare(build.__name__, variants, turns=4 if is_short else 1, warmup=20 if is_short else 3)


if __name__ == "__main__":
    print(harness.HEADER)
    for timing in run(sys.argv[1:]):
        print(timing, flush=True)
