"""The int8 peers: each quantises the ONNX export with its own tool, as that tool recommends."""

import contextlib
import hashlib
import io
import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch
from torch import Tensor

from convswap.benchmarks.engines import Engine, import_peer, timed_quantizing
from convswap.benchmarks.engines.exported import INPUT, OnnxExport, OnnxRuntime, OpenVino
from convswap.support.errors import InputError
from convswap.support.files import write_text

# Preprocessed calibration images, as one batch. They are read only if a peer needs them.
Photographs = Callable[[], Tensor]
_NOT_RELU = {"Sigmoid", "Swish", "HSwish", "HardSigmoid", "Gelu", "Erf", "Elu", "Mish", "PRelu"}


def int8_peers(export: OnnxExport, photographs: Photographs, folder: Path | None) -> list[Engine]:
    """`folder` keeps their quantised models, and the time that each took, for later runs."""
    store = _Store(export, cache(photographs), folder)
    return [
        OnnxRuntimeInt8(store, _OnnxRuntimeQuantizer(per_channel=False), "onnxruntime-int8"),
        OnnxRuntimeInt8(
            store, _OnnxRuntimeQuantizer(per_channel=True), "onnxruntime-int8-per-channel"
        ),
        OpenVinoInt8(store, _NncfQuantizer(), "openvino-int8"),
    ]


class _Quantizer(ABC):
    file_name: str
    modules: tuple[str, ...]
    settings: dict[str, Any]

    @abstractmethod
    def write(self, source: str, images: Sequence[np.ndarray], target: Path) -> None:
        """Quantise the ONNX file `source`. Each image is a batch of one."""


class _NncfQuantizer(_Quantizer):
    file_name, modules = "model.xml", ("openvino", "nncf")

    def __init__(self) -> None:
        self.settings = {"preset": "MIXED, unless every activation is ReLU"}

    def write(self, source: str, images: Sequence[np.ndarray], target: Path) -> None:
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


class _OnnxRuntimeQuantizer(_Quantizer):
    """Follows "Choosing parameters for CPU inference" in the documentation of `quantize_static`."""

    file_name, modules = "model.onnx", ("onnxruntime.quantization",)

    def __init__(self, per_channel: bool) -> None:
        is_x86 = llvm.get_process_triple().startswith("x86")
        features = llvm.get_host_cpu_features() if is_x86 else {}
        has_vnni = features.get("avx512vnni") or features.get("avxvnni")
        self.settings = {
            "activation_type": "QUInt8" if is_x86 else "QInt8",
            "reduce_range": is_x86 and not has_vnni,
            "per_channel": per_channel,
        }

    def write(self, source: str, images: Sequence[np.ndarray], target: Path) -> None:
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


class _Store:
    """Quantised models, each in a folder named after everything that it depends on."""

    def __init__(self, export: OnnxExport, photographs: Photographs, folder: Path | None) -> None:
        self._export, self._photographs = export, photographs
        self._scratch = tempfile.TemporaryDirectory(prefix="convswap-")
        self._folder = folder or Path(self._scratch.name)

    def fetch(self, name: str, quantizer: _Quantizer, x: Tensor) -> tuple[str, dict[str, object]]:
        """The model's path, and its fields of the results' row."""
        for module in quantizer.modules:
            import_peer(module)  # here, so that importing is not timed
        source, images = self._export.path(x), self._photographs().contiguous().numpy()
        folder = self._folder / f"{name}-{_digest(quantizer, source, images)}"
        model, record = folder / quantizer.file_name, folder / "record.json"
        cached = record.is_file() and model.is_file()
        if not cached:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot write to {self._folder}: {error.strerror}") from error
            with timed_quantizing() as fields:
                quantizer.write(source, list(images[:, None]), model)
            fields |= {"calibration_images": len(images), **quantizer.settings}
            write_text(record, json.dumps(fields))  # last, as it marks the model as whole
        return str(model), json.loads(record.read_bytes()) | {"cached": cached}


def _digest(quantizer: _Quantizer, source: str, images: np.ndarray) -> str:
    versions = [metadata.version(module.partition(".")[0]) for module in quantizer.modules]
    machine = [llvm.get_host_cpu_name(), torch.get_num_threads()]  # for the time that it took
    digest = hashlib.sha256(json.dumps([quantizer.settings, versions, machine]).encode())
    digest.update(Path(source).read_bytes())
    digest.update(images.data)
    return digest.hexdigest()[:16]


class _Int8Peer(Engine):
    """Stands before an engine of `exported` among the bases, and gives it another model."""

    lossy, precision = True, "int8"

    def __init__(self, store: _Store, quantizer: _Quantizer, name: str) -> None:
        self.name, self._store, self._quantizer = name, store, quantizer
        self._fetched: tuple[str, dict[str, object]] | None = None

    def _fetch(self, x: Tensor) -> tuple[str, dict[str, object]]:
        self._fetched = self._fetched or self._store.fetch(self.name, self._quantizer, x)
        return self._fetched

    def _model_path(self, x: Tensor) -> str:
        return self._fetch(x)[0]

    def details(self, x: Tensor) -> dict[str, object]:
        return self._fetch(x)[1]


class OnnxRuntimeInt8(_Int8Peer, OnnxRuntime):
    pass


class OpenVinoInt8(_Int8Peer, OpenVino):
    def _float_types(self) -> list[str]:
        """For what stays unquantised. Either may be the faster."""
        return list(dict.fromkeys([self._default_float_type(), "f32"]))
