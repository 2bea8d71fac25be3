"""The length of the ticks in which the sequencer times kernels."""

from __future__ import annotations

import ctypes
import time
from functools import cache

from convswap.codegen.builder import Builder
from convswap.codegen.compiler import compile_source
from convswap.codegen.sequencer import read_ticks
from convswap.codegen.target import host_target


@cache
def seconds_per_tick() -> float:
    b = Builder(host_target(), ["ptr"])
    b.pointer_parameter(0, "i64")[0] = read_ticks(b)
    code = compile_source(b.source(), b.target)
    read, ticks = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address), ctypes.c_int64()

    def both_clocks() -> tuple[float, float, int]:
        before = time.perf_counter()
        read(ctypes.addressof(ticks))
        return time.perf_counter() - before, before, ticks.value

    # The quickest of several readings is one that nothing interrupted.
    _, start, first = min(both_clocks() for _ in range(5))
    time.sleep(0.01)
    _, end, last = min(both_clocks() for _ in range(5))
    return (end - start) / max(last - first, 1)
