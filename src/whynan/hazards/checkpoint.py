"""What is wrong with the tensors of a checkpoint, whatever its format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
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


@dataclass
class Checkpoint:
    """What was found in one checkpoint, which may be several files."""

    path: str
    step: int | None = None
    tensors: int = 0  # that were read
    bad: list[str] = field(default_factory=list)  # the names of the tensors that are a hazard
    gaps: list[str] = field(default_factory=list)  # what could not be read
    notes: list[str] = field(default_factory=list)  # settings that cannot work


def examine(file: str, tensor: Stored) -> Iterator[Hazard]:
    """Yield a hazard if the tensor holds NaN, an infinity that is not deliberate, or a negative variance."""
    counts = dict.fromkeys(("NaN", "infinite", "negative"), 0)
    is_mask, is_edges, first, size = True, False, None, 0
    for chunk in tensor.chunks:
        bad = ~np.isfinite(chunk)
        if tensor.name.endswith(_UNDER_A_ROOT):
            counts["negative"] += int(np.count_nonzero(negative := (chunk < 0) & ~bad))
            bad |= negative
        if bad.any():
            counts["NaN"] += int(np.count_nonzero(np.isnan(chunk)))
            counts["infinite"] += int(np.count_nonzero(np.isinf(chunk)))
            is_edges = tensor.shape == chunk.shape and len(chunk) > 2 and bool(np.all(chunk[:-1] < chunk[1:]))
            first = size + int(bad.argmax()) if first is None else first
        is_mask = is_mask and not np.any((chunk != 0) & (chunk != -np.inf))
        size += chunk.size
    # A best score or a bound starts at infinity, a mask holds nothing but 0 and -inf, and the edges of bins rise to it.
    is_deliberate = not (counts["NaN"] or counts["negative"]) and (is_mask or is_edges or size == 1)
    if first is None or is_deliberate:
        return
    found = {kind: count for kind, count in counts.items() if count}
    index = show_index(tuple(map(int, np.unravel_index(first, tensor.shape))))
    shares = " and ".join(f"{count} {'is' if count == 1 else 'are'} {kind}" for kind, count in found.items())
    why = f"of its {size} values, {shares}{f', the first at {index}' if index else ''}."
    why += " Its square root is taken." if "negative" in found else ""
    title = f"`{tensor.name}` in {file} holds {' and '.join(found)} values"
    yield Hazard(bad_weights.NAME, title, "input", why=why, fixes=[Fix(_ADVICE)], witness=_WITNESS)
