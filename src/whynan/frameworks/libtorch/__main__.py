"""The recorder starts this at a program's first trip, and sends it steps on stdin. `--cmake` prints `whynan_DIR`."""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
from pathlib import Path

from whynan.frameworks.libtorch import NATIVE_FOLDER
from whynan.frameworks.libtorch.detect import Detector
from whynan.model.finding import Report
from whynan.model.framework import LIBTORCH
from whynan.model.options import Options
from whynan.reports.live import LivePrinter
from whynan.reports.storage import write_json
from whynan.runtime.session import Session


def serve(spool: Path | None) -> None:
    """Without a spool folder there is no `whynan run` to print the findings, so they are printed here."""
    printer = LivePrinter(sys.stderr)

    def publish(report: Report) -> None:
        if spool:
            write_json(spool / f"{os.getpid()}.json", report)
        else:
            printer.update(report)

    session = Session(Options.from_json(os.environ.get("WHYNAN_OPTIONS", "{}")), publish, exits=False)
    session.watching(LIBTORCH.name, LIBTORCH.policies)
    detector, has_ended = Detector(session), False
    with socket.socket(fileno=sys.stdin.fileno()) as recorder:
        for line in recorder.makefile(encoding="utf-8", errors="surrogateescape"):
            message = json.loads(line)
            answer = detector.answer(message)
            session.flush()
            has_ended = answer in ("stop", "ended") or message["symptom"] == "finish"
            if has_ended and not spool:  # before the answer, as the program exits on that
                printer.close(session.report)
            recorder.sendall(f"{answer}\n".encode())
    if not has_ended and not spool:  # the program has failed for a reason of its own
        printer.close(session.report)


if sys.argv[1:] == ["--cmake"]:
    print(NATIVE_FOLDER)
else:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is for the program, and needs no traceback from here
    serve(Path(sys.argv[1]) if sys.argv[1:] else None)
