"""What is wrong with the tensors of a checkpoint, whatever its format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.numbers import show_index
from whynan.causes import bad_weights
from whynan.model.finding import Fix, Hazard, Witness

if TYPE_CHECKING:
    from whynan.model.trace import Array

CHUNK_ELEMENTS = 2**22
_UNDER_A_ROOT = ("running_var", "moving_variance", "exp_avg_sq", "square_avg")
_WITNESS = Witness("once the checkpoint is loaded", "the file holds these values already", 0.0)
_ADVICE = "Resume from an earlier checkpoint, and watch that run with `whynan run` to see where the values are born"


@dataclass
class Stored:
    """A floating-point tensor in a file."""

    name: str
    shape: tuple[int, ...]
    chunks: Iterable[Array]  # flat, and in order


def examine(file: str, tensor: Stored) -> Iterator[Hazard]:
    """Yield a hazard if the tensor holds NaN, an infinity that is not deliberate, or a negative variance."""
    counts = dict.fromkeys(("NaN", "infinite", "negative"), 0)
    is_mask, first, size = True, None, 0
    for chunk in tensor.chunks:
        bad = ~np.isfinite(chunk)
        if tensor.name.endswith(_UNDER_A_ROOT):
            counts["negative"] += int(np.count_nonzero(negative := (chunk < 0) & ~bad))
            bad |= negative
        if bad.any():
            counts["NaN"] += int(np.count_nonzero(np.isnan(chunk)))
            counts["infinite"] += int(np.count_nonzero(np.isinf(chunk)))
            first = size + int(bad.argmax()) if first is None else first
        is_mask = is_mask and not chunk[chunk != -np.inf].any()
        size += chunk.size
    # A best score or a bound starts at infinity, and a mask holds nothing but 0 and -inf.
    is_deliberate = not (counts["NaN"] or counts["negative"]) and (is_mask or size == 1)
    if first is None or is_deliberate:
        return
    found = {kind: count for kind, count in counts.items() if count}
    index = show_index(tuple(map(int, np.unravel_index(first, tensor.shape))))
    shares = " and ".join(f"{count} {'is' if count == 1 else 'are'} {kind}" for kind, count in found.items())
    why = f"of its {size} values, {shares}{f', the first at {index}' if index else ''}."
    why += " Its square root is taken." if "negative" in found else ""
    title = f"`{tensor.name}` in {file} holds {' and '.join(found)} values"
    yield Hazard(bad_weights.NAME, title, "input", why=why, fixes=[Fix(_ADVICE)], witness=_WITNESS)
