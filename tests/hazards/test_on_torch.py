"""Each unsafe loss is foreseen from three steps, and its safe twin is left alone."""

import textwrap

import pytest

from support.checking import check_script, marked

torch = pytest.importorskip("torch")

PROGRAM = """
import math, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
X, Y, R, P = torch.randn(330, 8), torch.randint(4, (330,)), torch.randn(330, 4), torch.rand(330, 4)
TOKENS, MASK = torch.randint(1, 20, (330, 10)), torch.arange(10) < torch.randint(3, 11, (330, 1))
net, embed = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), nn.Embedding(20, 8)
centres, scale = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.tensor(1.0))
optimizer = torch.optim.Adam([*net.parameters(), embed.weight, centres, scale], 1e-3)
size, NOISE = 30, 3 * torch.eye(4).repeat(8, 1)[:30]
{setup}
for rows in torch.arange(330).split(size):
    x, y, r, p, tokens, mask = X[rows], Y[rows], R[rows], P[rows], TOKENS[rows], MASK[rows]
    out = net(x)
{body}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
LOG_OF_SOFTMAX = "loss = F.nll_loss(torch.log(torch.softmax(out, dim=1)), y)  # HERE"
ATTENTION = """
scores = embed(tokens).sum(-1).masked_fill(~mask, -math.inf)
loss = (scores.softmax(1) * embed(tokens)[..., 0]).mean()  # HERE
"""


def program(body, setup=""):
    return PROGRAM.format(setup=setup, body=textwrap.indent(textwrap.dedent(body).strip(), "    "))


def check(folder, body, setup="", **options):
    return check_script(folder, program(body, setup), **options)


# The cause, words of the condition, the loss, and the text whose replacement makes it safe.
UNSAFE = {
    "softmax": ("log-of-zero", "below its row's largest", LOG_OF_SOFTMAX, "log(torch.softmax", "neg(-F.log_softmax"),
    "lost epsilon": (
        "log-of-zero",
        "once `out` reaches 1",
        "loss = -(1 - out.sigmoid().clamp(max=1 - 1e-10)).log().mean()  # HERE",
        "1e-10",
        "1e-6",
    ),
    "exponential": ("overflow", "reaches 8", "loss = torch.exp(out).mean()  # HERE", "(out)", "(out.clamp(max=20))"),
    "negative": ("out-of-domain", "reaches -1", "loss = torch.log1p(out).mean()  # HERE", "(out)", "(out.relu())"),
    "parameter": ("out-of-domain", "`scale` reaches -", "loss = out.mean() + scale.log()  # HERE", "e.l", "e.exp().l"),
    "duplicate": (
        "singular-gradient",
        "same sample twice",
        "loss = (out[1:] - out[:-1]).square().sum(1).add(0).sqrt().mean()  # HERE",
        "add(0)",
        "add(1e-8)",
    ),
    "cosine": (
        "singular-gradient",
        "`r` matches one of",
        "loss = (F.normalize(out) * F.normalize(r)).sum(1).clamp(-1, 1).acos().mean()  # HERE",
        "clamp(-1, 1)",
        "clamp(-0.999, 0.999)",
    ),
    "class centre": (
        "singular-gradient",
        "the weight of shape (4, 4) on line 15 matches",
        "cosine = F.linear(F.normalize(out), F.normalize(centres)).clamp(-1, 1)\n"
        "loss = torch.sqrt(1 - cosine**2).mean()  # HERE",
        "clamp(-1, 1)",
        "clamp(-0.999, 0.999)",
    ),
    "no positives": ("empty-reduction", "`y` is 0 throughout", "loss = out[y == 3].mean()  # HERE", "mean", "sum"),
    "one class": (
        "divide-by-zero",
        "`y` is 0 throughout",
        "loss = (out[:, 0] * (y == 3)).sum() / (y == 3).sum().add(0)  # HERE",
        "add(0)",
        "add(1)",
    ),
    "blank": (
        "divide-by-zero",
        "blank",
        "loss = ((embed(tokens)[..., 0] * mask).sum(1) / mask.sum(1).add(0)).mean()  # HERE",
        "add(0)",
        "clamp(min=1)",
    ),
    "missing": (
        "masked-branch",
        "`r` is missing",
        "loss = torch.where(r.isnan(), 0, (out - r.add(0)) ** 2).mean()  # HERE",
        "add(0)",
        "nan_to_num()",
    ),
    "pruned": (
        "singular-gradient",
        "`2.weight` is all 0",
        "loss = out.mean() + net[2].weight.square().sum(1).sqrt().sum()  # HERE",
        "square().sum(1).sqrt()",
        "norm(dim=1)",
    ),
    "largest of the whole batch": (
        "divide-by-zero",
        "below",
        "shares = (out - out.max()).exp()\nloss = (r * (shares / shares.sum(1, keepdim=True))).mean()  # HERE",
        "out.max()",
        "out.amax(1, keepdim=True)",
    ),
    "sum of magnitudes": (
        "divide-by-zero",
        "is all 0, as pruning",
        "loss = (out @ (centres / centres.abs().sum(0).add(0))).mean()  # HERE",
        "add(0)",
        "add(1e-6)",
    ),
    "dead units": (
        "divide-by-zero",
        "runs from 0 to",
        "loss = (r * (out + 3).relu() / (out + 3).relu().abs().sum(1, keepdim=True).add(0)).mean()  # HERE",
        "add(0)",
        "add(1e-6)",
    ),
    "subnormal epsilon": (
        "overflow",
        "below its row's largest",
        "loss = -(out.softmax(1) + 1e-44).log().mean()  # HERE",
        "1e-44",
        "1e-12",
    ),
    "one-pass variance": (
        "out-of-domain",
        "reaches -",
        "loss = (out * ((x * x).mean(1) - x.mean(1) ** 2 + 1e-5).sqrt()[:, None]).mean()  # HERE",
        "(x * x).mean(1) - x.mean(1) ** 2",
        "x.var(1)",
    ),
    "no partner": (
        "divide-by-zero",
        "no other sample",
        "same = (y[:, None] == y).float() * (1 - torch.eye(size))\n"
        "loss = ((same * (out @ out.T)).sum(1) / same.sum(1).add(0)).mean()  # HERE",
        "add(0)",
        "clamp(min=1)",
    ),
    "expert without a token": (
        "divide-by-zero",
        "runs from 0 to",
        "chosen = F.one_hot((out + NOISE).argmax(1), 4).float()\n"
        "loss = ((chosen.T @ out) / chosen.sum(0).add(0)[:, None]).mean()  # HERE",
        "add(0)",
        "clamp(min=1)",
    ),
    "length of nothing": (
        "singular-gradient",
        "matches one of",
        "loss = (out - r).square().sum(1).add(0).sqrt().mean()  # HERE",
        "add(0)",
        "add(1e-8)",
    ),
    "angle of next to nothing": (
        "overflow",
        "once ",
        "gates = F.softplus(out)\nloss = torch.atan2(gates[:, 0], gates[:, 1].add(0)).mean()  # HERE",
        "add(0)",
        "add(1e-4)",
    ),
    "outlier": ("overflow", "reaches 2", "loss = out.mean() + x.half().square().mean()  # HERE", "half", "float"),
}


@pytest.mark.parametrize(("cause", "words", "body", "old", "new"), UNSAFE.values(), ids=UNSAFE)
def test_a_hazard_is_foreseen_and_its_cure_is_silent(tmp_path, cause, words, body, old, new):
    report = check(tmp_path, body)
    assert marked(report) == [(cause, True)] and words in report.hazards[0].witness.condition
    assert old in body and check(tmp_path, body.replace(old, new)).hazards == []


def test_each_op_of_a_softmax_by_hand_is_foreseen_though_the_first_hides_the_others(tmp_path):
    body = "shares = (out + 70).exp()\nshares = shares / shares.sum(1, keepdim=True)\nloss = -shares.log().mean()"
    found = {hazard.op: hazard.cause for hazard in check(tmp_path, body).hazards}
    assert found == {"exp": "overflow", "div": "divide-by-zero", "log": "log-of-zero"}


def test_a_target_is_met_where_every_step_has_all_the_data(tmp_path):
    code = program("loss = (F.normalize(out) * r).sum(1).acos().mean()", "R = F.normalize(R)")
    report = check_script(tmp_path, code.replace("[rows]", ""))
    assert [hazard.witness.condition[:39] for hazard in report.hazards] == ["once a vector of the target matches one"]


SAFE = {
    "fused losses": "loss = F.cross_entropy(out, y, ignore_index=0) + F.binary_cross_entropy(out.sigmoid(), p)",
    "learned spread": "loss = -torch.distributions.Normal(out, scale.exp()).log_prob(r).mean()",
    "mean over tokens": "loss = (embed(tokens)[..., 0] * mask).sum() / mask.sum() + embed(tokens)[mask].mean()",
    "constant divisor": "loss = F.mse_loss(net(x / X.std(0)), r)",
    "unit vectors": "loss = F.cross_entropy(out / out.norm(dim=1, keepdim=True), y)",
    "root of the error": "loss = F.mse_loss(out, r).sqrt()",
}


@pytest.mark.parametrize("body", SAFE.values(), ids=SAFE)
def test_what_only_an_implausible_change_breaks_is_no_hazard(tmp_path, body):
    report = check(tmp_path, body)
    assert report.hazards == [] and report.coverage.steps == 2


def test_a_clamp_or_a_surviving_epsilon_leaves_no_suspect(tmp_path):
    body = "loss = -(out.softmax(1).clamp_min(1e-9).log() + (out.sigmoid() + 1e-9).log()).mean()"
    coverage = check(tmp_path, body).coverage
    assert (coverage.suspects, coverage.runs) == (0, 0)


def test_the_witness_is_the_smallest_change_and_the_patch_is_tested_on_it(tmp_path):
    (hazard,) = check(tmp_path, "loss = -(F.one_hot(y, 4) * torch.log(torch.softmax(out, dim=1))).mean()").hazards
    gap, now = (float(word) for word in hazard.witness.condition.split() if word[0].isdigit())
    assert 103 < gap < 108 and hazard.witness.distance == pytest.approx(gap / now, rel=0.02)
    assert "`2.weight` and `2.bias` multiplied by" in hazard.witness.change
    assert hazard.fixes[0].verified and "log_softmax" in hazard.fixes[0].title


def test_the_programs_weights_and_data_are_as_they_would_be_unchecked(tmp_path):
    from support.inprocess import run_script

    body = f"{LOG_OF_SOFTMAX}\nloss = loss + (out / P[:30].mul(p)).mean()\ntorch.save([X, P, net.state_dict()], 'kept')"
    code = program(body).replace("arange(330).split", "arange(90).split")
    assert len(check_script(tmp_path, code).hazards) == 2
    checked = torch.load(tmp_path / "kept")
    run_script(tmp_path, code)
    torch.testing.assert_close(checked, torch.load(tmp_path / "kept"), rtol=0, atol=0)


def test_the_nearest_hazard_comes_first(tmp_path):
    body = f"{LOG_OF_SOFTMAX}\nloss = loss + out[y == 3].mean()\nloss = loss + (out * p.log()).mean()"
    hazards = check(tmp_path, body, "P[300, 2] = 0").hazards
    assert [hazard.cause for hazard in hazards] == ["log-of-zero", "empty-reduction", "log-of-zero"]
    assert [hazard.witness.distance for hazard in hazards[:2]] == [0, 1] and hazards[0].records[0].index == 300


def test_a_loss_that_raises_on_the_value_counts_as_failing(tmp_path):
    body = "scaled = x / x.amax(1, keepdim=True)  # HERE\nloss = F.binary_cross_entropy(net(scaled).sigmoid(), p)"
    assert marked(check(tmp_path, body)) == [("divide-by-zero", True)]


@pytest.mark.parametrize(("size", "expected"), [(47, [("empty-reduction", True)]), (30, [])])
def test_a_last_batch_of_one_is_tried_where_there_is_one(tmp_path, size, expected):
    body = "loss = (out[:, 0] * r[:, 0] / (r[:, 0].std() + 1e-8)).mean()  # HERE"
    assert marked(check(tmp_path, body, f"size = {size}")) == expected


def test_a_mask_at_work_is_a_hazard_only_with_a_record_that_it_hides_whole(tmp_path):
    report = check(tmp_path, ATTENTION)
    assert report.hazards == [] and "no such sample was seen" in report.coverage.unproven[0]
    report = check(tmp_path, ATTENTION, "MASK[222] = False")
    assert marked(report) == [("fully-masked", True)] and report.hazards[0].records[0].index == 222


def test_an_op_behind_the_programs_own_test_is_listed_with_a_caveat(tmp_path):
    body = "loss, chosen = out.sum(), y == 3\nif chosen.any():\n    loss = out[chosen].mean()  # HERE"
    report = check(tmp_path, body)
    assert marked(report) == [("empty-reduction", True)] and "If it tests for this case" in report.hazards[0].notes[-1]


@pytest.mark.parametrize("test", ["if not loss.isfinite(): continue", "assert loss.isfinite()"])
def test_what_the_program_does_with_a_bad_loss_changes_no_hazard(tmp_path, test):
    assert marked(check(tmp_path, f"{LOG_OF_SOFTMAX}\n{test}")) == [("log-of-zero", True)]


def test_a_branch_that_did_not_run_is_named(tmp_path):
    code = program("loss = out.mean()\nif rows[0] > 200:\n    loss = loss.log()")
    line = code.split("\n").index("        loss = loss.log()") + 1
    assert f"train.py:{line}, which had no part" in check_script(tmp_path, code).coverage.gaps[0]


def test_exemptions_are_honoured(tmp_path):
    assert check(tmp_path, LOG_OF_SOFTMAX.replace("HERE", "whynan: ignore")).hazards == []
    assert check(tmp_path, LOG_OF_SOFTMAX, ignore_causes=("log-of-zero",)).hazards == []


def test_one_step_is_enough_if_it_is_asked_for(tmp_path):
    report = check(tmp_path, LOG_OF_SOFTMAX, steps=1)
    assert report.steps == 1 and marked(report) == [("log-of-zero", True)]


def test_a_search_without_time_says_so(tmp_path):
    report = check(tmp_path, LOG_OF_SOFTMAX, search_seconds=-1)
    assert report.hazards == [] and report.coverage.unproven[0].endswith("Raise --search-seconds")


def test_a_suspect_without_a_witness_is_named(tmp_path):
    code = program(SAFE["root of the error"])
    line = code.split("\n").index(f"    {SAFE['root of the error']}") + 1
    (words,) = check_script(tmp_path, code).coverage.unproven
    assert words.startswith("the sqrt at ") and words.endswith(f"train.py:{line}: no change made it fail")


def test_a_constant_with_a_row_for_each_sample_is_not_changed_as_if_it_were_the_batch(tmp_path):
    body = "loss = (out[:, :1] * (GRID[1:] - GRID[:-1] + scale * 0).square().sum(1).sqrt()).mean()"
    assert check(tmp_path, body, "GRID = torch.randn(30, 2)").hazards == []


@pytest.mark.parametrize("scores", ["torch.randn(16, 4, requires_grad=True)", "torch.rand(16, 4).mul(3)"])
@pytest.mark.parametrize("use", ["assert loss > 0", "loss.requires_grad and loss.backward()"])
def test_a_loss_without_an_optimizer_is_searched(tmp_path, scores, use):
    code = f"""
        import torch
        torch.manual_seed(0)
        for attempt in range(3):
            loss = -{scores}.softmax(1).log().mean()  # HERE
            {use}
    """
    assert marked(check_script(tmp_path, code)) == [("log-of-zero", True)]
    cured = check_script(tmp_path, code.replace("softmax(1).log()", "log_softmax(1)"))
    assert (cured.hazards, cured.coverage.steps) == ([], 1)


def test_an_update_by_hand_is_a_step(tmp_path):
    by_hand = "with torch.no_grad():\n        for weight in net.parameters():\n            weight -= 0.01 * weight.grad"
    code = program(LOG_OF_SOFTMAX).replace("optimizer.step()", by_hand)
    assert marked(check_script(tmp_path, code)) == [("log-of-zero", True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        "GPT2Config(vocab_size=99, n_embd=16, n_layer=2, n_head=2)",
        "LlamaConfig(vocab_size=99, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)",
        "ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])",
    ],
    ids=lambda config: config.partition("Config")[0],
)
def test_well_known_models_have_no_hazard(tmp_path, config):
    pytest.importorskip("transformers")
    code = f"""
        import torch, transformers
        config = transformers.{config}
        sees = config.model_type == "resnet"
        kind = transformers.AutoModelForImageClassification if sees else transformers.AutoModelForCausalLM
        model = kind.from_config(config)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(9):
            ids, mask = torch.randint(99, (4, 12)), torch.arange(12) < torch.randint(4, 13, (4, 1))
            text = dict(input_ids=ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100))
            images = dict(pixel_values=torch.randn(4, 3, 32, 32), labels=ids[:, 0] % 2)
            model(**(images if sees else text)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    report = check_script(tmp_path, code)
    assert report.hazards == [] and report.coverage.ops > 50
