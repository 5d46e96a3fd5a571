"""Changes at the blamed expression, for where no exact form exists: keep each operand where the op is defined."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from whynan.analysis.graph import ancestors, role_of
from whynan.fixes import expressions, sizes
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates, offer
from whynan.fixes.spelling import literal
from whynan.model.trace import Op, Value
from whynan.ops.naming import name_of
from whynan.ops.spec import NON_NEGATIVE, REALS, Kind, OpSpec
from whynan.ops.table import spec_of

_FAMILIAR_EPSILON = 1e-8
_REACH = 200
_NEAR = 64


def candidates(site: PatchSite, cost: str | None = None) -> Candidates:
    """The guards that the op's row in the table calls for. `cost` says what is lost by a clamp."""
    rule = _rule_for(site.spec)
    for candidate in rule(site) if rule else ():
        candidate.caveat = cost if candidate.clamps else candidate.caveat
        yield candidate


def one_where_unused(site: PatchSite, **marks: Any) -> Candidates:
    """Give a logarithm or a division a harmless 1, in the elements that a mask drops afterwards."""
    rule = _rule_for(site.spec)
    if rule is _logarithm:
        yield from offer("Give log a 1 where its result is not used", site.guard(0, "one_unless_positive"), **marks)
    elif rule is _division:
        yield from offer("Divide by 1 where the divisor is 0", site.guard(site.spec.operand, "one_if_zero"), **marks)


def one_unless_rewarded(site: PatchSite) -> Candidates:
    """As `one_where_unused`, unless training could seek the 0 out: log(0) or 1 / 0 would then cost next to nothing.

    It cannot where the operand is data, where the result is 0 / 0, or where the program itself tests for that 0.
    """
    diagnosis = site.failing.diagnosis
    op = diagnosis.op
    is_learned = op and not all(map(is_data, op.operands[-1:]))
    is_infinite = op and np.isinf(diagnosis.arrays.get(op.outputs[0], np.inf)).any()
    if not (is_learned and is_infinite) or (site.operands and _is_compared_with_zero(site)):
        yield from one_where_unused(site)


def _is_compared_with_zero(site: PatchSite) -> bool:
    operand, scope = re.escape(ast.unparse(site.operands[-1])), ast.unparse(site.script.scope(site.node))
    return bool(re.search(rf"(?<![\w.]){operand} (>|<=|==|!=) 0(\.0)?(?![\w.])", scope))


def is_data(value: Value) -> bool:
    """Whether it was computed without any weight."""
    return "weight" not in map(role_of, itertools.islice(ancestors([value]), _NEAR))


def mean_of_nothing(site: PatchSite, **marks: Any) -> Candidates:
    """Write a mean as a sum over a count that is at least 1."""
    axis = expressions.axis_of(site.script, site.node)
    if axis is not None or len(site.operands) == 1:
        part = site.reduction(site.operands[0], "safe_mean" if axis is None else "safe_mean_over", axis=axis)
        yield from offer("Let the mean of nothing be 0", part, **marks)


def _floors(site: PatchSite, *others: PatchSite) -> Candidates:
    """Keep the argument of each site above 0. The second bound is for when sound values lie below the first."""
    dtype, subject = site.failing.dtype, "base" if site.name == "pow" else f"argument of {site.name}"
    for low in (sizes.floor(dtype), *{"float16": [], "float64": [1e-300]}.get(dtype, [1e-30])):
        guards = [one.guard(0, "at_least", low=low) for one in (site, *others)]
        yield from offer(f"Keep the {subject} at {literal(low)} or more", *guards, clamps=True)


def _lost_epsilon(site: PatchSite, position: int) -> Candidates:
    """The usual 1e-8 in float16. It cannot help, and is tried so that the report can say so."""
    if site.failing.dtype == "float16":
        guard = site.guard(position, "plus", eps=_FAMILIAR_EPSILON)
        yield from offer("Add 1e-8, which is 0 in float16", guard, familiar=True)


