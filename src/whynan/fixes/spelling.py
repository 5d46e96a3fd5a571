"""How each remedy is written in each framework. Advice and patches share this table.

A form names modules in full, and `_0`, `_1` stand for operands. A patch respells both in the user's own words.
"""

from __future__ import annotations

import math
import re

from whynan.model.framework import FRAMEWORKS, JAX, KERAS, NUMPY

_ARRAY_FORMS = {
    "at_least": "XP.maximum(_0, {low})",
    "at_most": "XP.minimum(_0, {high})",
    "between": "XP.clip(_0, {low}, {high})",
    "one_unless_positive": "XP.where(_0 > 0, _0, 1.0)",
    "one_if_zero": "XP.where(_0 == 0, 1, _0)",
    "zero_nans": "XP.nan_to_num(_0)",
    "zero_non_finite": "XP.nan_to_num(_0, posinf=0.0, neginf=0.0)",
    "safe_norm": "XP.sqrt(XP.sum(XP.square(_0){options}) + {eps})",
    "safe_std": "XP.sqrt(XP.var(_0{options}) + {eps})",
    "sum_of_logs": "XP.sum(XP.log(_0){options})",
    "safe_hypot": "XP.sqrt(_0**2 + _1**2 + {eps})",
    "safe_mean": "XP.sum(_0) / max(_0.size, 1)",
    "safe_mean_over": "XP.sum(_0{options}) / max(_0.shape[{axis}], 1)",
    "jitter": "_0 + {eps} * XP.eye(_0.shape[-1])",
    "spread_diagonal": "_0 + XP.diag(XP.linspace(0.0, {eps}, _0.shape[-1]))",
    "float32": "_0.astype(XP.float32)",
    "variance": "XP.var(_0{options})",
    "nan_where_missing": "XP.where(XP.isnan(_1), _1, _0)",
    "or_prediction": "XP.where(XP.isfinite(_0), _0, _1)",
}


def _on(module: str, **own: str) -> dict[str, str]:
    return {name: form.replace("XP", module) for name, form in _ARRAY_FORMS.items()} | own


