"""Memory for results. A large one takes over that of an earlier result that has been dropped."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convswap.codegen.memory import allocate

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
