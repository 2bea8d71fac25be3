"""The report's statements in words and cells, shared by the terminal and the web page."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convswap.report.data import LayerRow, Measurement, Parity, ReportData, Timing
from convswap.report.pruning_facts import pruning_facts
from convswap.report.text import Fact, counted, dimensions, milliseconds
from convswap.support.suggest import some_of

TIMING_HEADER = ("whole model", "ms", "quartiles", "images/s")


class TimeSaved(NamedTuple):
    source: str
    seconds: float
    implementation: str = ""


def setting(report: ReportData) -> list[Fact]:
    environment = report.environment
    source = f" ({report.input_source})" if report.input_source else ""
    machine = [environment.hardware, environment.device]
    if environment.device == "cpu":
        machine.append(counted(environment.threads, "thread"))
    facts = [
        Fact("Model", report.model),
        Fact("Input", f"{shapes(report.input_shapes)}, {environment.dtype}{source}"),
        Fact("Machine", ", ".join(filter(None, machine))),
    ]
    if environment.tf32 is not None:
        state = "on" if environment.tf32 else "off"
        facts.append(Fact("TF32", f"{state}, on both sides of parity and timing"))
    return facts


def findings(report: ReportData) -> list[Fact]:
    """Everything but the speed."""
    facts = [Fact("Choices", _choices(report))]
    if report.pruning is not None:
        facts += pruning_facts(report.pruning)
    facts.append(_parity(report.parity, pruned=bool(report.pruning and report.pruning.amount)))
    if report.lossy is not None:
        facts.append(Fact("Lossy FFT", _lossy(report)))
    facts += [Fact("Note", note) for note in report.notes]
    facts += [Fact("Warning", text, alarming=True) for text in _warnings(report)]
    return facts


def speed(report: ReportData) -> list[Fact]:
    facts = []
    if report.timing is not None and not report.kept_original:
        facts.append(Fact("Speedup", _speedup(report.timing)))
    if report.kept_original:
        facts.append(Fact("Speedup", f"none; the original runs as before: {report.kept_original}"))
    for size in report.other_sizes:
        parts = [shapes(size.input_shapes)]
        if size.timing is not None and not report.kept_original:
            parts.append(
                f"{milliseconds(size.timing.optimized.median)} ms, {_speedup(size.timing)}"
            )
        if size.parity is not None:
            parts.append(f"parity {_verdict(size.parity)} ({size.parity.max_error:.1e})")
        facts.append(Fact("Also at", f"{parts[0]}: {'; '.join(parts[1:]) or 'planned'}"))
    return facts


def timed_models(report: ReportData) -> dict[str, Measurement]:
    if (timing := report.timing) is None:
        return {}
    timed = {
        "eager PyTorch": timing.eager,
        "folded, channels_last": timing.folded,
        "rewritten, not used" if report.kept_original else "convswap": timing.optimized,
    }
    return {name: time for name, time in timed.items() if time is not None}


def timing_rows(report: ReportData) -> list[tuple[str, ...]]:
    batch = report.timing.batch if report.timing else 0
    return [
        (
            name,
            milliseconds(time.median),
            f"{milliseconds(time.low)} to {milliseconds(time.high)}",
            f"{batch / time.median:.1f}" if time.median else "-",
        )
        for name, time in timed_models(report).items()
    ]


def time_saved(report: ReportData) -> list[TimeSaved]:
    """The time saved per call, by source. The parts add up to eager minus optimised."""
    timing = report.timing
    if timing is None or report.kept_original:
        return []
    parts = []
    if timing.folded is not None:
        saved = timing.eager.median - timing.folded.median
        parts.append(TimeSaved("Fusion: BatchNorm folded, channels_last", saved))
    gains: dict[str, list[float]] = defaultdict(list)
    for layer in report.layers:
        if layer.implementation != "torch" and layer.torch_seconds and layer.seconds:
            gains[layer.implementation].append(layer.torch_seconds - layer.seconds)
    for name, each in sorted(gains.items(), key=lambda item: -sum(item[1])):
        parts.append(TimeSaved(f"{name}, {counted(len(each), 'layer')}", sum(each), name))
    rest = timing.eager.median - timing.optimized.median - sum(part.seconds for part in parts)
    return [*parts, TimeSaved("The rest: fused epilogues, layouts, dispatch", rest)]


def not_timed(layers: Sequence[LayerRow]) -> dict[tuple[str, str], int]:
    """How many layers each implementation sat out, by reason."""
    counts = Counter(
        (candidate.implementation, candidate.reason)
        for layer in layers
        for candidate in layer.candidates
        if candidate.seconds is None and candidate.reason and not candidate.failed_parity
    )
    return dict(sorted(counts.items(), key=lambda item: (item[0][0], -item[1])))


def left_alone(report: ReportData) -> dict[str, list[str]]:
    """The names of the parts that still run as written, by reason."""
    names = defaultdict(list)
    for skipped in report.skipped:
        names[skipped.reason].append(skipped.name or "the model's forward")
    return names


def shapes(input_shapes: Sequence[Sequence[int]]) -> str:
    return " and ".join(map(dimensions, input_shapes)) or "no tensor"


def layer_shape(layer: LayerRow) -> str:
    """Such as `64>128 3x3/2 @56`: channels, kernel and stride, input map."""
    words = [f"{layer.input_shape[1]}>{layer.output_shape[1]}", dimensions(layer.kernel)]
    if layer.stride != (1, 1):
        words[1] += f"/{_sides(layer.stride)}"
    if layer.dilation != (1, 1):
        words.append(f"d{_sides(layer.dilation)}")
    if layer.groups > 1:
        words.append("dw" if layer.groups == layer.input_shape[1] else f"g{layer.groups}")
    return " ".join([*words, f"@{_sides(layer.input_shape[2:])}"])


def _sides(pair: Sequence[int]) -> str:
    return dimensions(pair[:1] if pair[0] == pair[1] else pair)


def _choices(report: ReportData) -> str:
    counts = Counter(layer.implementation for layer in report.layers).most_common()
    text = ", ".join(f"{count} {name}" for name, count in counts) or "no convolution was replaced"
    return f"{text} ({report.force} forced where valid)" if report.force else text


def _speedup(timing: Timing) -> str:
    ratios = {"eager": timing.speedup, "folded channels_last": timing.speedup_over_folded}
    return ", ".join(
        f"{ratio.median:.2f}x over {name} ({ratio.low:.2f} to {ratio.high:.2f})"
        for name, ratio in ratios.items()
        if ratio is not None
    )


def _verdict(parity: Parity) -> str:
    return "passed" if parity.passed else "FAILED"


def _parity(parity: Parity, pruned: bool) -> Fact:
    text = (
        f"{_verdict(parity)} against the {'pruned' if pruned else 'original'} model on "
        f"{counted(parity.inputs, 'input')}: largest error {parity.max_error:.1e} "
        f"(limit {parity.tolerance:.1e}){_mean_error(parity.mean_relative_error)}"
    )
    return Fact("Parity", f"{text}. {parity.note}" if parity.note else text, not parity.passed)


def _lossy(report: ReportData) -> str:
    assert report.lossy is not None
    options = dict.fromkeys(f"{k}={v}" for layer in report.layers for k, v in layer.lossy.items())
    scored = report.pruning is not None and report.pruning.accuracy is not None
    checked = "Parity and accuracy were measured" if scored else "Parity was checked"
    return (
        f"outputs change by up to {report.lossy.max_error:.1e} of their scale"
        f"{_mean_error(report.lossy.mean_relative_error)}, with {', '.join(options) or 'it on'}. "
        f"{checked} with compression off."
    )


def _mean_error(error: float | None) -> str:
    return "" if error is None else f", mean relative error {error:.1e}"


def _warnings(report: ReportData) -> Iterator[str]:
    yield from report.warnings
    failed = defaultdict(list)
    for layers_at_size in (report.layers, *(size.layers for size in report.other_sizes)):
        for layer in layers_at_size:
            for candidate in layer.candidates:
                if candidate.failed_parity:
                    failed[candidate.implementation].append(layer.name)
    for name, layers in failed.items():
        yield f"{name} failed parity and is not used on {some_of(list(dict.fromkeys(layers)))}."
