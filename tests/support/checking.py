"""`whynan check` inside the test's own process."""

import sys

from support.inprocess import run_script
from whynan.model.options import Options
from whynan.runtime.checking import Checker
from whynan.runtime.session import Session
from whynan.runtime.watcher import Watcher


def check_script(folder, code, steps=3, **options):
    """The report of checking `code`. Only the way in which the program is ended differs from the command's."""
    session = Session(Options(check_steps=steps, **options), lambda report: None, exits=False)

    def end():
        session.is_ending = True
        sys.exit()

    session.checker, session.end_program, watcher = Checker(session), end, Watcher(session)
    watcher.start()
    try:
        error = run_script(folder, code).error
        if error is None:
            watcher.finish(None)
        elif not isinstance(error, SystemExit):
            raise error
    finally:
        watcher.remove()
    assert session.report.findings == [] and session.report.warnings == []
    return session.report


def marked(report):
    """Each hazard's cause, and whether its line is the one that is marked HERE."""
    return [(hazard.cause, "HERE" in hazard.location.source) for hazard in report.hazards]
