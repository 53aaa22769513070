import gc
import hashlib
import os
import pickle
import re
import struct
import subprocess
import threading
import tracemalloc
import zlib

import msgpack
import numpy as np
import pytest
import zstandard

import rawconv as rc
from rawconv.objects import limits
from tests.objects import building
from tools.check_packages import missed_images

OTHER = 'extern "C" __global__ void other(int* p) { *p = 7; }'
OTHER_HIP = OTHER.replace("__global__", "__attribute__((global))")
FATBIN_IMAGES = [("cubin", "sm_80"), ("cubin", "sm_90a"), ("ptx", "sm_75")]
BUNDLE_IMAGES = [("hsaco", "gfx90a:xnack+"), ("hsaco", "gfx942")]


def listed(code):
    return sorted((image.format, image.target) for image in code.images)


def check_sample(code, expected):
    assert (listed(code), code.unreadable) == (sorted(expected), ())
    for image in code.images:
        assert [(param.offset, param.size) for param in image.kernels["saxpy"].explicit] == building.SAXPY_LAYOUT
        assert rc.read(image.data).images[0].kernels == image.kernels


def fatbin_entries(data):
    """The offset of each entry's header, and of its payload."""
    position = 16
    while position < len(data):
        header_size, size = struct.unpack_from("<IQ", data, position + 4)
        yield position, position + header_size
        position += header_size + size


def compressed_bundle(data, version=3, method="zstd", size=None):
    packed = zstandard.compress(data) if method == "zstd" else zlib.compress(data)
    size = len(data) if size is None else size
    sizes = struct.pack("<I", size) if version == 1 else struct.pack("<QQ", 32 + len(packed), size)
    return b"CCOB" + struct.pack("<HH", version, method == "zstd") + sizes + hashlib.md5(data).digest()[:8] + packed


@pytest.mark.parametrize(("compression", "flag"), [(None, 0), ("lz4", 0x2000), ("zstd", 0x8000)])
def test_fatbins(compression, flag):
    data = building.fatbin(compression=compression)
    assert {struct.unpack_from("<Q", data, entry + 40)[0] & 0xA000 for entry, _ in fatbin_entries(data)} == {flag}
    check_sample(rc.read(data), FATBIN_IMAGES)


def test_a_repeated_entry_is_listed_for_each_unit_and_a_damaged_repeat_is_not():
    whole = building.fatbin(compression="zstd")
    damaged = bytearray(whole)
    damaged[next(fatbin_entries(whole))[1]] ^= 0xFF
    code = rc.read(whole + whole + damaged)
    assert [image.unit for image in code.images] == [0, 0, 0, 1, 1, 1, 2, 2]
    assert [image.data for image in code.images[:3]] == [image.data for image in code.images[3:6]]


@pytest.mark.parametrize("version", [None, 2, 3])
def test_bundles(version):
    data = building.bundle(compressed_version=version)
    assert data.startswith(b"CCOB" + bytes([version]) if version else b"__CLANG")
    code = rc.read(data)
    check_sample(code, BUNDLE_IMAGES)
    assert code.images[1].data == building.hsaco()


@pytest.mark.parametrize("method", ["zlib", "zstd"])
def test_first_version_bundles_end_where_their_stream_does(method):
    one = compressed_bundle(building.bundle(), version=1, method=method)
    check_sample(rc.read(one + bytes(100) + one), BUNDLE_IMAGES * 2)


def test_offload_binaries():
    image = "--image=file=in.co,triple=amdgcn-amd-amdhsa,arch=gfx942,kind=hip"
    data = building.make("llvm-offload-binary", "-o", "out", image, inputs={"in.co": building.hsaco()})
    check_sample(rc.read(building.host({".llvm.offloading": [data]})), [("hsaco", "gfx942")])


