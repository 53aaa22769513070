"""Pasted C++ as a kernel's parameters. cxxheaderparser reads the declarations, and this gives them their meaning."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from cxxheaderparser import types as cxx
from cxxheaderparser.errors import CxxParseError
from cxxheaderparser.parser import CxxParser
from cxxheaderparser.visitor import NullVisitor

from rawconv.abi.c import source, type_names
from rawconv.abi.c.declared import Declared, Prototype
from rawconv.abi.c.records import CType, Member, NeedsCompiler, Record, Unreadable
from rawconv.abi.c.scope import VOID, Scope
from rawconv.abi.types import Array, Enumeration, Integer, Opaque, Pointer, Scalar, Struct

_LARGEST_TYPE = 2**31
_LARGEST_ALIGNMENT = 16  # what `aligned` with no number asks for
_NEEDING_A_COMPILER = frozenset({"vector_size", "ext_vector_type", "mode", "ms_struct"})
_LIKE_A_MACRO = re.compile(r"#|\b_*[A-Z][A-Z\d_]{2,}\b|\b_Pragma\b")
_UNEXPECTED = re.compile(r"unexpected '([^']*)'(, expected ',')?")


def parse(text: str, dialect: type_names.Dialect, kernel: str | None = None) -> Prototype:
    """The parameters of the function named `kernel`, or else of the last one."""
    visitor = _Visitor(Scope(dialect))
    try:
        CxxParser("prototype", source.standard_cpp(text), visitor).parse()
    except CxxParseError as error:
        raise _reason(error, bool(_LIKE_A_MACRO.search(text))) from None
    if not visitor.functions:
        return Prototype(())
    last = visitor.functions[-1]
    named = [] if last[0] == source.PARAMETERS else [each for each in visitor.functions if each[0] == kernel]
    name, params = (named or [last])[-1]
    if isinstance(params, Unreadable):
        raise params
    return Prototype(params, None if name == source.PARAMETERS else name)


def _reason(error: CxxParseError, may_use_macros: bool) -> Exception:
    if isinstance(error.__cause__, Unreadable | RecursionError):
        return error.__cause__
    advice = ". If it uses a macro, put it in a file, and pass that as header= (--header)" * may_use_macros
    if found := _UNEXPECTED.search(str(error)):
        cause = "expected a comma or the end" if found[2] else "that is not C++"
        return Unreadable(f"at {found[1]!r}: {cause}{advice}")
    return Unreadable(f"it is not C++ ({str(error.__cause__ or error)[:100]}){advice}")


def _as_written(name: str | None) -> str | None:
    return name and name.replace(source.DOLLAR, "$")


def _words(value: cxx.Value) -> list[str]:
    return [token.value for token in value.tokens]


def _name(name: cxx.PQName) -> str:
    def spelled(segment: cxx.PQNameSegment) -> str:
        if isinstance(segment, cxx.AnonymousName):
            return f"#{segment.id}"
        if isinstance(segment, cxx.DecltypeSpecifier | cxx.AutoSpecifier):
            raise NeedsCompiler(segment.format())
        return segment.format()

    return "::".join(map(spelled, name.segments))


class _Class:
    """A class whose definition has begun."""

    def __init__(self, name: str, record: Record) -> None:
        self.name, self.record = name, record
        self.reason: Unreadable | None = None

    def attempt(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Unreadable as reason:
            self.reason = self.reason or reason

    def finish(self) -> CType:
        if self.reason:
            raise self.reason
        return self.record.laid_out()


class _Visitor(NullVisitor):
    def __init__(self, scope: Scope) -> None:
        self.functions: list[tuple[str, tuple[Declared, ...] | Unreadable]] = []
        self._scope = scope
        self._classes: list[_Class] = []
        self._packs: list[int | None] = [None]

    def on_pragma(self, state: Any, content: cxx.Value) -> None:
        words = _words(content)
        if "push" in words:
            self._packs.append(self._packs[-1])
        elif "pop" in words and len(self._packs) > 1:
            self._packs.pop()
        elif words == ["pack", "(", ")"]:
            self._packs[-1] = None
        for number in filter(str.isdecimal, words):
            self._packs[-1] = self._alignment([number])

    def on_namespace_start(self, state: Any) -> None:
        outer = self._scope.qualified("").removesuffix("::")
        for name in state.namespace.names:
            self._scope.path.append(self._scope.qualified(name))
            self._scope.namespaces.add(self._scope.path[-1])
        if state.namespace.inline:
            self._scope.include(outer, f"::{self._scope.path[-1]}")

    def on_namespace_end(self, state: Any) -> None:
        del self._scope.path[len(self._scope.path) - len(state.namespace.names) :]

    def on_namespace_alias(self, state: Any, alias: cxx.NamespaceAlias) -> None:
        self._scope.include(self._scope.qualified(alias.alias), "::".join(alias.names))

    def on_using_namespace(self, state: Any, namespace: list[str]) -> None:
        self._scope.include(self._scope.qualified("").removesuffix("::"), "::".join(namespace))

    def on_using_declaration(self, state: Any, using: cxx.UsingDecl) -> None:
        name = _name(using.typename)
        self._define(name.rpartition("::")[2], lambda: self._scope.type(name))
        if name.startswith("std::"):
            self._scope.taken_from_std.add(name.removeprefix("std::"))

    def on_forward_decl(self, state: Any, fdecl: cxx.ForwardDecl) -> None:
        name, base = _name(fdecl.typename), fdecl.enum_base
        if (fdecl.typename.classkey or "").startswith("enum"):
            self._define(name, lambda: self._scope.type(_name(base) if base else "int"))
        elif not self._scope.has(name):
            self._declare(self._scope.qualified(name))

    def on_typedef(self, state: Any, typedef: cxx.Typedef) -> None:
        self._define(typedef.name, lambda: self._alias(typedef.name, typedef.type, typedef.attributes))

    def on_using_alias(self, state: Any, using: cxx.UsingAlias) -> None:
        self._define(using.alias, lambda: self._alias(using.alias, using.type, using.attributes))

    def on_variable(self, state: Any, v: cxx.Variable) -> None:
        self._constant(_name(v.name), v.value)

    def on_enum(self, state: Any, enum: cxx.EnumDecl) -> None:
        self._define(_name(enum.typename), lambda: self._enumeration(enum))

    def on_function(self, state: Any, fn: cxx.Function) -> None:
        name = _as_written(_name(fn.name).rpartition("::")[2].partition("<")[0]) or ""
        try:
            self.functions.append((name, tuple(self._parameters(fn))))
        except Unreadable as reason:
            self.functions.append((name, reason))

    def on_class_start(self, state: Any) -> None:
        declaration: cxx.ClassDecl = state.class_decl
        name = self._scope.qualified(_name(declaration.typename))
        opened = _Class(name, Record(name, union=declaration.typename.classkey == "union", pack=self._packs[-1]))
        self._declare(name)  # so that it may point to its own kind
        opened.attempt(lambda: self._begin(opened, declaration))
        self._classes.append(opened)
        self._scope.path.append(name)

    def on_class_field(self, state: Any, f: cxx.Field) -> None:
        if f.static:
            self._constant(f.name or "", f.value)
        else:
            self._classes[-1].attempt(lambda: self._add_field(self._classes[-1].record, f))

    def on_class_method(self, state: Any, method: cxx.Method) -> None:
        opened = self._classes[-1]
        if method.virtual or method.pure_virtual or method.override:
            opened.reason = NeedsCompiler(f"{opened.name}, which has a virtual function,")
        elif (method.constructor or method.destructor) and not (method.default or method.deleted):
            opened.record.plain = False
        elif (method.constructor or method.destructor or method.operator == "=") and opened.record.plain:
            opened.record.plain = None

    def on_class_end(self, state: Any) -> None:
        opened = self._classes.pop()
        self._scope.path.pop()
        self._scope.define(opened.name, opened.finish)

    def _define(self, name: str, work_out: Callable[[], CType | int]) -> None:
        self._scope.define(self._scope.qualified(name), work_out)

    def _declare(self, name: str) -> None:
        self._scope.define(name, lambda: CType(Opaque(0, name), 1))

    def _constant(self, name: str, value: cxx.Value | None) -> None:
        if value is not None:
            self._define(name, lambda: self._scope.constant([word for word in _words(value) if word not in "{}"]))

    def _begin(self, opened: _Class, declaration: cxx.ClassDecl) -> None:
        if declaration.template:
            raise NeedsCompiler(f"the template {opened.name}")
        opened.record.forced_align, opened.record.packed = self._attributes(declaration.attributes)
        for base in declaration.bases:
            if base.virtual:
                raise NeedsCompiler(f"the virtual base of {opened.name}")
            opened.record.bases.append(self._named(base.typename))
            self._scope.include(opened.name, _name(base.typename))

    def _add_field(self, record: Record, field: cxx.Field) -> None:
        kind = self._complete(field.name, self._type(field.type))
        is_anonymous = isinstance(kind.type, Struct) and "#" in kind.type.name
        if field.name is None and field.bits is None and not is_anonymous:
            return
        if field.access != "public":
            record.plain = False
        elif field.value is not None and record.plain:
            record.plain = None
        if field.name and isinstance(kind.type, Struct) and is_anonymous:
            kind = kind._replace(type=replace(kind.type, name=field.name))
        width = self._scope.constant(_words(field.bits)) if isinstance(field.bits, cxx.Value) else field.bits
        align, packed = self._attributes(field.attributes)
        record.members.append(Member(_as_written(field.name), kind, align, width, packed))

    def _alias(self, name: str, declared: cxx.TypeId, attributes: Sequence[cxx.Attribute]) -> CType:
        kind = self._type(declared)
        if isinstance(kind.type, Struct | Enumeration) and "#" in kind.type.name:
            kind = kind._replace(type=replace(kind.type, name=name))
        return kind._replace(align=self._attributes(attributes)[0] or kind.align)

    def _enumeration(self, enum: cxx.EnumDecl) -> CType:
        name, is_scoped = _name(enum.typename), enum.typename.classkey != "enum"
        members: dict[str, int] = {}
        self._scope.path.append(self._scope.qualified(name))
        try:
            value = 0
            for member in enum.values:
                members[member.name] = value = self._scope.constant(_words(member.value)) if member.value else value
                self._define(member.name, functools.partial(int, value))
                value += 1
        except Unreadable:
            if not enum.base and not is_scoped:  # its values decide its size
                raise
        finally:
            self._scope.path.pop()
        for member_name, value in {} if is_scoped else members.items():
            self._define(member_name, functools.partial(int, value))
        base = self._named(enum.base).type if enum.base else _holding(list(members.values()))
        if not isinstance(base, Scalar | Integer) or self._attributes(enum.attributes) != (0, False):
            raise NeedsCompiler(f"the enum {name}")
        dtype = type_names.signed_if_unknown(base).dtype
        return CType(Enumeration(dtype, base.size, name, tuple(members.items())), base.size)

    def _parameters(self, function: cxx.Function) -> Iterator[Declared]:
        if function.template and any(each.params for each in _listed(function.template)):
            raise NeedsCompiler("a template's parameter list")
        names = set()
        for parameter in function.parameters:
            name = _as_written(parameter.name)
            if name in names and name not in (None, "pad"):
                raise Unreadable(f"two parameters are named {name}")
            names.add(name)
            if isinstance(parameter.type, cxx.Array):
                kind = self._pointer_to(parameter.type.array_of)
            else:
                kind = self._type(parameter.type)
            if isinstance(kind.type, Array):  # by a typedef
                kind = CType(Pointer(kind.type.element, kind.const), Pointer().size)
            yield Declared(name, self._complete(name, kind).type, kind.align)

    def _complete(self, name: str | None, kind: CType) -> CType:
        if not kind.type.size:
            raise Unreadable(f"{name or 'a parameter'} has a type with no definition")
        return kind

    def _type(self, declared: cxx.TypeId) -> CType:
        match declared:
            case cxx.Type():
                kind = self._named(declared.typename)
                return kind._replace(const=kind.const or declared.const)
            case cxx.Pointer():
                return self._pointer_to(declared.ptr_to)._replace(const=declared.const)
            case cxx.Array():
                kind = self._type(declared.array_of)
                count = self._scope.constant(_words(declared.size)) if declared.size else 0
                if count < 1 or kind.type.size * count > _LARGEST_TYPE:
                    raise Unreadable(f"an array cannot have {count} elements")
                return kind._replace(type=Array(kind.type, count), data_size=None)
            case cxx.FunctionType():
                self._pointer_to(declared.return_type)  # refuses a macro's call that only looks like a function
                return VOID
            case cxx.Reference() | cxx.MoveReference():
                raise Unreadable("a reference is passed as an address, so declare it as a pointer")
        raise NeedsCompiler("a pointer to a member")

    def _pointer_to(self, declared: cxx.TypeId) -> CType:
        if isinstance(declared, cxx.Type) and self._scope.is_unreadable(_name(declared.typename).partition("<")[0]):
            return CType(Pointer(Opaque(0, _name(declared.typename)), declared.const), Pointer().size)
        pointee = self._type(declared)
        return CType(Pointer(None if pointee.type == VOID.type else pointee.type, pointee.const), Pointer().size)

    def _named(self, typename: cxx.PQName) -> CType:
        name = _name(typename)
        if typename.classkey and not self._scope.has(name) and not type_names.find(name, self._scope.dialect):
            if typename.classkey.startswith("enum"):
                return self._scope.type("int")
            self._declare(name)
        template = name.partition("<")[0]
        if template != name and not type_names.find(name, self._scope.dialect):
            raise NeedsCompiler(f"the template {template}")
        return self._scope.type(name)

    def _attributes(self, attributes: Sequence[cxx.Attribute]) -> tuple[int, bool]:
        """The alignment that they ask for, and whether they pack."""
        align, packed = 0, False
        for attribute in attributes:
            name = attribute.name.strip("_")
            if name in ("alignas", "aligned"):
                align = max(align, self._alignment(_words(attribute.value)) if attribute.value else _LARGEST_ALIGNMENT)
            elif name in _NEEDING_A_COMPILER:
                raise NeedsCompiler(f"the attribute {name}")
            packed |= name == "packed"
        return align, packed

    def _alignment(self, words: list[str]) -> int:
        try:
            return self._scope.type(" ".join(words).replace(" :: ", "::")).align
        except Unreadable:
            value = self._scope.constant(words)
        if value < 1 or value & (value - 1):
            raise Unreadable(f"the alignment {value} is not a power of two")
        return value


def _listed(template: cxx.TemplateDecl | list[cxx.TemplateDecl]) -> list[cxx.TemplateDecl]:
    return template if isinstance(template, list) else [template]


def _holding(values: list[int]) -> Scalar:
    """The first of int, unsigned and their 64-bit kin that holds every value."""
    lowest, highest = min(values, default=0), max(values, default=0)
    for size in (4, 8):
        if -(1 << 8 * size - 1) <= lowest and highest < 1 << 8 * size - 1:
            return type_names.integer(size)
        if lowest >= 0 and highest < 1 << 8 * size:
            return type_names.integer(size, signed=False)
    raise Unreadable("an enum's values do not fit in 64 bits")
