"""What may be called tested, and the cures that go to where the value is born."""

import textwrap

import pytest

from support.columns import needs_columns, some_need_columns

pytest.importorskip("torch")

PROGRAM = """\
import math
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
X = torch.randn(6, 16, 4)
Y = X @ torch.randn(4, 2)
model = nn.Linear(4, 2)
{before}
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for step in range(12):
    x, y = X[step % 6], Y[step % 6]
{body}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
{after}
final = loss.item()
"""


@pytest.fixture
def train(mend):
    def train(body, before="", after=""):
        return mend(PROGRAM.format(before=before, body=textwrap.indent(body, "    "), after=after))

    return train


def patches(mended):
    return [fix for fix in mended.finding.fixes if fix.patch]


CURES = {
    "a variance from a layer": (
        "",
        "mean, var = model(x).unbind(1)\nloss = (var.log() + (y[:, 0] - mean) ** 2 / var).mean()",
        "unbind(1)\n    var = F.softplus(var) + 1e-6\n",
    ),
    "a variance that is a parameter": (
        "model.var = nn.Parameter(torch.tensor(0.12))",
        "loss = torch.log(model.var) + 1e-9 * ((y - model(x)) ** 2 / model.var).mean()",
        "/ (F.softplus(model.var) + 1e-6)",
    ),
    "the scale of a distribution": (
        "",
        "z = model(x)\nnormal = torch.distributions.Normal(z[:, 0], z[:, 1], validate_args=False)\n"
        "loss = -normal.log_prob(y[:, 0]).mean()",
        "F.softplus(z[:, 1]) + 1e-6",
    ),
    "logits taken for probabilities": (
        "",
        "loss = F.nll_loss(torch.log(model(x)), y.argmax(1))",
        "torch.log_softmax(model(x), dim=1)",
    ),
    "a one-pass variance": (
        "X[3:] = X[3:] / 10 + 3000",
        "mean = x.mean(1, keepdim=True)\nvar = (x * x).mean(1, keepdim=True) - mean**2\n"
        "loss = F.mse_loss(model((x - mean) / (var + 1e-5).sqrt()), y)",
        "var = x.var(1, keepdim=True, correction=0)",
    ),
    "a one-pass variance from sums": (
        "X[3:] = X[3:] / 10 + 3000",
        "mean = x.sum(0) / len(x)\nvar = x.pow(2).sum(0) / len(x) - mean * mean\n"
        "loss = F.mse_loss(model((x - mean) * torch.rsqrt(var + 1e-5)), y)",
        "var = x.var(0, correction=0)",
    ),
    "probabilities from elsewhere, of which only the true class counts": (
        "net = nn.Sequential(model, nn.Softmax(1))\nX[3] *= 300",
        "p = net(x)\nloss = -(F.one_hot(p.argmax(1), 2) * torch.log(p)).mean()",
        "p.clamp_min(1e-12)",
    ),
    "a running sum of exponentials": (
        "X[3, 5] = 4000 * torch.ones(4)",
        "risk = model(x)[:, 0].abs()\nloss = (torch.log(torch.cumsum(torch.exp(risk), 0)) - risk)[:6].mean()",
        "torch.logcumsumexp(risk, 0)",
    ),
    "nanmean": (
        "Y = Y + 5\nY[3, ::2] = math.nan",
        "loss = (model(x) - y).square().nanmean()",
        "torch.where(y.isnan(), y, model(x)) - y",
    ),
    "missing targets": (
        "Y[3, 2] = math.nan",
        "loss = F.mse_loss(model(x), y)",
        "prediction = model(x)\n    loss = F.mse_loss(prediction, torch.where(y.isfinite(), y, prediction.detach()))",
    ),
    "a branch that only rounding makes unsafe": (
        "X[3, 0] = 0\nmodel.bias = None",
        "z = -model(x).abs() - 1e-9\nloss = -torch.where(z > -0.7, z, torch.log1p(-z.exp())).mean()",
        "clamp_min(-0.999999)",
    ),
    "labels that are all ignored": (
        "",
        "labels = y.argmax(1) if step != 3 else torch.full((16,), -100)\nloss = F.cross_entropy(model(x), labels)",
        "torch.where((labels != -100).any(), F.cross_entropy(model(x), labels), 0.0)",
    ),
    "the mean of a call's result": (
        "",
        "loss = model(x[: step != 3]).square().mean()",
        "values = model(x[: step != 3]).square()\n    loss = values.sum() / max(values.numel(), 1)",
    ),
}


