"""`convswap bench layers`."""

from __future__ import annotations

from convswap.cli import options
from convswap.cli.bench import options as bench
from convswap.cli.bench.output import (
    Results,
    in_milliseconds,
    print_notes,
    print_paragraph,
    print_table,
    reasons,
    shown,
)
from convswap.report.progress import progress_bars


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
    size, names = (
        options.parse_input_size(str(input_size)),
        bench.chosen_implementations(implementations),
    )

    from convswap.benchmarks.layers import measure_layers
    from convswap.cli.machine import torch_dtype

    results = Results.start("layers", device, threads, json_path, csv_path)
    image = (batch_size, size.channels or 3, size.height, size.width)
    with progress_bars() as progress:
        for rows in measure_layers(names, image, torch_dtype(dtype), device, budget, progress):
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
