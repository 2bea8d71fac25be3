"""ONNX Runtime, OpenVINO and Jittor, which share one ONNX export of the model.

The first two can be faster on a batch when each thread takes whole images, so that competes too.
Jittor runs in a process of its own, which may not download anything.
"""

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from convswap.benchmarks.engines import Engine, Run, TensorOutputs, import_peer, require_cpu_float32
from convswap.support.errors import InputError

INPUT, _BATCH = "images", "batch"
WHOLE_BATCH, IMAGE_PER_THREAD = "whole batch", "an image per thread"


class OnnxExport:
    """A temporary ONNX file with a free batch dimension, written when first asked for."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def path(self, x: Tensor) -> str:
        folder = self._folder or tempfile.TemporaryDirectory(prefix="convswap-")
        path = str(Path(folder.name) / "model.onnx")
        if self._folder is None:
            self._write(x[:1], path)
            self._folder = folder
        return path

    def _write(self, image: Tensor, path: str) -> None:
        import_peer("onnx")
        # The tracing exporter is deprecated, but several times quicker than the newer one.
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                TensorOutputs(self._model),
                (image,),
                path,
                input_names=[INPUT],
                dynamic_axes={INPUT: {0: _BATCH}},
                dynamo=False,
            )


class Exported(Engine):
    """An engine that runs an ONNX file."""

    def __init__(self, export: OnnxExport) -> None:
        self._export = export

    def _model_path(self, x: Tensor) -> str:
        return self._export.path(x)


class OnnxRuntime(Exported):
    name = "onnxruntime"

    def variants(self, x: Tensor) -> dict[str, Run]:
        require_cpu_float32(self.name, x)
        threads, images = torch.get_num_threads(), x.numpy()
        session = self._session(x, len(x), threads)
        variants: dict[str, Run] = {WHOLE_BATCH: lambda: session.run(None, {INPUT: images})}
        if len(x) > 1:
            serial, pool = self._session(x, 1, 1), ThreadPoolExecutor(threads)
            feeds = [{INPUT: image[None]} for image in images]
            variants[IMAGE_PER_THREAD] = lambda: _rebatch(
                list(pool.map(lambda feed: serial.run(None, feed), feeds))
            )
        return variants

    def _session(self, x: Tensor, batch: int, threads: int) -> Any:
        runtime = import_peer("onnxruntime")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        options.add_free_dimension_override_by_name(_BATCH, batch)
        return runtime.InferenceSession(self._model_path(x), options, ["CPUExecutionProvider"])


class OpenVino(Exported):
    name = "openvino"

    def variants(self, x: Tensor) -> dict[str, Run]:
        require_cpu_float32(self.name, x)
        variants = {}
        for float_type in self._float_types():
            suffix = "" if float_type == "f32" else f", {float_type}"
            variants[WHOLE_BATCH + suffix] = self._whole(x, float_type)
            if len(x) > 1:
                variants[IMAGE_PER_THREAD + suffix] = self._streamed(x, float_type)
        return variants

    def _float_types(self) -> list[str]:
        return ["f32"]

    def _default_float_type(self) -> str:
        """bfloat16 or float16, wherever the CPU has it."""
        core = import_peer("openvino").Core()
        return core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()

    def _whole(self, x: Tensor, float_type: str) -> Run:
        request, images = self._compile(x, len(x), 1, float_type).create_infer_request(), x.numpy()
        return lambda: request.infer([images], share_inputs=True, share_outputs=True).to_tuple()

    def _streamed(self, x: Tensor, float_type: str) -> Run:
        compiled = self._compile(x, 1, min(len(x), torch.get_num_threads()), float_type)
        requests = [compiled.create_infer_request() for _ in x]
        images = x.numpy()

        def run() -> list[np.ndarray]:
            for request, image in zip(requests, images, strict=True):
                request.start_async([image[None]], share_inputs=True)
            for request in requests:
                request.wait()
            return _rebatch([[t.data for t in request.output_tensors] for request in requests])

        return run

    def _compile(self, x: Tensor, batch: int, streams: int, float_type: str) -> Any:
        core = import_peer("openvino").Core()
        model = core.read_model(self._model_path(x))
        model.reshape([batch, *x.shape[1:]])
        settings = {
            "INFERENCE_PRECISION_HINT": float_type,
            "PERFORMANCE_HINT": "LATENCY" if streams == 1 else "THROUGHPUT",
            "NUM_STREAMS": str(streams),
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        compiled = core.compile_model(model, "CPU", settings)
        if compiled.get_property("INFERENCE_NUM_THREADS") < torch.get_num_threads():
            # It leaves logical cores out unless told otherwise.
            compiled = core.compile_model(model, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
        return compiled


class OpenVinoDefault(OpenVino):
    """At the precision that OpenVINO chooses when it is not told."""

    name, lossy, precision = "openvino-default", True, "default"

    def _float_types(self) -> list[str]:
        return [self._default_float_type()]

    def details(self, x: Tensor) -> dict[str, object]:
        return {"float_type": self._default_float_type()}


def _rebatch(outputs_by_image: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip(*outputs_by_image, strict=True)]


class Jittor(Exported):
    name, rereads_input = "jittor", False

    def variants(self, x: Tensor) -> dict[str, Run]:
        require_cpu_float32(self.name, x)
        if importlib.util.find_spec("jittor") is None:
            raise InputError("jittor is not installed")
        if not np.__version__.startswith("1."):
            raise InputError(f"jittor needs NumPy 1, and {np.__version__} is installed")
        worker = _Worker(self._model_path(x))
        has_onednn = worker.receive()["onednn"]
        worker.ask(x.numpy())
        variant = "with oneDNN" if has_onednn else "without oneDNN, which it would download"
        return {variant: lambda: worker.ask(None)}


PEERS = (OnnxRuntime, OpenVino, OpenVinoDefault, Jittor)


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
