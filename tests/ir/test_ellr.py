import copy
import dataclasses
import math
import pickle

import pytest
import torch

from convswap.ir.ellr import ELLR
from convswap.support.errors import InputError

WEIGHT = torch.tensor([[0, 2, 0, -3], [0, 0, 0, 0], [5, 6, 0, 7.0]]).view(3, 2, 1, 2)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def test_the_documented_layout():
    for sparse in (ELLR.from_dense(WEIGHT), ELLR.from_dense(WEIGHT.view(3, -1), WEIGHT.shape)):
        assert sparse.values.tolist() == [[2, -3, 0], [0, 0, 0], [5, 6, 7]]
        assert sparse.col_idx.tolist() == [[1, 3, 0], [0, 0, 0], [0, 1, 3]]
        assert sparse.row_nnz.tolist() == [2, 0, 3]
        assert sparse.col_idx.dtype == sparse.row_nnz.dtype == torch.int32
        assert sparse.orig_size == (3, 2, 1, 2)


@pytest.mark.parametrize("density", [0, 0.3, 1])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_round_trip(density, dtype):
    weight = (torch.randn(7, 5, 3, 2) * (torch.rand(7, 5, 3, 2) < density)).to(dtype)
    sparse = ELLR.from_dense(weight.contiguous(memory_format=torch.channels_last))
    for each in (sparse, copy.deepcopy(sparse), pickle.loads(pickle.dumps(sparse))):
        assert torch.equal(each.to_dense(), weight)
        assert each.to_dense().dtype == dtype


def test_nan_is_a_nonzero():
    weight = WEIGHT.clone()
    weight[1, 0, 0, 1] = math.nan
    torch.testing.assert_close(ELLR.from_dense(weight).to_dense(), weight, equal_nan=True)


def test_values_are_a_fresh_leaf_and_padding_gets_no_gradient():
    sparse = ELLR.from_dense(torch.nn.Parameter(WEIGHT))
    sparse.values.requires_grad_()
    sparse.to_dense().sum().backward()
    assert sparse.values.grad.tolist() == [[1, 1, 0], [0, 0, 0], [1, 1, 1]]


def test_to_keeps_the_indices_integer():
    moved = ELLR.from_dense(WEIGHT).to("meta", torch.float16)
    assert (moved.values.dtype, moved.col_idx.dtype) == (torch.float16, torch.int32)
    assert moved.row_nnz.is_meta
    assert "orig_size=(3, 2, 1, 2)" in repr(moved)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((WEIGHT.view(3, 4),), "needs orig_size"),
        ((WEIGHT.view(4, 3), WEIGHT.shape), "does not match"),
        ((WEIGHT.view(3, 4), (3, 4)), "four positive"),
        ((WEIGHT.view(3, 4), 4), "four positive"),
        ((WEIGHT[:0],), "four positive"),
        ((WEIGHT.long(),), "floating point"),
        ((WEIGHT.numpy(),), "ndarray"),
        ((WEIGHT.to_sparse(),), "dense tensor"),
    ],
)
def test_from_dense_names_what_is_wrong(arguments, cause):
    with pytest.raises(InputError, match=cause):
        ELLR.from_dense(*arguments)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"col_idx": int32([[1, 4, 0], [0, 0, 0], [0, 1, 3]])}, "between 0 and 3"),
        ({"col_idx": int32([[-1, 3, 0], [0, 0, 0], [0, 1, 3]])}, "between 0 and 3"),
        ({"col_idx": int32([[1, 1, 0], [0, 0, 0], [0, 1, 3]])}, "ascending"),
        ({"col_idx": int32([[1, 3], [0, 0], [0, 1]])}, "longest row"),
        ({"row_nnz": int32([2, 0, 4])}, "row length"),
        ({"row_nnz": int32([2, -1, 3])}, "row length"),
        ({"row_nnz": int32([2, 0])}, r"must be \[3\]"),
        ({"row_nnz": torch.tensor([2, 0, 3])}, "int32"),
        ({"row_nnz": [2, 0, 3]}, "list"),
        ({"row_nnz": int32([2, 0, 3]).to("meta")}, "is on meta"),
        ({"orig_size": (3, 2**31, 1, 1)}, "int32"),
    ],
)
def test_the_constructor_names_what_is_wrong(change, cause):
    with pytest.raises(InputError, match=cause):
        dataclasses.replace(ELLR.from_dense(WEIGHT), **change)


def test_indices_damaged_later_are_refused():
    sparse = ELLR.from_dense(WEIGHT)
    sparse.col_idx[0, 1] = 99
    with pytest.raises(InputError, match="between 0 and 3"):
        sparse.to_dense()
