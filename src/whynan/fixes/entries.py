"""Changes for a non-finite value that came from outside the step: where it was made, or where it is first used."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from whynan.analysis.graph import Readers, role_of
from whynan.analysis.numbers import Taint, is_float, ordinary
from whynan.analysis.runs import survey
from whynan.fixes import expressions, guards
from whynan.fixes.failing import FailingStep, PatchSite
from whynan.fixes.parts import Candidates, Part, as_stopgap, offer
from whynan.fixes.spelling import literal
from whynan.model.finding import MADE
from whynan.model.framework import NUMPY
from whynan.model.trace import Op, Tensor, Value
from whynan.ops.naming import name_of
from whynan.ops.vocabulary import MOVES, names

if TYPE_CHECKING:
    from whynan.model.trace import Array

_PASSES_ON = MOVES | {"index", "cast"}
_TAKES_ALL_DATA = names("fit evaluate predict train_on_batch")
_MAX_ENTRIES = 4
_AS_REAL = "the model then takes those zeros for real values"
_NOT_RUN = "the program goes on to compute with that 0 before the step, and those lines were not run again"
_ZERO_INSTEAD = "what was NaN is then 0. That line ran before the step, so the step was tested with this 0 in place"
_STILL_COUNTED = "it still counts in the mean, so the loss reads a little lower"


def candidates(failing: FailingStep, *, is_masked: bool, was_made: bool) -> Candidates:
    """Guard the arithmetic that made the value, or else keep the value out of the step's own arithmetic.

    `is_masked` says that the program drops the value going forward, so that it only spoils the gradient. `was_made`
    says that an op was seen to make the value, rather than only to be given it.
    """
    born = failing.diagnosis.born
    assert born is not None and born.source is not None
    origin, array = born.source.origin, failing.diagnosis.arrays.get(born)
    made_at = failing.site(origin.location, origin.op or "") if origin and was_made else _made_in_numpy(failing)
    name = "zero_non_finite" if array is not None and np.isinf(array).any() else "zero_nans"
    if made_at and name == "zero_nans":
        yield from as_stopgap(_NOT_RUN if _is_computed_on(made_at) else None, _zero_at_birth(made_at, born))
    # A gradient that is written by hand reads the data again, where no trial would see it.
    if born.source.role not in ("weight", "buffer", "state") and failing.backend.differentiates:
        was_seen_made = failing.finding.made_at and not any(record.file for record in failing.finding.records)
        is_own = (made_at or was_made or was_seen_made) and not is_masked
        why = "the program's own code makes these values, and 0 is not what it meant" if is_own else None
        yield from as_stopgap(why, _at_entries(_entries(failing, born), name, is_masked))


def _made_in_numpy(failing: FailingStep) -> PatchSite | None:
    """The arithmetic that made the value before it reached the framework, where that was seen."""
    made = (failing.site(related.location) for related in failing.finding.related if related.label == MADE)
    site = next((site for site in made if site and expressions.can_fail(site.node)), None)
    return site and dataclasses.replace(site, written_in=NUMPY.name)


def _is_computed_on(site: PatchSite) -> bool:
    """Whether more arithmetic lies between an expression and the step, which would then not be given its 0.

    The value is followed through variables and out of functions, as far as the first line of the step.
    """
    script, ran, carriers = site.script, site.binding.nodes(), [site.node]
    for node in carriers:
        outers = itertools.islice(script.around(node), 1, None)
        if any(name_of(outer) in expressions.MATHEMATICS and outer not in ran for outer in outers):
            return True
        step = min((other.lineno for other in ran if other.lineno >= node.lineno), default=math.inf)
        carriers += [use for use in script.uses_of_result(node) if use not in carriers and use.lineno < step]
    return False


def _zero_at_birth(site: PatchSite, born: Value) -> Candidates:
    """Guard the division or the mean that made the value before the step.

    0 / 0 and the mean of nothing become 0 once they are guarded, so the step is tried with 0 in their place.
    """

    def zero_if_made_there(value: Value, tensor: Tensor) -> Array | None:
        if not is_float(value.dtype) or tensor.is_finite():
            return None
        at = value.producer and site.failing.site_of(value.producer)
        if value is born or (at and at.node is site.node):
            return np.nan_to_num(ordinary(tensor.numpy()), posinf=0.0, neginf=0.0)
        return None

    marks: dict[str, Any] = {"caveat": _ZERO_INSTEAD, "exact": True, "replace": zero_if_made_there}
    if site.name == "div":
        yield from guards.one_where_unused(site, **marks)
        eps = 1e-4 if born.dtype == "float16" else 1e-8
        yield from offer(f"Add {literal(eps)} to the divisor", site.guard(1, "plus", eps=eps), **marks)
    elif site.name == "mean":
        yield from guards.mean_of_nothing(site, **marks)


def _entries(failing: FailingStep, born: Value) -> list[PatchSite]:
    """The first expressions that compute with the value, or with a copy of it.

    The same rows may be missing from other inputs too, such as the labels, so those inputs count as well. A call
    such as Keras's `fit` is left out: it is given the whole data set, and not the batch that the trial has.
    """
    readers, taints = Readers(failing.trace), survey(failing.trace).taints
    gappy = [value for value, taint in taints.items() if taint is Taint.NAN and role_of(value) == "data"]
    copies = [copy for value in dict.fromkeys([born, *gappy]) for copy in readers.spread(value, _is_a_copy)]
    ops = [op for value in copies for op in readers.of(value) if _computes(op)]
    sites = {site.node: site for op in ops if (site := _site_that_ran(failing, op))}
    return [site for site in sites.values() if site.name not in _TAKES_ALL_DATA][:_MAX_ENTRIES]


def _computes(op: Op) -> bool:
    is_arithmetic = op.phase != "backward" and op.name not in _PASSES_ON | {"where"}
    return is_arithmetic and any(is_float(value.dtype) for value in op.outputs)


def _at_entries(sites: list[PatchSite], name: str, is_masked: bool) -> Candidates:
    """Put 0 in the place of a missing input, and leave a missing target out of the loss."""
    title = "Replace the non-finite values with 0 before computing with them"
    zeros: list[Part | None] = []
    unlabelled: list[Part | None] = []
    masks: list[Part | None] = []
    for site in sites:
        spoiled = (
            child for child, value, array in site.arrays() if not np.isfinite(array).all() and guards.is_data(value)
        )
        for child in dict.fromkeys(spoiled):
            zeros.append(site.guard(child, name))
            if predicted := _compared_with(site, child):
                unlabelled.append(site.guard(child, "or_prediction", predicted))
                masks.append(site.guard(predicted, "nan_where_missing", child))
            else:
                unlabelled.append(zeros[-1])
    if is_masked:
        yield from offer(title, *zeros)
        yield from offer("Mask the prediction where the target is missing, so that no gradient reaches it", *masks)
    elif masks:
        yield from offer("Let a missing target add nothing to the loss", *unlabelled, caveat=_STILL_COUNTED)
        yield from offer(title, *zeros, stopgap="the model is then taught that the missing targets are 0")
    else:
        yield from offer(title, *zeros, caveat=_AS_REAL)


def _compared_with(site: PatchSite, target: ast.expr) -> ast.expr | None:
    """The model's output, where the expression takes its difference from the data, or a loss of the two."""
    arrays = {child: (value, array) for child, value, array in site.arrays()}
    names = {op.name for run in site.runs for op in run.ops}
    if not any(name == "sub" or name.endswith("_loss") for name in names):
        return None
    shape = arrays[target][1].shape
    return next((c for c, (value, array) in arrays.items() if array.shape == shape and not guards.is_data(value)), None)


def _is_a_copy(value: Value) -> bool:
    return value.producer is not None and value.producer.name in _PASSES_ON


def _site_that_ran(failing: FailingStep, op: Op) -> PatchSite | None:
    """The expression of an op. Inside code that is only run as a whole, it is the call of that code."""
    site = failing.site_of(op)
    if site and not site.runs and "call" in op.attrs:
        return failing.site(failing.trial.calls[op.attrs["call"]].location)
    return site
