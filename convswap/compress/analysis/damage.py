"""Saying plainly when pruning has damaged the model."""

from __future__ import annotations

from convswap.compress.analysis.summary import Accuracy, OutputChange

_DROP = 5.0  # points of top-1
_SHARE_OF_SCORE = 0.05
_AGREEMENT = 0.85
_RELATIVE_ERROR = 0.5
_ADVICE = "Prune less, or calibrate on more images like the real ones."


def damage_warnings(change: OutputChange, accuracy: Accuracy | None) -> list[str]:
    """Judged on the best evidence there is."""
    if accuracy and (score := accuracy.score):
        damaged = score.drop > _SHARE_OF_SCORE * abs(score.before)
        finding = f"has damaged the model: its score fell from {score.before:g} to {score.after:g}"
    elif accuracy and (top1 := accuracy.top1):
        damaged = top1.drop > _DROP
        finding = f"has damaged the model: top-1 fell from {top1.before:.1f}% to {top1.after:.1f}%"
    elif accuracy and accuracy.agreement is not None:
        damaged = accuracy.agreement < _AGREEMENT
        finding = f"has damaged the model: {1 - accuracy.agreement:.0%} of its predictions changed"
    else:
        error = change.relative_error or 0.0
        damaged = error > _RELATIVE_ERROR
        finding = (
            f"has probably damaged the model: on {change.data}, its outputs changed by "
            f"{error:.0%} of their spread"
        )
    return [f"Pruning {finding}. {_ADVICE}"] if damaged else []
