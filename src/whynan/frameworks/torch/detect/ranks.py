"""Several processes that train one model. They must all stop, skip or roll back in the same step."""

from __future__ import annotations

import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from whynan.frameworks.torch import compat
from whynan.frameworks.torch.parallel import private
from whynan.frameworks.torch.parallel.collectives import exchanges_activations, gradient_reduction
from whynan.frameworks.torch.parallel.groups import OwnGroups
from whynan.frameworks.torch.parallel.meetings import Meetings
from whynan.frameworks.torch.parallel.wrappers import wrappers_on_the_heap
from whynan.frameworks.torch.record import kinds
from whynan.frameworks.torch.record.tape import Tape
from whynan.model.finding import Finding
from whynan.reports.storage import from_json, to_json
from whynan.runtime.session import Session

ARRIVAL_S = 30.0  # for ranks that have just left one collective
_STAGE_ARRIVAL_S = 120.0  # for ranks that have met before, and may be the stages of a pipeline
_GLANCE_S = 3.0
_MAX_LISTED = 32
_BORN_ON, _SHOWED_ON = "it was born on ranks", "it showed on ranks"

# They are counted for as long as the job lasts, so that two `watch` blocks never use one key.
_meetings: weakref.WeakKeyDictionary[Any, Meetings] = weakref.WeakKeyDictionary()


def own_rank() -> int | None:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


@dataclass
class RankFinding:
    """What one rank knows of a failed step."""

    finding: Finding
    strength: int  # of the evidence that the value was born on this rank; 0 for none
    onset: int | None


