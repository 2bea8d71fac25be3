"""Engines side by side on one model: each is checked, then all are timed in turns."""

from __future__ import annotations

import gc
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convswap.backends.devices import backend_for
from convswap.benchmarks.cells import (
    Row,
    allowed_error,
    is_coarse,
    judge,
    peak_bytes,
    percent_of,
    quartiles,
    reason_into,
    require_memory,
    timing_fields,
)
from convswap.benchmarks.engines import (
    Engine,
    Run,
    exported,
    output_tensors,
    quantized,
    wait_until_idle,
)
from convswap.benchmarks.engines.in_torch import Eager, Folded, TorchCompile, conv_sparsity
from convswap.compiler.parity import mean_relative_error
from convswap.compress.calibration.outputs import class_scores
from convswap.compress.data.evaluation import NO_LABEL
from convswap.compress.job import CompressionJob
from convswap.frontend.capture.copying import copy_model
from convswap.runtime.runner import clamping
from convswap.support.comparing import MODEL_TOLERANCE, scaled_error
from convswap.support.errors import InputError, ParityError
from convswap.support.progress import Progress
from convswap.support.text import dtype_name
from convswap.support.timer import Key, Spread, time_interleaved

MIN_ROUNDS, MAX_ROUNDS = 3, 40
# A longer call does not notice cold caches and sleeping threads, so it gets no untimed lead-in.
_SHORT_CALL = 0.15

# More fields for each engine's row, from its timed run and the input that the run reads.
Assess = Callable[[Mapping[Engine, Run], Tensor], Mapping[Engine, Row]]


@dataclass(frozen=True)
class Reference:
    outputs: list[Tensor]
    tolerance: float

    def errors(self, output: object) -> Row:
        actual = [tensor.to(self.outputs[0].device) for tensor in output_tensors(output)]
        if len(actual) != len(self.outputs):
            raise ParityError(f"wrong result: {len(actual)} outputs for {len(self.outputs)}")
        pairs = list(zip(actual, self.outputs, strict=True))
        if any(a.shape != b.shape for a, b in pairs):
            raise ParityError("wrong result: an output has another shape")
        return {
            "max_error": max(scaled_error(a, b) for a, b in pairs),
            "mean_relative_error": max(mean_relative_error(a, b) for a, b in pairs),
        }


def compare(
    engines: Sequence[Engine],
    x: Tensor,
    reference: Reference,
    budget: float,
    progress: Progress,
    assess: Assess | None = None,
) -> list[Row]:
    """A row for each engine. `speedup` is over eager, if it takes part."""
    rows: dict[Engine, Row] = {
        engine: {"engine": engine.name, "peer": engine.is_peer} for engine in engines
    }
    runs: dict[Engine, Run] = {}
    for done, (engine, row) in enumerate(rows.items()):
        progress("Preparing engines", done, len(rows))
        with reason_into(row), clamping():
            runs[engine] = _best_checked_run(engine, x, reference, row)
    progress("Preparing engines", len(rows), len(rows))
    if not runs:
        return list(rows.values())

    with clamping():  # `x` is noise, which an int8 model might compute again in float32
        seconds = time_settled(runs, x.device.type, budget, percent_of(progress, "Timing"))
    eager = next((spread for engine, spread in seconds.items() if engine.name == "eager"), None)
    for engine, spread in seconds.items():
        rows[engine] |= timing_fields(spread, eager, len(x))
    if peers := {engine: spread for engine, spread in seconds.items() if engine.is_peer}:
        for engine in seconds.keys() - peers:
            rows[engine] |= _over_peers(seconds[engine], engine.precision, peers)
    for engine, fields in assess(runs, x).items() if assess else ():
        rows[engine] |= fields
    return list(rows.values())


def _over_peers(ours: Spread, precision: str | None, peers: Mapping[Engine, Spread]) -> Row:
    row: Row = {"over_peers": {p.name: ours.speedup_over(s).median for p, s in peers.items()}}
    # bfloat16 and auto stand against what a user of OpenVINO gets without asking.
    wanted = precision if precision in (None, "int8") else "default"
    if rivals := [peer for peer in peers if peer.precision == wanted]:
        fastest = min(rivals, key=lambda peer: peers[peer].median)
        row["fastest_peer"] = fastest.name
        row |= quartiles("over_fastest_peer", ours.speedup_over(peers[fastest]))
    return row


