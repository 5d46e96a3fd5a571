"""A program as plain data, for a capsule. Reading one back admits only ops that compute, and nothing else."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import TYPE_CHECKING, Any

import torch

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.replay.lowering import Lowering
from whynan.frameworks.torch.replay.program import Input, Instruction, Program, Ref, op_name
from whynan.frameworks.torch.tensors import has_storage
from whynan.model.errors import InputError
from whynan.model.finding import Finding, Location
from whynan.model.trace import Source
from whynan.reports.capsule.folder import Stored
from whynan.reports.storage import from_json, to_json

if TYPE_CHECKING:
    from whynan.model.trace import Array

# Ops that touch files, print, or reach memory that the capsule does not own.
_FORBIDDEN = re.compile(r"file|^save$|^load|print|^warn|^set_$|^set_data|storage|^resize|^record_stream|^_?cufft_")
_TENSOR_TYPES = ("Tensor", "List[Tensor]")
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_PLAIN_FIELDS = ("phase", "module", "step", "symptom", "name", "device")


def export(program: Program, lowering: Lowering) -> tuple[dict[str, Any], list[Stored], dict[str, Array]]:
    tensors = {}
    places: dict[Location | None, int] = {None: 0}
    positions = {instruction: position for position, instruction in enumerate(program.instructions)}

    def store(key: str, tensor: torch.Tensor) -> str:
        tensors[key] = tensor.detach().to("cpu", copy=True).contiguous().reshape(-1).view(torch.uint8).numpy()
        return key

    def describe_input(slot: int, given: Input) -> dict[str, Any]:
        sparse = not has_storage(given.tensor)
        if given.tensor.is_nested:
            raise InputError("a capsule cannot hold a nested tensor")
        return {
            "slot": slot,
            "key": store(f"slot.{slot}", given.tensor.to_dense() if sparse else given.tensor),
            "dtype": _encode(given.tensor.dtype),
            "sparse": _encode([given.tensor.layout, list(given.tensor.shape)]) if sparse else None,
            "device": given.tensor.device.type,
            "start": given.start,
            "unwritten": given.unwritten,
            "source": to_json(given.source),
        }

    def describe(position: int, instruction: Instruction) -> dict[str, Any]:
        state = instruction.random_state
        return {name: getattr(instruction, name) for name in _PLAIN_FIELDS} | {
            "op": None if instruction.op is None else str(instruction.op),
            "args": _encode(instruction.args),
            "kwargs": {name: _encode(value) for name, value in instruction.kwargs.items()},
            "results": _encode(instruction.results),
            "location": places.setdefault(instruction.location, len(places)),
            "library": places.setdefault(instruction.library, len(places)),
            "forward": positions.get(instruction.forward) if instruction.forward else None,
            "attrs": instruction.attrs,
            "random_state": None if state is None else store(f"random.{position}", state),
        }

    data = {
        "inputs": [describe_input(slot, given) for slot, given in program.inputs.items()],
        "instructions": [describe(*numbered) for numbered in enumerate(program.instructions)],
        "locations": to_json(list(places)),
    }
    return data, _user_view(program, lowering), tensors


def _user_view(program: Program, lowering: Lowering) -> list[Stored]:
    """The inputs in their own shapes. A weight is often first read transposed, so the program's views will not do."""
    found: dict[tuple[int, int], Stored] = {}
    for value, ref in lowering.refs.items():
        given = program.inputs.get(ref.slot)
        if value.source is None or given is None or value.source.role == "constant":
            continue
        ref = given.whole or ref
        name = value.source.name or f"input.{len(found)}"
        stride = None if ref.stride is None else list(ref.stride)
        offset = ref.offset * ref.dtype.itemsize - given.start
        stored = Stored(name, value.source.role, value.dtype, list(ref.shape), f"slot.{ref.slot}", offset, stride)
        found.setdefault((ref.slot, ref.offset), stored)
    return list(found.values())


