"""Builds the ordinary functions around the kernels, which call the C library and each other."""

from typing import NamedTuple

from convswap.backends.cpu.codegen.builder import Builder
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Flag, Index, Int, Pointer, Value


class Callee(NamedTuple):
    name: str
    result: str
    parameters: tuple[str, ...] = ()


# Text stands for the address of a C string.
Argument = int | str | Int | Pointer

_READ_WRITE, _PRIVATE_ANONYMOUS = 0x3, 0x22
# On 64-bit Linux. Each is its result's type and then its parameters'.
_C_LIBRARY = {
    "clock_gettime": "i32 i32 ptr",
    "fclose": "i32 ptr",
    "fgets": "ptr ptr i32 ptr",
    "fopen": "ptr ptr ptr",
    "fscanf": "i32 ptr ptr ...",
    "getauxval": "i64 i64",
    "getpid": "i32",
    "madvise": "i32 ptr i64 i32",
    "mmap": "ptr ptr i64 i32 i32 i32 i64",
    "munmap": "i32 ptr i64",
    "pthread_create": "i32 ptr ptr ptr ptr",
    "pthread_join": "i32 i64 ptr",
    "pthread_sigmask": "i32 i32 ptr ptr",
    "sched_getaffinity": "i32 i32 i64 ptr",
    "sched_yield": "i32",
    "sem_destroy": "i32 ptr",
    "sem_init": "i32 ptr i32 i32",
    "sem_post": "i32 ptr",
    "sem_trywait": "i32 ptr",
    "sem_wait": "i32 ptr",
    "sigfillset": "i32 ptr",
    "snprintf": "i32 ptr i64 ptr ...",
    "sscanf": "i32 ptr ptr ...",
    "strlen": "i64 ptr",
    "strncmp": "i32 ptr ptr i64",
    "strrchr": "ptr ptr i32",
    "strstr": "ptr ptr ptr",
    "usleep": "i32 i32",
}


class Function(Builder):
    """Every parameter and result is handled as a 64-bit integer, addresses too.

    The code runs before the processor is checked, so it uses only what all of its family have.
    """

    def __init__(self, target: Target, callee: Callee) -> None:
        super().__init__(target, callee.parameters)
        self.callee = callee
        self.arguments = [
            self._widened(Value(self, type_, f"%p{i}")) for i, type_ in enumerate(callee.parameters)
        ]

    def source(self) -> str:
        name, result, types = self.callee
        parameters = ", ".join(f"{type_} %p{i}" for i, type_ in enumerate(types))
        cpu = "x86-64" if self.target.x86 else "generic"
        attributes = f'nounwind "no-builtins" "target-cpu"="{cpu}" "target-features"=""'
        header = f"define {result} @{name}({parameters}) {attributes} {{"
        end = "ret void" if result == "void" else f"ret {result} zeroinitializer"
        return "\n".join([*self._globals.values(), header, *self._stack, *self._body, end, "}"])

    def run(self, callee: Callee | str, *arguments: Argument) -> Int:
        """Call one of the export's functions, or the C library's by name."""
        name, result, types = self._declared(callee)
        fixed = [type_ for type_ in types if type_ != "..."]
        wanted = fixed + ["ptr"] * (len(arguments) - len(fixed))
        passed = ", ".join(map(self._narrowed, arguments, wanted))
        instruction = f"call {result} ({', '.join(types)}) @{name}({passed})"
        if result == "void":
            self.do(instruction)
            return self.integer(0)
        return self._widened(self.emit(Value, result, instruction))

    def address(self, of: Callee | str) -> Int:
        return self._widened(Value(self, "ptr", f"@{self._declared(of).name}"))

    def data(self, name: str) -> Int:
        """The address of a constant that another module defines."""
        self._globals[name] = f"@{name} = external constant i8"
        return self._widened(Value(self, "ptr", f"@{name}"))

    def buffer(self, size: int) -> Int:
        """The address of `size` bytes of stack, which hold anything."""
        return self._widened(self.stack("i64", -(-size // 8)))

    def map_memory(self, size: Index) -> Int:
        """The address of `size` bytes of zeros, or -1. `munmap` gives them back."""
        return self.run("mmap", 0, size, _READ_WRITE, _PRIVATE_ANONYMOUS, -1, 0)

    def leave_if(self, condition: Flag | bool, result: Argument = 0) -> None:
        """Reaching the end of the function returns 0."""
        with self.when(condition):
            void = self.callee.result == "void"
            self.do("ret void" if void else f"ret {self._narrowed(result, self.callee.result)}")
            self.do(f"b{next(self._numbers)}:")

    def atomic(self, operation: str, word: Pointer, operand: Index) -> Int:
        """The word's earlier value."""
        instruction = f"atomicrmw {operation} {word}, {self.integer(operand)} acq_rel"
        return self.emit(Int, "i64", instruction)

    def _declared(self, callee: Callee | str) -> Callee:
        if isinstance(callee, str):
            result, *types = _C_LIBRARY[callee].split()
            callee = Callee(callee, result, tuple(types))
        parameters = ", ".join(callee.parameters)
        self._globals[callee.name] = f"declare {callee.result} @{callee.name}({parameters})"
        return callee

    def _widened(self, value: Value) -> Int:
        if value.type == "i64":
            return Int(self, "i64", value.name)
        return self.emit(
            Int, "i64", f"{'ptrtoint' if value.type == 'ptr' else 'sext'} {value} to i64"
        )

    def _narrowed(self, argument: Argument, type_: str) -> str:
        if isinstance(argument, str):
            name, text = f"@text{next(self._numbers)}", argument.encode() + b"\0"
            escaped = "".join(f"\\{byte:02x}" for byte in text)
            self._globals[name] = f'{name} = private constant [{len(text)} x i8] c"{escaped}"'
            return f"ptr {name}"
        if isinstance(argument, Pointer):
            return str(argument)
        whole = self.integer(argument)
        if type_ == "i64":
            return str(whole)
        cast = "inttoptr" if type_ == "ptr" else "trunc"
        return f"{type_} {self.assign(f'{cast} {whole} to {type_}')}"
