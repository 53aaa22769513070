"""The instruction at an address."""

import dataclasses
import functools

from rawconv.cpu.amdgpu.chips import Chip
from rawconv.cpu.amdgpu.decoding import encodings, extensions
from rawconv.cpu.amdgpu.decoding.encodings import Encoding
from rawconv.cpu.amdgpu.decoding.instruction import (
    EXEC,
    HIGH_HALF,
    LOW_HALF,
    M0,
    NULL,
    VCC,
    Instruction,
    Operand,
    Unsupported,
    asks_for_old_value,
)
from rawconv.cpu.amdgpu.decoding.opcodes import Opcode, Slot, opcodes

_LONGEST = 16  # bytes
_LITERAL = 255
_FIRST_CONSTANT, _FIRST_VECTOR = 128, 256
_HIGH_HALF_BIT = 128  # of a register's number, in the short encodings of RDNA's 16-bit instructions
_NO_ADDRESS = 0x7F
_FIXED = {"vcc": VCC, "exec": EXEC}
_SOURCE_BITS = {"src0": 1, "src1": 2, "src2": 4}
_SHORT_VECTOR = ("VOP1", "VOP2", "VOPC")
_IMMEDIATE_FIELDS = {"s_set_gpr_idx_on": "src1", "s_sendmsg_rtn_b32": "src0", "s_sendmsg_rtn_b64": "src0"}
_SMALL_FLOAT_REGISTERS = (8, 8, 6, 6, 4, 8, 8, 8)  # of an f8f6f4 operand, by its format
_REMEMBERED = 1 << 17


def decode(chip: Chip, code: bytes, address: int) -> Instruction:
    """Raises Unsupported if the bytes there are no instruction of this chip."""
    known, window = _known(chip), code[address : address + _LONGEST]
    for size in (4, 8, 12, 16):  # no instruction is the start of another
        if (instruction := known.get(window[:size])) is not None:
            return instruction
    instruction = _decode(chip, int.from_bytes(window, "little"))
    if instruction.size > len(window):
        raise Unsupported("the code ends here")
    if len(known) > _REMEMBERED:
        known.clear()
    known[window[: instruction.size]] = instruction
    return instruction


@functools.cache
def _known(chip: Chip) -> dict[bytes, Instruction]:
    return {}


def _decode(chip: Chip, bits: int) -> Instruction:
    encoding = next((each for each in encodings.encodings(chip) if bits & each.pattern[0] == each.pattern[1]), None)
    if encoding is None:
        raise Unsupported(f"{bits & 0xFFFF_FFFF:#010x} starts no compute instruction of {chip.name}")
    if encoding is encodings.DUAL_Y:
        return _dual(chip, bits)
    instruction = _Reader(chip, encoding, bits).instruction()
    return _scaled_product(instruction, _decode(chip, bits >> 64)) if "ld_scale" in instruction.name else instruction


def _dual(chip: Chip, bits: int) -> Instruction:
    x, y = (_Reader(chip, half, bits).instruction() for half in (encodings.DUAL_X, encodings.DUAL_Y))
    destination = y["vdst"]._replace(number=y["vdst"].number | ~x["vdst"].number & 1)
    partner = dataclasses.replace(y, operands=(destination, *y.operands[1:]))
    return dataclasses.replace(x, size=max(x.size, y.size), partner=partner)


def _scaled_product(scales: Instruction, product: Instruction) -> Instruction:
    """gfx950 writes one instruction as two: the scales, then the product."""
    if not product.name.endswith("f8f6f4"):
        raise Unsupported(f"{scales.name} stands before {product.name}")
    operands = (*product.operands, scales["src0"]._replace(field="scale0"), scales["src1"]._replace(field="scale1"))
    chosen = {name: scales.modifiers.get(name, 0) & 3 for name in ("op_sel", "op_sel_hi")}
    name = product.name.replace("mfma", "mfma_scale")
    return Instruction(name, product.encoding, scales.size + product.size, operands, product.modifiers | chosen)


