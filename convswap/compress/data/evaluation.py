"""The user's evaluation data, and their own measure of a model."""

import itertools
import math
import os
import random
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from convswap.compress.calibration.outputs import class_scores
from convswap.compress.data.batches import Batch, Signature
from convswap.compress.data.calibration import require_known
from convswap.compress.data.classes import label_images, read_classes
from convswap.compress.data.pictures import ImageFolder
from convswap.compress.data.preprocessing import Preprocessing
from convswap.compress.data.sampling import spool_folder, store
from convswap.frontend.module.wrapper import plain_copy
from convswap.report.steps import Score
from convswap.support.errors import InputError
from convswap.support.progress import Progress

_MOST_SPOOLED_IMAGES = 50_000
_MOST_SPOOLED_BYTES = 4 << 30
_MOST_HELD_BYTES = 1 << 29  # of decoded batches
_MOST_PREVIEWED = 512
# `max_drop` steers by one part of the data, confirms on another, and reports on the last.
SEARCH_PART, CONFIRMATION_PART, REPORT_PART = PARTS = range(3)


class EvaluationData:
    """Checked when it is opened, so that a mistake shows before the slow work."""

    def __init__(
        self,
        source: Any,
        classes: Any,
        model: nn.Module,
        signature: Signature,
        preprocessing: Preprocessing | None,
        progress: Progress,
    ) -> None:
        self._progress, self._any_batch = progress, signature.any_batch
        self.excluded: Container[bytes] = ()  # the fingerprints of inputs that calibration has used
        self._left_out: dict[int, int] = {}  # by batch
        self._warnings: list[str] = []
        self._folder: ImageFolder | None = None
        self._loaders: list[Callable[[], Batch | None]] = []
        self._stream: Iterator[Batch] | None = None
        self.repeatable = False
        self._held: dict[int, Batch] = {}
        self._held_bytes = 0
        if isinstance(source, str | os.PathLike):
            self._folder = ImageFolder(source, "evaluation")
            self.description = str(self._folder.root)
            self.classes = _class_count(model, signature.example)
            self._open_folder(self._folder, classes, signature, preprocessing)
            return
        if classes is not None:
            raise InputError("classes name the subfolders of eval_data, which is not a folder")
        self.description = "the caller's evaluation data"
        stream = signature.read(source, "eval_data")
        first = next(stream, None)
        if first is None:
            raise InputError("the evaluation data is empty")
        self.classes = _class_count(model, first)
        if self.classes:
            class_labels(first, self.classes)
        self._stream = itertools.chain([first], stream)

    def _open_folder(
        self,
        folder: ImageFolder,
        classes: Any,
        signature: Signature,
        preprocessing: Preprocessing | None,
    ) -> None:
        prepare, size = require_known(preprocessing, folder).centre, signature.batch_size
        labels: dict[Any, int] = {}
        if self.classes:
            names = None if classes is None else read_classes(classes)
            labels, self._warnings = label_images(folder, self.classes, names)
        elif classes is not None:
            raise InputError("classes are given, but the model's output is not class scores")
        # Shuffled, so that either half has every kind of image.
        paths = random.Random(0).sample(folder.paths, len(folder.paths))

        def load(start: int) -> Batch | None:
            pictures = {path: folder.read(path) for path in paths[start : start + size]}
            read = {path: prepare(picture) for path, picture in pictures.items() if picture}
            if not read:
                return None
            known = torch.tensor([labels.get(path, NO_LABEL) for path in read])
            return signature.with_images(torch.stack(list(read.values())), known)

        self._loaders = [partial(load, start) for start in range(0, len(paths), size)]

    def make_repeatable(self, cleanup: ExitStack) -> None:
        """Allow `batches` to be called often, and for parts. A stream goes to temporary files."""
        self.repeatable = True
        if self._stream is None:
            return
        folder, images, size = spool_folder(cleanup), 0, 0
        for number, batch in enumerate(self._stream):
            if images >= _MOST_SPOOLED_IMAGES or size >= _MOST_SPOOLED_BYTES:
                self._warnings.append(f"Only the first {images} evaluation inputs were used.")
                break
            self._loaders.append(store(batch, folder / f"{number}.pt"))
            images += len(batch)
            size += batch.nbytes
        self._stream = None

    def preview(self) -> set[bytes]:
        """The fingerprints of its first inputs."""
        ahead: Iterator[Batch | None] = map(self._load, range(len(self._loaders)))
        if self._stream is not None:
            ahead, self._stream = itertools.tee(self._stream)
        found, size = set[bytes](), 0
        for batch in filter(None, ahead):
            found.update(batch.fingerprints())
            size += batch.image.nbytes
            if len(found) >= _MOST_PREVIEWED or size >= _MOST_HELD_BYTES:
                break
        return found

    @cached_property
    def _usable(self) -> list[int]:
        """The batches that calibration has left something of."""
        numbers = range(len(self._loaders))
        return [n for n in numbers if not self.excluded or self._unseen(n, self._load(n))]

    @property
    def divisible(self) -> bool:
        return len(self._usable) >= len(PARTS)

    def batches(self) -> Iterator[Batch]:
        return (batch for _, batch in self.numbered_batches())

    def numbered_batches(self, part: int | None = None) -> Iterator[tuple[int, Batch]]:
        if self._stream is not None:
            unseen = ((n, self._unseen(n, batch)) for n, batch in enumerate(self._stream))
            yield from ((number, batch) for number, batch in unseen if batch)
            return
        numbers = range(len(self._loaders)) if part is None else self._usable[part :: len(PARTS)]
        for done, number in enumerate(numbers, 1):
            if batch := self._unseen(number, self._load(number)):
                yield number, batch
            self._progress("Evaluating", done, len(numbers))

    def _unseen(self, number: int, batch: Batch | None) -> Batch | None:
        """Without the inputs that calibration has used, on which any loss would look smaller."""
        if batch is None or not self.excluded:
            return batch
        fingerprints = batch.fingerprints()
        rows = [row for row, each in enumerate(fingerprints) if each not in self.excluded]
        if len(rows) == len(fingerprints):
            return batch
        rows = rows if self._any_batch and batch.rows_are_images else []
        self._left_out[number] = len(batch) - len(rows)
        return batch.rows(rows) if rows else None

    def _load(self, number: int) -> Batch | None:
        if number in self._held:
            return self._held[number]
        batch = self._loaders[number]()
        if batch is not None and self.repeatable and self._held_bytes < _MOST_HELD_BYTES:
            self._held[number] = batch
            self._held_bytes += batch.nbytes
        return batch

    def warnings(self) -> list[str]:
        found = self._warnings + (self._folder.warnings() if self._folder else [])
        if count := sum(self._left_out.values()):
            found.append(
                f"{count} inputs were left out of evaluation, since calibration used them."
            )
        return found