_FORMS: dict[str, dict[str, str]] = {
    "torch": {
        "at_least": "_0.clamp_min({low})",
        "at_most": "_0.clamp_max({high})",
        "between": "_0.clamp({low}, {high})",
        "one_unless_positive": "torch.where(_0 > 0, _0, 1.0)",
        "one_if_zero": "torch.where(_0 == 0, 1, _0)",
        "zero_nans": "_0.nan_to_num()",
        "zero_non_finite": "_0.nan_to_num(posinf=0.0, neginf=0.0)",
        "safe_norm": "(_0.square().sum({bare_options}) + {eps}).sqrt()",
        "safe_std": "(_0.var({bare_options}) + {eps}).sqrt()",
        "sum_of_logs": "_0.log().sum({bare_options})",
        "safe_hypot": "(_0**2 + _1**2 + {eps}).sqrt()",
        "safe_mean": "_0.sum() / max(_0.numel(), 1)",
        "safe_mean_over": "_0.sum({bare_options}) / max(_0.shape[{axis}], 1)",
        "jitter": "_0 + {eps} * torch.eye(_0.shape[-1], device=_0.device)",
        "spread_diagonal": "_0 + torch.linspace(0, {eps}, _0.shape[-1], device=_0.device).diag()",
        "float32": "_0.float()",
        "how_to_widen": "`x.float()`, with autocast turned off",
        "log_softmax": "torch.log_softmax(_0, dim={axis})",
        "softmax": "torch.softmax(_0, dim={axis})",
        "log_sigmoid": "torch.nn.functional.logsigmoid(_0)",
        "sigmoid": "torch.sigmoid(_0)",
        "softplus": "torch.nn.functional.softplus(_0)",
        "logsumexp": "torch.logsumexp(_0{options})",
        "logcumsumexp": "torch.logcumsumexp(_0{options})",
        "logsumexp_of_all": "torch.logsumexp(_0.flatten(), dim=0)",
        "std_of_one": "_0.std({bare_options}) if len(_0) > 1 else _0.sum({bare_options}) * 0",
        "var_of_one": "_0.var({bare_options}) if len(_0) > 1 else _0.sum({bare_options}) * 0",
        "xlogy": "torch.xlogy(_0, _1)",
        "variance": "_0.var({bare_options}{comma}correction=0)",
        "nan_where_missing": "torch.where(_1.isnan(), _1, _0)",
        "or_prediction": "torch.where(_0.isfinite(), _0, _1.detach())",
        "zero_if_empty": "_0 if _1.numel() else _1.sum()",
        "zero_if_ignored": "torch.where((_1 != {ignored}).any(), _0, 0.0)",
        "unmask_full_rows": "_0 & ~_0.all(dim=-1, keepdim=True)",
        "clip_gradients": "torch.nn.utils.clip_grad_norm_(model.parameters(), {norm})",
    },
    "libtorch": {
        "at_least": "_0.clamp_min({low})",
        "at_most": "_0.clamp_max({high})",
        "between": "_0.clamp({low}, {high})",
        "zero_nans": "torch::nan_to_num(_0)",
        "safe_norm": "(_0.square().sum() + {eps}).sqrt()",
        "safe_mean": "_0.sum() / std::max<int64_t>(_0.numel(), 1)",
        "float32": "_0.to(torch::kFloat32)",
        "log_softmax": "torch::log_softmax(_0, {axis})",
        "log_sigmoid": "torch::log_sigmoid(_0)",
        "softplus": "torch::softplus(_0)",
        "logsumexp": "torch::logsumexp(_0, -1)",
        "clip_gradients": "torch::nn::utils::clip_grad_norm_(model->parameters(), {norm})",
    },
    "tensorflow": {
        "at_least": "tensorflow.maximum(_0, {low})",
        "at_most": "tensorflow.minimum(_0, {high})",
        "between": "tensorflow.clip_by_value(_0, {low}, {high})",
        "one_unless_positive": "tensorflow.where(_0 > 0, _0, tensorflow.ones_like(_0))",
        "one_if_zero": "tensorflow.where(tensorflow.equal(_0, 0), tensorflow.ones_like(_0), _0)",
        "zero_nans": "tensorflow.where(tensorflow.math.is_nan(_0), tensorflow.zeros_like(_0), _0)",
        "zero_non_finite": "tensorflow.where(tensorflow.math.is_finite(_0), _0, tensorflow.zeros_like(_0))",
        "safe_norm": "tensorflow.sqrt(tensorflow.reduce_sum(tensorflow.square(_0){options}) + {eps})",
        "safe_std": "tensorflow.sqrt(tensorflow.math.reduce_variance(_0{options}) + {eps})",
        "safe_mean": (
            "tensorflow.math.divide_no_nan(tensorflow.reduce_sum(_0), tensorflow.cast(tensorflow.size(_0), _0.dtype))"
        ),
        "safe_mean_over": (
            "tensorflow.math.divide_no_nan(tensorflow.reduce_sum(_0{options}), "
            "tensorflow.cast(tensorflow.shape(_0)[{axis}], _0.dtype))"
        ),
        "jitter": "_0 + {eps} * tensorflow.eye(_0.shape[-1], dtype=_0.dtype)",
        "spread_diagonal": "_0 + tensorflow.linalg.diag(tensorflow.linspace(0.0, {eps}, _0.shape[-1]))",
        "float32": "tensorflow.cast(_0, tensorflow.float32)",
        "log_softmax": "tensorflow.nn.log_softmax(_0, axis={axis})",
        "softmax": "tensorflow.nn.softmax(_0, axis={axis})",
        "log_sigmoid": "tensorflow.math.log_sigmoid(_0)",
        "sigmoid": "tensorflow.sigmoid(_0)",
        "softplus": "tensorflow.nn.softplus(_0)",
        "logsumexp": "tensorflow.reduce_logsumexp(_0{options})",
        "logcumsumexp": "tensorflow.math.cumulative_logsumexp(_0{options})",
        "sum_of_logs": "tensorflow.reduce_sum(tensorflow.math.log(_0){options})",
        "xlogy": "tensorflow.math.xlogy(_0, _1)",
        "variance": "tensorflow.math.reduce_variance(_0{options})",
        "nan_where_missing": "tensorflow.where(tensorflow.math.is_nan(_1), _1, _0)",
        "or_prediction": "tensorflow.where(tensorflow.math.is_finite(_0), _0, _1)",
        "zero_if_empty": "tensorflow.where(tensorflow.size(_1) > 0, _0, 0.0)",
        "clip_gradients": "tensorflow.clip_by_global_norm(gradients, {norm})",
    },
    "keras": _on(
        KERAS.namespace,
        safe_mean="keras.ops.sum(_0) / keras.ops.cast(keras.ops.maximum(keras.ops.size(_0), 1), _0.dtype)",
        float32='keras.ops.cast(_0, "float32")',
        how_to_widen='give the layer `dtype="float32"`',
        log_softmax="keras.ops.log_softmax(_0, axis={axis})",
        softmax="keras.ops.softmax(_0, axis={axis})",
        log_sigmoid="keras.ops.log_sigmoid(_0)",
        sigmoid="keras.ops.sigmoid(_0)",
        softplus="keras.ops.softplus(_0)",
        logsumexp="keras.ops.logsumexp(_0{options})",
        clip_gradients="global_clipnorm={norm}",
    ),
    "jax": _on(
        JAX.namespace,
        log_softmax="jax.nn.log_softmax(_0, axis={axis})",
        softmax="jax.nn.softmax(_0, axis={axis})",
        log_sigmoid="jax.nn.log_sigmoid(_0)",
        sigmoid="jax.nn.sigmoid(_0)",
        softplus="jax.nn.softplus(_0)",
        logsumexp="jax.nn.logsumexp(_0{options})",
        logcumsumexp="jax.lax.cumlogsumexp(_0{options})",
        xlogy="jax.scipy.special.xlogy(_0, _1)",
        clip_gradients="optax.clip_by_global_norm({norm})",
    ),
    "numpy": _on(
        NUMPY.namespace,
        log_softmax="_0 - numpy.logaddexp.reduce(_0, axis={axis}, keepdims=True)",
        softmax="numpy.exp(_0 - numpy.logaddexp.reduce(_0, axis={axis}, keepdims=True))",
        log_sigmoid="-numpy.logaddexp(0, -_0)",
        softplus="numpy.logaddexp(0, _0)",
        logsumexp="numpy.logaddexp.reduce(_0{options})",
        logcumsumexp="numpy.logaddexp.accumulate(_0{options})",
        logsumexp_of_all="numpy.logaddexp.reduce(_0, axis=None)",
        clip_gradients="gradient *= min(1, {norm} / numpy.linalg.norm(gradient))",
    ),
}
_EVERYWHERE = {"plus": "_0 + {eps}"}

