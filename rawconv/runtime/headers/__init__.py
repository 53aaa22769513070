"""`header=`: a real compiler works out the types of a kernel's parameters, from the headers that it was built with."""

import functools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rawconv.abi.c import declarations
from rawconv.abi.c.declared import Declared
from rawconv.abi.c.fitting import fit, fit_described
from rawconv.abi.c.mangled_types import dialect_of, type_of
from rawconv.abi.mangled import demangled_name, split_outside_brackets, without_template_arguments
from rawconv.abi.signature import Param, Signature
from rawconv.abi.types import Opaque, Pointer
from rawconv.errors import ArgumentError, CompileError
from rawconv.objects.image import CodeObject, Image, described
from rawconv.objects.reader import Readable, read
from rawconv.runtime.headers.files import Headers, Paths
from rawconv.runtime.headers.probing import PROBE, Probed, probe
from rawconv.text import shortened

__all__ = ["Headers", "describe", "if_defined", "with_header"]

_ANONYMOUS = "(anonymous namespace)::"
_STAND_INS = "template <int N> struct rawconv_bytes { char bytes[N]; }; template <class T> using rawconv_same = T;"
# nvcc describes what a pointer points to only if the code needs its size.
_USE = """template <class T, int = sizeof(T)> __device__ void rawconv_use(T* pointer, int) { ++pointer; }
template <class T> __device__ void rawconv_use(const T&, long) {}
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
    except CompileError:
        _check_compiles(headers, target)
        return replace(signature, notes=(*signature.notes, f"{headers} does not define the types of its parameters"))


def describe(signature: Signature, target: str, headers: Headers, prototype: str | None = None) -> Signature:
    """The signature with the types that the prototype, its mangled name or its declaration has in these headers."""
    demangled = demangled_name(signature.name)
    scope, _, name = without_template_arguments(demangled.qualified).replace(_ANONYMOUS, "").rpartition("::")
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

    spellings = [spelling.replace(_ANONYMOUS, "") for spelling in demangled.parameters]
    namings = {names for each in in_header if len(names := each.names()) == len(spellings) and any(names)}
    names = namings.pop() if len(namings) == 1 else (None,) * len(spellings)
    found = _of_mangled_name(signature, target, headers, spellings)
    named = [given._replace(name=name) for given, name in zip(found.params, names, strict=False)]
    return _checked(signature, headers, found._replace(params=named))


def _of_mangled_name(signature: Signature, target: str, headers: Headers, spellings: Sequence[str]) -> Probed:
    """Only classes are compiled, since the demangler's spelling of another type may not be C++."""
    params = [param for param in signature.explicit if not param.is_scratch]
    if len(params) != len(spellings):
        return _probed(signature, target, headers, "", "", ", ".join(spellings))
    named = [type_of(spelling, dialect_of(signature)) for spelling in spellings]
    by_value = [isinstance(kind, Opaque) for kind in named]
    behind = [isinstance(kind, Pointer) and isinstance(kind.pointee, Opaque) for kind in named]

    ends = [0, *((param.offset or 0) + param.size for param in params)]

    def attempt(wanted: Sequence[bool]) -> Probed:
        known = [Declared(None, param.type, 1) for param in params]
        if not any(wanted):
            return Probed(known, ())
        listed = [
            f"rawconv_same<{spelling}> rawconv_{number}" if wanted[number] else _stand_in(params[number], ends[number])
            for number, spelling in enumerate(spellings)
        ]
        found = _probed(signature, target, headers, "", _STAND_INS, ", ".join(listed))
        pairs = zip(found.params, known, wanted, strict=True)
        offsets = [offset if is_wanted else None for offset, is_wanted in zip(found.offsets, wanted, strict=False)]
        return Probed([given if is_wanted else other for given, other, is_wanted in pairs], offsets)

    try:
        return attempt(list(map(operator.or_, by_value, behind)))
    except CompileError:
        if not any(behind):
            raise
    found = attempt(by_value)  # the header need not define what a pointer points to
    if not any(by_value):
        _check_compiles(headers, target)
    return found


def _stand_in(param: Param, start: int) -> str:
    """Bytes that end where the parameter does, so that the next one is placed as it is in the kernel."""
    return f"rawconv_bytes<{param.size if param.offset is None else max(param.offset + param.size - start, 1)}>"


def _check_compiles(headers: Headers, target: str) -> None:
    try:
        probe(headers, target, f'extern "C" __global__ void {PROBE}() {{}}')
    except CompileError as error:
        raise CompileError(f"{headers} did not compile.\n{error}") from None


def _probed(signature: Signature, target: str, headers: Headers, scope: str, before: str, parameters: str) -> Probed:
    uses = "".join(f"rawconv_use({name}, 0);" for name in declarations.Declaration(parameters).names() if name)
    source = f'{before}\n{_USE}extern "C" __global__ void {PROBE}({parameters}) {{ {uses} }}'
    for namespace in reversed(split_outside_brackets(scope.replace("::", " "), " ") if scope else []):
        source = f"namespace {namespace} {{\n{source}\n}}"
    try:
        return probe(headers, target, source)
    except CompileError as error:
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
        doubt = ", or the prototype is not the kernel's" * is_prototype
        raise ArgumentError(
            f"{headers} is not the header that {shortened(signature.short_name)} was built from, "
            f"or the defines differ{doubt}:\n  {reason}"
        ) from None
    return typed
