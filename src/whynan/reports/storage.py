"""Reports on disk: strict JSON, written atomically and checked when read."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import math
import os
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from whynan.model.errors import InputError
from whynan.model.finding import Finding, Report

SCHEMA = 1
MAX_REPORT_BYTES = 64 * 2**20
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

T = TypeVar("T")


def to_json(item: Any) -> Any:
    """Turn dataclasses into plain data. JSON has no NaN or Inf, so they become strings."""
    if isinstance(item, float) and not math.isfinite(item):
        return json.dumps(item)
    if dataclasses.is_dataclass(item):
        return {field.name: to_json(getattr(item, field.name)) for field in dataclasses.fields(item)}
    if isinstance(item, dict):
        return {key: to_json(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [to_json(value) for value in item]
    return item


def from_json(kind: type[T], data: Any, where: str = "the top level") -> T:
    """The inverse of `to_json`. Unknown keys are ignored, so that later releases can add fields."""
    return typing.cast(T, _decode(kind, data, where))


_hints = functools.cache(typing.get_type_hints)


def _decode(kind: Any, data: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return data
    if origin in (typing.Union, types.UnionType):
        return None if data is None else _decode(arguments[0], data, where)
    if origin is typing.Literal and data in arguments:
        return data
    if isinstance(kind, enum.EnumMeta) and data in list(kind):
        return kind(data)
    if origin is list and isinstance(data, list):
        return [_decode(arguments[0], item, where) for item in data]
    if origin is dict and isinstance(data, dict):
        return {key: _decode(arguments[1], item, where) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        hints = _hints(kind)
        if kind is Finding and data.get("action", "stop") != "stop":
            data = {"level": "warning"} | data
        for field in dataclasses.fields(kind):
            if field.default is field.default_factory is dataclasses.MISSING and field.name not in data:
                raise InputError(f'{where} has no "{field.name}"')
        return kind(**{key: _decode(hints[key], item, f'"{key}"') for key, item in data.items() if key in hints})
    if kind is float and isinstance(data, str) and data in _NON_FINITE:
        return _NON_FINITE[data]
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    raise InputError(f"{where} cannot be {json.dumps(data)[:40]}")


def check_writable(path: Path) -> None:
    """Refuse a path now, rather than after hours of training."""
    folder = path.absolute().parent
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if _is_stream(path):
        return
    try:
        _scratch(path).touch()
        _scratch(path).unlink()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """Leave either the old file or the whole new one."""
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    if _is_stream(path):
        path.write_bytes(data)
        return
    scratch = _scratch(path)
    try:
        scratch.write_bytes(data)
        scratch.replace(path.resolve())
    finally:
        scratch.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()  # renaming over /dev/null or a pipe would destroy it


def _scratch(path: Path) -> Path:
    return path.resolve().with_name(f".{path.name[:100]}.{os.getpid()}.tmp")


def write_json(path: Path, item: Any) -> None:
    write_atomically(path, json.dumps(to_json(item), indent=1, allow_nan=False) + "\n")


def read_report(path: Path) -> Report:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_REPORT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_REPORT_BYTES:
        raise InputError(f"{path} is not a whynan report: it is larger than {MAX_REPORT_BYTES >> 20} MB")
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a whynan report: it is not valid JSON ({error})") from None
    if not isinstance(data, dict) or not isinstance(data.get("schema"), int) or "findings" not in data:
        raise InputError(f'{path} is not a whynan report: it needs "schema" and "findings"')
    if data["schema"] > SCHEMA:
        raise InputError(f"{path} has schema {data['schema']}, and this whynan reads up to {SCHEMA}. Upgrade whynan")
    try:
        return from_json(Report, data)
    except InputError as error:
        raise InputError(f"{path} is damaged: {error}") from None
