"""Each engine's predictions against the original model's, from the very call that was timed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.benchmarks.cells import Row
from convswap.benchmarks.engines.base import Engine, Run, output_tensors, wait_until_idle
from convswap.compress.analysis.comparison import NO_LABEL
from convswap.compress.analysis.outputs import class_scores
from convswap.compress.job import CompressionJob
from convswap.support.errors import InputError

# Engines take turns seldom, since each one's threads spin for a while after its last call.
_BATCHES_A_TURN = 32


class AccuracyCheck:
    def __init__(self, job: CompressionJob) -> None:
        if job.evaluation is None or not job.evaluation.classes:
            raise InputError("--eval compares predictions, so it needs a classifier")
        self._original, self._data = job.original, job.evaluation

    @torch.no_grad()
    def __call__(self, runs: Mapping[Engine, Run], x: Tensor) -> dict[Engine, Row]:
        """Overwrites `x`, which the runs read. Top-1 is in percent, and needs labels."""
        runs = {engine: run for engine, run in runs.items() if engine.rereads_input}
        predictions: dict[Engine, list[Tensor]] = defaultdict(list)
        divergence: dict[Engine, float] = defaultdict(float)
        originals, all_labels = [], []
        for images, labels in self._turns():
            parts = images.split(len(x))
            before = torch.cat([_scores(self._original(p.clone()), len(p)) for p in parts])
            originals.append(before.argmax(1))
            all_labels.append(labels)
            for engine, run in runs.items():
                wait_until_idle()
                after = torch.cat([_scores_of(run, x, part) for part in parts])
                predictions[engine].append(after.argmax(1))
                divergence[engine] += float(
                    F.kl_div(after, before, reduction="sum", log_target=True)
                )
        original, labels = torch.cat(originals), torch.cat(all_labels)
        rows = {}
        for engine in runs:
            predicted = torch.cat(predictions[engine])
            rows[engine] = {
                "eval_images": len(labels),
                "kl_divergence": max(divergence[engine], 0.0) / len(labels),
                "agreement": float((predicted == original).double().mean()),
                "top1": _top1(predicted, labels),
                "original_top1": _top1(original, labels),
            }
        return rows

    def _turns(self) -> Iterator[tuple[Tensor, Tensor]]:
        batches = self._data.batches()
        while turn := list(islice(batches, _BATCHES_A_TURN)):
            yield torch.cat([b.image for b in turn]), torch.cat([b.labels for b in turn])


def _scores_of(run: Run, x: Tensor, images: Tensor) -> Tensor:
    x[: len(images)] = images
    return _scores(run(), len(x))[: len(images)]


def _scores(output: object, images: int) -> Tensor:
    scores = class_scores(output_tensors(output), images)
    if scores is None:
        raise InputError("--eval needs the class scores to be the model's first output")
    return scores


def _top1(predicted: Tensor, labels: Tensor) -> float | None:
    known = labels != NO_LABEL
    return 100 * float((predicted == labels)[known].double().mean()) if known.any() else None
