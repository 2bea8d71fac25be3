"""Which values are needed when, and how many images fit in cache together."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable

from convswap.codegen.target import Target
from convswap.ir.types import ValueType
from convswap.lowering.dataflow import Dataflow

_MOST_IMAGES_PER_PASS = 64


def last_reads(flow: Dataflow) -> dict[int, int]:
    """The position of the last operation that needs each value; past the end for outputs."""
    last = dict.fromkeys(flow.types, 0)
    for position, (value, operation) in enumerate(flow.operations.items()):
        last.update(dict.fromkeys((*operation.inputs, value), position))
    return last | dict.fromkeys(flow.outputs, len(flow.operations))


def live_bytes(flow: Dataflow) -> dict[int, int]:
    """For each operation, the bytes of one image that are waiting just before it."""
    last, live = last_reads(flow), {}
    waiting = sum(flow.types[value].image_bytes for value in range(flow.region.input_count))
    for position, (value, operation) in enumerate(flow.operations.items()):
        live[value] = waiting
        finished = {each for each in (*operation.inputs, value) if last[each] == position}
        waiting += flow.types[value].image_bytes - sum(flow.types[v].image_bytes for v in finished)
    return live


def zone_of(type_: ValueType) -> Hashable:
    """Threads divide values of one zone alike, so each byte stays with one thread."""
    return type_.pixels, type_.image_bytes


def in_zones(flow: Dataflow, target: Target) -> bool:
    """Whether memory is reused only within a zone.

    Where threads share an image, writing over what another has just read costs a transfer between
    their caches. Avoiding that pays while the larger arena still fits.
    """
    return flow.batch < target.threads and _zoned_bytes(flow) <= target.l3_bytes // 2


def _zoned_bytes(flow: Dataflow) -> int:
    last, types = last_reads(flow), flow.types
    waiting = Counter[Hashable]()
    for value in range(flow.region.input_count):
        waiting[zone_of(types[value])] += types[value].image_bytes
    most = waiting.copy()
    for position, (value, operation) in enumerate(flow.operations.items()):
        zone = zone_of(types[value])
        waiting[zone] += types[value].image_bytes
        most[zone] = max(most[zone], waiting[zone])
        for each in {*operation.inputs, value}:
            waiting[zone_of(types[each])] -= types[each].image_bytes * (last[each] == position)
    return most.total()


def opening(flow: Dataflow, target: Target) -> set[int]:
    """The first operations, whose maps would leave a core's own cache if images went together.

    They end before the first weights that are large enough to gain from meeting several images.
    """
    if flow.batch < max(target.threads, 2):
        return set()
    convs, room, values, end = flow.region.convs, target.l2_bytes, list(flow.operations), 0
    for count, (value, size) in enumerate(_working_bytes(flow).items(), 1):
        if value in convs and weight_bytes(flow, value) > room:
            break
        end = count if size > room else end
    return set(values[:end]) if end < len(values) else set()


def weight_bytes(flow: Dataflow, value: int) -> int:
    return math.prod(flow.region.convs[value].weight_shape) * (1 if value in flow.quantized else 4)


def _working_bytes(flow: Dataflow) -> dict[int, int]:
    return {value: live + flow.types[value].image_bytes for value, live in live_bytes(flow).items()}


def images_in_cache(flow: Dataflow, target: Target) -> int:
    """How many images' activations fit in half of the last-level cache, as a power of two.

    The opening does not count, as its images go one at a time.
    """
    if in_zones(flow, target):
        peak = _zoned_bytes(flow)
    else:
        peak = max(list(_working_bytes(flow).values())[len(opening(flow, target)) :])
    fitting = target.l3_bytes // 2 // peak
    return min(2 ** max(fitting.bit_length() - 1, 0), _MOST_IMAGES_PER_PASS)
