"""Remembers measurements between runs, for as long as nothing that they depend on changes."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import torch

from convswap.codegen.target import host_target
from convswap.ir.plan import Candidate, Choice
from convswap.support import cache as disk
from convswap.support.gpu import gpu_fingerprint


def recall(device: str, *key: object) -> Any:
    """What `remember` stored under the same key on the same set-up, or None."""
    stored = disk.read("timings", _full_key(device, key))
    return None if stored is None else json.loads(stored, object_hook=_decode)


def remember(value: object, device: str, *key: object) -> None:
    """`value` is JSON data that may hold candidates and choices."""
    disk.write("timings", _full_key(device, key), json.dumps(value, default=asdict).encode())


def _decode(fields: dict[str, Any]) -> object:
    if "failed_parity" in fields:
        return Candidate(**fields)
    return Choice(**fields) if "lossy" in fields else fields


def _full_key(device: str, key: object) -> str:
    machine: list[object] = [
        host_target(),
        torch.get_num_threads(),
        torch.backends.mkldnn.enabled,
    ]
    if device == "cuda":
        machine.append(gpu_fingerprint())
    return repr((machine, torch.__version__, llvmlite.__version__, _source_digest(), key))


@cache
def _source_digest() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
