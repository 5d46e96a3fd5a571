"""Collectives inside a step. A replay runs on one rank, and asks only whether the value was born there.

So it is given what the rank received, with other ranks' non-finite values healed. A collective that the program calls
is on the tape, with what it delivered. One inside a `DTensor` op or a custom Function is not, as that would keep
activations alive. For those, all ranks replay the failed step once together, and keep what is delivered then.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import torch
import torch.distributed as dist

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.parallel import private
from whynan.frameworks.torch.parallel.groups import OwnGroups
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.sites import Site
from whynan.frameworks.torch.record.tape import Call, Mark, Tape, made_in
from whynan.frameworks.torch.tensors import PLAIN, is_finite, is_float, map_nested, tensors_in
from whynan.model.trace import ReplayError
from whynan.ops.vocabulary import names

_MAX_COPY_BYTES = 64 * 2**20  # a larger tensor is kept as it is, and is seldom changed in place
_IN_PLACE = names("allreduce_ allreduce_coalesced_ broadcast_ reduce_")
_GROUP = ("process_group", "group_name")
_UNKNOWN = "it exchanges values with the other processes, and what it received is not known"


def keep_received(tape: Tape, in_module: bool, args: Any, kwargs: Any, site: Site) -> None:
    """The tape's last call was a collective that filled its first argument."""
    name, kwargs = tape.calls[-1].name, kwargs or {}
    reduces = name.startswith("all_reduce")
    if name == "gather" or (name == "broadcast" and kwargs.get("src") == dist.get_rank()):
        return
    for target in tensors_in(args[:1]):
        is_gradient = reduces and tape.backwards and not (in_module or target.requires_grad or target.numel() == 1)
        if is_gradient or type(target) is not torch.Tensor or (reduces and tape.pack(target) is target):
            continue  # a replay wants this rank's own gradient
        held, arrived = target.detach(), not (kwargs.get("async_op") or name == "irecv")
        held = held.clone() if arrived and held.nbytes <= _MAX_COPY_BYTES else held
        tape.add(_receive, kinds.WRITES, (target, held, args[:1] if reduces else args[1:2]), None, site)


def _receive(target: torch.Tensor, held: torch.Tensor, sent: Any) -> None:
    mode = compat.dispatch_mode()
    with compat.dispatch_modes_off():
        held = held.to(target.device)
        spoiled = None if is_finite(held) else ~held.isfinite()
        if spoiled is not None:
            spread = torch.linspace(0.25, 0.75, held.numel(), device=held.device)  # equal values would be a hazard
            held, mode.has_healed = torch.where(spoiled, spread.view(held.shape).to(held.dtype), held), True
    own = [tensor.detach().double().sum() for tensor in tensors_in(sent) if spoiled is not None and is_float(tensor)]
    if spoiled is not None and own:
        held = torch.where(spoiled, held + 0 * sum(own), held)  # not finite only if this rank sent such a value
    target.data.copy_(held)


def is_anothers_value(call: Call) -> bool:
    """Whether the call puts a non-finite value in place that came from other ranks."""
    return call.func is _receive and not is_finite(call.args[1])


def sent_values(tape: Tape) -> list[Mark]:
    """What the step passed to another stage. A NaN in it need not show in this rank's own gradients."""
    sends = (call for call in tape.calls if call.kind & kinds.COLLECTIVE and call.name in ("send", "isend"))
    return [("output", made, "a tensor for another rank") for call in sends for made in made_in(call.args[:1])]


def exchanges_activations(tape: Tape) -> bool:
    """Whether the ranks talk before the step's last backward pass has ended, as the parts of one model do."""
    before = tape.calls[: len(tape.calls) - len(tape.calls_after_backward())]
    return any(call.kind & kinds.COLLECTIVE and call.name in ("send", "isend", "recv", "irecv") for call in before)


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


def may_hide_collectives(tape: Tape) -> bool:
    is_opaque = any(call.kind & kinds.OPAQUE for call in tape.calls)
    return is_opaque or any(type(tensor) not in PLAIN for tensor in tape.outside_tensors())


class Deliveries:
    """What the collective ops of a step deliver, in order. While there are `groups`, a new one is really made."""

    def __init__(self) -> None:
        self.groups: OwnGroups | None = None
        self.kept: dict[bool, list[list[torch.Tensor]]] = defaultdict(list)  # those of backward passes are apart

    def stand_in(self, op: Any, args: Any, kwargs: dict[str, Any], so_far: Counter[bool]) -> Any:
        """Take the place of a collective op. `so_far` counts those of the current replay."""
        namespace, name = compat.schema(op).name.split("::")
        if "wait_tensor" in name or name == "_wrap_tensor_autograd":
            return args[0] if "wait" in name else args[0].clone()
        is_functional, in_backward = namespace != "c10d", compat.in_backward()
        kept, number = self.kept[in_backward], so_far[in_backward]
        so_far[in_backward] += 1
        if number == len(kept) and self.groups is not None and not name.startswith(("send", "recv")):
            with compat.dispatch_modes_off():
                kept.append(_made_together(op, args, is_functional, self.groups))
        if number >= len(kept):
            raise ReplayError(_UNKNOWN)
        result = kwargs.get("out", args[0])
        if is_functional and not name.endswith(("_", "_out")):
            device = next(tensors_in(args)).device
            made = [torch.zeros_like(held, device=device) for held in kept[number]]
            result = made if isinstance(args[0], list) else made[0]
        for target, held in zip(tensors_in(result), kept[number], strict=True):
            if target.shape != held.shape:
                raise ReplayError(_UNKNOWN)
            _receive(target, held, args[0] if is_functional or name in _IN_PLACE else args[1])
        if is_functional:
            return result
        return (result, private.finished_work()) if len(compat.schema(op).returns) == 2 else private.finished_work()


def _made_together(op: Any, args: Any, is_functional: bool, groups: OwnGroups) -> list[torch.Tensor]:
    """Make the op on copies on the host, in whynan's own group of the same ranks. Returns what it delivers."""
    args = map_nested(list(args), torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True).contiguous())
    position = next(i for i, argument in enumerate(compat.schema(op).arguments) if argument.name in _GROUP)
    group = groups.like(private.group_of(args[position]))
    args[position] = group.group_name if is_functional else group.boxed()
    result = op(*args)
    private.wait_for(result, is_functional)
    return list(tensors_in(result if is_functional else args[0]))
