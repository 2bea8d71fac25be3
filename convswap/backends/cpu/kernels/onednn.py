"""oneDNN's bfloat16 and int8 convolutions, through which a narrow layer can reach Intel's AMX.

oneDNN gives only the sums. Its zero points are for whole tensors, its activations lose NaN, and it
counts no clipping, so generated kernels do the rest in one pass.
"""

from array import array
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Vector
from convswap.backends.cpu.kernels.generated import ForTarget
from convswap.backends.cpu.kernels.narrow.base import Operands
from convswap.backends.cpu.kernels.operators.elementwise import convert, elementwise
from convswap.backends.cpu.loading import NativeRoutine
from convswap.backends.implementation import Routine, TypedRoutine
from convswap.backends.torch.library import Eager, OneDnn, breaks_channels_last
from convswap.ir.activations import IDENTITY
from convswap.ir.plan import Tiling
from convswap.ir.precision import Quantization, in_quads, longest_run
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType
from convswap.support.torch_internals import onednn_integer_sums, onednn_pack_integers


class OneDnnNarrow(ForTarget):
    name, method, rank = "torch", "onednn narrow", 2
    operands = ("bfloat16", "int8")

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        # Without AMX it has no instruction that generated kernels lack, and takes a pass more.
        self.last_resort = not target.has("amx-tile")

    def decline(self, spec: ConvSpec) -> str | None:
        if not (self.target.x86 and torch.backends.mkldnn.is_available()):
            return "needs an x86 build of torch that includes oneDNN"
        if max(*spec.stride, *spec.dilation) >= 2**16:
            return "oneDNN takes no such stride or dilation"
        if spec.groups > 1:
            return "tiles of products need groups of 1"
        in_bfloat16 = replace(spec, dtype=torch.bfloat16)
        if spec.operands == "bfloat16" and breaks_channels_last(in_bfloat16):
            return "oneDNN is unreliable for this shape in half precision"
        return None

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        return [{}]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Routine:
        assert spec.narrow is not None
        layer, (stored, *residual) = Operands(spec, weight, bias, 0), spec.narrow.inputs
        rounding, before = layer.rounding, None
        if stored.element != rounding.element:
            operand = ValueType.by_pixel(stored.shape, rounding.element, rounding.input)
            before = convert(KernelBuilder(self.target, [stored], operand))
        in_bytes = rounding.input is not None
        sums = ValueType.by_pixel(spec.out_shape[1:], torch.float32 if in_bytes else torch.bfloat16)
        # Zero filters fill each pixel, so that the result is stored as a kernel expects it.
        filters = F.pad(layer.weights, (0, 0, 0, 0, 0, 0, 0, sums.pitch - spec.out_channels))
        if rounding.input:
            convolve = _of_bytes(spec, filters, rounding.input)
        else:
            convolve = _of_halves(spec, filters)

        def finish(total: Vector, *rest: Vector) -> Vector:
            *added, step, offset = rest
            return spec.activation.emit(sum(added, total * step + offset))

        offset = (layer.bias + layer.step.double() * layer.start).float()
        b = KernelBuilder(self.target, [sums, *residual], spec.narrow.output)
        after = elementwise(b, finish, [layer.step, offset])
        return _LibraryRoutine(spec, before, convolve, after)


class _LibraryRoutine(TypedRoutine):
    """oneDNN's sums, between kernels that round the layer's input and its result."""

    def __init__(
        self, spec: ConvSpec, before: PackedKernel | None, convolve: Routine, after: PackedKernel
    ) -> None:
        assert spec.narrow is not None
        self.types = (*spec.narrow.inputs, spec.narrow.output)
        self._channels, self._convolve = spec.in_channels, convolve
        self._before, self._after = before and NativeRoutine(before), NativeRoutine(after)

    def on_stored(self, *inputs: Tensor, counters: array | None = None) -> Tensor:
        x, *residual = inputs
        if self._before:  # unless the input is already stored in the layer's element
            x = self._before.on_stored(x, counters=counters)
        sums = self._convolve(x[..., : self._channels].permute(0, 3, 1, 2))
        return self._after.on_stored(sums.permute(0, 2, 3, 1), *residual, counters=counters)


def _of_halves(spec: ConvSpec, filters: Tensor) -> Routine:
    bare = replace(spec, out_channels=len(filters), dtype=torch.bfloat16, narrow=None)
    bare = replace(bare, residual=False, activation=IDENTITY)
    library = next(each for each in (OneDnn(), Eager()) if each.decline(bare) is None)
    return library.build(bare, filters.bfloat16(), None, {"layout": "channels_last"})


def _of_bytes(spec: ConvSpec, filters: Tensor, rounding: Quantization) -> Routine:
    """Sums of bytes times integers, as float32. Padding holds each channel's zero."""
    scales, zeros = torch.ones(len(filters)).float(), torch.zeros(len(filters), dtype=torch.int64)
    # Without VNNI, oneDNN adds each pair of products in 16 bits, which a stem's could overflow.
    halves = [filters] if longest_run(in_quads(filters)) else [filters // 2, filters - filters // 2]
    geometry = (list(spec.stride), [0, 0], list(spec.dilation), 1)
    packed = [onednn_pack_integers(each.contiguous(), scales, *geometry) for each in halves]
    (top, _, left, _), (height, width) = spec.padding, spec.in_size
    padding = rounding.zero.to(torch.uint8).expand(*spec.padded_size, -1)

    def step(x: Tensor) -> Tensor:
        if any(spec.padding):
            padded = padding.repeat(len(x), 1, 1, 1).permute(0, 3, 1, 2)
            padded[:, :, top : top + height, left : left + width] = x
            x = padded
        x = x.contiguous(memory_format=torch.channels_last)
        first, *second = (onednn_integer_sums(x, each, scales, zeros, *geometry) for each in packed)
        return sum(second, first)

    return step


IMPLEMENTATIONS = [OneDnnNarrow]
