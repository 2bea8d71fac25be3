"""Holds packed weights once, however many programs use them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.memory import gather

# Smaller constants stay beside their program's others, and keep no other program's block alive.
_LEAST_SHARED_BYTES = 4096
_SAMPLES = 64


class ConstantStore:
    """Knows a constant for as long as some program holds it."""

    def __init__(self) -> None:
        self._held: weakref.WeakValueDictionary[Hashable, NDArray] = weakref.WeakValueDictionary()

    def place(self, arrays: Sequence[NDArray]) -> list[NDArray]:
        """Aligned arrays with the same bits. Those that are new go into one new block."""
        keys = [_key(array) for array in arrays]
        placed = {}
        for number, (array, key) in enumerate(zip(arrays, keys, strict=True)):
            held = self._held.get(key)
            if held is array or (held is not None and np.array_equal(_bits(held), _bits(array))):
                placed[number] = held
        new = [number for number in range(len(arrays)) if number not in placed]
        for number, copy in zip(new, gather([arrays[number] for number in new]), strict=True):
            placed[number] = copy
            if keys[number] is not None:
                self._held.setdefault(keys[number], copy)
        return [placed[number] for number in range(len(arrays))]

    def place_kernels(self, kernels: Mapping[int, PackedKernel]) -> dict[int, PackedKernel]:
        placed = iter(self.place([array for each in kernels.values() for array in each.constants]))
        return {
            key: replace(each, constants=tuple(islice(placed, len(each.constants))))
            for key, each in kernels.items()
        }

    def adopt(self, placed: Iterable[NDArray]) -> None:
        """Take arrays that another store has placed, without copying them."""
        for array in placed:
            if (key := _key(array)) is not None:
                self._held.setdefault(key, array)


def blocks_of(placed: Sequence[NDArray]) -> dict[int, int]:
    """The bytes of each block that these arrays keep alive, by its identity."""
    return {id(each.base): each.base.nbytes for each in placed if each.base is not None}


def _key(array: NDArray) -> Hashable | None:
    if array.nbytes < _LEAST_SHARED_BYTES:
        return None
    return array.dtype, array.shape, array.flat[:: array.size // _SAMPLES | 1].tobytes()


def _bits(array: NDArray) -> NDArray:
    return array.view(f"u{array.itemsize}")
