"""The processor that code is generated for."""

from __future__ import annotations

import contextlib
import platform
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from convswap.support.errors import InputError, unknown
from convswap.support.threads import usable_threads

CPU_INFO = Path("/proc/cpuinfo")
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
    threads: int = 1  # that tilings are chosen for; kernels run on any number
    dot: str = "pairs"  # how it multiplies bytes: a row of the table in `dot.py`

    @classmethod
    def of(cls, triple: str, cpu: str, features: str, **sizes: int) -> Target:
        listed = features.split(",")
        if triple.startswith("x86_64"):
            wide = "+avx512f" in listed
            lanes, registers = (16, 32) if wide else (8 if {"+avx", "+avx2"} & {*listed} else 4, 16)
            dot = "vnni" if ("+avx512vnni" if wide else "+avxvnni") in listed else "pairs"
        else:
            lanes, registers, dot = 4, 32, "signed"
            # A server processor's name turns SVE on, even where the system hides it.
            features = ",".join(filter(None, [*listed, "-sve", "-sve2"]))
        return cls(triple, cpu, features, lanes, registers, dot=dot, **sizes)

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def issue_bound(self) -> bool:
        """Whether a loop's other instructions delay its products. Zen has slots to spare."""
        return self.x86 and not self.cpu.startswith("znver")

    @property
    def has_spare_adders(self) -> bool:
        """Whether vector sums have units of their own, which a loop of products leaves idle."""
        return self.cpu.startswith("znver")

    @property
    def has_bfloat16(self) -> bool:
        return self.lanes == 16 and self.has("avx512bf16")

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def x86_intrinsic(self, sse: str, avx2: str, avx512: str) -> str | None:
        """The full name of the one for this vector width, if the processor has it."""
        names = {4: sse, 8: avx2, 16: avx512}
        needs = {4: ("ssse3", "avx2"), 8: ("avx2",), 16: ("avx512bw",)}[self.lanes]
        return f"llvm.x86.{names[self.lanes]}" if any(map(self.has, needs)) else None


_AVX2 = "+avx2,+fma"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_NAMED = {
    "avx2": (_X86, "x86-64", _AVX2),
    "avx512": (_X86, "x86-64", _AVX512),
    "avx512-vnni": (_X86, "x86-64", f"{_AVX512},+avx512vnni"),
    "avx512-bf16": (_X86, "x86-64", f"{_AVX512},+avx512vnni,+avx512bf16"),
    "aarch64": (_ARM, "generic", "+neon,+dotprod"),
}
TARGET_NAMES = tuple(_NAMED)


def named_target(name: str, threads: int = 1) -> Target:
    """For any processor with those instructions."""
    if name not in _NAMED:
        raise InputError(unknown("target", str(name), TARGET_NAMES))
    return Target.of(*_NAMED[name], threads=threads)


def host_target() -> Target:
    """This processor, with the threads that it may use at the moment."""
    return _host_target(usable_threads())


@cache
def _host_target(threads: int) -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # not every operating system lists them
        features = ""
    if _has_arm_dot_products():
        features += ",+dotprod"
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    return Target.of(triple, cpu, features, threads=threads, **_cache_sizes())


def _has_arm_dot_products() -> bool:
    """LLVM leaves them out of the host's features."""
    try:
        return "asimddp" in CPU_INFO.read_text(errors="replace").split()
    except OSError:
        return (sys.platform, platform.machine()) == ("darwin", "arm64")


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for folder in _CPU_CACHES.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level = int((folder / "level").read_text())
            kibibytes = int((folder / "size").read_text().strip().removesuffix("K"))
            if level <= 3 and kibibytes and "Instruction" not in (folder / "type").read_text():
                sizes[f"l{level}_bytes"] = kibibytes * 1024
    return sizes
