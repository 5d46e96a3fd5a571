"""Changes for numbers at the end of a dtype's range: masks of -inf, and what is too large for float16."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Iterator

import numpy as np

from whynan.analysis.graph import ancestors, makers
from whynan.analysis.numbers import limits
from whynan.fixes import expressions, sizes
from whynan.fixes.failing import PatchSite
from whynan.fixes.parts import Candidates, Part, Renumber, WithoutAutocast, offer
from whynan.fixes.script import EditableFile
from whynan.fixes.spelling import literal

_REACH = 200


def finite_masks(site: PatchSite, caveat: str | None = None) -> Candidates:
    """Replace the infinities that are written behind the blamed op: the nearest one, and then all of them."""
    failing, op = site.failing, site.failing.diagnosis.op
    value = sizes.mask_value(failing.dtype)
    behind = itertools.islice(ancestors(op.outputs if op else []), _REACH)
    forward = (maker for maker in makers(behind) if maker.phase != "backward")
    sites = {found.node: found for maker in forward if (found := failing.site_of(maker))}
    parts = [part for maker in sites.values() for part in _infinite_literals(maker, value)]
    for some in (parts[:1], parts)[: len(parts)]:
        yield from offer(f"Mask with {literal(value)} instead of an infinity", *some, caveat=caveat)


def finite_operands(site: PatchSite, caveat: str | None = None) -> Candidates:
    """Clamp the operands that hold -inf, for a mask that is not written as a literal."""
    arrays, value = site.arrays(), sizes.mask_value(site.failing.dtype)
    masked = dict.fromkeys(child for child, _, array in arrays if array.dtype.kind == "f" and np.isneginf(array).any())
    guards = [site.guard(child, "at_least", low=value) for child in masked or site.operands[: not arrays]]
    yield from offer(f"Raise -inf to {literal(value)} first", *guards, caveat=caveat)


def _infinite_literals(site: PatchSite, mask_value: float) -> Iterator[Renumber]:
    for child in site.operands:
        written = _assigned_once(site.script, child) if isinstance(child, ast.Name) else child
        if written and (old := expressions.number(written)) and abs(old) > float(limits(site.failing.dtype).max):
            yield Renumber(site.script, site.node, child, old, math.copysign(mask_value, old))


def _assigned_once(script: EditableFile, name: ast.Name) -> ast.expr | None:
    """What a name is given, if the file assigns to it in one place only."""
    assignments = (statement for statement in script.nodes if isinstance(statement, ast.Assign))
    values = [statement.value for statement in assignments if name.id in map(ast.unparse, statement.targets)]
    return values[0] if len(values) == 1 else None


def mask_in_range(site: PatchSite) -> Candidates:
    """Replace a literal that the dtype cannot hold, such as -1e9 in float16."""
    value = sizes.mask_value(site.failing.dtype)
    yield from offer(f"Use a number that {site.failing.dtype} can hold", *_infinite_literals(site, value))


def in_float32(site: PatchSite) -> Candidates:
    """Compute a float16 op in float32.

    Only PyTorch goes on with the wider result. In the other frameworks the next op would have to change too.
    """
    if (
        site.failing.dtype != "float16"
        or not site.failing.backend.repeats_calls
        or site.name not in expressions.MATHEMATICS
    ):
        return
    tensors = list(dict.fromkeys(child for child, _, array in site.arrays() if array.dtype.kind == "f"))
    parts: list[Part | None] = [site.guard(child, "float32") for child in tensors]
    if site.name == "matmul" and any(op.attrs["autocast"] for run in site.runs for op in run.ops):
        # The block names its device by one of the tensors, and the shortest reads best.
        plain = min(filter(expressions.can_repeat, tensors), key=lambda child: len(ast.unparse(child)), default=None)
        if plain is None:
            return
        parts.append(WithoutAutocast(site.script, site.script.statement(site.node), plain))
    yield from offer(f"Compute the {site.name} in float32", *parts)
