"""Convolutions made of torch operations and vendor libraries, and what they share."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends.implementation import Implementation, Routine
from convswap.ir.activations import Activation
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec, Pair

MEMORY_FORMATS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

# Some images, and some rows of each.
Piece = tuple[slice, slice]


class TorchOps(Implementation):
    """An algorithm written in torch operations, which run on any device."""

    method = "ops"

    def decline(self, spec: ConvSpec) -> str | None:
        return None if spec.dtype in FLOATS else f"does not run in {spec.dtype}"

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        return [{}]


def finish_in_place(biased: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    """The epilogue, overwriting `biased` wherever torch can."""
    if residual is not None:
        biased.add_(residual)
    return activation.overwrite(biased)


def split_padding(spec: ConvSpec) -> tuple[Pair, Callable[[Tensor], Tensor]]:
    """The symmetric padding that torch's convolutions take, and a function that adds the rest."""
    top, bottom, left, right = spec.padding
    rows, columns = min(top, bottom), min(left, right)
    rest = (left - columns, right - columns, top - rows, bottom - rows)
    return (rows, columns), (lambda x: F.pad(x, rest)) if any(rest) else (lambda x: x)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision is stored as such but summed in float32, as in torch's own convolution."""
    return torch.promote_types(dtype, torch.float32)


def split_into_pieces(batch: int, rows: int, rows_per_piece: int) -> Iterator[Piece]:
    """Cover the batch with as many whole images as fit in a piece, or else with bands of rows."""
    band = max(min(rows_per_piece, rows), 1)
    images = max(rows_per_piece // rows, 1)
    for image in range(0, batch, images):
        for row in range(0, rows, band):
            yield slice(image, min(image + images, batch)), slice(row, min(row + band, rows))


def piecewise_routine(
    spec: ConvSpec,
    bias: Tensor | None,
    convolve: Callable[[Tensor], Iterator[tuple[Piece, Tensor]]],
) -> Routine:
    """A step from `convolve(x)`, which yields pieces of the output that may be overwritten."""
    channel_bias = None if bias is None else bias[:, None, None].to(working_dtype(spec.dtype))

    def step(x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = x.new_empty((len(x), *spec.out_shape[1:]))
        for (images, rows), y in convolve(x):
            if channel_bias is not None:
                y.add_(channel_bias)
            addend = None if residual is None else residual[images, :, rows]
            out[images, :, rows] = finish_in_place(y, addend, spec.activation)
        return out

    return step
