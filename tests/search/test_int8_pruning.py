"""Zeros in the places that the sparse int8 kernel can use, and the search over both steps."""

import copy

import pytest
import torch
from torch import nn

from convswap.backends.cpu.backend import CpuBackend, cpu_backend
from convswap.compress.calibration.observer import Observation
from convswap.compress.calibration.regression import Regression, cosine_waves
from convswap.compress.prune.budget import FLOAT_COSTS
from convswap.compress.prune.pruner import Pruner
from convswap.compress.prune.solver import Quads, survivors
from convswap.compress.quantize.quantizer import Quantizer
from convswap.compress.quantize.rounding import WeightRounding
from convswap.frontend.module.wrapper import implementations
from convswap.search.candidates import Candidates, LayerSeconds
from convswap.search.half import LOSES_TOO_MUCH
from convswap.search.loop import Confirmation, MeasureJudge
from tests.cases.int8_models import in_int8, int8_names
from tests.cases.pruning import Net, images, job_for, relative_error


def pointwise():
    layers = [nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 8, 1)]
    return nn.Sequential(*layers).eval()


def closeness(model):
    x = images(4)
    expected = model(x).detach()
    return lambda other: -float((other(x) - expected).norm() / expected.std(0).norm() / 2)


@pytest.mark.parametrize(("span", "channels"), [(16, 48), (64, 64), (64, 72)])
def test_every_row_keeps_its_largest_weights_in_equally_many_quads(span, channels):
    scores = torch.rand(1, 6, 3, channels) * torch.tensor([1, 1e-3, 2])[:, None]
    quota = Quads(scores.numel() // 2, span, channels)
    mask = survivors(scores.flatten(2), scores.flatten(2) > 0, quota).view(scores.shape)
    assert 0 <= (~mask).sum() - quota.zeros < 4 * 6
    assert not mask[:, :, 1].any()
    for kept, own in zip(mask.split(span, 3), scores.split(span, 3), strict=True):
        counts = kept.sum(3)
        assert (counts == counts[:, :1]).all()
        assert not (counts % 4).any()
        assert (own.where(kept, 9).amin(3) >= own.where(~kept, 0).amax(3)).all()


@pytest.mark.parametrize("fitted", [True, False])
def test_pruning_for_int8_gives_the_sparse_kernel_its_zeros(fitted, monkeypatch):
    if not fitted:  # as when its samples are of no use
        monkeypatch.setattr(Regression, "exact", lambda *_: None)
    fast = in_int8(pointwise(), prune=0.6, force="ellr")
    counts = (
        (fast.state_dict()["2.weight"] != 0).view(64, -1, cpu_backend().sparse_int8()[0]).sum(2)
    )
    assert counts.amax(0).sum() <= 64 * 0.45
    assert "2" in int8_names(fast)
    assert ("2", "ellr") in implementations(fast, images(1))


@pytest.fixture
def zeros_pay(monkeypatch):
    def layer_seconds(self, candidate):
        weights = (each for each in candidate.model.parameters() if each.dim() == 4)
        for name, layer in candidate.layers.items():
            layer.integers(candidate.model.get_parameter(name))  # it is still on its grid
        return {id(w): LayerSeconds(1.2 * int(w.count_nonzero()), w.numel()) for w in weights}

    def seconds(self, candidates):
        return [float(sum(w.count_nonzero() for w in c.model.parameters())) for c in candidates]

    monkeypatch.setattr(CpuBackend, "sparse_int8", lambda _: (64, 1.4))
    monkeypatch.setattr(Candidates, "layer_seconds", layer_seconds)
    monkeypatch.setattr(Candidates, "seconds", seconds)


def test_the_limit_holds_for_pruning_and_quantising_together(zeros_pay):
    measure = closeness(model := pointwise())
    fast = in_int8(model, max_drop=0.15, evaluate=measure)
    assert [step.kind for step in fast.report.steps] == ["pruning", "quantisation"]
    unpruned, *tried = fast.report.pruning.search.points
    (chosen,) = (point for point in tried if point.chosen)
    assert 0 < unpruned.drop < chosen.drop <= 0.15
    assert -measure(fast) == pytest.approx(chosen.drop, rel=0.05)
    assert int8_names(fast)


def test_a_limit_too_tight_for_int8_leaves_float32(zeros_pay):
    measure = closeness(model := pointwise())
    fast = in_int8(model, max_drop=1e-5, evaluate=measure)
    assert not int8_names(fast)
    assert LOSES_TOO_MUCH.format("int8") in fast.report.quantization.float_layers()
    assert -measure(fast) <= 1e-5


class Offset(nn.Module):
    def forward(self, x):
        return x + 100


@pytest.mark.parametrize(("max_drop", "in_bytes"), [(0.1, {"0"}), (0.8, {"0", "2"})])
def test_a_loose_limit_takes_sensitive_layers_to_int8_too(zeros_pay, max_drop, in_bytes):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), Offset(), nn.Conv2d(8, 8, 1)).eval()
    measure = closeness(model)
    assert int8_names(in_int8(model)) == {"0"}
    fast = in_int8(model, max_drop=max_drop, evaluate=measure)
    assert int8_names(fast) == in_bytes
    assert -measure(fast) <= max_drop


