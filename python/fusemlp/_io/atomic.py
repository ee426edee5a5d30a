"""Replaces a file in one step."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import time
from collections.abc import Iterable
from typing import Any, TypeAlias

Path: TypeAlias = str | os.PathLike[str]


def destination(path: Path) -> str:
    """The file that saving to `path` would make or replace."""
    path = os.path.realpath(os.fsdecode(path))
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"Cannot save to {path}: the folder {folder} does not exist.")
    if os.path.isdir(path):
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Add a file name.")
    if not os.path.exists(path):
        return path
    if not os.path.isfile(path):
        raise ValueError(f"Cannot save to {path}: saving would replace a device or a pipe.")
    # Renaming asks only for the folder's permission, and root may write to anything.
    is_writable = os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
    if not (is_writable and os.stat(path).st_mode & 0o222):
        raise PermissionError(errno.EACCES, "Cannot save over a write-protected file", path)
    return path


if sys.platform == "win32":

    def _copy_access_list(path: str, draft: str) -> None:
        """The draft would otherwise be open to all who may read the folder."""
        import ctypes

        api, size, access_list = ctypes.WinDLL("advapi32"), ctypes.c_ulong(2**17), 4
        room = ctypes.create_string_buffer(size.value)
        if api.GetFileSecurityW(path, access_list, room, size, ctypes.byref(size)):
            api.SetFileSecurityW(draft, access_list, room)


def _replace(draft: str, path: str) -> None:
    """Windows refuses while anyone has either file open, as a reader or a virus scanner may."""
    for pause in (0.001 * 2**x for x in range(11 * (sys.platform == "win32"))):
        with contextlib.suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(pause)
    return os.replace(draft, path)


def _takes_on_owner(draft: str, path: str) -> bool:
    """Gives the draft the file's owner, group and permissions, if this process may."""
    old, new = os.stat(path), os.stat(draft)
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(draft, old.st_uid, old.st_gid)
        except OSError:
            return False
    # Network shares and FAT drives refuse these, and give every file the same permissions.
    with contextlib.suppress(OSError):
        shutil.copystat(path, draft)
    with contextlib.suppress(OSError):
        os.utime(draft)
    return True


def _sync(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_atomically(path: Path, pieces: Iterable[Any]) -> None:
    """Whatever happens, `path` holds either its old contents or all of the new.

    The exception is another user's file, which keeps its owner only if it is written in place. That
    is done once the new contents are safe in a draft, which stays if the copy fails.
    """
    path = destination(path)
    exists = os.path.exists(path)
    mode = 0o600 if exists else 0o666  # less the umask
    draft = os.path.join(os.path.dirname(path), f".fusemlp-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if sys.platform == "win32" and exists:
                _copy_access_list(path, draft)
            file.writelines(pieces)
            _sync(file)
        if not exists or _takes_on_owner(draft, path):
            _replace(draft, path)
            return
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        raise
    with open(draft, "rb") as source, open(path, "r+b") as file:
        shutil.copyfileobj(source, file)
        file.truncate()
        _sync(file)
    os.unlink(draft)
