"""The answer that opens every form of the report: what was gained, by what, and at what cost."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from convswap.report.data import Parity, ReportData, SizeResult
from convswap.report.facts import shapes
from convswap.report.lossy_facts import (
    accuracy_text,
    alternative_facts,
    baseline_facts,
    is_assessed,
    search_facts,
    step_cost,
    step_label,
    step_noun,
)
from convswap.report.steps import FFT, PRUNING, QUANTISATION, Accuracy, LossyStep
from convswap.support.errors import some_of
from convswap.support.text import Fact, counted, milliseconds

WEIGHTS_CHANGED = (
    "the weights have changed since the model was optimised, so its report gives no figures; "
    "convswap.optimize(fast, x) plans for the new weights and measures them"
)
_PARTICIPLES = {PRUNING: "pruned", QUANTISATION: "quantised"}


class Figure(NamedTuple):
    """One of the large numbers at the top of the page."""

    value: str
    caption: str
    alarming: bool = False


def verdict(report: ReportData) -> list[Fact]:
    mismatch = report.quantization and report.quantization.mismatch
    facts = [*([Fact("Mismatch", mismatch, alarming=True)] if mismatch else []), *_speed(report)]
    if report.steps and report.exact_speedup is not None:
        forced = f" and {report.force} forced" if report.force else ""
        facts.append(Fact("Exact", f"{report.exact_speedup:.2f}x with no lossy step{forced}"))
    for step in report.steps:
        facts.append(Fact(step_label(step), f"{_gain(step, report)}, with {step.description}"))
        facts += _cost(step, report)
    if accuracy := _accuracy_without_a_step(report):
        facts.append(Fact("Accuracy", f"with no pruning, {accuracy_text(accuracy)}"))
    facts += baseline_facts(_final_accuracy(report))
    facts += [*search_facts(report.pruning), *alternative_facts(report), _parity(report)]
    if report.native_share is not None:
        facts.append(Fact("Native", f"{report.native_share:.0%} of the time is in generated code"))
    facts += export_facts(report.export_blockers)
    return facts + [Fact("Try next", report.suggestion)] * bool(report.suggestion)


def export_facts(blockers: Sequence[str] | None) -> list[Fact]:
    if blockers is None:
        return []
    return [Fact("Export", f"blocked: {'; '.join(blockers)}" if blockers else "nothing blocks it")]


def _gain(step: LossyStep, report: ReportData) -> str:
    if step.gain is None:
        return "gain not measured"
    if not (precision := _precision(step, report)):
        return f"adds {step.gain:.2f}x"
    points = report.pruning.search.points if report.pruning and report.pruning.search else ()
    chosen = next((each.precision for each in report.alternatives if each.chosen), "int8")
    gains = (f"{point.speedup:.2f}x" for point in points if point.chosen and chosen == "int8")
    return f"adds {step.gain:.2f}x{precision} (in {chosen}: {next(gains, 'not measured')})"


def _precision(step: LossyStep, report: ReportData) -> str:
    """Pruning is timed before quantising, and its zeros may be worth much less afterwards."""
    quantised = any(each.kind == QUANTISATION for each in report.steps)
    return " in float32" if step.kind == PRUNING and quantised else ""


def other_sizes(report: ReportData) -> list[Fact]:
    return [Fact("Also at", _size(size, report.kept_original)) for size in report.other_sizes]


def warnings(report: ReportData) -> list[Fact]:
    lossy = [
        text for each in (report.pruning, report.quantization) if each for text in each.warnings
    ]
    texts = [*dict.fromkeys(lossy), *report.warnings]  # two steps may say the same of their data
    failed = defaultdict(list)
    for layers_at_size in (report.layers, *(size.layers for size in report.other_sizes)):
        for layer in layers_at_size:
            for candidate in layer.candidates:
                if candidate.failed_parity:
                    failed[candidate.implementation].append(layer.name)
    for name, layers in failed.items():
        names = some_of(list(dict.fromkeys(layers)))
        texts.append(f"{name} failed parity and is not used on {names}.")
    return [Fact("Warning", text, alarming=True) for text in texts]


def notes(report: ReportData) -> list[Fact]:
    return [Fact("Note", note) for note in report.notes]


def figures(report: ReportData) -> list[Figure]:
    found = []
    if report.kept_original:
        found.append(Figure("1.00x", "the original was kept"))
    elif report.weights_changed:
        found.append(Figure("unmeasured", "speed with the new weights", alarming=True))
    elif (timing := report.timing) is not None:
        times = f"{milliseconds(timing.eager.median)} to {milliseconds(timing.optimized.median)}"
        caption = f"over eager PyTorch: {times} ms{', on a noisy machine' * timing.noisy}"
        found.append(Figure(f"{report.speedup:.2f}x", caption, timing.noisy))
    if report.steps and report.exact_speedup is not None:
        found.append(Figure(f"{report.exact_speedup:.2f}x", "with no lossy step"))
    found += [
        Figure(f"{step.gain:.2f}x", f"added by {step_noun(step)}{_precision(step, report)}")
        for step in report.steps
        if step.gain is not None
    ]
    if (accuracy := _final_accuracy(report)) and accuracy.baseline:
        value, caption, _ = _cost_figure(accuracy.baseline)
        found.append(Figure(value, f"{caption}, from the baseline"))
    elif report.steps:
        found.append(_cost_figure(report.steps[-1].accuracy or Accuracy("", 0)))
    found.append(Figure(_outcome(report.parity), "parity", not report.parity.passed))
    if report.native_share is not None:
        found.append(Figure(f"{report.native_share:.0%}", "of the time in generated code"))
    return found


def _weight_steps(report: ReportData) -> list[LossyStep]:
    """Those that change the weights. Parity is checked against their result."""
    return [step for step in report.steps if step.kind != FFT]


def _cost(step: LossyStep, report: ReportData) -> list[Fact]:
    """Each step is assessed against the original, so its cost includes the earlier ones'."""
    if step.kind == FFT:
        return [Fact("  cost", _fft_cost(report))]
    steps = _weight_steps(report)
    if step is not steps[-1] and not is_assessed(step):
        return []
    earlier = " and ".join(map(step_noun, steps[: steps.index(step)]))
    facts = [Fact("  cost", f"together with {earlier}, " * bool(earlier) + step_cost(step))]
    error = report.quantization and report.quantization.example_error
    if step.kind == QUANTISATION and error is not None:
        facts.append(Fact("  example", f"its outputs move by {error:.1%} of their own spread"))
    return facts


