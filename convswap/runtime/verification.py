"""Checks kernels against PyTorch before they serve: a layer's on its real weights."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from convswap.backends.devices import backend_for
from convswap.backends.implementation import Routine, TypedRoutine, in_dtype
from convswap.ir.activations import IDENTITY
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.base import Operation
from convswap.ir.ops.conv import Conv
from convswap.ir.precision import PRECISIONS
from convswap.ir.spec import ConvSpec, NarrowCall
from convswap.ir.types import ValueType
from convswap.support.comparing import LAYER_TOLERANCE, TF32_EPSILON, scaled_error

_DOUBLE_TOLERANCE = 1e-10
# Random values repeat after this many: a prime, so that no stride of a map lines up with it.
_PERIOD = 262_139


class LayerCheck:
    """Signed random inputs for one layer, with the answer that is expected of it."""

    def __init__(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None) -> None:
        weight, bias = in_dtype(spec, weight, bias)
        # Outputs near 1 exercise every part of an activation, and cannot overflow in float16.
        rows = weight.flatten(1).to(torch.promote_types(weight.dtype, torch.float32))
        gain = rows.norm(dim=1).max().nan_to_num(1, 1).item()
        x = random_tensor(spec.in_shape, spec, 1 / min(max(gain, 1e-3), 1e3))
        self.inputs = [x, *([random_tensor(spec.out_shape, spec)] if spec.residual else [])]
        self._output = spec.narrow and spec.narrow.output
        if spec.narrow:
            x, *_ = self.inputs = _as_stored(spec.narrow, self.inputs)

        linear = replace(spec, activation=IDENTITY)
        summed = linear.reference(x, weight, bias, *self.inputs[1:])
        self._expected = spec.activation(summed)
        # An activation can hide the size of the sums that rounding errors come from.
        sums_scale, scale = _largest(summed), _largest(self._expected)
        self._scale = max(sums_scale, scale)
        self.tolerance = _DOUBLE_TOLERANCE if spec.dtype == torch.float64 else LAYER_TOLERANCE
        if spec.narrow:
            self.tolerance = PRECISIONS[spec.precision].tolerance
        if tf32 := backend_for(spec.device).uses_tf32(spec.dtype):
            # cuDNN may pass over TF32 on a layer where a candidate takes it up.
            self.tolerance = TF32_EPSILON
        if spec.dtype.itemsize < 4 or tf32:
            # Half precision and TF32 round coarsely: allow twice PyTorch's own error.
            eager, double_bias = self._expected, None if bias is None else bias.double()
            x, *residual = (tensor.double() for tensor in self.inputs)
            self._expected = spec.reference(x, weight.double(), double_bias, *residual)
            self.tolerance = max(
                2 * scaled_error(eager, self._expected, self._scale), self.tolerance
            )

    def error(self, step: Routine) -> float:
        actual, expected = step(*self.inputs), self._expected
        # Generated code also rounds its output, which torch's simulation leaves to the runtime.
        if self._output and isinstance(step, TypedRoutine):
            expected = self._output.rounded_towards(expected, actual)
        return scaled_error(actual, expected, self._scale)


def layer_is_right(conv: Conv, spec: ConvSpec, routine: Routine) -> bool:
    """Warns if it is not."""
    check = LayerCheck(spec, *conv.weights())
    error = check.error(routine)
    return error <= check.tolerance or _warn(conv.name or "a convolution", error)


def operation_is_right(flow: Dataflow, value: int, routine: Routine, device: torch.device) -> bool:
    """Warns if it is not."""
    operation = flow.operations[value]
    maps = [x.to(device, flow.dtype) for x in sample_maps(flow.input_types(value))]
    error = operation_error(operation, routine, maps)
    tolerance = max(LAYER_TOLERANCE, 2 * torch.finfo(flow.dtype).eps)
    return error <= tolerance or _warn(f"a {type(operation).__name__}", error)


def _warn(what: str, error: float) -> bool:
    message = f"convswap runs {what} in PyTorch, as its kernel is off by {error:.1e}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return False


def sample_maps(types: Sequence[ValueType], batch: int = 1) -> list[Tensor]:
    """Seeded values that their types hold exactly."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(batch, *type_.shape) for type_ in types]
    maps = (torch.randn(s, generator=generator, dtype=torch.float32, device="cpu") for s in shapes)
    return [type_.decode(type_.encode(x)) for type_, x in zip(types, maps, strict=True)]


def operation_error(operation: Operation, routine: Routine, maps: Sequence[Tensor]) -> float:
    actual, expected = routine(*maps), operation(*maps)
    if actual.shape == expected.shape and isinstance(routine, TypedRoutine):
        expected = routine.types[-1].rounded_towards(expected, actual)
    return scaled_error(actual, expected)


def _as_stored(call: NarrowCall, inputs: list[Tensor]) -> list[Tensor]:
    """For int8, mostly a fraction of each channel's range, as real values are, and a few beyond."""
    if call.layer.input is None:
        return [t.decode(t.encode(x)) for t, x in zip(call.inputs, inputs, strict=True)]
    gain, unit = call.layer.input.gain[:, None, None], inputs[0] / inputs[0].abs().max()
    spread = [(40 * unit + 260 * unit**63) / gain, *inputs[1:]]
    x, *residual = (t.decode(t.encode(each)) for t, each in zip(call.inputs, spread, strict=True))
    # Half way between two bytes, either may be right.
    return [x.where((x * gain % 1 - 0.5).abs() > 0.01, 0), *residual]


def random_tensor(shape: tuple[int, ...], like: ConvSpec, scale: float = 1.0) -> Tensor:
    """Seeded, and without touching the caller's random state."""
    count, start = math.prod(shape), sum(shape) % _PERIOD
    period = _two_periods()[start : start + min(count, _PERIOD)] * scale
    values = period if count <= _PERIOD else period.repeat(-(-count // _PERIOD))[:count]
    return values.view(shape).to(like.device, like.dtype)


@cache
def _two_periods() -> Tensor:
    """Uniform between -2 and 2. Drawing each check afresh would take longer than checking it."""
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(_PERIOD, generator=generator, dtype=torch.float32, device="cpu")
    return values.sub_(0.5).mul_(4).repeat(2)


def _largest(tensor: Tensor) -> float:
    return tensor.abs().nan_to_num_(0, 0).max().item()
