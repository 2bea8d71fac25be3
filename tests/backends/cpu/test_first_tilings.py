"""A method that is far behind in its first tiling gets no second, so the first must suit."""

from dataclasses import replace

import pytest

from convswap.backends.cpu.codegen.target import named_target
from convswap.backends.cpu.kernels.narrow.winograd import Bfloat16Winograd, Int8Winograd
from convswap.backends.cpu.kernels.shift import DenseStrips
from convswap.backends.cpu.kernels.winograd import Winograd
from convswap.ir.spec import ConvSpec


def target(name):
    return replace(named_target(name), l2_bytes=2**20)


def square(channels, side, kernel=3):
    padding = (kernel // 2,) * 4
    return ConvSpec(1, channels, channels, (side, side), (kernel, kernel), padding=padding)


@pytest.mark.parametrize("name", ["avx2", "avx512-vnni"])
@pytest.mark.parametrize(
    ("kind", "length"), [(Winograd, "band"), (Int8Winograd, "rows"), (Bfloat16Winograd, "rows")]
)
def test_winograd_passes_once_over_large_weights_and_keeps_short_bands_beside_small_ones(
    name, kind, length
):
    method = kind(target(name))
    large, small = (
        [tiling[length] for tiling in method.tilings(spec, 1.0)]
        for spec in (square(512, 7), square(32, 56))
    )
    assert large[0] == max(large) > min(large)
    assert small[0] == min(small) < max(small)


@pytest.mark.parametrize(
    ("name", "side", "block"),
    [("avx512", 7, (6, 4)), ("avx512", 14, (5, 5)), ("avx2", 7, (4, 3)), ("avx2", 14, (4, 3))],
)
def test_dense_strips_fill_the_registers(name, side, block):
    first, *_ = DenseStrips(target(name)).tilings(square(512, side, 1), 1.0)
    assert (first["rows"], first["vectors"]) == block
