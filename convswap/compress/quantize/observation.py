"""The statistics of a model's layers, from a pass of their own or from pruning's."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from convswap.compress.analysis.outputs import comparable
from convswap.compress.analysis.regression import Regression
from convswap.compress.analysis.spread import OutputSpread
from convswap.compress.analysis.tape import FunctionCall, Playback
from convswap.compress.job import CompressionJob
from convswap.compress.quantize.interception import Interception, LayerCall, phases_of
from convswap.compress.quantize.statistics import InputStatistics

_IMAGES = 64


class Observation:
    """Of the named weights of `model`. Either call `run`, or make it the onlooker of a walk."""

    def __init__(self, job: CompressionJob, model: nn.Module, names: Iterable[str]) -> None:
        self._job, self._model, size = job, model, job.signature.batch_size
        self.batches, self.spread = job.calibration.batches_for(_IMAGES, size), OutputSpread()
        self.images = sum(job.calibration.sizes[: self.batches]) or self.batches * size
        self.generator = torch.Generator().manual_seed(job.seed)
        weights = {name: model.get_parameter(name) for name in names}
        self.layers = {
            name: InputStatistics(weight, self.images, self.generator, phases_of(model, name))
            for name, weight in weights.items()
        }
        self._by_weight = {id(weights[name]): each for name, each in self.layers.items()}

    def run(self) -> Observation:
        watching = Interception({key: each.watch for key, each in self._by_weight.items()})
        for done, load in enumerate(self._job.calibration.batches[: self.batches], 1):
            batch = load().matching(self._model)
            with watching:
                outputs = batch.call(self._model)
            self.conclude(len(batch), outputs)
            self._job.progress("Calibrating", done, self.batches)
        return self

    def adopt(self, weight: Tensor, regression: Regression) -> None:
        if statistics := self._by_weight.get(id(weight)):
            statistics.adopt(regression)

    def look(self, playback: Playback, call: FunctionCall) -> None:
        weight = call.args[1] if len(call.args) > 1 else call.kwargs["weight"]
        if statistics := self._by_weight.get(id(weight)):
            named = {name: playback.resolve(value) for name, value in call.kwargs.items()}
            if layer := LayerCall.of(call.function, playback.resolve(call.args), named):
                statistics.note(layer, torch.empty(()).expand(call.result_shape))

    def conclude(self, images: int, outputs: object) -> None:
        self.spread.add(images, comparable(outputs))
