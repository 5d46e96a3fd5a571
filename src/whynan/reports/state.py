"""Says what became of the weights."""

from __future__ import annotations

import math

from whynan import causes
from whynan.model.finding import Finding
from whynan.model.state import State, WeightState
from whynan.model.step import Action

_STOPPED = {
    WeightState.INTACT: "stopped before the update{weights}",
    WeightState.PARTLY_UPDATED: "stopped part of the way through the update; only some of the weights have had it",
    WeightState.SPOILED: "stopped after the update. It cannot be undone, so do not save these weights",
    WeightState.RESTORED: "the update was undone{weights}",
    WeightState.UNKNOWN: "stopped; whynan cannot tell whether the weights are sound",
}
_MENDED = {
    Action.SKIP: "the step was dropped; weights, buffers and optimizer state are as they were before it",
    Action.SANITIZE: "the step was redone with the values replaced at their origin",
    Action.ROLLBACK: "the run went back to earlier weights and optimizer state",
}


def after_action(action: Action, state: State, finding: Finding, is_dropped: bool, began_spoiled: bool) -> str | None:
    """The state that whynan's action left.

    `is_dropped` says that the program threw the step away by itself, and `began_spoiled` that some weight was seen not
    to be finite before the step.
    """
    words = _main_clause(action, state.weights, is_dropped)
    if action is Action.STOP and began_spoiled:
        words = "stopped; the weights were not all finite before this step, so do not save them"
    if words and state.spoiled:
        words += f", but the value has reached {' and '.join(state.spoiled)}"
    return (
        "; ".join(filter(None, [words and words.format(weights=_of_unchanged_weights(finding, state)), state.detail]))
        or None
    )


def _of_unchanged_weights(finding: Finding, state: State) -> str:
    """A clause on weights that the step has not changed. They are only called intact if nothing speaks against it."""
    cause = causes.named(finding.cause)
    if cause.is_growth:
        norms = [norm for norm in finding.trend.weight_norm if norm and norm < math.inf] if finding.trend else []
        return f"; the weights' norm went from {norms[0]:.3g} to {norms[-1]:.3g} in this run" if norms[1:] else ""
    # The value may be in a buffer or a frozen weight, which no adapter checks.
    return "" if cause.came_with_weights and not state.spoiled else "; the weights are intact"


def after_passing(*, made_update: bool) -> str:
    """The state after a step that whynan let pass."""
    if made_update:
        return "the gradients were finite, so the update went ahead and the run went on"
    return "no update was made from this value, and the run went on"


def _main_clause(action: Action, weights: WeightState, is_dropped: bool) -> str | None:
    is_spoiled = weights is WeightState.SPOILED
    if action is Action.EXPLAIN:
        return "the weights are no longer finite" if is_spoiled else None
    if is_dropped:
        return "the program made no update from this step{weights}"
    if action is Action.CONTINUE:
        outcome = "the weights are no longer finite" if is_spoiled else "the update went ahead"
        return f"nothing was changed, so {outcome}"
    if action is Action.SKIP and weights is WeightState.PARTLY_UPDATED:
        return "the rest of the step was dropped; only some of the weights have had its update"
    return _MENDED.get(action) or _STOPPED[weights]
