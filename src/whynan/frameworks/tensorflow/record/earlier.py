"""The values that a `tf.function`'s variables had in earlier steps, computed again from a copy on the host.

To hold such a value makes TensorFlow copy the variable when it is next written, so a step in the journal holds none.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.compat import Tensor
from whynan.frameworks.tensorflow.record.variables import Variable
from whynan.runtime.journal import Journal


class _Call(NamedTuple):
    run: Callable[[list[Tensor]], object]
    args: list[Any]  # tensors and `Variable`s
    given: dict[Variable, tuple[Any, str]]  # the value and device of each that no earlier call of the journal wrote


class Later(NamedTuple):
    """Stands for a variable's value after a call. Calling it gives that, or None if it cannot be computed."""

    state: Callable[[], dict[Variable, Tensor]]
    variable: Variable
    norm: float | None

    def __call__(self) -> Tensor | None:
        return self.state().get(self.variable)


class EarlierValues:
    """One thread's journal. A step goes into it if it writes the same variables as the step before."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self, _: object = None) -> None:
        self._journal = Journal()
        self._written: list[Variable] = []
        self._state: Callable[[], dict[Variable, Tensor]] | None = None  # after the latest call
        self._held: set[int] = set()  # the identities of the latest call's tensors, which are counted already

    def begin(self, run: Any, args: Sequence[Tensor], variables: dict[int, Variable], written: list[Variable]) -> bool:
        """Add a call that is about to be made, and let go of what it will write. Returns whether it was added."""
        journal, earlier, self._written = self._journal, self._written, written
        if written != earlier or journal.is_resting():
            journal.end()
            return False
        given = {i: v for i, v in variables.items() if getattr(v.value, "state", journal) is not self._state}
        tensors = [*(arg for i, arg in enumerate(args) if i not in variables), *map(Variable.current, given.values())]
        size = _size(tensor for tensor in tensors if compat.identity(tensor) not in self._held)
        self._held = set(map(compat.identity, tensors))
        if not journal.has_room(size):
            given, self._state = variables, None
            self._model = weakref.ref(args[max(variables)], self._forget)  # the journal must not outlive it
            for variable in written:
                variable.value = variable.current()  # which frees the last copy
            with journal.copying(_size(variable.value for variable in written)):
                for variable in written:
                    variable.value = functools.partial(tf.constant, variable.value.numpy())
        values = {variable: (variable.peek(), args[i].device) for i, variable in given.items()}
        journal.calls.append(_Call(run, [variables.get(i, arg) for i, arg in enumerate(args)], values))
        return True

    def returned(self, norms: dict[Variable, float]) -> None:
        """The call that was added last has written its variables."""
        journal = self._journal
        self._state = functools.cache(functools.partial(_state_after, journal, journal.calls, len(journal.calls)))
        for variable in self._written:
            variable.value = Later(self._state, variable, norms.get(variable))


def _state_after(journal: Journal, calls: list[_Call], count: int) -> dict[Variable, Tensor]:
    """Run the first `count` calls on scratch variables. It is empty if the function is gone, or there is no room."""
    journal.was_needed()
    handles: dict[Variable, Tensor] = {}
    try:
        for run, args, given in calls[:count]:
            for variable, (value, device) in given.items():
                with tf.device(device):
                    handles[variable] = kernels.scratch(kernels.known(value))
            run([handles[arg] if type(arg) is Variable else arg for arg in args])
        return {variable: kernels.read(handle, variable.dtype.as_datatype_enum) for variable, handle in handles.items()}
    except tf.errors.OpError:
        return {}


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(math.prod(compat.shape(tensor)) * tensor.dtype.size for tensor in tensors)
