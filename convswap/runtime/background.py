"""Does slow work on another thread, without holding up the caller's calls, forks or exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar

import torch

from convswap.runtime.launch import set_own_threads
from convswap.support.threads import quota_threads

Result = TypeVar("Result")
# It yields wherever it can be abandoned, and holds no lock there.
Work = Generator[None, None, Result]

# A thread that wants the interpreter lock would otherwise wait 5 ms for it, after each operation.
_RUN_SECONDS, _REST_SECONDS = 150e-6, 300e-6
_NICENESS = 5


def finish(work: Work[Result]) -> Result:
    """On this thread, at once."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value


def advance(work: Work[Result], seconds: float) -> Result | None:
    """On this thread, for one step or about that long. None until it is finished."""
    deadline = time.perf_counter() + seconds
    try:
        next(work)
        while time.perf_counter() < deadline:
            next(work)
    except StopIteration as end:
        return end.value
    return None


def is_busy() -> bool:
    return _turn.locked()


@contextlib.contextmanager
def leaving_a_processor() -> Iterator[None]:
    """For the running job. A team that shared one with it would stall at every barrier."""
    threads, processors = torch.get_num_threads(), quota_threads() or _processors()
    set_own_threads(max(min(threads, processors - 1), 1))
    try:
        yield
    finally:
        set_own_threads(threads)


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Job(Generic[Result]):
    """Jobs run one at a time. One that nobody holds any more is abandoned."""

    def __init__(self, work: Work[Result]) -> None:
        self.result: Result | None = None
        self.failure = ""
        self.seconds = 0.0
        arguments = (work, weakref.ref(self))
        self._thread = threading.Thread(None, _run, "convswap builder", arguments, daemon=True)
        if not _closing:
            try:
                self._thread.start()
                _threads.add(self._thread)
            except RuntimeError as error:  # the system has no thread to spare
                self.failure = str(error)

    @property
    def running(self) -> bool:
        """It ends with a result, with a failure, or with neither in a forked child."""
        return self._thread.is_alive()

    def wait(self) -> None:
        if self.running:
            self._thread.join()


def _run(work: Work[Result], owner: Callable[[], Job[Result] | None]) -> None:
    if sys.platform == "linux":  # elsewhere it would apply to the whole process
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)
    with _turn, torch.no_grad():
        sys.settrace(_resting_often())
        result, failure, start = None, "", time.perf_counter()
        try:
            with _step:
                set_own_threads(1)
            while owner() is not None and not _closing:
                with _step:
                    next(work)
                time.sleep(_REST_SECONDS)  # a fork may be waiting
        except StopIteration as end:
            result = end.value
        except Exception as error:  # the owner carries on without
            failure = f"{type(error).__name__}: {error}"
        with _step:
            work.close()
        if job := owner():
            job.result, job.failure, job.seconds = result, failure, time.perf_counter() - start


def _resting_often() -> Callable[..., None]:
    """A trace function, which Python calls as each function starts."""
    due = 0.0

    def rest(*_: object) -> None:
        nonlocal due
        if time.perf_counter() > due:
            time.sleep(_REST_SECONDS)
            due = time.perf_counter() + _RUN_SECONDS

    return rest


@atexit.register
def _close() -> None:
    """A thread that is inside torch or LLVM while they are torn down would abort the process."""
    global _closing
    _closing = True
    for thread in list(_threads):
        thread.join()


def _after_fork() -> None:
    global _turn
    _turn = threading.Lock()
    _step.release()


_closing = False
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
# A fork waits for the end of a step, so that the child inherits no lock that a job holds.
_turn, _step = threading.Lock(), threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_step.acquire, after_in_parent=_step.release, after_in_child=_after_fork
    )
