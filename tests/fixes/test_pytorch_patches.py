import textwrap

import pytest

from support.columns import needs_columns, some_need_columns

torch = pytest.importorskip("torch")

# In step 2 the first sample is SPIKE times as large. `z` is the model's output, `t` is 0 or 1, and `y` a class.
PROGRAM = """\
import math
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
t, y = torch.randint(2, (8, 3)).float(), torch.randint(3, (8,))
NEG = -math.inf

def loss_of(x):
    z, keep = model(x), x[:, :3] != 0
{body}

data = torch.randn(4, 8, 4)
data[2, 0] *= {spike}
for x in data:
    loss = loss_of(x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
final = loss.item()
"""
NAN = "math.nan"

CASES = {
    "softmax as a method": (1e3, "p = z.softmax(-1)\nreturn -(t * p.log()).mean()", "torch.log_softmax(z, dim=-1)"),
    "softmax by hand": (
        1e3,
        "e = torch.exp(z)\np = e / e.sum(1, keepdim=True)\nreturn -(t * torch.log(p)).mean()",
        "torch.log_softmax(z, dim=1)",
    ),
    "logits that are overwritten": (
        1e3,
        "z = z.softmax(1)\nreturn -(t * z.log()).mean()",
        "logits = z\n    z = logits.softmax(1)\n    return -(t * torch.log_softmax(logits, dim=1))",
    ),
    "logits with no name": (1e3, "p = F.softmax(model(x), 1)\nreturn -(t * p.log()).mean()", "logits = model(x)\n"),
    "probabilities picked out": (1e3, "return -z.softmax(1)[:, :].log().mean()", "[:, :].clamp_min(1e-12).log()"),
    "two exponentials": (
        1e3,
        "a = z.exp().log1p().mean()\nb = (2 * z).exp().add(1).log().mean()\nreturn a + b",
        "a = F.softplus(z).mean()\n    b = F.softplus(2 * z).mean()",
    ),
    "binary cross-entropy": (
        1e3,
        "p = torch.sigmoid(z)\nreturn -(t * torch.log(p) + (1 - t) * torch.log(1 - p)).mean()",
        "t * F.logsigmoid(z) + (1 - t) * F.logsigmoid(-z)",
    ),
    "binary cross-entropy in two statements": (
        1e3,
        "p = z.sigmoid()\nyes = t * p.log()\nno = (1 - t) * (1 - p).log()\nreturn -(yes + no).mean()",
        "no = (1 - t) * F.logsigmoid(-z)",
    ),
    "sigmoid by hand": (1e3, "return (1 / (1 + torch.exp(-z)) - t).pow(2).mean()", "torch.sigmoid(z)"),
    "softplus by hand": (
        1e3,
        "return torch.log(1 + torch.exp(-z * (2 * t - 1))).mean()",
        "F.softplus(-z * (2 * t - 1))",
    ),
    "logsumexp by hand": (1e3, "return z.exp().sum(dim=1).log().mean()", "torch.logsumexp(z, dim=1).mean()"),
    "contrastive loss": (
        1e3,
        "e = torch.exp(z / 0.5)\nreturn -torch.log(e[:, 0] / e.sum(1)).mean()",
        "clamp_max(",
    ),
    "an expression over several lines": (
        0,
        "return (\n    z.pow(2)  # squared\n    .sum(1)\n    .sqrt()\n    .mean()\n)",
        "z.pow(2)  # squared\n        .sum(1).clamp_min(1e-12)\n        .sqrt()",
    ),
    "unit vectors": (0, "return (z / z.norm(dim=1, keepdim=True)).mean()", "keepdim=True).clamp_min(1e-12))"),
    "unit vectors by hand": (0, "n = (z * z).sum(1, keepdim=True).sqrt()\nreturn (z / n).mean()", "clamp_min(1e-12)"),
    "standardising": (0, "return ((z - z.mean(1, True)) / z.std(1, keepdim=True)).pow(3).mean()", "1e-12"),
    "a divisor of either sign": (0, "return (z / x[:, :1]).tanh().mean()", "torch.where(x[:, :1] == 0, 1, x[:, :1])"),
    "division in place": (0, "z /= x.abs().sum(1, keepdim=True)\nreturn z.mean()", "keepdim=True).clamp_min(1e-12)"),
    "angle": (1e3, "return torch.acos(z.tanh()).mean()", "z.tanh().clamp(-0.999999, 0.999999)"),
    "signed root": (0, "return (z.sign() * z.abs() ** 0.5).mean()", "z.abs().clamp_min(1e-12) ** 0.5"),
    "exp under a mask": (1e3, "return torch.where(z < 0, z.exp() - 1, z).mean()", "z.clamp_max(80.0).exp()"),
    "division under a mask": (0, "return torch.where(keep, z / x[:, :3], 0).tanh().mean()", "== 0, 1,"),
    "a named infinity": (0, "return (z.masked_fill(~keep, NEG).softmax(1) * t).mean()", "masked_fill(~keep, -1e9)"),
    "masked log-probabilities": (
        0,
        "return -(keep * F.log_softmax(z, 1).masked_fill(~keep, float('-inf'))).mean()",
        "-1e9",
    ),
    "a loss of nothing": (
        0,
        "some = keep.all() & keep[:, 0]\nreturn F.mse_loss(z[some], t[some])",
        "if z[some].numel() else z[some].sum()",
    ),
    "spread of one": (
        0,
        "some = z[:1] if not keep.all() else z\nreturn z.mean() + some.std(0).mean()",
        "len(some) > 1",
    ),
    "a product that underflows": (1e-20, "return -z.abs().prod(dim=1).log().mean()", "z.abs().log().sum(dim=1)"),
    "a library's epsilon": (0, "return F.normalize(z, eps=0).mean()", "F.normalize(z, eps=1e-12)"),
    "a mask too large for float16": (
        0,
        "return (z.half() + (~keep).half() * -1e9).softmax(1)[:, 0].float().mean()",
        "* -1e4",
    ),
    "missing data": (NAN, "return F.mse_loss(z, x[:, :3])", "torch.where(x[:, :3].isfinite(), x[:, :3], z.detach())"),
    "float16": (0, "return -(z.half().abs() + 1e-8).log().float().mean()", "clamp_min(1e-4)"),
}


