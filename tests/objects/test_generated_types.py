"""Fields from debug information, headers and pasted C++, against the compilers' own `offsetof`."""

import functools
import re

import pytest

import rawconv as rc
from rawconv.abi.c import prototype
from rawconv.abi.types import Array, Field
from tests.objects import building, cpp_types

COUNT = 200
PER_KERNEL = 40
ATTRIBUTES = "#ifndef __CUDACC__\n#define __global__ __attribute__((global))\n#endif\n"
OFFSET = {"sm_90": "__INTADDR__(&(({0}*)0)->{1})", "gfx942": "__builtin_offsetof({0}, {1})"}


@functools.cache
def program(templates=True, star=""):
    definitions, made = cpp_types.generate(COUNT, templates=templates)
    groups = [made[start : start + PER_KERNEL] for start in range(0, COUNT, PER_KERNEL)]
    listed = [", ".join(f"{each.name}{star} p{index}" for index, each in enumerate(group)) for group in groups]
    uses = "".join(f"++p{index};" for index in range(PER_KERNEL) if star)  # or nvcc leaves their targets out
    kernels = "".join(f"__global__ void k{number}({each}) {{ {uses} }}\n" for number, each in enumerate(listed))
    return ATTRIBUTES + definitions, kernels, made


def build(source, target, *, debug=False, output="cubin"):
    if target.startswith("gfx"):
        return rc.read(building.hsaco(source, target, debug=("-g", "-fstandalone-debug") * debug))
    return rc.compile(source, target=target, output=output, options=["-G"] * debug + ["-w", "-default-device"])


def types_in(code):
    kernels = sorted(code.images[0].kernels.values(), key=lambda kernel: int(kernel.short_name[1:]))
    assert not [note for kernel in kernels for note in kernel.notes]
    return [getattr(param.type, "pointee", param.type) for kernel in kernels for param in kernel.explicit]


def locate(kind, path):
    offset = 0
    for name, index in re.findall(r"(\w+)|\[(\d+)\]", path):
        if index:
            assert isinstance(kind, Array) and int(index) < kind.count
            offset, kind = offset + int(index) * kind.element.size, kind.element
        else:
            (field,) = [field for field in kind.fields if field.name == name]
            offset, kind = offset + field.offset, field.type
    return offset, kind


def assert_the_compiler_agrees(definitions, made, types, target):
    claims = []
    for each, kind in zip(made, types, strict=True):
        claims.append(f"sizeof({each.name}) == {kind.size}")
        for path in each.values:
            offset, member = locate(kind, path)
            if path not in each.bit_fields:
                claims.append(f"{OFFSET[target].format(each.name, path)} == {offset}")
                claims.append(f"sizeof((({each.name}*)0)->{path}) == {member.size}")
    assert len(claims) > 10 * len(made)
    assertions = "".join(f"static_assert({claim});\n" for claim in claims)
    assert build(f"{definitions}{assertions}__global__ void f() {{}}", target, output="ptx").images


@functools.cache
def bits_on_the_host(templates=True):
    """offsetof cannot name a bit-field, so each is set to all ones on the host, whose layout device code must share."""
    definitions, _, made = program(templates)
    definitions = definitions.replace("__attribute__((host, device))", "")
    lines = [
        f"{{ alignas(16) char b[sizeof({each.name})] = {{}}; (({each.name}*)b)->{path} = -1; show(b, sizeof b); }}"
        for each in made
        for path in each.bit_fields
    ]
    show = 'void show(char* b, int n) { while (n--) __builtin_printf("%02x", b[n] & 255); __builtin_printf("\\n"); }'
    source = f"{definitions}{show}\nint main() {{ {' '.join(lines)} }}"
    return [int(line, 16) for line in building.run_on_host(source).split()]


def bits_in(made, types):
    places = [locate(kind, path) for each, kind in zip(made, types, strict=True) for path in each.bit_fields]
    fields = [Field("", offset, kind) for offset, kind in places]  # to nvcc, one as wide as its type is a plain field
    return [(1 << len(field.bits)) - 1 << field.bits.start for field in fields]


@pytest.mark.parametrize(("target", "output"), [("sm_90", "cubin"), ("sm_90", "ptx"), ("gfx942", "hsaco")])
def test_debug_information(target, output):
    definitions, kernels, made = program(star="*" * (output == "cubin"))  # ptxas -G is slow to copy large parameters
    types = types_in(build(definitions + kernels, target, debug=True, output=output))
    assert_the_compiler_agrees(definitions, made, types, target)
    assert bits_in(made, types) == bits_on_the_host()


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_header(target, tmp_path):
    definitions, kernels, made = program()
    (tmp_path / "types.h").write_text(definitions)
    types = types_in(rc.with_header(build(definitions + kernels, target), tmp_path / "types.h"))
    assert_the_compiler_agrees(definitions, made, types, target)
    assert bits_in(made, types) == bits_on_the_host()


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_pasted_definitions(target):
    definitions, _, made = program(templates=False)
    text = definitions.removeprefix(ATTRIBUTES) + ", ".join(each.name for each in made)
    types = [param.type for param in prototype.parse(text).params]
    assert_the_compiler_agrees(definitions, made, types, target)
    assert bits_in(made, types) == bits_on_the_host(templates=False)
