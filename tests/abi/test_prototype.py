import contextlib
import random
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawconv as rc
from rawconv.abi.c import parser, plain, prototype
from rawconv.abi.c.type_names import Dialect
from rawconv.abi.signature import Param, Signature
from rawconv.abi.spelling import spell
from rawconv.abi.types import Integer, Opaque, Pointer, Scalar
from rawconv.kernels import sources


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
        ("__global__ void k(float (*rows)[3], void (*f)(int), int n = 1 << 2)", "float[3]* rows, void* f, int n"),
        ("complex<float> a, thrust::complex<double>* b", "complex<float> a, complex<double>* b"),
        ("float _Complex a, cuda::std::complex<float> b", "complex<float> a, complex<float> b"),
        ("double4_32a* x, c10::Half h, std::byte* b, unsigned __int128 q", "double4* x, half h, uint8_t* b, uint128 q"),
        ("namespace a::b { struct P { int n; }; } using namespace a; b::P p, ::a::b::P* q", "a::b::P p, a::b::P* q"),
        ("scale(float* x)", "float* x"),
        ("__kernel void k(__global const float* x, const uint n)", "const float* x, unsigned n"),
        ("struct P { int a; } p, int n$1;", "P p, int n$1"),
        ('#ifndef H\n#define H\n#ifdef __cplusplus\nextern "C" {\n#endif\nvoid k(int n);\n}\n#endif', "int n"),
        ("template <class T> struct V { T t; }; struct P { V<int>* v; }; P p", "P p"),
        ("namespace n { struct P { int a; }; } const P p, float* restrict x", "n::P p, float* x"),
        ("__global__ void k(int n) {\n#if FAST\n if (n) {\n#else\n {\n#endif\n } }", "int n"),
        ("#ifdef OLD\n#include <a.h>\n#else\n#include <b.h>\n#endif\nint n", "int n"),
        ("#define A 0\n#if A\nint a\n#elif defined(A)\nlong long b\n#else\nchar c\n#endif", "int64_t b"),
        ("\ufeffint a,\r\n  int b", "int a, int b"),
    ],
)
def test_what_people_write(text, expected):
    assert ", ".join(f"{spell(param.type)} {param.name}" for param in prototype.parse(text).params) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("flaot* x", "flaot is not a known type"),
        ("struct S { FIELDS(a, b); int c; }; S s", "header="),
        ("struct S { FIELDS(); int c; }; S s", "header="),
        ("int a b", "at 'b': expected a comma"),
        ("int a, int a", "two parameters are named a"),
        ("int& n", "declare it as a pointer"),
        ("long double x", "is not a type"),
        ("short long x", "is not a type"),
        ("struct S { float a : 3; }; S s", "needs an integer type"),
        ("struct S { int a[N]; }; S s", "'N' is not an integer constant"),
        ("struct S { int a[1 << 40]; }; S s", "cannot have"),
        ("struct alignas(3) S { int a; }; S s", "not a power of two"),
        ("struct S { virtual void f(); int a; }; S s", "virtual function, needs a compiler.*header="),
        ("template <class T> struct S { T a; }; S<int> s", "the template S needs a compiler.*header="),
        ("#if WIDE\nlong a\n#endif", "#if needs a compiler.*header="),
        ("#ifdef WIDE\nlong a\n#endif", "#ifdef WIDE needs a compiler"),
        ("struct B { double d = 1; char c; }; struct S : B { char e; }; S s", "tail padding needs a compiler"),
        ("struct __align__(8) S { float4 a; }; S s", "lay out differently"),
        ("struct S { int a;\n#ifndef WIDE\n#else\nint b;\n#endif\n}; S s", "#ifndef WIDE needs a compiler"),
        ("void f() {\n#if A\n#define T int\n#endif\n} T t", "#if needs a compiler"),
        ("struct S { char a; } ALIGN(16); S s", "the macro ALIGN needs a compiler"),
        ("struct S { int b ALIGN(16); }; S s", "If it uses a macro.*header="),
        ("namespace a { struct P { int a; }; } namespace b { struct P { char a; }; } P p", "P is not a known type"),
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


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        ("struct P { static const int all; static constexpr int N = 2; int a[N]; double d; };", "a 0, d 8"),
        ("struct P { static P one; int a = 0; P() {} int f() const { return a; } private: char b{}; };", "a 0, b 4"),
        ("struct B { int a; char b; }; struct P : B { char a; };", "B::a 0, b 4, a 8"),
        ("struct B { B(); int a; char b; }; struct E {}; struct P : E, B { char c; };", "a 0, b 4, c 5"),
        ("struct P { char a; int b; } __attribute__((packed));", "a 0, b 1"),
        ("#pragma pack(push, 2)\nstruct P { char a; int b; };\n#pragma pack(pop)\n", "a 0, b 2"),
        ("struct P { char a; union { int i; struct { short x, y; }; }; };", "a 0, i 4, x 4, y 6"),
        ("struct P { bool a = 1 < 2, b = 3 > 2; bool c = 1 <= 2; int d = 3 > 2; };", "a 0, b 1, c 2, d 4"),
        ("struct P { int n; float complex; };", "n 0, complex 4"),
        ("using namespace std; struct P { char a; complex<float> b; };", "a 0, b 4"),
        ("using std::complex; struct P { char a; complex<double> b; };", "a 0, b 8"),
        ("struct __declspec(align(8)) Q { char a; }; struct P { char a; Q b; };", "a 0, b 8"),
        ("enum E { ALL = ~0ull }; struct P { E a; char b; };", "a 0, b 8"),
        (
            "enum class E { A, B, N }; struct P { int a[(int)E::N], b[static_cast<size_t>(E::N)], c; };",
            "a 0, b 8, c 16",
        ),
        ("struct P { int a; C10_HOST_DEVICE int f() const; CUTLASS_DEVICE P() {} int* GGML_RESTRICT b; };", "a 0, b 8"),
        ("struct P { char a; std::complex<float> b; char c; thrust::complex<float> d; };", "a 0, b 4, c 12, d 16"),
    ],
)
def test_pasted_structs(definition, expected):
    (param,) = prototype.parse(f"{definition} P p").params
    assert ", ".join(f"{field.name} {field.offset}" for field in param.type.fields) == expected


