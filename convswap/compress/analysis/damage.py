"""Saying plainly when a lossy step has damaged the model."""

from __future__ import annotations

from convswap.compress.analysis.summary import Accuracy, OutputChange

_DROP = 5.0  # points of top-1
_SHARE_OF_SCORE = 0.05
_AGREEMENT = 0.85
_RELATIVE_ERROR = 0.5


def damage_warnings(
    change: OutputChange, accuracy: Accuracy | None, cause: str, remedy: str
) -> list[str]:
    """Judged on the best evidence there is. `cause` begins the sentence, as "Pruning" does."""
    if accuracy and (score := accuracy.score):
        damaged = score.drop > _SHARE_OF_SCORE * abs(score.before)
        evidence = f"has damaged the model: its score fell from {score.before:g} to {score.after:g}"
    elif accuracy and (top1 := accuracy.top1):
        damaged = top1.drop > _DROP
        evidence = f"has damaged the model: top-1 fell from {top1.before:.1f}% to {top1.after:.1f}%"
    elif accuracy and accuracy.agreement is not None:
        damaged = accuracy.agreement < _AGREEMENT
        evidence = f"has damaged the model: {1 - accuracy.agreement:.0%} of its predictions changed"
    else:
        error = change.relative_error or 0.0
        damaged = error > _RELATIVE_ERROR
        evidence = (
            f"has probably damaged the model: on {change.data}, its outputs changed by "
            f"{error:.0%} of their spread"
        )
    return [f"{cause} {evidence}. {remedy}"] if damaged else []
