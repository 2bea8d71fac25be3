"""Convolutions that every implementation must get right, and the check itself."""

import random
from dataclasses import replace

import torch
from hypothesis import strategies as st

from convswap.backends.cpu.codegen.target import host_target
from convswap.backends.cpu.kernels.generated import Native
from convswap.ir.activations import ACTIVATION_KINDS, Activation
from convswap.ir.spec import ConvSpec
from convswap.support.comparing import LAYER_TOLERANCE, scaled_error
from convswap.support.errors import InputError
from tests.cases.implementations import build_routine

RELU = Activation("relu")
ACTIVATIONS = [Activation(kind, low=-0.5, high=1.5, slope=0.1) for kind in ACTIVATION_KINDS]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def padded(pixels):
    return (pixels,) * 4


CASES = {
    "pointwise": ConvSpec(2, 19, 21, (7, 9), (1, 1), residual=True, activation=RELU),
    "pointwise_many_channels": ConvSpec(1, 300, 9, (13, 16), (1, 1)),
    "pointwise_strided": ConvSpec(2, 16, 32, (14, 14), (1, 1), stride=(2, 2)),
    "pointwise_padded": ConvSpec(1, 3, 5, (4, 3), (1, 1), padding=padded(2)),
    "one_pixel": ConvSpec(5, 33, 17, (1, 1), (3, 3), padding=padded(1)),
    "narrow_map": ConvSpec(3, 40, 18, (7, 7), (3, 3), padding=padded(1), residual=True),
    "wide_map": ConvSpec(1, 5, 7, (9, 70), (3, 3), padding=padded(1), activation=RELU),
    "unpadded": ConvSpec(2, 17, 16, (19, 18), (3, 3)),
    "stem": ConvSpec(1, 3, 10, (21, 35), (7, 7), stride=(2, 2), padding=padded(3)),
    "halving": ConvSpec(2, 9, 17, (11, 40), (6, 6), (2, 2), (2, 1, 5, 0), residual=True),
    "five_by_five": ConvSpec(1, 6, 5, (9, 11), (5, 5), padding=padded(2)),
    "asymmetric": ConvSpec(
        2, 6, 5, (17, 23), (2, 5), stride=(3, 1), padding=(0, 2, 4, 1), dilation=(1, 2)
    ),
    "same_with_even_kernel": ConvSpec(1, 4, 6, (6, 5), (4, 2), padding=(1, 2, 0, 1)),
    "dilated": ConvSpec(1, 4, 4, (12, 12), (3, 3), padding=padded(9), dilation=(9, 9)),
    "long_stride": ConvSpec(1, 3, 4, (19, 31), (5, 6), stride=(4, 6), padding=(1, 1, 2, 2)),
    "absurd_stride": ConvSpec(1, 8, 8, (1, 1), (1, 1), stride=(2**31, 2**31)),
    "longest_stride": ConvSpec(1, 2, 2, (3, 1030), (1, 2), stride=(1024, 1024)),
    "stride_three": ConvSpec(1, 2, 3, (5, 50), (1, 3), stride=(1, 3), padding=(0, 0, 1, 1)),
    "row_dilated": ConvSpec(2, 18, 5, (1, 150), (1, 4), padding=(0, 0, 4, 5), dilation=(1, 3)),
    "row_strided": ConvSpec(1, 3, 17, (3, 41), (1, 9), (2, 2), (1, 0, 4, 4), residual=True),
    "groups": ConvSpec(2, 6, 15, (8, 9), (3, 3), padding=padded(1), groups=3, residual=True),
    "narrow_groups": ConvSpec(1, 24, 24, (9, 17), (3, 3), padding=padded(1), groups=6),
    "depthwise": ConvSpec(
        2, 19, 19, (15, 15), (3, 3), (2, 2), padded(1), groups=19, activation=Activation("silu")
    ),
    "depthwise_large": ConvSpec(1, 5, 5, (10, 67), (13, 11), padding=(6, 6, 5, 5), groups=5),
    "depthwise_dilated": ConvSpec(
        1, 32, 32, (7, 7), (3, 3), padding=padded(3), dilation=(2, 3), groups=32, residual=True
    ),
    "depthwise_multiplier": ConvSpec(1, 4, 8, (6, 6), (3, 3), groups=4),
}
CASES["linear"] = ConvSpec(19, 70, 13, (1, 1), (1, 1), residual=True, activation=RELU)
CASES["wide_pointwise"] = ConvSpec(2, 35, 33, (5, 7), (1, 1), residual=True, activation=RELU)


