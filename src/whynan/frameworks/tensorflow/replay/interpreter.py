"""Runs ops one at a time against stand-ins for the variables, and lists the kernels that ran."""

from __future__ import annotations

import functools
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from whynan.frameworks.tensorflow import compat, kernels
from whynan.frameworks.tensorflow.record import graphs
from whynan.frameworks.tensorflow.record.sites import EagerOp, OpSite
from whynan.frameworks.tensorflow.record.variables import Variable
from whynan.frameworks.tensorflow.replay import containers, folding
from whynan.frameworks.tensorflow.replay.nodes import Candidate, Cell, Missing, Node, Slot
from whynan.model.trace import ReplayError, Source
from whynan.ops.vocabulary import BATCH

MAX_NODES = 100_000
MAX_SECONDS = 120

_KEEP_VARIABLES = ("Identity", "IdentityN", "RefIdentity")
_ALIASES = re.compile(
    "Snapshot|StopGradient|PreventGradient|EnsureShape|CheckNumerics(V2)?|PlaceholderWithDefault|GuaranteeConst|"
    "DeepCopy|Print|ReadVariableOp"
)
_ASSIGNMENTS = {"Assign": None, "AssignAdd": "AddV2", "AssignSub": "Sub"}
_REFERENCE_UPDATE = re.compile("(Sparse)?Apply[A-Z]|Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)$")


