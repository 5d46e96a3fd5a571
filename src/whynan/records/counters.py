"""Where the program is by its own count: a trainer's step and epoch, and the variables of its loops."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from whynan.records import objects
from whynan.source import is_user_file
from whynan.source.syntax import parsed

_COUNTER = re.compile(r"((global|current|train)_)?(step|epoch|iteration|episode)(_(idx|index|num))?|iter_num")
# For each library, the attributes that lead from the `self` of one of its frames to a counter.
_LIGHTNING = {
    "epoch": "fit_loop.epoch_progress.current.processed",
    "batch_idx": "fit_loop.epoch_loop.batch_progress.current.processed",
    "global_step": "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed",
}
_TRAINERS = {
    "lightning": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "transformers": {"epoch": "state.epoch", "global_step": "state.global_step"},
    "stable_baselines3": {"num_timesteps": "num_timesteps"},
    "ignite": {"epoch": "state.epoch", "iteration": "state.iteration"},
}
_MAX_COUNTERS = 5


def counters() -> dict[str, int]:
    """The program's counters under its own names, outermost first."""
    found: dict[str, int] = {}
    for frame in reversed(objects.live_frames()):
        is_users = is_user_file(frame.f_code.co_filename)
        for name, number in _in_users_code(frame) if is_users else _in_library(frame):
            if (type(number) in (int, float) or objects.is_a(number, np.integer)) and abs(number) < math.inf:
                found.setdefault(name, int(number))
    return dict(list(found.items())[:_MAX_COUNTERS])


def _in_users_code(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """The variables of the loops that a frame is in, and those named like a counter.

    The latter must be set inside such a loop, or they may be left from another.
    """
    variables = frame.f_globals | objects.local_variables(frame)
    every = (node for node in parsed(frame.f_code.co_filename).nodes if isinstance(node, ast.For | ast.While))
    loops = [loop for loop in every if loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0)]
    for loop in loops:
        targets = ast.walk(loop.target) if isinstance(loop, ast.For) else ()
        names = [node.id for node in targets if isinstance(node, ast.Name) and node.id != "_"]
        yield from ((name, variables.get(name)) for name in names if type(variables.get(name)) is not float)
    for node in ast.walk(loops[0]) if loops else ():
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            path = ast.unparse(node).split(".")
            if _COUNTER.fullmatch(path[-1]):
                yield path[-1], objects.attribute_at(variables.get(path[0]), path[1:])


def _in_library(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """The counters of the trainer that a frame belongs to."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in ("keras", "tf_keras") and frame.f_code.co_name == "fit":
        variables = objects.local_variables(frame)
        yield "epoch", variables.get("epoch")
        yield "batch", variables.get("begin_step", variables.get("step"))
    for name, path in _TRAINERS.get(package, {}).items():
        yield name, objects.attribute_at(objects.local_variables(frame).get("self"), path.split("."))
