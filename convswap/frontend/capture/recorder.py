"""Records the torch operations of one call, while it runs on real tensors.

With real tensors `isinstance`, `is None` and output classes behave as they always do, which they do
not with fx's proxies. Whatever would make the record wrong for another input is refused.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from types import CodeType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from convswap.frontend.capture.caches import STALE
from convswap.frontend.capture.operations import CONVOLUTIONS, VIEW_ATTRIBUTES, name_of
from convswap.frontend.capture.outside import is_library
from convswap.frontend.capture.state import named_tensors
from convswap.frontend.capture.structure import LITERALS, PLAIN_TENSORS, Parts, flatten
from convswap.frontend.capture.symbols import Symbol, symbol
from convswap.frontend.capture.trace import (
    SIZE_READS,
    Ref,
    TracedNode,
    TracedTensor,
    map_argument,
    needed_nodes,
    short_name,
    sources_of,
)
from convswap.support.torch_internals import set_grad_enabled, storage_id, write_count

DEPENDS_ON_SIZE = "its Python code depends on the input's size"
FOREIGN_TENSOR = "it uses a tensor that is neither an argument nor its own"

# Reads of a tensor's type, which the trace's signature guards.
_RANK_READS = {"dim", "ndim", "ndimension"}
_TYPE_READS = {
    *("dtype", "is_floating_point", "is_complex", "element_size", *_RANK_READS),
    *("device", "get_device", "is_cuda", "is_cpu", "is_mps", "is_xpu"),
    *("requires_grad", "layout", "is_sparse", "is_nested", "is_quantized"),
}
# If these return their argument on the example, they do so on every call that the signature admits.
_SOMETIMES_NOTHING = {
    *("to", "type", "type_as", "float", "half", "double", "bfloat16", "cpu", "cuda"),
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"),
}
# Whether these copy depends on strides and sizes, so the example does not settle it.
_MAYBE_VIEWS = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"}
_PURE_LIBRARIES = ("torch.ops.aten.", "torch.ops.torchvision.")
# Only the type of the tensor that these are called on reaches their result.
_FACTORIES = {"new_zeros": "zeros", "new_ones": "ones", "new_full": "full"}
# The sizes of their results depend on values.
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}
_VALUE_READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist"}
_MOST_VALUES_READ = 1024
_LAYERS = (*CONVOLUTIONS, "linear", "multi_head_attention_forward")


def place_in(home: str, code: CodeType, line: int) -> str:
    """The path starts at the package, since a report may be passed on."""
    path = PurePath(code.co_filename)
    depth = home.count(".") + 1 + (path.stem == "__init__")
    return f"{'/'.join(path.parts[-depth:])}:{line}"


def _calling_place() -> str:
    """The innermost line of the model's own code."""
    for frame, line in traceback.walk_stack(None):
        home = frame.f_globals.get("__name__") or ""
        if home == "convswap.frontend.capture.tracer":
            break
        if not is_library(home):
            return place_in(home, frame.f_code, line)
    return ""


class Untraceable(BaseException):
    """Not an `Exception`, so that the model's own handlers let it through."""


