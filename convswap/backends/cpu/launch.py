"""Runs a native `worker(call, thread, threads)` on a team of threads."""

import contextlib
import ctypes
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache

import torch

from convswap.backends.cpu.codegen.builder import Builder
from convswap.backends.cpu.codegen.compiler import MachineCode, compile_source
from convswap.backends.cpu.codegen.sequencer import read_ticks
from convswap.backends.cpu.codegen.target import host_target
from convswap.backends.cpu.codegen.values import Int, Value
from convswap.support.timer import NATIVE_SECONDS

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

_forked = False
_idle: list[queue.SimpleQueue] = []  # the job queue of each plain thread that no call is using


def launch(worker: MachineCode, call: int, threads: int) -> None:
    """Return once every thread has. The team may be smaller than `threads`, never larger."""
    start = time.perf_counter()
    if threads == 1:
        _Worker(worker.address)(call, 0, 1)
    elif not _forked and (run_on_pool := torch_pool()):
        run_on_pool(worker.address, call, threads)
    else:
        _run_on_plain_threads(_Worker(worker.address), call, threads)
    if (launches := NATIVE_SECONDS.get()) is not None:
        launches.append(time.perf_counter() - start)


@contextlib.contextmanager
def fork_safe_torch() -> Iterator[None]:
    """In a forked child, keep torch's operations off the OpenMP pool, where they would hang."""
    threads = torch.get_num_threads()
    if not _forked or threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def is_forked() -> bool:
    return _forked


@cache
def waiting_functions() -> tuple[int, int]:
    """The addresses of those that sleep and that yield."""
    if sys.platform == "win32":  # whose shortest sleep is a millisecond
        return (_address(ctypes.windll.kernel32.SwitchToThread),) * 2
    return _address(ctypes.CDLL(None).usleep), _address(ctypes.CDLL(None).sched_yield)


@cache
def torch_pool() -> Callable[[int, int, int], None] | None:
    """Launches on torch's OpenMP threads, if any. A second pool would spin against them."""
    try:
        # Looking through torch's library finds its OpenMP runtime and no other package's.
        library = ctypes.CDLL(torch._C.__file__)
        parallel = library.GOMP_parallel
        queries = [_address(library.omp_get_thread_num), _address(library.omp_get_num_threads)]
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    b = Builder(host_target(), ["ptr"])
    job = b.pointer_parameter(0, "i64")
    thread, team = (
        b.emit(Int, "i64", f"sext {b.call(Value, 'i32', job[i].pointer())} to i64") for i in (2, 3)
    )
    b.call(Value, "void", job[0].pointer(), job[1].pointer(), thread, team)
    entry = compile_source(b.source(), b.target)

    def run(worker: int, call: int, threads: int) -> None:
        parallel(entry.address, (ctypes.c_int64 * 4)(worker, call, *queries), threads, 0)

    return run


def _run_on_plain_threads(worker: Callable[..., None], call: int, threads: int) -> None:
    """Python threads run in parallel here, because ctypes releases the interpreter lock."""
    # Members wait for each other at the end, so each needs a thread to itself.
    helpers = [_take_thread() for _ in range(threads - 1)]
    finished = [threading.Event() for _ in helpers]
    for thread, jobs in enumerate(helpers, 1):
        jobs.put((worker, (call, thread, threads), finished[thread - 1]))
    try:
        worker(call, 0, threads)
    finally:
        for event in finished:
            event.wait()
        _idle.extend(helpers)


def _take_thread() -> queue.SimpleQueue:
    with contextlib.suppress(IndexError):
        return _idle.pop()
    jobs: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_serve, args=(jobs,), daemon=True, name="convswap").start()
    return jobs


def _serve(jobs: queue.SimpleQueue) -> None:
    while True:
        worker, arguments, finished = jobs.get()
        worker(*arguments)
        finished.set()


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _after_fork() -> None:
    """A child inherits OpenMP's record of its threads but not the threads, and would hang."""
    global _forked
    _forked = True
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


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
