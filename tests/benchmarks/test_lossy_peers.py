"""The int8 peers, and each engine's accuracy. Nothing here depends on how fast anything is."""

import importlib.util
import json
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from convswap.api import follow
from convswap.benchmarks.comparison import Reference, peers_named
from convswap.benchmarks.engines import import_peer, in_torch
from convswap.cli.bench.model_sweep import _named
from convswap.cli.bench.options import INT8_PEERS, ModelSweep
from convswap.cli.options import parse_input_size
from convswap.recipe import Recipe
from convswap.support.progress import silent
from tests.cases.engines import IMAGE, Scripted, compared
from tests.cases.pruning import Net, images, job_for, summarised, write_image
from tests.cases.repository import NETWORKS

needs_peers = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "openvino", "nncf"))),
    reason="needs the bench extra",
)


def test_only_peers_of_the_same_precision_are_rivals():
    engines = [Scripted(name, plain=lambda: IMAGE) for name in ("float", "int8", "ours")]
    engines[2].is_peer = False
    assert compared(*engines)["ours"]["fastest_peer"] in ("float", "int8")
    engines[1].precision = engines[2].precision = "int8"
    ours = compared(*engines)["ours"]
    assert ours["fastest_peer"] == "int8" and set(ours["over_peers"]) == {"float", "int8"}
    assert "fastest_peer" not in compared(engines[0], engines[2])["ours"]


def test_every_variant_of_a_lossy_peer_competes():
    peer = Scripted("peer", lossy=True, near=lambda: IMAGE + 1, far=lambda: IMAGE + 2)
    assert set(compared(peer)["peer"]["variant_seconds"]) == {"near", "far"}


@needs_peers
@pytest.mark.parametrize("name", INT8_PEERS)
def test_an_int8_peer_is_quantised_and_kept(name, tmp_path, monkeypatch):
    # Without VNNI, NNCF's default weights saturate, and the error would depend on the processor.
    nncf = import_peer("nncf")
    safe = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    monkeypatch.setattr(nncf, "quantize", partial(nncf.quantize, advanced_parameters=safe))
    model, photographs = Net(blocks=1), images(8)
    x = photographs[:3].clone()

    def peer():
        (engine,) = peers_named([name], model, lambda: photographs, tmp_path)
        return engine

    first = peer()
    runs = first.variants(x)
    x.copy_(photographs[3:6])
    for run in runs.values():
        assert 1e-5 < Reference([model(x)], 0).errors(run())["max_error"] < 0.1
    assert not first.details(x)["cached"]
    assert peer().details(x) == first.details(x) | {"cached": True}
    if name == "openvino-int8":
        graph = first._compile(x, 1, 1, "f32").get_runtime_model()
        infos = [op.get_rt_info() for op in graph.get_ops()]
        convs = [info for info in infos if info["layerType"].astype(str) == "Convolution"]
        assert convs and {info["runtimePrecision"].astype(str) for info in convs} <= {"u8", "i8"}
        return
    runtime = import_peer("onnxruntime")
    options = runtime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "ran.onnx")
    runtime.InferenceSession(first._model_path(x), options)
    kinds = [node.op_type for node in import_peer("onnx").load(tmp_path / "ran.onnx").graph.node]
    assert [kind for kind in kinds if "Conv" in kind] == ["QLinearConv"] * 3
    for changed in (photographs, model.head.weight.data):
        changed *= 2
        assert not peer().details(x)["cached"]


def net():
    torch.manual_seed(0)
    return Net(blocks=1, classes=2)


@pytest.fixture
def peers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(7):
        write_image(tmp_path / "val" / str(index % 2) / f"{index}.png")
    app = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "peers.py"))["app"]

    def run(arguments):
        words = f"{__name__}:net --batch-sizes 2,3 --budget .5 --json out.json {arguments}".split()
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout, json.loads(Path("out.json").read_text())["rows"]

    return run


@pytest.mark.real_clock
def test_accuracy_is_what_pruning_reports(peers):
    table, rows = peers("--peers eager --prune 0.8 --calibration none --eval val --force ellr")
    expected = summarised(net(), 0.8, calibration="none", eval_data="val")[1].accuracy
    assert expected.kl_divergence > 1e-4 and "mean KL" in table
    for row in rows[:2]:
        assert row["kl_divergence"] == pytest.approx(expected.kl_divergence, rel=1e-3)
        assert (row["eval_images"], row["agreement"]) == (7, expected.agreement)
        assert (row["original_top1"], row["top1"]) == pytest.approx(
            (expected.top1.before, expected.top1.after)
        )


@pytest.mark.real_clock
def test_one_lossy_call_serves_every_batch_size(peers, monkeypatch):
    calls = []

    def noting(recipe, *call):
        calls.append(vars(recipe))
        return follow(Recipe(force="shift"), *call)

    monkeypatch.setattr(in_torch, "follow", noting)
    _, rows = peers("--peers eager --precision int8 --max-drop 1 --calibration builtin --eval val")
    (arguments,) = calls
    assert (arguments["precision"], arguments["max_drop"]) == ("int8", 1)
    assert (arguments["calibration"], arguments["eval_data"]) == ("builtin", Path("val"))
    ours = [row for row in rows if not row["peer"]]
    assert [row["implementations"] for row in ours] == [{"shift": 3}] * 2
    assert all("quantize_seconds" in row and "fastest_peer" not in row for row in ours)


@pytest.mark.parametrize("name, size", [("audio", "1x400"), ("unet", "3x16x16")])
def test_random_weights_are_calibrated_whatever_the_model_takes(name, size, tmp_path):
    factory = tmp_path / "small.py"
    factory.write_text(
        f"import runpy\nbuild = lambda: runpy.run_path({str(NETWORKS)!r})[{name!r}](8)"
    )
    size, notes = parse_input_size(size), []
    sweep = ModelSweep([], [1], [], 0.1, random_weights=True, size=size, precision="int8")
    subject = _named(sweep, f"{factory}:build", notes, silent)
    with job_for(
        subject.model, example_inputs=subject.image, precision="int8", **subject.data
    ) as job:
        assert job.calibration.batches[0]().image.shape[1:] == subject.image.shape[1:]
    assert any("seeded noise" in note for note in notes) == (name == "audio")
