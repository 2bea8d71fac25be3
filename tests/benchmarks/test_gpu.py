"""bench/gpu.py, as far as it goes without a GPU."""

import runpy
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

SCRIPT = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "bench" / "gpu.py")))


def test_a_job_is_stopped_at_its_deadline(tmp_path, capsys):
    job = {"slow": ["-c", "import time; time.sleep(600)"]}
    assert not SCRIPT.run_together(job, tmp_path, time.monotonic(), {})
    assert "slow: OUT OF TIME" in capsys.readouterr().out


def test_a_target_is_read_from_the_commands_results(tmp_path, capsys):
    (layer,) = (each for each in SCRIPT.BENCHMARKS if each.name == "ellr-1x1")
    tiny = replace(layer, command=f"{layer.command} --batch-size 1 --input-size 2 --budget 0.01")
    assert SCRIPT.run_benchmark(tiny, "cpu", tmp_path, time.monotonic() + 3600)
    assert "the target of 1x is" in capsys.readouterr().out
