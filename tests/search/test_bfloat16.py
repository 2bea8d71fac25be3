"""`precision="bfloat16"` and `"auto"`, from `optimize` to a file and an export."""

import json
import warnings

import pytest
import torch
from torch import nn

import convswap
from convswap.backends.cpu.backend import CpuBackend
from convswap.backends.cpu.codegen.target import host_target
from convswap.compiler.compiling import Compilation
from convswap.frontend.capture.inputs import example_for
from convswap.frontend.module.wrapper import plain_copy
from convswap.ir.precision import HalfLayer
from convswap.recipe import Recipe
from convswap.report.public import Report
from convswap.search import precision as narrow
from convswap.support.timer import Spread
from tests.cases import graphs
from tests.cases.clock import time_narrow_models_at
from tests.cases.exporting import binding, needs, on_linux
from tests.cases.implementations import find, use_cuda_on_the_host
from tests.cases.pruning import Net, images, relative_error


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def optimised(model, x=None, precision="bfloat16", **options):
    options = {"force": "shift", **options}
    return convswap.optimize(model, images(1) if x is None else x, precision=precision, **options)


def precisions(fast):
    return {layer.name: layer.precision for layer in fast.report.quantization.layers}


def test_it_needs_no_data_keeps_the_weights_and_reports_its_cost(launches):
    model, x = Net(width=17, blocks=1), images(8)
    fast = optimised(model, keep="head")
    assert [row.precision for row in fast.report.layers] == ["bfloat16"] * 3
    assert precisions(fast)["head"] == "float32"
    launches.clear()
    result = fast(x)
    assert len(launches) == 1 and result.dtype == torch.float32
    assert 1e-4 < relative_error(result, model(x)) < 0.05
    torch.testing.assert_close(fast.state_dict(), model.state_dict(), rtol=0, atol=0)
    (step,) = fast.report.steps
    assert step.description == "3 of 4 layers in bfloat16" and 0 < step.change.relative_error < 0.1
    assert relative_error(fast(1000 * x), model(1000 * x)) < 0.05  # it has no range to leave


def test_a_model_of_unknown_preprocessing_is_measured_on_its_example():
    model, x = (
        nn.Sequential(nn.Conv1d(5, 32, 3), nn.GELU(), nn.ConvTranspose1d(32, 7, 4, 2)),
        torch.randn(2, 5, 40),
    )
    fast = optimised(model.eval(), x)
    change = fast.report.steps[0].change
    assert change.data == "2 example inputs" and set(precisions(fast).values()) == {"bfloat16"}
    assert graphs.scaled_error(fast(x), model(x)) < 0.02


def test_layers_and_maps_that_it_would_damage_stay_float32():
    def forward(m, x):
        y = x + m.a(x - 1000)
        return m.c(m.b(y).relu())

    layers = {name: nn.Conv2d(32, 32, 3, padding=1, padding_mode="replicate") for name in "abc"}
    model, x = graphs.Net(forward, **layers).eval(), 1000 + torch.randn(4, 32, 12, 12)
    model.b.weight -= model.b.weight.mean((1, 2, 3), keepdim=True)
    fast = optimised(model, x)
    assert precisions(fast) == {"a": "bfloat16", "b": "float32", "c": "bfloat16"}
    assert (fast(x) - model(x)).std() < 0.1 * model(x).std()
    assert "1 of 3 layers would change the outputs too much in bfloat16" in str(
        fast.report.quantization.warnings
    )


def test_new_weights_stay_in_bfloat16():
    fast, other, x = optimised(Net(blocks=1)), Net(blocks=1), images(4)
    fast.load_state_dict(other.state_dict())
    with graphs.no_warnings():
        assert 1e-4 < relative_error(fast(x), other(x)) < 0.05


@on_linux
@needs("cc")
def test_it_saves_loads_and_exports(tmp_path):
    fast, x = optimised(Net(blocks=1)), images(3)
    convswap.save(fast, tmp_path / "saved")
    assert b'"version":"4"' in (tmp_path / "saved").read_bytes()
    loaded = convswap.load(tmp_path / "saved")
    assert torch.equal(loaded(x), fast(x)) and not torch.equal(loaded(x), plain_copy(fast)(x))
    convswap.export(loaded, tmp_path)
    assert ("BF16" in (tmp_path / "model.h").read_text()) == host_target().has_bfloat16
    torch.testing.assert_close(torch.from_numpy(binding(tmp_path)["Model"]()(x.numpy())), fast(x))


def test_it_is_left_out_where_it_is_no_faster(monkeypatch):
    time_narrow_models_at(monkeypatch, 0.25)
    model = Net(blocks=1)
    fast = optimised(model, force=None)
    assert not fast.report.steps and "No layer runs in bfloat16" in str(fast.report)
    graphs.assert_agrees(fast, model, images(2))


