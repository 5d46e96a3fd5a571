"""Library versions that are known to lose a NaN: what they do, and the ways out. The probe's search never uses this."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

_KEEP_NANS = "run under `whynan.keep_nans()` or `whynan run --keep-nans`"


@dataclass(frozen=True)
class _KnownFault:
    library: str
    first: tuple[int, ...]
    fixed: tuple[int, ...]  # the first version that is not described here
    ops: str  # a pattern for the op's name, in any framework's spelling
    what: str
    ways_out: str


_KNOWN = (
    _KnownFault(
        "cuDNN",
        (7,),
        (8, 3, 2),
        r"conv(?!ert)",
        "may turn NaN into -inf in a convolution. That was reported for 7.6.5 and was gone in 8.3.2. cuDNN picks an "
        "algorithm by shape, so one size can be right and the next wrong, while the CPU gives NaN",
        "upgrade to cuDNN 8.3.2 or later; or disable cuDNN for the op, in PyTorch with "
        f"`with torch.backends.cudnn.flags(enabled=False):`; or {_KEEP_NANS}. The last two need no new driver",
    ),
    _KnownFault(
        "torch",
        (2, 13),
        (2, 14),
        r"scaled_dot_product|attention",
        "can turn a NaN query into zeros in its fused CPU attention, when there are too few keys to fill a vector "
        "register (with AVX-512: up to 15, or 7 in float64). The result looks like that of a fully masked row",
        f"choose the plain kernel with `with torch.nn.attention.sdpa_kernel(SDPBackend.MATH):`; or {_KEEP_NANS}",
    ),
    _KnownFault(
        "tensorflow",
        (2, 22),
        (2, 23),
        r"max_?pool",
        "can drop NaN in max pooling on the CPU: a window of nothing but NaN gives the lowest finite number, "
        "-3.4e38 in float32",
        _KEEP_NANS,
    ),
)


def explain(versions: Mapping[str, str], op: str | None = None) -> list[str]:
    """A note for each known fault in these versions, such as `{"cuDNN": "7.6.5"}`: all, or only those of `op`."""
    return [
        f"{known.library} {versions[known.library]} {known.what}. Ways out: {known.ways_out}."
        for known in _KNOWN
        if known.first <= _numbers(versions.get(known.library, "")) < known.fixed
        and (op is None or re.search(known.ops, op, re.IGNORECASE))
    ]


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
