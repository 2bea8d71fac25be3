"""Quantising as the step after pruning, which a search within a loss weighs and times with it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from convswap.compress.analysis.judges import UNCHANGED, Judge, Verdict, within
from convswap.compress.analysis.stopwatch import LayerSeconds
from convswap.compress.job import CompressionJob
from convswap.compress.prune.costs import int8_costs
from convswap.compress.quantize.observation import Observation
from convswap.compress.quantize.quantizer import (
    MOST_ERROR,
    SENSITIVE,
    QuantizedModel,
    Quantizer,
    candidates,
)
from convswap.ir.filters import to_filters
from convswap.ir.quantization import QuantizedLayer
from convswap.kernels.cpu.narrow.ellr import sparse_span, sparse_step_cost
from convswap.pipeline.half import half_layers, weights_named, within_error
from convswap.pipeline.optimiser import Optimiser
from convswap.pipeline.precision import UNTRAINED
from convswap.pipeline.stopwatch import PipelineStopwatch
from convswap.pipeline.swap import PlannedModel

_STORAGE_SHARE = 1 / 3  # of int8's error, that maps in bfloat16 may cause: together, 5% more
IN_PYTORCH = "it runs in PyTorch, or not at all"
LOSES_TOO_MUCH = "{} would lose more than max_drop allows"
OVER_THE_LIMIT = LOSES_TOO_MUCH.format("int8")
# Of the last attempt's error. If it only failed a count, that was probably chance.
_GENTLE_RETREATS, _STEEP_RETREATS = (0.92,) * 3, (0.55,) * 2
_BOLDER_ERRORS = (0.3, 0.45, 0.7)  # that the user's own limit may turn out to allow


class Int8Step:
    def __init__(self, job: CompressionJob, optimiser: Optimiser, original: PlannedModel) -> None:
        self._simulate, self._simulated = optimiser.simulate, optimiser.simulated
        self._job, self._original, self._exemptions = job, original, exemptions(job, original)
        self._wide_maps: dict[str, bool] = {}  # for each layer that has been in int8
        self._stopwatch = PipelineStopwatch(optimiser)
        self.kernels, self.unpruned = int8_costs(sparse_span(), sparse_step_cost()), UNCHANGED
        self.seconds = 0.0  # that the latest model took to quantise
        self._most_error = MOST_ERROR
        self._seen: Observation | None = None  # by the latest walk, until it is used
        self._quantizer: Quantizer | None = None
        self._unpruned: QuantizedModel | None = None
        self._confirmed: QuantizedModel | None = None

    def fit_unpruned(self, judge: Judge) -> bool:
        """Leaves in float32 what the limit demands. False if int8 is over the limit even so."""
        gentle, steep = list(_GENTLE_RETREATS), list(_STEEP_RETREATS)
        while True:
            quantized = self._quantize(self._job.original)
            if self._most_error < MOST_ERROR and not quantized.layers:
                break
            promising = self._offer(quantized, judge)
            if self._unpruned:
                if self._most_error == MOST_ERROR:
                    self._advance(self._unpruned, judge)
                return True
            if not (retreats := gentle if promising and gentle else steep):
                break
            self._most_error = retreats.pop() * min(self._most_error, quantized.error)
        self._exemptions = {name: why or OVER_THE_LIMIT for name, why in self._exemptions.items()}
        return False

    def _advance(self, passed: QuantizedModel, judge: Judge) -> None:
        """Takes sensitive layers to int8 as well, for as long as the limit holds."""
        for most_error in _BOLDER_ERRORS:
            if SENSITIVE not in passed.exemptions.values():
                return
            bolder = self._quantize(self._job.original, most_error)
            if len(bolder.layers) > len(passed.layers):
                self._offer(bolder, judge)
                if self._unpruned is not bolder:
                    return
                passed, self._most_error = bolder, most_error

    def _offer(self, quantized: QuantizedModel, judge: Judge) -> bool:
        """Makes it the unpruned model if it is confirmed. Says whether it was expected to be."""
        verdict = judge.weigh(simulation := self._simulate(quantized))
        promising = within(verdict.expected, judge.limit)
        if promising and not judge.confirm(simulation, verdict)[1]:
            self._unpruned, self.unpruned = quantized, verdict
            self._confirmed = quantized
        return promising

    def new_onlooker(self, model: nn.Module) -> Observation:
        self._seen = Observation(self._job, model, candidates(self._exemptions))
        return self._seen

    def result(self, pruned: nn.Module) -> QuantizedModel:
        """After a search, the very model that it confirmed."""
        return self._confirmed or self._quantize(pruned)

    def with_half_rest(self, quantized: QuantizedModel) -> QuantizedModel:
        """With bfloat16 in the layers that are too sensitive for int8, if they can bear it."""
        sensitive = [name for name, why in quantized.exemptions.items() if why == SENSITIVE]
        if not sensitive or self._quantizer is None:
            return quantized
        layers = {**quantized.layers, **half_layers(self._original, sensitive, torch.bfloat16)}
        allowed = _STORAGE_SHARE * max(quantized.error, MOST_ERROR / 2)
        return quantized.with_layers(
            within_error(self._original, layers, self._quantizer.probes, allowed)
        )

    def __call__(self, pruned: nn.Module) -> nn.Module:
        known = self._unpruned if pruned is self._job.original else None
        return self._simulate(known or self._quantize(pruned))

    def choose(self, result: nn.Module, verdict: Verdict) -> nn.Module:
        self._confirmed = self._simulated[result]
        return self._confirmed.source

    def layers(self, model: nn.Module) -> dict[int, LayerSeconds]:
        """Gives the unpruned integers the zeros of `model`, which is only for timing."""
        assert self._unpruned is not None
        layers = {}
        for name, layer in self._unpruned.layers.items():
            assert isinstance(layer, QuantizedLayer)
            weight, rounded = model.get_parameter(name), self._unpruned.model.get_parameter(name)
            whole, _ = layer.integers(to_filters(rounded, layer.phases))
            integers = whole * (to_filters(weight, layer.phases) != 0)
            layers[name] = replace(layer, peaks=integers.flatten(1).abs().amax(1).float())
            weight.copy_(rounded * (weight != 0))
        return self._stopwatch.layers(model, layers)

    def models(self, models: Sequence[nn.Module]) -> list[float]:
        quantized = [self._simulated[model] for model in models]
        return self._stopwatch.models([q.model for q in quantized], [q.layers for q in quantized])

    def _quantize(self, model: nn.Module, most_error: float | None = None) -> QuantizedModel:
        start = time.perf_counter()
        if all(self._exemptions.values()):
            return QuantizedModel(model, {}, self._exemptions, model)
        seen, self._seen = self._seen, None
        if seen or self._quantizer is None:
            self._quantizer = Quantizer(self._job, model, self._exemptions, seen)
        else:
            self._quantizer.move_to(model)
        if UNTRAINED.get():
            quantized = self._quantizer.quantize_all()
        else:
            quantized = self._quantizer.quantize(most_error or self._most_error)
            if not quantized.layers.keys() <= self._wide_maps.keys():
                allowed, probes = _STORAGE_SHARE * quantized.error, self._quantizer.probes
                fitted = within_error(self._original, quantized.layers, probes, allowed)
                self._wide_maps = {name: layer.wide_maps for name, layer in fitted.items()}
            layers: dict[str, Any] = quantized.layers
            wide = {n: replace(each, wide_maps=self._wide_maps[n]) for n, each in layers.items()}
            quantized = replace(quantized, layers=wide)
        self.seconds = time.perf_counter() - start
        return quantized


def exemptions(job: CompressionJob, original: PlannedModel) -> dict[str, str]:
    """Each weight by name, with the reason to leave it in float32 if there is one."""
    model, sites = original.model, original.inventory.sites.values()
    names = (conv.weight_name for site in sites for conv in site.region.convs.values())
    swapped = weights_named(model, names)
    return {
        name: reason or ("" if name in swapped else IN_PYTORCH)
        for name, reason in job.weights(model).items()
    }
