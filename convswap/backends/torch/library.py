"""PyTorch's own convolution at its best: the baseline that every other implementation must beat.

Every tiling names a "layout". A step converts its input to that layout and returns its output in
it. A vendor's fused activation is used only where it treats NaN and infinity as eager does.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends.implementation import Implementation, Routine
from convswap.backends.torch import MEMORY_FORMATS, finish_in_place, split_padding
from convswap.ir.activations import IDENTITY, Activation
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec


class Eager(Implementation):
    """Plain `F.conv2d`. Valid for everything, so it is also the fallback."""

    name, method, rank = "torch", "eager", 0
    operands = ("float", "bfloat16", "int8")  # by rounding them, which is no faster than float32

    def decline(self, spec: ConvSpec) -> str | None:
        return None

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        layouts = ["nchw"] if spec.narrow or spec.linear else MEMORY_FORMATS
        return [{"layout": layout} for layout in layouts]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Routine:
        layout = MEMORY_FORMATS[str(tiling.get("layout", "nchw"))]
        inner = torch.contiguous_format if breaks_channels_last(spec) else layout
        weight = spec.narrow.layer.round_weight(weight) if spec.narrow else weight
        weight = weight.contiguous(memory_format=inner)
        padding, pad_rest = split_padding(spec)
        geometry = (spec.stride, padding, spec.dilation, spec.groups)

        def step(x: Tensor, residual: Tensor | None = None) -> Tensor:
            x = spec.narrow.layer.round_input(x) if spec.narrow else x
            if spec.linear:
                y = F.linear(x.flatten(1), weight.flatten(1), bias)[:, :, None, None]
            else:
                y = F.conv2d(pad_rest(x).contiguous(memory_format=inner), weight, bias, *geometry)
            return finish_in_place(y, residual, spec.activation).contiguous(memory_format=layout)

        return step


class OneDnn(Implementation):
    """oneDNN on weights reordered once, with bias, residual and activation as post-ops."""

    name, method, rank = "torch", "onednn", 0

    def decline(self, spec: ConvSpec) -> str | None:
        if spec.device != "cpu" or not torch.backends.mkldnn.is_available():
            return "oneDNN needs a CPU build of torch that includes it"
        if breaks_channels_last(spec):
            return "oneDNN is unreliable for this shape in half precision"
        return None if _onednn_runs(spec.dtype) else f"oneDNN has no {spec.dtype} on this CPU"

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        # With reordered weights oneDNN always works in channels_last.
        return [{"layout": "channels_last"}]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Routine:
        return onednn_routine(spec, reorder_for_onednn(spec, weight), bias)


def reorder_for_onednn(spec: ConvSpec, weight: Tensor) -> Tensor:
    """In the order that suits `spec`. Other sizes can use it too."""
    padding, _ = split_padding(spec)
    geometry = (padding, spec.stride, spec.dilation, spec.groups)
    rows, columns = (spec.padded_size[axis] - 2 * padding[axis] for axis in (0, 1))
    return torch.ops.mkldnn._reorder_convolution_weight(
        weight.contiguous(), *geometry, (max(spec.batch, 1), spec.in_channels, rows, columns)
    )


def onednn_routine(spec: ConvSpec, packed: Tensor, bias: Tensor | None) -> Routine:
    padding, pad_rest = split_padding(spec)
    geometry = (padding, spec.stride, spec.dilation, spec.groups)
    bias = None if bias is None else bias.contiguous()
    # After a residual, torch's grouped path applies ReLU whatever activation it is given.
    fusable = not spec.residual and _onednn_matches_eager(spec.activation, spec.dtype)
    fused, remaining = (spec.activation, IDENTITY) if fusable else (IDENTITY, spec.activation)
    post_op = fused.post_op or ()
    convolve = torch.ops.mkldnn._convolution_pointwise
    alone, with_residual = convolve.default, convolve.binary
    # torch 2.11 cannot fuse a residual whose two layouts coincide.
    ambiguous_layout = spec.out_channels == 1 or spec.out_size == (1, 1)

    def step(x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not len(x):
            return _channels_last(x.new_empty((0, *spec.out_shape[1:])))
        x = _channels_last(pad_rest(x))
        if residual is None or ambiguous_layout:
            y = alone(x, packed, bias, *geometry, *post_op)
            return finish_in_place(y, residual, remaining)
        other = _channels_last(residual)
        y = with_residual(x, other, packed, bias, *geometry, "add", None, None, [], None)
        return finish_in_place(y, None, remaining)

    return step


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def breaks_channels_last(spec: ConvSpec) -> bool:
    """Shapes on which oneDNN's half-precision channels_last kernels give garbage or crash."""
    windows_in_padding = any(pad >= spec.span[side // 2] for side, pad in enumerate(spec.padding))
    half_on_cpu = spec.device == "cpu" and spec.dtype.itemsize == 2
    return half_on_cpu and (spec.out_size[1] == 1 or windows_in_padding)


def _onednn_runs(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return dtype == torch.float32


@cache
def _onednn_matches_eager(activation: Activation, dtype: torch.dtype) -> bool:
    """Asked of the host, since it depends on the instruction set: on x86 ReLU turns NaN into 0."""
    if activation == IDENTITY:
        return True
    if activation.post_op is None:
        return False
    channels = 16
    values = torch.tensor((math.nan, math.inf, -math.inf), dtype=dtype, device="cpu")
    x = _channels_last(values.expand(1, channels, 2, -1))
    weight = _channels_last(x.new_ones((channels, channels, 1, 1)))
    geometry = ((0, 0), (1, 1), (1, 1), 1)
    y = torch.ops.mkldnn._convolution_pointwise(x, weight, None, *geometry, *activation.post_op)
    return torch.allclose(y, activation(x), equal_nan=True)


IMPLEMENTATIONS = [Eager, OneDnn]
