"""Pasted text as C++ that the parser reads rightly, with a bare list of parameters in a function."""

import re
from collections.abc import Iterator

from rawconv.abi.c import preprocessor
from rawconv.abi.c.records import NeedsCompiler, Unreadable

PARAMETERS = "rawconv_parameters"  # the function around a bare list of parameters
DOLLAR = "rawconv_dollar_"  # stands for `$` in a name

_NAME = re.compile(r"[A-Za-z_$][\w$]*")
_CLOSERS = {"(": ")", "{": "}", "[": "]"}
_DROPPED_CALLS = frozenset({"__launch_bounds__", "__cluster_dims__", "__maxnreg__", "__block_size__"})
_CLASS_KEYS = ("struct", "class", "union", "enum")
_OTHER_DEFINITIONS = ("typedef", "using", "namespace", "template", "constexpr", "static_assert")
_MOST_NESTING = 64
_LONGEST_TEMPLATE = 1024  # in tokens


def standard_cpp(text: str) -> str:
    """The last declaration is that of a function, unless there are no parameters at all."""
    tokens = _rewritten(_without_undecided(preprocessor.tokens_of(text)))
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


def _without_undecided(tokens: list[str]) -> list[str]:
    """A condition that only a compiler can decide does no harm in a function's body, and is refused elsewhere."""
    start = position = 0
    while position < len(tokens):
        token = tokens[position]
        if token.startswith(preprocessor.UNDECIDED):
            raise NeedsCompiler(token.removeprefix(preprocessor.UNDECIDED))
        is_body = token == "{" and tokens[position - 1] in (")", "const", "noexcept")
        if is_body and tokens[start] not in (*_CLASS_KEYS, "typedef") and _names_function(tokens[start:position]):
            position = _closing(tokens, position)
        if token in ("{", "}", ";"):
            start = position + 1
        position += 1
    return [token for token in tokens if not token.startswith(preprocessor.UNDECIDED)]


def _is_comparison(tokens: list[str], start: int) -> bool:
    """Whether this `<` is never closed. The parser would take all up to the next `>` for a template's arguments."""
    depth = 0
    for token in tokens[start : start + _LONGEST_TEMPLATE]:
        depth += (token == "<") - (token == ">")
        if token == ";" or not depth or (token == "=" and tokens[start - 1] != "template"):
            return depth > 0
    return False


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
        elif token == "__declspec" and tokens[position + 2 : position + 3] == ["align"]:
            end = _closing(tokens, position + 1)
            result += ["alignas", *tokens[position + 3 : end]]
        elif previous == "}" and following == "(" and token.isupper() and _ends_a_class(result):
            raise NeedsCompiler(f"the macro {token}")
        elif token == "<=" or (token == "<" and _is_comparison(tokens, position)):
            result.append("!=")
        elif token == "restrict" and (previous in ("*", "[") or _NAME.fullmatch(following)):
            pass
        elif token == "[" and following == "[":
            end = _closing(tokens, position)
            if {"no_unique_address", "aligned", "packed"}.intersection(tokens[position:end]):
                raise NeedsCompiler(f"the attribute {''.join(tokens[position : end + 1])}")
        elif token == "__int128":
            is_unsigned = previous == "unsigned"
            del result[len(result) - (previous in ("signed", "unsigned")) :]
            result.append("__uint128_t" if is_unsigned else "__int128_t")
        elif previous in ("float", "double") and (token == "_Complex" or _is_complex_macro(token, following)):
            result[-1:] = ["std", "::", "complex", "<", previous, ">"]
        elif token == "_Complex":
            result += ["std", "::", "complex", "<", following, ">"]
            end += 1
        else:
            result.append(token)
        position = end + 1
    return result


def _is_complex_macro(token: str, following: str) -> bool:
    """`float complex z`, as in C, and not a float with that name."""
    return token == "complex" and (following == "*" or bool(_NAME.fullmatch(following)))


def _ends_a_class(tokens: list[str]) -> bool:
    """Whether the closing brace at their end is that of a struct, and not of a function or a namespace."""
    depth = 0
    for position in reversed(range(len(tokens))):
        depth += (tokens[position] == "}") - (tokens[position] == "{")
        if not depth and tokens[position] in (*_CLASS_KEYS, ";", "}", ")"):
            return tokens[position] in _CLASS_KEYS
    return False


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
