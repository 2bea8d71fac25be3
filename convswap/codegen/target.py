"""The processor that code is generated for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

_CPU_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int  # float32 values in a vector
    registers: int
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 512 * 1024
    l3_bytes: int = 16 * 2**20

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


_chosen: ContextVar[Target | None] = ContextVar("target", default=None)


def current_target() -> Target:
    return _chosen.get() or host_target()


@contextlib.contextmanager
def generating_for(target: Target) -> Iterator[None]:
    """Generate code for `target`, such as the host with another vector width."""
    token = _chosen.set(target)
    try:
        yield
    finally:
        _chosen.reset(token)


@cache
def host_target() -> Target:
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # not every operating system lists them
        features = llvm.FeatureMap()
    if features.get("avx512f"):
        lanes, registers = 16, 32
    elif triple.startswith("x86_64"):
        lanes, registers = (8 if features.get("avx") else 4), 16
    else:
        lanes, registers = 4, 32
    cpu = llvm.get_host_cpu_name()
    return Target(triple, cpu, features.flatten(), lanes, registers, **_cache_sizes())


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for folder in _CPU_CACHES.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level = int((folder / "level").read_text())
            kibibytes = int((folder / "size").read_text().strip().removesuffix("K"))
            if level <= 3 and kibibytes and "Instruction" not in (folder / "type").read_text():
                sizes[f"l{level}_bytes"] = kibibytes * 1024
    return sizes
