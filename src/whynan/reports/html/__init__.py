"""A report as one offline page, with no scripts."""

from __future__ import annotations

import functools
import re
import shlex
from pathlib import Path, PureWindowsPath

import jinja2
from markupsafe import Markup

from whynan import causes
from whynan.model.finding import Finding, Report
from whynan.model.version import __version__
from whynan.reports import records
from whynan.reports.closing import closing_lines
from whynan.reports.html import charts, pictures, source
from whynan.reports.private import masked
from whynan.reports.text import printable


def render(report: Report) -> str:
    """A whole HTML document."""
    remarks = [line.removeprefix("whynan: ") for line in closing_lines(report)]
    # The interpreter's folder tells a reader nothing but the sender's user name.
    command = shlex.join([PureWindowsPath(word).name for word in report.command[:1]] + report.command[1:])
    template = _environment().get_template("page.html")
    return template.render(report=report, remarks=remarks, command=command, version=__version__)


def render_folder(explanation: object) -> str:
    """The page of `whynan explain FOLDER`."""
    return _environment().get_template("folder.html").render(explanation=explanation)


def render_inline(finding: Finding) -> str:
    """One finding, with styles that leave the page around it alone."""
    return _environment().get_template("inline.html").render(finding=masked(finding))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(charts=charts, pictures=pictures, records=records, source=source, summary=_summary)
    environment.filters.update(prose=_prose, number=charts.number)
    return environment


def _prose(text: str) -> Markup:
    """Text in which `backticks` mark code."""
    parts = re.split(r"`([^`]+)`", printable(text))
    return Markup().join(Markup("<code>{}</code>").format(part) if i % 2 else part for i, part in enumerate(parts))


def _summary(cause: str) -> str | None:
    return causes.summary(cause) if cause in causes.CAUSES else None  # a later release may know more causes
