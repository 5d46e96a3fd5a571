"""A finding on one screen, with the answer first."""

from __future__ import annotations

import io
import math
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from whynan.model.finding import Alert, Finding, Fix, Hazard, Hop, Location, Report, Trend
from whynan.reports.closing import closing_lines
from whynan.reports.private import mask
from whynan.reports.records import describe_counters, describe_records
from whynan.reports.text import printable

_MAX_WIDTH = 120
_SPARK_WIDTH = 32
_MAX_FIXES = 3
_PHASES = {"input": "in the input", "forward": "forward pass", "backward": "backward pass", "update": "update"}
_GUTTER = "bold blue"


def print_report(report: Report, file: TextIO) -> None:
    for alert in report.alerts:
        print_alert(alert, file)
    for finding in (*report.findings, *report.hazards):
        print_finding(finding, file)
    if not report.findings and report.watched and not report.coverage:
        print(f"No finding. Watched: {printable(', '.join(report.watched))}.", file=file)
    for line in closing_lines(report):
        print(line, file=file)


def as_text(item: Finding | Alert) -> str:
    text = io.StringIO()
    if isinstance(item, Alert):
        print_alert(item, text)
    else:
        print_finding(item, text)
    return text.getvalue()


def as_markdown(item: Finding | Alert) -> str:
    return textwrap.indent(as_text(item), "    ")  # a code block that no text of the user's can close


def print_alert(alert: Alert, file: TextIO) -> None:
    """It is laid out like a finding, with the few parts that it has."""
    shown = Finding(alert.kind, alert.title, step=alert.step, rank=alert.rank, location=alert.location)
    shown.module, shown.samples, shown.notes = alert.module, alert.samples, alert.notes
    shown.records = alert.records
    shown.state = "the step was dropped" if alert.skipped else None
    _print(shown, ("alert", "bold yellow"), file)


def print_finding(finding: Finding, file: TextIO) -> None:
    level = "hazard" if isinstance(finding, Hazard) else finding.level
    _print(finding, (level, "bold red" if level == "error" else "bold yellow"), file)


def _print(finding: Finding, level: tuple[str, str], file: TextIO) -> None:
    console = Console(file=file, force_jupyter=False, color_system=None if os.environ.get("NO_COLOR") else "auto")
    width = _MAX_WIDTH if not console.is_terminal and "COLUMNS" not in os.environ else console.width
    screen = _Screen(finding, max(min(width, _MAX_WIDTH), 30), console.encoding.startswith("utf"))
    for line in (Text(), *screen.lines(*level), Text()):
        line.plain = line.plain.encode(console.encoding, "replace").decode(console.encoding)
        console.print(line, soft_wrap=True)


def _text(*parts: str | tuple[str, str]) -> Text:
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((printable(words).replace("\n", " "), style) for words, style in styled))