def _final_accuracy(report: ReportData) -> Accuracy | None:
    """The last step's assessment includes all the earlier ones."""
    steps = _weight_steps(report)
    return steps[-1].accuracy if steps else _accuracy_without_a_step(report)


def _cost_figure(accuracy: Accuracy) -> Figure:
    if top1 := accuracy.top1:
        caption = f"points of top-1: {top1.before:.1f} to {top1.after:.1f}"
        return Figure(f"{top1.after - top1.before:+.1f}", caption)
    if score := accuracy.score:
        caption = f"in score: {score.before:.4g} to {score.after:.4g}"
        return Figure(f"{score.after - score.before:+.3g}", caption)
    if accuracy.agreement is not None:
        return Figure(f"{1 - accuracy.agreement:.1%}", "of predictions change")
    return Figure("unmeasured", "cost in accuracy", alarming=True)


def _speed(report: ReportData) -> list[Fact]:
    if report.weights_changed:
        return [Fact("Speedup", f"not measured: {WEIGHTS_CHANGED}", alarming=True)]
    if report.kept_original:
        return [Fact("Speedup", f"none; the original runs as before: {report.kept_original}")]
    if (timing := report.timing) is None:
        return []
    ratio, folded = timing.speedup, timing.speedup_over_folded
    text = (
        f"{ratio.median:.2f}x over eager ({ratio.low:.2f} to {ratio.high:.2f}), "
        f"{milliseconds(timing.eager.median)} -> {milliseconds(timing.optimized.median)} ms"
    )
    if folded is not None:
        text += f"; {folded.median:.2f}x over folded channels_last"
    facts = [Fact("Speedup", text)]
    if timing.noisy:
        noise = (
            f"the processors were busy with other work {timing.waiting:.0%} of the time"
            if timing.busy
            else f"times varied by {timing.variation:.0%} on this machine"
        )
        facts.append(Fact("  noise", f"{noise}, so speedups are rough", alarming=True))
    return facts


def _size(size: SizeResult, kept_original: str) -> str:
    parts = []
    if (timing := size.timing) is not None and not kept_original:
        time = milliseconds(timing.optimized.median)
        parts.append(f"{time} ms, {timing.speedup.median:.2f}x{' (noisy)' * timing.noisy}")
    if size.parity is not None:
        parts.append(f"parity {_outcome(size.parity)} ({size.parity.max_error:.1e})")
    return f"{shapes(size.input_shapes)}: {'; '.join(parts) or 'planned'}"


def _accuracy_without_a_step(report: ReportData) -> Accuracy | None:
    if report.pruning is None or any(step.accuracy for step in report.steps):
        return None
    return report.pruning.accuracy


def _outcome(parity: Parity) -> str:
    return "passed" if parity.passed else "FAILED" if parity.inputs else "unchecked"


def _parity(report: ReportData) -> Fact:
    parity = report.parity
    if report.weights_changed:
        return Fact("Parity", "not checked on these weights")
    model = " and ".join(_PARTICIPLES.get(s.kind, "changed") for s in _weight_steps(report))
    text = (
        f"{_outcome(parity)} against the {model or 'original'} model on "
        f"{counted(parity.inputs, 'input')}: largest error {parity.max_error:.1e} "
        f"(limit {parity.tolerance:.1e}){_mean_error(parity.mean_relative_error)}"
    )
    return Fact("Parity", f"{text}. {parity.note}" if parity.note else text, not parity.passed)


def _fft_cost(report: ReportData) -> str:
    if (lossy := report.lossy) is None or report.weights_changed:
        return "not measured"
    scored = any(step.accuracy for step in report.steps) or _accuracy_without_a_step(report)
    checked = "Parity and accuracy were measured" if scored else "Parity was checked"
    return (
        f"outputs change by up to {lossy.max_error:.1e} of their scale"
        f"{_mean_error(lossy.mean_relative_error)}. {checked} with compression off."
    )


def _mean_error(error: float | None) -> str:
    return "" if error is None else f", mean relative error {error:.1e}"
