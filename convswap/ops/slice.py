"""Part of each image, from indexing, `narrow`, `split` or `chunk`. Whole channels cost no copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.ir.spec import Shape
from convswap.ir.types import CHANNEL_MULTIPLE, ImageShape, ValueType
from convswap.kernels.cpu import strided
from convswap.ops.base import Chain, Example, Operation
from convswap.support.errors import InputError

Bounds = tuple[int | None, int | None, int | None]  # of a Python slice
WHOLE: Bounds = (None, None, None)


@dataclass(frozen=True)
class Slice(Operation):
    channels: Bounds = WHOLE
    rows: Bounds = WHOLE
    columns: Bounds = WHOLE

    spellings = ("map_slice",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        source, *bounds = chain.args
        return chain.sized(chain.read(source), cls, *bounds) if chain.is_map(source) else None

    @property
    def _slices(self) -> list[slice]:
        return [slice(*bounds) for bounds in (self.channels, self.rows, self.columns)]

    def _ranges(self, image: ImageShape) -> list[range]:
        return [range(size)[part] for size, part in zip(image, self._slices, strict=True)]

    def out_shape(self, *shapes: Shape) -> Shape:
        channels, height, width = map(len, self._ranges(shapes[0][1:]))
        if not channels * height * width:
            raise InputError(f"a slice of a map of shape {shapes[0]} is empty")
        return shapes[0][0], channels, height, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0][(slice(None), *self._slices)]

    def _axes(self, image: ImageShape) -> tuple[list[strided.Axis], int]:
        """With the element at which the part starts."""
        parts = [*zip(self._ranges(image), strided.dense_steps(image), strict=True)]
        sizes, steps = [len(part) for part, _ in parts], [part.step * step for part, step in parts]
        start = sum(part.start * step for part, step in parts)
        return [*map(strided.Axis, sizes, steps, strided.dense_steps(sizes))], start

    def view_start(self, shape: ImageShape) -> int | None:
        axes, start = self._axes(shape)
        return start if strided.is_one_run(axes) else None

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        b, (axes, start) = KernelBuilder(target, inputs, output), self._axes(inputs[0].shape)
        strided.copy(b, axes, skip=start)
        return b.packed()

    def channel_sources(self, shapes: Sequence[ImageShape]) -> list[tuple[int, int]] | None:
        channels, *rest = self._ranges(shapes[0])
        return [(0, c) for c in channels] if tuple(map(len, rest)) == shapes[0][1:] else None

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        channels = self._ranges(shapes[0])[0]
        aligned = channels.step == 1 and channels.start % CHANNEL_MULTIPLE == 0
        return aligned and self.channel_sources(shapes) is not None

    @classmethod
    def examples(cls) -> list[Example]:
        parts: list[dict[str, Bounds]] = [
            {"channels": (16, -1, None)},
            {"rows": (1, None, 2), "columns": (1, None, 2)},
            {"channels": (1, None, 2), "columns": (2, -1, None)},
            {"columns": (-1, None, None)},
            {"rows": (1, 3, None), "columns": (None, None, 6)},
        ]
        return [(cls((0,), **part), [(2, 21, 4, 39)]) for part in parts]


OPERATORS = [Slice]
