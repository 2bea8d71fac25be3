from dataclasses import replace

import pytest
import torch

from convswap.backends.cpu.arena import Use, in_zones, opening, place_values
from convswap.backends.cpu.codegen.target import host_target
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.pool import Pool
from convswap.ir.region import Region
from convswap.ir.types import ValueType
from convswap.runtime import runner
from tests.cases.implementations import use_target
from tests.cases.regions import assert_right, bottleneck, conv, plan_with


@pytest.mark.parametrize(
    ("zoned", "blocks", "size"), [(False, [0, 512, 0, 128], 1024), (True, [0, 512, 1024, 0], 1152)]
)
def test_a_zone_reuses_only_its_own_memory(zoned, blocks, size):
    sides = [4, 4, 4, 2, 4, 4]
    types = {value: ValueType((8, side, side)) for value, side in enumerate(sides)}
    uses = [Use((value,), value + 1) for value in range(5)]
    places, arena = place_values(uses, types, [0, 5], {}, zoned)
    assert ([places[value].block for value in range(1, 5)], arena.size) == (blocks, size)


@pytest.mark.parametrize(
    ("batch", "threads", "l3_bytes", "zoned"),
    [(1, 2, 2**24, True), (2, 2, 2**24, False), (1, 1, 2**24, False), (1, 2, 2**16, False)],
)
def test_zones_are_for_a_shared_image_that_fits_the_cache(batch, threads, l3_bytes, zoned):
    region = bottleneck()
    flow = Dataflow.of(region, region.shapes([(batch, 32, 14, 14)]))
    assert in_zones(flow, replace(host_target(), threads=threads, l3_bytes=l3_bytes)) == zoned


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("per_thread", [False, True])
def test_the_opening_goes_image_by_image(threads, per_thread, monkeypatch, set_threads, launches):
    halve = ("max", (2, 2), (2, 2))
    operations = (
        conv((0,), 4, 8, 3),
        Pool((1,), *halve),  # made in the opening, and read after it
        conv((1,), 8, 8, 3),
        conv((3,), 8, 8),  # leaves the region from the opening
        Pool((3,), *halve),
        conv((5, 2), 8, 8, 3),
        conv((6,), 8, 4),
    )
    set_threads(threads)
    region, target = Region(1, operations, (4, 7)), replace(host_target(), l2_bytes=16000)
    use_target(monkeypatch, target)
    shape = (4, 4, 16, 16)
    assert opening(Dataflow.of(region, region.shapes([shape])), target) == {1, 2, 3, 4, 5}
    plan = plan_with(region, shape, micro_batch=3, per_thread=per_thread)
    run = runner.RegionRunner(region, [plan])
    for batch in (1, 4, 11):
        assert_right(run, torch.randn(batch, *shape[1:]))
    assert len(launches) == 3
