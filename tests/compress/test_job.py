"""What a lossy step other than pruning relies on."""

import copy

import pytest

from convswap.compress.job import open_job
from convswap.compress.options import CompressionOptions
from convswap.compress.prune.pipeline import prune_original
from convswap.compress.prune.request import PruningRequest
from tests.cases.pruning import Net, images, zero_share


def rounded(job, model):
    recorded, result = job.record(model), copy.deepcopy(model)
    weights = [recorded.weight(layer.name) for layer in job.layers(model) if not layer.exemption]
    recorded.write({id(weight): (weight * 16).round() / 16 for weight in weights}, result)
    return result


def test_a_step_alone_is_assessed_on_held_out_data():
    model, options = Net(), CompressionOptions(calibration=images(64), keep=iter(["stem"]))
    with open_job(model, options) as job:
        result = rounded(job, job.original)
        change, accuracy = job.assess(result)
    assert result.stem[0].weight.equal(model.stem[0].weight)
    assert change.data == "4 held-out calibration inputs"
    assert change.relative_error > 0 and accuracy is None


def test_a_step_after_pruning_is_assessed_against_the_original_on_the_same_stream():
    request = PruningRequest(
        amount=0.5, calibration=iter([images(8)]), eval_data=iter([images(12)]), evaluate=zero_share
    )
    with open_job(Net(), request) as job:
        job.make_evaluation_repeatable()
        pruned, summary = prune_original(job, request)
        result = rounded(job, pruned)
        change, accuracy = job.assess(result)
    assert change.images == summary.change.images == 12
    assert change.relative_error > summary.change.relative_error
    assert (accuracy.score.before, accuracy.score.after) == pytest.approx((0, zero_share(result)))
