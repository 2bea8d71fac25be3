"""What pruning costs in top-1, how long it takes, and what the same weights gain in speed.

    python bench/accuracy.py resnet50 resnet18 --calibration DIR --eval DIR --weights-dir pruned

Prints a row for each model and sparsity. One whose weights are in --weights-dir is not
pruned or evaluated again, so that its speedups can be measured anew in a fraction of the time.
"""

import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import nn

import convswap
from convswap.compress.data.batches import Batch, Signature
from convswap.compress.data.evaluation import EvaluationData
from convswap.compress.data.preprocessing import find_preprocessing
from convswap.frontend.capture.inputs import example_for
from convswap.models import load_model
from convswap.models.checkpoints import read_checkpoint, write_checkpoint
from convswap.search.evaluator import Comparison
from convswap.support.progress import silent
from convswap.support.text import printable

ROWS = ("builtin-0.5", "photos-0.5", "photos-0.7", "photos-0.8")
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
def main(
    names: Annotated[list[str], typer.Argument(metavar="MODEL...")],
    weights_dir: Annotated[Path, typer.Option(help="Where each row's weights and figures stay.")],
    calibration: Annotated[Path | None, typer.Option(help="Photographs to calibrate on.")] = None,
    eval_folder: Annotated[Path | None, typer.Option("--eval", help="Labelled images.")] = None,
    rows: Annotated[str, typer.Option(help="Each is builtin-X or photos-X.")] = ",".join(ROWS),
    speed: Annotated[bool, typer.Option(help="Time the optimised model at batch 1 and 8.")] = True,
    seed: int = 0,
) -> None:
    sources = {"builtin": "builtin", "photos": calibration}
    wanted = [row.partition("-")[::2] for row in rows.split(",")]
    for kind, amount in wanted:
        if kind not in sources or not amount.replace(".", "", 1).isdecimal():
            raise typer.BadParameter(f"a row is like {ROWS[0]} or {ROWS[1]}", param_hint="--rows")
    weights_dir.mkdir(parents=True, exist_ok=True)
    print("| model | sparsity | calibration | top-1 | points lost (95% interval) ", end="")
    print("| pruning time | speedup over eager, batch 1 / 8 |\n" + "|---" * 7 + "|")
    for name in names:
        original = load_model(name).module
        for kind, amount in wanted:
            weights = weights_dir / f"{name.replace('/', '_')}-{kind}-{amount}.pt"
            record = Path(f"{weights}.json")
            if weights.exists():
                pruned = load_model(name).module
                pruned.load_state_dict(read_checkpoint(weights))
                figures = json.loads(record.read_text()) if record.exists() else {}
            else:
                if sources[kind] is None:
                    raise typer.BadParameter("the photos rows need it", param_hint="--calibration")
                start = time.perf_counter()
                pruned = convswap.prune(
                    original, float(amount), calibration=sources[kind], seed=seed
                )
                figures = {"seconds": time.perf_counter() - start}
                write_checkpoint(pruned, weights)
                record.write_text(json.dumps(figures))
            if eval_folder and figures.get("data") != str(eval_folder):
                figures |= accuracy(original, pruned, eval_folder)
                record.write_text(json.dumps(figures))
            gains = " / ".join(speedup(pruned, batch) for batch in (1, 8)) if speed else "-"
            print(f"| {name} | {amount} | {kind} | {cells(figures)} | {gains} |", flush=True)


@torch.no_grad()
def accuracy(original: nn.Module, pruned: nn.Module, folder: Path) -> dict:
    example = example_for(original)
    signature = Signature(Batch(example.args, example.kwargs), original)
    preprocessing = find_preprocessing(original, example.image.shape, None, None)
    data = EvaluationData(folder, None, original, signature, preprocessing, silent)
    comparison = Comparison()
    for batch in data.batches():
        before, after = (batch.matching(model).call(model) for model in (original, pruned))
        comparison.add(batch, before, after)
    return dataclasses.asdict(comparison.accuracy(str(folder)))


def speedup(pruned: nn.Module, batch: int) -> str:
    example = torch.randn(batch, *example_for(pruned).image.shape[1:])
    return f"{convswap.optimize(pruned, example).report.to_dict()['speedup']:.2f}x"


def cells(figures: dict) -> str:
    seconds = f"{figures['seconds']:.0f} s" if "seconds" in figures else "-"
    if not (top1 := figures.get("top1")):
        return f"- | - | {seconds}"
    low, high = top1["drop_interval"]
    return (
        f"{top1['before']:.2f} to {top1['after']:.2f} | "
        f"{top1['drop']:.2f} ({low:.1f} to {high:.1f}) | {seconds}"
    )


if __name__ == "__main__":
    try:
        app()
    except convswap.ConvswapError as error:
        sys.exit(f"error: {printable(str(error))}")
