"""What `explain` returns."""

from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Explanation:
    """True if nothing looks wrong."""

    kernel: str
    subject: str  # "buffer", "prototype", "structure" or "dtype"
    arguments: tuple[Argument, ...]
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return not self.problems

    def as_dict(self) -> dict[str, Any]:
        arguments = [{**vars(argument), "value": _plain(argument.value)} for argument in self.arguments]
        return {**vars(self), "arguments": arguments, "passed": bool(self)}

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
        for argument in self.arguments:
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
        verdict = f"The {self.subject} has {counted(len(self.problems), 'problem')}."
        return "\n".join([*lines, verdict if self.problems else f"Nothing in the {self.subject} looks wrong."])


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(field) for name, field in value.items()}
    if isinstance(value, list):
        return [_plain(element) for element in value]
    if isinstance(value, complex):
        return [value.real, value.imag]
    return value.hex() if isinstance(value, bytes) else value
