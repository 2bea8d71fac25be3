"""The file's layout: safetensors, with a version, a manifest and a checksum in its metadata."""

from __future__ import annotations

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from convswap.support.errors import InputError
from convswap.support.files import atomic_path
from convswap.support.text import IN_COMMAND

if TYPE_CHECKING:
    from torch import Tensor

FORMAT, VERSION = "convswap", 4  # the newest that can be read
FLOAT_VERSION, INT8_VERSION, ANY_CONV_VERSION = 1, 2, 3  # a file has the lowest that holds it
_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_BLANK = "0" * 64
_CHECKSUM = re.compile(rb'"sha256": ?"([0-9a-f]{64})"')


@dataclass(frozen=True)
class Container:
    manifest: dict[str, Any]
    content: bytes
    checksum: str

    def tensors(self) -> dict[str, Tensor]:
        from safetensors.torch import load

        try:
            return load(self.content)
        except Exception as error:
            raise InputError(f"its tensors are malformed: {error}") from None


def write(
    path: str | os.PathLike[str],
    manifest: object,
    tensors: dict[str, Tensor],
    version: int = FLOAT_VERSION,
) -> None:
    from safetensors.torch import save

    text = json.dumps(manifest, separators=(",", ":"), allow_nan=False)
    metadata = {"format": FORMAT, "version": str(version), "manifest": text, "sha256": _BLANK}
    content = memoryview(save(tensors, metadata))
    start, end = _checksum_span(content)
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.writelines([content[:start], _checksum(content).encode(), content[end:]])
        file.flush()
        if partial.is_file():
            os.fsync(file.fileno())


def read(path: Path) -> Container:
    """Reads instead of mapping, so that a later change to the file cannot reach the model."""
    try:
        if not path.is_file():
            raise InputError("it is not a file" if path.exists() else "it does not exist")
        with path.open("rb") as file:
            metadata = _read_header(file, os.fstat(file.fileno()).st_size)
            file.seek(0)
            content = file.read()
    except OSError as error:
        raise InputError(str(error.strerror or error)) from None
    if _checksum(memoryview(content)) != metadata.get("sha256"):
        raise InputError("it was altered or damaged after it was saved: its checksum is wrong")
    manifest = _json_object(metadata.get("manifest"), "its manifest is malformed")
    return Container(manifest, content, metadata["sha256"])


def _read_header(file: BinaryIO, size: int) -> dict[str, Any]:
    """Everything that can be refused without reading the weights."""
    foreign = "it is not a model saved by convswap"
    start = file.read(_LENGTH_BYTES + 1)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if len(start) <= _LENGTH_BYTES:
        raise InputError("it is truncated" if start else "it is empty")
    if not start.endswith(b"{") or length == 0:
        raise InputError(foreign)
    if length > _LARGEST_HEADER:
        raise InputError(f"it declares a header of {length} bytes")
    if _LENGTH_BYTES + length > size:
        raise InputError(f"it is truncated: it has {size} bytes, and its header alone {length}")
    header = _json_object(b"{" + file.read(length - 1), "its header is damaged")
    metadata = header.pop("__metadata__", None)
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        use = "--weights" if IN_COMMAND.get() else "load_state_dict"
        raise InputError(f"{foreign}, but a plain checkpoint, which goes in {use}")
    _check_version(metadata.get("version"))
    try:
        ends = [entry["data_offsets"][1] for entry in header.values()]
        declared = _LENGTH_BYTES + length + max(ends, default=0)
        if declared != size:
            problem = "truncated" if declared > size else "altered"
            raise InputError(f"it is {problem}: it has {size} bytes, and declares {declared}")
    except (TypeError, LookupError):
        raise InputError("its header is damaged") from None
    return metadata


def _check_version(version: object) -> None:
    if not isinstance(version, str) or not re.fullmatch(r"[1-9][0-9]{0,5}", version):
        raise InputError("its version is malformed")
    if int(version) > VERSION:
        raise InputError(
            f"it has format version {version}, and this convswap reads up to {VERSION}: upgrade it"
        )


def _json_object(text: object, complaint: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text) if isinstance(text, str | bytes) else None
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise InputError(complaint)
    return parsed


def _checksum_span(content: memoryview) -> tuple[int, int]:
    header_end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    found = _CHECKSUM.search(content[:header_end])
    if found is None:
        raise InputError("it was altered or damaged after it was saved: it has no checksum")
    return found.span(1)


def _checksum(content: memoryview) -> str:
    """Of the whole file, with zeros in the checksum's own place."""
    start, end = _checksum_span(content)
    digest = hashlib.sha256(content[:start])
    digest.update(_BLANK.encode())
    digest.update(content[end:])
    return digest.hexdigest()


# The manifest, as docs/internals/file-format.md gives it. Its classes mirror none of the
# optimiser's. A field may be added with a default that older readers can do without. Any other
# change needs a new `VERSION`.

Settings = dict[str, int | float | str | bool]


@dataclass(frozen=True)
class Transposed:
    stride: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


@dataclass(frozen=True)
class Weight:
    names: tuple[str, ...]  # more than one if it is tied
    role: str  # "parameter", "buffer", "transient" (a buffer outside state_dict) or "attribute"
    shape: tuple[int, ...]
    encoding: str = "dense"  # or "bitmask" or "complex"
    trainable: bool = False
    quantized: bool = False  # if so, what is encoded is its integers
    transposed: Transposed | None = None  # for the integers of such a convolution
    most_clipping: float = 1.0
    wide_maps: bool = False
    half: str = ""  # "bfloat16" or "float16", if its layer runs in that


@dataclass(frozen=True)
class Call:
    """One of the graph's `steps`."""

    operation: str
    args: list
    kwargs: dict = field(default_factory=dict)
    layer: str = ""  # for a convolution, the module that calls it


@dataclass(frozen=True)
class Graph:
    """Values are numbered: the probe's inputs first, then each step's result."""

    parameters: tuple[str, ...]  # the positional ones of `forward`
    defaults: dict
    steps: tuple[Call, ...]
    result: list  # of one argument


@dataclass(frozen=True)
class LayerHint:
    name: str
    implementation: str
    method: str = ""
    tiling: Settings = field(default_factory=dict)
    lossy: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class RegionHint:
    """How consecutive layers ran at one input size."""

    module: str
    input_shapes: tuple[tuple[int, int, int, int], ...]
    layers: tuple[LayerHint, ...]
    schedule: Settings = field(default_factory=dict)
    # If the model has a graph for this size alone, that of each of its inputs without the batch.
    sizes: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class ProbeInput:
    dtype: str
    channels_last: bool = False


@dataclass(frozen=True)
class ProbeOutput:
    index: int  # among the tensors of the result
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Probe:
    args: list
    kwargs: dict
    inputs: tuple[ProbeInput, ...]
    outputs: tuple[ProbeOutput, ...]
    tolerance: float


@dataclass(frozen=True)
class Manifest:
    weights: tuple[Weight, ...]
    probe: Probe
    report: dict
    device: str = "cpu"
    graph: Graph | None = None
    needs_model: str = ""  # why there is no graph
    plan: tuple[RegionHint, ...] = ()
    other_graphs: tuple[Graph, ...] = ()  # for planned sizes at which a guard of `graph` fails
