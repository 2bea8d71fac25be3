"""Aligned memory for packed weights, arenas and scratch."""

import contextlib
import mmap

import numpy as np
import torch
from numpy.typing import NDArray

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