@pytest.mark.parametrize("kind", ["-c", "-shared", "-pie"])
def test_host_binaries_with_several_units_of_both_vendors(kind, tmp_path):
    sections = {
        ".nv_fatbin": [building.fatbin(compression="zstd"), building.fatbin(OTHER)],
        ".hip_fatbin": [building.bundle(), building.bundle(OTHER_HIP, compressed_version=3)],
    }
    path = tmp_path / "no_extension"
    path.write_bytes(building.host(sections, kind, align=4096))
    code = rc.read(path)
    assert (listed(code), code.unreadable) == (sorted((FATBIN_IMAGES + BUNDLE_IMAGES) * 2), ())
    assert len({image.unit for image in code.images}) == 4
    path.unlink()
    assert all(rc.read(image.data).images[0].kernels == image.kernels for image in code.images)


def test_what_clang_embeds_is_what_llvm_objdump_extracts(tmp_path):
    source = "struct dim3 { unsigned x, y, z; }; int hipLaunchKernel(const void*, dim3, dim3, void**, size_t, void*);"
    options = ["-x", "hip", "--offload-arch=gfx942", "--offload-arch=gfx1201", "-nogpuinc", "-nogpulib", "-c", "in"]
    path = tmp_path / "host.o"
    inputs = {"in": f"#include <stddef.h>\n{source}\n{OTHER_HIP}"}
    path.write_bytes(building.make("clang", *options, "-fno-hip-new-launch-api", "-o", "out", inputs=inputs))
    code = rc.read(path)
    assert listed(code) == [("hsaco", "gfx1201"), ("hsaco", "gfx942")]
    assert missed_images(path, code) == []


@pytest.mark.parametrize("options", [[], ["-rdc=true"]])
def test_what_nvcc_embeds(options):
    data = building.make("nvcc", "-arch=sm_90", *options, "-c", "in.cu", "-o", "out", inputs={"in.cu": building.SAMPLE})
    check_sample(rc.read(data), [("cubin", "sm_90"), ("ptx", "sm_90")])


def test_objects_embedded_as_plain_data_are_found():
    blobs = [b"CCOB \x7fELF .version", building.cubin(), building.ptx() + b"\0", building.hsaco(), building.fatbin()]
    expected = [("cubin", "sm_90"), ("ptx", "sm_75"), ("hsaco", "gfx942"), *FATBIN_IMAGES, *BUNDLE_IMAGES]
    check_sample(rc.read(building.host({".rodata": [*blobs, building.bundle()]}, "-pie", align=1)), expected)
    check_sample(rc.read(b"MZ" + bytes(510) + building.fatbin() + b"\1" * 9), FATBIN_IMAGES)


def test_much_data_beside_compiled_kernels_is_searched_only_on_request(monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_SEARCHED_BYTES", 1000)
    data = building.host({".nv_fatbin": [building.fatbin()], ".rodata": [building.hsaco()]})
    assert (listed(rc.read(data)), rc.read(data).unsearched) == (FATBIN_IMAGES, len(building.hsaco()))
    check_sample(rc.read(data, search_data=True), [*FATBIN_IMAGES, ("hsaco", "gfx942")])


def test_static_libraries():
    members = {"a.o": building.host({".nv_fatbin": [building.fatbin()]}), "plain.o": building.host({}), "notes": "x"}
    check_sample(rc.read(building.archive(members)), FATBIN_IMAGES)


def test_a_pipe_reads_like_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(building.fatbin(),))
    writer.start()
    check_sample(rc.read(tmp_path / "pipe"), FATBIN_IMAGES)
    writer.join()


def test_images_survive_pickling():
    code = rc.read(building.bundle(compressed_version=3))
    assert pickle.loads(pickle.dumps(code)) == code


def test_decompressed_data_is_not_kept():
    data = compressed_bundle(building.bundle() + bytes(20 << 20))
    rc.read(building.bundle(compressed_version=3))  # imports
    tracemalloc.start()
    code = rc.read(data)
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 1 << 20
    assert code.images[1].data == building.hsaco()


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("damage", ["payload", "size", "header size"])
def test_one_damaged_fatbin_entry_does_not_hide_the_others(compression, damage):
    data = bytearray(building.fatbin(compression=compression))
    entry, payload = next(fatbin_entries(data))
    start, length = {"payload": (payload, 64), "size": (entry + 8, 8), "header size": (entry + 4, 4)}[damage]
    data[start : start + length] = b"\xff" * length
    code = rc.read(data)
    assert len(code.images) == 2
    (reason,) = code.unreadable
    assert reason.startswith("fatbin")
    assert "offset 0x" in reason


