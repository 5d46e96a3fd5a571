"""`whynan explain`: an error message, a training log, a run's folder, or a cause."""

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


@click.command("explain", short_help="Explain an error message, a log, a run's folder or a cause.")
@click.argument("subject", metavar="LOG|FOLDER|-|CAUSE")
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Also write the result as JSON.")
@click.option("--html", "html_path", type=click.Path(path_type=Path), help="Also draw a folder's run as a page.")
def command(subject: str, json_path: Path | None, html_path: Path | None) -> None:
    """Explain the NaN in a LOG, or in an error pasted to standard input (-), or print the page of a CAUSE.

    Given the FOLDER of a run, say in which steps the NaN began, and which checkpoint is the last clean one.
    Exits with 0 when something was found, 1 when nothing was, and 2 when it could not be read.
    """
    from whynan import causes
    from whynan.reports import files, storage

    if os.path.isdir(subject):
        sys.exit(_explain_folder(Path(subject), json_path, html_path))
    if html_path:
        raise InputError(f"--html draws the folder of a run, and {subject[:200]} is no folder")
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
    _print(format_explanation(explanation, name, _width()))
    sys.exit(0 if explanation.matches else 1)


def _explain_folder(folder: Path, json_path: Path | None, html_path: Path | None) -> int:
    from whynan.explain.display import format_folder
    from whynan.explain.folder import explain_folder
    from whynan.launch.folders import refuse_overwriting
    from whynan.reports import files, html, storage

    refuse_overwriting(folder, json_path, html_path)
    for path in filter(None, (json_path, html_path)):
        files.check_writable(path)
    explanation = explain_folder(folder)
    if json_path:
        storage.write_json(json_path, explanation)
    if html_path:
        files.write_atomically(html_path, html.render_folder(explanation))
    _print(format_folder(explanation, _width()))
    if explanation.failed:
        return 0
    return 2 if explanation.gaps else 1


def _width() -> int:
    return min(shutil.get_terminal_size((110, 24)).columns, 110)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "replace").decode(encoding), color=False if os.environ.get("NO_COLOR") else None)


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
