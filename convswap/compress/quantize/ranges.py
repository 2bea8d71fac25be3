"""The range of values that each input channel's bytes cover.

A wide range rounds the input coarsely. It also enlarges the channel's integer weights, which then
round more finely, and it leaves room for images that reach further than those seen.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from convswap.compress.calibration.layer_calls import LayerCall
from convswap.compress.calibration.outputs import OutputSpread
from convswap.compress.calibration.recorded import RecordedModel
from convswap.compress.calibration.sensitivity import RoundingSensitivity
from convswap.compress.data.batches import Batch
from convswap.compress.quantize.rounding import WeightRounding, coarse
from convswap.ir.precision import LARGEST_BYTE, Quantization
from convswap.support.errors import InputError

_SURPRISE, _MOST_MARGIN = 0.9, 3.0
# Where features seldom fire, the next may be any, so each gets this share of the widest range.
_SHARE_IF_RARE = 0.3
_TOLERATED = 1.1  # times the least error, in return for wider ranges
# A channel may have been silent by chance, so it counts for at least these shares of a typical one.
_LEAST_RANGE, _LEAST_ENERGY = 0.25, 0.1
_SMALLEST_RANGE = 2.0**-40  # keeps a gain times a step far from overflow and from denormals
_COHERENCE = 2.0  # a weight's error repeats across the map, and so costs more than an input's
_WIDENINGS = torch.logspace(-4, 4, 33, base=2, dtype=torch.float64)


class Reach:
    """How far each channel of a tensor may go, from `[image, side, channel]` extremes."""

    def __init__(self, extremes: Tensor, density: Tensor) -> None:
        self._density = density
        margin = _margin(extremes)
        self._least_share = _SHARE_IF_RARE * min((margin - 1) / (_MOST_MARGIN - 1), 1) ** 2
        reach = extremes.amax(0).double() * margin
        self._span = span = reach.sum(0)
        typical = float(span[span > 0].median()) if span.any() else 1.0
        self._width = span.clamp_min(max(_LEAST_RANGE * typical, _SMALLEST_RANGE))
        # Spare room is shared as the values are, and a silent channel follows the whole tensor.
        below = (reach[0] / span).where(span > 0, (reach[0].sum() / span.sum()).nan_to_num(0))
        self._zero = (LARGEST_BYTE * below).round().float()
        self.rough_gain = (LARGEST_BYTE / self._width).float()

    def quantization(self, readers: Sequence[WeightRounding]) -> Quantization:
        """One for all the layers that read the tensor, so that they can share its bytes."""
        mixing = [reader for reader in readers if reader.filters.shape[1] > 1]
        leverage = sum((reader.leverage() for reader in mixing), torch.zeros_like(self._span))
        width = self._balanced(leverage, mixing) if leverage.any() else self._width
        return Quantization(coarse(LARGEST_BYTE / width.clamp_min(_SMALLEST_RANGE)), self._zero)

    def _balanced(self, leverage: Tensor, readers: Sequence[WeightRounding]) -> Tensor:
        """Ranges of at least `span` that minimise the error of inputs and weights together.

        Measure a channel's byte step v and its size t by their effect on the outputs. Rounding the
        input costs v² wherever it is not zero. The weights' step grows with the mean of v, and
        costs its square times the sum of (t / v)². That is least when v goes with t^(2/3).
        """
        # A channel that nothing reads could take any range.
        scale = leverage.clamp_min(1e-4 * leverage[leverage > 0].median()).sqrt()
        energy = torch.stack([reader.own_energy() for reader in readers]).mean(0) * scale.square()
        energy += _LEAST_ENERGY * energy.mean()
        least = self._span * scale / LARGEST_BYTE
        least = least.clamp_min(self._least_share * least.max())
        ideal = energy ** (1 / 3)
        steps = torch.maximum(least, _WIDENINGS[:, None] * ideal * least.mean() / ideal.mean())
        weight_step = steps.mean(1) / min(reader.typical_integer() for reader in readers)
        of_weights = _COHERENCE * weight_step**2 * (energy / steps.square()).sum(1)
        errors = of_weights + (self._density * steps.square()).sum(1)
        return steps[errors <= _TOLERATED * errors.min()][-1] * LARGEST_BYTE / scale


def _margin(extremes: Tensor) -> float:
    """By how much a new image may outreach these, judging by how the furthest outreach the next.

    It is near 1 for pixels or after a clamp, and large for features that seldom fire.
    """
    if len(extremes) < 2:
        return _MOST_MARGIN
    first, second = extremes.amax(1).topk(2, dim=0).values
    ratios = (first / second)[first > 0].clamp_max(_MOST_MARGIN)
    return float(ratios.quantile(_SURPRISE)) + 1 / len(extremes) if len(ratios) else 1.0


# How much of a layer's input may be clipped before an image has to be computed in float32.
#
# Each clipped value is weighted by the mean squared gradient of the outputs in its channel. On
# ImageNet classifiers the sum follows the true error with a correlation of 0.8.

# Root mean square, over the outputs' spread. Fewer than 1 in 200 ordinary photographs exceed it.
_MOST_ERROR = 0.6
# In a map of outputs, the norm of the error that one value may cause, wherever that falls.
_MOST_LOCAL_ERROR = 8.0
_LEAST_SHARE = 0.1  # of the layer's mean, for a channel that no gradient reached by chance
_MOST_OVERSTATEMENT = 6.0


def with_sensitivities(
    recorded: RecordedModel,
    inputs: Mapping[str, Quantization],
    errors: Mapping[str, RoundingSensitivity],
    batch: Batch,
    spread: OutputSpread,
) -> dict[str, Quantization]:
    """`inputs` and `errors` are by the name of each layer's weight."""
    outputs = recorded.outputs(batch)
    positions = max(map(_positions, outputs), default=1)
    most_clipping = min((_MOST_LOCAL_ERROR / _MOST_ERROR) ** 2 / positions, 1.0)

    def scaled(factor: float) -> dict[str, Quantization]:
        result = dict(inputs)
        for name, error in errors.items():
            if (squares := error.of_one_step) is not None:
                sensitivity = squares.clamp_min(_LEAST_SHARE * squares.mean()) * factor
                result[name] = replace(
                    inputs[name], sensitivity=sensitivity.float(), most_clipping=most_clipping
                )
        return result

    factor = 1 / _MOST_ERROR**2
    return scaled(factor / _overstatement_on_noise(recorded, scaled(factor), batch, spread))


