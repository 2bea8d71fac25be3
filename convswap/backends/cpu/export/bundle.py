"""What an export holds, and how its handle is laid out."""

import enum
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convswap.backends.cpu.codegen.memory import CACHE_LINE, round_up
from convswap.backends.cpu.codegen.sequencer import Call
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Pointer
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