@pytest.mark.parametrize(
    "name",
    some_need_columns(
        CURES,
        "the scale of a distribution",
        "labels that are all ignored",
    ),
)
def test_the_cure_goes_to_the_birth(train, name):
    before, body, wanted = CURES[name]
    mended = train(body, before)
    assert wanted in (mended.after or ""), mended.finding.fixes


ADVICE = {
    "a variance from a ReLU": (
        "",
        "z = model(x)\nvar = F.relu(z[:, 1])\nloss = (var.log() + (y[:, 0] - z[:, 0]) ** 2 / var).mean()",
        "away from 0",
    ),
    "the likelihood of a mixture": (
        "Y[3, 0] = 50",
        "w, logp = x[:, :2].softmax(1), -((y - model(x)) ** 2)\nloss = -torch.log((w * logp.exp()).sum(1)).mean()",
        "add them with `torch.logsumexp",
    ),
    "a target of kl_div that underflows": (
        "X[3] *= 300",
        "logp = model(x).log_softmax(1)\nloss = F.kl_div(y.log_softmax(1), logp.exp(), reduction='sum')",
        "log_target=True",
    ),
    "a target of KLDivLoss that is logarithms": (
        "criterion = nn.KLDivLoss(reduction='sum')",
        "loss = criterion(model(x).log_softmax(1), y.log_softmax(1))",
        "log_target=True",
    ),
    "a bias set from data with gaps": (
        "raw = np.array([[1, 2], [np.nan, 4]], 'float32')\nmodel.bias.data.copy_(torch.from_numpy(raw.mean(axis=0)))",
        "loss = F.mse_loss(model(x), y)",
        "Check the values where they are set",
    ),
    "a kernel that underflows for one sample": (
        "X[3, 0] = 30",
        "kernel = torch.exp(-(x**2))\nloss = F.mse_loss(model(kernel / (kernel @ torch.ones(4, 1))), y)",
        "normalise with `torch.logsumexp",
    ),
}


@pytest.mark.parametrize("name", ADVICE)
def test_a_fault_with_no_patch_of_its_own_gets_advice(train, name):
    before, body, wanted = ADVICE[name]
    fixes = train(body, before).finding.fixes
    assert any(wanted in fix.title for fix in fixes if not fix.patch), fixes


STOPGAPS = {
    "a term that never counted": (
        "",
        "loss = F.mse_loss(model(x), y) + model(x[:0]).mean()",
        "missing from every step",
    ),
    "a floor on a value that rounding has destroyed": (
        "X[3:] = X[3:] / 3 + 3000",
        "var = (x * x).mean(0) - x.mean(0) * x.flip(0).mean(0)\nloss = F.mse_loss(model(var.sqrt()), y[0])",
        "rounding has destroyed",
    ),
    "a floor on probabilities from which the label is picked afterwards": (
        "",
        "p = (model(x) + torch.tensor([0, -200.0 * (step == 3)])).softmax(1)[:16]\n"
        "loss = -torch.log(p).gather(1, torch.zeros(16, 1, dtype=int)).mean() + model(x).square().mean()",
        "never learns from that mistake",
    ),
    "a floor that leaves no gradient": (
        "",
        "loss = -torch.log(model(x).square() * (step != 3)).mean() / 10",
        "the model no longer learns",
    ),
}


@pytest.mark.parametrize("name", STOPGAPS)
def test_a_stopgap_is_called_one_and_is_not_verified(train, name):
    before, body, why = STOPGAPS[name]
    (patch,) = patches(train(body, before))
    assert not patch.verified
    assert patch.caveat.startswith("this is only a stopgap") and why in patch.caveat


@pytest.mark.parametrize(("mask", "guard"), [("x[:, :2] != 0", "clamp_min(1e-12)"), ("z > 0", "where(z > 0, z, 1.0)")])
def test_a_learned_zero_only_becomes_one_where_the_program_tests_for_it(train, mask, guard):
    body = f"z = model(x).square()\nloss = -torch.where({mask}, torch.log(z), 0.0).mean()"
    assert guard in train(body, "X[3, 0] = 0\nmodel.bias = None").after


@pytest.mark.parametrize("term", ["F.mse_loss(model(x)[keep], y[keep])", "(model(x)[:, 0] * keep).sum() / keep.sum()"])
@needs_columns
def test_a_dropped_loss_gets_a_but(train, term):
    fix = train(f"keep = (x[:, 0] < 9) & (step != 3)\nloss = {term} + F.mse_loss(model(x), y)").fix
    assert "0 for all such data" in fix.caveat


