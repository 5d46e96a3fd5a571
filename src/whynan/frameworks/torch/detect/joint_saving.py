"""Has every rank write its part of the state after a stop, into the one place that the first rank has chosen."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from whynan.frameworks.torch.detect.ranks import Ranks
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.recover import sharded
from whynan.frameworks.torch.recover.saving import STATE_FILE, SavedState, as_before
from whynan.model.step import Saver

_COPIES = 3  # the weights and two moments


@dataclass
class JointSaving:
    """`sharded_optimizer` is given where the ranks are replicas, and only its state is in parts."""

    ranks: Ranks
    tape: Tape
    sharded_optimizer: Any

    def saver(self) -> Saver:
        size = _COPIES * sum(weight.nbytes for model in self.tape.models() for weight in model.parameters())
        name = STATE_FILE if self.sharded_optimizer else "checkpoint"
        return Saver(name, size, self._lead if self.ranks.is_first else None)

    def _lead(self, path: str) -> str:
        """The others hear of the path while they wait to exit."""
        self.ranks.meet(path)
        return self.write_part(path)

    def write_part(self, path: str) -> str:
        if self.sharded_optimizer:
            self.sharded_optimizer.consolidate_state_dict()
            write: Any = SavedState(self.tape, self.sharded_optimizer, self.tape.step, None).savers()[0].write
            return write(path) if self.ranks.is_first else ""
        is_out_of_reach = not os.path.isdir(os.path.dirname(path))
        if self.ranks.meet(is_out_of_reach or None) or self.ranks.lost:
            raise OSError("every rank must write its part, and not all of them can reach the folder")
        with as_before(self.tape):
            return sharded.writer(self.tape)(path)
