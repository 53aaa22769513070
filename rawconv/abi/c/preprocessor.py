"""Pasted text as tokens: comments gone, directives applied, and CUDA's, HIP's and libraries' qualifiers removed."""

import re
from typing import NamedTuple

from rawconv.abi.c.records import NeedsCompiler, Unreadable

UNDECIDED = "\0"  # starts a token that stands for a condition which the text alone does not decide

_LITERAL = r'"(?:[^"\\\n]|\\.)*"|' r"'(?:[^'\\\n]|\\.)*'"
_TOKEN = re.compile(rf"{_LITERAL}|\d[\w.']*|[\w$]+|::|<<|->|&&|\|\||[<>=!+\-*/|&]=|\.\.\.|[^\s\0]")
_COMMENT = re.compile(rf"({_LITERAL})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_DEFINED = re.compile(r"(?:if(n?)def|(?:el)?if (!?) ?defined)(?: (\w+)| \( (\w+) \))")
_DROPPED = """
    __global__ __device__ __host__ __constant__ __shared__ __managed__ __grid_constant__ __forceinline__ __noinline__
    __inline__ __restrict __restrict__ __extension__ register __kernel __global __constant
    CUTLASS_HOST_DEVICE CUTLASS_DEVICE CUTLASS_HOST CUTLASS_GLOBAL CUTLASS_GRID_CONSTANT
    CUTE_HOST_DEVICE CUTE_DEVICE CUTE_HOST CUTE_GRID_CONSTANT CK_TILE_HOST_DEVICE CK_TILE_DEVICE CK_TILE_HOST
    C10_HOST_DEVICE C10_DEVICE C10_HOST C10_RESTRICT C10_ALWAYS_INLINE TORCH_API EIGEN_DEVICE_FUNC EIGEN_STRONG_INLINE
    _CCCL_HOST_DEVICE _CCCL_DEVICE _CCCL_HOST _CCCL_FORCEINLINE GGML_RESTRICT GGML_CUDA_RESTRICT
"""
_MACROS = {
    **{word: [] for word in _DROPPED.split()},
    **{word: ["alignas"] for word in ("__align__", "__builtin_align__", "_Alignas")},
    **{f"C10_LAUNCH_BOUNDS_{count}": ["__launch_bounds__"] for count in (1, 2)},
    "__cplusplus": ["201703"],
}
_MOST_TOKENS = 1 << 20


class _Branch(NamedTuple):
    is_taken: bool
    was_taken: bool  # this one, or an earlier one of its #if
    doubt: str = ""  # the directive, if the text alone does not decide it


def without_comments(text: str) -> str:
    """And with continued lines joined."""
    return _COMMENT.sub(lambda found: found[1] or " ", re.sub(r"\\\r?\n", " ", text.removeprefix("\ufeff")))


def tokens_of(text: str) -> list[str]:
    """Of an undecided condition, the first branch is kept, and every line gets a token that says so."""
    text = without_comments(text)
    macros: dict[str, list[str]] = dict(_MACROS)
    lines = [words for words in map(_TOKEN.findall, text.splitlines()) if words]
    tokens: list[str] = []
    branches: list[_Branch] = []
    for words, following in zip(lines, [*lines[1:], []], strict=False):
        directive, name = [*words[1:3], "", ""][:2] if words[0] == "#" else (None, "")
        is_taken = all(branch.is_taken for branch in branches)
        doubt = next((branch.doubt for branch in branches if branch.doubt), "")
        if directive in ("elif", "else", "endif") and not branches:
            raise Unreadable(f"#{directive} has no #if")
        if directive in ("if", "ifdef", "ifndef", "elif", "else", "endif"):
            ended = None if directive.startswith("if") else branches.pop()
            if directive != "endif":
                is_settled = bool(ended and ended.was_taken) or not all(branch.is_taken for branch in branches)
                settled = _Branch(False, True, ended.doubt if ended else "")
                branches.append(settled if is_settled else _branch(words[1:], following, macros))
        elif directive == "include" or (directive == "pragma" and name != "pack"):
            continue
        elif doubt and directive not in (None, "error", "warning"):
            raise NeedsCompiler(doubt)
        elif directive is None:
            tokens += [UNDECIDED + doubt] * bool(doubt) + (_expanded(words, macros) if is_taken else [])
        elif doubt or not is_taken:
            continue
        elif directive == "pragma":
            tokens += ["\n#pragma " + "".join(_expanded(words[2:], macros)) + "\n"]
        elif directive == "define" and name:
            # A macro that takes arguments stays unexpanded, and is refused only where it matters.
            takes_arguments = re.search(rf"define\s+{re.escape(name)}\(", text)
            macros[name] = [name] if takes_arguments else words[3:]
        elif directive == "undef":
            macros.pop(name, None)
        else:
            raise NeedsCompiler(f"#{directive}")
    return tokens


def _branch(words: list[str], following: list[str], macros: dict[str, list[str]]) -> _Branch:
    if found := _DEFINED.fullmatch(" ".join(words)):
        is_negated, name = bool(found[1] or found[2]), found[3] or found[4]
        if name in macros or following[:3] == ["#", "define", name]:  # a guard, or a default
            return _Branch((name in macros) != is_negated, (name in macros) != is_negated)
    value = ["1"] if words[0] == "else" else _expanded(words[1:], macros)
    if not found and len(value) == 1 and value[0].isdecimal():
        return _Branch(bool(value[0].strip("0")), bool(value[0].strip("0")))
    return _Branch(True, True, "#" + " ".join(words[: 2 if words[0].endswith("def") else 1]))


def _expanded(words: list[str], macros: dict[str, list[str]]) -> list[str]:
    tokens: list[str] = []
    pending = [(word, frozenset[str]()) for word in reversed(words)]
    for _ in range(_MOST_TOKENS):
        if not pending:
            return tokens
        word, inside = pending.pop()
        if word in macros and word not in inside:
            pending += [(each, inside | {word}) for each in reversed(macros[word])]
        else:
            tokens.append(word)
    raise Unreadable("its macros expand too far")
