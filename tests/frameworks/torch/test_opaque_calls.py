"""Calls whose inside cannot be seen: a kernel that writes through a pointer, Triton, TorchScript and custom ops."""

import pytest

from frameworks.torch.scenarios import program
from support.inprocess import run_script, watch_script

# NumPy writes through the pointer, as an extension's kernel does.
KERNEL = """
import ctypes
def raw(tensor):
    return np.ctypeslib.as_array(ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float)), (tensor.numel(),))
def launch(function, *given, allocate=torch.ALLOCATE):
    given = [tensor.contiguous() for tensor in given]
    out = allocate(given[0])
    with np.errstate(all="ignore"):
        raw(out)[:] = function(*map(raw, given))
    return out
class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(launch(lambda x: 2 * np.sqrt(x), x))
        return launch(np.sqrt, x)
    @staticmethod
    def backward(ctx, gradient):
        return launch(np.divide, gradient, *ctx.saved_tensors)
gate = lambda i, value=0.0: torch.tensor([1.0] * 5 + [value if i == 3 else 1.0] * 3)[:, None]
size = lambda i: model(X[i]).square() + 1
"""


def kernel_program(loss, allocate="empty_like"):
    return program(KERNEL.replace("ALLOCATE", allocate) + f"fit(lambda i: {loss}.mean())  # here\n")


@pytest.mark.parametrize("allocate", ["empty_like", "zeros_like"])
@pytest.mark.parametrize(
    ("loss", "cause", "op", "phase"),
    [
        ("(Root.apply(size(i)) * gate(i)).log()", "log-of-zero", "log", "forward"),
        ("Root.apply(size(i) / gate(i))", "divide-by-zero", "div", "forward"),
        ("Root.apply((size(i) * gate(i)).sqrt() + 1)", "singular-gradient", "sqrt", "backward"),
        ("Root.apply(size(i) * gate(i, -1.0))", "unknown", "Root.forward", "forward"),
        ("Root.apply(size(i) * gate(i))", "unknown", "Root.backward", "backward"),
    ],
)
def test_a_kernel_that_writes_through_a_pointer_is_one_op(tmp_path, loss, cause, op, phase, allocate):
    watched = watch_script(tmp_path, kernel_program(loss, allocate))
    assert (watched.finding.cause, watched.finding.op, watched.finding.phase) == (cause, op, phase)
    assert watched.line.endswith("# here")


def test_a_value_born_in_a_kernel_comes_with_the_range_of_its_inputs(tmp_path):
    finding = watch_script(tmp_path, kernel_program("Root.apply((size(i) * 0 + 4) * gate(i, -2.0))")).finding
    assert finding.why == "Root.forward gave NaN, and whynan cannot see inside it. Its inputs run from -8 to 4."
    assert not any(fix.verified for fix in finding.fixes)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_kernel_under_a_checkpoint_and_autocast_in_a_model_that_is_recorded_whole(tmp_path, reentrant):
    body = f"""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
    def block(self, x):
        return self.last(Root.apply(x.float().square() + 1)).float().softmax(1).log()  # here
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.block, self.first(x), use_reentrant={reentrant})
net, scales = Net(), iter([1] * 20 + [1e4])
fit(torch.autocast("cpu")(lambda i: net(X[i] * next(scales)).square().mean()), net, steps=21)
"""
    watched = watch_script(tmp_path, program(KERNEL.replace("ALLOCATE", "empty_like") + body))
    assert (watched.finding.cause, watched.finding.step) == ("log-of-zero", 20)
    assert watched.line.endswith("# here")


def test_memory_whose_pointer_a_kernel_was_given_outside_any_function_is_not_blamed(tmp_path):
    watched = watch_script(tmp_path, kernel_program("(model(launch(np.abs, X[i])).square() * gate(i)).log()"))
    assert watched.finding.cause == "log-of-zero"
    watched = watch_script(tmp_path, kernel_program("(model(X[i]) * launch(np.abs, gate(i))).square().sqrt()"))
    assert watched.finding.cause == "singular-gradient"


def test_a_function_written_in_numpy_is_one_op_and_no_data(tmp_path):
    body = """
    class Log(torch.autograd.Function):
        @staticmethod
        def forward(x):
            with np.errstate(all="ignore"):
                return torch.from_numpy(np.log(x.detach().numpy()))
        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.saved_tensors[0]
    fit(lambda i: Log.apply(model(X[i]).square() * (i != 3)).mean())
    """
    assert watch_script(tmp_path, program(body)).finding.op == "Log.forward"


def test_a_custom_op_is_named_and_not_taken_for_the_op_of_the_same_name(tmp_path):
    body = """
    @torch.library.custom_op("opaque_test::log", mutates_args=())
    def softplus(x: torch.Tensor) -> torch.Tensor:
        return x.exp().log1p()
    softplus.register_autograd(lambda ctx, gradient: gradient)
    fit(lambda i: softplus(model(X[i]) * 0 + 120 * (i == 3)).square().mean())
    """
    finding = watch_script(tmp_path, program(body)).finding
    assert (finding.cause, finding.op, finding.step) == ("overflow", "opaque_test::log", 3)
    assert "from 120 to 120. In float64 it gives 120" in finding.why


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(("inside", "outside"), [("", ".sqrt()"), (".sqrt()", "")])
def test_a_scripted_function_is_replayed(tmp_path, inside, outside):
    body = f"""
    @torch.jit.script
    def energy(x: torch.Tensor):
        return (x * x).sum(-1){inside}
    gates = iter([1] * 25 + [0])  # by then TorchScript has optimized it
    fit(lambda i: energy(model(X[i]) * next(gates)){outside}.mean(), steps=26)  # here
    """
    watched = watch_script(tmp_path, program(body))
    assert (watched.finding.cause, watched.finding.op) == ("singular-gradient", "sqrt")
    assert watched.line.endswith("# here")


TRITON = """
import triton, triton.language as tl
@triton.jit
def softplus(source, target, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.log(1 + tl.exp(tl.load(source + at, mask=at < count))), mask=at < count)
def launch(x, out):
    softplus[(1,)](x, out, x.numel(), BLOCK=32)  # here
    return out
"""


@pytest.fixture
def triton(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    pytest.importorskip("triton")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_triton_kernel_outside_any_function_is_named(tmp_path, triton):
    loss = "fit(lambda i: (model(X[i]) * launch(torch.full((8, 3), 120.0 * (i == 3)), torch.empty(8, 3))).mean())"
    watched = watch_script(tmp_path, program(TRITON + loss))
    assert (watched.finding.cause, watched.finding.op) == ("overflow", "triton::softplus")
    assert "Its inputs run from 120 to 120." in watched.finding.why
    assert watched.line.endswith("# here")


def test_what_a_triton_kernel_writes_in_a_replay_is_undone(tmp_path, triton):
    loss = "(model(X[i]) * launch(state, state) / (i != 3)).mean()"
    code = program(f"{TRITON}state = torch.zeros(8, 3)\nfit(lambda i: {loss})\nprint(state.sum().item())")
    watched = watch_script(tmp_path, code, on_nan="skip")
    assert watched.finding.cause == "divide-by-zero"
    assert watched.stdout.split()[-1] == run_script(tmp_path, code).stdout.split()[-1]
