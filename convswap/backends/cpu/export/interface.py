"""The code of an export's public functions."""

import functools
from collections.abc import Iterator

from convswap.backends.cpu.codegen.builder import Variable
from convswap.backends.cpu.codegen.memory import CACHE_LINE, HUGE_PAGE
from convswap.backends.cpu.codegen.sequencer import Call, counter_words
from convswap.backends.cpu.codegen.values import Index, Int, Pointer
from convswap.backends.cpu.export.bundle import (
    Bundle,
    Handle,
    Launch,
    calls_of,
    calls_symbol,
    live_threads,
    run_round,
    start_workers,
    stop_workers,
    worker_start,
)
from convswap.backends.cpu.export.function import Callee, Function
from convswap.backends.cpu.export.machine import CHECK_PROCESSOR, USABLE_THREADS
from convswap.ir.precision import CLIPPING_LIMIT

MOST_THREADS = 1024
OUT_OF_RANGE = (
    "an input holds NaN or lies well outside the ranges that int8 was calibrated for, "
    "so its outputs may be wrong"
)
# A large head reads its weights once for this many images, or for the planned batch if larger.
_LEAST_ROUND = 16
_MADV_HUGEPAGE = 14


def public_functions(bundle: Bundle) -> dict[str, str]:
    """Each one's source, by its name."""
    functions = (_create(bundle), _run(bundle), _run_size(bundle), _destroy(bundle))
    return {f.callee.name: f.source() for f in functions}


def _create(bundle: Bundle) -> Function:
    f = Function(bundle.target, Callee(f"{bundle.name}_create", "ptr", ("ptr", "i32")))
    out, wanted = f.arguments
    f.leave_if(out.equals(0), "the place for the handle is NULL")
    out.pointer("i64")[0] = 0
    f.leave_if((wanted < 0) | (wanted > MOST_THREADS), f"threads must be from 0 to {MOST_THREADS}")
    lacking = f.run(CHECK_PROCESSOR)
    f.leave_if(lacking > 0, lacking)
    threads = f.variable(wanted)
    with f.when(wanted.equals(0)):
        threads.value = f.integer(f.min(f.run(USABLE_THREADS), MOST_THREADS))
    handle = _new_handle(f, bundle, threads.value)
    start_workers(f, bundle, handle, threads.value)
    with f.when(handle.pointer("i64")[Handle.THREADS] < threads.value):
        f.run(_destructor(bundle), handle)
        f.leave_if(True, "a thread could not be started")
    out.pointer("i64")[0] = handle
    return f


def _new_handle(f: Function, bundle: Bundle, threads: Int) -> Int:
    """All the memory that any batch needs. Pages that no batch reaches never become resident."""
    launches, size = bundle.launches, f.variable(f.integer(worker_start(bundle, threads) * 8))

    def at_once(launch: Launch) -> Index:
        return launch.micro_batch * (threads if launch.per_thread else 1)

    step = _largest(f, [1, *map(at_once, launches)])
    images = _round_up(f.integer(max(bundle.planned_batch, _LEAST_ROUND)), step)
    scratch_bytes = max(launch.program.scratch_bytes for launch in launches)
    arenas = [e.program.arena.size * (at_once(e) if e.micro_batch else images) for e in launches]
    scratch, arena = _take(size, threads * scratch_bytes), _take(size, _largest(f, arenas))
    inner = {buffer: _take(size, images * each) for buffer, each in bundle.inner_bytes.items()}
    counters, team_bytes = _take(size, 8 * images), 8 * counter_words(threads)
    teams = _take(size, len(launches) * team_bytes)
    with f.when(size.value >= HUGE_PAGE):  # Linux aligns a mapping of whole huge pages
        size.value = _round_up(size.value, HUGE_PAGE)
    start = f.map_memory(size.value)
    f.leave_if(start.equals(-1), "out of memory")
    f.run("madvise", start, size.value, _MADV_HUGEPAGE)
    handle = start.pointer("i64")
    handle[Handle.BYTES], handle[Handle.ROUND] = size.value, images
    handle[Handle.CLIPPING] = start + counters
    for number, (launch, call) in enumerate(zip(launches, calls_of(bundle, handle), strict=True)):
        call[Call.KERNEL_CALLS] = f.data(calls_symbol(number))
        call[Call.KERNEL_CALL_COUNT] = len(launch.program.calls)
        call[Call.CLIPPING] = start + counters
        call[Call.OPENING_CALLS] = launch.program.arena.opening_calls
        call[Call.OPENING_BYTES] = launch.program.arena.opening_size
        call[Call.ARENA], call[Call.SLEEP] = start + arena, f.address("usleep")
        call[Call.YIELD] = f.address("sched_yield")
        call[Call.COUNTERS] = start + teams + number * team_bytes
        call[Call.SCRATCH], call[Call.SCRATCH_SIZE] = start + scratch, scratch_bytes
        for position, buffer in enumerate(launch.buffers):
            if buffer in inner:
                call[Call.TENSORS + position] = start + inner[buffer]
    return start


