"""For each ATen op that can lose a NaN: which of its output elements depend on one.

A rule takes the op's arguments by their names in its schema, and its `result`. It gives a mask for each of the first
outputs. It computes with 0 and 1 only, so it cannot meet the fault itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace as Arguments

import torch
from torch import Tensor

Rule = Callable[[Arguments], list[Tensor]]

_NO_REDUCTION = 0


def _convolution(a: Arguments) -> list[Tensor]:
    def reached(image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = (a.stride, a.padding, a.dilation, a.transposed, a.output_padding, a.groups)
        return torch.convolution(image, weight, bias, *geometry) > 0.5

    image, weight = a.input.isnan().float(), a.weight.isnan().float()
    mask = reached(image, torch.ones_like(weight), None if a.bias is None else a.bias.isnan().float())
    if weight.any():
        by_weight = reached(torch.ones_like(image), weight, None)
        # Some kernels multiply the padding's zeros by the weight too, and a faulty one leaves an infinity there.
        channels = by_weight.flatten(2).any(2).view(*by_weight.shape[:2], *[1] * (by_weight.dim() - 2))
        mask |= by_weight | (channels & a.result.isinf())
    return [mask]


def _attention(a: Arguments) -> list[Tensor]:
    query, key, value = a.query.isnan(), a.key.isnan(), a.value.isnan()
    if query.dim() > 2 and 0 < key.shape[-3] < query.shape[-3]:  # groups of queries share a head
        key, value = (nans.repeat_interleave(query.shape[-3] // nans.shape[-3], -3) for nans in (key, value))
    scores = query.any(-1, keepdim=True) | key.any(-1).unsqueeze(-2)
    attends = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
    if a.is_causal:
        attends = attends.tril()
    bias = getattr(a, "attn_mask", getattr(a, "attn_bias", None))
    if bias is not None:
        attends, scores = attends & (bias != -math.inf), scores | bias.isnan()
    return [(scores & attends).any(-1, keepdim=True) | (attends.float() @ value.float() > 0.5)]


def _embedding_bag(a: Arguments) -> list[Tensor]:
    counts = torch.nn.functional.embedding_bag(
        a.indices,
        a.weight.isnan().float(),
        a.offsets,
        mode="sum",
        include_last_offset=a.include_last_offset,
        padding_idx=None if a.padding_idx < 0 else a.padding_idx,
    )
    return [counts > 0.5]


def _grid_sample(a: Arguments) -> list[Tensor]:
    return [a.grid.isnan().any(-1).unsqueeze(1)]


def _grid_sample_backward(a: Arguments) -> list[Tensor]:
    """A point whose position is NaN could have been read from anywhere in its image."""
    points = a.grid.isnan().any(-1, keepdim=True)
    return [points.flatten(1).any(1).view(-1, *[1] * (a.input.dim() - 1)), points]


def _cdist(a: Arguments) -> list[Tensor]:
    return [a.x1.isnan().any(-1, keepdim=True) | a.x2.isnan().any(-1).unsqueeze(-2)]


def _pdist(a: Arguments) -> list[Tensor]:
    rows = a.self.isnan().any(-1)
    return [rows[torch.triu_indices(len(rows), len(rows), 1, device=rows.device)].any(0)]


def _multi_margin_loss(a: Arguments) -> list[Tensor]:
    samples = a.self.isnan().any(-1) & (a.self.shape[-1:] != (1,))  # one class has no margin to any other
    return [samples if a.reduction == _NO_REDUCTION else samples.any()]


def _renorm(a: Arguments) -> list[Tensor]:
    others = [axis for axis in range(a.self.dim()) if axis != a.dim % a.self.dim()]
    return [a.self.isnan().sum(others, keepdim=True) > 0]


def _same_place(name: str) -> Rule:
    return lambda a: [getattr(a, name).isnan()]


RULES: dict[str, Rule] = {
    "convolution": _convolution,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_flash_attention": _attention,
    "_scaled_dot_product_cudnn_attention": _attention,
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "grid_sampler_2d": _grid_sample,
    "grid_sampler_3d": _grid_sample,
    "cudnn_grid_sampler": _grid_sample,
    "grid_sampler_2d_backward": _grid_sample_backward,
    "grid_sampler_3d_backward": _grid_sample_backward,
    "_cdist_forward": _cdist,
    "_pdist_forward": _pdist,
    "multi_margin_loss": _multi_margin_loss,
    "renorm": _renorm,
    "sign": _same_place("self"),
    "sgn": _same_place("self"),
    "fake_quantize_per_tensor_affine_cachemask": _same_place("self"),
    "fake_quantize_per_channel_affine_cachemask": _same_place("self"),
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _same_place("self"),
    "elu_backward": _same_place("self_or_result"),
    "hardswish_backward": _same_place("self"),
}
