"""ELLR (ELLPACK-R), the public format of a sparse convolution weight."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convswap.support.errors import InputError

_MAX_COLUMNS = torch.iinfo(torch.int32).max


@dataclass(frozen=True, eq=False, repr=False)
class ELLR:
    """The nonzeros of a `[c_out, c_in / groups, R, S]` weight, one row per output channel.

    `values` and `col_idx` are `[c_out, longest row]`. Row `o` holds `row_nnz[o]` entries and then
    zeros. Columns are ascending int32 `(c*R + r)*S + s`. `orig_size` is the dense shape.
    """

    values: Tensor
    col_idx: Tensor
    row_nnz: Tensor
    orig_size: torch.Size

    def __post_init__(self) -> None:
        object.__setattr__(self, "orig_size", _weight_size(self.orig_size))
        check_layout(self.values, self.col_idx, self.row_nnz, self.orig_size)
        if not (self.values.is_meta or torch.compiler.is_compiling()):
            check_indices(self.col_idx, self.row_nnz, self.orig_size)

    @classmethod
    def from_dense(cls, weight: Tensor, orig_size: Sequence[int] | None = None) -> ELLR:
        """Compress a 4-D weight, or its `[c_out, -1]` view together with the 4-D shape.

        The result shares neither memory nor autograd history with `weight`.
        """
        if not isinstance(weight, Tensor) or weight.layout != torch.strided or weight.is_meta:
            raise InputError(f"from_dense takes a dense tensor with data, got {_describe(weight)}")
        if orig_size is None and weight.dim() != 4:
            raise InputError(
                f"a weight of shape {tuple(weight.shape)} needs orig_size=(c_out, c_in, R, S)"
            )
        size = _weight_size(weight.shape if orig_size is None else orig_size)
        flat_shape = (size[0], math.prod(size[1:]))
        if weight.shape not in (size, flat_shape):
            raise InputError(
                f"a weight of shape {tuple(weight.shape)} does not match orig_size {tuple(size)}"
            )
        if not weight.is_floating_point():
            raise InputError(f"a weight must be floating point, got {weight.dtype}")
        flat = weight.detach().reshape(flat_shape)
        kept = flat != 0
        row_nnz = kept.sum(1, dtype=torch.int32)
        stored = stored_slots(row_nnz, int(row_nnz.max()))
        columns = kept.nonzero()[:, 1].to(torch.int32)
        values = flat.new_zeros(stored.shape).masked_scatter_(stored, flat[kept])
        col_idx = columns.new_zeros(stored.shape).masked_scatter_(stored, columns)
        return cls(values, col_idx, row_nnz, size)

    def to_dense(self) -> Tensor:
        """The 4-D weight. Differentiable in `values`."""
        check_layout(self.values, self.col_idx, self.row_nnz, self.orig_size)
        check_indices(self.col_idx, self.row_nnz, self.orig_size)
        return scatter_rows(self.values, self.col_idx, self.row_nnz, self.orig_size)

    def to(self, *args: Any, **kwargs: Any) -> ELLR:
        """Move to a device or convert the values, with the arguments of `Tensor.to`."""
        values = self.values.to(*args, **kwargs)
        col_idx, row_nnz = self.col_idx.to(values.device), self.row_nnz.to(values.device)
        return ELLR(values, col_idx, row_nnz, self.orig_size)

    def __repr__(self) -> str:
        return (
            f"ELLR(orig_size={tuple(self.orig_size)}, longest_row={self.values.shape[1]}, "
            f"dtype={self.values.dtype}, device='{self.values.device}')"
        )


def stored_slots(row_nnz: Tensor, longest_row: int) -> Tensor:
    """`[c_out, longest_row]`: true for entries, false for padding."""
    return torch.arange(longest_row, device=row_nnz.device) < row_nnz[:, None]


def scatter_rows(values: Tensor, col_idx: Tensor, row_nnz: Tensor, size: Sequence[int]) -> Tensor:
    """The dense weight of checked ELLR arrays. Whatever the padding holds is ignored."""
    stored = stored_slots(row_nnz, values.shape[1])
    flat = values.new_zeros((size[0], math.prod(size[1:])))
    return flat.scatter_add(1, col_idx.where(stored, 0).long(), values.where(stored, 0)).view(*size)


def check_layout(values: Tensor, col_idx: Tensor, row_nnz: Tensor, size: Sequence[int]) -> None:
    """Check types, shapes and devices, without reading any data."""
    for name, part in (("values", values), ("col_idx", col_idx), ("row_nnz", row_nnz)):
        if not isinstance(part, Tensor) or part.layout != torch.strided:
            raise InputError(f"ELLR {name} must be a dense tensor, got {_describe(part)}")
        if part.device != values.device:
            raise InputError(f"ELLR {name} is on {part.device} but values on {values.device}")
    if not values.is_floating_point():
        raise InputError(f"ELLR values must be floating point, got {values.dtype}")
    if not col_idx.dtype == row_nnz.dtype == torch.int32:
        raise InputError(
            f"ELLR col_idx and row_nnz must be int32, got {col_idx.dtype} and {row_nnz.dtype}"
        )
    if values.dim() != 2 or values.shape[0] != size[0] or col_idx.shape != values.shape:
        raise InputError(
            f"ELLR values and col_idx must both be [{size[0]}, longest row], "
            f"got {list(values.shape)} and {list(col_idx.shape)}"
        )
    if row_nnz.shape != (size[0],):
        raise InputError(f"ELLR row_nnz must be [{size[0]}], got {list(row_nnz.shape)}")


def check_indices(col_idx: Tensor, row_nnz: Tensor, size: Sequence[int]) -> None:
    """Check that every row fits, and that its columns ascend and lie inside the weight."""
    longest_row, columns = col_idx.shape[1], math.prod(size[1:])
    if ((row_nnz < 0) | (row_nnz > longest_row)).any():
        raise InputError(f"ELLR row_nnz must be between 0 and the row length, {longest_row}")
    stored = stored_slots(row_nnz, longest_row)
    if (stored & ((col_idx < 0) | (col_idx >= columns))).any():
        raise InputError(f"ELLR col_idx must be between 0 and {columns - 1}")
    if (stored[:, 1:] & (col_idx[:, 1:] <= col_idx[:, :-1])).any():
        raise InputError("ELLR col_idx must be strictly ascending within each row")


def _weight_size(size: Sequence[int]) -> torch.Size:
    try:
        extents = [operator.index(extent) for extent in size]
    except TypeError:
        extents = []
    if len(extents) != 4 or min(extents) < 1:
        raise InputError(f"orig_size must be four positive integers (c_out, c_in, R, S): {size}")
    if math.prod(extents[1:]) > _MAX_COLUMNS:
        raise InputError(f"orig_size {tuple(extents)} has more columns than int32 can index")
    return torch.Size(extents)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.layout} tensor on {value.device}"
    return type(value).__name__
