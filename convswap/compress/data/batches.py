"""Model inputs in the forms that users pass them, as one form."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map as tree_map
from torch.utils.data import Dataset

from convswap.compress.weights import CONVS
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.structure import flatten, map_tensors
from convswap.support.errors import InputError, some_of

BATCH_SIZE = 4  # small enough for a layer's activations to stay in the CPU's cache
_LABEL_KEYS = ("labels", "label", "targets", "target")


@dataclass(frozen=True)
class Batch(Example):
    """The arguments of one call of the model, and the labels that came with them."""

    labels: Any = None

    def __len__(self) -> int:
        return self.batch

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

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
        if isinstance(self.labels, Tensor) and self.labels.shape[:1] != (count,) and count > 1:
            raise InputError(f"a batch of {count} inputs came with {len(self.labels)} labels")
        if count <= size or not self.rows_are_images:
            yield self
            return
        for start in range(0, count, size):
            yield self.rows(slice(start, start + size))

    @property
    def rows_are_images(self) -> bool:
        return self.batched and all(tensor.shape[:1] == (len(self),) for tensor in self.tensors)

    def rows(self, chosen: slice | list[int]) -> Batch:
        labels: Any = self.labels[chosen] if isinstance(self.labels, Tensor) else None
        if isinstance(self.labels, list | tuple):
            labels = [self.labels[row] for row in torch.arange(len(self))[chosen].tolist()]
        return replace(self.map(itemgetter(chosen)), labels=labels)

    def fingerprints(self) -> list[bytes]:
        """For each input, equal for inputs with the same content."""
        images = self.image if self.batched else self.image[None]
        rows = images.detach().to("cpu", torch.float32).contiguous().numpy()
        return [hashlib.blake2b(row.data, digest_size=16).digest() for row in rows]


class Signature:
    """How the model is called, as its example shows."""

    def __init__(self, example: Batch, model: nn.Module) -> None:
        self.example = example
        self._batched = example.batched
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"argument {n + 1}" for n in range(len(names), len(example.args))]
        self._arguments = dict(zip(names, example.args, strict=False)) | example.kwargs
        # Those that vary as images do, yet were missing from some data and so are the example's.
        self.borrowed: dict[str, None] = {}
        # Other arguments may have the example's batch size, and so may the model's own code.
        self.any_batch = self._batched and self._accepts(model)
        self.batch_size = BATCH_SIZE if self.any_batch else len(example) if self._batched else 1

    def _accepts(self, model: nn.Module) -> bool:
        blank = self.example.image.new_zeros(BATCH_SIZE, *self.example.image.shape[1:])
        with contextlib.suppress(InputError), torch.no_grad():
            self.with_images(blank).matching(model).call(model)
            return True
        return False

    def with_images(self, images: Tensor, labels: Any = None) -> Batch:
        """The example's arguments, with these images in place of its own."""
        own, others = self.example.image, self._filled({}, len(images))
        pairs = zip(self.example.tensors, others.tensors, strict=True)
        tensors = ((images if self._batched else images[0]) if a is own else b for a, b in pairs)
        return replace(others.map(lambda _: next(tensors)), labels=labels)

    def _filled(self, given: Mapping[str, Any], images: int) -> Batch:
        """The example with these arguments, and its others repeated for as many images."""
        count = len(self.example)

        def fit(tensor: Tensor) -> Tensor:
            batched = self._batched and tensor.shape[:1] == (count,)
            return tensor[torch.arange(images) % count] if batched else tensor

        arguments = self._arguments.items()
        values = {n: given[n] if n in given else map_tensors(fit, v) for n, v in arguments}
        args = tuple(values.pop(name) for name in list(values)[: len(self.example.args)])
        return replace(self.example, args=args, kwargs=values)

    def note_borrowed(self, given: Container[str] = ()) -> None:
        """For data that has only the `given` arguments, or else only the image."""
        for name, value in self._arguments.items():
            others = (t for t in flatten(value)[0] if given or t is not self.example.image)
            if name not in given and any(t.is_floating_point() and t.dim() > 1 for t in others):
                self.borrowed[name] = None

    def read(self, data: Any, what: str) -> Iterator[Batch]:
        """Small batches from a tensor, or from an iterable of batches or single images."""
        if isinstance(data, Tensor | np.ndarray | Mapping) or self.is_one_batch(data):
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

    def is_one_batch(self, data: Any) -> bool:
        """Whether it is a tuple of arguments, as an example is, or of inputs and their labels."""
        if type(data) is not tuple or len(data) < 2:
            return False
        first, second = map(as_plain_tensor, data[:2])
        if not isinstance(first, Tensor):
            return False
        labelled = len(data) == 2 and isinstance(second, Tensor) and second.dim() < first.dim() - 1
        few = len(data) <= len(self._arguments) + 1
        return labelled or (few and self._fills_arguments((first, second)))

    def _read_item(self, item: Any, what: str) -> Iterator[Batch]:
        item = tree_map(as_plain_tensor, dict(item) if isinstance(item, Mapping) else item)
        values, labels = self._arguments_in(item, what)
        batch = Batch((), values, sequences=self.example.sequences, labels=labels)
        if not batch.tensors:
            raise InputError(f"{what} must yield tensors, but gave {type(item).__name__}")
        images = next(iter(values.values()))
        if len(values) > 1 or not isinstance(images, Tensor):
            self.note_borrowed(values)
            if self._batched and batch.image.dim() == self.example.image.dim() - 1:
                batch = replace(batch.map(itemgetter(None)), labels=_listed(labels))
            whole = replace(self._filled(batch.kwargs, len(batch)), labels=batch.labels)
            yield from whole.split(self.batch_size)
            return
        self.note_borrowed()
        rank = self.example.image.dim() if self._batched else 4
        if images.dim() == rank - 1:
            images, labels = images[None], _listed(labels)
        if images.dim() < min(rank, 3):
            raise InputError(f"{what} must hold images, but gave shape {tuple(images.shape)}")
        if len(images):
            whole = Batch((images,), sequences=self.example.sequences, labels=labels)
            for part in whole.split(self.batch_size):
                yield self.with_images(part.args[0], part.labels)

    def _arguments_in(self, item: Any, what: str) -> tuple[dict[str, Any], Any]:
        """The model's arguments by name, and the labels. Anything else in the item is dropped."""
        names = list(self._arguments)
        if isinstance(item, dict):
            labels = next((item[key] for key in _LABEL_KEYS if key in item), None)
            inputs = {key: value for key, value in item.items() if key not in _LABEL_KEYS}
            if named := {key: value for key, value in inputs.items() if key in names}:
                return named, labels
            tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
            images = [t for t in tensors if t.dim() >= self.example.image.dim() - 1]
            if len(images) > 1:
                raise InputError(
                    f"{what} has the keys {some_of(list(map(str, item)))}, and none is one of the "
                    f"model's arguments: {some_of(names)}"
                )
            return dict(zip(names, images, strict=False)), labels
        if not isinstance(item, tuple | list) or not item:
            return {names[0]: item}, None
        positional, count = len(self.example.args), 1
        if self._fills_arguments(item):
            count = min(positional if positional > 1 else len(names), len(item))
        first, labels = item[0], item[count] if len(item) > count else None
        if isinstance(first, dict):
            return self._arguments_in(first, what)[0], labels
        if isinstance(first, tuple | list) and count == 1 and len(first) == positional > 1:
            return dict(zip(names, first, strict=False)), labels
        return dict(zip(names, item[:count], strict=False)), labels

    def _fills_arguments(self, item: tuple[Any, ...] | list[Any]) -> bool:
        """Whether the item's second entry is the model's second argument, and not a label."""
        if min(len(item), len(self._arguments)) < 2:
            return False
        given, expected = item[1], list(self._arguments.values())[1]
        if not isinstance(expected, Tensor):
            return len(self.example.args) > 1 and type(given) is type(expected)
        # A dataset's items have no batch axis.
        missing = self._batched and getattr(item[0], "ndim", 0) == self.example.image.dim() - 1
        return (
            isinstance(given, Tensor)
            and given.dim() == expected.dim() - missing
            and given.is_floating_point() == expected.is_floating_point()
        )


def _listed(label: Any) -> Any:
    return None if label is None else [label]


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
