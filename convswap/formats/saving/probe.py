"""One call on noise, and a sample of its result, which a loaded model must reproduce.

The caller's own example is never stored: it may be private.
"""

from collections import OrderedDict
from functools import partial

import torch
from torch import Tensor, nn

from convswap.formats.saving import container
from convswap.formats.saving.arguments import Link, decode_argument, dtype_named, encode_structure
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import trial
from convswap.frontend.capture.structure import Structure, flatten
from convswap.frontend.capture.trace import TracedTensor
from convswap.frontend.capture.tracer import run_or_explain
from convswap.support.comparing import MODEL_TOLERANCE, scaled_error
from convswap.support.errors import InputError, ParityError
from convswap.support.text import dtype_name

# Real inputs are stored as 8-bit multiples of this, which every floating-point type holds exactly.
_INPUT_UNIT = 1 / 32
_SAMPLES = 4096
_NUDGE = 2**-16
_LOOSEST_TOLERANCE = 0.5
_PLAIN_CONTAINERS = (list, tuple, dict, OrderedDict)


def make(
    model: nn.Module, shapes: Example, device: torch.device, tolerance: float
) -> tuple[container.Probe, dict[str, Tensor]]:
    """`shapes` is the optimised call, with no data in its tensors."""
    example, outputs = _first_accepted(model, shapes, device)
    tolerance = min(tolerance, _LOOSEST_TOLERANCE)
    above, below = (_outputs(model, example.map(partial(_nudged, sign=s))) for s in (1, -1))
    # What rounding can flip, such as the order of near-equal scores, differs between machines.
    steady = {
        index: output
        for index, (output, *others) in enumerate(zip(outputs, above, below, strict=False))
        if output.numel()
        and all(scaled_error(_sample(each), _sample(output)) <= tolerance / 2 for each in others)
    }
    tensors, call = flatten((list(example.args), example.kwargs))
    links = (Link("value", number) for number in range(len(tensors)))
    args, kwargs = (encode_structure(part, links) for part in call.children)
    if _has_own_class(call):
        raise InputError("its example holds an object of its own class, which a file cannot hold")
    probe = container.Probe(
        args=args,
        kwargs=dict(kwargs["dict"]),
        inputs=tuple(map(_describe, tensors)),
        outputs=tuple(container.ProbeOutput(i, tuple(each.shape)) for i, each in steady.items()),
        tolerance=tolerance,
    )
    stored = {f"probe/input/{i}": _stored(tensor) for i, tensor in enumerate(tensors)}
    return probe, stored | {f"probe/output/{i}": _sample(each) for i, each in steady.items()}


def _nudged(tensor: Tensor, sign: int) -> Tensor:
    """Moved by far more than rounding would, each element in its own direction."""
    if not tensor.is_floating_point():
        return tensor
    directions = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)).sign()
    return tensor * (1 + sign * _NUDGE * directions).to(tensor)


def _has_own_class(structure: Structure) -> bool:
    plain = structure.form in ("slot", "value") or structure.kind in _PLAIN_CONTAINERS
    return not plain or any(map(_has_own_class, structure.children))


def _first_accepted(
    model: nn.Module, shapes: Example, device: torch.device
) -> tuple[Example, list[Tensor]]:
    """Signed noise at batch 1 first; models may insist on a range, or on their batch size."""
    generator = torch.Generator().manual_seed(0)
    batch = len(shapes.image) if shapes.image.dim() > 3 else None

    def noise(tensor: Tensor, single: bool, signed: bool) -> Tensor:
        shape = (1, *tensor.shape[1:]) if single and tensor.shape[:1] == (batch,) else tensor.shape
        if tensor.is_floating_point():
            low, high = (-64, 65) if signed else (0, 33)
            values = torch.randint(low, high, shape, generator=generator) * _INPUT_UNIT
        elif tensor.dtype == torch.uint8 and tensor.dim() >= 3:
            values = torch.randint(256, shape, generator=generator)
        else:
            values = torch.full(shape, int(signed))  # a mask that keeps all, or a first index
        return _restored(values, _describe(tensor), device)

    for single, signed in ((True, True), (True, False), (False, True), (False, False)):
        example = shapes.map(partial(noise, single=single, signed=signed))
        try:
            return example, _outputs(model, example)
        except InputError as error:
            refusal = error
    raise InputError(f"it does not run on random values: {refusal}")


