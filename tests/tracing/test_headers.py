"""The tracers' numbers and layouts against the vendors' headers, as a compiler reads them."""

import re
import struct

import pytest

from rawconv.drivers.cuda import api, cupti, nvrtc
from rawconv.drivers.hip import tracer
from tests.amd.rig import toolchain
from tests.amd.rig.installation import installed
from tests.amd.test_headers import HEADERS

GRID = "gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ sharedMemBytes"


def dim(*names):
    return " ".join(f"{name}.{axis}" for name in names for axis in "xyz")


def places(layout, kind, fields, start=0):
    """What C must say of each field, for `layout` to read it."""
    codes = "".join(code * int(count or 1) for count, code in re.findall(r"(\d*)([a-zA-Z])", layout.format))
    found = [(struct.calcsize(f"<{codes[:at]}"), struct.calcsize(code)) for at, code in enumerate(codes) if code != "x"]
    expressions = {}
    for name, (offset, size) in zip(fields.split(), found, strict=True):
        expressions |= {f"offsetof({kind}, {name})": start + offset, f"sizeof((({kind} *)0)->{name})": size}
    return expressions


def assert_the_compiler_agrees(folder, includes, expected, *flags):
    assertions = "".join(f'static_assert({text} == {value}, "");\n' for text, value in expected.items())
    (folder / "check.cpp").write_text(f"#include <cstddef>\n{includes}\n{assertions}")
    toolchain.run("c++", "-w", "-fsyntax-only", *flags, folder / "check.cpp")


def test_cupti(tmp_path):
    expected = {f"CUPTI_DRIVER_TRACE_CBID_{call.name}": call.value for call in cupti.Call}
    expected |= {name: value for name, value in vars(cupti).items() if name.startswith("CUPTI_")}
    expected |= {f"CU_GRAPH_NODE_TYPE_{kind.name}": kind.value for kind in api.NodeType}
    expected |= places(
        cupti.CALLBACK_DATA, "CUpti_CallbackData", "callbackSite functionParams functionReturnValue context"
    )
    for call in ("cuLaunchKernel", "cuLaunchKernel_ptsz", "cuLaunchCooperativeKernel"):
        expected |= places(cupti.LAUNCH_KERNEL, f"{call}_params", f"f {GRID} hStream kernelParams")
    expected |= places(cupti.LAUNCH_KERNEL_EX, "cuLaunchKernelEx_params", "config f kernelParams extra")
    expected |= places(cupti.LAUNCH_CONFIG, "CUlaunchConfig", f"{GRID} hStream attrs numAttrs")
    expected |= places(cupti.LAUNCH_ATTRIBUTE, "CUlaunchAttribute", f"id {dim('value.clusterDim')}")
    for node in ("CUDA_KERNEL_NODE_PARAMS_v2", "CUDA_KERNEL_NODE_PARAMS_v3"):
        expected |= places(cupti.KERNEL_NODE, node, f"func {GRID} kernelParams extra kern")
    expected |= {
        "CUPTI_API_ENTER": 0,
        "offsetof(cuLaunchKernel_params, extra)": cupti.LAUNCH_KERNEL.size,
        "sizeof(CUlaunchAttribute)": cupti.LAUNCH_ATTRIBUTE.size,
        "offsetof(CUgraphNodeParams, kernel)": cupti.NODE_PARAMS_UNION,
    }
    assert_the_compiler_agrees(tmp_path, "#include <cupti.h>", expected, f"-I{nvrtc.toolkit_includes()[0]}")


@pytest.mark.parametrize("major", [6, 7])
def test_hip(tmp_path, major):
    part, include, _ = HEADERS[major]
    newer = (
        tracer.Call.hipGraphInstantiateWithParams,
        tracer.Call.hipLaunchKernelExC,
        tracer.Call.hipDrvLaunchKernelEx,
    )
    expected = {f"HIP_API_ID_{call.name}": call.value for call in tracer.Call if major > 6 or call not in newer}
    expected["sizeof(hip_api_data_t)"] = tracer.API_DATA_SIZE
    sizes = " ".join(f"{scope}WorkSize{axis}" for scope in ("global", "local") for axis in "XYZ")
    for layout, call, fields in [
        (tracer.MODULE_LAUNCH, "hipModuleLaunchKernel", f"f {GRID} stream kernelParams extra"),
        (tracer.EXT_MODULE_LAUNCH, "hipExtModuleLaunchKernel", f"f {sizes} sharedMemBytes hStream kernelParams extra"),
        (
            tracer.LAUNCH,
            "hipLaunchKernel",
            f"function_address {dim('numBlocks', 'dimBlocks')} args sharedMemBytes stream",
        ),
        (
            tracer.COOPERATIVE_LAUNCH,
            "hipLaunchCooperativeKernel",
            f"f {dim('gridDim', 'blockDimX')} kernelParams sharedMemBytes stream",
        ),
        (tracer.MADE_FROM, "hipModuleGetFunction", "function module kname"),
    ]:
        members = " ".join(f"args.{call}.{field}" for field in fields.split())
        expected |= places(layout, "hip_api_data_t", members, tracer.ARGUMENTS)
    node = f"{dim('blockDim')} extra func {dim('gridDim')} kernelParams sharedMemBytes"
    expected |= places(tracer.KERNEL_NODE, "hipKernelNodeParams", node)
    expected |= {f"hipGraphNodeType{kind.name}": kind.value for kind in tracer.NodeType}
    includes = "".join(
        f"#include <hip/{name}.h>\n" for name in ("hip_runtime", "hip_deprecated", "amd_detail/hip_prof_str")
    )
    assert_the_compiler_agrees(tmp_path, includes, expected, "-D__HIP_PLATFORM_AMD__", f"-I{installed(part) / include}")
