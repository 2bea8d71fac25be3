"""Triton candidates for pools and norms. A norm applies its activation as it stores."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from convswap.backends.cuda import launch, on_device
from convswap.backends.implementation import Routine
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.base import Operation
from convswap.ir.ops.norms import GroupNorm, LayerNorm
from convswap.ir.ops.pool import Pool
from convswap.ir.spec import shape_of
from convswap.ir.types import ImageShape
from convswap.support.errors import InputError

_BLOCK = 256
_MOST_TAPS = 256  # a window is unrolled


def kernels(flow: Dataflow, value: int, device: torch.device) -> dict[str, Callable[[], Routine]]:
    operation, image = flow.operations[value], flow.input_shapes(value)[0]
    if flow.dtype not in launch.DTYPES or launch.unavailable(device.type):
        return {}
    if isinstance(operation, Pool) and math.prod(operation.window) <= _MOST_TAPS:
        return {"triton": partial(_pool, operation, image, device)}
    norm = isinstance(operation, GroupNorm | LayerNorm)
    if norm and operation.activation.kind in launch.ACTIVATIONS:  # type: ignore[attr-defined]
        return {"triton": partial(_norm, operation, image, device)}  # type: ignore[arg-type]
    return {}


def _routine(
    operation: Operation,
    image: ImageShape,
    device: torch.device,
    enqueue: Callable[[Tensor, Tensor, bool], object],
    either_layout: bool,
) -> Routine:
    """`enqueue` gets a dense input and output, and whether both are channels_last."""

    def routine(x: Tensor) -> Tensor:
        if x.shape[1:] != image or x.dtype not in launch.DTYPES or x.device.type != device.type:
            raise InputError(
                f"expected float images of shape {image} on {device}, "
                f"got {x.dtype} of shape {tuple(x.shape)} on {x.device}"
            )
        shape = operation.out_shape(shape_of(x))
        if not 0 < max(x.numel(), math.prod(shape)) <= launch.MOST_ELEMENTS:
            return operation(x)
        by_pixel = either_layout and not x.is_contiguous()
        layout = torch.channels_last if by_pixel else torch.contiguous_format
        out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
        with on_device(x.device):
            enqueue(x.contiguous(memory_format=layout), out, by_pixel)
        return out

    return routine


def _pool(op: Pool, image: ImageShape, device: torch.device) -> Routine:
    from convswap.backends.cuda._triton import pool

    shares = [torch.from_numpy(op.shares(i, size)).to(device) for i, size in enumerate(image[1:])]
    window = (*op.window, *op.stride, *op.padding)

    def enqueue(x: Tensor, out: Tensor, by_pixel: bool) -> None:
        sizes = (out.numel(), image[0] if by_pixel else 1, *image[1:], *out.shape[2:])
        grid = (-(-out.numel() // _BLOCK),)
        pool[grid](x, out, *shares, *sizes, *window, op.kind == "max", _BLOCK)

    return _routine(op, image, device, enqueue, either_layout=True)


def _norm(op: LayerNorm | GroupNorm, image: ImageShape, device: torch.device) -> Routine:
    from convswap.backends.cuda._triton import normalise

    if isinstance(op, GroupNorm):
        groups, repeats, apart = op.groups or image[0], math.prod(image[1:]), 1
        length, centred, over_channels = math.prod(image) // groups, True, False
    else:
        groups, repeats, apart = 1, 1, math.prod(image[op.axis :])
        length, centred, over_channels = op.length, op.centred, op.axis == 1
    gains = [
        g if g is None else g.detach().to(device, torch.float32).contiguous() for g in op.gains()
    ]
    scalars = (groups, repeats, op.eps, *launch.activation_arguments(op.activation))
    constants = (length, centred, op.activation.kind, launch.covering_block(length, 32, 1024))

    def enqueue(x: Tensor, out: Tensor, by_pixel: bool) -> None:
        grid = (x.numel() // length,)
        normalise[grid](x, out, *gains, 1 if by_pixel else apart, *scalars, *constants)

    return _routine(op, image, device, enqueue, either_layout=over_channels)