class Ranks:
    """The processes that make one update between them.

    Replicas hold the same reduced gradients, so they need only meet once those have failed. Shards and stages each
    hold a part, so they meet in every step.
    """

    def __init__(self, session: Session, group: Any, *, are_replicas: bool, wrapper: Any = None) -> None:
        self._session, self._group, self._wrapper = session, group or dist.group.WORLD, wrapper
        self.are_replicas = are_replicas
        self.lost = False  # a rank has been missed, so there can be no more agreement
        self._has_met = False
        self._is_worth_a_glance = True
        self.is_first = dist.get_rank() == dist.get_process_group_ranks(self._group)[0]
        self._timeout = private.timeout_of(self._group)
        session.diagnoser.time_limit = min(session.diagnoser.time_limit, self._timeout / 2)

    @classmethod
    def sharing(cls, weights: list[torch.Tensor], tape: Tape, session: Session) -> Ranks | None:
        """None unless the ranks are seen to train together, as only then is it certain that they step together."""
        if not (dist.is_available() and dist.is_initialized()):
            return None
        roots = tape.models() + (tape.previous.models() if tape.previous else [])
        modules = [module for root in roots for module in root.modules()]
        if _is_sharded(modules, weights) or exchanges_activations(tape):
            return cls(session, None, are_replicas=False)  # even a single rank's weights are freed
        if own_rank() is None:
            return None
        before, now = tape.collectives_at_start, private.collectives_so_far()
        used = [group for group, count in before.items() if now.get(group, count) != count]
        wrapper = _wrapper_of(modules, weights, tape)
        reduction: Any = gradient_reduction(tape)
        if wrapper is not None or reduction:
            group = wrapper.process_group if wrapper is not None else (reduction.kwargs or {}).get("group")
            if dist.get_world_size(group) == dist.get_world_size() or len(used) < 2:
                return cls(session, group, are_replicas=True, wrapper=wrapper)
        return cls(session, used[0] if len(used) == 1 else None, are_replicas=False) if used else None

    def can_meet(self, tape: Tape) -> bool:
        """Whether the others are sure to be at this step's check too."""
        by_hand = self.are_replicas and self._wrapper is None
        # Under DDP's `join`, a rank that has run out of data only mirrors DDP's own collectives.
        return not (self.lost or compat.is_joining(self._wrapper) or (by_hand and not gradient_reduction(tape)))

    @property
    def _meetings(self) -> Meetings:
        group = self._group
        if group not in _meetings:
            members = dist.get_process_group_ranks(group)
            keys = dist.PrefixStore(f"{group.group_name}/{members[0]}", private.store())
            _meetings[group] = Meetings(keys, dist.get_rank(), len(members))
        return _meetings[group]

    @property
    def _patience(self) -> float:
        """A rank that is missing may be waiting in a collective of the program's, which must not time out."""
        return min(_STAGE_ARRIVAL_S if self._has_met else ARRIVAL_S, self._timeout / 4)

    def meet(self, item: Any = None, *, extra_s: float = 0) -> dict[int, Any]:
        """The plain data of each rank that gives some; only this one's once a rank has gone.

        `extra_s` is how long the others may still be busy.
        """
        session, item, size = self._session, to_json(item), self._group.size()
        said = {} if item is None else {dist.get_rank(): item}
        if self.lost or size == 1:
            return said
        try:
            present, said = self._meetings.hold(session.steps, item, self._patience + extra_s)
        except RuntimeError:  # the rank that holds the store has gone
            present = 1
        self._has_met, self.lost = True, present < size
        if self.lost and not session.report.stopped:
            missing = f"{size - present} of {size} ranks"
            session.warn(f"no word came from {missing} in step {session.steps}, so each rank judges alone from here on")
        return said

    def are_waiting(self) -> bool:
        """Whether others have come to an update that this rank has left out. It waits in vain only once."""
        deadline = time.monotonic() + _GLANCE_S * self._is_worth_a_glance
        while not self._meetings.has_begun(self._session.steps):
            if time.monotonic() > deadline:
                self._is_worth_a_glance = False
                return False
            time.sleep(0.01)
        return True

    def own_groups(self) -> OwnGroups:
        """Only for ranks that have just met."""
        return OwnGroups(f"{self._group.group_name}-{self._meetings.held}", self._patience)

    def agree(self, own: RankFinding) -> tuple[RankFinding, list[int]]:
        """The strongest claim, with the earliest onset of growth, and the ranks that have one as strong."""
        session, rank = self._session, dist.get_rank()
        claims = self.meet([own.strength, own.onset], extra_s=session.diagnoser.time_limit)
        strength = max(strength for strength, _ in claims.values())
        origins = [other for other, claim in claims.items() if claim[0] == strength]
        onset = min((onset for _, onset in claims.values() if onset is not None), default=None)
        told = self.meet(own.finding if origins[0] == rank else None).get(origins[0])
        finding = own.finding if origins[0] == rank or told is None else from_json(Finding, told)
        is_new = not any(finding is earlier for earlier in session.report.findings)
        if strength and is_new and own_rank() is not None:
            finding.rank, finding.received_by = origins[0], [other for other in claims if other not in origins]
        return RankFinding(finding, strength, onset), origins if strength else []


def _is_sharded(modules: list[torch.nn.Module], weights: list[torch.Tensor]) -> bool:
    has_engine = private.instances(modules, private.ENGINE_MODULE, "DeepSpeedEngine")
    return bool(has_engine) or any(private.shards_of(modules)) or any(hasattr(w, "device_mesh") for w in weights)


def _wrapper_of(modules: list[torch.nn.Module], weights: list[torch.Tensor], tape: Tape) -> Any:
    """The one that reduces the gradients of these weights: DDP, or FSDP1 where it shards nothing."""
    wrappers = private.instances(modules, "torch.distributed.fsdp", "FullyShardedDataParallel")
    wrappers += [module for module in modules if isinstance(module, DistributedDataParallel)]
    if not wrappers and any(call.kind & kinds.OPAQUE and not call.kind & kinds.WHOLE for call in tape.calls):
        wrappers = wrappers_on_the_heap()
    own = set(map(id, weights))
    return next((one for one in wrappers if not own.isdisjoint(map(id, one.parameters()))), None)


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
