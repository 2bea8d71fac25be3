"""From a name on the command line to measured rows, for `bench models` and bench/peers.py."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convswap.cli.bench.output import Results, Row
from convswap.cli.options import ImageSize
from convswap.report.progress import progress_bars
from convswap.support.errors import InputError
from convswap.support.progress import Progress

if TYPE_CHECKING:
    from torch import Tensor, nn

    from convswap.benchmarks.engines.base import Engine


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

    def check(self, names: Sequence[str]) -> None:
        if self.weights and len(names) != 1:
            raise InputError("--weights fits one model: name exactly one")
        if self.weights and self.random_weights:
            raise InputError("--weights and --random-weights exclude each other")
        if self.prune is not None and self.uniform is not None:
            raise InputError("--prune and --uniform exclude each other")
        if self.calibration is not None and self.prune is None:
            raise InputError("--calibration needs --prune")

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
        from convswap.benchmarks.models import measure_model, peers_named

        progress(name, 0, len(self.batch_sizes))
        prepare = self._saved if os.path.isfile(name) and not name.endswith(".py") else self._named
        model, image, ours = prepare(name, notes, progress)
        engines = [*peers_named(self.peers, model), *ours]
        cells = measure_model(model, image, engines, self.batch_sizes, self.budget, progress)
        for done, rows in enumerate(cells, 1):
            progress(name, done, len(self.batch_sizes))
            yield rows

    def _named(
        self, name: str, notes: list[str], progress: Progress
    ) -> tuple[nn.Module, Tensor, list[Engine]]:
        from convswap.benchmarks.cells import labelled
        from convswap.benchmarks.engines.in_torch import Convswap
        from convswap.benchmarks.weights import enliven, prune_uniformly
        from convswap.cli.machine import example_input, torch_dtype
        from convswap.compress.prune import prune_with_summary
        from convswap.models import load_model
        from convswap.pipeline.api import optimize

        loaded = load_model(name, self.weights, self.random_weights)
        notes += [*loaded.notes, *loaded.warnings]
        model = loaded.module.to(self.device)
        image = example_input(model, self.size, 1, self.device, torch_dtype("float32"))
        if loaded.random_weights:
            enliven(model, image)
        if self.uniform is not None:
            prune_uniformly(model, self.uniform)
        if self.prune is not None:
            model, summary = prune_with_summary(
                model,
                self.prune,
                example_inputs=image,
                calibration=self.calibration,
                progress=progress,
            )
            notes += summary.warnings
        if self.dtype is not None:
            model, image = model.to(torch_dtype(self.dtype)), image.to(torch_dtype(self.dtype))

        def engine(lossy: dict[str, Any]) -> Engine:
            return Convswap(
                labelled("convswap", lossy),
                lambda x: optimize(model, x, **self.exact, **lossy, progress=progress),
                lossy=bool(lossy),
            )

        return model, image, [engine({}), engine(self.lossy)] if self.lossy else [engine({})]

    def _saved(
        self, path: str, notes: list[str], progress: Progress
    ) -> tuple[nn.Module, Tensor, list[Engine]]:
        from convswap.benchmarks.cells import dtype_name
        from convswap.benchmarks.engines.in_torch import Convswap
        from convswap.cli.machine import example_input, torch_dtype
        from convswap.frontend.module.wrapper import example_of, plain_copy
        from convswap.saving import load

        changes = (self.weights, self.random_weights, *self.exact.values(), *self.lossy)
        if any(changes) or self.prune is not None or self.uniform is not None:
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
        return plain_copy(fast, share_parameters=True), image, [engine]
