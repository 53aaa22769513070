"""Finding a kernel by its symbol, its demangled name or a pattern."""

import re
from collections.abc import Callable, Iterable, Mapping

from rawconv.abi.mangled import demangled_name, without_template_arguments
from rawconv.abi.signature import Signature
from rawconv.errors import ArgumentError, LoadError
from rawconv.text import shortened

_SHOWN = 8
_COMPARED_LENGTH = 200
_WEST_CONST = re.compile(r"\bconst\s+((?:(?:unsigned|signed|long|short)\s+)*[\w:]+)\s*(?=[*&])")
_ABI_TAG = re.compile(r"\[abi:[^\]]*\]")
_LITERAL_SUFFIX = re.compile(r"(?<![\w.])(\d+)(?:ull|ul|ll|u|l)\b")


def match_symbols(symbols: Iterable[str], query: str, aliases: Mapping[str, str] | None = None) -> list[str]:
    """The symbols that `query` means, by the most exact reading of it that matches any."""
    symbols = list(symbols)
    symbol = (aliases or {}).get(query, query)
    if symbol in symbols:
        return [symbol]
    wanted = _normalised(query)
    forms = {symbol: _forms(symbol) for symbol in symbols}
    readings: list[Callable[[str], bool]] = [lambda form: form == wanted, lambda form: form.endswith(f"::{wanted}")]
    for matches in readings:
        if found := [symbol for symbol in symbols if any(map(matches, forms[symbol]))]:
            return found
    if not re.search(r"[*?\[]", query):
        return []
    import fnmatch

    pattern = re.compile(fnmatch.translate(wanted))
    found = []
    for symbol in symbols:
        scope = forms[symbol][-1].removesuffix(_unscoped(forms[symbol][-1]))
        if any(map(pattern.match, (symbol, *forms[symbol], *(form.removeprefix(scope) for form in forms[symbol])))):
            found.append(symbol)
    return found


def find_kernel(
    kernels: Mapping[str, Signature],
    query: str | None,
    *,
    aliases: Mapping[str, str] | None = None,
    origin: str = "the module",
) -> Signature:
    """The one kernel that `query` means. None means the only kernel."""
    if query is not None and not isinstance(query, str):
        raise ArgumentError(f"a kernel's name is a str, not {type(query).__name__}")
    if query is not None and query in kernels:
        return kernels[query]
    found = list(kernels) if query is None else match_symbols(kernels, query, aliases)
    if len(found) == 1:
        return kernels[found[0]]
    if not found:
        raise LoadError(describe_missing(list(kernels), query, origin))
    subject = f"{origin} has" if query is None else f"in {origin}, '{shortened(query)}' matches"
    raise LoadError(f"{subject} {len(found)} kernels. Name one of them:{_listing(found)}")


def describe_missing(symbols: list[str], query: str | None, origin: str) -> str:
    """The message for a name that matches nothing, with the nearest names."""
    if not symbols or query is None:
        return f"{origin} has no kernels"
    import difflib

    by_name: dict[str, list[str]] = {}
    for symbol in symbols:
        name = symbol if query.startswith("_Z") else _unscoped(_forms(symbol)[-1])
        by_name.setdefault(name[:_COMPARED_LENGTH].lower(), []).append(symbol)
    stem = _unscoped(re.split(r"[<(]", query, maxsplit=1)[0])[:_COMPARED_LENGTH].lower()
    names = [*difflib.get_close_matches(stem, by_name, _SHOWN), *(name for name in by_name if stem and stem in name)]
    nearest = [symbol for name in dict.fromkeys(names) for symbol in by_name[name]]
    heading = "The nearest" if nearest else "It has"
    return f"{origin} has no kernel '{shortened(query)}'. {heading}:{_listing(nearest or symbols)}"


def _listing(symbols: list[str]) -> str:
    lines = [shortened(demangled_name(symbol).text, _COMPARED_LENGTH) for symbol in symbols[:_SHOWN]]
    if len(set(lines)) < len(lines):
        lines = [shortened(symbol, 2 * _COMPARED_LENGTH) for symbol in symbols[:_SHOWN]]
    if len(symbols) > _SHOWN:
        lines.append(f"and {len(symbols) - _SHOWN} more")
    return "".join(f"\n  {line}" for line in lines)


def _normalised(name: str) -> str:
    """One spelling for `k<4u>(const float *)` and `k<4>(float const*)`."""
    name = _WEST_CONST.sub(r"\1 const", name.strip().removeprefix("void "))
    return "".join(_LITERAL_SUFFIX.sub(r"\1", name).split())


def _forms(symbol: str) -> tuple[str, ...]:
    """The name with its parameters, without them, and without template arguments too; with its ABI tags and without."""
    demangled = demangled_name(symbol)
    name = _normalised(demangled.qualified)
    forms = _normalised(demangled.text), name, without_template_arguments(name)
    return (*forms, *(_ABI_TAG.sub("", form) for form in forms)) if "[abi:" in demangled.text else forms


def _unscoped(name: str) -> str:
    return name.rpartition("::")[2]