def _best_checked_run(engine: Engine, x: Tensor, reference: Reference, row: Row) -> Run:
    runs = engine.variants(x)
    errors = {variant: reference.errors(run()) for variant, run in runs.items()}
    best = min(errors, key=lambda variant: errors[variant]["max_error"])
    allowed = math.inf if engine.lossy else reference.tolerance
    right = {v: run for v, run in runs.items() if errors[v]["max_error"] <= allowed}
    if len(right) > 1:
        seconds = time_settled(right, x.device.type, budget=1.0)
        best = min(seconds, key=lambda variant: seconds[variant].median)
        row["variant_seconds"] = {variant: each.median for variant, each in seconds.items()}
    row |= {"variant": best, **errors[best]}
    judge(row, row["max_error"], reference.tolerance, engine.lossy)
    row |= engine.details(x)
    return runs[best]


def time_settled(
    runs: Mapping[Key, Run],
    device: str,
    budget: float,
    progress: Callable[[float], object] | None = None,
) -> dict[Key, Spread]:
    long: set[Key] = set()

    def settle(key: Key) -> None:
        wait_until_idle()
        if key not in long:
            start = time.perf_counter()
            runs[key]()
            if time.perf_counter() - start > _SHORT_CALL:
                long.add(key)

    return time_interleaved(
        runs,
        budget=budget,
        min_rounds=MIN_ROUNDS,
        max_rounds=MAX_ROUNDS,
        clock=backend_for(device).seconds,
        before=settle,
        progress=progress,
    )


# Engines take turns seldom, since each one's threads spin for a while after its last call.
_BATCHES_A_TURN = 32


class AccuracyCheck:
    def __init__(self, job: CompressionJob) -> None:
        if job.evaluation is None or not job.evaluation.classes:
            raise InputError("--eval compares predictions, so it needs a classifier")
        self._original, self._data = job.original, job.evaluation

    @torch.no_grad()
    def __call__(self, runs: Mapping[Engine, Run], x: Tensor) -> dict[Engine, Row]:
        """Overwrites `x`, which the runs read. Top-1 is in percent, and needs labels."""
        runs = {engine: run for engine, run in runs.items() if engine.rereads_input}
        predictions: dict[Engine, list[Tensor]] = defaultdict(list)
        divergence: dict[Engine, float] = defaultdict(float)
        originals, all_labels = [], []
        for images, labels in self._turns():
            parts = images.split(len(x))
            before = torch.cat([_scores(self._original(p.clone()), len(p)) for p in parts])
            originals.append(before.argmax(1))
            all_labels.append(labels)
            for engine, run in runs.items():
                wait_until_idle()
                after = torch.cat([_scores_of(run, x, part) for part in parts])
                predictions[engine].append(after.argmax(1))
                divergence[engine] += float(
                    F.kl_div(after, before, reduction="sum", log_target=True)
                )
        original, labels = torch.cat(originals), torch.cat(all_labels)
        rows = {}
        for engine in runs:
            predicted = torch.cat(predictions[engine])
            rows[engine] = {
                "eval_images": len(labels),
                "kl_divergence": max(divergence[engine], 0.0) / len(labels),
                "agreement": float((predicted == original).double().mean()),
                "top1": _top1(predicted, labels),
                "original_top1": _top1(original, labels),
            }
        return rows

    def _turns(self) -> Iterator[tuple[Tensor, Tensor]]:
        batches = self._data.batches()
        while turn := list(islice(batches, _BATCHES_A_TURN)):
            yield torch.cat([b.image for b in turn]), torch.cat([b.labels for b in turn])


def _scores_of(run: Run, x: Tensor, images: Tensor) -> Tensor:
    x[: len(images)] = images
    return _scores(run(), len(x))[: len(images)]


def _scores(output: object, images: int) -> Tensor:
    scores = class_scores(output_tensors(output), images)
    if scores is None:
        raise InputError("--eval needs the class scores to be the model's first output")
    return scores


def _top1(predicted: Tensor, labels: Tensor) -> float | None:
    known = labels != NO_LABEL
    return 100 * float((predicted == labels)[known].double().mean()) if known.any() else None


def peers_named(
    names: Sequence[str],
    model: nn.Module,
    photographs: quantized.Photographs | None = None,
    store: Path | None = None,
) -> list[Engine]:
    """The int8 peers need `photographs`, and keep their models in `store`."""
    export = exported.OnnxExport(model)
    peers: list[Engine] = [Eager(model), Folded(model), TorchCompile(model)]
    peers += [kind(export) for kind in exported.PEERS]
    if photographs:
        read_once = cache(photographs)
        peers += [kind(export, read_once, store) for kind in quantized.PEERS]
    return [peer for peer in peers if peer.name in names]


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
