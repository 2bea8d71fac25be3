"""The native loop that runs a table of kernels inside one parallel region.

It takes the batch a few images at a time through every kernel, so that activations stay in cache.
Either the whole team works on each pass, with a barrier after each kernel, or each thread takes
whole passes for itself, with no barriers. Images left over from that go to the whole team.
A thread with passes of its own takes the opening kernels, whose maps are largest, image by image.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from functools import cache

from convswap.backends.cpu.codegen.builder import Builder
from convswap.backends.cpu.codegen.kernel import CLIPPING_WORD, MAX_TENSORS
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Int, Pointer, Value

_SPINS_BEFORE_YIELDING = 500
_X86_FLUSH_SUBNORMALS = 0x8040  # MXCSR's FTZ and DAZ


class Call(enum.IntEnum):
    """The 64-bit words that describe one call. Sizes are in bytes."""

    KERNEL_CALLS = 0
    KERNEL_CALL_COUNT = 1
    BATCH = 2
    MICRO_BATCH = 3
    PER_THREAD = 4
    ARENA = 5
    ARENA_SIZE = 6  # of one pass
    SCRATCH = 7
    SCRATCH_SIZE = 8  # of one thread
    YIELD = 9
    TICKS = 10  # 0, or where the first thread adds up each kernel call's clock ticks
    OPENING_CALLS = 11
    OPENING_BYTES = 12  # at the start of a one-image arena, for values that only those calls use
    CLIPPING = 13  # 0, or where kernels add up each image's clipping: see `ir/quantization.py`
    ARRIVALS = 16  # the barrier's counter, on a cache line of its own
    TENSORS = 24  # the addresses of the caller's tensors


# A kernel call is (kernel, constants, operand...). An operand is (tensor, block, offset, stride):
# the caller's tensor number or IN_ARENA, the block's place in a one-image arena, the bytes to skip
# inside each image, and the bytes between images.
IN_ARENA = -1
OPERAND_WORDS = 4
KERNEL_CALL_WORDS = 2 + MAX_TENSORS * OPERAND_WORDS


@cache
def sequencer_source(target: Target) -> str:
    """Of `void worker(i64 *call, i64 thread, i64 threads)`."""
    b = Builder(target, ["ptr", "i64", "i64"])
    call, thread, threads = b.pointer_parameter(0, "i64"), b.int_parameter(1), b.int_parameter(2)
    batch, pass_size = call[Call.BATCH], call[Call.MICRO_BATCH]
    scratch = (call[Call.SCRATCH] + thread * call[Call.SCRATCH_SIZE]).pointer()
    tensors = b.stack("i64", CLIPPING_WORD + 1)
    arrivals_due = b.variable(b.integer(0))

    def barrier() -> None:
        arrivals_due.value += threads
        _arrive_and_wait(b, call, arrivals_due.value)

    def passes(start: Index, end: Int) -> Iterator[tuple[Int, Index]]:
        for first in b.range(start, end, pass_size):
            yield first, b.min(pass_size, end - first)

    def run(
        number: Int,
        arena: Int,
        first: Int,
        images: Index,
        member: Int | None = None,
        *,
        alone: bool,
    ) -> None:
        """One kernel call, on the pass from image `first`, or on one `member` of that pass."""
        started = read_ticks(b)
        row = call[Call.KERNEL_CALLS].pointer("i64") + number * KERNEL_CALL_WORDS
        for i in range(MAX_TENSORS):
            tensor, block, offset, stride = (
                row[2 + i * OPERAND_WORDS + word] for word in range(OPERAND_WORDS)
            )
            outside = call[Call.TENSORS + b.max(tensor, 0)] + first * stride
            inside = block * pass_size
            if member is not None:
                outside += member * stride
                shared = block < call[Call.OPENING_BYTES]  # by the members, one after another
                inside = b.select(shared, block, inside + member * stride)
            start = b.select(tensor.equals(IN_ARENA), arena + inside, outside)
            tensors[2 * i], tensors[2 * i + 1] = start + offset, stride
        counters, image = call[Call.CLIPPING], first if member is None else first + member
        tensors[CLIPPING_WORD] = b.select(counters > 0, counters + 8 * image, counters)
        team = ("i64 0", "i64 1") if alone else (thread, threads)
        kernel, constants = row[0].pointer(), row[1].pointer()
        b.call(Value, "void", kernel, tensors, constants, b.integer(images), *team, scratch)
        if not alone:
            barrier()
        with b.when((call[Call.TICKS] > 0) & thread.equals(0)):
            ticks = call[Call.TICKS].pointer("i64")
            ticks[number] = ticks[number] + (read_ticks(b) - started)

    with _flushing_subnormals(b):
        with b.when(call[Call.TICKS] > 0):  # so that waking the team counts towards no kernel
            barrier()
        each = b.select(threads.equals(1), batch, batch // threads * call[Call.PER_THREAD])
        own_arena = call[Call.ARENA] + thread * call[Call.ARENA_SIZE]
        opening, count = call[Call.OPENING_CALLS], call[Call.KERNEL_CALL_COUNT]
        for first, images in passes(thread * each, (thread + 1) * each):
            for member in b.range(images):
                for number in b.range(opening):
                    run(number, own_arena, first, 1, member, alone=True)
            for number in b.range(opening, count):
                run(number, own_arena, first, images, alone=True)
        with b.when(each > 0):
            barrier()
        for first, images in passes(each * threads, batch):
            for number in b.range(count):
                run(number, call[Call.ARENA], first, images, alone=False)
    return b.source()


def read_ticks(b: Builder) -> Int:
    # On Arm this reads CNTVCT_EL0. `llvm.readsteadycounter` compiles to a constant 0 there.
    return b.call(Int, "i64", "llvm.readcyclecounter")


def _arrive_and_wait(b: Builder, call: Pointer, due: Int) -> None:
    counter = call + Call.ARRIVALS
    b.assign(f"atomicrmw add {counter}, i64 1 acq_rel")
    spins = b.variable(b.integer(0))
    waiting = b.label()
    if b.target.x86:
        b.call(Value, "void", "llvm.x86.sse2.pause")
    spins.value += 1
    with b.when(spins.value > _SPINS_BEFORE_YIELDING):
        b.call(Value, "i32", call[Call.YIELD].pointer())
    b.repeat(waiting, b.emit(Int, "i64", f"load atomic i64, {counter} acquire, align 8") < due)


@contextlib.contextmanager
def _flushing_subnormals(b: Builder) -> Iterator[None]:
    """Subnormal operands slow x86 processors several times over; Arm handles them at speed."""
    if not b.target.x86:
        yield
        return
    saved, changed = b.stack("i32"), b.stack("i32")
    b.call(Value, "void", "llvm.x86.sse.stmxcsr", saved)
    mode = b.assign(f"or i32 {b.assign(f'load i32, {saved}')}, {_X86_FLUSH_SUBNORMALS}")
    b.do(f"store i32 {mode}, {changed}")
    b.call(Value, "void", "llvm.x86.sse.ldmxcsr", changed)
    yield
    b.call(Value, "void", "llvm.x86.sse.ldmxcsr", saved)
