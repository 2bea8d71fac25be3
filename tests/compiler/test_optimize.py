"""`optimize`: its arguments, what it returns and its report."""

import copy
import types

import pytest
import torch
from torch import nn

import convswap
from convswap.compiler import acceptance
from convswap.compiler.timing import folded_baseline
from convswap.frontend.capture.inputs import default_shape, example_for
from convswap.frontend.fusion import chain
from convswap.frontend.module.wrapper import graphs_of
from convswap.report.data import Timing
from convswap.support.errors import InputError, ParityError
from convswap.support.timer import Spread
from tests.cases.graphs import (
    CHANNELS,
    Classifier,
    Net,
    assert_agrees,
    assert_behaves,
    assert_same,
    block,
    conv,
    forced,
    image,
    ran,
    randomised,
    skipped,
)


@pytest.fixture
def model():
    return randomised(Classifier())


def pretend_speedup(monkeypatch, speedup):
    timing = Timing.of(2, Spread((speedup,) * 5), Spread((1.0,) * 5), None)
    monkeypatch.setattr(acceptance, "time_against_baselines", lambda *args, runs=None: timing)


def break_folding(monkeypatch, only=lambda module: True):
    """Per-layer checks start from the folded weights, so only the whole model's can see this."""
    fold = chain.folded_weights

    def slightly_wrong(module, *rest):
        weight, bias = fold(module, *rest)
        return weight * (1.05 if only(module) else 1), bias

    monkeypatch.setattr(chain, "folded_weights", slightly_wrong)


def test_the_report_and_silence(model, capfd):
    report = forced(model).report.to_dict()
    assert capfd.readouterr() == ("", "")
    assert [(row["name"], row["implementation"]) for row in report["layers"]] == [
        ("stem.0", "shift"),
        ("body.0", "shift"),
    ]
    assert report["parity"]["passed"]
    assert report["parity"]["inputs"] == 3
    assert 0 < report["parity"]["max_error"] < 1e-4
    assert report["speedup"] == report["timing"]["speedup"]["median"]
    assert report["timing"]["speedup_over_folded"]["median"] > 0


def test_the_callers_model_input_and_generator_are_untouched():
    model = randomised(nn.Sequential(nn.ReLU(inplace=True), block())).train()
    x, weights = image(), copy.deepcopy(model.state_dict())
    before, generator = x.clone(), torch.get_rng_state()
    fast = forced(model, x)
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(x, before)
    assert model.training
    assert not fast.training
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert_behaves(fast, model.eval(), x)


def test_a_faster_model_is_returned(model, monkeypatch):
    pretend_speedup(monkeypatch, 1.5)
    fast = convswap.optimize(model, image())
    assert fast.report.speedup == 1.5
    assert ran(fast, image()) == [row.implementation for row in fast.report.layers]


def test_the_original_is_returned_when_nothing_is_gained(model, monkeypatch):
    pretend_speedup(monkeypatch, 1.01)
    fast = convswap.optimize(model, x := image())
    assert "not measurably faster" in fast.report.kept_original
    assert fast.report.speedup == 1
    assert {row.implementation for row in fast.report.layers} == {"torch"}
    assert torch.equal(fast(x), model(x))
    assert ran(fast, x) == []
    assert type(fast) is type(forced(model))


@pytest.mark.parametrize(
    ("speedup", "noise", "seconds", "rounds", "kept"),
    [
        (1.17, 0.3, 0.1, [5, 20, 80], False),
        (1.17, 0.03, 0.1, [5], False),
        (0.7, 0.1, 0.1, [5], True),
        (1.03, 0.3, 0.1, [5, 20, 80], True),
        (1.17, 0.3, 2.0, [5], True),
    ],
)
def test_a_close_verdict_is_measured_for_longer(
    model, monkeypatch, speedup, noise, seconds, rounds, kept
):
    asked = []

    def measure(fast, eager, folded, example, progress, count=5, runs=None):
        asked.append(count)
        times = tuple(seconds / (speedup + noise * (0, -1, 1, -1, 1)[i % 5]) for i in range(count))
        return Timing.of(2, Spread((seconds,) * count), Spread(times), None)

    monkeypatch.setattr(acceptance, "time_against_baselines", measure)
    report = convswap.optimize(model, image()).report
    assert (asked, report.timing.rounds, bool(report.kept_original)) == (rounds, rounds[-1], kept)


