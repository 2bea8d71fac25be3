"""Forward and backward time of single layers."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from convswap import functional
from convswap.backends.devices import backend_for
from convswap.benchmarks.cells import (
    Row,
    allowed_error,
    judge,
    quartiles,
    reason_into,
    require_memory,
)
from convswap.benchmarks.convolution import LIVE_COPIES, Case, tune
from convswap.ir.ellr import ELLR
from convswap.ir.spec import Shape
from convswap.support.comparing import LAYER_TOLERANCE, scaled_error
from convswap.support.progress import Progress
from convswap.support.text import dtype_name
from convswap.support.timer import time_interleaved

_FILTERS = 64
_DIFFERENTIABLE = {"fft": functional.fft_conv2d, "shift": functional.shift_conv2d}


@dataclass(frozen=True)
class _Layer:
    forward: Callable[[], Tensor]
    leaves: Sequence[Tensor]  # what backward differentiates, the input first; none if it cannot


def measure_layers(
    names: Sequence[str],
    image: Shape,
    dtype: str,
    device: str,
    budget: float,
    progress: Progress,
) -> Iterator[list[Row]]:
    """For each layer, a row per implementation."""
    torch.manual_seed(0)
    batch, channels = image[:2]
    layers: dict[str, tuple[nn.Module, tuple[int, ...]]] = {
        f"Conv {channels}->{_FILTERS} {kernel}x{kernel}/{stride}": (
            nn.Conv2d(channels, _FILTERS, kernel, stride, kernel // 2),
            image,
        )
        for kernel in (3, 5)
        for stride in (1, 2)
    }
    layers["MaxPool 3/2"] = nn.MaxPool2d(3, 2), image
    layers["AvgPool 3/2"] = nn.AvgPool2d(3, 2), image
    layers["BatchNorm"] = nn.BatchNorm2d(channels), image
    layers["Linear 1024->512"] = nn.Linear(1024, 512), (batch, 1024)
    for done, (title, (module, shape)) in enumerate(layers.items()):
        progress("Layers", done, len(layers))
        case = {"layer": title, "batch": batch}
        tried = names if isinstance(module, nn.Conv2d) else ["torch"]
        with reason_into(case):
            require_memory(LIVE_COPIES * 8 * math.prod(shape) * _FILTERS / channels, device)
            x = torch.randn(shape, dtype=getattr(torch, dtype), device=device, requires_grad=True)
            rows = [case | row for row in _measure(module.to(x), x, tried, budget)]
        yield [case | {"implementation": name} for name in tried] if "reason" in case else rows
    progress("Layers", len(layers), len(layers))


def _measure(module: nn.Module, x: Tensor, names: Sequence[str], budget: float) -> list[Row]:
    exact = _of_module(copy.deepcopy(module).double(), x.detach().double().requires_grad_())
    upstream = torch.randn_like(exact.forward(), dtype=x.dtype)
    expected = _results(exact, upstream.double())

    def error_of(layer: _Layer) -> float:
        # ELLR's gradient is that of its values, which for dense weights are the weights in order.
        pairs = zip(_results(layer, upstream), expected, strict=False)
        return max(scaled_error(a.reshape(b.shape), b) for a, b in pairs)

    tolerance = allowed_error(LAYER_TOLERANCE, x, error_of(_of_module(module, x)))
    rows: dict[str, Row] = {name: {"implementation": name} for name in names}
    calls: dict[tuple[str, str], Callable[[], object]] = {}
    for name, row in rows.items():
        with reason_into(row):
            layer = _implemented(name, module, x, budget)
            judge(row, error_of(layer), tolerance)
            calls |= {(name, phase): call for phase, call in _phases(layer, upstream).items()}
    seconds = time_interleaved(calls, budget=budget, clock=backend_for(x.device.type).seconds)
    for (name, phase), spread in seconds.items():
        rows[name] |= quartiles(f"{phase}_seconds", spread)
    return list(rows.values())


def _of_module(module: nn.Module, x: Tensor) -> _Layer:
    return _Layer(partial(module, x), [x, *module.parameters()])


def _implemented(name: str, conv: nn.Module, x: Tensor, budget: float) -> _Layer:
    if name == "torch":
        return _of_module(conv, x)
    assert isinstance(conv, nn.Conv2d) and conv.bias is not None
    weight, bias = conv.weight, conv.bias
    kernel, stride = conv.kernel_size[0], conv.stride[0]
    settings = (bias, stride, kernel // 2)
    if name == "ellr":
        sparse = ELLR.from_dense(weight.detach())
        values = sparse.values.requires_grad_()
        return _Layer(partial(functional.sp_conv2d, x, sparse, *settings), [x, values, bias])
    if name in _DIFFERENTIABLE:
        return _Layer(partial(_DIFFERENTIABLE[name], x, weight, *settings), [x, weight, bias])
    batch, channels, height, width = x.shape
    case = Case(batch, channels, _FILTERS, height, width, kernel, stride, dtype=dtype_name(x.dtype))
    constants = (case.spec(x.device.type), weight.detach(), bias.detach())
    choice, _, _ = tune(*constants, {name: {}}, budget)
    step = backend_for(x.device).build(choice, *constants)
    return _Layer(partial(step, x.detach()), [])


def _results(layer: _Layer, upstream: Tensor) -> list[Tensor]:
    output = layer.forward()
    return [output, *(torch.autograd.grad(output, layer.leaves, upstream) if layer.leaves else ())]


def _phases(layer: _Layer, upstream: Tensor) -> dict[str, Callable[[], object]]:
    if not layer.leaves:
        return {"forward": layer.forward}
    output = layer.forward()
    return {
        "forward": layer.forward,
        "backward": lambda: torch.autograd.grad(output, layer.leaves, upstream, retain_graph=True),
        "total": partial(_results, layer, upstream),
    }
