"""The bench commands as users run them, on tiny cases. No test depends on a speed."""

import csv
import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import convswap
from convswap.benchmarks import cells as allowance
from convswap.benchmarks import convolution
from convswap.cli.bench.conv import PRESETS, Preset
from convswap.cli.bench.output import escaped
from convswap.cli.main import app
from convswap.support.timer import Spread

TINY_CONV = "--in-channels 4 --out-channels 4 --input-size 8 --budget 0.01"
FACTORY = """
from torch import nn
def net():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3))
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny.py").write_text(FACTORY)

    def run(arguments, status=0, application=app, prefix="bench"):
        words = f"{prefix} {arguments} --json out.json --csv out.csv".split()
        result = CliRunner().invoke(application, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        saved = Path("out.json")
        return result, json.loads(saved.read_text())["rows"] if saved.exists() else None

    return run


def test_help_does_not_import_torch():
    script = (
        "import sys; from convswap.cli.main import app\n"
        "for name in ('conv', 'layers', 'models'):\n"
        "    app(['bench', name, '--help'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--batch-sizes" in result.stdout


def test_conv_reports_every_figure_and_every_reason(bench):
    result, rows = bench(
        f"conv {TINY_CONV} --kernel-size 4 --stride 3 --bias --sparsity 0.5 --compress-rate 50 "
        "--implementations ellr,fft,winograd"
    )
    by_name = {row["implementation"]: row for row in rows}
    for name in ("F.conv2d", "F.conv2d channels_last", "ellr", "fft"):
        row = by_name[name]
        assert row["passed"] and row["max_error"] < 1e-5 and row["peak_bytes"] >= 4 * 3 * 3 * 4
        assert row["gflops"] * row["seconds"] * 1e9 == pytest.approx(2 * 4 * 4 * 4 * 4 * 3 * 3)
    assert by_name["fft compress_rate=50.0"]["max_error"] > 1e-3
    assert "seconds" not in by_name["winograd"]
    assert f"- winograd: {escaped(by_name['winograd']['reason'])}" in result.stdout
    phases = ["pad", "forward transform", "product", "inverse transform", "crop"]
    assert list(by_name["fft"]["phase_seconds"]) == phases
    with open("out.csv") as file:
        assert [line["implementation"] for line in csv.DictReader(file)] == list(by_name)


@pytest.mark.parametrize(("budget", "images"), [("--budget 1e-9", 1), ("", 6)])
def test_the_budget_bounds_tuning_and_the_images_timed(bench, monkeypatch, budget, images):
    def one_second_each(calls, **settings):
        return dict.fromkeys(calls, Spread((1.0,)))

    monkeypatch.setattr(convolution, "TUNING_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(convolution, "time_interleaved", one_second_each)
    monkeypatch.setattr(allowance, "DEFAULT_LIMIT", 1e9)
    monkeypatch.setattr(allowance, "DEFAULT_TIMING", 0.01)
    result, rows = bench(
        "conv --batch-size 6 --in-channels 4 --out-channels 4 --input-size 8 --bias "
        f"--implementations shift {budget}"
    )
    for row in rows:
        assert row["passed"] and (row["batch"], row["timed_batch"]) == (6, images)
        assert (row["seconds"], row["samples_per_second"]) == (6 / images, images)
    assert bool(rows[-1]["untried_tilings"]) == bool(budget)
    for note in ("shift (1 of 6)", "not tried in every tiling: shift"):
        assert (note in result.stdout) == bool(budget)


def test_quick_rows_leave_their_time_to_slow_ones():
    costs = {0: 10.0, 1: 0.1, 2: 2.0, 3: 1000.0}
    assert allowance.affordable_images(costs, 170, 1, 24, 2) == {0: 4, 1: 24, 2: 24, 3: 1}


def test_a_wrong_last_image_is_noticed(monkeypatch):
    monkeypatch.setattr(convolution, "TUNING_MULTIPLY_ADDS", 1)
    problem = convolution.Problem.random(convolution.Case(3, 4, 4, 8, 8).spec("cpu"), 0, True)
    result = problem.baseline(torch.contiguous_format)(problem.x)
    assert problem.error(result) < 1e-5
    result[-1, 0, 0, 0] += 1
    assert problem.error(result) > problem.tolerance


def test_a_sweep_goes_past_an_impossible_point_and_is_drawn(bench):
    pytest.importorskip("matplotlib")
    result, rows = bench(
        f"conv {TINY_CONV} --padding 0 --sweep kernel --values 1,3,9 --implementations torch "
        "--plot sweep.svg"
    )
    assert {row["kernel"] for row in rows if "seconds" in row} == {1, 3}
    assert "(kernel 9): the kernel spans" in result.stdout
    assert "<svg" in Path("sweep.svg").read_text()


def test_options_change_a_preset(bench):
    _, rows = bench(
        "conv --preset stem --batch-size 1 --input-size 8 --out-channels 2 --budget .01"
    )
    assert {(row["kernel"], row["stride"], row["in_channels"]) for row in rows} == {(7, 2, 3)}
    timed = {(row["implementation"], row["dtype"]) for row in rows if "seconds" in row}
    assert timed >= {(n, d) for n in ("shift", "picker", "torch") for d in ("float32", "float16")}
    spec = convolution.Case(**PRESETS[Preset.bottleneck]).spec("cpu")
    assert spec.in_shape == spec.out_shape == (32, 128, 128, 128)


def test_a_convolution_too_large_for_memory_is_not_attempted(bench):
    result, _ = bench("conv --batch-size 1000000 --input-size 4096", status=1)
    assert "too large for memory" in result.stdout


def test_layers_times_both_passes(bench):
    result, rows = bench("layers --input-size 8 --budget .01 --implementations torch,ellr,picker")
    assert len({row["layer"] for row in rows}) == 8
    for row in rows:
        assert row["passed"] and row["forward_seconds"] > 0
        differentiable = row["implementation"] != "picker"
        assert ("backward_seconds" in row) == ("total_seconds" in row) == differentiable
    assert "picker: has no backward pass" in result.stdout


def test_models_compares_exact_and_lossy_fft_and_survives_a_bad_name(bench):
    result, rows = bench(
        "models missing.py:net tiny.py:net --input-size 8 --batch-sizes 2 --force fft "
        "--compress-rate 50 --peers folded --budget .05"
    )
    missing, eager, folded, exact, lossy = rows
    assert "missing.py" in missing["reason"]
    assert eager["speedup"] == 1 and folded["passed"]
    assert exact["implementations"] == lossy["implementations"] == {"fft": 2}
    assert exact["max_error"] < 1e-4 < lossy["max_error"]
    assert "ran 2 fft" in result.stdout and "under 1e-3" in result.stdout


def test_a_saved_int8_model_is_lossy_and_not_wrong(bench):
    model, images = runpy.run_path("tiny.py")["net"]().eval(), torch.randn(16, 3, 8, 8)
    fast = convswap.optimize(model, images[:1], precision="int8", calibration=images, force="shift")
    convswap.save(fast, "int8.convswap")
    result, (_, ours) = bench("models int8.convswap --batch-sizes 1 --budget .05")
    assert ours["max_error"] > ours["tolerance"] and ours["seconds"] > 0
    assert "passed" not in ours and "lossy" in result.stdout


@pytest.mark.real_clock
def test_peers_script_prunes_once_and_gives_the_geometric_mean(bench, monkeypatch):
    from convswap.search import pruning

    calls, prune = [], pruning.prune_with_summary
    monkeypatch.setattr(
        pruning, "prune_with_summary", lambda *a, **k: calls.append(a) or prune(*a, **k)
    )
    script = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "peers.py"))
    result, rows = bench(
        "tiny.py:net --input-size 8 --batch-sizes 1,2 --prune 0.5 --calibration none "
        "--peers eager --force ellr --budget .5",
        application=script["app"],
        prefix="",
    )
    assert len(calls) == 1 and all(row["sparsity"] == pytest.approx(0.5, abs=0.01) for row in rows)
    assert [row["implementations"] for row in rows if not row["peer"]] == [{"ellr": 2}] * 2
    assert "Batch 2: geometric mean" in result.stdout
    lines = [{"batch": 1, "over_fastest_peer": ratio} for ratio in (1.0, 2.0)] + [{"batch": 1}]
    (mean,) = script["geometric_means"](lines)
    assert (mean["models"], mean["geometric_mean"]) == (2, pytest.approx(math.sqrt(2)))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("conv --implementations elr", "Did you mean 'ellr'"),
        ("conv --sparsity 50", "fractions from 0 to 1"),
        ("conv --sparsity nan", "fractions from 0 to 1"),
        ("conv --groups 5", "5 groups do not divide"),
        ("conv --dtype int8", "unknown dtype"),
        ("conv --plot a.png", "need --sweep"),
        ("conv --sweep kernel --values 0", "whole numbers above 0"),
        ("conv --budget 0", "seconds above 0"),
        ("layers --input-size big", "--input-size takes"),
        ("models --batch-sizes 1,x", "whole numbers above 0"),
        ("models --peers openvin", "Did you mean 'openvino'"),
        ("models --weights tiny.py", "name exactly one"),
    ],
)
def test_bad_input_names_its_cause(bench, arguments, complaint):
    result, _ = bench(arguments, status=1)
    assert complaint in result.stderr


def test_names_stay_text_in_markdown():
    assert escaped("a|[b](c)<i>_x_\x1b wide_resnet") == r"a\|\[b\](c)\<i>\_x\_\\x1b wide_resnet"
