"""Random kernel signatures, as source for both vendors. Each kernel copies every argument to the variable `echoed`."""

import random
from dataclasses import dataclass

ECHO_BYTES = 16384


@dataclass(frozen=True)
class CType:
    text: str
    size: int
    spelled: str  # what the mangled name should be read as
    pieces: tuple[tuple[int, int], ...] = ()  # the offset and size of what is not padding; empty for all of it
    align: int = 8
    definition: str = ""


@dataclass(frozen=True)
class Generated:
    name: str
    types: tuple[CType, ...]
    is_extern_c: bool

    def echoed_pieces(self):
        """Each argument's index, with an offset and size in it, in the order that the kernel copies them."""
        for index, ctype in enumerate(self.types):
            for offset, size in ctype.pieces or ((0, ctype.size),):
                yield index, offset, size


SIMPLE = [
    CType("bool", 1, "bool"),
    CType("signed char", 1, "int8_t"),
    CType("unsigned char", 1, "uint8_t"),
    CType("short", 2, "int16_t"),
    CType("unsigned short", 2, "uint16_t"),
    CType("int", 4, "int"),
    CType("unsigned", 4, "unsigned"),
    CType("long long", 8, "int64_t"),
    CType("unsigned long", 8, "uint64_t"),
    CType("float", 4, "float"),
    CType("double", 8, "double"),
    CType("float*", 8, "float*"),
    CType("const int* __restrict__", 8, "const int*"),
    CType("void*", 8, "void*"),
    CType("const double* const*", 8, "const double* const*"),
    CType("__half", 2, "half", definition="struct alignas(2) __half { unsigned short bits; };"),
    CType("Mixed", 24, "Mixed", ((0, 1), (8, 10)), definition="struct Mixed { char a; double b; short c; };"),
]
CUDA_VECTORS = [
    CType("char3", 3, "char3"),
    CType("short2", 4, "short2"),
    CType("float2", 8, "float2"),
    CType("int3", 12, "int3"),
    CType("float4", 16, "float4"),
    CType("double2", 16, "double2"),
]


def blob(length, align):
    name = f"Blob{length}x{align}"
    definition = f"struct alignas({align}) {name} {{ unsigned char bytes[{length}]; }};"
    return CType(name, -(-length // align) * align, name, ((0, length),), align, definition)


def generate(count, *, seed, vectors=True, max_align=128, large=True):
    rng = random.Random(seed)
    plain = SIMPLE + CUDA_VECTORS * vectors
    aligns = [align for align in (1, 2, 4, 8, 16, 32, 64, 128) if align <= max_align]
    kernels = []
    for number in range(count):
        types = [
            blob(rng.choice([1, 3, 7, 12, 20, 64, 128]), rng.choice(aligns))
            if rng.random() < 0.2
            else rng.choice(plain)
            for _ in range(number if number < 2 else rng.randint(1, 12))
        ]
        if large and number % 25 == 7:  # above 4352 bytes, cubins use another record
            types.insert(rng.randint(0, len(types)), blob(rng.randint(4400, 9000), 4))
        kernels.append(Generated(f"echo{number}", tuple(types), is_extern_c=number % 3 == 0))
    return kernels


def source(kernels):
    lines = [
        "#ifdef __HIP__",
        "#define __global__ __attribute__((global))",
        "#define __device__ __attribute__((device))",
        "#endif",
        *dict.fromkeys(ctype.definition for kernel in kernels for ctype in kernel.types if ctype.definition),
        f'extern "C" {{ __device__ unsigned char echoed[{ECHO_BYTES}]; }}',
        "static __device__ inline void echo(int to, const void* argument, int from, int size) {",
        "  for (int i = 0; i < size; ++i) echoed[to + i] = static_cast<const unsigned char*>(argument)[from + i];",
        "}",
    ]
    for kernel in kernels:
        params = ", ".join(f"{ctype.text} a{index}" for index, ctype in enumerate(kernel.types))
        lines.append(f"""{'extern "C" ' * kernel.is_extern_c}__global__ void {kernel.name}({params}) {{""")
        position = 0
        for index, offset, size in kernel.echoed_pieces():
            lines.append(f"  echo({position}, (const void*)&a{index}, {offset}, {size});")
            position += size
        lines.append("}")
    return "\n".join(lines) + "\n"
