import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from typer.testing import CliRunner

import convswap
from convswap.cli.main import app
from convswap.cli.options import parse_input_size
from convswap.models import load_model
from convswap.support import cache
from convswap.support.files import atomic_path

SOURCE = """
import torch
from torch import nn

def build():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2),
    )
"""
NET = "cli_net.py:build --input-size 16"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "cli_net.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    sys.modules.pop("cli_net", None)


def run(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def report_of(line):
    run(f"{line} --json report.json")
    return json.loads(Path("report.json").read_text())


def test_help_and_quick_commands_import_no_torch():
    script = """
import sys
from convswap.cli.main import app
for line in ("--help", "--version", "optimize --help", "prune --help", "inspect --help",
             "bench --help", "bench conv --help", "rules", "cache", "optimize x --prune 50"):
    app(line.split(), standalone_mode=False)
assert not {"torch", "numpy", "timm", "llvmlite"} & set(sys.modules)
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(convswap.__file__).parents[1])}
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, encoding="utf-8", env=environment
    )
    assert result.returncode == 0, result.stderr
    assert "optimize" in result.stdout and convswap.__version__ in result.stdout


def test_int8_from_the_built_in_photographs_to_a_file():
    options = "--precision int8 --mean 0.5 --std 0.25 --keep 7 --force shift -o int8.safetensors"
    report = report_of(f"optimize {NET} {options}")
    assert [layer["precision"] for layer in report["layers"]] == ["int8", "int8"]
    assert "2 of 3 layers in int8" in run("inspect int8.safetensors")
    assert "7: kept on request" in run("inspect int8.safetensors --layers")


@pytest.mark.parametrize("options", ["--precision fp16", "--precision int8 --dtype float16"])
def test_a_precision_that_cannot_work_is_refused(options):
    result = CliRunner().invoke(app, f"optimize {NET} {options}".split())
    assert result.exit_code != 0 and "--precision" in result.output


def test_the_public_names():
    assert all(getattr(convswap, name) for name in convswap.__all__)
    assert not hasattr(convswap, "optimise")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimize resnet50 --prune 1.5", "at least 0 and below 1, got 1.5"),
        ("optimize resnet50 --prune 50", "write 0.5"),
        ("optimize resnet50 --prune nan", "got nan"),
        ("optimize resnet50 --prune 0.5 --calibration absent", "'absent' does not exist"),
        ("optimize resnet50 --eval cli_net.py", "is a file, not a folder"),
        ("optimize resnet50 --calibration .", "needs --prune, --pattern"),
        ("optimize resnet50 --prune-layers linear", "needs --prune, --pattern"),
        ("optimize resnet50 --max-drop 1", "needs --eval"),
        ("optimize resnet50 --max-drop 1 --prune 0.5 --eval .", "leave out --prune"),
        ("optimize resnet50 --prune 0.5 --mean 1,2", "--mean takes one number, or three"),
        ("optimize resnet50 --force elr", "Did you mean 'ellr'"),
        ("optimize resnet50 --compress-rate 100", "--compress-rate is a percentage"),
        ("optimize resnet50 --input-size 0", "whole numbers above 0"),
        ("optimize resnet50 --input-size 1x3x8x8", "--batch-size"),
        ("optimize resnet50 --device gpu", "cpu, cuda or cuda:N"),
        ("optimize resnet50 --device cuda:99", "GPU" if torch.version.cuda else "no CUDA support"),
        ("optimize resnet50 --weights absent.pt", "--weights: absent.pt does not exist"),
        ("optimize resnet50 --rules absent.toml", "absent.toml: No such file"),
        ("optimize resnet50 --json absent/report.json", "folder absent does not exist"),
        ("optimize resnet50 --json a --html ./a", "--json and --html name the same file"),
        ("optimize resnet50 --weights cli_net.py -o cli_net.py", "name the same file"),
        ("optimize resnet5O", "'resnet50'"),
        ("optimize cli_net.py:build --input-size 2", "does not run on an input of 1x3x2x2"),
        ("optimize cli_net.py:build --input-size 1x16x16", "input of 1x1x16x16"),
        (f"optimize {NET} --prune 0.5", "calibration"),
        (f"optimize {NET} --pattern 5:4", "5:4"),
        ("prune resnet50 -o out.pt", "say how much to prune"),
        ("inspect absent", "cannot read absent"),
        ("inspect cli_net.py", "cli_net.py"),
    ],
)
def test_bad_input_gets_a_short_message(line, message):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 1
    error = result.output.splitlines()[-1]
    assert error.startswith("Error: ") and message in error and len(error) < 400
    assert Path("cli_net.py").read_text() == SOURCE


@pytest.mark.parametrize(
    ("text", "size"),
    [("64", (None, 64, 64)), ("64X48", (None, 64, 48)), ("1, 64, 48", (1, 64, 48))],
)
def test_input_sizes(text, size):
    assert parse_input_size(text) == size


def test_from_a_checkpoint_to_a_deployed_model():
    run(f"prune {NET} --prune 0.5 --calibration none -o pruned.safetensors --json pruning.json")
    weights = [
        t for t in safetensors.torch.load_file("pruned.safetensors").values() if t.dim() == 4
    ]
    zeros = torch.cat([weight.flatten() == 0 for weight in weights]).float().mean().item()
    assert zeros == pytest.approx(0.5, abs=0.01)
    pruning = json.loads(Path("pruning.json").read_text())["pruning"]
    assert pruning["sparsity"] == pytest.approx(zeros)

    printed = run(
        f"optimize {NET} --weights pruned.safetensors --force ellr --batch-size 2 --threads 1 "
        "--input-size 12x20 -o net.convswap --json a.json --html a.html --csv a.csv"
    )
    report = json.loads(Path("a.json").read_text())
    assert report["model"] == "cli_net.py:build" and report["parity"]["passed"]
    assert [layer["implementation"] for layer in report["layers"]] == ["ellr", "ellr"]
    assert report["input_shapes"] == [[2, 3, 16, 16]] and report["environment"]["threads"] == 1
    assert report["other_sizes"][0]["input_shapes"] == [[2, 3, 12, 20]]
    assert len(Path("a.csv").read_text().splitlines()) == 5

    assert run("inspect net.convswap --html b.html") == printed
    file = next(line for line in printed.splitlines(keepends=True) if line.startswith("File"))
    assert f"net.convswap, {Path('net.convswap').stat().st_size / 1000:.1f} kB" in file
    assert run("inspect a.json") == printed.replace(file, "")
    assert "runner-up" in run("inspect a.json --layers") and "runner-up" not in printed
    assert Path("b.html").read_text() == Path("a.html").read_text()
    x = torch.randn(2, 3, 16, 16)
    expected = load_model("cli_net.py:build", "pruned.safetensors").module(x)
    torch.testing.assert_close(convswap.load("net.convswap")(x), expected)


def test_pruning_options_reach_the_report():
    generator = np.random.default_rng(0)
    for label in ("cat", "dog"):
        Path("photos", label).mkdir(parents=True)
        for number in range(4):
            pixels = generator.integers(0, 256, (20, 20, 3), np.uint8)
            Image.fromarray(pixels).save(f"photos/{label}/{number}.png")
    Path("classes.txt").write_text("dog\ncat\n")
    pruning = report_of(
        f"optimize {NET} --pattern 2:4 --keep 0 --calibration photos --eval photos --seed 3 "
        "--classes classes.txt --mean 0.5 --std 0.2,0.2,0.2 --force torch"
    )["pruning"]
    assert (pruning["pattern"], pruning["seed"], pruning["calibration"]) == ("2:4", 3, "folder")
    assert [layer["sparsity"] for layer in pruning["layers"]] == [0, 0.5]
    # The same folder is given twice, so each side gets half of it.
    assert pruning["accuracy"]["images"] == 4 and pruning["accuracy"]["top1"]


def test_other_kinds_of_layer_are_pruned_on_request():
    options = "--prune 0.5 --prune-layers Conv2d,linear --calibration none --force torch"
    pruning = report_of(f"optimize {NET} {options}")["pruning"]
    assert (pruning["kinds"], len(pruning["layers"])) == ("conv2d and linear", 3)


def test_lossy_fft_is_reported_apart_from_parity():
    report = report_of(f"optimize {NET} --force fft --compress-rate 50 --next-power2")
    assert report["layers"][0]["lossy"] == {"compress_rate": 50}
    assert report["parity"]["passed"]
    (step,) = report["steps"]
    assert (step["kind"], step["description"]) == ("fft", "compress_rate=50.0")
    assert report["exact_speedup"] * step["gain"] == pytest.approx(report["speedup"])
    assert report["lossy"]["max_error"] > report["parity"]["max_error"]


def test_a_rule_file_is_listed_and_obeyed():
    Path("my.toml").write_text(
        'exclude = ["0", "typo"]\n[[pin]]\nlayers = "3"\nimplementation = "picker"\n'
        '[[rule]]\nimplementation = "ellr"\nsparsity = { min = 0.99 }'
    )
    listed = " ".join(run("rules --rules my.toml").split())
    for part in ("excluded 0, typo", "pinned 3 to picker", "sparsity >= 99% (from my.toml)"):
        assert part in listed
    assert "99%" not in run("rules")
    report = report_of(f"optimize {NET} --rules my.toml")
    assert [layer["implementation"] for layer in report["layers"]] == ["torch", "picker"]
    assert any("typo" in warning for warning in report["warnings"])


def test_clearing_the_cache_removes_only_its_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVSWAP_CACHE_DIR", str(tmp_path))
    assert "0 files" in run("cache")
    cache.write("kernels", "key", b"x" * 968)
    (tmp_path / "kernels" / "mine.txt").touch()
    assert "1 file, 1.0 kB" in run("cache")
    assert "deleted 1 file" in run("cache --clear")
    assert os.listdir(tmp_path / "kernels") == ["mine.txt"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    with pytest.raises(convswap.ConvswapError, match="No space"), atomic_path("cli_net.py") as path:
        path.write_text("half")
        raise OSError(28, "No space left on device")
    assert os.listdir(tmp_path) == ["cli_net.py"] and Path("cli_net.py").read_text() == SOURCE
