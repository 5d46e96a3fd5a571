"""A fault gets the same finding whether its model's call was recorded op by op or as a whole."""

import math
import re
from pathlib import Path

import pytest

from frameworks.torch.scenarios import program
from support.inprocess import run_script, watch_script
from whynan.frameworks.torch.record.whole import calls, tiers

pytestmark = pytest.mark.usefixtures("to_the_end")

CASES = [
    case
    for framework in ("torch", "lightning", "transformers")
    for case in sorted(Path(__file__).parents[2].glob(f"cases/{framework}_*.py"))
]

# In each, `gate(step)` is 0 for one sample in step 5, and `train` has the model's calls whole from step 1 on.
COMMON = """
import random
random.seed(0); np.random.seed(0)
def gate(step):
    return (torch.arange(8) != (3 if step == 5 else -1)).float()[:, None]
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 3)
def train(net, loss_of=None):
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    for step in range(10):
        optimizer.zero_grad()
        loss = loss_of(step) if loss_of else net(X[step % 6], gate(step)).square().mean()
        loss.backward(); optimizer.step()
    print([p.sum().item() for p in net.parameters()], random.random(), np.random.rand(), torch.rand(1).item())
"""

WHOLE = {
    "dropout and running statistics": """
        class Model(Net):
            def forward(self, x, gate):
                return self.last(self.norm(F.dropout(self.first(x)) / gate))  # here
        net = Model()
        net.norm = nn.BatchNorm1d(4)
        train(net)
        print(net.norm.state_dict())
    """,
    "a counter and a list on the model": """
        class Model(Net):
            def forward(self, x, _):
                self.calls += 1
                self.log.append(self.calls)
                return self.last(self.first(x) / (len(self.log) - 6) / (self.calls + 1))  # here
        net = Model()
        net.calls, net.log = 0, []
        train(net)
        print(net.calls, net.log)
    """,
    "Python's and NumPy's random numbers": """
        draws = random.Random(0), np.random.RandomState(0), np.random.default_rng(0)
        fatal = [sum(draw.random() for draw in draws) for _ in range(6)][-1]
        class Model(Net):
            def forward(self, x, _):
                drawn = random.random() + np.random.random() + self.rng.random()
                return self.last(self.first(x) / (drawn - fatal))  # here
        net = Model()
        net.rng = np.random.default_rng(0)
        train(net)
    """,
    "an attribute that the loop changes before the update": """
        class Model(Net):
            def forward(self, x):
                return self.last(self.first(x) / self.temperature)  # here
        net = Model()
        def loss_of(step):
            net.temperature = 5 - step
            loss = net(X[0]).square().mean()
            net.temperature = 1
            return loss
        train(net, loss_of)
    """,
    "an attribute that is set for the second call of a step": """
        class Model(Net):
            def forward(self, x):
                return self.last(self.first(x) / self.temperature)  # here
        net = Model()
        net.temperature = 1
        def loss_of(step):
            first = net(X[0])
            net.temperature = 5 - step
            second = net(X[1])
            net.temperature = 1
            return (first * second).mean()
        train(net, loss_of)
    """,
    "a model inside DDP": """
        import torch.distributed as dist
        class Model(Net):
            def forward(self, x, gate):
                return self.last(self.first(x) / gate)  # here
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            train(nn.parallel.DistributedDataParallel(Model()))
        finally:
            dist.destroy_process_group()
    """,
    "an update that spoils the weights": """
        class Model(Net):
            def forward(self, x, gate):
                return self.last(self.first(x))
        net = Model()
        class Careless(torch.optim.SGD):
            def step(self):
                with torch.no_grad():
                    net.last.bias -= net.last.bias.grad / net.last.bias.grad.norm() * 1e-3  # here
        optimizer = Careless(net.parameters())
        for step in range(8):
            optimizer.zero_grad()
            (net(X[0], None) * (step != 5)).sum().backward()
            optimizer.step()
    """,
    "a cache that the call appends to": """
        class Cache:
            def __init__(self):
                self.keys = [torch.ones(1, 4)]
        class Model(Net):
            def forward(self, x, cache):
                cache.keys[0] = torch.cat([cache.keys[0], self.first(x)])
                return self.last(cache.keys[0].mean(0) * 0 / (len(cache.keys[0]) - 7))  # here
        net, cache = Model().eval(), Cache()
        with torch.no_grad():
            for step in range(8):
                print(net(X[0, :1], cache).tolist(), len(cache.keys[0]))
    """,
    "a hook that collects features for the loss": """
        features = []
        class Model(Net):
            def forward(self, x, gate):
                self.first(x / gate)  # here
                return self.last(x)
        net = Model()
        net.first.register_forward_hook(lambda module, given, result: features.append(result))
        train(net, lambda step: net(X[0], gate(step)).square().mean() + features.pop().square().mean())
    """,
    "a late branch that leaves a loss on the model": """
        class Model(Net):
            def forward(self, x, step):
                if step == 5:
                    self.penalty = (self.first(x) * gate(step)).abs().log().mean()  # here
                return self.last(x)
        net = Model()
        train(net, lambda step: net(X[0], step).square().mean() + (net.penalty if step == 5 else 0))
    """,
    "a late branch that writes to a buffer": """
        class Model(Net):
            def forward(self, x, step):
                if step == 5:
                    self.scale -= 1
                return self.last(self.first(x) / self.scale)  # here
        net = Model()
        net.register_buffer("scale", torch.ones(4))
        train(net, lambda step: net(X[0], step).square().mean())
    """,
    "a result inside an object": """
        class Model(Net):
            def forward(self, x, gate):
                spread = (self.last(x) * gate).square().sqrt()  # here
                return torch.distributions.Normal(spread, 1.0, validate_args=False)
        net = Model()
        train(net, lambda step: -net(X[0], gate(step)).log_prob(Y[0]).mean())
    """,
    "a hidden state from the step before": """
        class Model(Net):
            def forward(self, x, gate):
                result = self.last(self.hidden + self.first(x))
                self.hidden = (self.first(x) / gate).detach()  # here
                return result
        net = Model()
        net.hidden = torch.zeros(8, 4)
        train(net)
    """,
    "an earlier micro-batch under autocast": """
        class Model(Net):
            def forward(self, x, gate):
                return (self.last(self.first(x)) * gate).abs().log()  # here
        net = Model()
        def loss_of(step):
            with torch.autocast("cpu"):
                net(X[0].sin(), gate(step)).mean().backward()
                return net(X[1], gate(0)).mean()
        train(net, loss_of)
    """,
    "an assert inside the model": """
        class Model(Net):
            def forward(self, x, gate):
                share = gate / gate  # here
                assert (share > 0).all()
                return self.last(self.first(x) * share)
        train(Model())
    """,
    "a kernel that rejects the value inside the model": """
        class Model(Net):
            def forward(self, x, gate):
                chances = self.first(x).softmax(1) * gate / gate  # here
                return self.last(x) * torch.multinomial(chances, 1)
        train(Model())
    """,
}

