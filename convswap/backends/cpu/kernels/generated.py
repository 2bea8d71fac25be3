"""What all implementations with a generated CPU kernel have in common."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convswap.backends.cpu.codegen.kernel import Kernel, KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Flag, Index, Vector
from convswap.backends.implementation import MEMORY_BOUND, Implementation
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType
from convswap.support.errors import InputError

Floats = NDArray[np.float32]
Layout = TypeVar("Layout")

# Lane masks compare positions within a map as 32-bit integers.
_MAX_PIXELS = 2**30
_MAX_STEP = 1024


class ForTarget(Implementation):
    """Builds its routines for one processor."""

    def __init__(self, target: Target) -> None:
        self.target = target


class Native(ForTarget):
    """Runs as generated code on the CPU, and so can join a program."""

    generated = True

    def decline_shape(self, spec: ConvSpec) -> str | None:
        return None

    def decline(self, spec: ConvSpec) -> str | None:
        if spec.dtype != torch.float32:
            return "the generated kernel needs float32"
        if math.prod(spec.padded_size) > _MAX_PIXELS:
            return f"the map has more than {_MAX_PIXELS} pixels"
        if max(*spec.stride, *spec.dilation) > _MAX_STEP:
            return f"the stride or dilation is above {_MAX_STEP}"
        return self.decline_shape(spec)

    def streams(self, weight_bytes: int) -> bool:
        """Whether every pass over weights of that size fetches them from beyond a core's cache."""
        return weight_bytes > 2 * self.target.l2_bytes


class Generated(Native, Generic[Layout]):
    """A float32 kernel. Its layout fixes every size that packing and code must agree on."""

    overwrites_residual = True

    @abstractmethod
    def layout(self, spec: ConvSpec, tiling: Tiling) -> Layout: ...

    @abstractmethod
    def pack(self, layout: Layout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        """The kernel's constants."""

    @abstractmethod
    def generate(self, b: KernelBuilder, layout: Layout) -> None: ...

    def build(
        self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling
    ) -> PackedKernel:
        layout, kernel = _generate(self, spec, json.dumps(dict(tiling), sort_keys=True))
        check_workspace(kernel)
        biases = np.zeros(spec.out_channels, np.float32) if bias is None else _floats(bias)
        return PackedKernel(kernel, self.pack(layout, _floats(weight), biases))


def check_workspace(kernel: Kernel) -> None:
    if kernel.scratch_bytes > MEMORY_BOUND:
        raise InputError(f"the workspace would take {kernel.scratch_bytes >> 20} MiB")


def conv_builder(spec: ConvSpec, target: Target) -> KernelBuilder:
    if spec.narrow:
        return KernelBuilder(target, spec.narrow.inputs, spec.narrow.output)
    source, result = ValueType(spec.in_shape[1:]), ValueType(spec.out_shape[1:])
    return KernelBuilder(target, [source, result][: 1 + spec.residual], result)


def store_result(
    b: KernelBuilder, spec: ConvSpec, image: Index, at: Index, biased: Vector, mask: Flag | None
) -> None:
    """The fused epilogue, for one vector of pixels `at` floats into the output image."""
    if spec.residual:
        biased += (b.input(1, image) + at).load(mask)
    (b.output(image) + at).store(spec.activation.emit(biased), mask)


def tiling_number(tiling: Tiling, key: str, most: int) -> int:
    """Tilings come from caches and saved files too, so each number is checked."""
    number = tiling.get(key)
    if not isinstance(number, int) or not 1 <= number <= most:
        raise InputError(f"the tiling's {key} must be from 1 to {most}, got {number!r}")
    return number


def balanced(count: int, most: int) -> int:
    """The size of the fewest equal pieces, none above `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, max(most, 1)))


def pad_axis(array: NDArray, axis: int, multiple: int) -> NDArray:
    """`array` with zeros appended along `axis` up to a multiple of `multiple`."""
    missing = round_up(array.shape[axis], multiple) - array.shape[axis]
    if not missing:
        return array
    return np.pad(array, [(0, missing if each == axis else 0) for each in range(array.ndim)])


def offset_of(places: Sequence[Index], steps: Iterable[int]) -> Index:
    return sum(place * step for place, step in zip(places, steps, strict=False))


def distinct(tilings: list[Tiling]) -> list[Tiling]:
    return [tiling for i, tiling in enumerate(tilings) if tiling not in tilings[:i]]


@lru_cache(maxsize=64)
def _generate(method: Generated[Layout], spec: ConvSpec, tiling_json: str) -> tuple[Layout, Kernel]:
    layout = method.layout(spec, json.loads(tiling_json))
    b = conv_builder(spec, method.target)
    method.generate(b, layout)
    return layout, b.finish(1 if spec.residual and method.overwrites_residual else None)


def _floats(tensor: Tensor) -> Floats:
    return tensor.to("cpu", torch.float32).contiguous().numpy()
