"""The recipe in docs/detectors.md, where Ultralytics is installed."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import convswap
from convswap.frontend.module.wrapper import noting_runs
from convswap.runtime.runner import building_at_once, clamping
from tests.cases.graphs import assert_same, no_warnings
from tests.cases.repository import ROOT, blocks

PHOTO = np.random.default_rng(0).integers(0, 255, (48, 64, 3), dtype=np.uint8)
OPTIONS = {"imgsz": 64, "rect": False, "conf": 1e-4, "verbose": False}


@pytest.fixture
def yolo(monkeypatch, tmp_path):
    settings = {"OFFLINE": "1", "AUTOINSTALL": "0", "CONFIG_DIR": str(tmp_path)}
    for name, value in settings.items():
        monkeypatch.setenv(f"YOLO_{name}", value)
    yolo = pytest.importorskip("ultralytics").YOLO("yolo11n.yaml")
    for module in yolo.model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        yolo.model.train()(torch.rand(8, 3, 96, 96))  # so that the input shows in the output
    yolo.model.eval()
    monkeypatch.setattr(convswap, "optimize", partial(convswap.optimize, force="shift"))
    return yolo


def test_the_page_predicts_validates_saves_and_exports(yolo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = yolo.predict(PHOTO, **OPTIONS)[0].boxes.data
    yolo.overrides["imgsz"] = 64
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    Image.fromarray(PHOTO).save("images/a.png")
    Path("labels/a.txt").write_text("0 0.5 0.5 0.5 0.5")
    Path("data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnc: 80")
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # a download
    names = {"yolo": yolo, "options": {}, "photo": PHOTO}
    exec(blocks(ROOT / "docs" / "detectors.md", "py")[0], names)

    fast = names["fast"]
    with no_warnings(), noting_runs() as runs:
        found = fast.predict(PHOTO, **OPTIONS)[0].boxes.data
    assert sum(len(run.node.region.convs) for run in runs) == len(fast.report.layers) == 88
    assert len(runs) == 1
    assert len(expected)
    assert_same(found, expected, 1e-3)

    with building_at_once(), noting_runs() as runs:
        fast.val(data="data.yaml", plots=False, workers=0, verbose=False)
    assert runs

    x = torch.rand(2, 3, 64, 64)
    with torch.no_grad(), runpy.run_path("out/model.py")["Model"]() as run:
        assert_same(convswap.load("yolo.convswap")(x)[0], yolo.model(x)[0], 1e-3)
        assert_same(torch.from_numpy(run(x.numpy())), yolo.model(x)[0], 1e-3)


def test_int8_stays_int8_in_the_predictors_copy(yolo):
    yolo.overrides["imgsz"] = 64
    fast = convswap.optimize(yolo, precision="int8", calibration=torch.rand(16, 3, 64, 64))
    with no_warnings(), clamping(), noting_runs() as runs:
        fast.predict(PHOTO, **OPTIONS)
    assert runs[0].node.runner.ready_for(*runs[0].shapes).executable.flow.quantized


def test_it_saves_whole_and_warns_when_predict_fuses_it(yolo, tmp_path):
    model = yolo.model
    yolo.model = convswap.optimize(model, torch.rand(1, 3, 64, 64))
    convswap.save(yolo.model, path := tmp_path / "yolo.safetensors")
    with torch.no_grad(), noting_runs() as runs:
        assert_same(convswap.load(path)(x := torch.rand(2, 3, 64, 64)), model(x), 1e-3)
    assert runs
    with pytest.warns(RuntimeWarning, match=r"fast path is lost.*fuse\(\)"):
        yolo.predict(PHOTO, **OPTIONS)
