"""Several processes that train one model. They must all stop, skip or roll back in the same step."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.parallel.collectives import gradient_reduction
from whynan.frameworks.torch.parallel.private import store
from whynan.frameworks.torch.parallel.wrappers import fsdp_modules, wrappers_on_the_heap
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.tape import Tape
from whynan.model.finding import Finding
from whynan.reports.storage import from_json, to_json
from whynan.runtime.session import Session

ROLL_CALL_S = 30.0
_MAX_LISTED = 32
_BORN_ON, _SHOWED_ON = "it was born on ranks", "it showed on ranks"
_REPLAY_COPIES = 3  # of the whole weights: they, their gradients, and room to work


def own_rank() -> int | None:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


@dataclass
class RankFinding:
    """What one rank knows of a failed step."""

    finding: Finding
    strength: int  # of the evidence that the value was born on this rank; 0 for none
    onset: int | None


class Ranks:
    """The processes that share an optimizer's gradients. Every one of them reaches each of its steps."""

    def __init__(self, group: Any, session: Session, wrapper: Any = None, sharded: Iterable[Any] = ()) -> None:
        self._group = group
        self._session = session
        self._wrapper = wrapper
        self._sharded = list(sharded)
        self._by_hand = wrapper is None and not self._sharded
        self._all_watched: bool | None = None
        self.is_sharded = not self._by_hand and not isinstance(wrapper, DistributedDataParallel)
        self.device = torch.device("cpu")
        self.lost = False  # a rank has gone, so there can be no more agreement

    @classmethod
    def sharing(cls, weights: list[torch.Tensor], tape: Tape, session: Session) -> Ranks | None:
        """None unless the gradients are reduced, as only then is it certain that the ranks step together."""
        if own_rank() is None and not any(hasattr(weight, "device_mesh") for weight in weights):
            return None  # FSDP frees the weights even of a single rank
        ranks = cls._find(weights, tape, session)
        if ranks and weights:
            ranks.device = weights[0].device
        return ranks

    @classmethod
    def _find(cls, weights: list[torch.Tensor], tape: Tape, session: Session) -> Ranks | None:
        roots = tape.models() + (tape.previous.models() if tape.previous else [])
        modules, own = [module for root in roots for module in root.modules()], set(map(id, weights))
        wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        if not wrappers and any(call.kind & kinds.OPAQUE and not call.kind & kinds.WHOLE for call in tape.calls):
            wrappers = wrappers_on_the_heap()
        for wrapper in (*wrappers, *fsdp_modules(modules, "FullyShardedDataParallel")):
            if any(id(weight) in own for weight in wrapper.parameters()):
                return cls(wrapper.process_group, session, wrapper)
        mesh = next((weight.device_mesh for weight in weights if hasattr(weight, "device_mesh")), None)
        if mesh is not None:
            group = None if mesh.size() == dist.get_world_size() else mesh.get_group(mesh.ndim - 1)
            sharded = fsdp_modules(modules)
            return cls(group, session, sharded=sharded) if sharded else None
        reduction = gradient_reduction(tape)
        return reduction and cls((reduction.kwargs or {}).get("group"), session)

    def step_together(self, tape: Tape) -> bool:
        """Whether the others are sure to be at this step's check too."""
        # Under DDP's `join`, a rank that has run out of data only mirrors DDP's own collectives.
        if self.lost or compat.is_joining(self._wrapper) or (self._by_hand and not gradient_reduction(tape)):
            return False
        if self._all_watched is None:
            self._all_watched = self._roll_call()
        return self._all_watched

    def _roll_call(self) -> bool:
        """A rank that whynan does not watch would never join its collective. Asking the store disturbs no one."""
        group, deadline = self._group or dist.group.WORLD, time.monotonic() + ROLL_CALL_S
        members = dist.get_process_group_ranks(group)
        prefix = f"whynan/{group.group_name}/{members[0]}"
        keys = {rank: f"{prefix}/{rank}" for rank in members}
        store().set(keys[dist.get_rank()], "watched")
        while not store().check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(0.005)
        missing = [str(rank) for rank, key in keys.items() if not store().check([key])]
        # The first rank to decide does so for all, so that one that comes late cannot decide otherwise.
        decision = store().compare_set(f"{prefix}/all", "", "no" if missing else "yes")
        if decision != b"yes":
            who = f"rank {', '.join(missing[:8])}" if missing else "every rank in time"
            self._session.warn(f"no word came from {who}, so each rank judges alone. Watch all ranks, or none")
        return decision == b"yes"

    def any_not_finite(self, norms: torch.Tensor) -> torch.Tensor:
        """The one collective of a healthy step. It stays on the device, so it adds no wait."""
        flag = norms.isfinite().all().logical_not().float().reshape(1)
        try:
            dist.all_reduce(flag, group=self._group)
        except RuntimeError as error:
            self._lose(error)
        return flag.to(norms.dtype)

    def gather(self, item: Any) -> dict[int, Any]:
        """Every rank's plain data, by rank; only this one's once a rank has gone."""
        own = json.dumps([dist.get_rank(), to_json(item)])
        if not self.lost:
            texts: list[Any] = [None] * dist.get_world_size(self._group)
            try:
                # NCCL sends from the current device, which a script that names its devices never sets.
                with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
                    dist.all_gather_object(texts, own, group=self._group)
                return dict(json.loads(text) for text in texts)
            except RuntimeError as error:
                self._lose(error)
        return dict([json.loads(own)])

    def _lose(self, error: RuntimeError) -> None:
        self.lost = True
        self._session.warn(f"a rank stopped answering in step {self._session.steps} ({type(error).__name__})")

    def agree(self, own: RankFinding) -> tuple[RankFinding, list[int]]:
        """The strongest claim, with the earliest onset of growth, and the ranks that have one as strong."""
        summaries = self.gather([own.strength, own.onset])
        strength = max(strength for strength, _ in summaries.values())
        origins = [rank for rank, summary in summaries.items() if summary[0] == strength]
        onset = min((onset for _, onset in summaries.values() if onset is not None), default=None)
        speaks = origins[0] == dist.get_rank()
        told = self.gather(own.finding if speaks else None).get(origins[0])
        finding = own.finding if speaks or told is None else from_json(Finding, told)
        if (
            strength
            and own_rank() is not None
            and not any(finding is earlier for earlier in self._session.report.findings)
        ):
            finding.rank, finding.received_by = origins[0], [rank for rank in summaries if rank not in origins]
        return RankFinding(finding, strength, onset), origins if strength else []

    @contextlib.contextmanager
    def whole_weights(self) -> Iterator[bool]:
        """Gather the weights that FSDP has freed, on all ranks before any replays. Tells whether they fit."""
        if self._sharded and not all(self.gather(self._has_room()).values()):
            yield False
            return
        try:
            for module in self._sharded:
                module.unshard()
            yield True
        finally:
            for module in self._sharded:
                module.reshard()

    def _has_room(self) -> bool:
        weights = {id(weight): weight for module in self._sharded for weight in module.parameters()}.values()
        needed = _REPLAY_COPIES * sum(weight.numel() * weight.element_size() for weight in weights)
        return not self.lost and needed <= free_bytes()


