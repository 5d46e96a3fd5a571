"""`whynan run` as a launcher. None of this needs a framework beyond NumPy."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from support.programs import WHYNAN, execute, whynan_run, write_script

SELF_PORTRAIT = """
    import os, sys
    import helper
    print(__name__, __file__, sys.argv, sys.path, sys.stdin.read(), os.getcwd(), sorted(os.listdir()))
    sys.exit(7)
"""

GOES_NAN = """
    import numpy as np
    x = np.array([1.0, 0.0])
    w = np.ones(2)
    for step in range(50):
        loss = np.mean(x * np.log(x * w))
        w -= 0.1 * loss
    print("final", loss)
"""


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]], ids=" ".join)
def test_the_program_sees_what_it_sees_under_python(target, tmp_path):
    write_script(tmp_path, SELF_PORTRAIT)
    write_script(tmp_path, "", "helper.py")
    arguments, env = [*target, "--json", "-m", "--", "a b"], {"PYTHONDONTWRITEBYTECODE": "1"}
    plain = execute([sys.executable, *arguments], tmp_path, env, stdin="typed")
    watched = execute([WHYNAN, "run", *arguments], tmp_path, env, stdin="typed")
    assert (watched.status, watched.stdout) == (7, plain.stdout)


def test_a_run_that_watched_nothing_says_so_and_imports_no_framework(tmp_path):
    script = write_script(tmp_path, "import sys; print({'numpy', 'torch', 'jax', 'rich'} & set(sys.modules))")
    outcome = whynan_run([script], tmp_path)
    assert (outcome.status, outcome.stdout, outcome.report["watched"]) == (0, "set()\n", [])
    assert "nothing was watched" in outcome.stderr


def test_a_finding_gives_status_3_and_a_strict_report(tmp_path):
    outcome = whynan_run(["--html", "report.html", write_script(tmp_path, GOES_NAN)], tmp_path, {"NO_COLOR": "1"})
    assert (outcome.status, outcome.finding["cause"]) == (3, "log-of-zero")
    assert (outcome.finding["location"]["file"], outcome.finding["location"]["line"]) == ("train.py", 5)
    json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert "log-of-zero" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "\x1b" not in outcome.stderr
    assert sorted(os.listdir(tmp_path)) == [".whynan", "report.html", "report.json", "train.py"]


def test_python_children_of_a_shell_command_are_watched(tmp_path):
    write_script(tmp_path, GOES_NAN)
    outcome = whynan_run(["--", "sh", "-c", f"'{sys.executable}' train.py; exit 0"], tmp_path)
    assert (outcome.status, outcome.finding["cause"]) == (3, "log-of-zero")


def test_multiprocessing_spawn_works(tmp_path):
    code = """
        import multiprocessing
        def double(x):
            return 2 * x
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [1, 2]))
    """
    assert whynan_run([write_script(tmp_path, code)], tmp_path).stdout == "[2, 4]\n"


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site", "print('customized')", "sitecustomize.py")
    outcome = whynan_run([write_script(tmp_path, "")], tmp_path, {"PYTHONPATH": str(tmp_path / "site")})
    assert outcome.stdout == "customized\n" * 2  # once in the supervisor, once in the program


@pytest.mark.parametrize(
    ("code", "status"),
    [("def broken(:", 1), ("raise KeyError(1)", 1), ("import os; os._exit(9)", 9), ("import os; os.abort()", -6)],
)
def test_the_report_is_written_however_the_program_ends(code, status, tmp_path):
    script = write_script(tmp_path, code)
    plain, outcome = execute([sys.executable, script], tmp_path), whynan_run([script], tmp_path)
    assert (outcome.status, outcome.report["findings"], outcome.report["exit_status"]) == (status, [], status)
    assert outcome.stderr.startswith(plain.stderr)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "no such script"),
        (["sh"], "put -- before it"),
        (["--", "no-such-command"], "cannot run no-such-command"),
        ([], "name the program"),
        (["--json", "absent/report.json", "train.py"], "does not exist"),
        (["--json", ".", "train.py"], "is a folder"),
        (["--json", "train.py", "train.py"], "would overwrite"),
        (["--capsule", ".", "train.py"], "something else is there"),
        (["--on-nan", "pray", "train.py"], "is not one of"),
    ],
)
def test_wrong_usage_is_refused_before_the_program_starts(arguments, words, tmp_path):
    write_script(tmp_path, "print('started')")
    outcome = execute([WHYNAN, "run", *arguments], tmp_path)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert words in outcome.stderr and "Traceback" not in outcome.stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 5)])
def test_a_signal_reaches_the_program_once(number, status, tmp_path):
    code = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("ready", flush=True)
        time.sleep(60)
    """
    command = [WHYNAN, "run", "--json", "report.json", write_script(tmp_path, code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.send_signal(number)
        _, stderr = process.communicate(timeout=30)
    assert process.returncode == status
    assert stderr.count("KeyboardInterrupt") == (number == signal.SIGINT)
    assert json.loads((tmp_path / "report.json").read_text())["exit_status"] == status


def test_pdb_has_the_guilty_operands(tmp_path):
    command = [WHYNAN, "run", "--pdb", write_script(tmp_path, GOES_NAN)]
    outcome = execute(command, tmp_path, stdin="p 'got', operands[0].tolist(), result.tolist(), x.shape\nc\n")
    assert outcome.status == 3
    assert "('got', [1.0, 0.0], [0.0, -inf], (2,))" in outcome.stderr


def test_a_step_can_be_replayed_at_exit_before_torch_optim_was_ever_loaded(tmp_path):
    pytest.importorskip("torch")
    code = "import torch\n(torch.nn.Linear(3, 1)(torch.ones(2, 3)) * 0).log().mean().backward()\n"
    assert whynan_run([write_script(tmp_path, code)], tmp_path).finding["cause"] == "log-of-zero"
