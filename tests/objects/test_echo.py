"""Arguments packed at the offsets that we read must be the ones that the kernel receives."""

import random

import pytest

import rawconv as rc
from rawconv.abi.spelling import spell
from rawconv.objects.lookup import find_kernel
from tests.objects import signatures

BATCHES, BATCH_SIZE = 8, 25


def check_echo(module, generated, layout, rng):
    # With bit 6 of each byte clear no float is a NaN, whose bits a copy may change.
    values = [
        bytes([rng.randint(0, 1)]) if ctype.text == "bool" else bytes(b & 0xBF for b in rng.randbytes(ctype.size))
        for ctype in generated.types
    ]
    buffer = bytearray(b"\xee" * layout.size)
    for param, value in zip(layout.explicit, values, strict=True):
        assert param.size == len(value)
        buffer[param.offset : param.offset + param.size] = value
    echoed = module.variable("echoed")
    echoed.fill_bytes(0xFF)
    module.kernel(layout.name).launcher(1, 1).raw(bytes(buffer))
    expected = b"".join(values[index][offset : offset + size] for index, offset, size in generated.echoed_pieces())
    assert echoed.numpy().tobytes()[: len(expected)] == expected, generated


def test_kernels_receive_what_was_packed_at_the_offsets_read_from_ptx(device):
    if device.info.kind == "hip":
        pytest.skip("needs a device that runs PTX")
    kernels = signatures.generate(10, seed=1, max_align=16, large=False)
    code = rc.compile(signatures.source(kernels), target="sm_80", output="ptx")
    module = device.load(code)
    rng = random.Random(1)
    for generated in kernels:
        layout = find_kernel(code.images[0].kernels, generated.name)
        check_echo(module, generated, layout, rng)
        if not generated.is_extern_c:
            assert [spell(param.type) for param in layout.params] == [ctype.spelled for ctype in generated.types]


def driver_layouts(device, image):
    """Each kernel's offsets and sizes from cuFuncGetParamInfo, through NVIDIA's own bindings."""
    driver = pytest.importorskip("cuda.bindings.driver")

    def call(function, *args):
        status, *results = function(*args)
        assert status == driver.CUresult.CUDA_SUCCESS, status
        return results[0] if results else None

    handle = call(driver.cuDeviceGet, device.info.index)
    call(driver.cuCtxPushCurrent, call(driver.cuDevicePrimaryCtxRetain, handle))
    try:
        module = call(driver.cuModuleLoadData, image.data + b"\0")
        layouts = {}
        for name in image.kernels:
            function = call(driver.cuModuleGetFunction, module, name.encode())
            layouts[name] = []
            while (reply := driver.cuFuncGetParamInfo(function, len(layouts[name])))[0] == 0:
                layouts[name].append(reply[1:])
        call(driver.cuModuleUnload, module)
    finally:
        call(driver.cuCtxPopCurrent)
        call(driver.cuDevicePrimaryCtxRelease, handle)
    return layouts


@pytest.mark.gpu
@pytest.mark.parametrize("batch", range(BATCHES))
def test_generated_signatures_agree_with_the_driver_and_echo(device, batch):
    if device.info.kind != "cuda":
        pytest.skip("cuFuncGetParamInfo is CUDA's")
    kernels = signatures.generate(BATCH_SIZE, seed=100 + batch)
    cubin, ptx = (rc.compile(signatures.source(kernels), target=device, output=kind) for kind in ("cubin", "ptx"))
    from_cubin, from_ptx = driver_layouts(device, cubin.images[0]), driver_layouts(device, ptx.images[0])
    modules = device.load(cubin), device.load(ptx)
    rng = random.Random(batch)
    for generated in kernels:
        layout = find_kernel(cubin.images[0].kernels, generated.name)
        assert [(param.offset, param.size) for param in layout.params] == from_cubin[layout.name]

        is_certain = True
        portable = ptx.images[0].kernels[layout.name].params
        for param, ctype, (offset, size) in zip(portable, generated.types, from_ptx[layout.name], strict=True):
            is_certain &= ctype.align <= 16
            assert (param.offset, param.size) == (offset if is_certain else None, size)
        for module in modules:
            check_echo(module, generated, layout, rng)
