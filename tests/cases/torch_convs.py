"""Seeded convolutions for testing the implementations that are made of torch operations."""

import random

import torch

from convswap.ir.activations import ACTIVATION_KINDS, Activation
from convswap.ir.spec import ConvSpec
from convswap.runtime.steps import build_step
from convswap.support.errors import InputError
from convswap.support.tolerance import scaled_error

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
ACTIVATIONS = [Activation(kind, low=-0.5, high=1.5, slope=0.1) for kind in ACTIVATION_KINDS]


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


def tensors_for(spec, density=0.6):
    """Weight, bias and the step's arguments, the latter with unusual strides."""

    def normal(*shape):
        return torch.randn(shape).to(spec.device, spec.dtype)

    def strided(batch, channels, height, width):
        return normal(batch, channels, width, 2 * height).mT[:, :, ::2]

    weight = normal(*spec.weight_shape) * spec.weight_shape[1] ** -0.5 / spec.kernel[0]
    weight *= (torch.rand(spec.weight_shape) < density).to(spec.device)
    residual = [strided(*spec.out_shape)] if spec.residual else []
    bias = normal(spec.out_channels) if spec.in_size[0] % 4 else None
    return weight, bias, [strided(*spec.in_shape), *residual]


def float64_reference(spec, weight, bias, x, *residual):
    return spec.reference(*(t if t is None else t.double() for t in (x, weight, bias, *residual)))


def check(implementation, spec, tilings=None, density=0.6):
    """Assert that every tiling matches float64 and leaves its arguments alone."""
    weight, bias, inputs = tensors_for(spec, density)
    expected = float64_reference(spec, weight, bias, *inputs)
    before = [each.clone() for each in inputs]
    for tiling in tilings or implementation.tilings(spec, density):
        actual = build_step(implementation, spec, weight, bias, tiling)(*inputs)
        assert actual.dtype == spec.dtype
        assert scaled_error(actual, expected) <= TOLERANCES[spec.dtype], (spec, tiling)
        assert all(map(torch.equal, inputs, before))
