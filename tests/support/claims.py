"""Check what a finding says against its program, by other means than those that made the finding.

Nothing here imports whynan's analysis. It reads the program's source, its variables as the stop left them, and the
files that it wrote.
"""

import ast
import math
import re
import sys
import traceback

import numpy as np

from whynan.reports.storage import to_json

NUMBER = r"-?\d[\d.]*(?:e[-+]?\d+)?"


def assert_says_nothing_false(case, finding):
    """The claims that the source settles. `finding` is as the report's JSON has it."""
    words = " ".join(filter(None, sentences(finding)))
    assert not re.search(r"\b(inf|nan)%|blown up", words), words
    for never in case.facts.get("never", []):
        assert never not in words
    assert not (case.facts.get("innocent") and finding["records"])
    lines = case.code.splitlines()
    for place in filter(None, [finding["location"], *(related["location"] for related in finding["related"])]):
        if place["source"] and place["file"].endswith("train.py"):
            assert place["source"].splitlines()[0] == lines[place["line"] - 1]
    for keyword, advised in re.findall(rf"Set the optimizer's `(\w+)` to ({NUMBER})", words):
        assert float(advised) not in map(float, re.findall(rf"\b{keyword}=({NUMBER})", case.code))
    if counts := re.search(r"(\d+) of (\d+) values", finding["label"] or ""):
        assert 0 < int(counts[1]) <= int(counts[2])
    if finding["cause"] == "overflow" and finding["trend"]:
        norms = [norm for norm in finding["trend"]["weight_norm"] if isinstance(norm, float)]
        assert not norms or norms[-1] < 100 * max(norms[0], 1), "weights that grew so much have diverged"
    if "step" in finding["counters"] and counts_each_update_as_step(case):
        assert finding["counters"]["step"] == finding["step"]


def sentences(finding):
    fixes = [fix[key] for fix in finding["fixes"] for key in ("title", "evidence", "caveat")]
    return [finding["title"], finding["why"], finding["state"], *finding["notes"], *fixes]


def counts_each_update_as_step(case):
    """Whether the program is one plain `for step in range(n)`, with one update in each turn."""
    if case.path.suffix != ".py" or "earlier-step" in case.facts.get("tags", []) or case.code.count(".step(") > 1:
        return False
    loops = [node for node in ast.parse(case.code).body if isinstance(node, ast.For)]
    return len(loops) == 1 and bool(re.match(r"for step in range\(\w+\):", ast.unparse(loops[0])))


def assert_true_of_the_stopped_program(case, watched, folder):
    """The claims that the program's own variables and files settle, for a run in this process that was stopped."""
    finding, variables = to_json(watched.finding), variables_at_the_stop(watched.error)
    state, weights = finding["state"] or "", weights_among(variables.values())
    if "the weights are intact" in state:
        assert all(np.isfinite(weight).all() for weight in weights)
    if "were not all finite" in state and weights:
        assert not all(np.isfinite(weight).all() for weight in weights)
    if (norm := re.search(rf"norm went from {NUMBER} to ({NUMBER})", state)) and case.package == "torch":
        assert math.isclose(math.hypot(*map(np.linalg.norm, weights)), float(norm[1]), rel_tol=0.01)
    for file in re.findall(r"That line loads (\S+\.pt)\b", finding["why"] or ""):
        assert re.search(r"\b(nan|inf)\b", everything_in(folder / file))
    for name, number in finding["counters"].items():
        assert variables.get(name, number) == number
    for record in finding["records"] if finding["cause"] == "bad-input" else ():
        table = variables.get(record["source"])
        if record["column"] and record["column"] in getattr(table, "columns", ()):
            assert not np.isfinite(table[record["column"]].iloc[record["index"]])


def variables_at_the_stop(error):
    """Those of the program's own frames. The traceback keeps them."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if frame.f_code.co_filename.endswith("train.py")]
    return {name: thing for frame in reversed(own) for name, thing in frame.f_locals.items()}


def weights_among(things):
    """The weights of each PyTorch optimizer and Keras model, and each TensorFlow variable, in float64."""
    torch, keras, tf = map(sys.modules.get, ("torch", "keras", "tensorflow"))
    found = {}
    for thing in things:
        if torch and isinstance(thing, torch.optim.Optimizer):
            found |= {id(w): w.detach().double() for group in thing.param_groups for w in group["params"]}
        elif keras and isinstance(thing, keras.Model):
            found |= {id(w): w.numpy() for w in thing.trainable_weights}
        elif tf and isinstance(thing, tf.Variable):
            found[id(thing)] = thing.numpy()
    return [np.asarray(weight).astype(np.float64) for weight in found.values()]


def everything_in(checkpoint):
    torch = sys.modules["torch"]
    with torch._tensor_str.printoptions(profile="full"):
        return repr(torch.load(checkpoint))
