"""The manifest, field for field as docs/internals/file-format.md gives it.

These classes are the file format, and mirror no class of the optimiser. A field may be added with a
default that older readers can do without; any other change needs a new `container.VERSION`.
"""

from dataclasses import dataclass, field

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
