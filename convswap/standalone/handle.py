"""The layout of a handle: one mapping with its own fields, each launch's call, and its workers."""

from __future__ import annotations

import enum

from convswap.codegen.memory import CACHE_LINE, round_up
from convswap.codegen.sequencer import Call
from convswap.codegen.values import Index, Pointer
from convswap.standalone.bundle import Bundle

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
