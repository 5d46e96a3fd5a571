"""Lay an explanation out for the terminal."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator

import click

from whynan import causes
from whynan.explain.explanation import Explanation, FolderExplanation, Loss, Match
from whynan.reports.text import printable

_LABEL_WIDTH = 10
_CHART_ROWS = 7
_CHART_COLUMNS = 60
_WIDEST_GAP = 4  # columns between two values
_CAUSES_SHOWN = 5


def format_explanation(explanation: Explanation, name: str, width: int) -> str:
    lines: list[str] = []
    for match in explanation.matches:
        lines += [*_match(match, name, width), ""]
    if not explanation.matches:
        count = f"{explanation.lines:,} line{'s' * (explanation.lines != 1)}"
        verdict = "No clear sign of a failure" if explanation.passed_over else "No sign of NaN or Inf"
        lines.append(printable(f"{verdict} in {name} ({count if explanation.lines else 'it is empty'})."))
    if explanation.loss and len(explanation.loss.values) > 1:
        lines += [
            printable(f"{explanation.loss.name} is finite throughout:"),
            *_chart(explanation.loss, None, width),
            "",
        ]
    elif explanation.lines and not (explanation.matches or explanation.loss or explanation.passed_over):
        lines.append("It holds no message that whynan knows, and no loss that it can read.")
    for note in explanation.notes:
        lines += _field("note", note, width)
    if explanation.matches:
        first = explanation.matches[0]
        lines.append("These are likelihoods, not a diagnosis. To find where the value was born:")
        lines.append("    " + click.style(printable(first.command), bold=True))
        lines += ["To read about a cause:", f"    whynan explain {first.causes[0]}"]
    return "\n".join(lines).rstrip()


def format_folder(explanation: FolderExplanation, width: int) -> str:
    run = explanation.run
    lines = [click.style(printable(f"{run.path}: {run.title}"), bold=True)]
    for fact in explanation.facts:
        lines += _field(fact.label, fact.text, width)
    if explanation.failed:
        lines.append("\nTo find the line where the value is born, put in your own script and its option for resuming:")
        lines.append("    " + click.style(printable(run.command), bold=True))
    return "\n".join(lines)


def _match(match: Match, name: str, width: int) -> Iterator[str]:
    yield click.style(f"match[{match.kind}]", fg="red", bold=True) + click.style(
        f": {printable(match.title)}", bold=True
    )
    yield printable(f"  --> {name}:{match.line}") + (f", first of {match.count:,} lines" if match.count > 1 else "")
    yield f"   | {printable(match.text)}"
    if match.loss and len(match.loss.values) > 1:
        yield from ["", *_chart(match.loss, match.line, width), ""]
    if location := match.location:
        function = f" in {location.function}" if location.function else ""
        yield _label("your code") + printable(f"{location.file}:{location.line}{function}")
        if location.source:
            yield _label("") + "    " + printable(location.source[:200])
    yield from _field("means", match.meaning, width)
    for note in match.notes:
        yield from _field("note", note, width)
    yield from _field("place", match.place, width)
    for rank, cause in enumerate(match.causes[:_CAUSES_SHOWN], 1):
        reason = match.reasons.get(cause) or causes.summary(cause)
        yield from _field("likely" if rank == 1 else "", f"{rank}. {cause}: {reason}", width, hang=3)
    for index, remedy in enumerate(match.futile):
        yield from _field("" if index else "no cure", f"- {remedy}", width, hang=2)


def _label(label: str) -> str:
    return f"   = {click.style(f'{label}:'.ljust(_LABEL_WIDTH), bold=True)} " if label else " " * (_LABEL_WIDTH + 6)


def _field(label: str, text: str, width: int, hang: int = 0) -> list[str]:
    room = max(width - _LABEL_WIDTH - 6, 30)
    lines = textwrap.wrap(
        printable(text), room, subsequent_indent=" " * hang, break_on_hyphens=False, break_long_words=False
    )
    return [_label("" if index else label) + line for index, line in enumerate(lines)]


def _chart(loss: Loss, broke_at: int | None, width: int) -> Iterator[str]:
    """In ASCII, which every terminal and bug tracker shows alike."""
    logarithmic = min(loss.values) > 0 and max(loss.values) > 50 * min(loss.values)
    columns = _columns(loss, max(min(_CHART_COLUMNS, width - 20), 10))
    scale = math.log10 if logarithmic else lambda value: value / 2  # halved, so that the span cannot overflow
    least, most = min(columns.values()), max(columns.values())
    span = scale(most) - scale(least)
    levels = {at: round((scale(v) - scale(least)) / (span or 1) * (_CHART_ROWS - 1)) for at, v in columns.items()}
    for row in reversed(range(_CHART_ROWS if span else 1)):
        label = {0: f"{least:.3g}", _CHART_ROWS - 1: f"{most:.3g}"}.get(row, "")
        marks = "".join("*" if levels.get(at) == row else " " for at in range(max(columns) + 1))
        yield f"{label:>13} |{marks} {click.style('X', fg='red') if broke_at else ''}".rstrip()
    yield f"{'':>13} +{'-' * (len(marks) + 2)}"
    caption = f"{loss.name}, lines {loss.lines[0]:,} to {broke_at or loss.lines[-1]:,}"
    yield printable(f"{'':>15}{caption}{', log scale' * logarithmic}{'; X is not finite' * bool(broke_at)}")


def _columns(loss: Loss, count: int) -> dict[int, float]:
    """The largest value in each column that has any, so that a spike survives."""
    places = loss.lines if loss.lines[-1] - loss.lines[0] >= count else range(len(loss.values))
    last_column = min(count - 1, _WIDEST_GAP * (len(places) - 1))
    by_size = sorted(zip(places, loss.values, strict=True), key=lambda point: abs(point[1]))
    return {(place - places[0]) * last_column // (places[-1] - places[0]): value for place, value in by_size}
