"""A watched program sees the same settings, warnings and values as an unwatched one."""

import contextlib
import io
import sys

import numpy as np
import pytest

import whynan
from support.programs import execute, whynan_run, write_script
from whynan.frameworks.numpy import compat
from whynan.model.errors import InputError

needs_columns = pytest.mark.skipif(sys.version_info < (3, 11), reason="a NumPy program is not stopped on Python 3.10")

FAULTY = """
    import numpy as np
    x, w = np.array([[1.0, 0.0], [2.0, 0.0]]), np.ones(2)
    for step in range(300):
        scale = x.std(axis=0) + (step < 200)
        error = (x * w / scale).sum(axis=1) - 1
        w -= 0.01 * x.T @ error
    print("final", w.sum())
"""

HEALTHY = {
    "settings": """
        print(np.geterr(), np.geterrcall(), np.getbufsize())
        old = np.seterr(divide="ignore", under="warn")
        print(old, np.geterr())
        with np.errstate(all="raise"):
            print(np.geterr())
            with np.errstate(invalid="ignore"):
                print(np.geterr(), np.geterrcall())
        np.log(np.zeros(2)); np.exp(np.array([-1000.0, 1000.0]))
        np.seterr(**old)
        np.log(np.zeros(2))
        print(np.geterr())
    """,
    "wrong setting": """
        try:
            np.seterr(divide="shout")
        except (ValueError, KeyError) as error:
            print(error, np.geterr())
    """,
    "own callback": """
        np.seterrcall(lambda kind, flag: print(kind, flag))
        np.log(np.zeros(1))
        with np.errstate(divide="call"):
            np.log(np.zeros(1)); np.sqrt(-np.ones(1))
        print(np.geterrcall().__name__, np.geterr())
    """,
    "raises": """
        import warnings
        for setting in ("raise", "warn"):
            with np.errstate(all=setting), warnings.catch_warnings():
                warnings.simplefilter("error")
                try:
                    y = np.float64(1) / 0
                except (FloatingPointError, RuntimeWarning) as error:
                    print(repr(error))
    """,
    "once a place": """
        for i in range(600):
            a = np.exp(np.full(2, 1000.0))
            b = np.nan_to_num(np.mean(np.zeros(0)))
    """,
    "side effects happen once": """
        calls = []
        class Model:
            @property
            def scale(self):
                calls.append("property")
                return 2.0
            def __getattr__(self, name):
                calls.append(name)
                if name != "other":
                    raise AttributeError(name)
                return 1.0
            def __array__(self, dtype=None, copy=None):
                calls.append("array")
                return np.ones(2)
        def noted(x):
            calls.append("call")
            x += 1
            return x
        rng, model, rows, out = np.random.default_rng(0), Model(), iter(range(999)), np.zeros(2)
        np.random.seed(0)
        for i in range(300):
            x = np.zeros(2)
            y = noted(x) * model.scale + model.other + np.sum(model) + next(rows) + rng.normal() + np.random.rand()
            z = 1 / (1 + np.exp(noted(y) * 1e3)) + sum(noted(np.ones(1))[0] for _ in range(2))
            np.add(out, y, out); np.multiply(out, 0.5, out=out); rng.shuffle(out)
            out.sort()
        print(len(calls), x, y, z, out, rng.normal(), np.random.rand())
    """,
    "resizes in place": """
        def work():
            a = np.ones(3)
            b = a * 2
            a.resize(5)
            return b
        c = work()
        d = c + 1
        c.resize(6, refcheck=__import__("sys").version_info < (3, 14))  # 3.14 fails the check by itself
        print(c)
    """,
    "objects die on time": """
        import weakref
        def make():
            a = np.ones(3) * 2
            return weakref.ref(a)
        print(make()())
        c = np.ones(3) * 2
        d = c + 1
        gone = weakref.ref(d)
        del d
        print(c, gone())
    """,
    "a large buffer can be closed": """
        import mmap
        memory = mmap.mmap(-1, 40 * 2**20)
        x = np.frombuffer(memory)
        total = x[:10].sum()
        del x
        memory.close()
        print(total)
    """,
    "a loop over the local variables": """
        def settings(rate, w):
            for name in locals():
                print(name)
        settings(0.1, np.ones(2))
    """,
    "a dict that holds itself": """
        table = {"w": np.ones(2)}
        table["self"] = table
        print(sorted(table))
    """,
    "a thread writes to a closure": """
        import threading
        def main():
            count = 0
            def work():
                nonlocal count
                for _ in range(500_000):
                    count += 1
            thread, w = threading.Thread(target=work), np.ones(3)
            thread.start()
            while thread.is_alive():
                w = w - 0.001 * np.tanh(w)
            print(count)
        main()
    """,
    "threads": """
        import threading
        def work():
            print(np.geterr(), np.isinf(np.log(np.zeros(1))))
        thread = threading.Thread(target=work)
        thread.start(); thread.join()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_runs_exactly_as_unwatched(run, name):
    code = "\n        import numpy as np" + HEALTHY[name]
    plain = run(code, on_nan=None)
    assert plain.error is None
    assert plain.stdout or plain.warnings
    assert run(code) == plain


def test_leaving_the_block_removes_every_hook_and_keeps_the_programs_settings(untraced):
    config = compat.config
    before = dict(vars(config))
    with np.errstate(**np.geterr()), contextlib.redirect_stdout(io.StringIO()) as stream:
        with whynan.watch():
            assert vars(config) != before
            np.seterr(over="ignore")
        assert (np.geterr()["over"], np.geterr()["divide"], np.geterrcall()) == ("ignore", "warn", None)
    assert vars(config) == before
    assert sys.gettrace() is None
    assert "write" not in vars(stream)


@needs_columns
def test_the_trace_function_is_gone_soon_after_a_harmless_nan(run):
    ran = run("""
        import sys
        import numpy as np
        traced = 0
        for step in range(2000):
            share = np.zeros(2) / np.zeros(2)
            traced += sys.gettrace() is not None
        print(traced)
    """)
    assert 0 < int(ran.stdout) <= 4 * 11  # a few passes after the 1st, the 2nd, the 4th and so on


def test_none_of_the_users_code_runs_to_read_an_operand(run):
    code = """
        import numpy as np
        calls = []
        class Table:
            @property
            def values(self):
                calls.append("property")
                return np.zeros(2)
            def __getitem__(self, index):
                calls.append("item")
                return np.zeros(2)
            def __index__(self):
                calls.append("index")
                return 0
            def __rmul__(self, other):
                calls.append("operator")
                return np.zeros(2)
        class Array(np.ndarray):
            def __array_finalize__(self, other):
                calls.append("subclass")
        table, rows = Table(), np.zeros((2, 2))
        each, own = np.frompyfunc(lambda x: calls.append("ufunc") or 0.0, 1, 1), np.zeros(2).view(Array)
        a = np.log(table.values) + np.log(table[0]) + np.log(rows[table]) + np.log(2 * table)
        b = np.log(each(rows).astype(float)) + np.log(own) + np.log(rows[table:])
        print(calls, a.sum())
    """
    ran = run(code)
    assert ran.behaviour == run(code, on_nan=None).behaviour
    assert ran.finding.cause == "log-of-zero"


def test_only_the_rows_that_the_program_touched_are_read(run, tmp_path):
    import tracemalloc

    np.memmap(tmp_path / "rows", float, "w+", shape=(2**20, 4)).flush()
    code = f"""
        import numpy as np
        rows, large = np.memmap({str(tmp_path / "rows")!r}, float, "r", shape=(2**20, 4)), np.zeros((2**21, 4))
        loss = np.log(rows[:8] + large[:8]).sum() / len(large)
        print(loss)
    """
    run(code)  # loads the diagnosis
    tracemalloc.start()
    finding = run(code).finding
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (finding.cause, finding.operands[0].shape) == ("log-of-zero", [8, 4])
    assert peak < 2**26 + 2**21  # `large` itself, and not so much as a mask of either


def test_a_file_that_uses_another_framework_is_left_to_it(run):
    ran = run("""
        import sys, types
        import numpy as np
        torch = types.ModuleType("torch")
        print(np.log(np.zeros(1))[0] * 0)
        print("write" in vars(sys.stdout))
    """)
    assert (ran.stdout, ran.findings) == ("nan\nFalse\n", [])


def test_another_trace_function_sees_every_line_and_the_fault_is_still_found(run):
    def lines_seen(on_nan):
        lines = []

        def tracer(frame, event, argument):
            if frame.f_code.co_filename.endswith("/train.py"):
                lines.append((event, frame.f_lineno))
                return tracer
            return None

        sys.settrace(tracer)
        ran = run(FAULTY, on_nan)
        assert sys.gettrace() is tracer
        sys.settrace(None)
        return lines, ran

    lines, ran = lines_seen("stop")
    assert lines == lines_seen(None)[0]
    assert (ran.finding.cause, ran.finding.location.line, ran.finding.step) == ("divide-by-zero", 6, 200)
    assert ran.finding.level == "note"  # whynan could not see the NaN come back


@needs_columns
def test_stop_ends_the_loop_and_continue_lets_it_finish(run):
    stopped, continued = run(FAULTY), run(FAULTY, "continue")
    assert isinstance(stopped.error, whynan.NonFiniteError)
    assert stopped.stdout == ""
    assert (continued.error, continued.stdout, continued.finding.step) == (None, "final nan\n", 200)


@needs_columns
def test_a_policy_that_needs_a_framework_is_refused(run):
    error = run(FAULTY, "skip").error
    assert isinstance(error, InputError)
    assert "not available for numpy" in str(error)


def test_an_error_that_has_nothing_to_do_with_the_gaps_is_no_finding(run):
    ran = run("""
        import numpy as np
        x = np.array([1.0, np.nan])
        x @ np.ones(3)
    """)
    assert isinstance(ran.error, ValueError)
    assert ran.findings == []


def test_numpys_own_exception_is_diagnosed_and_passes_through(run):
    ran = run("""
        import numpy as np
        np.seterr(all="raise")
        counts = np.array([3.0, 0.0])
        logs = np.log(counts / counts.sum())
    """)
    assert type(ran.error) is FloatingPointError
    assert (ran.finding.cause, ran.finding.location.line) == ("log-of-zero", 5)


def test_deep_recursion_has_the_room_that_it_has_unwatched(run):
    code = """
        import numpy as np
        def depth(x):
            try:
                return depth(x + 1)
            except RecursionError:
                return x
        print(depth(np.float64(0)) - depth(np.float64(0)))
    """
    assert run(code).stdout == "0.0\n"


@pytest.mark.slow
def test_a_program_that_exits_on_its_own_check_keeps_its_status(tmp_path):
    check = "        if np.isnan(error).any():\n            print(error.sum())\n            raise SystemExit(7)\n"
    outcome = whynan_run([write_script(tmp_path, FAULTY.replace("        w -=", check + "        w -="))], tmp_path)
    assert (outcome.status, outcome.finding["cause"], outcome.finding["step"]) == (7, "divide-by-zero", 200)


@pytest.mark.slow
def test_pdb_steps_through_a_watched_program(tmp_path):
    code = FAULTY.replace("    for step", "    breakpoint()\n    for step")
    steps = "next\n" * (3 if sys.version_info >= (3, 13) else 2)  # 3.13 stops on the breakpoint's own line
    outcome = whynan_run([write_script(tmp_path, code)], tmp_path, stdin=steps + "p scale\ncontinue\n")
    assert "array([1.5, 1. ])" in outcome.stdout
    assert (outcome.finding["cause"], outcome.finding["step"]) == ("divide-by-zero", 200)


@pytest.mark.slow
def test_output_and_warnings_are_the_same_to_the_byte(tmp_path):
    script = write_script(tmp_path, "\n        import numpy as np" + HEALTHY["once a place"] + HEALTHY["settings"])
    plain, watched = execute([sys.executable, script], tmp_path), whynan_run([script], tmp_path)
    assert plain.stderr.count("RuntimeWarning") == 6
    assert (watched.status, watched.stdout, watched.stderr) == (0, plain.stdout, plain.stderr)
    assert watched.report["watched"] == ["numpy"]
