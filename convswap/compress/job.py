"""What the lossy steps of one call share: the original model, its data, and the final assessment.

with open_job(model, options) as job:
    recorded = job.record(job.original)  # or an earlier step's result
    ...  # fit on job.calibration.batches, and check on the held-out job.calibration.checks
    change, accuracy = job.assess(result)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import nn

from convswap.compress.analysis.comparison import Comparison
from convswap.compress.analysis.evaluation import REPORT_PART, EvaluationData, UserMeasure
from convswap.compress.analysis.examiner import Examiner, Runner, in_torch
from convswap.compress.analysis.judges import DataJudge, Judge, MeasureJudge, Verdict
from convswap.compress.analysis.layers import (
    REWRITTEN,
    NamedConv,
    find_layers,
    find_weights,
    ordinary_copy,
    rewritten_weights,
)
from convswap.compress.analysis.recorded import RecordedModel
from convswap.compress.analysis.summary import Accuracy, OutputChange
from convswap.compress.data.batches import Batch, Signature
from convswap.compress.data.calibration import Calibration, no_calibration, open_calibration
from convswap.compress.data.preprocessing import find_preprocessing
from convswap.compress.options import CompressionOptions
from convswap.frontend.capture.inputs import example_for
from convswap.support.errors import InputError
from convswap.support.progress import silent
from convswap.support.suggest import some_of


@contextmanager
def open_job(model: nn.Module, options: CompressionOptions) -> Iterator[CompressionJob]:
    """Inside, gradients and autocast are off and torch is seeded. Spooled data lasts as long."""
    with ExitStack() as cleanup:
        cleanup.enter_context(torch.inference_mode(False))
        cleanup.enter_context(torch.no_grad())
        for device in ("cpu", "cuda"):
            cleanup.enter_context(torch.autocast(device, enabled=False))
        # The seed also fixes the order of a shuffling DataLoader.
        cleanup.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(int(options.seed))
        yield CompressionJob(model, options, cleanup)


class CompressionJob:
    """`original` is a private `eval()` copy of the caller's model, which no step may change."""

    def __init__(self, model: nn.Module, options: CompressionOptions, cleanup: ExitStack) -> None:
        self._options, self._cleanup, self._keep = options, cleanup, options.keep_globs()
        self.seed, self.progress = int(options.seed), options.progress or silent
        self.chosen_kinds = options.chosen_kinds()
        int8 = options.precision is not None
        self.original = original = ordinary_copy(model, int8, self.chosen_kinds)
        self._rewritten: set[str] = set()
        # These refuse unusable weights before the model is run.
        (self.weights if int8 else self.layers)(original)
        example = example_for(original, options.example_inputs)
        self.signature = Signature(Batch(**vars(example)), original)
        self._rewritten = rewritten_weights(original, self.signature.example)
        self._preprocessing = find_preprocessing(
            original, example.image.shape, options.mean, options.std
        )
        self.runner: Runner = in_torch  # for the evaluation data; replace it before any is used
        self.evaluation: EvaluationData | None = None
        self._searched = False  # whether the evaluation data has steered a search
        if options.eval_data is not None:
            self.evaluation = EvaluationData(
                options.eval_data,
                options.classes,
                original,
                self.signature,
                self._preprocessing,
                self.progress,
            )

    def layers(self, model: nn.Module) -> list[NamedConv]:
        """The convolutions of the original or of a step's result, with those to `keep` exempt."""
        int8 = self._options.precision is not None
        layers = find_layers(model, self._keep, int8, self.chosen_kinds)
        for layer in layers:
            if f"{layer.name}.weight".lstrip(".") in self._rewritten:
                layer.exemption = REWRITTEN
        return layers

    def weights(self, model: nn.Module) -> dict[str, str]:
        """The weights to quantise by name, each with the reason to leave it alone, if any."""
        found = find_weights(model, self._keep)
        return found | {name: REWRITTEN for name in self._rewritten if name in found}

    @cached_property
    def calibration(self) -> Calibration:
        """No input is both in it and in the evaluation data."""
        source, data = self._options.calibration, self.evaluation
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
        if self._options.calibration is None:
            self.calibration = no_calibration(self.signature)

    def make_calibration_optional(self) -> None:
        """For a job that only measures on it: the example serves where the photographs do not."""
        if self._options.calibration is None:
            try:
                _ = self.calibration
            except InputError:
                self.calibration = no_calibration(self.signature)
            self.signature.borrowed.clear()

    @cached_property
    def user_measure(self) -> UserMeasure | None:
        """Its first use scores the original, so use it before slow work to find mistakes early."""
        evaluate = self._options.evaluate
        return None if evaluate is None else UserMeasure(evaluate, self.original)

    def make_evaluation_repeatable(self) -> None:
        """Call this first if several models will be assessed: the data may be a one-shot stream."""
        if self.evaluation:
            self.evaluation.make_repeatable(self._cleanup)

    def judge(self, max_drop: float) -> Judge:
        """By the user's measure if there is one, else by the evaluation data."""
        self.make_evaluation_repeatable()
        if self.user_measure:
            return MeasureJudge(self.user_measure, max_drop)
        self._searched = True
        return DataJudge(self._examiner, max_drop)

    @cached_property
    def _examiner(self) -> Examiner:
        assert self.evaluation is not None
        if self._options.calibration is not None:
            _ = self.calibration  # which decides what is left to evaluate on
        return Examiner(self.original, self.evaluation, self.runner)

    def record(self, model: nn.Module) -> RecordedModel:
        batches = self.calibration.batches
        example = batches[0]() if batches else self.signature.example
        return RecordedModel(model, example, linear="linear" in self.chosen_kinds)

    def assess(
        self, changed: nn.Module, verdict: Verdict | None = None, native: nn.Module | None = None
    ) -> tuple[OutputChange, Accuracy | None]:
        """Against the original, on the evaluation data or else the held-out calibration data.

        After a search, only on data that it has not seen. A confirmed `verdict` saves scoring the
        model again. `native` is a spare copy of it on its kernels, if those compute otherwise.
        """
        comparison, accuracy = Comparison(self.original, native or changed), None
        if data := self.evaluation:
            comparison = self._examiner.compare(changed, REPORT_PART if self._searched else None)
            if not comparison.images:
                raise InputError("every evaluation input is a calibration input too: give others")
            unseen = "the third that the search did not use of " * self._searched
            accuracy = comparison.accuracy(unseen + data.description)
            change = comparison.change("evaluation inputs")
        else:
            comparison.add(load() for load in self.calibration.checks)
            comparison.widen(load() for load in self.calibration.batches)
            change = comparison.change(self.calibration.checks_description)
        if measure := self.user_measure:
            accuracy = accuracy or Accuracy("the caller's evaluate function", 0)
            score = measure.score(native, copied=True) if native else verdict and verdict.score
            accuracy = dataclasses.replace(accuracy, score=score or measure.score(changed))
        return change, accuracy

    def data_warnings(self, calibrated: bool = True) -> list[str]:
        """Complete only after `assess`, which finds the unreadable evaluation images."""
        found = list(self.calibration.warnings) if calibrated else []
        if borrowed := list(self.signature.borrowed):
            found.append(
                f"The data has no values for {some_of(borrowed)}, so the example's were used "
                "throughout, and the measured cost holds only for those. Give each batch as a "
                "tuple or dict of all the model's inputs."
            )
        return found + (self.evaluation.warnings() if self.evaluation else [])
