"""Our constants, structs and prototypes against cuda-python and the toolkit's cuda.h."""

import ctypes
import re

import pytest
from cuda.bindings import driver

from rawconv.drivers.cuda import api, nvrtc

ENUMS = [
    (api.Status, driver.CUresult, "CUDA_ERROR_"),
    (api.DeviceAttribute, driver.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_"),
    (api.FunctionAttribute, driver.CUfunction_attribute, "CU_FUNC_ATTRIBUTE_"),
    (api.LaunchAttributeId, driver.CUlaunchAttributeID, "CU_LAUNCH_ATTRIBUTE_"),
    (api.TensorMapElement, driver.CUtensorMapDataType, "CU_TENSOR_MAP_DATA_TYPE_"),
    (api.AddressMode, driver.CUaddress_mode, "CU_TR_ADDRESS_MODE_"),
    (api.FilterMode, driver.CUfilter_mode, "CU_TR_FILTER_MODE_"),
]
EIGHT_BYTES = {"size_t", "CUdeviceptr", "unsigned long long", "CUmemGenericAllocationHandle"}
HANDLES = {
    "CUarray",
    "CUtexObject",
    "CUsurfObject",
    "CUcontext",
    "CUstream",
    "CUevent",
    "CUmodule",
    "CUfunction",
    "CUgraph",
    "CUgraphExec",
    "CUgraphNode",
    "CUkernel",
    "CUlibrary",
}


@pytest.mark.parametrize(("ours", "theirs", "prefix"), ENUMS)
def test_enums(ours, theirs, prefix):
    assert {member.name: member.value for member in ours} == {
        m.name: getattr(theirs, prefix + m.name).value for m in ours
    }


def test_constants():
    theirs = {name: member.value for kind in vars(driver).values() for name, member in members(kind).items()}
    theirs |= {name.removesuffix("_AS_INT"): value for name, value in vars(driver).items() if name.endswith("_AS_INT")}
    theirs |= {name: value for name, value in vars(driver).items() if name.startswith("CU_TRSF_")}
    ours = {name: value for name, value in vars(api).items() if name.startswith("CU_")}
    ours |= {f"CU_TENSOR_MAP_SWIZZLE_{size}B": value for size, value in api.SWIZZLES.items()}
    ours |= {f"CU_TENSOR_MAP_L2_PROMOTION_L2_{size}B": value for size, value in api.L2_PROMOTIONS.items()}
    ours = {re.sub("(L2_)?(?<=_)0B$", "NONE", name): value for name, value in ours.items()}
    assert ours == {name: theirs[name] for name in ours}


def members(kind):
    return getattr(kind, "__members__", {}) if isinstance(kind, type) else {}


def test_the_launch_structs():
    attributes = (api.CUlaunchAttribute * 2)()
    attributes[1].id = api.LaunchAttributeId.CLUSTER_DIMENSION
    attributes[1].value[:3] = (2, 3, 4)
    ours = api.CUlaunchConfig(1, 2, 3, 4, 5, 6, 7, 0x123456789A, attributes, 2)
    theirs = driver.CUlaunchConfig(_ptr=ctypes.addressof(ours))
    for name, _ in ours._fields_:
        assert name == "attrs" or int(getattr(theirs, name)) == getattr(ours, name)
    second = driver.CUlaunchAttribute(_ptr=ctypes.addressof(attributes[1]))
    cluster = second.value.clusterDim
    assert (second.id, cluster.x, cluster.y, cluster.z) == (4, 2, 3, 4)


def test_the_memory_structs():
    ours = api.CUmemAllocationProp(1, 2, api.CUmemLocation(1, 5), 0x1234, (0x0908, 7, 0, 0))
    theirs = driver.CUmemAllocationProp(_ptr=ctypes.addressof(ours))
    assert (theirs.type, theirs.requestedHandleTypes, theirs.location.type, theirs.location.id) == (1, 2, 1, 5)
    assert (theirs.win32HandleMetaData, theirs.allocFlags.compressionType, theirs.allocFlags.usage) == (0x1234, 8, 7)
    ours = api.CUmemAccessDesc(api.CUmemLocation(1, 6), 3)
    theirs = driver.CUmemAccessDesc(_ptr=ctypes.addressof(ours))
    assert (theirs.location.id, theirs.flags) == (6, 3)


def test_the_texture_structs():
    def theirs(ours):
        return getattr(driver, type(ours).__name__)(_ptr=ctypes.addressof(ours))

    ours = api.CUDA_RESOURCE_DESC(3, 0x1200, api.ARRAY_FORMATS["float16"], 4, (5, 6, 64), 9)
    plane = theirs(ours).res.pitch2D
    assert (int(plane.devPtr), plane.format.name, plane.numChannels) == (0x1200, "CU_AD_FORMAT_HALF", 4)
    assert (plane.width, plane.height, plane.pitchInBytes, theirs(ours).flags) == (5, 6, 64, 9)
    ours = api.CUDA_MEMCPY3D(api.CopySide(memoryType=1, host=7, pitch=8, height=9), api.CopySide(array=10), 11, 12, 13)
    copy = theirs(ours)
    assert (copy.srcHost, copy.srcPitch, copy.srcHeight, int(copy.dstArray), copy.Depth) == (7, 8, 9, 10, 13)
    ours = api.CUDA_TEXTURE_DESC((0, 2, 3), 1, 2)
    assert (theirs(ours).addressMode, theirs(ours).filterMode, theirs(ours).flags) == ([0, 2, 3], 1, 2)


@pytest.fixture(scope="module")
def header():
    return (nvrtc.toolkit_includes()[0] / "cuda.h").read_text(encoding="utf-8")


def test_every_error_that_ends_the_context_is_a_fault(header):
    comments = re.findall(r"/\*\*((?:(?!\*/).)*)\*/\s*CUDA_ERROR_\w+\s*=\s*(\d+)", header, re.S)
    final = {int(number) for comment, number in comments if "relaunched" in comment}
    assert {700, 721} <= final <= api.KERNEL_FAULTS


def width(c_type):
    if c_type.endswith("*") or c_type in EIGHT_BYTES | HANDLES | {"CUhostFn", "CUuserObject"}:
        return 8
    return 1 if c_type == "unsigned char" else 4


def test_prototypes_have_the_headers_widths(header):
    for name, ours in api.PROTOTYPES.items():
        plain = name.removesuffix("_v2").removesuffix("_v3").replace("InstantiateWithFlags", "Instantiate")
        assert hasattr(driver, plain)
        assert name == plain or re.search(rf"#define {plain}\s+\S*{name}\b", header)
        declared = re.search(rf"^CUresult CUDAAPI {plain}\((.*?)\)", header, re.M | re.S)[1]
        theirs = [
            re.sub(r"\s*\w+$", "", part.strip()).removeprefix("const ")
            for part in declared.split(",")
            if part != "void"
        ]
        assert [ctypes.sizeof(kind) for kind in ours] == [width(kind) for kind in theirs], name
        for our, their in zip(ours, theirs, strict=True):
            pointee = getattr(our, "_type_", "")
            if isinstance(pointee, type) and not issubclass(pointee, ctypes.Structure):
                assert ctypes.sizeof(pointee) == width(
                    their.removesuffix("*").strip().replace("cuuint64_t", "size_t")
                ), name
