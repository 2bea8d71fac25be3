"""What a lossy step other than pruning relies on."""

import copy

import pytest

from convswap.compress.compressed import CompressedModel
from convswap.search.evaluator import Evaluator
from convswap.search.pruning import prune_original
from tests.cases.pruning import Net, images, job_for, zero_share


def rounded(job, model):
    recorded, result = job.record(model), copy.deepcopy(model)
    weights = [recorded.weight(layer.name) for layer in job.layers(model) if not layer.exemption]
    recorded.write({id(weight): (weight * 16).round() / 16 for weight in weights}, result)
    return result


def test_a_step_alone_is_assessed_on_held_out_data():
    with job_for(model := Net(), calibration=images(64), keep=iter(["stem"])) as job:
        result = rounded(job, job.original)
        change, accuracy = Evaluator(job).assess(CompressedModel.in_float(result))
    assert result.stem[0].weight.equal(model.stem[0].weight)
    assert change.data == "4 held-out calibration inputs"
    assert change.relative_error > 0 and accuracy is None


def test_a_step_after_pruning_is_assessed_against_the_original_on_the_same_stream():
    data = {"calibration": iter([images(8)]), "eval_data": iter([images(12)])}
    with job_for(Net(), prune=0.5, evaluate=zero_share, **data) as job:
        job.make_evaluation_repeatable()
        pruned, summary = prune_original(evaluator := Evaluator(job), None)
        result = rounded(job, pruned.model)
        change, accuracy = evaluator.assess(CompressedModel.in_float(result))
    assert change.images == summary.change.images == 12
    assert change.relative_error > summary.change.relative_error
    assert (accuracy.score.before, accuracy.score.after) == pytest.approx((0, zero_share(result)))
