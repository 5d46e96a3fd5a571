"""Collectives inside a step. A replay runs on one rank, and asks only whether the value was born there.

So what a rank received is kept on its tape, and is played back with other ranks' non-finite values healed. A
collective that the tape cannot see, as in a custom Function, is played as if every rank held this rank's data.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from whynan.frameworks.torch.compat import dispatch_modes_off, schema
from whynan.frameworks.torch.parallel.private import finished_work
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.sites import Site
from whynan.frameworks.torch.record.tape import Call, Tape, made_in
from whynan.frameworks.torch.tensors import PLAIN, is_finite, is_float, tensors_in
from whynan.model.trace import ReplayError
from whynan.ops.vocabulary import names

_MAX_COPY_BYTES = 64 * 2**20  # a larger tensor is kept as it is, and is seldom changed in place
_IN_PLACE = names("allreduce_ allreduce_coalesced_ broadcast_ reduce_")
_FILL_FIRST_ARGUMENT = names(
    "allgather_ _allgather_base_ reduce_scatter_ _reduce_scatter_base_ alltoall_ alltoall_base_ scatter_ gather_"
)


def keep_received(tape: Tape, in_module: bool, args: Any, kwargs: Any, site: Site) -> None:
    """The tape's last call was a collective that filled its first argument."""
    name, kwargs = tape.calls[-1].name, kwargs or {}
    reduces = name.startswith("all_reduce")
    if name == "gather" or (name == "broadcast" and kwargs.get("src") == dist.get_rank()):
        return
    for target in tensors_in(args[:1]):
        is_gradient = reduces and tape.backwards and not (in_module or target.requires_grad or target.numel() == 1)
        if is_gradient or type(target) not in PLAIN or tape.pack(target) is target:
            continue  # a replay wants this rank's own gradient, and an outside tensor holds its value already
        held, arrived = target.detach(), not (kwargs.get("async_op") or name == "irecv")
        held = held.clone() if arrived and held.nbytes <= _MAX_COPY_BYTES else held
        tape.add(_receive, kinds.WRITES, (target, held, args[:1] if reduces else args[1:2]), None, site)


def _receive(target: torch.Tensor, held: torch.Tensor, sent: Any) -> None:
    with dispatch_modes_off():
        spoiled = None if is_finite(held) else ~held.isfinite()
        held = held if spoiled is None else held.nan_to_num(0.5, 0.5, -0.5)
    own = [tensor.detach().double().sum() for tensor in tensors_in(sent) if spoiled is not None and is_float(tensor)]
    if spoiled is not None and own:
        held = torch.where(spoiled, held + 0 * sum(own), held)  # not finite only if this rank sent such a value
    target.data.copy_(held)


def gradient_reduction(tape: Tape) -> Call | None:
    """The first `all_reduce` since the last backward pass of something that was made from a `.grad`."""
    from_gradients: set[int] = set()
    for call in tape.calls_after_backward():
        name = call.name
        if name == "grad" or not from_gradients.isdisjoint(map(id, made_in(call.args))):
            if call.kind & kinds.COLLECTIVE and name.startswith("all_reduce"):
                return call
            from_gradients.update(map(id, made_in(call.outputs)))
    return None


def act_alone(op: Any, args: Any) -> Any:
    """Stand in for a `c10d` op."""
    name = schema(op).name.removeprefix("c10d::")
    if name in _FILL_FIRST_ARGUMENT:
        _spread(list(tensors_in(args[0])), list(tensors_in(args[1])))
    elif name not in _IN_PLACE:
        raise ReplayError(f"it calls {op}, which would wait for the other processes")
    return (args[0], finished_work()) if len(schema(op).returns) == 2 else finished_work()


def _spread(targets: list[torch.Tensor], sent: list[torch.Tensor]) -> None:
    if not targets:
        return
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in sent]) if sent else targets[0].new_zeros(1)
    sizes = [target.numel() for target in targets]
    small, large = sorted((len(flat), sum(sizes)))
    if not small or large % small:
        raise ReplayError("it exchanges parts of unequal sizes with the other processes")
    flat = flat.repeat(large // small) if len(flat) == small else flat.view(-1, small).sum(0)
    for target, part in zip(targets, flat.split(sizes), strict=True):
        target.data.copy_(part.view(target.shape))
