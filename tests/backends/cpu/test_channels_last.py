"""Operations between int8 layers, which need no change of layout."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convswap
from convswap.backends.cpu.codegen.target import host_target
from convswap.backends.cpu.loading import NativeRoutine
from convswap.compress.compressed import simulation
from convswap.frontend.module.wrapper import narrow_layers, noting_runs, plain_copy
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.moves import Gather
from convswap.ir.ops.norms import GroupNorm
from convswap.ir.ops.planes import PixelShuffle
from convswap.ir.types import ValueType
from convswap.runtime.verification import operation_error, sample_maps
from convswap.support.comparing import scaled_error
from tests.cases.graphs import Net
from tests.cases.operations import ELEMENTS, by_pixel, kernel_of

SHUFFLED = [(value, channel) for channel in range(21) for value in (0, 1)]


@pytest.mark.parametrize("lanes", [16, 8, 4])
@pytest.mark.parametrize(
    "operation, shapes",
    [
        (Gather.of(SHUFFLED), [(21, 3, 5)] * 2),
        (Gather.of(SHUFFLED[21:]), [(21, 3, 5)] * 2),
        (PixelShuffle((0,), (2, 2), (1, 0, 0, 1)), [(64, 3, 5)]),
    ],
)
def test_moved_values(operation, shapes, lanes):
    _, *result = operation.out_shape(*((1, *shape) for shape in shapes))
    for element, result_element in itertools.product(ELEMENTS, ELEMENTS):
        output = by_pixel(tuple(result), result_element)
        inputs = [by_pixel(shape, element) for shape in shapes]
        if element == torch.uint8 and (matching := operation.matching_bytes(inputs, output)):
            inputs = [*map(ValueType.by_pixel, shapes, [element] * 2, matching)]
        step = NativeRoutine(
            kernel_of(operation, inputs, output, replace(host_target(), lanes=lanes))
        )
        assert operation_error(operation, step, sample_maps(inputs, 3)) < 1e-6


def test_a_large_mean_does_not_upset_a_group_norm():
    norm, x = GroupNorm((0,), 4, lambda: (None, None)), torch.randn(1, 32, 40, 50) + 1000
    x[:, :, 0, 0] -= 50
    type_ = by_pixel((32, 40, 50), torch.float32)
    actual = NativeRoutine(kernel_of(norm, [type_], type_, host_target()))(x)
    assert scaled_error(actual, norm(x.double()).float()) < 1e-5


def shuffling(m, x):
    x = m.first(x)
    for conv in (m.a, m.b):
        kept, changed = x.chunk(2, 1)
        x = F.channel_shuffle(torch.cat([kept, conv(changed).relu()], 1), 2)
    return m.last(x)


def enlarging(m, x):
    y = m.up(m.norm(m.first(x)).relu())
    return F.interpolate(m.wide(y), scale_factor=4.0, mode="bilinear")


@torch.no_grad()
@pytest.mark.parametrize(
    "forward, between",
    [
        (shuffling, "Convert Slice Gather Gather Gather Gather Convert"),
        (enlarging, "Convert GroupNorm PixelShuffle Convert Resize"),
    ],
)
def test_only_the_ends_are_converted(forward, between):
    halves = {name: nn.Conv2d(21, 21, 1) for name in "ab"}
    others = {"norm": nn.GroupNorm(2, 42), "up": nn.ConvTranspose2d(42, 16, 2, 2)}
    ends = {"first": nn.Conv2d(8, 42, 3), "last": nn.Conv2d(42, 8, 1), "wide": nn.Conv2d(16, 3, 1)}
    model, data = Net(forward, **halves, **others, **ends).eval(), torch.randn(32, 8, 7, 7)
    fast = convswap.optimize(model, data[:1], precision="int8", calibration=data, force="shift")
    with noting_runs() as runs:
        actual = fast(data[:3])
    expected = simulation(plain_copy(fast), narrow_layers(fast))(data[:3])
    assert (actual - expected).norm() < 0.02 * expected.norm()
    ((node, shapes, _, _),) = runs
    flow = Dataflow.of(node.region, node.region.shapes(shapes), node.runner.plans[0].quantized)
    kinds = [type(each).__name__ for each in flow.operations.values()]
    assert [kind for kind in kinds if kind != "Conv"] == between.split()
