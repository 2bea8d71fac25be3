"""Writes the files that users ask for: whole or not at all."""

from __future__ import annotations

import os
import platform
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from convswap.support.errors import InputError

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{12}(?P<mark>-[0-9a-f]{8})?(\.[^.]*)?")
_ABANDONED_AFTER = 3600  # seconds without a write


def check_writable(path: Path) -> None:
    """Fail now, not after minutes of work."""
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: permission denied")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path with the same suffix, which takes the place of `path` if the block succeeds."""
    path = Path(path)
    check_writable(path)
    try:
        if path.exists() and not path.is_file():
            yield path  # a pipe or a device must be written to, not replaced
            return
        target = path.resolve()
        with _writing_in(target.parent) as mark:
            partial = target.with_name(f".partial-{secrets.token_hex(6)}{mark}{path.suffix}")
            try:
                yield partial
                if target.exists():
                    shutil.copymode(target, partial)
                os.replace(partial, target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _writing_in(folder: Path) -> Iterator[str]:
    """Clears away what killed writers left, and yields a mark for the new partial file's name.

    Writers share a lock on the folder, which dies with them. It binds only this machine, so those
    that hold it mark their files with the machine's name. Any other file is judged by its age.
    """
    _delete_partials(folder)
    mark = ""
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            machine = f"-{zlib.crc32(os.fsencode(platform.node())):08x}"
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _delete_partials(folder, machine)
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                mark = machine
        yield mark


def _delete_partials(folder: Path, mark: str = "") -> None:
    """Those that are old, or that bear `mark`."""
    long_ago = time.time() - _ABANDONED_AFTER
    with suppress(OSError):
        for path in folder.glob(".partial-*"):
            name = _PARTIAL.fullmatch(path.name)
            with suppress(OSError):
                if name and (name["mark"] == mark or path.stat().st_mtime < long_ago):
                    path.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
