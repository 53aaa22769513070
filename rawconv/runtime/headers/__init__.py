"""`header=`: a real compiler works out the types of a kernel's parameters, from the headers that it was built with."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rawconv.abi.c import declarations
from rawconv.abi.c.declared import Declared
from rawconv.abi.c.fitting import fit, fit_described
from rawconv.abi.c.mangled_types import dialect_of, type_of
from rawconv.abi.c.type_names import THIS_HOST
from rawconv.abi.coverage import has_fields
from rawconv.abi.mangled import demangled_name, split_outside_brackets, without_template_arguments
from rawconv.abi.signature import HeaderUsed, Param, Signature
from rawconv.abi.types import Opaque, Pointer
from rawconv.errors import ArgumentError, CompileError
from rawconv.objects.image import CodeObject, Image, described
from rawconv.objects.reader import Readable, read
from rawconv.runtime.headers.files import Headers, Paths
from rawconv.runtime.headers.probing import PROBE, HeaderError, Probed, probe
from rawconv.text import shortened

__all__ = ["Headers", "describe", "if_defined", "with_header"]

_ANONYMOUS = "(anonymous namespace)::"
# Inline namespaces and tags that name one build's versions and targets, and that C++ finds its own way through.
_OF_ONE_BUILD = re.compile(r"\b(?:(?:CUB|THRUST)_\d+_\w+|_INTERNAL_\w+|__\d+|__cxx11)::|\[abi:[^\]]*\]")
_UNNAMEABLE = re.compile(r"['{](?:lambda|unnamed)|__nv_h?dl_wrapper_t|\)::|\$_\d")
# The user's macros may have any short name.
_STAND_INS = """template <int rawconv_N> struct rawconv_bytes { char rawconv_each[rawconv_N]; };
template <class rawconv_T> using rawconv_same = rawconv_T;
"""
# nvcc describes what a pointer points to only if the code needs its size.
_USE = """template <class rawconv_T, int = sizeof(rawconv_T)>
__device__ void rawconv_use(rawconv_T* rawconv_pointer, int) { ++rawconv_pointer; }
template <class rawconv_T> __device__ void rawconv_use(const rawconv_T&, long) {}
"""


def with_header(
    source: Readable | CodeObject | Image,
    header: Paths,
    *,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    defines: Mapping[str, Any] | None = None,
) -> CodeObject:
    """The code object, with the fields that a header gives its kernels' parameters: for `explain` and `diff`.

    A kernel is worked out when it is first asked for. One whose types the header lacks stays as it was, with a note.
    """
    headers, code = Headers.of(header, include_dirs, defines), read(source)
    images = [described(image, functools.partial(if_defined, headers, image.target)) for image in code.images]
    return replace(code, images=tuple(images))


def if_defined(headers: Headers, target: str, signature: Signature) -> Signature:
    try:
        return describe(signature, target, headers)
    except HeaderError:
        raise
    except CompileError:
        _check_compiles(headers, target)
        return replace(signature, notes=(*signature.notes, f"{headers} does not define the types of its parameters"))


def describe(signature: Signature, target: str, headers: Headers, prototype: str | None = None) -> Signature:
    """The signature with the types that the prototype, its mangled name or its declaration has in these headers."""
    demangled = demangled_name(signature.name)
    scope, _, name = _as_source(without_template_arguments(demangled.qualified)).rpartition("::")
    if prototype is not None and not isinstance(prototype, str):
        raise ArgumentError(f'a prototype is a string such as "float* x, int n", not {type(prototype).__name__}')
    written = declarations.of_prototype(prototype, name) if prototype is not None else None
    if written and not (written.is_template and demangled.parameters):
        found = _probed(signature, target, headers, scope, written.definitions, written.parameters)
        return _checked(signature, headers, found, is_prototype=True)

    in_header = [written] if written else [each for text in headers.texts for each in declarations.find(text, name)]
    if demangled.parameters is None:
        if not in_header:
            raise CompileError(
                f"{shortened(name)} has no types in its name, and {headers} does not declare it.\n"
                "  Give a prototype too."
            )
        return _checked(signature, headers, _probed(signature, target, headers, "", "", in_header[-1].parameters))

    spellings = list(map(_as_source, demangled.parameters))
    namings = {names for each in in_header if len(names := each.names()) == len(spellings) and any(names)}
    names = namings.pop() if len(namings) == 1 else (None,) * len(spellings)
    found = _of_mangled_name(signature, target, headers, spellings)
    named = [given._replace(name=name) for given, name in zip(found.params, names, strict=False)]
    return _checked(signature, headers, found._replace(params=named))


def _as_source(spelling: str) -> str:
    return _OF_ONE_BUILD.sub("", spelling.replace(_ANONYMOUS, ""))


def _of_mangled_name(signature: Signature, target: str, headers: Headers, spellings: Sequence[str]) -> Probed:
    """Only classes are compiled, since the demangler's spelling of another type may not be C++."""
    params = [param for param in signature.explicit if not param.is_scratch]
    if len(params) != len(spellings):
        return _probed(signature, target, headers, "", "", ", ".join(spellings))
    named = [type_of(spelling, dialect_of(signature)) for spelling in spellings]
    nameable = [(number, kind) for number, kind in enumerate(named) if not _UNNAMEABLE.search(spellings[number])]
    by_value = {number for number, kind in nameable if isinstance(kind, Opaque)}
    behind = {number for number, kind in nameable if isinstance(kind, Pointer) and isinstance(kind.pointee, Opaque)}
    ends = [0, *((param.offset or 0) + param.size for param in params)]

    found = Probed([Declared(None, param.type, 1) for param in params], [None] * len(params))
    lacks: list[CompileError] = []

    def learn(wanted: set[int]) -> bool:
        nonlocal found
        listed = [
            f"rawconv_same<{spelling}> rawconv_{number}"
            if number in wanted
            else _stand_in(params[number], ends[number])
            for number, spelling in enumerate(spellings)
        ]
        try:
            new = _probed(signature, target, headers, "", _STAND_INS, ", ".join(listed))
        except HeaderError:
            raise
        except CompileError as error:
            lacks.append(error)
            return False
        newest = [new if number in wanted else found for number in range(len(params))]
        found = Probed(
            [side.params[number] for number, side in enumerate(newest)],
            [side.offsets[number] if len(side.offsets) == len(params) else None for number, side in enumerate(newest)],
        )
        return True

    if not by_value | behind or learn(by_value | behind) or not by_value or (behind and learn(by_value)):
        return found  # the header need not define what a pointer points to
    if len(by_value) == 1 or not sum(learn({number}) for number in by_value):
        raise lacks[-1]
    return found


