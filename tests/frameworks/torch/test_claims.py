"""What a finding says around its line is measured, or it is left out."""

import pytest

from frameworks.torch.scenarios import one_loss, program
from support.inprocess import watch_script

pytestmark = pytest.mark.filterwarnings("ignore")


def finding_of(tmp_path, body):
    return watch_script(tmp_path, program(body)).finding


def test_only_the_spoiled_file_is_named_and_the_weights_are_not_called_intact(tmp_path):
    finding = finding_of(
        tmp_path,
        """
        torch.save({key: value * math.nan for key, value in model[0].state_dict().items()}, "body.pt")
        torch.save(model[2].state_dict(), "head.pt")
        for part, file in [(model[0], "body.pt"), (model[2], "head.pt")]:
            part.load_state_dict(torch.load(file))
        fit(lambda i: model(X[i]).square().mean())
        """,
    )
    assert "That line loads body.pt." in finding.why
    assert (finding.weights, finding.state) == (
        "spoiled",
        "stopped; the weights were not all finite before this step, so do not save them",
    )


def test_nothing_is_said_of_the_weights_when_a_frozen_one_is_bad(tmp_path):
    body = """
        model[0].weight.data[0, 0] = math.nan
        fit(lambda i: model(X[i]).square().mean(), model[2])
    """
    assert finding_of(tmp_path, body).state == "stopped before the update"


def test_one_huge_update_is_a_divergence_and_its_norms_are_given(tmp_path):
    body = """
        model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
        print(f"{math.hypot(*(p.norm().item() for p in model.parameters())):.3g}")
        fit(lambda i: (model(X[i]).exp() - 5 * model(X[i])).mean(), model, torch.optim.Adam(model.parameters(), 1))
    """
    watched = watch_script(tmp_path, program(body))
    assert (watched.finding.cause, watched.finding.step) == ("divergence", 1)
    assert f"the weights' norm went from {watched.stdout.strip()} to " in watched.finding.state


@pytest.mark.parametrize(
    "batches", ["torch.utils.data.DataLoader(images, 4, True)", "(images[torch.randint(400, (4,))] for _ in range(99))"]
)
def test_no_record_is_blamed_for_a_zero_in_a_schedule(tmp_path, batches):
    body = f"""
        images, schedule = torch.rand(400, 4), torch.linspace(0.9, 0, 30)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for x in {batches}:
            alpha = schedule[torch.randint(30, (4,))]
            model(x / alpha[:, None]).square().mean().backward()
            optimizer.step()
    """
    finding = finding_of(tmp_path, body)
    assert (finding.cause, finding.records) == ("divide-by-zero", [])
    assert "no record was shown to be at fault. The step also reads `schedule`." in finding.notes


@pytest.mark.parametrize(("scale", "indices"), [(1, [3]), (1e20, [])], ids=["it alone fails", "all fail"])
def test_an_extreme_record_is_only_named_if_the_step_passes_without_it(tmp_path, scale, indices):
    body = f"""
        table = torch.randn(64, 4)
        table[3] = 1e15
        fit(lambda i: (model(table[:32]).sum() + 1e5 * {scale} * table[:32].abs().sum()).square())
    """
    finding = finding_of(tmp_path, body)
    assert (finding.cause, [record.index for record in finding.records]) == ("overflow", indices)


def test_an_epsilon_that_is_set_already_is_not_advised(tmp_path):
    body = """
        class Late(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p -= 0.01 * p.grad * (p.grad.square().rsqrt() + self.defaults["eps"])
        fit(lambda i: model(X[i])[:, 0].mean(), optimizer=Late(model.parameters(), {"eps": 1e-8}))
    """
    finding = finding_of(tmp_path, body)
    assert finding.cause == "optimizer-epsilon"
    assert not any("`eps` to" in fix.title for fix in finding.fixes)


def test_optimizers_that_share_a_backward_pass_make_one_step(tmp_path):
    body = """
        optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in (model[0], model[2])]
        for step in range(6):
            (model(X[step]).mean() / torch.tensor(step != 3)).backward()
            for optimizer in optimizers:
                optimizer.step()
    """
    finding = finding_of(tmp_path, body)
    assert (finding.step, finding.counters) == (3, {"step": 3})


@pytest.mark.parametrize(
    ("expression", "cause", "op"),
    [
        ("torch.special.ndtri(out.sigmoid() * gate)", "out-of-domain", "ndtri"),
        ("torch.polygamma(1, out.sigmoid() * gate)", "out-of-domain", "polygamma"),
        ("torch.special.erfcx(out + 20 * (gate - 1))", "overflow", "erfcx"),
        (
            "torch.ones(1).scatter_reduce(0, torch.zeros(801).long(), "
            "F.pad((out[5, 0].tanh() * 0 + 2 - gate[5]).expand(800), (0, 1)), 'prod')",
            "overflow",
            "scatter_reduce",
        ),
    ],
    ids=["a row", "a pole and no row", "too large and no row", "an overflow inside that meets a 0"],
)
def test_an_op_needs_no_rule_of_its_own(tmp_path, expression, cause, op):
    finding = finding_of(tmp_path, one_loss(f"{expression}.mean()"))
    assert (finding.cause, finding.op) == (cause, op)


LIBRARY_OPTIMIZER = """
import torch

class Normalized(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if not self.state[weight]:
                self.state[weight]["scale"] = 1.0
                weight.div_(weight.norm())
            weight.grad.div_(weight.grad.norm())
            weight.sub_(0.01 * weight.grad)
"""


@pytest.mark.parametrize(("start", "step", "source"), [(0, 0, "weight.div_("), (1, 4, "weight.grad.div_(")])
def test_a_librarys_optimizer_is_blamed_on_its_own_line(tmp_path, monkeypatch, start, step, source):
    """One line only runs in the first update, and the other overwrites the gradient that a replay would start from."""
    (tmp_path / "site-packages").mkdir()
    (tmp_path / f"site-packages/normalized{start}.py").write_text(LIBRARY_OPTIMIZER)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    code = f"""
        import torch
        from normalized{start} import Normalized
        weight = torch.full((3,), {start}.0, requires_grad=True)
        optimizer = Normalized([weight])
        for step in range(6):
            optimizer.zero_grad()
            (weight * float(step != 4)).sum().backward()
            optimizer.step()
    """
    finding = watch_script(tmp_path, code).finding
    assert (finding.cause, finding.phase, finding.step) == ("divide-by-zero", "update", step)
    assert finding.library.source.strip().startswith(source)
    assert f"norm at normalized{start}.py:{finding.library.line}" in finding.why
