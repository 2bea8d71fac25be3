"""Padding that a convolution does not do itself: reflected, replicated, circular or a constant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.ir.spec import Padding, Shape
from convswap.ir.types import ValueType
from convswap.ops.base import Chain, Example, Operation, all_ints
from convswap.support.errors import InputError

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_CONSTANT = -1  # in place of the row or column that is copied


@dataclass(frozen=True)
class Pad(Operation):
    padding: Padding
    mode: str = "constant"
    value: float = 0.0

    spellings = ("pad",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        pad = padding_of(chain)
        return pad and replace(pad, inputs=chain.read(chain.args[0]))

    def out_shape(self, *shapes: Shape) -> Shape:
        (batch, channels, height, width), (top, bottom, left, right) = shapes[0], self.padding
        room = min(height - max(top, bottom), width - max(left, right))
        if (self.mode == "reflect" and room < 1) or (self.mode == "circular" and room < 0):
            raise InputError(f"a {height}x{width} map is too small for its {self.mode} padding")
        return batch, channels, top + height + bottom, left + width + right

    def __call__(self, *inputs: Tensor) -> Tensor:
        top, bottom, left, right = self.padding
        return F.pad(inputs[0], (left, right, top, bottom), self.mode, self.value or None)

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        (channels, height, width), (_, rows, columns) = inputs[0].shape, output.shape
        left = self.padding[2]
        b = KernelBuilder(target, inputs, output)
        source_rows = b.carry(self._sources(height, self.padding[:2]))
        source_columns = b.carry(self._sources(width, self.padding[2:]))
        fill, one_lane = b.splat(self.value), b.mask(0, 1)
        for item in b.share(b.batch * (channels * rows)):
            image, line = item.split(channels * rows)
            channel, y = b.integer(line).split(rows)
            row = b.input(0, image) + (channel * height + source_rows[y]) * width
            copy = b.output(image) + line * columns
            for copied in b.either(source_rows[y] > _CONSTANT):
                for x in b.range(0, width, b.lanes):
                    mask = b.mask(0, width - x) if width % b.lanes else None
                    (copy + (left + x)).store((row + x).load(mask) if copied else fill, mask)
                for margin in ((0, left), (left + width, columns)):
                    for x in b.range(*margin):
                        constant = self.mode == "constant"
                        edge = fill if constant else (row + source_columns[x]).broadcast()
                        (copy + x).store(edge, one_lane)
        return b.packed()

    def _sources(self, size: int, sides: tuple[int, int]) -> NDArray[np.int64]:
        positions = np.arange(size, dtype=np.int64)
        if self.mode == "constant":
            return np.pad(positions, sides, constant_values=_CONSTANT)
        return np.pad(positions, sides, _NUMPY_MODES[self.mode])  # type: ignore[call-overload]

    @classmethod
    def examples(cls) -> list[Example]:
        pads = [cls((0,), (1, 2, 3, 0), mode) for mode in _NUMPY_MODES]
        return [(pad, [(2, 3, 4, 19)]) for pad in (*pads, cls((0,), (2, 0, 1, 1), value=-1.5))]


def padding_of(chain: Chain) -> Pad | None:
    """The node as a `Pad` with no inputs yet, if it adds to height and width alone."""
    given = chain.unary(pad=None, mode="constant", value=None) if chain.name == "pad" else None
    if given is None or not all_ints(sides := given["pad"]):
        return None
    value = given["value"] or 0.0
    if min(sides, default=0) < 0 or any(sides[4:]) or not isinstance(value, int | float):
        return None
    left, right, top, bottom = (*sides, 0, 0, 0, 0)[:4]
    return Pad((), (top, bottom, left, right), given["mode"], float(value))


OPERATORS = [Pad]
