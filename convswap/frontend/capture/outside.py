"""What a `forward` reads outside its module: globals, class attributes and the environment.

A trace holds their values as constants, so it is right only while they stay as they were.
"""

from __future__ import annotations

import contextlib
import copy
import dis
import functools
import gc
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import nn

from convswap.frontend.capture.state import containers, members, same_value
from convswap.frontend.capture.structure import LITERALS

# A path is a root, and the steps that lead on from it: an attribute's name, or (key,) for an item.
_Step = str | tuple[Any]
_Path = tuple[Any, tuple[_Step, ...]]

_LIBRARIES = {"torch", "convswap", "numpy", *sys.stdlib_module_names}
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__  # type: ignore[attr-defined]
_LARGEST_ARRAY = 2**16
_MISSING = object()


class OutsideState:
    """The values at the ends of some paths, and every step on the way, as they are now."""

    def __init__(self, paths: Sequence[_Path] = ()) -> None:
        self._paths = paths
        found: dict[tuple[int, _Step], tuple[Callable[[], Any], Any]] = {}
        self._ends = [_follow(path, found) for path in self._paths]
        self._reads = [read for read, _ in found.values()]
        self._values = [value for _, value in found.values()]
        self._containers = [each for each, _ in containers(self._ends)][1:]
        self._copies = list(map(copy.copy, self._containers))
        self._digests = list(map(_digest, self._ends))
        self._foreign = False  # whether the process that traced them had other values

    def changed(self) -> bool:
        try:
            now = list(map(operator.call, self._reads))
            same = all(map(operator.is_, now, self._values)) or all(map(_same, now, self._values))
            return self._foreign or not same or self._containers != self._copies
        except (LookupError, RuntimeError, ValueError):  # it is gone, or `==` met a new array
            return True

    def __deepcopy__(self, memo: dict[int, Any]) -> OutsideState:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Only what another process can find by name."""
        named = [
            (name, steps, digest)
            for (root, steps), digest in zip(self._paths, self._digests, strict=True)
            if (name := _name_of(root))
        ]
        return _unpickled, (named, self._foreign)


def _unpickled(named: list[tuple[Any, Any, str]], foreign: bool) -> OutsideState:
    paths, digests = [], []
    for (module, *attributes), steps, digest in named:
        if home := sys.modules.get(module):
            first = [(name,) for name in attributes[:1]]  # an item of the module's globals
            paths.append((vars(home), (*first, *attributes[1:], *steps)))
            digests.append(digest)
    state = OutsideState(paths)
    state._foreign = foreign or state._digests != digests
    return state


def _name_of(root: Any) -> tuple[str, ...]:
    if root is os.environ:
        return "os", "environ"
    if isinstance(root, type) and "<locals>" not in root.__qualname__:
        return root.__module__, *root.__qualname__.split(".")
    home = sys.modules.get(root.get("__name__", "")) if isinstance(root, dict) else None
    return (home.__name__,) if home and vars(home) is root else ()


def _digest(value: Any) -> str:
    held = [value, *(item for each, _ in containers(value) for item in members(each))]
    return repr([each for each in held if type(each) in LITERALS or isinstance(each, bytes)])


def _same(a: Any, b: Any) -> bool:
    return same_value(a, b) or (type(a) is type(b) and isinstance(a, bytes) and a == b)


def _follow(path: _Path, found: dict[tuple[int, _Step], tuple[Callable[[], Any], Any]]) -> Any:
    """Notes how to read each step again. Returns where it stopped, if that could still change."""
    value, steps = path
    for step in steps:
        if (read := _reader(value, step)) is None:
            break
        try:
            following = read()
        except Exception:  # a property that this call did not reach
            break
        if not _same(following, read()):  # such as a method, which is bound anew each time
            break
        if isinstance(following, ModuleType) and is_library(following.__name__):
            return None
        if isinstance(following, FunctionType) and following.__module__.startswith("convswap."):
            # It stands in for another library's only while tracing.
            return None
        found[id(value), step] = read, following
        value = following
    if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY:
        found[id(value), "tobytes"] = value.tobytes, value.tobytes()
        return value.tobytes()
    return None if value is path[0] or isinstance(value, nn.Module) else value


def _reader(value: Any, step: _Step) -> Callable[[], Any] | None:
    if isinstance(step, str):
        return functools.partial(getattr, value, step, _MISSING)
    if isinstance(value, dict) or value is os.environ:
        return functools.partial(value.get, step[0], _MISSING)
    return functools.partial(value.__getitem__, step[0]) if isinstance(value, list) else None


def is_library(module: str) -> bool:
    # transformers keeps registries there, which grow with every model that is made.
    return module.partition(".")[0] in _LIBRARIES or module.startswith("transformers.utils.")


@contextlib.contextmanager
def noting_reads(module: nn.Module) -> Iterator[list[_Path]]:
    """After the block, the list has the paths that the code which ran in it may have read."""
    paths: dict[tuple[int, tuple[_Step, ...]], Any] = {}
    called: dict[tuple[CodeType, type], dict[str, Any]] = {}

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event != "call":
            return
        if (code := frame.f_code) is _READS_ENVIRONMENT:
            paths[id(os.environ), ((frame.f_locals["key"],),)] = os.environ
        elif not is_library(frame.f_globals.get("__name__") or ""):
            owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
            called[code, type(owner)] = frame.f_globals

    found: list[_Path] = []
    profiler, collecting = sys.getprofile(), gc.isenabled()
    gc.disable()  # its callbacks and finalisers are not the model's code
    sys.setprofile(note)
    try:
        yield found
    finally:
        _restore_profiler(profiler)
        if collecting:
            gc.enable()
    cells = _cells(module)
    for (code, kind), names in called.items():
        for scope, name, steps in _chains(code):
            root: Any = None
            if scope == "global" and name in names:
                root, steps = names, ((name,), *steps)
            elif scope == "free" and (cell := cells.get((code, name))):
                root, steps = cell, ("cell_contents", *steps)
            elif scope == "attribute" and _defines(kind, name):
                root, steps = kind, (name, *steps)
            if root is not None:
                paths[id(root), steps] = root
    found += [(root, steps) for (_, steps), root in paths.items()]


def _restore_profiler(profiler: Any) -> None:
    """cProfile's is no function, and has to be asked to install itself."""
    sys.setprofile(profiler if callable(profiler) else None)
    if hasattr(profiler, "enable"):
        profiler.enable()


