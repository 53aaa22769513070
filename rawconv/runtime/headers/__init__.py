"""`header=`: a real compiler works out the types of a kernel's parameters, from the headers that it was built with."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rawconv.abi.c import declarations
from rawconv.abi.c.declared import Declared
from rawconv.abi.c.fitting import fit, fit_described
from rawconv.abi.mangled import demangled_name, split_outside_brackets, without_template_arguments
from rawconv.abi.signature import Signature
from rawconv.abi.types import Opaque, Pointer, Type
from rawconv.errors import ArgumentError, CompileError
from rawconv.objects.image import CodeObject, Image, described
from rawconv.objects.reader import Readable, read
from rawconv.runtime.headers.files import Headers, Paths
from rawconv.runtime.headers.probe import PROBE, Probed, probe
from rawconv.text import shortened

__all__ = ["Headers", "describe", "with_header"]

_ANONYMOUS = "(anonymous namespace)::"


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
    images = [described(image, functools.partial(_if_defined, headers, image.target)) for image in code.images]
    return replace(code, images=tuple(images))


def _if_defined(headers: Headers, target: str, signature: Signature) -> Signature:
    try:
        return describe(signature, target, headers)
    except CompileError:
        probe(headers, target, f'extern "C" __global__ void {PROBE}() {{}}')  # raises if the header itself is at fault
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
    """The header need not define what the pointers point to."""
    known = [param.type for param in signature.explicit if not param.is_scratch]
    if len(known) != len(spellings):
        return _probed(signature, target, headers, "", "", ", ".join(spellings))
    if all(param.type_source != "object" and not _lacks_fields(param.type) for param in signature.explicit):
        return Probed([Declared(None, kind, 1) for kind in known], ())
    is_vague = [isinstance(kind, Pointer) and _lacks_fields(kind) for kind in known]
    # The demangler's spelling of a type that we know may not be C++, as `float vector[4]` is not.
    is_class = [
        not isinstance(kind, Pointer) and "[" not in spelling.rpartition(">")[2]
        for kind, spelling in zip(known, spellings, strict=True)
    ]

    def attempt(wanted: Sequence[bool]) -> Probed:
        listed = [
            spelling if is_wanted else "void*" if isinstance(kind, Pointer) else f"rawconv_bytes<{kind.size}>"
            for spelling, kind, is_wanted in zip(spellings, known, wanted, strict=True)
        ]
        stand_in = "template <int N> struct alignas(N & -N) rawconv_bytes { char bytes[N]; };"
        found = _probed(signature, target, headers, "", stand_in, ", ".join(listed))
        kinds = zip(found.params, known, wanted, strict=True)
        return found._replace(
            params=[given if is_wanted else Declared(None, kind, 1) for given, kind, is_wanted in kinds]
        )

    try:
        return attempt([by_value or behind for by_value, behind in zip(is_class, is_vague, strict=True)])
    except CompileError:
        if not any(is_vague):
            raise
        return attempt(is_class)


def _lacks_fields(kind: Type) -> bool:
    return isinstance(kind.pointee if isinstance(kind, Pointer) else kind, Opaque) or hasattr(kind, "fields")


def _probed(signature: Signature, target: str, headers: Headers, scope: str, before: str, parameters: str) -> Probed:
    source = f'{before}\nextern "C" __global__ void {PROBE}({parameters}) {{}}'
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
