"""Whether the exception that ends the program is owed to a non-finite value."""

from __future__ import annotations

import dis
import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch

from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.recorder import Recorder
from whynan.frameworks.torch.record.tape import Call, Made, Tape, made_in
from whynan.frameworks.torch.replay.expansion import op_by_op
from whynan.frameworks.torch.replay.modes import plain_pytorch
from whynan.frameworks.torch.tensors import (
    has_graph,
    has_nan,
    is_finite,
    is_readable,
    is_trainable,
    map_nested,
    tensors_in,
)
from whynan.ops.vocabulary import names
from whynan.source import is_own_file

_RECENT_CALLS = 24
_TEST_DEPTH = 6
_RAISE = dis.opmap["RAISE_VARARGS"]


def symptoms_behind(recorder: Recorder, error: BaseException) -> dict[str, Any]:
    """The symptoms, for a `Failure`, that the error may be about. A replay shows whether any is non-finite."""
    tape = recorder.tape
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and len(chain) < 8:
        chain.append(link)
        link = link.__cause__ or link.__context__
    failure = recorder.failure if recorder.failure and recorder.failure[0] in map(id, chain) else None
    if tape.calls and tape.calls[-1].kind & kinds.WHOLE and (whole := tape.calls[-1].func).raised in map(id, chain):
        op_by_op(tape)
        failure = whole.failure
    if failure:
        _, func, args, kwargs = failure
        if kinds.classify(func) & kinds.BACKWARD:
            return _anomaly(tape, func, args, kwargs) if "returned nan" in str(error) else {}
        marks = [("exception", tape.pack(tensor), None) for tensor in _rejected_arguments(func, args, kwargs)]
    else:
        marks = next(filter(None, (_just_tested(tape, link) for link in chain)), [])
    return {"marks": marks} if marks else {}


def has_live_value(error: BaseException) -> bool:
    """With no ops to go by: whether a non-finite result of the weights, or of the failing function, is live."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if not is_own_file(frame.f_code.co_filename)]
    for frame in frames:
        is_innermost = frame is frames[-1] and frame.f_locals is not frame.f_globals
        for tensor in filter(is_readable, list(frame.f_locals.values())):
            if (
                (has_graph(tensor) or is_innermost)
                and not is_finite(tensor)
                and (tensor.numel() == 1 or has_nan(tensor))
            ):
                return True
    return False


def _anomaly(tape: Tape, func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """PyTorch's anomaly detection stopped the backward pass, so a replay finishes it."""
    tape.add(func, kinds.BACKWARD, args, kwargs, None)
    losses = [("loss", tape.pack(root), None) for root in tensors_in(args[:1]) if root.numel() == 1]
    return {"marks": losses, "weights": list(filter(is_trainable, tape.outside_tensors()))}


def _rejected_arguments(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The non-finite arguments of a call that failed, if it succeeds once they are finite."""
    spoiled = [tensor for tensor in tensors_in((args, kwargs)) if is_readable(tensor) and not is_finite(tensor)]
    if not spoiled:
        return []
    for heal in (_inside_unit_range, _identity_like):
        with plain_pytorch():
            args_now, kwargs_now = map_nested((args, kwargs or {}), torch.Tensor, functools.partial(_healed, heal))
            try:
                func(*args_now, **kwargs_now)
            except Exception:
                continue
        return spoiled
    return []


def _healed(heal: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if is_finite(tensor) else heal(tensor)


def _inside_unit_range(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.nan_to_num(0.5, 1.0, 0.0)


def _identity_like(tensor: torch.Tensor) -> torch.Tensor:
    """What a matrix factorisation accepts."""
    if tensor.dim() < 2:
        return torch.ones_like(tensor)
    return torch.eye(*tensor.shape[-2:], dtype=tensor.dtype, device=tensor.device).expand_as(tensor).clone()


def _just_tested(tape: Tape, error: BaseException) -> list[Any]:
    """What the program read out of PyTorch right before it raised or asserted."""
    if not _is_about_a_number(error):
        return []
    in_traceback = {id(frame.f_code) for frame, _ in traceback.walk_tb(error.__traceback__)}
    calls = tape.calls[-_RECENT_CALLS:]
    makers = {id(made): call for call in calls for made in made_in(call.outputs)}
    for call in reversed(calls):
        if call.kind & kinds.READS_OUT and call.args and not in_traceback.isdisjoint(map(id, call.site[::2])):
            return _tested_values(call.args[0], makers, _TEST_DEPTH, nan_only=False)
        if call.module is not None or call.kind & kinds.BACKWARD:
            break
    return []


def _is_about_a_number(error: BaseException) -> bool:
    """Whether the program itself raised the error or exited with it, or it comes of making a NaN an integer."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if isinstance(error, SystemExit):
        return error.code not in (0, None)
    if isinstance(error, ValueError | OverflowError) and "cannot convert float" in str(error):
        return True
    return last is not None and last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE


def _tested_values(packed: Any, makers: dict[int, Call], depth: int, nan_only: bool) -> list[Any]:
    """A failed comparison says nothing against a mask's -inf, so behind one only NaN counts."""
    maker = makers.get(id(packed))
    name = kinds.name_of(maker.func).strip("_") if maker else ""
    if maker is None or not depth or name not in _PREDICATES:
        return [("output", packed, "the value that the program tests") if nan_only else ("exception", packed, None)]
    nan_only = name not in ("isinf", "isfinite") and (nan_only or name in ("isnan", "eq", "ne", "ge", "gt", "le", "lt"))
    operands = [arg for arg in maker.args if isinstance(arg, Made | torch.Tensor)]
    return [value for operand in operands for value in _tested_values(operand, makers, depth - 1, nan_only)]


_PREDICATES = names(
    "isnan isinf isfinite isclose eq ne ge gt le lt all any is_all_true is_any_true and or invert logical_and "
    "logical_or logical_not bitwise_not bitwise_and bitwise_or reshape sum cpu"
)
