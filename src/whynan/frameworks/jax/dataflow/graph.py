"""Flatten a tape into one list of ops, by inlining calls.

`Outline` works without values, and passes once through each loop and branch. That is enough to see what depends on
what. `unroll.Unrolling` has the values, and follows the control flow as it went.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from whynan.analysis.graph_trace import reachable
from whynan.frameworks.jax import arrays, compat
from whynan.frameworks.jax.compat import Program
from whynan.frameworks.jax.dataflow import names, primitives
from whynan.frameworks.jax.dataflow.places import CallPath
from whynan.frameworks.jax.dataflow.portable import portable
from whynan.frameworks.jax.tape import Ref, Tape
from whynan.model.trace import Op, ReplayError, Source, Value
from whynan.runtime.guard import belongs_to_program

Compute = Callable[[Sequence[Any], bool], list[Any]]


@dataclass(eq=False)
class Slot:
    """What a jaxpr's variable stands for: a value, or one number spread over the array."""

    value: Value | float
    array: Any = None


@dataclass(eq=False)
class Rows:
    """What a scan stacked. It is only built when needed, so that another scan can take the rows as they are."""

    rows: list[Slot]
    aval: Any
    place: CallPath
    whole: Slot | None = None


Entry = Slot | Rows


@dataclass(eq=False, kw_only=True)
class Node(Op):
    """An op that knows where it was written, and how to compute itself."""

    place: CallPath = field(repr=False)
    arguments: list[Any] = field(repr=False)  # in the order in which `compute` takes them: values, or arrays
    compute: Compute = field(repr=False)

    @property
    def tests_finiteness(self) -> bool:
        """`isfinite`, `isnan` or `isinf`, as JAX spells them."""
        if self.name not in ("ne", "eq"):
            return self.name == "is_finite"
        one, other = self.inputs
        return one is other or other in (math.inf, -math.inf)

    def arguments_from(self, live: Mapping[Value, Any]) -> list[Any]:
        return [live[item] if isinstance(item, Value) else item for item in self.arguments]

    def run(self, arguments: Sequence[Any], precise: bool = False) -> list[Any]:
        """Compute the op alone, or raise `ReplayError`."""
        try:
            return self.compute(arguments, precise)
        except Exception as error:
            if belongs_to_program(error):
                raise
            raise ReplayError(f"JAX cannot run `{self.name}` alone: {error}") from error


