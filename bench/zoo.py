"""Optimise one small model from each family, and record what happened.

    python bench/zoo.py --force shift --untuned   # parity, and the share of conv time replaced
    python bench/zoo.py --force shift --untuned --export   # parity, and which ones export
    python bench/zoo.py --quick                    # speed, with the planner choosing

Results go to a file, a line per model, and a second run carries on where the first stopped.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import convswap
from convswap.benchmarks.comparison import enliven
from convswap.compiler.inventory import RegionInventory, conv_calls
from convswap.compiler.parity import check_parity
from convswap.compiler.reporting import profile
from convswap.compiler.timing import time_models
from convswap.frontend.capture.inputs import default_shape, example_for
from convswap.frontend.module.forward import Plans
from convswap.frontend.module.wrapper import assemble, implementations, plain_copy
from convswap.frontend.sizes import trace_sizes
from convswap.ir.plan import Choice, RegionPlan
from convswap.models import load_model
from convswap.report.public import Report
from convswap.support.errors import first_line

NAMES = Path(__file__).with_name("zoo.txt")
# Timing one model against itself on a shared machine differs by about this much.
NOISE = 0.95
DETECTIONS = 8

Record = dict[str, Any]


def prepare(name: str, side: int) -> tuple[nn.Module, Tensor]:
    """Random weights that act like trained ones; Hugging Face's models come with their own."""
    torch.manual_seed(0)
    loaded = load_model(name, random_weights=not name.startswith("hf:"))
    model = loaded.module.eval()
    shrink_detector(model, side)
    channels, height, width = default_shape(model)[0]
    x = torch.randn(1, channels, side or height, side or width)
    try:
        with torch.no_grad():
            model(x)
    except (AssertionError, RuntimeError):  # it takes only the size that it was made for
        x = torch.randn(1, channels, height, width)
    if loaded.random_weights:
        open_residual_branches(model)
        enliven(model, x)
    return model, x


@torch.no_grad()
def open_residual_branches(model: nn.Module) -> None:
    """Layer scales start at or near zero, which would hide whole branches from parity."""
    for name, parameter in model.named_parameters():
        if "bias" not in name and parameter.abs().max() < 1e-3:
            is_weight = sum(size > 1 for size in parameter.shape) > 1
            parameter.normal_(0, parameter[0].numel() ** -0.5 if is_weight else 0.2)


def shrink_detector(model: nn.Module, side: int) -> None:
    """torchvision's detectors enlarge any input to 800 pixels, then examine 1000 boxes."""
    if side and hasattr(model, "transform") and not model.transform.fixed_size:
        model.transform.min_size, model.transform.max_size = (side,), side
        if hasattr(model, "rpn"):
            model.rpn._post_nms_top_n["testing"] = model.roi_heads.detections_per_img = DETECTIONS


def replaced_share(model: nn.Module, fast: nn.Module, x: Tensor) -> float:
    """Of the time that eager spends in convolutions, the part that no longer runs in PyTorch."""
    runs = [conv_calls(model, example_for(model, x)) for _ in range(3)]
    ran = implementations(fast, x)
    total = replaced = 0.0
    for calls in zip(*runs, strict=True):
        if calls[0].operation == "linear":  # such as those of a transformer behind the backbone
            continue
        seconds = min(call.seconds for call in calls)
        total += seconds
        if match := next((each for each in ran if each[0] == calls[0].name), None):
            ran.remove(match)
            replaced += seconds * (match[1] != "torch")
    return replaced / total


def tuned(model: nn.Module, x: Tensor, force: str | None) -> tuple[nn.Module, Record]:
    fast = convswap.optimize(model, x, force=force)
    report = fast.report
    return fast, {
        "parity": report.parity.passed and "parity" not in report.kept_original,
        "max_error": report.parity.max_error,
        "reverted": [r.name for r in report.layers if any(c.failed_parity for c in r.candidates)],
        "kept_original": report.kept_original,
        "export_blockers": report.export_blockers,
        "skipped": {each.name: each.reason for each in report.skipped},
    }


def untuned(model: nn.Module, x: Tensor, force: str) -> tuple[nn.Module, Record]:
    """`optimize` without the planner, which takes most of its time: each layer's first tiling."""
    example = example_for(model, x)
    traces = trace_sizes(model, [example], example)
    inventory = RegionInventory(model, traces.all, [example])
    plans: list[Plans] = [[[] for _ in regions] for regions in inventory.regions]
    for visit in dict.fromkeys(inventory.visits[0]):
        convs = inventory.sites[visit.trace, visit.index].region.convs
        plan = RegionPlan(visit.shapes, dict.fromkeys(convs, Choice(force, "")))
        plans[visit.trace][visit.index].append(plan)
    reached = [regions if all(regions) else [] for regions in plans]
    fast = assemble(plain_copy(model, share_parameters=True), traces.all, reached, example)
    parity = check_parity(fast, model, example)
    fast.report = Report(type(model).__name__, example.shapes, (), parity)
    return fast, {
        "parity": parity.passed,
        "max_error": parity.max_error,
        "kept_original": "",
        "skipped": {**traces.refusals, **inventory.left},
        "export_blockers": traces.export_blockers,
    }


