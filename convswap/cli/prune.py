"""`convswap prune`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from convswap.cli import options, pruning_options
from convswap.cli.machine import use_machine
from convswap.cli.outputs import announce, check_distinct
from convswap.report.progress import progress_bars
from convswap.report.text import json_text
from convswap.support.errors import InputError
from convswap.support.files import write_text

Output = Annotated[
    Path,
    options.output_option(
        "-o", "--output", help="The checkpoint: safetensors if the name ends so, else torch's."
    ),
]


def prune(
    model: options.Model,
    output: Output,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    input_size: options.OneInputSize = None,
    amount: options.Prune = None,
    pattern: pruning_options.Pattern = None,
    max_drop: pruning_options.MaxDrop = None,
    keep: pruning_options.Keep = None,
    prune_layers: pruning_options.PruneLayers = None,
    calibration: pruning_options.Calibration = None,
    eval_folder: pruning_options.Eval = None,
    classes: pruning_options.Classes = None,
    mean: pruning_options.Mean = None,
    std: pruning_options.Std = None,
    seed: pruning_options.Seed = 0,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    json: options.JsonPath = None,
) -> None:
    """Prune a model and write an ordinary checkpoint, which loads without convswap."""
    request = pruning_options.PruningFlags(
        amount,
        pattern,
        max_drop,
        keep,
        prune_layers,
        calibration,
        eval_folder,
        classes,
        mean,
        std,
        seed,
    )
    if not request.prunes:
        raise InputError("say how much to prune: --prune 0.5, --pattern 2:4 or --max-drop 1")
    arguments = request.arguments()
    check_distinct({"--weights": weights, "--classes": classes, "--output": output, "--json": json})
    use_machine(device, threads)

    import convswap
    from convswap.cli.workload import prepare
    from convswap.compress.prune import prune_with_summary
    from convswap.frontend.module.wrapper import model_of
    from convswap.models.checkpoints import write_checkpoint
    from convswap.report.data import REPORT_VERSION
    from convswap.report.terminal import print_pruning

    workload = prepare(
        model, weights, random_weights, [input_size] if input_size else [], 1, device
    )
    with progress_bars() as progress:
        if max_drop is None:
            pruned, summary = prune_with_summary(
                workload.loaded.module,
                amount,
                example_inputs=workload.example,
                progress=progress,
                **arguments,
            )
        else:  # the search ranks its candidates by their speed once optimised
            fast = convswap.optimize(
                workload.loaded.module, workload.example, progress=progress, **arguments
            )
            assert fast.report.pruning is not None
            pruned, summary = model_of(fast), fast.report.pruning
    summary = replace(summary, warnings=workload.loaded.warnings + summary.warnings)
    try:
        print_pruning(summary, workload.loaded.notes)
    finally:  # a pager that was closed early must not cost the files
        write_checkpoint(pruned, output)
        announce(output)
        if json is not None:
            record = {"version": REPORT_VERSION, "model": model, "pruning": summary}
            write_text(json, json_text(record))
            announce(json)
