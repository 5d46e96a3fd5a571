"""A step with other contents in its batch or weights. It is captured anew, so a selection may change its size."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import MethodWrapperType
from typing import TYPE_CHECKING, Any

import torch

from whynan.analysis.graph import role_of
from whynan.analysis.runs import collect
from whynan.frameworks.torch import compat
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.sites import locations
from whynan.frameworks.torch.record.tape import Call, Mark, made_in
from whynan.frameworks.torch.replay.failure import Failure
from whynan.frameworks.torch.replay.modes import plain_pytorch
from whynan.frameworks.torch.replay.player import Replay
from whynan.frameworks.torch.replay.program import Ref
from whynan.frameworks.torch.replay.sandbox import Sandbox
from whynan.frameworks.torch.replay.trace import ProgramTrace, overwrite
from whynan.frameworks.torch.tensors import (
    in_memory,
    is_finite,
    is_float,
    is_readable,
    is_trainable,
    map_nested,
    to_numpy,
)
from whynan.model.trace import ReplayError, Trace, Value
from whynan.records import objects

if TYPE_CHECKING:
    from whynan.model.trace import Array

_Edit = tuple[Ref, "Array", "Array"]  # a view, what it held, and what it is to hold


@contextlib.contextmanager
def changed(trace: Trace, values: dict[Value, Array]) -> Iterator[Trace]:
    """The program's own tensors hold the new contents until the block ends."""
    assert isinstance(trace, ProgramTrace)
    failure, old = trace.failure, collect(trace, values)
    edits = {value: (trace.lowering.refs[value], old[value], new) for value, new in values.items()}
    of_batch = [edit for value, edit in edits.items() if role_of(value) != "weight"]
    makers = _makers(failure.replay, of_batch) if of_batch else set()
    if any(new.shape != value.shape for value, new in values.items()):
        yield _with_first_sample(failure, makers, of_batch).trace()
        return
    with contextlib.ExitStack() as undo:
        with compat.functions_unhooked(), plain_pytorch():
            for ref, before, after in edits.values():
                if (given := trace.program.inputs.get(ref.slot)) and ref.stride is not None:
                    offset = int(given.tensor.storage_offset()) + ref.offset - given.start // ref.dtype.itemsize
                    view = given.tensor.as_strided(ref.shape, ref.stride, offset)
                    undo.callback(_write, view, before)
                    _write(view, after)
        failure = _with_edits(failure, makers, of_batch)
        if given_to_error := _given_to_error(failure.replay):
            marks = [("exception", packed, None) for packed in given_to_error]
            failure = _with_edits(failure, makers, of_batch, marks=marks, weights=[], written=[])
        yield failure.trace()


def first_results(failure: Failure) -> Trace:
    """The trace of a program that makes no update, such as a unit test of a loss.

    Its symptoms are the finite results that nothing is computed from. It ends where a line gives its second one.
    """
    if any(objects.is_a(thing, torch.optim.Optimizer) for _, thing in objects.variables()):
        raise ReplayError("the program has an optimizer, and made no update with it")
    results: dict[int, int] = {}  # the position of the call that made each, by the id of its `Made`

    def look(position: int, call: Call, arguments: Any, result: Any) -> None:
        if is_readable(result) and is_float(result) and call.outputs and not call.kind & (kinds.VIEW | kinds.RANDOM):
            for made in made_in([call.args, call.kwargs]):
                results.pop(id(made), None)
            if is_finite(result):
                results[id(call.outputs)] = position

    failure.replay.look_at_forward_pass(look)
    tape, lines = failure.tape, dict[object, Call]()
    for position in results.values():
        call = failure.replay.calls[position]
        if lines.setdefault(locations(call.site)[0], call) is not call:
            tape.calls = failure.replay.calls[:position]
            break
    marks: list[Mark] = [("loss", call.outputs, "a result") for call in lines.values()]
    weights = [tensor for tensor in tape.outside_tensors() if is_trainable(tensor) and tape.has_backward()]
    trace = dataclasses.replace(failure, marks=marks, weights=weights).trace()
    for given in () if tape.roots else trace.program.inputs.values():
        given.source.role = "data"  # with no model, a tensor that has a gradient stands for a model's output
    return trace


