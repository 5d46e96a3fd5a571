"""Each kind of fault, in the ways that C++ programs come by it."""

import signal

import pytest

from support.programs import WHYNAN, execute

pytestmark = pytest.mark.slow

# The scenario, its cause, phase and step, and the mark on the line to blame where that is not the scenario's name.
FAULTS = [
    ("gap_in_a_borrowed_buffer", "bad-input", "input", 5, "first_layer"),
    ("gap_written_through_a_pointer", "bad-input", "input", 4, None),
    ("constant_column", "divide-by-zero", "input", 0, None),
    ("silent_clip_in_a_worker", "divide-by-zero", "input", None, None),
    ("spoiled_weights", "bad-weights", None, 0, None),
    ("negative_root_after_dropout", "out-of-domain", "forward", 6, None),
    ("same_ops_on_two_lines", "log-of-zero", "forward", 7, None),
    ("exponential_overflows", "overflow", "forward", 3, None),
    ("no_positive_samples", "empty-reduction", "forward", 5, None),
    ("row_is_all_padding", "fully-masked", "forward", 4, None),
    ("entropy_of_masked_actions", "inf-arithmetic", "forward", 0, None),
    ("zero_distance_then_clipping", "singular-gradient", "backward", 4, None),
    ("where_hides_a_division", "masked-branch", "backward", 2, None),
    ("outputs_gathered_in_a_buffer", "singular-gradient", "backward", 3, None),
    ("first_of_two_microbatches", "log-of-zero", "forward", 3, None),
    ("generator_of_a_gan", "singular-gradient", "backward", 7, None),
    ("custom_backward_divides", "divide-by-zero", "backward", 3, None),
    ("singular_before_a_custom_function", "singular-gradient", "backward", 3, None),
    ("adam_without_epsilon", "optimizer-epsilon", "update", 0, "optimizer"),
    ("adam_on_half_weights", "optimizer-epsilon", "update", 0, "optimizer"),
    ("normalised_update_by_hand", "divide-by-zero", "update", 4, None),
    ("closure_takes_a_log_of_zero", "log-of-zero", "forward", 2, None),
    ("own_assert", "divide-by-zero", "forward", 4, "zero_norm"),
    ("own_exit", "divide-by-zero", "forward", 4, "zero_norm"),
    ("skips_every_batch", "divide-by-zero", "forward", 0, "zero_norm"),
    ("sampling_rejects_nan", "divide-by-zero", "forward", 0, None),
    ("validation_loss", "log-of-zero", "forward", 3, None),
    ("validation_skips_every_batch", "log-of-zero", "forward", 3, "surprise"),
    ("gives_up_on_a_bad_loss", "divide-by-zero", "forward", 4, "zero_norm"),
    ("later_closure_call_fails", "out-of-domain", "forward", 0, None),
]
LEVELS = {
    "no_positive_samples": "warning",
    "validation_loss": "note",
    "validation_skips_every_batch": "note",
    "gives_up_on_a_bad_loss": "note",
}


