"""What a layer's inputs are like in the float network: their ranges, and their second moments."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.compress.calibration.layer_calls import LayerCall, phases_of, sample_pixels
from convswap.compress.calibration.outputs import OutputSpread
from convswap.compress.calibration.recorded import RecordedModel
from convswap.compress.calibration.regression import Moments, Regression
from convswap.compress.data.sampling import leading
from convswap.compress.job import CompressionJob
from convswap.ir.filters import Phases, to_filters

_SAMPLES = 4096
# Channels in different blocks count as uncorrelated, which bounds a wide layer's time and memory.
_BLOCK_TAPS = 576
_MOST_VALUE = 1e15  # whose square can still be summed


@dataclass(frozen=True)
class Block:
    """Neighbouring input channels of every group, at each position of the filter."""

    taps: Tensor  # their places in a row of weights
    moments: Tensor  # `[group, tap, tap]`, about zero
    samples: int


class InputStatistics:
    """Gathered over every call of one weight, for a run of about `images` images."""

    def __init__(
        self, weight: Tensor, images: int, generator: torch.Generator, phases: Phases | None = None
    ) -> None:
        self._generator, self._images, self.phases = generator, images, phases
        weight = to_filters(weight, phases)
        row = torch.arange(weight[0].numel()).view(-1, weight.shape[1])  # [position, channel]
        self._taps = row.tensor_split(min(math.ceil(row.numel() / _BLOCK_TAPS), row.shape[1]), 1)
        self._moments = [Moments() for _ in self._taps]
        self._adopted: list[Block] = []
        self._uses: set[tuple[int, bool]] = set()  # groups, and whether with these phases
        self._extremes: list[Tensor] = []
        self._densities: list[Tensor] = []
        self.output_pixels = 0  # in all the images together

    def adopt(self, regression: Regression) -> None:
        """Take the second moments from a refit, so that `note` need not gather them."""
        every = (taps.flatten() for taps in self._taps)
        self._adopted = [Block(t, regression.input_moments(t), regression.count) for t in every]

    def note(self, call: LayerCall) -> None:
        self._uses.add((call.groups, call.phases == self.phases))
        if self._uses != {(call.groups, True)}:
            return
        x = call.as_map(call.input).float()
        y = call.filtered(torch.empty(()).expand(call.result_shape))
        by_pixel = x.permute(0, 2, 3, 1).flatten(1, 2)
        self._extremes.append(torch.stack([-by_pixel.amin(1), by_pixel.amax(1)], dim=1))
        self.output_pixels += y[:, 0].numel()
        count = math.ceil(_SAMPLES * len(y) / self._images)
        seen = call.patches(sample_pixels(y, count, self._generator)).float()
        by_position = seen.unflatten(2, (len(self._taps[0]), -1))
        self._densities.append(by_position.sign().abs_().mean((1, 2)).flatten())
        if self._adopted:
            return
        parts = by_position.tensor_split(len(self._taps), 3)
        for moments, part in zip(self._moments, parts, strict=True):
            moments.add(part.flatten(2), seen[:, :, :0])

    def obstacle(self) -> str:
        """Why the layer cannot be quantised, if it cannot."""
        if not self._uses:
            return "the calibration data never reaches it"
        if not all(own for _, own in self._uses):
            return "its weight is also used transposed, or with another stride"
        if len(self._uses) > 1:
            return "its weight is used with several numbers of groups"
        if not self.extremes().max() < _MOST_VALUE:
            return "its input is infinite or too large"
        return ""

    def extremes(self) -> Tensor:
        """How far each image reaches below zero and above it, `[image, side, channel]`."""
        return torch.cat(self._extremes).clamp_min(0)

    def density(self) -> Tensor:
        """The share of each channel's values that are not zero."""
        return torch.stack(self._densities).mean(0)

    def take_blocks(self) -> list[Block]:
        blocks, self._adopted = self._adopted, []
        for taps in () if blocks else self._taps:
            data = self._moments.pop(0).finish(centred=False)
            blocks.append(Block(taps.flatten(), data.inputs.blocks, data.count))
        return blocks


_IMAGES = 64


class Observation:
    """The statistics of the named weights' layers. Either call `run`, or give it to a walk."""

    def __init__(self, job: CompressionJob, recorded: RecordedModel, names: Iterable[str]) -> None:
        self._progress, self._recorded = job.progress, recorded
        self.batches = leading(job.calibration.batches, _IMAGES)
        self.images = sum(batch.images for batch in self.batches)
        self.spread = OutputSpread()
        self.generator = torch.Generator().manual_seed(job.seed)
        self.layers: dict[str, InputStatistics] = {}
        self._by_weight: dict[int, InputStatistics] = {}
        for name in names:
            weight, phases = recorded.model.get_parameter(name), phases_of(recorded.model, name)
            self.layers[name] = InputStatistics(weight, self.images, self.generator, phases)
            self._by_weight[id(weight)] = self.layers[name]
        self.handlers = {key: each.note for key, each in self._by_weight.items()}

    def run(self) -> Observation:
        for done, load in enumerate(self.batches, 1):
            batch = load()
            self.spread.add(len(batch), self._recorded.outputs(batch, self.handlers))
            self._progress("Calibrating", done, len(self.batches))
        return self

    def adopt(self, weight: Tensor, regression: Regression) -> None:
        """Take a refitted layer's statistics, before any batch has passed that layer."""
        if statistics := self._by_weight.get(id(weight)):
            statistics.adopt(regression)
