"""What a failing step has done to the state that outlives it. Only `reports/state.py` turns this into words."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Literal

OtherState = Literal["running statistics", "the optimizer's state", "an average of the weights"]


class WeightState(str, Enum):
    INTACT = "intact"  # no update has been made from the step
    PARTLY_UPDATED = "partly-updated"  # some of its updates have been made, and they were finite
    SPOILED = "spoiled"  # they hold a non-finite value
    RESTORED = "restored"  # an update was made, and whynan has undone it
    UNKNOWN = "unknown"  # the adapter cannot see them


@dataclass(frozen=True)
class State:
    weights: WeightState
    spoiled: tuple[OtherState, ...] = ()  # what else holds the value now
    detail: str | None = None  # a clause that only the adapter can add, such as the step that a rollback went to

    @property
    def holds_the_value(self) -> bool:
        """Whether any lasting state is non-finite already."""
        return self.weights is WeightState.SPOILED or bool(self.spoiled)
