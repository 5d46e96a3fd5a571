"""A check at an update has failed: report the step, with the means to hold the update back or to undo it."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from whynan.frameworks.torch.detect.checks import GRADIENT, LOSS, STATE, STATISTIC, Check, Checks
from whynan.frameworks.torch.detect.ranks import RankFinding, RankOrigins
from whynan.frameworks.torch.detect.steps import Recording, Steps
from whynan.frameworks.torch.parallel.collectives import sent_values
from whynan.frameworks.torch.record.origins import Origins
from whynan.frameworks.torch.record.sites import locations
from whynan.frameworks.torch.record.tape import Tape
from whynan.frameworks.torch.recover.recovery import Recovery
from whynan.frameworks.torch.tensors import has_nan, is_finite, is_readable
from whynan.model.finding import Finding, Location
from whynan.model.state import OtherState, State, WeightState
from whynan.model.step import Action, Part, Saver, Step
from whynan.model.trace import Source, Trace
from whynan.runtime.session import Session
from whynan.source import here

DROPS_THE_STEP = (Action.SKIP, Action.ROLLBACK)
NEW_WEIGHTS = "the update made a weight non-finite"
_PARTS: dict[str, Part] = {LOSS: "loss", GRADIENT: "gradients", STATISTIC: "new state", STATE: "new state"}
_LASTING: dict[str, OtherState] = {STATISTIC: "running statistics", STATE: "the optimizer's state"}
_GRACE_S, _SAVING_S = 10.0, 600.0
_TOO_LARGE = "the whole weights would not fit in a rank's share of the host's memory, so the step was not run again."
_FROM_ANOTHER_RANK = "Only this rank's part of it was, so the value may be another rank's."
_FROM_NO_RANK = (
    "No rank's own part of the step made the value. The sum over the ranks may have overflowed; or else it is the "
    "hardware, a race, or work that whynan could not record."
)


class FailedUpdates:
    def __init__(self, session: Session, origins: Origins, checks: Checks, steps: Steps, recovery: Recovery) -> None:
        self._session, self._origins, self._checks, self._recovery = session, origins, checks, recovery
        self._rank_origins = RankOrigins(session)
        self.steps = steps
        self._has_gathered = False  # the weights of a step that an engine dropped
        self._write_part: Callable[[str], str] = str  # of the state, after a stop
        self.savers_of_keras: Callable[[], list[Saver]] = list

    def record(self, check: Check) -> Recording:
        """The checked step, with its losses, gradients and running statistics as symptoms."""
        tape, weights = check.tape, check.weights
        marks = tape.loss_marks() + [("gradient", packed, None) for packed, _ in tape.gradients]
        if check.is_in_parts:  # the optimizer may hold flat copies of the weights
            weights = [t for t in tape.outside_tensors() if isinstance(t, torch.nn.Parameter) and t.requires_grad]
            marks += sent_values(tape)
        statistics = list({id(statistic): statistic for statistic in tape.statistics}.values())
        return self.steps.record(tape, marks=marks, weights=weights, written=statistics)

    def describe(self, check: Check, recording: Recording, optimizer: Optimizer | None, **facts: Any) -> Step:
        """The facts that the check has found."""
        parts = {_PARTS[symptom] for symptom in check.symptoms}
        facts = {"non_finite": parts, "stats": self._checks.stats(check, optimizer), "is_late": check.is_late} | facts
        self.steps.mark_reported(check.tape)
        return self.steps.describe(recording, check.symptom or NEW_WEIGHTS, **facts)

    def offer(self, check: Check) -> None:
        """Hand a sound step to `whynan check`."""
        from whynan.frameworks.torch.replay.changed import changed

        if checker := self._session.checker:
            checker.offer(lambda: self.record(check).failure.trace(), changed)

    def before_update(
        self, check: Check, optimizer: Optimizer | None, weights: WeightState = WeightState.INTACT, scaled: bool = False
    ) -> Action:
        """Report an update that is due, and carry out the answer.

        `weights` is what has become of them so far, and `scaled` says that the gradients carry a loss scale.
        """
        session, recording = self._session, self.record(check)
        if session.is_exempt:
            return Action.IGNORE
        state = State(weights, tuple(name for symptom, name in _LASTING.items() if symptom in check.symptoms))
        step = self.describe(check, recording, optimizer, state=state)
        step.savers = functools.partial(self._savers, check, recording, optimizer)
        step.is_alone = session.rank is None or check.ranks is not None
        if _writes_nan_again(check):
            step.non_finite = {*step.non_finite, "new state"}
        if session.events.lets_pass(step):  # so no rank need know of another's loss
            step.location = _place_of_loss(check.tape)
            return session.events.update(step) if check.own_symptom else Action.IGNORE
        is_known = self._was_let_through(check)
        is_unchanged = weights is not WeightState.SPOILED
        step.started_spoiled = is_known or (
            is_unchanged and not all(map(is_finite, filter(is_readable, check.weights)))
        )
        onset = None if is_known else self._diagnose_on_all_ranks(step, check, recording)
        can_redo = session.rank is None and not self.steps.is_light and not scaled and not check.tape.gradients
        step.recover = functools.partial(self._mend, check, optimizer, recording if can_redo else None, onset, weights)
        return self._report_together(step, check, session.events.update)

    def _was_let_through(self, check: Check) -> bool:
        """Whether an earlier value has reached the weights. Shards can differ, and all ranks must take one turn."""
        if not self._session.events.has_let_through:
            return False
        is_spoiled = not all(map(is_finite, check.weights))
        return bool(check.ranks.meet(is_spoiled or None)) if check.ranks else is_spoiled

    def _diagnose_on_all_ranks(self, step: Step, check: Check, recording: Recording) -> int | None:
        """Give the step the finding that all ranks act on. Returns the step in which growth began, if it has."""
        if self._session.rank is None or not (check.only_gradients or check.is_in_parts):  # what was received varies
            step.signature = lambda: (tuple(map(math.isfinite, check.gradient_norms)), recording.failure.signature())
        if self._session.rank is not None:
            step.trace = functools.partial(_on_one_rank, step.trace, confers=check.ranks is not None)
        own = self._diagnose_here(step, check, recording)
        if check.ranks:
            own, origins = check.ranks.agree(own)
            self._rank_origins.note(own.finding, origins)
        step.finding = own.finding
        return own.onset

    def _diagnose_here(self, step: Step, check: Check, recording: Recording) -> RankFinding:
        """What this process can tell. It never raises, as the other ranks are waiting for the answer."""
        from whynan.analysis.growth import find_growth
        from whynan.diagnosis import without_replay
        from whynan.frameworks.torch.detect.together import prepare_together

        session, ranks, onset = self._session, check.ranks, None
        step.location = step.location or here()
        finding = step.as_seen()
        if ranks and session.options.on_nan == "stop" and check.own_symptom == check.symptom:
            session.report_early(step.as_seen())
        with session.guard("diagnosing the step"):
            fit = ranks is None or self.steps.is_light or prepare_together(session, ranks, recording)
            with session.history.including(step.stats):
                onset = growth.onset if (growth := find_growth(session.history, session.steps)) else None
                if not fit:
                    without_replay(finding, session.history).notes.append(_TOO_LARGE)
            if check.spoiled_state:
                finding = self._of_spoiled_state(step, check, recording)
            elif fit and (check.is_in_parts or check.only_gradients or check.own_symptom == check.symptom):
                finding = session.diagnoser.in_full(step) or finding
        return RankFinding(finding, self._strength(finding, check), onset)

    def _strength(self, finding: Finding, check: Check) -> int:
        if finding.op is not None or finding.is_explained:
            return 2 if finding.origin in self.steps.after_healing else 3
        return int(check.own_symptom == check.symptom and not check.only_gradients)  # a loss is a rank's own

    def _of_spoiled_state(self, step: Step, check: Check, recording: Recording) -> Finding:
        from whynan.causes.bad_weights import spoiled_optimizer_state

        _, weight, tensor = check.spoiled_state[0]
        source = Source("state")
        self._origins.recall(tensor, source)
        load = source.origin if source.origin and source.origin.op is None else None
        return spoiled_optimizer_state(
            [key for key, _, _ in check.spoiled_state],
            parameter=recording.failure.name_of(weight),
            count=int(tensor.isfinite().logical_not().sum()),
            size=tensor.numel(),
            loaded_from=load.why if load else "" if check.state_is_new else None,
            location=(load.location if load else source.location) or step.location,
            step=step.number,
            framework=step.framework,
        )

    def _savers(self, check: Check, recording: Recording, optimizer: Optimizer | None) -> list[Saver]:
        from whynan.frameworks.torch.detect.joint_saving import JointSaving
        from whynan.frameworks.torch.recover import step_file, trainers
        from whynan.frameworks.torch.recover.saving import SavedState

        rank, ranks = self._session.rank, check.ranks
        if check.is_in_parts and (ranks is None or ranks.lost):
            return []
        if ranks and (check.is_in_parts or hasattr(optimizer, "consolidate_state_dict")):
            joint = JointSaving(ranks, check.tape, None if check.is_in_parts else optimizer)
            self._write_part = joint.write_part
            return [joint.saver()]
        if ranks and not ranks.is_first:
            return [Saver("", 0, None)]
        updates = self._checks.updates.get(optimizer, 0) if optimizer else self._session.steps
        # A trainer's saver would wait for the other ranks.
        by_trainer = (self.savers_of_keras() or trainers.savers()) if rank is None else []
        savers = SavedState(check.tape, optimizer, updates, next(iter(by_trainer), None)).savers()
        can_be_placed = rank is None and self.steps.framework == "torch"
        return (
            [*savers, step_file.saver(recording.failure, self.steps.batches_of(check.tape))]
            if can_be_placed
            else savers[:1]
        )

    def _mend(
        self,
        check: Check,
        optimizer: Optimizer | None,
        recording: Recording | None,
        onset: int | None,
        weights: WeightState,
        action: Action,
        finding: Finding,
    ) -> State | None:
        recovery, detail = self._recovery, None
        # Only a gradient that is not finite is sure to trip the other ranks too.
        others_go_on = self._session.rank is not None and not check.ranks
        others_go_on &= check.is_in_parts or GRADIENT not in check.symptoms
        if STATE in check.symptoms or others_go_on or (check.is_in_parts and check.ranks and check.ranks.lost):
            return None
        if action is Action.STOP and self._session.saves_on_stop:
            recovery.restore_buffers()
            return State(weights)
        if action is Action.SANITIZE:
            detail = recovery.sanitize(finding, recording.failure) if recording else None
        elif action is Action.ROLLBACK and optimizer and (detail := recovery.roll_back(finding, onset)):
            self._checks.forget_weight_norms()
            weights = WeightState.RESTORED
        if detail is None and action is not Action.SKIP:
            return None
        if action in DROPS_THE_STEP:
            recovery.drop_step(check.tape, check.weights, optimizer)
        return State(weights, detail=detail)

    def _report_together(self, step: Step, check: Check, event: Callable[[Step], Action]) -> Action:
        """A launcher kills the other ranks as soon as one exits, so none may exit before all have reported."""
        session = self._session
        try:
            return event(step)
        except BaseException:
            if check.ranks:
                for path in check.ranks.meet(extra_s=_SAVING_S).values():
                    with session.guard("saving this rank's part of the state"):
                        self._write_part(path)
                    check.ranks.meet(extra_s=_SAVING_S)
            elif session.rank is not None and step.finding and step.finding.op is None and session.exits:
                time.sleep(_GRACE_S)
            raise

    def after_update(
        self, check: Check, optimizer: Optimizer | None, undo: Callable[[], None] | None, **symptoms: Any
    ) -> None:
        """The gradients were finite, and the new weights are not."""
        session, recovery, tape = self._session, self._recovery, check.tape

        def recover(action: Action, finding: Finding) -> State | None:
            if action is Action.ROLLBACK and session.rank is None:
                detail = recovery.roll_back(finding, finding.trend.onset if finding.trend else None)
                return State(WeightState.RESTORED, detail=detail) if detail else None
            can_skip = not check.is_in_parts  # the other shards may be sound
            if undo is None or not (action is Action.STOP or (action is Action.SKIP and can_skip)):
                return None
            undo()
            if action is Action.SKIP:
                recovery.drop_step(tape, check.weights, optimizer)
            return State(WeightState.RESTORED)

        recording = self.steps.record(tape, marks=tape.loss_marks(), weights=check.weights, **symptoms)
        step = self.describe(check, recording, optimizer, non_finite=("new state",), state=State(WeightState.SPOILED))
        step.symptom, step.recover = NEW_WEIGHTS, recover
        if not check.is_in_parts:
            step.savers = functools.partial(self._savers, replace(check, ranks=None), recording, optimizer)
        step.signature = lambda: recording.failure.signature()
        session.events.update(step)
        self._checks.forget_weight_norms()

    def dropped_by_all(self, check: Check, loss_scale: float | None, is_echo: bool, max_bytes: int) -> None:
        """An engine has thrown the step away on every rank. With `is_echo`, another rank has more to tell."""
        from whynan.frameworks.torch.detect.together import gather_weights

        session, recording = self._session, self.record(check)
        step = self.describe(check, recording, None, loss_scale=loss_scale, stats=None)
        if session.events.would_stop(step):
            self._diagnose_on_all_ranks(step, check, recording)
            step.savers = functools.partial(self._savers, check, recording, None)
        elif check.ranks and not self._has_gathered and (LOSS in check.symptoms or loss_scale is None):
            self._has_gathered = True
            gather_weights(check.ranks, recording, max_bytes)
        step.is_echo = is_echo
        self._report_together(step, check, session.events.no_update)

    def without_update(self, check: Check, location: Location | None) -> None:
        """The program has thrown the step away. Running statistics may have taken the value in before that."""

        def recover(action: Action, finding: Finding) -> State | None:
            if action is Action.SKIP:
                self._recovery.restore_buffers()
            return State(WeightState.INTACT) if action is Action.SKIP else None

        recording = self.record(check)
        step = self.describe(check, recording, None, location=location, stats=None)
        if not all(map(is_finite, check.tape.statistics)):
            detail = "the program's own skip came too late for them"
            step.state, step.recover = State(WeightState.INTACT, ("running statistics",), detail), recover
            step.signature = lambda: recording.failure.signature()
        self._session.events.no_update(step)


def _writes_nan_again(check: Check) -> bool:
    """Whether a weight holds NaN already, so that even finite gradients give no finite update.

    A shard is not asked, since all ranks must come to the same answer.
    """
    if check.symptoms != {LOSS} or check.is_in_parts:
        return False
    return any(map(has_nan, filter(is_readable, check.weights)))


def _place_of_loss(tape: Tape) -> Location | None:
    makers = tape.calls_behind(tape.losses[-1][0]) if tape.losses else []
    return locations(makers[0].site)[0] if makers else None


def _on_one_rank(build: Callable[[], Trace], confers: bool) -> Trace:
    trace = build()
    trace.known_difference = trace.known_difference or (_FROM_NO_RANK if confers else _FROM_ANOTHER_RANK)
    return trace
