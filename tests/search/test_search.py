"""The search for the fastest model within a loss."""

import itertools
import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import convswap
from convswap.compress.calibration.sensitivity import LEVELS
from convswap.compress.compressed import CompressedModel
from convswap.compress.prune import pruner
from convswap.compress.prune.budget import FLOAT_COSTS
from convswap.compress.weights import find_layers
from convswap.frontend.capture.inputs import example_for
from convswap.recipe import Recipe
from convswap.report.steps import PruningSummary
from convswap.search import loop
from convswap.search.candidates import Candidates, LayerSeconds
from convswap.search.evaluator import Evaluator
from convswap.search.loop import Confirmation, Offer, Searcher, Verdict, judge_for
from convswap.search.menus import Option, fastest_within, sparsity_menus
from convswap.support.codec import decode, encode
from tests.cases.pruning import (
    Net,
    Stopwatch,
    centred_net,
    images,
    job_for,
    relative_error,
    summarised,
    zero_share,
)


def search(model, max_drop, **options):
    options = {"stopwatch": Stopwatch(), "calibration": images(16), **options}
    return summarised(model, max_drop=max_drop, **options)


def closeness(model, x):
    return lambda pruned: 100 - 100 * relative_error(pruned.features(x), model.features(x)) ** 2


def test_the_choice_of_options_comes_close_to_an_exhaustive_search():
    menus = {
        name: [Option(level, harm * level**2, 10 - gain * level) for level in range(5)]
        for name, harm, gain in (("robust", 1, 2), ("fragile", 9, 2), ("small", 1, 0.25))
    }
    for error in (0, 9, 25, 26, 1000):
        every = itertools.product(*menus.values())
        allowed = (each for each in every if sum(option.error for option in each) <= error)
        most = 30 - min(sum(option.seconds for option in each) for each in allowed)
        selection = fastest_within(menus, error)
        assert selection.error <= error and selection.seconds_saved >= 0.85 * most


@pytest.mark.parametrize("calibration", ["none", "builtin"])
@pytest.mark.parametrize("limit", [2, 20])
def test_the_search_comes_close_to_the_limit_of_the_users_measure(limit, calibration):
    model = Net()
    evaluate = closeness(model, images(32))
    pruned, summary = search(model, limit, evaluate=evaluate, calibration=calibration)
    assert 0.4 * limit < 100 - evaluate(pruned) <= limit
    assert summary.accuracy.score.drop == pytest.approx(100 - evaluate(pruned))
    (chosen,) = (point for point in summary.search.points if point.chosen)
    assert chosen.amount == summary.amount == pytest.approx(zero_share(pruned))
    assert chosen.timed and [chosen.seconds] == pytest.approx(Stopwatch().models([pruned]))
    assert all(point.within_limit == (point.drop <= limit) for point in summary.search.points)
    assert (summary.search.metric, summary.search.confirmed) == ("score", None)
    assert decode(PruningSummary, encode(summary), "pruning") == summary


def test_the_search_retreats_as_far_as_a_failed_confirmation_shows_that_it_must():
    """The judge expects a fifth of the true drop, until it has counted one."""
    scale, confirmed = [1], []

    def confirm(error, verdict):
        confirmed.append(error)
        scale[0] = 5
        return Confirmation(None, "lost too much" if 5 * error > 1 else "", 5 * error)

    judge = SimpleNamespace(
        limit=1, metric="top-1", weigh=lambda error: Verdict(0, scale[0] * error), confirm=confirm
    )
    chosen = Searcher(lambda error, _: Offer(error, error, lambda: error), judge).run(0.8)
    assert len(confirmed) == 2 and 0.15 < chosen.model <= 0.2


def test_a_layer_takes_enough_zeros_to_gain_from_them_or_none():
    model, stopwatch = Net(), Stopwatch({"blocks.0.first.0": 0.1, "blocks.1.first.0": 0.5})
    evaluate = closeness(model, images(32))
    pruned, _ = search(model, 20, evaluate=evaluate, stopwatch=stopwatch, keep="blocks.0.second")
    assert zero_share(pruned.stem) == zero_share(pruned.blocks[0]) == 0
    assert zero_share(pruned.blocks[1].first) > 0.6


