"""All that least squares needs to know about a layer's input patches and its wanted outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.compress.analysis.covariance import Covariance, by_frequency
from convswap.compress.analysis.moments import Moments, product

Samples = Iterable[tuple[Tensor, Tensor]]  # inputs and targets, each `[group, sample, feature]`
_SAMPLES_PER_PRODUCT = 768


@dataclass(frozen=True)
class Regression:
    """Second moments, about the means or about zero."""

    inputs: Covariance
    cross: Tensor  # `[group, output, tap]`
    target_squares: Tensor  # `[group, output, 1]`
    input_mean: Tensor  # `[group, tap, 1]`
    target_mean: Tensor  # `[group, output, 1]`
    count: int
    centred: bool

    @classmethod
    def exact(cls, samples: Samples, centred: bool) -> Regression | None:
        """None if the samples are too few, or not finite."""
        moments = Moments()
        for inputs, targets in samples:
            moments.add(inputs.float(), targets)
        if moments.count < 2:
            return None
        moments.finish(centred)
        return cls(
            Covariance(moments.inputs),
            moments.cross,
            moments.target_squares,
            moments.input_mean,
            moments.target_mean,
            moments.count,
            centred,
        )._if_finite()

    @classmethod
    def by_frequency(
        cls, samples: Samples, centred: bool, rows: Tensor, waves: Tensor
    ) -> Regression | None:
        """Under the approximate covariance. Only what `rows` miss of the targets is regressed on
        the samples, so that with nothing missing the best fit is still `rows`.
        """
        width = rows.shape[2] // len(waves)
        blocks, cross = rows.new_zeros(len(waves), width, width), torch.zeros_like(rows)
        outputs, origin, total = Moments(), None, rows.new_zeros(())
        for inputs, targets in _joined(samples):
            own = product(inputs, rows.to(inputs.dtype)).float()
            outputs.add(own.transpose(0, 2), targets.transpose(0, 2))  # each channel on its own
            if origin is None:  # sums about a rough mean keep their precision
                origin = inputs.float().mean(1, keepdim=True) * centred
            offsets = inputs - origin
            total = total + offsets.sum(1, keepdim=True)
            frequencies = by_frequency(offsets, waves)
            blocks.baddbmm_(frequencies.mT, frequencies)
            cross += (targets - own).to(inputs.dtype).mT @ offsets.to(inputs.dtype)
        if origin is None or outputs.count < 2:
            return None
        outputs.finish(centred)
        count, shape = outputs.count, (1, -1, 1)
        offset, target_mean = total / count, outputs.target_mean.reshape(shape)
        blocks /= count
        cross /= count
        if centred:
            frequencies = by_frequency(offset, waves)
            blocks.baddbmm_(frequencies.mT, frequencies, alpha=-1)
            cross -= (target_mean - outputs.input_mean.reshape(shape)) * offset
        covariance = Covariance(blocks, waves)
        own_cross = covariance.times(rows)
        # The targets' spread is put on the approximation's scale, by what it makes of `rows`.
        ratio = (outputs.target_squares / outputs.inputs).nan_to_num(1.0, 1.0).reshape(shape)
        squares = ratio * (own_cross * rows).sum(2, keepdim=True)
        mean = (origin + offset).mT
        cross += own_cross
        return cls(covariance, cross, squares, mean, target_mean, count, centred)._if_finite()

    def input_moments(self, taps: Tensor) -> Tensor:
        """About zero, for taps as `Covariance.among` takes them."""
        moments, mean = self.inputs.among(taps), self.input_mean[:, taps]
        return moments.baddbmm(mean, mean.mT) if self.centred else moments

    def _if_finite(self) -> Regression | None:
        parts = (self.inputs.blocks, self.cross, self.target_squares)
        return self if all(part.sum().isfinite() for part in parts) else None


def _joined(samples: Samples) -> Iterator[list[Tensor]]:
    waiting: list[tuple[Tensor, Tensor]] = []
    for pair in samples:
        waiting.append(pair)
        if sum(inputs.shape[1] for inputs, _ in waiting) >= _SAMPLES_PER_PRODUCT:
            yield [torch.cat(parts, 1) for parts in zip(*waiting, strict=True)]
            waiting = []
    if waiting:
        yield [torch.cat(parts, 1) for parts in zip(*waiting, strict=True)]
