"""One model and its calibration data, taken to int8 wherever the outputs can bear it."""

from __future__ import annotations

import bisect
import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from convswap.compress.calibration.observer import InputStatistics, Observation
from convswap.compress.calibration.outputs import comparable
from convswap.compress.calibration.sensitivity import RoundingSensitivity, measure_rounding
from convswap.compress.compressed import CompressedModel
from convswap.compress.data.sampling import leading
from convswap.compress.job import CompressionJob
from convswap.compress.quantize.ranges import Reach, with_sensitivities
from convswap.compress.quantize.rounding import UNBOUNDED, WeightRounding
from convswap.ir.precision import Quantization, QuantizedLayer

TOO_COARSE = "{} would change the outputs too much"
SENSITIVE = TOO_COARSE.format("int8")
MOST_ERROR = 0.2  # root mean square, over the spread of the outputs
_SAMPLE_IMAGES = 8
_ATTEMPTS, _HOPEFUL_ATTEMPTS = 7, 3


def candidates(weights: Mapping[str, str]) -> list[str]:
    return [name for name, exemption in weights.items() if not exemption]


class Quantizer:
    """`model` is the job's original, or an earlier step's result.

    `weights` names the candidates as `job.weights` does, each with its exemption if it has one.
    A `seen` observation of them saves a pass over the data, and is used up.
    """

    def __init__(
        self,
        job: CompressionJob,
        model: nn.Module,
        weights: Mapping[str, str],
        seen: Observation | None = None,
    ) -> None:
        self._job, self._source, self._progress = job, model, job.progress
        self._recorded = job.record(model)
        self._exemptions = {name: reason for name, reason in weights.items() if reason}
        seen = seen or Observation(job, self._recorded, candidates(weights)).run()
        self._generator, self._spread = seen.generator, seen.spread
        count = len(leading(job.calibration.batches, _SAMPLE_IMAGES))
        loaders = job.calibration.batches[: len(seen.batches) + count][-count:]
        self.samples = [load() for load in loaders]
        self._expected: list[list[Tensor]] = []  # the float model's outputs on them
        for name, each in list(seen.layers.items()):
            if obstacle := each.obstacle():
                self._exemptions[name] = obstacle
                del seen.layers[name]
        self._roundings = self._prepare(seen.layers)
        self._work = {
            name: Work.of(self._roundings[name].filters, each.output_pixels / seen.images)
            for name, each in seen.layers.items()
        }
        self._fastest = {name: rounding.runs[0] for name, rounding in self._roundings.items()}
        self._rounded: dict[tuple[str, int], tuple[Tensor, QuantizedLayer]] = {}
        self._inputs: dict[str, Quantization] = {}  # with their sensitivities

    def move_to(self, model: nn.Module) -> None:
        """Go on with a model whose layers see much the same. Only new weights are rounded again."""
        self._source, self._recorded = model, self._job.record(model)
        for name, rounding in self._roundings.items():
            if rounding.change_weight(self._weight(name)):
                self._rounded = {key: v for key, v in self._rounded.items() if key[0] != name}
        self._expected = [self._recorded.outputs(batch) for batch in self.samples]

    def quantize(self, most_error: float = MOST_ERROR) -> CompressedModel:
        """`most_error` may be infinite. Further calls reuse the statistics.

        The errors say which layers to give up, and the measured error says how many: where a model
        is steep, as attention is, gradients foretell many times the error that there is.
        """
        errors, allowed = self._errors, math.inf
        for attempt in range(_ATTEMPTS):
            if attempt >= _HOPEFUL_ATTEMPTS:
                allowed = min(allowed, most_error**2)
            forms = choose_forms(errors, self._work, allowed)
            sensitive = {name: SENSITIVE for name, run in forms.items() if run == FLOAT32}
            result = CompressedModel.rounded(
                self._source, self._round(forms), self._exemptions | sensitive
            )
            predicted = sum(errors[name][run] for name, run in forms.items())
            measured = self._error(result.simulation())
            error = math.sqrt(predicted) if measured is None else measured
            if error <= most_error:
                break
            allowed = 0.8 * predicted * (most_error / error) ** 2
        return replace(result, error=error)

    def quantize_all(self) -> CompressedModel:
        """Every layer in its fastest form, for timing weights whose accuracy means nothing."""
        self._inputs = {
            name: replace(layer.input, sensitivity=torch.zeros_like(layer.input.gain))
            for name, (_, layer) in self._round(self._fastest).items()
        }
        return CompressedModel.rounded(self._source, self._round(self._fastest), self._exemptions)

    def _round(self, forms: Mapping[str, int]) -> dict[str, tuple[Tensor, QuantizedLayer]]:
        wanted = [(name, run) for name, run in forms.items() if run != FLOAT32]
        missing = [key for key in wanted if key not in self._rounded]
        for done, (name, run) in enumerate(missing, 1):
            self._rounded[name, run] = self._roundings[name].round(run)
            self._progress("Quantising", done, len(missing))
        rounded = {name: self._rounded[name, run] for name, run in wanted}
        return {
            name: (weight, replace(layer, input=self._inputs.get(name, layer.input)))
            for name, (weight, layer) in rounded.items()
        }

    @cached_property
    def _errors(self) -> dict[str, dict[int, float]]:
        """Each layer's in each of its forms."""
        rounded = {
            name: (w, layer.input) for name, (w, layer) in self._round(self._fastest).items()
        }
        measured, self._expected = measure_rounding(
            self._recorded, rounded, self.samples, self._spread, self._generator
        )
        inputs = {name: rounding for name, (_, rounding) in rounded.items()}
        self._inputs = with_sensitivities(
            self._recorded, inputs, measured, self.samples[0], self._spread
        )
        return {n: _by_form(self._roundings[n], error) for n, error in measured.items()}

    def _weight(self, name: str) -> Tensor:
        return self._recorded.model.get_parameter(name)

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

    def _error(self, model: nn.Module) -> float | None:
        spread = copy.deepcopy(self._spread)
        for batch, outputs in zip(self.samples, self._expected, strict=True):
            spread.add(len(batch), outputs, comparable(batch.matching(model).call(model)))
        return spread.relative_error()