def _logarithm(site: PatchSite) -> Candidates:
    outer = site.script.parent(site.node)
    factors = [factor for factor in expressions.operands(site.script, outer or site.node) if factor is not site.node]
    is_entropy = name_of(outer) == "mul" and [*map(ast.dump, factors)] == [*map(ast.dump, site.operands)]
    if is_entropy and site.name == "log" and isinstance(outer, ast.expr):
        yield from offer("Use xlogy", site.at(outer).rewrite([*factors, *site.operands], "xlogy"), familiar=True)
    if is_entropy:
        yield from one_where_unused(site)
    yield from _above_zero(site, _paired_logarithms(site))


def _paired_logarithms(site: PatchSite) -> list[PatchSite]:
    """The logarithm, with those that would be the next to fail.

    Those are the others in its statement, and log(1 - p) anywhere in the block of log(p).
    """
    script = site.script
    statement, nested = script.statement(site.node), {*ast.walk(site.node), *script.around(site.node)}

    def is_paired(log: PatchSite) -> bool:
        if log.name != site.name or not log.operands or log.node in nested:
            return False
        if script.statement(log.node) is not statement and _probability(log) != _probability(site):
            return False
        if not site.runs:  # in code that is only run as a whole
            return log.library != "math"
        return bool(log.runs) and all(log.binding.value(run, log.operands[0]) for run in log.runs)

    calls = (site.at(node) for near in script.block(statement) for node in ast.walk(near) if isinstance(node, ast.Call))
    return [site, *filter(is_paired, calls)]


def _probability(log: PatchSite) -> str:
    """The p of log(p) or log(1 - p), in a form that can be compared."""
    argument = log.operands[0]
    if isinstance(argument, ast.BinOp) and expressions.number(argument.left) == 1:
        return ast.dump(argument.right)
    return ast.dump(argument)


def _above_zero(site: PatchSite, first: list[PatchSite] | None = None) -> Candidates:
    """Keep the argument of a root or a logarithm above 0. `first` are the sites to guard at once."""
    for sites in _alone_then_together(site, first or [site]):
        yield from _floors(*sites)
    yield from _lost_epsilon(site, 0)


def _bounded(site: PatchSite) -> Candidates:
    low, high = sizes.inside(site.spec, site.failing.dtype)
    guard = site.guard(0, "at_least" if high == math.inf else "between", low=low, high=high)
    yield from offer(f"Keep the argument of {site.name} strictly inside its range", guard, clamps=True)


def _division(site: PatchSite) -> Candidates:
    position, op = site.spec.operand, site.failing.diagnosis.op
    if op is None or len(site.operands) <= position:
        return
    divisor, floor = next(iter(op.inputs[position:]), op.inputs[0]), sizes.floor(site.failing.dtype)
    if isinstance(divisor, Value) and _is_never_negative(site, divisor):
        written = (array for child, _, array in site.arrays() if child is site.operands[position])
        is_count = "int" in divisor.dtype or any(array.dtype.kind in "iu" for array in written)
        low = "1" if is_count else literal(floor)
        yield from offer(f"Keep the divisor at {low} or more", site.guard(position, "at_least", low=low))
    # A length of 0 has no gradient either, so guarding the division may not be enough.
    length = site.at(site.script.definition(site.operands[position]))
    if length.name == "sqrt" or Kind.LENGTH in length.spec.kind:
        yield from (_above_zero if length.name == "sqrt" else _length)(length)
    yield from one_unless_rewarded(site)
    yield from offer(f"Add {literal(floor)} to the divisor", site.guard(position, "plus", eps=floor))
    yield from _lost_epsilon(site, position)


def _is_never_negative(site: PatchSite, divisor: Value) -> bool:
    """Whether the way that a divisor is computed keeps it at 0 or more.

    Clamping a divisor that may be negative in another step would change its sign.
    """
    values = [divisor]
    for value in itertools.islice(values, _REACH):
        op = value.producer
        if value.dtype == "bool":
            continue
        if op is None:
            array = site.failing.diagnosis.arrays.get(value)
            if not ("int" in value.dtype or (array is not None and array.any() and (array >= 0).all())):
                return False
        elif _keeps_sign(op):
            values += [operand for operand in op.operands if "float" in operand.dtype or operand is op.inputs[0]]
        elif not _gives_no_negative(op):
            return False
    return len(values) <= _REACH


