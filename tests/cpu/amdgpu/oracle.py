"""Compares a decoded instruction with LLVM's text for the same bytes."""

import re
import struct

from rawconv.cpu.amdgpu.decoding.instruction import HIGH_HALF, INLINE_FLOATS, INLINE_INTEGERS, WHOLE, Part

_REGISTER = re.compile(r"(?<![\w:])(?:[sva]|ttmp)(?:\d+|\[\d+:\d+\])|\b(?:vcc|exec)(?:_lo|_hi)?\b|\bm0\b")
_OTHER_NAMES = re.compile(
    r"flat_scratch|xnack_mask|tba|tma|lds_direct|pops_exiting|Invalid|invalid|/\*|Warning|tfe|lit\(|ld_scale"
)
_HAS_SIGNS = re.compile(r"v_(add|sub|mul|fma|min|max|med3|rcp|cmp_..)_f(16|32|64)")
_PARTS = {"DWORD": WHOLE, "WORD_0": Part(0, 16), "WORD_1": HIGH_HALF} | {f"BYTE_{i}": Part(8 * i, 8) for i in range(4)}
_FLAGS = {"offen": "offen", "idxen": "idxen", "clamp": "clamp", "gds": "gds"}
_NUMBERS = ("cbsz", "abid", "blgp", "row_mask", "bank_mask", "bound_ctrl", "fi", "bitop3")


def is_comparable(text):
    return bool(text) and not _OTHER_NAMES.search(text) and not text.startswith(("image_", "tbuffer_"))


def _bits(text):
    return sum(int(bit) << place for place, bit in enumerate(text.strip("[]").split(",")))


def _constants(instruction, words):
    for operand, word in zip(instruction.operands, words, strict=False):
        word = re.sub(r"^(neg|lit|sext|abs)\(|[()|]", "", re.sub(r"^-\|", "", word))
        if operand.file == "inline" and operand.number in INLINE_INTEGERS:
            yield int(word, 0), INLINE_INTEGERS[operand.number]
        elif operand.file == "inline" and operand.number in INLINE_FLOATS and "x" not in word:
            yield struct.pack("f", float(word)), struct.pack("f", INLINE_FLOATS[operand.number])
        elif operand.file == "literal" and word.startswith("0x") and len(word) <= 10:
            yield int(word, 0) & 0xFFFF, operand.number & 0xFFFF


def _modifiers(instruction, text):
    theirs, ours = dict(re.findall(r" (\w+):(\S+)", text)), instruction.modifiers
    if "offset0" in theirs or "offset1" in theirs:
        theirs["offset"] = str(int(theirs.get("offset0", 0)) | int(theirs.get("offset1", 0)) << 8)
    if instruction.encoding == "SMEM" and "offset" not in theirs:
        theirs["offset"] = next(iter(re.findall(r" (-?0x\w+)", text)), "0")
    if "swizzle" not in text and instruction.operands:
        kept = 0xFFF if instruction.encoding == "FLAT" and instruction.size == 8 else 0xFFFFF  # the rest is ignored
        yield int(theirs.get("offset", "0"), 0) & kept, ours.get("offset", 0) & kept
    if "f64" not in instruction.name:
        yield from ((int(theirs[name], 0), ours.get(name, 0)) for name in _NUMBERS if name in theirs)
    yield from ((True, name in ours) for word, name in _FLAGS.items() if word in text.split())
    if instruction.encoding == "VOP3P" and "f64" not in instruction.name:
        lists = {"op_sel": "op_sel", "op_sel_hi": "op_sel_hi", "neg_lo": "neg", "neg_hi": "neg_hi"}
        for word, name in lists.items():
            if word in theirs:
                yield _bits(theirs[word]), ours.get(name, 0) % (1 << theirs[word].count(",") + 1)
    for field, word in {"vdst": "dst_sel", "src0": "src0_sel", "src1": "src1_sel"}.items():
        if word in theirs:
            yield _PARTS[theirs[word]], instruction[field].part


def differences(instruction, text):
    """Pairs of what LLVM says and what we do."""
    if instruction.partner and " :: " in text:
        first, second = text.split(" :: ")
        return differences(instruction, first) + differences(instruction.partner, second)
    if "tfe" in instruction.modifiers:  # LLVM reads that bit as gfx90a's on gfx908 too
        return []
    name, _, rest = text.partition(" ")
    ours = [each for each in instruction.operands if each.file in "vas" and each.name != "null"]
    pairs = [
        (re.sub(r"(_e32|_e64)?(_dpp|_sdwa)?$", "", name, count=1), instruction.name),
        (_REGISTER.findall(rest), [operand.name for operand in ours]),
        *_modifiers(instruction, text),
    ]
    if instruction.encoding.startswith("VOP") or instruction.encoding in ("SOP1", "SOP2", "SOPC"):
        words = rest.replace(",", " ").split()
        pairs += _constants(instruction, words)
        for operand, word in zip(instruction.operands, words, strict=False):
            if operand.is_vector and "sext" not in word and _HAS_SIGNS.fullmatch(instruction.name):
                pairs.append(((word.startswith("-"), "|" in word), (operand.negated, operand.absolute)))
            if operand.is_vector and instruction.encoding in ("VOP1", "VOP2", "VOPC") and re.search(r"\.[lh]", word):
                pairs.append((".h" in word, operand.part == HIGH_HALF))
    return [pair for pair in pairs if pair[0] != pair[1]]
