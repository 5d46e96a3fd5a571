"""Tensor lists and optionals, kept as Python values so that each tensor in them keeps its identity."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from whynan.frameworks.tensorflow import compat
from whynan.frameworks.tensorflow.replay.nodes import Missing, Slot
from whynan.model.trace import Source

# Runs a kernel as part of the step: (type, attrs, inputs, number of outputs).
Emit = Callable[[str, dict[str, Any], list[Any], int], list[Any]]


@dataclass(frozen=True)
class Items:
    """A tensor list, or an optional's components. None is an element that was never set, which reads as zeros."""

    slots: tuple[Any, ...]
    shape: tuple[int, ...] | None = None


def apply(op_type: str, attrs: dict[str, Any], inputs: list[Any], emit: Emit) -> list[Any] | None:
    """The op's outputs, or None if it is no op on a container."""
    if op_type in ("AddN", "ZerosLike") and isinstance(inputs[0], Items):
        return [_sum(inputs, emit) if op_type == "AddN" else _zeros_like(inputs[0])]
    match op_type, inputs:
        case (("OptionalFromValue" | "OptionalNone"), _):
            return [Items(tuple(inputs))]
        case "OptionalHasValue", [Items(slots)]:
            return [constant(bool(slots))]
        case "OptionalGetValue", [Items(slots)]:
            return list(slots) or None
    return _on_list(op_type, attrs, inputs, emit)


def _on_list(op_type: str, attrs: dict[str, Any], inputs: list[Any], emit: Emit) -> list[Any] | None:
    match op_type, inputs:
        case "EmptyTensorList", [shape, _]:
            return [Items((), _shape(shape))]
        case "TensorListReserve", [shape, size]:
            return [Items((None,) * int(size.tensor), _shape(shape))]
        case "TensorListFromTensor", [tensor, _]:
            return [Items(tuple(unstack(tensor, emit)), compat.shape(tensor.tensor)[1:])]
        case "TensorListLength", [Items(slots)]:
            return [constant(len(slots))]
        case "TensorListElementShape", [Items(_, shape)]:
            return [constant(-1 if shape is None else list(shape), attrs["shape_type"])]
        case "TensorListResize", [Items(slots) as items, size]:
            return [replace(items, slots=(slots + (None,) * int(size.tensor))[: int(size.tensor)])]
        case "TensorListPushBack", [Items(slots) as items, item]:
            return [replace(items, slots=(*slots, item))]
        case "TensorListPopBack", [Items(slots) as items, shape]:
            return [replace(items, slots=slots[:-1]), get(items, -1, _shape(shape), attrs["element_dtype"])]
        case "TensorListSetItem", [Items() as items, index, item]:
            return [put(items, [int(index.tensor)], [item])]
        case "TensorListGetItem", [Items() as items, index, shape]:
            return [get(items, int(index.tensor), _shape(shape), attrs["element_dtype"])]
        case "TensorListStack", [Items(slots) as items, shape]:
            return [gather(items, list(range(len(slots))), _shape(shape), attrs["element_dtype"], emit)]
        case "TensorListGather", [Items() as items, indices, shape]:
            return [gather(items, integers(indices), _shape(shape), attrs["element_dtype"], emit)]
        case "TensorListScatterIntoExistingList", [Items() as items, tensor, indices]:
            return [put(items, integers(indices), unstack(tensor, emit))]
        case "TensorListScatterV2", [tensor, indices, shape, size]:
            return [put(Items((None,) * int(size.tensor), _shape(shape)), integers(indices), unstack(tensor, emit))]
    return None


def constant(value: Any, dtype: Any = None) -> Slot:
    return Slot(tf.constant(value, dtype and tf.as_dtype(dtype)), Source("constant"))


def integers(slot: Slot) -> list[int]:
    return slot.tensor.numpy().reshape(-1).tolist()


def put(items: Items, indices: list[int], new: list[Any]) -> Items:
    slots = [*items.slots, *[None] * (max(indices, default=-1) + 1 - len(items.slots))]
    for index, item in zip(indices, new, strict=True):
        slots[index] = item
    known = compat.shape(new[0].tensor) if new and isinstance(new[0], Slot) else items.shape
    return Items(tuple(slots), known)


def get(items: Items, index: int, shape: tuple[int, ...] | None, dtype: int) -> Any:
    if items.slots[index] is not None:
        return items.slots[index]
    others = (compat.shape(slot.tensor) for slot in items.slots if isinstance(slot, Slot))
    known = next((option for option in (shape, items.shape, *others) if option is not None and -1 not in option), None)
    if known is None:
        return Missing("an element of a tensor list was read before it was set")
    return constant(tf.zeros(known, dtype))


def gather(items: Items, indices: list[int], shape: tuple[int, ...] | None, dtype: int, emit: Emit) -> Any:
    if not indices:
        return constant(tf.zeros([0, *(max(size, 0) for size in shape or ())], dtype))
    parts = [get(items, index, shape, dtype) for index in indices]
    return emit("Pack", {"N": len(parts), "T": dtype, "axis": 0}, parts, 1)[0]


def unstack(slot: Slot, emit: Emit) -> list[Any]:
    count = compat.shape(slot.tensor)[0]
    return emit("Unpack", {"num": count, "T": slot.tensor.dtype.as_datatype_enum}, [slot], count) if count else []


def add(parts: list[Any], emit: Emit) -> Any:
    """The sum of the parts that were set."""
    parts = [part for part in parts if part is not None]
    if len(parts) < 2 or isinstance(parts[0], Missing):
        return next(iter(parts), None)
    if isinstance(parts[0], Items):
        return _sum(parts, emit)
    return emit("AddN", {"N": len(parts), "T": parts[0].tensor.dtype.as_datatype_enum}, parts, 1)[0]


def _sum(lists: list[Items], emit: Emit) -> Items:
    columns = zip(*(items.slots for items in lists if items.slots), strict=True)
    return Items(tuple(add(list(column), emit) for column in columns), lists[0].shape)


def _zeros_like(items: Items) -> Items:
    def zeros(item: Any) -> Any:
        if isinstance(item, Slot):
            return constant(tf.zeros_like(item.tensor))
        return _zeros_like(item) if isinstance(item, Items) else item

    return replace(items, slots=tuple(map(zeros, items.slots)))


def _shape(slot: Slot) -> tuple[int, ...] | None:
    return tuple(integers(slot)) if slot.tensor.shape.rank else None
