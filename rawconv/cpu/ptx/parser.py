"""Split PTX text into variables, functions and instructions."""

import math
import re

from rawconv.cpu.ptx.chips import Chip
from rawconv.cpu.ptx.syntax import (
    Function,
    Instruction,
    Label,
    Register,
    Scope,
    Source,
    Unit,
    Unsupported,
    Variable,
    items,
    parse_integer,
)
from rawconv.cpu.ptx.types import TYPES
from rawconv.errors import LoadError

_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\s+)*"
_STATEMENT = re.compile(
    rf"""\s*(?:
      (?P<label>[\w$%]+)\s*:(?!:)
    | (?P<instruction>(?:@\s*(?P<guard>!?\s*[\w$%]+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*));
    | (?P<brace>[{{}};])
    | \.loc\s+(?P<loc>\d+\s+\d+[^\n]*)
    | (?P<header>\.(?:version|target|address_size)\s+[\w.]+(?:\s*,\s*\w+)*|\.file\b[^\n]*)
    | (?P<section>\.section\b[^{{]*\{{[^}}]*\}})
    | (?P<function>{_LINKAGE}\.(?:entry|func)\b(?:\.pragma[^;]*;|[^{{;])*[{{;])
    | (?P<declaration>\.[^;]*);
    | (?P<end>\Z)
    )""",
    re.VERBOSE,
)
_FUNCTION = re.compile(
    r"\.(?P<kind>entry|func)\s*(?:\.attribute\s*\(.*?\)\s*\)\s*)?(?:\((?P<results>[^)]*)\))?"
    r"\s*(?P<name>[\w$%]+)\s*(?:\((?P<params>[^)]*)\))?(?P<directives>.*)",
    re.DOTALL,
)
_QUALIFIER = re.compile(r"\s*\.(?:align\s+(?P<align>\w+)|attribute\s*\([^)]*\)|(?P<word>[\w:]+))")
_DECLARATOR = re.compile(r"\s*(?P<name>[\w$%]+)\s*(?:<\s*(?P<count>\d+)\s*>)?(?P<extents>(?:\s*\[[^\]]*\])*)\s*")
_THREAD_LIMIT = re.compile(r"\.(?:maxntid|reqntid)\s+(\d+(?:\s*,\s*\d+)*)")
_FILE = re.compile(r'\.file\s+(\d+)\s+"(.*?)"')
_SPACES = {"reg", "global", "const", "shared", "local", "param"}
_IGNORED = (".pragma", ".callprototype", ".calltargets")
_TARGET = re.compile(r"\.target\b.*?\bsm_(\d{2,3})", re.DOTALL)
_PLACE = re.compile(r"(?:^|inlined_at\s+)(\d+)\s+(\d+)\s*(\d*)")


def parse(text: str, chip: Chip) -> Unit:
    parser = _Parser(chip)
    try:
        parser.read(_COMMENT.sub(_blank_comment, text))
    except Unsupported as error:
        raise LoadError(f"the CPU device cannot load this PTX: line {parser.line}: {error}") from None
    return parser.unit


def _blank_comment(match: re.Match[str]) -> str:
    return match[0] if match[0][0] == '"' else " " + "\n" * match[0].count("\n")


