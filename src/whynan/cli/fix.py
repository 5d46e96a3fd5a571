"""`whynan fix`: show, test or apply the patch of a saved report."""

from __future__ import annotations

import dataclasses
import hashlib
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import click

from whynan.cli._programs import ReportCommand
from whynan.model.errors import InputError
from whynan.model.finding import Finding, Fix, Report
from whynan.reports import kept, private, storage
from whynan.reports.text import printable

NO_PATCH = 1
FAILED_ITS_TEST = 3


@click.command("fix", cls=ReportCommand, short_help="Show, test or apply the patch of a saved report.")
@click.argument("run", metavar="[RUN|REPORT.json]", required=False, type=Path)
@click.option("--apply", "applies", is_flag=True, help="Change the file, unless it has changed since the run.")
@click.option("--test", "tests", is_flag=True, help="First run the patched program. That changes no file.")
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="Test from the start, for N steps.",
)
@click.pass_context
def command(ctx: click.Context, run: Path | None, applies: bool, tests: bool, steps: int | None) -> None:
    """Print the first verified patch of a report, or by default of the latest run, as a unified diff.

    Run it in the folder where the program was started. It exits with 1 if the report has no verified patch, and with
    3 if the patch fails --test. That runs the report's command, or COMMAND, which is needed where a secret was masked.
    """
    from whynan.launch.trying import stored_command, usual_options
    from whynan.source import ownership

    path, program = kept.report_path(run), ctx.meta["whynan.target"]
    if not tests and (steps or program):
        raise click.UsageError(f"{'--steps' if steps else 'a command after the report'} is only for --test")
    report = storage.read_report(path)
    finding, fix, patch = _first_patch(report)
    if not fix.patch:
        if applies or tests:
            raise InputError(
                "the patch is for an installed library, which whynan never changes. `whynan fix` prints it"
            )
        _show(fix, patch)
        _say("This is for an installed library. Send it to its authors, or use `git apply` in its site-packages.")
        return
    if applies or tests or private.MASK in patch:  # the file holds the secrets that a patch needs to apply
        ownership.set_project(usual_options().project)
        edit = _edit_for(patch, fix.file_hashes)
        patch = edit.patch
    if tests:
        from whynan.launch.retest import retest

        again = f"whynan fix {shlex.quote(str(path))} --test"
        report = dataclasses.replace(report, command=program or stored_command(report, again))
        _say(f"Testing the patch: {shlex.join(private.mask_command(report.command))}")
        passed, summary = retest(report, finding, edit.target, edit.new, steps)
        _say(f"test {'passed' if passed else 'failed'}: {summary}.")
        if not passed:
            _say("Nothing was changed.")
            raise SystemExit(FAILED_ITS_TEST)
    if applies:
        _apply(_edit_for(patch, fix.file_hashes))  # the file may have been edited during the test
    _show(fix, patch)
    _say(f"Changed {edit.name}." if applies else "Add --apply to make this change.")


def _first_patch(report: Report) -> tuple[Finding, Fix, str]:
    """The first verified patch. With none, print the advice and exit.

    A note is passed over where there is something graver, as its patch would be taken for the cure of that.
    """
    findings = [*report.findings, *report.hazards]
    findings = [finding for finding in findings if finding.level != "note"] or findings
    fixes = [(finding, fix) for finding in findings for fix in finding.fixes if not fix.failed]
    for finding, fix in fixes:
        if fix.verified and (patch := fix.patch or fix.library_patch):
            return finding, fix, patch
    _say("This report has no verified patch." if findings else "This report has no finding, so nothing to fix.")
    for _, advice in fixes:
        _say(f"help: {advice.title}")
    raise SystemExit(NO_PATCH)


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


def _show(fix: Fix, patch: str) -> None:
    _say(f"fix: {fix.title} (tested on the failing step: {fix.evidence})")
    if fix.caveat:
        _say(f"but: {fix.caveat}")
    if sys.stdout.isatty():
        click.echo("\n".join(printable(row.rstrip("\r")) for row in patch.rstrip("\n").split("\n")))
    else:  # byte for byte, for `git apply`
        click.echo(patch.encode("utf-8", "backslashreplace"), nl=False)


class _Edit(NamedTuple):
    """What a patch does to its file."""

    name: str  # as the patch has it
    target: Path
    patch: str  # with any masked secret put back
    old: bytes
    new: bytes


def _edit_for(patch: str, hashes: dict[str, str]) -> _Edit:
    """Apply the patch in memory. The file must be in the user's project, and be as it was during the run."""
    from whynan.fixes import diffs
    from whynan.fixes.script import encoding_of
    from whynan.source.ownership import is_user_file, may_patch

    name = diffs.file_of(patch)
    target = Path(name).resolve()
    if not may_patch(target, Path.cwd()):
        raise InputError(f"the patch is for {name}, which is outside this folder and its project. Nothing was changed")
    if not is_user_file(str(target)):
        raise InputError(f"the patch is for {name}, which belongs to an installed library. Nothing was changed")
    if not target.is_file():
        raise InputError(f"there is no {name} here. Run this in the folder where the program was started")
    try:
        old = target.read_bytes()
        if hashlib.sha256(old).hexdigest() != hashes.get(name):
            raise InputError(f"{name} has changed since the run, so the patch was not applied")
        encoding = encoding_of(old)
        text = old.decode(encoding)
        patch = private.unmask(patch, text)
        return _Edit(name, target, patch, old, diffs.applied(patch, text).encode(encoding))
    except OSError as error:
        raise InputError(f"cannot change {name}: {error.strerror}") from None
    except (SyntaxError, UnicodeError):
        raise InputError(f"the patch is damaged: it does not fit the encoding of {name}") from None


def _apply(edit: _Edit) -> None:
    """Write into the file itself, so that it keeps its owner, its mode and its links."""
    try:
        try:
            _overwrite(edit.target, edit.new)
        except BaseException:
            _overwrite(edit.target, edit.old)  # this needs no new room, so it works on a full disk
            raise
    except OSError as error:
        raise InputError(f"cannot change {edit.name}: {error.strerror}") from None


def _overwrite(target: Path, content: bytes) -> None:
    with target.open("r+b") as file:
        file.write(content)
        file.truncate()
