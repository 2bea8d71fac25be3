"""`convswap bench models`."""

import importlib.util
from collections.abc import Sequence
from typing import Annotated

import typer

from convswap.cli import options
from convswap.cli.bench import options as bench
from convswap.cli.bench.output import (
    Results,
    Row,
    figure,
    in_milliseconds,
    print_notes,
    print_table,
    ratio,
    reasons,
    shown,
)

DEFAULT_MODELS = (
    *("squeezenet1_1", "alexnet", "resnet50", "resnet152", "resnext50_32x4d"),
    *("resnext101_32x8d", "vgg11", "wide_resnet50_2", "wide_resnet101_2"),
)
MEAN_ERROR_THRESHOLD = 1e-3


def models(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="Models as `convswap optimize` takes them, or files that it saved. "
            f"By default {', '.join(DEFAULT_MODELS)}.",
        ),
    ] = None,
    batch_sizes: bench.BatchSizes = "1,2,4,8,16,32,64,128",
    budget: bench.CellBudget = 10.0,
    against: Annotated[
        bool, typer.Option("--against", help="Also time the other engines that are installed.")
    ] = False,
    peers: Annotated[
        str | None,
        typer.Option(metavar="LIST", help=f"Time these of them: {', '.join(bench.PEERS[1:])}."),
    ] = None,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    input_size: options.OneInputSize = None,
    prune: options.Prune = None,
    calibration: options.Calibration = None,
    force: options.Force = None,
    rules: options.Rules = None,
    compress_rate: options.CompressRate = None,
    preserve_energy: options.PreserveEnergy = None,
    next_power2: options.NextPower2 = False,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    dtype: options.Dtype = "float32",
    json_path: options.JsonPath = None,
    csv_path: options.CsvPath = None,
) -> None:
    """Time whole models, original against rewritten, at several batch sizes."""
    chosen = bench.names_among("--peers", "peer", peers, bench.PEERS) if peers is not None else []
    absent = [p for p in bench.PEERS[3:] if importlib.util.find_spec(p.partition("-")[0]) is None]
    if against and not chosen:
        chosen = [peer for peer in bench.PEERS if peer not in absent]
    exact = {"force": force, "rules": rules, "next_power2": next_power2}
    sweep = bench.ModelSweep(
        names=list(dict.fromkeys(names or DEFAULT_MODELS)),
        batch_sizes=bench.whole_numbers("--batch-sizes", batch_sizes),
        peers=["eager", *chosen],
        budget=budget,
        weights=weights,
        random_weights=random_weights,
        size=None if input_size is None else options.parse_input_size(input_size),
        device=device,
        dtype=dtype,
        prune=prune,
        calibration=calibration,
        exact={name: value for name, value in exact.items() if value},
        lossy=bench.lossy_options(compress_rate, preserve_energy),
    )
    results = Results("models", device, threads, json_path, csv_path, sweep.peers)

    from convswap.cli.bench.model_sweep import run_sweep

    notes = run_sweep(sweep, results)
    if against and peers is None and absent:
        notes.append(f"Not installed: {', '.join(absent)}.")

    results.print_environment()
    columns = {
        "model": shown("model"),
        "engine": shown("engine"),
        "batch": shown("batch"),
        "ms": in_milliseconds("seconds"),
        "images/s": figure("samples_per_second"),
        "speedup": ratio("speedup"),
        "parity": _parity,
        "mean rel. error": _mean_error,
    }
    print_table(columns, [row for row in results.rows if "batch" in row], text_columns=2)
    print_notes([*notes, *model_notes(results.rows)])
    results.finish()


def model_notes(rows: Sequence[Row]) -> list[str]:
    """What really ran, and why cells are empty."""
    ran = [row | {"reason": _what_ran(row)} for row in rows if "implementations" in row]
    lacking = [
        row | {"reason": f"ran {row['variant']}"}
        for row in rows
        if row.get("engine") == "jittor" and "seconds" in row
    ]
    unloaded = [row for row in rows if "batch" not in row]
    cells = [*ran, *lacking, *(row for row in rows if "batch" in row)]
    return [
        *reasons(unloaded, shown("model")),
        *reasons(cells, lambda row: f"{row['model']}, {row['engine']}", shown("batch", "batch {}")),
    ]


def _what_ran(row: Row) -> str:
    if counts := row["implementations"]:
        return "ran " + ", ".join(f"{count} {name}" for name, count in counts.items())
    return f"ran the original computation. {row.get('kept_original', '')}".strip()


def _parity(row: Row) -> str:
    if "max_error" not in row:
        return "FAILED" if row.get("passed") is False else "-"
    verdict = {True: "ok", False: "FAILED", None: "lossy"}[row.get("passed")]
    return f"{verdict} {row['max_error']:.0e}"


def _mean_error(row: Row) -> str:
    if (error := row.get("mean_relative_error")) is None:
        return "-"
    return f"{error:.0e} {'under' if error < MEAN_ERROR_THRESHOLD else 'OVER'} 1e-3"
