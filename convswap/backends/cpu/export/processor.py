"""Which instructions an export may use, and the code that checks for them before any runs."""

import sys
from collections.abc import Container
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
