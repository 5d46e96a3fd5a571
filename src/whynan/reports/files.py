"""Writing a file whole or not at all, and without changing who may read it."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from whynan.model.errors import InputError

_ACCESS_LIST = "system.posix_acl_access"
_FOLDER_MARK = ".saved-by-whynan"


def check_writable(path: Path) -> None:
    """Refuse a path now, rather than after hours of training."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if _is_stream(path):
        return
    try:
        with replacing(path):
            pass
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    """Leave either the old file or the whole new one."""
    with contextlib.nullcontext(path) if _is_stream(path) else replacing(path) as new:
        new.write_bytes(text.encode("utf-8", "backslashreplace"))


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()  # renaming over /dev/null or a pipe would destroy it


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path. What the block writes there takes the place of `path`, or of what that links to.

    It lies in a private folder until then, so nobody can open it before it has the old file's permissions.
    """
    target = path.resolve()
    folder = target.with_name(f".whynan-{os.urandom(6).hex()}")
    folder.mkdir(0o700)
    new = folder / path.name
    try:
        yield new
        if new.is_dir():
            (new / _FOLDER_MARK).touch()
        if new.is_dir() == target.is_dir() and new.exists():
            copy_access(target, new)
        if new.exists() and (is_saved_folder(target) or (new.is_dir() and target.is_file())):
            target.rename(folder / f"{path.name}.old")
        if new.exists():
            new.replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def is_saved_folder(path: Path) -> bool:
    """Whether `replacing` has put this folder there. No other folder is ever replaced."""
    return (path / _FOLDER_MARK).is_file()


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the mode, the group and the access list of `old`, if that exists. Root can keep the owner too."""
    if not old.exists():
        return
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError, AttributeError):  # Windows has no `chown`
            os.chown(new, owner, group)
    with contextlib.suppress(OSError, AttributeError):  # only Linux has `getxattr`
        os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    if new.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG  # those rights were given to other people
    with contextlib.suppress(PermissionError):  # some network file systems have no modes
        new.chmod(mode)
