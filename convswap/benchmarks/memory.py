"""How much memory a call takes, and whether a cell fits before it is tried."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch

from convswap.support.errors import InputError


def require_memory(needed: float, device: str) -> None:
    """Linux kills a process that takes too much instead of failing its allocation."""
    available = available_bytes(device)
    if needed > available:
        raise InputError(
            f"too large for memory: needs about {needed / 2**30:.1f} GiB, "
            f"and {available / 2**30:.1f} GiB are free"
        )


def available_bytes(device: str) -> float:
    if device.startswith("cuda"):
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    limits = [math.inf]
    with contextlib.suppress(OSError):
        found = re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
        limits += [int(kibibytes) * 1024 for kibibytes in found]
    with contextlib.suppress(OSError, ValueError):  # a container with no limit says "max"
        group = Path("/sys/fs/cgroup")
        used = re.findall(r"^anon (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
        limits.append(int((group / "memory.max").read_text()) - sum(map(int, used)))
    return min(limits)


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """The most that `call` holds at once from PyTorch's allocator, its result included."""
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints as it starts
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        call()
    assert profiler.kineto_results is not None
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
