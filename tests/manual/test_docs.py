"""The manual's links, commands and snippets. Pages with examples of their own test those beside their feature."""

import re
import shlex
import shutil
import sys

import click
import pytest

from support.inprocess import run_script
from support.programs import ROOT, WHYNAN, execute, write_script
from whynan.cli import main

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
for_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    lines = (line.removeprefix("$ ") for block in blocks(page, "sh|text|console") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("whynan ")]


@for_pages
def test_every_link_leads_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@for_pages
def test_every_command_parses_and_every_example_exists(page):
    for name, *arguments in commands(page):
        main.get_command(click.Context(main), name).make_context(name, list(arguments))
        assert [word for word in arguments if word.startswith("examples/") and not (ROOT / word).exists()] == []


def test_the_reference_names_every_command_and_every_option_of_run():
    text, context = (ROOT / "docs/reference.md").read_text(encoding="utf-8"), click.Context(main)
    names = [f"`whynan {name} " for name in main.list_commands(context)]
    names += [f"`{option.opts[0]}" for option in main.get_command(context, "run").params]
    assert [name for name in names if name not in text] == []


TRAIN = """
    import torch
    weight = torch.nn.Parameter(torch.tensor([[0.0, 1.0]]))
    optimizer = torch.optim.SGD([weight], 0.001)
    for scale in [1.0, 1.0, 500.0, 1.0]:
        logits = weight * scale
        loss = -torch.log(torch.softmax(logits, dim=1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_the_readmes_commands_work_in_their_order(tmp_path):
    pytest.importorskip("torch")
    write_script(tmp_path, TRAIN)
    write_script(tmp_path, "step 1 loss 0.5\nstep 2 loss 0.4\nstep 3 loss nan\n", "train.log")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=29617"]
    statuses = []
    for words in commands(ROOT / "README.md"):
        words = [part for word in words for part in (launcher if word == "torchrun" else [word])]
        statuses.append(execute([WHYNAN, *words], tmp_path).status)
    assert statuses == [3, 3, 3, 3, 0, 3, 0, 0, 0]  # the patch has cured the program before torchrun runs it


NUMPY_FIT = """
import numpy as np, whynan
x, y = np.ones((4, 2)), np.ones(4)
fit = train = lambda *data: np.linalg.lstsq(x, y)[0]
"""
JAX_STEP = """
import jax, whynan
state, batches = jax.numpy.ones(2), jax.numpy.ones((3, 2))
@jax.jit
def train_step(w, batch):
    loss, gradient = jax.value_and_grad(lambda w: (w * batch).sum())(w)
    return w - 0.1 * gradient, loss
"""


@pytest.mark.parametrize(
    ("page", "preamble", "printed"),
    [
        ("reference.md", "", "singular-gradient 8 1\n"),
        ("capsules.md", "", "log-of-zero\n{'input.1': (4, 2)}\n['bias', 'weight']\n"),
        ("numpy.md", NUMPY_FIT, ""),
        ("kernels.md", NUMPY_FIT, ""),
        pytest.param("jax.md", JAX_STEP, "", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if value.endswith(".md") else "",
)
def test_the_python_snippet_runs(page, preamble, printed, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format1/capsule", tmp_path / "failing-step")
    code = preamble + blocks(ROOT / "docs" / page, "python")[0]
    for framework in re.findall(r"^import (torch|jax)\b", code, re.M):
        pytest.importorskip(framework)
    outcome = run_script(tmp_path, code)
    assert (outcome.error, outcome.stdout) == (None, printed)