def test_candidates_share_a_walk_and_reconstructions(monkeypatch):
    walks, solved = [], []
    walk, solve = pruner.LayerWalk, pruner.LayerFit.prune
    monkeypatch.setattr(pruner, "LayerWalk", lambda *a, **k: walks.append(1) or walk(*a, **k))
    monkeypatch.setattr(pruner.LayerFit, "prune", lambda *a: solved.append(1) or solve(*a))
    model, unseen = Net(), images(32)
    with job_for(model, calibration=images(64)) as job:
        layers = job.layers(job.original)
        shared = pruner.Pruner(job, layers, FLOAT_COSTS)
        first = {layer.name: layer.size // 2 for layer in layers[2:]} | {layers[1].name: 0}
        second = first | {layers[1].name: layers[1].size // 2}
        shared.candidate(first, afresh=True)
        reused = shared.candidate(second, afresh=False)
        assert (len(walks), len(solved)) == (1, 4)
        fresh = shared.candidate(second, afresh=True)
    assert zero_share(reused.blocks) == 0.5
    errors = [relative_error(m.features(unseen), model.features(unseen)) for m in (reused, fresh)]
    assert errors[0] < 1.2 * errors[1]


@pytest.mark.parametrize("labelled", [True, False])
def test_the_search_confirms_on_held_back_images(labelled):
    # With few images in a part, one that rounding tips decides how far the search retreats.
    model, x, labels = centred_net(384)
    pruned, summary = search(model, 15, eval_data=iter([(x, labels)] if labelled else [x]))
    found = summary.search
    assert found.metric == ("top-1" if labelled else "agreement") and summary.amount >= 0.4
    assert found.confirmed and found.confirmation.images == 128
    assert found.confirmation.agreement >= 0.85 and summary.accuracy.images == 128
    by_part = (pruned(x).argmax(1) == labels).float().view(-1, 3, 4).mean((0, 2))
    assert summary.accuracy.agreement == pytest.approx(by_part[2].item())
    assert by_part[:2].mean() >= 0.85 and "did not use" in summary.accuracy.data


@pytest.mark.parametrize(("refusals", "least_share"), [(1, 0.92), (3, 0.8), (4, 0)])
def test_a_model_that_fails_on_the_held_back_images_is_rejected(monkeypatch, refusals, least_share):
    amounts = []

    def refuse_the_first(self, model, verdict):
        amounts.append(zero_share(model.model))
        return Confirmation(None, "" if amounts[refusals:] else "lost too much")

    monkeypatch.setattr(loop.DataJudge, "confirm", refuse_the_first)
    model, x, labels = centred_net()
    _, summary = search(model, 15, eval_data=[(x, labels)])
    assert least_share * amounts[0] < summary.amount < amounts[0]
    assert any("lost too much, so it was rejected" in each for each in summary.warnings)


@contextmanager
def judging(scores, labels, limit):
    """The model returns its input, so that a test can set the scores."""
    model = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), nn.Flatten())
    nn.init.dirac_(model[0].weight)
    x = scores[:, :, None, None]
    with job_for(model, example_inputs=x[:1], eval_data=[(x, labels)]) as job:
        yield judge_for(Evaluator(job), limit), model


def test_a_counted_drop_corrects_what_the_scores_foretell():
    scores = torch.tensor(([[1.03, 1.0]] + [[9.0, 0]] * 3) * 24)
    with judging(scores, torch.zeros(96), 2) as (judge, model):
        model[0].weight[0] *= 0.95
        candidate = CompressedModel.in_float(model)
        verdict = judge.weigh(candidate)
        assert verdict.measured == 25 > 2 * verdict.expected
        assert judge.confirm(candidate, verdict).objection
        assert judge.weigh(candidate).expected > 18


def test_few_labels_cannot_hide_a_large_divergence():
    with judging(torch.tensor([[4.0, 0]] * 64), torch.zeros(64), 1) as (judge, model):
        model[0].weight *= 0.1
        verdict = judge.weigh(CompressedModel.in_float(model))
    assert verdict.measured == 0 and verdict.expected > 1