OP_BY_OP = {
    "an iterator": "next(stream)",
    "a file": "log.write('.')",
    "a write to a buffer in every step": "self.total.add_(1)",
    "a write through a view": "self.total[:1].mul_(1)",
    "a test for NaN": "x.isnan().any()",
    "a backward pass": "torch.autograd.grad(self.first(x).sum(), self.first.bias)",
    "a weight of another model": "model(x)",
}


@pytest.fixture
def whole_calls(monkeypatch):
    """Has a model's calls recorded whole from its second step on, and lists them."""
    monkeypatch.setattr(tiers, "WARM_UP_CALLS", 0)
    monkeypatch.setattr(tiers, "OBSERVATIONS", 1)
    return listed_whole_calls(monkeypatch)


def listed_whole_calls(monkeypatch):
    steps, original = [], calls.ModelCalls._begin
    monkeypatch.setattr(calls.ModelCalls, "_begin", lambda *args: steps.append(args[1].tape.step) or original(*args))
    return steps


def told(watched):
    def facts(finding):
        fixes = [(fix.title, fix.verified, fix.patch) for fix in finding.fixes]
        return [getattr(finding, name) for name in ("cause", "phase", "step", "op", "location", "module", "why")], fixes

    return (
        [facts(finding) for finding in watched.findings],
        re.sub("(time|second).: .[\\d.]+", "", watched.stdout),
        type(watched.error),
    )


def in_both_tiers(tmp_path, monkeypatch, code, **options):
    whole = watch_script(tmp_path, code, **options)
    with monkeypatch.context() as patch:
        patch.setattr(tiers, "WARM_UP_CALLS", math.inf)
        return whole, watch_script(tmp_path, code, **options)


