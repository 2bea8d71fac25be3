"""What the lossy steps of one call share: the original model and its data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn

from convswap.compress.calibration.recorded import RecordedModel
from convswap.compress.data.batches import Batch, Signature
from convswap.compress.data.calibration import Calibration, no_calibration, open_calibration
from convswap.compress.data.evaluation import EvaluationData
from convswap.compress.data.preprocessing import find_preprocessing
from convswap.compress.weights import (
    REWRITTEN,
    NamedConv,
    find_layers,
    find_weights,
    ordinary_copy,
    rewritten_weights,
)
from convswap.frontend.capture.inputs import example_for
from convswap.recipe import Recipe
from convswap.support.errors import InputError, some_of
from convswap.support.torch_internals import autocast_disabled


@contextmanager
def open_job(
    model: nn.Module, recipe: Recipe, example_inputs: Any = None
) -> Iterator[CompressionJob]:
    """Inside, gradients and autocast are off and torch is seeded. Spooled data lasts as long."""
    with ExitStack() as cleanup:
        cleanup.enter_context(torch.inference_mode(False))
        cleanup.enter_context(torch.no_grad())
        cleanup.enter_context(autocast_disabled())
        # The seed also fixes the order of a shuffling DataLoader.
        cleanup.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(int(recipe.seed))
        yield CompressionJob(model, recipe, example_inputs, cleanup)


class CompressionJob:
    """`original` is a private `eval()` copy of the caller's model, which no step may change."""

    def __init__(
        self, model: nn.Module, recipe: Recipe, example_inputs: Any, cleanup: ExitStack
    ) -> None:
        self.recipe, self._cleanup = recipe, cleanup
        self.seed, self.progress = int(recipe.seed), recipe.progress
        narrow = recipe.precision is not None
        self.original = original = ordinary_copy(model, narrow, recipe.layer_kinds)
        self._rewritten: set[str] = set()
        # These refuse unusable weights before the model is run.
        (self.weights if narrow else self.layers)(original)
        example = example_for(original, example_inputs)
        self.signature = Signature(Batch(**vars(example)), original)
        self._rewritten = rewritten_weights(original, self.signature.example)
        self._preprocessing = find_preprocessing(
            original, example.image.shape, recipe.mean, recipe.std
        )
        self.evaluation: EvaluationData | None = None
        if recipe.eval_data is not None:
            data = (recipe.eval_data, recipe.classes, original, self.signature, self._preprocessing)
            self.evaluation = EvaluationData(*data, self.progress)

    def layers(self, model: nn.Module) -> list[NamedConv]:
        """The convolutions of the original or of a step's result, with those to `keep` exempt."""
        int8 = self.recipe.precision is not None
        layers = find_layers(model, self.recipe.keep_globs, int8, self.recipe.layer_kinds)
        for layer in layers:
            if f"{layer.name}.weight".lstrip(".") in self._rewritten:
                layer.exemption = REWRITTEN
        return layers

    def weights(self, model: nn.Module) -> dict[str, str]:
        """The weights to quantise by name, each with the reason to leave it alone, if any."""
        found = find_weights(model, self.recipe.keep_globs)
        return found | {name: REWRITTEN for name in self._rewritten if name in found}

    @cached_property
    def calibration(self) -> Calibration:
        """No input is both in it and in the evaluation data."""
        source, data = self.recipe.calibration, self.evaluation
        own = source is not None and not (isinstance(source, str) and source in ("builtin", "none"))
        evaluated = data.preview() if data and own else ()
        opened = open_calibration(
            source, self.signature, self._preprocessing, self.seed, self._cleanup, evaluated
        )
        if data:
            data.excluded = opened.fingerprints
        return opened

    def skip_default_calibration(self) -> None:
        """For a job that changes no weight, and so need not suit the built-in photographs."""
        if self.recipe.calibration is None:
            self.calibration = no_calibration(self.signature)

    def make_calibration_optional(self) -> None:
        """For a job that only measures on it: the example serves where the photographs do not."""
        if self.recipe.calibration is None:
            try:
                _ = self.calibration
            except InputError:
                self.calibration = no_calibration(self.signature)
            self.signature.borrowed.clear()

    def make_evaluation_repeatable(self) -> None:
        """Call this first if several models will be assessed: the data may be a one-shot stream."""
        if self.evaluation:
            self.evaluation.make_repeatable(self._cleanup)

    def record(self, model: nn.Module) -> RecordedModel:
        batches = self.calibration.batches
        example = batches[0]() if batches else self.signature.example
        return RecordedModel(model, example, linear="linear" in self.recipe.layer_kinds)

    def data_warnings(self, calibrated: bool = True) -> list[str]:
        """Complete only once the evaluation data has been read, with any unreadable images."""
        found = list(self.calibration.warnings) if calibrated else []
        if borrowed := list(self.signature.borrowed):
            found.append(
                f"The data has no values for {some_of(borrowed)}, so the example's were used "
                "throughout, and the measured cost holds only for those. Give each batch as a "
                "tuple or dict of all the model's inputs."
            )
        return found + (self.evaluation.warnings() if self.evaluation else [])