class Interpreter:
    """Each variable is a `Cell`, which starts with the value from `before`, or else with its current one."""

    def __init__(self, before: Mapping[Variable, Any], folds_constants: bool = False) -> None:
        self.nodes: list[Node] = []
        self.cells: dict[Variable, Cell] = {}
        self.checked: list[Candidate] = []  # what reached an op that raises on NaN, named after that op
        self.iteration: int | None = None
        self.redrew = False  # a random op's draw was not kept
        self.folded: list[str] = []  # a note on each epsilon that was lost
        self._before, self._folds_constants = before, folds_constants
        self._deadline = time.monotonic() + MAX_SECONDS
        self._instances: dict[Any, list[Node]] = defaultdict(list)
        self._last_matched: dict[Any, Node] = {}
        self.eager: dict[int | None, Any] = {}  # by the identity of the tensor in the real run

    def cell(self, variable: Variable) -> Cell:
        if variable not in self.cells:
            try:
                value = self._before.get(variable)
                content: Slot | Missing = Slot(
                    tf.convert_to_tensor(variable.current() if value is None else kernels.known(value)),
                    variable.source(),
                )
            except (tf.errors.OpError, ValueError):
                content = Missing(f"the variable {variable.name} could not be read")
            self.cells[variable] = Cell(variable, content)
        return self.cells[variable]

    def apply(
        self,
        op_type: str,
        attrs: dict[str, Any],
        inputs: list[Any],
        count: int,
        site: OpSite,
        op: compat.Operation | None = None,
        kept: Sequence[Any] | None = None,
    ) -> list[Any]:
        """The op's `count` outputs. `kept` are those of the real run, where a second run would not give them."""
        if op_type in _KEEP_VARIABLES:
            return inputs
        contents = [content(item) for item in inputs]
        if op_type in graphs.CHECKS | graphs.TESTS:
            watched = contents[-1] if "Histogram" in op_type else contents[0]
            self.checked.append(("exception", watched, f"{op_type} `{op.name}`" if op else op_type))
        if _ALIASES.fullmatch(op_type):
            return contents[:count]
        emit = functools.partial(self._emit, site=site, op=op)
        if kept is not None:
            return self._replay_kept(op_type, contents, kept, site)
        if any(isinstance(item, Cell) for item in inputs) and (
            (outputs := self._on_variables(op_type, attrs, inputs, contents, count, site, emit)) is not None
        ):
            return outputs
        outputs = _on_containers(op_type, attrs, inputs, contents, op, emit)
        if outputs is not None:
            return outputs
        if self._folds_constants and op and (folded := folding.fold(op_type, contents, site, self.folded)):
            return [folded]
        return self._run_kernel(op_type, attrs, contents, count, site, emit) if count else []

    def _run_kernel(
        self, op_type: str, attrs: dict[str, Any], inputs: list[Any], count: int, site: OpSite, emit: Any
    ) -> list[Any]:
        """Run an op, unless that would call the program's Python or change its state."""
        if op_type in graphs.PYTHON or compat.op_def(op_type).is_stateful:
            if graphs.is_draw(op_type) and "seed" in attrs:
                self.redrew = True
                attrs = attrs | {"seed": 0, "seed2": 0}  # so that no seeded kernel of the program's is advanced
            elif not op_type.startswith(("LookupTableFind", "LookupTableSize")):
                return [Missing(f"{describe(op_type, site)} cannot be run a second time")] * count
        return emit(op_type, attrs, inputs, count)

    def _replay_kept(self, op_type: str, inputs: list[Any], kept: Sequence[Any], site: OpSite) -> list[Any]:
        slots = [Missing("an unused output") if value is None else Slot(tf.convert_to_tensor(value)) for value in kept]
        outputs = [slot for slot in slots if isinstance(slot, Slot)]
        if not graphs.is_draw(op_type) and op_type not in graphs.PYTHON:
            for slot in outputs:
                slot.source = Source("data", BATCH)
            return slots
        node = Node(op_type, {}, [item for item in inputs if isinstance(item, Slot)], site, outputs, frozen=True)
        self._add(node, None)
        return slots

    def _on_variables(
        self,
        op_type: str,
        attrs: dict[str, Any],
        inputs: list[Any],
        contents: list[Any],
        count: int,
        site: OpSite,
        emit: Any,
    ) -> list[Any] | None:
        """Apply an op to cells. None for an op that only reads a reference variable, as any op may."""
        kind = op_type.removesuffix("VariableOp")
        if kind in _ASSIGNMENTS:
            combine = _ASSIGNMENTS[kind]
            dtype = attrs.get("dtype") or attrs["T"]
            results = emit(combine, {"T": dtype}, contents, 1) if combine else [_as_set(contents[1], inputs[0], site)]
            positions = [0]
            if site.preparing and isinstance(results[0], Slot) and inputs[0].variable.role == "weight":
                results[0].starts_a_weight = True
        elif op_type in ("VarIsInitializedOp", "IsVariableInitialized"):
            return [containers.constant(isinstance(contents[0], Slot))]
        elif op_type == "VariableShape" and isinstance(contents[0], Slot):
            return [containers.constant(list(compat.shape(contents[0].tensor)), attrs["out_type"])]
        elif op_type.startswith("Resource") or _REFERENCE_UPDATE.match(op_type):
            resource_type = "Resource" + op_type.removeprefix("Resource")
            arguments = compat.op_def(resource_type).input_arg
            positions = [i for i, argument in enumerate(arguments) if argument.type == tf.resource.as_datatype_enum]
            attrs = kernels.normal_attrs(resource_type, ({"dtype": attrs.get("T")} | attrs).items())
            if op_type.startswith("ResourceGather"):
                return emit(op_type, attrs, contents, count, variables=positions)
            results = emit(resource_type, attrs, contents, 0, variables=positions)
        else:
            return None
        for position, result in zip(positions, results, strict=True):
            cell = inputs[position]
            cell.replaced, cell.content, cell.written = cell.content, result, True
        return inputs[:count]

    def _emit(
        self,
        op_type: str,
        attrs: dict[str, Any],
        inputs: list[Any],
        count: int,
        *,
        site: OpSite,
        op: compat.Operation | None,
        variables: Sequence[int] = (),
    ) -> list[Any]:
        """Run one kernel and list it. Its outputs are `Missing` if an input is, or if it fails."""
        size = count or len(variables)
        for item in inputs:
            if not isinstance(item, Slot):
                lost = item if isinstance(item, Missing) else Missing(f"{describe(op_type, site)} cannot be replayed")
                return [lost] * size
        try:
            tensors = kernels.run(op_type, attrs, [slot.tensor for slot in inputs], count, variables)
        except (tf.errors.OpError, ValueError, TypeError) as error:
            message = re.sub(r"\{\{.*?\}\}", "", str(error)).strip().splitlines()[0][:200]
            return [Missing(f"{describe(op_type, site)} failed when run on its own: {message}")] * size
        outputs = [Slot(tensor) for tensor in tensors]
        frozen = graphs.is_draw(op_type) or op_type.startswith("LookupTable")
        self._add(Node(op_type, attrs, inputs, site, outputs, count, variables, frozen), op)
        return list(outputs)

    def _add(self, node: Node, op: compat.Operation | None) -> None:
        if len(self.nodes) == MAX_NODES:
            raise ReplayError(f"the step runs more than {MAX_NODES:,} ops")
        if time.monotonic() > self._deadline:
            raise ReplayError(f"running it op by op takes more than {MAX_SECONDS} seconds")
        for slot in node.outputs:
            slot.node = node
        node.iteration = self.iteration
        node.scope = op.name.rpartition("/")[0] if op else ""
        node.forward = self._forward_of(node)
        self.nodes.append(node)
        self._instances[node.type if op is None else op].append(node)

    def forget_from(self, start: int) -> None:
        """Drop the latest nodes. What they made counts from now on as having come from outside."""
        for node in self.nodes[start:]:
            for slot in node.outputs:
                slot.node, slot.source = None, Source("buffer")
        for cell in self.cells.values():
            if cell.written and isinstance(cell.content, Slot):
                cell.content, cell.written = Slot(cell.content.tensor, cell.variable.source()), False
        del self.nodes[start:]
        self._instances.clear()
        self._last_matched.clear()
        self.checked.clear()

    def _forward_of(self, node: Node) -> Node | None:
        """The node that a backward node differentiates."""
        wanted = node.site.forward
        if wanted is None:
            return None
        if isinstance(wanted, EagerOp):
            return self._eager_forward(wanted)
        # An op in a loop ran many times. The right run is the one whose tensors the gradient reads.
        runs = self._instances.get(wanted, [])
        varying = [slot for slot in node.inputs if slot.node is not None]
        sharing = [run for run in runs if any(slot in run.inputs or slot in run.outputs for slot in varying)]
        if len(sharing) == 1:
            self._last_matched[wanted] = sharing[0]
        return self._last_matched.get(wanted) or (runs[-1] if runs else None)

    def _eager_forward(self, wanted: EagerOp) -> Node | None:
        for slot in map(self.eager.get, wanted.outputs):
            if isinstance(slot, Slot) and slot.node is not None and slot.node.type == wanted.type:
                return slot.node
        known = [(index, self.eager[key]) for index, key in enumerate(wanted.inputs) if key in self.eager]
        runs = (run for run in self._instances.get(wanted.type, []) if len(run.inputs) == len(wanted.inputs))
        return next((run for run in runs if known and all(run.inputs[i] is slot for i, slot in known)), None)


