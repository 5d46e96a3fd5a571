"""A step that the C++ recorder wrote down, as a PyTorch tape."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from whynan.frameworks.libtorch.lines import CallPlace
from whynan.frameworks.libtorch.replay import custom_functions
from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.tape import Call, Made, Tape
from whynan.frameworks.torch.record.writes import Undo
from whynan.frameworks.torch.replay.failure import Failure
from whynan.frameworks.torch.replay.player import Player
from whynan.frameworks.torch.replay.sandbox import Capture, Context
from whynan.frameworks.torch.tensors import is_finite, tensors_in, window
from whynan.model.finding import Finding
from whynan.model.trace import ReplayError, Role, Source, SymptomKind

Data = dict[str, Any]

_OWN_LINE = "line in a custom backward"
_DTYPES = {
    "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64", "Half": "float16",
    "Float": "float32", "Double": "float64", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip


def _backward(roots: Any, seeds: Any, inputs: Any, cleared: Any, *, create_graph: bool) -> None:
    for weight in cleared:
        weight.grad = None
    torch.autograd.backward(roots, seeds or None, retain_graph=True, create_graph=create_graph, inputs=inputs or None)


def _grad(roots: Any, seeds: Any, inputs: Any, *, create_graph: bool) -> Any:
    return torch.autograd.grad(
        roots, inputs, seeds or None, retain_graph=True, create_graph=create_graph, allow_unused=True
    )


def _alias(tensor: torch.Tensor, sizes: list[int], strides: list[int], offset: int) -> torch.Tensor:
    return tensor.data.as_strided(sizes, strides, offset)


_UNDISPATCHED: dict[str, tuple[Callable[..., Any], int]] = {
    "whynan::backward": (_backward, kinds.BACKWARD),
    "whynan::grad": (_grad, kinds.BACKWARD),
    "whynan::gradient_of": (lambda weight: weight.grad, kinds.VIEW),
    "whynan::alias": (_alias, kinds.VIEW),
    "whynan::custom_function": (custom_functions.custom_function, 0),
    "whynan::custom_backward_begins": (custom_functions.backward_begins, 0),
    "whynan::custom_backward_ends": (custom_functions.backward_ends, 0),
}


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, _DTYPES.get(name, name.lower()))


def _missing_op(name: str, *args: Any) -> None:
    raise ReplayError(f"Python's torch has no {name}")


class RebuiltStep:
    """`diagnose` finds the cause in a `Failure`. It is given the calls that spoiled a tensor before this step."""

    def __init__(self, data: Data, places: dict[int | None, CallPlace], diagnose: Callable[[Failure], Finding]) -> None:
        self._data, self._places, self._diagnose = data, places, diagnose
        self._file = np.memmap(os.path.join(data["folder"], "tensors"), np.uint8, mode="c")
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._tensors: dict[object, torch.Tensor] = {}
        self._notes: dict[int, Data] = {}  # these are by storage
        self._roles: dict[int, tuple[Role, str | None]] = {}
        self._births: dict[int, Finding | None] = {}
        self.context = Context()  # of the call that is being replayed
        self._origins: dict[int, Data] = {}  # what the recorder wrote for each call, by the id of its arguments

    def failure(self, kind: SymptomKind) -> Failure:
        data = self._data
        tape, packed = self._tape(data["tape"])
        for named in data["names"]:
            role: Role = "buffer" if named["is_buffer"] else "weight"
            self._roles[compat.storage_key(packed[named["id"]])] = role, named["path"]
        marks = [(kind, packed.get(number), None) for number in data["suspects"]]
        marks += [("gradient", packed.get(number), None) for number in data["gradients"]]
        weights, written = ([packed[n] for n in data[key] if n in packed] for key in ("weights", "written"))
        failure = _Failure(tape, self._recall, [mark for mark in marks if mark[1] is not None], weights, written)
        failure.step = self
        self._learn_roles(failure)
        return failure

    def _learn_roles(self, failure: Failure) -> None:
        for weight in failure.weights:
            self._roles.setdefault(compat.storage_key(weight), ("weight", None))
        calls = failure.tape.calls
        for tensor in tensors_in([call.args for call in calls if self.optimizer_of(call)]):
            self._roles.setdefault(compat.storage_key(tensor), ("state", None))
        for call in calls:
            given = list(tensors_in(call.args)) if self.place_of(call).in_model else []
            batches = (t for t in given if t.dim() and not t.requires_grad and self.name_of(t) is None)
            if (batch := next(batches, None)) is not None:
                failure.tape.batch_size = len(batch)
                break

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._roles.get(compat.storage_key(tensor), (None, None))[1]

    def place_of(self, call: Call) -> CallPlace:
        return self._places[self._origins[id(call.args)]["site"]]

    def optimizer_of(self, call: Call) -> str | None:
        return self._origins[id(call.args)]["optimizer"]

    def _recall(self, tensor: torch.Tensor, source: Source) -> bool:
        key = compat.storage_key(tensor)
        source.role, source.name = self._roles.get(key, (source.role, source.name))
        note = self._notes.get(key)
        if note is None or (note["unwritten"] and is_finite(tensor)):
            return False
        location = self._places[note["site"]].location
        if note["deliberate"] and source.role != "weight":
            source.role = "constant"
        elif source.role == "data" and not note["unwritten"]:
            source.set_at = location
        else:
            source.location = location
        source.origin = self._births.get(note["birth"])
        return note["unwritten"]

    def explain_births(self) -> None:
        """Diagnose the calls that made the non-finite values which came into the step."""
        for number, data in reversed(list(enumerate(self._data["tables"]["births"]))):
            tape, packed = self._tape(data)
            failure = _Failure(tape, self._recall, [("loss", packed[data["calls"][-1]["results"][0]], None)])
            failure.step = self
            finding = self._diagnose(failure)
            finding.phase = "input"
            self._births[number] = finding if finding.op else None

    def _tape(self, data: Data) -> tuple[Tape, dict[int, Any]]:
        """The tape, and each tensor's number as the tape's calls refer to it."""
        previous, earlier = self._tape(data["previous"]) if data["previous"] else (None, {})
        tape, packed = Tape(data["step"], previous), {}
        if previous is not None:  # its update is in the weights already
            previous.writes.undo.clear()
            previous.calls = [call for call in previous.calls if not self.optimizer_of(call)]
        for given in data["outside"]:
            tensor = packed[given["id"]] = self._outside(given)
            if previous is not None and given["carried"] in earlier:
                tensor = packed[given["id"]] = tensor.view_as(tensor)  # a graph, as the program's tensor has
                previous.made[id(tensor)] = made = Made(tensor)
                previous.calls.append(self._hand_over(earlier[given["carried"]], made))
        for undo in data["undo"]:
            before = undo["before"] and self._window(undo["before"])
            tape.writes.undo.append(Undo(self._window(undo["target"]), before))
        calls = [self._call(call, packed) for call in data["calls"]]
        tape.calls = custom_functions.fold_backward_passes(calls, self._in_custom_backward)
        tape.backwards = sum(bool(call.kind & kinds.BACKWARD) for call in tape.calls)
        return tape, packed

    def _in_custom_backward(self, call: Call) -> None:
        is_over = call.func is custom_functions.backward_ends
        self.context.attrs[_OWN_LINE] = None if is_over else self.place_of(call).location

    def _hand_over(self, result: Any, made: Any) -> Call:
        call = Call(lambda tensor: tensor, kinds.VIEW, [result], None, [made], None, None, True, (), None)
        self._origins[id(call.args)] = {"site": None, "optimizer": None}
        return call

    def _outside(self, given: Data) -> torch.Tensor:
        key = given["identity"], given["requires_grad"], repr(given["window"])
        if key not in self._tensors:
            self._tensors[key] = self._window(given["window"]).requires_grad_(given["requires_grad"])
        return self._tensors[key]

    def _window(self, data: Data) -> torch.Tensor:
        number = data["storage"]
        if number not in self._storages:
            entry = self._data["tables"]["storages"][number]
            content = torch.from_numpy(self._file[entry["start"] : entry["start"] + entry["size"]])
            self._storages[number] = content.untyped_storage()
            if entry["note"]:
                self._notes[compat.storage_key(content)] = entry["note"]
        return window(self._storages[number], _dtype(data["dtype"]), data["offset"], data["sizes"], data["strides"])

    def _call(self, data: Data, packed: dict[int, Any]) -> Call:
        def unpack(item: Any) -> Any:
            if isinstance(item, list):
                return [unpack(part) for part in item]
            if not isinstance(item, dict):
                return item
            if "tensor" in item:
                return reference(item["tensor"])
            return torch.device("cpu") if "device" in item else complex(item["real"], item["imag"])

        def reference(number: int) -> Any:
            if number not in packed:
                packed[number] = Made(torch.empty(0))  # only its identity matters
            return packed[number]

        func, kind, args, kwargs = _bind(data["op"], unpack(data["arguments"]))
        results = [reference(number) for number in data["results"]]
        state = data["random_state"] and [(torch.default_generator, self._window(data["random_state"]).clone())]
        call = Call(
            func,
            kind,
            args,
            kwargs,
            [result if isinstance(result, Made) else None for result in results],
            self._places[data["site"]].location,
            None,
            data["grad_enabled"],
            (("cpu", _dtype(data["autocast"])),) if data["autocast"] else (),
            state,
        )
        self._origins[id(args)] = data
        return call


def _bind(name: str, values: list[Any]) -> tuple[Callable[..., Any], int, list[Any], dict[str, Any]]:
    """The function for an op's name, its kind, and its arguments as Python passes them."""
    if name in _UNDISPATCHED:
        func, kind = _UNDISPATCHED[name]
        return func, kind, values, {"create_graph": values.pop()} if kind & kinds.BACKWARD else {}
    namespace, _, rest = name.partition("::")
    op, _, overload = rest.partition(".")
    try:
        func = getattr(getattr(getattr(torch.ops, namespace), op), overload or "default")
    except AttributeError:
        return functools.partial(_missing_op, name), 0, values, {}
    declared = list(zip(compat.schema(func).arguments, values, strict=False))
    args = [value for argument, value in declared if not argument.kwarg_only]
    kwargs = {argument.name: value for argument, value in declared if argument.kwarg_only}
    return func, kinds.classify(func) & (kinds.WRITES | kinds.VIEW), args, kwargs


