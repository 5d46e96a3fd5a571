"""Follow a bad operand back to the op that gave it its value."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from whynan.analysis.birth import Birth, place
from whynan.analysis.graph import role_of, unmoved
from whynan.analysis.numbers import Index, first, limits, scalar, show
from whynan.model.trace import Op, Value
from whynan.ops.spec import Kind
from whynan.ops.vocabulary import LAYERS, MOVES, of_kind

_MAX_HOPS = 12
_HOLDERS = {"data": "an input", "output": "the model's output"}


class _Link(NamedTuple):
    """What to say about an op, if anything, and which operand's element to follow next."""

    sentence: str | None = None
    position: int = 0
    element: Index | None = None  # None ends the search


def follow(birth: Birth, culprit: int) -> tuple[list[str], list[Op]]:
    """Say in two sentences at most how one element of the operand at `culprit` got its value.

    Each op on the way is put to its row of `_RULES`, which gives a sentence, the element to follow next, or both.
    Returns the sentences, and every op that was passed, nearest first.
    """
    sentences: list[str] = []
    passed: list[Op] = []
    value, index = birth.op.inputs[culprit], birth.index_in(culprit)
    while isinstance(value, Value) and value in birth.arrays and index is not None and len(passed) < _MAX_HOPS:
        op, array = value.producer, birth.arrays[value]
        if op is None:
            return sentences or _outside(value, array[index]), passed
        point = Birth(op, value, np.zeros(array.shape, dtype=bool), birth.arrays)
        point.born[index] = True
        if not point.adds_up:
            break
        link = _RULES.get(op.name, _other)(point, place(op, birth.op))
        passed.append(op)
        if link.sentence:
            sentences.append(link.sentence)
        if link.element is None or len(sentences) == 2:
            break
        value, index = op.inputs[link.position], link.element
    return sentences, passed


def _outside(value: Value, element: object) -> list[str]:
    source = value.source
    if source is None or source.role == "constant":
        return []
    holder = _HOLDERS.get(source.role) or (f"`{source.name}`" if source.name else f"a {source.role}")
    return [f"It goes back to a {show(scalar(element))} in {holder}."]


def _follow(point: Birth, position: int, sentence: str | None = None) -> _Link:
    return _Link(sentence, position, point.index_in(position))


def _moved(point: Birth, where: str) -> _Link:
    """Find the operand's element that the op only moved or selected.

    It is sought at the same place in memory, then where broadcasting puts it, and then anywhere, since an element of
    equal value has the same history.
    """
    for position, operand in enumerate(point.op.inputs):
        if not isinstance(operand, Value) or operand not in point.arrays or operand.dtype != point.value.dtype:
            continue
        array = point.arrays[operand]
        equal = array == point.arrays[point.value][point.index]
        in_memory = first(point.born.reshape(array.shape)) if array.size == point.born.size else None
        for index in (in_memory, point.index_in(position), first(equal)) if equal.any() else ():
            if index is not None and equal[index]:
                return _Link(None, position, index)
    return _Link(f"The {point.op.name}{where} put it there." if point.op.name in ("where", "fill") else None)


def _softmax(point: Birth, where: str) -> _Link:
    """Say why a probability is exactly 0 or 1."""
    logits, axis = point.array(0), point.op.attrs.get("axis", -1)
    if logits is None or logits.shape != point.born.shape or not isinstance(axis, int) or point.result not in (0, 1):
        return _Link()
    dtype, index = point.value.dtype, point.index
    logit = float(logits[index])
    row = logits[tuple(slice(None) if i == axis % logits.ndim else at for i, at in enumerate(index))]
    if point.result == 1:
        return _Link(f"The softmax{where} is so sure of that class that {dtype} rounds its probability to 1.")
    if logit == -math.inf:
        return _Link(f"The softmax{where} gives exactly 0 there because that logit is masked with -inf.")
    gap = float(row.max()) - logit
    return _Link(
        f"The softmax{where} underflowed: that logit is {show(gap)} below the row's largest, "
        f"and {dtype} gives 0 past about {_underflow_point(dtype, gap):.0f}."
    )


def _underflow_point(dtype: str, gap: float) -> float:
    """Some kernels flush subnormal numbers to 0, and so get there sooner."""
    gradual = math.log(2) - math.log(float(limits(dtype).smallest_subnormal))
    flushed = -math.log(float(limits(dtype).smallest_normal))
    return flushed if flushed <= gap < gradual - 3 else gradual


def _saturating(point: Birth, where: str) -> _Link:
    argument = point.at(0)
    if not argument or point.result not in (-1, 0, 1):
        return _follow(point, 0) if argument == point.result else _Link()
    verb = "underflowed" if point.result == 0 and point.op.name != "sigmoid" else "saturated"
    return _Link(
        f"The {point.op.name}{where} {verb}: its argument is {show(argument)}, and in {point.value.dtype} "
        f"the result is exactly {show(point.result)}."
    )


def _cast(point: Birth, where: str) -> _Link:
    before = point.at(0)
    if before and point.result == 0:
        return _Link(f"It was {show(before)} until the cast to {point.value.dtype}{where} rounded it to 0.")
    return _follow(point, 0)


