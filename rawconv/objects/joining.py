"""Several PTX modules as one, for a device that runs PTX alone: NVIDIA's linker gives only machine code."""

import re
from collections.abc import Iterator, Sequence

from rawconv.abi.mangled import demangled_text
from rawconv.errors import CompileError
from rawconv.objects.formats.ptx_declarations import IDENTIFIER, Declaration, declarations
from rawconv.objects.image import Image
from rawconv.text import decode, shortened

_FILE = re.compile(r'\.file\s+(\d+)(\s+"[^\n]*)')
_LOCATION = re.compile(r"\.loc\s+(\d+)(\s+\d+\s+\d+)(?:\s*,[^\n]*)?")
_WORD = re.compile(rf'"[^"\n]*"|(?<![\w.$%]){IDENTIFIER}')


def joined_ptx(images: Sequence[Image]) -> bytes:
    """Private names that two modules share are made distinct. Lines keep their files; other debug data is dropped."""
    modules = [decode(image.data) for image in images]
    parsed = [[each for each in declarations(text) if each.kind] for text in modules]
    taken = {each.name for module in parsed for each in module if each.linkage}
    found: list[Declaration] = []
    files: list[str] = []
    for number, (text, module) in enumerate(zip(modules, parsed, strict=True)):
        private = {each.name for each in module if not each.linkage}
        found += _renumbered(module, {name: f"{name}${number}" for name in private & taken}, len(files), text)
        taken |= private
        files += [name for _, name in _FILE.findall(text)]

    version = max((image.version for image in images), key=lambda text: [int(part) for part in text.split(".")])
    target = max((image.target for image in images), key=lambda text: (int(re.sub(r"\D", "", text)), text))
    header = [f".version {version}", f".target {target}", ".address_size 64"]
    listed = [f".file {number}{name}" for number, name in enumerate(files, 1)]
    return "\n".join([*header, *_resolved(found), *listed, ""]).encode()


def _renumbered(
    module: Sequence[Declaration], names: dict[str, str], files_before: int, text: str
) -> Iterator[Declaration]:
    files = {old: files_before + place for place, (old, _) in enumerate(_FILE.findall(text), 1)}
    for each in module:
        code = _LOCATION.sub(lambda loc: f".loc {files[loc[1]]}{loc[2]}" if loc[1] in files else "", each.text)
        code = _WORD.sub(lambda word: names.get(word[0], word[0]), code) if names else code
        yield each._replace(text=code, name=names.get(each.name, each.name))


def _resolved(found: Sequence[Declaration]) -> list[str]:
    """One of each name, in an order in which each is declared before it is used."""
    chosen: dict[str, Declaration] = {}
    for each in found:
        other = chosen.setdefault(each.name, each)
        if other is not each and _strength(other) == _strength(each) == 2:
            raise CompileError(f"cannot link: {shortened(demangled_text(each.name))} is defined twice")
        if _strength(each) > _strength(other):
            chosen[each.name] = each
    functions = [each for each in chosen.values() if each.kind in ("func", "entry")]
    prototypes = [each.text.partition("{")[0].rstrip("; \n") + ";" for each in functions if each.kind == "func"]
    variables = sorted((each for each in chosen.values() if each.kind not in ("func", "entry")), key=_names_others)
    return [*prototypes, *(each.text for each in variables), *(each.text for each in functions if each.defines)]


def _strength(declaration: Declaration) -> int:
    return 0 if not declaration.defines else 1 if declaration.linkage in ("weak", "common") else 2


def _names_others(variable: Declaration) -> bool:
    return bool(_WORD.search(variable.text.partition("=")[2]))