@pytest.mark.parametrize(("name", "cause", "phase", "step", "mark"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_the_fault_is_blamed_on_its_line(watch, scenarios, line_of, name, cause, phase, step, mark):
    report = watch(scenarios, name).report
    (finding,) = report.findings
    assert (finding.cause, finding.location and finding.location.line) == (cause, line_of(mark or name)), finding
    assert phase in (None, finding.phase)
    assert step in (None, finding.step)
    assert (finding.framework, report.warnings) == ("libtorch", [])
    assert (finding.level, report.stopped) == (LEVELS.get(name, "error"), name not in LEVELS)


@pytest.mark.parametrize(
    ("name", "level", "cause", "count", "steps"),
    [
        ("only_the_loss_is_infinite", "warning", "log-of-zero", 2, 5),
        ("validation_goes_on", "note", "log-of-zero", 3, 6),
        ("validation_skips_every_batch", "note", "log-of-zero", 4, 3),
        ("healthy_validation_skips_a_batch", "note", "log-of-zero", 1, 3),
        ("healthy_skips_its_own_bad_batch", "note", "divide-by-zero", 1, 8),
        ("healthy_skips_its_last_batch", "note", "divide-by-zero", 1, 4),
        ("healthy_with_harmless_values", "note", "divide-by-zero", 3, 30),  # the recall of an absent class
    ],
)
def test_a_value_that_reaches_nothing_lasting_leaves_the_run_as_it_is(
    watch, scenarios, tmp_path, name, level, cause, count, steps
):
    watched = watch(scenarios, name)
    assert (watched.status, watched.stdout) == (0, execute([scenarios, name], tmp_path).stdout)
    assert [(found.level, found.cause, found.count) for found in watched.report.findings] == [(level, cause, count)]
    assert (watched.report.stopped, watched.report.steps, watched.report.warnings) == (False, steps, [])


@pytest.mark.parametrize(
    ("name", "weights", "words"),
    [
        ("exponential_overflows", "intact", "the weights are intact"),
        ("bad_batches_reach_batch_norm", "intact", "has reached running statistics"),
        ("second_optimizer_fails", "partly-updated", "only some of the weights"),
        ("adam_without_epsilon", "spoiled", "do not save these weights"),
    ],
)
def test_the_state_of_the_weights_is_told_as_it_is(watch, scenarios, name, weights, words):
    (finding,) = watch(scenarios, name).report.findings
    assert finding.weights == weights and words in finding.state


def test_divergence_comes_with_its_history(watch, scenarios):
    (finding,) = watch(scenarios, "rate_too_high_by_hand").report.findings
    assert finding.cause == "divergence"
    assert finding.trend.steps == list(range(finding.step + 1))
    assert finding.trend.weight_norm[-1] > 1e10


def test_weights_are_named_by_their_path(watch, scenarios):
    (finding,) = watch(scenarios, "spoiled_weights").report.findings
    assert "head.bias" in f"{finding.title} {finding.why}"


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("healthy_cleans_its_gradients", 9),
        ("healthy_line_search", 3),
        ("healthy_exempt_line", 6),
    ],
)
def test_a_healthy_run_is_left_as_it_is(watch, scenarios, tmp_path, name, steps):
    watched = watch(scenarios, name)
    assert (watched.status, watched.stdout) == (0, execute([scenarios, name], tmp_path).stdout)
    assert (watched.report.findings, watched.report.warnings) == ([], [])
    assert (watched.report.watched, watched.report.steps) == (["libtorch"], steps)


def test_an_unrelated_abort_is_not_blamed_on_a_harmless_nan(watch, scenarios):
    watched = watch(scenarios, "unrelated_abort")
    assert (watched.status, watched.report.stopped) == (-signal.SIGABRT, False)
    assert [finding.level for finding in watched.report.findings] == ["note"]


def test_skip_drops_the_step_and_puts_the_running_statistics_back(watch, scenarios):
    watched = watch(scenarios, "bad_batches_reach_batch_norm", on_nan="skip")
    (finding,) = watched.report.findings
    assert (watched.status, watched.report.steps, finding.count) == (0, 9, 3)
    assert "evaluated" in watched.stdout
    assert "nan" not in watched.stdout


def test_skip_gives_up_on_a_run_that_gets_nowhere(watch, scenarios):
    watched = watch(scenarios, "every_batch_fails", on_nan="skip", max_failures=4)
    assert (watched.status, watched.report.steps, watched.report.actions) == (3, 2, {"skip": 3})


def test_skip_stops_where_it_cannot_hold_the_update_back(watch, scenarios):
    watched = watch(scenarios, "closure_takes_a_log_of_zero", on_nan="skip")
    assert watched.status == 3
    assert "can be skipped" in watched.report.findings[0].state


def test_continue_changes_nothing_and_reports_one_origin(watch, scenarios, tmp_path):
    watched = watch(scenarios, "same_ops_on_two_lines", on_nan="continue")
    assert (watched.status, watched.stdout) == (0, execute([scenarios, "same_ops_on_two_lines"], tmp_path).stdout)
    assert [(finding.cause, finding.count) for finding in watched.report.findings] == [("log-of-zero", 2)]


def test_the_capsule_replays_without_the_program(watch, scenarios, tmp_path):
    watch(scenarios, "zero_distance_then_clipping", capsule=str(tmp_path / "capsule"))
    outcome = execute([WHYNAN, "replay", "capsule"], tmp_path)
    assert outcome.status == 3
    assert "error[singular-gradient]" in outcome.stdout + outcome.stderr
