"""Quantising as the step after pruning, which a search within a loss weighs and times with it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from torch import nn

from convswap.compress.analysis.judges import Judge, within
from convswap.compress.analysis.stopwatch import LayerSeconds
from convswap.compress.job import CompressionJob
from convswap.compress.prune.costs import int8_costs
from convswap.compress.quantize.quantizer import MOST_ERROR, QuantizedModel, Quantizer
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.tracer import capture
from convswap.frontend.module.wrapper import plain_copy
from convswap.ir.filters import to_filters
from convswap.kernels.cpu.int8.ellr import sparse_span
from convswap.pipeline.inventory import RegionInventory
from convswap.pipeline.planning import Preferences
from convswap.pipeline.precision import UNTRAINED
from convswap.pipeline.stopwatch import PipelineStopwatch

IN_PYTORCH = "it runs in PyTorch, or not at all"
OVER_THE_LIMIT = "int8 would lose more than max_drop allows"
_RETREATS = (1.0, 0.6, 0.3)  # of the error that quantising may cause


class Int8Step:
    def __init__(
        self, job: CompressionJob, examples: Sequence[Example], preferences: Preferences
    ) -> None:
        self._job, self._exemptions = job, _exemptions(job, examples)
        self._stopwatch = PipelineStopwatch(examples[0], preferences, job.progress)
        self.kernels, self.unpruned_drop = int8_costs(sparse_span()), 0.0
        self.seconds = 0.0  # that the latest model took to quantise
        self._most_error = MOST_ERROR
        self._unpruned: QuantizedModel | None = None
        self._simulated: WeakKeyDictionary[nn.Module, QuantizedModel] = WeakKeyDictionary()
        self._chosen: QuantizedModel | None = None

    def fit_unpruned(self, judge: Judge) -> bool:
        """Leaves more and more layers in float32. False if int8 is over the limit even so."""
        for share in _RETREATS:
            self._most_error = share * MOST_ERROR
            self._unpruned = quantized = self._quantize(self._job.original)
            verdict = judge.weigh(simulation := quantized.simulation())
            if within(verdict.expected, judge.limit) and not judge.confirm(simulation, verdict)[1]:
                self.unpruned_drop = verdict.measured
                return True
        self._exemptions = {name: why or OVER_THE_LIMIT for name, why in self._exemptions.items()}
        self._unpruned = None
        return False

    def result(self, pruned: nn.Module) -> QuantizedModel:
        """After a search, the very model that it confirmed."""
        return self._chosen or self._unpruned or self._quantize(pruned)

    def __call__(self, pruned: nn.Module) -> nn.Module:
        known = self._unpruned if pruned is self._job.original else None
        quantized = known or self._quantize(pruned)
        self._simulated[simulation := quantized.simulation()] = quantized
        return simulation

    def source(self, result: nn.Module) -> nn.Module:
        self._chosen = self._simulated[result]
        return self._chosen.source

    def layers(self, model: nn.Module) -> dict[int, LayerSeconds]:
        """Gives the unpruned integers the zeros of `model`, which is only for timing."""
        assert self._unpruned is not None
        layers = {}
        for name, layer in self._unpruned.layers.items():
            weight, rounded = model.get_parameter(name), self._unpruned.model.get_parameter(name)
            whole, _ = layer.integers(to_filters(rounded, layer.phases))
            integers = whole * (to_filters(weight, layer.phases) != 0)
            layers[name] = replace(layer, peaks=integers.flatten(1).abs().amax(1).float())
            weight.copy_(rounded * (weight != 0))
        return self._stopwatch.layers(model, layers)

    def models(self, models: Sequence[nn.Module]) -> list[float]:
        quantized = [self._simulated[model] for model in models]
        return self._stopwatch.models([q.model for q in quantized], [q.layers for q in quantized])

    def _quantize(self, model: nn.Module) -> QuantizedModel:
        start = time.perf_counter()
        if all(self._exemptions.values()):
            return QuantizedModel(model, {}, self._exemptions, model)
        quantizer = Quantizer(self._job, model, self._exemptions)
        quantized = (
            quantizer.quantize_all() if UNTRAINED.get() else quantizer.quantize(self._most_error)
        )
        self.seconds = time.perf_counter() - start
        return quantized


def _exemptions(job: CompressionJob, examples: Sequence[Example]) -> dict[str, str]:
    """Each weight by name, with the reason to leave it in float32 if there is one."""
    model = plain_copy(job.original, share_parameters=True)
    sites = RegionInventory(model, capture(model, examples[0]).traces, examples).sites.values()
    names = (conv.weight_name for site in sites for conv in site.region.convs.values())
    swapped = weights_named(model, names)
    return {
        name: reason or ("" if name in swapped else IN_PYTORCH)
        for name, reason in job.weights(model).items()
    }


def weights_named(model: nn.Module, names: Iterable[str]) -> set[str]:
    """A tied weight has several names, and is quantised under its first."""
    by_any_name = dict(model.named_parameters(remove_duplicate=False))
    meant = {id(by_any_name[name]) for name in names if name in by_any_name}
    return {name for name, weight in model.named_parameters() if id(weight) in meant}
