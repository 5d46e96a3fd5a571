"""`whynan rerun`."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
from pathlib import Path

import click

from whynan.cli._programs import ReportCommand
from whynan.model.errors import InputError


@click.command("rerun", cls=ReportCommand, short_help="Go straight back to a run's failing step, and diagnose it.")
@click.argument("run", required=False, type=Path)
@click.option("--json", "json_path", type=Path, metavar="PATH", help="Write the report as JSON.")
@click.pass_context
def command(ctx: click.Context, run: Path | None, json_path: Path | None) -> None:
    """Start the command of a RUN again, put its failing step in place, and follow bad data back to its line.

    RUN is a name in .whynan, a folder or a report, and by default the latest. Run this in the folder where it was
    started. No file is changed. It exits with 3 if the fault comes back. COMMAND is needed where a secret was masked.
    """
    from whynan.launch import rerun, trying
    from whynan.reports import files, kept, private, storage
    from whynan.reports.closing import next_step
    from whynan.runtime.run import FOUND

    path = kept.report_path(run, of_rerun=False)
    old = storage.read_report(path)
    if json_path:
        files.check_writable(json_path)
        if json_path.resolve() == path.resolve():
            raise InputError(f"cannot write {json_path}: it is the report to read")
    if not old.findings:
        raise InputError(f"{path} has no finding, so there is no step to go back to")
    if path.name == kept.REPORT and (path.parent / kept.STATE).is_dir():
        old.kept = str(path.parent.absolute())  # it may have been copied from another machine
    again = shlex.join(["whynan", "rerun", *([str(run)] if run else [])])
    program = ctx.meta["whynan.target"] or trying.stored_command(old, again)
    trying.say(f"running again: {shlex.join(private.mask_command(program))}")
    new = dataclasses.replace(rerun.rerun(old, program), kept=old.kept)
    storage.save_report(new, json_path, None)
    if not rerun.has_come_back(new, old):
        ctx.exit(2 if new.exit_status else 0)
    if new.kept:
        with contextlib.suppress(OSError):
            storage.write_json(Path(new.kept, kept.RERUN_REPORT), new)
            trying.say(f"next: {next_step(new.findings[0], may_rerun=False)}")
    ctx.exit(FOUND)
