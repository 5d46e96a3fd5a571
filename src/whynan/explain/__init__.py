"""Explain a pasted error or a training log, with no framework installed."""

from __future__ import annotations

import re
import shlex
from typing import IO

from whynan.explain import shapes
from whynan.explain.clues import ClueReader
from whynan.explain.curves import Curve, CurveReader
from whynan.explain.explanation import Explanation, Match
from whynan.explain.known.checks import LIBRARY_CHECK, OWN_CHECK, PRINTED_NUMBER
from whynan.explain.matching import match_of
from whynan.explain.ranking import promote, weigh
from whynan.explain.readings import GRADIENT
from whynan.explain.sightings import MessageReader, Sighting
from whynan.explain.stream import read_blocks
from whynan.explain.tracebacks import Stack, read_stack

_SAME_ERROR_LINES = 8
_NO_BAD_VALUE = ("no-inf-checks", "unscale-float16", "scalar-to-float16")


def explain(file: IO[bytes], name: str) -> Explanation:
    """Read `file` once, in bounded memory. Raises `InputError` if it is no text."""
    explanation = Explanation()
    messages, curves, ends = MessageReader(), CurveReader(), ClueReader()
    for block in read_blocks(file, name, explanation.notes.append):
        messages.feed(block)
        curves.feed(block)
        ends.feed(block)
        explanation.lines = block.first_line + block.newlines - block.raw.endswith(b"\n")
    curves.finish()

    main, from_loss = shapes.main_loss(curves.curves.values()), shapes.judge(curves.curves)
    sightings = _distinct(list(messages.sightings.values()), has_curves=bool(curves.curves))
    failed = from_loss is not None or any(not sighting.message.mild for sighting in sightings)
    clues = ends.finish() if from_loss or sightings else []
    if from_loss:
        weigh(from_loss, clues, first_is_settled=bool(from_loss.loss and shapes.grew(from_loss.loss.values)))
    elif (gradient := curves.curves.get(GRADIENT)) and gradient.first_break:
        explanation.passed_over.append(gradient.first_break.line)
        explanation.notes.append(
            f"The gradient norm is not finite on line {gradient.first_break.line}, but it recovers. A float16 loss "
            "scaler causes that when it skips a step to find its scale, which is harmless unless most steps do so."
        )
    stacks = []
    for sighting in sightings:
        if _was_harmless(sighting, main, failed):
            explanation.passed_over.append(sighting.line)
            explanation.notes.append(
                f'Passed over "{sighting.message.title}" on line {sighting.line}: the loss stayed finite after it.'
            )
            continue
        stacks.append(read_stack(sighting.before, sighting.after, raised=not sighting.message.mild))
        explanation.matches.append(match_of(sighting, stacks[-1], clues))

    if main and not from_loss:
        explanation.loss = shapes.as_loss(main)
        if explanation.loss.values[-3:] == [0, 0, 0] and not explanation.matches:
            explanation.notes.append(
                "The loss ends at exactly 0. If this is Transformers' Trainer, that can be a NaN in disguise: set "
                "logging_nan_inf_filter=False to see."
            )
    _combine(explanation, _said_once(explanation, from_loss))
    if messages.first_nan and not explanation.matches and not explanation.passed_over:
        line, text = messages.first_nan
        explanation.passed_over.append(line)
        explanation.notes.append(f"Line {line} says NaN, but is no loss or message that whynan can read: {text}")
    command = _command(stacks, sightings)
    for match in explanation.matches:
        match.command = command
    return explanation


def _distinct(sightings: list[Sighting], has_curves: bool) -> list[Sighting]:
    """Without quoted source code, and without a general message where a more exact one covers the same error.

    A curve tells more than one printed number does.
    """
    sightings = [s for s in sightings if not (has_curves and s.message is PRINTED_NUMBER)]
    real = [s for s in sightings if not s.in_source or re.search(rb"File [\"~/]|most recent call", s.before[-2000:])]
    return [sighting for sighting in real if not any(_covers(other, sighting) for other in real)]


def _covers(exact: Sighting, general: Sighting) -> bool:
    if exact.message.generality >= general.message.generality:
        return False
    if exact.message.mild:
        return exact.line == general.line
    return general.line - _SAME_ERROR_LINES <= exact.last_line and exact.line <= general.last_line + _SAME_ERROR_LINES


def _was_harmless(sighting: Sighting, main: Curve | None, failed: bool) -> bool:
    if not sighting.message.mild or main is None:
        return False
    if not failed:
        return any(line > sighting.line for line, _ in main.points)
    if shapes.grew([value for _, value in main.points]):
        return False
    # One finite loss can follow a fault in the same step's backward pass.
    return sum(line > sighting.last_line for line, _ in main.points) > 1


def _said_once(explanation: Explanation, from_loss: Match | None) -> Match | None:
    """A line such as "loss is NaN" is both a message and a reading. Keep whichever tells more."""
    if from_loss is None:
        return None
    if from_loss.loss and from_loss.loss.values:
        explanation.matches = [
            match
            for match in explanation.matches
            if match.kind != OWN_CHECK.kind or match.line != from_loss.line or match.location
        ]
        return from_loss
    quoted = from_loss.text.startswith(("raise ", "assert "))
    repeated = [match for match in explanation.matches if match.line - quoted == from_loss.line]
    return None if any(match.count < 3 for match in repeated) else from_loss


def _combine(explanation: Explanation, from_loss: Match | None) -> None:
    """Let the loss and the messages inform one another."""
    numeric = [match for match in explanation.matches if match.kind not in _NO_BAD_VALUE]
    loss = from_loss.loss if from_loss else explanation.loss
    if loss and shapes.grew(loss.values):
        for match in numeric:
            promote(match, "divergence")
            match.notes.append(f"The {loss.name} in this log grew to {loss.values[-1]:.3g}, so divergence comes first.")
    elif from_loss:
        clues = [match for match in numeric if match.kind.startswith("numpy-") and match.line <= from_loss.line]
        if clues:
            clue = min(clues, key=lambda match: match.line)
            promote(from_loss, clue.causes[0])
            from_loss.notes.append(f"The warning on line {clue.line} came just before, so its cause comes first.")
        for match in numeric:
            if match.kind in (OWN_CHECK.kind, LIBRARY_CHECK.kind) and loss and loss.values:
                promote(match, *from_loss.causes[:3])  # such a check tells nothing about the cause, and the loss does
    explanation.matches += [from_loss] if from_loss else []
    explanation.matches.sort(key=lambda match: match.line)


def _command(stacks: list[Stack], sightings: list[Sighting]) -> str:
    """The command that would watch the program which wrote this log."""
    if any(sighting.message.kind == "libtorch-assert" for sighting in sightings):
        return "whynan run -- ./YOUR_PROGRAM"
    files = [stack.program for stack in stacks if stack.program]
    files += [stack.location.file for stack in stacks if stack.location]
    if not files:
        return "whynan run YOUR_SCRIPT.py"
    if re.search(r"^Cell In|ipython-input|ipykernel_\d", files[0]):
        return "%load_ext whynan, then start the training cell with %%whynan"
    if any(re.match(rb".{0,60}\[rank\d+\]", sighting.after) for sighting in sightings):
        return f"whynan run -- torchrun --nproc-per-node N {quote(files[0])}"
    return f"whynan run {quote(files[0])}"


def quote(path: str) -> str:
    if re.fullmatch(r"[\w .:\\/-]+", path) and "\\" in path:  # Windows shells know no single quotes
        return f'"{path}"'
    return shlex.quote(f"./{path}" if path.startswith("-") else path)
