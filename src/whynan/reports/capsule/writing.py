"""Write a capsule, whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whynan.model.errors import InputError
from whynan.model.finding import Finding
from whynan.model.history import History
from whynan.model.trace import ReplayError, Tensor, Trace, Value
from whynan.model.version import __version__
from whynan.reports.capsule.folder import FORMAT, MANIFEST, TENSORS, VERSION, Manifest, Stored, check_destination
from whynan.reports.files import copy_access
from whynan.reports.private import masked
from whynan.reports.storage import to_json

if TYPE_CHECKING:
    from whynan.model.trace import Array

_LIBRARIES = ("numpy", "torch", "tensorflow", "keras", "jax")


def save(folder: str, finding: Finding, trace: Trace | None, history: History) -> None:
    """Write the step's capsule. One that it replaces passes its permissions on."""
    destination = Path(folder).resolve()
    check_destination(destination)
    versions = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if sys.modules.get(name)}
    manifest = Manifest(
        FORMAT,
        VERSION,
        finding,
        versions={"whynan": __version__, "python": platform.python_version(), **versions},
        history=[stats._asdict() | {"layer_norms": list(stats.layer_norms)} for stats in history.entries],
        layers=list(history.layers),
    )
    export = getattr(trace, "export", None)  # only a trace that needs none of the user's code has one
    tensors: dict[str, Array] = {}
    if export:
        manifest.program, manifest.inputs, tensors = export()
    elif trace:
        manifest.inputs, tensors = _inputs_of(trace)
    _write(destination, manifest, tensors)


def _inputs_of(trace: Trace) -> tuple[list[Stored], dict[str, Array]]:
    import numpy as np

    inputs: list[Stored] = []
    tensors: dict[str, Array] = {}

    def visit(value: Value, tensor: Tensor) -> None:
        if value.source is None or value.source.role == "constant":
            return
        array = np.asarray(tensor.numpy())
        if array.dtype.kind not in "OSU":
            key = f"input.{len(inputs)}"
            tensors[key] = np.frombuffer(array.tobytes(), np.uint8)
            inputs.append(Stored(value.source.name or key, value.source.role, array.dtype.name, list(array.shape), key))

    with contextlib.suppress(ReplayError):
        trace.run(visit)
    return inputs, tensors


def _write(destination: Path, manifest: Manifest, tensors: dict[str, Any]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    with tempfile.TemporaryDirectory(prefix=".whynan-", dir=destination.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        (new / MANIFEST).write_text(json.dumps(masked(to_json(manifest)), allow_nan=False), encoding="utf-8")
        try:
            save_file(tensors, new / TENSORS)
        except SafetensorError as error:
            raise InputError(str(error)) from None
        shutil.copymode(new / MANIFEST, new / TENSORS)
        for name in (MANIFEST, TENSORS, "."):
            copy_access(destination / name, new / name)
        if destination.exists():
            os.replace(destination, Path(scratch, "old"))
        os.replace(new, destination)