def _keeps_sign(op: Op) -> bool:
    return Kind.KEEPS_SIGN in spec_of(op.name).kind and all(isinstance(x, Value) or x >= 0 for x in op.inputs)


def _gives_no_negative(op: Op) -> bool:
    return spec_of(op.name).image.low >= 0 or (op.name == "pow" and op.inputs[1] == 2)


def _length(site: PatchSite) -> Candidates:
    count, floor = 2 if site.name == "hypot" else 1, sizes.floor(site.failing.dtype)
    options = expressions.options(site.script, site.node, after=count)
    if options is not None:
        options = options.replace(", p=2", "").replace(", ord=2", "")
        rewrite = site.rewrite(site.operands[:count], f"safe_{site.name}", options=options, eps=floor)
        yield from offer(f"Put {literal(floor)} under the root", rewrite)
    if site.name == "norm":
        shift = math.sqrt(floor)
        yield from offer(f"Move the vector off 0 by {literal(shift)}", site.guard(0, "plus", eps=shift))


def _angle(site: PatchSite) -> Candidates:
    shift = math.sqrt(sizes.floor(site.failing.dtype))
    yield from offer(f"Move the point off the origin by {literal(shift)}", site.guard(1, "plus", eps=shift))


def _exponential(site: PatchSite) -> Candidates:
    form = "between" if site.name in ("sinh", "cosh") else "at_most"
    for sites in _alone_then_together(site, [site]):
        for high in sizes.exp_ceilings(site.failing.dtype):
            guards = [other.guard(0, form, low=-high, high=high) for other in sites]
            yield from offer(f"Keep the argument of {site.name} at {high:g} or less", *guards, clamps=True)


def _alone_then_together(site: PatchSite, first: list[PatchSite]) -> Iterator[list[PatchSite]]:
    """The sites in `first`, and then those together with the other calls of the function that failed in this step.

    An exponential of a log-variance, for example, fails in both the sample and the penalty.
    """
    yield first
    taken = {other.node for other in first}
    nodes = [node for node in site.binding.nodes() if node not in taken]
    alike = [site.at(node) for node in nodes if name_of(node) == site.name]
    runs = [(other, run) for other in alike for run in other.runs if run.result and run.inputs]
    kept = site.failing.baseline(v for _, run in runs for v in (run.result, run.inputs[0]) if v).kept if runs else {}
    spoiled = {value for value, array in kept.items() if not np.isfinite(array).all()}
    failing = {other.node: other for other, run in runs if run.result in spoiled and run.inputs[0] not in spoiled}
    if failing:
        yield [*first, *failing.values()]


def _singular_matrix(site: PatchSite) -> Candidates:
    for eps in (1e-4, 1e-3):
        yield from offer(f"Add {literal(eps)} to the diagonal of the matrix", site.guard(0, "jitter", eps=eps))


def _repeated_eigenvalues(site: PatchSite) -> Candidates:
    for eps in (1e-6, 1e-4):
        guard = site.guard(0, "spread_diagonal", eps=eps)
        yield from offer(f"Add a diagonal of distinct values up to {literal(eps)} to the matrix", guard)


_BY_KIND: dict[Kind, Callable[[PatchSite], Candidates]] = {
    Kind.DIVISION: _division,
    Kind.LENGTH: _length,
    Kind.EXPONENTIAL: _exponential,
    Kind.NEEDS_DISTINCT_VALUES: _repeated_eigenvalues,
    Kind.NEEDS_FULL_RANK: _singular_matrix,
}


def _rule_for(spec: OpSpec) -> Callable[[PatchSite], Candidates] | None:
    """The function that proposes guards for an op. None if no guard is known."""
    if spec.domain == NON_NEGATIVE and Kind.LOGARITHM in spec.kind:
        return None if spec.operand else _logarithm
    if spec.domain == NON_NEGATIVE or spec.poles_repeat or spec.name == "pow":
        return _above_zero
    if spec.domain != REALS:
        return _bounded
    return _angle if spec.name == "atan2" else next((rule for k, rule in _BY_KIND.items() if k in spec.kind), None)
