"""JAX's primitives in the common vocabulary, and running one of them alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from whynan import source
from whynan.frameworks.jax import compat
from whynan.model.trace import Value

_MOVES = (
    "broadcast_in_dim reshape squeeze transpose rev slice concatenate split stack unstack tile pad "
    "dynamic_update_slice scatter stop_gradient optimization_barrier"
)
_NAMES = dict.fromkeys(_MOVES.split(), "move") | {
    "add_any": "add",
    "conv_general_dilated": "conv",
    "convert_element_type": "cast",
    "dot_general": "matmul",
    "dynamic_slice": "index",
    "erf_inv": "erfinv",
    "gather": "index",
    "iota": "fill",
    "logistic": "sigmoid",
    "max": "maximum",
    "min": "minimum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_prod": "prod",
    "reduce_sum": "sum",
    "reduce_window_max": "max",
    "reduce_window_min": "min",
    "rem": "mod",
    "top_k": "index",
    "triangular_solve": "inverse",
    "custom_linear_solve": "inverse",
}
_POWERS = {2: "square", -1: "reciprocal"}
_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "dtype", "out_dtype")

# Their first operand comes out unchanged, as far as one device can tell.
IDENTITIES = frozenset(
    {"copy", "device_put", "layout_constraint", "name", "pvary", "reshard", "sharding_constraint", "stage"}
)
WITH_EFFECTS = ("debug_callback", "debug_print", "io_callback")
VARIANCES = ("_var", "_nanvar")  # the names of their jitted functions
# The parameter that holds the body of each kind of plain call.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def describe(eqn: Any, operands: list[Value | float]) -> tuple[str, list[Value | float], dict[str, Any]]:
    """An equation's common name, its operands in mathematical order, and its attributes."""
    name, params = eqn.primitive.name, eqn.params
    if name == "select_n" and len(operands) == 3:
        return "where", [operands[0], operands[2], operands[1]], {}
    if name == "clamp":
        return "clamp", [operands[1], operands[0], operands[2]], {}
    if name == "integer_pow":
        power = params["y"]
        return (_POWERS[power], operands, {}) if power in _POWERS else ("pow", [*operands, float(power)], {})
    attrs: dict[str, Any] = {}
    if name.startswith("reduce_") and "axes" in params:
        axes = tuple(int(axis) for axis in params["axes"])
        attrs["axis"] = axes[0] if len(axes) == 1 else axes
    if name == "gather" and params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        attrs["extent"] = tuple(eqn.invars[0].aval.shape[axis] for axis in params["dimension_numbers"].start_index_map)
    return _NAMES.get(name, name), operands, attrs


def only_reports(eqn: Any) -> bool:
    """Whether it prints or logs, and gives nothing back. A replay leaves it out."""
    return eqn.primitive.name in WITH_EFFECTS and not eqn.outvars


def calls_to_python(equations: Sequence[Any]) -> Iterator[str]:
    """The names of the primitives, at any depth, that would run the program's Python: callbacks, and its own."""
    for eqn in equations:
        name, code = eqn.primitive.name, getattr(eqn.primitive.impl, "__code__", None)
        if name.endswith(("_callback", "debug_print")) or (code and source.is_user_file(code.co_filename)):
            yield name
        for jaxpr in compat.nested(eqn):
            yield from calls_to_python(jaxpr.eqns)


def has_pure_callback(program: Any) -> bool:
    """Whether it runs Python that a failed step may run again, and a run that goes on may not."""
    return any(name not in WITH_EFFECTS for name in calls_to_python(program.jaxpr.eqns))


def execute(eqn: Any, operands: Sequence[Any], precise: bool) -> list[Any]:
    """Run one equation. With `precise`, it runs in float64 if it can, and its results are widened if not."""
    if precise:
        # Bit tricks and nested programs insist on their own dtypes.
        if eqn.primitive.name != "bitcast_convert_type" and not compat.nested(eqn):
            params = {key: _wide(value) if key in _DTYPE_PARAMS else value for key, value in eqn.params.items()}
            with jax.enable_x64(True):
                return _bind(eqn, [widen(operand) for operand in operands], params)
        narrow = [_as(operand, var.aval.dtype) for operand, var in zip(operands, eqn.invars, strict=True)]
        return [widen(output) for output in _bind(eqn, narrow, eqn.params)]
    return _bind(eqn, operands, eqn.params)


def widen(array: Any) -> Any:
    return _as(array, _wide(array.dtype))


def _wide(dtype: Any) -> Any:
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)


def _as(array: Any, dtype: Any) -> Any:
    return array if array.dtype == dtype else np.asarray(array).astype(dtype)


def _bind(eqn: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    bind = compat.binder(eqn.primitive, params)
    try:
        outputs = bind(*operands)
    except NotImplementedError:  # some primitives can only be compiled
        outputs = jax.jit(bind)(*operands)
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def where_leading(operands: Sequence[Any], precise: bool) -> list[Any]:
    """`where`, with a condition that covers the leading axes."""
    condition, then, otherwise = operands
    condition = condition.reshape(condition.shape + (1,) * (then.ndim - condition.ndim))
    with jax.enable_x64(precise or jax.config.jax_enable_x64):
        return [jnp.where(condition, then, otherwise)]
