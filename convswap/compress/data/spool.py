"""Batches kept on disk, for data that is needed more than once and may be a one-shot stream."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import torch

from convswap.compress.data.batches import Batch, as_plain_tensor
from convswap.support.errors import InputError
from convswap.support.torch_files import write_torch_file


def spool(
    source: Iterable[Batch], cleanup: ExitStack, most_images: int, most_bytes: int
) -> tuple[list[Callable[[], Batch]], list[int]]:
    """A loader for each of the first batches, and their sizes. `cleanup` removes the files."""
    folder, loaders, sizes, stored_bytes = spool_folder(cleanup), [], [], 0
    for index, batch in enumerate(source):
        loaders.append(store(batch, folder / f"{index}.pt"))
        sizes.append(len(batch))
        stored_bytes += sum(tensor.nbytes for tensor in batch.tensors)
        if sum(sizes) >= most_images or stored_bytes >= most_bytes:
            break
    return loaders, sizes


def spool_folder(cleanup: ExitStack) -> Path:
    try:
        return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="convswap-")))
    except OSError as error:
        raise InputError(f"cannot make a temporary folder (TMPDIR chooses it): {error}") from error


def store(batch: Batch, path: Path) -> Callable[[], Batch]:
    # Arguments that come from the example may still be subclasses, which would not load.
    stored = [as_plain_tensor(tensor).detach().cpu().clone() for tensor in batch.tensors]
    try:
        write_torch_file(stored, path)
    except OSError as error:
        raise InputError(
            f"cannot write to {path.parent} (TMPDIR chooses it): {error.strerror}"
        ) from error
    frame = batch.map(lambda _: torch.empty(0))

    def load() -> Batch:
        tensors = iter(torch.load(path, weights_only=True))
        return frame.map(lambda _: next(tensors))

    return load
