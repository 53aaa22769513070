"""C++ symbols: their demangled text, split into a name and a parameter list."""

import contextlib
import functools
import re
from typing import NamedTuple

MAX_DEMANGLED_LENGTH = 1 << 18  # CUTLASS reaches tens of thousands; a crafted symbol can double with every few bytes

_MAX_NATIVE_LENGTH = 1024  # it recurses, at worst once for each character
_MAX_NATIVE_GROWTH = 1 << 22
_BACK_REFERENCE = re.compile(r"S(?=[0-9A-Z]*_)|T(?=[0-9L]*_)")
_STATIC_PREFIX = re.compile(r"__nv_static_([0-9]{1,5})_")  # nvcc -rdc: then a file's id of that length, and "_"
_PUNCTUATION = re.compile(r"[<>()\[\]{},]|->| ")
_OPENERS = frozenset("<([{")
_CLOSERS = frozenset(">)]}")


class Demangled(NamedTuple):
    text: str  # "void ns::scale<float>(float*, int)"
    qualified: str  # "ns::scale<float>"
    parameters: tuple[str, ...] | None  # ("float*", "int"); None if the symbol has no parameter list


@functools.lru_cache(maxsize=1 << 15)
def demangled_text(symbol: str) -> str:
    """Demangle an Itanium symbol. Any other name comes back as it is."""
    prefix = _STATIC_PREFIX.match(symbol)
    stem = symbol[prefix.end() + int(prefix[1]) + 1 :] if prefix else symbol
    if not stem.startswith("_Z"):
        return symbol
    # Clang ends the symbols of internal kernels with `.intern.<hash>` or, for PTX, `__intern__<hash>`.
    stem = stem.partition(".")[0].partition("__intern__")[0]
    text = _demangle(stem)
    return symbol if text == stem else text


@functools.lru_cache(maxsize=1 << 15)
def demangled_name(symbol: str) -> Demangled:
    text = demangled_text(symbol)
    if text == symbol:
        return Demangled(symbol, symbol, None)
    start = _parameter_list_start(text)
    if start is None:
        return Demangled(text, text, None)
    inside = text[start + 1 : -1]
    parameters = tuple(part.strip() for part in split_outside_brackets(inside, ",")) if inside else ()
    return Demangled(text, text[:start].removeprefix("void "), parameters)


def _demangle(symbol: str) -> str:
    """LLVM's demangler is a hundred times faster, but has no limits: it gets only symbols that cannot grow far."""
    references = len(_BACK_REFERENCE.findall(symbol))  # each can at most double the text
    may_expand_pack = "J" in symbol  # which multiplies it
    is_short = len(symbol) <= _MAX_NATIVE_LENGTH and symbol.isascii() and symbol.isprintable()
    if is_short and not may_expand_pack and len(symbol) << references <= _MAX_NATIVE_GROWTH:
        # Where LLVM's has no wheel, or does not know the symbol, the other is asked.
        with contextlib.suppress(ImportError, ValueError):
            import pycxxfilt

            text: str = pycxxfilt.itanium_demangle(symbol) or symbol
            return text if len(text) <= MAX_DEMANGLED_LENGTH else symbol
    import demangle

    return str(demangle.demangle(symbol, language="itanium", limits=demangle.Limits(max_output=MAX_DEMANGLED_LENGTH)))


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split at each comma or space that no bracket of any kind encloses."""
    parts = []
    start = 0
    brackets: list[str] = []
    for match in _PUNCTUATION.finditer(text):
        mark = match.group()
        # Inside parentheses `<` and `>` may be comparisons, and the parentheses alone are enough to keep count.
        if mark in "<>" and brackets and brackets[-1] == "(":
            continue
        if mark in _OPENERS:
            brackets.append(mark)
        elif mark in _CLOSERS:
            del brackets[-1:]
        elif mark == separator and not brackets:
            parts.append(text[start : match.start()])
            start = match.end()
    return [*parts, text[start:]]


def without_template_arguments(name: str) -> str:
    """`ns::scale<float>` becomes `ns::scale`."""
    start = _opening_of_last(name, "<", ">")
    return name if start is None else name[:start]


def _parameter_list_start(text: str) -> int | None:
    return _opening_of_last(text, "(", ")")


def _opening_of_last(text: str, opener: str, closer: str) -> int | None:
    """Where the bracket that ends `text` was opened."""
    if not text.endswith(closer):
        return None
    depth = 0
    for match in reversed(list(re.finditer(f"[{opener}{closer}]", text))):
        depth += 1 if match.group() == closer else -1
        if depth == 0:
            return match.start()
    return None
