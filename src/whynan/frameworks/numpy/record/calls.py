"""The operators and calls that are safe to make a second time, and their names in whynan's vocabulary."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from whynan.ops.naming import common_name
from whynan.ops.vocabulary import names

Known = tuple[str, Callable[..., Any]]  # the name of an op, and the function that computes it

OPERATORS: dict[type, Known] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("div", operator.floordiv),
    ast.Mod: ("mod", operator.mod),
    ast.Pow: ("pow", operator.pow),
    ast.MatMult: ("matmul", operator.matmul),
    ast.BitAnd: ("and", operator.and_),
    ast.BitOr: ("or", operator.or_),
    ast.USub: ("neg", operator.neg),
    ast.Invert: ("not", operator.invert),
    ast.Eq: ("compare", operator.eq),
    ast.NotEq: ("compare", operator.ne),
    ast.Lt: ("compare", operator.lt),
    ast.LtE: ("compare", operator.le),
    ast.Gt: ("compare", operator.gt),
    ast.GtE: ("compare", operator.ge),
}

# NumPy's names that the table of ops does not have. Each of these is free of side effects.
_RENAMED = {
    name: op
    for op, spellings in {
        "move": "array asarray copy reshape ravel flatten squeeze expand_dims transpose stack concatenate",
        "fill": "zeros ones full eye arange",
        "matmul": "dot inner outer einsum",
        "cast": "astype",
        "clamp": "clip",
        "nansum": "nansum nanmax nanmin",
        "abs": "absolute",
    }.items()
    for name in spellings.split()
}
REDUCTIONS = names("sum mean var std prod max min norm")
PURE = REDUCTIONS | names("where nan_to_num argmin argmax any all diag") | set(_RENAMED)

# They are looked up by identity, since to hash one of the program's objects could run its code.
_FUNCTIONS: dict[int, Known] = {
    id(function): (_RENAMED.get(name, name), function)
    for name in PURE
    if (function := vars(np).get(name) or vars(np.linalg).get(name))
} | {id(float): ("move", np.float64), id(abs): ("abs", abs), id(len): ("len", len)}


def op_name(spelling: str) -> str:
    """The name of the op that NumPy spells in this way, as a function or in an error's message."""
    spelling = spelling.removeprefix("scalar ")
    return _RENAMED.get(spelling) or common_name(spelling)


def known(function: object) -> Known | None:
    """The op that a function computes, if it is known to have no side effect and to call no Python of the user's."""
    if type(function) is np.ufunc and "O" not in function.types[0]:  # `frompyfunc` makes those that take objects
        return op_name(function.__name__), function
    return _FUNCTIONS.get(id(function))
