"""Keeps a program that is only being tried out from changing the user's files.

A path that was there before is *moved* once the program writes to it, removes it or renames it: from then on, each call
on it goes to a copy in a scratch folder. A *new* path is made where the program wants it, so that any library can read
it back, and is removed at the end. The processes of a command share one journal of both.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

_NEW, _NEW_TREE, _MOVED = "new", "new tree", "moved"


class Overlay:
    """`folder` is the scratch folder. Nothing under `exempt` is redirected."""

    def __init__(self, folder: str, exempt: tuple[str, ...] = ()) -> None:
        self._journal, self._copies = Path(folder, "journal"), os.path.join(folder, "files")
        self._exempt = tuple(os.path.realpath(path) for path in (folder, *exempt, *_caches()))
        self._states: dict[str, str] = {}
        self._bytes_read = 0
        self._has_moved = False
        self._journal.touch()

    def for_reading(self, path: str) -> str:
        self._catch_up()
        names = (_entry(path), os.path.realpath(path)) if self._has_moved else ()
        return next((self.aside(name) for name in names if self._state(name) == _MOVED), path)

    def for_writing(self, path: str, *, keeps_contents: bool = False) -> str:
        """Where to make or write a file or a folder. A folder that is there already, a device and a pipe stay."""
        real = os.path.realpath(self.for_reading(path))
        if self._state(real) is None and os.path.isfile(real):
            self._move(real, keeps_contents)
            Path(self.aside(real)).touch()
        elif self._state(real) is None and not os.path.lexists(real):
            self._note(_NEW, real)
        return self.for_reading(path)

    def for_removing(self, path: str) -> str | None:
        """What to remove, or None if the path only had to be hidden."""
        entry = _entry(path)
        if self._state(entry) is None and os.path.lexists(entry):
            self._move(entry, keeps_contents=False)
            return None
        return self.aside(entry) if self._state(entry) == _MOVED else path

    def for_renaming(self, source: str, target: str) -> tuple[str, str]:
        """A folder that is renamed into place is a finished checkpoint, so all that it holds is removed at the end."""
        old, new = _entry(source), _entry(target)
        if self._state(old) is None and os.path.lexists(old):
            self._move(old, keeps_contents=True)
        if self._state(new) is None and os.path.lexists(new):
            self._move(new, keeps_contents=False)
        elif self._state(new) in (None, _NEW) and not os.path.lexists(new):
            self._note(_NEW_TREE, new)
        return self.for_reading(source), self.aside(new) if self._state(new) == _MOVED else target

    def aside(self, path: str) -> str:
        """The place in the scratch folder that stands for a path."""
        whole = Path(os.path.abspath(path))
        return os.path.join(self._copies, whole.relative_to(whole.anchor))

    def remove_new(self) -> list[str]:
        """Remove what the program has made. Returns the new folders that hold files which it was not seen to make."""
        self._catch_up()
        left = []
        for path in sorted(self._states, reverse=True):  # a folder's contents come before it
            with contextlib.suppress(OSError):
                is_folder = os.path.isdir(path) and not os.path.islink(path)
                if self._states[path] == _MOVED:
                    continue
                if not is_folder:
                    os.unlink(path)
                elif self._states[path] == _NEW_TREE:
                    shutil.rmtree(path)
                elif os.listdir(path):
                    left.append(path)
                else:
                    os.rmdir(path)
        return left

    def _state(self, real: str) -> str | None:
        """It is None for a path that the program has not touched. What is exempt counts as new, and is not noted."""
        self._catch_up()
        if any(real == folder or real.startswith(folder + os.sep) for folder in self._exempt):
            return _NEW
        if self._has_moved and any(self._states.get(str(up)) == _MOVED for up in Path(real).parents):
            return _MOVED
        return self._states.get(real)

    def _move(self, real: str, keeps_contents: bool) -> None:
        copy = self.aside(real)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if not keeps_contents:
            shutil.rmtree(copy, ignore_errors=True)  # the copies of files inside it
        elif os.path.isdir(real) and not os.path.islink(real):
            shutil.copytree(real, copy, symlinks=True, ignore=self._moved_in, dirs_exist_ok=True)
        else:
            shutil.copy2(real, copy, follow_symlinks=False)
        self._note(_MOVED, real)

    def _moved_in(self, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if self._states.get(os.path.join(folder, name)) == _MOVED]

    def _note(self, state: str, real: str) -> None:
        with self._journal.open("ab", buffering=0) as journal:
            journal.write(json.dumps([state, real]).encode() + b"\n")

    def _catch_up(self) -> None:
        if self._journal.stat().st_size > self._bytes_read:
            with self._journal.open("rb") as journal:
                start = journal.seek(self._bytes_read)
                lines = [line for line in journal if line.endswith(b"\n")]
            for state, real in map(json.loads, lines):
                self._states[real] = state
                self._has_moved |= state == _MOVED
            self._bytes_read = start + sum(map(len, lines))


def _entry(path: str) -> str:
    """The real path of a folder's entry, which is the link itself if it is one."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _caches() -> list[str]:
    """Where libraries keep downloads and compiled code. Those are worth keeping, and half of one would be broken."""
    named = [
        os.environ.get(name, "") for name in ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR")
    ]
    usual = [os.path.expanduser(f"~/{name}") for name in (".cache", ".keras", ".triton")]
    folders = [*filter(None, named), *usual, *map(str, Path(tempfile.gettempdir()).glob("torchinductor_*"))]
    return [folder for folder in folders if not Path.cwd().is_relative_to(folder)]
