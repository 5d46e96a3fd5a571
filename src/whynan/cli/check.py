"""`whynan check`."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path

import click

from whynan.cli._programs import ProgramCommand, program_of, report_path
from whynan.model.options import Options

_FROM_THE_TABLE = {"ignore_paths", "ignore_causes", "project", "strict", "keep_nans"}  # the rest is for whole runs


@click.command("check", cls=ProgramCommand, short_help="Run the first steps, and say what can go non-finite later.")
@click.option("--steps", type=click.IntRange(min=1), default=3, show_default=True, metavar="N", help="How many to run.")
@click.option("--json", metavar="PATH", help="Write the report as JSON.")
@click.option("--html", metavar="PATH", help="Write the report as a page.")
@click.option(
    "--search-seconds",
    type=click.IntRange(min=1),
    default=Options.search_seconds,
    show_default=True,
    metavar="N",
    help="How long to search for changes that make a step fail.",
)
@click.option(
    "--data-seconds",
    type=click.IntRange(min=0),
    default=Options.data_seconds,
    show_default=True,
    metavar="N",
    help="How long to go through the dataset. 0 leaves it out.",
)
@click.pass_context
def command(ctx: click.Context, /, steps: int, search_seconds: int, data_seconds: int, **given: object) -> None:
    """Run a program's first steps, end it, and list the hazards: places where a NaN can be born later.

    Each hazard has a witness, which is a change to the batch or the weights with which a step was run and did fail.
    In place of a script, name safetensors or PyTorch checkpoints, or their folders, to look through their tensors.
    Exits with 3 if there is a hazard, an error or a warning, and with 2 if no step was searched or whynan failed.
    Exemptions come from [tool.whynan] in pyproject.toml.
    """
    from whynan.launch.checkpoints import is_checkpoint
    from whynan.launch.process import exit_like
    from whynan.launch.trying import try_out
    from whynan.runtime import settings

    target = ctx.meta["whynan.target"]
    if target in ([], ["--"], ["-m"]):
        ctx.fail("name the program or the checkpoint to check, as in: whynan check train.py")
    chosen = settings.resolve(**given)
    json_path, html_path = (report_path(chosen[name], target) if given[name] else None for name in ("json", "html"))
    if is_checkpoint(Path(target[0])):
        if late := [word for word in target if word.startswith("-")]:
            ctx.fail(f"put {late[0]} before the checkpoint's name")
        ctx.exit(_check_files(list(map(Path, target)), json_path, html_path))
    kept = settings.options_from({name: chosen[name] for name in chosen.keys() & _FROM_THE_TABLE})
    options = dataclasses.replace(kept, check_steps=steps, search_seconds=search_seconds, data_seconds=data_seconds)
    exit_like(try_out(program_of(target, "check"), options, json_path, html_path))


def _check_files(paths: list[Path], json_path: Path | None, html_path: Path | None) -> int:
    from whynan.launch.checkpoints import check
    from whynan.launch.folders import refuse_overwriting
    from whynan.reports.live import LivePrinter
    from whynan.reports.storage import save_report
    from whynan.runtime.run import FOUND

    for path in paths:
        refuse_overwriting(path, json_path, html_path)
    report = check(paths)
    LivePrinter(sys.stderr).close(report)
    save_report(report, json_path, html_path)
    if report.hazards:
        return FOUND
    return 2 if report.coverage and report.coverage.gaps else 0  # what was not read is not known to be clean
