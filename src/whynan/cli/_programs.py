"""What the commands that start a program share."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

import click

from whynan.model.errors import InputError


class ProgramCommand(click.Command):
    """Keeps whynan's options apart from the program's, and `-- COMMAND` apart from `script.py`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {name for option in self.params if not getattr(option, "is_flag", False) for name in option.opts}
        position = 0
        while position < len(args) and args[position].startswith("-") and args[position] not in ("--", "-m"):
            position += 2 if args[position] in valued else 1
        ctx.meta["whynan.target"] = args[position:]
        return super().parse_args(ctx, args[:position])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(SCRIPT | -m MODULE | -- COMMAND)", "[ARGS]..."]


def report_path(name: str | None, target: list[str]) -> Path | None:
    """Check a path for a report before the program starts. `target` is the program and its arguments."""
    if name is None:
        return None
    from whynan.reports.files import check_writable

    path = Path(name)
    check_writable(path)
    if path.exists() and any(os.path.exists(word) and path.samefile(word) for word in target):
        raise InputError(f"the report would overwrite {path}, which the program is given")
    return path


def program_of(target: list[str], verb: str) -> list[str]:
    """The command for `script.py ARGS`, `-m module ARGS` or `-- COMMAND ARGS`."""
    first = target[0]
    if first == "--":
        return target[1:]
    if first != "-m" and not os.path.exists(first):
        hint = f". To watch a command, put -- before it: whynan {verb} -- {first} ..." if shutil.which(first) else ""
        raise InputError(f"cannot run {first}: there is no such script{hint}")
    if first != "-m" and os.path.isfile(first) and os.access(first, os.R_OK):
        with open(first, "rb") as file:
            if file.read(4) == b"\x7fELF":
                raise InputError(f"{first} is an executable, not a script. Put -- before it: whynan {verb} -- {first}")
    return [sys.executable, *target]


class ReportCommand(click.Command):
    """Takes a command after `--`, to run in the place of a report's own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["whynan.target"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND]"]
