"""The inputs that pruning learns from, each batch made or read only when it is needed."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from convswap.compress.data.batches import Batch, Signature
from convswap.compress.data.collages import collage
from convswap.compress.data.folders import ImageFolder
from convswap.compress.data.photographs import Photographs
from convswap.compress.data.pictures import read_picture
from convswap.compress.data.preprocessing import Preprocessing
from convswap.compress.data.spool import spool
from convswap.compress.data.variety import variety_warnings
from convswap.support.errors import InputError

_MOST_IMAGES = 1024
_MOST_HELD_OUT = 16
_SPOOL_BYTES = 1 << 30
_HOW_TO_GO_ON = (
    "Give calibration data (--calibration DIR), or choose 'builtin' to use the photographs "
    "anyway, or 'none' to prune by magnitude alone"
)


@dataclass
class Calibration:
    kind: str
    description: str
    images: int = 0  # distinct ones
    batches: list[Callable[[], Batch]] = field(default_factory=list)
    checks: list[Callable[[], Batch]] = field(default_factory=list)  # for measuring the change
    checks_description: str = ""
    warnings: list[str] = field(default_factory=list)
    # A folder's images, each once and as it would be evaluated.
    originals: list[Callable[[], Tensor]] = field(default_factory=list)


def open_calibration(
    source: Any,
    signature: Signature,
    preprocessing: Preprocessing | None,
    seed: int,
    cleanup: ExitStack,
) -> Calibration:
    if isinstance(source, str) and source == "none":
        return no_calibration(signature)
    if not signature.takes_pictures and (source is None or isinstance(source, str | os.PathLike)):
        raise InputError(
            "pictures cannot calibrate a model of sequences or volumes: pass tensors from Python "
            "as calibration, or 'none' to prune by magnitude alone"
        )
    if source is None or (isinstance(source, str) and source == "builtin"):
        return _builtin(signature, preprocessing, seed, chosen=source is not None)
    if isinstance(source, str | os.PathLike):
        folder = ImageFolder(source, "calibration")
        return _from_folder(folder, signature, require_known(preprocessing, folder), seed)
    return _from_batches(signature.read(source, "calibration"), preprocessing, cleanup)


def no_calibration(signature: Signature) -> Calibration:
    return Calibration(
        "none",
        "none",
        checks=[lambda: signature.example],
        checks_description="example input" + "s" * (len(signature.example) > 1),
    )


def require_known(preprocessing: Preprocessing | None, folder: ImageFolder) -> Preprocessing:
    if preprocessing is None:
        raise InputError(
            f"the images in {folder.root} need a model with 1 or 3 input channels; "
            "pass tensors from Python instead"
        )
    if not preprocessing.known:
        raise InputError(
            f"the model's preprocessing is unknown, so the images in {folder.root} cannot be "
            "prepared; give --mean and --std (0 and 1 for pixels from 0 to 1), or pass tensors"
        )
    return preprocessing


def _builtin(
    signature: Signature, preprocessing: Preprocessing | None, seed: int, chosen: bool
) -> Calibration:
    shape = tuple(signature.example.image.shape)
    misfit = ""
    if preprocessing is None or preprocessing.channels != 3:
        channels = shape[-3] if len(shape) > 2 else 0
        misfit = f"it takes {channels} input channel{'s' * (channels != 1)}, not RGB"
    elif not preprocessing.known:
        misfit = "its preprocessing is unknown (--mean and --std state it)"
    complaint = f"The built-in photographs do not suit this model: {misfit}."
    if misfit and not chosen:
        raise InputError(f"{complaint} {_HOW_TO_GO_ON}.")
    if len(shape) not in (3, 4):
        raise InputError(f"the built-in photographs cannot fill an input of shape {shape}")
    views = preprocessing or Preprocessing(3, shape[-2], shape[-1], (0.0,), (1.0,), known=False)
    pictures = Photographs()

    def view(index: int) -> Tensor:
        rng = random.Random(f"{seed} {index}")
        pixels = views.random_view(collage(pictures.pick, rng), rng, least_area=0.7)
        return pixels[torch.arange(shape[-3]) % len(pixels)]

    return Calibration(
        "builtin",
        f"collages of {len(pictures)} built-in photographs from scikit-image",
        len(pictures),
        _batches_of(view, range(_MOST_IMAGES), signature),
        _batches_of(view, range(-_MOST_HELD_OUT, 0), signature),
        "further collages of the built-in photographs",
        [f"{complaint} Expect a loss of accuracy."] if misfit else [],
    )


def _from_folder(
    folder: ImageFolder, signature: Signature, preprocessing: Preprocessing, seed: int
) -> Calibration:
    paths: list[Path] = []
    for path in random.Random(seed).sample(folder.paths, len(folder.paths)):
        if len(paths) < _MOST_IMAGES and folder.read(path):
            paths.append(path)
    held_out = min(len(paths) // 16, _MOST_HELD_OUT)
    fitted = paths[: len(paths) - held_out]

    def pick(rng: random.Random) -> Image.Image:
        return read_picture(rng.choice(fitted))

    def centred(path: Path) -> Tensor:
        return preprocessing.centre(read_picture(path))

    def view(index: int) -> Tensor:
        """Each picture as it would be evaluated, and after them random crops and collages."""
        if index < len(fitted):
            return centred(paths[index])
        rng = random.Random(f"{seed} {index}")
        if index % 3:
            return preprocessing.random_view(collage(pick, rng), rng, least_area=0.7)
        return preprocessing.random_view(pick(rng), rng, least_area=0.3)

    uncropped = _batches_of(view, range(len(fitted)), signature)
    checked = range(-held_out, 0) if held_out else range(len(paths))
    return Calibration(
        "folder",
        f"{len(paths)} images in {folder.root}",
        len(paths),
        _batches_of(view, range(_MOST_IMAGES), signature),
        _batches_of(view, checked, signature),
        "held-out calibration images" if held_out else "calibration images",
        folder.warnings() + variety_warnings(uncropped, len(fitted), preprocessing),
        [partial(centred, path) for path in paths],
    )


def _batches_of(
    view: Callable[[int], Tensor], indices: range, signature: Signature
) -> list[Callable[[], Batch]]:
    size = signature.batch_size

    def maker(start: int) -> Callable[[], Batch]:
        # The last batch is filled up, in case the model takes only one batch size.
        chosen = [indices[(start + offset) % len(indices)] for offset in range(size)]
        return lambda: signature.with_images(torch.stack([view(index) for index in chosen]))

    return [maker(start) for start in range(0, len(indices), size)]


def _from_batches(
    source: Iterator[Batch], preprocessing: Preprocessing | None, cleanup: ExitStack
) -> Calibration:
    def checked(batch: Batch) -> Batch:
        if not all(tensor.isfinite().all() for tensor in batch.tensors):
            raise InputError("the calibration data holds NaN or infinite values")
        return replace(batch, labels=None)

    batches, sizes = spool(map(checked, source), cleanup, _MOST_IMAGES, _SPOOL_BYTES)
    if not batches:
        raise InputError("the calibration data is empty")
    enough = max(_MOST_HELD_OUT // sizes[0], 1)
    held_out = min(len(batches) // 16, enough)
    return Calibration(
        "data",
        f"{sum(sizes)} of the caller's inputs",
        sum(sizes),
        batches[: len(batches) - held_out],
        batches[-held_out:] if held_out else batches[:enough],
        "held-out calibration inputs" if held_out else "calibration inputs",
        variety_warnings(batches, sum(sizes), preprocessing),
    )