class _Screen:
    def __init__(self, finding: Finding, width: int, unicode: bool) -> None:
        self.finding = finding
        self.width = width
        self.bars = "▁▂▃▄▅▆▇█" if unicode else "_.-=+*#@"
        location = finding.location
        self.margin = " " * len(str(location.end_line or location.line) if location else "00")

    def lines(self, level: str, style: str) -> Iterator[Text]:
        finding = self.finding
        which = "a changed copy of step" if isinstance(finding, Hazard) else "step"
        step = "" if finding.step is None else f" in {which} {finding.step}"
        rank = "" if finding.rank is None else f" on rank {finding.rank}"
        rank += f" after restart {finding.attempt}" if finding.attempt else ""
        yield from self._wrapped(f"{level}[{finding.cause}]: ", style, finding.title + step + rank, "bold", indent=2)
        if finding.location:
            yield from self._snippet(finding.location)
        for name, statement in self._facts():
            lead = f"{self.margin} = {name + ':' if name else '':<7}"
            yield from self._wrapped(lead if name else " " * len(lead), _GUTTER, statement)
        useful = [fix for fix in finding.fixes if not fix.failed][:_MAX_FIXES]
        for position, fix in enumerate(useful):
            yield from self._fix(fix, first=position == 0)
        for fix in finding.fixes:
            if fix.failed:
                yield from self._wrapped("tried, and no help: ", "dim", _with_evidence(fix), indent=2)

    def _wrapped(self, lead: str, lead_style: str, body: str, style: str = "", indent: int = 0) -> Iterator[Text]:
        hanging = " " * (indent or (len(lead) if self.width > 50 else 4))
        body = printable(body)
        rows = textwrap.wrap(body, self.width, initial_indent=lead, subsequent_indent=hanging, break_on_hyphens=False)
        for number, row in enumerate(rows):
            yield _text((lead, lead_style), (row[len(lead) :], style)) if number == 0 else _text((row, style))

    def _snippet(self, location: Location) -> Iterator[Text]:
        finding = self.finding
        place = f"{location.file}:{location.line}"
        if location.function and location.function != "<module>":
            place += f" in {location.function}"
        context = [place, finding.module and f"module {finding.module}", finding.phase and _PHASES[finding.phase]]
        yield from self._wrapped(f"{self.margin}--> ", _GUTTER, ", ".join(filter(None, context)))
        if location.source is None:
            return
        bar = (f"{self.margin} | ", _GUTTER)
        yield _text((bar[0].rstrip(), _GUTTER))
        rows = mask(location.source).replace("\t", " ").split("\n")  # before a secret is cut from its name
        room = self.width - len(bar[0])
        for offset, row in enumerate(rows):
            last = offset == len(rows) - 1
            start = location.column if offset == 0 and location.column is not None else len(row) - len(row.lstrip())
            end = location.end_column if last and location.end_column is not None else len(row)
            row, start, end = _window(row, start, end, room)
            yield _text((f"{location.line + offset:>{len(self.margin)}} | ", _GUTTER), row)
            marks = " " * cell_len(row[:start]) + "^" * max(cell_len(row[start:end]), 1)
            label = finding.label if last and finding.label else ""
            if len(marks) + len(label) < room:
                yield _text(bar, (f"{marks} {label}".rstrip(), "bold red"))
            else:
                yield _text(bar, (marks, "bold red"))
                yield from self._wrapped(*bar, label, "bold red")
        yield _text((bar[0].rstrip(), _GUTTER))

    def _facts(self) -> Iterator[tuple[str, str]]:
        yield from self._of_the_origin()
        yield from self._of_the_run()

    def _of_the_origin(self) -> Iterator[tuple[str, str]]:
        finding = self.finding
        if finding.label and not (finding.location and finding.location.source):
            yield "what", finding.label
        if isinstance(finding, Hazard):
            yield "when", finding.witness.condition
            yield "proof", finding.witness.change
        if finding.why:
            yield "why", finding.why
        if finding.library:
            yield "in", self._quoted(finding.library)
        for related in finding.related:
            yield "see", f"{related.label}: {self._quoted(related.location)}"
        if finding.path:
            yield "path", ", ".join([*map(self._hop, finding.path), *filter(None, [finding.symptom])])
        elif finding.symptom:
            yield "seen", finding.symptom
        for number, row in enumerate(describe_records(finding.records)):
            yield "" if number else "data", row
        if finding.samples and not finding.records:
            yield "batch", _listing("sample", finding.samples)

    def _of_the_run(self) -> Iterator[tuple[str, str]]:
        finding = self.finding
        if finding.counters:
            yield "when", describe_counters(finding.counters)
        if finding.changes:
            yield "new", f"as the growth began: {'; '.join(finding.changes)}."
        if finding.received_by:
            yield "ranks", f"{_listing('rank', finding.received_by)} received it"
        if finding.trend and (finding.trend.onset is not None or not finding.is_explained):
            for number, row in enumerate(self._sparklines(finding.trend)):
                yield "" if number else "trend", row
        for note in finding.notes:
            yield "note", note
        if finding.state:
            yield "state", finding.state
        if finding.resume:
            yield "kept", f"the state from before this step. {finding.resume}"
        if finding.exemption:
            yield "allow", f"if this is on purpose, {finding.exemption}"
        if finding.capsule:
            yield "saved", f"the failing step is in {finding.capsule}. It holds your batch and weights."

    def _place(self, location: Location) -> str:
        own = self.finding.location
        if own and own.file == location.file:
            return f"line {location.line}"
        return f"{re.sub(r'.*-packages.', '', location.file)}:{location.line}"

    def _quoted(self, location: Location) -> str:
        source = textwrap.shorten(location.source or "", 100, placeholder=" ...")
        return f"{self._place(location)}, `{source}`" if source else self._place(location)

    def _hop(self, hop: Hop) -> str:
        name = f"the gradient of {hop.op}" if hop.phase == "backward" else hop.op
        return f"{name} -> {hop.result}" + (f" ({self._place(hop.location)})" if hop.location else "")

    def _sparklines(self, trend: Trend) -> Iterator[str]:
        series = {"loss": trend.loss, "gradient": trend.gradient_norm, "weights": trend.weight_norm}
        for name, values in series.items():
            points = [(s, v) for s, v in zip(trend.steps, values, strict=False) if v is not None and math.isfinite(v)]
            points = points[-max(_SPARK_WIDTH, 2 * sum(step >= (trend.onset or math.inf) for step, _ in points)) :]
            if len(points) >= 2:
                (first_step, first), (last_step, last) = points[0], points[-1]
                spark = self._spark([value for _, value in points])
                yield f"{name:<8} {spark} {first:.3g} (step {first_step}) to {last:.3g} (step {last_step})"

    def _spark(self, values: Sequence[float]) -> str:
        count = min(len(values), _SPARK_WIDTH)
        picked = [abs(values[round(i * (len(values) - 1) / (count - 1))]) for i in range(count)]
        floor = min(filter(None, picked), default=1.0)
        logs = [math.log10(max(value, floor)) - math.log10(floor) for value in picked]
        return "".join(self.bars[round(log / max(*logs, 1.0) * (len(self.bars) - 1))] for log in logs)

    def _fix(self, fix: Fix, first: bool) -> Iterator[Text]:
        patch = fix.patch or fix.library_patch or ""
        if first or patch:
            yield Text()
        if fix.verified:
            yield from self._wrapped("fix: ", "bold green", _with_evidence(fix, "tested on the failing step: "))
        else:
            yield from self._wrapped("help: ", "bold cyan", _with_evidence(fix))
        if fix.caveat:
            yield from self._wrapped("     but: ", "yellow", fix.caveat)
        if fix.library_patch:
            yield from self._wrapped("     in: ", _GUTTER, f"the installed library's {', '.join(fix.file_hashes)}")
        for number, sign, row in _changed_lines(patch):
            style = "green" if sign == "+" else "red"
            yield _text((f"{number:>{len(self.margin)}} ", _GUTTER), (f"{sign} {row}", style))


