import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rawconv as rc
from rawconv import storage
from rawconv.drivers.cuda import nvrtc

VALUE = 'extern "C" __global__ void value(int* out) { *out = VALUE; }\n'


def result(device, code):
    out = device.zeros(1, "int32")
    device.load(code).kernel()[1, 1](out)
    return out.numpy()[0]


def test_defines_from_many_threads(device):
    with ThreadPoolExecutor(3) as pool:
        codes = list(pool.map(lambda value: rc.compile(VALUE, target=device, defines={"VALUE": value}), (5, 6, True)))
    assert [result(device, code) for code in codes] == [5, 6, 1]


def test_templates_are_found_as_they_were_written(device, build):
    source = "typedef short word; template <class T, int N> __global__ void add(T* x) { *x += N; }"
    for _ in range(2):  # compiled, then from the cache
        module, x = build(source, names=["add<word, 1 + 2>", "add<float, 1>"]), device.zeros(1, "int16")
        module.kernel("add<word, 1 + 2>")[1, 1](x)
        assert x.numpy()[0] == 3


def test_a_changed_header_is_noticed(device, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "outer.h").write_text('#include "inner.h"')
    (tmp_path / "kernel.cu").write_text('#include "deep/outer.h"\n' + VALUE)
    by_macro = '#define HEADER "deep/inner.h"\n#include HEADER\n' + VALUE
    for value in (1, 2):
        (tmp_path / "deep" / "inner.h").write_text(f"#define VALUE {value}")
        assert result(device, rc.compile(tmp_path / "kernel.cu", target=device)) == value
        assert result(device, rc.compile(by_macro, target=device, include_dirs=[tmp_path])) == value


def test_the_cache_is_used_and_survives_damage(monkeypatch, tmp_path):
    monkeypatch.setenv("RAWCONV_CACHE", str(tmp_path))
    calls, real = [], nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda *args, **options: calls.append(1) or real(*args, **options))

    def build(target="sm_80"):
        return rc.compile(VALUE, target=target, defines={"VALUE": 1}).images[0].data

    assert (build(), len(calls)) == (build(), 1)
    (entry,) = (tmp_path / "compiled-v1").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert b"ret;" in build()
    assert b"sm_86" in build("sm_86")
    assert len(calls) == 3


def test_a_stored_entry_is_still_read(monkeypatch):
    monkeypatch.setenv("RAWCONV_CACHE", str(Path(__file__).parents[1] / "fixtures" / "formats"))
    monkeypatch.setattr(storage, "cache_key", lambda *parts: "entry")
    code = rc.compile("not compiled;", target="sm_80")
    assert (code.aliases, list(code.images[0].kernels)) == ({"f<1>": "_Z1fILi1EEvv"}, ["_Z1fILi1EEvv"])


@pytest.mark.parametrize("output", ["ptx", "cubin"])
def test_a_named_target_needs_no_gpu(output):
    source = "#include <cstdint>\n#include <cuda_fp16.h>\n__global__ void f(__half h, std::uint8_t* out) { *out = h; }"
    (image,) = rc.compile(source, target="sm_90a", output=output).images
    (signature,) = image.kernels.values()
    assert (image.format, image.target, [param.offset for param in signature.params]) == (output, "sm_90a", [0, 8])


def test_an_error_carries_the_log(device):
    with pytest.raises(rc.CompileError, match=r"(?s)mine\.cu.*VALUE"):
        rc.compile(VALUE, target=device, filename="mine.cu")


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("kernel.cu", {}, "pathlib.Path"),
        (np.zeros(1), {}, "expected source text"),
        (VALUE, {"target": "h100"}, "as the target"),
        (VALUE, {"output": "hsaco"}, "expected 'ptx' or 'cubin'"),
        (VALUE, {"defines": ["VALUE=1"]}, "expected a dict"),
    ],
)
def test_misuse_is_refused(source, options, words):
    with pytest.raises(rc.ArgumentError, match=words):
        rc.compile(source, **{"target": "sm_80"} | options)


def test_what_the_compiler_prints_is_a_warning(monkeypatch, tmp_path, recwarn):
    monkeypatch.setenv("RAWCONV_CACHE", str(tmp_path))
    unused = "__global__ void f() { int forgotten; }"
    rc.compile(unused, target="sm_80", warn=False)
    rc.compile("__global__ void f() {}", target="sm_80")
    assert not recwarn.list
    with pytest.warns(UserWarning, match=r"(?s)compiling mine.cu for sm_80:.*forgotten"):
        rc.compile(unused, target="sm_80", filename="mine.cu")