def _describe(tensor: Tensor) -> container.ProbeInput:
    return container.ProbeInput(dtype_name(tensor.dtype), TracedTensor.of(tensor).channels_last)


def _stored(tensor: Tensor) -> Tensor:
    if tensor.is_complex():  # `_first_accepted` fills it with a whole number
        return tensor.real.to("cpu", torch.int8).contiguous()
    levels = (tensor / _INPUT_UNIT).to(torch.int8) if tensor.is_floating_point() else tensor
    return levels.cpu().contiguous()


def _restored(values: Tensor, kind: container.ProbeInput, device: torch.device) -> Tensor:
    last = kind.channels_last and values.dim() == 4
    layout = torch.channels_last if last else torch.contiguous_format
    return values.to(device, dtype_named(kind.dtype), memory_format=layout, copy=True)


def _outputs(model: nn.Module, example: Example) -> list[Tensor]:
    with trial(model):
        return [tensor.clone() for tensor in flatten(run_or_explain(model, example))[0]]


def _sample(output: Tensor) -> Tensor:
    """Elements at a prime stride, which wraps around and so keeps to no one row or channel."""
    flat = (torch.view_as_real(output) if output.is_complex() else output).flatten()
    if len(flat) > _SAMPLES:
        flat = flat[torch.arange(_SAMPLES, device=flat.device) * (2**31 - 1) % len(flat)]
    return flat.to("cpu", torch.float32, copy=True)


def example(probe: container.Probe, stored: dict[str, Tensor], device: torch.device) -> Example:
    arguments = (
        tuple(decode_argument(probe.args)),
        {key: decode_argument(v) for key, v in probe.kwargs.items()},
    )
    links, call = flatten(arguments, Link)
    if not links or links != [Link("value", number) for number in range(len(probe.inputs))]:
        raise InputError("its probe's arguments are malformed")
    tensors = []
    for number, kind in enumerate(probe.inputs):
        if (levels := stored.get(f"probe/input/{number}")) is None or levels.is_floating_point():
            raise InputError("its probe's input is missing")
        values = levels * _INPUT_UNIT if dtype_named(kind.dtype).is_floating_point else levels
        tensors.append(_restored(values, kind, device))
    found = Example(*call.fill(iter(tensors)))
    if not found.image.numel():
        raise InputError("its probe's input is empty")
    return found


def check(
    model: nn.Module, call: Example, probe: container.Probe, stored: dict[str, Tensor]
) -> None:
    if not 0 <= probe.tolerance <= _LOOSEST_TOLERANCE:
        raise InputError("its probe's tolerance is malformed")
    outputs = _outputs(model, call)
    # A GPU's TF32 loses more than the machine that saved the file may have.
    coarse = call.backend.uses_tf32(call.image.dtype)
    tolerance = max(probe.tolerance, 10 * MODEL_TOLERANCE) if coarse else probe.tolerance
    for output in probe.outputs:
        expected = stored.get(f"probe/output/{output.index}")
        if expected is None or expected.dtype != torch.float32:
            raise InputError("its probe's output is missing")
        if not 0 <= output.index < len(outputs) or outputs[output.index].shape != output.shape:
            raise ParityError(f"it gives no output of shape {output.shape} for its stored probe")
        if not (error := scaled_error(_sample(outputs[output.index]), expected)) <= tolerance:
            raise ParityError(
                f"it does not reproduce its stored probe: output {output.index} is off by "
                f"{error:.1e} of its scale, and {tolerance:.1e} is allowed"
            )
