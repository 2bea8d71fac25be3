"""Decides how far half precision can go in a model, by its measured error.

bfloat16 keeps 8 bits, so a map with a large offset loses its signal in it. There are two remedies:
keep the maps after a layer in float32, or the layer itself. They are ranked by the error that each
removes locally, and the model's own error says how many are needed.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from convswap.compiler.compiling import Compilation, by_every_name
from convswap.compress.calibration.layer_calls import phases_of
from convswap.compress.calibration.outputs import OutputSpread, comparable
from convswap.compress.compressed import CompressedModel
from convswap.compress.data.batches import Batch
from convswap.compress.job import CompressionJob
from convswap.compress.quantize.quantizer import TOO_COARSE, candidates
from convswap.frontend.module.forward import TorchRunner
from convswap.frontend.module.wrapper import assemble, plain_copy, region_nodes
from convswap.ir.dataflow import Dataflow
from convswap.ir.precision import PRECISIONS, HalfLayer, NarrowLayer
from convswap.ir.region import Region
from convswap.ir.spec import Shape
from convswap.runtime.notices import Silence
from convswap.search.loop import Judge, Offer, Searcher, Trial

MOST_HALF_ERROR = 0.1  # root mean square, over the spread of the outputs
IN_PYTORCH = "it runs in PyTorch, or not at all"
LOSES_TOO_MUCH = "{} would lose more than max_drop allows"
_SAMPLE_BATCHES = 2
_WIDEN_MAPS, _KEEP_LAYER = range(2)
_Remedy = tuple[int, str]  # with the name of the layer's weight


def exemptions(job: CompressionJob, original: Compilation) -> dict[str, str]:
    """Each weight by name, with the reason to leave it in float32 if there is one."""
    model, sites = original.model, original.inventory.sites.values()
    names = (conv.weight_name for site in sites for conv in site.region.convs.values())
    swapped = weights_named(model, names)
    return {
        name: reason or ("" if name in swapped else IN_PYTORCH)
        for name, reason in job.weights(model).items()
    }


def in_half(
    job: CompressionJob, wide: Compilation, precision: str, most_error: float = MOST_HALF_ERROR
) -> CompressedModel:
    reasons, example, error = exemptions(job, wide), job.signature.example, 0.0
    layers = half_layers(wide, candidates(reasons), PRECISIONS[precision].element)
    if not job.recipe.untrained:
        samples = [load() for load in job.calibration.batches[:_SAMPLE_BATCHES]]
        for batches in filter(None, [samples, [example] * (not samples or not example.noise)]):
            layers, own = within_error(wide, layers, batches, most_error)
            error = max(error, own)
    reasons = {name: why or TOO_COARSE.format(precision) for name, why in reasons.items()}
    return CompressedModel(wide.model, wide.model, {}, reasons, error).with_layers(layers)


def half_within_loss(
    job: CompressionJob, wide: Compilation, precision: str, judge: Judge
) -> CompressedModel:
    first = in_half(job, wide, precision)

    def offer(error: float, best: Trial | None) -> Offer | None:
        if best:
            return None
        model = first if error >= first.error**2 else in_half(job, wide, precision, error**0.5)
        return Offer(model.error**2, len(model.layers), lambda: model)

    chosen = Searcher(offer, judge).run(math.inf)
    return (chosen and chosen.model) or first.without(
        first.layers, LOSES_TOO_MUCH.format(precision)
    )


def half_layers(
    planned: Compilation, names: Iterable[str], element: torch.dtype
) -> dict[str, NarrowLayer]:
    """Half-precision forms of the layers with these weights."""
    planar = not planned.examples[0].backend.generates_narrow_layers
    return {
        name: HalfLayer(element, phases_of(planned.model, name), planar=planar) for name in names
    }


def within_error(
    planned: Compilation,
    layers: Mapping[str, NarrowLayer],
    batches: Sequence[Batch],
    most_error: float,
) -> tuple[dict[str, NarrowLayer], float]:
    """`layers` after the fewest remedies, and their error. int8 layers count as exact."""
    model = planned.model
    plain, twin = (plain_copy(model, share_parameters=True) for _ in range(2))
    simulated = assemble(
        twin, planned.traces.all, planned.plan.plans, planned.examples[0], notices=Silence()
    )
    nodes = region_nodes(simulated).values()
    expected = [comparable(batch.matching(model).call(plain)) for batch in batches]

    def remedied(remedies: Sequence[_Remedy]) -> dict[str, NarrowLayer]:
        wide, kept = (
            weights_named(model, (name for kind, name in remedies if kind == wanted))
            for wanted in (_WIDEN_MAPS, _KEEP_LAYER)
        )
        return {
            name: replace(layer, wide_maps=True) if name in wide else layer  # type: ignore[type-var]
            for name, layer in layers.items()
            if name not in kept
        }

    def error_of(remedies: Sequence[_Remedy], errors: dict[_Remedy, float] | None = None) -> float:
        chosen, spread = by_every_name(model, remedied(remedies)), OutputSpread()
        for node in nodes:
            node.runner = TorchRunner(node.region, partial(_simulate, node.region, chosen, errors))
        for batch, before in zip(batches, expected, strict=True):
            after = comparable(batch.matching(model).call(twin))
            if any(
                b.isfinite().all() and not a.isfinite().all()
                for a, b in zip(after, before, strict=False)
            ):
                return math.inf  # float16 has overflowed
            spread.add(len(batch), before, after)
        return spread.relative_error() or 0.0

    errors: dict[_Remedy, float] = defaultdict(float)
    if (error := error_of((), errors)) <= most_error:
        return dict(layers), error
    worst = sorted(errors, key=errors.__getitem__, reverse=True)
    after = cache(lambda count: error_of(worst[:count]))
    count = bisect.bisect_left(range(len(worst)), True, 1, key=lambda n: after(n) <= most_error)
    return remedied(worst[:count]), min(after(count), most_error)


def _simulate(
    region: Region,
    layers: Mapping[str, NarrowLayer],
    errors: dict[_Remedy, float] | None,
    shapes: list[Shape],
    inputs: Sequence[Tensor],
) -> list[Tensor]:
    """Rounds only what is in half precision. `errors` learns what each remedy would remove."""
    flow = Dataflow.of(region, shapes, region.narrow_layers(layers))
    names = {value: {region.convs[value].weight_name} for value in flow.quantized}

    def noted(remedy: int, value: int, rounded: Tensor, exact: Callable[[], Tensor]) -> Tensor:
        if errors is not None:
            y = exact()
            signal = y - y.mean((0, 2, 3) if y[0, 0].numel() > 1 else None, keepdim=True)
            error = float(((rounded - y).norm() / signal.norm()).nan_to_num(math.inf))
            for name in names[value]:
                errors[remedy, name] = max(errors[remedy, name], error)
        return rounded

    def narrow(value: int, *arguments: Tensor) -> Tensor:
        exact = partial(flow.operations[value], *arguments)
        if flow.quantized[value].input:
            return exact()
        return noted(_KEEP_LAYER, value, flow.on_rounded(value, *arguments), exact)

    def stored(value: int, y: Tensor) -> Tensor:
        sources = flow.operations[value].inputs
        names.setdefault(value, set().union(*(names.get(i, ()) for i in sources)))
        if (rounded := flow.as_stored(value, y)) is y:
            return y
        remedy = _WIDEN_MAPS if flow.types[value].channels_last else _KEEP_LAYER
        return noted(remedy, value, rounded, lambda: y)

    return flow.simulate(inputs, narrow, stored)


def weights_named(model: nn.Module, names: Iterable[str]) -> set[str]:
    """A tied weight has several names, and is quantised under its first."""
    by_any_name = dict(model.named_parameters(remove_duplicate=False))
    meant = {id(by_any_name[name]) for name in names if name in by_any_name}
    return {name for name, weight in model.named_parameters() if id(weight) in meant}
