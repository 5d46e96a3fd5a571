"""Reports on disk: strict JSON, written atomically and checked when read."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import math
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from whynan.model.errors import InputError
from whynan.model.finding import Finding, Report
from whynan.reports.files import write_atomically
from whynan.reports.private import masked

SCHEMA = 1
MAX_REPORT_BYTES = 64 * 2**20
_NON_FINITE = ("NaN", "Infinity", "-Infinity")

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
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _decode_fields(kind, data, where)
    if origin is list and isinstance(data, list):
        return [_decode(arguments[0], item, where) for item in data]
    if origin is dict and isinstance(data, dict):
        return {key: _decode(arguments[1], item, where) for key, item in data.items()}
    return _decode_scalar(kind, data, where)


def _decode_fields(kind: type, data: dict[str, Any], where: str) -> Any:
    if kind is Finding and data.get("action", "stop") != "stop":
        data = {"level": "warning"} | data  # for a report from before there were levels
    for field in dataclasses.fields(kind):
        if field.default is field.default_factory is dataclasses.MISSING and field.name not in data:
            raise InputError(f'{where} has no "{field.name}"')
    hints = _hints(kind)
    return kind(**{key: _decode(hints[key], item, f'"{key}"') for key, item in data.items() if key in hints})


def _decode_scalar(kind: Any, data: Any, where: str) -> Any:
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    if kind is float and data in _NON_FINITE:
        return float(data)
    if isinstance(kind, enum.EnumMeta) and data in list(kind):
        return kind(data)
    raise InputError(f"{where} cannot be {json.dumps(data)[:40]}")


def write_json(path: Path, item: Any) -> None:
    """Write a report, or another result, with its secrets masked."""
    write_atomically(path, json.dumps(to_json(masked(item)), indent=1, allow_nan=False) + "\n")


def save_report(report: Report, json_path: Path | None, html_path: Path | None) -> None:
    """Write the report in each form that was asked for."""
    try:
        if json_path:
            write_json(json_path, report)
        if html_path:
            from whynan.reports.html import render

            write_atomically(html_path, render(masked(report)))
    except OSError as error:
        raise InputError(f"the report could not be saved: {error.strerror}") from None


def read_json(path: Path, max_bytes: int) -> Any:
    """Parse a file that anyone may have written. Raises `InputError` if it is missing, too large or not JSON."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise ValueError(f"it is larger than {max_bytes >> 20} MB")
        return json.loads(content)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as whynan's JSON: {error}") from None


def read_report(path: Path) -> Report:
    """Read a report of this release or an earlier one. Raises `InputError` for any other file."""
    data = read_json(path, MAX_REPORT_BYTES)
    if not isinstance(data, dict) or not isinstance(data.get("schema"), int) or "findings" not in data:
        raise InputError(f'{path} is not a whynan report: it needs "schema" and "findings"')
    if data["schema"] > SCHEMA:
        raise InputError(f"{path} has schema {data['schema']}, and this whynan reads up to {SCHEMA}. Upgrade whynan")
    try:
        return from_json(Report, data)
    except InputError as error:
        raise InputError(f"{path} is damaged: {error}") from None
