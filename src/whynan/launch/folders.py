"""Going through the files of a folder that the user has named, and keeping count of what could not be read."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

from whynan.model.errors import InputError
from whynan.ops.vocabulary import names

_NOT_THE_RUNS = names(".whynan .git .cache .venv site-packages node_modules __pycache__ __MACOSX")


def files_in(folder: Path, gaps: list[str]) -> Iterator[Path]:
    """Each file below `folder`. A link is followed unless it leads upwards, or to a folder that has been listed.

    Pipes and devices are left out, as reading one may never end. A broken link is kept, so that it is reported.
    """
    seen = set(folder.resolve().parents)
    for place, folders, files in os.walk(folder, onerror=lambda error: gaps.append(str(error)), followlinks=True):
        if (real := Path(place).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted({*folders} - _NOT_THE_RUNS, key=lambda name: (Path(place, name).is_symlink(), name))
        paths = (Path(place, name) for name in sorted(files))
        yield from (path for path in paths if os.path.isfile(path) or not os.path.exists(path))


@contextlib.contextmanager
def reading(path: Path, gaps: list[str]) -> Iterator[None]:
    """Turn a failure to read `path` into a gap, so that one bad file does not hide the others."""
    try:
        yield
    except InputError as error:
        gaps.append(str(error))
    except OSError as error:
        gaps.append(f"cannot read {error.filename or path}: {error.strerror}")
    except Exception as error:  # a parser can fail in any way on a damaged file
        gaps.append(f"{path} is damaged or cut short ({str(error)[:200]})")


def progress_bar(description: str) -> dict[str, Any]:
    """The arguments for a bar from `rich.progress` that shows only on a terminal, and leaves no trace."""
    console = Console(stderr=True)
    return {"description": description, "console": console, "transient": True, "disable": not sys.stderr.isatty()}


def refuse_overwriting(folder: Path, *reports: Path | None) -> None:
    """A report may replace an earlier report in the folder, but no other file there."""
    for report in filter(None, reports):
        if report.is_file() and folder.resolve() in report.resolve().parents:
            with report.open("rb") as file:
                if not file.read(64).startswith((b'{\n "schema"', b"<!doctype html>")):
                    raise InputError(f"the report would overwrite {report}, which is in the folder that is read")
