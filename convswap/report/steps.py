"""The lossy steps as plain data: what each did, what it gained and what it cost."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PrunedLayer:
    name: str
    weights: int
    sparsity: float
    note: str = ""  # why the layer was left alone, if it was


@dataclass(frozen=True)
class OutputChange:
    """The new outputs against the original's. None where the outputs allow no figure."""

    data: str  # in words, such as "16 held-out calibration inputs"
    images: int
    relative_error: float | None  # root mean square, over the spread of the original's outputs
    agreement: float | None  # share of top-1 predictions that stay the same, from 0 to 1
    kl_divergence: float | None  # of the new predictions from the original's, in nats


@dataclass(frozen=True)
class Score:
    """One measure before and after a lossy step. Accuracies are in per cent, drops in points."""

    before: float
    after: float
    drop: float
    drop_interval: tuple[float, float] | None = None  # paired, 95%


@dataclass(frozen=True)
class Accuracy:
    """A measurement on the user's evaluation data, or by the user's own function."""

    data: str
    images: int  # 0 for the user's own function
    top1: Score | None = None  # None without labels
    top5: Score | None = None
    score: Score | None = None  # what `evaluate(model)` returned
    agreement: float | None = None
    kl_divergence: float | None = None
    baseline: Accuracy | None = None  # the same, with the caller's other checkpoint as "before"


@dataclass(frozen=True)
class SearchPoint:
    amount: float
    drop: float
    seconds: float
    speedup: float  # over the unpruned model, timed the same way
    within_limit: bool
    chosen: bool = False
    expected_drop: float | None = None  # from `drop` and the divergence together
    timed: bool = True  # else `seconds` is worked out from its layers' times


@dataclass(frozen=True)
class Search:
    """The speed-accuracy curve that a search explored, by rising amount."""

    max_drop: float
    metric: str  # "top-1", "agreement" (no labels) or "score" (the user's function)
    points: tuple[SearchPoint, ...]
    confirmation: Accuracy | None  # on images that the search did not see
    confirmed: bool | None  # None when nothing could be held back


@dataclass(frozen=True)
class PruningSummary:
    amount: float  # as requested, or as the search chose
    sparsity: float  # share of all the weights of `kinds` that are zero now
    pattern: str | None
    method: str
    calibration: str  # "builtin", "folder", "data" or "none"
    calibration_description: str
    calibration_images: int
    seed: int
    seconds: float
    layers: tuple[PrunedLayer, ...]
    change: OutputChange | None
    accuracy: Accuracy | None = None  # None means that accuracy has not been measured
    search: Search | None = None
    warnings: tuple[str, ...] = ()
    kinds: str = "conv"  # of the layers, in words


@dataclass(frozen=True)
class LayerPrecision:
    name: str  # of a convolution or a linear layer
    precision: str
    note: str = ""  # why it stays in float32, if it does


@dataclass(frozen=True)
class QuantizationSummary:
    calibration: str  # "builtin", "folder" or "data"
    calibration_description: str
    seed: int
    seconds: float  # for calibrating and rounding, without planning or assessment
    layers: tuple[LayerPrecision, ...]
    warnings: tuple[str, ...] = ()
    example_error: float | None = None  # on the caller's example, over the spread of its outputs
    mismatch: str = ""  # how that example is unlike the calibration data, if it is

    def float_layers(self) -> dict[str, list[str]]:
        """Their names, by reason."""
        names: dict[str, list[str]] = {}
        for layer in self.layers:
            if layer.note:
                names.setdefault(layer.note, []).append(layer.name)
        return names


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