def _stand_in(param: Param, start: int) -> str:
    """Bytes that end where the parameter does, so that the next one is placed as it is in the kernel."""
    return f"rawconv_bytes<{param.size if param.offset is None else max(param.offset + param.size - start, 1)}>"


def _check_compiles(headers: Headers, target: str) -> None:
    try:
        probe(headers, target, f'extern "C" __global__ void {PROBE}() {{}}')
    except CompileError as error:
        raise HeaderError(f"{headers} did not compile.\n{error}") from None


def _probed(signature: Signature, target: str, headers: Headers, scope: str, before: str, parameters: str) -> Probed:
    uses = "".join(f"rawconv_use({name}, 0);" for name in declarations.Declaration(parameters).names() if name)
    source = f'{before}\n{_USE}extern "C" __global__ void {PROBE}({parameters}) {{ {uses} }}'
    for namespace in reversed(split_outside_brackets(scope.replace("::", " "), " ") if scope else []):
        source = f"namespace {namespace} {{\n{source}\n}}"
    try:
        return probe(headers, target, source)
    except CompileError as error:
        if isinstance(error, HeaderError):  # or a template there refused the probe's arguments
            _check_compiles(headers, target)
        subject = f"{shortened(signature.short_name)}: the types of its parameters did not compile with {headers}"
        raise CompileError(f"{subject}.\n{error}") from None


def _checked(signature: Signature, headers: Headers, found: Probed, *, is_prototype: bool = False) -> Signature:
    try:
        typed = (fit if is_prototype else fit_described)(signature, found.params, "header")
        ours = [param.offset for param in typed.explicit if not param.is_scratch]
        if len(ours) == len(found.offsets) and not is_prototype:
            for number, (offset, theirs) in enumerate(zip(ours, found.offsets, strict=True), 1):
                if None not in (offset, theirs) and offset != theirs:
                    raise ArgumentError(f"it puts argument {number} at offset {theirs}, and the object at {offset}.")
    except ArgumentError as error:
        reason = str(error).removeprefix(signature.short_name).lstrip(":, ")
        reason += f"\n  Note that {_other_long(signature)}." * (dialect_of(signature).long != THIS_HOST.long)
        doubt = ", or the prototype is not the kernel's" * is_prototype
        raise ArgumentError(
            f"{headers} is not the header that {shortened(signature.short_name)} was built from, "
            f"or the defines differ{doubt}:\n  {reason}"
        ) from None
    is_described = any(param.type_source == "debug information" for param in signature.params)
    used = HeaderUsed(str(headers), headers.fingerprint, is_described or not any(map(has_fields, typed.params)))
    return replace(typed, notes=(*typed.notes, *_limits(signature, typed, headers)), header=used)


def _other_long(signature: Signature) -> str:
    theirs = dialect_of(signature).long
    return f"long has {theirs} bytes in the object, but {THIS_HOST.long} here, which only a prototype allows for"


def _limits(stated: Signature, typed: Signature, headers: Headers) -> Iterator[str]:
    """What the header left unknown."""
    called = [param for param in typed.explicit if not param.is_automatic]
    labelled = [(param.name or f"#{number}", param) for number, param in enumerate(called, 1)]
    unknown = [(label, param) for label, param in labelled if isinstance(param.type, Opaque)]
    if local := [label for label, param in unknown if _UNNAMEABLE.search(param.declared or "")]:
        yield f"only debug information can describe a lambda or a function's own type, as in {', '.join(local)}"
    if lacking := [label for label, _ in unknown if label not in local]:
        yield f"{headers} does not define the type of {', '.join(lacking)}"
    if dialect_of(stated).long != THIS_HOST.long:
        yield _other_long(stated)
