import pytest

import rawconv as rc
from tests.objects import building, signatures
from tools.check_packages import disagreements

GENERATED = signatures.generate(12, seed=2)
SOURCE = signatures.source(GENERATED)
BUILDS = [(7, target) for target in ("sm_70", "sm_80", "sm_90", "sm_90a")]
BUILDS += [(8, target) for target in ("sm_75", "sm_89", "sm_90a", "sm_100f", "sm_100a", "sm_120")]


@pytest.mark.parametrize(("abi", "target"), BUILDS)
def test_generated_signatures_agree_with_cuobjdump_and_with_their_ptx(abi, target):
    building.tool("cuobjdump")
    (image,) = rc.read(building.cubin(SOURCE, target, abi=abi, options=("-O0",))).images
    assert (image.format, image.target, image.version) == ("cubin", target, str(abi))
    assert len(image.kernels) == len(GENERATED)
    assert max(kernel.size for kernel in image.kernels.values()) > 4352
    assert disagreements(image) == []
    for name, kernel in rc.read(building.ptx(SOURCE)).images[0].kernels.items():
        for portable, placed in zip(kernel.params, image.kernels[name].params, strict=True):
            assert portable.size == placed.size
            assert portable.offset in (None, placed.offset)


@pytest.mark.parametrize(("target", "offset"), [("sm_80", 32), ("sm_90", 112), ("sm_100", 128)])
def test_an_over_aligned_argument_lies_where_the_chip_puts_it(target, offset):
    source = 'struct alignas(128) Map { char b[128]; }; extern "C" __global__ void k(int* p, Map m) { *p = m.b[9]; }'
    assert rc.read(building.cubin(source, target)).images[0].kernels["k"].params[1].offset == offset


@pytest.mark.parametrize("options", [(), ("--compile-only",)])
@pytest.mark.parametrize(("abi", "target"), [(7, "sm_80"), (7, "sm_90"), (8, "sm_80"), (8, "sm_90"), (8, "sm_120")])
def test_shared_memory_leaves_out_what_the_system_reserves(abi, target, options):
    source = building.SAMPLE.replace("tile[100]", "tile[1000]")
    kernel = rc.read(building.cubin(source, target, abi=abi, options=options)).images[0].kernels["saxpy"]
    assert (kernel.resources.shared, kernel.max_threads) == (4000, 256)


def test_cluster_shape_and_spills():
    source = """
    extern "C" __global__ void __cluster_dims__(2, 3, 1) clustered(int* p) { *p = 1; }
    extern "C" __global__ void __maxnreg__(24) spilling(float* p) {
      float a[48];
      for (int i = 0; i < 48; ++i) a[i] = p[i];
      __syncthreads();
      for (int i = 0; i < 48; ++i) p[i] = a[47 - i] * a[i];
    }"""
    image = rc.read(building.cubin(source, "sm_90", ptx_target="sm_90")).images[0]
    assert (image.kernels["clustered"].cluster, image.kernels["clustered"].resources.spills) == ((2, 3, 1), 0)
    assert image.kernels["spilling"].resources.spills > 0
    assert disagreements(image) == []


def test_a_damaged_parameter_record_is_refused():
    data = bytearray(building.cubin())
    record = data.index(b"\x04\x17\x0c\x00")
    data[record + 10] += 4  # the last parameter's offset
    with pytest.raises(rc.FormatError, match=r"cubin: section \.nv\.info\.\S+ at offset 0x\w+: the parameters end"):
        rc.read(data)
