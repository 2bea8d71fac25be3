"""Quantising as a step of a recipe: alone, within a loss, or on each model that pruning gives."""

import time
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from convswap.compiler.compiling import Compilation
from convswap.compress.calibration.observer import Observation
from convswap.compress.compressed import CompressedModel
from convswap.compress.job import CompressionJob
from convswap.compress.prune.budget import int8_costs
from convswap.compress.quantize.quantizer import MOST_ERROR, SENSITIVE, Quantizer, candidates
from convswap.ir.filters import to_filters
from convswap.ir.precision import QuantizedLayer
from convswap.search.half import LOSES_TOO_MUCH, exemptions, half_layers, within_error
from convswap.search.loop import Judge, Offer, Searcher, Trial

_STORAGE_SHARE = 1 / 3  # of int8's error, that maps in bfloat16 may cause: together, 5% more
_BOLDEST_ERROR = 0.7  # that the user's own limit may turn out to allow


class Int8Step:
    def __init__(self, job: CompressionJob, original: Compilation) -> None:
        self._job, self._original, self._exemptions = job, original, exemptions(job, original)
        self._wide_maps: dict[str, bool] = {}  # for each layer that has been in int8
        self._most_error = MOST_ERROR
        self._quantizer: Quantizer | None = None
        self.kernels = int8_costs(*original.examples[0].backend.sparse_int8())
        self.seconds = 0.0  # that the latest model took to quantise

    @property
    def weights(self) -> list[str]:
        """Those that it may quantise."""
        return candidates(self._exemptions)

    def within_loss(self, judge: Judge) -> Trial | None:
        """The unpruned model with as much in int8 as the limit allows. Later models follow it."""

        bounds: dict[CompressedModel | None, float] = {}

        def offer(error: float, best: Trial | None) -> Offer | None:
            if best and best.model and SENSITIVE not in best.model.exemptions.values():
                return None
            # A bolder error counts only if it takes in a further layer.
            for bound in (min(error**0.5, _BOLDEST_ERROR), _BOLDEST_ERROR):
                model = self.quantize(self._job.original, most_error=bound)
                if not best or len(model.layers) > best.offer.gain:
                    bounds[model] = bound
                    return Offer(model.error**2, len(model.layers), lambda: model)  # noqa: B023
            return None

        if chosen := Searcher(offer, judge).run(MOST_ERROR**2):
            self._most_error = bounds[chosen.model]
        else:
            too_much = LOSES_TOO_MUCH.format("int8")
            self._exemptions = {name: why or too_much for name, why in self._exemptions.items()}
        return chosen

    def quantize(
        self, model: nn.Module, seen: Observation | None = None, most_error: float | None = None
    ) -> CompressedModel:
        """`seen` is an observation of `model`. Without one, any earlier statistics serve."""
        start = time.perf_counter()
        if not self.weights:
            return CompressedModel(model, model, {}, self._exemptions)
        if seen or self._quantizer is None:
            self._quantizer = Quantizer(self._job, model, self._exemptions, seen)
        else:
            self._quantizer.move_to(model)
        if self._job.recipe.untrained:
            quantized = self._quantizer.quantize_all()
        else:
            quantized = self._quantizer.quantize(
                self._most_error if most_error is None else most_error
            )
            if not quantized.layers.keys() <= self._wide_maps.keys():
                allowed, samples = _STORAGE_SHARE * quantized.error, self._quantizer.samples
                fitted, _ = within_error(self._original, quantized.layers, samples, allowed)
                self._wide_maps = {name: layer.wide_maps for name, layer in fitted.items()}
            layers: Any = quantized.layers
            wide = {n: replace(each, wide_maps=self._wide_maps[n]) for n, each in layers.items()}
            quantized = replace(quantized, layers=wide)
        self.seconds = time.perf_counter() - start
        return quantized

    def with_half_rest(self, quantized: CompressedModel) -> CompressedModel:
        """With bfloat16 in the layers that are too sensitive for int8, if they can bear it."""
        sensitive = [name for name, why in quantized.exemptions.items() if why == SENSITIVE]
        if not sensitive or self._quantizer is None:
            return quantized
        layers = {**quantized.layers, **half_layers(self._original, sensitive, torch.bfloat16)}
        allowed = _STORAGE_SHARE * max(quantized.error, MOST_ERROR / 2)
        fitted, _ = within_error(self._original, layers, self._quantizer.samples, allowed)
        return quantized.with_layers(fitted)


def with_zeros_of(model: nn.Module, unpruned: CompressedModel) -> CompressedModel:
    """The unpruned integers with the zeros of `model`, which is overwritten. Only for timing."""
    layers = {}
    for name, layer in unpruned.layers.items():
        assert isinstance(layer, QuantizedLayer)
        weight, rounded = model.get_parameter(name), unpruned.model.get_parameter(name)
        whole, _ = layer.integers(to_filters(rounded, layer.phases))
        integers = whole * (to_filters(weight, layer.phases) != 0)
        layers[name] = replace(layer, peaks=integers.flatten(1).abs().amax(1).float())
        weight.copy_(rounded * (weight != 0))
    return CompressedModel(model, model, layers)
