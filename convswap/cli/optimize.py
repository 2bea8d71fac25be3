"""`convswap optimize` and `convswap prune`."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from convswap.cli import options
from convswap.cli.outputs import announce, check_distinct, file_facts, write_reports
from convswap.support.errors import InputError
from convswap.support.files import write_text
from convswap.support.progress import announcer, progress_bars
from convswap.support.text import Fact, json_text

Output = Annotated[
    Path | None, options.output_option("-o --output PATH", "Save the result, for convswap.load.")
]


def optimize(
    context: typer.Context,
    model: options.Model,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    input_size: options.InputSize = None,
    batch_size: options.BatchSize = 1,
    precision: options.Precision = None,
    prune: options.Prune = None,
    pattern: options.Pattern = None,
    max_drop: options.MaxDrop = None,
    keep: options.Keep = None,
    prune_layers: options.PruneLayers = None,
    calibration: options.Calibration = None,
    eval_data: options.Eval = None,
    baseline: options.Baseline = None,
    classes: options.Classes = None,
    mean: options.Mean = None,
    std: options.Std = None,
    seed: options.Seed = 0,
    force: options.Force = None,
    rules: options.Rules = None,
    compress_rate: options.CompressRate = None,
    preserve_energy: options.PreserveEnergy = None,
    next_power2: options.NextPower2 = False,
    device: options.Device = "cpu",
    dtype: options.Dtype = "float32",
    threads: options.Threads = None,
    layers: options.Layers = False,
    output: Output = None,
    json: options.JsonPath = None,
    html: options.HtmlPath = None,
    csv: options.CsvPath = None,
) -> None:
    """Give each convolution its fastest correct implementation, and report the speedup."""
    recipe = options.recipe_of(context)
    if precision == "int8" and (device, dtype) != ("cpu", "float32"):
        raise InputError("--precision int8 needs --device cpu and --dtype float32")
    if precision and dtype != "float32":
        raise InputError(f"--precision {precision} needs --dtype float32")
    outputs = {"--output": output, "--json": json, "--html": html, "--csv": csv}
    check_distinct({"--baseline": baseline, **outputs})
    check_distinct({"--weights": weights, "--rules": rules, "--classes": classes, **outputs})

    from convswap.api import follow
    from convswap.cli.workload import prepare, use_machine
    from convswap.formats.saving.writing import write
    from convswap.report.terminal import print_report

    use_machine(device, threads)
    workload = prepare(model, weights, random_weights, input_size, batch_size, device, dtype)
    with progress_bars() as progress:
        untrained = workload.loaded.random_weights
        recipe = replace(recipe, progress=progress, announce=announcer(), untrained=untrained)
        fast = follow(recipe, workload.loaded.module, workload.example, workload.further_shapes)
    fast.report = replace(
        fast.report,
        model=model,
        notes=workload.loaded.notes + fast.report.notes,
        warnings=workload.loaded.warnings + fast.report.warnings,
    )
    with ExitStack() as afterwards:  # neither a full disk nor a closed pager may cost the rest
        file: list[Fact] = []
        afterwards.callback(write_reports, fast.report, json, html, csv)
        afterwards.callback(print_report, fast.report, layers, file)
        if output is not None:
            announce(output, note=write(fast, output))
            file += file_facts(output)


Checkpoint = Annotated[
    Path,
    options.output_option(
        "-o --output PATH", "The checkpoint: safetensors if the name ends so, else torch's."
    ),
]


def prune(
    context: typer.Context,
    model: options.Model,
    output: Checkpoint,
    weights: options.Weights = None,
    random_weights: options.RandomWeights = False,
    input_size: options.OneInputSize = None,
    prune: options.Prune = None,
    pattern: options.Pattern = None,
    max_drop: options.MaxDrop = None,
    keep: options.Keep = None,
    prune_layers: options.PruneLayers = None,
    calibration: options.Calibration = None,
    eval_data: options.Eval = None,
    classes: options.Classes = None,
    mean: options.Mean = None,
    std: options.Std = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    json: options.JsonPath = None,
) -> None:
    """Prune a model and write an ordinary checkpoint, which loads without convswap."""
    if (prune, pattern, max_drop) == (None, None, None):
        raise InputError("say how much to prune: --prune 0.5, --pattern 2:4 or --max-drop 1")
    recipe = options.recipe_of(context)
    check_distinct({"--weights": weights, "--classes": classes, "--output": output, "--json": json})

    from convswap.api import follow
    from convswap.cli.workload import prepare, use_machine
    from convswap.frontend.module.wrapper import model_of
    from convswap.models.checkpoints import write_checkpoint
    from convswap.report.data import REPORT_VERSION
    from convswap.report.terminal import print_pruning
    from convswap.search.pruning import prune_with_summary

    use_machine(device, threads)
    workload = prepare(
        model, weights, random_weights, [input_size] if input_size else [], 1, device
    )
    with progress_bars() as progress:
        recipe = replace(recipe, progress=progress)
        if max_drop is None:
            pruned, summary = prune_with_summary(workload.loaded.module, recipe, workload.example)
        else:  # the search ranks its candidates by their speed once optimised
            fast = follow(recipe, workload.loaded.module, workload.example)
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