def export_failure(fast: nn.Module) -> str:
    """Empty if it exports, which includes running the library against the model."""
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="error", category=UserWarning),
    ):
        try:
            convswap.export(fast, folder)
        except (convswap.ConvswapError, UserWarning) as error:
            return str(error).partition(". Optimise and export")[0]
    return ""


def measure(name: str, options: argparse.Namespace) -> Record:
    model, x = prepare(name, options.size)
    fast, found = (untuned if options.untuned else tuned)(model, x, options.force)
    if options.export:
        return {**found, "export": export_failure(fast)}
    # Timed afresh, since the report's own figure decided what was returned.
    times = time_models({"eager": model, "fast": fast}, example_for(model, x), budget=0.3)
    speedup = times["fast"].speedup_over(times["eager"]).median
    share = replaced_share(model, fast, x)
    native = profile(fast, example_for(model, x)).native_share
    return {"input": list(x.shape), **found, "share": share, "native": native, "speedup": speedup}


def listed_models(quick: bool) -> list[str]:
    text = NAMES.read_text()
    lines = (text.partition("# Slow")[0] if quick else text).splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def read_results(path: Path, settings: Record) -> dict[str, Record]:
    """The last line for each model that was run with these settings."""
    lines = path.read_text().splitlines() if path.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("}")]
    return {record["model"]: record for record in records if record["settings"] == settings}


def append(path: Path, record: Record) -> None:
    with path.open("a") as file:
        print(json.dumps(record), file=file)


def describe(record: Record) -> str:
    if "error" in record:
        return f"{record['model']:50} FAILED  {record['error']}"
    if "export" in record:
        blockers = record["export"] or "exports"
        return f"{record['model']:50} error {record['max_error']:7.1e}  {blockers}"
    return (
        f"{record['model']:50} error {record['max_error']:7.1e}  replaced {record['share']:4.0%}"
        f"  {record['speedup']:5.2f}x  {record['seconds']:4.0f} s  {record['kept_original']}"
    )


def summarise(records: list[Record], forced: bool) -> bool:
    """Print the totals, and say whether every model did what it must."""
    done = [record for record in records if "error" not in record]
    faults = {
        "crashed": [r for r in records if "error" in r],
        "failed parity": [r for r in done if not r["parity"]],
    }
    if not forced:
        faults["had a layer reverted for parity"] = [r for r in done if r["reverted"]]
        faults["are slower than eager"] = [r for r in done if r["speedup"] < NOISE]
    print(f"\n{len(done)} of {len(records)} architectures ran")
    for what, found in faults.items():
        print(f"{len(found)} {what}", *(record["model"] for record in found))
    if done and "export" in done[0]:
        print(f"{sum(not record['export'] for record in done)} export")
    elif done:
        share = statistics.median(record["share"] for record in done)
        speedups = sorted(record["speedup"] for record in done)
        print(f"median share of conv time replaced: {share:.1%}")
        native = statistics.median(record.get("native") or 0 for record in done)
        print(f"median share of a call in generated code: {native:.1%}")
        print(
            f"speedup over eager: median {statistics.median(speedups):.2f}x, "
            f"from {speedups[0]:.2f}x to {speedups[-1]:.2f}x"
        )
    return not any(faults.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"default: those in {NAMES.name}")
    parser.add_argument("--force", help="the implementation to use wherever it is valid")
    parser.add_argument("--untuned", action="store_true", help="with --force: time no tilings")
    parser.add_argument("--export", action="store_true", help="export each, in place of timing it")
    parser.add_argument("--quick", action="store_true", help="leave out the slow models")
    parser.add_argument("--size", type=int, default=64, help="image side; 0 for each model's own")
    parser.add_argument("--results", type=Path, default=Path("zoo-results.jsonl"))
    parser.add_argument("--retry", action="store_true", help="run again the models that crashed")
    options = parser.parse_args()
    if options.untuned and not options.force:
        parser.error("--untuned needs --force")
    names = options.models or listed_models(options.quick)
    settings = {name: getattr(options, name) for name in ("force", "untuned", "size", "export")}
    settings["threads"] = torch.get_num_threads()
    results = read_results(options.results, settings)
    for name in names:
        if name not in results or (options.retry and "error" in results[name]):
            record: Record = {"model": name, "settings": settings}
            append(options.results, {**record, "error": "the process ended during this model"})
            start = time.perf_counter()
            try:
                record |= measure(name, options)
            except Exception as error:
                traceback.print_exc()
                record["error"] = first_line(error)
            results[name] = {**record, "seconds": time.perf_counter() - start}
            append(options.results, results[name])
        print(describe(results[name]), flush=True)
    return 0 if summarise([results[name] for name in names], options.force is not None) else 1


if __name__ == "__main__":
    sys.exit(main())