def test_a_device_may_be_named_and_lists_may_be_none():
    code = rc.compile(VALUE, target="cpu", defines={"VALUE": 7}, include_dirs=None, options=None, names=None)
    assert result(rc.Device("cpu"), code) == 7


def test_a_host_header_gets_advice():
    with pytest.raises(rc.CompileError, match=r"(?s)stdio\.h.*Remove the #include"):
        rc.compile("#include <stdio.h>", target="sm_80")
    builtins = '__global__ void f(float* x) { memcpy(x, x + 1, 4); assert(*x); printf("%f", expf(*x)); }'
    assert rc.compile(builtins, target="sm_80").images


def test_source_is_not_taken_for_a_path(device):
    with pytest.raises(rc.ArgumentError, match=r"rc\.compile"):
        device.load(VALUE)


WITH_HOST_TYPES = """
struct Job { int n; CUtensorMap map; };
__global__ void k(const __grid_constant__ Job job, int64_t* a, uint64_t b, uintptr_t c, intmax_t d, int_fast16_t e,
                  std::int_least64_t f, CUdeviceptr g, int8_t h) { *a = INT64_MAX - UINT32_MAX + INT8_MIN; }"""
TOOLKIT_HEADERS = ["cuda/std/cstdint", "cuda_pipeline.h", "cuda_awbarrier.h", "cooperative_groups.h", "cuda/barrier"]


@pytest.mark.parametrize("order", [1, -1])
def test_the_stand_in_headers_give_nvccs_abi(order):
    """The symbol and the places are those that nvcc 13.0 gives this source on Linux."""
    includes = "".join(f"#include <{name}>\n" for name in ["cuda.h", "cstdint", *TOOLKIT_HEADERS][::order])
    with warnings.catch_warnings(action="error"):
        code = rc.compile(includes + WITH_HOST_TYPES, target="sm_90", output="cubin")
    ((symbol, kernel),) = code.images[0].kernels.items()
    assert symbol == "_Z1k3JobPlmmlllya"
    assert [(param.offset, param.size) for param in kernel.params[:2]] == [(112, 256), (368, 8)]


def test_source_that_needs_int64_t_to_be_long_long_still_compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("RAWCONV_CACHE", str(tmp_path))  # a result from the cache has no warning
    source = "#include <stdint.h>\n__global__ void f(uint64_t* sum) { atomicAdd(sum, (uint64_t)1); }"
    with pytest.warns(UserWarning, match="only with int64_t as long long"):
        assert list(rc.compile(source, target="sm_80").images[0].kernels) == ["_Z1fPy"]


def test_a_chip_that_nvrtc_does_not_know_gets_older_ptx():
    source, newest = "__global__ void f() {}", nvrtc.known_sms()[-1]
    assert rc.compile(source, target=f"sm_{newest + 6}").images[0].target == f"sm_{newest}"
    for target, output in [(f"sm_{newest + 6}", "cubin"), (f"sm_{newest + 6}a", "ptx"), ("sm_35", "ptx")]:
        with pytest.raises(rc.CompileError, match=f"does not know {target}: its targets are sm_"):
            rc.compile(source, target=target, output=output)


def test_int64_t_is_the_hosts_under_either_vendors_compiler(device):
    includes = "#include <cstdint>\n" + "#include <hip/hip_runtime.h>\n" * device.info.is_amd
    code = rc.compile(includes + "__global__ void k(int64_t*, std::uint64_t, std::size_t) {}", target=device)
    assert list(code.images[0].kernels) == ["_Z1kPlmm"]


def test_the_stand_in_headers_decide_conditions_as_nvccs_do():
    source = """#include <cstdint>
    #include <cuda.h>
    #if CUDA_VERSION >= 12000 && UINTPTR_MAX > UINT32_MAX && SIZE_MAX == UINT64_MAX && INTMAX_MIN < INT32_MIN
    __global__ void k(decltype(INT64_MAX), decltype(UINT64_C(1)), decltype(UINT32_C(1)), std::size_t) {}
    #endif"""
    assert list(rc.compile(source, target="sm_80").images[0].kernels) == ["_Z1klmjm"]
