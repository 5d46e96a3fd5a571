"""When a NumPy program is stopped, and when it is left to go on."""

import sys
import textwrap

import pytest

import whynan
from support.programs import whynan_run, write_script

needs_columns = pytest.mark.skipif(sys.version_info < (3, 11), reason="a NumPy program is not stopped on Python 3.10")

FIT = """
import numpy as np

rng = np.random.default_rng(0)
x = rng.normal(size=(50, 3))
y = x.sum(axis=1)

def fit(rate):
    w = np.zeros(3)
    for step in range(400):
        w -= rate * x.T @ (x @ w - y) / 50
    return np.mean((x @ w - y) ** 2)
"""


def program(code):
    return FIT + textwrap.dedent(code)


HANDLED = {
    "a sweep tests each trial at its end": """
        kept = []
        for rate in (0.1, 1e2, 1e3, 1e4, 1e5):
            loss = fit(rate)
            if np.isfinite(loss):
                kept.append(loss)
        print("final", min(kept))
    """,
    "a sweep leaves NaN out of its minimum": """
        print("final", np.nanmin([fit(rate) for rate in (0.1, 1e3, 0.01)]))
    """,
    "a sweep tests nothing": """
        losses = {rate: fit(rate) for rate in (1e3, 1e4, 0.1)}
        print("final", losses[0.1])
    """,
    "a check in each epoch goes back to saved weights": """
        w, rate = np.zeros(3), 1e9
        for epoch in range(6):
            saved = w.copy()
            for step in range(100):
                w = w - rate * x.T @ (x @ w - y) / 50
            if np.isnan(w).any():
                w, rate = saved, 0.1
        print("final", w.sum())
    """,
    "a running metric is NaN throughout": """
        total = np.zeros(3)
        for step in range(100):
            total = 0.9 * total + np.zeros(3) / np.zeros(3)
        print("final", fit(0.1))
    """,
    "a series has a long gap after a 0 / 0": """
        for reading in np.r_[1.0, 0.0, np.full(50, np.nan), 2.0]:
            ratio = reading / reading
        print("final", ratio)
    """,
    "an optimizer steps back from a NaN": """
        minimize = __import__("pytest").importorskip("scipy.optimize").minimize
        for method in ("Powell", "BFGS", "Nelder-Mead"):
            best = minimize(lambda v: np.sum(v - np.log(v)), np.full(2, 9.0), method=method)
        print("final", round(best.fun, 3))
    """,
    "the words are the program's own": """
        share = np.zeros(2) / np.zeros(2)
        print("nan or inf:", share.size)
    """,
    "a loss is printed again once it is mended": """
        for floor in [0] * 5 + [1e-9]:
            print("loss", np.mean(y * 0 * np.log(np.zeros(50) + floor)))
    """,
}


@pytest.mark.parametrize("name", HANDLED)
def test_a_program_that_deals_with_its_nan_is_left_alone(run, name):
    plain = run(program(HANDLED[name]), on_nan=None)
    assert plain.error is None and plain.warnings
    assert run(program(HANDLED[name])) == plain


@needs_columns
def test_weights_that_stay_nan_stop_the_run_and_it_says_how_to_exempt_that(run):
    ran = run(program("print(fit(0.1))\nprint(np.nan_to_num(fit(1e2)))"))
    assert isinstance(ran.error, whynan.NonFiniteError) and len(ran.stdout.split()) == 1
    assert (ran.finding.cause, ran.finding.action, ran.finding.weights) == ("divergence", "stop", "spoiled")
    assert ran.finding.location.line == 11
    assert "with whynan.ignore():" in ran.finding.exemption


def test_an_exempt_trial_gets_nothing_and_a_later_fault_is_still_found(run):
    code = """
        import whynan
        with whynan.ignore():
            loss = fit(1e2)
        print(loss)
        print(np.sqrt(-np.ones(2)).sum())
    """
    ran = run(program(code))
    assert (ran.error, ran.finding.cause) == (None, "out-of-domain")


@pytest.mark.parametrize("test", ["pass", "np.isnan(loss)"])
@pytest.mark.parametrize("label", ["loss", "recall"])
def test_the_last_trial_of_a_sweep_is_a_note_whatever_it_is_called_or_tested_for(run, label, test):
    code = f"""
        for rate in (0.1, 1e2):
            loss = fit(rate)
            {test}
            print("{label}", loss)
    """
    ran = run(program(code))
    assert (ran.error, ran.finding.cause, ran.finding.level) == (None, "divergence", "note")


def test_a_result_is_noted_although_others_follow(run):
    code = """
        p = np.array([0.0, 0.5])
        print("test loss", -np.mean(p * np.log(p)))
        print("accuracy", 0.9)
    """
    ran = run(program(code))
    assert (ran.stdout.split()[-1], ran.error) == ("0.9", None)
    assert (ran.finding.cause, ran.finding.level, ran.finding.weights) == ("log-of-zero", "note", "unknown")


def test_a_program_that_raises_on_its_own_check_is_explained(run):
    code = """
        loss = np.sqrt(y).sum()
        if np.isnan(loss):
            raise RuntimeError("giving up")
    """
    ran = run(program(code))
    assert (type(ran.error), ran.finding.cause, ran.finding.level) == (RuntimeError, "out-of-domain", "error")


@needs_columns
def test_a_forked_worker_is_watched(tmp_path):
    code = """
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print("done", len(pool.map(fit, [0.1, 1e2])))
    """
    outcome = whynan_run([write_script(tmp_path, program(code))], tmp_path)
    assert (outcome.status, outcome.stdout, outcome.finding["location"]["line"]) == (3, "", 10)


def test_a_timeout_raised_by_a_signal_handler_reaches_the_program(run):
    code = """
        import signal

        def on_alarm(number, frame):
            raise TimeoutError

        before, caught = signal.signal(signal.SIGPROF, on_alarm), 0
        large = rng.normal(size=(200, 200))
        for attempt in range(10):
            try:
                signal.setitimer(signal.ITIMER_PROF, 0.002)
                for step in range(20_000):
                    np.tanh(large @ large)
            except TimeoutError:
                caught += 1
        signal.signal(signal.SIGPROF, before)
        print(caught)
    """
    assert run(program(code)).stdout == "10\n"
