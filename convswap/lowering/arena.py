"""Decides where each value of a stretch lives, reusing memory as early as possible."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from convswap.codegen.memory import CACHE_LINE, round_up
from convswap.codegen.sequencer import IN_ARENA
from convswap.ir.types import ValueType
from convswap.lowering.liveness import zone_of
from convswap.lowering.program import Arena, Place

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
