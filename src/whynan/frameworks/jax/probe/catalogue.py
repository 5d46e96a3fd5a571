"""The JAX calls that the probe tries. A row says how to call an op, and nothing about how it behaves."""

from __future__ import annotations

from whynan.kernels.backend import Argument, family, fraction, indices, positive, real

_VECTOR = real("length")
_POSITIVE = positive("length")
_FRACTIONS = fraction("length")
_MATRIX = real("rows", "length")
_IMAGE = real(1, "channels", "height", "width")
_CHANNELS_LAST = real(1, "height", "width", "channels")
_LABELS = indices("rows", below=2)
_KEYS = real(1, "length", 2, "features")
_KEY = "jax.random.key(0)"
_WINDOWS = ["(1, 2, 2, 1), (1, 2, 2, 1), 'VALID'", "(1, 3, 3, 1), (1, 2, 2, 1), 'SAME'"]

KERNELS = [
    # Convolutions and products.
    *family(
        "conv",
        "jax.lax.{op}(x, w, {mode})",
        ["(1, 1), 'VALID'", "(2, 2), 'SAME'"],
        x=_IMAGE,
        w=real(2, "channels", 3, 3),
    ),
    *family("conv", "jax.lax.{op}(x, w1x1, (2, 2), 'VALID')", x=_IMAGE, w1x1=real(2, "channels", 1, 1)),
    *family("conv_transpose", "jax.lax.{op}(x, w, (2, 2), 'SAME')", x=_CHANNELS_LAST, w=real(3, 3, "channels", 1)),
    *family("matmul", "jnp.{op}(x, w)", x=_MATRIX, w=real("length", "features")),
    *family("dense_relu", "jax.nn.relu(x @ w + b)", x=_MATRIX, w=real("length", "features"), b=real("features")),
    *family(
        "dot_product_attention",
        "jax.nn.{op}(q, k, v, {mode})",
        ["", "is_causal=True"],
        q=real(1, "queries", 2, "features"),
        k=_KEYS,
        v=_KEYS,
    ),
    # Pooling.
    *family("max_pool", "jax.lax.reduce_window(x, -np.inf, jax.lax.max, {mode})", _WINDOWS, x=_CHANNELS_LAST),
    *family("min_pool", "jax.lax.reduce_window(x, np.inf, jax.lax.min, {mode})", _WINDOWS[:1], x=_CHANNELS_LAST),
    *family("sum_pool", "jax.lax.reduce_window(x, 0.0, jax.lax.add, {mode})", _WINDOWS[:1], x=_CHANNELS_LAST),
    # Element by element.
    *family(
        "relu relu6 leaky_relu elu selu celu gelu silu mish softplus sigmoid log_sigmoid hard_tanh hard_sigmoid "
        "sparse_plus",
        "jax.nn.{op}(x)",
        x=_VECTOR,
    ),
    *family("tanh exp expm1 sin arctan sinh arcsinh sinc abs sign round", "jnp.{op}(x)", x=_VECTOR),
    *family("log log1p sqrt arccos arctanh", "jnp.{op}(x)", x=_FRACTIONS),
    *family("erf erfc erfinv gammaln digamma entr ndtri", "jax.scipy.special.{op}(x)", x=_FRACTIONS),
    *family("rsqrt", "jax.lax.{op}(x)", x=_POSITIVE),
    *family("clip", "jnp.{op}(x, -1, 1)", x=_VECTOR),
    *family("maximum minimum arctan2 hypot logaddexp", "jnp.{op}(x, z)", x=_VECTOR, z=_VECTOR),
    *family("divide power remainder", "jnp.{op}(x, z)", x=_POSITIVE, z=_POSITIVE),
    # Reductions.
    *family("softmax log_softmax standardize logsumexp", "jax.nn.{op}(x, -1)", x=_MATRIX),
    *family("max min", "jnp.{op}(x, {mode})", ["", "-1"], x=_MATRIX),
    *family("sum prod std median cumsum", "jnp.{op}(x, -1)", x=_MATRIX),
    *family("cummax cumlogsumexp", "jax.lax.{op}(x)", x=_VECTOR),
    *family("segment_max segment_min", "jax.ops.{op}(x, ids, 2)", x=_MATRIX, ids=_LABELS),
    # Only long reductions are handed to a vector library.
    *family("max min", "jnp.{op}(long, {mode})", ["", "0"], long=real("length", 256)),
    # Distances and losses.
    *family("norm", "jnp.linalg.{op}(x - z, {mode}, -1)", ["2", "np.inf"], x=_MATRIX, z=_MATRIX),
    *family(
        "cross_entropy", "-jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1)", x=_MATRIX, labels=_LABELS
    ),
    *family("xlogy rel_entr kl_div", "jax.scipy.special.{op}(x, t)", x=_FRACTIONS, t=_FRACTIONS),
    # Sampling.
    *family("resize", "jax.image.{op}(x, (3, 7), '{mode}')", ["nearest", "bilinear"], x=_MATRIX),
    *family(
        "map_coordinates",
        "jax.scipy.ndimage.{op}(x, [at], order={mode})",
        ["0", "1"],
        x=real(4),
        at=Argument(("length",), 0, 3),
    ),
    *family("interp", "jnp.{op}(at, jnp.arange(4, dtype=x.dtype), x)", x=real(4), at=Argument(("length",), 0, 3)),
    *family(
        "truncated_normal",
        f"jax.random.{{op}}({_KEY}, -x, z, dtype=x.dtype)",
        x=_POSITIVE,
        z=_POSITIVE,
    ),
    # Ops that are documented not to pass a NaN on.
    *family("nansum nanmax", "jnp.{op}(x)", documented="ignores NaN", x=_VECTOR),
    *family("fmax", "jnp.{op}(x, z)", documented="ignores NaN", x=_VECTOR, z=_VECTOR),
    *family("nan_to_num", "jnp.{op}(x)", documented="replaces NaN", x=_VECTOR),
    *family("sort", "jnp.{op}(x)", documented="puts NaN in order, as the largest value", x=_VECTOR),
]
