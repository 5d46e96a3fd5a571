"""`whynan explain`: an error message, a training log, or a cause."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from whynan.model.errors import InputError

if TYPE_CHECKING:
    from whynan.explain.explanation import Explanation


@click.command("explain", short_help="Explain an error message, a training log or a cause.")
@click.argument("subject", metavar="LOG|-|CAUSE")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Also write the result as JSON.")
def command(subject: str, json_path: Path | None) -> None:
    """Explain the NaN in a LOG, or in an error pasted to standard input (-), or print the page of a CAUSE.

    Exits with 0 when something matched, 1 when nothing did, and 2 when the log cannot be read.
    """
    from whynan import causes
    from whynan.reports import files, storage

    if json_path:
        files.check_writable(json_path)
        if os.path.isfile(subject) and json_path.exists() and json_path.samefile(subject):
            raise InputError(f"--json {json_path} would overwrite the log")
    cause = subject.lower().replace("_", "-")
    if cause in causes.CAUSES and not os.path.isfile(subject):
        if json_path:
            storage.write_json(json_path, {"schema": 1, "matches": [], "cause": cause, "page": causes.page(cause)})
        _show_page(causes.page(cause))
        return

    from whynan.explain.display import format_explanation

    name = "<stdin>" if subject == "-" else subject
    explanation = _read(subject, name)
    if json_path:
        storage.write_json(json_path, explanation)
    text = format_explanation(explanation, name, min(shutil.get_terminal_size((110, 24)).columns, 110))
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "replace").decode(encoding), color=False if os.environ.get("NO_COLOR") else None)
    sys.exit(0 if explanation.matches else 1)


def _read(subject: str, name: str) -> Explanation:
    from whynan.explain import explain

    try:
        if subject != "-":
            with open(subject, "rb") as file:
                return explain(file, name)
        if not sys.stdin.isatty():
            return explain(sys.stdin.buffer, name)
        import io

        click.echo(f"Paste the error, then press {'Ctrl-Z and Enter' if os.name == 'nt' else 'Ctrl-D'}.", err=True)
        return explain(io.BytesIO(sys.stdin.buffer.read()), name)  # a terminal gives its end of file only once
    except IsADirectoryError:
        raise InputError(f"cannot read {name}: it is a folder. Name one log in it") from None
    except OSError as error:
        raise InputError(f"cannot read {name[:200]}: {error.strerror}{_suggestion(subject)}") from None


def _suggestion(subject: str) -> str:
    import difflib

    from whynan.causes import CAUSES

    if os.path.lexists(subject):
        return ""
    if close := difflib.get_close_matches(subject.lower(), CAUSES, 1, 0.7):
        return f". Did you mean the cause {close[0]}?"
    if len(subject.split()) > 2:
        return ". To explain a message, run `whynan explain -` and paste it"
    return "" if "." in subject or os.sep in subject else f". Nor is it a cause: {', '.join(CAUSES)}"


def _show_page(markdown: str) -> None:
    if not sys.stdout.isatty():
        click.echo(markdown, nl=False)
        return
    from rich.console import Console
    from rich.markdown import Markdown

    console = Console()
    console.print(Markdown(markdown, code_theme="ansi_dark"), width=min(console.width, 110))
