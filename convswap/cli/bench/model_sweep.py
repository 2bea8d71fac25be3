"""From a name on the command line to measured rows, for `bench models` and bench/peers.py."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from convswap.cli.bench.options import INT8_PEERS
from convswap.cli.bench.output import Results, Row
from convswap.cli.options import ImageSize
from convswap.recipe import Recipe
from convswap.support.errors import InputError
from convswap.support.progress import Progress, progress_bars

if TYPE_CHECKING:
    from torch import Tensor, nn

    from convswap.benchmarks.engines import Engine
    from convswap.compress.job import CompressionJob

_BUILTIN_PHOTOGRAPHS = 300  # as many as NNCF takes by default
_NOISE_INPUTS = 80


class _Subject(NamedTuple):
    original: nn.Module  # before any pruning
    model: nn.Module  # what the peers get
    image: Tensor
    ours: list[Engine]
    data: dict[str, Any]  # `calibration`, `mean` and `std`


@dataclass(frozen=True)
class ModelSweep:
    """What to do to each model. It is loaded and pruned once, and planned for each batch size."""

    batch_sizes: Sequence[int]
    peers: Sequence[str]
    budget: float
    weights: Path | None = None
    random_weights: bool = False
    size: ImageSize | None = None
    device: str = "cpu"
    dtype: str | None = None
    prune: float | None = None
    calibration: str | None = None
    uniform: float | None = None
    exact: dict[str, Any] = field(default_factory=dict)  # arguments of `optimize`
    lossy: dict[str, Any] = field(default_factory=dict)  # more of them, for a second engine
    # With either of these the peers get the original weights, and convswap's result is lossy.
    precision: str | None = None
    max_drop: float | None = None
    eval_folder: Path | None = None
    cache: Path | None = None  # for the int8 peers

    @property
    def compresses(self) -> bool:
        return self.precision is not None or self.max_drop is not None

    @property
    def has_int8_peers(self) -> bool:
        return not set(self.peers).isdisjoint(INT8_PEERS)

    @property
    def calibrates(self) -> bool:
        return self.prune is not None or self.compresses or self.has_int8_peers

    def check(self, names: Sequence[str]) -> None:
        if self.weights and len(names) != 1:
            raise InputError("--weights fits one model: name exactly one")
        if self.weights and self.random_weights:
            raise InputError("--weights and --random-weights exclude each other")
        if self.prune is not None and self.uniform is not None:
            raise InputError("--prune and --uniform exclude each other")
        if self.calibration is not None and not self.calibrates:
            raise InputError("--calibration needs --prune")
        if self.calibration == "none" and self.has_int8_peers:
            raise InputError("the int8 peers need images: give --calibration DIR or builtin")
        if self.max_drop is not None and self.uniform is not None:
            raise InputError("--max-drop chooses how much to prune; leave out --uniform")
        Recipe(  # which checks the rest
            **self.exact,
            **self.lossy,
            prune=self.prune,
            max_drop=self.max_drop,
            eval_data=self.eval_folder,
        )

    def run(self, names: Sequence[str], results: Results) -> list[str]:
        """Add every model's rows to `results`, and return what the reader should know of them."""
        from convswap.benchmarks.cells import reason_into

        notes: list[str] = []
        with progress_bars() as progress:
            for name in names:
                failure: Row = {"model": name}
                with reason_into(failure):
                    for rows in self._measure(name, notes, progress):
                        results.add({"model": name} | row for row in rows)
                if "reason" in failure:
                    results.add([failure])
        return notes

    def _measure(self, name: str, notes: list[str], progress: Progress) -> Iterator[list[Row]]:
        from convswap.benchmarks.comparison import AccuracyCheck, measure_model, peers_named

        progress(name, 0, len(self.batch_sizes))
        prepare = self._saved if os.path.isfile(name) and not name.endswith(".py") else self._named
        with ExitStack() as cleanup:
            subject = prepare(name, notes, progress)
            job = self._job(subject, cleanup, progress)
            photographs = partial(_photographs, job) if job else None
            engines = [
                *peers_named(self.peers, subject.model, photographs, self.cache),
                *subject.ours,
            ]
            assess = AccuracyCheck(job) if job and self.eval_folder else None
            cells = measure_model(
                subject.model,
                subject.image,
                engines,
                self.batch_sizes,
                self.budget,
                progress,
                assess,
            )
            for done, rows in enumerate(cells, 1):
                progress(name, done, len(self.batch_sizes))
                yield rows
            notes += job.data_warnings(calibrated=self.has_int8_peers) if job else []

    def _job(
        self, subject: _Subject, cleanup: ExitStack, progress: Progress
    ) -> CompressionJob | None:
        """Images, prepared as convswap prepares them, if a peer or `--eval` needs any."""
        from convswap.compress.job import CompressionJob

        if not (self.has_int8_peers or self.eval_folder):
            return None
        # It only opens the data, so the amount does not matter.
        recipe = Recipe(prune=0, **subject.data, eval_data=self.eval_folder, progress=progress)
        return CompressionJob(subject.original, recipe, subject.image, cleanup)

    def _named(self, name: str, notes: list[str], progress: Progress) -> _Subject:
        from convswap.api import optimize
        from convswap.benchmarks.cells import labelled
        from convswap.benchmarks.comparison import enliven, prune_uniformly
        from convswap.benchmarks.engines.in_torch import CompressedConvswap, Convswap
        from convswap.cli.workload import example_input, torch_dtype
        from convswap.models import load_model
        from convswap.search.pruning import prune_with_summary

        loaded = load_model(name, self.weights, self.random_weights)
        notes += [*loaded.notes, *loaded.warnings]
        original = model = loaded.module.to(self.device)
        image = example_input(model, self.size, 1, self.device, torch_dtype("float32"))
        if loaded.random_weights:
            enliven(model, image)
        data = self._data(model, image, loaded.random_weights, notes)
        if self.uniform is not None:
            model = copy.deepcopy(model)
            prune_uniformly(model, self.uniform)
        if self.compresses:
            given: dict[str, Any] = {"precision": self.precision, "prune": self.prune}
            given |= {**data, "progress": progress, **self.exact}
            if self.max_drop is not None:
                given |= {"max_drop": self.max_drop, "eval_data": self.eval_folder}
            recipe = Recipe(**given, untrained=loaded.random_weights)
            lossy = CompressedConvswap(model, self.batch_sizes, recipe)
            return _Subject(original, model, image, [lossy], data)
        if self.prune is not None:
            recipe = Recipe(prune=self.prune, **data, progress=progress)
            model, summary = prune_with_summary(model, recipe, image)
            notes += summary.warnings
        if self.dtype is not None:
            model, image = model.to(torch_dtype(self.dtype)), image.to(torch_dtype(self.dtype))

        def engine(lossy: dict[str, Any]) -> Engine:
            return Convswap(
                labelled("convswap", lossy),
                lambda x: optimize(model, x, **self.exact, **lossy, progress=progress),
                lossy=bool(lossy),
            )

        ours = [engine({}), engine(self.lossy)] if self.lossy else [engine({})]
        return _Subject(original, model, image, ours, data)

    def _data(
        self, model: nn.Module, image: Tensor, random_weights: bool, notes: list[str]
    ) -> dict[str, Any]:
        """What to calibrate on. With random weights only speed counts, so any inputs will do."""
        import torch

        from convswap.compress.data.batches import takes_pictures
        from convswap.compress.data.preprocessing import find_preprocessing
        from convswap.frontend.capture.inputs import example_for

        data: dict[str, Any] = {"calibration": self.calibration}
        if not (random_weights and self.calibrates) or self.calibration == "none":
            return data
        pictures = takes_pictures(example_for(model, image))
        if pictures and (found := find_preprocessing(model, image.shape, None, None)):
            return data if found.known else data | {"mean": 0.0, "std": 1.0}
        if self.calibration is not None:
            return data
        notes.append("The model takes no pictures, so it is calibrated on seeded noise.")
        generator = torch.Generator().manual_seed(1)
        return {"calibration": torch.randn(_NOISE_INPUTS, *image.shape[1:], generator=generator)}

    def _saved(self, path: str, notes: list[str], progress: Progress) -> _Subject:
        from convswap.benchmarks.engines.in_torch import Convswap
        from convswap.cli.workload import example_input, torch_dtype
        from convswap.formats.saving.reading import load
        from convswap.frontend.module.wrapper import example_of, plain_copy
        from convswap.support.text import dtype_name

        changes = (self.weights, self.random_weights, *self.exact.values(), *self.lossy)
        if any(changes) or self.compresses or self.prune is not None or self.uniform is not None:
            raise InputError("a saved file keeps its weights and plan: no option may change them")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            fast = load(path)
        notes += [str(warning.message) for warning in caught]
        saved = example_of(fast).image
        device, dtype = next(fast.parameters()).device.type, saved.dtype
        if not self.device.startswith(device) or dtype != torch_dtype(
            self.dtype or dtype_name(dtype)
        ):
            raise InputError(f"it runs with --device {device} --dtype {dtype_name(dtype)}")
        size = self.size or ImageSize(*saved.shape[-3:])
        image = example_input(
            fast, size._replace(channels=size.channels or saved.shape[-3]), 1, device, dtype
        )
        engine = Convswap("convswap", lambda x: fast, lossy=fast.report.lossy is not None)
        model = plain_copy(fast, share_parameters=True)
        return _Subject(model, model, image, [engine], {"calibration": self.calibration})


def _photographs(job: CompressionJob) -> Tensor:
    import torch

    calibration = job.calibration
    if calibration.originals:
        return torch.stack([load() for load in calibration.originals])
    batches = calibration.batches[: _BUILTIN_PHOTOGRAPHS // job.signature.batch_size]
    return torch.cat([load().image for load in batches])
