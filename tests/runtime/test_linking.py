"""`rc.link`, on what nvcc and NVRTC make, and what is said of an object that was not linked."""

import functools
import json

import numpy as np
import pytest
from click.testing import CliRunner

import rawconv as rc
from rawconv.cli.main import main
from rawconv.objects.symbols import symbols_of
from tests.objects import building

# Both have a private `twice` and a private `table`, and both instantiate `larger`.
SHARED = """
static __device__ __noinline__ float twice(float v) { return v * FACTOR; }
static __device__ float table[2] = {FACTOR, 1};
template <class T> __device__ __noinline__ T larger(T a, T b) { return a > b ? a : b; }
"""
CALLER = f"""#define FACTOR 2 {SHARED}
extern __device__ float helper(float); extern __device__ int offset; extern __shared__ float spare[];
namespace tune {{ __constant__ float gain[3] = {{1, 10, 100}}; }}
extern "C" __global__ void k(float* y) {{
  table[1] = 0; *y = larger(helper(twice(tune::gain[1])), 0.f) + offset + table[int(*y)];
}}"""
HELPER = f"""#define FACTOR 3 {SHARED}
__device__ int offset = 1000;
__device__ float helper(float v) {{ table[1] = v; return larger(twice(v), 0.f) + table[v < 0]; }}"""
RESULT = 10 * 2 * 3 + 3 + 1000 + 2


@functools.cache
def by_nvcc(source, *options):
    return building.make("nvcc", *options, "in.cu", "-o", "out", inputs={"in.cu": source})


def relocatable(source, output="ptx", target="sm_80"):
    return rc.compile(source, target=target, output=output, options=["-rdc=true", "-lineinfo"], warn=False)


def result_of(device, code):
    y = device.zeros(1)
    device.load(code).kernel("k")[1, 1](y)
    return y.numpy()[0]


@pytest.fixture
def nvidia(device):
    if not device.info.target.startswith("sm_"):
        pytest.skip("rc.link is for NVIDIA's objects")
    return device


def test_linked_ptx_runs(nvidia):
    assert result_of(nvidia, rc.link([relocatable(CALLER), relocatable(HELPER)], target=nvidia)) == RESULT


def test_the_ptx_joined_for_the_cpu_device_assembles():
    (image,) = rc.link([relocatable(CALLER), relocatable(HELPER)], target="cpu").images
    cubin = building.make("ptxas", "-arch=sm_80", "in.ptx", "-o", "out", inputs={"in.ptx": image.data})
    assert list(rc.read(cubin).images[0].kernels) == ["k"]


def test_linked_lto_ir_runs(nvidia):
    objects = [by_nvcc(source, "-gencode=arch=compute_80,code=lto_80", "-dc") for source in (CALLER, HELPER)]
    assert result_of(nvidia, rc.link(objects, target=nvidia)) == RESULT


@pytest.mark.parametrize("form", ["cubin", "archive", "fatbin", "ltoir"])
def test_each_kind_of_input_links_with_no_gpu(form, tmp_path, device):
    flags = {"cubin": ["-cubin"], "archive": ["-c"], "fatbin": ["-fatbin"], "ltoir": ["-ltoir", "-dlto"]}[form]
    data = by_nvcc(HELPER, "-arch=sm_90", "-rdc=true", *flags)
    (tmp_path / "helper").write_bytes(building.archive({"helper.o": data}) if form == "archive" else data)
    linked = rc.link([relocatable(CALLER, "cubin", "sm_90"), tmp_path / "helper"], target="sm_90")
    (image,) = linked.images
    assert (image.format, image.target, list(image.kernels), symbols_of(image).undefined) == (
        "cubin",
        "sm_90",
        ["k"],
        (),
    )
    if (device.info.kind, device.info.target) == ("cuda", "sm_90"):
        assert result_of(device, linked) == RESULT


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_a_missing_or_repeated_definition_is_named(target):
    with pytest.raises(rc.CompileError, match="helper"):
        rc.link([relocatable(CALLER)], target=target)
    with pytest.raises(rc.CompileError, match=r"offset|helper"):
        rc.link([relocatable(CALLER), relocatable(HELPER), relocatable(HELPER)], target=target)


@pytest.mark.parametrize("output", ["ptx", "cubin"])
def test_an_unlinked_object_names_what_it_lacks(nvidia, output):
    if output == "cubin" and nvidia.info.emulated:
        pytest.skip("the CPU device runs PTX")
    with pytest.raises(rc.LoadError, match=r"(?s)helper\(float\).*rc\.link"):
        nvidia.load(relocatable(CALLER, output, nvidia.info.target)).kernel("k")


@pytest.mark.parametrize("output", ["ptx", "cubin"])
def test_inspect_lists_variables_and_undefined_symbols(output, tmp_path):
    (tmp_path / "k").write_bytes(relocatable(CALLER, output).images[0].data)
    (image,) = json.loads(CliRunner().invoke(main, ["inspect", str(tmp_path / "k"), "--json"]).stdout)["images"]
    assert sorted(image["undefined"]) == ["_Z6helperf", "offset"]
    assert {"name": "_ZN4tune4gainE", "size": 12, "space": "constant"} in image["variables"]
    text = CliRunner().invoke(main, ["inspect", str(tmp_path / "k")]).stdout
    assert "tune::gain" in text and "helper(float)" in text


def test_the_symbols_of_an_amd_object():
    source = """__attribute__((device)) int count[3]; __attribute__((device)) float helper(float);
    extern "C" __attribute__((global)) void k(float* y) { *y = helper(count[1]); }"""
    found = symbols_of(rc.read(building.hsaco(source, linked=False)).images[0])
    assert (found.variables, found.undefined) == ((("count", 12, "device"),), ("_Z6helperf",))


def test_a_variable_goes_by_its_name_in_cpp(nvidia):
    source = """namespace a { __device__ int n = 1; __device__ int only = 2; } namespace b { __device__ int n = 3; }
    template <class T, int N> __device__ T boxed = N;
    extern "C" __global__ void k(float* y) { *y = a::n + a::only + b::n + boxed<int, 4>; }"""
    module = nvidia.load(rc.compile(source, target=nvidia))
    values = [module.variable(name, "int32").numpy() for name in ("a::n", "only", "::b::n", "boxed<int,4>")]
    assert np.concatenate(values).tolist() == [1, 2, 3, 4]
    with pytest.raises(rc.LoadError, match="2 variables named 'n': a::n, b::n"):
        module.variable("n")
    with pytest.raises(rc.LoadError, match=r"It has .*a::n, a::only"):
        module.variable("absent")


def test_the_cpu_device_takes_only_the_members_that_are_needed():
    unused = "extern __device__ int absent(); __device__ int unused() { return absent(); }"
    caller, *members = (relocatable(source).images[0].data for source in (CALLER, unused, HELPER))
    library = building.archive({f"{number}.ptx": data for number, data in enumerate(members)})
    device = rc.Device("cpu")
    assert result_of(device, rc.link([library, caller], target=device)) == RESULT
