"""Healthy programs that would notice a replay, a replaced attribute or a reference that whynan holds."""

from pathlib import Path

import pytest
import torch

import whynan
from frameworks.torch.scenarios import program
from support.differential import assert_left_alone_in_process
from whynan.frameworks.torch import adapter
from whynan.runtime.adapter import Adapter

HARMLESS_NAN = """
def score(net):
    with torch.no_grad():
        print(net(X[0])[:0].mean().item(), (net(X[1]).sum() * 0 / 0).nan_to_num().item())
"""

REPLAYS = {
    "a custom Function with counters, draws and a print": """
        import random
        rng, log = np.random.default_rng(0), []
        np.random.seed(0); random.seed(0)
        class Noisy(torch.autograd.Function):
            calls = 0
            @staticmethod
            def forward(ctx, x):
                Noisy.calls += 1
                log.append(len(log))
                print("forward")
                return x + rng.normal() + np.random.rand() + random.random()
            @staticmethod
            def backward(ctx, gradient):
                return gradient
        score(lambda x: Noisy.apply(model(x)))
        print(Noisy.calls, log, rng.normal(), np.random.rand(), random.random())
    """,
    "a compiled model with a counter and a hook": """
        seen = []
        class Counting(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner, self.shapes = model, []
            def forward(self, x):
                self.shapes.append(x.shape[0])
                return self.inner(x)
        net = Counting()
        model[0].register_forward_hook(lambda *_: seen.append(1))
        score(torch.compile(net, backend="eager"))
        print(net.shapes, seen)
    """,
    "a compiled model that swaps its buffer's data": """
        class Averaging(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = model
                self.register_buffer("average", torch.zeros(3))
            def forward(self, x):
                self.average.data = self.average.data * 0.5 + 1
                return self.inner(x)
        net = Averaging()
        score(torch.compile(net, backend="eager"))
        print(net.average)
    """,
    "a checkpointed block that reads an iterator": """
        scales = iter([1.0, 2.0, 3.0, 4.0, 5.0, 6.0])
        def block(x):
            return model(x) * next(scales)
        score(lambda x: torch.utils.checkpoint.checkpoint(block, x.clone().requires_grad_(), use_reentrant=True))
        print(list(scales))
    """,
    "a model that is recorded whole": """
        import random
        random.seed(0)
        class Dropping(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner, self.calls, self.kept = model, 0, []
            def forward(self, x):
                self.calls += 1
                self.kept.append(random.random())
                print("called")
                return self.inner(x) * self.kept[-1]
        net = Dropping()
        with torch.no_grad():
            for _ in range(30):
                net(X[0])
        score(net)
        print(net.calls, net.kept, random.random())
    """,
}

