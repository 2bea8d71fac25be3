"""The `ellr` kernel for int8 weights whose zeros come in blocks of four input channels.

    sums[output][strip] += dot(panel[column of the step][strip], w[output][step])

Pixels are in the lanes, so each output follows its own nonzero blocks, and nothing is picked. The
price is two transposes: of the strip's input into the panel, and of the sums back to pixels.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.shuffles import transpose
from convswap.backends.cpu.codegen.values import Flag, Index, Int, Pointer
from convswap.backends.cpu.kernels.generated import balanced, distinct, pad_axis, tiling_number
from convswap.backends.cpu.kernels.narrow.bands import Bands, band_tiling
from convswap.backends.cpu.kernels.narrow.base import (
    Chunks,
    Epilogue,
    NarrowNative,
    Operands,
    sums_of_run,
)
from convswap.backends.cpu.kernels.narrow.direct import Source
from convswap.backends.cpu.kernels.narrow.ellr import sum_loads
from convswap.ir.plan import Tiling
from convswap.ir.precision import QUAD, SUM_BOUND
from convswap.ir.spec import ConvSpec

_RUN_LENGTHS = (8, 4, 2, 1)
_CHUNK_VECTORS = 4  # of outputs, which are stored together
_MOST_STRIP_VECTORS = 8
_STAGING_COST = 4  # of a byte that is transposed, in bytes that are only fetched


class Int8Blocks(NarrowNative):
    name, method, rank = "ellr", "blocks", 2

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if spec.groups > 1 or spec.in_channels <= QUAD or spec.linear:
            return "blocks need groups of 1, more than four channels and more than one pixel"
        return None

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        target, total = self.target, max(spec.batch, 1) * math.prod(spec.out_size)
        found: list[Tiling] = []
        for most in (5, 7, 3):
            vectors = balanced(ceil_div(total, target.lanes), most)
            strip = vectors * target.lanes
            pixels = min(max(4 * strip, 2 * spec.out_size[1]), total)
            band = band_tiling(spec, pixels, strip if spec.pointwise else 1)
            found.append({"vectors": vectors, **band})
        return distinct(found)

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density

    def generate(self, b: KernelBuilder, layer: Operands, tiling: Tiling) -> None:
        spec, dot, lanes = layer.spec, self.dot, b.lanes
        bands = Bands(spec, tiling)
        vectors = tiling_number(tiling, "vectors", _MOST_STRIP_VECTORS)
        chunk_vectors = min(_CHUNK_VECTORS, ceil_div(spec.out_channels, lanes))
        chunks = Chunks(spec.out_channels, chunk_vectors, lanes)
        source = Source(b, bands, layer, self.flip, QUAD)
        epilogue = Epilogue(b, layer, chunks.width)
        strip, quads = vectors * lanes, ceil_div(spec.in_channels, QUAD)
        pitch, taps = round_up(quads, lanes), source.offsets(spec, 1, QUAD)
        # Every output goes through one part of the panel while that is in the nearest cache.
        parts = ceil_div(len(taps) * pitch * strip * QUAD, b.target.l1_bytes * 3 // 4)
        rows = _rows(layer, chunks.width, pitch, parts, dot.sum_width == 16)
        outputs = chunks.count * chunks.width
        starts, words, tap_table = b.carry(rows.starts), b.carry(rows.words), b.carry(taps)
        offsets = b.carry(rows.columns * np.int32(strip))
        panel = b.scratch(len(taps) * pitch * strip)
        waiting = b.scratch((outputs if parts > 1 else chunks.width) * strip)
        by_pixel = b.scratch(chunks.width * strip)

        def stage(origin: Pointer, first: Int, last: Index) -> None:
            for x in b.range(0, strip, lanes):
                corners = [origin + source.corner(b.min(first + x + i, last)) for i in range(lanes)]
                for tap in b.range(len(taps)):
                    for quad in b.range(0, quads, lanes):
                        at = tap_table[tap] + quad * QUAD
                        mask = b.tail_mask(quads, quad)
                        square = transpose([(each + at).of("float").load(mask) for each in corners])
                        for i, vector in enumerate(square):
                            (panel + ((tap * pitch + quad + i) * strip + x)).store(vector)

        def multiply(row: Int, result: Pointer, resumes: Flag | bool) -> None:
            sums = [[b.variable(b.zeros()) for _ in range(vectors)]]
            with b.when(resumes):
                for v, total in enumerate(sums[0]):
                    total.value = (result + v * lanes).load_integers(lanes, 32)
            for first in b.range(starts[row], starts[row + 1], rows.run):
                with sums_of_run(sums, dot) as own:
                    for step in range(rows.run):
                        at = first + step
                        inputs, weight = panel + offsets[at], (words + at).broadcast_word()
                        for v, total in enumerate(own[0]):
                            pixels = (inputs + v * lanes).load_integers(lanes, 32)
                            total.value = dot.of_elements(total.value, pixels, weight).settled()
            for v, total in enumerate(sums[0]):
                (result + v * lanes).store_integers(total.value)

        def store(by_output: Pointer, first_pixel: Int, pixels: Index, chunk: Int) -> None:
            channel = chunk * chunks.width
            for output in b.range(0, chunks.width, lanes):
                for x in b.range(0, strip, lanes):
                    square = [(by_output + ((output + i) * strip + x)).load() for i in range(lanes)]
                    for i, vector in enumerate(transpose(square)):
                        (by_pixel + ((x + i) * chunks.width + output)).store(vector)
            for count in chunks.vectors_in(b, chunk):
                for pixel in b.range(pixels):
                    epilogue.prefetch(first_pixel + pixel, channel + chunks.width)
                    own = by_pixel + pixel * chunks.width
                    sums = [
                        (own + at).load_integers(lanes, 32) + epilogue.start(channel + at)
                        for at in range(0, count * lanes, lanes)
                    ]
                    epilogue.store(first_pixel + pixel, channel, sums)

        staging = source.cost * len(taps) * _STAGING_COST
        for band in bands.share(b, chunks.count, staging, 2 * rows.words.nbytes // chunks.count):
            origin = source.stage(band)
            for first in b.range(0, band.pixels, strip):
                stage(origin, first, band.pixels - 1)
                pixels = b.min(strip, band.pixels - first)
                for part in b.range(parts):
                    for chunk in b.range(*band.chunks):
                        own = waiting + chunk * (chunks.width * strip * (parts > 1))
                        for row in b.range(chunks.width):
                            output = part * outputs + chunk * chunks.width + row
                            multiply(output, own + row * strip, parts > 1 and part > 0)
                        with b.when(parts == 1 or part.equals(parts - 1)):
                            store(own, band.first_pixel + first, pixels, chunk)


class _Rows(NamedTuple):
    """Each output's steps in each part, in whole runs. A step is a block of four weights."""

    run: int
    starts: NDArray[np.int64]
    columns: NDArray[np.int32]  # of the panel
    words: NDArray[np.int32]


