"""The TensorFlow calls that the probe tries. A row says how to call an op, and nothing about how it behaves."""

from __future__ import annotations

from whynan.kernels.backend import Argument, family, fixed, fraction, indices, positive, real

_VECTOR = real("length")
_POSITIVE = positive("length")
_FRACTIONS = fraction("length")
_MATRIX = real("rows", "length")
_SIGNAL = real(1, "width", "channels")
_IMAGE = real(1, "height", "width", "channels")
_CHANNELS_FIRST = real(1, "channels", "height", "width")
_VOLUME = real(1, 2, "height", "width", "channels")
_CHANNEL = real("channels")
_FILTER = real(3, 3, "channels", 2)
_LABELS = indices("rows", below=2)

KERNELS = [
    # Convolutions and products.
    *family("conv1d", "tf.nn.{op}(x, w, 1, 'VALID')", x=_SIGNAL, w=real(3, "channels", 2)),
    *family("conv2d", "tf.nn.{op}(x, w, {mode})", ["1, 'VALID'", "2, 'SAME'"], x=_IMAGE, w=_FILTER),
    *family("conv2d", "tf.nn.{op}(x, w1x1, 2, 'VALID')", x=_IMAGE, w1x1=real(1, 1, "channels", 2)),
    *family("conv2d", "tf.nn.{op}(x, w, 1, 'VALID', 'NCHW')", x=_CHANNELS_FIRST, w=_FILTER),
    *family("depthwise_conv2d", "tf.nn.{op}(x, w, [1] * 4, 'VALID')", x=_IMAGE, w=real(3, 3, "channels", 1)),
    *family("conv3d", "tf.nn.{op}(x, w, [1] * 5, 'VALID')", x=_VOLUME, w=real(2, 2, 2, "channels", 2)),
    *family("conv2d_transpose", "tf.nn.{op}(x, w, [*x.shape[:3], 2], 1)", x=_IMAGE, w=real(3, 3, 2, "channels")),
    *family("matmul", "tf.{op}(x, w)", x=_MATRIX, w=real("length", "features")),
    *family("einsum", "tf.{op}('ij,kj->ik', x, w)", x=_MATRIX, w=real("features", "length")),
    # In a graph, the optimizer fuses each of these into one kernel.
    *family(
        "conv2d_relu", "tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, w, 1, 'VALID'), b))", x=_IMAGE, w=_FILTER, b=real(2)
    ),
    *family(
        "dense_relu",
        "tf.nn.relu(tf.nn.bias_add(x @ w, b))",
        x=_MATRIX,
        w=real("length", "features"),
        b=real("features"),
    ),
    *family(
        "attention",
        "tf.nn.softmax(tf.matmul(q, k, transpose_b=True)) @ v",
        q=real(2, "queries", "features"),
        k=real(2, "length", "features"),
        v=real(2, "length", "features"),
    ),
    # Pooling.
    *family("max_pool1d avg_pool1d", "tf.nn.{op}(x, 2, 2, 'VALID')", x=_SIGNAL),
    *family("max_pool2d avg_pool2d", "tf.nn.{op}(x, {mode})", ["2, 2, 'VALID'", "3, 2, 'SAME'"], x=_IMAGE),
    *family("max_pool2d avg_pool2d", "tf.nn.{op}(x, 2, 2, 'VALID', 'NCHW')", x=_CHANNELS_FIRST),
    *family("max_pool3d avg_pool3d", "tf.nn.{op}(x, 2, 2, 'VALID')", x=_VOLUME),
    *family("max_pool_with_argmax", "tf.nn.{op}(x, 2, 2, 'VALID')[0]", x=_IMAGE),
    *family("fractional_max_pool fractional_avg_pool", "tf.nn.{op}(x, [1, 1.5, 1.5, 1], seed=1)[0]", x=_IMAGE),
    *family("dilation2d", "tf.nn.{op}(x, w, [1] * 4, 'VALID', 'NHWC', [1] * 4)", x=_IMAGE, w=real(2, 2, "channels")),
    # Normalisation.
    *family("softmax log_softmax l2_normalize", "tf.nn.{op}(x, -1)", x=_MATRIX),
    *family("fused_batch_norm", "tf.compat.v1.nn.{op}(x, w, b)[0]", x=_IMAGE, w=_CHANNEL, b=_CHANNEL),
    *family(
        "batch_normalization",
        "tf.nn.{op}(x, mean, var, None, None, 1e-3)",
        x=_MATRIX,
        mean=_VECTOR,
        var=_POSITIVE,
    ),
    *family("moments", "tf.nn.{op}(x, [1])[1]", x=_MATRIX),
    *family("local_response_normalization", "tf.nn.{op}(x, 1)", x=real(1, 2, "rows", "channels")),
    *family("clip_by_norm", "tf.{op}(x, 1.0)", x=_VECTOR),
    *family("clip_by_global_norm", "tf.{op}([x], 1.0)[0][0]", x=_VECTOR),
    # Element by element.
    *family("relu relu6 leaky_relu elu selu gelu silu softplus softsign", "tf.nn.{op}(x)", x=_VECTOR),
    *family(
        "sigmoid log_sigmoid tanh exp expm1 sin cos tan atan sinh cosh asinh erf erfc abs sign floor ceil round square "
        "bessel_i0e",
        "tf.math.{op}(x)",
        x=_VECTOR,
    ),
    *family(
        "log log1p sqrt rsqrt reciprocal lgamma digamma asin acos atanh erfinv ndtri",
        "tf.math.{op}(x)",
        x=_FRACTIONS,
    ),
    *family("clip_by_value", "tf.{op}(x, -1, 1)", x=_VECTOR),
    *family("maximum minimum multiply atan2 squared_difference", "tf.math.{op}(x, z)", x=_VECTOR, z=_VECTOR),
    *family(
        "divide divide_no_nan pow floormod xlogy xdivy",
        "tf.math.{op}(x, z)",
        x=_POSITIVE,
        z=_POSITIVE,
    ),
    *family("fake_quant_with_min_max_args", "tf.quantization.{op}(x)", x=_VECTOR),
    # Reductions.
    *family("reduce_max reduce_min", "tf.math.{op}(x, {mode})", ["", "-1", "0"], x=_MATRIX),
    *family(
        "reduce_sum reduce_mean reduce_prod reduce_std reduce_logsumexp reduce_euclidean_norm cumsum cumprod "
        "cumulative_logsumexp",
        "tf.math.{op}(x, -1)",
        x=_MATRIX,
    ),
    *family("norm", "tf.{op}(x, {mode}, axis=-1)", ["1", "2", "np.inf"], x=_MATRIX),
    *family("segment_max segment_min segment_mean", "tf.math.{op}(x, tf.range(len(x)) // 2)", x=_MATRIX),
    *family(
        "unsorted_segment_max unsorted_segment_min unsorted_segment_sum",
        "tf.math.{op}(x, ids, 2)",
        x=_MATRIX,
        ids=_LABELS,
    ),
    *family(
        "tensor_scatter_nd_max tensor_scatter_nd_min",
        "tf.{op}(x, ids, z)",
        x=real(2, "length"),
        ids=indices("rows", 1, below=2),
        z=_MATRIX,
    ),
    # Losses.
    *family(
        "softmax_cross_entropy_with_logits sigmoid_cross_entropy_with_logits log_poisson_loss",
        "tf.nn.{op}(t, x)",
        x=_MATRIX,
        t=fraction("rows", "length"),
    ),
    *family("weighted_cross_entropy_with_logits", "tf.nn.{op}(t, x, 2.0)", x=_VECTOR, t=_FRACTIONS),
    *family("sparse_softmax_cross_entropy_with_logits", "tf.nn.{op}(labels, x)", x=_MATRIX, labels=_LABELS),
    *family("l2_loss", "tf.nn.{op}(x)", x=_VECTOR),
    # Sampling.
    *family("resize", "tf.image.{op}(x, (3, 7), '{mode}')", ["nearest", "bilinear", "bicubic", "area"], x=_IMAGE),
    *family(
        "crop_and_resize",
        "tf.image.{op}(x, boxes, [0] * len(boxes), (2, 2))",
        x=real(1, 4, 4, "channels"),
        boxes=Argument(("rows", 4), 0.1, 0.9),
    ),
    *family("stateless_dropout", "tf.nn.experimental.{op}(x, 0.5, [1, 2])", x=_MATRIX),
    *family("stateless_normal", "tf.random.{op}(x.shape, [1, 2], x, std, x.dtype)", x=_VECTOR, std=_POSITIVE),
    *family("stateless_gamma", "tf.random.{op}(x.shape, [1, 2], x, dtype=x.dtype)", x=fixed("length")),
    # Ops that are documented not to pass a NaN on.
    *family("nansum nanmean", "tf.experimental.numpy.{op}(x)", documented="ignores NaN", x=_VECTOR),
    *family("sort", "tf.{op}(x)", documented="only reorders its input", x=_VECTOR),
    *family("top_k", "tf.math.{op}(x, 2).values", documented="only reorders its input, and keeps a part", x=_VECTOR),
]
