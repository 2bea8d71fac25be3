"""From IR text to callable machine code, through the cache of object files."""

from __future__ import annotations

import atexit
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from convswap.support import cache as disk

if TYPE_CHECKING:  # it leads to torch, which worker processes do without
    from convswap.backends.cpu.codegen.target import Target

ENTRY_POINT = "entry_point"

# The loader may put code and its constants more than 2 GiB apart, and aborts the process if a
# relative address then does not fit. The large code model has none.
_CODE_OPTIONS = {"reloc": "static", "codemodel": "large", "jit": True}
_LINKED_OPTIONS = {"opt": 2, "reloc": "pic", "codemodel": "small"}

# llvmlite shares one LLVM context, and a fork must not copy it half changed.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


# A thread that is inside LLVM while it is torn down would abort the process.
atexit.register(_lock.acquire)


class Processor(NamedTuple):
    """All that LLVM is told of a target, and so all that a worker process needs."""

    triple: str
    cpu: str
    features: str
    optimised: bool = True  # without, code that is only checked compiles in a fifth of the time

    @classmethod
    def of(cls, target: Target) -> Processor:
        # LLVM would split `vpdpwssd` in two for its latency, which a block's many sums hide.
        whole_products = ",+fast-dpwssd" * (target.dot == "vnni")
        return cls(target.triple, target.cpu, target.features + whole_products)


class MachineCode:
    """One loaded function. Its `address` is valid for as long as this object lives."""

    def __init__(self, object_file: bytes, processor: Processor) -> None:
        # Each engine takes a target machine for its own. It only loads, so the plainest will do.
        machine = _machine(Processor(processor.triple, "", "", optimised=False))
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY_POINT)


_loaded: weakref.WeakValueDictionary[str, MachineCode] = weakref.WeakValueDictionary()
# Tuning asks for a kernel several times over, and loading one takes milliseconds.
_latest: deque[MachineCode] = deque(maxlen=128)


def _key(source: str, processor: Processor) -> str:
    machine_key = (llvmlite.__version__, _CODE_OPTIONS, *processor)
    return f"{machine_key}\n{source}"


def is_compiled(source: str, target: Target) -> bool:
    key = _key(source, Processor.of(target))
    return key in _loaded or disk.read("kernels", key) is not None


def compile_source(source: str, target: Target) -> MachineCode:
    processor = Processor.of(target)
    key = _key(source, processor)
    with _lock:
        if code := _loaded.get(key):
            return code
        code = _loaded[key] = MachineCode(cached_object(source, processor), processor)
        _latest.append(code)
        return code


def cached_object(source: str, processor: Processor) -> bytes:
    """The object file of `source`, which is compiled into the cache if it is not there."""
    key = _key(source, processor)
    with _lock:
        object_file = disk.read("kernels", key)
        if object_file is None:
            machine = _machine(processor)
            module = (_optimised if processor.optimised else _parsed)(source, machine)
            object_file = machine.emit_object(module)
            disk.write("kernels", key, object_file)
        return object_file


def assembly(source: str, target: Target) -> str:
    """What `source` compiles to on any target, for inspection."""
    with _lock:
        machine = _machine(Processor.of(target))
        return machine.emit_assembly(_optimised(source, machine))


def linked_object(
    entry_points: Mapping[str, str],
    modules: Iterable[str],
    visible: Collection[str],
    target: Target,
) -> bytes:
    """One position-independent object, which shows only the `visible` symbols to a linker.

    Each of `entry_points` is a builder's source, whose function takes the name that it is listed
    under. Only `target.features` allow instructions here: its `cpu` is just tuned for.
    """
    tuning = "generic" if target.cpu == "x86-64" else target.cpu
    named = (
        re.sub(rf"@{ENTRY_POINT}(\(.*?\))", rf'@{name}\1 "tune-cpu"="{tuning}"', source, count=1)
        for name, source in entry_points.items()
    )
    with _lock:
        _initialise()
        machine = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu="x86-64" if target.x86 else "generic",
            features=Processor.of(target).features,
            **_LINKED_OPTIONS,
        )
        context = llvm.create_context()
        whole = _optimised("", machine, context)
        for source in (*modules, *named):
            whole.link_in(_optimised(source, machine, context))
        for symbol in (*whole.functions, *whole.global_variables):
            if not symbol.is_declaration and symbol.name not in visible:
                symbol.linkage = llvm.Linkage.internal
        return machine.emit_object(whole)


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def _machine(processor: Processor) -> llvm.TargetMachine:
    _initialise()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.cpu, processor.features, opt=2 * processor.optimised, **_CODE_OPTIONS
    )


def _parsed(
    source: str, machine: llvm.TargetMachine, context: llvm.ContextRef | None = None
) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source, context or llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return module


def _optimised(
    source: str, machine: llvm.TargetMachine, context: llvm.ContextRef | None = None
) -> llvm.ModuleRef:
    """Generators do their own unrolling and vectorising, so a few clean-up passes are enough."""
    module = _parsed(source, machine, context)
    _passes().run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module


@cache
def _passes() -> llvm.ModulePassManager:
    """One for all kernels, because llvmlite never frees them."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes
