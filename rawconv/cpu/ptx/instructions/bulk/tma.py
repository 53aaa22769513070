"""TMA: cp.async.bulk.tensor and its reductions, and the instructions that change a tensor map."""

import functools

import numpy as np

from rawconv.cpu.machine.access import Agent
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import CELLS, F32, S32, U8, U16, U32, UNSIGNED, Value
from rawconv.cpu.ptx import tensor_map
from rawconv.cpu.ptx.batch import Step
from rawconv.cpu.ptx.instructions.bulk import boxes
from rawconv.cpu.ptx.instructions.bulk.boxes import CHUNK, Box
from rawconv.cpu.ptx.instructions.bulk.issue import MODIFIERS, REDUCTIONS, Delivery, Issue, for_each_thread, spaces_of
from rawconv.cpu.ptx.instructions.moves import SCOPES, space_of
from rawconv.cpu.ptx.instructions.table import WHOLE_WARP, Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import Operand, Unsupported, items
from rawconv.cpu.ptx.tensor_map import TensorMap
from rawconv.numerics import rounding
from rawconv.numerics.types import TYPES

_NAME = "a TMA copy"
_RANKS = "1d 2d 3d 4d 5d"
_SHARED_ALIGNMENT = 128
_NAN_FILL = 0x7FF77FF77FF77FF7  # a NaN in every float type
_PTX_TYPES = {
    **{"uint32": "u32", "int32": "s32", "uint64": "u64", "int64": "s64", "float16": "f16", "bfloat16": "bf16"},
    **{"float32": "f32", "float32_ftz": "f32", "float64": "f64"},
}
# The fields of tensormap.replace, and what is taken from a value to store it.
_FIELDS = {
    "global_address": (tensor_map.ADDRESS, 0),
    "rank": (tensor_map.RANK, 0),
    "box_dim": (tensor_map.BOX, 1),
    "global_dim": (tensor_map.SHAPE, 1),
    "global_stride": (tensor_map.PITCH_LOW, 0),
    "element_stride": (tensor_map.ELEMENT_STRIDE, 1),
    "elemtype": (tensor_map.ELEMENT, 0),
    "interleave_layout": (tensor_map.INTERLEAVE, 0),
    "swizzle_mode": (tensor_map.SWIZZLE, 0),
    "fill_mode": (tensor_map.FILL_NAN, 0),
}


def _map_bytes(issue: Issue, space: str, address: int, verb: str) -> Value:
    issue.require_aligned("the tensor map's address", address, tensor_map.ALIGNMENT)
    region, copy, offset = issue.memory.locate(issue.access(space, CHUNK, verb), issue.where, address, tensor_map.SIZE)
    return region.data[copy, offset : offset + tensor_map.SIZE]


class _TensorOperand:
    """`[map, {coordinates}]`, and im2col's offsets."""

    def __init__(self, opcode: Opcode, site: Site, operand: Operand, offsets: Operand | None) -> None:
        self._rank = int(opcode.choice(_RANKS)[0])
        self._im2col = opcode.has("im2col") or opcode.has("im2col_no_offs")
        if len(items(operand)) != 2 or len(items(items(operand)[1])) != self._rank:
            raise Unsupported(f"it needs a tensor map and {self._rank} coordinates")
        address, coordinates = items(operand)
        self._map, self._coordinates = site.address(address), site.sources(coordinates, S32)
        self._offsets = site.sources(offsets, U16) if offsets else []
        if offsets and len(self._offsets) != self._rank - 2:
            raise Unsupported(f"it needs {self._rank - 2} offsets")

    def read(self, issue: Issue, stores: bool) -> tuple[TensorMap, Box]:
        tensor = tensor_map.decode(_map_bytes(issue, "generic", issue.address(self._map), "read").tobytes())
        if tensor is None:
            raise Fault("the bytes are no tensor map, or an interleaved one, which the CPU device lacks", issue.where)
        if (len(tensor.shape), tensor.corners is not None) != (self._rank, self._im2col):
            kind = "an im2col" if tensor.corners else "a tiled"
            raise Fault(f"the instruction does not suit {kind} tensor map of rank {len(tensor.shape)}", issue.where)
        start = [issue.number(slot, signed=True) for slot in self._coordinates]
        issue.require_aligned("the byte at which its rows start", start[0] * tensor.size, CHUNK)
        if stores and min(start) < 0 and not self._im2col:
            raise Fault(f"a TMA store may not start at the negative coordinates {tuple(start)}", issue.where)
        if not self._im2col:
            return tensor, boxes.tiled(tensor, start)
        offsets = [issue.number(slot) & 0xFFFF for slot in self._offsets] or [0] * (self._rank - 2)
        return tensor, boxes.im2col(tensor, start, offsets)


def _shared_chunks(issue: Issue, place: tuple[int, int], tensor: TensorMap, box: Box) -> Value:
    start, (rows, columns) = issue.shared_address(place), box.addresses.shape
    issue.require_aligned("its shared address", start, _SHARED_ALIGNMENT)
    return boxes.chunk_addresses(start, rows, columns * tensor.size, tensor.swizzle)