def test_a_large_divergence_on_the_held_back_images_is_an_objection():
    scores = torch.tensor(([[0.01, 0]] * 4 + [[4.0, 0]] * 8) * 8)  # the search sees the ties
    with judging(scores, torch.zeros(96), 1) as (judge, model):
        model[0].weight *= 0.1
        verdict = judge.weigh(CompressedModel.in_float(model))
        assert verdict.expected < 0.1
        assert (
            "was expected to lose"
            in judge.confirm(CompressedModel.in_float(model), verdict).objection
        )


@pytest.mark.parametrize(("count", "passes"), [(96, True), (2400, False)])
def test_only_many_labels_overrule_a_small_divergence(count, passes):
    scores = torch.tensor([[9.0, 0]] * count)
    scores[::48] = torch.tensor([1.001, 1.0])  # near ties, all in the third that the search sees
    with judging(scores, torch.zeros(count), 2) as (judge, model):
        model[0].weight[0] *= 0.99
        verdict = judge.weigh(CompressedModel.in_float(model))
        assert verdict.measured == 6.25 and (verdict.expected <= 2) == passes
        assert (
            judge.confirm(CompressedModel.in_float(model), verdict).objection
            == "lost 3.12 points on all its images"
        )


@pytest.mark.parametrize(("gains_alone", "pruned_seconds"), [(False, 1), (True, 1), (True, 0.99)])
def test_the_search_keeps_the_weights_if_zeros_buy_next_to_nothing(gains_alone, pruned_seconds):
    stopwatch, model = Stopwatch(), Net()
    stopwatch.models = lambda models: [1.0, pruned_seconds][: len(models)]
    if not gains_alone:
        stopwatch.layers = lambda _: {}
    pruned, summary = search(model, 1, evaluate=lambda _: 1, stopwatch=stopwatch)
    torch.testing.assert_close(pruned.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert "nothing was pruned" in summary.warnings[-1]
    assert [point for point in summary.search.points if point.chosen] == [summary.search.points[0]]


@pytest.mark.parametrize("force", [None, "ellr", "shift"])
def test_layers_are_timed_with_the_kernels_that_may_run_them(force):
    model = nn.Sequential(nn.Conv2d(16, 16, 1)).eval()
    model[0].weight.data[:, ::2] = 0
    example = example_for(model, images(1, 16))
    timed = Candidates([example], Recipe(force=force)).layer_seconds(
        CompressedModel.in_float(model)
    )
    seconds = timed[id(model[0].weight)]
    assert math.isfinite(seconds.sparse) == (force != "shift")
    assert math.isfinite(seconds.dense) == (force != "ellr")


def test_optimize_searches_with_real_timings():
    model, x = nn.Sequential(nn.Conv2d(32, 32, 1)).eval(), images(16, 32)
    fast = convswap.optimize(
        model,
        x[:1],
        max_drop=0.1,
        calibration=x,
        evaluate=lambda m: -relative_error(m(x), model(x)),
    )
    assert relative_error(fast(x), model(x)) <= 0.1 + 1e-4
    assert sum(point.chosen for point in fast.report.pruning.search.points) == 1
    assert "Search" in fast.report.to_text()


def savings(dense_when_emptier):
    """By sparsity, for a layer whose sparse kernel draws level with the dense one at 40% zeros."""

    class Machine:
        def layers(self, model):
            density = 1 - zero_share(model)
            dense = 0.7 if density > 0.4 else dense_when_emptier
            return {id(model[0].weight): LayerSeconds(0.1 + density, dense)}

    model = nn.Sequential(nn.Conv2d(20, 20, 1)).requires_grad_(False)
    errors = {"0": LEVELS}
    (menu,) = sparsity_menus(
        model, find_layers(model, ()), errors, Machine().layers, FLOAT_COSTS
    ).values()
    return {round(option.zeros / 400, 2): menu[0].seconds - option.seconds for option in menu[1:]}


@pytest.mark.parametrize("dense_when_emptier", [0.7, 1.2, math.inf])
def test_savings_hold_where_the_dense_kernel_falls_behind_or_is_not_timed(dense_when_emptier):
    saved = savings(dense_when_emptier)
    assert min(saved) == 0.45
    assert [saved[0.5], saved[0.8]] == pytest.approx([0.1, 0.4], abs=0.03)
