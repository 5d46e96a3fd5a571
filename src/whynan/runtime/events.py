"""What adapters report, and how the policy's verdict on it is carried out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import cast

from whynan.model.finding import Finding
from whynan.model.history import StepStats
from whynan.model.options import Policy
from whynan.model.state import State, WeightState
from whynan.model.step import Action, Step
from whynan.reports.state import after_action
from whynan.runtime import exemptions, policy
from whynan.runtime.alerting import Alerts
from whynan.runtime.diagnosing import Diagnoser
from whynan.runtime.findings import Findings
from whynan.runtime.passed import PassedSteps
from whynan.runtime.policy import Event
from whynan.runtime.run import WatchedRun
from whynan.runtime.saving import save_state
from whynan.source import here


class Events:
    """The one place that decides. Each method returns what was done about the step; to stop the run, it raises."""

    def __init__(self, run: WatchedRun, diagnoser: Diagnoser, alerts: Alerts) -> None:
        self._run, self._diagnoser, self._alerts = run, diagnoser, alerts
        self._tally = policy.Tally()
        self._findings = Findings(run, diagnoser)
        self._passed = PassedSteps(run, diagnoser, self._findings)
        self._overflow: Step | None = None  # the latest step that a loss scaler skipped, until one succeeds
        self._inherited: list[object] = []
        self.after_update: Callable[[], None] | None = None  # under `whynan rerun`, hears of each sound one
        self._spoiled_by: Finding | None = None  # the finding of the value that was let through, unless it was exempt

    @property
    def has_let_through(self) -> bool:
        """Whether a non-finite value was allowed to reach the weights."""
        return self._passed.has_let_through

    def step_done(self, stats: StepStats, *, updates: int | None = None, sampled: bool = False) -> None:
        """Count one sound update. An adapter that does not see each of them gives the number of `updates` so far.

        Steps that are only `sampled` cannot tell a spike from the start of another fit.
        """
        run, tally = self._run, self._tally
        alerts = self._alerts
        if not sampled and stats.step != alerts.reviewed and (spike := alerts.spike_in(stats)):
            alerts.report_spike(spike)
        run.report.steps = run.steps + 1 if updates is None else updates
        tally.updates, tally.mended, tally.dropped = tally.updates + 1, 0, 0
        self._overflow = None
        run.history.add(stats)
        run.flush_if_due()
        if self.after_update and not run.is_ending:
            self.after_update()
        if run.checker and not run.is_ending:
            run.checker.step_done()
        if 0 < run.options.max_steps <= run.steps and not run.is_ending:
            run.end_program()

    def update(self, step: Step) -> Action:
        """The program is about to make an update, or has just made one, and `step.non_finite` is not finite.

        After REPORT, IGNORE or CONTINUE the adapter lets the update go ahead, and counts it as usual.
        """
        if self._is_exempt(step):
            return Action.IGNORE
        if step.started_spoiled and self.has_let_through:
            if self._spoiled_by is None:
                return Action.IGNORE
            step.finding = self._spoiled_by
        action = self._handle(Event.UPDATE, step)
        if action is Action.IGNORE:
            self._passed.has_let_through, self._spoiled_by = True, None
        return action

    def lets_pass(self, step: Step) -> bool:
        """Whether `update` would only report this step, so that nothing need be prepared for a stop."""
        return policy.decide(Event.UPDATE, step, self._run.options, self._tally).action is Action.REPORT

    def would_stop(self, step: Step) -> bool:
        """Whether `no_update` would end the run on this step."""
        tally = dataclasses.replace(self._tally, dropped=self._tally.dropped + step.repeats)
        return policy.decide(Event.NO_UPDATE, step, self._run.options, tally).action is Action.STOP

    def no_update(self, step: Step) -> Action:
        """The program, its optimizer or its loss scaler has thrown away a training step that was not finite."""
        if self._is_exempt(step):
            return Action.IGNORE
        tally = self._tally
        tally.dropped += step.repeats
        step.is_late = True  # that a step was dropped may only show once the next has begun
        if step.loss_scale is not None:
            self._overflow = step
            had_worked = tally.updates > 0 and tally.dropped == 1
            self._alerts.scale_overflowed(step.loss_scale, step.location, had_worked)
        return self._handle(Event.NO_UPDATE, step)

    def value_read(self, step: Step) -> Action:
        """A non-finite value was taken out of the framework, or came out of a model, and no update follows from it."""
        return self._handle(Event.READ, step)

    def misuse(self, step: Step) -> Action:
        """A loss scaler is used in a way that makes the update wrong, though finite. `step.finding` says how."""
        return self._handle(Event.MISUSE, step)

    def death(self, step: Step) -> Action:
        """The program is dying while the value is live. Nothing is raised, as it has an error of its own."""
        return self._handle(Event.DEATH, step)

    def end(self) -> None:
        """The program or the watched block is over, and the adapters have made their last checks."""
        run, overflow = self._run, self._overflow
        if run.report.stopped:
            self._passed.abandon()
            return
        if overflow and "loss" not in overflow.non_finite and policy.has_not_recovered(self._tally):
            overflow.repeats = self._tally.dropped
            self._passed.add(Event.NO_UPDATE, overflow, "note")
        self._passed.complete()

    def leave_to_parent(self) -> None:
        """In a forked child, put the parent's steps aside for good. They hold tensors that it must not free."""
        self._inherited += [self._passed, self._overflow]
        self._passed, self._overflow = PassedSteps(self._run, self._diagnoser, self._findings), None

    def _is_exempt(self, step: Step) -> bool:
        options = self._run.options
        step.location = step.location or here()
        return exemptions.covers_this_call(options, step.stack) or exemptions.covers_location(step.location, options)

    def _handle(self, event: Event, step: Step) -> Action:
        if self._is_exempt(step):
            return Action.IGNORE
        level, action = policy.decide(event, step, self._run.options, self._tally)
        if level is None or (action is Action.REPORT and step.is_echo):
            return Action.IGNORE
        if action is Action.REPORT:
            self._passed.add(event, step, level)
            return action
        finding = self._diagnose(step)
        if finding is None:
            self._run.flush()  # which takes the early report back
            return Action.IGNORE
        return self._carry_out(action, event, step, finding)

    def _diagnose(self, step: Step) -> Finding | None:
        """The finding to act on; None for a false alarm, or for an origin that the user has exempted."""
        run = self._run
        finding = self._diagnoser.in_full(step)
        if finding is None or exemptions.covers_finding(finding, run.options):
            return None
        with run.guard("following the value back"):
            run.provenance.before_report(finding)
            run.provenance.add_counters(finding, step)
        # It may have moved to the line that made the value.
        return None if exemptions.covers_finding(finding, run.options) else finding

    def _carry_out(self, action: Action, event: Event, step: Step, finding: Finding) -> Action:
        run, tally = self._run, self._tally
        is_dropped = event is Event.NO_UPDATE and not step.state.holds_the_value
        if action is Action.SKIP:
            self._findings.list_skipped(step, finding)
        if is_dropped:
            finding.set_note("the program has thrown away", f"{tally.dropped} steps in a row.")
        elif action is Action.STOP and policy.is_stuck(run.options, tally):
            finding.notes.append(f"{tally.mended + 1} steps in a row failed, so the run was stopped.")
        self._passed.give_way_to(finding, step)
        action, state = self._recover(step, action, finding)
        if step.started_spoiled and action is not Action.ROLLBACK:  # to hold an update back does not mend them
            state = dataclasses.replace(state, weights=WeightState.SPOILED)
        finding.weights = state.weights
        finding.state = after_action(action, state, finding, is_dropped, step.started_spoiled)
        tally.mended += action in policy.FALLBACKS
        if action in (Action.STOP, Action.EXPLAIN):
            self._end_run(action, step, state, finding)
            return action
        outcome = cast("Policy", action.value)
        finding = self._findings.add(finding, "warning", outcome)
        self._passed.has_let_through, self._spoiled_by = action is Action.CONTINUE, finding
        run.report.actions[outcome] = run.report.actions.get(outcome, 0) + 1
        if finding.count == 1:
            run.flush()
        return action

    def _end_run(self, action: Action, step: Step, state: State, finding: Finding) -> None:
        run = self._run
        finding = self._findings.add(finding, "error", "stop")
        if action is Action.STOP:
            finding.exemption = exemptions.advice(finding)
            run.flush()  # to save may take minutes
            with run.guard("saving the weights"):
                save_state(run, step, state, finding)
        run.stop(finding, raises=action is Action.STOP)

    def _recover(self, step: Step, action: Action, finding: Finding) -> tuple[Action, State]:
        """Have the adapter carry out the action, or the next that it can. Returns that, and the state that it left."""
        while True:
            state = None
            if step.recover and action is not Action.EXPLAIN:
                with self._run.guard(f"carrying out {action.value}"):
                    state = step.recover(action, finding)
            if state is not None or action not in policy.FALLBACKS:
                return action, state or step.state
            action = policy.FALLBACKS[action]
