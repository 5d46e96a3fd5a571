"""`whynan run`."""

from __future__ import annotations

import click

from whynan.cli._programs import ProgramCommand, program_of, report_path
from whynan.model.options import DEFAULT_MAX_FAILURES, DEFAULT_TIME_LIMIT_S, POLICIES, SPIKE_POLICIES


@click.command("run", cls=ProgramCommand)
@click.option("--on-nan", type=click.Choice(POLICIES), help="What to do about a NaN.  [default: stop]")
@click.option("--on-spike", type=click.Choice(SPIKE_POLICIES), help="What to do about a spike.  [default: warn]")
@click.option(
    "--max-failures",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"Stop a run once N steps in a row have failed or been thrown away.  [default: {DEFAULT_MAX_FAILURES}]",
)
@click.option("--light/--no-light", default=None, help="Check each update and record no op. `rerun` finds the line.")
@click.option("--json", metavar="PATH", help="Write the report as JSON.")
@click.option("--html", metavar="PATH", help="Write the report as a page.")
@click.option("--capsule", metavar="DIR", help="Save the failing step, with its batch and weights.")
@click.option("--save-on-stop", metavar="PATH", help="On a stop, save the weights and the optimizer's state.")
@click.option("--send-to", metavar="WHERE", multiple=True, help="tensorboard, wandb, mlflow or a module:function.")
@click.option(
    "--time-limit",
    type=click.FloatRange(min=1),
    metavar="SECONDS",
    help=f"End a diagnosis with what it has by then.  [default: {DEFAULT_TIME_LIMIT_S:g}]",
)
@click.option("--keep/--no-keep", default=None, help="Leave the report and a stop's state in .whynan.  [default: keep]")
@click.option("--keep-nans/--no-keep-nans", default=None, help="Make kernels that lose a NaN pass it on.")
@click.option("--pdb/--no-pdb", default=None, help="Open a debugger with the guilty operands.")
@click.option("--strict/--no-strict", default=None, help="Exit with 3 on any finding, and 2 if nothing was watched.")
@click.pass_context
def command(ctx: click.Context, /, **given: object) -> None:
    """Watch a program, and diagnose its first NaN.

    Exits with 3 when a finding ended the run, and otherwise with the program's own status.
    Paths may hold {job} and {rank}. Defaults come from [tool.whynan] in pyproject.toml.
    """
    from whynan.launch.process import exit_like
    from whynan.launch.supervisor import supervise
    from whynan.runtime import settings

    target = ctx.meta["whynan.target"]
    if target in ([], ["--"], ["-m"]):
        ctx.fail("name the program to watch, as in: whynan run train.py")
    program, chosen = program_of(target, "run"), settings.resolve(**given)
    json_path, html_path = (report_path(chosen.get(name), target) for name in ("json", "html"))
    exit_like(supervise(program, settings.options_from({"keep": True} | chosen), json_path, html_path))
