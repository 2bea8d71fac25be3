"""The contract that every generated kernel follows.

    void kernel(i64 *tensors, i64 *constants, i64 batch, i64 thread, i64 threads, void *scratch)

`tensors` holds (address, bytes between images) for each input and then the output. Each image is
stored as its `ValueType` says, aligned to its element. At `CLIPPING_WORD` it has the address of a
counter for each image, or 0. At `CHUNK_WORD` it has a chunk's number, and then how many chunks a
thread's share is cut into. `constants` holds addresses of packed weights. `scratch` is the running
thread's own, cache-line aligned, and holds anything on entry.

A kernel does that chunk of the share of `thread` and returns: it never allocates, launches or
waits. Any thread may run any chunk, in any order.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.builder import Builder
from convswap.backends.cpu.codegen.compiler import MachineCode, compile_source
from convswap.backends.cpu.codegen.memory import CACHE_LINE, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Int, Pointer
from convswap.ir.types import ValueType

MAX_TENSORS = 5
CLIPPING_WORD = 2 * MAX_TENSORS
CHUNK_WORD, TABLE_WORDS = CLIPPING_WORD + 1, CLIPPING_WORD + 3
_ELEMENT_BYTES = {"float": 4, "i64": 8, "i32": 4, "i16": 2, "i8": 1}


@dataclass(frozen=True)
class Kernel:
    source: str
    target: Target
    inputs: tuple[ValueType, ...]
    output: ValueType
    scratch_bytes: int
    # An input whose buffer may also be the output's: each element is read before it is written.
    overwrites: int | None = None

    @property
    def tensors(self) -> tuple[ValueType, ...]:
        return (*self.inputs, self.output)

    @cached_property
    def name(self) -> str:
        """Equal for kernels that can stand in for each other."""
        digest = hashlib.sha256(f"{self.scratch_bytes} {self.source}".encode())
        return f"kernel_{digest.hexdigest()[:24]}"

    def compile(self) -> MachineCode:
        return compile_source(self.source, self.target)


@dataclass(frozen=True, eq=False)
class PackedKernel:
    kernel: Kernel
    constants: tuple[NDArray, ...] = ()


class KernelBuilder(Builder):
    def __init__(self, target: Target, inputs: Sequence[ValueType], output: ValueType) -> None:
        super().__init__(target, ["ptr", "ptr", "i64", "i64", "i64", "ptr"])
        self.input_types, self.output_type = tuple(inputs), output
        tensors = self.pointer_parameter(0, "i64")
        self._tensors = [
            (tensors[2 * i].pointer("i8"), tensors[2 * i + 1], _element_name(type_.element))
            for i, type_ in enumerate([*inputs, output])
        ]
        self.clipping_counters = tensors[CLIPPING_WORD]
        self.batch, self._thread, self._threads = (self.int_parameter(i) for i in (2, 3, 4))
        self._chunk, self._chunks = tensors[CHUNK_WORD], tensors[CHUNK_WORD + 1]
        self._scratch_bytes = 0
        self._carried: list[NDArray] = []

    def finish(self, overwrites: int | None = None) -> Kernel:
        types = (self.input_types, self.output_type)
        return Kernel(self.source(), self.target, *types, self._scratch_bytes, overwrites)

    def packed(self, overwrites: int | None = None) -> PackedKernel:
        """The kernel, with the constants that were given to `carry`."""
        return PackedKernel(self.finish(overwrites), tuple(self._carried))

    def input(self, position: int, image: Index) -> Pointer:
        address, stride, element = self._tensors[position]
        return (address + stride * image).of(element)

    def output(self, image: Index) -> Pointer:
        return self.input(-1, image)

    def image_at(self, address: Pointer) -> Int:
        """The image of the output in which `address` lies."""
        start, stride, _ = self._tensors[-1]
        return (address.as_integer() - start.as_integer()) // stride

    def constant(self, position: int, element: str = "float") -> Pointer:
        return self.pointer_parameter(1, "i64")[position].pointer(element)

    def carry(self, array: NDArray) -> Pointer:
        """The next constant, for a kernel that is generated and packed in one go."""
        self._carried.append(array)
        element = "float" if array.dtype == np.float32 else f"i{8 * array.itemsize}"
        return self.constant(len(self._carried) - 1, element)

    def scratch(self, count: int, element: str = "float") -> Pointer:
        start = self.pointer_parameter(5, "i8") + self._scratch_bytes
        self._scratch_bytes += round_up(_ELEMENT_BYTES[element] * count, CACHE_LINE)
        return start.of(element)

    def share(self, count: Index) -> Iterator[Int]:
        """Loop over this chunk of an even share of `count` items."""
        yield from self.range(*self.part(count))

    def share_images(self, *sizes: int) -> Iterator[tuple[Any, ...]]:
        """The same for a grid of these sizes in each image, as (image, a place along each axis)."""
        for rest in self.share(self.batch * math.prod(sizes)):
            places: list[Index] = []
            for size in reversed(sizes):
                rest, place = rest.split(size)
                places.insert(0, place)
            yield rest, *places

    def part(self, count: Index) -> tuple[Int, Int]:
        """The first item of that chunk, and its end."""
        return _part(count, self._thread * self._chunks + self._chunk, self._threads * self._chunks)

    def share_rows(
        self, rows: Index, columns: int, row_bytes: int, column_bytes: int
    ) -> Iterator[tuple[Int, Index, Index]]:
        """Loop over this chunk's part of a grid as (row, first column, end column).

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
        first, end = _part(width * rows, self._thread % team_size, team_size)
        # A row that two chunks share is fetched twice, so they part between rows where they can.
        unit = self.select(end - first >= 2 * width, width, self.integer(1))
        unit = self.integer(self.max(unit, 1))

        def cut(chunk: Int) -> Int:
            rounded = (first + (end - first) * chunk // self._chunks + unit // 2) // unit * unit
            inner = self.integer(self.min(self.max(rounded, first), end))
            at_start = chunk.equals(0)
            return self.select(at_start, first, self.select(chunk < self._chunks, inner, end))

        first_cell, end_cell = cut(self._chunk), cut(self._chunk + 1)
        with self.when(first_cell < end_cell):
            for row in self.range(first_cell // width, (end_cell + width - 1) // width):
                start = self.max(first_cell - row * width, 0)
                stop = self.min(end_cell - row * width, width)
                yield row, first_column + start, first_column + stop


def _element_name(element: torch.dtype) -> str:
    """Narrow elements are loaded and stored as their bits."""
    return "float" if element == torch.float32 else f"i{8 * element.itemsize}"


def _part(count: Index, member: Int, members: Int) -> tuple[Int, Int]:
    return member * count // members, (member + 1) * count // members
