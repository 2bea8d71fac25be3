"""From a name on the command line to measured rows, for `bench models` and bench/peers.py."""

import copy
import os
import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convswap.api import optimize
from convswap.benchmarks.cells import Row, labelled, reason_into
from convswap.benchmarks.comparison import (
    AccuracyCheck,
    enliven,
    measure_model,
    peers_named,
    prune_uniformly,
)
from convswap.benchmarks.engines.in_torch import CompressedConvswap, Convswap
from convswap.cli.bench.options import ModelSweep
from convswap.cli.bench.output import Results
from convswap.cli.options import ImageSize
from convswap.cli.workload import example_input
from convswap.compress.data.batches import takes_pictures
from convswap.compress.data.preprocessing import find_preprocessing
from convswap.compress.job import CompressionJob
from convswap.formats.saving.reading import load
from convswap.frontend.capture.inputs import example_for
from convswap.frontend.module.wrapper import example_of, plain_copy
from convswap.models import load_model
from convswap.recipe import Recipe
from convswap.report.steps import QUANTISATION
from convswap.search import pruning
from convswap.support.errors import InputError
from convswap.support.progress import Progress, progress_bars
from convswap.support.text import dtype_name

_BUILTIN_PHOTOGRAPHS = 300  # as many as NNCF takes by default
_NOISE_INPUTS = 80


class _Subject(NamedTuple):
    original: nn.Module  # before any pruning
    model: nn.Module  # what the peers get
    image: Tensor
    ours: list[Convswap]
    data: dict[str, Any]  # `calibration`, `mean` and `std`


def run_sweep(sweep: ModelSweep, results: Results) -> list[str]:
    """Add every model's rows to `results`, and return what the reader should know of them."""
    notes: list[str] = []
    with progress_bars() as progress:
        for name in sweep.names:
            failure: Row = {"model": name}
            with reason_into(failure):
                _measure(sweep, name, results, notes, progress)
            if "reason" in failure:
                results.add([failure])
    return notes


def _measure(
    sweep: ModelSweep, name: str, results: Results, notes: list[str], progress: Progress
) -> None:
    progress(name, 0, len(sweep.batch_sizes))
    if os.path.isfile(name) and not name.endswith(".py"):
        subject = _saved(sweep, name, notes)
    else:
        subject = _named(sweep, name, notes, progress)
    original, model, image, ours, data = subject
    with ExitStack() as cleanup:
        job = photographs = assess = None
        if sweep.has_int8_peers or sweep.eval_folder:
            # The job only prepares images as convswap does, so the amount does not matter.
            recipe = Recipe(prune=0, **data, eval_data=sweep.eval_folder, progress=progress)
            job = CompressionJob(original, recipe, image, cleanup)
            photographs = partial(_photographs, job)
            assess = AccuracyCheck(job) if sweep.eval_folder else None
        engines = [*peers_named(sweep.peers, model, photographs, sweep.cache), *ours]
        cells = measure_model(
            model, image, engines, sweep.batch_sizes, sweep.budget, progress, assess
        )
        for done, rows in enumerate(cells, 1):
            progress(name, done, len(sweep.batch_sizes))
            results.add({"model": name} | row for row in rows)
        notes += job.data_warnings(calibrated=sweep.has_int8_peers) if job else []


def _named(sweep: ModelSweep, name: str, notes: list[str], progress: Progress) -> _Subject:
    loaded = load_model(name, sweep.weights, sweep.random_weights)
    notes += [*loaded.notes, *loaded.warnings]
    original = model = loaded.module.to(sweep.device)
    image = example_input(model, sweep.size, 1).to(sweep.device, torch.float32)
    data: dict[str, Any] = {"calibration": sweep.calibration}
    if loaded.random_weights:
        enliven(model, image)
        if sweep.calibrates and sweep.calibration != "none":
            data |= _stand_in_data(model, image, sweep.calibration, notes)
    if sweep.uniform is not None:
        model = copy.deepcopy(model)
        prune_uniformly(model, sweep.uniform)
    if sweep.compresses:
        given: dict[str, Any] = {"precision": sweep.precision, "prune": sweep.prune}
        given |= {**data, "progress": progress, **sweep.exact}
        if sweep.max_drop is not None:
            given |= {"max_drop": sweep.max_drop, "eval_data": sweep.eval_folder}
        recipe = Recipe(**given, untrained=loaded.random_weights)
        lossy = CompressedConvswap(model, sweep.batch_sizes, recipe)
        return _Subject(original, model, image, [lossy], data)
    if sweep.prune is not None:
        recipe = Recipe(prune=sweep.prune, **data, progress=progress)
        model, summary = pruning.prune_with_summary(model, recipe, image)
        notes += summary.warnings
    if sweep.dtype is not None:
        image = image.to(getattr(torch, sweep.dtype))
        model.to(image.dtype)

    def engine(lossy: dict[str, Any]) -> Convswap:
        optimized_for = partial(optimize, model, **sweep.exact, **lossy, progress=progress)
        return Convswap(labelled("convswap", lossy), optimized_for, lossy=bool(lossy))

    ours = [engine({}), engine(sweep.lossy)] if sweep.lossy else [engine({})]
    return _Subject(original, model, image, ours, data)


def _stand_in_data(
    model: nn.Module, image: Tensor, calibration: str | None, notes: list[str]
) -> dict[str, Any]:
    """What calibrating lacks. With random weights only speed counts, so any inputs will do."""
    pictures = takes_pictures(example_for(model, image))
    if pictures and (found := find_preprocessing(model, image.shape, None, None)):
        return {} if found.known else {"mean": 0.0, "std": 1.0}
    if calibration is not None:
        return {}
    notes.append("The model takes no pictures, so it is calibrated on seeded noise.")
    generator = torch.Generator().manual_seed(1)
    return {"calibration": torch.randn(_NOISE_INPUTS, *image.shape[1:], generator=generator)}


def _saved(sweep: ModelSweep, path: str, notes: list[str]) -> _Subject:
    changes = (sweep.weights, sweep.random_weights, *sweep.exact.values(), *sweep.lossy)
    if any(changes) or sweep.compresses or sweep.prune is not None or sweep.uniform is not None:
        raise InputError("a saved file keeps its weights and plan: no option may change them")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        fast = load(path)
    notes += [str(warning.message) for warning in caught]
    saved = example_of(fast).image
    device, dtype = next(fast.parameters()).device.type, dtype_name(saved.dtype)
    if not sweep.device.startswith(device) or sweep.dtype not in (None, dtype):
        raise InputError(f"it runs with --device {device} --dtype {dtype}")
    size = sweep.size or ImageSize(*saved.shape[-3:])
    size = size._replace(channels=size.channels or saved.shape[-3])
    image = example_input(fast, size, 1).to(device, saved.dtype)
    narrow = any(step.kind == QUANTISATION for step in fast.report.steps)
    engine = Convswap("convswap", lambda x: fast, lossy=narrow or fast.report.lossy is not None)
    model = plain_copy(fast, share_parameters=True)
    return _Subject(model, model, image, [engine], {"calibration": sweep.calibration})


def _photographs(job: CompressionJob) -> Tensor:
    calibration = job.calibration
    if calibration.originals:
        return torch.stack([load() for load in calibration.originals])
    batches = calibration.batches[: _BUILTIN_PHOTOGRAPHS // job.signature.batch_size]
    return torch.cat([load().image for load in batches])