@pytest.mark.parametrize(
    "name", some_need_columns(CASES, "binary cross-entropy", "a named infinity", "a library's epsilon", "missing data")
)
def test_the_patch_cures_the_program(mend, name):
    spike, body, wanted = CASES[name]
    mended = mend(PROGRAM.format(spike=spike, body=textwrap.indent(body, "    ")))
    assert wanted in (mended.after or ""), mended.finding.fixes


def test_a_familiar_remedy_that_fails_is_shown_as_such(mend):
    mended = mend(PROGRAM.format(spike=0, body="    return -z.half().abs().log().float().mean()"))
    assert [fix.title for fix in mended.finding.fixes if fix.failed] == ["Add 1e-8, which is 0 in float16"]
    assert "no gradient" in mended.fix.caveat


def test_a_change_that_moves_sound_values_is_not_verified(mend):
    body = "    return (t * (z.abs() * 1e-33).log()).mean()"
    mended = mend(PROGRAM.format(spike=0, body=body))
    assert mended.after is None
    assert any("values that were sound moved" in (fix.caveat or "") for fix in mended.finding.fixes)


def test_a_change_that_leaves_a_second_fault_is_not_offered(mend):
    mended = mend(PROGRAM.format(spike=0, body="    return z.abs().log().mean() + z.pow(2).sum(1).sqrt().mean()"))
    assert not any(fix.patch for fix in mended.finding.fixes)


def test_a_trial_leaves_weights_gradients_and_random_state_alone(mend, monkeypatch):
    from whynan.diagnosis import remedies

    model, propose, same = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)), remedies.propose, []

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        return [t.clone().nan_to_num() for t in (*model.state_dict().values(), *gradients, torch.get_rng_state())]

    def compared(diagnosis):
        before, proposed = state(), propose(diagnosis)
        same.append(all(map(torch.equal, before, state())))
        return proposed

    monkeypatch.setattr(remedies, "propose", compared)
    monkeypatch.setattr(torch, "model_of_the_test", model, raising=False)
    mended = mend("""
        import torch
        model = torch.model_of_the_test
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loss = torch.dropout(model(torch.randn(8, 4)), 0.5, True).abs().sqrt().mean()
        loss.backward()
        optimizer.step()
        final = loss.item()
    """)
    assert mended.after and same == [True]


def test_a_custom_function_is_tried_with_its_patched_code(mend):
    function = """
        class Root(torch.autograd.Function):
            @staticmethod
            def forward(ctx, squares):
                ctx.save_for_backward(root := squares.sqrt())
                return root

            @staticmethod
            def backward(ctx, gradient):
                return gradient / (2 * ctx.saved_tensors[0])

        return Root.apply(z.pow(2).sum(1)).mean()
    """
    mended = mend(PROGRAM.format(spike=0, body=textwrap.indent(textwrap.dedent(function), "    ")))
    assert "(2 * ctx.saved_tensors[0]).clamp_min(1e-12)" in mended.after


