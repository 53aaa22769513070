"""The types and constants that a prototype defines, found as C++ finds names."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from rawconv.abi.c import type_names
from rawconv.abi.c.records import CType, Unreadable
from rawconv.abi.types import Opaque, Pointer, Struct

VOID = CType(Opaque(0, "void"), 1)

_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(Fraction(a, b)),  # C rounds towards zero
    ast.Mod: lambda a, b: a - b * int(Fraction(a, b)),
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda value, bits: value << min(bits, 64),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}
_OPERAND = re.compile(r"(sizeof|alignof) \( ([\w: *]+?) \)|(\d[\w']*)|'(.)'|((?::: )?[A-Za-z_]\w*(?: :: \w+)*)")
_WIDE = r"(?:std :: )?(?:int|unsigned|unsigned int|size_t|u?int(?:32|64)_t)"
_CAST = re.compile(rf"(?<!sizeof )(?<!alignof )\( {_WIDE} \)|static_cast < {_WIDE} >")
_UNSIGNED = re.compile(r"\b\d[\da-fx']*(ul*|l+u)\b", re.IGNORECASE)
_LARGEST_CONSTANT = 1 << 64


class Scope:
    """What cannot be read is kept as its reason, which is raised only if the kernel's parameters need it."""

    def __init__(self, dialect: type_names.Dialect) -> None:
        self.dialect = dialect
        self.path: list[str] = []  # the open namespaces and classes, each by its full name
        self._names: dict[str, CType | int | Unreadable] = {"true": 1, "false": 0, "void": VOID}
        self.namespaces: set[str] = set()
        self.taken_from_std: set[str] = set()
        self._also_in: dict[str, list[str]] = {}  # a scope's bases and used namespaces

    def qualified(self, name: str) -> str:
        return f"{self.path[-1]}::{name}" if self.path else name

    def define(self, name: str, work_out: Callable[[], CType | int]) -> None:
        try:
            self._names[name] = work_out()
        except Unreadable as reason:
            self._names[name] = reason

    def include(self, scope: str, other: str) -> None:
        """Make the names in `other` visible in `scope`."""
        self._also_in.setdefault(scope, []).extend(self._candidates(other, deep=False))

    def _is_from_std(self, name: str) -> bool:
        """Whether a using directive or declaration has made `std::NAME` visible."""
        return f"std::{name}" in self._candidates(name) or name in self.taken_from_std

    def has(self, name: str) -> bool:
        return self._lookup(name) is not None

    def type(self, name: str) -> CType:
        found = self._lookup(name)
        if isinstance(found, Unreadable):
            raise found
        if isinstance(found, CType):
            if isinstance(found.type, Opaque) and isinstance(later := self._names.get(found.type.name or ""), CType):
                return later._replace(const=found.const)  # a typedef made before the definition
            return found
        is_standard = "<" in name and self._is_from_std(name.partition("<")[0])  # its complex is aligned differently
        if known := type_names.find(f"std::{name}" if is_standard else name, self.dialect):
            return CType(known.type, known.align)
        if not self.path and isinstance(found := self._in_some_namespace(name), CType):
            return found
        if isinstance(found, Unreadable):
            raise found
        if " " in name and "<" not in name:
            raise Unreadable(f"{name!r} is not a type")
        raise Unreadable(
            f"{name} is not a known type. Define it before the parameters, or pass its file as header= (--header); "
            "for a pointer, void* will do"
        )

    def _in_some_namespace(self, name: str) -> CType | int | Unreadable | None:
        """Parameters are copied from inside a namespace, and pasted after its header. A name that only one has."""
        found = [self._names[full] for namespace in self.namespaces if (full := f"{namespace}::{name}") in self._names]
        return found[0] if len(found) == 1 else None

    def is_unreadable(self, name: str) -> bool:
        return isinstance(self._lookup(name), Unreadable)

    def constant(self, tokens: Sequence[str]) -> int:
        text = " ".join(tokens).replace("> >", ">>")
        try:
            value = _evaluate(ast.parse(_OPERAND.sub(self._operand, _CAST.sub("", text).strip()), mode="eval").body)
        except (SyntaxError, ValueError, ZeroDivisionError):
            raise Unreadable(f"{text!r} is not an integer constant, or needs a compiler (header=)") from None
        if value < 0 and (longs := [suffix.lower().count("l") for suffix in _UNSIGNED.findall(text)]):
            return value % (1 << 8 * (4, self.dialect.long, 8)[min(max(longs), 2)])  # as in ~0u
        return value

    def _operand(self, found: re.Match[str]) -> str:
        operation, operand, number, character, name = found.groups()
        if operation:
            is_pointer = operand.endswith("*")
            kind = CType(Pointer(), Pointer().size) if is_pointer else self.type(operand.replace(" :: ", "::"))
            return str(kind.type.size if operation == "sizeof" else kind.align)
        if number:
            return re.sub(r"^0(?=\d)", "0o", number.rstrip("uUlL").replace("'", ""))
        value = ord(character) if character else self._lookup(name.replace(" ", ""))
        if not isinstance(value, int):
            raise ValueError(name)
        return f"({value})"

    def _lookup(self, name: str) -> CType | int | Unreadable | None:
        return next((self._names[each] for each in self._candidates(name) if each in self._names), None)

    def _candidates(self, name: str, *, deep: bool = True) -> Iterator[str]:
        for scope in [""] if name.startswith("::") else [*reversed(self.path), ""]:
            full = f"{scope}::{name.removeprefix('::')}".removeprefix("::")
            if deep:
                yield from self._spellings(full, scope, set())
            else:
                known = self._names.get(full)
                yield known.type.name if isinstance(known, CType) and isinstance(known.type, Struct) else full

    def _spellings(self, name: str, start: str, seen: set[str]) -> Iterator[str]:
        """The name, and the same through each base or used namespace of a scope that it passes after `start`."""
        yield name
        for scope, others in self._also_in.items():
            if len(scope) >= len(start) and scope not in seen and (not scope or name.startswith(f"{scope}::")):
                seen.add(scope)
                for other in others:
                    yield from self._spellings(f"{other}::{name.removeprefix(f'{scope}::')}", other, seen)


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_evaluate(node.operand))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            value = _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
            if abs(value) <= _LARGEST_CONSTANT:
                return value
    raise ValueError("not a constant")
