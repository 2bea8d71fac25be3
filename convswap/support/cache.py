"""The user's cache folder. It is only ever a shortcut: any fault in it costs time, nothing else."""

import contextlib
import hashlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path

SECTIONS = ("kernels", "timings", "models")
MOST_BYTES = 256_000_000
_BLOCK = 4096  # what the smallest file takes of a disk
_ABANDONED_AFTER = 3600  # seconds
# CONVSWAP_CACHE_DIR may point at a folder with other things in it, and those must survive.
_OWN_FILE = re.compile(r"[0-9a-f]{64}|tmp\w+\.partial")
_DIGEST_BYTES = hashlib.sha256().digest_size
# By folder, the bytes that this process may write before it looks at the total again.
_room: dict[Path, int] = {}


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
    with contextlib.suppress(OSError):
        os.utime(path)  # what was used last is deleted last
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
    folder = cache_folder()
    _room[folder] = _room.get(folder, 0) - _on_disk(_DIGEST_BYTES + len(payload))
    if _room[folder] < 0:
        _room[folder] = MOST_BYTES // 10
        _trim(MOST_BYTES - _room[folder])


def entries(section: str) -> dict[Path, os.stat_result]:
    found = {}
    with contextlib.suppress(OSError):
        for path in (cache_folder() / section).iterdir():
            if _OWN_FILE.fullmatch(path.name):
                with contextlib.suppress(OSError):  # another run may have just replaced it
                    found[path] = path.stat()
    return found


def _trim(most_bytes: int) -> None:
    """Keep the entries that were used last, and nothing that a killed run left."""
    found = {path: stat for section in SECTIONS for path, stat in entries(section).items()}
    total, long_ago = 0, time.time() - _ABANDONED_AFTER
    for path, stat in sorted(found.items(), key=lambda item: -item[1].st_mtime_ns):
        total += _on_disk(stat.st_size)
        if total > most_bytes or (path.suffix and stat.st_mtime < long_ago):
            with contextlib.suppress(OSError):
                path.unlink()


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _entry(section: str, key: str) -> Path:
    return cache_folder() / section / hashlib.sha256(key.encode()).hexdigest()


def _checksum(path: Path, payload: bytes) -> bytes:
    # The name is included so that an intact entry under another key's name is refused too.
    return hashlib.sha256(path.name.encode() + payload).digest()