def test_force_ignores_timing(model, monkeypatch):
    pretend_speedup(monkeypatch, 0.5)
    assert ran(forced(model), image()) == ["shift", "shift"]


def test_a_pin_ignores_timing(model, monkeypatch, tmp_path):
    pretend_speedup(monkeypatch, 0.5)
    rules = tmp_path / "my.toml"
    rules.write_text('version = 1\n[[pin]]\nlayers = ["*"]\nimplementation = "shift"\n')
    assert ran(convswap.optimize(model, image(), rules=rules), image()) == ["shift", "shift"]


def test_fft_options_without_effect_are_pointed_out(model):
    assert "no effect" in forced(model, compress_rate=50).report.warnings[0]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscript_is_left_alone_and_named():
    scripted = torch.jit.trace(randomised(block()), image())
    for model, used in ((scripted, []), (nn.Sequential(scripted, conv()), ["shift"])):
        fast = forced(model)
        assert_agrees(fast, model, image())
        assert ran(fast, image()) == used
        assert "it is TorchScript" in skipped(fast).values()


def test_a_model_without_convolutions():
    model = nn.Linear(4, 4)
    fast = convswap.optimize(model, x := torch.randn(3, 4))
    assert "no convolution" in fast.report.kept_original
    assert torch.equal(fast(x), model(x))


def test_a_bare_convolution():
    fast = forced(model := conv())
    assert [(row.name, row.implementation) for row in fast.report.layers] == [("Conv2d", "shift")]
    assert_behaves(fast, model, image())


def test_a_model_that_fails_parity_is_never_returned(model, monkeypatch):
    break_folding(monkeypatch)
    with pytest.raises(ParityError, match="failed parity"):
        forced(model)
    fast = convswap.optimize(model, x := image())
    assert "failed parity" in fast.report.kept_original
    assert torch.equal(fast(x), model(x))


def test_fresh_inputs_catch_what_a_blank_example_hides(monkeypatch):
    break_folding(monkeypatch)
    with pytest.raises(ParityError):
        forced(conv(), image().zero_())


def test_an_empty_result_does_not_pass_for_parity(monkeypatch):
    def detect(m, x):
        scores = m.body(x)
        return scores[scores > 1e6].tolist()

    break_folding(monkeypatch)
    with pytest.raises(ParityError):
        forced(Net(detect, body=block()))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "finish", [lambda y, x: y, lambda y, x: (x + 1, y), lambda y, x: y.argmax(1)]
)
def test_outputs_that_are_not_numbers_never_pass(value, finish):
    model = Net(lambda m, x: finish(m.b(m.a(x)).mean((2, 3)), x), a=conv(), b=conv())
    model.a.weight.data[0, 0, 1, 1] = value
    with pytest.raises(ParityError, match=r"proves nothing; a\.weight holds NaN or infinity"):
        forced(model)
    report = convswap.optimize(model, image()).report
    assert not report.parity.passed
    assert "a.weight" in report.kept_original


def test_outputs_that_ignore_the_input_are_checked_with_other_weights(model, monkeypatch):
    nn.init.zeros_(model.fc.weight)
    assert "random weights" in forced(model).report.parity.note
    with pytest.raises(ParityError, match="prove nothing"):
        forced(Net(lambda m, x: m.conv(x) * 0, conv=conv()))
    break_folding(monkeypatch)
    with pytest.raises(ParityError, match="failed parity"):
        forced(model)


def test_ties_in_a_ranking_do_not_fail_parity_but_errors_before_it_do(monkeypatch):
    def rank(m, x):
        y = m.conv(x)
        return (y + (m.conv(3 * x) / 3 - y) * 1 - y + 1).flatten(1).topk(20).indices

    model = Net(rank, conv=conv())
    assert "before a top-k" in forced(model, force="fft").report.parity.note
    break_folding(monkeypatch)
    with pytest.raises(ParityError):
        forced(Net(lambda m, x: (m.conv(x) + x).argmax(1), conv=conv()))


def test_lossy_fft_is_reported_apart_from_parity(model):
    fast = forced(model, force="fft", compress_rate=50)
    assert fast.report.parity.passed
    assert fast.report.parity.max_error < 1e-4 < fast.report.lossy.max_error
    assert not torch.allclose(fast(x := image()), model(x), atol=1e-4)
    assert forced(model, force="fft", next_power2=True).report.lossy is None


