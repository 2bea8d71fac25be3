"""How much of a layer's input may be clipped before an image has to be computed in float32.

Each clipped value is weighted by the mean squared gradient of the outputs in its channel. On
ImageNet classifiers the sum follows the true error with a correlation of 0.8.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from convswap.compress.analysis.outputs import comparable
from convswap.compress.analysis.spread import OutputSpread
from convswap.compress.data.batches import Batch
from convswap.compress.quantize.harm import Harm
from convswap.compress.quantize.interception import Interception, LayerCall
from convswap.ir.quantization import Quantization
from convswap.support.errors import InputError

# Root mean square, over the outputs' spread. Fewer than 1 in 200 ordinary photographs exceed it.
_MOST_ERROR = 0.6
# In a map of outputs, the norm of the error that one value may cause, wherever that falls.
_MOST_LOCAL_ERROR = 8.0
_LEAST_SHARE = 0.1  # of the layer's mean, for a channel that no gradient reached by chance
_MOST_OVERSTATEMENT = 6.0


def with_sensitivities(
    model: nn.Module,
    inputs: Mapping[str, Quantization],
    harms: Mapping[str, Harm],
    batch: Batch,
    spread: OutputSpread,
) -> dict[str, Quantization]:
    """`inputs` and `harms` are by the name of each layer's weight."""
    outputs = comparable(batch.matching(model).call(model))
    positions = max(map(_positions, outputs), default=1)
    most_clipping = min((_MOST_LOCAL_ERROR / _MOST_ERROR) ** 2 / positions, 1.0)

    def scaled(factor: float) -> dict[str, Quantization]:
        result = dict(inputs)
        for name, harm in harms.items():
            if (squares := harm.of_one_step) is not None:
                sensitivity = squares.clamp_min(_LEAST_SHARE * squares.mean()) * factor
                result[name] = replace(
                    inputs[name], sensitivity=sensitivity.float(), most_clipping=most_clipping
                )
        return result

    factor = 1 / _MOST_ERROR**2
    return scaled(factor / _overstatement_on_noise(model, scaled(factor), batch, spread))


def _positions(output: Tensor) -> int:
    """The pixels, tokens or boxes of one image's output."""
    return max(output.shape[1:]) if output.dim() == 3 else max(math.prod(output.shape[2:]), 1)


def _overstatement_on_noise(
    model: nn.Module, inputs: Mapping[str, Quantization], batch: Batch, spread: OutputSpread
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

    handlers = {id(model.get_parameter(n)): partial(clipped, rounding=q) for n, q in inputs.items()}
    with contextlib.suppress(InputError):  # the model may refuse such values
        before = comparable(noise.matching(model).call(model))
        with Interception(handlers):
            after = comparable(noise.matching(model).call(model))
        errors = [
            spread.standardise(index, a - b, len(noise)).square().mean()
            for index, (a, b) in enumerate(zip(after, before, strict=False))
            if a.shape == b.shape and a.numel()
        ]
        needed = 1.3 * sum(totals)  # with room for other draws
        if errors and max(errors) < _MOST_ERROR**2 and needed < _MOST_OVERSTATEMENT:
            return max(needed, 1.0)
    return 1.0
