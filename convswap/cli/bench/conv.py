"""`convswap bench conv` and `convswap bench layers`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from convswap.cli import options
from convswap.cli.bench import options as bench
from convswap.cli.bench.output import (
    Results,
    Row,
    figure,
    in_milliseconds,
    print_notes,
    print_paragraph,
    print_table,
    ratio,
    reasons,
    shown,
)
from convswap.support.errors import InputError
from convswap.support.progress import progress_bars

if TYPE_CHECKING:
    from convswap.benchmarks.convolution import Case


class Preset(StrEnum):
    bottleneck = "bottleneck"
    stem = "stem"


class Sweep(StrEnum):
    sparsity = "sparsity"
    kernel = "kernel"


# Each gives fields of a `Case`, and perhaps the lists that `conv` takes.
PRESETS: dict[Preset | None, dict[str, Any]] = {
    Preset.bottleneck: {
        "batch": 32,
        "in_channels": 128,
        "out_channels": 128,
        "height": 128,
        "width": 128,
        "sparsity": 0.5,
        "bias": True,
    },
    Preset.stem: {
        "batch": 32,
        "in_channels": 3,
        "height": 224,
        "width": 224,
        "kernel": 7,
        "stride": 2,
        "implementations": "shift,picker,torch",
        "dtypes": "float32,float16",
    },
}
SWEEPS: dict[Sweep, tuple[Callable[[str, str], list[Any]], str]] = {
    Sweep.sparsity: (bench.fractions, "0,0.2,0.3,0.4,0.5,0.6,0.7,0.8,0.9,0.95"),
    Sweep.kernel: (bench.whole_numbers, "1,3,5,7,9,11,15,21,31"),
}
_conv_option = partial(options.in_panel, "Convolution")
_shape_option = partial(_conv_option, min=1, max=2**24)


def conv(
    context: typer.Context,
    preset: Annotated[
        Preset | None, typer.Option(help="A ready-made case; other options change it.")
    ] = None,
    batch: Annotated[int | None, _shape_option("--batch-size N", "By default 1.")] = None,
    in_channels: Annotated[int | None, _shape_option("N", "By default 64.")] = None,
    out_channels: Annotated[int | None, _shape_option("N", "By default 64.")] = None,
    input_size: Annotated[str | None, _conv_option("SIZE", "56, HxW or CxHxW.")] = None,
    kernel: Annotated[int | None, _shape_option("--kernel-size N", "By default 3.")] = None,
    stride: Annotated[int | None, _shape_option("N", "By default 1.")] = None,
    padding: Annotated[int | None, _shape_option("N", "By default half the kernel.", min=0)] = None,
    dilation: Annotated[int | None, _shape_option("N", "By default 1.")] = None,
    groups: Annotated[int | None, _shape_option("N", "By default 1.")] = None,
    sparsity: Annotated[
        float | None,
        _conv_option(
            "FRACTION", "Share of zero weights; by default 0.", callback=bench.check_share
        ),
    ] = None,
    bias: Annotated[bool | None, _conv_option("", "By default none.")] = None,
    sweep: Annotated[Sweep | None, typer.Option(help="Vary this to show crossovers.")] = None,
    values: Annotated[
        str | None, typer.Option(metavar="LIST", help="The points of the sweep.")
    ] = None,
    budget: bench.WholeBudget = None,
    implementations: bench.Implementations = None,
    compress_rate: options.CompressRate = None,
    preserve_energy: options.PreserveEnergy = None,
    next_power2: options.NextPower2 = False,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    dtypes: Annotated[
        str | None,
        options.machine_option("--dtype LIST", f"One or more of {', '.join(options.DTYPES)}."),
    ] = None,
    plot: Annotated[
        Path | None, options.output_option("--plot PATH", "Draw the sweep: .png, .svg or .pdf.")
    ] = None,
    json_path: options.JsonPath = None,
    csv_path: options.CsvPath = None,
) -> None:
    """Time one convolution in every implementation."""
    typed = {name: value for name, value in context.params.items() if value is not None}
    given = PRESETS.get(preset, {}) | typed
    if input_size is not None:
        size = options.parse_input_size(input_size)
        if size.channels and in_channels not in (None, size.channels):
            raise InputError("--input-size and --in-channels give different channel counts")
        given |= {"height": size.height, "width": size.width}
        given |= {"in_channels": size.channels} if size.channels else {}
    names = bench.chosen_implementations(given.get("implementations"))
    kinds = bench.names_among("--dtype", "dtype", given.get("dtypes", "float32"), options.DTYPES)
    points = _points(sweep, values, plot)
    entries: list[tuple[str, Any]] = []
    lossy = bench.lossy_options(compress_rate, preserve_energy)
    for name in names:
        exact = {"next_power2": True} if next_power2 and name == "fft" else {}
        entries += [(name, exact), *[(name, exact | lossy)] * bool(lossy and name == "fft")]

    from convswap.benchmarks.convolution import Case, measure_convolution
    from convswap.benchmarks.plot import draw_sweep, new_figure

    canvas = new_figure(plot) if plot else None
    results = Results("conv", device, threads, json_path, csv_path)
    case = Case(**{field.name: given[field.name] for field in fields(Case) if field.name in given})
    cells = [replace(case, dtype=each, **point) for each in kinds for point in points]
    cells[0].spec(device)  # if the first point is impossible, all are
    with progress_bars() as progress:
        for done, cell in enumerate(cells):
            progress("Convolutions", done, len(cells))
            results.add(measure_convolution(cell, device, entries, budget, progress))
    results.print_environment()
    for each in kinds:
        print_paragraph(f"{_title(case, sweep)}, {each}")
        rows = [row for row in results.rows if row["dtype"] == each]
        _print_sweep(rows, sweep) if sweep else _print_convolution(rows)
        print_notes(_shortcuts(rows, sweep))
        _print_phases(rows, sweep)
    if plot and sweep:
        draw_sweep(canvas, results.rows, sweep.value, _title(case, sweep), plot)
    results.finish()


def _points(sweep: Sweep | None, values: str | None, plot: Path | None) -> list[dict[str, Any]]:
    """What each point of the sweep changes in the case."""
    if sweep is None:
        if values is not None or plot is not None:
            raise InputError("--values and --plot need --sweep sparsity or --sweep kernel")
        return [{}]
    parse, default = SWEEPS[sweep]
    return [{sweep: point} for point in parse("--values", default if values is None else values)]


def _title(case: Case, swept: Sweep | None) -> str:
    parts = {
        f"batch {case.batch}": True,
        f"{case.in_channels}->{case.out_channels} channels": True,
        f"{case.height}x{case.width}": True,
        f"kernel {case.kernel}x{case.kernel}": swept != Sweep.kernel,
        f"stride {case.stride}": case.stride > 1,
        f"padding {case.padding}": case.padding is not None,
        f"dilation {case.dilation}": case.dilation > 1,
        f"{case.groups} groups": case.groups > 1,
        "bias": case.bias,
        f"{case.sparsity:.0%} zeros": case.sparsity > 0 and swept != Sweep.sparsity,
    }
    return ", ".join(part for part, applies in parts.items() if applies)


def _print_convolution(rows: list[Row]) -> None:
    columns = {
        "implementation": shown("implementation"),
        "ms": in_milliseconds("seconds"),
        "samples/s": figure("samples_per_second"),
        "GFLOP/s": figure("gflops"),
        "peak MiB": shown("peak_bytes", "{:.1f}", 2**-20),
        "error": shown("max_error", "{:.0e}"),
        "speedup": ratio("speedup"),
    }
    print_table(columns, rows)
    print_notes(reasons(rows, shown("implementation")))


def _print_sweep(rows: list[Row], sweep: Sweep) -> None:
    lines: dict[float, Row] = {}
    for row in rows:
        line = lines.setdefault(row[sweep], {sweep: row[sweep]})
        line[row["implementation"]] = row.get("speedup")
        if row.get("passed") and row["seconds"] < line.get("seconds", float("inf")):
            line |= {"seconds": row["seconds"], "fastest": row["implementation"]}
    timed = dict.fromkeys(row["implementation"] for row in rows if "method" in row)
    columns = {sweep.value: shown(sweep), "fastest": shown("fastest")}
    columns["its ms"] = in_milliseconds("seconds")
    columns |= {name: shown(name, "{:.2f}x") for name in timed}
    print_table(columns, list(lines.values()), text_columns=2)
    print_notes(reasons(rows, shown("implementation"), shown(sweep, sweep + " {}")))


def _shortcuts(rows: list[Row], sweep: Sweep | None) -> list[str]:
    """What was left out to stay within the budget."""
    fewer, untried = [], []
    for row in rows:
        name = row["implementation"] + (f" at {sweep.value} {row[sweep]}" if sweep else "")
        if "timed_batch" in row and row["timed_batch"] < row["batch"]:
            fewer.append(f"{name} ({row['timed_batch']} of {row['batch']})")
        if row.get("untried_tilings"):
            untried.append(name)
    notes = {"timed on fewer images and scaled up": fewer, "not tried in every tiling": untried}
    return [f"To fit --budget, {cut}: {', '.join(names)}" for cut, names in notes.items() if names]


def _print_phases(rows: list[Row], sweep: Sweep | None) -> None:
    lines = [row | row["phase_seconds"] for row in rows if row.get("phase_seconds")]
    if lines:
        print_paragraph("FFT phases in ms, run one after another as torch operations")
        columns = {"implementation": shown("implementation")}
        columns |= {sweep.value: shown(sweep)} if sweep else {}
        columns |= {phase: in_milliseconds(phase) for phase in lines[0]["phase_seconds"]}
        print_table(columns, lines)


def layers(
    batch_size: options.BatchSize = 1,
    input_size: options.OneInputSize = "224",
    budget: bench.Budget = 1.0,
    implementations: bench.Implementations = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    dtype: options.Dtype = "float32",
    json_path: options.JsonPath = None,
    csv_path: options.CsvPath = None,
) -> None:
    """Time the forward and backward passes of convolutions, pooling, BatchNorm and Linear."""
    size = options.parse_input_size(str(input_size))
    names = bench.chosen_implementations(implementations)

    from convswap.benchmarks.layers import measure_layers

    results = Results("layers", device, threads, json_path, csv_path)
    image = (batch_size, size.channels or 3, size.height, size.width)
    with progress_bars() as progress:
        for rows in measure_layers(names, image, dtype, device, budget, progress):
            results.add(rows)
    results.print_environment()
    print_paragraph(f"Input {'x'.join(map(str, image))}, {dtype}")
    columns = {"layer": shown("layer"), "implementation": shown("implementation")}
    for phase in ("forward", "backward", "total"):
        columns[f"{phase} ms"] = in_milliseconds(f"{phase}_seconds")
    columns["error"] = shown("max_error", "{:.0e}")
    print_table(columns, [row for row in results.rows if "reason" not in row], text_columns=2)
    forward_only = (r for r in results.rows if r.get("passed") and "total_seconds" not in r)
    print_notes(
        [
            *(f"{row['implementation']}: has no backward pass" for row in forward_only),
            *reasons(results.rows, shown("implementation"), shown("layer")),
        ]
    )
    results.finish()