def _with_evidence(fix: Fix, lead: str = "") -> str:
    return f"{fix.title} ({lead}{fix.evidence})" if fix.evidence else fix.title


def _window(row: str, start: int, end: int, room: int) -> tuple[str, int, int]:
    """Cut a long line down to the part round the span."""
    if len(row) > room and end > room - 3 and start > 8:
        cut = min(start - 4, len(row) - room + 3)
        row, start, end = "..." + row[cut:], start - cut + 3, end - cut + 3
    if len(row) > room:
        row = row[: room - 3] + "..."
    return row, start, min(end, len(row))


def _listing(noun: str, numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return f"{noun} {numbers[0]}"
    shown = [str(number) for number in numbers[:8]]
    last = f"{len(numbers) - len(shown)} more" if len(numbers) > len(shown) else shown.pop()
    return f"{noun}s {', '.join(shown)} and {last}"


def _changed_lines(patch: str) -> Iterator[tuple[int, str, str]]:
    old = new = 0
    for row in patch.split("\n"):
        row = row.rstrip("\r")
        if hunk := re.match(r"@@ -(\d+)\S* \+(\d+)", row):
            old, new = map(int, hunk.groups())
        elif old and row[:1] in ("-", "+", " ") and not row.startswith(("--- a/", "+++ b/")):
            if row[0] != " ":
                yield (old if row[0] == "-" else new), row[0], row[1:]
            old, new = old + (row[0] != "+"), new + (row[0] != "-")
