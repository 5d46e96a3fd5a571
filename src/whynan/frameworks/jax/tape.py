"""A run of the program's compiled calls, with what is needed to run them again."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from whynan.analysis.graph_trace import reachable
from whynan.frameworks.jax.arrays import is_float
from whynan.frameworks.jax.compat import ArrayImpl, Copies, Program, derivatives

OUTSIDE = -1
_MAX_CALLS = 2000
_MAX_BYTES = 2**28
_UPDATE_ROOM = 10  # an update takes a few times the calls and bytes of its gradient


class Ref(NamedTuple):
    """Output `position` of a call, or one of the tape's sources if `call` is OUTSIDE."""

    call: int
    position: int


class Call(NamedTuple):
    program: Program
    inputs: tuple[Any, ...]  # each a Ref, or a scalar that the program wrote out
    source: Any
    is_users: bool  # a function that the program jitted, as opposed to one of JAX's own


@dataclass(eq=False)
class Tape:
    """Holds what came from outside, and the results that nothing has consumed yet. It keeps no activations."""

    calls: list[Call] = field(default_factory=list)
    sources: list[Any] = field(default_factory=list)
    has_gradient: bool = False
    gradient_call: int = 0  # the last call of the differentiated function
    copies: Copies = field(default_factory=dict)  # of the sources that were donated
    users_programs: set[Program] = field(default_factory=set)  # of the calls that are the program's own
    _refs: dict[Hashable, Ref] = field(default_factory=dict)
    _outputs: dict[Ref, weakref.ref[Any]] = field(default_factory=dict)
    _held: dict[Ref, Any] = field(default_factory=dict)
    _differentiated: set[Ref] = field(default_factory=set)  # the sources that a gradient was computed from
    _successors: dict[Ref, Any] = field(default_factory=dict)  # what was made from those afterwards, in their shape
    _bytes: int = 0
    _limits: tuple[int, int] = (_MAX_CALLS, _MAX_BYTES)

    @classmethod
    def of_one_call(cls, program: Program, inputs: Sequence[Any], source: Any) -> Tape:
        """Its sources are the call's inputs, one for one."""
        sources = [value if value is None or isinstance(value, jax.Array) else np.array(value) for value in inputs]
        return cls([Call(program, result_refs(len(inputs), OUTSIDE), source, True)], sources, has_gradient=True)

    @property
    def is_full(self) -> bool:
        return len(self.calls) > self._limits[0] or self._bytes > self._limits[1]

    @property
    def is_overfull(self) -> bool:
        """Too long even for a single gradient."""
        return len(self.calls) > _UPDATE_ROOM**2 * _MAX_CALLS

    def contents(self, source: Any) -> Any:
        """What a source held when it was read."""
        copy = self.copies.get(id(source), source)
        return copy() if callable(copy) else copy

    def keep(self, copies: Copies) -> None:
        self.copies |= {id(source): copies[id(source)] for source in self.sources if id(source) in copies}

    def replace_source(self, source: Any, copy: Any) -> None:
        self.sources = [copy if other is source else other for other in self.sources]

    def sources_of(self, result: Ref) -> list[Any]:
        """The sources that the calls behind a result read."""

        def inputs(ref: Ref) -> list[Ref]:
            return [] if ref.call == OUTSIDE else [read for read in self.calls[ref.call].inputs if type(read) is Ref]

        return [self.sources[ref.position] for ref in reachable([result], inputs) if ref.call == OUTSIDE]

    def unconsumed(self) -> list[Any]:
        """The float results of an open tape that no later call has read, or that the program's own functions gave."""
        return list(self._held.values())

    def has_made(self, array: Any) -> bool:
        ref = self._refs.get(id(array))
        return ref is not None and ref.call != OUTSIDE and self._outputs[ref]() is array

    def add(
        self,
        program: Program,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        source: Any,
        is_users: bool,
        in_gradient: bool,
    ) -> None:
        """Append a call. Its float results are held until a later call has computed other floats from them."""
        refs = tuple([self._find(value, is_users) for value in inputs])
        number = len(self.calls)
        self.calls.append(Call(program, refs, source, is_users))
        if is_users:
            self.users_programs.add(program)
        sources = [ref for ref in refs if type(ref) is Ref and ref.call == OUTSIDE]
        if in_gradient:
            self._differentiated.update(sources)
            self.gradient_call = self.gradient_call if "transpose" in derivatives(source) else number
        shapes = (
            () if in_gradient else [self.sources[ref.position].shape for ref in sources if ref in self._differentiated]
        )
        makes_floats = False
        for position, array in enumerate(outputs):
            ref = self._refs[id(array)] = Ref(number, position)
            self._outputs[ref] = weakref.ref(array)
            if type(array) is ArrayImpl and is_float(array.dtype):
                makes_floats = True
                self._held[ref] = array
                self._bytes += array.nbytes
                if array.shape in shapes:
                    self._successors[ref] = array
        for ref in refs if makes_floats else ():
            if type(ref) is Ref and ref in self._held and not self._is_for_the_program(ref):
                self._bytes -= self._held.pop(ref).nbytes

    def note_gradient(self) -> None:
        """Make room for the update that follows a gradient."""
        self.has_gradient = True
        self._limits = _MAX_CALLS + _UPDATE_ROOM * len(self.calls), _MAX_BYTES + _UPDATE_ROOM * self._bytes

    def close(self, at_end: bool) -> dict[Ref, Any]:
        """The results that outlive the tape, or that only the host has read. The tape lets go of them.

        At the end, the program may have dropped its last weights already. Then the likely ones are kept for it.
        """
        if not at_end:
            self._successors = {}
        alive = {ref: array for ref, weak in self._outputs.items() if (array := weak()) is not None}
        self._refs, self._outputs, self._held, self._successors = {}, {}, {}, {}
        return {ref: array for ref, array in alive.items() if type(array) is ArrayImpl and not array.is_deleted()}

    def wiring(self) -> Hashable:
        """Equal for tapes that do the same work on different values."""
        return tuple([(call.program, *[ref for ref in call.inputs if type(ref) is Ref]) for call in self.calls])

    def _is_for_the_program(self, ref: Ref) -> bool:
        """What the program's own function returned is a result, unless JAX made it return that for a derivative."""
        call = self.calls[ref.call]
        return call.is_users and not derivatives(call.source)

    def _find(self, value: Any, is_users: bool) -> Any:
        if not isinstance(value, jax.Array):
            return self._find_on_host(np.asarray(value), is_users)
        ref = self._refs.get(id(value))
        if ref is not None and (ref.call == OUTSIDE or self._outputs[ref]() is value):
            return ref
        return self._new_source(id(value), value)

    def _find_on_host(self, array: Any, is_users: bool) -> Any:
        """NumPy arrays are told apart by content, as JAX passes on new views of them, and programs refill them."""
        if not array.ndim and not is_users:
            return array.copy()
        with np.errstate(all="ignore"):
            array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        key = array.shape, array.dtype, array.flat[:8].tobytes()
        ref = self._refs.get(key)
        if ref is not None and self.sources[ref.position].tobytes() == array.tobytes():
            return ref
        return self._new_source(key, array)

    def _new_source(self, key: Hashable, value: Any) -> Ref:
        ref = self._refs[key] = Ref(OUTSIDE, len(self.sources))
        self.sources.append(value)
        self._bytes += getattr(value, "nbytes", 0)
        return ref


@functools.lru_cache(maxsize=64)
def result_refs(count: int, call: int = 0) -> tuple[Ref, ...]:
    return tuple(Ref(call, position) for position in range(count))