def test_a_count_that_fails_by_chance_costs_int8_little_of_its_error(monkeypatch, zeros_pay):
    results, quantize = [], Quantizer.quantize
    objections = iter(["lost too much"])
    monkeypatch.setattr(
        MeasureJudge, "confirm", lambda *_: Confirmation(None, next(objections, ""))
    )
    monkeypatch.setattr(
        Quantizer, "quantize", lambda *a: results.append(quantize(*a)) or results[-1]
    )
    model = Net(width=16, blocks=3)
    in_int8(model, max_drop=1, evaluate=closeness(model))
    refused, accepted = results[:2]
    assert 0.6 * refused.error < accepted.error < refused.error
    assert len(accepted.layers) >= len(refused.layers) - 2


def test_after_pruning_the_data_is_not_passed_over_again(monkeypatch):
    monkeypatch.setattr(Observation, "run", lambda _: pytest.fail("a second pass"))
    assert len(int8_names(in_int8(Net(width=16, blocks=1), prune=0.5))) == 4


def test_the_walk_sees_what_a_pass_of_the_pruned_model_would():
    with job_for(
        Net(width=16, blocks=2), precision="int8", example_inputs=images(1), calibration=images(32)
    ) as job:
        names = list(job.weights(job.original))
        pruner = Pruner(job, job.layers(job.original), FLOAT_COSTS, names)
        own = Observation(job, job.record(pruner.prune(0.4)), names).run()
        seen = pruner.take_observation()
    for name in names:
        shared, alone = seen.layers[name], own.layers[name]
        torch.testing.assert_close(shared.extremes(), alone.extremes(), atol=1e-4, rtol=1e-4)
        assert shared.output_pixels == alone.output_pixels
        (ours,), (theirs,) = shared.take_blocks(), alone.take_blocks()
        assert (ours.moments - theirs.moments).norm() < 0.1 * theirs.moments.norm()
        assert ours.samples >= theirs.samples


@pytest.mark.parametrize("centred", [True, False])
def test_moments_come_back_from_a_covariance_by_frequency(centred):
    waves, rows = cosine_waves(3, 3), torch.randn(1, 2, 36)
    spectra = torch.randn(40000, 9, 4) * torch.arange(1, 10)[:, None] @ torch.randn(4, 4)
    x = (waves.T @ spectra).reshape(1, -1, 36) + 3 * torch.arange(4).repeat(9)
    taps = torch.arange(36).view(9, 4)[:, 1:3].flatten()
    data = Regression.by_frequency([(x, x @ rows.mT)], centred, rows, waves)
    expected = x[:, :, taps].mT @ x[:, :, taps] / x.shape[1]
    assert (data.input_moments(taps) - expected).norm() < 0.03 * expected.norm()


def test_a_further_candidate_rounds_only_the_layers_that_differ(monkeypatch):
    with job_for(
        Net(width=16, blocks=1), precision="int8", example_inputs=images(1), calibration=images(32)
    ) as job:
        quantizer = Quantizer(job, job.original, job.weights(job.original))
        quantizer.quantize()
        other, rounded, round_ = copy.deepcopy(job.original), [], WeightRounding.round
        changed = other.blocks[0].first[0].weight
        changed[changed.abs() < changed.abs().median()] = 0
        monkeypatch.setattr(WeightRounding, "round", lambda *a: rounded.append(a[0]) or round_(*a))
        quantizer.move_to(other)
        result, x = quantizer.quantize(), images(16)
        assert len(set(rounded)) == 1
        assert not result.model.blocks[0].first[0].weight[changed == 0].any()
        assert relative_error(result.simulation()(x), other(x)) < 0.15
