"""A parser for a kernel's parameter list, with the definitions that go before it."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, NoReturn

from rawconv.abi.c import type_names
from rawconv.abi.types import Array, Opaque, Pointer, Type
from rawconv.errors import ArgumentError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_TOKEN = re.compile(r'[A-Za-z_$][\w$]*(?:::[A-Za-z_$][\w$]*)*|\d\w*|"[^"]*"|<<|>>|\S', re.ASCII)
_NAME = re.compile(r"[A-Za-z_$]")
_STANDARD_NAMESPACE = re.compile(r"^(cuda::)?std::")
_ALIGNERS = frozenset({"alignas", "_Alignas", "__align__"})
_IGNORED = frozenset(
    {"volatile", "restrict", "__restrict", "__restrict__", "__grid_constant__", "__global__", "extern", '"C"', "static"}
)
_IGNORED_CALLS = frozenset({"__launch_bounds__", "__cluster_dims__", "__maxnreg__"})
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(Fraction(a, b)),  # C rounds towards zero
    ast.BitOr: operator.or_,
    ast.LShift: lambda value, bits: value << min(bits, 64),
    ast.RShift: operator.rshift,
}
_LARGEST_TYPE = 2**31
_VOID = Opaque(0, "void")


class Declared(NamedTuple):
    name: str | None
    type: Type
    align: int


@dataclass(frozen=True)
class Prototype:
    params: tuple[Declared, ...]
    name: str | None = None  # the function's, if a whole declaration was given


class _Base(NamedTuple):
    """What the words before a declarator say."""

    type: Type
    align: int
    const: bool = False
    forced_align: int = 1

    def alias(self, kind: Type, align: int) -> "_Base":
        """What a `typedef` or `using` of these words stands for. A pointer has taken the `const` for its pointee."""
        return _Base(kind, align, self.const and not isinstance(kind, Pointer))


class Parser:
    def __init__(self, text: str, tensor_map_align: int) -> None:
        self._types = {
            name: _Base(kind, type_names.alignment(kind, tensor_map_align))
            for name, kind in type_names.BUILT_IN.items()
        }
        self._types["void"] = _Base(_VOID, 1)
        self._constants: dict[str, int] = {}
        self._tokens: list[str] = []
        self._at = 0
        self._tokenise(text)

    def _tokenise(self, text: str) -> None:
        macros: dict[str, list[str]] = {}
        for line in _COMMENT.sub(" ", text.removeprefix("\ufeff")).splitlines():
            words = _TOKEN.findall(line)
            expanded = [token for word in words for token in macros.get(word, [word])]
            if words[:2] == ["#", "define"] and len(words) > 2:
                macros[words[2]] = [token for word in words[3:] for token in macros.get(word, [word])][:64]
            elif words[:1] != ["#"]:
                self._tokens += expanded
            elif words[1:2] != ["include"] and words[1:] != ["pragma", "once"]:
                raise ArgumentError(f"cannot read the prototype: {line.strip()!r} is not supported")

    def parse(self) -> Prototype:
        while self._definition():
            pass
        start = self._at
        name = self._function_name()
        if name is None:
            self._at = start
        enclosed = self._take("(")
        params = self._parameters()
        if enclosed:
            self._expect(")")
        self._take(";")
        if self._next and not (enclosed and self._next == "{"):
            self._fail("expected a comma or the end")
        return Prototype(params, name)

    def _definition(self) -> bool:
        """Read one definition that ends with a semicolon, if one comes next."""
        ahead = self._tokens[self._at :]
        if self._take("typedef"):
            base = self._base()
            for name, kind, align in self._declarators(base):
                self._types[name] = base.alias(kind, align)
        elif self._take("using"):
            name = self._name()
            self._expect("=")
            base = self._base()
            _, kind, align = self._declarator(base)
            self._types[name] = base.alias(kind, align)
        elif "constexpr" in ahead[:2]:
            self._at += ahead.index("constexpr") + 1
            self._base()
            name = self._name()
            self._expect("=")
            self._constants[name] = self._constant()
        elif self._next in ("struct", "class", "union", "enum"):
            start = self._at
            self._base()
            if self._next != ";":
                self._at = start
                return False
        else:
            return False
        self._expect(";")
        return True

    def _function_name(self) -> str | None:
        """Read up to the parenthesis of `__global__ void name(`, if that comes next."""
        self._attributes()
        if not self._take("void"):
            return None
        self._attributes()
        return self._name() if self._tokens[self._at + 1 : self._at + 2] == ["("] else None

    def _parameters(self) -> tuple[Declared, ...]:
        if self._tokens[self._at : self._at + 2] in (["void"], ["void", ")"]):
            self._at += 1
        params: list[Declared] = []
        while self._next not in ("", ")"):
            param = self._declarator(self._base(), parameter=True)
            if param.name and param.name != "pad" and any(param.name == other.name for other in params):
                self._fail(f"two parameters are named {param.name}")
            params.append(self._complete(param))
            if not self._take(","):
                break
        return tuple(params)

    def _base(self) -> _Base:
        words: list[str] = []
        found: _Base | None = None
        const, forced = False, 1
        while True:
            forced = max(forced, self._attributes())
            if self._take("const"):
                const = True
            elif found is None and self._next in type_names.INTEGER_WORDS:
                words.append(self._name())
            elif found or words:
                break
            else:
                found = self._named_type()
        if found is None:
            kind = type_names.from_words(words) or self._fail(f"{' '.join(words)!r} is not a type")
            found = _Base(kind, kind.size)
        return _Base(found.type, found.align, const or found.const, forced)

    def _named_type(self) -> _Base:
        if self._take("enum"):
            return self._enum()
        if self._next in ("struct", "class", "union"):
            return self._struct(union=self._name() == "union")
        if not _NAME.match(self._next):
            self._fail("expected a type")
        name = _STANDARD_NAMESPACE.sub("", self._next)
        if name not in self._types:
            self._fail(f"{name} is not a known type. Define it before the parameters; for a pointer, void* will do")
        self._at += 1
        return self._types[name]

    def _struct(self, *, union: bool) -> _Base:
        align = self._attributes()
        name = self._name() if self._next != "{" else None
        if not self._take("{"):
            return self._types.setdefault(name or "", _Base(Opaque(0, name), 1))
        if name:
            self._types[name] = _Base(Opaque(0, name), 1)  # so that it may point to its own kind
        members: list[tuple[str, Type, int]] = []
        while not self._take("}"):
            for member in self._declarators(self._base()):
                if any(member[0] == other[0] for other in members):
                    self._fail(f"two fields are named {member[0]}")
                self._complete(Declared(*member))
                members.append(member)
            self._expect(";")
        align = max(align, self._attributes())
        title = name or (self._next if _NAME.match(self._next) else "struct")
        struct = type_names.lay_out(title, members, align, union=union)
        if 1 < align < struct.align:
            self._fail(f"{title} is aligned to less than its fields need, which nvcc and clang lay out differently")
        found = _Base(Opaque(struct.size, title) if union else struct, struct.align)
        for alias, known in self._types.items():
            if known.type == Opaque(0, name):  # its own name, and typedefs made before this definition
                self._types[alias] = found._replace(const=known.const)
        return found

    def _enum(self) -> _Base:
        _ = self._take("class") or self._take("struct")
        name = self._name() if _NAME.match(self._next) else ""
        found = self._base() if self._take(":") else self._types.get(name, _Base(type_names.integer(4), 4))
        if self._take("{"):
            value = 0
            while not self._take("}"):
                member = self._name()
                self._constants[member] = value = self._constant() if self._take("=") else value
                value += 1
                self._take(",")
        if name:
            self._types[name] = found
        return found

    def _declarators(self, base: _Base) -> list[tuple[str, Type, int]]:
        found = []
        while True:
            name, kind, align = self._declarator(base)
            found.append((name or self._fail("expected a name"), kind, align))
            if not self._take(","):
                return found

    def _declarator(self, base: _Base, *, parameter: bool = False) -> Declared:
        kind, align, const, forced = base
        while self._take("*"):
            kind, align, const = Pointer(None if kind is _VOID else kind, const), Pointer().size, False
            forced = max(forced, self._attributes())
            while self._take("const"):
                const, forced = True, max(forced, self._attributes())
        if self._next == "&":
            self._fail("a reference is passed as an address, so declare it as a pointer")
        name = self._name() if _NAME.match(self._next) else None
        counts = []
        while self._take("["):
            counts.append(1 if parameter and self._next == "]" else self._constant())
            self._expect("]")
        for count in reversed(counts):
            if count < 1 or kind.size * count > _LARGEST_TYPE:
                self._fail(f"an array cannot have {count} elements")
            kind = Array(kind, count)
        if parameter and isinstance(kind, Array):
            kind, align = Pointer(kind.element, const), Pointer().size
        if self._next == ":":
            self._fail("bit-fields are not supported; declare the integer that holds them")
        return Declared(name, kind, max(align, forced, self._attributes()))

    def _complete(self, declared: Declared) -> Declared:
        if not declared.type.size:
            self._fail(f"{declared.name or 'a parameter'} has a type with no definition")
        return declared

    def _attributes(self) -> int:
        """Skip the words that do not change the layout, and give the alignment that the others ask for."""
        align = 1
        while True:
            if self._next in _IGNORED:
                self._at += 1
            elif self._next in _IGNORED_CALLS:
                self._at += 1
                self._skip_parentheses()
            elif self._next in _ALIGNERS:
                self._at += 1
                align = max(align, self._alignment())
            elif self._take("__attribute__"):
                attribute = "".join(self._tokens[self._at + 2 : self._at + 3]).strip("_")
                if attribute == "aligned":
                    self._at += 3
                    align = max(align, self._alignment())
                    self._expect(")")
                    self._expect(")")
                elif attribute == "global" or attribute.startswith("amdgpu_"):
                    self._skip_parentheses()
                else:
                    self._fail(f"the attribute {attribute!r} is not supported")
            else:
                return align

    def _alignment(self) -> int:
        self._expect("(")
        value = self._constant()
        if value < 1 or value & (value - 1):
            self._fail(f"the alignment {value} is not a power of two")
        self._expect(")")
        return value

    def _skip_parentheses(self) -> None:
        self._expect("(")
        while not self._take(")"):
            if self._next == "(":
                self._skip_parentheses()
            elif not self._next:
                self._fail("expected ')'")
            else:
                self._at += 1

    def _constant(self) -> int:
        words, depth = [], 0
        while self._next not in ("", ",", ";", "]", "}") and (depth or self._next != ")"):
            depth += (self._next == "(") - (self._next == ")")
            number = re.sub(r"^0(?=\d)", "0o", self._next.rstrip("uUlL")) if self._next[0].isdigit() else self._next
            words.append(str(self._constants.get(self._next, number)))
            self._at += 1
        try:
            return _evaluate(ast.parse(" ".join(words), mode="eval").body)
        except (SyntaxError, ValueError, ZeroDivisionError):
            self._fail(f"{' '.join(words)!r} is not an integer constant")

    @property
    def _next(self) -> str:
        return self._tokens[self._at] if self._at < len(self._tokens) else ""

    def _take(self, token: str) -> bool:
        found = self._next == token
        self._at += found
        return found

    def _expect(self, token: str) -> None:
        if not self._take(token):
            self._fail(f"expected {token!r}")

    def _name(self) -> str:
        if not _NAME.match(self._next):
            self._fail("expected a name")
        self._at += 1
        return self._tokens[self._at - 1]

    def _fail(self, reason: str) -> NoReturn:
        place = "at its end" if not self._next else f"at {' '.join(self._tokens[self._at : self._at + 5])!r}"
        raise ArgumentError(f"cannot read the prototype {place}: {reason}")


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp(op=ast.USub()):
            return -_evaluate(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise ValueError("not a constant")
