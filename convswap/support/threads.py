"""How many threads are worth running. torch counts the host's cores, and ignores a CPU quota."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TypeVar

import torch

from convswap.support.text import IN_COMMAND

T = TypeVar("T")
PROCESS = Path("/proc/self")
SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")
# By file system type, the files of a group that together hold its quota and then its period.
_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def usable_threads() -> int:
    """torch's thread count, capped by the CPU quota. Cheap enough for every call of a model."""
    threads = torch.get_num_threads()
    return min(threads, quota_threads() or threads)


@cache
def quota_threads() -> int | None:
    """The tightest quota on this process or a group above it, in whole CPUs rounded up."""
    try:
        quotas = [_quota(group, files) for group, files in _control_groups()]
    except (OSError, ValueError):  # not Linux, or a sandbox that hides these files
        return None
    return min(filter(None, quotas), default=None)


def quota_warning() -> str:
    """Empty unless torch's own operations run more threads than the quota pays for."""
    threads, usable = torch.get_num_threads(), usable_threads()
    if threads == usable:
        return ""
    how = (
        f"pass --threads {usable}" if IN_COMMAND.get() else f"call torch.set_num_threads({usable})"
    )
    return (
        f"PyTorch uses {threads} threads, but the CPU quota here allows {usable}. The surplus is "
        f"throttled, which slows calls and distorts speedups. Set OMP_NUM_THREADS={usable} or "
        f"{how}."
    )


@contextmanager
def switched(switch: ContextVar[T], value: T) -> Iterator[T]:
    """Sets it for this thread, inside the block."""
    token = switch.set(value)
    try:
        yield value
    finally:
        switch.reset(token)


@cache
def warn_once(message: str) -> None:
    # Python's own record of past warnings is lost whenever a library changes the filters.
    if message:
        warnings.warn(message, stacklevel=3)


def seconds_kept_waiting() -> float:
    """How long this thread has been ready to run without a processor. Only Linux tells."""
    try:
        return int(SCHEDULER_STATISTICS.read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def _control_groups() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The folders of this process's groups and their parents, as far up as they are mounted."""
    own = {}
    for line in (PROCESS / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (PROCESS / "mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, source = line.partition(" - ")
        if (kind := source.partition(" ")[0]) in own:
            root, mount_point = mount.split(" ")[3:5]
            # A container may have just its own group mounted, under a name that it cannot see.
            inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            for group in (inside, *inside.parents):
                yield Path(mount_point, group), _QUOTA_FILES[kind]


def _quota(group: Path, files: tuple[str, ...]) -> int | None:
    try:
        quota, period = " ".join((group / name).read_text() for name in files).split()
    except OSError:  # the root group, or one without the CPU controller
        return None
    return None if quota in ("max", "-1") else math.ceil(int(quota) / int(period))
