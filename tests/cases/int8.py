"""Seeded int8 layers, and their sums in exact arithmetic."""

from dataclasses import replace

import torch

from convswap.ir.precision import Quantization, QuantizedLayer, in_quads, longest_run
from convswap.ir.spec import NarrowCall
from convswap.ir.types import ValueType
from tests.cases.operations import by_pixel


def integer_weights(spec, run):
    """With `run`, as large as sums of that many quads allow. Otherwise as large as a byte does."""
    largest = 64 // run if run else 127
    q = torch.randint(-largest, largest + 1, spec.weight_shape)
    q[0], q[-1] = largest, -largest
    assert not run or longest_run(in_quads(q)) >= run
    return q


def int8_layer(spec, source=torch.uint8, result=torch.float32, run=16, integers=None, signed=True):
    """The spec, weight, bias and inputs. The first image's bytes are all 255."""
    channels = spec.in_channels
    gain = 2.0 ** torch.randint(3, 7, (channels,))
    rounding = Quantization(gain, torch.randint(0, 256, (channels,)) * (gain > 8).float() * signed)
    q = integer_weights(spec, run) if integers is None else integers
    layer = QuantizedLayer(rounding, q.flatten(1).abs().amax(1).float())
    step = 1 / (q.flatten(1).float().norm(dim=1).clamp(min=1) * 100)
    weight = (q.flatten(2) * step[:, None, None] * layer.weight_gains(q.shape)).view(q.shape)
    stored = ValueType.by_pixel(
        spec.in_shape[1:], source, rounding if source == torch.uint8 else None
    )
    if source == torch.uint8 and channels <= 4 and spec.groups == 1:
        stored = replace(stored, pitch=4)
    types = (stored, by_pixel(spec.out_shape[1:], torch.bfloat16))[: 1 + spec.residual]
    whole = torch.randint(0, 256, spec.in_shape).float()
    if spec.batch > 1:
        whole[0] = 255
    inputs = [rounding.decode(whole), torch.randn(spec.out_shape).bfloat16().float()]
    call = NarrowCall(layer, types, by_pixel(spec.out_shape[1:], result))
    return replace(spec, narrow=call), weight, torch.randn(spec.out_channels), inputs[: len(types)]
