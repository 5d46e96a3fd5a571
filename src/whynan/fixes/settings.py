"""Changes to a constructor's keyword: an optimizer's epsilon, and CTC's `zero_infinity`."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from whynan.analysis.graph import ancestors
from whynan.fixes import sizes
from whynan.fixes.scene import Scene, Site
from whynan.fixes.spelling import form, literal
from whynan.fixes.steps import Candidate, Elsewhere
from whynan.fixes.writing import with_keyword
from whynan.trace import Op, Tensor, Trace, Value
from whynan.vocabulary import names

if TYPE_CHECKING:
    from whynan.trace import Array

_ADAPTIVE = names("adam adamw adamax nadam radam rmsprop adagrad adadelta adabelief amsgrad lamb yogi")
_LARGEST_EPSILON = 1e-6
_REACH = 8


def _constructors(scene: Scene, trace: Trace, wanted: Callable[[str], bool]) -> list[Site]:
    """Those in the files that the step ran."""
    places = {op.location.file: op.location for op in trace.ops if op.location}
    scripts = filter(None, map(scene.script, places.values()))
    calls = [Site(scene, s, node) for s in scripts for node in ast.walk(s.tree) if isinstance(node, ast.Call)]
    return [site for site in calls if site.library and wanted(site.name)]


def _passing(site: Site, keyword: str, value: str) -> Elsewhere | None:
    edit = with_keyword(site.script, site.node, keyword, value) if isinstance(site.node, ast.Call) else None
    return edit and Elsewhere(site.script, [edit])


def zero_infinity(scene: Scene, trace: Trace, site: Site) -> Iterator[Candidate]:
    sites = [site] if site.name == "ctc_loss" else _constructors(scene, trace, lambda name: name == "ctcloss")
    if len(sites) == 1 and (step := _passing(sites[0], "zero_infinity", "True")):
        step.keywords = {op: {"zero_infinity": True} for run in site.runs for op in run.ops if op.name == "ctc_loss"}
        caveat = "such samples then teach the model nothing, and nothing says so"
        yield Candidate("Count a target that cannot be aligned as 0", [step], caveat)


def optimizer_epsilon(scene: Scene, trace: Trace, op: Op) -> Iterator[Candidate]:
    sites = _constructors(scene, trace, lambda name: name.removesuffix("optimizer") in _ADAPTIVE)
    named = [site for site in sites if site.name.removesuffix("optimizer") == op.attrs.get("optimizer", "").lower()]
    sites = named or sites
    if len({site.name for site in sites}) != 1:
        return
    first = sizes.optimizer_epsilon(scene.dtype)
    for eps in (first, 10 * first):
        keywords = [form(site.library or "", "epsilon") or "eps" for site in sites]
        steps = [step for pair in zip(sites, keywords, strict=True) if (step := _passing(*pair, literal(eps)))]
        candidate = Candidate(f"Give the optimizer an epsilon of {literal(eps)}", steps)
        if steps and op.name == "optimizer_update" and scene.trial.backend == "tensorflow":
            steps[0].keywords = {other: {"epsilon": eps} for other in trace.ops if other.name == op.name}
            yield candidate
        elif steps and (additions := _additions_of_epsilon(trace, op)):
            candidate.replace = _adding(additions, eps)
            yield candidate


def _additions_of_epsilon(trace: Trace, division: Op) -> list[Op]:
    """The addition nearest to the failed division, and the same one for every other weight."""

    def signature(op: Op | None) -> object:
        if op is None or op.name != "add" or op.phase != "update":
            return None
        numbers = [item for item in op.inputs[:2] if isinstance(item, float) and 0 <= item <= _LARGEST_EPSILON]
        return (op.location, op.library, numbers[0]) if numbers and len(op.operands) == 1 else None

    behind = itertools.islice(ancestors(division.operands[1:2] or division.operands), _REACH)
    nearest = next(filter(None, (signature(value.producer) for value in behind)), None)
    return [op for op in trace.ops if nearest and signature(op) == nearest]


def _adding(additions: list[Op], eps: float) -> Callable[[Value, Tensor], Array | None]:
    terms = {op.outputs[0]: op.operands[0] for op in additions}
    wanted, held = set(terms.values()), dict[Value, "Array"]()

    def visit(value: Value, tensor: Tensor) -> Array | None:
        if value in wanted:
            held[value] = tensor.numpy()
        return held[terms[value]] + eps if value in terms else None

    return visit
