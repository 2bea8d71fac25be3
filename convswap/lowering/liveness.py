"""Which of a region's values are needed when, and how many images fit in cache together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from convswap.codegen.target import current_target
from convswap.ir.region import Region
from convswap.ir.spec import Shape

_MOST_IMAGES_PER_PASS = 64


def last_readers(region: Region) -> dict[int, int]:
    """For each value, the last that reads it: itself if none, or past the end for an output."""
    end = region.input_count + len(region.operations)
    last = {value: value for value in range(end)}
    for value, operation in enumerate(region.operations, region.input_count):
        last.update(dict.fromkeys(operation.inputs, value))
    return last | dict.fromkeys(region.outputs, end)


def live_floats(region: Region, shapes: Sequence[Shape]) -> list[int]:
    """For each value and then the end, the floats of one image that are waiting just before it."""
    change = [0] * (len(shapes) + 2)
    for value, last in last_readers(region).items():
        change[value + 1] += math.prod(shapes[value][1:])
        change[last + 1] -= math.prod(shapes[value][1:])
    return list(itertools.accumulate(change[:-1]))


def images_in_cache(region: Region, shapes: Sequence[Shape]) -> int:
    """How many images' activations fit in half of the last-level cache, as a power of two."""
    peak = max(
        live + math.prod(shape[1:])
        for live, shape in zip(live_floats(region, shapes), shapes, strict=False)
    )
    fitting = current_target().l3_bytes // 2 // (4 * peak)
    return min(2 ** max(fitting.bit_length() - 1, 0), _MOST_IMAGES_PER_PASS)
