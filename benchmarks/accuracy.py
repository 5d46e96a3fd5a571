"""Right line, right cause and false alarms on the cases in tests/cases, for whynan and for each peer that applies.

A peer gets the line if it stops the run and any frame of the user's file in its output is on a line marked as the
origin. That is generous: it usually prints several frames, and whynan is held to the one that it blames.
"""

from __future__ import annotations

import re
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.cases import all_cases
from support.programs import execute, whynan_run

EVERY_OP = """
import torch
from torch.utils._python_dispatch import TorchDispatchMode
class Check(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "empty" not in str(func) and isinstance(result, torch.Tensor) and not torch.isfinite(result).all():
            raise FloatingPointError("peer: not finite")
        return result
Check().__enter__()
"""

UNDERFLOW_OVERFLOW = """
import torch
from transformers.debug_utils import DebugUnderflowOverflow
watched = set()
def watch(module, inputs):
    if id(module) not in watched and list(module.parameters()):
        watched.update(map(id, module.modules()))
        DebugUnderflowOverflow(module)
torch.nn.modules.module.register_module_forward_pre_hook(watch)
"""

# For each family of cases: the peer's name, the code that turns it on, and what it says when it stops a run.
PEERS = {
    "PyTorch": [
        ("detect_anomaly", "import torch; torch.autograd.set_detect_anomaly(True)", "returned nan values"),
        ("isfinite on every op", EVERY_OP, "peer: not finite"),
        ("DebugUnderflowOverflow", UNDERFLOW_OVERFLOW, "inf/nan detected"),
    ],
    "TensorFlow": [
        ("enable_check_numerics", "import tensorflow as tf; tf.debugging.enable_check_numerics()", "Detected Infinity"),
    ],
    "JAX": [("jax_debug_nans", "import jax; jax.config.update('jax_debug_nans', True)", "FloatingPointError")],
    "NumPy": [("np.seterr(raise)", "import numpy as np; np.seterr('raise', under='ignore')", "FloatingPointError")],
}
FAMILIES = {"torch": "PyTorch", "tf1": "TensorFlow", "tf2": "TensorFlow", "tensorflow": "TensorFlow"}
FAMILIES |= {"jax": "JAX", "numpy": "NumPy"}


def attempts(case, code, family):
    """For each tool: whether it raised an alarm, the lines that it named, and the cause if it gives one."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(code, encoding="utf-8")
        finding = next(iter(whynan_run(["train.py"], folder, case.env).report["findings"]), None)
        lines = {finding["location"]["line"]} if finding and finding["location"] else set()
        yield "whynan", finding is not None, lines, finding and finding["cause"]
        for peer, setup, alarm in PEERS[family]:
            launcher = f"{setup}\nimport runpy; runpy.run_path('train.py', run_name='__main__')"
            outcome = execute([sys.executable, "-c", launcher], folder, case.env)
            stopped = outcome.status != 0 and alarm in outcome.stderr
            lines = re.findall(r'train\.py(?:", line |:)(\d+)(?!\d*: \w*Warning)', outcome.stderr) if stopped else ()
            yield peer, stopped, set(map(int, lines)), None


def score(case):
    family = FAMILIES.get(case.env.get("KERAS_BACKEND", case.facts["framework"]))
    tallies = defaultdict(Counter)
    if family is None:
        return tallies
    for tool, alarmed, lines, cause in attempts(case, case.code, family):
        tally = tallies[family, tool]
        if not case.facts["cause"]:
            tally.update(healthy=1, false_alarms=alarmed)
            continue
        tally.update(faulty=1, alarms=alarmed, causes=cause in case.facts["cause"])
        tally.update(marked=bool(case.origins), lines=bool(lines & case.origins))
    return tallies


def main():
    totals = defaultdict(Counter)
    with ThreadPoolExecutor(2) as pool:
        for tallies in pool.map(score, all_cases("*.py")):
            for key, tally in tallies.items():
                totals[key].update(tally)
    print("| cases | tool | noticed | right line | right cause | false alarms |\n" + "| --- " * 6 + "|")
    for family, peers in PEERS.items():
        for tool in ("whynan", *(peer for peer, _, _ in peers)):
            n = totals[family, tool]
            causes = f"{n['causes']} of {n['faulty']}" if tool == "whynan" else "gives none"
            counts = f"{n['alarms']:d} of {n['faulty']} | {n['lines']:d} of {n['marked']:d} | {causes}"
            print(f"| {family} | {tool} | {counts} | {n['false_alarms']:d} of {n['healthy']} |")


if __name__ == "__main__":
    main()
