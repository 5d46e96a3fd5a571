"""Chooses for each call of a model whether it is recorded op by op, observed, or recorded as a whole."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from whynan.frameworks.torch.record.sites import Site
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.record.whole.observation import Observation
from whynan.frameworks.torch.record.whole.plan import CallPlan

WARM_UP_CALLS = 12  # a model that is called less often is not worth observing
OBSERVATIONS = 2  # in a row that must find the call safe
_FIRST_GAP = 256
_LONGEST_GAP = 8192


class Tier:
    """For one model in one mode. It is observed again after ever longer gaps, as programs change while they run."""

    def __init__(self) -> None:
        self.plan: CallPlan | None = None
        self.calls_left = WARM_UP_CALLS  # until the next observation
        self._draft: CallPlan | None = None
        self._passed = 0
        self._gap = _FIRST_GAP
        self._observation: Callable[[], Observation | None] = lambda: None

    def observe(self, model: torch.nn.Module, tape: Tape, args: Any, kwargs: Any) -> Observation | None:
        """None if an earlier call of this step is being observed."""
        if (earlier := self._observation()) and earlier.is_on(tape):
            earlier.model_called_again()
            return None
        self.plan = None
        observation = Observation(model, tape, args, kwargs, self._draft.changing if self._draft else [])
        self._observation = weakref.ref(observation)
        tape.at_end.append(functools.partial(self._conclude, observation))
        return observation

    def _conclude(self, observation: Observation) -> None:
        self.plan, self.calls_left = None, self._gap  # which stands if the observation fails
        self._draft = observation.step_ended(self.start_over)
        self._passed = self._passed + 1 if self._draft else 0
        if 0 < self._passed < OBSERVATIONS:
            self.calls_left = 0
        else:
            self.plan, self._gap = self._draft, min(4 * self._gap, _LONGEST_GAP)

    def start_over(self) -> None:
        if self.plan:
            self.plan, self._passed, self.calls_left = None, 0, self._gap // 16
            self._gap = min(2 * self._gap, _LONGEST_GAP)


@dataclass
class Model:
    """What is known of an outermost module, for as long as it lives."""

    key: int  # its id
    reference: weakref.ref[torch.nn.Module]
    has_weights: bool
    first_called_at: Site
    calls: int = 0
    _may_be_offloaded: bool = True
    _tiers: dict[tuple[bool, bool], Tier] = field(default_factory=dict)

    def is_offloaded(self, module: torch.nn.Module) -> bool:
        """Whether some of its weights are not in memory. A model that once had them all is not asked again."""
        self._may_be_offloaded = self._may_be_offloaded and any(weight.is_meta for weight in module.parameters())
        return self._may_be_offloaded

    def was_made_for_one_call(self, freed_at: Site) -> bool:
        """As in `nn.Sequential(body, head)(x)`."""
        return self.calls == 1 and freed_at[:2] == self.first_called_at[:2]

    def tier(self, training: bool) -> Tier:
        mode = training, torch.is_grad_enabled()
        return self._tiers.get(mode) or self._tiers.setdefault(mode, Tier())
