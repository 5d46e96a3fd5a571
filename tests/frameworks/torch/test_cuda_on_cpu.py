"""What the adapter must do on CUDA, as far as a CPU can show it. Each test stands in for one fact about the device."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import whynan
from frameworks.torch.scenarios import program
from frameworks.torch.test_devices import cost_of_steps
from support.inprocess import watch_script
from whynan.frameworks.torch import compat, tensors
from whynan.frameworks.torch.record import randomness
from whynan.frameworks.torch.replay import flex

is_threaded = torch._C._is_multithreading_enabled


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_replays_backward_pass_stays_on_the_calling_thread():
    weight = nn.Parameter(torch.ones(1))
    weight.register_hook(lambda gradient: gradient * torch.zeros(1).log() if is_threaded() else gradient / 0)
    with whynan.watch(), pytest.raises(whynan.NonFiniteError) as caught:
        weight.sum().backward()
        torch.optim.SGD([weight]).step()
    assert caught.value.finding.cause == "divide-by-zero" and is_threaded()


@pytest.mark.parametrize("training", [True, False])
def test_nothing_is_read_or_copied_while_a_graph_is_captured(training, monkeypatch):
    monkeypatch.setattr(compat, "HAS_CUDA", True)
    monkeypatch.setattr(compat, "is_capturing", lambda: True)
    plain = cost_of_steps(monkeypatch, torch.enable_grad(), training, 0, 3)
    assert cost_of_steps(monkeypatch, whynan.watch(), training, 0, 3) == plain


def test_a_run_that_captures_a_graph_says_that_it_is_not_watched(monkeypatch):
    monkeypatch.setattr(compat, "HAS_CUDA", True)
    monkeypatch.setattr(compat, "is_capturing", lambda: True)
    with whynan.watch() as run:
        torch.nn.Linear(2, 2)(torch.ones(2))
    assert ["CUDA graph is not watched" in warning for warning in run._report.warnings] == [True]


def test_a_generator_is_not_asked_for_its_state_during_a_capture(monkeypatch):
    monkeypatch.setattr(compat, "HAS_CUDA", True)
    monkeypatch.setattr(compat, "is_capturing", lambda: True)
    assert randomness.save((), {"generator": torch.Generator()}) == []


def test_the_random_state_of_every_device_is_saved(monkeypatch):
    devices = torch.Generator(), torch.Generator()
    monkeypatch.setattr(compat, "HAS_CUDA", True)
    monkeypatch.setattr(compat, "is_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", devices)
    state = randomness.save((), None)
    drawn = [torch.rand(1, generator=generator) for generator in devices]
    with randomness.rewound(state):
        assert [torch.rand(1, generator=generator) for generator in devices] == drawn


@pytest.mark.parametrize(
    "kernel", [lambda p: F.binary_cross_entropy(p, p.detach().round()), lambda p: p.multinomial(1)]
)
def test_the_finding_is_made_before_a_kernel_asserts(kernel, monkeypatch):
    monkeypatch.setattr(tensors, "is_on_gpu", lambda tensor: True)

    class Policy(nn.Linear):
        def forward(self, x):
            return kernel(super().forward(x / x).softmax(1))

    model = Policy(2, 2)
    with whynan.watch() as run, torch.no_grad():
        for _ in range(20):
            model(torch.ones(3, 2))
        with pytest.raises(RuntimeError):
            model(torch.zeros(3, 2))
        assert [finding.cause for finding in run.findings] == ["divide-by-zero"]


def test_one_rank_of_fsdp(one_rank, tmp_path):
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("this PyTorch has no FSDP2")
    code = """
        torch.distributed.fsdp.fully_shard(model)
        fit(lambda i: (model(X[i]) - (Y[i].abs() * (i != 3)).log()).square().mean())
    """
    finding = watch_script(tmp_path, program(code)).finding
    assert (finding.cause, finding.step, finding.rank) == ("log-of-zero", 3, None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", ["attention(q, q, q * (w / w))", "attention(q, q, q, lambda s, *_: s + bias)"])
def test_flex_attention(call, tmp_path, to_the_end):
    code = f"""
        from torch.nn.attention.flex_attention import flex_attention as attention
        class Net(nn.Linear):
            def forward(self, x, w):
                q, bias = super().forward(x), w / w if "bias" in "{call}" else None
                return {call}
        net = Net(16, 16).eval()
        with torch.no_grad():
            print([net(torch.randn(1, 2, 8, 16), torch.tensor(w)).sum().item() for w in (1.0, 0.0)])
    """
    watched = watch_script(tmp_path, program(code))
    assert watched.finding.cause == "divide-by-zero" and "w / w" in watched.line


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_in_plain_ops_gives_what_the_kernel_does(monkeypatch):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    query, key, slopes = torch.randn(2, 4, 8, 16), torch.randn(2, 2, 8, 16), torch.rand(4)
    mask = create_block_mask(lambda b, h, i, j: i > j, None, None, 8, 8, device="cpu")
    given = query, key, key, lambda score, b, h, i, j: score + slopes[h] * (j - i), mask
    expected = flex_attention(*given, enable_gqa=True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compat.is_flex_kernel(function) and flex.attend)
    torch.testing.assert_close(flex_attention(*given, enable_gqa=True), expected)