class Outline:
    """The ops of a tape, in order. A subclass overrides the methods for control flow."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.nodes: list[Node] = []
        self.sources: list[Slot] = []  # in the tape's order
        self.contents: dict[Value, Any] = {}  # of every source, as the program had it
        self.iteration: int | None = None
        self._constants: dict[int, Slot] = {}
        self._places: dict[tuple[CallPath, Any], CallPath] = {}
        self.readers: dict[Value, list[Node]] = defaultdict(list)

    def flatten(self, results: Sequence[Ref]) -> list[Value | None]:
        """Add the ops of every call, and return the values of these results."""
        entries: dict[Ref, Entry] = {}
        for number, call in enumerate(self.tape.calls):
            called = names.of_arguments(call.program) if call.is_users else ()
            inputs: list[Entry] = []
            for position, (ref, aval) in enumerate(zip(call.inputs, call.program.in_avals, strict=True)):
                if type(ref) is Ref and ref not in entries:  # no call has made it, so it is one of the tape's sources
                    name = called[position] if called else None
                    entries[ref] = slot = self.source(self.tape.sources[ref.position], aval, name)
                    self.sources.append(slot)
                inputs.append(entries[ref] if type(ref) is Ref else _number(ref, aval))
            place = replace(CallPath().enter(call.source), is_one_site=not call.is_users)
            outputs = self.inline(portable(call.program), inputs, place)
            entries.update((Ref(number, position), entry) for position, entry in enumerate(outputs))
        return self.values_of(entries[ref] for ref in results)

    def values_of(self, entries: Iterable[Entry]) -> list[Value | None]:
        """The value of each entry, or None where it is a plain number."""
        return [slot.value if isinstance(slot.value, Value) else None for slot in map(self.as_slot, entries)]

    def downstream(
        self, starts: Iterable[Value], through: Callable[[Node], bool] = lambda node: True
    ) -> Iterator[Value]:
        """The starts and what is computed from them, nearest first."""

        def outputs(value: Value) -> list[Value]:
            return [output for node in self.readers[value] if through(node) for output in node.outputs]

        return reachable(starts, outputs)

    def source(self, contents: Any, aval: Any, name: str | None) -> Slot:
        value = _value(aval)
        value.source = Source("data", name)
        self.contents[value] = contents
        return Slot(value)

    def inline(self, program: Any, inputs: Sequence[Entry], outer: CallPath) -> list[Entry]:
        """Add a jaxpr's equations, as called with `inputs` from `outer`, and return its outputs."""
        program = compat.closed(program)
        jaxpr = program.jaxpr
        entries: dict[Any, Entry] = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, program.consts, strict=True):
            if id(const) not in self._constants:
                self._constants[id(const)] = self.source(const, var.aval, None)
            entries[var] = self._constants[id(const)]

        def read(atoms: Sequence[Any]) -> list[Entry]:
            return [_number(atom.val, atom.aval) if compat.is_literal(atom) else entries[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            key = outer, eqn.source_info
            if key not in self._places:
                self._places[key] = outer.enter(eqn.source_info, eqn.primitive.name == "remat2")
            entries.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars), self._places[key]), strict=True))
        return read(jaxpr.outvars)

    def _equation(self, eqn: Any, inputs: list[Entry], place: CallPath) -> Sequence[Entry]:
        name = eqn.primitive.name
        keeps_dtype = name == "convert_element_type" and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype
        if name in primitives.IDENTITIES or keeps_dtype:
            return inputs[: len(eqn.outvars)]
        if name in primitives.CALLS:
            first = len(self.nodes)
            outputs = self.inline(eqn.params[primitives.CALLS[name]], inputs, place)
            if eqn.params.get("name") in primitives.VARIANCES and not place.transposed:
                self._name_variance(self.nodes[first:], [self.as_slot(entry).value for entry in inputs])
            return outputs
        follow = {"scan": self.scan, "while": self.while_loop, "cond": self.cond}.get(name, self.primitive)
        return follow(eqn, inputs, place)

    def _name_variance(self, nodes: list[Node], inputs: list[Value | float]) -> None:
        """JAX ends a variance by choosing a literal NaN if it had too few values. That choice stands for the whole."""
        for node in nodes:
            if node.name == "where" and any(isinstance(item, float) and math.isnan(item) for item in node.inputs):
                node.name, node.inputs = "var", [inputs[0], *node.operands]
                node.attrs["correction"] = next((item for item in inputs[1:] if isinstance(item, float)), 0)

    def primitive(self, eqn: Any, inputs: Sequence[Entry], place: CallPath) -> Sequence[Entry]:
        """Add an equation as one op. A number that is only reshaped or cast stays a number."""
        slots = [self.as_slot(entry) for entry in inputs]
        name, operands, attrs = primitives.describe(eqn, [slot.value for slot in slots])
        # The start of a backward pass is kept as an op, since it shows which value is the loss.
        spreads = name in ("move", "cast") and len(slots) == len(eqn.outvars) == 1 and not place.transposed
        if spreads and (number := _spread(slots[0], eqn.outvars[0].aval)):
            return [number]
        compute = functools.partial(primitives.execute, eqn)
        return self.emit(name, slots, [var.aval for var in eqn.outvars], place, compute, operands, attrs)

    def emit(
        self,
        name: str,
        slots: Sequence[Slot],
        avals: Sequence[Any],
        place: CallPath,
        compute: Compute,
        operands: list[Value | float] | None = None,
        attrs: dict[str, Any] | None = None,
    ) -> list[Slot]:
        """Add an op that `compute`s from `slots`. Its `operands` are those in mathematical order, if that differs."""
        node = Node(
            name,
            operands or [slot.value for slot in slots],
            [_value(aval) for aval in avals],
            "forward",
            attrs=(attrs or {}) | ({} if self.iteration is None else {"iteration": self.iteration}),
            place=place,
            arguments=[slot.value if isinstance(slot.value, Value) else slot.array for slot in slots],
            compute=compute,
        )
        self.nodes.append(node)
        for value in node.operands:
            self.readers[value].append(node)
        return [Slot(value) for value in node.outputs]

    def as_slot(self, entry: Entry) -> Slot:
        """Return an entry as one array, which stacks the rows of a scan."""
        if isinstance(entry, Slot):
            return entry
        if entry.whole is None:
            aval = entry.aval
            (entry.whole,) = self.emit("move", entry.rows, [aval], entry.place, lambda rows, _: [_stack(rows, aval)])
        return entry.whole

    def row(self, entry: Entry, index: int, aval: Any, place: CallPath) -> Slot:
        if isinstance(entry, Rows):
            return entry.rows[min(index, len(entry.rows) - 1)]
        if isinstance(entry.value, float):
            return Slot(entry.value, entry.array[0, ...] if len(entry.array) else entry.array)
        return self.emit("move", [entry], [aval], place, lambda whole, _: [take_row(whole[0], index)])[0]

    def scan(self, eqn: Any, inputs: Sequence[Entry], place: CallPath) -> Sequence[Entry]:
        return self.iterate(eqn, inputs, place, [0])

    def iterate(self, eqn: Any, inputs: Sequence[Entry], place: CallPath, indices: Sequence[int]) -> Sequence[Entry]:
        """Add the iterations of a scan that have these `indices`."""
        body, carried = eqn.params["jaxpr"], compat.scan_counts(eqn.params)[1]
        consts, carry, stacks = split_scan(eqn, inputs)
        avals = split_scan(eqn, body.in_avals)[2]
        outer, made = self.iteration, {}
        for index in indices:
            self.iteration = index
            rows = [self.row(stack, index, aval, place) for stack, aval in zip(stacks, avals, strict=True)]
            outputs = self.inline(body, [*consts, *carry, *rows], place)
            carry, made[index] = outputs[:carried], [self.as_slot(entry) for entry in outputs[carried:]]
        self.iteration = outer
        stacked = enumerate(eqn.outvars[carried:])
        return [*carry, *(Rows([made[index][i] for index in sorted(made)], var.aval, place) for i, var in stacked)]

    def while_loop(self, eqn: Any, inputs: Sequence[Entry], place: CallPath) -> Sequence[Entry]:
        return self.inline(eqn.params["body_jaxpr"], inputs[eqn.params["cond_nconsts"] :], place)

    def cond(self, eqn: Any, inputs: Sequence[Entry], place: CallPath) -> Sequence[Entry]:
        taken = [self.inline(branch, inputs[1:], place) for branch in eqn.params["branches"]]
        return [
            self.emit("move", [self.as_slot(entry) for entry in either], [var.aval], place, lambda *_: [])[0]
            for var, *either in zip(eqn.outvars, *taken, strict=True)
        ]


