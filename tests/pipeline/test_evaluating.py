"""Models are evaluated on generated kernels, and no work is done twice."""

import copy

import pytest
import torch

import convswap
from convswap.compress.analysis.examiner import Examiner
from convswap.compress.data.batches import Batch
from convswap.compress.job import open_job
from convswap.compress.options import CompressionOptions
from convswap.compress.quantize.quantizer import Quantizer
from convswap.frontend.capture.inputs import example_for
from convswap.pipeline import optimiser as optimiser_module
from convswap.pipeline.optimiser import Optimiser
from convswap.pipeline.planning import Preferences
from convswap.support.progress import silent
from tests.cases.int8_models import in_int8
from tests.cases.pruning import Net, images, relative_error


def forcing_shift(model):
    return Optimiser([example_for(model, images(1))], Preferences.checked(None, "shift"), silent)


def quantized(model):
    options = CompressionOptions(precision="int8", example_inputs=images(1), calibration=images(32))
    with open_job(model, options) as job:
        return Quantizer(job, job.original, job.weights(job.original)).quantize()


def divergence(before, after):
    before, after = before.double().log_softmax(1), after.double().log_softmax(1)
    return float((before.exp() * (before - after)).sum(1).mean())


@pytest.fixture
def planned(monkeypatch):
    models, prepare = [], optimiser_module.prepare
    monkeypatch.setattr(optimiser_module, "prepare", lambda *a: models.append(a[0]) or prepare(*a))
    return models


@torch.no_grad()
def test_a_borrowed_plan_runs_the_borrowers_weights(planned, launches):
    lender, x = Net(width=16, blocks=1).eval(), images(4)
    borrower, optimiser = copy.deepcopy(lender), forcing_shift(lender)
    borrower.blocks[0].first[0].weight[:, ::2] = 0
    optimiser.run(lender)
    launches.clear()
    torch.testing.assert_close(optimiser.run(borrower)(Batch((x,))), borrower(x))
    assert launches and planned == [lender]


@torch.no_grad()
def test_a_borrowed_int8_plan_takes_the_borrowers_ranges(planned, launches):
    lender, borrower = (quantized(Net(width=16, blocks=1)) for _ in range(2))
    optimiser = forcing_shift(lender.model)
    optimiser.run(optimiser.simulate(lender))
    run = optimiser.run(optimiser.simulate(borrower))
    for x in (images(4), images(4)[:, :, 2:]):
        launches.clear()
        borrowed = run(Batch((x,)))
        assert len(launches) == 1 and planned == [lender.model]
        assert 0 < relative_error(borrowed, borrower.simulation()(x)) < 0.05
    bright = 50 * images(4)  # which the returned model would compute in float32
    assert relative_error(run(Batch((bright,))), borrower.model(bright)) < 1e-5


@torch.no_grad()
@pytest.mark.parametrize("options", [{"prune": 0.5}, {"precision": "int8"}, {}])
def test_the_reported_loss_is_that_of_the_returned_model(options, planned):
    model, x = Net(width=16, blocks=1).eval(), images(16)
    options = options and {"calibration": images(32), **options}
    fast = convswap.optimize(model, x[:1], eval_data=x, force="shift", **options)
    accuracy = (fast.report.pruning or fast.report.steps[-1]).accuracy
    assert accuracy.kl_divergence == pytest.approx(divergence(model(x), fast(x)), 0.01, 1e-12)
    assert len(planned) == 1 + bool(options)


def test_the_original_sees_each_batch_once():
    seen, options = [], CompressionOptions(example_inputs=images(1), eval_data=images(16))
    with open_job(Net(), options) as job:
        job.make_evaluation_repeatable()
        examiner = Examiner(
            job.original,
            job.evaluation,
            lambda model: lambda b: seen.append(model) or b.call(model),
        )
        counts = [examiner.compare(Net().eval(), part).images for part in (0, 1, None)]
    assert counts == [8, 4, 16] and seen.count(job.original) == 4


def test_the_reported_loss_is_on_images_that_the_search_never_saw(monkeypatch):
    parts, compare = [], Examiner.compare

    def noting(self, model, part=None, *others):
        parts.extend([part] * (model is not self.original))
        return compare(self, model, part, *others)

    monkeypatch.setattr(Examiner, "compare", noting)
    fast = in_int8(Net(width=16, blocks=1), max_drop=50, eval_data=images(24))
    assert parts == [0, 1, 2] and fast.report.steps[-1].accuracy.images == 8
