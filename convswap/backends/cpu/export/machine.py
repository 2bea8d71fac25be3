"""What an export asks of its machine: which instructions it has, and how many processors."""

import sys
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import NamedTuple

from convswap.backends.cpu.codegen.target import TARGET_NAMES, Target, host_target, named_target
from convswap.backends.cpu.codegen.values import Flag, Int
from convswap.backends.cpu.export.function import Callee, Function
from convswap.support.errors import InputError
from convswap.support.threads import usable_threads

CHECK_PROCESSOR = Callee("convswap.check_processor", "ptr")
_CPUID = Callee("convswap.cpuid", "void", ("i32", "i32", "ptr"))
_XGETBV = Callee("llvm.x86.xgetbv", "i64", ("i32",))
_EAX, _EBX, _ECX = range(3)
_SAVES_REGISTERS = 27  # OSXSAVE, without which xgetbv is itself illegal
_YMM, _ZMM = 0x06, 0xE6
_AT_HWCAP = 16


class _X86Feature(NamedTuple):
    title: str
    leaf: int
    subleaf: int
    register: int
    bit: int
    state: int = 0  # the registers that the operating system must save


# LLVM takes each of these to imply only what every processor with it has.
_X86 = {
    "ssse3": _X86Feature("SSSE3", 1, 0, _ECX, 9),
    "sse4.2": _X86Feature("SSE4.2", 1, 0, _ECX, 20),
    "avx": _X86Feature("AVX", 1, 0, _ECX, 28, _YMM),
    "avx2": _X86Feature("AVX2", 7, 0, _EBX, 5, _YMM),
    "fma": _X86Feature("FMA", 1, 0, _ECX, 12, _YMM),
    "bmi": _X86Feature("BMI1", 7, 0, _EBX, 3),
    "bmi2": _X86Feature("BMI2", 7, 0, _EBX, 8),
    "avxvnni": _X86Feature("AVX-VNNI", 7, 1, _EAX, 4, _YMM),
    "avx512f": _X86Feature("AVX-512F", 7, 0, _EBX, 16, _ZMM),
    "avx512dq": _X86Feature("AVX-512DQ", 7, 0, _EBX, 17, _ZMM),
    "avx512bw": _X86Feature("AVX-512BW", 7, 0, _EBX, 30, _ZMM),
    "avx512vl": _X86Feature("AVX-512VL", 7, 0, _EBX, 31, _ZMM),
    "avx512vnni": _X86Feature("AVX-512 VNNI", 7, 0, _ECX, 11, _ZMM),
    "avx512bf16": _X86Feature("AVX-512 BF16", 7, 1, _EAX, 5, _ZMM),
}
_ARM = {"neon": ("NEON", 1), "dotprod": ("NEON dot products", 20)}  # bits of AT_HWCAP
_ONLY_FOR = {"avxvnni": "int8", "avx512vnni": "int8", "dotprod": "int8", "avx512bf16": "bfloat16"}

# As bytes, since llvmlite can assemble only for the machine that it runs on.
_CPUID_CODE = bytes.fromhex(
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895808"  # mov [r8 + 8], ebx
    "41894810"  # mov [r8 + 16], ecx
    "5b"  # pop rbx
)


def chosen_target(name: str | None) -> Target:
    """A named target, or this machine."""
    if name is not None:
        return named_target(name, usable_threads())
    host = host_target()
    if sys.platform != "linux" or not host.triple.startswith(("x86_64", "aarch64")):
        raise InputError(
            "exports run on x86-64 or aarch64 Linux, which this machine is not: give one of the "
            f"targets {', '.join(TARGET_NAMES)}"
        )
    return host


def checkable(target: Target, precisions: Container[str]) -> Target:
    """`target` with only instructions that are checked for, and that the model can have use of.

    Its `cpu` then only says what to tune for.
    """
    names = _X86 if target.x86 else _ARM
    known = [name for name in names if name not in _ONLY_FOR or _ONLY_FOR[name] in precisions]
    if target.lanes == 16 and "avxvnni" in known:  # it is for vectors of 256 bits
        known.remove("avxvnni")
    features = ",".join(f"+{name}" for name in known if target.has(name))
    bare = Target.of(target.triple, target.cpu, features)
    return replace(target, features=bare.features, dot=bare.dot)


def requirements(target: Target) -> list[str]:
    titles = {name: row[0] for name, row in (_X86 if target.x86 else _ARM).items()}
    family = "x86-64" if target.x86 else "aarch64"
    return [family, *(title for name, title in titles.items() if target.has(name))]


