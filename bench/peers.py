"""convswap against the fastest of its peers, on the same weights and threads.

    python bench/peers.py resnet50 --prune 0.5 --batch-sizes 1,8

It needs the `bench` extra. `convswap bench models --against` runs the same code.
"""

from __future__ import annotations

import statistics
import sys
from typing import Annotated

import typer

from convswap.cli import options, pruning_options
from convswap.cli.bench import options as bench
from convswap.cli.bench.model_sweep import ModelSweep
from convswap.cli.bench.models import model_notes
from convswap.cli.bench.output import (
    Results,
    Row,
    in_milliseconds,
    print_notes,
    print_table,
    ratio,
    shown,
)
from convswap.report.text import printable
from convswap.support.errors import ConvswapError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...")] = None,
    batch_sizes: bench.BatchSizes = "1,8",
    peers: Annotated[str, typer.Option(metavar="LIST")] = ",".join(bench.PEERS[:-1]),
    budget: bench.CellBudget = 10.0,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    input_size: options.OneInputSize = None,
    prune: options.Prune = None,
    calibration: pruning_options.Calibration = None,
    uniform: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="Zero this share of every conv but the stem, by magnitude. For speed only.",
            callback=bench.check_share,
            rich_help_panel=options.PRUNING_PANEL,
        ),
    ] = None,
    force: options.Force = None,
    rules: options.Rules = None,
    threads: options.Threads = None,
    json_path: options.JsonPath = None,
    csv_path: options.CsvPath = None,
) -> None:
    sweep = ModelSweep(
        batch_sizes=bench.whole_numbers("--batch-sizes", batch_sizes),
        peers=bench.names_among("--peers", "peer", peers, bench.PEERS),
        budget=budget,
        weights=weights,
        random_weights=random_weights,
        size=None if input_size is None else options.parse_input_size(input_size),
        prune=prune,
        calibration=calibration,
        uniform=uniform,
        exact={"force": force, "rules": rules},
    )
    subjects = list(dict.fromkeys(names or ["resnet50"]))
    sweep.check(subjects)
    results = Results.start("peers", "cpu", threads, json_path, csv_path, sweep.peers)
    notes = sweep.run(subjects, results)
    lines = side_by_side(results.rows)
    means = geometric_means(lines)
    results.summary = {"geometric_means": means}

    results.print_environment()
    columns = {"model": shown("model"), "batch": shown("batch")}
    columns["zeros"] = shown("sparsity", "{:.0%}")
    columns |= {f"{name} ms": in_milliseconds(name) for name in (*sweep.peers, "convswap")}
    columns |= {"over eager": shown("speedup", "{:.2f}x")} if "eager" in sweep.peers else {}
    columns["over the fastest peer"] = ratio("over_fastest_peer")
    print_table(columns, lines)
    summary = (
        f"Batch {mean['batch']}: geometric mean {mean['geometric_mean']:.2f}x over the fastest "
        f"peer, lowest {mean['lowest']:.2f}x, from {mean['models']} of {len(subjects)} models."
        for mean in means
    )
    print_notes([*summary, *notes, *model_notes(results.rows)])
    results.finish()


def side_by_side(rows: list[Row]) -> list[Row]:
    """convswap's row of each model and batch size, with every engine's seconds under its name."""
    lines: dict[tuple[str, int], Row] = {}
    for row in rows:
        if "batch" in row:
            line = lines.setdefault((row["model"], row["batch"]), {})
            line |= {row["engine"]: row.get("seconds")} | ({} if row["peer"] else row)
    return list(lines.values())


def geometric_means(lines: list[Row]) -> list[Row]:
    ratios: dict[int, list[float]] = {}
    for line in lines:
        if "over_fastest_peer" in line:
            ratios.setdefault(line["batch"], []).append(line["over_fastest_peer"])
    return [
        {
            "batch": batch,
            "models": len(each),
            "geometric_mean": statistics.geometric_mean(each),
            "lowest": min(each),
        }
        for batch, each in ratios.items()
    ]


if __name__ == "__main__":
    try:
        app()
    except ConvswapError as error:
        sys.exit(f"error: {printable(str(error))}")
