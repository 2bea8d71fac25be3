"""The int8 peers: each quantises the ONNX export with its own tool, as that tool recommends."""

import contextlib
import hashlib
import io
import json
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch
from torch import Tensor

from convswap.benchmarks.engines import import_peer, timed_quantizing
from convswap.benchmarks.engines.exported import INPUT, Exported, OnnxExport, OnnxRuntime, OpenVino
from convswap.support.files import trying_to, write_text

# Preprocessed calibration images, as one batch. They are read only if a peer needs them.
Photographs = Callable[[], Tensor]
_NOT_RELU = {"Sigmoid", "Swish", "HSwish", "HardSigmoid", "Gelu", "Erf", "Elu", "Mish", "PRelu"}


class _Int8Peer(Exported):
    """`store` keeps quantised models for later runs, with the time that each took.

    Each is in a folder named after everything that it depends on.
    """

    lossy, precision = True, "int8"
    file_name: str
    modules: tuple[str, ...]

    def __init__(self, export: OnnxExport, photographs: Photographs, store: Path | None) -> None:
        super().__init__(export)
        self._photographs, self._store = photographs, store
        self._fetched: tuple[str, dict[str, object]] | None = None

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What the quantiser is told."""

    @abstractmethod
    def _quantize(self, source: str, images: Sequence[np.ndarray], target: Path) -> None:
        """Quantise the ONNX file `source`. Each image is a batch of one."""

    def _model_path(self, x: Tensor) -> str:
        return self._fetch(x)[0]

    def details(self, x: Tensor) -> dict[str, object]:
        return self._fetch(x)[1]

    def _fetch(self, x: Tensor) -> tuple[str, dict[str, object]]:
        """The model's path, and its fields of the results' row."""
        if self._fetched:
            return self._fetched
        for module in self.modules:
            import_peer(module)  # here, so that importing is not timed
        source, images = self._export.path(x), self._photographs().contiguous().numpy()
        store = self._store or Path(source).parent  # the export's folder is temporary
        folder = store / f"{self.name}-{self._digest(source, images)}"
        model, record = folder / self.file_name, folder / "record.json"
        cached = record.is_file() and model.is_file()
        if not cached:
            with trying_to(f"write to {store}"):
                folder.mkdir(parents=True, exist_ok=True)
            with timed_quantizing() as fields:
                self._quantize(source, list(images[:, None]), model)
            fields |= {"calibration_images": len(images), **self.settings}
            write_text(record, json.dumps(fields))  # last, as it marks the model as whole
        self._fetched = str(model), json.loads(record.read_bytes()) | {"cached": cached}
        return self._fetched

    def _digest(self, source: str, images: np.ndarray) -> str:
        versions = [metadata.version(module.partition(".")[0]) for module in self.modules]
        machine = [llvm.get_host_cpu_name(), torch.get_num_threads()]  # for the time that it took
        digest = hashlib.sha256(json.dumps([self.settings, versions, machine]).encode())
        digest.update(Path(source).read_bytes())
        digest.update(images.data)
        return digest.hexdigest()[:16]


class OpenVinoInt8(_Int8Peer, OpenVino):
    name = "openvino-int8"
    file_name, modules = "model.xml", ("openvino", "nncf")

    @property
    def settings(self) -> dict[str, Any]:
        return {"preset": "MIXED, unless every activation is ReLU"}

    def _float_types(self) -> list[str]:
        """For what stays unquantised. Either may be the faster."""
        return list(dict.fromkeys([self._default_float_type(), "f32"]))

    def _quantize(self, source: str, images: Sequence[np.ndarray], target: Path) -> None:
        openvino, nncf = map(import_peer, self.modules)
        model = openvino.Core().read_model(source)
        model.reshape(list(images[0].shape))
        # Symmetric ranges waste half their steps on an activation that dips just below zero.
        dipping = any(each.get_type_name() in _NOT_RELU for each in model.get_ops())
        preset = nncf.QuantizationPreset.MIXED if dipping else None
        with contextlib.redirect_stdout(io.StringIO()):  # its progress bars
            quantized = nncf.quantize(
                model, nncf.Dataset(images), subset_size=len(images), preset=preset
            )
        openvino.save_model(quantized, target, compress_to_fp16=False)


class OnnxRuntimeInt8(_Int8Peer, OnnxRuntime):
    """Follows "Choosing parameters for CPU inference" in the documentation of `quantize_static`."""

    name, per_channel = "onnxruntime-int8", False
    file_name, modules = "model.onnx", ("onnxruntime.quantization",)

    @cached_property
    def settings(self) -> dict[str, Any]:
        is_x86 = llvm.get_process_triple().startswith("x86")
        features = llvm.get_host_cpu_features() if is_x86 else {}
        has_vnni = features.get("avx512vnni") or features.get("avxvnni")
        return {
            "activation_type": "QUInt8" if is_x86 else "QInt8",
            "reduce_range": is_x86 and not has_vnni,
            "per_channel": self.per_channel,
        }

    def _quantize(self, source: str, images: Sequence[np.ndarray], target: Path) -> None:
        (tools,) = map(import_peer, self.modules)
        feeds = ({INPUT: image} for image in images)
        with tempfile.TemporaryDirectory(prefix="convswap-") as folder:
            prepared = Path(folder, "prepared.onnx")
            # Symbolic inference is for transformers, and is slow.
            tools.quant_pre_process(source, prepared, skip_symbolic_shape=True)
            tools.quantize_static(
                prepared,
                target,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                quant_format=tools.QuantFormat.QDQ,
                weight_type=tools.QuantType.QInt8,
                activation_type=tools.QuantType[self.settings["activation_type"]],
                reduce_range=self.settings["reduce_range"],
                per_channel=self.settings["per_channel"],
            )


class OnnxRuntimeInt8PerChannel(OnnxRuntimeInt8):
    name, per_channel = "onnxruntime-int8-per-channel", True


PEERS = (OnnxRuntimeInt8, OnnxRuntimeInt8PerChannel, OpenVinoInt8)
