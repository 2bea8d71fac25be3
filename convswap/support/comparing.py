"""Compares tensors: how far a result is from its reference, and whether one has changed."""

import ctypes
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from convswap.support.torch_internals import transient_buffers, write_count

LAYER_TOLERANCE = 1e-4
MODEL_TOLERANCE = 1e-3
TF32_EPSILON = 2**-10  # the spacing of TF32 numbers above 1


def scaled_error(actual: Tensor, expected: Tensor, scale: float | None = None) -> float:
    """The largest error relative to `scale`, by default the reference's largest finite value.

    It is infinite if the shapes differ, or if the two are not finite in the same places.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.numel() == 0:
        return 0.0
    precision = torch.promote_types(expected.dtype, torch.float32)
    actual, expected = actual.detach().to(precision), expected.detach().to(precision)
    error = (actual - expected).abs().max().item()
    if not math.isfinite(error):
        finite = expected.isfinite()
        if not torch.equal(actual.isfinite(), finite):
            return math.inf
        actual, expected = actual.where(finite, 0), expected.where(finite, 0)
        error = (actual - expected).abs().max().item()
    if error == 0:
        return 0.0
    if scale is None:
        scale = expected.abs().max().item()
    return error / scale if scale else math.inf


_WINDOW_BYTES = 16
_CANDIDATES = 64


def weights_checksum(model: nn.Module) -> int:
    """Of the parameters, and the floating-point buffers that are in the state_dict."""
    weights: list[Tensor] = list(model.parameters())
    for module in model.modules():
        weights += [
            buffer
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and name not in transient_buffers(module)
        ]
    return checksum(weights)


def checksum(tensors: Iterable[Tensor]) -> int:
    """Of the values alone: the device and the memory format do not count, nor do counters."""
    total = 0
    for tensor in filter(_has_values, tensors):
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().flatten()
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        total = zlib.crc32((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()), total)
    return total


class Fingerprint:
    """Notices new values in tensors, cheaply enough for every call.

    Write counters miss fused optimisers, BatchNorm's statistics, `.data` and NumPy. So it also
    compares addresses and a few values of each tensor, which any update of all of it changes.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._tensors = [*filter(_has_values, tensors)]
        # While its memory is held, an equal address means the same memory.
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        windows = [window for tensor in self._tensors for window in _windows(tensor)]
        self._in_memory: list[Any] = [
            (ctypes.c_char * len(each)).from_address(each.data_ptr())
            for each in windows
            if each.is_cpu
        ]
        devices = {each.device for each in windows if not each.is_cpu}
        self._on_devices = [[each for each in windows if each.device == d] for d in devices]
        self._places, self._values = self._read_places(), self._read_values()

    def changed(self) -> bool:
        return self._read_places() != self._places or self._read_values() != self._values

    def _read_places(self) -> list[int]:
        return [*map(write_count, self._counted), *map(Tensor.data_ptr, self._tensors)]

    def _read_values(self) -> list[Any]:
        return [b"".join(self._in_memory), *(torch.cat(each).tolist() for each in self._on_devices)]


def _windows(tensor: Tensor) -> list[Tensor]:
    """Bytes at its start, and at a large value, since a pruned weight's zeros never move."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    memory = whole[tensor.storage_offset() * tensor.itemsize :][: span * tensor.itemsize]
    if len(memory) <= 4 * _WINDOW_BYTES or not tensor.is_floating_point():
        return [memory[: 4 * _WINDOW_BYTES]]
    step = span // _CANDIDATES | 1
    largest = int(memory.view(tensor.dtype)[::step].float().abs().argmax()) * step * tensor.itemsize
    return [memory[:_WINDOW_BYTES], memory[largest : largest + _WINDOW_BYTES]]


def _has_values(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_quantized) and tensor.numel() > 0
