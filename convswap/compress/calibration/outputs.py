"""How far outputs vary between images, so that an error in them can be stated without units.

One tensor may hold pixels beside probabilities, joined along any axis. So every slice along every
axis gets a weight of its own, such that all slices count alike.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from convswap.frontend.capture.structure import flatten

ENOUGH_IMAGES = 16  # to tell the spread of a single number
_LEAST_FREEDOM = 7  # with fewer independent values, a slice's own variance is mostly chance
_SWEEPS = 16
_ROUNDING = 1e-5  # an output that moves by less than this share of its value is constant
_MOST_SHAPES = 4  # of one output that are held at once


class OutputSpread:
    """The original's outputs and another model's, gathered one batch at a time."""

    def __init__(self) -> None:
        self._outputs: dict[int, dict[torch.Size, _Elements]] = {}
        self._retired: list[tuple[float, float]] = []

    def add(self, images: int, before: Sequence[Tensor], after: Sequence[Tensor] = ()) -> None:
        """Without `after`, the batch only adds to what is known of the spread."""
        for index, old in enumerate(before):
            new = after[index] if index < len(after) and after[index].shape == old.shape else None
            if not old.numel():
                continue
            shapes, shape = self._outputs.setdefault(index, {}), _by_image(old, images).shape[1:]
            if shape not in shapes and len(shapes) == _MOST_SHAPES:
                self._retired.append(shapes.pop(next(reversed(shapes))).shares())
            elements = shapes.setdefault(shape, _Elements())
            elements.add(_by_image(old, images), None if new is None else _by_image(new, images))

    def relative_error(self) -> float | None:
        """Root mean square, over the spread. None where the outputs allow no figure."""
        held = [each.shares() for shapes in self._outputs.values() for each in shapes.values()]
        error, variance = (sum(shares[i] for shares in held + self._retired) for i in (0, 1))
        return math.sqrt(error / variance) if variance > 0 and math.isfinite(error) else None

    def standardise(self, index: int, output: Tensor, images: int) -> Tensor:
        """The output at this index in units of its spread, with its images first."""
        rows = _by_image(output, images)
        elements = self._outputs.get(index, {}).get(rows.shape[1:])
        if elements is None:
            elements = _Elements()
            elements.add(rows, None)
        return rows * elements.inverse_spread().to(rows.device)


class _Elements:
    """Running sums for each element of one output."""

    def __init__(self) -> None:
        self._seen = self._compared = 0
        self._origin = self._sum = self._squares = self._errors = torch.zeros(()).double()
        self._inverse_spread: Tensor | None = None

    def add(self, before: Tensor, after: Tensor | None) -> None:
        before = before.detach().cpu().double()
        finite = before.isfinite()  # masked scores, for example, are not
        if after is not None:
            errors = (after.detach().cpu() - before).where(finite, 0)
            self._errors = self._errors + errors.square().sum(0)
            self._compared += len(before)
        before = before.where(finite, 0)
        if not self._seen:
            self._origin = before[0]
        offsets = before - self._origin
        self._sum = self._sum + offsets.sum(0)
        self._squares = self._squares + offsets.square().sum(0)
        self._seen += len(before)
        self._inverse_spread = None

    def shares(self) -> tuple[float, float]:
        """The weighted squared error and variance, which add up to the images compared."""
        error, variance, weights = self._weighted()
        if not error.isfinite().all():
            return math.inf, 0.0
        error_share, variance_share = (float((part * weights).mean()) for part in (error, variance))
        return self._compared * error_share, self._compared * variance_share

    def inverse_spread(self) -> Tensor:
        if self._inverse_spread is None:
            self._inverse_spread = self._weighted()[2].sqrt().float().nan_to_num(0, 0)
        return self._inverse_spread

    def _weighted(self) -> tuple[Tensor, Tensor, Tensor]:
        error = self._errors / max(self._compared, 1)
        freedom = max(self._seen - 1, 1)
        if self._squares.any():
            variance = (self._squares - self._sum.square() / self._seen).clamp_min(0) / freedom
        else:  # one image, however often it is seen, has only the spread among its elements
            freedom = 1
            scale = _balance(self._origin.square(), freedom).sqrt()
            level = (self._origin * scale).mean() if self._origin.numel() > 1 else 0
            variance = (self._origin - level / scale).square().where(scale > 0, 0)
        variance = variance + (_ROUNDING * self._origin).square() * (variance + error > 0)
        # Counting the error keeps a slice that was all but silent from outweighing the others.
        return error, variance, _balance(variance + error, freedom)


def _balance(energy: Tensor, freedom: int) -> Tensor:
    """Weights, one factor for each slice, that bring every slice's mean energy to 1 (Sinkhorn).

    Each element stands for `freedom` independent values. Slices without energy get no weight.
    """

    def inverse(mean: Tensor) -> Tensor:
        return mean.reciprocal().where(mean > 0, 0)

    axes = [
        axis
        for axis, size in enumerate(energy.shape)
        if size > 1 and freedom * energy.numel() >= _LEAST_FREEDOM * size
    ]
    weights = inverse(energy.mean()).expand_as(energy)
    for axis in axes * (_SWEEPS if len(axes) > 1 else 1):
        others = [other for other in range(energy.dim()) if other != axis]
        weighted = energy * weights
        weights = weights * inverse(weighted.mean(others, keepdim=True) if others else weighted)
    return weights


def _by_image(output: Tensor, images: int) -> Tensor:
    """With the images along the first axis. An output without such an axis is one sample."""
    if images in output.shape:
        return output.movedim(output.shape.index(images), 0)
    return output[None]


def float_tensors(output: Any) -> list[Tensor]:
    return [tensor for tensor in flatten(output)[0] if tensor.is_floating_point()]


def class_scores(output: Any, images: int) -> Tensor | None:
    """A classifier's `[image, class]` log-probabilities, or None for any other kind of output."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    tensors = float_tensors(output)
    if not tensors or tensors[0].dim() < 2:
        return None
    scores = tensors[0].detach().cpu().double()
    if len(scores) != images or scores.shape[1] < 2 or scores.numel() != images * scores.shape[1]:
        return None
    scores = scores.flatten(1)
    return (_log(scores) if _are_probabilities(scores) else scores).log_softmax(1)


def comparable(output: Any) -> list[Tensor]:
    """The output's tensors, with a final softmax undone: it hides all but the largest scores."""
    return [
        _log(tensor) - _log(tensor).mean(1, keepdim=True) if _are_probabilities(tensor) else tensor
        for tensor in float_tensors(output)
    ]


def _are_probabilities(scores: Tensor) -> bool:
    if scores.dim() != 2 or scores.shape[1] < 2:
        return False
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.double().clamp_min(1e-30).log()
