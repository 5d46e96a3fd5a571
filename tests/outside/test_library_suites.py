"""The tests that ship inside optax, scikit-learn and SciPy must end the same way under whynan as without it."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.programs import execute, whynan_run

pytestmark = pytest.mark.slow

# For each package, the test modules that every run takes, and globs for those that `make outside` adds.
QUICK = {
    "optax": ["_src/numerics_test.py", "transforms/_conditionality_test.py"],
    "sklearn": ["impute/tests/test_knn.py", "linear_model/tests/test_huber.py", "tests/test_naive_bayes.py"],
    "scipy": ["optimize/tests/test_linesearch.py", "special/tests/test_logsumexp.py"],
}
WHOLE = {
    "optax": ["**/*_test.py"],
    "sklearn": [
        f"{part}/tests/test_*.py"
        for part in ("cluster", "decomposition", "impute", "linear_model", "mixture", "neural_network", "preprocessing")
    ],
    "scipy": [f"{part}/tests/test_*.py" for part in ("cluster", "integrate", "optimize", "special")],
}


def suites():
    for package, quick in QUICK.items():
        if (spec := find_spec(package)) is None:
            continue
        folder = Path(spec.origin).parent
        found = {path.relative_to(folder).as_posix() for pattern in WHOLE[package] for path in folder.glob(pattern)}
        for name in [*quick, *sorted(found - set(quick))]:
            marks = () if name in quick else pytest.mark.exhaustive
            yield pytest.param(folder / name, id=f"{package}/{name}", marks=marks)


def results(path):
    """For each test, whether it passed, failed or was skipped."""
    tests = ElementTree.parse(path).iter("testcase")
    return {(test.get("classname"), test.get("name")): [part.tag for part in test] or ["passed"] for test in tests}


def summary(outcome):
    """pytest's last line, which also counts the warnings, without the time."""
    return re.sub(r" in [\d.]+s.*", "", outcome.stdout.splitlines()[-1])


@pytest.mark.parametrize("module", list(suites()))
def test_each_test_ends_as_it_does_unwatched(module, tmp_path):
    (tmp_path / "pytest.ini").touch()
    arguments = ["-m", "pytest", str(module), "-q", "-c", "pytest.ini", "--rootdir", module.parent, "-m", "not slow"]
    arguments += ["-p", "no:cacheprovider", "-p", "no:xdist"]
    env = {"PYTHONHASHSEED": "0"}
    plain = execute([sys.executable, *arguments, "--junitxml", "plain.xml"], tmp_path, env, timeout=3600)
    watched = whynan_run([*arguments, "--junitxml", "watched.xml"], tmp_path, env, timeout=3600)

    expected = results(tmp_path / "plain.xml")
    if ["passed"] not in expected.values():
        pytest.skip(f"none of its tests passes here without whynan: {summary(plain)}")
    assert [finding for finding in watched.report["findings"] if finding["level"] != "note"] == [], watched.stderr
    assert results(tmp_path / "watched.xml") == expected, watched.stdout
    assert (watched.status, summary(watched)) == (plain.status, summary(plain)), watched.stdout
    assert [line for line in watched.report["warnings"] if not line.startswith("nothing was watched")] == []
