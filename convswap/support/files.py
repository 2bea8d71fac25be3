"""Writes the files that users ask for: whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from convswap.support.errors import InputError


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
        partial = target.with_name(f".partial-{secrets.token_hex(6)}{path.suffix}")
        try:
            yield partial
            if target.exists():
                shutil.copymode(target, partial)
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