def _positions(output: Tensor) -> int:
    """The pixels, tokens or boxes of one image's output."""
    return max(output.shape[1:]) if output.dim() == 3 else max(math.prod(output.shape[2:]), 1)


def _overstatement_on_noise(
    recorded: RecordedModel, inputs: Mapping[str, Quantization], batch: Batch, spread: OutputSpread
) -> float:
    """People time models on `torch.randn`, which gradients alone may wrongly judge unfit.

    Where its measured error is within the limit, this is the least factor that lets it pass.
    """
    generator = torch.Generator().manual_seed(0)
    image = batch.image
    noise = batch.map(
        lambda t: torch.randn(t.shape, generator=generator).to(t) if t is image else t
    )
    totals = []

    def clipped(call: LayerCall, rounding: Quantization) -> Tensor:
        totals.append(float(rounding.clipping(call.as_map(call.input)).mean()))
        return call.run(input=rounding.round(call.input, call.channel_axis))

    weight = recorded.model.get_parameter
    handlers = {id(weight(name)): partial(clipped, rounding=each) for name, each in inputs.items()}
    with contextlib.suppress(InputError, RuntimeError):  # the model may refuse such values
        before, after = recorded.outputs(noise), recorded.outputs(noise, handlers)
        errors = [
            spread.standardise(index, a - b, len(noise)).square().mean()
            for index, (a, b) in enumerate(zip(after, before, strict=False))
            if a.shape == b.shape and a.numel()
        ]
        needed = 1.3 * sum(totals)  # with room for other draws
        if errors and max(errors) < _MOST_ERROR**2 and needed < _MOST_OVERSTATEMENT:
            return max(needed, 1.0)
    return 1.0
