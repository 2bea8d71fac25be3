"""The CUDA back end, and what precision and timings depend on when the device is a GPU."""

import contextlib

import torch


def has_tensor_float(device: torch.device | str) -> bool:
    """Whether `device` is a GPU from Ampere on, with TF32, bfloat16 and 2:4 tensor cores."""
    device = torch.device(device)
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def uses_tf32(dtype: torch.dtype, device: torch.device | str) -> bool:
    """Whether torch's own convolution now rounds its operands to TF32. Ours follow suit."""
    if dtype != torch.float32 or not has_tensor_float(device):
        return False
    # Unlike `allow_tf32`, this can be read whichever of torch's two interfaces set it.
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a GPU the current one, which Triton, events and graphs use whatever tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def can_capture(device: torch.device | str) -> bool:
    """Whether a CUDA graph can be recorded or replayed now: not inside the user's own capture."""
    return torch.device(device).type == "cuda" and not torch.cuda.is_current_stream_capturing()