@pytest.mark.parametrize("damage", ["payload", "offset"])
def test_one_damaged_bundle_entry_does_not_hide_the_other(damage):
    data = bytearray(building.bundle())
    start = data.index(b"\x7fELF") + 40 if damage == "payload" else data.index(b"hipv4") - 24
    data[start : start + 8] = b"\x7f" * 8
    code = rc.read(data)
    assert listed(code) == [("hsaco", "gfx942")]
    assert "gfx90a:xnack+" in code.unreadable[0]


def test_one_damaged_unit_does_not_hide_the_next():
    damaged = bytearray(building.fatbin(OTHER))
    damaged[4] = 9
    code = rc.read(building.host({".nv_fatbin": [bytes(damaged), building.fatbin()]}))
    assert listed(code) == FATBIN_IMAGES
    assert code.unreadable[0].startswith("section .nv_fatbin: fatbin: the header")


@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("cubin-7", "cubin"),
        ("cubin-8", "cubin"),
        ("fatbin", "fatbin"),
        ("fatbin-zstd", "fatbin"),
        ("hsaco-v2", "HSACO"),
        ("hsaco-v5", "HSACO"),
        ("bundle", "offload bundle"),
        ("bundle-v3", "offload bundle"),
        ("host", "host ELF"),
    ],
)
def test_every_truncation_names_the_format_and_the_place(name, format_name):
    data = building.corpus()[name]
    for length in [*range(24, len(data), 97), len(data) - 1]:
        with pytest.raises(rc.FormatError, match=rf"{format_name}: .*offset 0x"):
            rc.read(data[:length])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\x89PNG\r\n\x1a\n", "is not PTX, a cubin.* 89 50 4e 47"),
        (b"hello", "is not PTX"),
        (bytes(100), "is not PTX"),
        (b"BC\xc0\xde", "LLVM bitcode"),
        (b"// mine\n__global__ void k() {}", "is source code"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x7fELF\x01\x01" + bytes(100), "64-bit"),
    ],
)
def test_foreign_files_are_named(data, message):
    with pytest.raises(rc.FormatError, match=message):
        rc.read(data)


def test_what_is_no_file_of_gpu_code(tmp_path):
    for source, message in [
        (tmp_path / "missing", "No such file"),
        (tmp_path, "Is a directory"),
        ("/dev/zero", "is not PTX"),
        (building.host({}), "host binary holds no GPU code"),
        (building.ptx().decode(), "Pass PTX text as bytes"),
        (3, "a path or bytes"),
    ]:
        with pytest.raises(rc.Error, match=message):
            rc.read(source)


@pytest.mark.parametrize("claimed", [1 << 60, 1 << 31, 200 << 20])
def test_a_claimed_size_is_never_allocated(claimed):
    files = [compressed_bundle(building.bundle(), size=claimed)]
    for compression in ("lz4", "zstd"):
        data = bytearray(building.fatbin(targets=("sm_80",), compression=compression, with_ptx=False))
        struct.pack_into("<Q", data, 16 + 56, claimed)
        files.append(data)
    for data in files:
        tracemalloc.start()
        with pytest.raises(rc.FormatError, match=r"limit|stated"):
            rc.read(data)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 32 << 20


def test_nesting_has_a_limit():
    data = building.bundle()
    for _ in range(limits.MAX_NESTING - 1):
        data = compressed_bundle(data)
    check_sample(rc.read(data), BUNDLE_IMAGES)
    with pytest.raises(rc.FormatError, match="nest deeper than the limit of 8"):
        rc.read(compressed_bundle(data))


def test_a_device_loads_every_unit_of_a_library(device):
    if device.info.kind == "hip":
        pytest.skip("the library holds NVIDIA's code")
    units = [building.fatbin(compression="lz4"), building.fatbin(OTHER, compression="zstd")]
    module = device.load(building.host({".nv_fatbin": units}, "-shared"))
    whole, real = device.zeros(1, "int32"), device.zeros(5, "float64")
    module.kernel("other", "int* p")[1, 1](whole)
    module.kernel("fill<double, 4>")[1, 1](real, 2, 0.5)
    assert whole.numpy()[0] == 7
    np.testing.assert_array_equal(real.numpy(), [0, 0, 0, 0, 2.5])


