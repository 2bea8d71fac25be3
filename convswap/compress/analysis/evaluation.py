"""The user's evaluation data, and their own measure of a model."""

from __future__ import annotations

import itertools
import math
import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from convswap.compress.analysis.comparison import NO_LABEL, class_labels
from convswap.compress.analysis.outputs import class_scores
from convswap.compress.analysis.summary import Score
from convswap.compress.data.batches import Batch, Signature
from convswap.compress.data.calibration import require_known
from convswap.compress.data.class_names import read_classes
from convswap.compress.data.classes import label_images
from convswap.compress.data.folders import ImageFolder
from convswap.compress.data.preprocessing import Preprocessing
from convswap.compress.data.spool import spool
from convswap.frontend.module.wrapper import plain_copy
from convswap.support.errors import InputError
from convswap.support.progress import Progress

_MOST_SPOOLED_IMAGES = 50_000
_MOST_SPOOLED_BYTES = 4 << 30
_MOST_HELD_BYTES = 1 << 29  # of decoded batches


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
        self._progress = progress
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

        def loader(start: int) -> Callable[[], Batch | None]:
            def load() -> Batch | None:
                pictures = {path: folder.read(path) for path in paths[start : start + size]}
                read = {path: prepare(picture) for path, picture in pictures.items() if picture}
                if not read:
                    return None
                known = torch.tensor([labels.get(path, NO_LABEL) for path in read])
                return signature.with_images(torch.stack(list(read.values())), known)

            return load

        self._loaders = [loader(start) for start in range(0, len(paths), size)]

    def make_repeatable(self, cleanup: ExitStack) -> None:
        """Allow `batches` to be called often, and for halves."""
        self.repeatable = True
        if self._stream is not None:
            loaders, sizes = spool(self._stream, cleanup, _MOST_SPOOLED_IMAGES, _MOST_SPOOLED_BYTES)
            if next(self._stream, None) is not None:
                self._warnings.append(f"Only the first {sum(sizes)} evaluation inputs were used.")
            self._loaders, self._stream = list(loaders), None

    @property
    def divisible(self) -> bool:
        return len(self._loaders) > 1

    def batches(self) -> Iterator[Batch]:
        return (batch for _, batch in self.numbered_batches())

    def numbered_batches(self, half: int | None = None) -> Iterator[tuple[int, Batch]]:
        if self._stream is not None:
            yield from enumerate(self._stream)
            return
        numbers = range(len(self._loaders))
        numbers = numbers if half is None else numbers[half::2]
        for done, number in enumerate(numbers, 1):
            if (batch := self._load(number)) is not None:
                yield number, batch
            self._progress("Evaluating", done, len(numbers))

    def _load(self, number: int) -> Batch | None:
        if number in self._held:
            return self._held[number]
        batch = self._loaders[number]()
        if batch is not None and self.repeatable and self._held_bytes < _MOST_HELD_BYTES:
            self._held[number] = batch
            self._held_bytes += sum(tensor.nbytes for tensor in batch.tensors)
        return batch

    def warnings(self) -> list[str]:
        return self._warnings + (self._folder.warnings() if self._folder else [])


def _class_count(model: nn.Module, batch: Batch) -> int | None:
    scores = class_scores(batch.matching(model).call(model), len(batch))
    return None if scores is None else scores.shape[1]


class UserMeasure:
    """`evaluate(model) -> float`, higher being better. It gets a copy, which it may change."""

    def __init__(self, evaluate: Callable[[nn.Module], float], original: nn.Module) -> None:
        self._evaluate = evaluate
        self._before = self._measure(original)

    def score(self, changed: nn.Module | None) -> Score:
        """None stands for the original."""
        after = self._before if changed is None else self._measure(changed)
        return Score(self._before, after, self._before - after)

    def _measure(self, model: nn.Module) -> float:
        result = self._evaluate(plain_copy(model))
        try:
            if math.isfinite(result):
                return float(result)
        except (TypeError, ValueError, RuntimeError):
            pass
        raise InputError(f"evaluate(model) must return one finite number, but gave {result!r}")