def _defines(kind: type, name: str) -> bool:
    return any(name in vars(each) and not is_library(each.__module__) for each in kind.__mro__)


def _cells(module: nn.Module) -> dict[tuple[CodeType, str], CellType]:
    """The enclosed variables of each `forward`, and of the functions that modules hold."""
    held = (
        value for each in module.modules() for value in (type(each).forward, *vars(each).values())
    )
    return {
        (function.__code__, name): cell
        for function in held
        if isinstance(function, FunctionType) and function.__closure__
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True)
    }


@functools.lru_cache(maxsize=1024)
def _chains(code: CodeType) -> list[tuple[str, str, tuple[_Step, ...]]]:
    """Each name that is loaded, with the attributes and constant items that are read from it."""
    scopes = {"LOAD_GLOBAL": "global", "LOAD_DEREF": "free"}
    scopes |= dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), "attribute")
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    chains = []
    for start, first in enumerate(instructions):
        if first.opname not in scopes:
            continue
        steps: list[_Step] = []
        following = iter(instructions[start + 1 :])
        for each in following:
            if scopes.get(each.opname) == "attribute":
                steps.append(each.argval)
            elif each.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _subscripts(next(following)):
                steps.append((each.argval,))
            else:
                break
        chains.append((scopes[first.opname], first.argval, tuple(steps)))
    return chains


def _subscripts(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
