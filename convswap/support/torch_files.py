"""Writes files for `torch.load`."""

from __future__ import annotations

import io
from pathlib import Path

import torch


def write_torch_file(value: object, path: Path) -> None:
    """A full disk raises OSError. `torch.save` would hide that behind an error of its own."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    path.write_bytes(buffer.getbuffer())
