"""What all ranks do before each replays its own part of a failed step: fetch what it needs of the others."""

from __future__ import annotations

import math

from whynan.frameworks.torch.detect.ranks import Ranks
from whynan.frameworks.torch.detect.steps import Recording
from whynan.frameworks.torch.parallel import private, shards
from whynan.frameworks.torch.parallel.collectives import Deliveries, may_hide_collectives
from whynan.frameworks.torch.replay.sandbox import Sandbox
from whynan.runtime.session import Session
from whynan.runtime.signals import signals_held


def prepare_together(session: Session, ranks: Ranks, recording: Recording) -> bool:
    """Returns whether the step can be replayed. A rank on which the first part fails still comes to the second."""
    has_weights = False
    with session.guard("gathering the weights"):
        has_weights = gather_weights(ranks, recording)
    with session.guard("replaying the step on all ranks"):
        _replay_together(ranks, recording, has_weights)
    return has_weights


def gather_weights(ranks: Ranks, recording: Recording, max_bytes: float = math.inf) -> bool:
    """Give the recording the weights that an engine has freed. Returns False if a rank has no room for them."""
    tape = recording.tape
    modules = {id(module): module for root in tape.models() for module in root.modules()}
    parts = list({id(part.whole): part for part in private.shards_of(list(modules.values()))}.values())
    is_too_large = parts and (shards.bytes_of(parts) > max_bytes or not shards.host_has_room(parts))
    if ranks.meet(is_too_large or None) or (parts and ranks.lost):
        return False
    if parts:
        with ranks.own_groups() as groups:
            tape.whole_weights = shards.WholeWeights(parts, groups)
    return True


def _replay_together(ranks: Ranks, recording: Recording, has_weights: bool) -> None:
    """Run the step once on all ranks, to keep what its hidden collectives deliver."""
    tape = recording.tape
    tape.deliveries = deliveries = Deliveries()
    if not ranks.meet(may_hide_collectives(tape) or None) or ranks.lost or not has_weights:
        return
    with ranks.own_groups() as deliveries.groups, signals_held():
        try:
            with recording.failure.replay.playing(Sandbox()) as player:
                player.play()
        finally:
            deliveries.groups = None
