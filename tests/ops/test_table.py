"""Each row is held against what PyTorch computes."""

import math

import pytest

from whynan.ops.spec import Kind
from whynan.ops.table import OPS, power

torch = pytest.importorskip("torch")

FUNCTIONS = {
    name: getattr(torch, name, None) or getattr(torch.special, name, None) or getattr(torch.nn.functional, name)
    for name, spec in OPS.items()
    if Kind.ELEMENTWISE in spec.kind and name not in ("cast", "where", "clamp", "mod")
}
BINARY = {
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "hypot",
    "xlogy",
    "xlog1py",
    "zeta",
    "logaddexp",
    "atan2",
    "maximum",
    "minimum",
}
ROWS = [
    *(pytest.param(OPS[name], FUNCTIONS[name], id=name) for name in FUNCTIONS.keys() - BINARY),
    *(
        pytest.param(OPS[name], lambda x, n=name: FUNCTIONS[n](x * 0 + 1, x), id=name)
        for name in ("div", "xlogy", "xlog1py")
    ),
    *(pytest.param(power(e), lambda x, e=e: x**e, id=f"pow {e}") for e in (-1.5, -1, 0.5, 1.5, 2, 3)),
]


@pytest.mark.parametrize(("spec", "function"), sorted(ROWS, key=lambda row: row.id))
def test_the_row_says_where_the_result_and_the_derivative_are_finite(spec, function):
    for argument in (-3.0, -2.5, -1.0, -0.5, 0.0, 0.5, 1.0, 2.5):
        x = torch.tensor(argument, dtype=torch.float64, requires_grad=True)
        result = function(x)
        is_defined = spec.domain.holds(argument) and not spec.is_pole(argument)
        assert math.isfinite(result.item()) == is_defined, argument
        if is_defined:
            assert spec.image.holds(result.item()), argument
            assert math.isfinite(torch.autograd.grad(result, x)[0]) == (argument not in spec.singular), argument
    if spec.overflow:
        limit = torch.tensor(spec.overflow(torch.finfo(torch.float32).max))
        assert function(0.99 * limit).isfinite() and function(1.01 * limit).isinf()


@pytest.mark.parametrize(
    ("name", "words"),
    [("log", "above 0"), ("acosh", "of 1 or more"), ("acos", "from -1 to 1"), ("logit", "between 0 and 1")],
)
def test_the_domain_in_words(name, words):
    assert OPS[name].needs == words
