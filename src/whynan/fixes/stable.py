"""Expressions that have an exact form which cannot overflow or underflow, such as log(softmax(x))."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from whynan.analysis.graph import ancestors, makers, nearest
from whynan.fixes import expressions
from whynan.fixes.expressions import number, same
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidate, Rewrite, offer
from whynan.fixes.spelling import form
from whynan.ops.naming import name_of
from whynan.ops.table import spec_of

_REACH = 12


class FormMatch:
    """Reads one expression. It looks through names to the statements that set them.

    `read` holds the operations that have matched so far, outermost first.
    """

    def __init__(self, site: PatchSite) -> None:
        self.site, self.script = site, site.script
        self.read: list[ast.expr] = []

    def pair(self, node: ast.expr | None, name: str) -> tuple[ast.expr | None, ast.expr | None]:
        """The first two operands of a node, if it is the operation `name`. None stands for each that it lacks."""
        defined = node and self.script.definition(node)
        if defined is None or name_of(defined) != name:
            return None, None
        self.read.append(defined)
        operands = iter(expressions.operands(self.script, defined))
        return next(operands, None), next(operands, None)

    def argument(self, node: ast.expr | None, name: str) -> ast.expr | None:
        """The first operand of a node, if it is the operation `name`."""
        return self.pair(node, name)[0]

    def beside_one(self, node: ast.expr | None, name: str) -> ast.expr | None:
        """The x of 1 + x, x + 1, 1 - x or 1 / x."""
        left, right = self.pair(node, name)
        if number(left) == 1:
            return right
        return left if name == "add" and number(right) == 1 else None

    def mean(self, node: ast.expr | None) -> tuple[ast.expr | None, ast.expr | None]:
        """The x of mean(x) or sum(x) / count, and the call that reduces it."""
        terms = self.argument(node, "mean")
        if terms is None and _divides_sums_by_their_counts(self.site):
            terms = self.argument(self.argument(node, "div"), "sum")
        return terms, self.read[-1] if terms else None

    def squared(self, node: ast.expr | None) -> ast.expr | None:
        """The x of square(x), x ** 2 or x * x."""
        base, exponent = self.pair(node, "pow")
        if number(exponent) == 2:
            return base
        left, right = self.pair(node, "mul")
        return left if same(left, right) else self.argument(node, "square")

    def logit(self, node: ast.expr | None) -> tuple[ast.expr, bool] | None:
        """The x of a sigmoid, however it is written, and whether that is the sigmoid of -x."""
        if logit := self.argument(node, "sigmoid"):
            return logit, False
        if (other := self.beside_one(node, "sub")) and (found := self.logit(other)):
            return found[0], not found[1]
        if power := self.argument(self.beside_one(self.beside_one(node, "div"), "add"), "exp"):
            negated = self.argument(power, "neg")
            return (negated, False) if negated else (power, True)
        top, bottom = self.pair(node, "div")
        power, again = self.argument(top, "exp"), self.argument(self.beside_one(bottom, "add"), "exp")
        return (power, False) if power and same(power, again) else None

    def logits(self, node: ast.expr | None) -> tuple[ast.expr, int] | None:
        """The x of a softmax, however it is written, and its axis."""
        if logits := self.argument(node, "softmax"):
            return logits, self._axis(self.read[-1])
        top, bottom = self.pair(node, "div")
        power, again = self.argument(top, "exp"), self.argument(self.argument(bottom, "sum"), "exp")
        return (power, self._axis(self.read[-2])) if power and same(power, again) else None  # the sum has the axis

    def _axis(self, node: ast.AST) -> int:
        """The axis of a softmax: as written, or as it ran, or else the last.

        A wrong guess does no harm, as the trial then finds that the sound values have moved.
        """
        written = expressions.axis_of(self.script, node)
        ran = (op.attrs.get("axis") for op in self.site.failing.diagnosis.upstream if op.name == "softmax")
        return next((axis for axis in (written, *ran) if isinstance(axis, int)), -1)

    def of_logit(self, found: tuple[ast.expr, bool] | None, name: str) -> Rewrite | None:
        text = form(self.site.dialect, name)
        if found is None or text is None:
            return None
        return self.site.rewrite_as([found[0]], re.sub(r"\b_0", "-_0", text).replace("--", "") if found[1] else text)

    def of_logits(self, found: tuple[ast.expr, int] | None, name: str) -> Rewrite | None:
        return found and self.site.rewrite([found[0]], name, axis=found[1])


def _divides_sums_by_their_counts(site: PatchSite) -> bool:
    """Whether each sum behind the blamed op is divided by the number of its terms.

    A masked count, or one over several processes, makes it no plain mean.
    """
    blamed = site.failing.diagnosis.op
    behind = makers(itertools.islice(ancestors(blamed.operands if blamed else []), _REACH))
    divisions = [op for op in behind if op.name == "div" and op.operands]
    totals = [(op.inputs[-1], total) for op in divisions if (total := nearest(op.operands[0], {"sum"}))]
    counts = [(n, math.prod(total.operands[0].shape) / math.prod(total.outputs[0].shape)) for n, total in totals]
    return bool(counts) and all(written == real for written, real in counts)


def _log_softmax(match: FormMatch, node: ast.expr) -> Rewrite | None:
    return match.of_logits(match.logits(match.argument(node, "log")), "log_softmax")


def _log_sigmoid(match: FormMatch, node: ast.expr) -> Rewrite | None:
    return match.of_logit(match.logit(match.argument(node, "log")), "log_sigmoid")


def _softplus(match: FormMatch, node: ast.expr) -> Rewrite | None:
    exponential = match.argument(node, "log1p") or match.beside_one(match.argument(node, "log"), "add")
    power = match.argument(exponential, "exp")
    return match.site.rewrite([power], "softplus") if power else None


def _logsumexp(match: FormMatch, node: ast.expr) -> Rewrite | None:
    power = match.argument(match.argument(match.argument(node, "log"), "sum"), "exp")
    if power is None:
        return None
    total = match.read[-2]
    is_of_all = expressions.options(match.script, total) == "" and form(match.site.dialect, "logsumexp_of_all")
    return match.site.reduction(power, "logsumexp_of_all" if is_of_all else "logsumexp", like=total)


def _logcumsumexp(match: FormMatch, node: ast.expr) -> Rewrite | None:
    power = match.argument(match.argument(match.argument(node, "log"), "cumsum"), "exp")
    return match.site.reduction(power, "logcumsumexp", like=match.read[-2]) if power else None


def _sum_of_logs(match: FormMatch, node: ast.expr) -> Rewrite | None:
    factors = match.argument(match.argument(node, "log"), "prod")
    return match.site.reduction(factors, "sum_of_logs", like=match.read[-1]) if factors else None


def _softmax(match: FormMatch, node: ast.expr) -> Rewrite | None:
    return match.of_logits(match.logits(node), "softmax")


def _sigmoid(match: FormMatch, node: ast.expr) -> Rewrite | None:
    return match.of_logit(match.logit(node), "sigmoid")


_PATTERNS: dict[str, tuple[str, Callable[[FormMatch, ast.expr], Rewrite | None]]] = {
    "log_softmax": ("Take log_softmax of the logits", _log_softmax),
    "log_sigmoid": ("Take the log-sigmoid of the logits", _log_sigmoid),
    "softplus": ("Use softplus, which never makes the large number", _softplus),
    "logsumexp": ("Use logsumexp, which takes the largest term out first", _logsumexp),
    "logcumsumexp": ("Take the running sum in log space", _logcumsumexp),
    "sum_of_logs": ("Sum the logarithms, as the product underflows", _sum_of_logs),
    "softmax": ("Use a softmax that takes the largest score out first", _softmax),
    "sigmoid": ("Use the built-in sigmoid", _sigmoid),
}


def candidates(site: PatchSite) -> Iterator[Candidate]:
    """One candidate for each stable form of an expression that the blamed one is part of."""
    script = site.script
    forms = {node: spec_of(name_of(node)).stable for node in script.nodes if isinstance(node, ast.expr)}
    for name, (title, pattern) in _PATTERNS.items():
        matches = {node: FormMatch(site.at(node)) for node in forms if name in forms[node]}
        found = [(match, part) for node, match in matches.items() if (part := pattern(match, node))]
        if parts := _belonging_to(site, found):
            names: dict[ast.expr, str] = defaultdict(script.free_names("logits", "raw_logits").__next__)
            for part in parts:
                if part.name:  # parts that share an operand must give it one name
                    part.name = names[part.operands[0]]
            yield Candidate(title, parts, exact=True)


def _belonging_to(site: PatchSite, found: list[tuple[FormMatch, Rewrite]]) -> list[Rewrite]:
    """Those of a form's matches in the file that the patch takes. None unless one of them holds the blamed expression.

    log(p) and log(1 - p) come as a pair, and the other one would be the next to fail. So would a copy.
    """
    shared = {node for match, _ in found if site.node in match.read for node in match.read}
    if not shared:
        return []
    statement = site.script.statement
    parts = [part for m, part in found if shared.intersection(m.read) or statement(part.node) is statement(site.node)]
    written = {part.form for part in parts if not site.failing.in_library}
    return parts + [replace(p, alike=True) for _, p in found if p not in parts and p.form in written and not p.name]


def two_pass_variance(site: PatchSite) -> Iterator[Candidate]:
    """Replace E[x**2] - E[x]**2 with the framework's variance.

    That difference is mostly rounding where the mean is large. The sound values are too, so they may move.
    """
    pending = list(site.operands[:1])
    for node in itertools.islice(pending, _REACH):
        defined, match = site.script.definition(node), FormMatch(site)
        squares, mean = match.pair(defined, "sub")
        (terms, total), (again, _) = match.mean(squares), match.mean(match.squared(mean))
        values = match.squared(terms)
        if values and same(values, again):
            part = site.at(defined).reduction(values, "variance", like=total)
            title = "Subtract the mean before squaring, as the one-pass formula cancels to noise"
            yield from offer(title, part, exact=True, reshapes=True)
        pending += expressions.operands(site.script, defined)
