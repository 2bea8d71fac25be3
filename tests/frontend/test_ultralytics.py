"""The recipe in docs/detectors.md, where Ultralytics is installed."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import convswap
from convswap.frontend.module.wrapper import noting_runs
from tests.cases.graphs import assert_same, no_warnings

PAGE = Path(__file__).parents[2] / "docs" / "detectors.md"
PHOTO = np.random.default_rng(0).integers(0, 255, (48, 64, 3), dtype=np.uint8)
OPTIONS = {"imgsz": 64, "rect": False, "conf": 1e-4, "verbose": False}


@pytest.fixture
def yolo(monkeypatch, tmp_path):
    settings = {"OFFLINE": "1", "AUTOINSTALL": "0", "CONFIG_DIR": str(tmp_path)}
    for name, value in settings.items():
        monkeypatch.setenv(f"YOLO_{name}", value)
    yolo = pytest.importorskip("ultralytics").YOLO("yolov8n.yaml")
    for module in yolo.model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        yolo.model.train()(torch.rand(8, 3, 96, 96))  # so that the input shows in the output
    yolo.model.eval()
    monkeypatch.setattr(convswap, "optimize", partial(convswap.optimize, force="shift"))
    return yolo


def test_the_recipe_keeps_the_detections_and_runs_every_convolution(yolo):
    expected = yolo.predict(PHOTO, **OPTIONS)[0].boxes.data
    namespace = {}
    exec(re.search(r"```py\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)[1], namespace)
    report = namespace["speed_up"](yolo, PHOTO, 64)
    with no_warnings(), noting_runs() as runs:
        found = yolo.predict(PHOTO, **OPTIONS)[0].boxes.data
    assert sum(len(run.node.region.convs) for run in runs) == len(report.layers) == 64
    assert len(expected)
    assert_same(found, expected, 1e-3)


def test_it_saves_whole_and_warns_when_predict_fuses_it(yolo, tmp_path):
    model = yolo.model
    yolo.model = convswap.optimize(model, torch.rand(1, 3, 64, 64))
    convswap.save(yolo.model, path := tmp_path / "yolo.safetensors")
    with torch.no_grad(), noting_runs() as runs:
        assert_same(convswap.load(path)(x := torch.rand(2, 3, 64, 64)), model(x), 1e-3)
    assert runs
    with pytest.warns(RuntimeWarning, match=r"fast path is lost.*fuse\(\)"):
        yolo.predict(PHOTO, **OPTIONS)
