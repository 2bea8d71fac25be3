"""Chooses an implementation for a functional call, and keeps its packed weights for the next.

Writes through `.data` or NumPy leave no trace on a tensor, so every call compares the weights, bit
for bit, with the copy that was packed.
"""

import contextlib
import math
import operator
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from convswap.backends.cpu.loading import NativeRoutine
from convswap.backends.devices import backend_for
from convswap.backends.implementation import MEMORY_BOUND, Implementation, Routine, density_of
from convswap.backends.torch import FLOATS
from convswap.backends.torch.fft import FftOps, channel_sums, fitting_tiles
from convswap.backends.torch.fft.geometry import WHOLE_IMAGE, Geometry
from convswap.ir.plan import Choice, Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError


def check_tensor(name: str, value: object, ranks: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise InputError(f"{name} must be an ordinary dense tensor")
    if value.dim() not in ranks:
        wanted = " or ".join(f"{rank}-D" for rank in ranks)
        raise InputError(f"{name} must be {wanted}, got shape {tuple(value.shape)}")


def geometry(
    weight_shape: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[list[int], list[int], list[int], int]:
    """Stride, padding as (top, bottom, left, right), dilation and groups."""
    stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
    if not isinstance(padding, str):
        totals = [2 * side for side in _pair("padding", padding)]
    elif padding == "valid":
        totals = [0, 0]
    elif padding != "same":
        raise InputError(f"padding must be 'valid', 'same' or integers, got {padding!r}")
    elif stride != [1, 1]:
        raise InputError(f"padding='same' needs stride 1, got {tuple(stride)}")
    else:
        totals = [(weight_shape[2 + axis] - 1) * dilation[axis] for axis in (0, 1)]
    sides = [side for total in totals for side in (total // 2, total - total // 2)]
    return stride, sides, dilation, _integer("groups", groups)


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype in which `F.conv2d` would use it here."""
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and device != "meta" and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def describe(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> ConvSpec:
    """The spec of an operator's call. Raises unless its tensors fit one another."""
    if (x.dim(), len(weight_shape), len(stride), len(padding), len(dilation)) != (4, 4, 2, 4, 2):
        raise InputError("expected a 4-D input and weight, two strides and dilations, four pads")
    if x.dtype not in FLOATS:
        raise InputError(f"input must be float16, bfloat16, float32 or float64, got {x.dtype}")
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and (other.dtype, other.device) != (x.dtype, x.device):
            raise InputError(
                f"input is {x.dtype} on {x.device} but {name} is {other.dtype} on {other.device}"
            )
    if x.shape[1] != weight_shape[1] * groups:
        raise InputError(
            f"a weight of shape {tuple(weight_shape)} with groups={groups} takes "
            f"{weight_shape[1] * groups} input channels, got {x.shape[1]}"
        )
    if bias is not None and bias.shape != (weight_shape[0],):
        raise InputError(f"bias must have shape ({weight_shape[0]},), got {tuple(bias.shape)}")
    return ConvSpec(
        batch=x.shape[0],
        in_channels=x.shape[1],
        out_channels=weight_shape[0],
        in_size=(x.shape[2], x.shape[3]),
        kernel=(weight_shape[2], weight_shape[3]),
        stride=(stride[0], stride[1]),
        padding=(padding[0], padding[1], padding[2], padding[3]),
        dilation=(dilation[0], dilation[1]),
        groups=groups,
        dtype=x.dtype,
        device=x.device.type,
    )


def _pair(name: str, value: Any) -> list[int]:
    values = value if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, 2):
        raise InputError(f"{name} must be one integer or two, got {value!r}")
    return [_integer(name, values[0]), _integer(name, values[-1])]


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be given as integers, got {value!r}")
    return operator.index(value)


MOST_ENTRIES = 512
MOST_ENTRIES_ALIKE = 64
MOST_BYTES = 4 * MEMORY_BOUND
_LARGEST_BATCH_CLASS = 64

Problem = tuple[str, ConvSpec, torch.device, bool, tuple[object, ...]]
Key = tuple[Problem, object, int]


@dataclass(frozen=True)
class Packed:
    implementation: Implementation
    step: Routine
    constants: list[Tensor]
    size: int


class StepCache:
    """Least recently used first. A weight that changes in place replaces its own entry."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.entries: OrderedDict[Key, Packed] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self, problem: Problem, constants: list[Tensor], pack: Callable[[list[Tensor]], Packed]
    ) -> Packed:
        # Unlike an address, a dead reference is never mistaken for a later tensor's.
        key = (problem, weakref.ref(constants[0].untyped_storage()), constants[0].data_ptr())
        with self._lock:
            # A weight computed for each call, as under autocast, is known only by its contents.
            alike = [key] if key in self.entries else self._keys_of(problem)
            candidates = [(at, self.entries[at]) for at in alike]
        for at, candidate in candidates:
            if all(map(_same_bits, candidate.constants, constants)):
                with self._lock, contextlib.suppress(KeyError):
                    self.entries.move_to_end(at)
                return candidate
        packed = pack([each.clone(memory_format=torch.contiguous_format) for each in constants])
        with self._lock:
            self.entries.pop(key, None)
            self.entries[key] = packed
            self._evict(problem)
        return packed

    def _keys_of(self, problem: Problem) -> list[Key]:
        return [key for key in self.entries if key[0] == problem]

    def _evict(self, problem: Problem) -> None:
        for key in self._keys_of(problem)[:-MOST_ENTRIES_ALIKE]:
            del self.entries[key]
        size = sum(each.size for each in self.entries.values())
        while len(self.entries) > MOST_ENTRIES or (size > MOST_BYTES and len(self.entries) > 1):
            size -= self.entries.popitem(last=False)[1].size


CACHE = StepCache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=CACHE.clear)  # another thread may have held the lock


def run(
    name: str,
    spec: ConvSpec,
    options: Tiling,
    x: Tensor,
    weight_parts: Sequence[Tensor],
    bias: Tensor | None,
    to_dense: Callable[..., Tensor] = lambda weight: weight,
) -> Tensor:
    """Convolve by the implementation `name`, with the weight `to_dense(*weight_parts)`."""
    if spec.batch == 0:
        return x.new_empty(spec.out_shape)
    # A step takes any batch size, which only guides the choice of tiling.
    spec = replace(spec, batch=min(1 << (spec.batch - 1).bit_length(), _LARGEST_BATCH_CLASS))

    def pack(constants: list[Tensor]) -> Packed:
        weight = to_dense(*constants[: len(weight_parts)])
        method, tiling = _choose(name, spec, options, weight)
        choice = Choice(method.name, method.method, tiling)
        step = backend_for(spec.device).build(
            choice, spec, weight, None if bias is None else constants[-1]
        )
        size = sum(each.nbytes for each in constants) + _packed_bytes(method, step, spec, tiling)
        return Packed(method, step, constants, size)

    problem = (name, spec, x.device, bias is None, tuple(options.items()))
    constants = [each.detach() for each in (*weight_parts, bias) if each is not None]
    with torch.autocast(spec.device, enabled=False):
        return CACHE.get(problem, constants, pack).step(x).contiguous()


def fft_tiling(spec: ConvSpec, options: Tiling) -> Tiling | None:
    """The tiling for `torch.fft`, or None if none is within the memory bound.

    A lossy result depends on the tiles, so those are the whole image wherever it fits, and never
    depend on the batch size.
    """
    lossy = any(option in options for option in FftOps.lossy_options)
    next_power2 = bool(options.get("next_power2"))
    tiles = fitting_tiles(replace(spec, batch=1) if lossy else spec, next_power2)
    if not tiles:
        return None
    tile = WHOLE_IMAGE if lossy and WHOLE_IMAGE in tiles else tiles[0]
    return {"tile": tile, "channel_sum": channel_sums(spec)[0], **options}


def _choose(
    name: str, spec: ConvSpec, options: Tiling, weight: Tensor
) -> tuple[Implementation, Tiling]:
    """The best guess, as nothing is timed. A kernel is preferred to torch operations."""
    methods, reason = backend_for(spec.device).accepting(name, spec, options)
    if not methods:
        raise InputError(f"{name} cannot run this convolution: {reason}")
    method = min(methods, key=lambda each: each.method == "ops")
    if isinstance(method, FftOps):
        return method, fft_tiling(spec, options) or options
    return method, {**method.tilings(spec, density_of(weight))[0], **options}


def _packed_bytes(method: Implementation, step: Routine, spec: ConvSpec, tiling: Tiling) -> int:
    """About what a step holds: the spectra, or each weight in float32 with an index."""
    if isinstance(step, NativeRoutine):
        return sum(constant.nbytes for constant in step.packed.constants)
    if isinstance(method, FftOps):
        return Geometry(spec, tiling).spectra_bytes
    return 8 * math.prod(spec.weight_shape)


def _same_bits(copy: Tensor, current: Tensor) -> bool:
    if copy.shape != current.shape:
        return False
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[copy.itemsize]
    return torch.equal(copy.view(bits), current.resolve_neg().view(bits))
