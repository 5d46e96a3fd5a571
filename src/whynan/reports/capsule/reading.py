"""Read a capsule. Nothing in one is ever run as code."""

from __future__ import annotations

import dataclasses
import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from whynan.model.errors import InputError
from whynan.model.finding import Finding
from whynan.model.history import History, StepStats
from whynan.reports.capsule.folder import FORMAT, MANIFEST, TENSORS, VERSION, Manifest, Stored
from whynan.reports.storage import from_json, read_json

if TYPE_CHECKING:
    from whynan.model.trace import Array

_MAX_MANIFEST_BYTES = 512 * 2**20


@dataclass
class Capsule:
    """The failing step's inputs as NumPy arrays, by name. Data that has no name is numbered in order of use."""

    finding: Finding
    batch: dict[str, Array]
    weights: dict[str, Array]  # parameters and buffers, as they were before the step
    optimizer_state: dict[str, Array]  # what the step read of it


def load_capsule(folder: str | os.PathLike[str]) -> Capsule:
    """Open a capsule, with no need for its framework. Raises `ValueError` if it is damaged, foreign or too new."""
    manifest, tensors = read(Path(folder))
    groups: dict[str, dict[str, Array]] = {"data": {}, "weight": {}, "state": {}}
    for stored in manifest.inputs:
        group = groups.get("weight" if stored.role == "buffer" else stored.role, {})
        try:
            group[stored.name if stored.name not in group else f"{stored.name}.{len(group)}"] = _array(stored, tensors)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the capsule {folder} is damaged: {stored.name} cannot be read ({error})") from None
    return Capsule(manifest.finding, groups["data"], groups["weight"], groups["state"])


def _array(stored: Stored, tensors: dict[str, Array]) -> Array:
    import numpy as np

    if stored.dtype.startswith(("bfloat", "float8", "float4")):
        try:
            importlib.import_module("ml_dtypes")  # teaches NumPy these names
        except ImportError:
            if stored.dtype != "bfloat16":
                raise InputError(f"to load {stored.name}, which is {stored.dtype}, install ml_dtypes") from None
            bits = _array(dataclasses.replace(stored, dtype="uint16"), tensors)
            return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)  # the upper half of a float32
    dtype = np.dtype(stored.dtype)
    if dtype.hasobject:
        raise TypeError("it does not hold numbers")
    strides = None if stored.stride is None else [step * dtype.itemsize for step in stored.stride]
    return np.ndarray(stored.shape, dtype, tensors[stored.key], stored.offset, strides)


def read(folder: Path) -> tuple[Manifest, dict[str, Array]]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    manifest = _read_manifest(folder)
    try:
        return manifest, load_file(folder / TENSORS)
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(f"the capsule {folder} is damaged: {TENSORS} is missing or cut short ({error})") from None


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        reason = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a capsule: {reason}")
    data = read_json(path, _MAX_MANIFEST_BYTES)
    if not isinstance(data, dict) or data.get("format") != FORMAT or not isinstance(data.get("version"), int):
        raise InputError(f"{folder} is not a capsule: its {MANIFEST} is from another program")
    if data["version"] > VERSION:
        raise InputError(
            f"{folder} has capsule format {data['version']}, and this whynan reads up to {VERSION}. Upgrade whynan"
        )
    try:
        return from_json(Manifest, data)
    except InputError as error:
        raise InputError(f"the capsule {folder} is damaged: {error}") from None


def history_of(manifest: Manifest) -> History:
    history = History()
    history.layers = manifest.layers
    for entry in manifest.history:
        numbers = [entry.get(name) for name in ("loss", "gradient_norm", "weight_norm", "learning_rate")]
        loss, gradient, weight, rate = (None if number is None else float(number) for number in numbers)
        history.add(StepStats(int(entry["step"]), loss, gradient, weight, rate, list(map(float, entry["layer_norms"]))))
    return history
