import copy
import json
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils import prune as torch_prune
from torch.utils.data import DataLoader, TensorDataset

import convswap
from convswap.compress.calibration import tape, walk
from convswap.compress.prune import pruner, refit
from convswap.report.steps import PruningSummary
from convswap.support.codec import decode, encode
from convswap.support.errors import InputError
from tests.cases.pruning import Net, convs, images, relative_error, summarised, zero_share


def prune(model, amount=None, **options):
    options.setdefault("calibration", images(16))
    options.setdefault("example_inputs", images(1))
    return summarised(model, amount, **options)[0]


def same_state(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return list(ours) == list(theirs) and all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize("amount", [0.05, 0.5, 0.97])
@pytest.mark.parametrize("calibration", [None, "none"])
def test_the_amount_is_met_to_the_weight(amount, calibration):
    model = Net()
    total = sum(conv.weight.numel() for conv in convs(model))
    assert 0 <= zero_share(prune(model, amount, calibration=calibration)) - amount < 1 / total


def test_the_result_is_an_ordinary_copy_and_the_caller_is_undisturbed(capsys):
    model, data = Net().train(), images(8)
    before, pixels, generator = copy.deepcopy(model), data.clone(), torch.get_rng_state()
    pruned = convswap.prune(model, 0.3, calibration=data)
    assert same_state(model, before) and model.training and torch.equal(data, pixels)
    assert torch.equal(generator, torch.get_rng_state())
    assert type(pruned) is Net and not pruned.training
    assert all(p.requires_grad and p.is_contiguous() for p in pruned.parameters())
    Net().load_state_dict(pruned.state_dict())
    assert capsys.readouterr() == ("", "")


def test_reconstruction_is_far_better_than_magnitude():
    model, unseen = Net(), images(32)
    errors = [
        relative_error(prune(model, 0.6, calibration=data).features(unseen), model.features(unseen))
        for data in (images(64), "none")
    ]
    assert errors[0] < errors[1] / 3


def test_a_layer_that_sees_few_pixels_takes_fewer_zeros(monkeypatch):
    large, small = nn.Conv2d(4, 4, 5, padding=2), nn.Conv2d(4, 4, 5, padding=2)
    model, data = nn.Sequential(large, nn.AvgPool2d(6), small), images(4, channels=4)
    options = {"calibration": data, "example_inputs": data[:1]}
    wary = zero_share(prune(model, 0.5, **options)[2])
    monkeypatch.setattr(pruner, "scarcity", lambda *_: 0)
    assert wary < zero_share(prune(model, 0.5, **options)[2])


def test_a_residual_branch_is_not_amplified_to_match_the_drift(monkeypatch):
    models, data, unseen = [Net(blocks=4) for _ in range(3)], images(32), images(64)

    def error():
        pairs = ((prune(model, 0.55, calibration=data), model) for model in models)
        return sum(relative_error(*(net.features(unseen) for net in pair)) for pair in pairs)

    restrained = error()
    monkeypatch.setattr(refit, "RESCALING_POWER_FOR_SUMS", 1)
    assert restrained < error()


def test_a_layer_too_wide_to_reconstruct_gets_the_original_statistics(monkeypatch):
    monkeypatch.setattr(refit, "LARGEST_COVARIANCE", 0)
    model, data = Net(), images(16)
    expected, actual = (
        net.blocks[0].first(net.stem(data).relu())
        for net in (model, prune(model, 0.6, calibration=data))
    )
    for statistic in (torch.mean, torch.std):
        ours, theirs = statistic(actual, (0, 2, 3)), statistic(expected, (0, 2, 3))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect", "bias": False},
        {"kernel_size": (2, 4), "padding": "same"},
        {"kernel_size": (3, 1), "stride": (2, 1), "dilation": 2, "padding": (1, 2)},
        {"kernel_size": 3, "groups": 2},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_duplicated_inputs_are_pruned_almost_for_free(options):
    model = nn.Sequential(nn.Conv2d(8, 4, **options))
    data = torch.randn(32, 4, 9, 9).repeat_interleave(2, dim=1)
    pruned = prune(model, 0.4, calibration=data, example_inputs=data[:1])
    assert relative_error(pruned(data), model(data)) < 0.08


def test_a_seed_fixes_the_result_even_with_a_shuffling_loader():
    model = Net()
    loader = DataLoader(TensorDataset(images(20), torch.zeros(20)), batch_size=6, shuffle=True)
    first, again, other = (prune(model, 0.5, calibration=loader, seed=seed) for seed in (1, 1, 2))
    assert same_state(first, again) and not same_state(first, other)


def test_every_form_of_the_same_data_gives_the_same_model():
    model, data = Net(blocks=1), images(8)
    expected = prune(model, 0.5, calibration=data)
    for form in (
        data.numpy(),
        list(data.split(4)),
        (batch for batch in data.split(4)),
        [(data, torch.arange(8))],
        [{"image": data, "label": torch.arange(8)}],
    ):
        assert same_state(prune(model, 0.5, calibration=form), expected)
    assert zero_share(prune(model, 0.5, calibration=TensorDataset(data, torch.arange(8)))) == 0.5


def test_an_endless_stream_is_read_only_so_far(monkeypatch):
    monkeypatch.setattr("convswap.compress.data.calibration.MOST_IMAGES", 24)
    stream = iter(lambda: [images(4)], None)
    assert summarised(Net(), 0.5, calibration=stream)[1].calibration_images == 24


def test_paused_batches_stay_within_the_memory_bound(monkeypatch):
    monkeypatch.setattr(walk, "MEMORY", 100_000)
    held, visits = [], walk.LayerWalk.visits

    def watched(self, weight):
        yield from visits(self, weight)
        playbacks = [
            playback
            for paused in self._paused_batches
            for playback in (paused.original, paused.changed)
        ]
        held.append(sum(t.nbytes for playback in playbacks for t in playback.values.values()))

    monkeypatch.setattr(walk.LayerWalk, "visits", watched)
    prune(Net(), 0.5, calibration=images(128))
    assert 0 < max(held) <= 150_000  # all 128 images would take 1.1 MB


def test_the_work_is_linear_in_depth(monkeypatch):
    steps, step = [], tape.Playback.run_next
    monkeypatch.setattr(tape.Playback, "run_next", lambda *args: (steps.append(1), step(*args))[1])
    counts = []
    for blocks in (3, 12):
        steps.clear()
        prune(Net(blocks=blocks), 0.5, calibration=images(4))
        counts.append(len(steps))
    assert counts[1] < 4.2 * counts[0]


@pytest.mark.parametrize(("kept", "block"), [(2, 4), (1, 3)])
@pytest.mark.parametrize("calibration", ["none", "builtin"])
def test_a_pattern_runs_along_input_channels(kept, block, calibration):
    model = Net()
    pruned, summary = summarised(model, pattern=f"{kept}:{block}", calibration=calibration)
    for conv in convs(pruned.blocks):
        assert (conv.weight.unflatten(1, (-1, block)).count_nonzero(2) == kept).all()
    assert ("multiple of 4" in summary.layers[0].note) == (block == 4)


def test_kept_layers_are_untouched_and_the_rest_make_up_for_them():
    model = Net(blocks=3)
    pruned = prune(model, 0.5, keep=["blocks.1", "*.2.second.0"])
    assert same_state(pruned.blocks[1], model.blocks[1])
    assert same_state(pruned.blocks[2].second, model.blocks[2].second)
    assert zero_share(pruned) == 0.5


@pytest.mark.parametrize("goal", [{"amount": 0.6}, {"pattern": "2:4"}])
def test_existing_zeros_stay_zero(goal):
    model = Net()
    for conv in convs(model):
        conv.weight.data *= torch.rand_like(conv.weight) > 0.3
    for before, after in zip(convs(model), convs(prune(model, **goal)), strict=True):
        assert not after.weight[before.weight == 0].any()


def test_a_model_with_enough_zeros_is_left_as_it_is():
    sparse = prune(Net(), 0.7)
    with pytest.warns(UserWarning, match="zero already"):
        assert same_state(convswap.prune(sparse, 0.5), sparse)


def test_masks_and_parametrisations_become_ordinary_weights():
    model, x = Net(), images(2)
    first, second, third = convs(model.blocks)[:3]
    torch_prune.random_unstructured(first, "weight", 0.4)
    parametrizations.weight_norm(second)
    nn.utils.spectral_norm(third)
    expected = model(x)
    torch.testing.assert_close(prune(model, 0.0)(x), expected)
    pruned = prune(model, 0.6)
    Net().load_state_dict(pruned.state_dict())
    assert zero_share(pruned) >= 0.6
    assert not convs(pruned.blocks)[0].weight[first.weight_mask == 0].any()
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_precision_is_kept(dtype):
    with torch.inference_mode():
        pruned = prune(Net().to(dtype), 0.5)
    assert {p.dtype for p in pruned.parameters()} == {dtype} and zero_share(pruned) >= 0.5


def test_dead_layers_leave_finite_weights():
    model = Net()
    nn.init.zeros_(model.blocks[0].second[1].weight)
    nn.init.constant_(model.blocks[1].first[1].bias, -100)
    pruned, x = prune(model, 0.5), images(4)
    assert zero_share(pruned) >= 0.5 and relative_error(pruned(x), model(x)) < 0.2


def test_the_summary_survives_json_and_progress_completes():
    seen = {}
    _, summary = summarised(
        Net(), 0.5, progress=lambda stage, done, total: seen.update({stage: done == total})
    )
    assert seen == {"Measuring sensitivity": True, "Pruning": True}
    assert (summary.calibration, summary.accuracy) == ("builtin", None)
    assert 0 < summary.change.relative_error < 0.5 and not summary.warnings
    assert decode(PruningSummary, json.loads(json.dumps(encode(summary))), "pruning") == summary


def test_damage_is_announced():
    with pytest.warns(UserWarning, match="damaged the model"):
        convswap.prune(Net(), 0.98, calibration="none")


def test_heavy_pruning_on_the_photographs_is_announced():
    _, summary = summarised(Net(blocks=1), 0.7)
    assert any("too few" in warning for warning in summary.warnings)


def test_the_photographs_are_not_used_unasked_where_they_do_not_suit():
    unknown = Net()
    del unknown.pretrained_cfg
    for model, cause in ((Net(channels=1), "1 input channel"), (unknown, "preprocessing")):
        x = images(1, model.stem[0].in_channels)
        with pytest.raises(InputError, match=cause):
            convswap.prune(model, 0.3, example_inputs=x)
        with pytest.warns(UserWarning, match=cause):
            pruned = convswap.prune(model, 0.3, example_inputs=x, calibration="builtin")
        assert zero_share(pruned) >= 0.3
    with warnings.catch_warnings(action="error"):
        convswap.prune(unknown, 0.3, example_inputs=images(1), mean=0.5, std=[0.2, 0.3, 0.2])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"amount": 1.5}, "below 1"),
        ({"amount": 50}, "for 50%, write 0.5"),
        ({"amount": float("nan")}, "below 1"),
        ({"amount": "0.5"}, "below 1"),
        ({"amount": None}, "how much"),
        ({"pattern": "4:2"}, "n:m"),
        ({"pattern": "1:4"}, "only one"),
        ({"amount": None, "pattern": "2:5"}, "multiple of 5"),
        ({"keep": "nothing*"}, "matches no convolution"),
        ({"keep": "blocks"}, "reaches only"),
        ({"keep": [3]}, "globs"),
        ({"seed": -1}, "seed"),
        ({"mean": 0.5}, "together"),
        ({"mean": 0.5, "std": 0}, "positive"),
        ({"mean": [0, 0], "std": 1}, "3 input channels"),
        ({"calibration": "no/such/folder"}, "does not exist"),
        ({"calibration": []}, "empty"),
        ({"calibration": 7}, "iterable"),
        ({"calibration": ["a.jpg"]}, "must yield tensors"),
        ({"calibration": torch.zeros(5)}, "must hold images"),
        ({"calibration": torch.zeros(2, 5, 12, 12)}, "does not accept"),
        ({"calibration": torch.full((2, 3, 12, 12), torch.nan)}, "NaN"),
        ({"calibration": torch.zeros(2, 3, 12, 12, dtype=torch.uint8)}, "does not accept"),
    ],
)
def test_bad_arguments_name_their_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        convswap.prune(Net(), **{"amount": 0.5, **options})


def test_a_model_without_convolutions_is_refused():
    with pytest.raises(InputError, match="no Conv2d"):
        convswap.prune(nn.Linear(2, 2), 0.5)
