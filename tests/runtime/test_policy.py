"""The table of docs/stopping.md, row by row."""

import pytest

from whynan.model.options import Options
from whynan.model.state import State, WeightState
from whynan.model.step import Step
from whynan.runtime.policy import Event, Tally, decide, has_not_recovered

LOSS, GRADIENTS, BOTH = {"non_finite": {"loss"}}, {"non_finite": {"gradients"}}, {"non_finite": {"loss", "gradients"}}
SPOILED = {"non_finite": {"new state"}, "state": State(WeightState.SPOILED)}
STATISTICS = LOSS | {"state": State(WeightState.INTACT, ("running statistics",))}

ROWS = {
    "gradients are about to reach the weights": (Event.UPDATE, BOTH, "stop", Tally(), "error", "stop"),
    "the update itself made it": (Event.UPDATE, SPOILED, "stop", Tally(), "error", "stop"),
    "only the loss": (Event.UPDATE, LOSS, "stop", Tally(), "warning", "report"),
    "only the loss, under continue": (Event.UPDATE, LOSS, "continue", Tally(), "warning", "report"),
    "only the loss, under skip": (Event.UPDATE, LOSS, "skip", Tally(), "warning", "skip"),
    "and on a lone rank": (Event.UPDATE, LOSS | {"is_alone": False}, "skip", Tally(), "warning", "report"),
    "the loss, and running statistics": (Event.UPDATE, STATISTICS, "stop", Tally(), "error", "stop"),
    "under continue": (Event.UPDATE, BOTH, "continue", Tally(mended=99), "warning", "continue"),
    "under rollback": (Event.UPDATE, BOTH, "rollback", Tally(mended=23), "warning", "rollback"),
    "one mended step too many": (Event.UPDATE, BOTH, "skip", Tally(mended=24), "error", "stop"),
    "a dropped step": (Event.NO_UPDATE, LOSS, "stop", Tally(dropped=24), "note", "report"),
    "too many dropped steps": (Event.NO_UPDATE, LOSS, "stop", Tally(dropped=25), "error", "stop"),
    "too many, under skip": (Event.NO_UPDATE, LOSS, "skip", Tally(dropped=25), "error", "stop"),
    "too many, under continue": (Event.NO_UPDATE, LOSS, "continue", Tally(dropped=25), "warning", "report"),
    "dropped too late for the statistics": (Event.NO_UPDATE, STATISTICS, "stop", Tally(dropped=1), "error", "stop"),
    "a scaler's overflow": (Event.NO_UPDATE, GRADIENTS | {"loss_scale": 0.5}, "stop", Tally(dropped=3), None, "ignore"),
    "still large": (Event.NO_UPDATE, GRADIENTS | {"loss_scale": 2.0}, "stop", Tally(dropped=40), None, "ignore"),
    "no scale helps": (Event.NO_UPDATE, GRADIENTS | {"loss_scale": 1.0}, "stop", Tally(dropped=25), "error", "stop"),
    "a bad loss, scaled": (Event.NO_UPDATE, BOTH | {"loss_scale": 8.0}, "stop", Tally(dropped=1), "note", "report"),
    "it always does": (Event.NO_UPDATE, BOTH | {"loss_scale": 8.0}, "stop", Tally(dropped=25), "error", "stop"),
    "a value is read": (Event.READ, LOSS, "stop", Tally(dropped=99), "note", "report"),
    "a value is read, under skip": (Event.READ, LOSS, "skip", Tally(), "note", "report"),
    "a scaler is misused": (Event.MISUSE, LOSS, "stop", Tally(), "warning", "report"),
    "the program dies": (Event.DEATH, LOSS, "continue", Tally(), "error", "explain"),
}  # fmt: skip


@pytest.mark.parametrize("name", ROWS)
def test_what_is_observed_decides(name):
    event, facts, on_nan, tally, *expected = ROWS[name]
    step = Step(framework="torch", number=0, symptom="", trace=pytest.fail, **facts)
    level, action = decide(event, step, Options(on_nan=on_nan), tally)
    assert [level, action.value] == expected


@pytest.mark.parametrize(("updates", "dropped", "expected"), [(9, 2, False), (9, 3, True), (0, 1, True)])
def test_a_run_may_end_on_a_scalers_routine_overflow(updates, dropped, expected):
    assert has_not_recovered(Tally(updates=updates, dropped=dropped)) == expected