def _encode(item: Any) -> Any:
    if isinstance(item, Ref):
        return {"tensor": _encode(dataclasses.astuple(item))}
    if isinstance(item, list | tuple):
        return [_encode(part) for part in item]
    if isinstance(item, _CONSTANTS):
        return {"constant": str(item).removeprefix("torch.")}
    if isinstance(item, torch.device):
        return {"device": item.type}
    if isinstance(item, complex):
        return {"complex": [repr(item.real), repr(item.imag)]}
    if isinstance(item, float) and not math.isfinite(item):
        return {"float": repr(item)}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    raise InputError(f"a capsule cannot hold a custom kernel, or an argument of type {type(item).__name__}")


def _decode(item: Any) -> Any:
    match item:
        case list():
            return [_decode(part) for part in item]
        case {"tensor": [int(slot), dtype, list(shape), stride, int(offset), bool(conjugate), bool(negative)]}:
            return Ref(
                slot,
                _decode(dtype),
                tuple(shape),
                stride if stride is None else tuple(stride),
                offset,
                conjugate,
                negative,
            )
        case {"constant": str(name)} if isinstance(vars(torch).get(name), _CONSTANTS):
            return vars(torch)[name]
        case {"device": str(kind)}:
            return _device(kind)
        case {"complex": [real, imaginary]}:
            return complex(float(real), float(imaginary))
        case {"float": text}:
            return float(text)
        case dict():
            raise ValueError(f"unknown argument {str(item)[:60]}")
    return item


def _device(kind: str) -> torch.device:
    """A step from a GPU is tried on the CPU where there is none."""
    return torch.device("cuda" if kind.startswith("cuda") and torch.cuda.is_available() else "cpu")


def _operator(name: str) -> Any:
    match = re.fullmatch(r"aten\.(\w+)\.(\w+)", name)
    if match is None:
        raise InputError(f"it calls {name}, which is not one of PyTorch's own ops")
    op = getattr(getattr(torch.ops.aten, match[1], None), match[2], None)
    if not compat.is_operator(op):
        raise InputError(f"it calls {name}, which PyTorch {torch.__version__} does not have")
    schema = compat.schema(op)
    on_tensors = any(str(part.type) in _TENSOR_TYPES for part in (*schema.arguments, *schema.returns))
    if _FORBIDDEN.search(op_name(op)) or not on_tensors:
        raise InputError(f"it calls {name}, which does more than compute")
    return op


def restore(data: dict[str, Any], tensors: dict[str, Array]) -> Program:
    places = [place and from_json(Location, place) for place in data["locations"]]
    program = Program()
    for entry in data["inputs"]:
        dtype, raw = _decode(entry["dtype"]), torch.from_numpy(tensors[entry["key"]])
        tensor = raw.view(dtype) if raw.numel() else torch.empty(0, dtype=dtype)
        if entry["sparse"]:
            layout, shape = _decode(entry["sparse"])
            tensor = tensor.reshape(shape).to_sparse(layout=layout)
        source = _source(entry["source"])
        program.inputs[entry["slot"]] = Input(
            tensor.to(_device(entry["device"])), source, entry["start"], entry["unwritten"]
        )
    for entry in data["instructions"]:
        instruction = Instruction(
            entry["op"] and _operator(entry["op"]),
            _decode(entry["args"]),
            {name: _decode(value) for name, value in entry["kwargs"].items()},
            _decode(entry["results"]),
            location=places[entry["location"]],
            library=places[entry["library"]],
            forward=None if entry["forward"] is None else program.instructions[entry["forward"]],
            attrs=dict(entry["attrs"]),
            **{name: entry[name] for name in _PLAIN_FIELDS},
        )
        if entry["random_state"] and _device(instruction.device).type == torch.device(instruction.device).type:
            instruction.random_state = torch.from_numpy(tensors[entry["random_state"]])
        program.instructions.append(instruction)
    return program


def _source(data: dict[str, Any]) -> Source:
    location, set_at = (data[name] and from_json(Location, data[name]) for name in ("location", "set_at"))
    return Source(data["role"], data["name"], location, set_at, data["origin"] and from_json(Finding, data["origin"]))
