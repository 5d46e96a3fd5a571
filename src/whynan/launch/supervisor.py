"""Start the command so that each process in it watches itself."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from whynan.launch import native, process
from whynan.model.errors import InputError
from whynan.model.framework import LIBTORCH
from whynan.model.options import Options

if TYPE_CHECKING:
    from whynan.launch.collector import Collector

_BOOT_FOLDER = Path(__file__).with_name("boot")


def supervise(
    command: Sequence[str],
    options: Options,
    json_path: Path | None,
    html_path: Path | None,
    environment: Mapping[str, str] = {},
) -> int:
    """Returns the status to exit with; minus a signal's number if that killed the program."""

    @functools.cache
    def collector() -> Collector:
        from whynan.launch.collector import Collector  # loaded while the program starts, rather than before

        return Collector(list(command), spool, json_path, html_path, options.check_steps > 0, options.keep)

    with tempfile.TemporaryDirectory(prefix="whynan-", ignore_cleanup_errors=True) as folder:
        spool = Path(folder)
        prepared = native.prepare(command, options, spool)
        if prepared.warning and options.strict:
            raise InputError(prepared.warning)
        if prepared.warning:
            collector().cannot_watch(LIBTORCH.name, prepared.warning)
        whole = {**_environment(options, spool), **prepared.environment, **environment}
        status = process.run(command, whole, lambda: collector().poll())
        return collector().close(status, strict=options.strict)


def _environment(options: Options, spool: Path) -> dict[str, str]:
    search_path = [str(_BOOT_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(search_path),
        "WHYNAN_SPOOL": str(spool),
        "WHYNAN_FOLDER": os.getcwd(),
        "WHYNAN_OPTIONS": options.to_json(),
    }
