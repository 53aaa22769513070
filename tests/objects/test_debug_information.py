import json
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest

import rawconv as rc
from rawconv.abi.spelling import spell
from rawconv.objects import bytemap
from rawconv.objects.emit.c_header import emit_c
from rawconv.objects.formats.elf import Elf
from rawconv.objects.records import json_listing
from rawconv.objects.variants import variants
from tests.objects import building

FIELDS = "int n 0, float* out 8, float[2] scale 16, int16_t mode 24, unsigned : 1 on 26, int i 28, float f 28"


def only_kernel(data):
    (kernel,) = rc.read(data).images[0].kernels.values()
    return kernel


def listed(param):
    return ", ".join(f"{spell(field.type)} {field.name} {field.offset}" for field in bytemap.leaves(param.type))


@pytest.mark.parametrize("kind", ["cubin", "ptx", "hsaco", "hsaco-unlinked"])
def test_names_types_and_fields(kind):
    code = rc.read(building.described(kind))
    for image in (code.images[0], pickle.loads(pickle.dumps(code.images[0]))):
        job, more = image.kernels["run"].explicit
        assert (job.name, job.type_source, more.name, spell(more.type)) == (
            "job",
            "debug information",
            "more",
            "const Base*",
        )
        assert listed(job) == FIELDS


def test_compressed_sections():
    packed = building.make(
        "ld.lld", "-shared", "--compress-debug-sections=zlib", "in.o", "-o", "out",
        inputs={"in.o": building.described("hsaco-unlinked")},
    )  # fmt: skip
    assert listed(only_kernel(packed).params[0]) == FIELDS


def test_a_class_that_clang_only_names_is_not_judged():
    source = (
        "struct Inner { Inner(); int a, b; }; struct P { Inner inner; float* y; }; __global__ void k(P p, Inner i) {}"
    )
    kernel = only_kernel(building.hsaco(building.GLOBAL + source, debug=("-g",)))
    result = rc.explain(kernel, bytes(24))
    assert result.unjudged == (("p.inner", 0, 8), ("i", 16, 8))


def test_a_parameter_named_pad_is_still_passed():
    kernel = only_kernel(building.described("ptx", "__global__ void k(int pad) {}"))
    assert kernel.params[0].name == "pad" and not kernel.params[0].is_automatic


