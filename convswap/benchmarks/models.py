"""A whole model at several batch sizes: eager, convswap and the peers on the same weights."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from convswap.benchmarks.cells import (
    Row,
    allowed_error,
    dtype_name,
    is_coarse,
    peak_bytes,
    reason_into,
    require_memory,
)
from convswap.benchmarks.comparison import Assess, Reference, compare
from convswap.benchmarks.engines import Engine, output_tensors
from convswap.benchmarks.engines.exported import OnnxExport, OnnxRuntime, OpenVino, OpenVinoDefault
from convswap.benchmarks.engines.in_torch import Eager, Folded, TorchCompile, conv_sparsity
from convswap.benchmarks.engines.jittor_peer import Jittor
from convswap.benchmarks.engines.quantized import Photographs, int8_peers
from convswap.frontend.capture.copying import copy_model
from convswap.support.errors import InputError
from convswap.support.progress import Progress
from convswap.support.tolerance import MODEL_TOLERANCE


def peers_named(
    names: Sequence[str],
    model: nn.Module,
    photographs: Photographs | None = None,
    cache: Path | None = None,
) -> list[Engine]:
    export = OnnxExport(model)
    peers = [Eager(model), Folded(model), TorchCompile(model)]
    exported = [OnnxRuntime(export), OpenVino(export), OpenVinoDefault(export), Jittor(export)]
    exported += int8_peers(export, photographs, cache) if photographs else []
    return [engine for engine in (*peers, *exported) if engine.name in names]


def measure_model(
    model: nn.Module,
    image: Tensor,
    engines: Sequence[Engine],
    batch_sizes: Sequence[int],
    budget: float,
    progress: Progress,
    assess: Assess | None = None,
) -> Iterator[list[Row]]:
    """For each batch size, a row per engine. `image` is a batch of one that `model` takes.

    `assess` is called at the first batch size only.
    """
    case: Row = {"input": "x".join(map(str, image.shape[1:])), "dtype": dtype_name(image.dtype)}
    case |= {"sparsity": conv_sparsity(model)}
    with torch.no_grad():
        bytes_per_image = peak_bytes(lambda: model(image), image.device.type)
    seconds_per_image = 0.0
    for batch in batch_sizes:
        cell: Row = {"batch": batch, **case}
        rows: list[Row] = [{"engine": engine.name, "peer": engine.is_peer} for engine in engines]
        with reason_into(cell):
            if seconds_per_image * batch > budget:
                raise InputError(f"one call would take longer than the budget of {budget:g} s")
            require_memory(bytes_per_image * batch * len(engines), image.device.type)
            generator = torch.Generator().manual_seed(0)
            x = torch.randn(batch, *image.shape[1:], generator=generator).to(image)
            rows = compare(engines, x, _reference(model, x), budget, progress, assess)
            assess = None
            seconds_per_image = rows[0].get("seconds", 0.0) / batch
        gc.collect()  # the engines' sessions, threads and buffers
        yield [cell | row for row in rows]


@torch.no_grad()
def _reference(model: nn.Module, x: Tensor) -> Reference:
    eager = output_tensors(model(x.clone()))
    if not any(output.numel() for output in eager):
        raise InputError("the model returns no values to check")
    if not is_coarse(x):
        return Reference(eager, MODEL_TOLERANCE)
    wider = torch.float64 if x.dtype == torch.float32 else torch.float32
    exact = output_tensors(copy_model(model).to(wider)(x.to(wider)))
    eager_error = Reference(exact, MODEL_TOLERANCE).errors(eager)["max_error"]
    return Reference(exact, allowed_error(MODEL_TOLERANCE, x, eager_error))


@torch.no_grad()
def enliven(model: nn.Module, x: Tensor) -> None:
    """Make freshly initialised BatchNorm layers act like trained ones.

    A scale that starts at zero folds into an all-zero convolution, which costs convswap nothing.
    Default statistics let activations fade into denormals, where outputs prove nothing.
    """
    generator = torch.Generator().manual_seed(0)

    def adopt_scale(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        assert isinstance(norm, nn.BatchNorm2d)
        if norm.running_var is not None:
            # One figure for the layer: a channel's own is unstable on a small map.
            norm.running_var.fill_(inputs[0].float().square().mean().clamp_min(1e-3))
        if norm.weight is not None:
            norm.weight.copy_(torch.rand(norm.num_features, generator=generator) + 0.5)
        if norm.bias is not None:
            norm.bias.copy_(torch.randn(norm.num_features, generator=generator) / 10)

    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(adopt_scale) for norm in norms]
    try:
        model(x)
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def zero_smallest(weight: Tensor, share: float, block: int = 1) -> None:
    """In blocks of that many input channels, where they divide."""
    blocks = weight.unflatten(1, (-1, math.gcd(block, weight.shape[1])))
    sizes = blocks.abs().sum(2, keepdim=True)
    zero = torch.zeros(sizes.numel(), dtype=torch.bool, device=weight.device)
    zero[sizes.flatten().argsort()[: round(share * sizes.numel())]] = True
    blocks.masked_fill_(zero.view(sizes.shape), 0)


def prune_uniformly(model: nn.Module, share: float, block: int = 1) -> None:
    """Zero the smallest `share` of the weights in every convolution but the first."""
    for conv in [module for module in model.modules() if isinstance(module, nn.Conv2d)][1:]:
        zero_smallest(conv.weight, share, block)
