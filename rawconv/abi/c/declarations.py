"""A kernel's declaration as text, found in C++ that only a compiler could understand whole."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rawconv.abi.c import preprocessor, type_names
from rawconv.abi.mangled import split_outside_brackets

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_ATTRIBUTES = rf"(?:__(?:launch_bounds|cluster_dims|maxnreg|attribute)__\s*{_PARENTHESES}\s*|__global__\s+)*"
_START = re.compile(r"[;{}]|^\s*#.*", re.MULTILINE)
_LAST_NAME = re.compile(r"(.*?)(?<![\w:])([A-Za-z_]\w*)\s*(?:\[[^\]]*\]\s*)*", re.DOTALL)
_QUALIFIER = re.compile(r"\b(const|volatile|struct|class|enum|union|typename|__grid_constant__|__restrict(__)?)\b")
_TYPE_WORDS = type_names.INTEGER_WORDS | {"float", "double"}


class Declaration(NamedTuple):
    parameters: str
    definitions: str = ""  # what comes before it, in a prototype
    is_template: bool = False

    def names(self) -> tuple[str | None, ...]:
        return tuple(map(_name, split_outside_brackets(self.parameters, ",")))


def find(text: str, name: str) -> Iterator[Declaration]:
    """Each declaration of a function with this name that returns nothing."""
    if name not in text:
        return
    text = preprocessor.without_comments(text)
    for found in re.finditer(rf"\bvoid\s+{_ATTRIBUTES}(?:\w+::)*{re.escape(name)}\s*(?:<[^;(){{}}]*>\s*)?\(", text):
        depth = 1
        for bracket in re.compile(r"[()]").finditer(text, found.end()):
            depth += 1 if bracket[0] == "(" else -1
            if not depth:
                start = max((mark.end() for mark in _START.finditer(text, 0, found.start())), default=0)
                is_template = bool(re.search(r"\btemplate\s*<\s*[^>\s]", text[start : found.start()]))
                yield Declaration(text[found.end() : bracket.start()], text[:start], is_template)
                break


def of_prototype(text: str, name: str) -> Declaration:
    """The declaration of the kernel with this name, of any other function, or a bare list of parameters."""
    text = preprocessor.without_comments(text)
    names = [name, *reversed(re.findall(rf"\bvoid\s+{_ATTRIBUTES}(\w+)\s*\(", text))]
    for each in names:
        for declaration in find(text, each):
            still_open = declaration.definitions.count("{") - declaration.definitions.count("}")
            if not still_open or each == name:
                return declaration._replace(definitions=declaration.definitions + "}" * still_open)
    text = text.rstrip().rstrip(";")
    start = max((mark.end() for mark in _START.finditer(text)), default=0)
    listed = text[start:].strip().removesuffix(",")
    return Declaration(listed[1:-1] if listed.startswith("(") else listed, text[:start])


def _name(parameter: str) -> str | None:
    found = _LAST_NAME.fullmatch(_QUALIFIER.sub(" ", parameter.partition("=")[0]).strip())
    return found[2] if found and found[1].strip() and found[2] not in _TYPE_WORDS else None
