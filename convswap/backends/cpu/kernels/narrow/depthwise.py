"""The narrow `depthwise` kernel, with channels in the lanes.

A dot product sums within a lane, so each lane keeps the last few pixels of its channel. The kernel
moves along a stack of rows, shifts each new pixel into its row's words, and multiplies those by a
kernel row at a time.
"""

import math

import numpy as np

from convswap.backends.cpu.codegen.builder import Variable
from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.values import Index, Integers, Pointer
from convswap.backends.cpu.kernels.generated import balanced, distinct, tiling_number
from convswap.backends.cpu.kernels.narrow.bands import Bands, Window, band_tiling
from convswap.backends.cpu.kernels.narrow.base import Chunks, Epilogue, NarrowNative, Operands
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec

_MOST_TAPS = 128
_TALLEST_STACK = 8


class Int8Depthwise(NarrowNative):
    name, method = "depthwise", "words"

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if not spec.groups == spec.in_channels == spec.out_channels or spec.pointwise:
            return f"in {self.operands[0]}, needs one channel in each group and more than one tap"
        if math.prod(spec.kernel) > _MOST_TAPS or spec.stride[1] > _MOST_TAPS:
            return f"has more than {_MOST_TAPS} taps, or as long a stride"
        if min(spec.stride[1], spec.dilation[1]) > 1:
            return f"in {self.operands[0]}, takes a stride or a dilation but not both"
        return None

    @property
    def _tap_bits(self) -> int:
        """Bytes need 32-bit sums, since these weights are not bounded."""
        return 8 * self.element_bytes if self.dot.sum_width == 32 else 16

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        target, (height, width) = self.target, spec.out_size
        words = ceil_div(spec.kernel[1] * self._tap_bits, 32)
        rows = (target.registers - 4) // words - 2 * spec.kernel[0]
        stack = balanced(height, min(rows // spec.stride[0] + 1, _TALLEST_STACK))
        staged = spec.in_channels * self.element_bytes * math.prod(spec.stride)
        fitting = target.l2_bytes // 8 // staged
        pixels = min(fitting, ceil_div(height, target.threads) * width)
        stacks = (stack, balanced(height, ceil_div(stack, 2)))
        return distinct([{"stack": n, **band_tiling(spec, pixels, n)} for n in stacks])

    def generate(self, b: KernelBuilder, layer: Operands, tiling: Tiling) -> None:
        spec, dot, bits = layer.spec, self.dot, self._tap_bits
        stack = tiling_number(tiling, "stack", _TALLEST_STACK)
        bands, chunks = Bands(spec, tiling, (stack, 1)), Chunks(spec.out_channels, 1, b.lanes)
        window = Window(b, bands, layer.rounding, self.flip)
        epilogue = Epilogue(b, layer, b.lanes)
        multiply_add = dot.of_elements if bits == 8 else dot.of_words
        (height, width), (rows, columns) = spec.out_size, spec.kernel
        words = ceil_div(columns * bits, 32)
        # The newest pixel is in the lowest bits of the first word.
        taps = layer.stored(layer.weights)[:, 0].flip(2).numpy().astype(f"int{bits}")
        taps = np.pad(taps, ((0, 0), (0, 0), (0, words * 32 // bits - columns)))
        all_weights = b.carry(chunks.interleave(taps.reshape(len(taps), rows * words, -1)))
        read = [
            [y * bands.stride[0] + r * spec.dilation[0] for r in range(rows)] for y in range(stack)
        ]
        stride, dilation = bands.stride[1], spec.dilation[1]

        def along_rows(corner: Pointer, chunk: Index, first_pixel: Index, rows_left: Index) -> None:
            own = all_weights + chunk * (rows * words * b.lanes)
            weights = [(own + i * b.lanes).load_integers(b.lanes, 32) for i in range(rows * words)]
            start = epilogue.start(chunk * b.lanes)
            recent = {y: [b.variable(b.zeros()) for _ in range(words)] for ys in read for y in ys}

            def shift_in(x: Index) -> None:
                for y, row_words in recent.items():
                    pixel = corner + (y * window.row_step + x * window.pixel_step)
                    stored = pixel.load_integers(b.lanes, 8 * layer.element_bytes)
                    _shift_in(row_words, stored.resized(32), bits)

            # With a dilation, every so many outputs share their pixels.
            for phase in b.range(min(dilation, width)):
                for tap in range(columns - stride):
                    shift_in(phase + tap * dilation)
                for x in b.range(phase, width, dilation):
                    for tap in range(max(columns - stride, 0), columns):
                        shift_in(x * stride + tap * dilation)
                    for y, ys in enumerate(read):
                        with b.when(height % stack == 0 or b.integer(rows_left) > y):
                            total = start
                            held = [word.value for row in ys for word in recent[row]]
                            for word, weight in zip(held, weights, strict=True):
                                total = multiply_add(total, word, weight)
                            epilogue.store(first_pixel + y * width + x, chunk * b.lanes, [total])

        for band in bands.share(b, chunks.count, 1, 0):
            window.stage(band)
            for image in b.range(band.images):
                for y in b.range(0, band.rows, stack):
                    line = image * window.image_step + y * (bands.stride[0] * window.row_step)
                    first_pixel = band.first_pixel + (image * height + y) * width
                    for chunk in b.range(*band.chunks):
                        corner = window.start + (line + chunk * (b.lanes * layer.element_bytes))
                        along_rows(corner, chunk, first_pixel, band.rows - y)


class Bfloat16Depthwise(Int8Depthwise):
    method, operands = "bfloat16", ("bfloat16",)


def _shift_in(words: list[Variable[Integers]], pixel: Integers, bits: int) -> None:
    for word in words:
        leaving = (word.value >> 32 - bits) & 2**bits - 1
        word.value, pixel = word.value << bits | pixel, leaving
