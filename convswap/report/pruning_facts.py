"""What pruning did and cost, in words and cells."""

from __future__ import annotations

from convswap.compress.analysis.summary import Accuracy, PruningSummary, Score, Search
from convswap.report.text import Fact, counted, milliseconds

SEARCH_HEADER = ("pruned", "drop", "ms", "speedup", "")


def pruning_facts(summary: PruningSummary) -> list[Fact]:
    warnings = [Fact("Warning", warning, alarming=True) for warning in summary.warnings]
    if summary.accuracy is not None and not (summary.amount or summary.pattern or summary.search):
        return [Fact("Accuracy", f"with no pruning, {_accuracy(summary.accuracy)}"), *warnings]
    pattern = f", pattern {summary.pattern}" if summary.pattern else ""
    facts = [
        Fact(
            "Pruning",
            f"{summary.sparsity:.1%} of conv weights are zero{pattern}; "
            f"{summary.method}, {summary.seconds:.0f} s",
        ),
        Fact("Calibration", summary.calibration_description),
    ]
    if (change := summary.change) is not None:
        parts = _closeness(change.agreement, change.kl_divergence)
        if change.relative_error is not None:
            parts.insert(0, f"outputs move by {change.relative_error:.1%} (root mean square)")
        if parts:
            facts.append(Fact("Change", f"on {change.data}: {', '.join(parts)}"))
    if summary.accuracy is None:
        facts.append(Fact("Accuracy", "has not been measured; --eval DIR or eval_data measures it"))
    else:
        facts.append(Fact("Accuracy", _accuracy(summary.accuracy)))
    if summary.search is not None:
        facts.append(_search(summary.search))
    return facts + warnings


def search_rows(search: Search) -> list[tuple[str, ...]]:
    return [
        (
            f"{point.amount:.1%}",
            f"{point.drop:.2f}",
            milliseconds(point.seconds),
            f"{point.speedup:.2f}x",
            "chosen" if point.chosen else "" if point.within_limit else "over the limit",
        )
        for point in search.points
    ]


def _closeness(agreement: float | None, divergence: float | None) -> list[str]:
    parts = [] if agreement is None else [f"{agreement:.1%} of predictions stay the same"]
    return parts if divergence is None else [*parts, f"KL divergence {divergence:.3g}"]


def _accuracy(accuracy: Accuracy) -> str:
    scores = (("top-1", accuracy.top1), ("top-5", accuracy.top5))
    parts = [_score(name, score, "{:.1f}") for name, score in scores if score is not None]
    if accuracy.score is not None:
        parts.append(_score("score", accuracy.score, "{:.4g}"))
    if not parts:
        parts.append("no labels, so top-1 has not been measured")
    if closeness := _closeness(accuracy.agreement, accuracy.kl_divergence):
        parts.append(", ".join(closeness))
    images = counted(accuracy.images, "image")
    size = f" ({images})" if accuracy.images and str(accuracy.images) not in accuracy.data else ""
    return f"on {accuracy.data}{size}: {'; '.join(parts)}"


def _score(name: str, score: Score, form: str) -> str:
    before, after, drop = map(form.format, (score.before, score.after, score.drop))
    interval = ""
    if score.drop_interval is not None:
        interval = f" (95% interval {' to '.join(map(form.format, score.drop_interval))})"
    return f"{name} {before} -> {after}, a drop of {drop}{interval}"


def _search(search: Search) -> Fact:
    goal = f"the fastest model within a drop of {search.max_drop:g} in {search.metric}"
    if search.confirmation is None:
        return Fact("Search", f"{goal}; no data could be held back to confirm it")
    verdict = "confirmed" if search.confirmed else "NOT confirmed"
    text = f"{goal}; {verdict} {_accuracy(search.confirmation)}"
    return Fact("Search", text, alarming=not search.confirmed)
