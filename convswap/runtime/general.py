"""Convolutions that are packed once, and then run at any size with nothing to compile."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from convswap.codegen.target import Target
from convswap.ir.spec import ConvSpec
from convswap.kernels.base import Step
from convswap.kernels.cpu import any_size
from convswap.kernels.torch.library import Eager, OneDnn, onednn_step, reorder_for_onednn
from convswap.lowering.program import Program
from convswap.runtime.loading import LoadedProgram

# From the same layer's spec at another size to its step.
GeneralLayer = Callable[[ConvSpec], Step]


def general_layer(
    spec: ConvSpec, weight: Tensor, bias: Tensor | None, target: Target
) -> GeneralLayer:
    """oneDNN gets only grouped layers, whose weights are small.

    The order in which it wants weights changes with the size, and from one such order to another
    it can take 40 times as long as to convolve.
    """
    if any_size.takes(spec):
        program = LoadedProgram(Program.alone(any_size.pack(spec, weight, bias, target)))
        return partial(_generated, program, target)
    has_onednn = torch.backends.mkldnn.enabled and OneDnn(target).decline(spec) is None
    if spec.groups > 1 and spec.dtype == torch.float32 and has_onednn:
        return partial(onednn_step, packed=reorder_for_onednn(spec, weight), bias=bias)
    return partial(Eager(target).build, weight=weight, bias=bias, tiling={})


def _generated(program: LoadedProgram, target: Target, spec: ConvSpec) -> Step:
    sized = program.resized(any_size.types(spec), any_size.sizes(spec, target))

    def step(*inputs: Tensor) -> Tensor:
        return sized([x.permute(0, 2, 3, 1) for x in inputs])[0].permute(0, 3, 1, 2)

    return step
