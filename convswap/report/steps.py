"""The lossy steps between the original and the returned model, each with its gain and cost."""

from __future__ import annotations

from dataclasses import dataclass

from convswap.compress.analysis.summary import Accuracy, OutputChange, PruningSummary

PRUNING, QUANTISATION, FFT = "pruning", "quantisation", "fft"
_USERS_OWN_CALIBRATION = ("folder", "data")


@dataclass(frozen=True)
class LossyStep:
    """`change` and `accuracy` compare the model after this step with the original."""

    kind: str  # one of the three names above
    description: str  # what it did, to follow the word "with"
    gain: float | None = None  # in speed, over the optimised model without this step
    change: OutputChange | None = None
    accuracy: Accuracy | None = None

    @classmethod
    def assessed(
        cls,
        kind: str,
        description: str,
        calibration: str,
        change: OutputChange | None,
        accuracy: Accuracy | None,
    ) -> LossyStep:
        """Keeps `change` only if it was measured on the user's own data.

        A model is torn between classes on collages and noise, where any change flips predictions.
        """
        telling = calibration in _USERS_OWN_CALIBRATION or bool(accuracy and accuracy.images)
        return cls(kind, description, None, change if telling else None, accuracy)


@dataclass(frozen=True)
class Alternative:
    """A mode that was tried. One that came to nothing has no time."""

    precision: str
    description: str
    seconds: float | None
    gain: float | None  # in speed, over the exact model
    change: OutputChange | None = None
    accuracy: Accuracy | None = None
    chosen: bool = False


def pruning_steps(summary: PruningSummary | None) -> list[LossyStep]:
    """One step, or none if no weight was changed."""
    if summary is None or summary.method == "none" or not (summary.amount or summary.pattern):
        return []
    if summary.search and summary.search.points and summary.search.points[0].chosen:
        return []
    return [pruning_step(summary)]


def pruning_step(summary: PruningSummary) -> LossyStep:
    pattern = f", in the pattern {summary.pattern}" if summary.pattern else ""
    description = f"{summary.sparsity:.1%} of {summary.kinds} weights zero{pattern}"
    return LossyStep.assessed(
        PRUNING, description, summary.calibration, summary.change, summary.accuracy
    )