class _Failure(Failure):
    """There are no Python modules to name things after, so the names come from the weights and the stacks."""

    step: RebuiltStep

    def __post_init__(self) -> None:
        self.framework = "libtorch"
        super().__post_init__()

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self.step.name_of(tensor)

    def _context(self, position: int, call: Call) -> Context:
        context, place = super()._context(position, call), self.step.place_of(call)
        owners = [name.rpartition(".")[0] for name in map(self.name_of, tensors_in(call.args)) if name]
        context.in_model = place.in_model
        if place.function and not place.location:
            context.attrs["function"] = place.function
        if optimizer := self.step.optimizer_of(call):
            context.attrs["optimizer"] = optimizer
            if (eps := self._epsilon) is not None:
                context.attrs["eps"] = eps
        elif not call.kind & kinds.BACKWARD:
            owner = next(filter(None, owners), None)
            context.module = f"layer {owner}" if owner and owner.isdigit() else owner or place.module
        self.step.context = context
        return context

    def _mark(self, capture: Capture, player: Player) -> None:
        for instruction in capture.program.instructions:
            instruction.location = instruction.attrs.pop(_OWN_LINE, None) or instruction.location
        super()._mark(capture, player)

    @functools.cached_property
    def _epsilon(self) -> float | None:
        """It is the one number that a library optimizer adds to a tensor."""
        adds = (call for call in self.replay.calls if call.func is torch.ops.aten.add_.Scalar)
        return next((call.args[1] for call in adds if self.step.optimizer_of(call)), None)