ATTRIBUTES = {
    "attention layers under TorchScript": """
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        for net in (layer, nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)):
            with torch.no_grad():
                print(torch.jit.script(net.eval())(X).tolist())
    """,
    "attention as one compiled graph": """
        attention = nn.MultiheadAttention(4, 2, batch_first=True).eval()
        with torch.no_grad():
            print(torch.compile(attention, fullgraph=True, backend="eager")(X, X, X)[0].tolist())
    """,
    "the fast path of a frozen encoder that feeds a trained head": """
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
        encoder.eval().requires_grad_(False)
        padding = torch.arange(8) >= torch.tensor([8, 3, 5, 8, 2, 7])[:, None]
        fit(lambda i: model(encoder(X, src_key_padding_mask=padding)).square().mean())
    """,
    "frozen, optimised and loaded script modules": """
        frozen = torch.jit.freeze(torch.jit.script(model.eval()))
        frozen.save("frozen.pt")
        for net in (frozen, torch.jit.load("frozen.pt"), torch.jit.optimize_for_inference(frozen)):
            print(net(X[0]).tolist())
    """,
    "arguments with the names that a wrapper might use": """
        class Bare(nn.Module):
            def forward(this, self):
                return self * 2
        class Keyword(nn.Module):
            def forward(self, module, args, kwargs):
                return module + args + kwargs
        print(Bare()(X[0]).tolist(), Keyword()(module=X[0], args=1, kwargs=2).tolist())
    """,
    "every way to call a compiled model makes one graph": """
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph
        torch.compiler.reset()
        net = torch.compile(model, backend=backend)
        fit(lambda i: net(X[i]).sum(), steps=20)
        net.forward(X[0]), nn.Sequential(net)(X[0]), net.__call__(X[0])
        thread = threading.Thread(target=net, args=[X[0]])
        thread.start(); thread.join()
        print(len(graphs))
        twin = copy.deepcopy(net)
        twin(X[0]), twin.forward(X[0])
        print(len(graphs))
    """,
    "a module that is compiled in place": """
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = model
            def forward(self, x):
                return self.inner(x).tanh()
        torch.compiler.reset()
        net = Net()
        net.compile(backend=backend)
        fit(lambda i: net(X[i]).sum(), steps=20)
        print(len(graphs))
    """,
    "replaced functions keep their parameters' names": """
        import inspect
        torch.utils.swap_tensors(t2=torch.ones(1), t1=torch.zeros(1))
        optimizer = torch.optim.Optimizer(params=model.parameters(), defaults={})
        optimizer.zero_grad(set_to_none=False)
        print(torch.compile(model=torch.sin, backend="eager")(X[0]).tolist())
        print([str(inspect.signature(f)) for f in (torch.compile, torch.utils.swap_tensors, nn.Module.zero_grad)])
    """,
    "recursion up to the limit": """
        class Deep(nn.Module):
            def forward(self, x, depth):
                return self(x, depth - 1) if depth else model(x)
        print(Deep()(X[0], (sys.getrecursionlimit() - len(__import__("inspect").stack(0))) // 4 - 10).tolist())
    """,
    "arguments that are nested deeper than Python can recurse": """
        class Walker(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = model
            def forward(self, tree, x):
                return self.inner(x)
        tree, net = [], Walker()
        fit(lambda i: net(tree, X[i]).sum(), steps=20)
        for _ in range(3000):
            tree = [tree]
        fit(lambda i: net(tree, X[i]).sum(), steps=40)
    """,
    "warnings that are filtered by module": """
        import warnings
        model(X[0])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("error")
            warnings.filterwarnings("default", module="__main__")
            for _ in range(2):
                torch.tensor(X[0])
                torch.tensor(X[1])
                F.mse_loss(X[0], X[0, 0])
                F.softmax(X[0])
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", module="__main__")
            try:
                torch.tensor(X[2])
            except UserWarning:
                print("raised")
        print([(w.filename == __file__, w.lineno) for w in caught])
    """,
    "meta, fake, nested and unusual tensors": """
        from torch._subclasses.fake_tensor import FakeTensorMode
        def build():
            return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
        for context in (torch.device("meta"), FakeTensorMode()):
            with context:
                net = build()
                optimizer = torch.optim.SGD(net.parameters())
                for _ in range(20):
                    F.mse_loss(net(torch.ones(8, 4)), torch.ones(8, 3)).backward()
                    optimizer.step(); optimizer.zero_grad()
                with torch.no_grad():
                    print(F.mse_loss(net.eval()(torch.ones(8, 4)), torch.ones(8, 3)).shape)
        for layout in (torch.strided, torch.jagged):
            nested = torch.nested.nested_tensor([X[0], X[1, :3]], layout=layout)
            with torch.no_grad():
                print(model[0](nested).unbind()[1].tolist())
            fit(lambda i: sum(part.sum() for part in model[0](nested * 2).unbind()), model[0], steps=2)
        print(torch.ones(3).chalf().dtype, X.to(torch.float8_e4m3fn).dtype, model(X[0]).detach().to_sparse_csc().shape)
    """,
}

