"""Cuts the output channels into chunks of a few vectors, which are summed together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convswap.codegen.builder import Builder
from convswap.codegen.memory import CACHE_LINE, ceil_div
from convswap.codegen.values import Int, Pointer
from convswap.kernels.cpu.generated import pad_axis


@dataclass(frozen=True)
class Chunks:
    channels: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def count(self) -> int:
        return ceil_div(self.channels, self.width)

    def vectors_in(self, b: Builder, chunk: Int) -> Iterator[int]:
        """A branch for the whole chunks, and one for a shorter last one."""
        last = ceil_div(self.channels - (self.count - 1) * self.width, self.lanes)
        for whole in b.either(last == self.vectors or (self.count > 1 and chunk < self.count - 1)):
            yield self.vectors if whole else last

    def interleave(self, words: NDArray) -> NDArray:
        """[output][step][part of a 32-bit word] as [chunk][step][output][part]."""
        whole = np.ascontiguousarray(pad_axis(words, 0, self.width)).view(np.int32)
        return np.ascontiguousarray(whole.reshape(self.count, self.width, -1).transpose(0, 2, 1))


class Lookahead:
    """Prefetches the next weights evenly, while several passes go over the present ones."""

    def __init__(self, b: Builder, upcoming: Pointer, passes: int) -> None:
        self._next, self._passes = b.variable(upcoming.of("i8")), passes

    def advance(self, used_bytes: int) -> None:
        share = ceil_div(used_bytes, self._passes)
        for line in range(0, share, CACHE_LINE):
            (self._next.value + line).prefetch(level=2)
        self._next.value += share
