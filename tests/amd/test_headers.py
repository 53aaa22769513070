"""The ctypes prototypes, constants and struct against the headers of HIP 5.2, 6.2 and 7.1, as a compiler reads them."""

import ctypes
import re
import shutil

import pytest
from elftools.elf.elffile import ELFFile

from rawconv.drivers.hip import api as hip_api
from rawconv.drivers.hip import hiprtc
from tests.amd.rig import toolchain
from tests.amd.rig.installation import installed, runtime_prefix

HEADERS = {
    5: ("hip-5", "include", "hiprtc.h"),
    6: ("hip-6-headers", "include", "hip_deprecated.h"),
    7: ("triton-3.6.0", "triton/backends/amd/include", "hip_deprecated.h"),
}

# Prints a type as `describe` does.
PRELUDE = r"""
#include <cstddef>
#include <cstdio>
#include <type_traits>
template <class T> struct Type {
  static void print() {
    const char* kind = std::is_floating_point_v<T> ? "float" : std::is_unsigned_v<T> ? "unsigned" : "signed";
    if constexpr (std::is_class_v<T> || std::is_void_v<T>) printf("opaque");
    else printf("%s%zu", kind, sizeof(T));
  }
};
template <class T> struct Type<const T> : Type<T> {};
template <class T> struct Type<T*> {
  static void print() { Type<T>::print(), printf("*"); }
};
template <class Result, class... Parameters> struct Type<Result(Parameters...)> {
  static void print() { Type<Result>::print(), ((printf(" "), Type<Parameters>::print()), ...); }
};
"""


def describe(ctype):
    if ctype in (ctypes.c_void_p, ctypes.c_char_p):
        return "opaque*" if ctype is ctypes.c_void_p else "signed1*"
    if issubclass(ctype, ctypes._Pointer):
        return describe(ctype._type_) + "*"
    if issubclass(ctype, ctypes.Structure):
        return "opaque"
    kind = "float" if ctype is ctypes.c_float else "signed" if ctype(-1).value < 0 else "unsigned"
    return f"{kind}{ctypes.sizeof(ctype)}"


class Headers:
    def __init__(self, major, folder):
        part, include, extra = HEADERS[major]
        compiler = shutil.which("c++") or toolchain.unavailable("needs a C++ compiler named c++")
        self.major, self.program = major, folder / "program"
        self.compile = (compiler, "-w", "-std=c++17", "-D__HIP_PLATFORM_AMD__", f"-I{installed(part) / include}")
        self.includes = f"#include <hip/hip_runtime_api.h>\n#include <hip/{extra}>\n"
        self.text = toolchain.run(*self.compile, "-E", "-P", "-xc++", "-", input=self.includes)

    def evaluate(self, statements):
        """What each statement prints."""
        body = "".join(f'{statement}; printf("\\n");\n' for statement in statements.values())
        source = f"{self.includes}{PRELUDE}int main() {{\n{body}}}"
        toolchain.run(*self.compile, "-xc++", "-", "-o", self.program, input=source)
        return dict(zip(statements, toolchain.run(self.program).splitlines(), strict=True))

    def numbers(self, expressions):
        printed = self.evaluate({expression: f'printf("%ld", (long)({expression}))' for expression in expressions})
        return {expression: int(text) for expression, text in printed.items()}

    def function_type(self, name):
        """Of the first declaration, which is the C function: C++ overloads follow it."""
        declaration = re.search(rf"{name} ?\(([^)]*)\)\s*;", self.text)
        result = re.search(r"(const )?\w+[\s*]+$", self.text[: declaration.start()][-40:])[0]
        return f"{result}({re.sub(r'=[^,]*', '', declaration[1])})"


@pytest.fixture(scope="module", params=HEADERS)
def headers(request, tmp_path_factory):
    return Headers(request.param, tmp_path_factory.mktemp("headers"))


def hip_5_prototypes():
    kept = {name: types for name, types in hip_api.PROTOTYPES.items() if name not in hip_api.ABSENT_FROM_EARLY_HIP_5}
    return {hip_api.NAMES_IN_HIP_5.get(name, name): types for name, types in kept.items()} | hiprtc.PROTOTYPES


def test_prototypes(headers):
    prototypes = hip_5_prototypes() if headers.major == 5 else hip_api.PROTOTYPES
    declared = headers.evaluate({name: f"Type<{headers.function_type(name)}>::print()" for name in prototypes})
    assert declared == {name: " ".join(map(describe, types)) for name, types in prototypes.items()}


def test_constants_and_the_struct(headers):
    struct = "hipDeviceProp_t" if headers.major == 5 else "hipDeviceProp_tR0000"
    ours = {name: value for name, value in vars(hip_api.Constant).items() if not name.startswith("_")}
    ours |= {status.name: status.value for status in hip_api.Status}
    ours |= {"HIP_VERSION / 10000000": headers.major, f"sizeof({struct})": ctypes.sizeof(hip_api.DeviceProperties)}
    for name, _ in hip_api.DeviceProperties._fields_:
        if not name.startswith("_"):
            field = getattr(hip_api.DeviceProperties, name)
            ours |= {f"offsetof({struct}, {name})": field.offset, f"sizeof({struct}::{name})": field.size}
    assert headers.numbers(ours) == ours


def exports(path):
    with path.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        return {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}


def test_the_real_libraries_export_every_function():
    assert exports(installed("hip-5") / "lib/x86_64-linux-gnu/libamdhip64.so.5") >= set(hip_5_prototypes())
    assert exports(runtime_prefix() / "lib/libamdhip64.so.6") >= set(hip_api.PROTOTYPES)
    assert exports(runtime_prefix() / "lib/libhiprtc.so.6") >= set(hiprtc.PROTOTYPES)
