"""An image's variables, and the symbols that it needs from another object. They are read only when asked for."""

import re
from typing import NamedTuple

from rawconv.abi.mangled import demangled_text
from rawconv.errors import FormatError
from rawconv.objects.formats import elf
from rawconv.objects.formats.ptx_declarations import declarations
from rawconv.objects.image import Image
from rawconv.text import decode, shortened

_FROM_THE_DRIVER = frozenset({"vprintf", "malloc", "free", "__assertfail", "__profile"})
_COMPILERS_OWN = re.compile(r"\$|\.|__unnamed_|__cudart_|__hip_|__oclc_|__const\.|.*\.kd$")
_STT_CUDA_OBJECT = 13
_STO_CUDA_SHARED = 0x40
_CUDA_SPACES = {".nv.global": "device", ".nv.global.init": "device", ".nv.constant3": "constant"}
_PTX_SPACES = {"global": "device", "const": "constant"}
_MOST_NAMED = 8


class Variable(NamedTuple):
    name: str
    size: int
    space: str  # "device" or "constant"


class Symbols(NamedTuple):
    variables: tuple[Variable, ...]
    undefined: tuple[str, ...]
    damage: str | None = None  # why they could not be read


def symbols_of(image: Image) -> Symbols:
    try:
        variables, undefined = _of_ptx(image) if image.format == "ptx" else _of_elf(image)
    except FormatError as error:  # the kernels of an HSACO are read without its symbol table
        return Symbols((), (), str(error))
    return Symbols(
        tuple(variable for variable in dict.fromkeys(variables) if not _COMPILERS_OWN.match(variable.name)),
        tuple(
            name for name in dict.fromkeys(undefined) if name not in _FROM_THE_DRIVER and not name.startswith(".nv.")
        ),
    )


def exported(image: Image, *, weakly: bool = False) -> set[str]:
    """What it defines that no object linked with it may define too. `weakly` adds what others may, in PTX."""
    if image.format == "ptx":
        linkages = ("visible", "weak", "common") if weakly else ("visible",)
        return {each.name for each in declarations(decode(image.data)) if each.defines and each.linkage in linkages}
    entries = elf.Elf(memoryview(image.data), image.format).symbol_entries()
    return {entry.name for entry in entries if entry.section and entry.is_global}


def unlinked_advice(image: Image) -> str:
    """A paragraph to follow a driver's refusal; empty if the image lacks no symbol."""
    undefined = symbols_of(image).undefined
    if not undefined:
        return ""
    names = ", ".join(shortened(demangled_text(name)) for name in undefined[:_MOST_NAMED])
    more = f" and {len(undefined) - _MOST_NAMED} more" * (len(undefined) > _MOST_NAMED)
    how = "ld.lld -shared" if image.format == "hsaco" else "rc.link([this, other], target=dev)"
    return f"\n  It uses {names}{more}, which it does not define. Link it with the object that does: {how}."


def _of_ptx(image: Image) -> tuple[list[Variable], list[str]]:
    found = list(declarations(decode(image.data)))
    defined = {each.name for each in found if each.defines}
    variables = [Variable(d.name, d.size, _PTX_SPACES[d.kind]) for d in found if d.defines and d.kind in _PTX_SPACES]
    return variables, [d.name for d in found if d.linkage == "extern" and d.kind != "shared" and d.name not in defined]


def _of_elf(image: Image) -> tuple[list[Variable], list[str]]:
    file = elf.Elf(memoryview(image.data), image.format)
    variables, undefined = [], []
    for entry in file.symbol_entries():
        if not entry.section:
            is_dynamic_shared = image.format == "cubin" and entry.other & 0xE0 == _STO_CUDA_SHARED
            if entry.is_global and not is_dynamic_shared:
                undefined.append(entry.name)
        elif entry.type in (elf.STT_OBJECT, _STT_CUDA_OBJECT) and entry.section < len(file.sections):
            section = file.sections[entry.section]
            if image.format == "hsaco":
                space = "device" if section.flags & elf.SHF_WRITE else "constant"
                variables.append(Variable(entry.name, entry.size, space))
            elif section.name in _CUDA_SPACES:
                variables.append(Variable(entry.name, entry.size, _CUDA_SPACES[section.name]))
    return variables, undefined
