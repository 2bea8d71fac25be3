"""A changed model's outputs against the original's, gathered one batch at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from convswap.compress.calibration.outputs import (
    ENOUGH_IMAGES,
    OutputSpread,
    class_scores,
    comparable,
)
from convswap.compress.data.batches import Batch
from convswap.compress.data.evaluation import NO_LABEL, class_labels
from convswap.report.steps import Accuracy, OutputChange, Score


@dataclass
class PairedCounts:
    """Labelled images by which of the two models got them right."""

    both: int = 0
    lost: int = 0
    gained: int = 0
    neither: int = 0

    def add(self, before: Tensor, after: Tensor) -> None:
        self.both += int((before & after).sum())
        self.lost += int((before & ~after).sum())
        self.gained += int((~before & after).sum())
        self.neither += int((~before & ~after).sum())

    def score(self) -> Score | None:
        count = sum(getattr(self, field.name) for field in fields(self))
        if not count:
            return None
        # Agresti and Min's interval: half an image in each cell keeps it honest for small counts.
        padded, difference = count + 2, self.lost - self.gained
        variance = self.lost + self.gained + 1 - difference**2 / padded
        centre, margin = 100 * difference / padded, 196 * math.sqrt(variance) / padded
        drop = 100 * difference / count
        return Score(
            100 * (self.both + self.lost) / count,
            100 * (self.both + self.gained) / count,
            drop,
            (max(min(centre - margin, drop), -100), min(max(centre + margin, drop), 100)),
        )


class Comparison:
    def __init__(self) -> None:
        self.images = 0
        self._top = {1: PairedCounts(), 5: PairedCounts()}
        self._classified = self._agreeing = 0
        self._divergence, self._swing, self._spread = 0.0, 0.0, OutputSpread()

    def add(self, batch: Batch, before: Any, after: Any) -> None:
        self.images += len(batch)
        old_scores, new_scores = (class_scores(out, len(batch)) for out in (before, after))
        if old_scores is not None and new_scores is not None:
            self._add_predictions(old_scores, new_scores, batch)
        self._spread.add(len(batch), comparable(before), comparable(after))

    def widen(self, originals: Iterator[tuple[Batch, Any]]) -> None:
        """Learn the outputs' spread from further inputs, where too few have been compared."""
        images = self.images
        while images < ENOUGH_IMAGES and (further := next(originals, None)) is not None:
            self._spread.add(len(further[0]), comparable(further[1]))
            images += len(further[0])

    def _add_predictions(self, before: Tensor, after: Tensor, batch: Batch) -> None:
        self._classified += len(before)
        self._agreeing += int((before.argmax(1) == after.argmax(1)).sum())
        terms = before.exp() * (before - after)
        self._divergence += float(terms.where(before > -math.inf, 0).sum())
        winners = before.argmax(1, keepdim=True)
        self._swing += float((_lead(before, winners) - _lead(after, winners)).abs().sum())
        labels = class_labels(batch, before.shape[1])
        if labels is not None:
            known = labels != NO_LABEL
            for k in (k for k in self._top if k == 1 or k < before.shape[1]):
                tops = (scores.topk(k).indices for scores in (before, after))
                self._top[k].add(*((top == labels[:, None]).any(1)[known] for top in tops))

    def change(self, data: str) -> OutputChange:
        relative = self._spread.relative_error()
        return OutputChange(f"{self.images} {data}", self.images, relative, *self._predictions())

    def accuracy(self, data: str) -> Accuracy:
        top1, top5 = (hits.score() for hits in self._top.values())
        return Accuracy(data, self.images, top1, top5, None, *self._predictions())

    def top1(self) -> Score | None:
        return self._top[1].score()

    def swing(self) -> float:
        """A smooth estimate of the share of predictions that change, to which every image adds."""
        return self._swing / max(self._classified, 1)

    def _predictions(self) -> tuple[float | None, float | None]:
        if not self._classified:
            return None, None
        divergence = _finite(max(self._divergence, 0) / self._classified)
        return self._agreeing / self._classified, divergence


def _lead(scores: Tensor, classes: Tensor) -> Tensor:
    """The probability of each image's given class, against its strongest rival alone."""
    rivals = scores.scatter(1, classes, -math.inf).amax(1, keepdim=True)
    return (scores.gather(1, classes) - rivals).sigmoid()


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
