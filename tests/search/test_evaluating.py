"""Models are evaluated on generated kernels, and no work is done twice."""

import copy

import pytest
import torch

import convswap
from convswap.compiler.compiling import Compilation
from convswap.compress.compressed import CompressedModel
from convswap.compress.data.batches import Batch
from convswap.compress.quantize.quantizer import Quantizer
from convswap.frontend.capture.inputs import example_for
from convswap.recipe import Recipe
from convswap.search.candidates import Candidates
from convswap.search.evaluator import Evaluator
from tests.cases.int8_models import in_int8
from tests.cases.pruning import Net, images, job_for, relative_error


def forcing_shift(model):
    return Candidates([example_for(model, images(1))], Recipe(force="shift"))


def quantized(model):
    with job_for(model, precision="int8", example_inputs=images(1), calibration=images(32)) as job:
        return Quantizer(job, job.original, job.weights(job.original)).quantize()


def divergence(before, after):
    before, after = before.double().log_softmax(1), after.double().log_softmax(1)
    return float((before.exp() * (before - after)).sum(1).mean())


@pytest.fixture
def planned(monkeypatch):
    models, prepare = [], Compilation.__init__
    monkeypatch.setattr(
        Compilation, "__init__", lambda *a, **k: models.append(a[1]) or prepare(*a, **k)
    )
    return models


@torch.no_grad()
def test_a_borrowed_plan_runs_the_later_models_weights(planned, launches):
    first, x = Net(width=16, blocks=1).eval(), images(4)
    later, optimiser = copy.deepcopy(first), forcing_shift(first)
    later.blocks[0].first[0].weight[:, ::2] = 0
    optimiser.run(CompressedModel.in_float(first))
    launches.clear()
    torch.testing.assert_close(
        optimiser.run(CompressedModel.in_float(later))(Batch((x,))), later(x)
    )
    assert launches and planned == [first]


@torch.no_grad()
def test_a_borrowed_int8_plan_takes_the_later_models_ranges(planned, launches):
    first, later = (quantized(Net(width=16, blocks=1)) for _ in range(2))
    optimiser = forcing_shift(first.model)
    optimiser.run(first)
    run = optimiser.run(later)
    for x in (images(4), images(4)[:, :, 2:]):
        launches.clear()
        borrowed = run(Batch((x,)))
        assert len(launches) == 1 and planned == [first.model]
        assert 0 < relative_error(borrowed, later.simulation()(x)) < 0.05
    bright = 50 * images(4)  # which the returned model would compute in float32
    assert relative_error(run(Batch((bright,))), later.model(bright)) < 1e-5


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
    seen = []
    with job_for(Net(), images(1), eval_data=images(16)) as job:
        job.make_evaluation_repeatable()
        evaluator = Evaluator(
            job, lambda c: lambda batch: seen.append(c.model) or batch.call(c.model)
        )
        other = CompressedModel.in_float(Net().eval())
        counts = [evaluator.compare(other, part).images for part in (0, 1, None)]
    assert counts == [8, 4, 16] and seen.count(job.original) == 4


def test_the_reported_loss_is_on_images_that_the_search_never_saw(monkeypatch):
    parts, compare = [], Evaluator.compare

    def noting(self, model, part=None, *others, **more):
        parts.extend([part] * (model.model is not self.job.original))
        return compare(self, model, part, *others, **more)

    monkeypatch.setattr(Evaluator, "compare", noting)
    fast = in_int8(Net(width=16, blocks=1), max_drop=50, eval_data=images(24))
    assert parts == [0, 1, 2] and fast.report.steps[-1].accuracy.images == 8
