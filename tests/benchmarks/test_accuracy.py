"""bench/accuracy.py, on a small model."""

import runpy
from pathlib import Path

from tests.cases.pruning import Net, write_image


def test_a_model_loses_nothing_against_itself(tmp_path):
    for index in range(5):
        write_image(tmp_path / str(index % 2) / f"{index}.png")
    script = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "accuracy.py"))
    model = Net(blocks=1, classes=2)
    figures = script["accuracy"](model, model, tmp_path)
    assert (figures["images"], figures["agreement"], figures["top1"]["drop"]) == (5, 1, 0)
    assert "| 0.00 (" in script["cells"](figures)
