"""A run that goes on is only read, at a cost in proportion to what it touched. A failed step may call the model."""

import gc
import os
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import whynan
from frameworks.torch.scenarios import program
from support.differential import assert_left_alone, assert_left_alone_in_process
from support.inprocess import watch_script
from support.programs import whynan_run, write_script

# Its model, its hooks and its loss leave a trace of each call that nothing could take back.
NOISY = """
import functools, pathlib
@functools.cache
def generator():
    return torch.Generator().manual_seed(1)
def mark(text):
    with pathlib.Path("calls.txt").open("a") as file:
        file.write(text + "\\n")
class Error(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mark("function")
        return x.clone()
    @staticmethod
    def backward(ctx, gradient):
        return gradient
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model
    def forward(self, x):
        mark("model")
        return self.inner(x) + 0.01 * torch.randn(3, generator=generator())
pathlib.Path("calls.txt").unlink(missing_ok=True)
net, optimizer = Net(), torch.optim.SGD(model.parameters(), 1e-4)
model[0].weight.register_hook(lambda gradient: mark("hook"))
for step in range(50):
    x, y = X[step % 6].clone(), Y[step % 6] + 0.01 * torch.randn(3)
    {event}
    loss = F.l1_loss(Error.apply(net(x)), y)
    if not loss.isnan():
        optimizer.zero_grad(); loss.backward(); optimizer.step()
print(torch.rand(1).item(), model[0].bias.tolist(), pathlib.Path("calls.txt").read_text().split())
"""


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        ("y[5] += 3e3 * (step == 40)", ("loss-spike", [5])),
        ("x[5, 0] = math.nan if step == 40 else 0", ("note", "bad-input")),
        ("y[5] = math.inf if step == 40 else 0", ("warning", "bad-input")),
    ],
)
def test_explaining_calls_none_of_the_program(event, expected, tmp_path, monkeypatch, capsys):
    code = compile(program(NOISY.format(event=event)), tmp_path / "train.py", "exec")
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    plain = capsys.readouterr().out
    with whynan.watch() as run:
        exec(code, {})
    assert capsys.readouterr().out == plain
    told = [(alert.kind, alert.samples) for alert in run.alerts] + [(one.level, one.cause) for one in run.findings]
    assert told == [expected]


def test_a_spike_in_a_loss_that_the_model_computes_names_the_sample_that_stands_out(tmp_path):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    net = Net(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), 1e-5)
    with whynan.watch() as run:
        for step in range(45):
            x = torch.randn(32, 4)
            x[7] *= 1000 if step == 40 else 1
            optimizer.zero_grad()
            net(x).backward()
            optimizer.step()
    (alert,) = run.alerts
    assert alert.samples == [7] and "stood out" in alert.notes[-1]


BORN_IN_THE_MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model
    def forward(self, x, count):
        print("called")
        return self.inner(x) * count / count  # here
def main():
    net = Net().eval()
    with torch.no_grad():
        for i in range(30):
            net(X[0], torch.tensor(float(i != 25)))
    print("done")
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("options", "status"), [([], 0), (["--strict"], 3)])
def test_what_needs_the_model_waits_for_the_end_of_the_program(options, status, tmp_path):
    outcome = whynan_run([*options, write_script(tmp_path, program(BORN_IN_THE_MODEL))], tmp_path)
    assert (outcome.status, outcome.finding["level"], outcome.finding["cause"]) == (status, "note", "divide-by-zero")
    assert outcome.finding["location"]["source"].endswith("# here")
    assert outcome.stdout.startswith("called\n" * 30 + "done\n")
    assert outcome.stderr.count("divide-by-zero") == 1


def test_a_block_that_the_program_outlives_never_calls_the_model_for_a_note(tmp_path):
    watched = watch_script(tmp_path, program(BORN_IN_THE_MODEL))
    assert (watched.error, watched.stdout) == (None, "called\n" * 30 + "done\n")
    assert (watched.finding.level, watched.finding.cause) == ("note", "unknown")


def test_a_step_that_waits_lets_go_of_its_model_when_another_is_built(to_the_end):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 0 / 0

    with whynan.watch() as run, torch.no_grad():
        net = Net(2, 2)
        net(torch.ones(3, 2))
        weight = weakref.ref(net.weight)
        del net
        Net(2, 2)
        gc.collect()
        assert weight() is None
    assert run.findings[0].level == "note"


def fail_once_under_skip(inside):
    """One of three steps fails. Its custom Function is run again, and calls `inside` then."""
    calls = []

    class Calling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(1)
            if state["is_replayed"]:
                inside()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    net, state = nn.Linear(2, 1), {}
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with whynan.watch("skip") as run:
        for step in range(3):
            state["is_replayed"] = False
            optimizer.zero_grad()
            (Calling.apply(net(torch.ones(4, 2))).exp() * (step != 1)).log().mean().backward()
            state["is_replayed"] = True
            optimizer.step()
    assert run.findings[0].cause == "log-of-zero"


