"""The native loop that runs a table of kernels inside one parallel region.

It takes the batch a micro-batch at a time through every kernel, so that activations stay in cache.
Either the whole team works on each kernel call, or each thread takes whole micro-batches for
itself. Images left over from that go to the whole team. A thread with a micro-batch of its own
takes the opening kernels, whose maps are largest, image by image.

Work comes in chunks, and each chunk has an owner. A thread claims its own chunks first, as their
inputs are in its cache, and then steals what others have not begun. A call is over when its chunks
are, so a thread that is late holds nobody up.
"""

import contextlib
import enum
from collections.abc import Iterator
from functools import cache
from typing import TypeVar

from convswap.backends.cpu.codegen.builder import Builder
from convswap.backends.cpu.codegen.kernel import CHUNK_WORD, CLIPPING_WORD, MAX_TENSORS, TABLE_WORDS
from convswap.backends.cpu.codegen.memory import CACHE_LINE
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Int, Pointer, Value

# A waiting thread then sleeps, so that the system can move a thread that was pushed aside to its
# processor. A pause takes from 15 to 50 ns, and a sleep about 0.1 ms. The spinning must outlast a
# chunk, or a thread would sleep through ordinary waits.
_SPINS_BEFORE_SLEEPING = 10_000
_SLEEP_MICROSECONDS = 20
# About 0.3 ms on x86, whose counter runs at some 3 GHz. Arm's runs at 25 MHz to 1 GHz.
_X86_TICKS_BETWEEN_YIELDS, _ARM_TICKS_BETWEEN_YIELDS = 1_000_000, 50_000
_X86_FLUSH_SUBNORMALS = 0x8040  # MXCSR's FTZ and DAZ


class Call(enum.IntEnum):
    """The 64-bit words that describe one call. Sizes are in bytes."""

    KERNEL_CALLS = 0
    KERNEL_CALL_COUNT = 1
    BATCH = 2
    MICRO_BATCH = 3
    PER_THREAD = 4
    ARENA = 5
    ARENA_SIZE = 6  # of one micro-batch
    SCRATCH = 7
    SCRATCH_SIZE = 8  # of one thread
    SLEEP = 9  # a function of microseconds
    # 0, or where the first thread adds up each kernel call's clock ticks, and then those it waited.
    TICKS = 10
    OPENING_CALLS = 11
    OPENING_BYTES = 12  # at the start of a one-image arena, for values that only those calls use
    CLIPPING = 13  # 0, or where kernels add up each image's clipping: see `ir/precision.py`
    COUNTERS = 14  # the address of `counter_words` zeros
    YIELD = 15  # a function that offers the processor to other threads
    TENSORS = 16  # the addresses of the caller's tensors


# A kernel call is (kernel, constants, chunks, operand...). An operand is (tensor, block, offset,
# stride): the caller's tensor number or IN_ARENA, the block's place in a one-image arena, the bytes
# to skip inside each image, and the bytes between images.
IN_ARENA = -1
_FIRST_OPERAND, OPERAND_WORDS = 3, 4
KERNEL_CALL_WORDS = _FIRST_OPERAND + MAX_TENSORS * OPERAND_WORDS
# Each counter has a pair of cache lines to itself, as processors fetch them in pairs.
_COUNTER_WORDS = 2 * CACHE_LINE // 8
_FINISHED, _ARRIVED, _CLAIMED = range(3)


_Number = TypeVar("_Number", int, Int)


def counter_words(threads: _Number) -> _Number:
    return (threads + _CLAIMED) * _COUNTER_WORDS


