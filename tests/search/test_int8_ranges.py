"""int8 outside its calibration, and a reported cost that is the returned model's."""

import copy
import functools
import itertools
import math
import warnings

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import convswap
from convswap.frontend.module.wrapper import narrow_layers, plain_copy
from convswap.runtime.runner import building_at_once
from tests.cases.exporting import binding, needs, on_linux
from tests.cases.graphs import Net
from tests.cases.pruning import job_for

RERUN = "computed an input again in float32"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def two_layers(channels=3):
    return nn.Sequential(nn.Conv2d(channels, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)).eval()


def in_int8(model, example, calibration, **options):
    options = {"force": "shift", **options}
    return convswap.optimize(model, example, precision="int8", calibration=calibration, **options)


def error(actual, expected):
    return float((actual - expected).std() / expected.std())


def parts(count, side=32):
    return 0.45 + 0.1 * torch.rand(count, 1, side, side)


@functools.cache
def inspector(side):
    good = parts(24, side)
    return in_int8(two_layers(1), good[:1], good)


@pytest.mark.parametrize("flaw", [1.0, -0.5, math.nan, math.inf])
@pytest.mark.parametrize("side", [32, 160])
def test_a_flaw_gets_the_float_answer_and_other_images_keep_theirs(side, flaw):
    fast = copy.deepcopy(inspector(side))  # each model warns once
    batch = parts(5, side)
    with warnings.catch_warnings(action="error"):
        before = fast(batch)
    batch[3, :, 10:14, 10:14] = flaw
    with pytest.warns(RuntimeWarning, match=RERUN) as caught:
        after, _ = fast(batch), fast(batch)
    assert len(caught) == 1
    torch.testing.assert_close(after[3], plain_copy(fast)(batch)[3], equal_nan=True)
    assert torch.equal(after[[0, 1, 2, 4]], before[[0, 1, 2, 4]])


def test_a_range_left_inside_is_noticed_too():
    smooth = torch.rand(72, 1, 1, 1).expand(-1, -1, 16, 16) + torch.rand(72, 1, 16, 16) / 50
    model = two_layers(1)
    model[0].weight -= model[0].weight.mean((2, 3), keepdim=True)
    model[0].bias.zero_()
    fast, rough = in_int8(model, smooth[:1], smooth, keep="0"), torch.rand(1, 1, 16, 16)
    with pytest.warns(RuntimeWarning, match=RERUN):
        assert error(fast(rough), model(rough)) < 0.1


@pytest.mark.filterwarnings("ignore:convswap")
def test_an_unplanned_size_is_right_on_general_layers_and_on_its_own_kernels():
    model, good = two_layers(1), parts(24)
    fast, bright = in_int8(model, good[:1], good), 4 * torch.rand(1, 1, 20, 21)
    for at_once in (False, True):
        with building_at_once(at_once):
            assert error(fast(bright), model(bright)) < 0.05


@on_linux
@needs("cc")
def test_saved_and_exported_models_check_their_ranges(tmp_path):
    good = parts(24)
    fast = in_int8(two_layers(1), good[:1], good)
    convswap.save(fast, tmp_path / "saved")
    loaded, batch = convswap.load(tmp_path / "saved"), parts(40)
    convswap.export(loaded, tmp_path)
    exported = binding(tmp_path)
    with exported["Model"](2) as run:
        clean = run(batch.numpy())
        batch[17, :, 10:14, 10:14] = 1
        with pytest.raises(exported["OutOfRange"], match="outside the ranges") as caught:
            run(batch.numpy())
        assert (caught.value.outputs[:17] == clean[:17]).all()
        assert (run(batch[:17].numpy()) == clean[:17]).all()
    with pytest.warns(RuntimeWarning, match=RERUN):
        loaded(batch)


