"""What an export holds, and its handle: the layout, and the code of its threads."""

import enum
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convswap.backends.cpu.codegen.memory import CACHE_LINE, round_up
from convswap.backends.cpu.codegen.sequencer import Call
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Int, Pointer
from convswap.backends.cpu.export.function import Callee, Function
from convswap.backends.cpu.program import Program
from convswap.ir.types import Port


@dataclass(frozen=True)
class Launch:
    """One program's turn."""

    program: Program
    buffers: tuple[int, ...]  # of its inputs and then its outputs
    micro_batch: int = 0  # 0 for all that there are
    per_thread: bool = False
    size: int = 0  # the number of the input size that it serves


@dataclass(frozen=True)
class Size:
    """The caller's buffers at one planned input size."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @property
    def ports(self) -> tuple[Port, ...]:
        return (*self.inputs, *self.outputs)


@dataclass(frozen=True)
class Bundle:
    """Buffers are numbered: the inputs, the outputs, then those that lie between programs."""

    name: str
    target: Target
    sizes: tuple[Size, ...]
    launches: tuple[Launch, ...]
    planned_batch: int

    @cached_property
    def inner_bytes(self) -> dict[int, int]:
        """For one image, of each buffer that is not the caller's."""
        return {
            buffer: type_.image_bytes
            for launch in self.launches
            for buffer, type_ in zip(
                launch.buffers, (*launch.program.inputs, *launch.program.outputs), strict=True
            )
            if buffer >= len(self.sizes[0].ports)
        }

    @cached_property
    def fingerprint(self) -> int:
        """Tells the binding whether the library that it loaded was written with it."""
        checksum = zlib.crc32(ascii((self.target, self.sizes)).encode())
        for launch in self.launches:
            checksum = zlib.crc32(repr((launch.buffers, launch.program.calls)).encode(), checksum)
            for constant in launch.program.constants:
                checksum = zlib.crc32(np.ascontiguousarray(constant).data, checksum)
        return checksum


def fingerprint_symbol(name: str) -> str:
    return f"{name}_convswap_fingerprint"


_LINE_WORDS = CACHE_LINE // 8


class Handle(enum.IntEnum):
    """64-bit words."""

    BYTES = 0
    THREADS = 1  # those that were started, and the caller's
    PROCESS = 2  # in which they were started
    ROUND = 3  # the most images that go through all the programs together
    TEAM = 4  # the threads that work on this round, or 0 to end them
    BUSY = 5  # the process whose call is using it, or 0
    CLIPPING = 6  # the address of a counter for each image of a round
    SIZE = 7  # the number of this round's input size
    FINISHED = 8  # workers that are through with this round, on a cache line of its own
    CALLS = 16


class Worker(enum.IntEnum):
    SEMAPHORE = 0  # room for any C library's sem_t
    THREAD = 8
    HANDLE = 9
    NUMBER = 10
    WORDS = 16


def call_start(bundle: Bundle, launch: int) -> int:
    """The word at which the sequencer's call for this launch lies. The workers follow the last."""
    earlier = bundle.launches[:launch]
    return Handle.CALLS + sum(round_up(Call.TENSORS + len(e.buffers), _LINE_WORDS) for e in earlier)


def worker_start(bundle: Bundle, number: Index) -> Index:
    """Workers count from 1, since thread 0 is the caller's."""
    return call_start(bundle, len(bundle.launches)) + (number - 1) * int(Worker.WORDS)


def calls_of(bundle: Bundle, handle: Pointer) -> list[Pointer]:
    return [handle + call_start(bundle, number) for number in range(len(bundle.launches))]


def calls_symbol(launch: int) -> str:
    return f"convswap.calls.{launch}"


# The code of a handle's threads, which run every program once for each round of images.

SEQUENCER = Callee("convswap.sequencer", "void", ("ptr", "i64", "i64"))
_SERVE = Callee("convswap.serve", "ptr", ("ptr",))
# Waking a thread takes tens of microseconds, which calls in quick succession need not pay.
_AWAKE_NANOSECONDS = 500_000
_CLOCK_MONOTONIC, _SIG_SETMASK, _SIGSET_BYTES = 1, 2, 128