@cache
def sequencer_source(target: Target) -> str:
    """Of `void worker(i64 *call, i64 thread, i64 threads)`. It returns when all have come."""
    b = Builder(target, ["ptr", "i64", "i64"])
    call, thread, threads = b.pointer_parameter(0, "i64"), b.int_parameter(1), b.int_parameter(2)
    batch, size, count = call[Call.BATCH], call[Call.MICRO_BATCH], call[Call.KERNEL_CALL_COUNT]
    scratch = (call[Call.SCRATCH] + thread * call[Call.SCRATCH_SIZE]).pointer()
    tensors, team = b.stack("i64", TABLE_WORDS), _Team(b, call, thread, threads)

    def row_of(number: Int) -> Pointer:
        return call[Call.KERNEL_CALLS].pointer("i64") + number * KERNEL_CALL_WORDS

    def locate(row: Pointer, arena: Int, first: Int, member: Int | None = None) -> None:
        """The tensors of the micro-batch from image `first`, or of one `member` of it."""
        for i in range(MAX_TENSORS):
            operand = row + (_FIRST_OPERAND + i * OPERAND_WORDS)
            tensor, block, offset, stride = (operand[word] for word in range(OPERAND_WORDS))
            outside = call[Call.TENSORS + b.max(tensor, 0)] + first * stride
            inside = block * size
            if member is not None:
                outside += member * stride
                shared = block < call[Call.OPENING_BYTES]  # by the members, one after another
                inside = b.select(shared, block, inside + member * stride)
            start = b.select(tensor.equals(IN_ARENA), arena + inside, outside)
            tensors[2 * i], tensors[2 * i + 1] = start + offset, stride
        counters, image = call[Call.CLIPPING], first if member is None else first + member
        tensors[CLIPPING_WORD] = b.select(counters > 0, counters + 8 * image, counters)

    def run(row: Pointer, images: Index, *share: Index) -> None:
        """`share` is an owner, the number of owners, a chunk and the number of chunks."""
        tensors[CHUNK_WORD], tensors[CHUNK_WORD + 1] = share[2:]
        arguments = map(b.integer, (images, *share[:2]))
        b.call(Value, "void", row[0].pointer(), tensors, row[1].pointer(), *arguments, scratch)

    @contextlib.contextmanager
    def timed(slot: Int) -> Iterator[None]:
        started = read_ticks(b)
        yield
        with b.when((call[Call.TICKS] > 0) & thread.equals(0)):
            ticks = call[Call.TICKS].pointer("i64")
            ticks[slot] = ticks[slot] + (read_ticks(b) - started)

    def alone(number: Int, first: Int, images: Index, member: Int | None = None) -> None:
        with timed(number):
            row = row_of(number)
            locate(row, call[Call.ARENA] + thread * call[Call.ARENA_SIZE], first, member)
            run(row, images, 0, 1, 0, 1)

    with _flushing_subnormals(b):
        team.arrive()
        with b.when(call[Call.TICKS] > 0):  # so that waking the team counts towards no kernel
            team.wait_for_all()
        each = b.select(threads.equals(1), batch, batch // threads * call[Call.PER_THREAD])
        for owner, chunk in team.claims((each + size - 1) // size):
            first, images = owner * each + chunk * size, b.min(size, each - chunk * size)
            for member in b.range(images):
                for number in b.range(call[Call.OPENING_CALLS]):
                    alone(number, first, 1, member)
            for number in b.range(call[Call.OPENING_CALLS], count):
                alone(number, first, images)
        team.wait_for_chunks()
        for first in b.range(each * threads, batch, size):
            for number in b.range(count):
                with timed(number):
                    locate(row := row_of(number), call[Call.ARENA], first)
                    for owner, chunk in team.claims(row[2]):
                        run(row, b.min(size, batch - first), owner, threads, chunk, row[2])
                    with timed(count + number):
                        team.wait_for_chunks()
        team.wait_for_all()  # the launcher would wait for them too, but without sleeping
    return b.source()


class _Team:
    """Emits the claiming of chunks. Its counters only grow, so nothing is reset between calls."""

    def __init__(self, b: Builder, call: Pointer, thread: Int, threads: Int) -> None:
        self._b, self._call, self._thread, self._threads = b, call, thread, threads
        self._offered = b.variable(read_ticks(b))
        self._patience = _X86_TICKS_BETWEEN_YIELDS if b.target.x86 else _ARM_TICKS_BETWEEN_YIELDS
        self._issued = b.variable(b.integer(0))  # the chunks that each owner has had so far

    def claims(self, chunks: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over what this thread wins of the next `chunks` of every owner: (owner, chunk)."""
        b, first = self._b, self._issued.value
        self._issued.value = end = first + chunks
        for turn in b.range(self._threads):
            owner = (self._thread + turn) % self._threads
            claimed = self._counter(owner + _CLAIMED)
            with b.loop() as leave_if:
                leave_if((seen := claimed.load_atomic()) >= end)
                with b.when(claimed.compare_exchange(seen, seen + 1)):
                    yield owner, seen - first
                    self._counter(_FINISHED).add_atomic(1)
                    self._offer_processor()

    def _offer_processor(self) -> None:
        """Now and then, between chunks. The system would otherwise take it in the middle of one."""
        b = self._b
        with b.when((self._threads > 1) & (read_ticks(b) - self._offered.value > self._patience)):
            b.call(Value, "i32", self._call[Call.YIELD].pointer())
            self._offered.value = read_ticks(b)

    def wait_for_chunks(self) -> None:
        self._wait(self._counter(_FINISHED), self._issued.value * self._threads)

    def arrive(self) -> None:
        self._counter(_ARRIVED).add_atomic(1)

    def wait_for_all(self) -> None:
        self._wait(self._counter(_ARRIVED), self._threads)

    def _counter(self, number: Index) -> Pointer:
        return self._call[Call.COUNTERS].pointer("i64") + number * _COUNTER_WORDS

    def _wait(self, counter: Pointer, due: Int) -> None:
        b, spins = self._b, self._b.variable(self._b.integer(0))
        with b.loop() as leave_if:
            leave_if(counter.load_atomic() >= due)
            if b.target.x86:
                b.call(Value, "void", "llvm.x86.sse2.pause")
            spins.value += 1
            with b.when(spins.value > _SPINS_BEFORE_SLEEPING * (1 if b.target.x86 else 32)):
                b.call(Value, "i32", self._call[Call.SLEEP].pointer(), f"i32 {_SLEEP_MICROSECONDS}")


def read_ticks(b: Builder) -> Int:
    # On Arm this reads CNTVCT_EL0. `llvm.readsteadycounter` compiles to a constant 0 there.
    return b.call(Int, "i64", "llvm.readcyclecounter")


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