def check_sources(target: Target) -> list[str]:
    """The modules that define `CHECK_PROCESSOR`, which returns a message or NULL."""
    f = Function(target, CHECK_PROCESSOR)

    def require(title: str, lacking: Flag) -> None:
        advice = "export the model again for a target that it has"
        f.leave_if(lacking, f"this processor lacks {title}: {advice}")

    if not target.x86:
        capabilities = f.run("getauxval", _AT_HWCAP)
        for name, (title, bit) in _ARM.items():
            if target.has(name):
                require(title, _lacks(f, capabilities, 1 << bit))
        return [f.source()]

    def cpuid(leaf: int, subleaf: int, register: int) -> Int:
        f.run(_CPUID, leaf, subleaf, registers)
        return registers.of("i32")[2 * register]

    registers, saved = f.stack("i64", 3), f.variable(f.integer(0))
    with f.when(cpuid(1, 0, _ECX) // 2**_SAVES_REGISTERS % 2 > 0):
        saved.value = f.run(_XGETBV, 0)
    for name, (title, leaf, subleaf, register, bit, state) in _X86.items():
        if target.has(name):
            absent = (cpuid(0, 0, _EAX) < leaf) | _lacks(
                f, cpuid(leaf, subleaf, register), 1 << bit
            )
            require(title, absent | _lacks(f, saved.value, state))
    code = "".join(f"\\{byte:02x}" for byte in _CPUID_CODE)
    prologue = f'prologue [{len(_CPUID_CODE)} x i8] c"{code}"'
    header = f"define void @{_CPUID.name}(i32 %leaf, i32 %subleaf, ptr %words) noinline nounwind"
    return [f.source(), f"{header} {prologue} {{\nret void\n}}"]


def _lacks(f: Function, word: Int, bits: int) -> Flag:
    return f.emit(Int, "i64", f"and {word}, {bits}") < bits


# Code that counts the processors which a process may use: `support/threads.py`, for exports.

USABLE_THREADS = Callee("convswap.usable_threads", "i64")
_MASK_WORDS = 128  # a bit for each of the most processors that Linux supports
_PATH = 4096
_LINE = 2 * _PATH
_BUFFER_BYTES = 32 * _PATH


class _WithMappedBuffers(Function):
    """Paths and lines are too large for the stack of a small thread."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, USABLE_THREADS)
        self.mapping, self._used = self.map_memory(_BUFFER_BYTES), 0

    def buffer(self, size: int) -> Int:
        self._used += size
        assert self._used <= _BUFFER_BYTES
        return self.mapping + (self._used - size)


def usable_threads_source(target: Target) -> str:
    f = _WithMappedBuffers(target)
    f.leave_if(f.mapping.equals(-1), 1)
    threads = f.variable(_allowed_processors(f))
    for unified in (True, False):
        for group in _control_groups(f, unified):
            quota, period = _quota(f, group, unified)
            with f.when((quota > 0) & (period > 0)):
                threads.value = f.integer(f.min(threads.value, (quota + period - 1) // period))
    f.run("munmap", f.mapping, _BUFFER_BYTES)
    f.leave_if(True, f.max(threads.value, 1))
    return f.source()


def _allowed_processors(f: Function) -> Int:
    mask, count = f.stack("i64", _MASK_WORDS), f.variable(f.integer(0))
    with f.when(f.run("sched_getaffinity", 0, 8 * _MASK_WORDS, mask).equals(0)):
        for word in f.range(_MASK_WORDS):
            count.value += f.call(Int, "i64", "llvm.ctpop.i64", mask[word])
    return count.value


def _control_groups(f: Function, unified: bool) -> Iterator[Int]:
    """Loop over the folders of this process's group and its parents, as far as they are mounted."""
    own, root, mount_point, group = *(f.buffer(_PATH) for _ in range(3)), f.buffer(_LINE)
    _own_group(f, own, unified)
    fields = f"%*s %*s %*s %{_PATH - 1}s %{_PATH - 1}s"
    for line in _lines(f, "/proc/self/mountinfo"):
        of_kind = f.run("strstr", line, " - cgroup2 " if unified else " - cgroup ") > 0
        with f.when(of_kind & f.run("sscanf", line, fields, root, mount_point).equals(2)):
            # A container may have just its own group mounted, under a name that it cannot see.
            length = f.run("strlen", root)
            length = f.select(length.equals(1), f.integer(0), length)
            below = f.run("strncmp", own, root, length).equals(0)
            inside = own + f.select(below, length, f.run("strlen", own))
            f.run("snprintf", group, _LINE, "%s%s", mount_point, inside)
            with f.loop() as stop_if:
                yield group
                slash = f.run("strrchr", group, ord("/"))
                stop_if(slash < group + f.run("strlen", mount_point))
                _end_text(f, slash)


def _own_group(f: Function, path: Int, unified: bool) -> None:
    rest, controllers, listed = f"%{_PATH - 1}[^\n]", f.buffer(_PATH), f.buffer(_LINE)
    _end_text(f, path)
    for line in _lines(f, "/proc/self/cgroup"):
        if unified:
            f.run("sscanf", line, f"0::{rest}", path)
            continue
        with f.when(f.run("sscanf", line, f"%*d:%{_PATH - 1}[^:]", controllers).equals(1)):
            f.run("snprintf", listed, _LINE, ",%s,", controllers)
            with f.when(f.run("strstr", listed, ",cpu,") > 0):
                f.run("sscanf", line, f"%*d:%*[^:]:{rest}", path)


def _quota(f: Function, group: Int, unified: bool) -> tuple[Int, Int]:
    """The group's quota and its period. Neither is positive where there is none."""
    numbers, path = f.stack("i64", 2), f.buffer(_LINE)
    numbers[0] = numbers[1] = 0
    for first, name in enumerate(
        ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    ):
        f.run("snprintf", path, _LINE, f"%s/{name}", group)
        for file in _opened(f, path):
            f.run("fscanf", file, "%ld %ld" if unified else "%ld", numbers + first, numbers + 1)
    return numbers[0], numbers[1]


def _lines(f: Function, path: str) -> Iterator[Int]:
    line = f.buffer(_LINE)
    for file in _opened(f, path):
        with f.loop() as stop_if:
            stop_if(f.run("fgets", line, _LINE, file).equals(0))
            yield line


def _opened(f: Function, path: Int | str) -> Iterator[Int]:
    """Once, or not at all if the file cannot be read."""
    file = f.run("fopen", path, "re")
    with f.when(file > 0):
        yield file
        f.run("fclose", file)


def _end_text(f: Function, at: Int) -> None:
    f.do(f"store i8 0, {at.pointer()}")
