"""Gathers a bundle's code, weights and tables into one object file, and links it."""

import hashlib
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.compiler import linked_object
from convswap.backends.cpu.codegen.memory import CACHE_LINE, round_up
from convswap.backends.cpu.codegen.sequencer import sequencer_source
from convswap.backends.cpu.codegen.target import Target, host_target
from convswap.backends.cpu.export.bundle import (
    SEQUENCER,
    Bundle,
    calls_symbol,
    fingerprint_symbol,
    worker_source,
)
from convswap.backends.cpu.export.interface import public_functions
from convswap.backends.cpu.export.machine import check_sources, usable_threads_source
from convswap.support.errors import InputError

# Code reaches its data through signed 32-bit distances.
MOST_WEIGHT_BYTES = 2_000_000_000
_WEIGHTS = "convswap.weights"
# The weights are compiled as this mark and zeros, since LLVM is slow to read them as text.
_MARK = hashlib.sha512(_WEIGHTS.encode()).digest()


def digest(constant: NDArray) -> bytes:
    return hashlib.sha256(constant.tobytes()).digest()


class Tables:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._size = bundle, len(_MARK)
        self._starts: list[list[int]] = []
        placed: dict[bytes, int] = {}  # sizes share their weights
        for launch in bundle.launches:
            self._starts.append([])
            for constant in launch.program.constants:
                start = placed.setdefault(digest(constant), self._size)
                self._starts[-1].append(start)
                self._size = max(self._size, start + round_up(constant.nbytes, CACHE_LINE))
        if self._size > MOST_WEIGHT_BYTES:
            raise InputError(
                f"its packed weights take {self._size:,} bytes, and an export holds at most "
                f"{MOST_WEIGHT_BYTES:,}"
            )

    def source(self) -> str:
        bundle = self._bundle
        kernels = {name for launch in bundle.launches for name in launch.program.kernels}
        mark, zeros = f"[{len(_MARK)} x i8]", f"[{self._size - len(_MARK)} x i8]"
        escaped = "".join(f"\\{byte:02x}" for byte in _MARK)
        weights = f'{{{mark}, {zeros}}} {{{mark} c"{escaped}", {zeros} zeroinitializer}}'
        lines = [
            *(f"declare void @{name}(ptr, ptr, i64, i64, i64, ptr)" for name in sorted(kernels)),
            f"@{_WEIGHTS} = constant {weights}, align {CACHE_LINE}",
            f"@{fingerprint_symbol(bundle.name)} = constant i32 {bundle.fingerprint}",
        ]
        for number, (launch, starts) in enumerate(zip(bundle.launches, self._starts, strict=True)):
            constants, words = f"convswap.constants.{number}", []
            for call in launch.program.calls:
                words += [_address(call.kernel), _address(constants, 8 * call.first_constant)]
                words += map(str, call.words)
            lines.append(_words(constants, [_address(_WEIGHTS, start) for start in starts]))
            lines.append(_words(calls_symbol(number), words))
        return "\n".join(lines)

    def fill(self, object_file: bytearray) -> None:
        """Put the weights in the place that `source` left for them."""
        first = object_file.index(_MARK)
        for launch, starts in zip(self._bundle.launches, self._starts, strict=True):
            for constant, start in zip(launch.program.constants, starts, strict=True):
                np.ndarray(constant.shape, constant.dtype, object_file, first + start)[...] = (
                    constant
                )


def _address(symbol: str, offset: int = 0) -> str:
    return f"ptrtoint (ptr getelementptr (i8, ptr @{symbol}, i64 {offset}) to i64)"


def _words(name: str, words: Sequence[str]) -> str:
    return f"@{name} = constant [{len(words)} x i64] [{', '.join(f'i64 {w}' for w in words)}]"


def object_file(bundle: Bundle) -> bytearray:
    target, tables, public = bundle.target, Tables(bundle), public_functions(bundle)
    entry_points = {SEQUENCER.name: sequencer_source(target)}
    for launch in bundle.launches:
        entry_points |= {name: kernel.source for name, kernel in launch.program.kernels.items()}
    modules = [
        tables.source(),
        *public.values(),
        worker_source(bundle),
        usable_threads_source(target),
        *check_sources(target),
    ]
    visible = {*public, fingerprint_symbol(bundle.name)}
    contents = bytearray(linked_object(entry_points, modules, visible, target))
    tables.fill(contents)
    return contents


def is_native(target: Target) -> bool:
    """Whether this machine is of the target's family, though it may lack some instructions."""
    return sys.platform == "linux" and _family(target) == _family(host_target())


def link(object_file: Path, library: Path, target: Target) -> str:
    """Why there is no library, or nothing if there is one. Both files are in one folder."""
    cross = [f"{_family(target)}-linux-gnu-{tool}" for tool in ("gcc", "ld")]
    names = ["cc", "gcc", "clang", "ld"] if is_native(target) else cross
    failures = []
    for name in filter(shutil.which, names):
        # Linking against this machine's C library would demand its version wherever this runs.
        soname = ["-soname", library.name]
        options = soname if name.endswith("ld") else ["-nostdlib", ",".join(["-Wl", *soname])]
        command = [name, "-shared", object_file.name, "-o", library.name, *options]
        done = subprocess.run(
            command, cwd=library.parent, capture_output=True, text=True, errors="replace"
        )
        if done.returncode == 0:
            return ""
        failures.append(f"{name} failed: {' '.join(done.stderr.split())[:300]}")
    return failures[0] if failures else f"no linker was found ({', '.join(names)})"


def _family(target: Target) -> str:
    return target.triple.partition("-")[0]