def random_specs(count, largest=12, **fixed):
    rng = random.Random(count)
    specs = []
    while len(specs) < count:
        groups = rng.choice([1, 1, 2, 3])
        size = (rng.randint(1, largest), rng.randint(1, largest))
        fields = {
            "batch": rng.randint(1, 3),
            "in_channels": groups * rng.randint(1, 4),
            "out_channels": groups * rng.randint(1, 4),
            "in_size": size,
            "kernel": (rng.randint(1, 5), rng.randint(1, 5)),
            "stride": (rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3])),
            "padding": tuple(rng.randint(0, 4) for _ in range(4)),
            "dilation": (rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2])),
            "groups": groups,
            "residual": rng.random() < 0.5,
            "activation": rng.choice(ACTIVATIONS),
        }
        try:
            specs.append(ConvSpec(**(fields | fixed)))
        except InputError:
            continue
    return specs


def random_layer(spec, zeros=0.5):
    """Weight, bias and the step's arguments: signed, with an empty row whenever there are zeros."""
    weight = torch.randn(spec.weight_shape) * (torch.rand(spec.weight_shape) >= zeros)
    weight *= spec.weight_shape[1] ** -0.5 / spec.kernel[0]  # sums near 1 exercise an activation
    if zeros and spec.out_channels > 1:
        weight[1] = 0
    inputs = [torch.randn(spec.in_shape), torch.randn(spec.out_shape)][: 1 + spec.residual]
    tensors = [weight, torch.randn(spec.out_channels), *inputs]
    weight, bias, *inputs = (tensor.to(spec.device, spec.dtype) for tensor in tensors)
    return weight, bias, inputs


def exact(spec, weight, bias, inputs):
    x, *residual = (tensor.double() for tensor in inputs)
    return spec.reference(x, weight.double(), None if bias is None else bias.double(), *residual)


def check(implementation, spec, tiling, zeros=0.5, tolerance=None):
    """Compare with float64 on contiguous inputs, and on strided ones of another batch size."""
    if tolerance is None:
        # Generated kernels include Winograd's, and a GPU's libraries may choose it.
        transforms = isinstance(implementation, Native) or spec.device != "cpu"
        tolerance = LAYER_TOLERANCE if transforms else TOLERANCES[spec.dtype]
    weight, bias, inputs = random_layer(spec, zeros)
    bias = bias if spec.in_size[0] % 4 else None
    step = build_routine(implementation, spec, weight, bias, tiling)
    _, _, others = random_layer(replace(spec, batch=spec.batch + 1))
    strided = [torch.stack([tensor.mT, tensor.mT], -1)[..., 1].mT for tensor in others]
    for arguments in (inputs, strided):
        before = [tensor.clone() for tensor in arguments]
        actual = step(*arguments)
        assert actual.dtype == spec.dtype
        assert all(map(torch.equal, arguments, before))
        error = scaled_error(actual, exact(spec, weight, bias, arguments))
        assert error <= tolerance, (implementation.name, implementation.method, spec, tiling, error)
    return step


def small_target(lanes, registers, dot=None):
    """Small caches make even these layers span several blocks and bands."""
    host = replace(host_target(), l1_bytes=4096, l2_bytes=32768)
    return replace(host, lanes=lanes, registers=registers, dot=dot or host.dot)


def check_every_tiling(implementation, spec, zeros=0.5, tilings=None):
    for tiling in tilings or implementation.tilings(spec, 1 - zeros):
        check(implementation, spec, tiling, zeros)


@st.composite
def drawn_specs(draw):
    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    groups, group_inputs = draw(st.sampled_from([(1, 3), (1, 18), (2, 4), (3, 5), (17, 1)]))
    group_outputs = draw(st.sampled_from([group_inputs, 1, 7]))
    kernel, stride, dilation = pair(1, 5), pair(1, 5), pair(1, 3)
    if draw(st.booleans()):
        kernel, stride, dilation = (3, 3), (1, 1), (1, 1)
    padding = (*pair(0, 4), *pair(0, 4))
    size = tuple(
        max((kernel[i] - 1) * dilation[i] + 1 - sum(padding[2 * i : 2 * i + 2]), 1) + extra
        for i, extra in enumerate(pair(0, 36))
    )
    channels = (groups * group_inputs, groups * group_outputs)
    geometry = (size, kernel, stride, padding, dilation, groups)
    return ConvSpec(draw(st.integers(1, 3)), *channels, *geometry, residual=draw(st.booleans()))