@pytest.mark.parametrize("gain", [4, 0.01])
def test_layers_after_a_changed_weight_run_in_float32(gain):
    first, last = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, bias=False)
    model, x = (
        nn.Sequential(first, nn.BatchNorm2d(32), nn.ReLU(), last).eval(),
        torch.randn(32, 3, 16, 16),
    )
    fast = in_int8(model, x[:1], x)
    for each in (model, fast):
        each.state_dict()["1.weight"].mul_(gain)
    with pytest.warns(RuntimeWarning, match="1 int8 layers in float32"):
        assert error(fast(x), model(x)) < 0.05
    assert set(narrow_layers(fast)) == set(narrow_layers(copy.deepcopy(fast))) == {"0.weight"}


@pytest.mark.parametrize("scale", [5, 1 / 255])
def test_an_example_on_another_scale_opens_the_report(scale):
    model, raw = nn.Conv2d(3, 32, 3), torch.rand(72, 3, 16, 16)
    example = raw[:1] * scale
    first_fact = str(in_int8(model, example, raw).report).splitlines()[2]
    assert first_fact.startswith("Mismatch")
    mismatch = in_int8(model, example, raw).report.quantization.mismatch
    assert f"to {example.max():.3g}," in mismatch and "to 1." in mismatch
    assert not in_int8(model, raw[:1], raw).report.quantization.mismatch


@pytest.mark.parametrize("offset", [0, 30, 1000])
def test_a_stream_with_an_offset_is_stored_wide(offset, tmp_path):
    def forward(m, x):
        x = x + m.a(x - offset)
        return x + m.b(x - offset)

    model = Net(
        forward, a=nn.Conv2d(32, 32, 3, padding=1), b=nn.Conv2d(32, 32, 3, padding=1)
    ).eval()
    x = offset + torch.randn(72, 32, 12, 12)
    fast = in_int8(model, x[:1], x)
    true_error = error(fast(x), model(x))
    assert true_error < 0.05
    assert fast.report.steps[0].change.relative_error == pytest.approx(true_error, rel=0.2)
    assert narrow_layers(fast)["a.weight"].wide_maps == bool(offset)
    convswap.save(fast, tmp_path / "saved")
    assert torch.equal(convswap.load(tmp_path / "saved")(x), fast(x))


