"""Layers that multiply operands narrower than float32, and sum them in 32 bits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from convswap.ir.filters import Phases
from convswap.support.tolerance import LAYER_TOLERANCE

if TYPE_CHECKING:
    from convswap.ir.quantization import Quantization


class Precision(NamedTuple):
    """A row of the table below: one kind of narrow operand."""

    element: torch.dtype  # in which a layer takes its input
    # Whether it needs each channel's range, from calibration data. Otherwise it is a cast.
    calibrated: bool
    tolerance: float  # of a kernel against torch on the same rounded operands


# Winograd rounds transformed half-precision operands, and so rounds differently from torch.
PRECISIONS = {
    "int8": Precision(torch.uint8, calibrated=True, tolerance=LAYER_TOLERANCE),
    "bfloat16": Precision(torch.bfloat16, calibrated=False, tolerance=2**-6),
    "float16": Precision(torch.float16, calibrated=False, tolerance=2**-9),
}


class NarrowLayer(ABC):
    """All that such a layer needs beside its float weights."""

    element: torch.dtype  # in which it takes its input
    input: Quantization | None  # for bytes, what they stand for
    phases: Phases | None
    # Whether the maps from here to the next narrow layers stay float32, as bfloat16 spoils them.
    wide_maps: bool
    # Whether it runs on a library's half-precision kernels, as on CUDA. Its result is then narrow
    # too, and every map keeps torch's layout.
    planar: bool = False

    @property
    def precision(self) -> str:
        return next(name for name, row in PRECISIONS.items() if row.element == self.element)

    @abstractmethod
    def round_input(self, x: Tensor, axis: int = 1) -> Tensor:
        """`x` as the layer sees it. `axis` has its channels."""

    def round_weight(self, weight: Tensor) -> Tensor:
        return weight


@dataclass(frozen=True, eq=False)
class HalfLayer(NarrowLayer):
    """Its weights stay float32 in the model, and are rounded after any norm is folded into them."""

    element: torch.dtype = torch.bfloat16
    phases: Phases | None = None
    wide_maps: bool = False
    planar: bool = False

    input = None

    def round_input(self, x: Tensor, axis: int = 1) -> Tensor:
        return x.to(self.element).to(x.dtype)

    def round_weight(self, weight: Tensor) -> Tensor:
        return self.round_input(weight)
