"""What the lossy steps did and cost, in words and cells."""

from convswap.report.data import ReportData
from convswap.report.steps import (
    FFT,
    QUANTISATION,
    Accuracy,
    LossyStep,
    OutputChange,
    PruningSummary,
    Score,
    Search,
    SearchPoint,
)
from convswap.support.errors import some_of
from convswap.support.text import Fact, counted, milliseconds, option

SEARCH_HEADER = ("zeros", "drop", "ms", "speedup", "")
_LABELS = {FFT: "Lossy FFT", QUANTISATION: "Quantising"}
_ENOUGH_FOR_A_PERCENTAGE = 100


def step_label(step: LossyStep) -> str:
    if (
        step.kind == QUANTISATION
        and "float16" in step.description
        and "int8" not in step.description
    ):
        return "Rounding"  # to half precision
    return _LABELS.get(step.kind, step.kind.capitalize())


def step_noun(step: LossyStep) -> str:
    """The label, inside a sentence."""
    label = step_label(step)
    return label[:1].lower() + label[1:]


def is_assessed(step: LossyStep) -> bool:
    return step.accuracy is not None or bool(step.change and _change_text(step.change))


def step_cost(step: LossyStep) -> str:
    """The best evidence there is."""
    if step.accuracy is not None:
        return accuracy_text(step.accuracy)
    advice = f"has not been measured: {option('eval_data')} measures it on your own images"
    if step.change is not None and (change := _change_text(step.change)):
        return f"{change}. Accuracy {advice}"
    return f"accuracy {advice}"


def pruning_details(summary: PruningSummary) -> list[Fact]:
    return [
        Fact("Method", f"{summary.method}, {summary.seconds:.0f} s"),
        Fact("Calibration", summary.calibration_description),
    ]


def method_details(report: ReportData) -> list[Fact]:
    facts = pruning_details(report.pruning) if report.pruning and report.steps else []
    if (summary := report.quantization) is None:
        return facts
    facts = facts or [Fact("Calibration", summary.calibration_description)]
    facts.append(Fact("Quantised", f"in {summary.seconds:.0f} s"))
    floats = summary.float_layers().items()
    return facts + [Fact("In float32", f"{some_of(names)}: {why}") for why, names in floats]


def search_facts(summary: PruningSummary | None) -> list[Fact]:
    if summary is None or (search := summary.search) is None:
        return []
    goal = f"the fastest model within a drop of {search.max_drop:g} in {search.metric}"
    if search.points and search.points[0].chosen:
        return [Fact("Search", f"{goal} is the unpruned one")]
    if search.confirmation is None:
        return [Fact("Search", f"{goal}; no data could be held back to confirm it")]
    verdict = "confirmed" if search.confirmed else "NOT confirmed"
    text = f"{goal}; {verdict}: {accuracy_text(search.confirmation, briefly=True)}"
    return [Fact("Search", text, alarming=not search.confirmed)]


def alternative_facts(report: ReportData) -> list[Fact]:
    """Only where there was a choice among lossy modes. The other lines tell of a single one."""
    facts = []
    for each in report.alternatives if len(report.alternatives) > 2 else ():
        parts = [each.description]
        if each.seconds is not None and each.gain is not None:
            parts.insert(0, f"{milliseconds(each.seconds)} ms, {each.gain:.2f}x")
        if each.accuracy:
            parts.append(accuracy_text(each.accuracy, briefly=True))
        elif each.change and each.change.relative_error is not None:
            parts.append(f"outputs move by {each.change.relative_error:.1%}")
        facts.append(Fact(f"  {each.precision}", "; ".join(parts) + " (chosen)" * each.chosen))
    return [Fact("Modes", "timed in turns, each over the exact model"), *facts] if facts else []


def search_caption(search: Search) -> str:
    where = (
        "by your evaluate function"
        if search.metric == "score"
        else "on the first third of the evaluation data, which steered the search"
    )
    return (
        f"Drops are measured {where}. Speedups are over the first row: the unpruned model in the "
        "same precision, with the zeros that its weights already had. Times marked ~ are estimates."
    )


def search_rows(search: Search) -> list[tuple[str, ...]]:
    return [
        (
            f"{point.amount:.1%}",
            f"{point.drop:.2f}"
            + ("" if point.expected_drop is None else f" (expected {point.expected_drop:.2f})"),
            "~" * (not point.timed) + milliseconds(point.seconds),
            f"{point.speedup:.2f}x",
            _outcome(point, unpruned=point is search.points[0]),
        )
        for point in search.points
    ]


def _outcome(point: SearchPoint, unpruned: bool) -> str:
    words = {"unpruned": unpruned, "chosen": point.chosen, "over the limit": not point.within_limit}
    return ", ".join(word for word, holds in words.items() if holds)


def baseline_facts(accuracy: Accuracy | None) -> list[Fact]:
    if accuracy is None or accuracy.baseline is None:
        return []
    return [
        Fact("Baseline", f"from it to this model, {accuracy_text(accuracy.baseline, briefly=True)}")
    ]


def accuracy_text(accuracy: Accuracy, briefly: bool = False) -> str:
    scores = [
        ("top-1", accuracy.top1, "{:.1f}"),
        ("score", accuracy.score, "{:.4g}"),
        ("top-5", accuracy.top5, "{:.1f}"),
    ]
    parts = [_score(name, score, form) for name, score, form in scores if score is not None]
    unlabelled = "" if parts else "; without labels, top-1 has not been measured"
    parts += _closeness(accuracy.agreement, accuracy.kl_divergence, accuracy.images)
    images = counted(accuracy.images, "image")
    size = f" ({images})" if accuracy.images and str(accuracy.images) not in accuracy.data else ""
    shown = "; ".join(parts[:1] if briefly else parts) or "no figure"
    return f"{shown}, on {accuracy.data}{size}{unlabelled}"


def _change_text(change: OutputChange) -> str:
    parts = _closeness(change.agreement, change.kl_divergence, change.images)
    if change.relative_error is not None:
        parts.insert(0, f"outputs move by {change.relative_error:.1%} (root mean square)")
    return f"{'; '.join(parts)}, on {change.data}" if parts else ""


def _closeness(agreement: float | None, divergence: float | None, images: int) -> list[str]:
    parts = []
    if agreement is not None:
        few = 0 < images < _ENOUGH_FOR_A_PERCENTAGE
        share = f"{agreement * images:.0f} of {images}" if few else f"{agreement:.1%} of"
        parts.append(f"{share} predictions stay the same")
    return parts if divergence is None else [*parts, f"KL divergence {divergence:.3g}"]


def _score(name: str, score: Score, form: str) -> str:
    before, after, drop = map(form.format, (score.before, score.after, score.drop))
    if score.drop_interval is None or name == "top-5":
        return f"{name} {before} -> {after}"
    interval = " to ".join(map(form.format, score.drop_interval))
    return f"{name} {before} -> {after}, a drop of {drop} (95% interval {interval})"
