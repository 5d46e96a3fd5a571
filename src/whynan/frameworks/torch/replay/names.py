"""ATen's ops in the common vocabulary."""

from __future__ import annotations

import math
from typing import Any

from whynan.frameworks.torch.replay.program import Instruction, Ref, argument, op_name
from whynan.ops.vocabulary import ELEMENTWISE, NORMALIZATIONS, REDUCTIONS, SOFTMAXES

_GROUPS = {
    "move": "cat stack clone constant_pad_nd triu tril index_put _index_put_impl index_copy scatter flip roll repeat "
    "diag_embed slice_backward select_backward diagonal_backward masked_scatter reflection_pad1d reflection_pad2d "
    "replication_pad1d replication_pad2d im2col upsample_nearest2d pixel_shuffle _pack_padded_sequence",
    "fill": "full full_like new_full scalar_tensor fill zero zeros ones zeros_like ones_like new_zeros new_ones",
    "empty": "empty_like new_empty empty_strided new_empty_strided",
    "index": "index_select gather masked_select embedding take topk sort",
    "where": "masked_fill index_fill",
    "clamp": "clamp_min clamp_max hardtanh",
    "max": "amax max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d",
    "min": "amin",
    "sub": "rsub",
    "mul": "addcmul",
    "div": "addcdiv true_divide floor_divide",
    "mod": "fmod remainder",
    "cast": "_to_copy copy",
    "softmax": "_softmax _safe_softmax _masked_softmax",
    "log_softmax": "_log_softmax",
    "matmul": "mm addmm bmm baddbmm addbmm mv addmv dot _addmm_activation",
    "conv": "convolution _convolution",
    "norm": "linalg_vector_norm",
    "var": "var_mean",
    "std": "std_mean",
    "nll_loss": "nll_loss_forward nll_loss2d_forward",
    "ctc_loss": "_ctc_loss _cudnn_ctc_loss",
    "batch_norm": "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm",
    "layer_norm": "native_layer_norm _fused_rms_norm",
    "group_norm": "native_group_norm",
    "weight_norm": "_weight_norm_interface",
    "attention": "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention _native_multi_head_attention "
    "_transformer_encoder_layer_fwd",
    "logdet": "_linalg_slogdet",
    "cholesky": "linalg_cholesky_ex",
    "inverse": "linalg_inv_ex _linalg_solve_ex",
    "eigh": "_linalg_eigh",
    "svd": "_linalg_svd",
    "optimizer_update": "_fused_adam _fused_adamw _fused_sgd _fused_adagrad",
}
_COMMON = {aten: common for common, names in _GROUPS.items() for aten in names.split()}
_ORDERS = {"rsub": (1, 0), "addcdiv": (1, 2, 0), "addcmul": (1, 2, 0), "masked_fill": (1, 2, 0), "copy": (1,)}
# Only the first result means anything. The others are scratch space, with -inf or unwritten memory in it.
ONE_RESULT = frozenset({"ctc_loss", "attention"})

Operands = list[Ref | float]


def split(instruction: Instruction) -> list[tuple[str, Operands, list[Ref]]]:
    """The name, operands and results of each op in an instruction. A `_foreach` one holds an op for each tensor."""
    aten = op_name(instruction.op).removesuffix("_")
    results = [*filter(None, instruction.results), *(ref for ref in instruction.writes if ref.size)]
    if not aten.startswith("_foreach_") or len(results) != len(instruction.args[0]):
        return [_translate(aten, instruction, instruction.args, results)]
    count = len(results)
    columns = [[a[i] if isinstance(a, list) and len(a) == count else a for a in instruction.args] for i in range(count)]
    name = aten.removeprefix("_foreach_")
    return [_translate(name, instruction, args, [ref]) for args, ref in zip(columns, results, strict=True)]


def _translate(
    aten: str, instruction: Instruction, args: list[Any], results: list[Ref]
) -> tuple[str, Operands, list[Ref]]:
    name = _COMMON.get(aten, aten.lstrip("_").removeprefix("special_"))
    operands: Operands
    if name in ELEMENTWISE or args is not instruction.args:
        args = [args[i] for i in _ORDERS[aten]] if aten in _ORDERS else args
        numbers = [*args, *(instruction.kwargs.get(factor) for factor in ("alpha", "value"))]
        operands = [a if isinstance(a, Ref) else float(a) for a in numbers if isinstance(a, Ref | int | float)]
    else:
        literals = [a for a in (*args, *instruction.kwargs.values()) if isinstance(a, float) and not math.isfinite(a)]
        operands = [*instruction.reads, *(literals if name != "norm" else ())]
    if name == "cast" and isinstance(operands[0], Ref) and all(ref.dtype == operands[0].dtype for ref in results):
        name = "move"
    if name in ("max", "min") and len(instruction.reads) == 2:
        name += "imum"
    return name, operands, results


def attributes(name: str, instruction: Instruction) -> dict[str, Any]:
    attrs = dict(instruction.attrs)
    if name in ("max", "attention"):
        attrs["kernel"] = op_name(instruction.op).strip("_")
    if name in SOFTMAXES | REDUCTIONS and (axis := argument(instruction, "dim")) is not None:
        attrs["axis"] = axis
    if name in ("var", "std"):
        attrs["correction"] = argument(instruction, "correction", 1)
    if name in NORMALIZATIONS or name == "optimizer_update":
        attrs["eps"] = argument(instruction, "eps", argument(instruction, "epsilon"))
    return attrs