@pytest.mark.parametrize("on_nan", ["stop", "skip"])
@pytest.mark.parametrize("name", WHOLE)
def test_the_finding_and_the_rest_of_the_run_are_the_same(name, on_nan, tmp_path, monkeypatch, whole_calls):
    whole, op_by_op = in_both_tiers(tmp_path, monkeypatch, program(COMMON) + program(WHOLE[name]), on_nan=on_nan)
    assert len(whole_calls) >= 4
    assert whole.line.endswith("# here"), whole.stderr
    assert told(whole) == told(op_by_op)


@pytest.mark.parametrize("name", OP_BY_OP)
def test_a_call_that_cannot_be_run_again_stays_op_by_op(name, tmp_path, whole_calls):
    code = f"""
        stream, log = iter(range(99)), open("log", "w")
        class Model(Net):
            def forward(self, x, gate):
                {OP_BY_OP[name]}
                return self.last(self.first(x) / gate)  # here
        net = Model()
        net.register_buffer("total", torch.zeros(2))
        with log:
            train(net)
    """
    assert watch_script(tmp_path, program(COMMON) + program(code)).line.endswith("# here")
    assert whole_calls == []


def test_another_thread_of_the_program_keeps_the_call_op_by_op(tmp_path, whole_calls):
    code = """
        started, done = threading.Event(), threading.Event()
        thread = threading.Thread(target=lambda: (started.set(), done.wait()))
        thread.start(); started.wait()
        train(model, lambda step: model(X[0]).mean())
        done.set(); thread.join()
    """
    assert watch_script(tmp_path, program(COMMON) + program(code)).error is None
    assert whole_calls == []


def test_weights_that_are_swapped_in_keep_the_call_op_by_op(tmp_path, whole_calls):
    code = """
        def loss_of(step):
            fast = {name: weight * 2 for name, weight in model.named_parameters()}
            return model(X[0]).mean() + torch.func.functional_call(model, fast, X[1]).mean()
        train(model, loss_of)
    """
    assert watch_script(tmp_path, program(COMMON) + program(code)).error is None
    assert whole_calls == []


def test_a_language_model_that_generates_from_its_cache(tmp_path, monkeypatch, whole_calls):
    pytest.importorskip("transformers")
    code = """
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=2)
        net = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)).eval()
        lengths = []
        def rescale(module, given, result):
            lengths.append(1)
            return result * 0 / (len(lengths) - 6) + result  # here
        net.model.layers[0].mlp.register_forward_hook(rescale)
        print(net.generate(torch.ones(1, 2).long(), min_new_tokens=6, max_new_tokens=6, do_sample=True))
    """
    whole, op_by_op = in_both_tiers(tmp_path, monkeypatch, program(code))
    assert len(whole_calls) >= 4 and whole.line.endswith("# here")
    assert told(whole) == told(op_by_op)


def test_a_call_that_takes_another_course_is_not_blamed(tmp_path, whole_calls):
    code = """
        import os
        class Model(Net):
            def forward(self, x):
                turn = os.path.exists("turn")
                return self.last(self.first(x) / float(not turn))
        net = Model()
        def loss_of(step):
            global result
            result = net(X[0])
            if step == 5:
                open("turn", "w").close()
            return (result / gate(step)).mean()
        train(net, loss_of)
    """
    finding = watch_script(tmp_path, program(COMMON) + program(code)).finding
    assert finding.cause == "unknown" and "other results" in finding.notes[0]


def test_a_healthy_run_goes_whole_by_itself_and_prints_the_same(tmp_path, monkeypatch):
    made = listed_whole_calls(monkeypatch)
    code = program("fit(lambda i: F.dropout(model(X[i])).square().mean(), steps=300)")
    assert watch_script(tmp_path, code).stdout == run_script(tmp_path, code).stdout
    assert min(made) >= 14 and len(made) >= 275


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_every_case_gets_the_same_finding(case, tmp_path, monkeypatch, whole_calls):
    whole, op_by_op = in_both_tiers(tmp_path, monkeypatch, case.read_text())
    if re.search("uninitialized", case.read_text()):  # what the memory holds differs from run to run
        assert whole.finding.cause == op_by_op.finding.cause
    else:
        assert told(whole) == told(op_by_op)