def _run(bundle: Bundle) -> Function:
    f = Function(bundle.target, Callee(f"{bundle.name}_run", "ptr", ("ptr", "i32", "ptr", "ptr")))
    address, *rest = f.arguments
    f.leave_if(True, f.run(_runner(bundle), address, 0, *rest))
    return f


def _runner(bundle: Bundle) -> Callee:
    return Callee(f"{bundle.name}_run_size", "ptr", ("ptr", "i32", "i32", "ptr", "ptr"))


def _run_size(bundle: Bundle) -> Function:
    f, sizes = Function(bundle.target, _runner(bundle)), bundle.sizes
    address, size, batch, inputs, outputs = f.arguments
    f.leave_if(address.equals(0), "the handle is NULL")
    f.leave_if(batch < 1, "the batch must be at least 1")
    f.leave_if((size < 0) | (size >= len(sizes)), f"the size must be from 0 to {len(sizes) - 1}")
    image_bytes = [
        sum(
            f.select(size.equals(n), f.integer(p.image_bytes), f.integer(0))
            for n, p in enumerate(ports)
        )
        for ports in zip(*(each.ports for each in sizes), strict=True)
    ]
    starts = [
        *_given(f, inputs, "inputs", len(sizes[0].inputs)),
        *_given(f, outputs, "outputs", len(sizes[0].outputs)),
    ]
    _refuse_overlap(f, starts, [batch * each for each in image_bytes], len(sizes[0].inputs))
    handle = address.pointer("i64")
    # A forked child may find its parent's mark here, from a call that does not run in the child.
    process = f.run("getpid")
    in_use = f.atomic("xchg", handle + Handle.BUSY, process).equals(process)
    f.leave_if(in_use, "another call is using the handle")
    team, counters = live_threads(f, handle), handle[Handle.CLIPPING].pointer("i64")
    handle[Handle.SIZE], most_clipping = size, f.variable(f.integer(0))
    for first in f.range(0, batch, handle[Handle.ROUND]):
        images = f.integer(f.min(handle[Handle.ROUND], batch - first))
        for launch, call in zip(bundle.launches, calls_of(bundle, handle), strict=True):
            _schedule(f, launch, call, images, team)
            for position, buffer in enumerate(launch.buffers):
                if buffer < len(starts):
                    call[Call.TENSORS + position] = starts[buffer] + first * image_bytes[buffer]
        for image in f.range(images):
            counters[image] = 0
        run_round(f, bundle, handle, team)
        for image in f.range(images):
            most_clipping.value = f.integer(f.max(most_clipping.value, counters[image]))
    f.atomic("xchg", handle + Handle.BUSY, 0)
    f.leave_if(most_clipping.value >= CLIPPING_LIMIT, OUT_OF_RANGE)
    return f


def _given(f: Function, array: Int, name: str, count: int) -> Iterator[Int]:
    f.leave_if(array.equals(0), f"{name} is NULL")
    for number in range(count):
        start = array.pointer("i64")[number]
        f.leave_if(start.equals(0), f"{name}[{number}] is NULL")
        yield start


def _refuse_overlap(f: Function, starts: list[Int], sizes: list[Int], input_count: int) -> None:
    firsts, ends = f.stack("i64", len(starts)), f.stack("i64", len(starts))
    for number, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        firsts[number], ends[number] = start, start + size
    for output in f.range(input_count, len(starts)):
        for other in f.range(output):
            shared = (firsts[output] < ends[other]) & (firsts[other] < ends[output])
            f.leave_if(shared, "an output overlaps an input or another output")


def _schedule(f: Function, launch: Launch, call: Pointer, images: Int, team: Int) -> None:
    """As `LoadedProgram` does for a batch."""
    separately = (images >= team) & (f.integer(launch.per_thread) > 0)
    most = f.select(separately, images // team, images)
    size = f.min(launch.micro_batch, most) if launch.micro_batch else most
    call[Call.BATCH], call[Call.MICRO_BATCH] = images, size
    call[Call.PER_THREAD] = f.select(separately, f.integer(1), f.integer(0))
    call[Call.ARENA_SIZE] = size * launch.program.arena.size
    for word in f.range(counter_words(team)):
        call[Call.COUNTERS].pointer("i64")[word] = 0


def _destructor(bundle: Bundle) -> Callee:
    return Callee(f"{bundle.name}_destroy", "void", ("ptr",))


def _destroy(bundle: Bundle) -> Function:
    f = Function(bundle.target, _destructor(bundle))
    (address,) = f.arguments
    f.leave_if(address.equals(0))
    handle = address.pointer("i64")
    stop_workers(f, bundle, handle)
    f.run("munmap", address, handle[Handle.BYTES])
    return f


def _take(size: Variable[Int], count: Index) -> Int:
    start = size.value
    size.value = _round_up(start + count, CACHE_LINE)
    return start


def _round_up(count: Int, step: Index) -> Int:
    return (count + step - 1) // step * step


def _largest(f: Function, numbers: list[Index]) -> Index:
    return functools.reduce(f.max, numbers)
