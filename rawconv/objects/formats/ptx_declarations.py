"""The declarations of a PTX module, outside its functions' bodies."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from rawconv.objects.formats.ptx import TYPE_SIZES

IDENTIFIER = r"[A-Za-z_$%][\w$]*+"
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
# Those that end with no semicolon.
_DIRECTIVE = re.compile(r'\.(?:version|address_size)\s+[\d.]+|\.target\s+\w+(?:\s*,\s*\w+)*|\.file\s+\d+\s+"[^\n]*')
_END = re.compile(r'"[^"\n]*"|[{};]')
_BRACE = re.compile(r'"[^"\n]*"|[{}]')
_FUNCTION = re.compile(rf"\.(entry|func)\b\s*+(?:\.attribute\s*\([^)]*\)+\s*)?(?:\([^)]*\)\s*)?({IDENTIFIER})")
_VARIABLE = re.compile(
    rf"\.(global|const|shared)\b((?:\s*+\.\w++(?:\s*\([^)]*\)+|\s+\d\w*)?)*+)\s*+({IDENTIFIER})([^=;]*)"
)
_LINKAGE = re.compile(r"\.(extern|visible|weak|common)\b")


class Declaration(NamedTuple):
    text: str
    kind: str = ""  # "entry", "func", a variable's state space, or nothing for a section or a pragma
    name: str = ""
    linkage: str = ""  # nothing for one that is private to its module
    defines: bool = False
    size: int = 0  # of a variable


def declarations(ptx: str) -> Iterator[Declaration]:
    code = _DIRECTIVE.sub("", _COMMENT.sub(lambda found: found[1] or " ", ptx))
    start = position = depth = 0
    opened = None
    while found := (_BRACE if depth else _END).search(code, position):
        position = found.end()
        depth += (found[0] == "{") - (found[0] == "}")
        opened = opened or (found.start() if found[0] == "{" else None)
        head = code[start : opened or position] if depth == 0 else ""
        ends_body = found[0] == "}" and "=" not in head
        is_tuning = found[0] == ";" and ".pragma" in head and ".entry" in head
        if depth == 0 and (ends_body or found[0] == ";") and not is_tuning:
            yield _declaration(code[start:position].strip(), head, ends_body)
            start, opened = position, None


def _declaration(text: str, head: str, has_body: bool) -> Declaration:
    linkage = found[1] if (found := _LINKAGE.search(head)) else ""
    if function := _FUNCTION.search(head):
        return Declaration(text, function[1], function[2], linkage, has_body)
    if not (variable := _VARIABLE.search(head)):
        return Declaration(text)
    space, qualifiers, name, extents = variable.groups()
    words = re.findall(r"\.(\w+)", qualifiers)
    element = math.prod(TYPE_SIZES.get(word) or {"v2": 2, "v4": 4, "v8": 8}.get(word, 1) for word in words)
    counts = [
        int(count, 16 if "x" in count else 10) for count in re.findall(r"\[\s*(0x[\da-f]{1,16}|\d{1,19})", extents)
    ]
    if re.search(r"\[\s*\]", extents) and "=" in text:
        counts = [text.count(",") + 1]
    return Declaration(text, space, name, linkage, linkage != "extern", element * math.prod(counts))
