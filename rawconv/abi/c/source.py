"""Pasted text as standard C++: directives applied, CUDA's and HIP's words removed, and parameters in a function."""

import re
from collections.abc import Iterator

from rawconv.abi.c.records import NeedsCompiler, Unreadable

PARAMETERS = "rawconv_parameters"  # the function around a bare list of parameters
DOLLAR = "rawconv_dollar_"  # stands for `$` in a name

_LITERAL = r'"(?:[^"\\\n]|\\.)*"|' r"'(?:[^'\\\n]|\\.)*'"
_TOKEN = re.compile(rf"{_LITERAL}|\d[\w.']*|[\w$]+|::|<<|->|&&|\|\||[<>=!+\-*/|&]=|\.\.\.|\S")
_COMMENT = re.compile(rf"({_LITERAL})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_NAME = re.compile(r"[A-Za-z_$][\w$]*")
_CLOSERS = {"(": ")", "{": "}", "[": "]"}
_DROPPED = """
    __global__ __device__ __host__ __constant__ __shared__ __managed__ __grid_constant__ __forceinline__ __noinline__
    __inline__ __restrict __restrict__ restrict __extension__ register __kernel __global __constant
"""
_MACROS = {
    **{word: [] for word in _DROPPED.split()},
    "__align__": ["alignas"],
    "__builtin_align__": ["alignas"],
    "_Alignas": ["alignas"],
    "__cplusplus": ["201703"],
}
_DROPPED_CALLS = frozenset({"__launch_bounds__", "__cluster_dims__", "__maxnreg__", "__block_size__"})
_CLASS_KEYS = ("struct", "class", "union", "enum")
_OTHER_DEFINITIONS = ("typedef", "using", "namespace", "template", "constexpr", "static_assert")
_MOST_NESTING = 64
_MOST_TOKENS = 1 << 20


def standard_cpp(text: str) -> str:
    """The last declaration is that of a function, unless there are no parameters at all."""
    tokens = _rewritten(_preprocessed(without_comments(text)))
    start = _last_declaration(tokens)
    definitions, last = tokens[:start], tokens[start:]
    while last[-1:] == [";"]:
        last.pop()
    if last[1:2] == ["("] and last[-1] == ")" and last[2] not in ("*", "&") and _NAME.fullmatch(last[0]):
        last.insert(0, "void")  # as a listing shows it: `scale(float* x, int n)`
    if _is_parameter_list(last):
        if last[:1] == ["("] and _closing(last, 0) == len(last) - 1:
            last = last[1:-1]
        hoisted, last = _hoisted(last[:-1] if last[-1:] == [","] else last)
        last = [*hoisted, "void", PARAMETERS, "(", *last, ")"]
    return " ".join([*definitions, *last, ";"]).replace("$", DOLLAR)


def without_comments(text: str) -> str:
    """And with continued lines joined."""
    return _COMMENT.sub(lambda found: found[1] or " ", re.sub(r"\\\r?\n", " ", text.removeprefix("\ufeff")))


def _preprocessed(text: str) -> list[str]:
    macros: dict[str, list[str]] = dict(_MACROS)
    lines = [words for words in map(_TOKEN.findall, text.splitlines()) if words]
    tokens: list[str] = []
    active: list[bool] = []
    for words, following in zip(lines, [*lines[1:], []], strict=False):
        directive, name = [*words[1:3], "", ""][:2] if words[0] == "#" else (None, "")
        if directive in ("ifdef", "ifndef"):
            if name not in macros and following[:3] != ["#", "define", name] and all(active):
                raise NeedsCompiler(f"#{directive} {name}")
            active.append((name in macros) == (directive == "ifdef"))
        elif directive in ("else", "endif") and active:
            was_active = active.pop()
            active += [not was_active] * (directive == "else")
        elif directive in ("if", "elif", "else", "endif"):
            raise NeedsCompiler(f"#{directive}")
        elif not all(active) or directive == "include" or (directive == "pragma" and name != "pack"):
            continue
        elif directive is None:
            tokens += _expanded(words, macros)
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


def _closing(tokens: list[str], start: int) -> int:
    expected: list[str] = []
    for position in range(start, len(tokens)):
        token = tokens[position]
        if token in _CLOSERS:
            expected.append(_CLOSERS[token])
            if len(expected) > _MOST_NESTING:
                raise Unreadable("it is nested too deeply")
        elif token in _CLOSERS.values() and (not expected or token != expected.pop()):
            raise Unreadable(f"{token!r} closes nothing")
        if not expected:
            return position
    raise Unreadable(f"at its end, expected {expected[-1] if expected else '('!r}")


def _top_level(tokens: list[str]) -> Iterator[tuple[int, int]]:
    """The first and last position of each token or bracketed group."""
    position = 0
    while position < len(tokens):
        end = _closing(tokens, position)
        yield position, end
        position = end + 1


def _rewritten(tokens: list[str]) -> list[str]:
    """Without the forms that the parser does not know, or would drop in silence."""
    result: list[str] = []
    position = 0
    while position < len(tokens):
        token, end = tokens[position], position
        previous, following = "".join(result[-1:]), "".join(tokens[position + 1 : position + 2])
        if token in _DROPPED_CALLS and following == "(":
            end = _closing(tokens, position + 1)
        elif token in ("__attribute__", "alignas") and following == "(":
            end = _closing(tokens, position + 1)
            _add_attribute(result, tokens[position : end + 1], "".join(tokens[end + 1 : end + 2]))
        elif token == "[" and following == "[":
            end = _closing(tokens, position)
            if {"no_unique_address", "aligned", "packed"}.intersection(tokens[position:end]):
                raise NeedsCompiler(f"the attribute {''.join(tokens[position : end + 1])}")
        elif token == "__int128":
            is_unsigned = previous == "unsigned"
            del result[len(result) - (previous in ("signed", "unsigned")) :]
            result.append("__uint128_t" if is_unsigned else "__int128_t")
        elif token in ("_Complex", "complex") and previous in ("float", "double"):
            result[-1:] = ["std", "::", "complex", "<", previous, ">"]
        elif token == "_Complex":
            result += ["std", "::", "complex", "<", following, ">"]
            end += 1
        else:
            result.append(token)
        position = end + 1
    return result


def _add_attribute(result: list[str], attribute: list[str], following: str) -> None:
    if result[-1:] == ["}"]:  # it belongs to the struct that has just ended
        depth = 0
        for position in reversed(range(len(result))):
            depth += (result[position] == "}") - (result[position] == "{")
            if not depth and result[position] in _CLASS_KEYS:
                result[position + 1 : position + 1] = attribute
                return
    if following == "," and result.count("(") == result.count(")"):
        raise NeedsCompiler("an attribute on one of several names in a declaration")
    result += attribute


def _last_declaration(tokens: list[str]) -> int:
    start = latest = 0
    for first, last in _top_level(tokens):
        if first == start and tokens[first] != ";":
            latest = start
        has_body = tokens[first] == "{" and (
            tokens[start] in ("namespace", "extern") or _names_function(tokens[start:first])
        )
        if tokens[first] == ";" or tokens[first].startswith("\n#") or has_body:
            start = last + 1
    return latest


def _names_function(tokens: list[str]) -> bool:
    """Whether a name is followed by a list of parameters."""
    for first, _ in _top_level(tokens):
        if tokens[first] in (",", "=") and tokens[0] != "template":
            return False
        if tokens[first] == "(" and first >= 2 and tokens[first + 1] not in ("*", "&"):
            name = tokens[first - 1]
            if name == ">" or (_NAME.fullmatch(name) and name not in ("alignas", "__attribute__", "decltype")):
                return True
    return False


def _is_parameter_list(tokens: list[str]) -> bool:
    if not tokens:
        return True
    is_type = tokens[0] in _CLASS_KEYS and tokens[-1] == "}"
    is_other = tokens[0].strip().startswith("#") or tokens[0] in (*_OTHER_DEFINITIONS, "extern")
    return not (is_type or is_other or _names_function(tokens))


def _hoisted(tokens: list[str]) -> tuple[list[str], list[str]]:
    """The types that are defined among the parameters, as C allows, and the parameters without those definitions."""
    definitions: list[str] = []
    parameters: list[str] = []
    key = None
    for first, last in _top_level(tokens):
        if tokens[first] in _CLASS_KEYS and key is None:
            key = len(parameters)
        elif tokens[first] in (",", "="):
            key = None
        if tokens[first] == "{" and key is not None:
            head = parameters[key:]
            names = [token for token in head[: (*head, ":").index(":")] if _NAME.fullmatch(token)]
            if names[-1] in _CLASS_KEYS or head[-1] == ")":
                names.append(f"unnamed{first}")
                head.append(names[-1])
            definitions += [*head, *tokens[first : last + 1], ";"]
            parameters[key:], key = names[-1:], None
        else:
            parameters += tokens[first : last + 1]
    return definitions, parameters
