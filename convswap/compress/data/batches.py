"""Model inputs in the forms that users pass them, as one form."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from convswap.compress.analysis.layers import CONVS
from convswap.frontend.capture.inputs import Example
from convswap.support.errors import InputError
from convswap.support.torch_internals import tree_map

BATCH_SIZE = 4  # small enough for a layer's activations to stay in the CPU's cache
_LABEL_KEYS = ("labels", "label", "targets", "target")


@dataclass(frozen=True)
class Batch(Example):
    """The arguments of one call of the model, and the labels that came with them."""

    labels: Any = None

    def __len__(self) -> int:
        return self.batch

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        return cast(Batch, super().map(function))

    def matching(self, model: nn.Module) -> Batch:
        """A copy on the model's device and in its precision, which the model may overwrite."""
        weight = next(m.weight for m in model.modules() if isinstance(m, CONVS))
        return self.map(
            lambda tensor: tensor.detach().to(
                weight.device, weight.dtype if tensor.is_floating_point() else None, copy=True
            )
        )

    def call(self, model: nn.Module) -> Any:
        try:
            return model(*self.args, **self.kwargs)
        except Exception as error:
            shapes = ", ".join(f"{tuple(t.shape)} {t.dtype}" for t in self.tensors)
            raise InputError(f"the model does not accept inputs of {shapes}: {error}") from error

    def split(self, size: int) -> Iterator[Batch]:
        count = len(self)
        rows_are_images = self.batched and all(
            tensor.shape[:1] == (count,) for tensor in self.tensors
        )
        if isinstance(self.labels, Tensor) and self.labels.shape[:1] != (count,) and count > 1:
            raise InputError(f"a batch of {count} inputs came with {len(self.labels)} labels")
        if count <= size or not rows_are_images:
            yield self
            return
        for start in range(0, count, size):
            rows = slice(start, start + size)
            labels = self.labels[rows] if isinstance(self.labels, Tensor | list | tuple) else None
            yield replace(self.map(itemgetter(rows)), labels=labels)


class Signature:
    """How the model is called, as its example shows."""

    def __init__(self, example: Batch, model: nn.Module) -> None:
        self.example = example
        self.takes_pictures = takes_pictures(example)
        self._batched = example.batched
        self.batch_size = BATCH_SIZE if self._batched else 1
        # Other arguments may have the example's batch size, and so may the model's own code.
        if self._batched and not self._accepts(model):
            self.batch_size = len(example)

    def _accepts(self, model: nn.Module) -> bool:
        blank = self.example.image.new_zeros(BATCH_SIZE, *self.example.image.shape[1:])
        with contextlib.suppress(InputError), torch.no_grad():
            self.with_images(blank).matching(model).call(model)
            return True
        return False

    def with_images(self, images: Tensor, labels: Any = None) -> Batch:
        """The example's arguments, with these images in place of its own."""
        own, count = self.example.image, len(self.example)

        def fit(tensor: Tensor) -> Tensor:
            if tensor is own:
                return images if self._batched else images[0]
            if self._batched and tensor.shape[:1] == (count,):
                return tensor[torch.arange(len(images)) % count]
            return tensor

        return replace(self.example.map(fit), labels=labels)

    def read(self, data: Any, what: str) -> Iterator[Batch]:
        """Small batches from a tensor, or from an iterable of batches or single images."""
        if isinstance(data, Tensor | np.ndarray | Mapping):
            data = [data]
        if not isinstance(data, Iterable | Dataset):
            raise InputError(
                f"{what} must be an image folder, a tensor or an iterable of batches, "
                f"not {type(data).__name__}"
            )
        if not isinstance(data, Iterable):
            data = map(data.__getitem__, range(len(data)))  # type: ignore[arg-type]
        for item in data:
            yield from self._read_item(item, what)

    def _read_item(self, item: Any, what: str) -> Iterator[Batch]:
        item = dict(item) if isinstance(item, Mapping) else item
        item = tree_map(as_plain_tensor, item)
        arity = len(self.example.args)
        if isinstance(item, dict):
            labels = next((item[key] for key in _LABEL_KEYS if key in item), None)
            names = self.example.kwargs or item
            inputs = {k: v for k, v in item.items() if k in names and k not in _LABEL_KEYS}
            batch = Batch((), inputs, labels=labels)
        elif isinstance(item, tuple | list) and item:
            count = arity if 1 < arity <= len(item) and self._fills_arguments(item) else 1
            labels = item[count] if len(item) > count else None
            if isinstance(item[0], dict):
                batch = Batch((), item[0], labels=labels)
            elif isinstance(item[0], tuple | list) and count == 1 and len(item[0]) == arity > 1:
                batch = Batch(tuple(item[0]), {}, labels=labels)
            else:
                batch = Batch(tuple(item[:count]), {}, labels=labels)
        else:
            batch = Batch((item,))
        if not batch.tensors:
            raise InputError(f"{what} must yield tensors, but gave {type(item).__name__}")
        values = [*batch.args, *batch.kwargs.values()]
        if len(values) > 1 or not isinstance(values[0], Tensor):
            if batch.args:
                batch = replace(batch, kwargs=self.example.kwargs)
            yield from replace(batch, sequences=self.example.sequences).split(self.batch_size)
            return
        images, labels = values[0], batch.labels
        rank = self.example.image.dim() if self._batched else 4
        if images.dim() == rank - 1:
            images, labels = images[None], None if labels is None else [labels]
        if images.dim() < min(rank, 3):
            raise InputError(f"{what} must hold images, but gave shape {tuple(images.shape)}")
        if len(images):
            whole = Batch((images,), sequences=self.example.sequences, labels=labels)
            for part in whole.split(self.batch_size):
                yield self.with_images(part.args[0], part.labels)

    def _fills_arguments(self, item: tuple[Any, ...] | list[Any]) -> bool:
        """Whether the item's second entry is the model's second argument, and not a label."""
        given, expected = item[1], self.example.args[1]
        if not isinstance(expected, Tensor):
            return type(given) is type(expected)
        return (
            isinstance(given, Tensor)
            and given.dim() == expected.dim()
            and given.is_floating_point() == expected.is_floating_point()
        )


def takes_pictures(example: Example) -> bool:
    return not example.sequences and example.image.dim() < 5


def as_plain_tensor(value: Any) -> Any:
    """Numeric arrays and tensor subclasses as ordinary tensors, and anything else as it is."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.tensor(value)
    if not isinstance(value, Tensor) or type(value) is Tensor:
        return value
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise InputError(
            f"a {type(value).__name__} defines its own operations; pass ordinary tensors as data"
        )
    return value.as_subclass(Tensor)
