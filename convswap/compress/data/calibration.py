"""The inputs that pruning learns from, each batch made or read only when it is needed."""

import os
import random
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor

from convswap.compress.data.batches import Batch, Signature, takes_pictures
from convswap.compress.data.pictures import ImageFolder, Photographs, collage, read_picture
from convswap.compress.data.preprocessing import Preprocessing
from convswap.compress.data.sampling import LazyBatch, Sample, sample
from convswap.support.errors import InputError
from convswap.support.text import counted, option

T = TypeVar("T")
MOST_IMAGES = 1024
_MOST_HELD_OUT = 16


@dataclass
class Calibration:
    kind: str
    source: str  # in words
    images: int = 0  # distinct ones
    batches: list[LazyBatch] = field(default_factory=list)
    checks: list[LazyBatch] = field(default_factory=list)  # for measuring the change
    checks_description: str = ""
    warnings: list[str] = field(default_factory=list)
    # A folder's images, each once and as it would be evaluated.
    originals: list[Callable[[], Tensor]] = field(default_factory=list)
    fingerprints: set[bytes] = field(default_factory=set)  # of the user's inputs in `batches`
    # The user's inputs that have been read so far, by a key for each batch or picture.
    read: dict[object, int] = field(default_factory=dict)

    @property
    def description(self) -> str:
        """Complete only after the steps have read what they need."""
        count = sum(self.read.values())
        return f"{count} of {self.source}" if self.kind in ("folder", "data") else self.source


def open_calibration(
    source: Any,
    signature: Signature,
    preprocessing: Preprocessing | None,
    seed: int,
    cleanup: ExitStack,
    evaluated: Container[bytes] = (),
) -> Calibration:
    """Inputs whose fingerprints are `evaluated` are left out, up to half of them all."""
    if not isinstance(source, str | os.PathLike | None):
        drawn = sample(source, signature, MOST_IMAGES, cleanup)
        return _from_sample(drawn, preprocessing, evaluated)
    if source == "none":
        return no_calibration(signature)
    if not takes_pictures(signature.example):
        raise InputError(
            "pictures cannot calibrate a model of sequences or volumes: pass tensors from Python "
            "as calibration, or 'none' to prune by magnitude alone"
        )
    signature.note_borrowed()
    if source is None or source == "builtin":
        return _builtin(signature, preprocessing, seed, chosen=source is not None)
    folder = ImageFolder(source, "calibration")
    return _from_folder(folder, signature, require_known(preprocessing, folder), seed, evaluated)