def test_several_sizes_are_planned(model):
    fast = forced(model, shapes=[(1, CHANNELS, 6, 12)])
    (other,) = fast.report.other_sizes
    assert other.layers[0].input_shape == (1, CHANNELS, 6, 12)
    assert other.parity.passed
    ((first, second),) = graphs_of(fast)[0].plans
    assert [first.input_shapes, second.input_shapes] == [((2, 8, 10, 10),), ((1, 8, 6, 12),)]


def test_pruning_goes_first(model):
    fast = forced(model, force="ellr", prune=0.5, calibration="none")
    pruned = convswap.prune(model, 0.5, example_inputs=image(), calibration="none")
    assert_behaves(fast, pruned, image())
    assert sum(row.sparsity for row in fast.report.layers) == pytest.approx(1, abs=0.01)
    assert fast.report.pruning is not None


def test_rules_exclude_a_layer_and_warn_of_a_pattern_that_matches_none(model, tmp_path):
    (rules := tmp_path / "my.toml").write_text('version = 1\nexclude = ["stem.*", "stam"]\n')
    fast = forced(model, rules=rules)
    assert ran(fast, image()) == ["torch", "shift"]
    assert any("stam" in warning for warning in fast.report.warnings)


def test_progress_reaches_the_end_of_each_stage(model):
    last = {}
    forced(model, progress=lambda stage, done, total: last.update({stage: done == total}))
    assert last["Checking parity"]
    assert last["Timing the model"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"force": "shfit"}, "shift"),
        ({"compress_rate": 100}, "percentage"),
        ({"example_inputs": torch.zeros(1, 3, 10, 10)}, "refuses an input of 1x3x10x10"),
        ({"example_inputs": (1, 8, 10, 10)}, "found no tensor"),
        ({"example_inputs": image(0)}, "is empty"),
        ({"shapes": [(10, 10)]}, "needs 4 sizes"),
        ({"shapes": (1, 8, 10, 10)}, "positive sizes"),
        ({"shapes": [(1, 3, 10, 10)]}, "refuses an input of 1x3x10x10"),
        ({"calibration": "none"}, "calibration= needs prune="),
        ({"model": nn.LazyConv2d(4, 3)}, "call it once first"),
        ({"progress": "yes"}, "progress must be"),
        ({"model": {"weight": torch.ones(1)}}, "must be a torch.nn.Module"),
    ],
)
def test_bad_arguments_are_named(model, arguments, message):
    with pytest.raises(InputError, match=message):
        convswap.optimize(**{"model": model, "example_inputs": image(), **arguments})


def test_the_default_shape_comes_from_the_model():
    model = block()
    assert default_shape(model)[0] == (CHANNELS, 224, 224)
    model.config = types.SimpleNamespace(image_size=[10, 12], num_channels=CHANNELS)
    assert default_shape(model)[0] == (CHANNELS, 10, 12)
    model.pretrained_cfg = {"input_size": (3, 10, 10)}
    report = convswap.optimize(model.double()).report
    assert report.input_shapes == ((1, CHANNELS, 10, 10),)
    assert report.input_source == "the model's configuration"


def test_a_mask_follows_its_image_to_another_size():
    given = {"pixels": image(), "mask": torch.ones(2, 10, 10, dtype=torch.bool), "k": torch.ones(3)}
    resized = example_for(block(), given).resized((1, CHANNELS, 6, 4))
    assert resized.shapes == ((1, CHANNELS, 6, 4), (1, 6, 4), (3,))


@torch.no_grad()
def test_the_baseline_is_folded_and_channels_last(model):
    baseline, x = folded_baseline(model, image()), image()
    assert_agrees(baseline, model, x)
    with torch.profiler.profile() as profile:
        baseline(x)
    assert not any("batch_norm" in event.name for event in profile.events())
    assert folded_baseline(block(), x)(x).is_contiguous(memory_format=torch.channels_last)
    narrow, column = conv().bfloat16(), image(2, 10, 1).bfloat16()  # oneDNN gets this one wrong
    assert_same(folded_baseline(narrow, column)(column), narrow(column), 0.02)
    viewing = Net(lambda m, x: m.body(x).view(x.size(0), -1), body=block()).eval()
    assert_agrees(folded_baseline(viewing, x), viewing, x)