def concatenated(data, ident=b""):
    """An uncompressed fatbin's entries as one, laid out as by `fatbinary --concat` of CUDA 13.5."""
    table = unpacked = b""
    entries = list(fatbin_entries(data))
    for entry, payload in entries:
        (size,) = struct.unpack_from("<Q", data, entry + 8)
        table += data[entry : entry + 4] + struct.pack("<I", len(unpacked)) + data[entry + 8 : payload] + ident
        unpacked += data[payload : payload + size]
    packed = zstandard.compress(unpacked)
    header = struct.pack(
        "<HHIQII16xQ8xQ", 0x100, 0x101, 72 + len(table), len(packed), len(packed), 64, 0x8011, len(unpacked)
    )
    body = header + struct.pack("<II", len(entries), 8 + len(table)) + table + packed
    return data[:8] + struct.pack("<Q", len(body)) + body


@pytest.mark.parametrize("ident", [b"", b"saxpy.cu".ljust(16, b"\0")])
def test_concatenated_fatbins(ident):
    check_sample(rc.read(concatenated(building.fatbin(), ident)), FATBIN_IMAGES)


def test_cuobjdump_reads_the_concatenated_fatbin_that_these_tests_build(tmp_path):
    def cuobjdump(*args):
        return subprocess.run([building.tool("cuobjdump"), *args], capture_output=True, text=True).stdout

    if tuple(map(int, re.search(r"release (\d+)\.(\d+)", cuobjdump("--version")).groups())) < (13, 5):
        pytest.skip("needs the cuobjdump of CUDA 13.5")
    (tmp_path / "joined.fatbin").write_bytes(concatenated(building.fatbin()))
    assert cuobjdump("--list-elf", tmp_path / "joined.fatbin").count(".cubin") == 2


def test_a_concatenated_entry_whose_images_do_not_add_up_is_corrupt():
    data = bytearray(concatenated(building.fatbin()))
    data[16 + 64] += 1
    with pytest.raises(rc.FormatError, match="does not list 4 images"):
        rc.read(data)


def test_an_offload_binary_of_version_2_has_several_entries_and_some_are_only_metadata():
    images = [building.hsaco(target="gfx90a:xnack+"), b"", building.hsaco()]
    table, offset = b"", 32 + 40 * len(images)
    for image in images:
        table += struct.pack("<HHIQQQQ", 1, 4, not image, 0, 0, offset, len(image))
        offset += len(image)
    header = b"\x10\xff\x10\xad" + struct.pack("<IQQQ", 2, offset, 32, len(images))
    check_sample(rc.read(header + table + b"".join(images)), BUNDLE_IMAGES)


@pytest.mark.parametrize("ending", [b"\0", b"\xff}\x90"])
@pytest.mark.parametrize("line", ["// by Zoë", "/* 行\n列 */", '.file 1 "/home/zoë/k.cu"'])
@pytest.mark.parametrize("encoding", ["utf-8", "gb18030"])
def test_embedded_ptx_goes_on_past_text_that_is_not_ascii(line, encoding, ending):
    text = building.ptx_text("first()") + line.encode(encoding) + b"\n.visible .entry second()\n{\n  ret;\n}\n"
    (image,) = rc.read(building.host({".rodata": [text + ending]})).images
    assert list(image.kernels) == ["first", "second"]


def test_a_kpack_library_says_where_its_code_is():
    paths = ["../.kpack/a.kpack", "../.kpack/blas_lib_with_a_long_name_@GFXARCH@.kpack"]
    reference = msgpack.packb({"kernel_name": "lib/librocblas.so.5", "kpack_search_paths": paths})
    with pytest.raises(rc.FormatError, match=re.escape(f"it is in {paths[0]}, {paths[1]}, relative to this file")):
        rc.read(building.host({".rocm_kpack_ref": [reference]}, "-shared"))