def _unshared(
    items: list[T], fingerprints: Sequence[Sequence[bytes]], evaluated: Container[bytes]
) -> tuple[list[T], list[str]]:
    """Without those that are also evaluation inputs, as far as half go. Also a warning of that."""
    shared = [i for i, own in enumerate(fingerprints) if any(each in evaluated for each in own)]
    dropped = set(shared[len(shared) - min(len(shared), len(items) // 2) :])
    count = sum(len(fingerprints[i]) for i in dropped)
    warning = f"{count} inputs were left out of calibration, since they are evaluation data too."
    return [item for i, item in enumerate(items) if i not in dropped], [warning] * bool(count)


def no_calibration(signature: Signature) -> Calibration:
    return Calibration(
        "none",
        "none",
        checks=[LazyBatch(lambda: signature.example, len(signature.example))],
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
            f"prepared; give {option('mean')} and {option('std')} (0 and 1 for pixels from 0 to "
            "1), or pass tensors"
        )
    return preprocessing


def _builtin(
    signature: Signature, preprocessing: Preprocessing | None, seed: int, chosen: bool
) -> Calibration:
    shape = tuple(signature.example.image.shape)
    misfit = ""
    if preprocessing is None or preprocessing.channels != 3:
        channels = shape[-3] if len(shape) > 2 else 0
        misfit = f"it takes {counted(channels, 'input channel')}, not RGB"
    elif not preprocessing.known:
        misfit = f"its preprocessing is unknown ({option('mean')} and {option('std')} state it)"
    complaint = f"The built-in photographs do not suit this model: {misfit}."
    if misfit and not chosen:
        raise InputError(
            f"{complaint} Give calibration data ({option('calibration')}), or choose 'builtin' "
            "to use the photographs anyway, or 'none' to prune by magnitude alone."
        )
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
        _batches_of(view, range(MOST_IMAGES), signature),
        _batches_of(view, range(-_MOST_HELD_OUT, 0), signature),
        "further collages of the built-in photographs",
        [f"{complaint} Expect a loss of accuracy."] if misfit else [],
    )


def _from_folder(
    folder: ImageFolder,
    signature: Signature,
    preprocessing: Preprocessing,
    seed: int,
    evaluated: Container[bytes],
) -> Calibration:
    prints: dict[Path, list[bytes]] = {}
    for path in random.Random(seed).sample(folder.paths, len(folder.paths)):
        if len(prints) < MOST_IMAGES and (picture := folder.read(path)):
            whole = [preprocessing.centre(picture)[None]] if evaluated else []
            prints[path] = [Batch((each,)).fingerprints()[0] for each in whole]
    paths, overlap = _unshared(list(prints), list(prints.values()), evaluated)
    held_out = min(len(paths) // 16, _MOST_HELD_OUT)
    fitted, read = paths[: len(paths) - held_out], dict[object, int]()

    def picture_at(path: Path) -> Image.Image:
        read[path] = 1
        return read_picture(path)

    def pick(rng: random.Random) -> Image.Image:
        return picture_at(rng.choice(fitted))

    def centred(path: Path) -> Tensor:
        return preprocessing.centre(picture_at(path))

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
    warnings = folder.warnings() + overlap + variety_warnings(uncropped, len(fitted), preprocessing)
    read.clear()
    return Calibration(
        "folder",
        f"{len(folder.paths) - len(folder.unreadable)} images in {folder.root}",
        len(paths),
        _batches_of(view, range(MOST_IMAGES), signature),
        _batches_of(view, checked, signature),
        "held-out calibration images" if held_out else "calibration images",
        warnings,
        [partial(centred, path) for path in paths],
        fingerprints={each for path in fitted for each in prints[path]},
        read=read,
    )


def _batches_of(
    view: Callable[[int], Tensor], indices: range, signature: Signature
) -> list[LazyBatch]:
    size = signature.batch_size

    def load(start: int) -> Batch:
        # The last batch is filled up, in case the model takes only one batch size.
        chosen = [indices[(start + offset) % len(indices)] for offset in range(size)]
        return signature.with_images(torch.stack([view(index) for index in chosen]))

    return [LazyBatch(partial(load, start), size) for start in range(0, len(indices), size)]


def _from_sample(
    drawn: Sample, preprocessing: Preprocessing | None, evaluated: Container[bytes]
) -> Calibration:
    if not drawn.batches:
        raise InputError("the calibration data is empty")
    stored, warnings = _unshared(drawn.batches, [b.fingerprints for b in drawn.batches], evaluated)
    images, read = sum(each.images for each in stored), dict[object, int]()
    warnings += variety_warnings(stored, images, preprocessing)
    if not drawn.complete:
        warnings.append(f"The calibration data was read only as far as {drawn.total} inputs.")

    def load(number: int) -> Batch:
        read[number] = stored[number].images
        return stored[number]()

    batches = [LazyBatch(partial(load, number), each.images) for number, each in enumerate(stored)]
    enough = max(_MOST_HELD_OUT // stored[0].images, 1)
    fitted = len(batches) - (held_out := min(len(batches) // 16, enough))
    return Calibration(
        "data",
        f"the caller's {counted(drawn.total, 'input')}",
        images,
        batches[:fitted],
        batches[fitted:] or batches[:enough],
        "held-out calibration inputs" if held_out else "calibration inputs",
        warnings,
        fingerprints={each for batch in stored[:fitted] for each in batch.fingerprints},
        read=read,
    )


_SAMPLED_BATCHES = 8
# A photograph's deviation is about a fifth of the way from black to white.
_LEAST_CONTRAST = 0.025
_LEAST_RELATIVE_DEVIATION = 0.05
_FLATTERED = "Expect a loss of accuracy that the change measured on this data does not show."
_CONSEQUENCE = f"{_FLATTERED} Check how the images are stored and scaled."


def variety_warnings(
    batches: Sequence[LazyBatch], count: int, preprocessing: Preprocessing | None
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
