"""A model's tensors in the file, bit for bit: dense, or a bitmask and the nonzero values."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from convswap.formats.saving.arguments import DTYPES
from convswap.formats.saving.container import Transposed, Weight
from convswap.frontend.capture.state import derived_weights
from convswap.ir.filters import Phases, from_filters, to_filters
from convswap.ir.precision import (
    LARGEST_WEIGHT,
    HalfLayer,
    NarrowLayer,
    Quantization,
    QuantizedLayer,
)
from convswap.support.errors import InputError, some_of
from convswap.support.torch_internals import buffer_table, parameter_table, transient_buffers

ROLES = ("parameter", "buffer", "transient", "attribute")
_IN_STATE_DICT = ROLES[:2]
_VALUES = {"dense": "", "bitmask": ".values", "complex": ".pairs"}  # by encoding, the name's end
_MOST_DIMENSIONS = 8

WeightTensors = list[tuple[Weight, Tensor]]


def _held(model: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """The name, role and value of every tensor but those that hooks derive from others."""
    for path, module in model.named_modules():
        transient, derived = transient_buffers(module), derived_weights(module)
        tables = (parameter_table(module), buffer_table(module), vars(module))
        for role, table in zip(("parameter", "buffer", "attribute"), tables, strict=True):
            for name, value in table.items():
                if isinstance(value, Tensor) and name not in derived:
                    full_name = f"{path}.{name}" if path else name
                    yield full_name, "transient" if name in transient else role, value


def pack(
    model: nn.Module, quantized: Mapping[str, NarrowLayer], caches: Container[str] = ()
) -> tuple[tuple[Weight, ...], dict[str, Tensor]]:
    """`caches` are left out, since the keys that go with them are no tensors."""
    weights: dict[tuple[int, str], Weight] = {}
    stored: dict[str, Tensor] = {}
    for name, role, tensor in _held(model):
        if name in caches:
            continue
        if tied := weights.get((id(tensor), role)):
            weights[id(tensor), role] = replace(tied, names=(*tied.names, name))
            continue
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not plain or tensor.is_meta:
            raise InputError(f"{name} is not a plain dense tensor")
        if tensor.dtype not in DTYPES.values():
            raise InputError(f"{name} is {tensor.dtype}, which a file cannot hold")
        layer = quantized.get(name)
        found = split(tensor, layer) if isinstance(layer, QuantizedLayer) else None
        dense, scales = found or (tensor.detach(), {})
        encoding, parts = _encoded(
            dense.to("cpu", memory_format=torch.contiguous_format, copy=True), bool(scales)
        )
        parts |= scales
        stored |= {f"weights/{name}{part}": value for part, value in parts.items()}
        weight = Weight(
            (name,), role, tuple(tensor.shape), encoding, tensor.requires_grad, bool(scales)
        )
        if layer and (scales or not layer.input):
            weight = replace(
                weight,
                transposed=Transposed(**vars(layer.phases)) if layer.phases else None,
                most_clipping=layer.input.most_clipping if layer.input else 1.0,
                half="" if layer.input else layer.precision,
                wide_maps=layer.wide_maps,
            )
        weights[id(tensor), role] = weight
    return tuple(weights.values()), stored


def _encoded(dense: Tensor, quantized: bool) -> tuple[str, dict[str, Tensor]]:
    if dense.is_complex():  # safetensors lacks complex128, and its older releases complex64
        return "complex", {".pairs": torch.view_as_real(dense)}
    parts = _as_bitmask(dense) if dense.is_floating_point() or quantized else None
    return ("bitmask", parts) if parts else ("dense", {"": dense})


def _as_bitmask(dense: Tensor) -> dict[str, Tensor] | None:
    """None where that would be no smaller."""
    if dense.dim() < 2:
        return None
    flat = dense.flatten()
    nonzero = flat != 0
    parts = {".values": flat[nonzero], ".mask": _pack_bits(nonzero)}
    # Multiplying by a mask leaves half of the zeros negative.
    if (negative := flat.signbit()[~nonzero]).any():
        parts[".signs"] = _pack_bits(negative)
    return parts if sum(part.nbytes for part in parts.values()) < dense.nbytes else None


def _pack_bits(bits: Tensor) -> Tensor:
    return torch.from_numpy(np.packbits(bits.numpy(), bitorder="little"))


def unpack(
    weights: Sequence[Weight], stored: dict[str, Tensor]
) -> tuple[WeightTensors, dict[str, NarrowLayer]]:
    """With the narrow layers, by each name of their weight."""
    names = [name for weight in weights for name in weight.names]
    if len(set(names)) != len(names) or not all(weight.names for weight in weights):
        raise InputError("its weights do not have distinct names")
    loaded: WeightTensors = []
    layers: dict[str, NarrowLayer] = {}
    for weight in weights:
        try:
            tensor = _unpack(weight, stored)
            if weight.quantized:
                tensor, layer = join(tensor, weight, stored)
                layers |= dict.fromkeys(weight.names, layer)
            elif weight.half:
                layers |= dict.fromkeys(weight.names, _half_layer(weight, tensor))
            loaded.append((weight, tensor))
        except InputError as error:
            raise InputError(f"the weight {weight.names[0][:80]!r} is malformed: {error}") from None
    return loaded, layers


def _half_layer(weight: Weight, tensor: Tensor) -> HalfLayer:
    if weight.half not in ("bfloat16", "float16") or tensor.dtype != torch.float32:
        raise InputError("it is not that of a half-precision layer")
    return HalfLayer(DTYPES[weight.half], _phases(weight.transposed, tensor), weight.wide_maps)


def _unpack(weight: Weight, stored: dict[str, Tensor]) -> Tensor:
    key = f"weights/{weight.names[0]}"
    if weight.role not in ROLES or weight.encoding not in _VALUES:
        raise InputError("unknown role or encoding")
    if len(weight.shape) > _MOST_DIMENSIONS or min(weight.shape, default=0) < 0:
        raise InputError("impossible shape")
    values = stored.get(key + _VALUES[weight.encoding])
    if values is None or values.dtype not in DTYPES.values():
        raise InputError("its values are missing")
    real = values.dtype == torch.int8 if weight.quantized else values.is_floating_point()
    if weight.quantized and not real:
        raise InputError("its values are not integers")
    if weight.trainable and not (real or values.is_complex()):
        raise InputError(f"{values.dtype} cannot be trainable")
    if weight.encoding == "complex":
        if values.shape[-1:] != (2,) or values.dtype not in (torch.float32, torch.float64):
            raise InputError("its values are not pairs of real numbers")
        values = torch.complex(*values.unbind(-1))
    if weight.encoding != "bitmask":
        if values.shape != weight.shape:
            raise InputError(f"it declares {weight.shape}, and holds {tuple(values.shape)}")
        return values.clone()  # in torch's own aligned memory
    # The mask's length, which is in the file, bounds the size before anything is allocated.
    nonzero = _unpack_bits(stored.get(f"{key}.mask"), math.prod(weight.shape))
    if values.shape != (np.count_nonzero(nonzero),) or not real:
        raise InputError("its mask and its values do not agree")
    flat = values.new_zeros(len(nonzero))
    bits = flat.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[flat.itemsize])
    bits.numpy()[np.flatnonzero(nonzero)] = values.view(bits.dtype).numpy()
    if (signs := stored.get(f"{key}.signs")) is not None:
        zeros = np.flatnonzero(~nonzero)
        bits.numpy()[zeros[_unpack_bits(signs, len(zeros))]] = torch.iinfo(bits.dtype).min
    return flat.view(weight.shape).detach()


def _unpack_bits(packed: Tensor | None, count: int) -> np.ndarray:
    if packed is None or packed.dtype != torch.uint8 or packed.shape != ((count + 7) // 8,):
        raise InputError(f"it declares {count} elements, and has no mask of that length")
    return np.unpackbits(packed.numpy(), count=count, bitorder="little").view(bool)


def install(model: nn.Module, loaded: WeightTensors, device: torch.device) -> None:
    """Give `model` these tensors, in their own dtype. The modules that hold them must exist."""
    for weight, tensor in loaded:
        tensor = tensor.to(device)
        if weight.role == "parameter":
            tensor = nn.Parameter(tensor, weight.trainable)
        for name in weight.names:
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            if hasattr(module, leaf):
                setattr(module, leaf, tensor)
            elif isinstance(tensor, nn.Parameter):
                module.register_parameter(leaf, tensor)
            else:
                module.register_buffer(leaf, tensor, persistent=weight.role == "buffer")


def fitting(model: nn.Module, loaded: WeightTensors) -> WeightTensors:
    """What `model` has a place for. Whatever would be in a state_dict must match on both sides."""
    held = {name: (role, tuple(tensor.shape)) for name, role, tensor in _held(model)}
    saved = {name: (weight.role, weight.shape) for weight, _ in loaded for name in weight.names}
    ours, theirs = (
        {name: entry for name, entry in side.items() if entry[0] in _IN_STATE_DICT}
        for side in (saved, held)
    )
    problems = {
        "only in the file": [name for name in ours if name not in theirs],
        "only in the model": [name for name in theirs if name not in ours],
        "of another shape or kind": [
            name for name in ours if theirs.get(name, ours[name]) != ours[name]
        ],
    }
    if any(problems.values()):
        listed = (f"{what}: {some_of(names, 5)}" for what, names in problems.items() if names)
        raise InputError(f"the model given is not the one that was saved; {'; '.join(listed)}")
    fitted = []
    for weight, tensor in loaded:
        names = tuple(n for n in weight.names if n in held and held[n][0] == weight.role)
        fitted.append((replace(weight, names=names), tensor))
    return fitted


_PARTS = {".step": torch.float32, ".gain": torch.float32, ".zero": torch.uint8}
_LARGEST_SETTING = 2**15


def split(weight: Tensor, layer: QuantizedLayer) -> tuple[Tensor, dict[str, Tensor]] | None:
    """The integers, and the other tensors by the end of their name. None off the grid."""
    if not weight.is_cpu or weight.dtype != torch.float32:
        return None
    try:
        whole, step = layer.integers(to_filters(weight.detach(), layer.phases).contiguous())
    except InputError:
        return None
    parts = zip(_PARTS.items(), (step, layer.input.gain, layer.input.zero), strict=True)
    whole = from_filters(whole, weight, layer.phases)
    stored = {ending: part.to(dtype, copy=True) for (ending, dtype), part in parts}
    if layer.input.sensitivity is not None:
        stored[".sensitivity"] = layer.input.sensitivity.clone()
    return whole, stored


def join(whole: Tensor, entry: Weight, stored: dict[str, Tensor]) -> tuple[Tensor, QuantizedLayer]:
    key = f"weights/{entry.names[0]}"
    if whole.dtype != torch.int8 or whole.dim() not in (2, 3, 4, 5) or not whole.numel():
        raise InputError("its integers are not those of a layer")
    if whole.min() < -LARGEST_WEIGHT:
        raise InputError("an integer is out of range")
    for ending, dtype in _PARTS.items():
        if (part := stored.get(key + ending)) is None or part.dtype != dtype:
            raise InputError(f"its {ending[1:]}s are missing")
    step, gain, zero = (stored[key + ending].to(torch.float32, copy=True) for ending in _PARTS)
    phases = _phases(entry.transposed, whole)
    shape = phases.filter_shape(whole.shape) if phases else to_filters(whole).shape
    if step.shape != shape[:1] or not (step >= 0).all():
        raise InputError("it needs one step for each output channel, from 0 up")
    sensitivity = stored.get(f"{key}.sensitivity")
    sensitivity = None if sensitivity is None else sensitivity.to(torch.float32, copy=True)
    rounding = Quantization(gain, zero, sensitivity, entry.most_clipping)
    values = to_filters(whole).float()
    if phases is None:
        layer = QuantizedLayer(rounding, values.abs().amax((1, 2, 3)))
        steps, gains = step[:, None, None, None], layer.weight_gains(tuple(shape))[..., None]
    else:  # without making its filters, which a large dilation would fill with zeros
        filters, channels, _, _ = phases.places(whole)
        peaks = torch.zeros_like(step)
        peaks.scatter_reduce_(0, filters.flatten(), values.abs().flatten(), "amax")
        layer = QuantizedLayer(rounding, peaks, phases)
        steps, gains = step[filters], layer.weight_gains(tuple(shape))[filters, channels, 0]
    weight = values.mul_(steps).mul_(gains)
    if not weight.isfinite().all():
        raise InputError("its values are not finite")
    return weight.view(whole.shape).detach(), replace(layer, wide_maps=entry.wide_maps)


def _phases(transposed: Transposed | None, whole: Tensor) -> Phases | None:
    if transposed is None:
        return None
    sane = all(0 < each < _LARGEST_SETTING for each in (*transposed.stride, *transposed.dilation))
    groups = transposed.groups
    if not sane or whole.dim() not in (3, 4) or groups < 1 or len(whole) % groups:
        raise InputError("its stride, dilation or groups are not those of a transposed convolution")
    return Phases(**vars(transposed))