def test_a_listing_does_not_read_it():
    program = (
        "import sys, rawconv as rc; kernels = rc.read(sys.stdin.buffer.read()).images[0].kernels; list(kernels); "
        "print('elftools' in sys.modules); kernels['run']; print('elftools' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], input=building.described("cubin"), capture_output=True)
    assert done.stdout.split() == [b"False", b"True"]


def test_a_launch_by_fields(device):
    code = rc.compile(
        building.DESCRIBED, target=device, options=["-g" if device.info.kind == "hip" else "-G"], warn=False
    )
    launch, out = device.load(code).kernel("run", strict=True)[1, 1], device.zeros(1)
    job = {"n": 1, "out": out, "scale": (0, 0.5), "mode": "NEGATED", "on": 1, "i": 2}
    more = device.array([4], "int32")
    launch(job=job, more=more)
    assert out.numpy()[0] == -4
    launch(job | {"mode": 0}, np.uint64(more.address))  # as a caller who knew only the sizes would
    assert out.numpy()[0] == 4
    with pytest.raises(rc.ArgumentError, match=r"at job\.out: got an int32 array, expected float32"):
        launch(job | {"out": more}, more)
    with pytest.raises(rc.ArgumentError, match="disagrees with the debug information: out is at offset 0"):
        device.load(code).kernel("run", "struct J { float* out; long n; char rest[16]; }; J job, void* more")


def test_a_guard_and_a_capture_see_the_pointer_inside(tmp_path):
    device = rc.Device("cpu")
    source = 'struct P { int n; float* y; }; extern "C" __global__ void k(P p) { p.y[p.n] = 1; }'
    launch, y = device.load(building.described("ptx", source)).kernel()[1, 1], device.zeros(4)
    with pytest.warns(UserWarning, match=r"p\.y .* is a raw address"):
        report = rc.guard(launch, struct.pack("i4xQ", 4, y.address), check=False)
    assert not report and "p.y" in str(report)
    rc.capture(tmp_path / "k.rcap", launch, {"n": 3, "y": y})
    assert rc.replay(tmp_path / "k.rcap", device=device)


def test_explain_sees_inside_and_says_what_it_cannot():
    packed = struct.pack("i4xQ2fhBxiQ", 1, 0x1234, 0, 0, -4, 1, 0, 0)
    result = rc.explain(only_kernel(building.described("cubin")), packed)
    assert "job.out is a pointer, but holds the small number 4660" in result.problems[0]
    assert "NEGATED (-4)" in str(result) and result.unjudged == (("job.i in a union", 28, 4),)

    blind = rc.explain(only_kernel(building.cubin(building.DESCRIBED)), packed)
    assert blind and blind.unjudged == (("#1", 0, 32), ("#2", 32, 8))
    assert "header=" in str(blind) and str(blind).endswith("40 bytes could be checked only for size.")


def test_the_listing_and_the_c_header_have_the_fields():
    code = rc.read(building.described("cubin"))
    (kernel,) = json.loads("".join(json_listing(code)))["images"][0]["kernels"]
    on = kernel["params"][0]["fields"][4]
    assert (on["name"], on["offset"], on["bits"]) == ("on", 26, {"shift": 0, "width": 1})
    assert "[out---" in bytemap.draw(code.images[0].kernels["run"])
    use = "\nfloat* out(run_args* args) { return args->job.out; }\n"
    assert building.make("gcc", "-c", "in.c", "-o", "out", inputs={"in.c": emit_c(variants(code, ["run"]), "k") + use})


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("float* y; long n;", "long n; float* y;", "moved! moved!"),
        ("int n; int m;", "int n; float m;", "retyped!"),
        ("int n; long w;", "int n; int extra; long w;", "inserted!"),
        ("int n; int m; long w;", "int n; long w;", "removed!"),
        ("int n; int m;", "int n; int rows;", "renamed"),
        ("int pad, padding;", "int padding, pad;", "moved! moved!"),
        ("char c; int n;", "char c, pad[3]; int n;", ""),
        ("struct { int a, b; } in[2];", "struct { int b, a; } in[2];", "moved! moved!"),
        ("struct Q { int a, b; }* q;", "struct Q { int b, a; }* q;", "moved! moved!"),
        ("unsigned a : 3, b : 4;", "unsigned a : 4, b : 4;", "retyped! moved!"),
        ("enum { A, B } e;", "enum { B, A } e;", "retyped! retyped!"),
        ("enum { A, B } e;", "enum { A, B, C } e;", ""),
        ("int pad[2], _0; float* _p;", "float pad[2], _0; int* _p;", "retyped! retyped! retyped!"),
        ("union { long a; };", "union { long a; float b; };", "inserted"),
    ],
)
def test_diff_compares_fields(old, new, expected):
    source = 'struct P {{ {} }}; extern "C" __global__ void k(P p) {{ ' + "p.q->a = 1;" * ("* q" in old) + " }}"
    result = rc.diff(*(building.described("ptx", source.format(fields)) for fields in (old, new)))
    assert " ".join(change.kind + "!" * change.breaking for change in result.changes) == expected
    assert not result.unjudged


def test_the_vendors_builds_of_one_source_do_not_differ():
    changes = rc.diff(building.described("cubin"), building.described("hsaco")).changes
    assert not [change for change in changes if change.kind != "bounds changed"]


def test_diff_says_what_it_cannot_see():
    source = "struct P {{ {} }}; __global__ void k(int n, P p) {{ p.y[0] = p.n; }}"
    old, new = (building.cubin(source.format(fields)) for fields in ("float* y; long n;", "long n; float* y;"))
    result = rc.diff(old, new)
    assert not result.changes and result.unjudged == {"_Z1ki1P": (("#2", 8, 16),)}
    assert "No ABI changes" not in str(result) and "--old-header" in str(result)
    assert str(rc.diff(old, old)).startswith("No ABI changes")