def place_of(tape: Tape, call: int | None = None) -> CallPath:
    """Where the program made a call: by default the one to its differentiated function, or else to its own last."""
    if call is None:
        own = (number for number in reversed(range(len(tape.calls))) if tape.calls[number].is_users)
        call = tape.gradient_call if tape.has_gradient else next(own, 0)
    return CallPath().enter(tape.calls[call].source)


def split_scan(eqn: Any, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's constants, its carry, and what it scans over."""
    consts, carried = compat.scan_counts(eqn.params)
    stacks = consts + carried
    return [*operands[:consts]], [*operands[consts:stacks]], [*operands[stacks:]]


def take_row(array: Any, index: int) -> Any:
    return array[index] if _needs_jax(array) else np.asarray(array)[index, ...]


def loop_body(eqn: Any) -> Program:
    """None for an equation that is no loop."""
    return eqn.params.get({"scan": "jaxpr", "while": "body_jaxpr"}.get(eqn.primitive.name))


def _needs_jax(array: Any) -> bool:
    """NumPy does the rest, as it compiles nothing."""
    return isinstance(array, jax.core.Tracer) or arrays.is_key(array)


def _stack(rows: Sequence[Any], aval: Any) -> Any:
    if not rows:
        return np.zeros(aval.shape, aval.dtype)
    return jax.numpy.stack(rows) if any(map(_needs_jax, rows)) else np.stack([np.asarray(row) for row in rows])


def _spread(slot: Slot, aval: Any) -> Slot | None:
    """A number stays a number in another shape or dtype, unless it overflows there or nothing is left of it."""
    if isinstance(slot.value, Value) or not slot.array.size or 0 in aval.shape:
        return None
    spread = _number(slot.array.flat[0], aval)
    return spread if arrays.is_finite(spread.array.flat[:1]) == math.isfinite(slot.value) else None


def _number(number: Any, aval: Any) -> Slot:
    if aval.dtype == jax.dtypes.float0:
        return Slot(0.0, np.zeros(aval.shape, aval.dtype))
    with np.errstate(all="ignore"):
        scalar = np.asarray(number).astype(aval.dtype)
    # An epsilon that the dtype rounds to 0 is kept as it was written.
    written = np.asarray(number) if arrays.is_float(aval.dtype) and scalar == 0 else scalar
    return Slot(float(written.item().real), np.broadcast_to(scalar, aval.shape))


def _value(aval: Any) -> Value:
    if arrays.is_key(aval):
        bits = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
        return Value(bits.shape, bits.dtype.name)
    return Value(tuple(aval.shape), "bool" if aval.dtype == jax.dtypes.float0 else aval.dtype.name)
