import itertools
import json
import sys
from pathlib import Path

import pytest

from frameworks.torch.scenarios import program
from support.inprocess import watch_script
from support.programs import execute


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space through /proc and glibc")
def test_a_diagnosis_that_runs_out_of_memory_is_coarser_but_never_wrong(tmp_path):
    script = Path(__file__).parent / "programs/short_of_memory.py"
    outcome = execute([sys.executable, str(script)], tmp_path, {"MALLOC_MMAP_THRESHOLD_": "65536", "WHYNAN_DEBUG": ""})
    assert outcome.status == 0, outcome.stderr
    assert "whynan failed" not in outcome.stderr
    results = json.loads(outcome.stdout)
    assert [result["cause"] for result in results[:2]] == ["log-of-zero", "unknown"]
    for result in results:
        assert result["intact"]
        assert result["cause"] == "log-of-zero" or "not enough memory" in result["notes"][0]


def test_a_run_in_float64_visits_each_value_once_and_keeps_replacements_for_the_backward_pass(monkeypatch):
    import numpy as np
    import torch

    import whynan
    from whynan.frameworks.torch.replay.failure import Failure

    traces, build = [], Failure.trace
    monkeypatch.setattr(Failure, "trace", lambda failure: traces.append(build(failure)) or traces[-1])
    with whynan.watch("skip"):
        weight = torch.zeros(1, requires_grad=True)
        weight.sqrt().sum().backward()
        torch.optim.SGD([weight]).step()
    trace, visits = traces[0], []

    def visit(value, tensor):
        visits.append((value, tensor.numpy()))
        return np.array([9.0]) if value.source and value.source.role == "weight" else None

    trace.run(visit, precise=True)
    assert len(dict(visits)) == len(visits)
    assert dict(visits)[trace.symptoms[-1].value].tolist() == [1 / 6]


CHECKPOINTED = """
from torch.utils.checkpoint import checkpoint
gate = lambda i: torch.tensor([1.0] * 7 + [float(i != 3)])[:, None]
def block(x, i):
    x = F.dropout(x.tanh(), 0.1)
    return {}  # here
def loss_of(i):
    x = model(X[i])
    for _ in range(6):
        x = checkpoint(lambda x: x.sin().cos().exp(), x, use_reentrant=False)
    return checkpoint(block, x + 2, i, use_reentrant=False).mean()
fit(loss_of)
"""


@pytest.mark.parametrize(
    ("cause", "expression"),
    [
        ("log-of-zero", "((x + 1) * gate(i)).log()"),
        ("singular-gradient", "((x + 1) * gate(i)).sqrt()"),
        ("masked-branch", "torch.where(gate(i) > 0, ((x + 1) * gate(i)).log(), 0.0)"),
        ("masked-branch", "torch.where(gate(i) > 0, (x + 200 * (1 - gate(i))).exp(), 0.0)"),
    ],
)
def test_a_replay_computes_a_checkpoint_again_in_the_backward_pass(tmp_path, monkeypatch, cause, expression):
    from whynan.frameworks.torch.replay.failure import Failure

    traces, build = [], Failure.trace
    monkeypatch.setattr(Failure, "trace", lambda failure: traces.append(build(failure)) or traces[-1])
    watched = watch_script(tmp_path, program(CHECKPOINTED.format(expression)))
    assert watched.finding.cause == cause
    assert watched.line.endswith("# here")
    assert cause != "log-of-zero" or watched.finding.fixes[0].verified
    kept = {value.producer for op in traces[0].ops if op.phase == "backward" for value in op.operands}
    forward = itertools.takewhile(lambda op: op.phase != "backward", traces[0].ops)
    assert not kept & {op for op in forward if op.name in ("sin", "cos")}
