"""The kernel that reads its sizes at run time. `guarded_run.py` puts it between guard pages."""

from dataclasses import replace

import pytest
import torch

from convswap.backends.cpu.backend import cpu_backend
from convswap.backends.cpu.codegen.target import host_target
from convswap.backends.cpu.kernels import any_size
from convswap.support.comparing import scaled_error
from convswap.support.errors import InputError
from tests.cases.convs import ACTIVATIONS, CASES, exact, random_layer, random_specs

DENSE = [spec for spec in CASES.values() if any_size.takes(spec)]


def check(spec, target):
    weight, bias, _ = random_layer(spec)
    bias = bias if spec.batch % 2 else None
    layer = cpu_backend(target).general_layer(spec, weight, bias)
    for rows, columns in ((0, 0), (1, 0), (6, 23)):
        other = replace(spec, in_size=(spec.in_size[0] + rows, spec.in_size[1] + columns))
        inputs = random_layer(other)[2]
        assert scaled_error(layer(other)(*inputs), exact(other, weight, bias, inputs)) < 1e-5, other


@pytest.mark.parametrize(("lanes", "registers"), [(16, 32), (8, 16), (4, 32)])
def test_one_packing_at_several_sizes(lanes, registers, launches, set_threads):
    set_threads(3)
    target = replace(host_target(), lanes=lanes, registers=registers, l2_bytes=1024)
    wide = replace(CASES["narrow_map"], out_channels=150)
    specs = [*DENSE, wide, *random_specs(30, groups=1, activation=ACTIVATIONS[1])]
    for spec in specs:
        check(spec, target)
    assert len(launches) == 3 * sum(not spec.linear for spec in specs)


def test_every_epilogue():
    for activation in ACTIVATIONS:
        check(replace(CASES["stem"], residual=True, activation=activation), host_target())


def test_a_tensor_of_another_size_never_reaches_the_kernel():
    spec = CASES["stem"]
    weight, bias, (x,) = random_layer(spec)
    step = cpu_backend(host_target()).general_layer(spec, weight, bias)(
        replace(spec, in_size=(40, 40))
    )
    with pytest.raises(InputError, match="expected"):
        step(x)
    assert step(torch.randn(0, 3, 40, 40)).shape == (0, 10, 20, 20)
