import contextlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawconv as rc
from rawconv.abi.c import prototype
from rawconv.abi.signature import Param, Signature
from rawconv.abi.spelling import spell
from rawconv.abi.types import Integer, Opaque, Pointer, Scalar


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("void", ""),
        ("(void)", ""),
        ("void* p, int", "void* p, int None"),
        ("float const *__restrict__ const x", "const float* x"),
        ("const float* const* rows, float x[], int m[2][3]", "const float* const* rows, float* x, int[3]* m"),
        ("long unsigned long int n, signed char c, std::size_t s", "uint64_t n, int8_t c, uint64_t s"),
        ('extern "C" __global__ void __launch_bounds__(128, (2)) f(half h /* , */, uint3 u); // x', "half h, uint3 u"),
        ("__global__ void f(int n) { body }", "int n"),
        ("typedef unsigned short word, *words; using real = double; words w, real r", "uint16_t* w, double r"),
        ("enum class Mode : uint8_t { A, B = 4 }; enum Plain { C }; Mode m, enum Plain p", "uint8_t m, int p"),
        ("#include <cuda.h>\n#define T float\nconst __grid_constant__ CUtensorMap m, T t", "CUtensorMap m, float t"),
        ("typedef struct { int a; } Pair; struct Later* later, Pair pair", "Later* later, Pair pair"),
        ("using In = const float; using Row = const int*; In* x, Row* rows", "const float* x, const int** rows"),
        ("typedef const struct S T; struct S { int a; }; T s, T* p", "S s, const S* p"),
        ("float x[][2][3], int y[][5 + -7 / 2]", "float[2][3]* x, int[2]* y"),
        ("\ufeffint a,\r\n  int b", "int a, int b"),
    ],
)
def test_what_people_write(text, expected):
    assert ", ".join(f"{spell(param.type)} {param.name}" for param in prototype.parse(text).params) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("flaot* x", "flaot is not a known type"),
        ("int a b", "at 'b': expected a comma"),
        ("int a, int a", "two parameters are named a"),
        ("int& n", "declare it as a pointer"),
        ("long double x", "expected a comma"),
        ("short long x", "is not a type"),
        ("struct S { int a : 3; }; S s", "bit-fields"),
        ("struct S { int a[N]; }; S s", "'N' is not an integer constant"),
        ("struct S { int a[1 << 40]; }; S s", "cannot have"),
        ("struct alignas(3) S { int a; }; S s", "not a power of two"),
        ("struct __attribute__((packed)) S { int a; }; S s", "'packed' is not supported"),
        ("#pragma pack(1)\nint a", "not supported"),
        ("struct __align__(8) S { float4 a; }; S s", "lay out differently"),
        ("struct S s", "no definition"),
        ("struct S { int a;", "at its end"),
        ("struct {" * 2000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_read_is_refused(text, words):
    with pytest.raises(rc.ArgumentError, match=words):
        prototype.parse(text)


WORDS = "struct enum typedef using constexpr void int long S a * & [ ] { } ( ) ; , : = 1 0x / alignas __attribute__ #"


@given(st.lists(st.sampled_from(WORDS.split()), max_size=12))
def test_nonsense_gets_our_error_and_no_other(words):
    with contextlib.suppress(rc.ArgumentError):
        assert isinstance(prototype.parse(" ".join(words)), prototype.Prototype)


def test_struct_layouts_are_the_compilers():
    generator = random.Random(0)
    types = ["char", "short", "bool", "float", "double", "void*", "char3", "short2", "int3", "float4", "double2", "U"]
    definitions = "constexpr int N = 010 / 4; union U { char bytes[5]; int word; };\n"
    for number in range(40):
        members = [
            f"{generator.choice(['', '', 'alignas(64) '])}{generator.choice(types)} "
            f"m{index}{generator.choice(['', '', '[3]', '[N + 1][2]'])};"
            for index in range(generator.randint(1, 5))
        ]
        definitions += f"struct {generator.choice(['', '', '__align__(64)'])} S{number} {{ {' '.join(members)} }};\n"
        types += [f"S{number}"] * (number < 8)
    claims = []
    for param in prototype.parse(definitions + ", ".join(f"S{number}" for number in range(40))).params:
        name = param.type.name
        claims += [f"sizeof({name}) == {param.type.size}", f"alignof({name}) == {param.align}"]
        claims += [f"__INTADDR__(&(({name}*)0)->{field.name}) == {field.offset}" for field in param.type.fields]
    assertions = "".join(f"static_assert({claim});\n" for claim in claims)
    source = f"{definitions}{assertions}__global__ void f() {{}}"
    assert rc.compile(source, target="sm_80").images


def signature(*types, names=()):
    params, offset = [], 0
    for kind, name in zip(types, names or [None] * len(types), strict=True):
        params.append(Param(offset, kind.size, kind, "object", name))
        offset += kind.size
    return Signature("k", tuple(params))


def test_a_prototype_gives_types_and_names_but_never_offsets():
    applied = prototype.apply(signature(Opaque(4), Opaque(8), Opaque(4), names=("a", "pad", "c")), "float, int n")
    found = [(param.offset, spell(param.type), param.name) for param in applied.params]
    assert found == [(0, "float", "a"), (4, "8 bytes", "pad"), (12, "int", "n")]


@pytest.mark.parametrize("size", [192, 256])
def test_a_tensor_map_in_a_struct_is_aligned_as_the_object_implies(size):
    (param,) = prototype.apply(signature(Opaque(size)), "struct S { int n; CUtensorMap map; }; S s").params
    assert param.type.fields[1].offset == size - 128


@pytest.mark.parametrize(
    ("types", "text", "words"),
    [
        ([Opaque(4), Opaque(8)], "int a", r"has 1 parameters, and the object has 2 \(of 4, 8 bytes\)"),
        ([Opaque(8)], "int n", r"argument 1 \(int n\): the prototype makes it 4 bytes, and the object 8"),
        ([Scalar("float32", 4)], "int n", "an integer, and the object a float"),
        ([Integer(8, True)], "double x", "a float, and the object a pointer or an integer"),
        ([Pointer()], "size_t n", "an integer, and the object a pointer"),
        ([Opaque(4), Opaque(16)], "int a, float4 v", "aligns it to 16 bytes, and the object puts it at offset 4"),
    ],
)
def test_a_prototype_that_disagrees_is_an_error(types, text, words):
    with pytest.raises(rc.ArgumentError, match=f"^k.*{words}"):
        prototype.apply(signature(*types), text)