def _with_edits(failure: Failure, makers: set[int], edits: list[_Edit], **symptoms: Any) -> Failure:
    copy = dataclasses.replace(failure, **symptoms)
    calls = copy.replay.calls
    for position in makers:
        calls[position] = calls[position]._replace(func=_overwriting(calls[position].func, edits))
    return copy


def _with_first_sample(failure: Failure, makers: set[int], edits: list[_Edit]) -> Failure:
    """A batch of one. It raises `ReplayError` later if the calls have the batch's size written into them."""
    size, copy = failure.tape.batch_size, dataclasses.replace(failure)

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        with compat.dispatch_modes_off():
            is_batch = tensor.shape[:1] == (size,) and _views_in(tensor, edits)
            return tensor[:1].clone() if is_batch else tensor

    def cutting(function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(function)(
            lambda *args, **kwargs: map_nested(function(*args, **kwargs), torch.Tensor, cut)
        )

    with compat.functions_unhooked(), plain_pytorch():
        for position, call in enumerate(copy.replay.calls):
            args, kwargs = map_nested((call.args, call.kwargs), torch.Tensor, cut)
            function = cutting(call.func) if position in makers else call.func
            copy.replay.calls[position] = call._replace(func=function, args=args, kwargs=kwargs)
    return copy


def _given_to_error(replay: Replay) -> list[Any]:
    """The non-finite arguments of the first call that raises, as a loss does that checks its range."""
    found: list[Any] = []
    with replay.playing(Sandbox()) as player:

        def invoke(position: int, call: Call, args: Any, kwargs: Any) -> Any:
            try:
                return None if found or call.kind & kinds.BACKWARD else player.invoke(position, call, args, kwargs)
            except (RuntimeError, ValueError):
                with compat.dispatch_modes_off():
                    pairs = zip(call.args, args, strict=True)
                    found.extend(packed for packed, given in pairs if is_readable(given) and not is_finite(given))
                raise

        player.play(invoke)
    return found


def _makers(replay: Replay, edits: list[_Edit]) -> set[int]:
    """The positions of the calls that make an edited tensor, as by drawing or gathering it.

    They are known by the contents of their results. Reading an attribute, such as `.T`, does not count.
    """
    found: set[int] = set()

    def look(position: int, call: Call, arguments: Any, result: Any) -> None:
        if _views_in(result, edits) and not isinstance(call.func, MethodWrapperType):
            found.add(position)

    replay.look_at_forward_pass(look)
    return found


def _views_in(result: Any, edits: list[_Edit]) -> list[tuple[torch.Tensor, Array]]:
    """The views of a result's tensors that hold an edit's old contents, each with the new ones."""
    found = []
    for tensor in in_memory(result):
        if tensor.grad_fn is not None:
            continue
        for ref, before, after in edits:
            is_inside = tensor.untyped_storage().nbytes() >= ref.byte_range[1]
            if ref.stride is not None and tensor.dtype == ref.dtype and is_inside:
                view = tensor.detach().as_strided(ref.shape, ref.stride, ref.offset)
                if to_numpy(view).tobytes() == before.tobytes():
                    found.append((view, after))
    return found


def _overwriting(function: Callable[..., Any], edits: list[_Edit]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        with compat.dispatch_modes_off():
            writes = [(view, torch.tensor(new).to(view)) for view, new in _views_in(result, edits)]
        for view, new in writes:
            view.copy_(new)  # under the replay's modes, so that the capture holds it
        return result

    return call


def _write(view: torch.Tensor, array: Array) -> None:
    with compat.functions_unhooked():
        overwrite(view, array)
