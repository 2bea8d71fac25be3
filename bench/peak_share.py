"""Where each layer's time goes inside the optimised network, the largest losses first.

    python bench/peak_share.py resnet50 --uniform 0.9
    python bench/peak_share.py saved.safetensors

Arithmetic is what the chosen algorithm really multiplies, at the processor's float32 peak; a narrow
lane counts as one product. Staging is the rest of the kernel's time with warm caches, its epilogue
included. Memory is what it loses in the network beyond that, and waiting is for the other threads.
"""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import nn

import convswap
from convswap.backends.cpu.backend import as_in_arena, cpu_backend, peak_probe
from convswap.backends.implementation import density_of
from convswap.benchmarks.cells import Row
from convswap.benchmarks.comparison import enliven, prune_uniformly
from convswap.cli import options
from convswap.cli.bench.output import print_notes, print_table, shown
from convswap.cli.workload import example_input, use_machine
from convswap.frontend.module.forward import RegionRun
from convswap.frontend.module.wrapper import noting_runs
from convswap.models import load_model
from convswap.runtime.runner import clamping
from convswap.runtime.verification import sample_maps
from convswap.support.timer import time_interleaved

PARTS = ("arithmetic", "staging", "memory", "waiting")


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
    if Path(name).is_file():
        fast = convswap.load(name)
        x = torch.randn(fast.report.input_shapes[0])
    else:
        loaded = load_model(name, weights, random_weights)
        x = example_input(loaded.module, None, batch_size)
        if loaded.random_weights:
            enliven(loaded.module, x)
        prune_uniformly(loaded.module, uniform)
        fast = convswap.optimize(loaded.module, x)
    with torch.no_grad(), clamping():
        rows, peak, whole = measure(fast, x)
    rows.sort(key=lambda row: row["arithmetic"] - row["ms"])
    total = {key: sum(row[key] for row in rows) for key in ("ms", *PARTS)}
    columns = {key: shown(key) for key in ("layer", "runs as")}
    columns |= {key: shown(key, "{:.3f}") for key in total}
    print_table(columns, [*rows[: top or None], {"layer": "all", **total}])
    print_notes(
        [
            f"Peak: {2 * peak / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads.",
            f"Whole call: {whole * 1e3:.2f} ms.",
        ]
    )


def measure(fast: nn.Module, x: torch.Tensor) -> tuple[list[Row], float, float]:
    """A row for each kernel, the peak in multiply-adds a second, and a whole call's seconds."""
    with noting_runs() as runs:
        fast(x)
    samples = defaultdict(list)
    stages = [each for run in runs for each in programs(run)]

    def profile() -> None:
        for number, (_, ready, stage, buffers, _) in enumerate(stages):
            found = stage.work.profile(buffers, *stage.batching(ready.schedule))
            for place, pair in enumerate(zip(*found, strict=True)):
                samples[number, place].append(pair)

    def warm() -> None:
        for number, (*_, timers) in enumerate(stages):
            for value, (timer, *_) in timers.items():
                samples[number, value, "warm"].append([timer.run() for _ in range(2)][-1])

    probe, probe_work = peak_probe()
    calls = {"peak": probe, "whole": lambda: fast(x), "layers": profile, "warm": warm}
    spreads = time_interleaved(calls, budget=4, min_rounds=9)
    peak, rows = probe_work / spreads["peak"].median, []
    for number, (_, ready, stage, _, timers) in enumerate(stages):
        flow = ready.executable.flow
        for place, value in enumerate(stage.values):
            ms, waiting = (
                1e3 * statistics.median(s) for s in zip(*samples[number, place], strict=True)
            )
            row = {"layer": type(flow.operations[value]).__name__, "ms": ms, "waiting": waiting}
            alone, arithmetic = ms - waiting, 0.0
            if value in timers:
                _, method, work, images = timers[value]
                row |= {"layer": flow.operations[value].name, "runs as": method}
                alone = (
                    1e3 * statistics.median(samples[number, value, "warm"]) * flow.batch / images
                )
                arithmetic = 1e3 * work * flow.batch / images / peak
            parts = {"arithmetic": arithmetic, "staging": alone - arithmetic}
            rows.append(row | parts | {"memory": ms - waiting - alone})
    return rows, peak, spreads["whole"].median


def programs(run: RegionRun) -> list[tuple]:
    """Each with its buffers, and with its convolutions built a second time to run alone."""
    backend, ready = cpu_backend(), run.node.runner.ready_for(*run.shapes)
    flow, found = ready.executable.flow, []
    plan = next(plan for plan in run.node.runner.plans if plan.input_shapes == run.shapes)
    for stage in (each for each in ready.executable.stages if each.native):
        types = [flow.types[value] for value in (*stage.inputs, *stage.outputs)]
        timers = {}
        for value, spec in backend.layer_specs(flow).items():
            if value in stage.values:
                weight, bias = flow.operations[value].weights()
                choice, routine = backend.build_nearest(plan.choices[value], spec, weight, bias)
                work = backend.find(choice).multiply_adds(spec, density_of(weight), choice.tiling)
                work /= 4 // spec.narrow.layer.element.itemsize if spec.narrow else 1
                timer = backend.timer(routine, sample_maps(routine.types[:-1], spec.batch), {})
                words = [choice.implementation, choice.method, *list(choice.tiling.values())[:3]]
                timers[value] = timer, " ".join(map(str, words)), work, spec.batch
        found.append(
            (run, ready, stage, as_in_arena(types, sample_maps(types, flow.batch)), timers)
        )
    return found


if __name__ == "__main__":
    typer.run(main)
