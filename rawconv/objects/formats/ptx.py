"""PTX: the header of each kernel. Bodies are only checked for balance, so that large files read quickly."""

import contextlib
import functools
import math
import re
from dataclasses import replace

from rawconv.abi.signature import Dim3, Param, Resources, Signature
from rawconv.abi.types import Integer, Opaque, Pointer, Scalar, Type
from rawconv.errors import FormatError
from rawconv.numerics.types import BY_PTX
from rawconv.objects.formats.binary import align_up
from rawconv.objects.formats.layout import check_layout
from rawconv.objects.image import Image, Kernels
from rawconv.objects.limits import MAX_NAME_BYTES
from rawconv.text import decode, shortened

# The assembler aligns a parameter's place in the constant bank, whose base is a multiple of only 16 on some chips.
MAX_PORTABLE_ALIGN = 16

_WARP_SIZE = 32
_MAX_HEADER_BYTES = 4096
TYPE_SIZES = {
    **{f"{kind}{bits}": bits // 8 for kind in "bsu" for bits in (8, 16, 32, 64)},
    **{"b128": 16, "f16": 2, "bf16": 2, "f16x2": 4, "bf16x2": 4, "f32": 4, "f64": 8},
    **{"texref": 8, "samplerref": 8, "surfref": 8},
}
_SPACES = frozenset({"global", "const", "local", "shared"})

_IDENTIFIER = r"[A-Za-z_$%][\w$]*+"
_NUMBER = r"(?:0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?(?!\w)"
_NOT_TEXT = re.compile(r"[^\t-\r -~]")
_LINE_COMMENT = re.compile(r"//[^\n]*")
_STRING = re.compile(r'"[^"\n]*"?')
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"?', re.DOTALL)
_LEADING_COMMENTS = re.compile(r"(?:\s++|//[^\n]*+|/\*.*?(?:\*/|\Z)|#[^\n]*+)*+", re.DOTALL)
_VERSION = re.compile(r"\.version\s+(\d{1,3}\.\d{1,3})\b", re.ASCII)
_TARGET = re.compile(r"\.target\s(?:\s*+\w++\s*+,)*?\s*+(?:sm|compute)_(\d{2,3}[af]?)\b", re.ASCII)
_DEBUG_TARGET = re.compile(r"\.target\s(?:\s*+\w++\s*+,)++\s*+debug\b", re.ASCII)
_ENTRY = re.compile(r"\.entry\b")
_HEADER = re.compile(
    rf"\s*+({_IDENTIFIER})\s*+(?:\(([^(){{}};]*+)\))?((?:\.pragma[^;{{}}]{{0,200}}+;|[^;(){{}}])*+)([{{;])", re.ASCII
)
_PARAM = re.compile(
    rf"\s*+\.param((?:\s*+\.\w++(?:\s++{_NUMBER})?)++)\s*+({_IDENTIFIER})((?:\s*+\[[^\]]*+\])*+)\s*+", re.ASCII
)
_QUALIFIER = re.compile(rf"\.(\w+)(?:\s+({_NUMBER}))?", re.ASCII)
_DIRECTIVE = re.compile(rf"\.(maxntid|reqntid|reqnctapercluster)\s+({_NUMBER}(?:\s*,\s*{_NUMBER}){{0,2}})", re.ASCII)
_GENERATED_NAME = re.compile(r".*_param_\d+")


def _plain(data: bytes) -> str:
    """The text without carriage returns, and without the NULs that end an embedded copy."""
    if len(data) % 2:
        data = data.removesuffix(b"\0")
    text = decode(data).rstrip("\0")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def may_be_ptx(head: bytes) -> bool:
    """Whether a file that starts like this can be PTX, which has only comments before `.version`."""
    text = _plain(head)
    leading = _LEADING_COMMENTS.match(text)
    rest = text[leading.end() if leading else 0 :]
    is_cut_short = bool(text.strip()) and (".version".startswith(rest) or rest == "/")
    return is_cut_short or rest.startswith((".version", ".target"))


def clean_ptx(data: bytes) -> bytes:
    return _plain(data).encode()


def read_ptx(data: bytes, *, known_whole: bool = False) -> Image:
    """With `known_whole`, as after decompression to a stated size, the bodies are not looked at."""
    if known_whole and (outline := _outline(data)):
        with contextlib.suppress(FormatError):  # the full text gives the right line for the message
            image = read_text(_plain(outline))
            return Image("ptx", image.target, image.kernels, functools.partial(clean_ptx, data), image.version)
    return read_text(_plain(data))


def _outline(data: bytes) -> bytes | None:
    """The module's header and each kernel's, with empty bodies. None where comments could mislead the search."""
    star = data.find(b"*")
    header_end = data.find(b"\n.address_size", 0, _MAX_HEADER_BYTES)
    if header_end < 0 or (star >= 0 and data.find(b"/*", max(star - 1, 0)) >= 0):
        return None
    pieces = [data[:header_end]]
    end = header_end
    while (keyword := _find_entry(data, end)) >= 0:
        start = data.rfind(b"\n", end, keyword)
        end = data.find(b"{", keyword)
        if start < 0 or end < 0:
            return None
        pieces.append(data[start:end] + b"{}")
    return b"\n".join(pieces)


def _find_entry(data: bytes, start: int) -> int:
    """One byte is found many times faster than a word, so leap to a `y` first: tables of numbers have none."""
    letter = data.find(b"y", start)
    return -1 if letter < 0 else data.find(b".entry", max(letter - len(".entr"), start))


def read_text(text: str) -> Image:
    code = _without_comments(text)
    if "\0" in text:
        raise FormatError(f"PTX: line {_line(text, text.index(chr(0)))} holds a NUL byte: truncated or corrupt")
    if stray := _NOT_TEXT.search(code):
        raise FormatError(f"PTX: line {_line(code, stray.start())} holds a character that is not ASCII text: corrupt")
    version = _VERSION.search(code)
    if version is None:
        raise FormatError("PTX: there is no .version directive at the start")
    target = _TARGET.search(code, version.end())
    if target is None:
        raise FormatError(f"PTX: no .target directive follows line {_line(code, version.start())}")
    _check_complete(code)

    kernels = {}
    starts = [match.span() for match in _ENTRY.finditer(code)]
    ends = [start for start, _ in starts[1:]] + [len(code)]
    for (start, after_keyword), end in zip(starts, ends, strict=False):
        try:
            signature = _read_entry(code, after_keyword, end)
            if signature and signature.name in kernels:
                raise FormatError(f"kernel {shortened(signature.name)} is defined twice")
        except FormatError as error:
            raise FormatError(f"PTX: line {_line(code, start)}: {error}") from None
        if signature:
            kernels[signature.name] = signature
    listed = Kernels(kernels, has_debug_information=bool(_DEBUG_TARGET.match(code, target.start())))
    return Image("ptx", f"sm_{target[1]}", listed, text.encode(), version[1])


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _without_comments(text: str) -> str:
    """The text less its comments and strings, with every line where it was."""
    if "/*" not in text:
        return _STRING.sub('""', _LINE_COMMENT.sub("", text))  # two simple patterns are far faster than one

    def blank(match: re.Match[str]) -> str:
        found = match.group()
        if found.startswith("/*") and not found.endswith("*/", 2):
            raise FormatError(f"PTX: the comment on line {_line(text, match.start())} never ends: truncated or corrupt")
        return '""' if found.startswith('"') else " " + "\n" * found.count("\n")

    return _COMMENT_OR_STRING.sub(blank, text)


def _check_complete(code: str) -> None:
    depth = code.count("{") - code.count("}")
    if depth:
        fault = "ends inside a block" if depth > 0 else "has closed more blocks than it opened"
        raise FormatError(f"PTX: at line {_line(code, len(code))} the text {fault}: truncated or corrupt")
    # Only a few directives end without `;` or `}`.
    tail_start = max(code.rfind("}"), code.rfind(";")) + 1
    for number, line in enumerate(code[tail_start:].split("\n")):
        if line.strip() and not re.match(r"\s*(\.(version|target|file|loc)\s+\S|\.address_size\s+(32|64)|#|@@)", line):
            raise FormatError(
                f"PTX: the statement on line {_line(code, tail_start) + number} never ends: truncated or corrupt"
            )


def _read_entry(code: str, start: int, end: int) -> Signature | None:
    """None for a declaration."""
    header = _HEADER.match(code, start, end)
    if header is None or len(header[1]) > MAX_NAME_BYTES:
        raise FormatError("a kernel's name or parameter list is malformed")
    name, parameter_list, directives, terminator = header.groups()
    if terminator == ";":
        return None
    try:
        # Without the kernel's name in them, the lists of a template's instances are equal, and are parsed once.
        params = _params((parameter_list or "").replace(f"{name}_param_", "_param_"))
    except FormatError as error:
        raise FormatError(f"kernel {shortened(name)}: {error}") from None
    shapes = {directive: _dim3(numbers) for directive, numbers in _DIRECTIVE.findall(directives)}
    signature = Signature(
        name,
        params,
        max_threads=math.prod(shapes["maxntid"]) if "maxntid" in shapes else None,
        required_block=shapes.get("reqntid"),
        cluster=shapes.get("reqnctapercluster"),
        resources=Resources(warp_size=_WARP_SIZE),
    )
    return replace(signature, segment_size=signature.size)


def _number(text: str) -> int:
    text = text.strip().removesuffix("U")
    return int(text, 8) if text.startswith("0") and text.isdigit() else int(text, 0)


def _dim3(numbers: str) -> Dim3:
    x, y, z = [*map(_number, numbers.split(",")), 1, 1][:3]
    return x, y, z


@functools.lru_cache(maxsize=1024)
def _params(parameter_list: str) -> tuple[Param, ...]:
    params = []
    end: int | None = 0
    for number, declaration in enumerate(parameter_list.split(",") if parameter_list.strip() else (), 1):
        try:
            name, type_, align = _declaration(declaration)
        except FormatError as error:
            raise FormatError(f"parameter {number} ({shortened(' '.join(declaration.split()), 60)}) {error}") from None
        offset = None if end is None or align > MAX_PORTABLE_ALIGN else align_up(end, align)
        end = None if offset is None else offset + type_.size
        source = "size only" if isinstance(type_, Opaque) else "object"
        params.append(Param(offset, type_.size, type_, source, name, align))  # type: ignore[arg-type]
    check_layout(params, "the parameter list")
    return tuple(params)


def _declaration(text: str) -> tuple[str | None, Type, int]:
    """A parameter's name, type and alignment."""
    match = _PARAM.fullmatch(text)
    if match is None:
        raise FormatError("is malformed")
    base, align, lanes, is_pointer = None, 1, 1, False
    for word, number in _QUALIFIER.findall(match[1]):
        if word == "align" and number:
            align = align if base else _number(number)  # after the type, it aligns the pointee
        elif word in TYPE_SIZES and base is None:
            base = word
        elif word in ("v2", "v4"):
            lanes = int(word[1])
        elif word == "ptr":
            is_pointer = True
        elif word not in _SPACES:
            raise FormatError(f"has the unknown qualifier .{shortened(word, 20)}")
    if base is None:
        raise FormatError("has no type")
    if align <= 0 or align & (align - 1):
        raise FormatError("has an alignment that is no power of two")
    lengths = re.findall(r"\[\s*+([^\]]*)\]", match[3])
    if len(lengths) > 8 or not all(re.fullmatch(rf"{_NUMBER}\s*", length, re.ASCII) for length in lengths):
        raise FormatError("has a malformed array length")

    element_size = TYPE_SIZES[base] * lanes
    is_aggregate = bool(lengths) or lanes > 1
    type_ = Opaque(element_size * math.prod(map(_number, lengths))) if is_aggregate else _scalar(base, is_pointer)
    return None if _GENERATED_NAME.fullmatch(match[2]) else match[2], type_, max(align, element_size)


def _scalar(base: str, is_pointer: bool) -> Type:
    size = TYPE_SIZES[base]
    if is_pointer:
        return Pointer(size=size)
    if base in BY_PTX and BY_PTX[base].is_float:
        return Scalar(BY_PTX[base].numpy, size)
    # Compilers write .u32 for int and unsigned alike, so neither letter tells the sign. `.b32` may even be a float.
    if base[0] in "su" and base[1:].isdigit():
        return Integer(size, maybe_pointer=size == 8)
    return Opaque(size)
