"""The report's details in words and cells, shared by the terminal and the web page."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from convswap.report.data import LayerRow, Measurement, ReportData
from convswap.support.text import Fact, counted, dimensions, milliseconds, percentage

TIMING_HEADER = ("whole model", "ms", "quartiles", "images/s")
CHOICE_HEADER = ("choice", "layers", "zeros", "ms")
NO_CHOICES = "no convolution was replaced"
LEFT = "Left as written"
_IN_A_FEW_WORDS = {
    "torch": "PyTorch's own",
    "ellr": "sparse",
    "shift": "dense",
    "winograd": "fewer products",
    "fft": "by spectra",
    "depthwise": "channel by channel",
    "picker": "by sparse matrices",
    "semi_structured": "2:4 sparse",
}
_SLOWEST_SHOWN = 3
_LEAST_SHARE = 0.005


class TimeSaved(NamedTuple):
    source: str
    seconds: float
    implementation: str = ""


def setting(report: ReportData) -> list[Fact]:
    environment = report.environment
    source = f" ({report.input_source})" if report.input_source else ""
    facts = [
        Fact("Model", report.model),
        Fact("Input", f"{shapes(report.input_shapes)}, {environment.dtype}{source}"),
        Fact("Machine", environment.machine),
    ]
    if environment.tf32 is not None:
        state = "on" if environment.tf32 else "off"
        facts.append(Fact("TF32", f"{state}, on both sides of parity and timing"))
    return facts


def title(report: ReportData) -> str:
    """The setting on one line."""
    environment = report.environment
    source = f" ({report.input_source})" if report.input_source else ""
    tf32 = "" if environment.tf32 is None else f", TF32 {'on' if environment.tf32 else 'off'}"
    image = f"{shapes(report.input_shapes)}{source}, {environment.dtype}"
    return f"{report.model}: {image}, {environment.machine}{tf32}"


def choice_rows(report: ReportData) -> list[tuple[str, ...]]:
    """The layers grouped by how they run, the costliest group first."""
    groups: dict[str, list[LayerRow]] = defaultdict(list)
    for layer in report.layers:
        groups[choice_name(layer, report)].append(layer)
    totals = {name: sum(row.seconds or 0.0 for row in rows) for name, rows in groups.items()}
    return [
        (
            _explained(name, groups[name][0].implementation, report.force),
            str(len(groups[name])),
            _zeros(groups[name]),
            milliseconds(totals[name] if all(row.seconds for row in groups[name]) else None),
        )
        for name in sorted(groups, key=lambda name: -totals[name])
    ]


def _explained(name: str, implementation: str, force: str | None) -> str:
    words = filter(
        None, [_IN_A_FEW_WORDS.get(implementation), "forced" * (implementation == force)]
    )
    return f"{name} ({', '.join(words)})".removesuffix(" ()")


def choice_name(layer: LayerRow, report: ReportData) -> str:
    usual = layer.precision in ("", report.environment.dtype)
    return layer.implementation if usual else f"{layer.implementation} {layer.precision}"


def slowest_layers(report: ReportData) -> list[Fact]:
    timed = sorted((row for row in report.layers if row.seconds), key=lambda r: -(r.seconds or 0))
    parts = [f"{row.name} {milliseconds(row.seconds)} ms" for row in timed[:_SLOWEST_SHOWN]]
    return [Fact("Slowest layers", ", ".join(parts))] if len(timed) > _SLOWEST_SHOWN else []


def torch_shares(report: ReportData, most: int) -> list[tuple[str, float]]:
    """What takes the time that generated code does not, with up to `most` operations by name."""
    if report.native_share is None or not report.torch_costs:
        return []
    shares = [(cost.operation, cost.share) for cost in report.torch_costs[:most]]
    rest = 1 - report.native_share - sum(share for _, share in shares)
    causes = [f"calling {counted(report.regions, 'region')}"] * bool(report.regions)
    causes += ["the model's own code"] * bool(report.skipped or not report.regions)
    causes += ["smaller operations"] * (len(report.torch_costs) > most)
    python = f"Python ({', '.join(causes)})"
    return [each for each in [*shares, (python, rest)] if each[1] >= _LEAST_SHARE]


def time_in_torch(report: ReportData, most: int) -> list[Fact]:
    parts = [f"{name} {share:.0%}" for name, share in torch_shares(report, most)]
    total = 1 - (report.native_share or 0.0)
    return [Fact(LEFT, f"{total:.0%} of the time: {', '.join(parts)}")] if parts else []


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
    gains: dict[tuple[str, str], list[float]] = defaultdict(list)
    for layer in report.layers:
        if layer.implementation != "torch" and layer.torch_seconds and layer.seconds:
            choice = choice_name(layer, report), layer.implementation
            gains[choice].append(layer.torch_seconds - layer.seconds)
    for (name, implementation), each in sorted(gains.items(), key=lambda item: -sum(item[1])):
        parts.append(TimeSaved(f"{name}, {counted(len(each), 'layer')}", sum(each), implementation))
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


_MARKS = {"conv_transpose1d": "T", "conv_transpose2d": "T", "conv3d": "3D", "linear": "fc"}


def layer_shape(layer: LayerRow) -> str:
    """Such as `64>128 3x3/2 @56`: channels, kernel and stride, input map."""
    words = [f"{layer.input_shape[1]}>{layer.output_shape[1]}", dimensions(layer.kernel)]
    if layer.stride != (1, 1):
        words[1] += f"/{_sides(layer.stride)}"
    if layer.dilation != (1, 1):
        words.append(f"d{_sides(layer.dilation)}")
    if layer.groups > 1:
        words.append("dw" if layer.groups == layer.input_shape[1] else f"g{layer.groups}")
    if layer.operation in _MARKS:
        words.append(_MARKS[layer.operation])
    return " ".join([*words, f"@{_sides(layer.input_shape[2:])}"])


def _sides(pair: Sequence[int]) -> str:
    return dimensions(pair[:1] if pair[0] == pair[1] else pair)


def _zeros(layers: Sequence[LayerRow]) -> str:
    shares = sorted(layer.sparsity for layer in layers if not math.isnan(layer.sparsity))
    return " to ".join(dict.fromkeys(map(percentage, shares[:1] + shares[-1:]))) or "-"
