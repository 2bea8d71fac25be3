"""Jittor, in a process of its own that may not download anything."""

import importlib.util
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convswap.benchmarks.engines import Engine, Run, require_cpu_float32
from convswap.benchmarks.engines.exported import OnnxExport
from convswap.support.errors import InputError


class Jittor(Engine):
    name, rereads_input = "jittor", False

    def __init__(self, export: OnnxExport) -> None:
        self._export = export

    def variants(self, x: Tensor) -> dict[str, Run]:
        require_cpu_float32(self.name, x)
        if importlib.util.find_spec("jittor") is None:
            raise InputError("jittor is not installed")
        if not np.__version__.startswith("1."):
            raise InputError(f"jittor needs NumPy 1, and {np.__version__} is installed")
        worker = _Worker(self._export.path(x))
        has_onednn = worker.receive()["onednn"]
        worker.ask(x.numpy())
        variant = "with oneDNN" if has_onednn else "without oneDNN, which it would download"
        return {variant: lambda: worker.ask(None)}


class _Worker:
    def __init__(self, model_path: str) -> None:
        script = Path(__file__).with_name("jittor_worker.py")
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(script), model_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
        )
        weakref.finalize(self, _stop, self._process)

    def ask(self, message: np.ndarray | None) -> Any:
        assert self._process.stdin is not None
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        return self.receive()

    def receive(self) -> Any:
        assert self._process.stdout is not None
        try:
            answer = pickle.load(self._process.stdout)
        except EOFError:
            raise InputError(f"jittor exited with status {self._process.wait()}") from None
        if isinstance(answer, str):
            raise InputError(answer)
        return answer


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process:  # closes the pipes and waits
        process.kill()
