"""One model and its calibration data, taken to int8 wherever the outputs can bear it."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from convswap.compress.analysis.outputs import comparable
from convswap.compress.analysis.spread import OutputSpread
from convswap.compress.job import CompressionJob
from convswap.compress.quantize.budget import FLOAT32, Work, choose_forms
from convswap.compress.quantize.harm import Harm, measure_harm
from convswap.compress.quantize.interception import Interception, phases_of
from convswap.compress.quantize.ranges import Reach
from convswap.compress.quantize.rounding import WeightRounding
from convswap.compress.quantize.simulation import simulation
from convswap.compress.quantize.statistics import InputStatistics
from convswap.frontend.module.wrapper import plain_copy
from convswap.ir.filters import to_filters
from convswap.ir.quantization import QuantizedLayer

SENSITIVE = "int8 would change the outputs too much"
MOST_ERROR = 0.2  # root mean square, over the spread of the outputs
_IMAGES, _PROBE_IMAGES = 64, 8
_ATTEMPTS = 4


@dataclass(frozen=True)
class QuantizedModel:
    """`model` holds float32 weights, which lie on a grid in each of `layers`."""

    model: nn.Module
    layers: dict[str, QuantizedLayer]  # by the name of the weight
    exemptions: dict[str, str]  # why each other weight is as it was
    source: nn.Module

    def without(self, names: Iterable[str], reason: str) -> QuantizedModel:
        """With these layers back in float32, and their weights as they were."""
        dropped = dict.fromkeys(names, reason)
        rounded = {
            name: (self.model.get_parameter(name), layer)
            for name, layer in self.layers.items()
            if name not in dropped
        }
        return _assemble(self.source, rounded, self.exemptions | dropped)

    def simulation(self) -> nn.Module:
        return simulation(self.model, self.layers)


@torch.no_grad()
def _assemble(
    source: nn.Module,
    rounded: Mapping[str, tuple[Tensor, QuantizedLayer]],
    exemptions: dict[str, str],
) -> QuantizedModel:
    model = plain_copy(source)
    for name, (weight, _) in rounded.items():
        model.get_parameter(name).copy_(weight)
    layers = {name: layer for name, (_, layer) in rounded.items()}
    return QuantizedModel(model, layers, exemptions, source)


class Quantizer:
    """`model` is the job's original, or an earlier step's result.

    `weights` names the candidates as `job.weights` does, each with its exemption if it has one.
    """

    def __init__(self, job: CompressionJob, model: nn.Module, weights: Mapping[str, str]) -> None:
        self._source, self._progress = model, job.progress
        self._generator = torch.Generator().manual_seed(job.seed)
        self._model = job.record(model).model
        self._exemptions = {name: reason for name, reason in weights.items() if reason}
        self._names = [name for name in weights if name not in self._exemptions]
        size, batches = job.signature.batch_size, job.calibration.batches
        count, probes = math.ceil(_IMAGES / size), math.ceil(_PROBE_IMAGES / size)
        self._batches = batches[:count]
        self._images = len(self._batches) * size
        self._probes = [load() for load in batches[: count + probes][-probes:]]
        self._work: dict[str, Work] = {}
        self._spread = OutputSpread()
        self._roundings = self._prepare(self._observe())
        self._fastest = {name: rounding.runs[0] for name, rounding in self._roundings.items()}
        self._rounded: dict[tuple[str, int], tuple[Tensor, QuantizedLayer]] = {}

    def quantize(self, most_error: float = MOST_ERROR) -> QuantizedModel:
        """`most_error` may be infinite. Further calls reuse the statistics."""
        harms, expected = self._harms
        most_harm = most_error**2
        for _ in range(_ATTEMPTS):
            forms = choose_forms(harms, self._work, most_harm)
            sensitive = {name: SENSITIVE for name, run in forms.items() if run == FLOAT32}
            result = _assemble(self._source, self._round(forms), self._exemptions | sensitive)
            error = self._error(result.simulation(), expected)
            if error is None or error <= most_error:
                break
            predicted = sum(harms[name][run] for name, run in forms.items())
            most_harm = 0.8 * predicted * (most_error / error) ** 2
        return result

    def quantize_all(self) -> QuantizedModel:
        """Every layer in its fastest form, for timing weights whose accuracy means nothing."""
        return _assemble(self._source, self._round(self._fastest), self._exemptions)

    def _round(self, forms: Mapping[str, int]) -> dict[str, tuple[Tensor, QuantizedLayer]]:
        wanted = [(name, run) for name, run in forms.items() if run != FLOAT32]
        missing = [key for key in wanted if key not in self._rounded]
        for done, (name, run) in enumerate(missing, 1):
            self._rounded[name, run] = self._roundings[name].round(run)
            self._progress("Quantising", done, len(missing))
        return {name: self._rounded[name, run] for name, run in wanted}

    @cached_property
    def _harms(self) -> tuple[dict[str, dict[int, float]], list[list[Tensor]]]:
        """Each layer's in each of its forms, and the float model's outputs on the probes."""
        rounded = {
            name: (w, layer.input) for name, (w, layer) in self._round(self._fastest).items()
        }
        measured, expected = measure_harm(
            self._model, rounded, self._probes, self._spread, self._generator
        )
        return {n: _by_form(self._roundings[n], harm) for n, harm in measured.items()}, expected

    def _weight(self, name: str) -> Tensor:
        return self._model.get_parameter(name)

    def _observe(self) -> dict[str, InputStatistics]:
        seen = {
            name: InputStatistics(
                self._weight(name), self._images, self._generator, phases_of(self._model, name)
            )
            for name in self._names
        }
        watching = Interception({id(self._weight(name)): each.watch for name, each in seen.items()})
        for done, load in enumerate(self._batches, 1):
            batch = load().matching(self._model)
            with watching:
                outputs = comparable(batch.call(self._model))
            self._spread.add(len(batch), outputs)
            self._progress("Calibrating", done, len(self._batches))
        for name, each in list(seen.items()):
            if obstacle := each.obstacle():
                self._exemptions[name] = obstacle
                del seen[name]
            else:
                self._work[name] = Work.of(
                    to_filters(self._weight(name), each.phases), each.output_pixels / self._images
                )
        return seen

    def _prepare(self, seen: dict[str, InputStatistics]) -> dict[str, WeightRounding]:
        # Layers that read one tensor saw the same extremes.
        by_input: dict[bytes, list[str]] = {}
        for name, each in seen.items():
            by_input.setdefault(each.extremes().numpy().tobytes(), []).append(name)
        roundings = {}
        for names in by_input.values():
            reach = Reach(seen[names[0]].extremes(), seen[names[0]].density())
            for name in names:
                blocks = seen[name].take_blocks()
                roundings[name] = WeightRounding(
                    self._weight(name), blocks, reach.rough_gain, seen[name].phases
                )
            quantization = reach.quantization([roundings[name] for name in names])
            for name in names:
                roundings[name].set_input(quantization)
        return {name: roundings[name] for name in seen}

    def _error(self, model: nn.Module, expected: list[list[Tensor]]) -> float | None:
        spread = copy.deepcopy(self._spread)
        for batch, outputs in zip(self._probes, expected, strict=True):
            spread.add(len(batch), outputs, comparable(batch.matching(model).call(model)))
        return spread.relative_error()


def _by_form(rounding: WeightRounding, measured: Harm) -> dict[int, float]:
    """The weights' part of the harm goes with the square of their step."""
    first = rounding.steps[rounding.runs[0]]
    return {
        run: measured.of_input + measured.of_weight * float((step / first).square().mean())
        for run, step in rounding.steps.items()
    } | {FLOAT32: 0.0}
