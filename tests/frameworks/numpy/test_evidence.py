"""What a NumPy finding says beyond its cause and line."""

import sys
from pathlib import Path

import numpy as np
import pytest

import whynan
from support.cases import load
from support.programs import ROOT
from whynan.launch.replaying import replay


def program(name):
    return load(Path(__file__).with_name("programs") / f"{name}.py").code


def underlined(location):
    return location.source[location.column : location.end_column]


def test_the_example_names_the_expression_and_its_operand(run):
    finding = run((ROOT / "examples/numpy_logistic_regression.py").read_text()).finding
    assert (finding.cause, finding.framework) == ("log-of-zero", "numpy")
    assert underlined(finding.location) == "np.log(1 - p)"
    assert (finding.operands[0].shape, finding.operands[0].value) == ([200], 0.0)
    assert (finding.step, finding.count) == (100, 5)
    assert any("inferred from the source" in note for note in finding.notes)


def test_divergence_names_what_the_loop_carries_and_the_pass(run):
    finding = run(program("td_learning_diverges")).finding
    assert "from its own last value" in finding.why and finding.step > 7000
    assert "the step is the value of `t`, in the loop on line 15." in finding.notes
    assert "learning rate" in finding.fixes[0].title


def test_one_huge_label_is_an_overflow_and_no_divergence(run):
    finding = run("""
        import numpy as np
        x, y = np.ones((20, 8, 2), np.float32), np.ones((20, 8), np.float32)
        y[19, 3] = 9.97e36
        w = np.zeros(2, np.float32)
        for step in range(20):
            error = x[step] @ w - y[step]
            loss = np.mean(error**2)
            w -= 0.01 * error @ x[step]
        print(loss)
    """).finding
    assert (finding.cause, finding.location.line, finding.step) == ("overflow", 8, 19)


def test_a_gap_in_the_data_is_named_by_its_row_and_column(run):
    finding = run(program("gap_in_a_csv")).finding
    assert finding.phase == "input"
    assert "in column 1 of row 700" in finding.why


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("x /= x.max(axis=0)", "divide-by-zero"),
        ("x = np.log(same(x))", "log-of-zero"),
        ("x = np.sqrt(same(x) - 1)", "out-of-domain"),
        ("x = np.exp(same(x) * 1e3)", "overflow"),
        ("x = same(x)[:0].mean(axis=0)", "empty-reduction"),
    ],
)
def test_operands_that_cannot_be_read_give_the_cause_and_no_numbers(run, statement, cause):
    finding = run(f"""
        import numpy as np
        same = lambda x: x
        x = np.array([[1.0, 0.0], [2.0, 0.0]])
        {statement}
        print(x.sum())
    """).finding
    assert (finding.cause, finding.location.line) == (cause, 5)
    assert "could not be read" in finding.why
    assert (finding.operands, finding.label, finding.path) == ([], None, [])


def test_no_patch_is_called_tested_where_a_later_statement_went_wrong_too(run):
    finding = run(program("gmm_component_collapses")).finding
    assert not any(fix.verified for fix in finding.fixes)


def test_the_last_result_comes_first(run):
    ran = run("""
        import numpy as np
        print("recall", np.zeros(1).sum() / np.zeros(1).sum())
        print("final", np.sqrt(-np.ones(2)).sum())
    """)
    assert [finding.cause for finding in ran.findings] == ["out-of-domain", "divide-by-zero"]


def test_a_nan_that_was_replaced_is_not_blamed_for_one_from_nowhere(run):
    finding = run("""
        import numpy as np
        share = np.zeros(2) / np.zeros(2)
        share = np.nan_to_num(share)
        weights = np.where(np.isnan(share), 0, share)
        print(weights.sum() + float("9e999") * 0)
    """).finding
    assert finding.cause == "unknown"


def test_a_death_inside_scikit_learn_is_followed_back(run):
    pytest.importorskip("sklearn")
    ran = run("""
        import numpy as np
        from sklearn.linear_model import LinearRegression
        counts = np.array([[1.0, 2.0], [0.0, 3.0], [4.0, 5.0]])
        features = np.log(counts)
        LinearRegression().fit(features, [1, 2, 3])
    """)
    assert isinstance(ran.error, ValueError)
    assert (ran.finding.level, ran.finding.cause, ran.finding.location.line) == ("error", "log-of-zero", 5)


def test_an_error_inside_pandas_is_given_to_the_line_that_called_it(run):
    pytest.importorskip("pandas")
    finding = run("""
        import numpy as np, pandas as pd
        frame = pd.DataFrame({"price": [1.0, 0.0, 2.0]})
        frame["log"] = np.log(frame["price"])
        print(frame["log"].sum())
    """).finding
    assert (finding.cause, finding.location.line) == ("log-of-zero", 4)


def test_a_nan_from_nowhere_is_unknown(run):
    finding = run("""
        import numpy as np
        w, scale = np.ones(2), 1.0
        for step in range(2000):
            scale *= 2.0
            w -= 0.01 * (scale - scale) * w
        print("final", w.sum())
    """).finding
    assert finding.cause == "unknown"  # Python's own floats overflow without a word
    assert any("reported no error" in note for note in finding.notes)


def descend(batches):
    w = np.ones(4)
    for batch in batches:
        out = batch @ w
        w -= 0.01 * batch.T @ (1 / out)
    return w


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.skipif(sys.version_info < (3, 11), reason="a NumPy program is not stopped on Python 3.10")
def test_a_capsule_holds_the_operands_of_the_failing_expression(untraced, tmp_path):
    batches = np.random.default_rng(0).uniform(1, 2, (60, 8, 4))
    batches[40, 2] = 0
    with pytest.raises(whynan.NonFiniteError), whynan.watch(capsule=tmp_path / "step"):
        descend(batches)
    capsule = whynan.load_capsule(tmp_path / "step")
    assert capsule.finding.cause == "divide-by-zero"
    assert np.array_equal(capsule.weights["out"], batches[40] @ descend(batches[:40]))
    assert replay(tmp_path / "step").findings == [capsule.finding]
