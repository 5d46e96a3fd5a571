"""A run's options: those that were given, and for the rest `[tool.whynan]` in the nearest pyproject.toml."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import glob
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from whynan.model.errors import InputError
from whynan.model.options import POLICIES, SPIKE_POLICIES, Destination, Options
from whynan.reports import kept
from whynan.reports.files import check_writable, is_saved_folder
from whynan.runtime.paths import fill_in
from whynan.runtime.trackers import TRACKERS

_MAX_BYTES = 2**20


def options(**given: Any) -> Options:
    """The options of a run. An argument that is None was not given."""
    return options_from({"keep": True} | resolve(**given))


def options_from(settings: dict[str, Any]) -> Options:
    names = {field.name for field in dataclasses.fields(Options)}
    if "capsule" in settings:
        from whynan.reports.capsule import check_destination

        check_destination(Path(settings["capsule"]))
    chosen = {name: value for name, value in settings.items() if name in names}
    chosen["keep"] = kept.new_folder() if settings.get("keep") else None
    return Options(**chosen)


def resolve(**given: Any) -> dict[str, Any]:
    """The checked settings by their Python names, with absolute paths."""
    settings = _nearest_table()
    for name, value in given.items():
        if value is not None and value != ():
            settings[name] = _checked(name, name, value, Path.cwd())
    return settings


def _nearest_table() -> dict[str, Any]:
    start = Path(os.environ.get("WHYNAN_FOLDER") or Path.cwd())
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if not os.path.isfile(path):
            continue
        if not _is_trusted(path):
            _pass_over(path)
        elif (table := _read_table(path)) is not None:
            return _checked_table(table, path)
    return {}


def _is_trusted(path: Path) -> bool:
    """Whether the file is the user's own or root's, or lies in a folder that the user has named as trusted.

    Settings can import a module and overwrite files. Anyone may leave some in a shared folder such as /tmp.
    """
    if not hasattr(os, "geteuid") or str(path.parent) in map(os.path.realpath, _trusted_folders()):
        return True
    user = os.geteuid() or os.environ.get("SUDO_UID")
    return {str(path.lstat().st_uid), str(path.stat().st_uid)} <= {"0", str(user)}


def _trusted_folders() -> Iterable[str]:
    return filter(None, os.environ.get("WHYNAN_TRUST", "").split(os.pathsep))


@functools.cache
def _pass_over(path: Path) -> None:
    """Say once that a file's table is not used. Nothing in such a file may stop the run."""
    from whynan.reports.live import LivePrinter

    with contextlib.suppress(InputError):
        if _read_table(path) is not None:
            LivePrinter(sys.stderr).say(
                f"[tool.whynan] in {path} is not used, as the file belongs to another user. "
                f"If you trust it, set WHYNAN_TRUST={shlex.quote(str(path.parent))}"
            )


def _read_table(path: Path) -> Any:
    """What the file has under `tool.whynan`, or None."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_BYTES:
        raise InputError(f"cannot read {path}: it is larger than {_MAX_BYTES >> 20} MB")
    if b"whynan" not in content.replace(b"\0", b""):  # what is wrong with other tools' settings must not stop a run
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: TOML must be saved as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"cannot read {path}: it is not valid TOML ({error})") from None
    return tools.get("whynan") if isinstance(tools, dict) else None


def _checked_table(table: Any, path: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"tool.whynan in {path} must be a table, under the heading [tool.whynan]")
    settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in _CHECKS:
            keys = [name.replace("_", "-") for name in _CHECKS]
            raise InputError(f"[tool.whynan] in {path} has the unknown key {key!r}. {_suggest(key, keys)}")
        if name in settings:
            raise InputError(f"[tool.whynan] in {path} sets {key} twice")
        settings[name] = _checked(name, f"{key} in [tool.whynan] of {path}", value, path.parent)
    return settings


def _checked(name: str, called: str, value: Any, folder: Path) -> Any:
    try:
        return _CHECKS[name](value, folder)
    except InputError as error:
        raise InputError(f"{called} {error}") from None


def _suggest(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.8)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}"


def _one_of(choices: tuple[str, ...]) -> Callable[[Any, Path], str]:
    def check(value: Any, folder: Path) -> str:
        if value not in choices:
            raise InputError(f"must be one of {', '.join(choices)}, not {value!r}")
        return value

    return check


def _count(value: Any, folder: Path) -> int:
    if isinstance(value, bool) or not hasattr(value, "__float__") or not value >= 1:
        raise InputError(f"must be a number of at least 1, not {value!r}")
    return value


def _flag(value: Any, folder: Path) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"must be true or false, not {value!r}")
    return value


def _output(value: Any, folder: Path) -> str:
    if not isinstance(value, str | os.PathLike) or not _is_path(os.fspath(value)):
        raise InputError(f"must be a path, not {value!r}")
    return os.path.join(folder, os.path.expanduser(fill_in(os.fspath(value))))


def _is_path(text: str) -> bool:
    return bool(text) and "\0" not in text


def _texts(value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) and _is_path(item) for item in items):
        raise InputError(f"must be a list of names in quotes, not {value!r}")
    return items


def _patterns(value: Any, folder: Path) -> tuple[str, ...]:
    base = glob.escape(str(folder))
    return tuple(os.path.normpath(os.path.join(base, os.path.expanduser(item))) for item in _texts(value))


def _folders(value: Any, folder: Path) -> tuple[str, ...]:
    folders = tuple(os.path.normpath(folder / os.path.expanduser(item)) for item in _texts(value))
    for path in folders:
        if not os.path.isdir(path):
            raise InputError(f"names {path}, which is not a folder")
    return folders


def _writable(value: Any, folder: Path) -> str:
    path = _output(value, folder)
    if is_saved_folder(Path(path)):
        return path
    try:
        check_writable(Path(path))
    except InputError as error:
        raise InputError(f"is no use: {error}") from None
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"must be a file, and {path} is not")
    return path


def _destinations(value: Any, folder: Path) -> tuple[Destination, ...]:
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    for item in items:
        is_named = isinstance(item, str) and (item in TRACKERS or re.fullmatch(r"[\w.]+:\w+", item))
        if not is_named and not callable(item):
            raise InputError(f"must be one of {', '.join(TRACKERS)} or a module:function, not {item!r}")
    return items


def _causes(value: Any, folder: Path) -> tuple[str, ...]:
    from whynan.causes import CAUSES

    for cause in _texts(value):
        if cause not in CAUSES:
            raise InputError(f"names {cause!r}, which is not a cause. {_suggest(cause, CAUSES)}")
    return tuple(_texts(value))


# Each check is given the value and the folder that its paths start from.
_CHECKS: dict[str, Callable[[Any, Path], Any]] = {
    "ignore_paths": _patterns,
    "ignore_causes": _causes,
    "project": _folders,
    "on_nan": _one_of(POLICIES),
    "on_spike": _one_of(SPIKE_POLICIES),
    "max_failures": _count,
    "json": _output,
    "html": _output,
    "capsule": _output,
    "save_on_stop": _writable,
    "send_to": _destinations,
    "time_limit": _count,
    "keep": _flag,
    "keep_nans": _flag,
    "light": _flag,
    "pdb": _flag,
    "strict": _flag,
}
