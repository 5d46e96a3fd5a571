"""The one place that decides which files are the user's own, and which of those a patch may name."""

from __future__ import annotations

import functools
import glob
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
# Where the hubs put the code that comes with a model.
_DOWNLOADS = tuple(part.replace("/", os.sep) for part in ("/transformers_modules/", "/.cache/torch/hub/"))
_project: tuple[str, ...] = ()


def set_project(folders: Iterable[str]) -> None:
    """Count these folders as the user's, wherever they are."""
    global _project
    _project = tuple(os.path.join(folder, "") for folder in folders)
    is_user_file.cache_clear()


def is_own_file(filename: str) -> bool:
    return filename.startswith(_OWN_FOLDER)


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    """Anything but installed packages, the standard library, generated code and whynan itself.

    An editable install leaves its files where they were, so they are the user's.
    """
    if filename.startswith("<"):
        return filename == "<stdin>" or filename.startswith(("<ipython-input", "<python-input"))
    if is_own_file(filename):
        return False
    inside = [filename[len(folder) - 1 :] for folder in _project if filename.startswith(folder)]
    if any(not _is_in_a_library_folder(rest) for rest in inside):  # a project may hold its own environment
        return True
    return not (_is_in_a_library_folder(filename) or filename.startswith(_STANDARD_LIBRARY) or installed_as(filename))


def _is_in_a_library_folder(path: str) -> bool:
    return any(folder in path for folder in _PACKAGE_FOLDERS + _DOWNLOADS)


def installed_as(filename: str) -> str | None:
    """A library's file as seen from its `site-packages`, or from the folder that `pip install --target` filled."""
    for folder in _PACKAGE_FOLDERS:
        if folder in filename:
            return filename.rpartition(folder)[2]
    folders = (os.path.join(entry, "") for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry))
    names = ((folder, filename[len(folder) :]) for folder in folders if filename.startswith(folder))
    return next((name for folder, name in names if name.partition(os.sep)[0] in _installed_in(folder)), None)


@functools.lru_cache(maxsize=256)
def _installed_in(folder: str) -> frozenset[str]:
    records = glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD"))
    readable = (Path(record) for record in records if os.access(record, os.R_OK))
    lines = (line for record in readable for line in record.read_text("utf-8", "replace").splitlines())
    return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)


def may_patch(path: Path, start: Path) -> bool:
    """Whether a file lies in the project of a program that was started in `start`."""
    path = path.resolve()
    return any(path.is_relative_to(folder.resolve()) for folder in _project_folders(start))


def _project_folders(start: Path) -> Iterator[Path]:
    yield start
    yield from map(Path, _project)
    marked = (up for up in start.parents if os.path.exists(up / ".git") or os.path.exists(up / "pyproject.toml"))
    if (root := next(marked, None)) and root != Path.home() and not os.path.exists(start / ".git"):
        yield root
    yield from _editable_installs()


def _editable_installs() -> Iterator[Path]:
    import importlib.metadata  # these are slow to import, and most files are in the folder where the program started
    import json
    import urllib.parse
    import urllib.request

    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield Path(urllib.request.url2pathname(urllib.parse.urlparse(origin["url"]).path))