def test_a_signal_that_comes_in_a_replay_is_handled_after_it():
    modes = []

    def handle(number, frame):
        modes.append(torch._C._len_torch_dispatch_stack())

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        fail_once_under_skip(lambda: os.kill(os.getpid(), signal.SIGUSR1))
        assert signal.getsignal(signal.SIGUSR1) is handle
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert modes and not any(modes)


def test_a_replay_does_not_undo_what_another_thread_has_done():
    asked, answered, work, times = threading.Semaphore(0), threading.Semaphore(0), [], os.pipe()

    def serve():
        while asked.acquire() and "stop" not in work:
            work.append(1)
            os.write(times[1], b".")
            answered.release()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        fail_once_under_skip(lambda: (len(work), asked.release(), answered.acquire()))
        assert len(work) == len(os.read(times[0], 999))
    finally:
        work.append("stop")
        asked.release()
        thread.join()
        list(map(os.close, times))


class Touched(TorchDispatchMode):
    """Counts the elements that are summed or copied."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.sum, torch.ops.aten.clone):
            self.elements += args[0].numel()
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("allocate", [torch.zeros, torch.empty])
def test_filling_a_dataset_row_by_row_reads_each_row_a_few_times(allocate):
    with whynan.watch(), Touched() as touched:
        data = allocate(500, 100)
        for row in range(500):
            data[row] = torch.rand(100)
    assert data.numel() <= touched.elements <= 4 * data.numel()


def test_a_nan_that_is_written_into_one_row_keeps_its_line(tmp_path):
    body = """
        data = torch.zeros(3000, 4)
        for row in range(9):
            data[row] = torch.ones(4) * row / row  # here
        fit(lambda i: model(data[:8]).square().mean())
    """
    watched = watch_script(tmp_path, program(body))
    assert watched.finding.cause == "divide-by-zero" and watched.line.endswith("# here")


def test_a_mapped_file_is_not_read(tmp_path):
    mapped = np.memmap(tmp_path / "features", np.float32, "w+", shape=(10_000, 100))
    mapped[3, 3] = np.nan
    with whynan.watch(), Touched() as touched:
        torch.as_tensor(mapped)[torch.arange(8)].nan_to_num()
    assert 0 < touched.elements < 10_000


def test_offloaded_weights_are_not_kept(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    net = nn.Sequential(*(nn.Linear(37, 37, bias=False) for _ in range(6))).eval()
    accelerate.disk_offload(net, tmp_path, torch.device("cpu"))
    with whynan.watch(), torch.no_grad():
        for _ in range(3):
            net(torch.ones(1, 37))
        gc.collect()
        weights = [item for item in gc.get_objects() if type(item) is nn.Parameter and item.shape == (37, 37)]
        assert [weight.is_meta for weight in weights] == [True] * 6


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_frees_no_batch_of_its_parent(tmp_path):
    body = """
        import os, weakref
        parent = os.getpid()
        def freed():
            if os.getpid() != parent:
                open("freed-in-a-worker", "w").close()
        loader = torch.utils.data.DataLoader(X, None, num_workers=1, multiprocessing_context="fork")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for epoch in range(2):
            for x in loader:
                x = torch.from_numpy(np.ones((70_000, 4), np.float32))
                weakref.finalize(x, freed)
                optimizer.zero_grad(); model(x).mean().backward(); optimizer.step()
                x = None
        print(os.path.exists("freed-in-a-worker"))
    """
    assert assert_left_alone_in_process(tmp_path, program(body)).stdout == "False\n"


@pytest.mark.slow
def test_nothing_of_whynan_runs_while_python_shuts_down(tmp_path):
    body = """
        class Late:
            def __del__(self, ones=torch.ones, write=sys.stdout.write):
                write(f"{ones(2).sum()}\\n")
        fit(lambda i: model(X[i]).sum(), steps=40)
        sys.modules["keeps_the_modules_until_they_are_cleared"] = sys.kept = [*sys.modules.values(), model, Late()]
    """
    assert_left_alone(tmp_path, program(body))


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs fp4")
def test_packed_fp4_is_never_cast():
    with whynan.watch() as run:
        torch.ones(4, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2).clone()
    assert run._report.warnings == []


def test_a_step_that_waits_is_diagnosed_with_its_own_weights_and_leaves_the_final_ones(tmp_path, to_the_end):
    body = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = nn.Parameter(torch.tensor(-1.0))
            def forward(self):
                return self.scale.detach().log() + (self.scale - 2) ** 2  # here
        net = Net()
        fit(lambda i: net(), net, torch.optim.SGD(net.parameters(), 0.25))
    """
    watched = watch_script(tmp_path, program(body))
    assert (watched.finding.level, watched.finding.title) == ("warning", "log(-1) made the loss NaN")
    assert watched.line.endswith("# here") and watched.variables["net"].scale.item() == 2 - 3 / 2**6
