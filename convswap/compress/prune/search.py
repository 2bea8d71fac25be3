"""The fastest model within a given loss: bisect on the amount, then confirm on unseen images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from convswap.compress.analysis.comparison import Comparison
from convswap.compress.analysis.evaluation import EvaluationData, UserMeasure
from convswap.compress.analysis.layers import find_layers, sparsity
from convswap.compress.analysis.summary import Accuracy, Score, Search, SearchPoint
from convswap.compress.prune.pruner import Pruner
from convswap.frontend.module.wrapper import plain_copy
from convswap.support.errors import InputError

_AMOUNTS = [step / 20 for step in range(1, 20)]
_SEARCH_HALF, _CONFIRMATION_HALF = 0, 1


@dataclass
class TriedAmount:
    amount: float
    drop: float
    seconds: float
    model: nn.Module | None  # not held if it lost too much
    score: Score | None = None


class Searcher:
    """Judges by the user's measure if there is one, else by the evaluation data."""

    def __init__(
        self,
        original: nn.Module,
        max_drop: float,
        data: EvaluationData | None,
        measure: UserMeasure | None,
        latency: Callable[[nn.Module], float],
    ) -> None:
        self._original, self._max_drop, self._latency = original, max_drop, latency
        self._measure, self._data = measure, None if measure else data
        self._metric = "score"
        self.warnings: list[str] = []
        if self._data and not self._data.classes:
            raise InputError(
                "the model's output is not class scores, so max_drop needs your own "
                "evaluate(model) -> float"
            )
        if self._data and not self._data.divisible:
            raise InputError("max_drop needs more evaluation images, to hold some back")

    def run(self, pruner: Pruner) -> tuple[TriedAmount, Search]:
        start = sparsity(find_layers(self._original, ()))
        unpruned = TriedAmount(start, 0.0, self._time(self._original), self._original)
        unpruned.score = self._measure.score(None) if self._measure else None
        tried = [unpruned]
        amounts = [amount for amount in _AMOUNTS if start < amount < pruner.most()]
        while amounts:
            middle = len(amounts) // 2
            tried.append(self._try(pruner, amounts[middle]))
            amounts = amounts[middle + 1 :] if tried[-1].model else amounts[:middle]
        chosen, confirmation = self._confirm(tried)
        if chosen is unpruned:
            self.warnings.append(
                f"No pruned model was both faster and within a drop of {self._max_drop:g}, "
                "so the weights are unchanged."
            )
        points = tuple(
            SearchPoint(
                one.amount,
                one.drop,
                one.seconds,
                unpruned.seconds / one.seconds,
                within_limit=one.model is not None,
                chosen=one is chosen,
            )
            for one in sorted(tried, key=lambda one: one.amount)
        )
        confirmed = None if confirmation is None else True
        return chosen, Search(self._max_drop, self._metric, points, confirmation, confirmed)

    def _try(self, pruner: Pruner, amount: float) -> TriedAmount:
        model = pruner.prune(amount)
        score = self._measure.score(model) if self._measure else None
        drop = score.drop if score else self._drop(self._accuracy(model, _SEARCH_HALF))
        return TriedAmount(
            amount, drop, self._time(model), model if self._allows(drop) else None, score
        )

    def _confirm(self, tried: list[TriedAmount]) -> tuple[TriedAmount, Accuracy | None]:
        """The fastest candidate that passes on the other half too, or else the unpruned one."""
        for candidate in sorted(tried, key=lambda one: one.seconds):
            if candidate.model is None:
                continue
            if self._data is None:
                return candidate, None
            accuracy = self._accuracy(candidate.model, _CONFIRMATION_HALF)
            if candidate.model is self._original or self._allows(self._drop(accuracy)):
                return candidate, accuracy
            self.warnings.append(
                f"Pruning {candidate.amount:.0%} passed the search but lost "
                f"{self._drop(accuracy):.1f} points on the held-back images, so it was rejected."
            )
        raise AssertionError("the unpruned model is always a candidate")

    def _accuracy(self, model: nn.Module, half: int) -> Accuracy:
        assert self._data is not None
        comparison = Comparison(self._original, model).add(self._data.batches(half))
        if not comparison.images:
            raise InputError("max_drop needs more readable evaluation images, to hold some back")
        return comparison.accuracy(f"the held-back half of {self._data.description}")

    def _drop(self, accuracy: Accuracy) -> float:
        """Without labels, every changed prediction counts as lost."""
        self._metric = "top-1" if accuracy.top1 else "agreement"
        return accuracy.top1.drop if accuracy.top1 else 100 * (1 - (accuracy.agreement or 0))

    def _allows(self, drop: float) -> bool:
        return drop <= self._max_drop + 1e-9

    def _time(self, model: nn.Module) -> float:
        return float(self._latency(plain_copy(model)))
