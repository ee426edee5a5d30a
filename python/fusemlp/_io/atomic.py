"""Writes a file atomically, by renaming a temporary file over it."""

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
    """Returns the real path that a save to `path` would write, or raises if it may not."""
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
    # A rename would ignore the file's write protection, and so would os.access for root.
    is_writable = os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
    if not (is_writable and os.stat(path).st_mode & 0o222):
        raise PermissionError(errno.EACCES, "Cannot save over a write-protected file", path)
    return path


if sys.platform == "win32":

    def _copy_access_list(path: str, temporary: str) -> None:
        """Copies the file's access list, as the temporary file would inherit the folder's."""
        import ctypes

        api, size, access_list = ctypes.WinDLL("advapi32"), ctypes.c_ulong(2**17), 4
        descriptor = ctypes.create_string_buffer(size.value)
        if api.GetFileSecurityW(path, access_list, descriptor, size, ctypes.byref(size)):
            api.SetFileSecurityW(temporary, access_list, descriptor)


def _replace(temporary: str, path: str) -> None:
    """Renames the file. Windows refuses while either is open, so there it retries for 2 seconds."""
    retries = 11 if sys.platform == "win32" else 0
    for attempt in range(retries):
        with contextlib.suppress(PermissionError):
            return os.replace(temporary, path)
        time.sleep(0.001 * 2**attempt)
    return os.replace(temporary, path)


def _copy_ownership(temporary: str, path: str) -> bool:
    """Copies the file's owner, group and permissions. Returns False if the owner cannot be set."""
    old, new = os.stat(path), os.stat(temporary)
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(temporary, old.st_uid, old.st_gid)
        except OSError:
            return False
    # Network shares and FAT drives refuse these calls, and give every file the same permissions.
    with contextlib.suppress(OSError):
        shutil.copystat(path, temporary)
    with contextlib.suppress(OSError):
        os.utime(temporary)
    return True


def _sync(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_atomically(path: Path, pieces: Iterable[Any]) -> None:
    """Writes the pieces so that, after any failure, `path` has its old contents or all the new.

    The exception is another user's file, which keeps its owner only if it is written in place. That
    is done once the new contents are safe in a temporary file, which stays if the copy fails.
    """
    path = destination(path)
    exists = os.path.exists(path)
    mode = 0o600 if exists else 0o666  # the system applies the umask
    temporary = os.path.join(os.path.dirname(path), f".fusemlp-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if sys.platform == "win32" and exists:
                _copy_access_list(path, temporary)
            file.writelines(pieces)
            _sync(file)
        if not exists or _copy_ownership(temporary, path):
            _replace(temporary, path)
            return
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
        raise
    with open(temporary, "rb") as source, open(path, "r+b") as file:
        shutil.copyfileobj(source, file)
        file.truncate()
        _sync(file)
    os.unlink(temporary)
