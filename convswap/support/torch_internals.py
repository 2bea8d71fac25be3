"""Everything private to torch that convswap relies on, so that a new release breaks one module.

Plain aliases stand where a call is on the path of every forward pass.
"""

import io
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.nn.utils.prune import BasePruningMethod
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

# Tensors

# How often a tensor's memory has been written in place. Inference tensors keep no count.
write_count: Callable[[Tensor], int] = operator.attrgetter("_version")


def storage_id(tensor: Tensor) -> int:
    """Equal for views of one tensor, even where they are empty and so have no address."""
    return tensor.untyped_storage()._cdata


is_view: Callable[[Tensor], bool] = Tensor._is_view


def is_static_input(tensor: Tensor) -> bool:
    """Whether Dynamo has marked this argument of its graph as a module's own tensor."""
    return hasattr(tensor, "_dynamo_static_input_type")


def cpu_has_bfloat16() -> bool:
    """Whether oneDNN multiplies bfloat16 natively. Emulated, it is slower than float32."""
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return bool(torch.backends.mkldnn.enabled and native())


# Modes

set_grad_enabled = torch._C._set_grad_enabled  # without the cost of a context manager
any_autocast_enabled = torch._C._is_any_autocast_enabled
autocast_disabled = torch._C._DisableAutocast


def operations_are_intercepted() -> bool:
    """Whether something must see, or would change, each operation that a model calls."""
    return (
        torch.compiler.is_compiling()
        or any_autocast_enabled()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
    )


# Modules. Each table is the module's own, not a copy.

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
TRANSIENT_BUFFERS = "_non_persistent_buffers_set"
COMPILED_CALL = "_compiled_call_impl"  # where `module.compile()` puts its result
GLOBAL_HOOKS = (
    *(_module._global_forward_hooks, _module._global_forward_pre_hooks),
    *(_module._global_backward_hooks, _module._global_backward_pre_hooks),
)

parameter_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
transient_buffers: Callable[[nn.Module], set[str]] = operator.attrgetter(TRANSIENT_BUFFERS)
forward_hooks: Callable[[nn.Module], dict[int, Any]] = operator.attrgetter("_forward_hooks")
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = operator.attrgetter("_forward_pre_hooks")


def backward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._backward_hooks, module._backward_pre_hooks


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return tuple(getattr(module, name) for name in HOOK_TABLES)


def clear_state_dict_hooks(module: nn.Module) -> None:
    module._load_state_dict_pre_hooks.clear()
    module._state_dict_hooks.clear()


def masked_name(hook: BasePruningMethod) -> str:
    """The attribute that a hook of `torch.nn.utils.prune` masks."""
    return hook._tensor_name


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
    """What `to`, `half` and their like call."""
    module._apply(convert, recurse)


def load_own_tensors(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """What `load_state_dict` calls on each module, children apart."""
    module._load_from_state_dict(*args, **kwargs)


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped, if this is such a wrapper."""
    original = getattr(module, "_orig_mod", None)
    return original if isinstance(original, nn.Module) else None


# Operators and libraries


def is_registered_operator(function: object) -> bool:
    """Whether it is one of `torch.ops`."""
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def inductor_config() -> Any:
    from torch._inductor import config  # takes seconds to import

    return config


# `F.conv2d`, then `transposed`, `output_padding`, `groups`, and cuDNN's four global flags as
# arguments: benchmark, deterministic, enabled, allow_tf32.
convolution_with_flags = torch._convolution


def onednn_pack_integers(weight: Tensor, scales: Tensor, *geometry: Any) -> Tensor:
    """`geometry` is the stride, padding, dilation and groups."""
    return torch.ops.onednn.qconv_prepack(weight, scales, 1.0, 0, *geometry, None)


def onednn_integer_sums(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor, *geometry: Any
) -> Tensor:
    result: tuple[Any, ...] = (1.0, 0, torch.float32, "none", [], "")
    return torch.ops.onednn.qconv_pointwise(
        x, 1.0, 0, packed, scales, zeros, None, *geometry, *result
    )


def write_torch_file(value: object, path: Path) -> None:
    """A full disk raises OSError. `torch.save` would hide that behind an error of its own."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    path.write_bytes(buffer.getbuffer())
