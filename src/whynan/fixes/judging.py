"""Try a candidate on the failing step, and say what was measured."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from whynan import source
from whynan.analysis.numbers import every_one, ordinary, show
from whynan.fixes import diffs, steadiness
from whynan.fixes.binding import Execution
from whynan.fixes.failing import FailingStep
from whynan.fixes.parts import Candidate, Elsewhere, Part, Wrap
from whynan.fixes.script import Edit, EditableFile
from whynan.model.finding import Fix
from whynan.model.trial import Changes, Outcome, Summary, TrialError, outcome_of
from whynan.ops.naming import name_of
from whynan.source.ownership import installed_as

if TYPE_CHECKING:
    from whynan.model.trace import Array

_BARELY = 0.01  # of the norm


@dataclass
class Tried:
    """A candidate after its trial."""

    fix: Fix
    exact: bool = False
    excess: float = 0.0  # the loss, if the step is far larger than those before it


def as_fix(title: str, script: EditableFile, own: list[Edit]) -> tuple[Fix, dict[str, str]]:
    """Write edits as an untested fix. Returns it with the new text of each file, by its path.

    Where no file can be named, as for a notebook's cell, the new code goes into the title.
    """
    text = script.edited(own)
    if text is None:
        raise TrialError("the edits do not make valid Python")
    name = script.digest and (installed_as if script.in_library else source.name_in_a_patch)(script.path)
    if not (name and script.digest):
        return Fix(f"{title}: " + ", ".join(f"`{' '.join(edit.text.split())}`" for edit in own)), {}
    fix = Fix(title, patch=diffs.unified(name, script.text, text), file_hashes={name: script.digest})
    if script.in_library:
        fix.patch, fix.library_patch = None, fix.patch
    return fix, {script.path: text}


def judge(failing: FailingStep, candidate: Candidate) -> Tried:
    """Run the step with a candidate, and word the result as a fix. Raises where the candidate cannot be tried.

    The fix is verified if the step ends finite and nothing speaks against it. docs/fixes.md lists the tests.
    """
    script = candidate.parts[0].script
    if any(part.script is not script for part in candidate.parts):
        raise TrialError("a patch is for one file")
    fix, files = as_fix(candidate.title, script, [edit for part in candidate.parts for edit in part.edits()])
    changes = Changes(files=files)
    before, after = _before_and_after(failing, candidate, changes)
    facts = [describe(after)]
    if not after.finite:
        return Tried(Fix(candidate.title, evidence=facts[0], failed=True))

    moved = None if candidate.reshapes else _movement(before, after)
    if moved is not None and moved <= _BARELY:
        facts.append(f"sound values moved by {100 * moved:.2g}%" if moved > 1e-6 else "sound values unchanged")
    excess = steadiness.excess(failing, before, after, from_the_start=candidate.reshapes)
    objection = _objection(failing, candidate, before, after, moved, excess)
    if not objection and not candidate.replace and (later := steadiness.updated(failing, changes)):
        facts.append(f"loss {show(later.losses[-1])} after {len(later.losses) - 1} updates")
        objection = steadiness.drifts(failing, later, candidate.reshapes)

    fix.verified, fix.evidence = not objection, ", ".join(facts)
    fix.caveat = _caveat(candidate, after, objection, excess)
    return Tried(fix, candidate.exact, abs(after.loss) if excess and after.losses else 0.0)


def _before_and_after(failing: FailingStep, candidate: Candidate, changes: Changes) -> tuple[Outcome, Outcome]:
    """Run the step without the candidate and with it. `changes` is filled with what the candidate changes."""
    if candidate.replace:
        before, after = outcome_of(failing.trace), outcome_of(failing.trace, candidate.replace)
    else:
        before, after = _on_trial(failing, candidate, changes)
    if before.finite or [*map(len, _groups(before))] != [*map(len, _groups(after))]:
        raise TrialError("the trial does not repeat the step")
    return before, after


def _caveat(candidate: Candidate, after: Outcome, objection: str | None, excess: str | None) -> str | None:
    """All that the user should know before applying the patch."""
    own = None if candidate.stopgap else candidate.caveat
    caveats = [objection, own, excess]
    if after.is_flat:
        caveats.append("every gradient of this step is then 0")
    return "; ".join(dict.fromkeys(filter(None, caveats))) or None


def _objection(
    failing: FailingStep, candidate: Candidate, before: Outcome, after: Outcome, moved: float | None, excess: str | None
) -> str | None:
    """Why a patch that made the step finite is still not verified. None if there is no such reason."""
    if candidate.stopgap:
        return f"this is only a stopgap: {candidate.stopgap}"
    if moved is not None and moved > _BARELY:
        by = f" by {100 * moved:.3g}%" if moved < math.inf else ""  # a move away from 0 has no percentage
        return f"it changes what is computed: values that were sound moved{by}"
    if candidate.clamps and after.is_flat and not before.has_finite_loss:
        return "this is only a stopgap: the model no longer learns"
    overflow, trend = steadiness.overflows(failing, after), failing.finding.trend
    if candidate.exact or candidate.reshapes:
        return overflow
    if trend and trend.onset is not None and failing.finding.phase == "forward":
        return "this is only a stopgap: the run was diverging already, and it does nothing about that"
    return overflow or excess or steadiness.leap(failing, before, after)


def _groups(outcome: Outcome) -> list[list[Summary]]:
    return [outcome.losses, outcome.gradients, outcome.results]


def _on_trial(failing: FailingStep, candidate: Candidate, changes: Changes) -> tuple[Outcome, Outcome]:
    """Run the trial without the candidate and with it, keeping the results of the changed expressions."""
    whole = [value for op in failing.trial.whole_calls for value in op.outputs]
    changed = [part.change(changes, failing.binding(part.script)) for part in candidate.parts]
    pairs = list(zip(candidate.parts, changed, strict=True))
    needed = [own for part, own in pairs if not (part.alike or type(part) is Elsewhere)]
    is_run_whole = whole and changes.files  # the patched source itself is run, so no op stands for the expression
    if not (is_run_whole or (any(changed) and all(needed))):
        raise TrialError("the expression did not run in this step")
    weighted = [_products(failing, part) or own for part, own in pairs]
    watched = [run.result for own in weighted for run in own if run.result] or whole
    return failing.baseline(watched), failing.trial.run(changes, watched)


def _products(failing: FailingStep, part: Part) -> list[Execution]:
    """The evaluations of the product that a guarded logarithm is a factor of, if it is one.

    In `label * log(p)` the product is what counts, as most of the logarithms are multiplied by 0.
    """
    if isinstance(part, Wrap) and name_of(part.node) == "log":
        outer = part.script.parent(part.node)
        if isinstance(outer, ast.expr) and name_of(outer) == "mul":
            return failing.binding(part.script).runs(outer)
    return []


def describe(outcome: Outcome) -> str:
    """Word an outcome, as in "loss 0.03, all 8 gradients finite"."""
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
    """The elements that were finite, before and after.

    Those of a sample that also held non-finite ones are only taken if there are no others.
    """
    if old.shape != new.shape:
        raise TrialError("the new expression has another shape")
    old, new = ordinary(old), ordinary(new)
    finite = np.isfinite(old)
    rows = finite.all(axis=tuple(range(1, old.ndim)))
    sound = rows if old.ndim > 1 and rows.any() else finite
    wide = np.result_type(old, new, np.float64)
    return old[sound].astype(wide), new[sound].astype(wide)


def _relative_change(pairs: Iterable[tuple[Array, Array]]) -> float | None:
    """The norm of the change over the norm of the old values. None if there are no values."""
    norms = [(np.linalg.norm(old), np.linalg.norm(new - old)) for old, new in pairs if old.size]
    if not norms:
        return None
    size, change = (math.hypot(*column) for column in zip(*norms, strict=True))
    # Values that are all 0, as at a singular point, have no scale of their own.
    return change / (size or 1.0) if math.isfinite(change) else math.inf
