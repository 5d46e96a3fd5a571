"""PyTorch's step time under whynan and its peers. Name workloads on the command line to run only those."""

from __future__ import annotations

import contextlib
import io
import math
import sys
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM
from transformers.debug_utils import DebugUnderflowOverflow

import harness
import whynan


def convnet():
    def block(before, after):
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True), nn.MaxPool2d(2)]

    model = nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 128), nn.Flatten(), nn.Linear(2048, 10))
    x, y = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    return model, lambda net: F.cross_entropy(net(x), y)


def gpt2():
    config = GPT2Config(
        vocab_size=2000, n_positions=128, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(2000, (4, 128))
    return model, lambda net: net(tokens, labels=tokens, use_cache=False).loss


def tiny_mlp():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    x, y = torch.randn(128, 64), torch.randint(10, (128,))
    return model, lambda net: F.cross_entropy(net(x), y)


def narrow_llama():
    """Deep and very narrow, so that Python sets the pace, as it does on a GPU."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = torch.randint(128, (1, 8))
    model = LlamaForCausalLM(LlamaConfig(vocab_size=128, num_hidden_layers=22, **sizes))
    return model, lambda net: net(tokens, labels=tokens, use_cache=False).loss


def narrow_llama_generating():
    model, prompt = narrow_llama()[0], torch.randint(128, (1, 4))
    return model, lambda net: net.generate(prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False, pad_token_id=0)


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.recurrent, self.output = nn.Linear(32, 128), nn.Linear(128, 128), nn.Linear(128, 1)

    def forward(self, sequence):
        hidden = torch.zeros(sequence.shape[1], 128)
        for x in sequence:
            hidden = torch.tanh(self.input(x) + self.recurrent(hidden))
        return self.output(hidden)


def unrolled_rnn():
    sequence = torch.randn(50, 32, 32)
    return Unrolled(), lambda net: net(sequence).square().mean()


class CheckEveryOp(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            bool(torch.isfinite(result).all())
        return result


def make_step(build, mode):
    torch.manual_seed(0)
    model, loss_of = build()
    net = torch.compile(model) if mode == "compiled" else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=mode == "fused" or None)

    def train():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=mode == "bfloat16"):
            loss = loss_of(net)
        loss.backward()
        optimizer.step()

    def infer():
        with torch.inference_mode():
            loss_of(net)

    model.train(mode != "inference")
    return model, infer if mode == "inference" else train


@contextlib.contextmanager
def unwatched(build, mode, peer=lambda model: contextlib.nullcontext()):
    model, step = make_step(build, mode)
    with peer(model):
        yield step


@contextlib.contextmanager
def watched(build, mode, light=False):
    with contextlib.redirect_stderr(io.StringIO()), whynan.watch("continue", light=light, keep=False) as run:
        model, step = make_step(build, mode)
        yield step
        assert not run.findings
        next(model.parameters()).data.fill_(math.nan)
        step()
    assert run.findings, "it was not watching"


PEERS = {
    "detect_anomaly": lambda model: torch.autograd.set_detect_anomaly(True),
    "isfinite on every op": lambda model: CheckEveryOp(),
    "DebugUnderflowOverflow": lambda model: contextlib.nullcontext(DebugUnderflowOverflow(model)),
}

# How to build it, how to run it, the turns in a round, and whether the peers run too.
WORKLOADS = {
    "convnet": (convnet, "plain", 8, True),
    "GPT-2": (gpt2, "plain", 6, True),
    "convnet, compiled": (convnet, "compiled", 8, False),
    "convnet, bfloat16": (convnet, "bfloat16", 8, False),
    "GPT-2, bfloat16": (gpt2, "bfloat16", 6, False),
    "convnet, inference": (convnet, "inference", 8, False),
    "GPT-2, inference": (gpt2, "inference", 8, False),
    "tiny MLP": (tiny_mlp, "plain", 3, True),
    "narrow Llama": (narrow_llama, "fused", 4, True),
    "narrow Llama, generate": (narrow_llama_generating, "inference", 4, False),
    "unrolled RNN": (unrolled_rnn, "plain", 3, True),
}


def run(names=()) -> Iterator[harness.Timing]:
    torch.set_num_threads(1)
    harness.keep_to_one_core()
    for name in names or WORKLOADS:
        build, mode, turns, with_peers = WORKLOADS[name]
        variants = {"plain": partial(unwatched, build, mode), "whynan": partial(watched, build, mode)}
        if with_peers:
            variants["--light"] = partial(watched, build, mode, light=True)
            variants |= {label: partial(unwatched, build, mode, peer) for label, peer in PEERS.items()}
        yield from harness.compare(name, variants, turns=turns)


if __name__ == "__main__":
    print(harness.HEADER)
    for timing in run(sys.argv[1:]):
        print(timing, flush=True)