@needs_columns
def test_attention_in_a_library_module(mend):
    mended = mend("""
        import torch
        torch.manual_seed(0)
        attention = torch.nn.MultiheadAttention(4, 1, batch_first=True)
        optimizer = torch.optim.SGD(attention.parameters(), lr=0.1)
        x, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [True, True, True]])
        loss = attention(x, x, x, key_padding_mask=padding)[0].mean()
        loss.backward()
        optimizer.step()
        final = loss.item()
    """)
    assert "key_padding_mask=padding & ~padding.all(dim=-1, keepdim=True)" in mended.after


@needs_columns
def test_a_product_that_overflows_under_autocast_is_taken_out_of_it(mend):
    mended = mend("""
        import torch
        w, x = torch.nn.Parameter(torch.full((2, 2), 200.0)), torch.tensor([[200.0, 200.0], [0.5, 0.5]])
        with torch.autocast("cpu", torch.float16):
            scores = torch.matmul(x.clamp(max=200), w)
        loss = scores.float().log().mean()
        loss.backward()
        torch.optim.SGD([w], lr=0.1).step()
        final = loss.item()
    """)
    assert "with torch.autocast(w.device.type, enabled=False):\n        scores = " in mended.after


def test_a_damaged_checkpoint(mend):
    mended = mend("""
        import torch
        model = torch.nn.Linear(2, 1)
        model.load_state_dict({"weight": torch.tensor([[1, float("nan")]]), "bias": torch.zeros(1)})
        loss = model(torch.ones(3, 2)).mean()
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        final = loss.item()
    """)
    (advice,) = mended.finding.fixes
    assert "go back to an earlier one" in advice.title and not advice.verified


def test_without_columns_the_only_such_op_on_the_line_is_patched(mend, monkeypatch):
    from whynan import source

    span = source.span
    monkeypatch.setattr(source, "span", lambda file, line, function=None, *_: span(file, line, function))
    mended = mend(PROGRAM.format(spike=0, body="    return z.pow(2).sum(1).sqrt().mean()"))
    assert mended.finding.location.column is None
    assert "z.pow(2).sum(1).clamp_min(1e-12).sqrt()" in mended.after


SCALED = """\
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu")
for step in range(2):
    loss = model(torch.ones(2, 4)).mean()
    {middle}
    scaler.step(optimizer)
    scaler.update()
final = loss.item()
"""


@pytest.mark.parametrize(
    ("middle", "wanted"),
    [
        ("scaler.scale(loss)", "scaler.scale(loss).backward()\n"),
        ("scaler.scale(loss).backward", "scaler.scale(loss).backward()\n"),
        ("scaled = scaler.scale(loss)", "    scaled.backward()\n    scaler.step"),
        ("loss.backward()", "scaler.scale(loss).backward()\n"),
        (
            "scaler.scale(loss).backward()\n    optimizer.zero_grad()  # why",
            "update()\n    optimizer.zero_grad()  # why\n",
        ),
    ],
)
@needs_columns
def test_a_scaler_gets_its_gradients(mend, middle, wanted):
    assert wanted in mend(SCALED.format(middle=middle)).after


def test_a_backward_pass_that_would_reach_nothing_is_not_offered(mend):
    mended = mend(SCALED.format(middle="scaler.scale(loss.detach().requires_grad_())"))
    assert [fix.patch for fix in mended.finding.fixes] == [None]


def test_a_patch_whose_gradient_would_overflow_in_the_optimizer_is_not_verified(mend):
    mended = mend("""
        import torch
        w = torch.nn.Parameter(torch.tensor([75.0, 100.0]))
        optimizer = torch.optim.Adam([w])
        w.exp().sum().backward()
        optimizer.step()
    """)
    assert mended.finding.cause == "overflow"
    assert mended.after is None


def test_an_optimizer_without_an_epsilon_is_not_told_to_set_one(mend):
    mended = mend("""
        import torch
        class Normalized(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                w.addcdiv_(w.grad, (w.grad**2).sqrt(), value=-0.1)
        w = torch.nn.Parameter(torch.ones(2))
        optimizer = Normalized([w], {})
        w[0].backward()
        optimizer.step()
    """)
    assert mended.finding.fixes[0].title == "Add an epsilon of 1e-8 to the divisor"
