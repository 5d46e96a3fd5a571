"""What was asked for, and the trials that it comes to."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
from dataclasses import dataclass, field

from whynan.kernels.backend import DTYPES, Backend, Direction, Kernel, Round, Setting
from whynan.model.errors import InputError

FRAMEWORKS = ("torch", "tensorflow", "jax")
DEFAULT_BUDGET_S = 90.0
_DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")


@dataclass
class Request:
    """The options of `whynan probe`."""

    device: str | None = None
    ops: list[str] = field(default_factory=list)
    full: bool = False
    eager_only: bool = False
    keep_nans: bool = False
    timeout: float = 30.0  # for one experiment; one that compiles gets four times as long
    budget: float | None = DEFAULT_BUDGET_S  # no experiment starts after this many seconds


@dataclass
class Job:
    kernel: Kernel
    setting: Setting
    sizes: dict[str, int]


class NoSuchOp(InputError):
    """Another framework may have it."""


def jobs(backend: Backend, request: Request) -> list[Job]:
    """Every experiment of a sweep, in order."""
    kernels = _select(backend, request)
    planned = []
    for one in _every_round(backend) if request.full else backend.rounds:
        if request.eager_only and one.setting.execution != "eager":
            continue
        chosen = kernels
        if one.only is not None:  # a costly round: one mode of a few ops, or of those asked for
            firsts = {kernel.op: kernel for kernel in reversed(kernels) if request.ops or kernel.op in one.only}
            chosen = [kernel for kernel in kernels if firsts.get(kernel.op) is kernel]
        for kernel in chosen:
            if one.setting.layout == "channels_last" and "channels" not in kernel.sizes("small"):
                continue
            distinct = dict.fromkeys(tuple(kernel.sizes(scale).items()) for scale in one.scales)
            planned += [Job(kernel, one.setting, dict(sizes)) for sizes in distinct]
    return planned


def _every_round(backend: Backend) -> list[Round]:
    choices = itertools.product(backend.executions, _DIRECTIONS, backend.layouts, DTYPES)
    return [Round(Setting(dtype, direction, execution, layout)) for execution, direction, layout, dtype in choices]


def unmatched(backend: Backend, request: Request) -> list[str]:
    """A complaint about each `--op` that names nothing in this catalogue."""
    complaints = []
    for pattern in request.ops:
        if not _matches(backend, pattern):
            close = difflib.get_close_matches(pattern, {kernel.op for kernel in backend.kernels})
            hint = f". Did you mean {' or '.join(close)}?" if close else ""
            complaints.append(f"no op in the catalogue matches {pattern!r}{hint}")
    return complaints


def _select(backend: Backend, request: Request) -> list[Kernel]:
    wanted = {op for pattern in request.ops or ["*"] for op in _matches(backend, pattern)}
    if not wanted:
        raise NoSuchOp("; ".join(unmatched(backend, request)))
    return [kernel for kernel in backend.kernels if kernel.op in wanted]


def _matches(backend: Backend, pattern: str) -> set[str]:
    """A pattern is a name or a glob. One that matches nothing that way may be part of a name."""
    names = {kernel.op for kernel in backend.kernels}
    bare = pattern.rpartition(".")[2].lower()  # as in F.conv2d
    whole = {name for name in names if fnmatch.fnmatchcase(name.lower(), bare)}
    return whole or {name for name in names if bare and bare in name.lower()}
