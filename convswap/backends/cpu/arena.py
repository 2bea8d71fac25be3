"""Which values are live when, how many images fit in cache, and where each value lives."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from convswap.backends.cpu.codegen.memory import CACHE_LINE, round_up
from convswap.backends.cpu.codegen.sequencer import IN_ARENA
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.program import Arena, Place
from convswap.ir.dataflow import Dataflow
from convswap.ir.types import ValueType

_LARGEST_MICRO_BATCH = 64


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
    last, types = flow.last_reads(), flow.types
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
    convs, room, values, end = flow.convs, target.l2_bytes, list(flow.operations), 0
    for count, (value, size) in enumerate(_working_bytes(flow).items(), 1):
        if value in convs and weight_bytes(flow, value) > room:
            break
        end = count if size > room else end
    return set(values[:end]) if end < len(values) else set()


def weight_bytes(flow: Dataflow, value: int) -> int:
    return math.prod(flow.convs[value].weight_shape) * (1 if value in flow.quantized else 4)


def takes_whole_batch(flow: Dataflow, target: Target) -> set[int]:
    """A large head, whose weights would leave the cache between micro-batches, and what follows."""
    convs, values, together = flow.convs, set(), False
    for value in flow.operations:
        large = value in convs and weight_bytes(flow, value) > target.l3_bytes // 2
        if together := flow.types[value].pixels == 1 and (large or together):
            values.add(value)
    return values


def _working_bytes(flow: Dataflow) -> dict[int, int]:
    return {
        value: live + flow.types[value].image_bytes for value, live in flow.live_bytes().items()
    }


def images_in_cache(flow: Dataflow, target: Target) -> int:
    """How many images' activations fit in half of the last-level cache, as a power of two.

    The opening does not count, as its images go one at a time.
    """
    if in_zones(flow, target):
        peak = _zoned_bytes(flow)
    else:
        peak = max(list(_working_bytes(flow).values())[len(opening(flow, target)) :])
    fitting = target.l3_bytes // 2 // peak
    return min(2 ** max(fitting.bit_length() - 1, 0), _LARGEST_MICRO_BATCH)


_OPENING = "opening"  # a zone


@dataclass(frozen=True)
class Use:
    """One kernel call's part in the lives of values."""

    inputs: tuple[int, ...]
    output: int
    overwrites: int | None = None  # the position of an input whose memory the output may take


def place_values(
    uses: Sequence[Use],
    types: Mapping[int, ValueType],
    outside: Sequence[int],
    slices: Mapping[int, tuple[int, int]],
    zoned: bool = False,
    opening_calls: int = 0,
) -> tuple[dict[int, Place], Arena]:
    """Each value's place, and the arena that holds them.

    `outside` lists the values in the caller's tensors. `slices` maps a value to the larger one
    that it is part of and its byte offset there, which is how concatenation costs nothing.
    If `zoned`, each zone has a part of the arena to itself.
    """

    def owner(value: int) -> tuple[int, int]:
        offset = 0
        while value in slices:
            value, inner = slices[value]
            offset += inner
        return value, offset

    last_use = {owner(v)[0]: i for i, use in enumerate(uses) for v in (*use.inputs, use.output)}
    places = {
        value: Place(number, types[value].image_bytes) for number, value in enumerate(outside)
    }
    zones = {value: zone_of(types[value]) if zoned else None for value in last_use}
    zones |= {value: _OPENING for value, last in last_use.items() if last < opening_calls}
    live_in: dict[Hashable, dict[int, Place]] = defaultdict(dict)
    zone_bytes = Counter[Hashable]({_OPENING: 0})  # it comes first
    for i, use in enumerate(uses):
        result, read = owner(use.output)[0], [owner(value)[0] for value in use.inputs]
        if result not in places:
            live = live_in[zones[result]]
            size = round_up(types[result].image_bytes, CACHE_LINE)
            stride = types[result].image_bytes if types[result].channels_last else size
            donor = None if use.overwrites is None else use.inputs[use.overwrites]
            if (
                donor in live
                and result == use.output
                and last_use[donor] == i
                and read.count(donor) == 1
                and live[donor].stride == stride
                and types[donor].element == types[result].element
            ):
                block = live[donor].block
            else:
                block = _first_gap(live, size)
            places[result] = live[result] = Place(IN_ARENA, stride, block)
            zone_bytes[zones[result]] = max(zone_bytes[zones[result]], block + size)
        for value in (*read, result):
            if last_use[value] == i:
                live_in[zones[value]].pop(value, None)
    starts = dict(
        zip(zone_bytes, itertools.accumulate(zone_bytes.values(), initial=0), strict=False)
    )
    for value, place in places.items():
        if place.tensor == IN_ARENA:
            places[value] = replace(place, block=starts[zones[value]] + place.block)
    for value in slices:
        whole, offset = owner(value)
        places[value] = Place(
            places[whole].tensor, places[whole].stride, places[whole].block, offset
        )
    return places, Arena(zone_bytes.total(), zone_bytes[_OPENING], opening_calls)


def _first_gap(live: Mapping[int, Place], size: int) -> int:
    """The lowest free address, which is also the likeliest to be in cache."""
    start = 0
    for place in sorted(live.values(), key=lambda place: place.block):
        if place.block - start >= size:
            break
        start = max(start, round_up(place.block + place.stride, CACHE_LINE))
    return start
