"""The contract that every generated kernel follows.

    void kernel(i64 *tensors, i64 *constants, i64 batch, i64 thread, i64 threads, float *scratch)

`tensors` holds (address, floats between images) for each input and then the output. Each image is
float32, contiguous (channels, height, width) and 4-byte aligned. `constants` holds addresses of
packed weights. `scratch` is this thread's own, cache-line aligned, and holds anything on entry.
A kernel does its thread's share and returns: it never allocates, launches or waits.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from convswap.codegen.builder import Builder
from convswap.codegen.compiler import MachineCode, compile_source
from convswap.codegen.memory import CACHE_LINE, round_up
from convswap.codegen.target import Target
from convswap.codegen.values import Index, Int, Pointer

ImageShape = tuple[int, int, int]
MAX_TENSORS = 3


@dataclass(frozen=True)
class Kernel:
    source: str
    target: Target
    input_shapes: tuple[ImageShape, ...]
    output_shape: ImageShape
    scratch_bytes: int
    # An input whose buffer may also be the output's: each element is read before it is written.
    overwrites: int | None = None

    def compile(self) -> MachineCode:
        return compile_source(self.source, self.target)


@contextlib.contextmanager
def compiling_ahead() -> Iterator[Callable[[Kernel], None]]:
    """Kernels given to the function compile on another thread, and stay loaded for the block."""
    waiting: queue.SimpleQueue[Kernel | None] = queue.SimpleQueue()
    loaded: list[MachineCode] = []

    def work() -> None:
        while (kernel := waiting.get()) is not None:
            with contextlib.suppress(RuntimeError):  # whoever needs the kernel will meet it again
                loaded.append(kernel.compile())

    thread = threading.Thread(target=work, name="convswap compiler", daemon=True)
    thread.start()
    try:
        yield waiting.put
    finally:
        waiting.put(None)
        thread.join()


class KernelBuilder(Builder):
    def __init__(
        self, target: Target, input_shapes: list[ImageShape], output_shape: ImageShape
    ) -> None:
        super().__init__(target, ["ptr", "ptr", "i64", "i64", "i64", "ptr"])
        self._input_shapes, self._output_shape = tuple(input_shapes), output_shape
        tensors = self.pointer_parameter(0, "i64")
        self._tensors = [
            (tensors[2 * i].pointer(), tensors[2 * i + 1]) for i in range(len(input_shapes) + 1)
        ]
        self.batch, self._thread, self._threads = (self.int_parameter(i) for i in (2, 3, 4))
        self._scratch_bytes = 0

    def finish(self, overwrites: int | None = None) -> Kernel:
        shapes = (self._input_shapes, self._output_shape)
        return Kernel(self.source(), self.target, *shapes, self._scratch_bytes, overwrites)

    def input(self, position: int, image: Index) -> Pointer:
        address, stride = self._tensors[position]
        return address + stride * image

    def output(self, image: Index) -> Pointer:
        return self.input(-1, image)

    def constant(self, position: int, element: str = "float") -> Pointer:
        return self.pointer_parameter(1, "i64")[position].pointer(element)

    def scratch(self, floats: int) -> Pointer:
        start = self.pointer_parameter(5, "float") + self._scratch_bytes // 4
        self._scratch_bytes += round_up(4 * floats, CACHE_LINE)
        return start

    def share(self, count: Index) -> Iterator[Int]:
        """Loop over this thread's even share of `count` items."""
        yield from self.range(*_part(count, self._thread, self._threads))

    def share_grid(
        self, rows: Index, columns: int, row_bytes: int, column_bytes: int
    ) -> tuple[Int, Int, Int, Int]:
        """This thread's part of a grid: (first cell, end cell, first column, column count).

        A thread must fetch `row_bytes` for each row that it touches and `column_bytes` for each
        column. Threads form as many teams as makes that traffic least. Each team takes a range of
        columns, whose cells it numbers row by row and shares out evenly.
        """
        teams = self.variable(self.integer(1))
        least = self.variable(self.integer(2**62))
        for count in self.range(1, self.min(self._threads, columns) + 1):
            traffic = columns * column_bytes // count + rows * row_bytes * count // self._threads
            with self.when((self._threads % count).equals(0) & (traffic < least.value)):
                teams.value, least.value = count, traffic
        team_size = self._threads // teams.value
        first_column, end_column = _part(columns, self._thread // team_size, teams.value)
        width = end_column - first_column
        return *_part(width * rows, self._thread % team_size, team_size), first_column, width

    def share_rows(
        self, rows: Index, columns: int, row_bytes: int, column_bytes: int
    ) -> Iterator[tuple[Int, Index, Index]]:
        """Loop over this thread's part of a grid as (row, first column, end column)."""
        first, end, first_column, width = self.share_grid(rows, columns, row_bytes, column_bytes)
        with self.when(first < end):
            for row in self.range(first // width, (end + width - 1) // width):
                start = self.max(first - row * width, 0)
                stop = self.min(end - row * width, width)
                yield row, first_column + start, first_column + stop


def _part(count: Index, member: Int, members: Int) -> tuple[Int, Int]:
    return member * count // members, (member + 1) * count // members
