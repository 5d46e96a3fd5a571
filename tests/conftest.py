import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("WHYNAN_DEBUG", "1")  # an error inside whynan fails the test, instead of becoming a warning

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that take too long for CI")
    parser.addoption(
        "--frameworks",
        help="run only the cases of these frameworks, such as torch,numpy, and skip any that fails without whynan too",
    )


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(config, item)])
    items[:] = [item for item in items if _is_wanted(config, item)]


def _is_wanted(config, item):
    if item.get_closest_marker("exhaustive"):
        return config.getoption("exhaustive")
    frameworks = config.getoption("frameworks")
    if frameworks and item.path.match("end_to_end/test_cases.py"):
        return item.callspec.params["case"].package in frameworks.split(",")
    return True


@pytest.fixture
def to_the_end(monkeypatch):
    """Take the end of a `watch` block for the end of the program, as under `whynan run`, without a new process."""
    from whynan.runtime.run import WatchedRun

    start = WatchedRun.__init__

    def start_and_see_the_end(run, *args, **kwargs):
        start(run, *args, **kwargs)
        run.sees_the_end = True

    monkeypatch.setattr(WatchedRun, "__init__", start_and_see_the_end)