def content(item: Any) -> Any:
    return item.content if isinstance(item, Cell) else item


def _as_set(item: Any, cell: Cell, site: OpSite) -> Any:
    """A value from outside that is put in a variable is from then on the variable's."""
    if not isinstance(item, Slot) or item.source is None or item.source.role not in ("data", "constant"):
        return item
    return Slot(item.tensor, Source(cell.variable.role, cell.variable.name, location=site.location))


def _on_containers(
    op_type: str, attrs: dict[str, Any], inputs: list[Any], contents: list[Any], op: compat.Operation | None, emit: Any
) -> list[Any] | None:
    """Apply an op on a tensor list or an optional. They may be given a variable or a missing value to hold."""
    holds = op_type == "OptionalFromValue" or (op_type == "TensorListPushBack" and not isinstance(contents[0], Missing))
    if not holds and any(isinstance(item, Missing) for item in contents):
        return None
    holds_variable = holds and op is not None and any(tensor.dtype == tf.resource for tensor in op.inputs)
    return containers.apply(op_type, attrs, inputs if holds_variable else contents, emit)


def describe(op_type: str, site: OpSite) -> str:
    location = site.location
    return f"`{op_type}`" + (f" on line {location.line}" if location else "")


def outside(value: Any, name: str | None = None, *, literal: bool = False) -> Slot:
    """A tensor that no op of the step made. `literal` is for one that is part of a graph, and not passed to it."""
    tensor = tf.convert_to_tensor(value)
    if not graphs.is_plain(tensor):
        return Slot(tensor, Source("constant", name))
    array = kernels.as_array(tensor)
    deliberate = not kernels.has_nan(array) and (literal or array.ndim == 0 or _is_mask(array))
    return Slot(tensor, Source("constant" if deliberate else "data", name))


def _is_mask(array: Any) -> bool:
    return not kernels.is_finite(array) and bool(np.all(np.isinf(array) | (array == 0)))