FORMS = {
    "tensor": lambda x: x,
    "loader": lambda x: DataLoader(TensorDataset(x), 32),
    "dataset": TensorDataset,
    "stream": lambda x: iter(x.split(8)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_sorted_data_is_sampled_throughout(form):
    model, day = nn.Conv2d(3, 32, 3), torch.rand(300, 3, 8, 8)
    data = torch.cat([torch.rand(2300, 3, 8, 8) / 5, day])
    fast = in_int8(model, day[:1], FORMS[form](data))
    assert error(fast(day), model(day)) < 0.02
    read, _, rest = fast.report.quantization.calibration_description.partition(" of ")
    assert 72 <= int(read) < 128 and rest == "the caller's 2600 inputs"


def test_an_endless_stream_is_cut_off_with_a_warning():
    x = torch.rand(64, 3, 4, 4)
    fast = in_int8(nn.Conv2d(3, 32, 3), x[:1], itertools.repeat(x))
    assert "only as far as 16384 inputs" in " ".join(fast.report.quantization.warnings)


class Pair(nn.Sequential):
    def forward(self, a, b):
        return super().forward(torch.cat([a, b], 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        lambda a, b: (a, b),
        lambda a, b: [(a, b)],
        lambda a, b: TensorDataset(a, b),
        lambda a, b: [{"b": b, "a": a, "path": "p", "index": torch.arange(len(a))}],
    ],
)
def test_both_inputs_are_calibrated(form):
    model, (a, b) = Pair(*two_layers(6)).eval(), torch.rand(2, 72, 3, 12, 12)
    fast = in_int8(model, (a[:1], b[:1] / 100), form(a, b))
    assert error(fast(a, b), model(a, b)) < 0.05 and not fast.report.quantization.warnings


def test_an_input_that_the_data_lacks_is_named():
    a, b = torch.rand(2, 24, 3, 12, 12)
    fast = in_int8(Pair(*two_layers(6)).eval(), (a[:1], b[:1]), a)
    assert "no values for b" in fast.report.quantization.warnings[0]


@pytest.mark.parametrize("shared", [slice(0, 96), slice(64, 128), slice(0, 16)])
def test_no_image_is_both_calibrated_and_evaluated_on(shared):
    x = torch.rand(128, 3, 8, 8)
    with job_for(
        two_layers(), example_inputs=x[:1], calibration=x[:96], eval_data=x[shared].flip(0)
    ) as job:
        fitted = torch.cat([load().image for load in job.calibration.batches])
        evaluated = torch.cat([batch.image for batch in job.evaluation.batches()])
        assert "left out" in " ".join(job.data_warnings())
    assert len(fitted) >= 44 and len(evaluated) >= len(x[shared]) // 2
    assert not set(fitted[:, 0, 0, 0].tolist()) & set(evaluated[:, 0, 0, 0].tolist())


def test_a_calibration_folder_inside_the_evaluation_folder_is_found(tmp_path):
    for number in range(24):
        path = tmp_path / ("inner" if number < 8 else "outer") / f"{number}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(torch.randint(256, (8, 8, 3), dtype=torch.uint8).numpy()).save(path)
    data = {"eval_data": tmp_path, "mean": 0, "std": 1}
    report = in_int8(two_layers(), torch.rand(1, 3, 8, 8), tmp_path / "inner", **data).report
    assert report.steps[0].accuracy.images == 20
    assert report.quantization.calibration_description.startswith("4 of 8 images")


def test_optimising_again_keeps_int8_and_its_record():
    x = torch.rand(24, 3, 12, 12)
    fast = in_int8(two_layers(), x[:1], x)
    again = convswap.optimize(fast, x[:2], force="shift")
    assert [row.precision for row in again.report.layers] == ["int8", "int8"]
    assert again.report.steps[0].change == fast.report.steps[0].change
    assert torch.equal(again(x), fast(x))
    inside = convswap.optimize(nn.Sequential(fast), x[:1], force="shift")
    assert "pruned or quantised before" in inside.report.warnings[-1]


def test_one_calibration_image_is_called_what_it_is():
    x = torch.rand(1, 3, 24, 24)
    fast = in_int8(two_layers(), x, x)
    assert len(narrow_layers(fast)) == 2 and "is one input" in fast.report.quantization.warnings[0]


@pytest.mark.parametrize("options", [{}, {"prune": 0.5}, {"force": None}])
def test_a_float64_default_dtype_changes_nothing(options, tmp_path):
    layers = [nn.MaxPool2d(2), nn.Upsample(scale_factor=2.0, mode="bilinear"), nn.Conv2d(32, 8, 1)]
    model, x = nn.Sequential(*two_layers(), *layers), torch.rand(24, 3, 16, 16)
    torch.set_default_dtype(torch.float64)
    try:
        convswap.save(in_int8(model, x[:1], x, **options), tmp_path / "saved")
        result = convswap.load(tmp_path / "saved")(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert result.dtype == torch.float32 and error(result, model(x)) < 0.2


def test_weights_that_forward_overwrites_are_left_alone():
    def forward(m, x):
        m.merged.weight.data = 2 * m.branch.weight.data
        return m.last(m.merged(x).relu())

    model = Net(
        forward, **{name: nn.Conv2d(32, 32, 3) for name in ("branch", "merged", "last")}
    ).eval()
    x = torch.rand(24, 32, 12, 12)
    fast = in_int8(model, x[:1], x)
    assert set(narrow_layers(fast)) == {"last.weight"} and error(fast(x), model(x)) < 0.05
    assert (
        "merged"
        in fast.report.quantization.float_layers()["the model overwrites its weights as it runs"]
    )


@pytest.mark.filterwarnings("ignore")
def test_fake_quantisers_are_named():
    from torch.ao import quantization

    model, x = (
        nn.Sequential(quantization.QuantStub(), *two_layers()).train(),
        torch.rand(8, 3, 12, 12),
    )
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)(x)
    report = convswap.optimize(model.eval().apply(quantization.disable_observer), x[:1]).report
    assert "fake quantisers (0.activation_post_process" in " ".join(report.warnings)
