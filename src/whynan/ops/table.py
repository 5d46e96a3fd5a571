"""One row for each operation. An adapter gives an op one of these names where one fits."""

from __future__ import annotations

import math

from whynan.ops.spec import NON_NEGATIVE, SIGNED_UNIT, UNIT, Interval, Kind, OpSpec

_EACH = Kind.ELEMENTWISE
_ARITHMETIC = _EACH | Kind.ARITHMETIC
_LOG = _EACH | Kind.LOGARITHM
_EXP = _ARITHMETIC | Kind.EXPONENTIAL
_PRODUCT = _ARITHMETIC | Kind.PRODUCT
_CLIP = _EACH | Kind.SELECTION | Kind.CLIP
_EXTREME = Kind.REDUCTION | Kind.SELECTION | Kind.KEEPS_SIGN

_ROWS = (
    OpSpec("move", Kind.MOVE | Kind.KEEPS_SIGN),
    OpSpec("fill", Kind.MOVE | Kind.KEEPS_SIGN),  # a tensor from a number
    OpSpec("empty", Kind.MOVE | Kind.KEEPS_SIGN),  # a tensor from unwritten memory
    OpSpec("cast", _ARITHMETIC | Kind.KEEPS_SIGN),
    OpSpec("index", Kind.SELECTION | Kind.KEEPS_SIGN),
    OpSpec("where", _EACH | Kind.SELECTION),  # (condition, then, otherwise)
    OpSpec("nan_to_num", _EACH | Kind.SELECTION),
    OpSpec("clamp", _CLIP),
    OpSpec("maximum", _CLIP | Kind.KEEPS_SIGN),
    OpSpec("minimum", _CLIP),
    OpSpec("relu", _CLIP, image=NON_NEGATIVE),
    # Arithmetic. A fused op lists its other operands after the usual two.
    OpSpec("add", _ARITHMETIC | Kind.KEEPS_SIGN),
    OpSpec("sub", _ARITHMETIC, synonyms=("subtract",)),
    OpSpec("mul", _PRODUCT | Kind.KEEPS_SIGN, synonyms=("multiply",)),
    OpSpec(
        "div",
        _PRODUCT | Kind.DIVISION | Kind.KEEPS_SIGN,
        operand=1,
        poles=(0,),
        stable=("softmax", "sigmoid"),
        synonyms=("divide", "true_divide", "truediv", "realdiv", "rdiv", "itruediv"),
    ),
    OpSpec("mod", _EACH | Kind.DIVISION, operand=1, poles=(0,)),
    OpSpec("reciprocal", _ARITHMETIC | Kind.DIVISION, poles=(0,)),
    OpSpec("neg", _EACH | Kind.PRODUCT),
    OpSpec("abs", _EACH | Kind.PRODUCT, image=NON_NEGATIVE),
    OpSpec("square", _PRODUCT, overflow=math.sqrt, image=NON_NEGATIVE),
    OpSpec("pow", _PRODUCT, synonyms=("power", "float_power")),  # `power` has its domain, which the exponent decides
    OpSpec("sqrt", _EACH | Kind.PRODUCT, domain=NON_NEGATIVE, singular=(0,), image=NON_NEGATIVE),
    OpSpec("rsqrt", _EACH | Kind.DIVISION, domain=NON_NEGATIVE, poles=(0,), image=NON_NEGATIVE),
    OpSpec("hypot", _ARITHMETIC | Kind.LENGTH, image=NON_NEGATIVE),
    # Logarithms and exponentials.
    OpSpec(
        "log",
        _LOG,
        domain=NON_NEGATIVE,
        poles=(0,),
        stable=("log_softmax", "log_sigmoid", "softplus", "logsumexp", "logcumsumexp", "sum_of_logs"),
    ),
    OpSpec("log2", _LOG, domain=NON_NEGATIVE, poles=(0,)),
    OpSpec("log10", _LOG, domain=NON_NEGATIVE, poles=(0,)),
    OpSpec("log1p", _LOG, domain=Interval(low=-1), poles=(-1,), stable=("softplus",)),
    OpSpec("xlogy", _LOG, operand=1, domain=NON_NEGATIVE, poles=(0,)),
    OpSpec("xlog1py", _LOG, operand=1, domain=Interval(low=-1), poles=(-1,)),
    OpSpec("entr", _EACH, domain=NON_NEGATIVE, singular=(0,)),
    OpSpec("logit", _LOG, domain=UNIT, poles=(0, 1)),
    OpSpec("logaddexp", _EACH),
    OpSpec("exp", _EXP | Kind.SATURATING, overflow=math.log, image=NON_NEGATIVE),
    OpSpec("exp2", _EXP, overflow=math.log2, image=NON_NEGATIVE),
    OpSpec("expm1", _EXP, overflow=math.log, image=Interval(low=-1)),
    OpSpec("sigmoid", _EACH | Kind.SATURATING, image=UNIT, synonyms=("expit",)),
    OpSpec("softplus", _EACH | Kind.SATURATING, image=NON_NEGATIVE),
    # Angles and special functions.
    OpSpec("sin", _EACH, image=SIGNED_UNIT),
    OpSpec("cos", _EACH, image=SIGNED_UNIT),
    OpSpec("tan", _EACH),
    OpSpec("asin", _EACH, domain=SIGNED_UNIT, singular=(-1, 1), image=Interval(-math.pi / 2, math.pi / 2)),
    OpSpec("acos", _EACH, domain=SIGNED_UNIT, singular=(-1, 1), image=Interval(0, math.pi)),
    OpSpec("atan2", _EACH, image=Interval(-math.pi, math.pi)),
    OpSpec("sinh", _EXP, overflow=math.log),
    OpSpec("cosh", _EXP, overflow=math.log, image=Interval(low=1)),
    OpSpec("tanh", _EACH | Kind.SATURATING, image=SIGNED_UNIT),
    OpSpec("acosh", _EACH, domain=Interval(low=1), singular=(1,), image=NON_NEGATIVE),
    OpSpec("atanh", _LOG, domain=SIGNED_UNIT, poles=(-1, 1)),
    OpSpec("erfinv", _EACH, domain=SIGNED_UNIT, poles=(-1, 1)),
    OpSpec("ndtri", _EACH, domain=UNIT, poles=(0, 1)),
    OpSpec("zeta", _EACH, domain=Interval(low=1), poles=(1,)),
    OpSpec("lgamma", _EACH, poles=(0,), poles_repeat=True),
    OpSpec("digamma", _EACH, poles=(0,), poles_repeat=True),
    # Reductions.
    OpSpec("sum", Kind.REDUCTION | Kind.KEEPS_SIGN),
    OpSpec("nansum", Kind.REDUCTION | Kind.SELECTION),
    OpSpec("prod", Kind.REDUCTION | Kind.KEEPS_SIGN),
    OpSpec("mean", Kind.REDUCTION | Kind.KEEPS_SIGN),
    OpSpec("max", _EXTREME, synonyms=("amax",)),
    OpSpec("min", _EXTREME, synonyms=("amin",)),
    OpSpec("var", Kind.REDUCTION, image=NON_NEGATIVE, synonyms=("variance",)),
    OpSpec(
        "std",
        Kind.REDUCTION | Kind.LENGTH,
        degenerate="the values are all equal, and the gradient of their deviation divides by it.",
        image=NON_NEGATIVE,
    ),
    OpSpec(
        "norm",
        Kind.REDUCTION | Kind.LENGTH,
        degenerate="the norm is 0, and its gradient divides by it.",
        image=NON_NEGATIVE,
        synonyms=("vector_norm", "euclidean_norm"),
    ),
    OpSpec("nll_loss", Kind.REDUCTION),  # (log-probabilities, labels); it divides by the labels that are not ignored
    OpSpec("logsumexp", Kind.REDUCTION | Kind.SOFTMAX),
    OpSpec("softmax", Kind.SOFTMAX, image=UNIT),
    OpSpec("log_softmax", Kind.SOFTMAX, image=Interval(high=0)),
    # Layers and matrices.
    OpSpec("matmul", Kind.LAYER, synonyms=("bmm", "mm", "dot")),
    OpSpec("conv", Kind.LAYER),
    OpSpec("attention"),
    OpSpec("batch_norm", Kind.NORMALIZATION),
    OpSpec("layer_norm", Kind.NORMALIZATION),
    OpSpec("group_norm", Kind.NORMALIZATION),
    OpSpec("weight_norm", Kind.NORMALIZATION),
    OpSpec("ctc_loss"),
    OpSpec("logdet", Kind.NEEDS_FULL_RANK, synonyms=("slogdet",)),
    OpSpec("cholesky", Kind.NEEDS_FULL_RANK),
    OpSpec("inverse", Kind.NEEDS_FULL_RANK, synonyms=("inv",)),
    OpSpec(
        "eigh",
        Kind.NEEDS_DISTINCT_VALUES,
        degenerate="the gradient of the eigenvectors divides by the gaps between eigenvalues, and two of them are "
        "equal.",
        synonyms=("eigvalsh",),
    ),
    OpSpec(
        "svd",
        Kind.NEEDS_DISTINCT_VALUES,
        degenerate="the gradient divides by the singular values and by the gaps between them, and one of those is 0.",
    ),
    OpSpec("optimizer_update"),  # a whole update in one kernel
)
OPS = {row.name: row for row in _ROWS}
SYNONYMS = {synonym: row.name for row in _ROWS for synonym in row.synonyms}


def spec_of(name: str) -> OpSpec:
    """Of a name that has no row, nothing is known."""
    return OPS.get(name) or OpSpec(name)


def power(exponent: float) -> OpSpec:
    """The row of `pow`, as a function of its base alone."""
    is_fractional = bool(exponent % 1)
    return OpSpec(
        "pow",
        _PRODUCT | Kind.DIVISION if exponent < 0 else _PRODUCT,
        domain=NON_NEGATIVE if is_fractional else Interval(),
        poles=(0,) if exponent < 0 else (),
        singular=(0,) if 0 < exponent < 1 else (),
        overflow=(lambda largest: largest ** (1 / exponent)) if exponent > 1 else None,
        image=NON_NEGATIVE if is_fractional or exponent % 2 == 0 else Interval(),
    )
