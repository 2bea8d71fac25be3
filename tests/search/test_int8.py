"""`optimize(..., precision="int8")` from the arguments to the report."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convswap
from convswap.api import follow
from convswap.compress.compressed import simulation
from convswap.frontend.module.wrapper import narrow_layers, plain_copy
from convswap.recipe import Recipe
from convswap.report.public import Report
from convswap.runtime.runner import RegionRunner, clamping
from convswap.search import precision as narrow
from convswap.search.half import IN_PYTORCH
from convswap.support.errors import InputError, ParityError
from tests.cases.clock import time_narrow_models_at
from tests.cases.int8_models import in_int8, int8_names
from tests.cases.pruning import Net, convs, images, relative_error, zero_share


@pytest.fixture(scope="module")
def optimised():
    torch.manual_seed(0)
    model = Net(width=16, blocks=1)
    return model, in_int8(model)


def test_it_computes_in_int8_and_stays_close(optimised, launches):
    (model, fast), x = optimised, images(32)
    assert int8_names(fast) == {"stem.0", "blocks.0.first.0", "blocks.0.second.0", "head"}
    result = fast(x)
    assert launches and result.dtype == torch.float32
    assert relative_error(result, model(x)) < 0.15
    # Only rounded inputs saturate.
    bright, simulated = 50 * x, simulation(fast, narrow_layers(fast))
    with clamping():
        assert relative_error(fast(bright), simulated(bright)) < 0.05
        assert relative_error(fast(bright), plain_copy(fast)(bright)) > 0.5


def test_the_report_gives_the_cost_apart_from_parity(optimised):
    report = optimised[1].report
    assert {row.precision for row in report.layers} == {"int8"}
    (step,) = report.steps
    assert (step.kind, step.description) == ("quantisation", "4 of 4 layers in int8")
    assert step.gain > 0 and report.exact_speedup > 0 and step.change.relative_error > 0
    assert report.parity.passed and report.parity.tolerance < 0.2 and report.lossy is None
    assert "4 of 4 layers in int8" in report.to_html()
    assert "against the quantised model" in report.to_text(layers=True)
    restored = Report.from_dict(json.loads(json.dumps(report.to_dict())))
    assert restored.quantization == report.quantization


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.filterwarnings("ignore:convswap computed an input again")
def test_wild_inputs_run_in_float32_and_leave_other_images_alone(optimised, value):
    fast, x = optimised[1], images(2)
    wild = x.clone()
    wild[0, :, 3, 3] = value
    expected = plain_copy(fast)(wild)[0]
    torch.testing.assert_close(fast(wild)[0], expected, rtol=1e-4, atol=0, equal_nan=True)
    assert torch.equal(fast(wild)[1], fast(x)[1])


def test_gradients_and_the_state_dict_are_those_of_the_rounded_weights(optimised):
    model, fast = optimised
    rounded = copy.deepcopy(model)
    rounded.load_state_dict(fast.state_dict())
    x = images(2).requires_grad_()
    ours, theirs = (torch.autograd.grad(each(x).sum(), x)[0] for each in (fast, rounded))
    assert torch.equal(ours, theirs)


def test_pruning_comes_first_and_keeps_its_zeros():
    model, labelled = Net(width=16, blocks=1), iter([(images(8), torch.zeros(8).long())])
    options = {"calibration": images(32), "keep": ["head", "stem"]}
    fast = in_int8(model, prune=0.5, eval_data=labelled, **options)
    report = fast.report
    assert zero_share(fast) >= report.pruning.sparsity >= 0.5
    for conv, pruned in zip(convs(fast), report.pruning.layers, strict=True):
        assert (conv.weight == 0).double().mean() >= pruned.sparsity - 1e-9
    assert [step.kind for step in report.steps] == ["pruning", "quantisation"]
    assert all(step.accuracy.images == 8 and step.gain for step in report.steps)
    assert report.quantization.float_layers() == {"kept on request": ["stem.0", "head"]}
    assert [row.precision for row in report.layers] == ["float32", "int8", "int8"]


def test_the_users_measure_is_of_the_returned_kernels():
    x = images(1)
    fast = in_int8(Net(blocks=0), evaluate=lambda model: float(model(x).norm()))
    score = fast.report.steps[0].accuracy.score
    assert score.after == fast(x).norm().item() != plain_copy(fast)(x).norm().item()


@pytest.mark.parametrize("refuted", [False, True])
def test_a_layer_that_gains_nothing_keeps_its_own_weights(refuted, monkeypatch):
    def slow(wide, narrow):
        return {"stem.0.weight"} & {each.weight_name for each in narrow if each.spec.narrow}

    monkeypatch.setattr(narrow, "no_faster_when_narrow", slow)
    monkeypatch.setattr(Recipe, "insists_on", lambda *_: False)
    monkeypatch.setattr(narrow, "measurably_faster", lambda _: refuted)
    model = Net(blocks=1)
    fast = in_int8(model)
    expected = {} if refuted else {"int8 is no faster there": ["stem.0"]}
    assert fast.report.quantization.float_layers() == expected
    assert torch.equal(fast.stem[0].weight, model.stem[0].weight) != refuted


def test_the_exact_model_is_returned_if_int8_is_no_faster(monkeypatch):
    time_narrow_models_at(monkeypatch, 0.25)
    model, x = Net(blocks=0), images(2)
    fast = in_int8(model, force=None)
    assert not fast.report.steps and not int8_names(fast)
    assert "No layer runs in int8" in fast.report.to_text()
    torch.testing.assert_close(fast(x), model(x))


def test_a_sensitive_layer_is_named_unless_the_weights_are_untrained():
    model = Net(blocks=0)
    nn.init.constant_(model.stem[1].bias, 300)
    (warning,) = in_int8(model).report.quantization.warnings
    assert "stay in float32 at a cost in speed: head" in warning
    recipe = Recipe(precision="int8", calibration=images(32), force="shift", untrained=True)
    assert int8_names(follow(recipe, model, images(1))) == {"stem.0", "head"}


class Unusual(nn.Module):
    """A tied layer below Python code, a linear layer outside any region, and a discrete output."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Conv2d(3, 3, 3, padding=1)
        self.body = nn.Sequential(self.shared, nn.ReLU(), self.shared)
        self.head = nn.Linear(12, 4)

    def forward(self, x):
        y = self.body(x)
        y = y if y.sum() > -1e9 else -y
        return y, self.head(y).argmax(-1)


