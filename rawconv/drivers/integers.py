"""Stand-ins for <stdint.h> and <cstdint>, which neither vendor's run-time compiler can take from the host."""

import ctypes

HOST_INT64 = "long" if ctypes.sizeof(ctypes.c_long) == 8 else "long long"  # which it is shows in a mangled name


def integer_headers(int64: str) -> dict[str, str]:
    """By name."""
    integers = _integers(int64)
    in_std = "".join(f"using ::{name}; using ::u{name};\n" for name in integers)
    in_std += "using size_t = decltype(sizeof 0); using ptrdiff_t = decltype((char*)0 - (char*)0);\n"
    return {
        "stdint.h": _stdint(integers),
        "cstdint": f"#pragma once\n#include <stdint.h>\nnamespace std {{\n{in_std}}}\n",
    }


def _integers(int64: str) -> dict[str, str]:
    widths = {8: "char", 16: "short", 32: "int", 64: int64}
    integers = {f"int{kind}{bits}_t": name for bits, name in widths.items() for kind in ("", "_least", "_fast")}
    fast = "long" if int64 == "long" else "int"  # glibc's, and MSVC's
    return integers | {"int_fast16_t": fast, "int_fast32_t": fast, "intptr_t": int64, "intmax_t": int64}


def _stdint(integers: dict[str, str]) -> str:
    lines = [f"typedef signed {kind} {name}; typedef unsigned {kind} u{name};" for name, kind in integers.items()]
    long = "L" * integers["int64_t"].count("long")
    # An #if reads a missing limit as 0, and may then choose another type than under nvcc.
    macros = {"SIZE_MAX": "UINT64_MAX", "PTRDIFF_MAX": "INT64_MAX", "PTRDIFF_MIN": "INT64_MIN"}
    for stem, bits in {"8": 8, "16": 16, "32": 32, "64": 64, "PTR": 64, "MAX": 64}.items():
        signed, unsigned = {32: ("", "U"), 64: (long, f"U{long}")}.get(bits, ("", ""))
        most = f"{2 ** (bits - 1) - 1}{signed}"
        macros |= {f"INT{stem}_MAX": most, f"INT{stem}_MIN": f"(-{most} - 1)"}
        macros[f"UINT{stem}_MAX"] = f"{2**bits - 1}{unsigned}"
        for name, suffix in {f"INT{stem}_C": signed, f"UINT{stem}_C": unsigned}.items():
            macros[f"{name}(value)"] = f"value##{suffix}" if suffix else "value"
    return "\n".join(["#pragma once", *lines, *map(unless_defined, macros.items()), ""])


def unless_defined(macro: tuple[str, str]) -> str:
    head, value = macro
    return f"#ifndef {head.partition('(')[0]}\n#define {head} {value}\n#endif"
