"""What `explain` returns."""

from dataclasses import dataclass, replace
from typing import Any

from rawconv.abi import coverage
from rawconv.abi.coverage import Unjudged
from rawconv.text import counted, printable, shortened

_COLUMN_LIMIT = 60


@dataclass(frozen=True)
class Argument:
    """One slot of the kernel, and what the caller has for it."""

    name: str
    offset: int | None
    size: int
    type: str
    shown: str  # the value in words, or the caller's field
    value: Any = None  # from a buffer: a number, a list, a dict of fields, or bytes where the type is unknown
    fields: tuple["Argument", ...] = ()  # of a struct in a buffer, at every depth, with offsets in the buffer


@dataclass(frozen=True)
class Explanation:
    """True if nothing looks wrong in the bytes that could be judged."""

    kernel: str
    subject: str  # "buffer", "prototype", "structure" or "dtype"
    arguments: tuple[Argument, ...]
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    unjudged: tuple[Unjudged, ...] = ()  # the bytes whose type is unknown, so that a mistake there would not be seen

    def __bool__(self) -> bool:
        return not self.problems

    def as_dict(self) -> dict[str, Any]:
        arguments, unjudged = list(map(_record, self.arguments)), [span._asdict() for span in self.unjudged]
        return {**vars(self), "arguments": arguments, "unjudged": unjudged, "passed": bool(self)}

    def __str__(self) -> str:
        rows = [
            (
                "offset",
                "size",
                "argument",
                "type",
                "receives" if self.subject == "buffer" else f"the {self.subject} has",
            )
        ]
        for argument in (row for each in self.arguments for row in _rows(each)):
            offset = "?" if argument.offset is None else str(argument.offset)
            name, type_ = shortened(argument.name, _COLUMN_LIMIT), shortened(argument.type, _COLUMN_LIMIT)
            rows.append((offset, str(argument.size), name, type_, printable(argument.shown)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [shortened(self.kernel, 200)]
        for offset, size, name, type_, shown in rows if self.arguments else ():
            lines.append(
                f"  {offset:>{widths[0]}}  {size:>{widths[1]}}  {name:{widths[2]}}  {type_:{widths[3]}}  {shown}"
            )
        lines += [f"note: {printable(note)}" for note in self.notes]
        lines += [f"problem: {printable(problem)}" for problem in self.problems]
        if self.unjudged:
            lines += [f"not judged: {coverage.in_words(self.unjudged)}", f"  To have them checked, {self._advice()}."]
        return "\n".join([*(line.rstrip() for line in lines), self._verdict()])

    def _advice(self) -> str:
        if all(span.name.endswith(coverage.IN_A_UNION) for span in self.unjudged):
            return "give a prototype that has only the member that is meant"
        return coverage.ADVICE if self.subject == "buffer" else coverage.ADVICE.removesuffix(" or a prototype")

    def _verdict(self) -> str:
        if self.problems:
            return f"The {self.subject} has {counted(len(self.problems), 'problem')}."
        if not self.unjudged:
            return f"Nothing in the {self.subject} looks wrong."
        unjudged = counted(sum(span.size for span in self.unjudged), "byte")
        return f"No problem was found in the {self.subject}, but {unjudged} could be checked only for size."


def _rows(argument: Argument) -> list[Argument]:
    """A struct that would not fit on its line gets a line for each field."""
    if not argument.fields or len(argument.shown) <= _COLUMN_LIMIT:
        return [argument]
    return [replace(argument, shown=""), *(replace(field, name=f"  {field.name}") for field in argument.fields)]


def _record(argument: Argument) -> dict[str, Any]:
    return {**vars(argument), "value": _plain(argument.value), "fields": list(map(_record, argument.fields))}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(field) for name, field in value.items()}
    if isinstance(value, list):
        return [_plain(element) for element in value]
    if isinstance(value, complex):
        return [value.real, value.imag]
    return value.hex() if isinstance(value, bytes) else value