class Reshaping(nn.Module):
    """Sizes are read, features are the last axis, and a weight is also used transposed."""

    def __init__(self):
        super().__init__()
        self.stem, self.tied = nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 8, 3)
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(8 * 36, 8)

    def forward(self, x):
        y = F.conv_transpose2d(self.tied(self.stem(x).relu()), self.tied.weight)
        y = self.mix(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        y = F.avg_pool2d(F.interpolate(y, size=x.shape[2:]), 2)
        return self.head(y.reshape(x.size(0), -1))


def test_regions_that_reshape(tmp_path):
    model, x = Reshaping(), images(16)
    fast = in_int8(model)
    assert {"stem", "mix"} <= int8_names(fast) and fast.report.parity.passed
    assert relative_error(fast(x), model(x)) < 0.15
    convswap.save(fast, tmp_path / "file")
    assert torch.equal(convswap.load(tmp_path / "file")(x), fast(x))


def test_tied_layers_and_python_parts():
    fast = in_int8(Unusual())
    assert [row.precision for row in fast.report.layers] == ["int8", "int8"]
    assert fast.report.quantization.float_layers() == {IN_PYTORCH: ["head"]}
    assert fast.report.parity.passed


@pytest.mark.parametrize("fault", [lambda y: y * 1.1, lambda y: y.roll(1, 1)])
def test_parity_catches_a_wrong_int8_result(monkeypatch, fault):
    call = RegionRunner.__call__

    def faulty(runner, *inputs, **options):
        outputs = call(runner, *inputs, **options)
        return tuple(map(fault, outputs)) if runner.plans[0].quantized else outputs

    monkeypatch.setattr(RegionRunner, "__call__", faulty)
    with pytest.raises(ParityError, match="failed parity"):
        in_int8(Net(blocks=1))


@pytest.mark.parametrize(
    "convert, options, message",
    [
        (nn.Module.half, {}, "float32 weights, and this model's are float16"),
        (nn.Module.bfloat16, {}, "are bfloat16"),
        (lambda model: model.to("meta"), {}, "does not run on meta"),
        (nn.Module.float, {"precision": "int4"}, "unknown precision 'int4'"),
        (nn.Module.float, {"calibration": "none"}, "int8 needs images"),
        (nn.Module.float, {"compress_rate": 0.5}, "leave out compress_rate="),
        (nn.Module.float, {"keep": "tail"}, "matches no convolution or linear layer"),
    ],
)
def test_mistakes_are_named(convert, options, message):
    with pytest.raises(InputError, match=message):
        convswap.optimize(convert(Net()), images(1), **{"precision": "int8", **options})