@pytest.mark.parametrize("then", ["", ".abs().log()"])
@needs_columns
def test_a_guard_before_the_step_is_only_verified_if_the_step_gets_its_result(train, then):
    before = f"X[3, 0] = 0\ndef unit(x):\n    return x / x.norm(dim=2, keepdim=True)\nX = unit(X)\nX = X{then}"
    (patch,) = patches(train("loss = F.mse_loss(model(x), y)", before))
    assert patch.verified == (not then)


def test_a_finite_loss_far_above_the_recent_ones_is_not_verified(train):
    (patch,) = patches(train("loss = (model(x) * 0.01 + x[:, :1]).exp().mean()", "X[3, 0, 0] = 200"))
    assert not patch.verified
    assert "clamp_max(10.0)" in patch.patch and "the loss of this step is then 13" in patch.caveat


def test_a_patch_after_which_a_later_update_fails_is_not_verified(train):
    body = "loss = model(x).square().sum(1).sqrt().mean() + model.gap.log()"
    (patch,) = patches(train(body, "X[0, 0] = 0\nmodel.bias = None\nmodel.gap = nn.Parameter(torch.tensor(0.12))"))
    assert not patch.verified
    assert "non-finite again after 3 updates" in patch.caveat


def test_the_evidence_tells_of_the_updates(train):
    fix = train("loss = model(x).square().sum(1).sqrt().mean()", "X[3, 0] = 0\nmodel.bias = None").fix
    first, last = (float(part.split()[1]) for part in fix.evidence.split(", ") if part.startswith("loss"))
    assert last < first and fix.evidence.endswith("after 4 updates")


@needs_columns
def test_the_evaluation_gets_the_same_patch(train):
    mended = train("loss = F.mse_loss(model(x), y)", "X[3, 2, 1] = math.nan", "loss = F.mse_loss(model(X), Y)")
    assert "model(x.nan_to_num())" in mended.after and "model(X.nan_to_num())" in mended.after


def test_a_guard_inside_an_optimizer_is_tried_by_calling_it_again(mend):
    mended = mend("""
        import torch
        class Normalized(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                w.sub_(0.1 * w / w.grad.abs())
        w = torch.nn.Parameter(torch.ones(2))
        optimizer = Normalized([w], {})
        w[0].backward()
        optimizer.step()
        final = w.sum().item()
    """)
    assert "torch.where(w.grad.abs() == 0, 1, w.grad.abs())" in mended.after  # a floor gives a weight of -1e11


def test_a_guard_that_is_there_already_is_not_advised_again(train):
    mended = train("p = model(x).half().relu()\nloss = (p + 1e-9).log().mean() + 1 / (p * 0).sum()")
    titles = " ".join(fix.title for fix in mended.finding.fixes)
    assert "is lost to rounding in float16" in titles and "away from 0" not in titles


@pytest.mark.parametrize("clips", [False, True])
def test_clipping_is_only_advised_where_there_is_none(mend, clips):
    mended = mend(f"""
        import torch
        w = torch.nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([w], lr=20.0)
        for step in range(60):
            optimizer.zero_grad()
            w.square().sum().backward()
            {"torch.nn.utils.clip_grad_value_([w], 1e38)" if clips else "pass"}
            optimizer.step()
    """)
    assert mended.finding.cause == "divergence"
    assert any("Clip the gradients" in fix.title for fix in mended.finding.fixes) != clips


SCALED = """\
import copy
import torch
first = torch.nn.Linear(4, 1)
{setup}
scaler = torch.amp.GradScaler("cpu")
for step in range(2):
    loss = model(torch.ones(2, 4)).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
final = loss.item()
"""
MADE = "optimizer = torch.optim.Adam({}.parameters())"


@pytest.mark.parametrize(
    "setup",
    [
        ["model = copy.deepcopy(first)", MADE.format("first")],
        ["model = first", MADE.format("model"), "model = copy.deepcopy(first)"],
    ],
)
@needs_columns
def test_an_optimizer_with_the_wrong_parameters_gets_its_line_and_advice(mend, setup):
    mended = mend(SCALED.format(setup="\n".join(setup)))
    assert (mended.finding.cause, mended.after) == ("no-gradients", None)
    assert "torch.optim.Adam(" in mended.finding.location.source and mended.finding.fixes
