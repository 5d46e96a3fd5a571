"""TensorFlow 1's control flow, in which `Switch`, `Merge`, `Enter` and `Exit` route values between frames.

A value is asked for at a tag, which holds the iteration of each enclosing loop, and is computed once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.compat import Operation, Tensor
from whynan.frameworks.tensorflow.record import graphs
from whynan.frameworks.tensorflow.replay import containers
from whynan.frameworks.tensorflow.replay.containers import Items
from whynan.frameworks.tensorflow.replay.interpreter import Interpreter, content
from whynan.frameworks.tensorflow.replay.nodes import DEAD, Missing, Slot

Tag = tuple[int, ...]
# Yields what it needs, and is sent that op's outputs. The last output stands for the op's control edges.
Task = Generator[tuple[Operation, Tag], list[Any], Any]


@dataclass(eq=False)
class _Store:
    """A TensorArray or a stack."""

    items: Items
    gradients: dict[bytes, _Store] = field(default_factory=dict)
    adds: bool = False  # a gradient's array sums what is written twice


class Dataflow:
    def __init__(
        self,
        ops: list[Operation],
        values: dict[str, Any],
        evaluate: Callable[[Operation, list[Any]], list[Any]],
        interpreter: Interpreter,
    ) -> None:
        self._ops, self._values, self._evaluate, self._interpreter = ops, values, evaluate, interpreter
        self._given = set(values)
        self._done: dict[tuple[str, Tag], list[Any]] = {}

    def run(self) -> None:
        """Fills in `values` with every tensor outside a loop."""
        for op in self._ops:
            if not compat.in_v1_loop(op):
                for tensor, item in zip(op.outputs, self._solve(op), strict=False):
                    if item is not DEAD:
                        self._values.setdefault(tensor.name, item)

    def _solve(self, op: Operation) -> list[Any]:
        """Without recursion, as a loop's last iteration depends on all the others."""
        outputs: Any = self._done.get((op.name, ()))
        stack: list[tuple[tuple[str, Tag], Task]] = [] if outputs else [((op.name, ()), self._task(op, ()))]
        while stack:
            key, task = stack[-1]
            try:
                wanted, tag = task.send(outputs)
            except StopIteration as finished:
                outputs = self._done[key] = finished.value
                stack.pop()
            else:
                outputs = self._done.get((wanted.name, tag))
                if outputs is None:
                    stack.append(((wanted.name, tag), self._task(wanted, tag)))
        return outputs

    def _input(self, tensor: Tensor, tag: Tag) -> Task:
        if tensor.name in self._given:
            return self._values[tensor.name]
        return (yield tensor.op, tag)[tensor.value_index]

    def _task(self, op: Operation, tag: Tag) -> Task:
        kind = op.type.removeprefix("Ref")
        if op.outputs and all(tensor.name in self._given for tensor in op.outputs):
            return [*(self._values[tensor.name] for tensor in op.outputs), None]
        if kind == "Merge":
            return (yield from self._merge(op, tag))
        if kind == "Exit":
            return (yield from self._exit(op, tag))
        source_tag = tag[:-1] if kind == "Enter" else tag
        inputs, controls = [], []
        for tensor in op.inputs:
            inputs.append((yield from self._input(tensor, source_tag)))
        for control in op.control_inputs:
            controls.append((yield control, source_tag)[-1])
        if any(item is DEAD for item in inputs + controls):
            return [DEAD] * (len(op.outputs) + 1)
        if kind in ("Enter", "NextIteration", "LoopCond"):
            return [inputs[0], None]
        if kind == "Switch":
            choice = content(inputs[1])
            if not isinstance(choice, Slot):
                return [choice, choice, None]
            return [DEAD, inputs[0], None] if choice.tensor.numpy() else [inputs[0], DEAD, None]
        self._interpreter.iteration = tag[-1] if tag else None
        if op.type.startswith(("TensorArray", "Stack")):
            return [*self._on_store(op, [content(item) for item in inputs]), None]
        return [*self._evaluate(op, inputs), None]

    def _exit(self, op: Operation, tag: Tag) -> Task:
        """Go through a loop's iterations until the value leaves it, or the loop itself turns out to be dead."""
        iteration = 0
        while (item := (yield from self._input(op.inputs[0], (*tag, iteration)))) is DEAD:
            if (yield from self._input(op.inputs[0].op.outputs[1], (*tag, iteration))) is DEAD:
                break
            iteration += 1
        return [item, item]

    def _merge(self, op: Operation, tag: Tag) -> Task:
        """Take the input that is alive. In a loop, that is the initial value or the previous iteration's."""
        options = [(tensor, tag) for tensor in op.inputs]
        if op.inputs[-1].op.type.endswith("NextIteration"):
            options = [(op.inputs[1], (*tag[:-1], tag[-1] - 1))] if tag[-1] else options[:1]
        for index, (tensor, source_tag) in enumerate(options):
            item = yield from self._input(tensor, source_tag)
            if item is not DEAD:
                return [item, containers.constant(index), None]
        return [DEAD] * 3

    def _on_store(self, op: Operation, inputs: list[Any]) -> list[Any]:
        def write(store: _Store, indices: list[int], new: list[Any]) -> list[Any]:
            if store.adds:
                new = [containers.add([store.items.slots[i], item], emit) for i, item in zip(indices, new, strict=True)]
            store.items = containers.put(store.items, indices, new)
            return [flow]

        emit = functools.partial(self._interpreter.apply, site=graphs.site(op), op=op)
        flow = containers.constant(0.0)
        dtype = op.outputs[0].dtype.as_datatype_enum if op.outputs else 0
        lost = next((item for item in inputs if isinstance(item, Missing)), None)
        match None if lost else op.type, inputs:
            case "StackV2", _:
                return [_Store(Items(()))]
            case "StackPushV2", [store, item]:
                store.items = Items((*store.items.slots, item))
                return [item]
            case "StackPopV2", [store] if store.items.slots:
                *rest, item = store.items.slots
                store.items = Items(tuple(rest))
                return [item]
            case "TensorArrayV3", [size]:
                return [_Store(Items((None,) * int(size.tensor))), flow]
            case "TensorArrayGradV3", [store, _]:
                empty = _Store(Items((None,) * len(store.items.slots), store.items.shape), adds=True)
                return [store.gradients.setdefault(op.get_attr("source"), empty), flow]
            case "TensorArraySizeV3", [store, _]:
                return [containers.constant(len(store.items.slots))]
            case "TensorArrayReadV3", [store, index, _]:
                return [containers.get(store.items, int(index.tensor), None, dtype)]
            case "TensorArrayGatherV3", [store, indices, _]:
                return [containers.gather(store.items, containers.integers(indices), None, dtype, emit)]
            case "TensorArrayWriteV3", [store, index, item, _]:
                return write(store, [int(index.tensor)], [item])
            case "TensorArrayScatterV3", [store, indices, tensor, _]:
                return write(store, containers.integers(indices), containers.unstack(tensor, emit))
        return [lost or Missing(f"`{op.type}` cannot be replayed")] * len(op.outputs)
