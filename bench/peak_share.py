"""Each layer's time inside the optimised network, as a share of the multiply-add peak.

    python bench/peak_share.py resnet50 --uniform 0.9

The share counts the arithmetic that the chosen algorithm really does: nonzeros for ELLR, products
in the transformed domain for Winograd and FFT. The largest losses come first.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from typing import Annotated

import torch
import typer
from torch import nn

import convswap
from convswap.backends.cpu.backend import cpu_backend
from convswap.backends.cpu.kernels.peak import peak_probe
from convswap.backends.implementation import density_of
from convswap.benchmarks.models import enliven, prune_uniformly
from convswap.cli import options
from convswap.cli.bench.output import Row, print_notes, print_table, shown
from convswap.cli.machine import example_input, use_machine
from convswap.frontend.module.forward import RegionRun
from convswap.frontend.module.wrapper import noting_runs
from convswap.ir.ops.conv import Conv
from convswap.models import load_model
from convswap.support.timer import time_interleaved


def main(
    name: Annotated[str, typer.Argument(metavar="MODEL")] = "resnet50",
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    uniform: Annotated[float, typer.Option(help="Zeros in every conv but the stem.")] = 0.0,
    batch_size: options.BatchSize = 1,
    threads: options.Threads = None,
    top: Annotated[int, typer.Option(help="Rows to show; 0 shows all.")] = 0,
) -> None:
    use_machine("cpu", threads)
    loaded = load_model(name, weights, random_weights)
    x = example_input(loaded.module, None, batch_size, "cpu", torch.float32)
    if loaded.random_weights:
        enliven(loaded.module, x)
    prune_uniformly(loaded.module, uniform)
    with torch.no_grad():
        rows, peak, whole = measure(convswap.optimize(loaded.module, x), x)
    rows.sort(key=lambda row: row["lost"], reverse=True)
    columns = {
        "layer": shown("name"),
        "runs as": shown("choice"),
        "zeros": shown("zeros", "{:.0%}"),
    }
    columns |= {"ms": shown("ms", "{:.3f}"), "share of peak": shown("share", "{:.0%}")}
    print_table(columns | {"ms lost": shown("lost", "{:.3f}")}, rows[: top or None])
    inside, lost = (sum(row[key] for row in rows) for key in ("ms", "lost"))
    print_notes(
        [
            f"Peak: {2 * peak / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads.",
            f"Whole call: {whole * 1e3:.2f} ms, of which these layers take {inside:.2f} ms.",
            f"All layers together reach {1 - lost / max(inside, 1e-9):.0%} of the peak.",
        ]
    )


def measure(fast: nn.Module, x: torch.Tensor) -> tuple[list[Row], float, float]:
    """A row for each operation, the peak in multiply-adds a second, and a whole call's seconds."""
    with noting_runs() as runs:
        fast(x)
    inputs = [[torch.randn(shape) for shape in run.shapes] for run in runs]
    samples: dict[tuple[int, int], list[float]] = defaultdict(list)

    def profile() -> None:
        for number, (run, tensors) in enumerate(zip(runs, inputs, strict=True)):
            for value, seconds in run.node.runner.profile(*tensors).items():
                samples[number, value].append(seconds)

    probe, probe_work = peak_probe()
    spreads = time_interleaved(
        {"peak": probe, "whole": lambda: fast(x), "layers": profile}, budget=2
    )
    peak = probe_work / spreads["peak"].median
    rows = []
    for (number, value), seconds in samples.items():
        row, ms = describe(runs[number], value), 1e3 * statistics.median(seconds)
        ideal = 1e3 * row["work"] / peak
        rows.append(row | {"ms": ms, "share": ideal / ms, "lost": ms - ideal})
    return rows, peak, spreads["whole"].median


def describe(run: RegionRun, value: int) -> Row:
    region = run.node.region
    operation = region.operations[value - region.input_count]
    if not isinstance(operation, Conv):
        return {"name": type(operation).__name__, "work": 0}
    plan = next(plan for plan in run.node.runner.plans if plan.input_shapes == run.shapes)
    choice, density = plan.choices[value], density_of(operation.weights()[0])
    spec = operation.spec(region.shapes(run.shapes)[operation.inputs[0]], run.dtype, run.device)
    method = cpu_backend().find(choice)
    return {
        "name": operation.name,
        "choice": " ".join(
            map(str, [method.name, method.method, *list(choice.tiling.values())[:3]])
        ),
        "zeros": 1 - density,
        "work": method.multiply_adds(spec, density, choice.tiling),
    }


if __name__ == "__main__":
    typer.run(main)
