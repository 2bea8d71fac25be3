"""Copies of a model that behave like the original, where `copy.deepcopy` alone would not."""

import copy
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from convswap.frontend.capture.state import BOOKKEEPING, derived_weight, members, named_tensors
from convswap.frontend.capture.structure import LITERALS
from convswap.support.errors import InputError
from convswap.support.torch_internals import hook_tables


def copy_model(
    model: nn.Module, *, share_parameters: bool = False, shared: Iterable[Any] = ()
) -> nn.Module:
    """An independent copy in `eval()` mode.

    Hooks still reach the caller's own objects, but where they or an attribute refer to the model,
    they now refer to the copy. What cannot be copied, such as a lock or an imported module, is
    shared.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    memo: dict[int, Any] = {id(each): each for each in shared}
    with torch.inference_mode(False):
        for _, tensor in named_tensors(model):
            if nn.parameter.is_lazy(tensor):
                raise InputError("the model has lazy layers without weights: call it once first")
            if share_parameters and isinstance(tensor, nn.Parameter):
                memo[id(tensor)] = tensor
            elif not tensor.is_leaf:  # a masked or normalised weight, which deepcopy refuses
                memo[id(tensor)] = tensor.detach().clone()
        hooks = {id(t): t for each in model.modules() for t in hook_tables(each) if t}
        # Every module has a dozen empty tables, which would take most of `deepcopy`'s time.
        tables = (vars(each).get(name) for each in model.modules() for name in BOOKKEEPING)
        empty = (table for table in tables if isinstance(table, dict | set) and not table)
        memo.update({id(table): type(table)() for table in (*hooks.values(), *empty)})
        try:
            try:
                copied = copy.deepcopy(model, attempt := dict(memo))
                memo = attempt
            except Exception:
                memo |= {id(each): each for each in _uncopyable(model, memo)}
                copied = copy.deepcopy(model, memo)
        except Exception as error:
            raise InputError(f"the model cannot be copied: {error}") from error
    for key, table in hooks.items():
        memo[key].update({handle: _redirect(hook, memo) for handle, hook in table.items()})
    for module in copied.modules():
        for name, value in vars(module).items():
            if isinstance(value, types.FunctionType):
                vars(module)[name] = _redirect(value, memo)
    copied.eval()
    return copied


def _uncopyable(model: nn.Module, copied: Iterable[int]) -> Iterator[Any]:
    """The innermost objects that refuse, found the way that `deepcopy` takes objects apart."""
    seen: dict[int, Any] = dict.fromkeys(copied)
    pending: list[Any] = [model]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(
            item, (*LITERALS, bytes, type, types.FunctionType, Tensor)
        ):
            continue
        seen[id(item)] = item  # kept alive, so that no other object takes its id
        if isinstance(item, dict | list | tuple | set | frozenset):
            pending += members(item)
            continue
        try:
            pending += item.__reduce_ex__(4)[1:3]
        except Exception:
            yield item


def _redirect(value: Any, memo: dict[int, Any], depth: int = 3) -> Any:
    """`value`, with whatever it holds of the original model swapped for the copy's."""
    if id(value) in memo:
        return memo[id(value)]
    if derived_weight(value):
        return copy.deepcopy(value, memo)
    if depth == 0:
        return value
    redirect = functools.partial(_redirect, memo=memo, depth=depth - 1)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, redirect(value.__self__))
    if isinstance(value, functools.partial):
        keywords = {name: redirect(item) for name, item in value.keywords.items()}
        return functools.partial(redirect(value.func), *map(redirect, value.args), **keywords)
    if not isinstance(value, types.FunctionType):
        return value
    cells = tuple(_redirect_cell(cell, redirect) for cell in value.__closure__ or ())
    defaults = tuple(map(redirect, value.__defaults__ or ()))
    old = (*(value.__closure__ or ()), *(value.__defaults__ or ()))
    if all(a is b for a, b in zip((*cells, *defaults), old, strict=True)):
        return value
    function = types.FunctionType(
        value.__code__, value.__globals__, value.__name__, defaults, cells
    )
    function.__kwdefaults__ = value.__kwdefaults__
    vars(function).update(vars(value))
    return function


def _redirect_cell(cell: types.CellType, redirect: Any) -> types.CellType:
    try:
        contents = cell.cell_contents
    except ValueError:  # not assigned yet
        return cell
    redirected = redirect(contents)
    return cell if redirected is contents else types.CellType(redirected)