def test_the_kernels_own_declaration_is_chosen_from_several():
    text = "__global__ void k(int n) { if (n) { other(); } }\n__global__ void other(float x) {}"
    assert prototype.apply(signature(Opaque(4)), text).params[0].name == "n"


@pytest.mark.parametrize("folder", ["hopper", "direct", "portable"])
def test_the_shipped_kernels_need_no_parser(folder):
    """Importing it would slow a first call, so their headers keep to what the short cut reads."""
    text = sources.declarations("common/arguments.h", f"{folder}/arguments.h")
    text += ", ".join(f"const {name}* p{name}, {name} v{name}" for name in re.findall(r"struct (\w+)", text))
    assert plain.parse(text, Dialect()) == parser.parse(text, Dialect())


PLAIN_WORDS = "const unsigned long int float4 void S * a b [2] , ; { } struct"


@given(st.lists(st.sampled_from(PLAIN_WORDS.split()), max_size=8))
def test_the_short_cut_agrees_with_the_parser(words):
    text = "struct S { char c; double d[2]; }; " + " ".join(words)
    found = plain.parse(text, Dialect())
    assert found is None or found == parser.parse(text, Dialect())


def pointers(count, kind=None):
    params = tuple(Param(8 * index, 8, Pointer(), "object", kind=kind) for index in range(count))
    return Signature("k", params)


@pytest.mark.parametrize(
    "text",
    [
        "struct A { int *a, *b, *c, *spare; }; A a",
        "struct A { int* p[4]; }; A a",
        "struct A { int *b, *c, *d; }; int* a, A r",
    ],
)
def test_a_struct_stands_for_a_run_of_parameters(text):
    stated = pointers(3, "global_buffer")
    applied = prototype.apply(stated, text)
    assert applied.size == 24 and [param.offset for param in applied.as_stated().params] == [0, 8, 16]
    assert rc.explain(stated, text)


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        (None, "int *a, *b, *c, *spare;", "spare is past the last one, which only HIP allows"),
        ("global_buffer", "int *a, *b;", "has 1 parameters, and the object has 3"),
        ("global_buffer", "int* a; int n; int* c;", "no 4-byte parameter at n's offset"),
        ("global_buffer", "int* a; double d; int* c;", "for d, the prototype makes it a float"),
    ],
)
def test_a_struct_that_is_no_run_is_refused(kind, fields, words):
    with pytest.raises(rc.ArgumentError, match=words):
        prototype.apply(pointers(3, kind), f"struct A {{ {fields} }}; A a")


def test_a_struct_over_hand_written_metadata():
    stated = signature(*[Opaque(4)] * 4, names=("n", "pad", "x", "pad"))
    (param,) = prototype.apply(stated, "struct A { int n; int _p0; float* x; }; A a").params
    assert [(field.name, field.offset) for field in param.type.fields] == [("n", 0), ("x", 8)] and param.size == 16


def test_a_first_plan_imports_no_parser():
    program = (
        "import sys, rawconv as rc; "
        "rc.plan(rc.ConvProblem(n=1, c=64, k=64, size=(8, 8), filter=(3, 3), dtype='fp16'), rc.Device('cpu')); "
        "print(sorted({'bs4', 'cxxheaderparser', 'elftools'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(("kind", "offset"), [(None, 16), ("by_value", 32)])
def test_hip_aligns_a_vector_of_32_bytes_to_its_size(kind, offset):
    stated = Signature("k", (Param(0, offset + 32, Opaque(offset + 32), kind=kind),))
    assert prototype.apply(stated, "struct P { int n; double4 v; }; P p").params[0].type.fields[1].offset == offset