def _class_count(model: nn.Module, batch: Batch) -> int | None:
    scores = class_scores(batch.matching(model).call(model), len(batch))
    return None if scores is None else scores.shape[1]


class UserMeasure:
    """`evaluate(model) -> float`, higher being better. It gets a copy, which it may change."""

    def __init__(self, evaluate: Callable[[nn.Module], float], original: nn.Module) -> None:
        self._evaluate = evaluate
        self.before = self._measure(plain_copy(original))

    def score(self, changed: nn.Module, *, copied: bool = False) -> Score:
        """A model that is already `copied` is passed as it is."""
        after = self._measure(changed if copied else plain_copy(changed))
        return Score(self.before, after, self.before - after)

    def _measure(self, model: nn.Module) -> float:
        result = self._evaluate(model)
        try:
            if math.isfinite(result):
                return float(result)
        except (TypeError, ValueError, RuntimeError):
            pass
        raise InputError(f"evaluate(model) must return one finite number, but gave {result!r}")


NO_LABEL = -1


def class_labels(batch: Batch, classes: int) -> Tensor | None:
    """The batch's labels as class indices. One-hot rows count as their class."""
    if batch.labels is None:
        return None
    try:
        labels = torch.as_tensor(batch.labels).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"evaluation labels must be class indices: {error}") from error
    labels = labels.argmax(1) if labels.shape == (len(batch), classes) else labels.flatten()
    if len(labels) != len(batch) or (labels != labels.long()).any():
        raise InputError("evaluation labels must be one class index for each image")
    if labels.min() < NO_LABEL or labels.max() >= classes:
        raise InputError(f"evaluation labels must be from 0 to {classes - 1}: {labels.tolist()}")
    return labels.long()
