"""Wrap instruction cases in kernels, one for each list of inputs, and run them on any device."""

import numpy as np

import rawconv as rc
from tests.cpu.ptx.edge_values import columns

BLOCK = 32
PROTOTYPE = "const void* inputs, void* outputs, void* scratch, unsigned rows"
HEADER = """.version 8.4
.target sm_90a
.address_size 64
.global .align 128 .u32 table[32] = {7, 0xfffffff0};
.const .align 4 .s8 constants[4] = {1, 2, -3};
"""
# Where a thread finds its row: its own, the one that all threads share, or its block's.
ROWS = {"thread": "mov.u32 t0, row;", "uniform": "mov.u32 t0, 0;", "block": "mov.u32 t0, %ctaid.x;"}


def width(kind):
    """The bits of the register that holds a value of this kind."""
    name = kind.split()[-1]
    if " " in kind:
        return 64 if name == "f64" else 32
    return 32 if name in ("pred", "count") or name.endswith("x2") else max(int(name.lstrip("busf")), 16)


def _declare(name, kind):
    return f".reg .pred {name};" if kind == "pred" else f".reg .b{width(kind)} {name};"


def _kernel(name, cases, sharing):
    lines = [
        f".visible .entry {name}(.param .u64 inputs, .param .u64 outputs, .param .u64 scratch, .param .u32 rows) {{",
        ".reg .b32 row, count, t<3>; .reg .b64 from, to, pitch, global_, shared_, local_, generic_, w0; .reg .pred q;",
        f".shared .align 512 .b8 block_bytes[{16 * BLOCK}]; .local .align 16 .b8 thread_bytes[16];",
        f"mov.u32 t0, %ctaid.x; mov.u32 t1, %tid.x; mad.lo.u32 row, t0, {BLOCK}, t1;",
        "ld.param.u32 count, [rows]; mul.wide.u32 pitch, count, 8; ld.param.u64 from, [inputs];",
        "ld.param.u64 to, [outputs]; mad.wide.u32 to, row, 8, to; mov.u64 local_, thread_bytes;",
        "ld.param.u64 global_, [scratch]; mad.wide.u32 global_, row, 16, global_;",
        "mov.u64 shared_, block_bytes; mad.wide.u32 shared_, t1, 16, shared_; cvta.shared.u64 generic_, shared_;",
    ]
    for place, kind in enumerate(cases[0].inputs):
        load = f"ld.global.b{width(kind)} x{place}, [w0];"
        if kind == "pred":
            load = f"ld.global.b32 t0, [w0]; setp.ne.u32 x{place}, t0, 0;"
        lines += [_declare(f"x{place}", kind), ROWS[sharing[place % len(sharing)]]]
        lines += [f"mad.wide.u32 w0, t0, 8, from; {load} add.u64 from, from, pitch;"]
    for case in cases:
        lines += ["{", *(_declare(f"y{place}", kind) for place, kind in enumerate(case.outputs)), case.code]
        for place, kind in enumerate(case.outputs):
            store = f"st.global.b{width(kind)} [to], y{place};"
            lines += [f"selp.u32 t0, 1, 0, y{place}; st.global.b32 [to], t0;" if kind == "pred" else store]
            lines += ["add.u64 to, to, pitch;"]
        lines += ["}"]
    return "\n".join([*lines, "ret;", "}"])


def by_inputs(cases):
    groups = {}
    for case in cases:
        groups.setdefault(case.inputs, []).append(case)
    return list(groups.values())


def module_text(groups, sharing=("thread",)):
    return HEADER + "\n".join(_kernel(f"cases_{number}", group, sharing) for number, group in enumerate(groups))


def launch(device, module, number, cases, inputs):
    """For each case, its outputs as bits: [output, row]."""
    rows = len(inputs[0])
    outputs = device.zeros((sum(len(case.outputs) for case in cases), rows), "u8")
    arguments = (
        device.array(np.array([column.astype("u8") for column in inputs])),
        outputs,
        device.zeros(4 * rows, "u4"),
    )
    module.kernel(f"cases_{number}", PROTOTYPE)[rows // BLOCK, BLOCK](*arguments, rows)
    ends = np.cumsum([len(case.outputs) for case in cases])
    return dict(zip((case.name for case in cases), np.split(outputs.numpy(), ends[:-1]), strict=True))


def run_cases(device: rc.Device, cases: list) -> dict:
    groups = by_inputs(cases)
    module = device.load(module_text(groups).encode())
    results = {}
    for number, group in enumerate(groups):
        results |= launch(device, module, number, group, columns(group[0].inputs))
    return results


def _numbers(bits, kind):
    """Float results as float64, with a last axis for the halves of a pair."""
    if kind.startswith("f16"):
        return bits.astype(f"u{width(kind) // 8}")[..., None].view("f2").astype("f8")
    return bits.astype(f"u{width(kind) // 8}")[..., None].view(f"f{width(kind) // 8}").astype("f8")


def wrong_rows(case, got, expected):
    if case.tolerance is None:
        return np.flatnonzero((got != expected).any(axis=0))
    relative, absolute = case.tolerance
    with np.errstate(all="ignore"):
        numbers = (_numbers(bits, case.outputs[0]) for bits in (got, expected))
        close = np.isclose(*numbers, rtol=relative, atol=absolute, equal_nan=True)
    return np.flatnonzero(~close.all(axis=(0, 2)))


def describe_mismatch(case, inputs, got, expected, most=3):
    """None if the results agree."""
    rows = wrong_rows(case, got, expected)
    if not len(rows):
        return None
    show = lambda values: " ".join(f"{int(value):x}" for value in values)  # noqa: E731
    examples = [
        f"({show(column[row] for column in inputs)}) gave {show(got[:, row])}, not {show(expected[:, row])}"
        for row in rows[:: max(1, len(rows) // most)][:most]
    ]
    return f"{case.name}: {len(rows)} wrong: " + "; ".join(examples)