def calling_module(names: Mapping[int, str]) -> str:
    """The name of the innermost module whose method is running; `names` is by `id`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in names:
            return names[id(frame.f_locals["self"])]
    return ""


class Recorder(TorchFunctionMode):
    """Follows tensors by identity, so that after `x.relu_()` the name `x` means the new node."""

    def __init__(
        self,
        module: nn.Module,
        names: Mapping[int, str],
        cached: Sequence[Tensor] = (),
        pins: bool = False,
    ) -> None:
        """The `cached` tensors count as outdated: their sizes match nothing, and none is read.

        With `pins`, Python may look at any size, which a guard then holds to its present value.
        """
        super().__init__()
        self._pins = pins
        self.names = names
        self.nodes: list[TracedNode] = []
        self.refusal: tuple[str, str, str] | None = None  # a module, a reason, a file and line
        self.live = WeakIdKeyDictionary()  # tensor -> Ref
        self._held = {id(tensor): (path, tensor) for path, tensor in named_tensors(module)}
        self._cached = {id(tensor): tensor for tensor in cached}
        self._attributes: dict[str, Ref] = {}
        self._varying: set[Ref] = set()
        self._data: set[Ref] = set()  # varying with the inputs' values, not just their sizes
        self._squeezes: list[Ref] = []
        self._printed: dict[Ref, str] = {}  # guards on sizes that became text, and where they did
        self._written: set[int] = set()
        self._channel_counts = {  # by rank
            (t.dim(), size) for _, t in self._held.values() if t.dim() > 2 for size in t.shape[:2]
        }

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or (calling_module(self.names), reason, _calling_place())
        raise Untraceable

    def add(self, node: TracedNode) -> Ref:
        ref = Ref(len(self.nodes))
        sources = sources_of(node)
        if node.op == "placeholder" or not self._varying.isdisjoint(sources):
            self._varying.add(ref)
        if node.op == "placeholder" or not (
            node.target in SIZE_READS or self._data.isdisjoint(sources)
        ):
            self._data.add(ref)
        self.nodes.append(node)
        return ref

    def call(self, target: str, *args: Any) -> Ref:
        """Add a node that gives no tensor. A target without a dot is a tensor's method."""
        op = "call_function" if "." in target else "call_method"
        return self.add(TracedNode(op, target, args))

    def placeholder(self, tensor: Tensor) -> Tensor:
        with _counting_writes():
            tensor = tensor.detach().clone()
        return self._track(tensor, TracedNode("placeholder", f"input_{len(self.nodes)}"))

    def pin(self, size: Symbol, for_text: bool = False) -> Any:
        """The value of a size that Python code looks at, under a guard."""
        if not (size.steady or self._pins):
            self.refuse(DEPENDS_ON_SIZE)
        guard = self.call("convswap.expect", size.ref, size.value)
        if for_text:
            self._printed[guard] = _calling_place()
        return size.value

    def argument(self, argument: Any) -> Any:
        return map_argument(self._leaf, argument)

    def finish(self, leaves: list[Any]) -> tuple[TracedNode, ...]:
        self.add(TracedNode("output", "output", (self.argument(tuple(leaves)),)))
        return needed_nodes(self.nodes)

    def follows_from_sizes(self, tensor: Tensor) -> bool:
        """Whether this call made it, from nothing but sizes and the module's own tensors."""
        if tensor not in self.live:
            return False
        ref, version = self.live[tensor]
        return ref not in self._data and version == write_count(tensor)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is set_grad_enabled:
            return function(*args, **(kwargs or {}))
        with _counting_writes():
            return self._record(function, args, kwargs or {})

    def _record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        target = name_of(function)
        name = short_name(target.removesuffix(".__get__"))
        if name == "_assert":
            self._forget_message()
            if type(args[0]) is bool:
                return function(*args, **kwargs)
        if name in _TYPE_READS:
            if name in _RANK_READS:
                self._guard_ranks()
            return function(*args, **kwargs)
        if name in ("shape", "size", "numel", "nelement", "__len__"):
            return self._measure(name, *args, **kwargs)
        if name in _VALUE_READS and self._is_fixed(args[0]):
            values = self.call("tolist", self._leaf(args[0]))
            self.call("convswap.expect", values, args[0].tolist())
            return function(*args, **kwargs)
        node = self._node(target, name, args, kwargs)
        if self._pins and _sized_by_values(name, args) and self._data & {*sources_of(node)}:
            self.refuse(f"the size of its {name.strip('_')} depends on the input's values")
        tensors: list[Tensor] = []
        args, kwargs = map_argument(lambda leaf: _unwrap(leaf, tensors), (args, kwargs))
        versions = [write_count(tensor) for tensor in tensors]
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self.refuse(f"{name} raised {type(error).__name__}")
        if name in ("squeeze", "squeeze_"):
            self._squeezes.append(Ref(len(self.nodes)))
        if any(write_count(t) != version for t, version in zip(tensors, versions, strict=True)):
            return self._write(node, args[0], args[0] if name == "__setitem__" else result)
        if name in _SOMETIMES_NOTHING and result is args[0]:
            return result
        if name == "_assert":
            self.add(node)
            return None
        if not isinstance(result, Tensor | tuple | list) or name in ("tolist", "stride"):
            self.refuse(f"its Python code depends on a tensor's {name.strip('_')}()")
        return self._bind(result, node, tensors)

    def _forget_message(self) -> None:
        """Sizes that an assertion's own line prints decide nothing, so they need no guard."""
        place = _calling_place() if self._printed else ""
        for guard in (each for each, own in self._printed.items() if own == place != ""):
            self.nodes[guard.index] = TracedNode("call_function", "operator.pos", (0,))
        self._printed.clear()

    def _is_fixed(self, tensor: Tensor) -> bool:
        """Whether Python may read its values, which a guard then holds."""
        ref = self._leaf(tensor)
        if ref in self._data or tensor.numel() > _MOST_VALUES_READ or tensor.isnan().any():
            return False
        if ref in self._varying and not self._pins:
            self.refuse(DEPENDS_ON_SIZE)
        return True

    def _node(self, target: str, name: str, args: Any, kwargs: Any) -> TracedNode:
        if torch.is_grad_enabled() or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            self.refuse("it turns on gradients or autocast")
        if name == "batch_norm" and kwargs.get("training") and args[1] is not None:
            self.refuse("it updates BatchNorm statistics")
        if typed := _with_explicit_type(name, args, kwargs):
            op, target, args, kwargs = typed
            return TracedNode(op, target, *self.argument((args, kwargs)))
        args, kwargs = self.argument((args, kwargs))
        if name == "__setitem__":
            return TracedNode("call_function", "convswap.assign", args)
        if name == "__getitem__":
            return TracedNode("call_function", "operator.getitem", args)
        if target.endswith(".__get__") and name == "data":
            return TracedNode("call_method", "detach", args)
        if target.endswith(".__get__") and name in VIEW_ATTRIBUTES:
            return TracedNode("call_function", "convswap.view_attribute", (*args, name))
        if target == f"torch.Tensor.{name}":
            return TracedNode("call_method", name, args, kwargs)
        foreign = target.startswith("torch.ops.") and not target.startswith(_PURE_LIBRARIES)
        if foreign or name.startswith("__") or not target.startswith(("torch.", "convswap.")):
            self.refuse(f"it calls {target}")
        scope = calling_module(self.names) if name in _LAYERS else ""
        return TracedNode("call_function", target, args, kwargs, scope=scope)

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Symbol):
            return leaf.ref
        if isinstance(leaf, np.generic):
            return leaf.item()
        if type(leaf) in LITERALS:
            return leaf
        if type(leaf) not in PLAIN_TENSORS:
            self.refuse(f"it passes a {type(leaf).__name__} to torch")
        if leaf in self.live:
            ref, version = self.live[leaf]
            if write_count(leaf) != version and storage_id(leaf) not in self._written:
                self.refuse("code that tracing cannot see changes a tensor")
            return ref
        if id(leaf) not in self._held or id(leaf) in self._cached:
            self.refuse(FOREIGN_TENSOR)
        path = self._held[id(leaf)][0]
        if path not in self._attributes:
            node = TracedNode("get_attr", path, tensor=TracedTensor.of(leaf))
            self._attributes[path] = self.add(node)
        return self._attributes[path]

    def _guard_ranks(self) -> None:
        """Python has read a rank. Only `squeeze` lets ranks depend on sizes."""
        while self._squeezes:
            ref = self._squeezes.pop()
            node = self.nodes[ref.index]
            if ref in self._varying and node.tensor is not None:
                if len(node.args) + len(node.kwargs) == 1:
                    self.refuse("after squeeze(), its Python code depends on the input's size")
                self.call("convswap.expect", self.call("dim", ref), len(node.tensor.shape))

    def _measure(self, name: str, tensor: Tensor, dim: Any = None) -> Any:
        if id(tensor) in self._cached:
            return (STALE,) * tensor.dim() if name in ("shape", "size") and dim is None else STALE
        ref = self._leaf(tensor)
        if name in ("numel", "nelement"):
            if ref not in self._varying:
                return tensor.numel()
            return symbol(self, self.call("numel", ref), tensor.numel())
        self._guard_ranks()
        sizes: Any = tensor.shape
        if ref in self._varying:
            sizes = torch.Size(self._size(ref, tensor, axis) for axis in range(tensor.dim()))
        if name == "__len__":
            return int(sizes[0])
        return sizes if dim is None else sizes[dim]

    def _size(self, ref: Ref, tensor: Tensor, axis: int) -> Any:
        size = tensor.shape[axis]
        steady = axis == 1 and (tensor.dim(), size) in self._channel_counts
        return symbol(self, self.call("size", ref, axis), size, steady)

    def _write(self, node: TracedNode, target: Any, result: Any) -> Any:
        if result is not target or "out" in node.kwargs:
            self.refuse(f"{short_name(node.target)} writes into one of its arguments")
        if id(target) in self._held:
            self.refuse("it changes its own parameters or buffers")
        self._written.add(storage_id(target))
        self._track(target, node, writes=True)
        return None if node.target == "convswap.assign" else target

    def _bind(
        self, result: Any, node: TracedNode, tensors: list[Tensor], part: bool = False
    ) -> Any:
        """Record `node` as the source of every tensor in `result`."""
        if result is None:
            return None
        if isinstance(result, tuple | list):
            whole = self.call("convswap.expect_length", self.add(node), len(result))
            items = []
            for index, item in enumerate(result):
                taken = TracedNode("call_function", "operator.getitem", (whole, index))
                items.append(self._bind(item, taken, [], part=True))
            return self._parts(whole, items) if type(result) is tuple else type(result)(items)
        if type(result) not in PLAIN_TENSORS or result.layout != torch.strided:
            self.refuse(f"{short_name(node.target)} returns something other than plain tensors")
        if result in self.live or id(result) in self._held:
            result = result.detach()  # at other sizes it may not be the same tensor
        maybe = short_name(node.target) in _MAYBE_VIEWS and result.dtype == tensors[0].dtype
        shares = part or maybe or storage_id(result) in map(storage_id, tensors)
        return self._track(result, node, shares=shares)

    def _parts(self, guard: Ref, items: list[Any]) -> Parts:
        """The guard asks for no more than the parts that Python takes, until that counts them."""
        exact, parts = self.nodes[guard.index], Parts(items)
        source, count = exact.args
        self.nodes[guard.index] = replace(exact, args=(source, 1, False))

        def used(leading: int | None) -> None:
            _, needed, *at_least = self.nodes[guard.index].args
            if leading is None or leading > count:
                self.nodes[guard.index] = exact
            elif at_least:
                self.nodes[guard.index] = replace(exact, args=(source, max(leading, needed), False))

        parts.used = used
        return parts

    def _track(self, tensor: Tensor, node: TracedNode, **flags: bool) -> Tensor:
        ref = self.add(replace(node, tensor=TracedTensor.of(tensor, **flags)))
        self.live[tensor] = ref, write_count(tensor)
        return tensor


@contextlib.contextmanager
def _counting_writes() -> Iterator[None]:
    """Tensors made in inference mode keep no count of writes, so the record is made outside it."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        yield


def _sized_by_values(name: str, args: Any) -> bool:
    masks = any(each.dtype == torch.bool for each in flatten(args[1:])[0])
    by_form = {"__getitem__": masks, "where": len(args) == 1}
    return by_form.get(name, name in _SIZED_BY_VALUES)


def _with_explicit_type(name: str, args: Any, kwargs: Any) -> tuple[str, str, Any, Any] | None:
    """A call that takes only its type from a tensor, rewritten so that it does not depend on it."""
    if name in _FACTORIES:
        given = {key: value for key, value in kwargs.items() if value is not None}
        typed = {"dtype": args[0].dtype, "device": args[0].device} | given
        return "call_function", f"torch.{_FACTORIES[name]}", args[1:], typed
    if name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], Tensor):
        return "call_method", "to", (args[0], args[1].device, args[1].dtype), kwargs
    return None


def _unwrap(leaf: Any, tensors: list[Tensor]) -> Any:
    if isinstance(leaf, Tensor):
        tensors.append(leaf)
    return leaf.value if isinstance(leaf, Symbol) else leaf