@pytest.mark.parametrize("kind", ["cubin", "hsaco"])
def test_damage_is_a_note(kind):
    data = bytearray(building.described(kind))
    (section,) = [each for each in Elf(memoryview(data), kind).sections if each.name == ".debug_info"]
    data[section.offset + 14 : section.offset + section.size // 2] = b"\x7f" * (section.size // 2 - 14)
    kernel = only_kernel(bytes(data))
    assert [param.size for param in kernel.explicit] == [32, 8] and kernel.params[0].type_source == "size only"
    assert "debug information is not used" in kernel.notes[0] and kernel.notes[0] in rc.explain(kernel, bytes(40)).notes


@pytest.mark.parametrize(
    ("step", "count", "words"),
    [
        ("struct S{1} {{ S{0} a; }};", 120, "nest deeper than the limit"),
        ("union S{1} {{ S{0} a, b; }};", 18, "members"),
    ],
)
def test_a_type_past_a_limit_is_a_note(step, count, words):
    source = "struct S0 { int n; };" + "".join(step.format(number, number + 1) for number in range(count))
    assert words in only_kernel(building.described("ptx", f"{source} __global__ void k(S{count} s) {{}}")).notes[0]


def test_diff_does_not_clear_what_a_pointer_leads_to_or_ptxs_words():
    source = """struct P {{ {} }}; __global__ void k(P* p) {{ *p->y = p->n; }}
    extern "C" __global__ void plain({}) {{ *y = n; }}"""
    sides = [source.format(f"{a}; {b};", f"{a}, {b}") for a, b in [("float* y", "long n"), ("long n", "float* y")]]
    unjudged = rc.diff(*map(building.ptx, sides)).unjudged
    assert {kernel: [span.name for span in spans] for kernel, spans in unjudged.items()} == {
        "_Z1kP1P": ["#1 leading to P"],
        "plain": ["#1 as a pointer or an integer", "#2 as a pointer or an integer"],
    }
    plain = rc.read(building.ptx(sides[0])).images[0].kernels["plain"]
    assert [span.offset for span in rc.explain(plain, struct.pack("QQ", 0x7F00 << 32, 0x1234)).unjudged] == [8]


def test_a_tuple_is_given_in_its_own_order_whatever_its_layout():
    """libstdc++ stores the elements backwards, each in a base that is named like these. CuTe chains them."""
    source = """
    template <unsigned long I, class T> struct _Head_base { T _M_head_impl; };
    struct Pair : _Head_base<1, int>, _Head_base<0, int> {};
    template <class T, class... R> struct ESO { T first_; ESO<R...> rest_; };
    template <class T> struct ESO<T> { T first_; };
    struct Packed : ESO<unsigned short*, int, int4*> {};
    extern "C" __global__ void k(Pair p, Packed q, int* y) { *y = p._Head_base<0, int>::_M_head_impl; }"""
    dev = rc.Device("cpu")
    kernel, y, x = dev.load(building.described("ptx", source)).kernel(), dev.zeros(1, "int32"), dev.zeros(8, "bfloat16")
    assert [field.name for field in kernel.params[0].type.fields] == ["item1", "item0"]
    assert [(each.name, each.offset) for each in kernel.params[1].type.fields][1:] == [("item1", 8), ("item2", 16)]
    kernel[1, 1]((7, 8), (x, 1, x), y)
    assert y.numpy()[0] == 7


@pytest.mark.parametrize("text", ["int* b, int* a", "struct S { int *b, *a; }; S s"])
def test_a_prototype_that_exchanges_the_kernels_names_is_pointed_out(text):
    module = rc.Device("cpu").load(building.described("ptx", 'extern "C" __global__ void k(int* a, int* b) {}'))
    with pytest.warns(UserWarning, match="b is at offset 0 in the prototype, but the kernel's b is at 8"):
        module.kernel("k", text)
    assert len(rc.explain(module.kernel("k"), text).problems) == 2
