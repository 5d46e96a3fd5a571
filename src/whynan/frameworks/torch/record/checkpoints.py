"""Marks the calls of an activation checkpoint, so that a replay keeps as few activations as the step did.

A reentrant checkpoint needs no mark, since it is a custom Function.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.recorders import Recorders
from whynan.frameworks.torch.record.sites import site_of


def marking(
    recorders: Recorders, original: Callable[..., Iterator[None]], /, *args: Any, **kwargs: Any
) -> Iterator[None]:
    """Stands in for the generator that `checkpoint` advances before and after its function."""
    recorder = recorders.current()

    def mark(kind: int = 0) -> None:
        """It is also the call on the tape, by which the two ends know each other. A replay's call does nothing."""
        if kind and recorder.is_recording():
            recorder.tape.add(mark, kind, (), None, site_of(None))

    mark(kinds.CHECKPOINT)
    yield from original(*args, **kwargs)
    mark(kinds.ORDINARY)
