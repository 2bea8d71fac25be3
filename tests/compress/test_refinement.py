import dataclasses

import pytest
import torch

import convswap
from convswap.backends.cpu.backend import cpu_backend
from convswap.compress.calibration.recorded import RecordedModel
from convswap.compress.data.batches import Batch
from convswap.compress.prune import pruner, refinement
from convswap.compress.prune.refinement import find_tail
from tests.cases.pruning import Net, convs, images, summarised

pytestmark = pytest.mark.filterwarnings("ignore:Pruning")


def with_and_without(monkeypatch, model, **options):
    data = images(64)
    refined = convswap.prune(model, 0.7, calibration=data, **options)
    monkeypatch.setattr(pruner, "refine", lambda *_: {})
    return refined, convswap.prune(model, 0.7, calibration=data, **options)


def reschedule(monkeypatch, steps, **changes):
    changes["steps_by_sparsity"] = {0.7: steps}
    for dtype, schedule in list(refinement.SCHEDULES.items()):
        monkeypatch.setitem(refinement.SCHEDULES, dtype, dataclasses.replace(schedule, **changes))


def changed(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return [name for name in ours if not torch.equal(ours[name], theirs[name])]


@torch.no_grad()
def test_the_tail_alone_gives_the_models_scores():
    model, batch = Net(blocks=4), Batch((images(4),))
    tape, values = RecordedModel(model, batch).start(batch)
    tail = find_tail(tape)
    last_map, scores = tail.run(tail.entry_from(values, {}), {})
    torch.testing.assert_close(last_map, model.features(batch.image))
    torch.testing.assert_close(scores, model(batch.image))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_refining_moves_only_the_last_survivors_and_lowers_the_error(monkeypatch, dtype):
    monkeypatch.setattr(cpu_backend(), "torch_gains_from_bfloat16", dtype == torch.bfloat16)
    monkeypatch.setattr(refinement, "PUSH", 0)  # random weights hold no detectors to protect
    reschedule(monkeypatch, steps=150)
    model, unseen = Net(blocks=4), images(256)
    refined, plain = with_and_without(monkeypatch, model)
    assert changed(refined, plain) == ["blocks.3.first.0.weight", "blocks.3.second.0.weight"]
    for ours, theirs in zip(convs(refined), convs(plain), strict=True):
        assert torch.equal(ours.weight == 0, theirs.weight == 0)
    errors = [(one.features(unseen) - model.features(unseen)).norm() for one in (refined, plain)]
    assert errors[0] < errors[1]


def test_kept_layers_are_not_refined(monkeypatch):
    reschedule(monkeypatch, steps=100, rate=0.004)
    refined, plain = with_and_without(monkeypatch, Net(blocks=4), keep="blocks.3.second")
    assert changed(refined, plain) == ["blocks.3.first.0.weight"]


def test_a_refinement_that_does_harm_is_dropped(monkeypatch):
    reschedule(monkeypatch, rate=1e3, steps=5)
    assert changed(*with_and_without(monkeypatch, Net(blocks=4))) == []


def test_a_model_without_class_scores_is_not_refined(monkeypatch):
    class Backbone(Net):
        forward = Net.features

    assert changed(*with_and_without(monkeypatch, Backbone(blocks=4))) == []


def test_the_seed_fixes_the_refined_weights(monkeypatch):
    reschedule(monkeypatch, steps=40)
    model, data = Net(blocks=4), images(32)
    assert changed(*(convswap.prune(model, 0.7, calibration=data) for _ in range(2))) == []


@pytest.mark.parametrize(
    ("amount", "rate", "refined"), [(0.7, 0.004, True), (0.7, 1e3, False), (0.5, 0.004, False)]
)
def test_the_summary_says_whether_refinement_was_kept(monkeypatch, amount, rate, refined):
    reschedule(monkeypatch, steps=100, rate=rate)
    _, summary = summarised(Net(blocks=4), amount, calibration=images(64))
    assert ("refinement" in summary.method) == refined


def test_a_tail_that_autograd_refuses_is_not_refined(monkeypatch):
    class Refused(Net):
        def forward(self, x):
            scores = super().forward(x)
            return torch.special.zeta(scores.square() + 2, 1.0)

    assert changed(*with_and_without(monkeypatch, Refused(blocks=4))) == []


def test_a_failure_during_refinement_is_not_swallowed():
    def progress(stage, done, total):
        if stage == "Refining" and done == 2:
            raise RuntimeError("out of memory")

    with pytest.raises(RuntimeError, match="out of memory"):
        convswap.prune(Net(blocks=4), 0.7, calibration=images(32), progress=progress)
