"""Turn what a cause proposes into patches that were tried on the failing step.

A cause yields `Candidate`s. Each is made of parts (`parts.py`), which know both their text and how to make the same
change in a trial. `judging.py` runs the trial and decides whether the patch is verified.

A rule belongs here only if it serves several programs that were not written for it. Any other is a line of advice.

A patch may be built while the program goes on. So nothing here evaluates the user's source or reads their live
objects: all that is known comes from the syntax and from the recorded step.
"""

from __future__ import annotations

import ast
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator

import numpy as np

from whynan.analysis import deadline
from whynan.fixes import expressions, settings, stable
from whynan.fixes.failing import FailingStep, PatchSite
from whynan.fixes.judging import Tried, judge
from whynan.fixes.parts import Candidate, Candidates, Part, Reassign, Wrap
from whynan.model.diagnosis import Diagnosis
from whynan.model.trial import trial_for

_MAX_CANDIDATES = 10

Patches = Callable[[FailingStep], Candidates]


def at_blamed_site(own: Callable[[PatchSite], Candidates]) -> Patches:
    """Make a cause's `patches` from its changes to the blamed expression.

    An exact form and a keyword that is made for the fault are better than any guard, so they are tried first.
    """

    def patches(failing: FailingStep) -> Candidates:
        if site := failing.blamed:
            yield from stable.candidates(site)
            yield from settings.call_keyword(site)
            yield from own(site)

    return patches


def try_patches(diagnosis: Diagnosis, patches: Patches | None, in_library: bool = False) -> list[Tried]:
    """Try the candidates in order, and return the attempts that are worth telling of.

    They change the user's own code, or with `in_library` the library's line where the value was born.
    """
    trace, tried = diagnosis.trace, list[Tried]()
    if not (patches and trace and diagnosis.born):
        return []
    try:
        if trial := trial_for(trace, in_update=diagnosis.finding.phase == "update"):
            with np.errstate(all="ignore"):
                for attempt in _trials(FailingStep(diagnosis, trial, in_library), patches):
                    tried.append(attempt)
    except deadline.OutOfTime:
        diagnosis.finding.set_note("the time limit came before", "every patch had been tried.")
    except Exception:  # the finding must not be lost for the sake of a patch
        if os.environ.get("WHYNAN_DEBUG"):
            raise
    return tried


def _trials(failing: FailingStep, patches: Patches) -> Iterator[Tried]:
    """Judge each candidate, in the first of its variants that ends finite.

    After the first verified one only the familiar remedies are tried, and only their failures are reported.
    """
    settled = False
    worthwhile = (candidate for candidate in patches(failing) if candidate.familiar or not settled)
    for candidate in itertools.islice(worthwhile, _MAX_CANDIDATES):
        for variant in _variants(failing, candidate):
            deadline.check()
            try:
                attempt = judge(failing, variant)
            except Exception:  # a candidate is a guess, and the framework may reject it in any way
                continue
            settled |= attempt.fix.verified
            if not attempt.fix.failed:
                yield attempt
                break
            if candidate.familiar and variant is candidate:
                yield attempt


def _variants(failing: FailingStep, candidate: Candidate) -> Iterator[Candidate]:
    """The ways to spread one change: over the copies of its expression, alone, and over all readers of its variable.

    A library's copies serve other programs, and nothing here would test them.
    """
    changed = {part.node for part in candidate.parts if isinstance(part, Wrap)}
    copies = [copy for part in candidate.parts for copy in _copies(failing, part) if copy.node not in changed]
    if copies and not failing.in_library:
        yield dataclasses.replace(candidate, parts=[*candidate.parts, *copies])
    yield candidate
    if any(part.alike for part in candidate.parts):
        yield dataclasses.replace(candidate, parts=[part for part in candidate.parts if not part.alike])
    first, *more = candidate.parts
    if isinstance(first, Wrap) and not (more or first.others or candidate.familiar or candidate.replace):
        variable = first.operand.value if isinstance(first.operand, ast.Subscript) else first.operand
        if isinstance(variable, ast.Name):
            title = f"{candidate.title}, for all that reads `{variable.id}`"
            part = Reassign(first.script, variable, first.node, first.form)
            yield dataclasses.replace(candidate, title=title, parts=[part])


def _copies(failing: FailingStep, part: Part) -> Iterator[Wrap]:
    """The same guard wherever the file repeats the expression. A copy in the evaluation would be the next to fail."""
    if not isinstance(part, Wrap) or part.others or not isinstance(part.node, ast.expr):
        return
    site = PatchSite(failing, part.script, part.node)
    for other in (site.at(node) for node in site.script.nodes if isinstance(node, type(part.node))):
        if expressions.same(other.node, site.node) or _calls_the_same_model(site, other, part.operand):
            operand = other.operands[site.operands.index(part.operand)]
            if copy := other.guard_as(operand, part.form):
                yield dataclasses.replace(copy, alike=True)


def _calls_the_same_model(site: PatchSite, other: PatchSite, argument: ast.expr) -> bool:
    """Whether `other` is a call of the program's own model as `site` is, with other data, and outside this step."""
    call, again = site.node, other.node
    if not (isinstance(call, ast.Call) and isinstance(again, ast.Call) and argument in call.args):
        return False
    is_model = not site.library and site.name not in expressions.MATHEMATICS
    return is_model and expressions.same(call.func, again.func) and len(call.args) == len(again.args) and not other.runs
