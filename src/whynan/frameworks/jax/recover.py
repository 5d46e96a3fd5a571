"""Carry out a stop or a skip, by giving the results of a failed step their earlier values."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.dataflow import names
from whynan.frameworks.jax.record.computation import Computation
from whynan.frameworks.keras import compat as keras_compat
from whynan.frameworks.keras import saving, scopes
from whynan.model.step import Saver

_WAIT_S = 120  # for the other processes, whose diagnoses may take longer than this one's
_skips = itertools.count()  # across processes. Each has a barrier of its own


class Recovery:
    """The program may hold a step's results already, so they are changed in place."""

    def __init__(self) -> None:
        self.undone: set[int] = set()  # the ids of the arrays that were set back, until the adapter has seen them
        self._last_results: list[weakref.ref[Any]] = []

    def note_results(self, computation: Computation, results: Sequence[Any]) -> None:
        """Remember a sound step's results, to see which of them the next step is fed."""
        if len(computation.tape.calls) == 1 and all(array is not None for array in results):
            self._last_results = [weakref.ref(array) for array in results]

    def undo(self, failed: Computation, results: Sequence[Any], is_stop: bool = False) -> bool:
        """Set back the `results` of a step, of which those that the program has dropped are None.

        Returns whether that could be done. A stop may keep the program from ever receiving them, so it also fills
        the arrays that the step consumed.
        """
        plan = failed.plan
        old = self._earlier_values(failed, results) if results and plan.weights else {}
        if not old or any(arrays.is_gone(array) or arrays.is_gone(results[index]) for index, array in old.items()):
            return False
        if not is_stop and failed.spans_processes and not _all_processes_skip(failed):
            return False
        with compat.aside():
            for index, array in old.items():
                values = arrays.to_numpy(array)
                if results[index] is not None:
                    compat.replace_contents(results[index], values)
                if is_stop and index in plan.replaces and arrays.is_gone(failed.replaced(index)):
                    compat.replace_contents(failed.replaced(index), values)
        self.undone.update(id(array) for array in results if array is not None)
        self.note_results(failed, results)
        # Keras empties its variables during `fit`, and 3.9 does not fill them again after an exception.
        if is_stop and (model := scopes.running_model()) is not None and not keras_compat.is_stateless():
            model.jax_state_sync()
        return True

    def _earlier_values(self, failed: Computation, results: Sequence[Any]) -> dict[int, Any]:
        """What each result that is state held before the step. A random key moves on, so that a skip changes it."""
        plan = failed.plan
        old = {index: failed.before(index) for index in plan.replaces if plan.kinds[index] != "moving"}
        # Dataflow does not pair all state, such as a recurrent network's, but the last step shows what is fed back.
        given = set(map(id, failed.tape.sources))
        for index in failed.bad if len(self._last_results) == len(results) else ():
            array: Any = self._last_results[index]()
            if id(array) in given and np.shape(array) == np.shape(results[index]):
                old.setdefault(index, failed.tape.contents(array))
        return old


def _all_processes_skip(failed: Computation) -> bool:
    """Each sees only its own shards. A step of many calls is checked at moments that differ between them."""
    return len(failed.tape.calls) == 1 and compat.all_processes_reach(f"skip/{next(_skips)}", _WAIT_S)


def why_it_cannot_be_skipped(failed: Computation) -> str | None:
    if not failed.plan.weights:
        return "returns no new weights"
    return "is one of many in a compiled loop" if failed.plan.updates > 1 else None


def savers(failed: Computation) -> list[Saver]:
    """There is none where this process holds only a part of the state."""
    state = list(map(failed.replaced, failed.plan.replaces))
    if any(arrays.spans_processes(array) and not array.sharding.is_fully_replicated for array in state):
        return []
    size = sum(getattr(array, "nbytes", 0) for array in state)
    return saving.savers() or [Saver("state.npz", size, functools.partial(_save_state, failed))]


def _save_state(failed: Computation, path: str) -> str:
    """Save the state from which the step began, and return how to load it."""
    plan, (first, *others) = failed.plan, failed.tape.calls
    called = dict(zip(plan.weights, plan.names, strict=True))
    if not others:
        called = {index: names.of_arguments(first.program)[position] for index, position in plan.replaces.items()}
    state = {called.get(index) or f"array {index}": failed.before(index) for index in sorted(plan.replaces)}
    with open(path, "wb") as file, compat.aside():
        np.savez(file, **{name: _as_saved(arrays.to_numpy(array)) for name, array in state.items()})
    return f"`numpy.load(PATH)` gives its {len(state)} arrays by name, such as `{next(iter(state))}`."


def _as_saved(array: Any) -> Any:
    """NumPy's files know no bfloat16."""
    return array.astype(np.float32) if array.dtype.kind == "V" else array
