"""Each way to optimise one classifier, beside the peers: speed and accuracy from one run.

    python bench/modes.py resnet50 --calibration photos/ --eval val/ --cache kept/ --plot modes.png

Each mode is saved in --cache and measured as loaded, so a later run only measures.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import torch
import typer
from torch import Tensor, nn

import convswap
from convswap.benchmarks.comparison import AccuracyCheck, measure_model, peers_named
from convswap.benchmarks.engines.in_torch import Convswap
from convswap.benchmarks.plot import draw_tradeoff, new_figure
from convswap.cli import options
from convswap.cli.bench import options as bench
from convswap.cli.bench.output import Results, Row, print_notes, print_table, reasons, shown
from convswap.cli.workload import example_input
from convswap.compress.job import CompressionJob
from convswap.models import load_model
from convswap.recipe import Recipe
from convswap.support.errors import ConvswapError
from convswap.support.progress import progress_bars
from convswap.support.text import printable

PEERS = ("onnxruntime", "openvino", "openvino-default", *bench.INT8_PEERS)
MODES: dict[str, dict[str, Any]] = {
    "exact": {},
    "prune-builtin": {"prune": 0.5, "calibration": "builtin"},
    "prune": {"prune": 0.5},
    "max-drop": {"max_drop": 1},
    "bfloat16": {"precision": "bfloat16"},
    "bfloat16-prune": {"precision": "bfloat16", "prune": 0.5},
    "auto": {"precision": "auto"},
    "int8": {"precision": "int8"},
    "int8-prune": {"precision": "int8", "prune": 0.5},
    "int8-max-drop": {"precision": "int8", "max_drop": 1},
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
def main(
    name: Annotated[str, typer.Argument(metavar="MODEL")],
    calibration: Annotated[Path, typer.Option(help="Photographs to calibrate on.")],
    eval_folder: Annotated[Path, typer.Option("--eval", help="Labelled images.")],
    cache: Annotated[Path, typer.Option(help="Keeps the optimised and the quantised models.")],
    modes: Annotated[str, typer.Option(metavar="LIST")] = ",".join(MODES),
    peers: Annotated[str, typer.Option(metavar="LIST")] = ",".join(PEERS),
    batch_sizes: bench.BatchSizes = "1,8",
    budget: bench.CellBudget = 15.0,
    seed: int = 0,
    plot: Annotated[Path | None, typer.Option(help="Draw speed against loss.")] = None,
    threads: options.Threads = None,
    json_path: options.JsonPath = None,
) -> None:
    batches = bench.whole_numbers("--batch-sizes", batch_sizes)
    wanted = bench.names_among("--modes", "mode", modes, tuple(MODES))
    rivals = bench.names_among("--peers", "peer", peers, PEERS)
    figure = plot and new_figure(plot)
    results = Results("modes", "cpu", threads, json_path, None, ["onnxruntime", "openvino"])
    model = load_model(name).module
    image = example_input(model, None, 1)
    cache.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup, progress_bars() as progress:
        data = {"calibration": calibration, "eval_data": eval_folder, "progress": progress}
        ours = [
            _engine(
                mode,
                cache / f"{quote(name, '')}-{mode}-{seed}.convswap",
                model,
                image,
                batches,
                seed,
                data,
            )
            for mode in wanted
        ]
        job = CompressionJob(model, Recipe(prune=0, **data), image, cleanup)

        def photographs() -> Tensor:
            return torch.stack([load() for load in job.calibration.originals])

        engines = [*peers_named(rivals, model, photographs, cache), *ours]
        for rows in measure_model(
            model, image, engines, batches, budget, progress, AccuracyCheck(job)
        ):
            results.add(rows)
    _print(results, batches)
    if plot:
        first = [row for row in results.rows if "kl_divergence" in row]
        draw_tradeoff(figure, first, f"{name}, batch {batches[0]}", plot)
    results.finish()


def _engine(
    mode: str, path: Path, model: nn.Module, image: Tensor, batches: list[int], seed: int, data: Row
) -> Convswap:
    arguments = MODES[mode]
    if not path.exists():
        given = {"progress": data["progress"], "seed": seed}
        given |= {"calibration": data["calibration"]} if arguments else {}
        given |= {"eval_data": data["eval_data"]} if "max_drop" in arguments else {}
        shapes = [(batch, *image.shape[1:]) for batch in batches if batch != 1]
        convswap.save(convswap.optimize(model, image, shapes=shapes, **given | arguments), path)
    fast = convswap.load(path)
    engine = Convswap(mode, lambda x: fast, lossy=bool(arguments))
    engine.precision = arguments.get("precision")
    return engine


def _print(results: Results, batches: list[int]) -> None:
    lines: dict[str, Row] = {}
    for row in (row for row in results.rows if "seconds" in row):
        line = lines.setdefault(row["engine"], dict(row))
        line[f"ms {row['batch']}"] = 1000 * row["seconds"]
        if peer := row.get("fastest_peer"):  # a quotient, to agree with the times
            line[f"over {row['batch']}"] = lines[peer][f"ms {row['batch']}"] / (
                1000 * row["seconds"]
            )
    columns = {"engine": shown("engine")}
    for batch in batches:
        columns[f"ms, batch {batch}"] = shown(f"ms {batch}", "{:.1f}")
        columns[f"over the matching peer, batch {batch}"] = shown(f"over {batch}", "{:.2f}x")
    columns["top-1"] = shown("top1", "{:.2f}")
    columns["same prediction"] = shown("agreement", "{:.1%}")
    columns["mean KL"] = shown("kl_divergence", "{:.3f}")
    results.print_environment()
    print_table(columns, list(lines.values()))
    print_notes(reasons(results.rows, shown("engine")))


if __name__ == "__main__":
    try:
        app()
    except ConvswapError as error:
        sys.exit(f"error: {printable(str(error))}")
