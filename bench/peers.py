"""convswap against the fastest of its peers, on the same weights and threads.

    python bench/peers.py resnet50 --prune 0.5 --batch-sizes 1,8
    python bench/peers.py resnet50 --precision int8 --calibration photos/ --eval val/

It needs the `bench` extra. `convswap bench models --against` runs the same code.
"""

import statistics
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from convswap.cli import options
from convswap.cli.bench import options as bench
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
from convswap.support.errors import ConvswapError
from convswap.support.text import printable

FLOAT_PEERS = bench.PEERS[:-1]
INT8_PEERS = (*bench.INT8_PEERS, "openvino-default")
ALL_PEERS = (*bench.PEERS, *bench.INT8_PEERS)


class Precision(StrEnum):
    int8 = "int8"
    bfloat16 = "bfloat16"
    auto = "auto"


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...")] = None,
    batch_sizes: bench.BatchSizes = "1,8",
    peers: Annotated[
        str | None, typer.Option(metavar="LIST", help=f"Some of {', '.join(ALL_PEERS)}.")
    ] = None,
    precision: Annotated[
        Precision | None,
        typer.Option(
            help="Compare int8 with the int8 peers, and the others with OpenVINO as it comes."
        ),
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Keeps the peers' quantised models and quantising times for later runs.",
            file_okay=False,
        ),
    ] = None,
    budget: bench.CellBudget = 10.0,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    input_size: options.OneInputSize = None,
    prune: options.Prune = None,
    max_drop: options.MaxDrop = None,
    calibration: options.Calibration = None,
    eval_folder: options.Eval = None,
    uniform: Annotated[
        float | None,
        options.lossy_option(
            "--uniform FRACTION",
            "Zero this share of every conv but the stem, by magnitude. For speed only.",
            callback=bench.check_share,
        ),
    ] = None,
    force: options.Force = None,
    rules: options.Rules = None,
    threads: options.Threads = None,
    json_path: options.JsonPath = None,
    csv_path: options.CsvPath = None,
) -> None:
    if peers is None:
        peers = ",".join(INT8_PEERS if precision in ("int8", "auto") else FLOAT_PEERS)
    sweep = bench.ModelSweep(
        names=list(dict.fromkeys(names or ["resnet50"])),
        batch_sizes=bench.whole_numbers("--batch-sizes", batch_sizes),
        peers=bench.names_among("--peers", "peer", peers, ALL_PEERS),
        budget=budget,
        weights=weights,
        random_weights=random_weights,
        size=None if input_size is None else options.parse_input_size(input_size),
        prune=prune,
        calibration=calibration,
        uniform=uniform,
        exact={"force": force, "rules": rules},
        precision=precision and precision.value,
        max_drop=max_drop,
        eval_folder=eval_folder,
        cache=cache and cache.expanduser(),
    )
    packages = [peer.partition("-")[0] for peer in sweep.peers]
    packages += ["nncf"] * ("openvino-int8" in sweep.peers)
    results = Results("peers", "cpu", threads, json_path, csv_path, packages)

    from convswap.cli.bench.model_sweep import run_sweep  # which imports torch

    notes = run_sweep(sweep, results)
    lines = side_by_side(results.rows)
    means = geometric_means(lines)
    results.summary = {"geometric_means": means}

    results.print_environment()
    columns = {"model": shown("model"), "batch": shown("batch")}
    columns["zeros"] = shown("sparsity", "{:.0%}")
    columns |= {f"{name} ms": in_milliseconds(name) for name in (*sweep.peers, "convswap")}
    columns |= {"over eager": shown("speedup", "{:.2f}x")} if "eager" in sweep.peers else {}
    rival = "peer" if precision is None else "int8 peer" if precision == "int8" else "default peer"
    columns[f"over the fastest {rival}"] = ratio("over_fastest_peer")
    print_table(columns, lines)
    if sweep.compresses or sweep.has_int8_peers or eval_folder:
        print_engines(results.rows)
    summary = (
        f"Batch {mean['batch']}: geometric mean {mean['geometric_mean']:.2f}x over the fastest "
        f"{rival}, lowest {mean['lowest']:.2f}x, "
        f"from {mean['models']} of {len(sweep.names)} models."
        for mean in means
    )
    print_notes([*summary, *notes, *lossy_notes(results.rows), *model_notes(results.rows)])
    results.finish()


def print_engines(rows: list[Row]) -> None:
    """A line for each model and engine: convswap's speed over it, and what it costs."""
    lines: dict[tuple[str, str], Row] = {}
    for row in (row for row in rows if "seconds" in row):
        lines.setdefault((row["model"], row["engine"]), dict(row))
    for row in rows:
        for peer, speedup in row.get("over_peers", {}).items():
            lines[row["model"], peer][f"over {row['batch']}"] = speedup
    columns = {"model": shown("model"), "engine": shown("engine")}
    for batch in dict.fromkeys(row["batch"] for row in rows if "batch" in row):
        columns[f"convswap over it, batch {batch}"] = shown(f"over {batch}", "{:.2f}x")
    columns["quantising s"] = shown("quantize_seconds", "{:.1f}")
    columns["CPU s"] = shown("quantize_cpu_seconds", "{:.1f}")
    columns["top-1"] = shown("top1", "{:.2f}")
    columns["same prediction"] = shown("agreement", "{:.1%}")
    columns["mean KL"] = shown("kl_divergence", "{:.4f}")
    print_table(columns, list(lines.values()), text_columns=2)


def lossy_notes(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        if row.get("original_top1") is not None:
            yield (
                f"{row['model']}: the original's top-1 is {row['original_top1']:.2f} on "
                f"{row['eval_images']} images."
            )
        if "float_type" in row:
            yield f"openvino-default ran in {row['float_type']}, and counts as the default peer."
        if row.get("cached"):
            yield "Peers' models and quantising times were read from the cache."
        if "quantize_seconds" in row and not row["peer"]:
            yield (
                "convswap's quantising time is its whole optimize call, with reading the images "
                "and planning. The peers' is their quantiser's alone."
            )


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
