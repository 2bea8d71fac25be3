"""An even sample from all of the caller's data, which may be sorted, huge or a one-shot stream."""

import bisect
import itertools
import math
import tempfile
from collections.abc import Callable, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from convswap.compress.data.batches import Batch, Signature, as_plain_tensor
from convswap.support.errors import InputError
from convswap.support.torch_internals import write_torch_file

T = TypeVar("T")
_MOST_BYTES = 1 << 30
# A stream may never end, so it is read for this many times the inputs that are kept.
_MOST_STREAMED = 16
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class LazyBatch:
    """A batch of a known size, which is made or read only when this is called."""

    load: Callable[[], Batch]
    images: int
    fingerprints: Sequence[bytes] = ()  # one for each input, if it is the caller's

    def __call__(self) -> Batch:
        return self.load()


@dataclass(frozen=True)
class Sample:
    batches: list[LazyBatch]  # any first few are spread over all the data
    total: int  # inputs that it was drawn from
    complete: bool  # False if a stream went on beyond those


def sample(data: Any, signature: Signature, most: int, cleanup: ExitStack) -> Sample:
    """Draw about `most` inputs, and keep them in a temporary folder."""
    data, skipped = _thinned(data, signature, most)
    folder, stream = spool_folder(cleanup), signature.read(data, "calibration")
    kept: dict[int, LazyBatch] = {}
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
        kept[number] = LazyBatch(load, len(batch), batch.fingerprints())
        sizes[number] = batch.nbytes
        images = sum(each.images for each in kept.values())
        if len(kept) > 1 and (images > 2 * most or sum(sizes.values()) > _MOST_BYTES):
            every *= 2
            for dropped in [each for each in kept if each % every]:
                del kept[dropped], sizes[dropped]
                (folder / f"{dropped}.pt").unlink()
    return Sample(leading(_spread(list(kept.values())), most), total + skipped, complete)


def leading(batches: Sequence[LazyBatch], images: int) -> list[LazyBatch]:
    """The fewest first batches that hold this many images, or else all of them."""
    totals = list(itertools.accumulate(batch.images for batch in batches))
    return list(batches[: bisect.bisect_left(totals, images) + 1])


def _spread(items: Sequence[T]) -> list[T]:
    """In the order of a low-discrepancy sequence, so that no long run of them is left for last."""
    places = np.argsort(np.argsort(np.arange(len(items)) * _GOLDEN % 1))
    return [items[place] for place in places]


def _thinned(data: Any, signature: Signature, most: int) -> tuple[Any, int]:
    """Only the wanted items of a dataset, so that no others are decoded, and the number left."""
    if type(data) is DataLoader and _is_indexed(data.dataset) and data.batch_sampler is not None:
        indices = [index for batch in data.batch_sampler for index in batch]
        chosen = [indices[at] for at in sorted(_spread(range(len(indices)))[:most])]
        batches = BatchSampler(chosen, data.batch_size or signature.batch_size, drop_last=False)
        names = ("collate_fn", "num_workers", "worker_init_fn")
        settings = {name: getattr(data, name) for name in names}
        thinned = DataLoader(data.dataset, batch_sampler=batches, **settings)
        return thinned, len(indices) - len(chosen)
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
