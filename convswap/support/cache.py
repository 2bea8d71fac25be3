"""The user's cache folder. It is only ever a shortcut: any fault in it costs time, nothing else."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

SECTIONS = ("kernels", "timings")
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("CONVSWAP_CACHE_DIR"):
        return Path(chosen)
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(base)) / "convswap"


def read(section: str, key: str) -> bytes | None:
    """The payload written under `key`, or None if it is missing or damaged."""
    path = _entry(section, key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    return payload if stored[:_DIGEST_BYTES] == _checksum(path, payload) else None


def write(section: str, key: str, payload: bytes) -> None:
    """Store atomically, so that killed and concurrent runs never leave half an entry."""
    path = _entry(section, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(path, payload) + payload)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)


def _entry(section: str, key: str) -> Path:
    return cache_folder() / section / hashlib.sha256(key.encode()).hexdigest()


def _checksum(path: Path, payload: bytes) -> bytes:
    # The name is included so that an intact entry under another key's name is refused too.
    return hashlib.sha256(path.name.encode() + payload).digest()