def _sum_of_two(point: Birth, where: str) -> _Link:
    """Say if a sum or a difference lost a term or cancelled. Otherwise follow its one computed term."""
    left, right = point.at(0), point.at(1)
    if left is None or right is None:
        return _Link()
    tensors = [i for i in (0, 1) if _is_computed(point.op.inputs[i])]
    if point.result == 0:
        return _sum_is_zero(point, where, left, right, tensors)
    added = right if point.op.name == "add" else -right
    if len(tensors) == 1 and point.result in (left, added) and 0 not in (left, right):
        small = left if point.result == added else added
        return _Link(f"Adding {show(small)}{where} changed nothing in {point.value.dtype}.")
    if abs(point.result) < 1e-3 * min(abs(left), abs(right)):
        return _Link(f"It is the difference of {show(abs(left))} and a nearly equal number{where}.")
    if len(tensors) == 1:
        return _follow(point, tensors[0])
    sign = "+" if point.op.name == "add" else "-"
    second = f"({show(right)})" if right < 0 else show(right)
    return _Link(f"It goes back to {show(left)} {sign} {second}{where}.")


def _sum_is_zero(point: Birth, where: str, left: float, right: float, tensors: list[int]) -> _Link:
    """Either both terms are 0, or one is too small for the dtype, or they cancel. `tensors` are the computed ones."""
    if (left == 0) != (right == 0):
        return _follow(point, int(right == 0), f"The {show(left or right)} added{where} is 0 in {point.value.dtype}.")
    if len(tensors) == 1:
        return _follow(point, tensors[0])
    if left == 0 and point.op.name == "add":
        return _follow(point, 0)
    return _Link(f"Both sides of the difference{where} are {show(abs(left))}.")


def _is_computed(operand: Value | float) -> bool:
    """Whether the operand is more than a constant that was moved or cast."""
    original = unmoved(operand) if isinstance(operand, Value) else None
    return original is not None and role_of(original) != "constant"


def _product(point: Birth, where: str) -> _Link:
    """Follow the factor that is 0, or else the largest computed one."""
    if len(point.elements) < len(point.op.inputs):
        return _Link()
    known = point.elements[:2]
    if point.result == 0:
        if 0 in known:
            return _follow(point, known.index(0))
        return _Link(f"The {point.op.name} of {' and '.join(map(show, known))}{where} underflowed to 0.")
    computed = [i for i in range(len(known)) if _is_computed(point.op.inputs[i])]
    return _follow(point, max(computed, key=lambda i: abs(known[i]))) if computed else _Link()


def _reduction(point: Birth, where: str) -> _Link:
    """Say why a reduction is exactly 0."""
    array = point.array(0)
    if array is None or point.result != 0:
        return _Link()
    count = array.size // max(point.born.size, 1)
    if point.op.name in ("var", "std"):
        return _Link(f"The {count} values that {point.op.name}{where} is taken over are all equal.")
    if point.op.name == "prod":
        return _Link(
            f"The product of {count} values{where} is 0" + ("." if (array == 0).any() else ": it underflowed.")
        )
    if point.op.name == "norm" and (np.abs(array[array != 0]) < 1e-3).any():
        return _Link(f"The {count} values that go into that norm{where} are all 0, or too small to square.")
    if point.op.name == "norm" or (array.dtype.kind != "c" and (array >= 0).all()):
        return _Link(f"The {count} values that go into that {point.op.name}{where} are all 0.")
    return _Link(f"It is the {point.op.name} of {count} values{where}.")


def _clipped(point: Birth, where: str) -> _Link:
    before = point.at(0)
    if before is None or before == point.result:
        return _follow(point, 0)
    return _Link(f"The {point.op.name}{where} made it from {show(before)}.")


def _layer(point: Birth, where: str) -> _Link:
    op, peaks = point.op, point.peaks
    name = f"the {op.name} in `{op.module}`" if op.module else f"the {op.name}"
    if peaks and min(abs(point.result), max(peaks)) > 10:
        return _Link(f"It comes from {name}{where}, whose operands reach {show(max(peaks))}.")
    return _Link(f"It comes from {name}{where}" + (", which nothing keeps in range." if point.result else "."))


def _other(point: Birth, where: str) -> _Link:
    return _Link(f"It comes from {point.op.name}{where}.")


_RULES: dict[str, Callable[[Birth, str], _Link]] = {
    "softmax": _softmax,
    "cast": _cast,
    **dict.fromkeys(of_kind(Kind.SATURATING), _saturating),
    **dict.fromkeys(("add", "sub"), _sum_of_two),
    **dict.fromkeys(of_kind(Kind.PRODUCT), _product),
    **dict.fromkeys(("sum", "mean", "norm", "var", "std", "prod"), _reduction),
    **dict.fromkeys(of_kind(Kind.CLIP), _clipped),
    **dict.fromkeys(LAYERS, _layer),
    **dict.fromkeys((*MOVES, "index", "where", "max", "min"), _moved),
}
