"""`pytest --whynan`: fail a test whose training makes a NaN, with the finding.

pytest loads this in every session of anyone who has whynan installed, so it does nothing until the flag is given.
"""

from __future__ import annotations

import io
from collections.abc import Generator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("whynan").addoption(
        "--whynan", action="store_true", help="fail a test whose training makes a NaN or Inf, and say where and why"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_whynan: do not watch this test under --whynan; its NaN is intended")
    if config.getoption("whynan"):
        config.pluginmanager.register(_Watch(), "whynan-watch")


class _Watch:
    def __init__(self) -> None:
        from whynan.model.errors import InputError
        from whynan.runtime import settings

        try:
            # A test is never kept alive, whatever the project's training runs do.
            self._options = settings.options_from(
                {name: value for name, value in settings.resolve().items() if name not in ("on_nan", "capsule", "keep")}
            )
        except InputError as error:
            raise pytest.UsageError(f"whynan: {error}") from None

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        if item.get_closest_marker("no_whynan"):
            yield
            return
        from whynan.model.finding import NonFiniteError
        from whynan.runtime.api import watched
        from whynan.runtime.session import Session

        session = Session(self._options, lambda report: None, exits=False)
        outcome = error = None
        try:
            with watched(session):
                outcome = yield
                outcome.get_result()  # raises the test's own error, which whynan may be able to explain
        except BaseException as raised:
            if outcome is None:
                raise
            error = raised
        for warning in session.report.warnings:
            item.warn(pytest.PytestWarning(f"whynan: {warning}"))
        if not session.report.ends_in_failure:
            for finding in session.report.findings:
                item.warn(pytest.PytestWarning(f"whynan: {NonFiniteError(finding)}"))
            return
        from whynan.reports.terminal import print_finding

        text = io.StringIO()
        for finding in session.report.findings:
            print_finding(finding, text)
        # A unittest case keeps its error to itself, and pytest shows that one whatever happens here.
        if getattr(item, "_excinfo", None) or not (error is None or isinstance(error, NonFiniteError)):
            item.add_report_section("call", "whynan", text.getvalue())
        else:
            outcome.force_exception(pytest.fail.Exception(text.getvalue().strip(), pytrace=False))