def _by_form(rounding: WeightRounding, measured: RoundingSensitivity) -> dict[int, float]:
    """The weights' part of the error goes with the square of their step."""
    first = rounding.steps[rounding.runs[0]]
    return {
        run: measured.of_input + measured.of_weight * float((step / first).square().mean())
        for run, step in rounding.steps.items()
    } | {FLOAT32: 0.0}


FLOAT32 = -1  # in place of a run
# Roughly the time of a multiply-add, by run. Only instruction sets without a dot product feel it.
_PRODUCT_TIMES = {UNBOUNDED: 1.0, 16: 1.0, 8: 1.08, 4: 1.25, 2: 1.5, 1: 1.6, FLOAT32: 4.0}
_WEIGHT_TIME = _OUTPUT_TIME = 24  # to move one as a byte, in multiply-adds
# A price is the squared error that the model's whole time is worth. Shorter runs are cheap, and are
# bought at this price however accurate the model. float32 is bought only to stay within the limit.
_RUN_PRICE = 0.25
_PRICES = [*(0.9**power for power in range(-200, 260)), 0.0]


@dataclass(frozen=True)
class Work:
    """What a layer does for one image."""

    products: float
    traffic: float

    @classmethod
    def of(cls, weight: Tensor, pixels: float) -> Work:
        traffic = _WEIGHT_TIME * weight.numel() + _OUTPUT_TIME * pixels * len(weight)
        return cls(pixels * weight.numel(), traffic)

    def time(self, form: int) -> float:
        return self.products * _PRODUCT_TIMES[form] + self.traffic * (4 if form == FLOAT32 else 1)


def choose_forms(
    errors: Mapping[str, Mapping[int, float]], work: Mapping[str, Work], allowed: float
) -> dict[str, int]:
    """The fastest choice within `allowed`, given each layer's error in each of its forms."""
    total = sum(each.time(UNBOUNDED) for each in work.values())

    def cost(name: str, form: int, price: float) -> float:
        return errors[name][form] + price * work[name].time(form) / total

    def best(name: str, price: float) -> int:
        runs = (form for form in errors[name] if form != FLOAT32)
        run = min(runs, key=lambda run: cost(name, run, min(price, _RUN_PRICE)))
        return min(run, FLOAT32, key=lambda form: cost(name, form, price))

    def fits(price: float) -> bool:
        return sum(errors[name][best(name, price)] for name in errors) <= allowed

    price = _PRICES[bisect.bisect_left(_PRICES, True, hi=len(_PRICES) - 1, key=fits)]
    return {name: best(name, price) for name in errors}
