"""`whynan replay`."""

from __future__ import annotations

import sys
from pathlib import Path

import click


@click.command("replay")
@click.argument("folder", type=Path, metavar="DIR")
@click.option("--json", "json_path", type=Path, metavar="PATH", help="Write the report as JSON.")
def command(folder: Path, json_path: Path | None) -> None:
    """Diagnose a capsule again, without the program's code or data.

    Exits with 3 when the fault comes back, unless it is only a note.
    """
    from whynan.launch.replaying import replay
    from whynan.reports.files import check_writable
    from whynan.reports.storage import save_report
    from whynan.reports.terminal import print_report
    from whynan.runtime.run import FOUND

    if json_path:
        check_writable(json_path)
    report = replay(folder)
    save_report(report, json_path, None)
    print_report(report, sys.stderr)
    sys.exit(FOUND if report.stopped else 0)
