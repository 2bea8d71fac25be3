"""Seeded bfloat16 layers."""

from dataclasses import replace

import torch

from convswap.ir.precision import HalfLayer
from convswap.ir.spec import NarrowCall
from convswap.ir.types import ValueType
from tests.cases.convs import random_layer
from tests.cases.operations import by_pixel


def bfloat16_layer(spec, source=torch.bfloat16, result=torch.float32):
    """The spec, weight, bias and inputs, all of which bfloat16 holds exactly."""
    weight, bias, inputs = random_layer(spec)
    stored = ValueType.by_pixel(spec.in_shape[1:], source)
    if source == torch.bfloat16 and spec.in_channels <= 4 and spec.groups == 1:
        stored = replace(stored, pitch=4)
    types = (stored, by_pixel(spec.out_shape[1:], torch.bfloat16))[: 1 + spec.residual]
    call = NarrowCall(HalfLayer(), types, by_pixel(spec.out_shape[1:], result))
    inputs = [x.bfloat16().float() for x in inputs]
    return replace(spec, narrow=call), weight.bfloat16().float(), bias, inputs
