"""Show a probe in the terminal: a progress bar on stderr, then the results on stdout."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from whynan.kernels.probe.plan import Request
from whynan.kernels.probe.results import Crash, Fault, Remark, Results, Sweep
from whynan.kernels.probe.sweep import Progress
from whynan.reports.text import printable

T = TypeVar("T")
Result = TypeVar("Result", Fault, Crash, Remark)
K = TypeVar("K", bound=Hashable)

_PIPE_WIDTH = 120


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """A log, which cannot redraw, gets one line for each framework instead."""
    console = Console(stderr=True, markup=False, highlight=False)
    bar = progress.Progress(console=console, transient=True, disable=not console.is_terminal)
    task, begun = bar.add_task(""), set()

    def update(framework: str, at: str, done: int, total: int) -> None:
        if framework not in begun and not console.is_terminal:
            console.print(f"whynan: probing {framework}...")
        begun.add(framework)
        bar.update(task, description=f"{framework}: {at:32.32}", completed=done, total=total)

    with bar:
        yield update


def show(results: Results, request: Request) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, _PIPE_WIDTH)
    # Reproducers are long, so they come first and the tables stay on the screen.
    for (framework, op), faults in _grouped(results.faults, lambda fault: (fault.framework, fault.op)).items():
        console.print(f"# {framework}: {op}", style="bold")
        console.print(faults[0].reproducer, soft_wrap=True)
    for crash in results.crashes:
        if crash.reproducer:
            console.print(f"# {crash.framework}: {crash.op} {crash.what}", style="bold")
            console.print(crash.reproducer, soft_wrap=True)
    for sweep in results.sweeps:
        _show_sweep(console, sweep, results)
    console.print(_verdict(results, request), style="bold")


def _show_sweep(console: Console, sweep: Sweep, results: Results) -> None:
    def say(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style)

    def own(results: list[Result]) -> list[Result]:
        return [result for result in results if result.framework == sweep.framework]

    if sweep.error:
        say(f"{sweep.framework} was not probed: {sweep.error}\n", "yellow")
        return
    versions = ", ".join(f"{name} {version}" for name, version in sweep.versions.items())
    say(f"{sweep.framework} on {sweep.device}: {versions}", "bold")
    say(f"{_count(sweep.ops, 'op')} in {_count(sweep.trials, 'experiment')}, {sweep.seconds:.0f} s")
    if faults := own(results.faults):
        console.print(_table(faults))
    for crash in own(results.crashes):
        say(f"{crash.op} {crash.what}, in {crash.call} ({crash.dtype}, {crash.direction}, {crash.execution})", "red")
    for title, remarks in (("Meant to drop NaN", results.documented), ("Could not run", results.skipped)):
        if groups := _grouped(own(remarks), lambda remark: remark.reason):
            parts = (f"{', '.join(one.op for one in group)} ({reason})" for reason, group in groups.items())
            say(f"{title}: {'; '.join(parts)}")
    for reason in dict.fromkeys(remark.reason for remark in own(results.unconfirmed)):
        say(f"Not confirmed: {reason}")
    if sweep.not_reached:
        say(f"Time ran out before the last {_count(sweep.not_reached, 'experiment')}. Use --op, or --full.", "yellow")
    for note in sweep.notes:
        say(f"Note: {note}")
    console.print()


def _table(faults: list[Fault]) -> Table:
    headers = ("op", "dtype", "planted", "got", "where", "boundary")
    table = Table(
        *(Column(header, overflow="fold") for header in headers),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    ordered = sorted(faults, key=lambda fault: fault.op)
    rows = _grouped(ordered, lambda fault: (fault.op, fault.planted, fault.operand, _where(fault), fault.boundary))
    for (op, planted, operand, where, boundary), group in rows.items():
        dtypes = " ".join(dict.fromkeys(fault.dtype.replace("float", "f") for fault in group))
        table.add_row(*map(Text, (op, dtypes, f"{planted} in {operand}", f"{group[0].got:.3g}", where, boundary)))
    return table


def _where(fault: Fault) -> str:
    unusual = [part for part in (fault.execution, fault.layout) if part not in ("eager", "contiguous")]
    return ", ".join([fault.direction, *unusual])


def _verdict(results: Results, request: Request) -> str:
    ops = len({(fault.framework, fault.op) for fault in results.faults})
    crashes = f" {_count(len(results.crashes), 'kernel')} crashed or hung." if results.crashes else ""
    if not ops:
        return f"No op that was tried loses a NaN{' under keep_nans' if request.keep_nans else ''}.{crashes}"
    found = f"{_count(ops, 'op')} can lose a NaN or an Inf{' even under keep_nans' if request.keep_nans else ''}."
    curable = not request.keep_nans and any(fault.framework != "jax" for fault in results.faults)
    advice = "\n`whynan probe --keep-nans` shows what is left under whynan.keep_nans()." if curable else ""
    return f"{found}{crashes} Each reproducer above has been run.{advice}"


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
