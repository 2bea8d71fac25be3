"""Notices calibration data that varies too little to say anything about a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from PIL import Image
from torch import Tensor

from convswap.compress.data.batches import Batch
from convswap.compress.data.preprocessing import Preprocessing

_SAMPLED_BATCHES = 8
# A photograph's deviation is about a fifth of the way from black to white.
_LEAST_CONTRAST = 0.025
_LEAST_RELATIVE_DEVIATION = 0.05
_FLATTERED = "Expect a loss of accuracy that the change measured on this data does not show."
_CONSEQUENCE = f"{_FLATTERED} Check how the images are stored and scaled."


def variety_warnings(
    batches: Sequence[Callable[[], Batch]], count: int, preprocessing: Preprocessing | None
) -> list[str]:
    """Judged on a sample of `batches`, which hold `count` inputs that should all differ."""
    step = -(-len(batches) // _SAMPLED_BATCHES)
    images = [image for load in batches[::step] for image in _images(load())]
    if not images:
        return []
    least = _LEAST_CONTRAST * _black_to_white(preprocessing)
    if 2 * sum(_is_flat(image, least) for image in images) > len(images):
        return [f"The calibration inputs are nearly constant: most are blank. {_CONSEQUENCE}"]
    if count == 1:
        return [f"The calibration data is one input. {_FLATTERED} Give 64 or more."]
    if len(images) > 1 and all(_is_copy(image, images[0]) for image in images):
        return [f"The calibration inputs are nearly constant: all are alike. {_CONSEQUENCE}"]
    return []


def _images(batch: Batch) -> list[Tensor]:
    """Each as channels by pixels."""
    image = batch.image
    if image.dim() < 3 or not image.numel():
        return []
    if batch.sequences:
        return list(image.flatten(2).float())
    return list(image[None].flatten(0, -4).flatten(2).float())


def _black_to_white(preprocessing: Preprocessing | None) -> float:
    if preprocessing is None or not preprocessing.known:
        return 0.0
    size = preprocessing.width, preprocessing.height
    black, white = (preprocessing.centre(Image.new("RGB", size, c)) for c in ("black", "white"))
    return float((white - black).abs().mean())


def _is_flat(image: Tensor, least: float) -> bool:
    if image.shape[1] == 1:  # a feature vector
        return False
    deviations = image.std(1)
    floors = (_LEAST_RELATIVE_DEVIATION * image.mean(1).abs()).clamp_min(least)
    return bool((deviations <= floors).all())


def _is_copy(image: Tensor, first: Tensor) -> bool:
    return image.shape == first.shape and bool(
        torch.dist(image, first) <= _LEAST_RELATIVE_DEVIATION * torch.dist(first, first.mean())
    )
