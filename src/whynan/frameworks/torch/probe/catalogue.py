"""The PyTorch calls that the probe tries. A row says how to call an op, and nothing about how it behaves."""

from __future__ import annotations

from whynan.kernels.backend import Argument, family, fixed, fraction, indices, positive, real

_VECTOR = real("length")
_MATRIX = real("rows", "length")
_SIGNAL = real(1, "channels", "width")
_IMAGE = real(1, "channels", "height", "width")
_VOLUME = real(1, "channels", 2, "height", "width")
_CHANNEL = real("channels")
_LABELS = indices("rows", below=2)
_EACH = ("reduction='none'",)
_QUERIES = real(1, 2, "queries", "features")
_KEYS = real(1, 2, "length", "features")
_SDPA = "scaled_dot_product_attention"

KERNELS = [
    # Convolutions and matrix products.
    *family("conv1d", "F.{op}(x, w, b)", x=_SIGNAL, w=real(2, "channels", 3), b=real(2)),
    *family(
        "conv2d",
        "F.{op}(x, w, b, {mode})",
        ["", "stride=2", "padding=2, dilation=2"],
        x=_IMAGE,
        w=real(2, "channels", 3, 3),
        b=real(2),
    ),
    *family("conv2d", "F.{op}(x, w1x1, stride=2)", x=_IMAGE, w1x1=real(2, "channels", 1, 1)),
    *family("conv2d", "F.{op}(x, w, groups=x.shape[1])", x=_IMAGE, w=real("channels", 1, 3, 3)),
    *family("conv3d", "F.{op}(x, w)", x=_VOLUME, w=real(2, "channels", 2, 2, 2)),
    *family("conv_transpose1d", "F.{op}(x, w, stride=2)", x=_SIGNAL, w=real("channels", 2, 3)),
    *family("conv_transpose2d", "F.{op}(x, w, stride=2)", x=_IMAGE, w=real("channels", 1, 3, 3)),
    *family("linear", "F.{op}(x, w, b)", x=_MATRIX, w=real("features", "length"), b=real("features")),
    *family("matmul", "torch.{op}(x, w)", x=real(2, "rows", "length"), w=real(2, "length", "features")),
    *family("mv", "torch.{op}(x, w)", x=_MATRIX, w=_VECTOR),
    *family("dot outer", "torch.{op}(x, w)", x=_VECTOR, w=_VECTOR),
    # Pooling.
    *family("max_pool1d avg_pool1d adaptive_max_pool1d adaptive_avg_pool1d", "F.{op}(x, 2)", x=_SIGNAL),
    *family("max_pool2d avg_pool2d", "F.{op}(x, {mode})", ["2", "3, stride=2, padding=1, ceil_mode=True"], x=_IMAGE),
    *family("adaptive_max_pool2d adaptive_avg_pool2d", "F.{op}(x, {mode})", ["1", "3"], x=_IMAGE),
    *family("max_pool3d avg_pool3d adaptive_max_pool3d adaptive_avg_pool3d", "F.{op}(x, 2)", x=_VOLUME),
    *family("lp_pool2d", "F.{op}(x, 2, 2)", x=_IMAGE),
    *family("fractional_max_pool2d", "F.{op}(x, 2, output_size=2)", x=_IMAGE),
    # Attention, recurrent cells and embeddings.
    *family(_SDPA, "F.{op}(q, k, v, {mode})", ["", "is_causal=True"], q=_QUERIES, k=_KEYS, v=_KEYS),
    *family(_SDPA, "F.{op}(q, k, v, attn_mask=mask)", q=_QUERIES, k=_KEYS, v=_KEYS, mask=fixed("queries", "length")),
    *family(
        "lstm_cell",
        "torch.{op}(x, (h, h), w, u)[0]",
        x=_MATRIX,
        h=real("rows", 2),
        w=Argument((8, "length"), -0.2, 0.2),
        u=real(8, 2),
    ),
    *family(
        "gru_cell",
        "torch.{op}(x, h, w, u)",
        x=_MATRIX,
        h=real("rows", 2),
        w=Argument((6, "length"), -0.2, 0.2),
        u=real(6, 2),
    ),
    *family(
        "embedding_bag",
        "F.{op}(ids, w, mode='{mode}')",
        ["mean", "max"],
        ids=indices("rows", 3, below=3),
        w=real(3, "length"),
    ),
    # Normalisation.
    *family("softmax log_softmax", "F.{op}(x, {mode})", ["-1", "0"], x=_MATRIX),
    *family("layer_norm rms_norm", "F.{op}(x, w.shape, w)", x=_MATRIX, w=_VECTOR),
    *family("batch_norm", "F.{op}(x, None, None, w, b, training=True)", x=_IMAGE, w=_CHANNEL, b=_CHANNEL),
    *family("batch_norm", "F.{op}(x, mean, var)", x=_IMAGE, mean=fixed("channels"), var=fixed("channels")),
    *family("group_norm", "F.{op}(x, 1, w, b)", x=_IMAGE, w=_CHANNEL, b=_CHANNEL),
    *family("instance_norm", "F.{op}(x)", x=_IMAGE),
    *family("local_response_norm", "F.{op}(x, 2)", x=_SIGNAL),
    *family("normalize", "F.{op}(x)", x=_MATRIX),
    *family("renorm", "torch.{op}(x, 2, 0, 1.0)", x=_MATRIX),
    # Activations and other elementwise ops.
    *family(
        "relu relu6 leaky_relu elu selu celu silu mish softplus softsign hardtanh hardsigmoid hardswish hardshrink "
        "softshrink tanhshrink logsigmoid",
        "F.{op}(x)",
        x=_VECTOR,
    ),
    *family("gelu", "F.{op}(x, {mode})", ["", "approximate='tanh'"], x=_VECTOR),
    *family("threshold", "F.{op}(x, 0.5, 0.0)", x=_VECTOR),
    *family("prelu", "F.{op}(x, w)", x=_VECTOR, w=real(1)),
    *family("glu", "F.{op}(x, 0)", x=real(2, "length")),
    *family(
        "sigmoid tanh exp expm1 exp2 sin cos tan atan sinh cosh asinh erf erfc sinc abs sign sgn floor ceil round "
        "trunc frac square special.i0 special.erfcx special.log_ndtr",
        "torch.{op}(x)",
        x=_VECTOR,
    ),
    *family(
        "log log2 log1p sqrt rsqrt reciprocal lgamma digamma asin acos atanh erfinv logit special.entr special.ndtri",
        "torch.{op}(x)",
        x=fraction("length"),
    ),
    *family("clamp", "torch.{op}(x, -1, 1)", x=_VECTOR),
    *family("clamp", "torch.{op}(x, low, high)", x=_VECTOR, low=real("length"), high=positive("length")),
    *family("maximum minimum mul atan2 hypot logaddexp", "torch.{op}(x, z)", x=_VECTOR, z=_VECTOR),
    *family("div pow remainder fmod xlogy", "torch.{op}(x, z)", x=positive("length"), z=positive("length")),
    *family("lerp addcmul", "torch.{op}(x, z, w)", x=_VECTOR, z=_VECTOR, w=_VECTOR),
    *family("fake_quantize_per_tensor_affine", "torch.{op}(x, 0.1, 0, -128, 127)", x=_VECTOR),
    # Reductions.
    *family("amax amin", "torch.{op}(x, {mode})", ["-1", "0"], x=_MATRIX),
    *family("sum mean prod var std logsumexp cumsum cumprod logcumsumexp", "torch.{op}(x, -1)", x=_MATRIX),
    *family("max min median", "torch.{op}(x)", x=_MATRIX),
    *family("max min median cummax cummin", "torch.{op}(x, -1).values", x=_MATRIX),
    *family("aminmax", "torch.stack(torch.{op}(x, {mode}))", ["", "dim=-1"], x=_MATRIX),
    *family("quantile", "torch.{op}(x, 0.3, -1)", x=_MATRIX),
    *family("linalg.vector_norm", "torch.{op}(x, {mode}, -1)", ["1", "2", "3", "torch.inf", "-torch.inf"], x=_MATRIX),
    *family(
        "scatter_reduce",
        "torch.{op}(x, 0, ids, z, '{mode}')",
        ["mean", "amax", "amin"],
        x=real(2),
        ids=indices("length", below=2),
        z=_VECTOR,
    ),
    # Distances.
    *family("cdist", "torch.{op}(x, z, p={mode})", ["2", "1", "torch.inf"], x=_MATRIX, z=_MATRIX),
    *family("cdist", "torch.{op}(x, z, compute_mode='use_mm_for_euclid_dist')", x=_MATRIX, z=real("queries", "length")),
    *family("pdist", "F.{op}(x, p={mode})", ["2", "torch.inf"], x=_MATRIX),
    *family("pairwise_distance cosine_similarity", "F.{op}(x, z)", x=_MATRIX, z=_MATRIX),
    # Losses.
    *family(
        "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss poisson_nll_loss",
        "F.{op}(x, t, {mode})",
        _EACH,
        x=_VECTOR,
        t=_VECTOR,
    ),
    *family(
        "binary_cross_entropy binary_cross_entropy_with_logits kl_div cross_entropy multilabel_soft_margin_loss",
        "F.{op}(x, t, {mode})",
        _EACH,
        x=fraction("rows", "length"),
        t=fraction("rows", "length"),
    ),
    *family("cross_entropy", "F.{op}(x, labels, {mode})", ["", "label_smoothing=0.1"], x=_MATRIX, labels=_LABELS),
    *family("nll_loss multi_margin_loss", "F.{op}(x, labels, {mode})", _EACH, x=_MATRIX, labels=_LABELS),
    *family("hinge_embedding_loss", "F.{op}(x, 2 * labels - 1, {mode})", _EACH, x=real("rows"), labels=_LABELS),
    *family("cosine_embedding_loss", "F.{op}(x, z, 2 * labels - 1)", x=_MATRIX, z=_MATRIX, labels=_LABELS),
    *family("margin_ranking_loss", "F.{op}(x, z, 2 * labels - 1)", x=real("rows"), z=real("rows"), labels=_LABELS),
    *family("triplet_margin_loss", "F.{op}(x, near, far, {mode})", _EACH, x=_MATRIX, near=_MATRIX, far=_MATRIX),
    *family("gaussian_nll_loss", "F.{op}(x, t, var, {mode})", _EACH, x=_VECTOR, t=_VECTOR, var=positive("length")),
    *family(
        "ctc_loss",
        "F.{op}(x.log_softmax(-1), labels + 1, [len(x)], [1])",
        x=real("length", 1, 3),
        labels=indices(1, 1, below=2),
    ),
    # Interpolation and random draws.
    *family("interpolate", "F.{op}(x, (3, 7), mode='{mode}')", ["nearest", "bilinear", "bicubic", "area"], x=_IMAGE),
    *family("interpolate", "F.{op}(x, (3, 3), mode='bilinear', antialias=True)", x=_IMAGE),
    *family(
        "grid_sample",
        "F.{op}(x, grid, {mode}, align_corners=False)",
        ["'bilinear'", "'nearest'", "'bicubic'", "padding_mode='border'", "padding_mode='reflection'"],
        x=real(1, "channels", 3, 3),
        grid=Argument((1, 1, "length", 2), -1, 1),
    ),
    *family(
        "grid_sample",
        "F.{op}(volume, grid, align_corners=False)",
        volume=real(1, 2, 3, 3, 3),
        grid=Argument((1, 1, 1, "length", 3), -1, 1),
    ),
    *family("dropout gumbel_softmax", "F.{op}(x)", x=_MATRIX),
    *family("normal", "torch.{op}(x, std)", x=_VECTOR, std=positive("length")),
    *family("bernoulli", "torch.{op}(x)", x=fraction("length")),
    # Ops that are meant to drop NaN.
    *family("nansum nanmean nanmedian", "torch.{op}(x)", documented="ignores NaN", x=_VECTOR),
    *family("nanquantile", "torch.{op}(x, 0.3)", documented="ignores NaN", x=_VECTOR),
    *family("fmax fmin", "torch.{op}(x, z)", documented="ignores NaN", x=_VECTOR, z=_VECTOR),
    *family("histc", "torch.{op}(x, 4, -2, 2)", documented="ignores NaN", x=_VECTOR),
    *family("nan_to_num", "torch.{op}(x)", documented="replaces NaN", x=_VECTOR),
    *family("sort", "torch.{op}(x).values", documented="puts NaN in order, as the largest value", x=_VECTOR),
    *family(
        "topk kthvalue", "torch.{op}(x, 2).values", documented="puts NaN in order, as the largest value", x=_VECTOR
    ),
    *family("copysign", "torch.{op}(x, z)", documented="reads only the sign bit", x=_VECTOR, z=_VECTOR),
]
