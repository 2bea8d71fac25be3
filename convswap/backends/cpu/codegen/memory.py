"""Aligned memory, and what programs share of it: packed weights and large results."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CACHE_LINE = 64
HUGE_PAGE = 2 * 2**20
# From this size torch copies, as it transposes and touches new pages on all threads.
_LARGE_COPY = 2**20


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def allocate(size: int) -> NDArray[np.uint8]:
    """`size` zeroed bytes on a cache-line boundary, in huge pages where that pays and works."""
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return _aligned(np.zeros(size + CACHE_LINE, np.uint8), CACHE_LINE, size)
    # Private, so that a forked worker does not share its parent's arena.
    pages = mmap.mmap(-1, round_up(size, HUGE_PAGE) + HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(pages, np.uint8), HUGE_PAGE, size)


def aligned_copies(arrays: list[NDArray]) -> list[NDArray]:
    """Copies of `arrays`, aligned and end to end in one block, in the order given."""
    sizes = [round_up(array.nbytes, CACHE_LINE) for array in arrays]
    block, start, copies = allocate(sum(sizes)), 0, []
    for array, size in zip(arrays, sizes, strict=True):
        copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        if size >= _LARGE_COPY and array.flags.writeable and min(array.strides) >= 0:
            torch.from_numpy(copy).copy_(torch.from_numpy(array))
        else:
            copy[...] = array
        copies.append(copy)
        start += size
    return copies


def _aligned(block: NDArray[np.uint8], boundary: int, size: int) -> NDArray[np.uint8]:
    start = -block.ctypes.data % boundary
    return block[start : start + size]


# Smaller constants stay beside their program's others, and keep no other program's block alive.
_LEAST_SHARED_BYTES = 4096
_SAMPLES = 64


class SharedArrays:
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
        copies = aligned_copies([arrays[number] for number in new])
        for number, copy in zip(new, copies, strict=True):
            placed[number] = copy
            if keys[number] is not None:
                self._held.setdefault(keys[number], copy)
        return [placed[number] for number in range(len(arrays))]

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


_CPU = torch.device("cpu")
# Allocators reuse smaller blocks. A larger one is mapped afresh, and its page faults can take as
# long as a segmenter's whole call.
_FRESHLY_MAPPED_BYTES = 32 * 2**20
_dropped: deque[NDArray[np.uint8]] = deque(maxlen=2)


def new_output(shape: tuple[int, ...], element: torch.dtype) -> Tensor:
    size = math.prod(shape) * element.itemsize
    if size < _FRESHLY_MAPPED_BYTES:
        return torch.empty(shape, dtype=element, device=_CPU)
    block = _take(size)
    held = block.view()  # by the storage alone, which outlives every view of the tensor
    weakref.finalize(held, _dropped.append, block).atexit = False
    storage = torch.from_numpy(held).untyped_storage()
    return torch.empty(0, dtype=element, device=_CPU).set_(storage).resize_(shape)


def release_outputs() -> None:
    _dropped.clear()


def _take(size: int) -> NDArray[np.uint8]:
    with contextlib.suppress(IndexError):
        for _ in range(len(_dropped)):
            if len(block := _dropped.popleft()) == size:
                return block
            _dropped.append(block)
    return allocate(size)