class _Parser:
    def __init__(self, chip: Chip) -> None:
        self.unit = Unit(chip)
        self.scope = self.unit.scope
        self.function: Function | None = None
        self.body: list[Instruction] = []
        self.label = Label("")
        self.source: Source = ()
        self.sources: dict[tuple[str, ...], Source] = {}  # the latest of each file, line and column
        self.line = 1

    def read(self, text: str) -> None:
        position = counted = 0
        while match := _STATEMENT.match(text, position):
            kind = match.lastgroup or "end"
            self.line += text.count("\n", counted, match.start(kind))
            counted, position = match.start(kind), match.end()
            if kind == "instruction" and self.function:
                opcode, operands, guard = match.group("opcode", "operands", "guard")
                every = self.unit.instructions
                every.append(Instruction(opcode, operands, guard, self.scope, self.line, self.source, len(every)))
                self.body.append(every[-1])
            elif kind != "end":
                self._statement(kind, match[kind])
            elif self.function:
                raise Unsupported(f"the text ends inside {self.function.name}")
            else:
                return
        rest = text[position:].lstrip()
        self.line += text.count("\n", counted, len(text) - len(rest))
        raise Unsupported(f"{rest[:40]!r} is not a statement")

    def _statement(self, kind: str, text: str) -> None:
        if kind == "label":
            self.label = self.scope.names[text] = Label(text, len(self.body))
        elif kind == "loc":
            self._location(text)
        elif kind == "brace":
            self._brace(text)
        elif kind == "header":
            self._header(text)
        elif kind == "function":
            self._function(text)
        elif kind == "declaration":
            self._declaration(text)
        elif kind == "instruction":
            raise Unsupported(f"{text[:40]!r} is outside any function")

    def _location(self, text: str) -> None:
        here, *calls = _PLACE.findall(text)
        callers = self.sources.get(calls[0], ((int(calls[0][0]), int(calls[0][1])),)) if calls else ()
        own = ((int(here[0]), int(here[1])),) if int(here[1]) else ()
        self.source = self.sources[here] = own + callers

    def _brace(self, text: str) -> None:
        if text == "{":
            self.scope = Scope(self.scope)
        elif text == "}":
            if self.scope.parent is None:
                raise Unsupported("a closing brace has no opening one")
            self.scope = self.scope.parent
            if self.scope is self.unit.scope:
                self.function = None

    def _header(self, text: str) -> None:
        if match := _FILE.match(text):
            self.unit.files[int(match[1])] = match[2]
        elif match := _TARGET.match(text):
            self.unit.chip = Chip(max(self.unit.chip.number, int(match[1])))
            self.unit.is_debug_build = "debug" in text
        elif text.split()[:2] == [".address_size", "32"]:
            raise Unsupported("its addresses have 32 bits, and only 64 are supported")

    def _function(self, text: str) -> None:
        match = _FUNCTION.search(text)
        if not match or self.function:
            raise Unsupported("a function's heading is malformed or misplaced")
        scope = Scope(self.unit.scope)
        function = Function(match["name"], match["kind"] == "entry", [], [])
        for name, declared in (("params", function.params), ("results", function.results)):
            for part in filter(str.strip, (match[name] or "").split(",")):
                declared += self._declare_or_refuse(part, scope, function)
        if limit := _THREAD_LIMIT.search(match["directives"]):
            function.max_threads = math.prod(int(extent) for extent in limit[1].split(","))
        if text.endswith("{"):
            self.body = function.body = []
            self.function = self.unit.functions[function.name] = function
            self.scope, self.source = scope, ()
        else:
            self.unit.functions.setdefault(function.name, function)

    def _declaration(self, text: str) -> None:
        if text.startswith(".branchtargets"):
            self.label.targets = tuple(re.findall(r"[\w$%]+", text)[1:])
        elif text.startswith(".alias"):
            names = re.findall(r"[\w$%]+", text)[1:]
            if len(names) != 2 or names[1] not in self.unit.functions:
                raise Unsupported("an alias names no function")
            self.unit.functions[names[0]] = self.unit.functions[names[1]]
        elif not text.startswith(_IGNORED):
            for declared in self._declare_or_refuse(text, self.scope, self.function):
                if isinstance(declared, Variable):
                    is_private = declared.space in ("local", "param")
                    (self.function if self.function and is_private else self.unit).variables.append(declared)

    def _declare_or_refuse(self, text: str, scope: Scope, function: Function | None) -> list[Variable | Register]:
        """What the CPU device lacks, such as a texture, spoils only the functions that have or use it."""
        try:
            return self._declare(text, scope)
        except Unsupported as reason:
            if function:
                function.refusal = f"PTX line {self.line}: {reason}"
            return []

    def _declare(self, text: str, scope: Scope) -> list[Variable | Register]:
        words, align, position = _qualifiers(text)
        space = next((word for word in words if word in _SPACES), None)
        type_name = next((word for word in words if word in TYPES), None)
        if space is None or type_name is None:
            raise Unsupported(f"the declaration {' '.join(text.split())[:60]!r} is not supported")
        width = next((int(word[1]) for word in words if word in ("v2", "v4")), 1)
        names, _, initializer = text[position:].partition("=")
        declared: list[Variable | Register] = []
        for declarator in names.split(","):
            match = _DECLARATOR.fullmatch(declarator)
            if not match:
                raise Unsupported(f"{declarator.strip()[:40]!r} is not a name")
            name = match["name"]
            if space == "reg" and match["count"]:
                scope.numbered[name] = (int(match["count"]), type_name, width)
                continue
            if space == "reg":
                declared += [
                    item for item in items(scope.declare(name, type_name, width)) if isinstance(item, Register)
                ]
                continue
            element = TYPES[type_name].itemsize * width
            extents = tuple(
                parse_integer(part.strip() or "0") for part in re.findall(r"\[([^\]]*)\]", match["extents"])
            )
            variable = Variable(name, space, type_name, element * math.prod(extents), align or element, self.line)
            variable.external = "extern" in words
            variable.initializer = initializer.strip() or None
            scope.names[name] = variable
            declared.append(variable)
        return declared


def _qualifiers(text: str) -> tuple[list[str], int, int]:
    """The dotted words that open a declaration, its alignment or 0, and where they end."""
    words: list[str] = []
    align = position = 0
    while match := _QUALIFIER.match(text, position):
        position = match.end()
        if match["word"]:
            words.append(match["word"])
        elif match["align"] and "ptr" not in words:  # after .ptr it is the pointee's
            align = parse_integer(match["align"])
    return words, align, position