def _fetch(issue: Issue, tensor: TensorMap, box: Box, agent: Agent) -> Value:
    word = UNSIGNED[tensor.size]
    elements = np.full(box.inside.shape, _NAN_FILL % (1 << 8 * tensor.size) if tensor.fill_nan else 0, word)
    if len(addresses := box.addresses[box.inside]):
        found = issue.memory.gather(issue.access("global", tensor.size, "read"), issue.where, addresses, agent)
        elements[box.inside] = _to_tf32(found) if tensor.to_tf32 else found
    return elements.view(CELLS[CHUNK])


def _to_tf32(bits: Value) -> Value:
    rounded = rounding.rounded(bits.view(F32), TYPES["tf32"]).astype(F32)
    return np.where(np.isnan(rounded), np.uint32(0x7FFFE000), rounded.view(U32))


def _bind_load(opcode: Opcode, site: Site) -> Step:
    site.expect(3, 4, 5, 6)
    to, tensor_operand, barrier, *rest = site.operands
    source = _TensorOperand(opcode, site, tensor_operand, rest.pop(0) if opcode.has("im2col") and rest else None)
    place, delivery = site.address(to), Delivery(opcode, site, barrier, rest)

    def load(issue: Issue) -> None:
        tensor, box = source.read(issue, stores=False)
        chunks = _shared_chunks(issue, place, tensor, box)
        delivery.deliver(issue, _NAME, chunks, functools.partial(_fetch, issue, tensor, box))

    return for_each_thread(site, load)


def _bind_store(opcode: Opcode, site: Site) -> Step:
    site.expect(2 + opcode.has("L2::cache_hint"))
    to, place = _TensorOperand(opcode, site, site.operands[0], None), site.address(site.operands[1])

    def store(issue: Issue) -> None:
        tensor, box = to.read(issue, stores=True)
        chunks, access = _shared_chunks(issue, place, tensor, box), issue.access("shared", CHUNK, "read")
        cells = issue.memory.gather(access, issue.where, chunks, issue.group_agent(_NAME, "read"))
        reduction = None
        if opcode.has("reduce"):
            if tensor.element not in _PTX_TYPES:
                raise Fault(f"TMA cannot reduce elements of {tensor.element}", issue.where)
            reduction = opcode._replace(types=(_PTX_TYPES[tensor.element],))
        if len(elements := cells.view(UNSIGNED[tensor.size])[box.inside]):
            issue.write("global", box.addresses[box.inside], elements, issue.group_agent(_NAME, "write"), reduction)

    return for_each_thread(site, store)


@instruction("cp", modifiers=f"{MODIFIERS} {REDUCTIONS} {_RANKS} tensor tile im2col im2col_no_offs")
def _copy_tensor(opcode: Opcode) -> Semantics:
    opcode.choice("tensor")
    bind = _bind_store if spaces_of(opcode)[0] == "global" else _bind_load
    return Semantics(functools.partial(bind, opcode), writes=False)


@instruction("tensormap", "b32 b64", f"replace tile global shared::cta b1024 {' '.join(_FIELDS)}")
def _replace(opcode: Opcode) -> Semantics:
    name = opcode.choice(" ".join(_FIELDS))
    field, bias = _FIELDS[name]

    def bind(site: Site) -> Step:
        site.expect(2, 3)
        place, new = site.address(site.operands[0]), site.source(site.operands[-1], opcode.dtype)
        ordinal = site.integer(site.operands[1]) if len(site.operands) == 3 else 0
        if not 0 <= ordinal < tensor_map.MOST_DIMENSIONS:
            raise Unsupported(f"a tensor map has no dimension {ordinal}")

        def replace(issue: Issue) -> None:
            data = _map_bytes(issue, space_of(opcode), issue.address(place), "write")
            bits, value = int.from_bytes(data.tobytes(), "little"), issue.number(new)
            if name == "global_stride":
                bits = tensor_map.with_pitch(bits, ordinal, value)
            elif name == "elemtype":
                bits = tensor_map.with_element(bits, value)
            else:
                bits = field.put(bits, value - bias, ordinal)
            data[:] = np.frombuffer(bits.to_bytes(tensor_map.SIZE, "little"), U8)

        return for_each_thread(site, replace)

    return Semantics(bind, writes=False)


@instruction(
    "tensormap", modifiers=f"cp_fenceproxy global shared::cta tensormap::generic release sync aligned {SCOPES}"
)
def _publish(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(3)
        to, source = site.address(site.operands[0]), site.address(site.operands[1])

        def copy(issue: Issue) -> None:
            data = _map_bytes(issue, "shared", issue.shared_address(source), "read")
            _map_bytes(issue, "global", issue.address(to), "write")[:] = data

        return for_each_thread(site, copy)

    return Semantics(bind, writes=False, members=WHOLE_WARP)
