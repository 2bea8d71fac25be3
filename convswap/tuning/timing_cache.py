"""Remembers measurements between runs, for as long as nothing that they depend on changes."""

import hashlib
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from convswap.backends.base import Backend
from convswap.ir.plan import Candidate, Choice
from convswap.support import cache as disk


def recall(backend: Backend, *key: object) -> Any:
    """What `remember` stored under the same key on the same set-up, or None."""
    stored = disk.read("timings", full_key(backend, key))
    return None if stored is None else json.loads(stored, object_hook=_decode)


def remember(value: object, backend: Backend, *key: object) -> None:
    """`value` is JSON data that may hold candidates and choices."""
    disk.write("timings", full_key(backend, key), json.dumps(value, default=asdict).encode())


def _decode(fields: dict[str, Any]) -> object:
    if "failed_parity" in fields:
        return Candidate(**fields)
    return Choice(**fields) if "lossy" in fields else fields


def full_key(backend: Backend, key: object) -> str:
    return repr((backend.fingerprint(), _source_digest(), key))


@cache
def _source_digest() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