def worker_source(bundle: Bundle) -> str:
    f = Function(bundle.target, _SERVE)
    worker = f.arguments[0].pointer("i64")
    handle = worker[Worker.HANDLE].pointer("i64")
    with f.loop() as stop_if:
        _wait(f, worker + Worker.SEMAPHORE)
        stop_if(handle[Handle.TEAM].equals(0))
        _work(f, bundle, handle, worker[Worker.NUMBER])
        f.atomic("add", handle + Handle.FINISHED, 1)
    return f.source()


def start_workers(f: Function, bundle: Bundle, handle: Int, threads: Int) -> None:
    """As many as can be started. They block all signals, which are the application's."""
    fields, blocked, before = (
        handle.pointer("i64"),
        f.buffer(_SIGSET_BYTES),
        f.buffer(_SIGSET_BYTES),
    )
    fields[Handle.THREADS], fields[Handle.PROCESS] = 1, f.run("getpid")
    f.run("sigfillset", blocked)
    f.run("pthread_sigmask", _SIG_SETMASK, blocked, before)
    with f.loop() as stop_if:
        number = fields[Handle.THREADS]
        stop_if(number.equals(threads))
        worker = fields + worker_start(bundle, number)
        worker[Worker.HANDLE], worker[Worker.NUMBER] = handle, number
        f.run("sem_init", worker + Worker.SEMAPHORE, 0, 0)
        stop_if(f.run("pthread_create", worker + Worker.THREAD, 0, f.address(_SERVE), worker) > 0)
        fields[Handle.THREADS] = number + 1
    f.run("pthread_sigmask", _SIG_SETMASK, before, 0)


def live_threads(f: Function, handle: Pointer) -> Int:
    """A forked child has its parent's handles, but none of their workers."""
    same_process = f.run("getpid").equals(handle[Handle.PROCESS])
    return f.select(same_process, handle[Handle.THREADS], f.integer(1))


def run_round(f: Function, bundle: Bundle, handle: Pointer, team: Int) -> None:
    """Ends only when no worker reads the calls any more."""
    handle[Handle.TEAM], handle[Handle.FINISHED] = team, 0
    for number in f.range(1, team):
        f.run("sem_post", handle + worker_start(bundle, number) + Worker.SEMAPHORE)
    _work(f, bundle, handle, f.integer(0))
    with f.loop() as stop_if:
        stop_if(f.atomic("add", handle + Handle.FINISHED, 0).equals(team - 1))
        f.run("sched_yield")  # they have all arrived, and have only to say so


def stop_workers(f: Function, bundle: Bundle, handle: Pointer) -> None:
    handle[Handle.TEAM] = 0
    for number in f.range(1, live_threads(f, handle)):
        worker = handle + worker_start(bundle, number)
        f.run("sem_post", worker + Worker.SEMAPHORE)
        f.run("pthread_join", worker[Worker.THREAD], 0)
        f.run("sem_destroy", worker + Worker.SEMAPHORE)


def _work(f: Function, bundle: Bundle, handle: Pointer, thread: Int) -> None:
    """The sequencer returns when all its work is done, so the next program finds its inputs."""
    for launch, call in zip(bundle.launches, calls_of(bundle, handle), strict=True):
        with f.when(handle[Handle.SIZE].equals(launch.size)):
            f.run(SEQUENCER, call, thread, handle[Handle.TEAM])


def _wait(f: Function, semaphore: Pointer) -> None:
    time = f.stack("i64", 2)

    def now() -> Int:
        f.run("clock_gettime", _CLOCK_MONOTONIC, time)
        return time[0] * 10**9 + time[1]

    bedtime = now() + _AWAKE_NANOSECONDS
    with f.loop() as stop_if:
        for awake in f.either(now() < bedtime):
            stop_if(f.run("sem_trywait" if awake else "sem_wait", semaphore).equals(0))
        f.run("sched_yield")
