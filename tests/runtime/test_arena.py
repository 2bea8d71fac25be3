from dataclasses import replace

import pytest

from convswap.codegen.target import host_target
from convswap.ir.types import ValueType
from convswap.lowering.arena import Use, place_values
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.liveness import in_zones
from tests.cases.regions import bottleneck


@pytest.mark.parametrize(
    ("zoned", "blocks", "size"), [(False, [0, 512, 0, 128], 1024), (True, [0, 512, 1024, 0], 1152)]
)
def test_a_zone_reuses_only_its_own_memory(zoned, blocks, size):
    sides = [4, 4, 4, 2, 4, 4]
    types = {value: ValueType((8, side, side)) for value, side in enumerate(sides)}
    uses = [Use((value,), value + 1) for value in range(5)]
    places, arena_bytes = place_values(uses, types, [0, 5], {}, zoned)
    assert ([places[value].block for value in range(1, 5)], arena_bytes) == (blocks, size)


@pytest.mark.parametrize(
    ("batch", "threads", "l3_bytes", "zoned"),
    [(1, 2, 2**24, True), (2, 2, 2**24, False), (1, 1, 2**24, False), (1, 2, 2**16, False)],
)
def test_zones_are_for_a_shared_image_that_fits_the_cache(batch, threads, l3_bytes, zoned):
    region = bottleneck()
    flow = Dataflow.of(region, region.shapes([(batch, 32, 14, 14)]))
    assert in_zones(flow, replace(host_target(), threads=threads, l3_bytes=l3_bytes)) == zoned
