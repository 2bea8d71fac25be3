"""Engines and their comparison. Nothing here depends on how fast anything is."""

import importlib.util
import time

import pytest
import torch
from torch import nn

import convswap
from convswap.benchmarks import cells as memory
from convswap.benchmarks.comparison import (
    Reference,
    enliven,
    measure_model,
    peers_named,
    prune_uniformly,
)
from convswap.benchmarks.engines import exported, import_peer, wait_until_idle
from convswap.benchmarks.engines.exported import OnnxExport, _Worker
from convswap.benchmarks.engines.in_torch import Convswap, conv_sparsity
from convswap.support.errors import InputError
from convswap.support.progress import silent
from tests.cases.engines import IMAGE, Scripted, compared


def tiny():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Flatten()),
    ).eval()
    nn.init.zeros_(model[4].weight)
    return model


def swept(model, engines, batch_sizes, budget=0.05):
    cells = measure_model(model, IMAGE, engines, batch_sizes, budget, silent)
    return [row for rows in cells for row in rows]


def test_wrong_and_failing_engines_get_reasons_and_no_time():
    rows = compared(
        Scripted("eager", plain=lambda: IMAGE),
        Scripted("wrong", plain=lambda: IMAGE + 1),
        Scripted("nan", plain=lambda: IMAGE * torch.nan),
        Scripted("reshaped", plain=IMAGE.flatten),
        Scripted("huge", plain=lambda: torch.empty(2**50)),
        Scripted("lossy", is_peer=False, lossy=True, plain=lambda: IMAGE + 1),
    )
    assert [name for name, row in rows.items() if "seconds" in row] == ["eager", "lossy"]
    assert all(rows[name]["passed"] is False for name in ("wrong", "nan", "reshaped"))
    assert rows["huge"]["reason"] == "too large for memory"
    assert rows["lossy"]["max_error"] > 0.1 and "passed" not in rows["lossy"]
    assert rows["lossy"]["fastest_peer"] == "eager"


def test_a_wrong_variant_never_stands_for_its_engine():
    rows = compared(Scripted("peer", wrong=lambda: -IMAGE, right=lambda: IMAGE))
    assert (rows["peer"]["variant"], rows["peer"]["passed"]) == ("right", True)


def test_settling_outlasts_a_spinning_thread(monkeypatch):
    readings = iter([0.0, 0.01, 0.01, 0.02, 0.02, 0.02])
    monkeypatch.setattr(time, "process_time", lambda: next(readings))
    monkeypatch.setattr(time, "perf_counter", lambda: 0.0)
    wait_until_idle()
    assert next(readings, None) is None


@pytest.mark.parametrize("peer", ["folded", "onnxruntime", "openvino"])
def test_every_variant_of_a_peer_matches_eager(peer):
    if peer != "folded" and not all(map(importlib.util.find_spec, (peer, "onnx"))):
        pytest.skip("needs the bench extra")
    model, x = tiny(), torch.randn(3, 3, 8, 8)
    enliven(model, x)
    (engine,) = peers_named([peer], model)
    variants = engine.variants(x)
    assert len(variants) == (1 if peer == "folded" else 2)
    for run in variants.values():
        assert Reference([model(x)], 0).errors(run())["max_error"] < 1e-5  # so not bfloat16


def test_the_model_is_exported_once(monkeypatch):
    written = []
    monkeypatch.setattr(exported, "import_peer", lambda name: None)
    monkeypatch.setattr(torch.onnx, "export", lambda model, args, path, **_: written.append(path))
    export = OnnxExport(tiny())
    assert [export.path(IMAGE)] == [export.path(IMAGE.repeat(2, 1, 1, 1))] == written


def test_telemetry_is_off_before_a_peer_is_imported(tmp_path, monkeypatch):
    variables = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI")
    for variable in variables:
        monkeypatch.setenv(variable, "0")
    (tmp_path / "mock_peer.py").write_text("import os\nseen = dict(os.environ)")
    monkeypatch.syspath_prepend(tmp_path)
    seen = import_peer("mock_peer").seen
    assert [seen[variable] for variable in variables] == ["1"] * 3
    with pytest.raises(InputError, match="`bench` extra"):
        import_peer("mock_peer_that_is_absent")


def test_jittor_cannot_download(tmp_path, monkeypatch):
    (tmp_path / "jittor_utils.py").write_text(f"def home(): return {str(tmp_path)!r}")
    (tmp_path / "jittor.py").write_text(
        "import os, urllib.request\n"
        "assert os.environ['use_mkl'] == '0' and os.environ['nvcc_path'] == ''\n"
        f"urllib.request.urlretrieve({(tmp_path / 'jittor.py').as_uri()!r})\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("use_mkl", raising=False)
    with pytest.raises(InputError, match="Jittor asked to download file:"):
        _Worker("unused.onnx").receive()


def test_rows_say_which_implementations_ran():
    model = tiny()
    enliven(model, IMAGE)
    ours = Convswap("convswap", lambda x: convswap.optimize(model, x, force="shift"))
    _, row = swept(model, [*peers_named(["eager"], model), ours], [2])
    assert row["implementations"] == {"shift": 2}
    assert row["passed"] and row["over_fastest_peer"] == row["speedup"]


def test_cells_beyond_the_budget_or_memory_are_skipped(monkeypatch):
    model = tiny()
    engines = peers_named(["eager"], model)
    first, second = swept(model, engines, [1, 10**8])
    assert "seconds" in first and "budget" in second["reason"]
    monkeypatch.setattr(memory, "available_bytes", lambda device: 10**6)
    first, second = swept(model, engines, [1000, 1])
    assert "too large for memory" in first["reason"] and "seconds" in second


def test_peak_memory_counts_temporaries():
    def call():
        torch.empty(1000)
        return torch.empty(500) + torch.empty(500)

    assert memory.peak_bytes(call, "cpu") == 6000


def test_enliven_leaves_no_zero_scale():
    model = tiny()
    enliven(model, IMAGE)
    assert model[4].weight.min() >= 0.5
    assert 0.3 < model(IMAGE).std() < 3


def test_uniform_pruning_keeps_the_stem_and_the_largest_weights():
    model = tiny()
    before = model[3].weight.detach().abs()
    prune_uniformly(model, 0.75)
    zero = model[3].weight == 0
    assert model[0].weight.all() and zero.sum() == 48
    assert before[zero].max() < before[~zero].min()
    assert conv_sparsity(model) == 48 / (216 + 64)
