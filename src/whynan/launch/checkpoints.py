"""`whynan check FILE` and `whynan check FOLDER`: checkpoints alone."""

from __future__ import annotations

import importlib.util
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.progress import track

from whynan.hazards import safetensors_file
from whynan.hazards.checkpoint import Checkpoint, Stored, examine
from whynan.hazards.pickles import InertUnpickler
from whynan.launch.folders import files_in, progress_bar, reading
from whynan.model.errors import InputError
from whynan.model.finding import Coverage, Hazard, Report

_INDEX, _METADATA, _SHARD = ".index.json", ".metadata", ".distcp"
_SUFFIXES = ".safetensors .pt .pth .ckpt .bin .tar .h5 .keras .npz .npy .pkl .onnx .gguf .msgpack .index"
_ENDINGS = (*_SUFFIXES.split(), _INDEX, _METADATA, _SHARD)
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_MAX_HAZARDS = 20
_MAX_PICKLE_BYTES = 2**28


def is_checkpoint(path: Path) -> bool:
    """By its contents too, as Python would run a folder or a zip file that holds a `__main__.py`, whatever its name."""
    if os.path.isdir(path) or path.name.lower().endswith(_ENDINGS):
        return True
    start = _start(path) if os.path.isfile(path) and os.access(path, os.R_OK) and path.suffix != ".pyz" else b""
    return _is_safetensors(start) or start.startswith((_PICKLE, _ZIP))


def check(paths: Sequence[Path]) -> Report:
    """Look through these files and folders. Raises `InputError` if no tensor could be read at all."""
    whole = Checkpoint(", ".join(map(str, paths)))
    files: list[Path] = []
    for path in paths:
        files += filter(is_checkpoint, files_in(path, whole.gaps)) if path.is_dir() else [path]
    hazards = scan(dict.fromkeys(files, whole))
    gaps, notes = [*dict.fromkeys(whole.gaps)], [*dict.fromkeys(whole.notes)]
    if not whole.tensors:
        raise InputError("; ".join(gaps) or f"{whole.path} holds no floating-point tensor that whynan can read")
    if len(whole.bad) > _MAX_HAZARDS:
        notes.append(f"{len(whole.bad)} tensors are bad, and only the first {_MAX_HAZARDS} are listed")
    return Report(hazards=hazards, coverage=Coverage(tensors=whole.tensors, gaps=gaps, notes=notes))


def scan(files: dict[Path, Checkpoint]) -> list[Hazard]:
    """Read each file into the checkpoint that it belongs to. Returns the first few hazards."""
    parts = {part: checkpoint for file, checkpoint in files.items() for part in _parts(file, checkpoint.gaps)}
    hazards: list[Hazard] = []
    for path, checkpoint in track(parts.items(), **progress_bar("Reading checkpoints")):
        with reading(path, checkpoint.gaps):
            for tensor in _read_distributed(path, checkpoint) if path.is_dir() else _read(path, checkpoint):
                for hazard in examine(str(path), tensor):
                    checkpoint.bad.append(tensor.name)
                    hazards = [*hazards, hazard][:_MAX_HAZARDS]
                checkpoint.tensors += 1
    return hazards


def _parts(file: Path, gaps: list[str]) -> Iterator[Path]:
    """What to read for a file: the shards of an index, or the whole folder of a distributed checkpoint."""
    if file.name.endswith(_INDEX):
        with reading(file, gaps):
            yield from map(file.with_name, json.loads(file.read_bytes())["weight_map"].values())
    else:
        yield file.parent if file.name.endswith((_METADATA, _SHARD)) else file


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _is_safetensors(start: bytes) -> bool:
    """It begins with the length of its JSON header."""
    return start[5:9] == b"\0\0\0{"


def _read(path: Path, checkpoint: Checkpoint) -> Iterator[Stored]:
    start = _start(path)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the checkpoint. Fetch it with `git lfs pull`")
    if _is_safetensors(start) or (path.suffix == ".safetensors" and not start.startswith(_ZIP)):
        return safetensors_file.read(path, checkpoint.gaps)
    if start.startswith(_PICKLE):
        raise InputError(f"{path} is a plain pickle, or was saved before PyTorch 1.6. Save it again with torch.save")
    _check_archive(path, start)
    return _torch_reader(path)(path, checkpoint)


def _read_distributed(folder: Path, checkpoint: Checkpoint) -> Iterator[Stored]:
    """A `torch.distributed.checkpoint`. Its metadata says where each piece lies, and each is a `torch.save` of its own.

    PyTorch's own reader would run any code that the metadata holds.
    """
    read = _torch_reader(folder)
    with (folder / _METADATA).open("rb") as file:
        pieces = InertUnpickler(file).load().storage_data
    for index, place in pieces.items():
        shard = folder / Path(place.relative_path).name
        starts = index.offset.arguments[0] if hasattr(index, "offset") else ()
        name = f"{index.fqn}[{':, '.join(map(str, starts))}:]" if any(starts) else index.fqn
        with reading(shard, checkpoint.gaps), shard.open("rb") as file:
            file.seek(place.offset)
            yield from read(shard, checkpoint, file.read(place.length), name)


def _torch_reader(path: Path) -> Callable[..., Iterator[Stored]]:
    if not importlib.util.find_spec("torch"):
        raise InputError(f"{path} is a PyTorch checkpoint. To read it, install PyTorch: pip install torch")
    from whynan.frameworks.torch.checkpoint import read

    return read


def _check_archive(path: Path, start: bytes) -> None:
    unknown = InputError(f"{path} is not a checkpoint that whynan reads: those are safetensors, and torch.save's")
    if not start.startswith(_ZIP):
        raise unknown
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise InputError(f"{path} is damaged: it is cut short, or was still being written") from None
    pickles = [entry for entry in entries if entry.filename.endswith("/data.pkl")]
    if not pickles:
        raise unknown
    if any(entry.file_size > _MAX_PICKLE_BYTES for entry in pickles):
        raise InputError(f"{path} holds more than {_MAX_PICKLE_BYTES >> 20} MB of Python objects beside its tensors")
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries if "/data/" in entry.filename):
        raise InputError(f"{path} has been compressed, so it cannot be read in pieces. Save it again with torch.save")