def test_float16_is_refused_on_the_cpu():
    with pytest.raises(convswap.ConvswapError, match="float16 does not run on cpu"):
        optimised(Net(), precision="float16")


@pytest.mark.parametrize("element", [torch.float16, torch.bfloat16])
def test_a_librarys_half_precision_kernels_serve_a_float32_model(element, monkeypatch):
    """As on CUDA, here with the CPU's own half-precision convolution."""
    use_cuda_on_the_host(monkeypatch)
    model, x = Net(blocks=1), images(4)
    layers = {
        n: HalfLayer(element, planar=True) for n in ("stem.0.weight", "blocks.0.second.0.weight")
    }
    fast = Compilation(model, [example_for(model, x)], Recipe(force="torch"), layers).fast
    name = str(element).removeprefix("torch.")
    assert [row.precision for row in fast.report.layers] == [name, "float32", name]
    assert fast.report.parity.passed and fast(x).dtype == torch.float32
    assert 1e-5 < relative_error(fast(x), model(x)) < 0.05


@pytest.mark.skipif(not host_target().x86, reason="needs oneDNN for x86")
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_the_planner_can_take_onednn(precision, monkeypatch):
    monkeypatch.setattr(find("torch", "onednn narrow"), "last_resort", False)
    monkeypatch.setattr(
        "convswap.tuning.layer.Layer.handicap", lambda _, c: 1e-6 if "narrow" in c.method else 1
    )
    monkeypatch.setattr(narrow, "no_faster_when_narrow", lambda *_: set())
    model, x = Net(width=20, blocks=1), images(4)
    fast = optimised(model, precision=precision, calibration=images(32), force="torch")
    assert {row.method for row in fast.report.layers} == {"onednn narrow"}
    assert 1e-4 < relative_error(fast(x), model(x)) < 0.15
    with warnings.catch_warnings(action="ignore"):
        assert relative_error(fast(100 * x), model(100 * x)) < 0.15


@pytest.fixture
def timed(monkeypatch):
    """Makes `auto` try both precisions, and find that its models take these times."""
    monkeypatch.setattr(CpuBackend, "is_fast_in", lambda *_: True)

    def take(*seconds):
        spreads = [Spread((each,) * 3) for each in seconds]
        monkeypatch.setattr(
            narrow, "time_models", lambda models, _: dict(zip(models, spreads, strict=True))
        )

    return take


@pytest.mark.parametrize(("seconds", "winner"), [((4, 1, 2), "int8"), ((4, 2, 1), "bfloat16")])
def test_auto_returns_the_fastest_and_lists_the_others(timed, seconds, winner):
    timed(*seconds)
    report = optimised(Net(width=16, blocks=1), precision="auto", calibration=images(32)).report
    assert {row.precision for row in report.layers} == {winner}
    rows = [(each.precision, each.seconds, each.chosen) for each in report.alternatives]
    assert rows == [
        (p, s, p == winner) for p, s in zip(("float32", "int8", "bfloat16"), seconds, strict=True)
    ]
    assert (
        report.alternatives[1].change.relative_error
        > report.alternatives[2].change.relative_error
        > 0
    )
    assert "(chosen)" in str(report) and "(chosen)" in report.to_html()
    assert (
        Report.from_dict(json.loads(json.dumps(report.to_dict()))).alternatives
        == report.alternatives
    )


def test_auto_gives_bfloat16_the_layers_that_int8_would_damage(timed):
    timed(4, 1, 2)
    model, x = (
        nn.Sequential(nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 3)).eval(),
        torch.randn(72, 3, 12, 12),
    )
    x[:, :, 0, 0] *= 2000  # one pixel, which stretches the input's range and which is then cut off
    model.insert(1, nn.ZeroPad2d((-1, 0, -1, 0)))
    fast = optimised(model, x[:1], "auto", calibration=x)
    assert precisions(fast) == {"0": "bfloat16", "2": "int8"}
    assert (fast(x) - model(x)).std() < 0.1 * model(x).std()


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_a_form_that_loses_more_than_max_drop_is_not_returned(precision, monkeypatch):
    monkeypatch.setattr(CpuBackend, "is_fast_in", lambda *_: True)
    model, x = Net(width=16, blocks=1), images(4)

    def closeness(candidate):
        return -relative_error(candidate(x), model(x))

    fast = optimised(
        model, precision=precision, calibration=images(32), evaluate=closeness, max_drop=1e-5
    )
    assert relative_error(fast(x), model(x)) < 1e-4
    assert all("max_drop" in each.description for each in fast.report.alternatives[1:])


def test_an_exact_run_names_the_next_mode():
    report = convswap.optimize(Net(blocks=0), images(1), force="shift").report
    assert "precision=" in report.suggestion and "Try next" in str(report)


def test_float32_is_asked_for_by_leaving_precision_out():
    with pytest.raises(convswap.ConvswapError, match="leave it out"):
        convswap.optimize(nn.Conv2d(3, 8, 3), precision="float32")
