import json
import shutil
import struct

import pytest
from click.testing import CliRunner

import rawconv as rc
from rawconv.cli.main import main
from rawconv.runtime.headers import probing
from tests.objects import building

HEADER = """#pragma once
#include <stddef.h>
#include "parts/shape.h"
namespace app {
template <class T> struct Job { Shape shape; T* out; T scale[WIDTH]; };
struct Item { int id; float weight; };
template <class T> __global__ void scale(Job<T> job, const Item* items, int n = 1);
}
extern "C" __global__ void plain(app::Job<float> job, int /* unused */);
"""
SOURCE = """#include "job.h"
struct Private;
template <class T> __global__ void app::scale(Job<T> j, const Item* i, int n) {
  *j.out = j.scale[1] * j.shape.rows + n;
}
template __global__ void app::scale<float>(Job<float>, const Item*, int);
extern "C" __global__ void plain(app::Job<float> job, int) { *job.out = job.shape.columns; }
extern "C" __global__ void undeclared(app::Job<float> job) { *job.out = job.shape.rows; }
__global__ void partly(app::Item item, Private*) {}
struct Local { int n; };
__global__ void other(Local) {}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a project")
    (folder / "include/parts").mkdir(parents=True)
    (folder / "include/parts/shape.h").write_text("struct Shape { int rows, columns; };")
    (folder / "job.h").write_text(HEADER)
    return {"header": folder / "job.h", "include_dirs": [folder / "include"], "defines": {"WIDTH": 2}}


@pytest.fixture(scope="module")
def code(device, project):
    folders = [*project["include_dirs"], project["header"].parent]
    source = SOURCE.replace('#include "job.h"', HEADER.replace("#include <stddef.h>", "").replace("#pragma once", ""))
    return rc.compile(source, target=device, include_dirs=folders, defines=project["defines"])


@pytest.mark.parametrize(
    ("name", "prototype", "others", "expected"),
    [
        ("scale<float>", None, {"items": None, "n": 1}, 7),
        ("scale<float>", "Job<float> job, const Item* all, int count", {"all": None, "count": 1}, 7),
        (
            "scale<float>",
            "template <class T> __global__ void scale(Job<T> job, const Item* i, int k)",
            {"i": None, "k": 1},
            7,
        ),
        ("undeclared", "using J = app::Job<float>; J job", {}, 3),
    ],
)
def test_a_launch_by_fields(device, code, project, name, prototype, others, expected):
    kernel, out = device.load(code).kernel(name, prototype, strict=True, **project), device.zeros(1)
    kernel[1, 1](job={"shape": {"rows": 3, "columns": 5}, "out": out, "scale": (0, 2)}, **others)
    assert out.numpy()[0] == expected


def test_an_unmangled_kernel_is_found_in_the_header(device, code, project):
    module = device.load(code)
    assert [param.name for param in module.kernel("plain", **project).params] == ["job", None]
    assert module.kernel("scale<float>", **project).params[1].type.pointee.fields[1].name == "weight"
    with pytest.raises(rc.CompileError, match=r"job\.h does not declare it.\s+Give a prototype"):
        module.kernel("undeclared", **project)


def test_what_the_header_lacks(device, code, project):
    assert [field.name for field in device.load(code).kernel("partly", **project).params[0].type.fields] == [
        "id",
        "weight",
    ]
    with pytest.raises(rc.CompileError, match=r"(?s)did not compile with job\.h.*Local"):
        device.load(code).kernel("other", **project)
    kernels = rc.with_header(code, **project).images[0].kernels
    assert "job.h does not define" in kernels["_Z5other5Local"].notes[0]


def test_another_header_is_named(device, code, project):
    with pytest.raises(rc.ArgumentError, match=r"(?s)job\.h is not the header.*makes it 32 bytes, and the object 24"):
        device.load(code).kernel("scale<float>", **project | {"defines": {"WIDTH": 4}})


def test_another_alignment_is_named(tmp_path):
    code = building.cubin("struct P { long a; }; __global__ void k(int n, P p) {}")
    (tmp_path / "p.h").write_text("struct P { int a, b; };")
    with pytest.raises(rc.ArgumentError, match="puts argument 2 at offset 4, and the object at 8"):
        rc.with_header(code, tmp_path / "p.h").images[0].kernels["_Z1ki1P"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"header": "missing.h"}, "missing.h does not exist"),
        ({"header": "struct P { int n; };"}, "Text goes in the prototype"),
        ({"header": 3}, "expected a path"),
        ({"include_dirs": ["."]}, "give header= too"),
    ],
)
def test_bad_options(device, code, options, words):
    with pytest.raises(rc.ArgumentError, match=words):
        device.load(code).kernel("plain", **options)


def field_names(code, header, **options):
    (kernel,) = rc.with_header(code, header, **options).images[0].kernels.values()
    return [field.name for field in kernel.params[0].type.fields]


@pytest.mark.parametrize("include", ['#include "inner.h"', '#define NAME "inner.h"\n#include NAME'])
def test_the_result_is_cached_until_a_file_changes(tmp_path, monkeypatch, include):
    code = building.cubin("struct P { int a, b; }; __global__ void k(P p) {}")
    (tmp_path / "outer.h").write_text(include)
    compiled, compile_probe = [], probing._compile
    monkeypatch.setattr(probing, "_compile", lambda *args: compiled.append(args) or compile_probe(*args))
    for names in (["a", "b"], ["first", "second"]):
        (tmp_path / "inner.h").write_text(f"struct P {{ int {', '.join(names)}; }};")
        assert [field_names(code, tmp_path / "outer.h") for _ in range(2)] == [names, names]
    assert len(compiled) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("build", [building.cubin, lambda source: building.hsaco(building.GLOBAL + source)])
def test_a_header_as_editors_save_it(tmp_path, encoding, build):
    (tmp_path / "p.h").write_bytes("#pragma once\r\n// größe\r\nstruct P { int a, b; };".encode(encoding))
    assert field_names(build("struct P { int a, b; }; __global__ void k(P p) {}"), tmp_path / "p.h") == ["a", "b"]


@pytest.mark.parametrize(
    "definition",
    [
        "#include <utility>\nstruct P : std::pair<char, char> { char rest[7]; };",
        "struct P { char first; long rest; } __attribute__((packed));",
    ],
)
def test_nvcc_takes_what_nvrtc_would_refuse_or_misread(tmp_path, definition):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc on the PATH")
    (tmp_path / "p.h").write_text(definition)
    names = field_names(building.cubin("struct P { char c[9]; }; __global__ void k(P p) {}"), tmp_path / "p.h")
    assert (names[0], names[-1]) == ("first", "rest")


def cli(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def test_the_command_line(tmp_path):
    source = "struct P {{ {} }};"
    for side, fields in {"old": "float* y; COUNT n;", "new": "COUNT n; float* y;"}.items():
        (tmp_path / f"{side}.h").write_text(source.format(fields))
        kernel = "__global__ void k(P p) { *p.y = p.n; }"
        (tmp_path / f"{side}.ptx").write_bytes(building.ptx(source.format(fields).replace("COUNT", "long") + kernel))
    old, new, flags = tmp_path / "old.ptx", tmp_path / "new.ptx", ["-I", tmp_path, "-DCOUNT=long"]

    listing = json.loads(cli("inspect", old, "--header", "old.h", *flags, "--json").stdout)
    assert [field["name"] for field in listing["images"][0]["kernels"][0]["params"][0]["fields"]] == ["y", "n"]
    explained = cli("inspect", old, "--header", "old.h", *flags, "--hex", struct.pack("Qq", 0x1234, 1).hex())
    assert explained.exit_code == 1 and "#1.y is a pointer, but holds the small number" in explained.stdout
    compared = cli("diff", old, new, "--old-header", "old.h", "--new-header", "new.h", *flags)
    assert compared.exit_code == 1 and "field y moved from offset 0 to offset 8" in compared.stdout
    ran = cli(
        "run", old, "k", "p.y=out:1", "p.n=3", "-g1", "-b1", "-p", "P p", "--header", "old.h", *flags, "--device", "cpu"
    )
    assert ran.exit_code == 0, ran.output

    generated = {}
    exec(cli("inspect", old, "--header", "old.h", *flags, "--emit", "python").stdout, generated)
    device = rc.Device("cpu")
    y = device.zeros(1)
    generated["K"](device.load(old))[1, 1]({"y": y, "n": 3})
    assert y.numpy()[0] == 3


def test_one_header_for_both_sides_clears_nothing(tmp_path):
    (tmp_path / "p.h").write_text("struct P { float* y; long n; };")
    source = "struct P {{ {} }}; __global__ void k(P p) {{ *p.y = p.n; }}"
    old, new = (
        rc.with_header(building.ptx(source.format(fields)), tmp_path / "p.h")
        for fields in ("float* y; long n;", "long n; float* y;")
    )
    assert rc.diff(old, new).unjudged == {"_Z1k1P": (("#1 by one header for both", 0, 16),)}
    (note,) = rc.explain(new.images[0].kernels["_Z1k1P"], struct.pack("Qq", 0x7F00 << 32, 1)).notes
    assert "the object confirms only each argument's offset and size" in note


def test_each_type_that_the_header_has_is_used(tmp_path):
    """CUB names an inline namespace after a build's targets. N is what users call a macro."""
    (tmp_path / "p.h").write_text("inline namespace CUB_300001_SM_750 { struct P { int a[N]; }; }")
    source = """inline namespace CUB_200800_SM_800_900 { struct P { int a[2]; }; } struct Own { int n; };
    template <class F> __global__ void k(P, Own, F) {}
    inline __device__ auto make(int n) { return [n] { return n; }; }
    template __global__ void k(P, Own, decltype(make(0)));"""
    code = rc.compile(source, target="sm_80", warn=False)
    with pytest.warns(UserWarning, match="as in #3|the type of #2"):
        kernel = rc.Device("cpu").load(code).kernel(header=tmp_path / "p.h", defines={"N": 2}).signature
    assert kernel.params[0].type.fields[0].type.count == 2
    assert kernel.notes[0].endswith("as in #3") and kernel.notes[1] == "p.h does not define the type of #2"


def test_a_header_that_only_compiles_as_cpp17(tmp_path):
    (tmp_path / "p.h").write_text("struct P { int concept, requires; };")
    code = building.hsaco(building.GLOBAL + "struct P { int a, b; }; __global__ void k(P p) {}")
    assert field_names(code, tmp_path / "p.h") == ["concept", "requires"]


def test_a_hip_source_file_serves_as_the_header(tmp_path):
    definition = "struct P { int a, b; }; __global__ void k(P p)"
    (tmp_path / "k.hip").write_text(f"{definition} {{ int2 v; v.x = p.a + threadIdx.x; __syncthreads(); }}")
    assert field_names(building.hsaco(f"{building.GLOBAL}{definition} {{}}"), tmp_path / "k.hip") == ["a", "b"]
