"""`whynan probe`."""

from __future__ import annotations

from pathlib import Path

import click

_ALIASES = {"pytorch": "torch", "tf": "tensorflow"}


class _Framework(click.Choice):  # type: ignore[type-arg]
    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(_ALIASES.get(value.lower(), value.lower()), param, ctx)


@click.command("probe")
@click.option(
    "--framework",
    "frameworks",
    type=_Framework(["torch", "tensorflow", "jax"]),
    multiple=True,
    help="May be repeated.  [default: each one that is installed]",
)
@click.option("--device", metavar="D", help="Such as cpu, cuda or cuda:1.  [default: the GPU, if there is one]")
@click.option(
    "--op", "ops", metavar="NAME", multiple=True, help="Only this op, or those like '*pool*'. May be repeated."
)
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Write every fault and reproducer here.")
@click.option("--full", is_flag=True, help="Every dtype, layout and compiler for every op, with no time limit.")
@click.option("--eager-only", is_flag=True, help="Leave out torch.compile, tf.function, XLA and jax.jit.")
@click.option("--keep-nans", is_flag=True, help="Probe under whynan.keep_nans(), to see what it leaves.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=30.0,
    show_default=True,
    metavar="SECONDS",
    help="When a kernel counts as hung. A compiled one gets four times as long.",
)
@click.pass_context
def command(
    ctx: click.Context,
    frameworks: tuple[str, ...],
    device: str | None,
    ops: tuple[str, ...],
    json_path: Path | None,
    full: bool,
    eager_only: bool,
    keep_nans: bool,
    timeout: float,
) -> None:
    """Find the kernels on this machine that lose a NaN.

    Exits with 1 when it finds a fault, or a kernel that crashes or hangs.
    """
    from whynan.kernels.probe import display, plan, sweep
    from whynan.model.errors import InputError
    from whynan.reports import files, storage

    if not timeout > 0:
        raise InputError("--timeout must be a number of seconds")
    if json_path:
        files.check_writable(json_path)
    budget = None if full else plan.DEFAULT_BUDGET_S
    request = plan.Request(device, list(ops), full, eager_only, keep_nans, timeout, budget)
    try:
        with display.progress_bar() as progress:
            results = sweep.probe(frameworks, request, progress)
    except KeyboardInterrupt:
        ctx.exit(130)  # Click would give 1, which means that a fault was found
    display.show(results, request)
    if json_path:
        try:
            storage.write_json(json_path, results)
        except OSError as error:
            raise InputError(f"cannot write {json_path}: {error.strerror}") from None
    ctx.exit(1 if results.faults or results.crashes else 0)
