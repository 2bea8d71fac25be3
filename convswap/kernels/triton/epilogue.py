"""Bias, residual and activation in one pass, for convolutions that a library computes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from convswap.ir.spec import ConvSpec
from convswap.kernels.triton import launch
from convswap.support.gpu import on_device

_BLOCK = 1024


def fused_epilogue(
    spec: ConvSpec, bias: Tensor | None, device: torch.device, layout: torch.memory_format
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """A function of the unbiased output, which it may overwrite, and the residual."""
    from convswap.kernels.triton.kernels import epilogue

    biases = launch.float_bias(spec, bias, device)
    plane = 1 if layout == torch.channels_last else math.prod(spec.out_size)
    scalars = (spec.out_channels, plane, *launch.activation_arguments(spec.activation))

    def finish(y: Tensor, residual: Tensor | None) -> Tensor:
        launch.check_tensor(y, (len(y), *spec.out_shape[1:]), spec, device)
        y = y.contiguous(memory_format=layout)
        if residual is not None:
            launch.check_tensor(residual, y.shape, spec, device)
            residual = residual.contiguous(memory_format=layout)
        with on_device(device):
            for images in launch.batch_slices(spec, len(y)):
                part, addend = y[images], None if residual is None else residual[images]
                count = part.numel()
                grid = (-(-count // _BLOCK),)
                epilogue[grid](part, addend, biases, count, *scalars, spec.activation.kind, _BLOCK)
        return y

    # Compiled now, so that a failure is the builder's to report.
    zeros = torch.zeros((1, *spec.out_shape[1:]), dtype=spec.dtype, device=device)
    finish(zeros.clone(), zeros if spec.residual else None)
    return finish
