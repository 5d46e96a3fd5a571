"""The supervisor in bad weather: signals, worker pools, and places that cannot be written."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from support.programs import WHYNAN, execute, whynan_run, write_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /dev/full and Linux's signals")

FIT = """
def fit(smallest):
    import numpy as np  # here, since the process and thread that import it are the ones that are watched

    x, w = np.array([1.0, smallest]), np.ones(2)
    for step in range(50):
        loss = np.mean(x * np.log(x * w))
        w -= 0.001 * loss
    return loss
"""


def program(folder, code):
    return write_script(folder, FIT + textwrap.dedent(code))


@contextlib.contextmanager
def started(folder, arguments, **streams):
    """`whynan run` in a process group of its own, which is killed if the test leaves it running."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command = [WHYNAN, "run", "--json", "report.json", *arguments]
    with subprocess.Popen(command, cwd=folder, text=True, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def causes(folder):
    return [finding["cause"] for finding in json.loads((folder / "report.json").read_text())["findings"]]


def test_each_signal_arrives_once_whether_it_is_sent_to_whynan_or_to_the_group(tmp_path):
    code = """
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while len(open(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read().split()) < 2:
            time.sleep(0.01)  # the supervisor is still starting
        print("ready", flush=True)
        while (number := signal.sigwait(signal.valid_signals())) != signal.SIGHUP:
            print(int(number), flush=True)
    """
    to_group = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR2]
    to_whynan = [signal.SIGXCPU, signal.SIGUSR1, signal.SIGALRM, signal.SIGQUIT, signal.SIGURG, signal.SIGRTMIN]
    with started(tmp_path, [write_script(tmp_path, code)]) as process:
        assert process.stdout.readline() == "ready\n"
        for number in to_group + to_whynan:
            (os.killpg if number in to_group else os.kill)(process.pid, number)
            assert int(process.stdout.readline()) == number  # a second copy would be read in place of the next
        process.send_signal(signal.SIGHUP)
        assert (process.communicate(timeout=60)[0], process.returncode) == ("", 0)


@contextlib.contextmanager
def broken_stderr(kind):
    if kind == "full disk":
        with open("/dev/full", "w") as full:
            yield {"stderr": full}
    elif kind == "closed pipe":
        reading, writing = os.pipe()
        os.close(reading)
        with open(writing, "w") as pipe:
            yield {"stderr": pipe}
    else:
        yield {"preexec_fn": lambda: os.close(2)}


@pytest.mark.parametrize("kind", ["full disk", "closed pipe", "closed"])
def test_a_broken_stderr_does_not_end_the_run(kind, tmp_path):
    code = """
        import os, time, warnings, whynan
        warnings.simplefilter("ignore")
        with whynan.watch(on_nan="continue"):
            fit(0.0)
        fit(0.0)
        while not os.path.exists("report.json"):  # it is saved after the finding has been printed
            time.sleep(0.02)
        print("done")
    """
    arguments = ["--on-nan", "continue", program(tmp_path, code)]
    with broken_stderr(kind) as streams, started(tmp_path, arguments, **streams) as process:
        assert (process.communicate(timeout=120)[0], process.returncode) == ("done\n", 0)
    assert causes(tmp_path) == ["log-of-zero"]


@pytest.mark.parametrize(
    ("pool", "end"),
    [
        ("multiprocessing.get_context('fork').Pool(2)", "pool.close(); pool.join()"),
        ("multiprocessing.get_context('spawn').Pool(2)", "pass"),
        ("multiprocessing.pool.ThreadPool(2)", "pass"),
        ("concurrent.futures.ProcessPoolExecutor(2)", "pool.shutdown()"),
    ],
)
def test_a_stop_in_a_pools_worker_ends_the_run(pool, end, tmp_path):
    code = f"""
        import concurrent.futures, multiprocessing.pool, time

        def task(smallest):
            return time.sleep(600) if smallest else fit(smallest)

        if __name__ == "__main__":
            pool = {pool}
            try:
                print(list(pool.map(task, [1.0, 0.0])))
            finally:
                {end}
                print("cleaned up")
    """
    with started(tmp_path, [program(tmp_path, code)]) as process:
        stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout, causes(tmp_path)) == (3, "cleaned up\n", ["log-of-zero"])
    assert "Traceback" not in stderr


def test_the_finding_arrives_after_the_temporary_folder_was_cleaned(tmp_path):
    (tmp_path / "tmp").mkdir()
    script = program(tmp_path, "import shutil; fit(1.0); shutil.rmtree('tmp'); fit(0.0)")
    outcome = whynan_run([script], tmp_path, {"TMPDIR": str(tmp_path / "tmp")})
    assert (outcome.status, outcome.finding["cause"]) == (3, "log-of-zero")
    assert outcome.stderr.count("error[log-of-zero]") == 1
    assert os.listdir(tmp_path / "tmp") == []


def test_a_process_that_cannot_reach_the_supervisor_prints_its_finding_itself(tmp_path):
    command = ["--", "env", "WHYNAN_SPOOL=/dev/full", sys.executable, program(tmp_path, "fit(0.0)")]
    outcome = whynan_run(command, tmp_path)
    assert (outcome.status, outcome.stderr.count("error[log-of-zero]")) == (3, 1)


def test_pytest_runs_without_a_warning_about_whynan(tmp_path):
    # pytest does the same for each package that was installed with a plug-in.
    write_script(tmp_path, "import pytest; pytest.register_assert_rewrite('whynan')", "conftest.py")
    write_script(tmp_path, "def test_nothing(): pass", "test_it.py")
    arguments = ["-m", "pytest", "-q", "-W", "error", "-p", "whynan.pytest_plugin"]
    outcome = whynan_run(arguments, tmp_path, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert (outcome.status, "warning" in (outcome.stdout + outcome.stderr).lower()) == (0, False), outcome


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ({"SLURM_JOB_ID": "71", "SLURM_PROCID": "3"}, "71.3.json"),
        ({"SLURM_JOB_ID": "71", "SLURM_RESTART_COUNT": "2"}, "71-restart2.0.json"),
        ({"SLURM_JOB_ID": "71", "SLURM_PROCID": "1", "OMPI_COMM_WORLD_RANK": "9"}, "71.9.json"),
        ({"LSB_JOBID": "71", "LSB_JOBINDEX": "4"}, "71-4.0.json"),
    ],
)
def test_a_path_may_hold_the_job_and_the_rank(env, name, tmp_path):
    execute([WHYNAN, "run", "--json", "{job}.{rank}.json", "--", "true"], tmp_path, env)
    assert os.listdir(tmp_path) == [name]