MEMORY = {
    "a model is freed at once, however it was used": """
        import gc, weakref
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.norm, self.calls = nn.Linear(4, 3), nn.BatchNorm1d(3), 0
            def forward(self, x):
                self.calls += 1
                return self.norm(self.first(x)) * 2
        def infer(net, calls):
            with torch.no_grad():
                for _ in range(calls):
                    net.eval()(X[0])
        uses = [lambda net: net(X[0]), lambda net: net(X[0]).sum().backward()]
        uses += [lambda net, n=n: fit(lambda i: net(X[i]).sum(), net, steps=n) for n in (1, 13, 14, 20)]
        def by_hand(net):
            for _ in range(3):
                net(X[0]).sum().backward()
                with torch.no_grad():
                    for weight in net.parameters():
                        weight -= 0.1 * weight.grad
        uses.insert(0, by_hand)
        uses += [lambda net, n=n: infer(net, n) for n in (1, 13, 14, 20)]
        for use in uses:
            net = Net()
            references = [weakref.ref(item) for item in (net, net.first, net.first.weight, net.norm.running_mean)]
            use(net)
            del net
            gc.collect()
            print([reference() is None for reference in references])
    """,
    "a model with its own hook and checkpoint, and a scripted one, are freed": """
        import gc, weakref
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(4, 3)
                self.first.register_forward_hook(self.look)
            def look(self, *_):
                pass
            def block(self, x):
                return self.first(x)
            def forward(self, x):
                return torch.utils.checkpoint.checkpoint(self.block, x.clone().requires_grad_(), use_reentrant=True)
        for build in (Net, lambda: torch.jit.script(nn.Linear(4, 3))):
            net = build()
            reference = weakref.ref(next(net.parameters()))
            optimizer = torch.optim.SGD(net.parameters())
            for _ in range(20):
                net(X[0]).sum().backward(); optimizer.step()
            del net, optimizer
            gc.collect()
            print(reference() is None)
    """,
    "a loop with no optimizer lets its batches go": """
        import weakref
        def statistics(batch):
            return torch.from_numpy(batch).mean()
        def forward_only(batch):
            return model(torch.tensor(batch)[:4]).sum()
        def projection(batch):
            return (torch.tensor(batch)[:4] @ model[0].weight.T).sum()
        def saliency(batch):
            x = torch.as_tensor(batch)[:4].requires_grad_()
            model(x).sum().backward()
        model(X[0])
        for use in (statistics, projection, forward_only, saliency):
            references = []
            for _ in range(120):
                batch = np.zeros((2**16, 4), "float32")
                references.append(weakref.ref(batch))
                result = use(batch)
            print(sum(reference() is not None for reference in references) < 80)
    """,
    "a buffer can be resized after it was read": """
        import array
        model(X[0])
        numbers, raw = array.array("f", [1, 2]), bytearray(8)
        print(torch.frombuffer(memoryview(numbers), dtype=torch.float32).clone())
        print(torch.tensor(np.frombuffer(raw, "float32")), torch.asarray(memoryview(raw), dtype=torch.uint8, copy=True))
        numbers.extend([3] * 100); raw.clear()
    """,
    "the arguments of a failed call are let go": """
        import weakref
        hidden = model(X[0])
        reference = weakref.ref(hidden)
        try:
            hidden.repeat(2**22, 2**22)
        except RuntimeError:
            del hidden
        print(reference() is None)
    """,
}


@pytest.mark.parametrize("name", REPLAYS)
def test_a_harmless_nan_moves_no_state(name, tmp_path):
    assert_left_alone_in_process(tmp_path, program(HARMLESS_NAN) + program(REPLAYS[name]), notes=True)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_pytorch_behaves_as_it_does_unwatched(name, tmp_path):
    assert_left_alone_in_process(tmp_path, program(ATTRIBUTES[name]))


@pytest.mark.parametrize("name", MEMORY)
def test_what_the_program_drops_is_freed(name, tmp_path):
    assert_left_alone_in_process(tmp_path, program(MEMORY[name]))


@pytest.mark.parametrize("then", ["zero_grad", "step"])
def test_watching_goes_on_after_an_exception_cut_whynans_own_work_short(then):
    """A signal handler can raise at the very start of an `__exit__`."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with whynan.watch(), pytest.raises(whynan.NonFiniteError) as caught:
        adapter.current.recorders.current().working("checking").__enter__()
        getattr(optimizer, then)()
        model(torch.zeros(1).log()).sum().backward()
        optimizer.step()
    assert caught.value.finding.cause == "log-of-zero"


def test_a_model_that_is_made_for_one_call_can_still_be_diagnosed():
    x = torch.tensor([[torch.inf, 1.0]])
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.watch():
        weight = torch.ones(1, requires_grad=True)
        (weight * torch.nn.Linear(2, 1)(x)).square().sum().backward()
        torch.optim.SGD([weight]).step()
    assert caught.value.finding.cause == "bad-input"


def test_the_manual_lists_every_replaced_attribute(monkeypatch):
    replaced, patch = [], Adapter.patch
    monkeypatch.setattr(Adapter, "patch", lambda *args: replaced.append(args[1:3]) or patch(*args))
    with whynan.watch():
        pass
    own = [
        (owner, name) for owner, name in replaced if getattr(owner, "__module__", owner.__name__).startswith("torch")
    ]
    manual = (Path(__file__).parents[3] / "docs/pytorch.md").read_text(encoding="utf-8")
    assert len(own) > 10
    assert [name for owner, name in own if f"`{owner.__name__}.{name}`" not in manual] == []


def test_a_tensor_subclass_sees_none_of_the_ops_that_check_its_loss():
    seen = set()

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.add(func.__name__)
            return super().__torch_function__(func, types, args, kwargs or {})

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with whynan.watch():
        for _ in range(3):
            model(torch.ones(2, 4).as_subclass(Logged)).mean().backward()
            optimizer.step()
    assert seen - {"__get__"} == {"linear", "mean", "backward"}