def _rows(layer: Operands, width: int, pitch: int, parts: int, narrow: bool) -> _Rows:
    """With `narrow` sums, a run ends early where one more step could overflow them."""
    by_tap = pad_axis(pad_axis(layer.weights.flatten(2).mT.numpy(), 0, width), 2, pitch * QUAD)
    by_part = pad_axis(by_tap.reshape(len(by_tap), -1, QUAD), 1, parts)
    columns = by_part.shape[1] // parts
    parts_first = by_part.reshape(len(by_tap), parts, columns, QUAD).swapaxes(0, 1)
    blocks = parts_first.reshape(-1, columns, QUAD)
    first_columns = (np.arange(parts) * columns).repeat(len(by_tap))[:, None]
    if narrow and (large := sum_loads(blocks).max((2, 3)) > SUM_BOUND).any():
        halves = blocks // 2 * large[..., None]
        blocks = np.concatenate([blocks - halves, halves], 1)
    used: NDArray = np.any(blocks, 2)
    order = np.argsort(~used, kind="stable")[:, : max(used.sum(1).max(), 1)]
    blocks = np.take_along_axis(blocks, order[..., None], 1)
    used = np.take_along_axis(used, order, 1)
    loads = sum_loads(blocks).reshape(*order.shape, -1) * narrow

    def laid_out(run: int) -> tuple[NDArray, NDArray]:
        """Each step's place in its row, and each row's length."""
        places, end = np.zeros(order.shape, np.int64), np.zeros(len(order), np.int64)
        load = np.zeros_like(loads[:, 0])
        for step in range(order.shape[1]):
            load = load * (end % run > 0)[:, None] + loads[:, step]
            full = (load > SUM_BOUND).any(1)
            load[full], end[full] = loads[full, step], end[full] + -end[full] % run
            places[:, step] = end
            end += used[:, step]
        return places, end + -end % run

    # Ending a run costs about as much as a step.
    layouts = {run: laid_out(run) for run in _RUN_LENGTHS}
    run = min(layouts, key=lambda run: layouts[run][1].sum() * (1 + (1 if narrow else 0.25) / run))
    starts = np.append(0, layouts[run][1].cumsum())
    slots = (starts[:-1, None] + layouts[run][0])[used]
    words, picks = np.zeros((2, starts[-1] + 1), np.int32)
    words[slots] = blocks[used].view(np.int32)[:, 0]
    picks[slots] = (first_columns + order % columns)[used]
    return _Rows(run, starts, picks, words)