class RankOrigins:
    """One finding stands for every step and rank in which its line failed, so it lists the ranks."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._born_on: dict[Hashable, set[int]] = {}

    def note(self, finding: Finding, origins: list[int]) -> None:
        recorded = next((other for other in self._session.report.findings if other.origin == finding.origin), None)
        if recorded is None and len(origins) < 2:
            return
        recorded = recorded or finding
        ranks = self._born_on.setdefault(recorded.origin, set() if recorded.rank is None else {recorded.rank})
        ranks.update(origins)
        if len(ranks) > 1:
            listed = ", ".join(map(str, sorted(ranks)[:_MAX_LISTED])) + ", ..." * (len(ranks) > _MAX_LISTED)
            recorded.set_note(_SHOWED_ON if finding.op is None else _BORN_ON, f"{listed}.")


def free_bytes() -> float:
    """What this process may still use, on the accelerator if there is one. On the CPU the ranks share it."""
    with contextlib.suppress(AttributeError, RuntimeError):
        if torch.accelerator.is_available():
            cached = torch.accelerator.memory_reserved() - torch.accelerator.memory_allocated()
            return torch.accelerator.get_memory_info()[0] + cached
    with contextlib.suppress(OSError, IndexError):
        kilobytes = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        return int(kilobytes) * 1024 / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return float("inf")
