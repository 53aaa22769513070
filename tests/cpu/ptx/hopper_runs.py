"""TMA, bulk copies and wgmma, each in a small kernel of its own. A run takes a device and gives arrays of bits."""

import functools
import itertools
from pathlib import Path

import numpy as np

import rawconv as rc
from rawconv.numerics import dtypes, rounding
from rawconv.numerics.types import BY_PTX
from tests.cpu.ptx.edge_values import random_bits

THREADS = 128
TILE_BYTES = 4096
MATRIX_BYTES = 40960


def kernel_text(body, size):
    """Shared memory starts as a copy of `data`, and is copied back to it after `body`."""

    def each_chunk(name, move):
        return f"""mul.lo.u32 at, thread, 16; {name}: cvt.u64.u32 wide, at; add.u64 wide, wide, data;
            add.u32 near, at, tile; {move} add.u32 at, at, {16 * THREADS}; setp.lt.u32 p, at, {size}; @p bra {name};"""

    return f""".version 8.4
    .target sm_90a
    .address_size 64
    .visible .entry run(.param .align 64 .b8 map_[128], .param .u64 data_, .param .u64 other_) {{
        .shared .align 1024 .b8 tile_[{size}]; .shared .align 8 .b64 barrier;
        .reg .b32 thread, tile, at, near, v<4>; .reg .b64 map, data, other, wide; .reg .pred p, first;
        mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0; mov.u32 tile, tile_;
        mov.u64 map, map_; cvta.param.u64 map, map; ld.param.u64 data, [data_]; ld.param.u64 other, [other_];
        {each_chunk("fill", "ld.global.v4.b32 {v0, v1, v2, v3}, [wide]; st.shared.v4.b32 [near], {v0, v1, v2, v3};")}
        @first mbarrier.init.shared.b64 [barrier], 1;
        fence.proxy.async; bar.sync 0;
        {body}
        bar.sync 0;
        {each_chunk("dump", "ld.shared.v4.b32 {v0, v1, v2, v3}, [near]; st.global.v4.b32 [wide], {v0, v1, v2, v3};")}
    }}"""


def launch(device, body, data, other, tensor_map=None):
    """What shared memory and `other` hold afterwards."""
    shared = device.array(data.view("u1"))
    kernel = device.load(kernel_text(body, shared.nbytes).encode()).kernel()
    kernel[1, THREADS](tensor_map or np.zeros((), "V128")[()], rc.ptr(shared), rc.ptr(other))
    return shared.numpy(), other.numpy().reshape(-1).view("u1")


def awaited(copy, size):
    """The wait gives up in the end, so that a wrong byte count cannot hang a GPU."""
    return f"""@first mbarrier.arrive.expect_tx.shared.b64 _, [barrier], {size}; @first {copy};
        mov.u32 at, 0; wait: mbarrier.try_wait.parity.shared.b64 p, [barrier], 0, 100000; add.u32 at, at, 1;
        setp.gt.or.u32 p, at, 50, p; @!p bra wait; setp.gt.u32 p, at, 50; @p st.shared.u32 [tile], 0xdead;"""


def committed(copy):
    return f"@first {copy}; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"


def numbers(seed, shape, dtype):
    dtype, count = dtypes.resolve(dtype), int(np.prod(shape))
    if dtype.kind in "iu":
        return random_bits(seed, count, f"u{dtype.itemsize}").view(dtype).reshape(shape)
    return (random_bits(seed, count, "i4") / 2.0**30).astype(dtype).reshape(shape)


def braces(values):
    return "{" + ", ".join(map(str, values)) + "}"


def make_map(x, options):
    return rc.im2col_map(x, **options) if "pixels" in options else rc.tensor_map(x, **options)


def map_bytes(shape, dtype, options, device):
    """But for the address, and the bit that the driver sets for a large tensor."""
    data = np.frombuffer(bytes(make_map(device.empty(shape, dtype), options)), "u4")[2:].copy()
    data[0] &= ~np.uint32(1 << 21)
    return data


