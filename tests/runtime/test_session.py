import pytest

import whynan
from whynan.model.errors import InputError
from whynan.model.finding import Finding
from whynan.model.options import Options
from whynan.runtime.session import Session


def session(**options):
    return Session(Options(**options), lambda report: None, exits=False)


def test_an_error_inside_whynan_becomes_a_warning(monkeypatch):
    monkeypatch.delenv("WHYNAN_DEBUG")
    watched = session()
    diagnosis = watched.diagnoser.examine(lambda: 1 / 0, Finding("unknown", "the loss is not finite"))
    assert diagnosis.finding.cause == "unknown"
    assert "ZeroDivisionError" in watched.report.warnings[0]


def test_a_policy_that_a_framework_cannot_honour_is_refused():
    with pytest.raises(InputError, match="rollback is not available for jax"):
        session(on_nan="rollback").watching("jax", ("stop", "skip"))


@pytest.mark.parametrize("options", [{"on_nan": "ignore"}, {"max_failures": 0}, {"capsule": "no/such/folder"}])
def test_watch_refuses_bad_options(options):
    with pytest.raises(ValueError, match=r"must be|does not exist"), whynan.watch(**options):
        pytest.fail("the block ran")


def test_the_programs_own_exception_passes_through():
    with pytest.raises(KeyError), whynan.watch() as run:
        raise KeyError
    assert run.findings == []
