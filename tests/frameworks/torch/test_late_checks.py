"""With a fused Adam on a GPU, a step's check is read one step late. Here the CPU stands in for the GPU."""

import pytest
import torch
from torch import nn

import whynan
from frameworks.torch.scenarios import program
from support.differential import assert_left_alone_in_process
from support.inprocess import run_script, watch_script
from whynan.frameworks.torch import tensors


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(tensors, "is_on_gpu", lambda tensor: True)


def trainer(*layers, **options):
    model = nn.Sequential(nn.Linear(4, 4), *layers, nn.Linear(4, 1))
    optimizer, x = torch.optim.AdamW(model.parameters(), **options), torch.rand(8, 4) + 1

    def step(scale=1.0):
        x[0] = scale
        optimizer.zero_grad()
        model(x.log()).square().mean().backward()
        optimizer.step()

    return model, optimizer, step


@pytest.mark.parametrize(
    ("layers", "fused", "lag"), [((), True, 1), ((), False, 0), ((nn.BatchNorm1d(4),), True, 0)], ids=str
)
def test_a_step_reads_once_and_only_what_the_step_before_computed(layers, fused, lag, monkeypatch):
    _, _, step = trainer(*layers, fused=fused)
    reads, tolist = [], torch.Tensor.tolist
    with whynan.watch() as run:
        for _ in range(4):
            step()
        monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(run.steps) or tolist(tensor))
        for _ in range(16):
            step()
        assert reads == list(range(4 - lag, 20 - lag))
    assert run.steps == 20


@pytest.mark.parametrize("bad_step", [5, 18, 21], ids=["op by op", "whole", "the last step"])
def test_the_device_holds_the_update_back(bad_step):
    model, optimizer, step = trainer(fused=True)

    def state():
        moments = [tensor for own in optimizer.state.values() for tensor in own.values()]
        return [tensor.detach().numpy().tobytes() for tensor in (*model.parameters(), *moments)]

    with pytest.raises(whynan.NonFiniteError) as caught, whynan.watch():
        for number in range(22):
            before = state() if number <= bad_step else before  # noqa: F821
            step(float(number != bad_step))
    finding = caught.value.finding
    assert (finding.cause, finding.step, number) == ("log-of-zero", bad_step, min(bad_step + 1, 21))
    assert state() == before and not hasattr(optimizer, "found_inf")


def test_a_healthy_run_is_the_same_and_frees_its_model(tmp_path):
    code = """
        import weakref
        fit(lambda i: model(X[i]).square().mean(), optimizer=torch.optim.Adam(model.parameters(), fused=True), steps=40)
        net = nn.Linear(4, 1)
        fit(lambda i: net(X[i]).square().mean(), net, torch.optim.AdamW(net.parameters(), fused=True))
        weight = weakref.ref(net.weight)
        del net
        print(weight() is None)
    """
    assert_left_alone_in_process(tmp_path, program(code))


def test_a_gradient_whose_norm_overflows_is_not_held_back(tmp_path):
    code = """
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scales = iter([1.0] * 30 + [1e21] + [1.0] * 3)
        fit(lambda i: model(X[i]).abs().mean() * next(scales), optimizer=optimizer, steps=34)
        print([int(state["step"]) for state in optimizer.state.values()])
    """
    watched = watch_script(tmp_path, program(code))
    assert (watched.findings, watched.stdout) == ([], run_script(tmp_path, program(code)).stdout)


def test_with_a_weight_on_the_cpu_the_check_is_not_late(monkeypatch):
    model, _, step = trainer(fused=True)
    monkeypatch.setattr(tensors, "is_on_gpu", lambda tensor: tensor is not model[-1].bias)
    with whynan.watch() as run:
        for number in range(20):
            step()
            assert run.steps == number + 1


def test_a_stop_saves_the_buffers_of_the_step_before(tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.seen += 1
            return x

    _, _, step = trainer(Counting(), fused=True)
    with pytest.raises(whynan.NonFiniteError), whynan.watch(save_on_stop=tmp_path / "saved.pt"):
        for number in range(30):
            step(float(number != 25))
    assert torch.load(tmp_path / "saved.pt")["models"][0]["1.seen"] == 25


def test_an_infinite_weight_of_a_loss_is_not_taken_for_a_kernels_assert():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with whynan.watch("skip") as run:
        for weight in (1.0, torch.inf, 1.0):
            optimizer.zero_grad()
            scores = model(torch.ones(2, 4)).sigmoid()
            nn.functional.binary_cross_entropy(scores, torch.ones(2, 1), torch.full((2, 1), weight)).backward()
            optimizer.step()
    assert (run.steps, [finding.action for finding in run.findings]) == (2, ["skip"])
