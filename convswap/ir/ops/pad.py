"""Padding that a convolution does not do itself: reflected, replicated, circular or a constant."""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from convswap.ir.ops.base import Chain, Example, Operation, all_ints
from convswap.ir.spec import Padding, Shape
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Pad(Operation):
    padding: Padding
    mode: str = "constant"
    value: float = 0.0

    names = ("pad",)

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

    @classmethod
    def examples(cls) -> list[Example]:
        pads = [cls((0,), (1, 2, 3, 0), mode) for mode in ("reflect", "replicate", "circular")]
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
