"""Writes the files that users ask for, whole or not at all, and reads those that they type."""

import io
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convswap.support.errors import InputError

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{12}(\.[^.]*)?")
_ABANDONED_AFTER = 3600  # seconds without a write


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    """Turn a failure of the file system into an error that says "cannot `action`", and why."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {action}: {error.strerror or error}") from error


def check_writable(path: Path) -> None:
    """Fail now, not after minutes of work."""
    with trying_to(f"write {path}"):
        if path.is_dir():
            raise OSError("it is a folder")
        if not path.parent.is_dir():
            raise OSError(f"the folder {path.parent} does not exist")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise OSError("permission denied")


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path with the same suffix, which takes the place of `path` if the block succeeds."""
    path = Path(path)
    check_writable(path)
    with trying_to(f"write {path}"):
        if path.exists() and not path.is_file():
            yield path  # a pipe or a device must be written to, not replaced
            return
        target = path.resolve()
        _delete_abandoned(target.parent)
        partial = target.with_name(f".partial-{secrets.token_hex(6)}{path.suffix}")
        try:
            yield partial
            if target.exists():
                shutil.copymode(target, partial)
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)


def _delete_abandoned(folder: Path) -> None:
    """Clear away what killed writers left."""
    long_ago = time.time() - _ABANDONED_AFTER
    for path in folder.glob(".partial-*"):
        with suppress(OSError):
            if _PARTIAL.fullmatch(path.name) and path.stat().st_mtime < long_ago:
                path.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def read_typed_file(path: Path) -> str:
    """The text, with "\\n" for any line end. Errors leave it to the caller to name the file."""
    from bs4.dammit import UnicodeDammit  # slow to import, and seldom needed

    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
    # A byte order mark, then these in order. Statistical detectors misread short UTF-8 files.
    decoded = UnicodeDammit(raw or b"\n", user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or (text and decoded.contains_replacement_characters):
        raise InputError("not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    return io.StringIO(text, newline=None).read()
