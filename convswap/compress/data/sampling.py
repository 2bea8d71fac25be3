"""An even sample from all of the caller's data, which may be sorted, huge or a one-shot stream."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from convswap.compress.data.batches import Batch, Signature, as_plain_tensor
from convswap.support.errors import InputError
from convswap.support.torch_internals import write_torch_file

T = TypeVar("T")
_MOST_BYTES = 1 << 30
# A stream may never end, so it is read for this many times the inputs that are kept.
_MOST_STREAMED = 16
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Stored:
    """One batch of the sample."""

    load: Callable[[], Batch]
    fingerprints: list[bytes]  # one for each input
    images: int


@dataclass(frozen=True)
class Sample:
    batches: list[Stored]  # any first few are spread over all the data
    total: int  # inputs that it was drawn from
    complete: bool  # False if a stream went on beyond those


def sample(data: Any, signature: Signature, most: int, cleanup: ExitStack) -> Sample:
    """Of about `most` inputs, kept in a temporary folder."""
    data, skipped = _thinned(data, signature, most)
    folder, stream = spool_folder(cleanup), signature.read(data, "calibration")
    kept: dict[int, Stored] = {}
    sizes: dict[int, int] = {}
    every, total, complete = 1, 0, True
    for number, batch in enumerate(stream):
        if total >= _MOST_STREAMED * most and not isinstance(data, Tensor | np.ndarray):
            complete = False
            break
        total += len(batch)
        if number % every:
            continue
        if not all(tensor.isfinite().all() for tensor in batch.tensors):
            raise InputError("the calibration data holds NaN or infinite values")
        load = store(replace(batch, labels=None), folder / f"{number}.pt")
        kept[number] = Stored(load, batch.fingerprints(), len(batch))
        sizes[number] = sum(tensor.nbytes for tensor in batch.tensors)
        images = sum(each.images for each in kept.values())
        if len(kept) > 1 and (images > 2 * most or sum(sizes.values()) > _MOST_BYTES):
            every *= 2
            for dropped in [each for each in kept if each % every]:
                del kept[dropped], sizes[dropped]
                (folder / f"{dropped}.pt").unlink()
    return Sample(list(_first(_spread(list(kept.values())), most)), total + skipped, complete)


def _first(batches: Sequence[Stored], images: int) -> Iterator[Stored]:
    for batch in batches:
        if images > 0:
            yield batch
        images -= batch.images


def _spread(items: Sequence[T]) -> list[T]:
    """In the order of a low-discrepancy sequence, so that no long run of them is left for last."""
    places = np.argsort(np.argsort(np.arange(len(items)) * _GOLDEN % 1))
    return [items[place] for place in places]


def _thinned(data: Any, signature: Signature, most: int) -> tuple[Any, int]:
    """Only the wanted items of a dataset, so that no others are decoded, and the number left."""
    if type(data) is DataLoader and _is_indexed(data.dataset) and data.batch_sampler is not None:
        indices = [index for batch in data.batch_sampler for index in batch]
        chosen = sorted(_spread(range(len(indices)))[:most])
        size = data.batch_size or signature.batch_size
        batches = [
            [indices[i] for i in chosen[at : at + size]] for at in range(0, len(chosen), size)
        ]
        settings = {
            name: getattr(data, name) for name in ("collate_fn", "num_workers", "worker_init_fn")
        }
        return DataLoader(data.dataset, batch_sampler=batches, **settings), len(indices) - len(
            chosen
        )
    if _is_indexed(data):
        chosen = sorted(_spread(range(len(data)))[:most])
        return map(data.__getitem__, chosen), len(data) - len(chosen)
    return data, 0


def _is_indexed(data: Any) -> bool:
    return (
        isinstance(data, Dataset)
        and isinstance(data, Sized)
        and not isinstance(data, IterableDataset)
    )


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
