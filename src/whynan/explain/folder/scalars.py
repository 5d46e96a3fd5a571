"""Read the losses and the gradient norm, with their steps, from each kind of log."""

from __future__ import annotations

import functools
import importlib.util
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from whynan.explain.block import Block
from whynan.explain.curves import CurveReader
from whynan.explain.readings import GRADIENT, GRADIENT_WORDS, LOSS, is_evaluation, named_readings
from whynan.explain.stream import read_blocks
from whynan.model.errors import InputError

Scalar = tuple[int, str, float]  # a step, the name of a curve, and its value
Reader = Callable[[IO[bytes], Path, list[str]], Iterator[Scalar]]

_ENTRY = re.compile(rb'\{[^{}]*"step"[^{}]*\}')
_STEP = re.compile(
    rb"""(?<![\w/])(?:global_)?(?:step|iter(?:ation)?)["' :=\[]{1,12}"""
    rb"(\d(?:\.\d+)?e\+\d\d?|\d{1,12}(?:,\d{3})*)\b(?!\.0*[1-9])"  # np.savetxt writes 1.20e+02
)


def from_events(file: IO[bytes], path: Path, gaps: list[str]) -> Iterator[Scalar]:
    """TensorBoard's own loader is not used: it imports TensorFlow, and passes over a damaged record in silence."""
    if not importlib.util.find_spec("tensorboard"):
        raise InputError(f"{path} is a TensorBoard file. To read it, install TensorBoard: pip install tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    prefix = f"{path.parent.name}/" * is_evaluation(path.parent.name)  # Keras tells validation apart by its folder
    size = path.stat().st_size
    while header := file.read(12):  # a record is its length, a checksum, the event, and another checksum
        length = int.from_bytes(header[:8], "little")
        if not 0 < length < size or len(record := file.read(length + 4)) < length + 4:
            raise EOFError("only the events before that point were read")
        event = Event.FromString(record[:-4])
        for value in event.summary.value:
            if name := _curve(prefix + value.tag):
                if value.HasField("simple_value"):
                    yield event.step, name, value.simple_value
                elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                    yield event.step, name, float(make_ndarray(value.tensor))


def from_trainer_state(file: IO[bytes], path: Path, gaps: list[str]) -> Iterator[Scalar]:
    """The entries of `log_history`, one at a time. Streaming JSON parsers refuse the bare `NaN` that Trainer writes."""
    rest = b""
    for block in read_blocks(file, str(path), gaps.append):
        whole, brace, rest = (rest + block.raw).rpartition(b"}")
        for entry in map(json.loads, _ENTRY.findall(whole + brace)):
            for key, value in entry.items():
                if (name := _curve(key)) and isinstance(value, float | int):
                    yield int(entry["step"]), name, value
    if rest.strip():
        raise EOFError("only the entries before that point were read")


def from_text(file: IO[bytes], path: Path, gaps: list[str]) -> Iterator[Scalar]:
    reader = _StepReader()
    for block in read_blocks(file, str(path), gaps.append):
        yield from reader.scalars(block)


class _StepReader(CurveReader):
    """Finds values as `whynan explain LOG` does, but in every line, and keeps those whose line names a step."""

    _knows_format = False

    def scalars(self, block: Block) -> Iterator[Scalar]:
        start = None if self._knows_format else self._learn_format(block)
        for offset, name, value in self._readings(block, start or 0):
            self._knows_format = True
            line = block.lowered[slice(*block.line_span(offset))]
            step = _STEP.search(self._table.step_of(line) if self._table else line)
            if step and value is not None:
                yield int(float(step[1].replace(b",", b""))), name, value


@functools.lru_cache(maxsize=2**14)
def _curve(tag: str) -> str | None:
    """The name of the curve that a logged key belongs to, if it is a loss or the norm of all gradients."""
    reading = next(named_readings(f"{tag.lower()}: 1".encode(), (*GRADIENT_WORDS, LOSS)), None)
    return reading and (GRADIENT if reading.name == GRADIENT else tag)