USUAL_ALIASES = {"torch.nn.functional": "F", "tensorflow": "tf", "jax.numpy": "jnp", "numpy": "np"}


def form(framework: str, name: str, **settings: object) -> str | None:
    """None where the framework has no such form. `options` are a call's further arguments, each after a comma."""
    text = _FORMS.get(framework, {}).get(name) or _EVERYWHERE.get(name)
    options = str(settings.pop("options", ""))
    words = {key: literal(value) if isinstance(value, float) else value for key, value in settings.items()}
    return text and text.format(
        comma=", " * bool(options), options=options, bare_options=options.removeprefix(", "), **words
    )


def epsilon_keyword(library: str | None) -> str:
    return FRAMEWORKS[library].epsilon if library in FRAMEWORKS else "eps"


def example(framework: str | None, name: str, operand: str = "x", **settings: object) -> str:
    """A form as people usually write it, in backticks."""
    text = form(framework if framework in _FORMS else "numpy", name, **settings) or name
    for module, alias in USUAL_ALIASES.items():
        text = re.sub(rf"(?<![\w.]){re.escape(module)}\b", alias, text)
    return "`" + re.sub(r"\b_0\b", lambda _: operand, text) + "`"


def literal(number: float) -> str:
    """As a person would type it: 1e-6, -1e9, 80.0."""
    if number and math.isfinite(number) and not 1e-2 <= abs(number) < 1e3:
        digits, exponent = f"{number:.6e}".split("e")
        return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
    return repr(float(f"{number:.9g}"))