def box_bytes(dtype, options):
    if "pixels" in options:
        return options["pixels"] * options["channels"] * dtypes.resolve(dtype).itemsize
    steps = options.get("element_strides", [1] * len(options["box"]))
    return int(np.prod(-(-np.array(options["box"]) // steps))) * dtypes.resolve(dtype).itemsize


def tma_load(shape, dtype, options, start, offsets, shift, device):
    host = numbers("tensor", shape, dtype)
    if options.get("tf32"):  # ties, the largest number, a subnormal one, an infinity and NaNs
        edges = [0x3F801000, 0x3F803000, 0x7F7FFFFF, 0x1800, 0x7F800000, 0x7F800001, 0xFFC12345, 0x80001000]
        host.view("u4").flat[: len(edges)] = edges
    x, mode = device.array(host), ".im2col" * bool(offsets)
    copy = f"cp.async.bulk.tensor.{len(shape)}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
    copy += f" [tile+{shift}], [map, {braces(start[::-1])}], [barrier]" + f", {braces(offsets[::-1])}" * bool(offsets)
    body = awaited(copy, box_bytes(dtype, options))
    return launch(device, body, np.full(TILE_BYTES, 0xEE, "u1"), x, make_map(x, options))[0]


def tma_store(shape, dtype, options, start, reduction, device):
    x = device.array(numbers("tensor", shape, dtype))
    data = numbers("tile", TILE_BYTES // x.itemsize, dtype)
    name = "cp.reduce.async.bulk" if reduction else "cp.async.bulk"
    modes = f".{reduction}" * bool(reduction) + ".im2col_no_offs" * ("pixels" in options)
    copy = f"{name}.tensor.{len(shape)}d.global.shared::cta{modes}.bulk_group [map, {braces(start[::-1])}], [tile]"
    return launch(device, committed(copy), data, x, make_map(x, options))[1]


def bulk_copy(reduction, dtype, device):
    other, data = (
        device.array(numbers("tensor", 128, dtype)),
        numbers("tile", TILE_BYTES, dtype).view("u1")[:TILE_BYTES],
    )
    name = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.{reduction}"
    copy = f"{name if reduction else 'cp.async.bulk.global.shared::cta.bulk_group'} [other+16], [tile+32], 96"
    load = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile+256], [other+112], 16, [barrier]"
    shared, result = launch(device, awaited(load, 16) + committed(copy), data, other)
    return np.concatenate([shared[240:288], result])


def built_map(element, device):
    """The bytes that tensormap.replace makes of zeros."""
    fields = [("global_address.b1024.b64", "0x7f1234567800"), ("rank.b1024.b32", 2), ("elemtype.b1024.b32", element)]
    fields += [("swizzle_mode.b1024.b32", element % 4), ("fill_mode.b1024.b32", element % 2)]
    fields += [("interleave_layout.b1024.b32", element % 3)]
    for ordinal in range(5):
        fields += [("box_dim.b1024.b32", f"{ordinal}, {16 + 40 * ordinal}")]
        fields += [("global_dim.b1024.b32", f"{ordinal}, {1000 + 77777 * ordinal}")]
        fields += [("element_stride.b1024.b32", f"{ordinal}, {ordinal + 2}")]
    fields += [("global_stride.b1024.b64", f"{ordinal}, {0x1234560 << 4 * ordinal + 3}") for ordinal in range(4)]
    body = "".join(
        f"@first tensormap.replace.tile.{name.replace('.', '.shared::cta.', 1)} [tile], {value};"
        for name, value in fields
    )
    return launch(device, body, np.zeros(TILE_BYTES, "u1"), device.zeros(4, "u1"))[0][:128].view("u4")


def neighbours(device):
    code = rc.compile(Path(__file__).parent / "kernels" / "cluster.cu", target="sm_90")
    x, y = device.array(numbers("blocks", 16 * 32, "uint32")), device.zeros((16, 32, 12), "u4")
    device.load(code).kernel("neighbours", "const unsigned* x, unsigned* y")[(4, 4), 32](x, y)
    return y.numpy()


def descriptor(start, leading, stride, swizzle, base_offset=0):
    return start >> 4 | leading << 12 | stride << 28 | base_offset << 49 | (0, 128, 64, 32).index(swizzle) << 62


def wgmma(types, columns, a, b, flags, device):
    """`a` is a descriptor, or None for registers. Two products, the second with the sums of the first."""
    type_d, type_a = types.split(".")[:2]
    count, depth = (
        columns // (4 if type_d == "f16" else 2),
        256 // {"tf32": 32, "b1": 1, "f16": 16, "bf16": 16}.get(type_a, 8),
    )

    def words(seed, count, name):
        if name not in BY_PTX or name[0] in "su":
            return random_bits(seed, count, "u4")
        form = BY_PTX["f32" if name == "tf32" else name]
        return rounding.encode(numbers(seed, 4 * count // form.size, "f8"), form).view("u4")

    other = np.concatenate([words("a", 4 * THREADS, type_a), words("c", count * THREADS, type_d)])
    sums, opcode = [f"d{n}" for n in range(count)], f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{types}"
    places = list(enumerate([f"v{n}" for n in range(4)] + sums))
    operands = f"{braces(sums)}, {'{v0, v1, v2, v3}' if a is None else 'a'}, b"
    body = f".reg .b32 d<{count}>; .reg .b64 a, b; mad.wide.u32 other, thread, 4, other;"
    body += f"cvt.u64.u32 wide, tile; shr.u64 wide, wide, 4; add.u64 a, wide, {a or 0}; add.u64 b, wide, {b};"
    body += "".join(f"ld.global.b32 {name}, [other+{4 * THREADS * n}];" for n, name in places)
    body += f"wgmma.fence.sync.aligned; {opcode} {operands}, {flags}; {opcode} {operands}, 1{flags[1:]};"
    body += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    body += "".join(f"st.global.b32 [other+{4 * THREADS * n}], {name};" for n, name in places[4:])
    return launch(device, body, words("tile", MATRIX_BYTES // 4, type_a), device.array(other))[1].view("u4")[
        4 * THREADS :
    ]


WINDOW = {"channels": 16, "pixels": 40}
LOADS = {
    "1d": ((300,), "uint8", {"box": [64]}, [272], [], 0),
    "2d, past two edges": ((9, 40), "float16", {"box": [8, 24]}, [4, 24], [], 0),
    "3d, before the start": ((3, 5, 12), "float32", {"box": [2, 4, 8]}, [-1, -2, -4], [], 0),
    "4d, strided": (
        (5, 9, 4, 4),
        "float64",
        {"box": [4, 7, 2, 2], "element_strides": [2, 3, 1, 1]},
        [1, 3, 0, 2],
        [],
        0,
    ),
    "5d": ((2, 3, 2, 3, 8), "int32", {"box": [2, 2, 2, 3, 4]}, [0, 1, 1, 1, 4], [], 0),
    "tf32": ((8, 16), "float32", {"box": [8, 16], "tf32": True}, [0, 0], [], 0),
    **{
        f"NaN fill, {dtype}": ((3, 8), dtype, {"box": [4, 16], "fill": "nan"}, [0, 0], [], 0)
        for dtype in ("float16", "bfloat16", "float32", "float64")
    },
    **{
        f"swizzle {span}, rows of {row}, at {shift}": (
            (20, 256),
            "uint8",
            {"box": [12, row], "swizzle": span},
            [2, 32],
            [],
            shift,
        )
        for span, row, shift in [
            *((s, s, at) for s in (32, 64, 128) for at in (0, 384)),
            (128, 64, 0),
            (128, 48, 0),
            (64, 16, 0),
        ]
    },
    "im2col 1d": ((5, 11, 24), "float16", WINDOW | {"lower": -2, "upper": 1, "element_strides": 2}, [1, 2, 16], [3], 0),
    "im2col 2d": (
        (3, 5, 6, 16),
        "float16",
        WINDOW | {"lower": (-1, -2), "upper": (-1, 0), "swizzle": 32},
        [1, 2, 3, 0],
        [2, 1],
        0,
    ),
    "im2col 2d, off the stride": (
        (3, 7, 9, 16),
        "uint8",
        WINDOW | {"lower": -1, "upper": -1, "element_strides": (2, 3)},
        [0, 0, 1, 0],
        [0, 1],
        0,
    ),
    "im2col 3d": (
        (2, 4, 3, 5, 16),
        "float32",
        WINDOW | {"lower": (-1, 0, -3), "upper": (0, -1, 2), "element_strides": (2, 1, 3)},
        [0, 1, 1, 0, 0],
        [1, 0, 2],
        0,
    ),
}
MAPS = {
    **{name: load[:3] for name, load in LOADS.items()},
    **{
        dtype: ((70000, 32), dtype, {"box": [256, 16], "l2_promotion": 256})
        for dtype in ("uint16", "uint32", "uint64", "int64")
    },
    "im2col, far corners": (
        (2, 300, 200, 64),
        "uint8",
        {"channels": 48, "pixels": 1000, "lower": (-100, 7), "upper": (120, -9)},
    ),
}
REDUCTIONS = [
    *itertools.product(("add", "min", "max"), ("uint32", "int32", "uint64", "float16", "bfloat16")),
    *itertools.product(("inc", "dec", "and", "or", "xor"), ("uint32",)),
    ("add", "float32"),
]
STORES = {
    "clipped": ((9, 40), "float16", {"box": [8, 32], "swizzle": 64}, [4, 24], None),
    "clipped within a chunk": (
        (5, 3, 32),
        "uint8",
        {"box": [4, 2, 32], "element_strides": [2, 1, 1]},
        [1, 2, 16],
        None,
    ),
    "im2col": ((3, 4, 5, 16), "float16", WINDOW | {"lower": 0, "upper": 0}, [0, 2, 3, 0], None),
    **{f"{name} {dtype}": ((5, 16), dtype, {"box": [4, 8]}, [2, 8], name) for name, dtype in REDUCTIONS},
}
BULK = {
    "": "uint8",
    "add.f32": "float32",
    "add.f64": "float64",
    "add.noftz.bf16": "bfloat16",
    "max.f16": "float16",
    "min.s64": "int64",
    "xor.b32": "uint32",
}
PLAIN = descriptor(0, 128, 256, 0), descriptor(8192, 256, 512, 0)
PRODUCTS = {
    **{types: (types, 16, *PLAIN, "1, 1, 1, 0, 0") for types in ("f32.f16.f16", "f16.f16.f16", "f32.bf16.bf16")},
    **{
        types: (types, 16, *PLAIN, "1, 1, 1")
        for types in ("f32.tf32.tf32", "f32.e4m3.e4m3", "f32.e5m2.e4m3", "f16.e4m3.e4m3")
    },
    **{
        types: (types, 16, *PLAIN, "1")
        for types in ("s32.s8.s8", "s32.u8.s8", "s32.s8.s8.satfinite", "s32.b1.b1.and.popc")
    },
    "from zero, negated": ("f32.f16.f16", 8, *PLAIN, "0, -1, 1, 0, 0"),
    "both negated": ("f32.f16.f16", 8, *PLAIN, "1, -1, -1, 0, 0"),
    "widest": ("f16.f16.f16", 256, *PLAIN, "1, 1, 1, 0, 0"),
    "registers, f16": ("f32.f16.f16", 24, None, PLAIN[1], "1, 1, -1, 1"),
    **{f"registers, {name}": (f"f32.{name}.{name}", 8, None, PLAIN[1], "1, 1, 1") for name in ("tf32", "e4m3")},
    "registers, s8": ("s32.s8.s8", 8, None, PLAIN[1], "1"),
    **{
        f"swizzle {span}, transposed {turned}, at {start}, base {base}": (
            "f16.f16.f16",
            72,
            descriptor(start, 2048, 1024, span, base),
            descriptor(16384 + start, 3072, 1024, span, base),
            f"1, 1, 1, {turned}, {turned}",
        )
        for span, turned, (start, base) in itertools.product((0, 32, 64, 128), (0, 1), ((0, 0), (416, 0), (384, 3)))
    },
}
RUNS = {
    "clusters": neighbours,
    **{f"map {name}": functools.partial(map_bytes, *arguments) for name, arguments in MAPS.items()},
    **{f"built map {element}": functools.partial(built_map, element) for element in range(13)},
    **{f"load {name}": functools.partial(tma_load, *arguments) for name, arguments in LOADS.items()},
    **{f"store {name}": functools.partial(tma_store, *arguments) for name, arguments in STORES.items()},
    **{f"bulk {name}": functools.partial(bulk_copy, name, dtype) for name, dtype in BULK.items()},
    **{f"wgmma {name}": functools.partial(wgmma, *arguments) for name, arguments in PRODUCTS.items()},
}
