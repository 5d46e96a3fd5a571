"""`whynan report`: show saved reports again."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from whynan.model.errors import InputError


@click.command("report", short_help="Show a saved report, in the terminal or as a page.")
@click.argument("paths", metavar="[RUN|REPORT.json]...", nargs=-1, type=Path)
@click.option("--html", "html_path", type=Path, metavar="PATH", help="Write the report as a page.")
@click.option("--json", "json_path", type=Path, metavar="PATH", help="Write the report, merged if there are several.")
def command(paths: tuple[Path, ...], html_path: Path | None, json_path: Path | None) -> None:
    """Show a saved report, by default the latest run's. Several, such as one from each machine, are merged."""
    from whynan.launch.merge import merge
    from whynan.reports import files, kept, storage
    from whynan.reports.terminal import print_report

    inputs = {path.resolve(): path for path in map(kept.report_path, paths or [None])}
    reports = [storage.read_report(path) for path in inputs.values()]
    for path in filter(None, (html_path, json_path)):
        files.check_writable(path)
        if path.resolve() in inputs:
            raise InputError(f"cannot write {path}: it is one of the reports to read")
    if html_path and json_path and html_path.resolve() == json_path.resolve():
        raise InputError(f"--html and --json both name {html_path}")

    report = reports[0] if len(reports) == 1 else merge(reports)
    storage.save_report(report, json_path, html_path)
    if not (report.findings or report.watched or report.warnings or report.coverage):
        click.echo("Nothing was watched in this run.")
    print_report(report, sys.stdout)
