"""Whole programs whose fault is known, their cured twins, and healthy ones full of NaN and Inf."""

import sys
from pathlib import Path

import pytest

from support.cases import load

CASES = [load(path) for path in sorted(Path(__file__).with_name("programs").glob("*.py"))]


def for_each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.path.stem)


def needs(case):
    for module in ("pandas", "scipy"):
        if module in case.code:
            pytest.importorskip(module)


# NumPy reports no error for a NaN that comes with the data. The array is named, at the line where the NaN showed.
DATA = {
    "gap_far_into_the_data": "`x` of shape [10000, 3]",
    "gap_from_pandas_shift": "`x` of shape [90, 1]",
    "gap_in_a_csv": "`table` of shape [1500, 3]",
    "gap_in_one_batch": "`readings` of shape [4000, 6]",
    "holdout_not_imputed": "`x` of shape [300, 4]",
}
# The NaN is seen, and its origin is not.
UNEXPLAINED = {
    "adam_without_epsilon_in_a_class",  # the weights are changed in place, under another name
    "autograd_from_scratch",  # the value travels through a list of lambdas
    "gaps_in_shuffled_labels",  # no variable holds the data any longer
    "weights_loaded_with_nan",  # by the end, the loaded array is NaN throughout
}
# They are only explained at a stop, which needs the columns that Python 3.10 does not give.
NEED_A_STOP = {"infinite_label", "layers_diverge"} if sys.version_info < (3, 11) else set()
UNSEEN = {
    "cost_is_never_printed",
    "diagonal_infinity_in_the_mean",  # no arithmetic made the infinity
}
# The last thing that one of their `print` calls prints is not finite.
NOTED = {
    "healthy_gaps_are_imputed",
    "healthy_metric_of_absent_class",
    "healthy_rate_sweep",
    "healthy_running_macro_average",
    "healthy_skips_bad_batches",
}


def named(names):
    return for_each([case for case in CASES if case.path.stem in names])


@named({case.path.stem for case in CASES if case.facts["cause"]} - {*DATA, *UNEXPLAINED, *UNSEEN, *NEED_A_STOP})
def test_names_the_cause_and_the_line(run, case):
    needs(case)
    finding = run(case.code).finding
    assert finding.cause in case.facts["cause"]
    assert finding.location.line in (case.origins or {finding.location.line})


@named(DATA)
def test_names_the_array_that_brought_the_nan(run, case):
    needs(case)
    finding = run(case.code).finding
    assert (finding.cause, finding.level) == ("bad-input", "note")
    assert finding.why.startswith(DATA[case.path.stem])
    assert finding.location.source.lstrip().startswith("print(")
    assert any("not where it came in" in note for note in finding.notes)


@named(UNEXPLAINED)
def test_says_that_it_cannot_tell_the_origin(run, case):
    assert run(case.code).finding.cause == "unknown"


@named(UNSEEN)
def test_a_value_that_gives_no_sign_gets_no_finding(run, case):
    assert run(case.code) == run(case.code, on_nan=None)


@for_each(CASES)
def test_a_sound_program_runs_exactly_as_unwatched(run, case):
    needs(case)
    plain, watched = run(case.cured, on_nan=None), run(case.cured)
    assert plain.error is None
    assert watched.behaviour == plain.behaviour
    assert watched.levels == (["note"] if case.path.stem in NOTED else [])