class _Reader:
    def __init__(self, chip: Chip, encoding: Encoding, bits: int) -> None:
        self.chip, self.encoding, self.bits = chip, encoding, bits
        self.size = encoding.size
        number = encoding.opcode.of(bits)
        if (opcode := opcodes(chip).get((encoding.name, number))) is None:
            raise Unsupported(f"{chip.name} has no {encoding.name} instruction with opcode {number}")
        self.opcode: Opcode = opcode
        self.modifiers = {name: place.of(bits) for name, place in encoding.modifiers.items()}
        self.following = bits >> 8 * encoding.size & 0xFFFF_FFFF  # a literal or an extension, if there is one
        self.extension = self._extension()

    def _extension(self) -> int | None:
        if not self.encoding.name.startswith("VOP") or not any(slot.field == "src0" for slot in self.opcode.slots):
            return None
        if self.encoding.name not in _SHORT_VECTOR and not self.chip.is_rdna:
            return None
        kind = self.encoding.sources["src0"].of(self.bits)
        others = (extensions.DPP8, extensions.DPP8_FETCHING_INACTIVE) if self.chip.is_rdna else (extensions.SDWA,)
        return kind if kind == extensions.DPP or kind in others else None

    def instruction(self) -> Instruction:
        name, kind = self.opcode.name, self.encoding.name
        operands = [self._operand(slot) for slot in self.opcode.slots]
        if name.startswith(("v_mfma", "v_smfmac")) and "ld_scale" not in name:
            operands = self._matrix(operands)
        elif kind == "VOP3":
            operands = self._with_signs(operands)
        elif kind == "VOP3P":
            self.modifiers["op_sel_hi"] |= self.modifiers.pop("op_sel_hi2") << 2
        elif kind == "SMEM":
            has_address = name.endswith("pc_rel") or any(each.field == "sbase" for each in operands)
            operands += self._scalar_address() if has_address else []
        elif kind in ("DS", "MUBUF", "FLAT", "GLOBAL", "SCRATCH"):
            operands = self._vector_memory(operands)
        if self.extension:
            self.size += 4
            self.modifiers |= extensions.modifiers(self.extension, self.following, kind == "VOPC")
            operands = [extensions.modified(operand, self.extension, self.following) for operand in operands]
        if name in _IMMEDIATE_FIELDS:
            self.modifiers["simm16"] = self.encoding.sources[_IMMEDIATE_FIELDS[name]].of(self.bits)
        modifiers = {key: int(value) for key, value in self.modifiers.items() if value}
        return Instruction(name, kind, self.size, tuple(operands), modifiers, self.extension == extensions.SDWA)

    def _operand(self, slot: Slot) -> Operand:
        field, is_sdwa = slot.field, self.extension == extensions.SDWA
        if field == "vcc" and is_sdwa and self.encoding.name == "VOPC":
            has_own = extensions.SDWA_HAS_MASK_REGISTER.of(self.following)
            code = extensions.SDWA_MASK_REGISTER.of(self.following) if has_own else VCC
        elif field in _FIXED or field == "literal":
            code = _FIXED.get(field, _LITERAL)
        elif field == "src0" and self.extension:
            code = _FIRST_VECTOR + extensions.SRC0.of(self.following)
        elif field in self.encoding.vectors:
            code = self.encoding.vectors[field].of(self.bits) + _FIRST_VECTOR * (slot.file != "s")
        else:
            code = self.encoding.sources[field].of(self.bits)
        if is_sdwa and field in extensions.SDWA_IS_SCALAR and extensions.SDWA_IS_SCALAR[field].of(self.following):
            code -= _FIRST_VECTOR
        operand = self._coded(field, code, slot.registers)
        if operand.file == "v" and slot.file == "a":
            return operand._replace(file="a")
        if operand.file == "v" and slot.is_half and self.encoding.name in _SHORT_VECTOR:
            half = HIGH_HALF if operand.number & _HIGH_HALF_BIT else LOW_HALF
            return operand._replace(number=operand.number & ~_HIGH_HALF_BIT, part=half)
        return operand

    def _coded(self, field: str, code: int, count: int = 1) -> Operand:
        if code >= _FIRST_VECTOR:
            return Operand(field, "v", code - _FIRST_VECTOR, count)
        if code == _LITERAL:
            self.size = self.encoding.size + 4
            return Operand(field, "literal", self.following, count)
        if code >= _FIRST_CONSTANT:
            return Operand(field, "inline", code, count)
        if self.chip.is_rdna and code in (M0, NULL):
            code = M0 + NULL - code
        return Operand(field, "s", code, count)

    def _with_signs(self, operands: list[Operand]) -> list[Operand]:
        if self.opcode.name.startswith("v_bitop3"):  # its truth table lies where the signs would
            low, middle, high = (self.modifiers.pop(name) for name in ("neg", "abs", "omod"))
            self.modifiers["bitop3"] = high << 6 | middle << 3 | low
            return operands
        if any(operand.field == "sdst" for operand in operands):
            self.modifiers |= {"abs": 0, "op_sel": 0}
        negated, absolute = self.modifiers.pop("neg"), self.modifiers.pop("abs")
        if not negated and not absolute:
            return operands
        chosen = [_SOURCE_BITS.get(operand.field, 0) for operand in operands]
        return [
            operand._replace(negated=bool(negated & bit), absolute=bool(absolute & bit))
            for operand, bit in zip(operands, chosen, strict=True)
        ]

    def _matrix(self, operands: list[Operand]) -> list[Operand]:
        self.modifiers = {name: place.of(self.bits) for name, place in encodings.MATRIX.items()}
        is_sparse = self.opcode.name.startswith("v_smfmac")
        for index, operand in enumerate(operands):
            is_index = is_sparse and operand.field == "src2"
            if operand.file == "v" and not is_index and encodings.MATRIX_ACCUMULATORS[operand.field].of(self.bits):
                operands[index] = operand._replace(file="a")
        if self.opcode.name.endswith("f8f6f4"):
            for index, form in (1, "cbsz"), (2, "blgp"):
                operands[index] = operands[index]._replace(count=_SMALL_FLOAT_REGISTERS[self.modifiers[form]])
        return operands

    def _address(self, name: str) -> int:
        return self.encoding.address[name].of(self.bits)

    def _scalar_address(self) -> list[Operand]:
        offset, register = self.encoding.address["offset"].signed(self.bits), self._address("soffset")
        has_register = self.chip.is_rdna or bool(self._address("soe"))
        if not self.chip.is_rdna and not self._address("imm"):
            offset, register, has_register = 0, register if has_register else offset & 0x7F, True
        self.modifiers["offset"] = offset
        operand = self._coded("soffset", register)
        return [operand] if has_register and operand.number != NULL else []

    def _vector_memory(self, operands: list[Operand]) -> list[Operand]:
        if self.modifiers.pop("acc", 0):
            operands = [each if each.field == "vaddr" else each._replace(file="a") for each in operands]
        if self.encoding.name == "DS" or not any(word in self.opcode.name for word in ("load", "store", "atomic")):
            return operands
        if "_lds_" in self.opcode.name:
            self.modifiers["lds"] = 1
        returns = asks_for_old_value(self.modifiers)
        if self.modifiers.get("lds") or ("atomic" in self.opcode.name and not returns):
            kept = "atomic" in self.opcode.name
            operands = [operand for operand in operands if kept and operand.field == "vdata"]
        return self._buffer(operands) if self.encoding.name == "MUBUF" else self._flat(operands)

    def _buffer(self, data: list[Operand]) -> list[Operand]:
        self.modifiers |= {name: self._address(name) for name in ("idxen", "offen", "offset")}
        count = self.modifiers["idxen"] + self.modifiers["offen"]
        lanes = [Operand("vaddr", "v", self._address("vaddr"), count)] if count else []
        descriptor = self._coded("rsrc", self._address("rsrc"), 4)
        return [*data, *lanes, descriptor, self._coded("soffset", self._address("soffset"))]

    def _flat(self, data: list[Operand]) -> list[Operand]:
        kind, offset = self.encoding.name, self.encoding.address["offset"]
        is_unsigned = kind == "FLAT" and self.chip.generation < 12
        self.modifiers["offset"] = offset.of(self.bits) & 0xFFF if is_unsigned else offset.signed(self.bits)
        base = self._coded("saddr", self._address("saddr"), 1 if kind == "SCRATCH" else 2)
        has_base = kind != "FLAT" and base.number not in (NULL, _NO_ADDRESS)
        has_lanes = self.modifiers.pop("sve", not has_base) or kind != "SCRATCH"
        has_lanes = has_lanes and "addtid" not in self.opcode.name
        lanes = Operand("vaddr", "v", self._address("vaddr"), 1 if has_base or kind == "SCRATCH" else 2)
        results, values = ([each for each in data if each.field == field] for field in ("vdst", "vdata"))
        return [*results, *[lanes] * has_lanes, *values, *[base] * has_base]
