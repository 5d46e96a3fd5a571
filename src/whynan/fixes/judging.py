"""Try a candidate on the failing step, and say what was measured."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from whynan import source
from whynan.analysis.numbers import every_one, ordinary, show
from whynan.fixes import diffs, expressions, steadiness
from whynan.fixes.binding import Execution
from whynan.fixes.failing import FailingStep
from whynan.fixes.parts import Candidate, Elsewhere, Part, Wrap
from whynan.fixes.script import Edit, EditableFile
from whynan.model.finding import Fix
from whynan.model.trace import Tensor, Trace, Value
from whynan.model.trial import Changes, Outcome, Summary, TrialError

if TYPE_CHECKING:
    from whynan.model.trace import Array

_BARELY = 0.01  # of the norm


@dataclass
class Tried:
    fix: Fix
    exact: bool = False
    excess: float = 0.0  # the loss, if the step is far larger than those before it


def as_fix(title: str, script: EditableFile, own: list[Edit]) -> tuple[Fix, dict[str, str]]:
    """The untested fix, and the new text of each file."""
    text = script.edited(own)
    if text is None:
        raise TrialError("the edits do not make valid Python")
    name = script.digest and source.name_in_a_patch(script.path)
    if not (name and script.digest):
        return Fix(f"{title}: " + ", ".join(f"`{' '.join(edit.text.split())}`" for edit in own)), {}
    patch = diffs.unified(name, script.text, text)
    return Fix(title, patch=patch, file_hashes={name: script.digest}), {script.path: text}


def judge(failing: FailingStep, candidate: Candidate) -> Tried:
    """Raises where the candidate cannot be tried."""
    script = candidate.parts[0].script
    if any(part.script is not script for part in candidate.parts):
        raise TrialError("a patch is for one file")
    fix, files = as_fix(candidate.title, script, [edit for part in candidate.parts for edit in part.edits()])
    changes, replace = Changes(files=files), candidate.replace
    if replace:
        before, after = _on_trace(failing.trace, lambda *_: None), _on_trace(failing.trace, replace)
    else:
        before, after = _on_trial(failing, candidate, changes)
    if before.finite or [len(group) for group in _groups(before)] != [len(group) for group in _groups(after)]:
        raise TrialError("the trial does not repeat the step")
    facts = [describe(after)]
    if not after.finite:
        return Tried(Fix(candidate.title, evidence=facts[0], failed=True))
    moved = None if candidate.reshapes else _movement(before, after)
    if moved is not None and moved <= _BARELY:
        facts.append(f"sound values moved by {100 * moved:.2g}%" if moved > 1e-6 else "sound values unchanged")
    objection = _objection(failing, candidate, moved) or steadiness.overflows(failing, after)
    excess = steadiness.excess(failing, before, after, from_the_start=candidate.reshapes)
    objection = objection or (None if candidate.exact or candidate.reshapes else excess)
    if not objection and not replace and (later := steadiness.updated(failing, changes)):
        facts.append(f"loss {show(later.losses[-1])} after {len(later.losses) - 1} updates")
        objection = steadiness.drifts(failing, later, candidate.reshapes)
    is_flat = after.gradients and not any(gradient.norm for gradient in after.gradients)
    caveats = [
        objection,
        None if candidate.stopgap else candidate.caveat,
        excess,
        "every gradient of this step is then 0" if is_flat else None,
    ]
    fix.verified, fix.evidence = not objection, ", ".join(facts)
    fix.caveat = "; ".join(dict.fromkeys(filter(None, caveats))) or None
    return Tried(fix, candidate.exact, abs(after.loss) if excess and after.losses else 0.0)


def _objection(failing: FailingStep, candidate: Candidate, moved: float | None) -> str | None:
    if candidate.stopgap:
        return f"this is only a stopgap: {candidate.stopgap}"
    if moved is not None and moved > _BARELY:
        return f"it changes what is computed: values that were sound moved by {100 * moved:.3g}%"
    trend = failing.finding.trend
    is_diverging = trend is not None and trend.onset is not None and failing.finding.phase == "forward"
    if is_diverging and not (candidate.exact or candidate.reshapes):
        return "this is only a stopgap: the run was diverging already, and it does nothing about that"
    return None


def _groups(outcome: Outcome) -> list[list[Summary]]:
    return [outcome.losses, outcome.gradients, outcome.results]


def _on_trial(failing: FailingStep, candidate: Candidate, changes: Changes) -> tuple[Outcome, Outcome]:
    whole = [value for op in failing.trial.whole_calls for value in op.outputs]
    changed = [part.change(changes, failing.binding(part.script)) for part in candidate.parts]
    runs = [run for own in changed for run in own]
    untried = [part for part, own in zip(candidate.parts, changed, strict=True) if not own]
    if (not runs or any(not (part.alike or type(part) is Elsewhere) for part in untried)) and not (
        whole and changes.files
    ):
        raise TrialError("the expression did not run in this step")
    weighted = [_products(failing, part) or own for part, own in zip(candidate.parts, changed, strict=True)]
    watched = [run.result for own in weighted for run in own if run.result] or whole
    return failing.baseline(watched), failing.trial.run(changes, watched)


def _products(failing: FailingStep, part: Part) -> list[Execution]:
    """In `label * log(p)` the product is what counts, as most of the logarithms are multiplied by 0."""
    outer = (
        part.script.parent(part.node) if isinstance(part, Wrap) and expressions.name_of(part.node) == "log" else None
    )
    return (
        failing.binding(part.script).runs(outer)
        if isinstance(outer, ast.expr) and expressions.name_of(outer) == "mul"
        else []
    )


def _on_trace(trace: Trace, replace: Callable[[Value, Tensor], Array | None]) -> Outcome:
    outcome, kinds = Outcome(), {symptom.value: symptom.kind for symptom in trace.symptoms}

    def visit(value: Value, tensor: Tensor) -> Array | None:
        replacement = replace(value, tensor)
        if value in kinds:
            outcome.add(kinds[value], tensor.numpy() if replacement is None else replacement)
        return replacement

    trace.run(visit)
    return outcome


def describe(outcome: Outcome) -> str:
    losses, gradients, results = _groups(outcome)
    facts = [f"loss {show(outcome.loss)}"] if losses else []
    if bad := sum(not gradient.finite for gradient in gradients):
        facts.append(f"{bad} of {len(gradients)} gradients not finite")
    elif gradients:
        facts.append(f"{every_one(len(gradients))} gradients finite" if len(gradients) > 1 else "the gradient finite")
    if results:
        facts.append("results finite" if all(result.finite for result in results) else "results not finite")
    return ", ".join(facts)


def _movement(before: Outcome, after: Outcome) -> float | None:
    """The largest relative change among the changed expressions, the losses, the gradients and the other results."""
    # Where the loss was finite it is the better guide, as an expression may hold values that a mask drops.
    kept = {} if before.has_finite_loss and before.gradients else after.kept
    groups = [[_sound(before.kept[value], new)] for value, new in kept.items() if value in before.kept]
    # The gradients of a loss that is not finite were never sound, even where they are finite.
    compared = _groups(before) if all(loss.finite for loss in before.losses) else [before.losses]
    for old, new in zip(compared, _groups(after), strict=False):
        groups.append([_sound(one.sample, other.sample) for one, other in zip(old, new, strict=True)])
    return max((change for group in groups if (change := _relative_change(group)) is not None), default=None)


def _sound(old: Array, new: Array) -> tuple[Array, Array]:
    """The finite elements. Those of a sample that also held non-finite ones are only taken if there are no others."""
    if old.shape != new.shape:
        raise TrialError("the new expression has another shape")
    old, new = ordinary(old), ordinary(new)
    finite = np.isfinite(old)
    rows = finite.all(axis=tuple(range(1, old.ndim)))
    sound = rows if old.ndim > 1 and rows.any() else finite
    wide = np.result_type(old, new, np.float64)
    return old[sound].astype(wide), new[sound].astype(wide)


def _relative_change(pairs: Iterable[tuple[Array, Array]]) -> float | None:
    norms = [(np.linalg.norm(old), np.linalg.norm(new - old)) for old, new in pairs if old.size]
    if not norms:
        return None
    size, change = (math.hypot(*column) for column in zip(*norms, strict=True))
    # Values that are all 0, as at a singular point, have no scale of their own.
    return change / (size or 1.0) if math.isfinite(change) else math.inf
