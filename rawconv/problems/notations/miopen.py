"""MIOpenDriver command lines, alone or in a log."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rawconv.errors import ProblemError
from rawconv.problems.base import Problem
from rawconv.problems.notations import entries, miopen_command
from rawconv.problems.notations.miopen_command import Command
from rawconv.problems.notations.rows import COMMAND_END

_COMMAND = re.compile(
    r"""MIOpenDriver(?:\.exe)?["']?(?P<listed>,)?\s*["'\s](?P<name>(?:conv|CBAInfer)\w*)"""
    r"|^\W*(?:\d+\s+|(?<=[${])\w+\}?\s+)?(?P<bare>(?:conv|CBAInfer)(?:fp16|bfp16|int8)?)(?=\s+-|\s*$)",
    re.IGNORECASE,
)  # a bare name may follow a count from `uniq -c`, or the variable that holds the driver's path
_FLAG = r"(?:--[a-z]\w+|-[^\s-])"
_LONGEST_FLAG = 40
_WRAPPED_AT_A_FLAG = re.compile(rf"\s*{_FLAG}\s")
_WRAPPED_AT_A_VALUE = re.compile(rf"\s*\w+\s+{_FLAG}(?!\S)")
_WRAPPED_IN_A_NUMBER = re.compile(r"\d+ (?:--[a-z]\w+|-[a-zA-Z])(?!\S)")
_LOGGED = re.compile(r"Command \[\w+\]")  # what the library itself writes in front of a command
_CONTINUED = re.compile(r"(?:\\|\s[\^`])\s*$")  # in sh, cmd and PowerShell
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_TYPOGRAPHY = str.maketrans("\u2013\u2212\u2014\u201c\u201d\u2018\u2019\"'`", "---       ")


@dataclass
class Log:
    problems: Counter[Problem] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)  # why each command that cannot run was left
    with_backward: int = 0  # lines that ask for the backward passes as well
    partial_layouts: int = 0
    other_lines: int = 0


@dataclass(frozen=True)
class _Written:
    """A command as it stands in the text."""

    line: int
    name: str
    words: list[str]
    is_logged: bool
    is_glued: bool  # another command starts before it ends


def command_lines(text: str) -> Iterator[str]:
    return (line for _, line in _lines(text) if _COMMAND.search(line))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines that are not blank, joined where they continue, each with the number of its first."""
    first, parts = 0, list[str]()
    for number, line in enumerate([*_COLOUR.sub("", text).split("\n"), ""], 1):
        # A line that starts with a flag can only be the rest of a command that was wrapped.
        if parts and (_CONTINUED.search(parts[-1]) or _WRAPPED_AT_A_FLAG.match(line)):
            parts[-1] = _CONTINUED.sub("", parts[-1])
            parts.append(re.sub(r"^\s*>+", "", line))  # a shell's second prompt
            continue
        if parts and (gap := _gap_before_its_rest(parts[-1], line)) is not None and _COMMAND.search(parts[0]):
            parts[-1] += gap + line
            continue
        if parts:
            yield first, " ".join(parts)
        first, parts = number, [line] if line.strip() else []
    if parts:
        yield first, " ".join(parts)


def _gap_before_its_rest(start: str, line: str) -> str | None:
    """A terminal wraps a command anywhere: after a flag, or inside a number. None if this line is not its rest."""
    if _WRAPPED_AT_A_VALUE.match(line) and re.search(rf"\s{_FLAG}$", start.rstrip()[-_LONGEST_FLAG:]):
        return None if "miopendriver" in line.lower() else " "
    return "" if start[-1:].isdigit() and _WRAPPED_IN_A_NUMBER.match(line) else None


def _commands(number: int, line: str) -> Iterator[_Written]:
    matches = [] if line.lstrip().startswith("//") else list(_COMMAND.finditer(line))
    is_logged = _LOGGED.search(line) is not None
    for found, following in zip(matches, [*matches[1:], None], strict=False):
        rest = line[found.end() : following.start() if following else None]
        rest = rest.partition('\\n"')[0].translate(_TYPOGRAPHY)  # the end of a line that JSON holds
        if found["listed"]:  # as Python prints a list of arguments
            arguments, *after = re.split(r"[\])]", rest.replace(",", " "), maxsplit=1)
        else:
            arguments, *after = COMMAND_END.split(rest, maxsplit=1)
        words = re.sub(r"(--\w+)=", r"\1 ", arguments.replace("\\", "").rstrip(" \t,.)]}")).split()
        is_glued = following is not None and not after
        yield _Written(number, found["name"] or found["bare"], words, is_logged, is_glued)


def _is_cut_off(command: Command, earlier: list[Command], is_logged: bool, is_last: bool, ends_text: bool) -> bool:
    """Every flag has a default, so a command that lost its end would read as another problem."""
    if is_logged and command.is_fused:
        return command.lacks(["dilation_w"]) or (ends_text and bool(earlier))
    previous = earlier[-1].stated if earlier else ()
    if is_logged:
        lost_its_math_type = ends_text and "math_type" in previous and command.lacks(["math_type"])
        return lost_its_math_type or not {"forw", "time"} & {*command.stated}
    is_start_of_previous = previous[: len(command.stated)] == command.stated and command.lacks(previous)
    is_generated = len(earlier) > 1 and all(each.stated == previous for each in earlier)
    lost_its_passes = "forw" in previous and command.lacks(["forw"])
    if is_start_of_previous and is_generated:
        return ends_text or (is_last and lost_its_passes)
    return ends_text and lost_its_passes


def _whole_command(
    written: _Written, earlier: list[Command], is_last: bool, ends_text: bool, is_alone: bool
) -> Command:
    if written.is_glued:
        raise ProblemError("another command starts inside this one")
    command = miopen_command.parse(written.name, written.words)
    if command.is_fused:
        miopen_command.fused_epilogue(command)  # one that normalises has other flags, and is not cut off
    shaping = [name for name in command.stated if name in command.flags and name != "forw"]
    if written.is_logged and len(set(shaping)) < len(shaping):
        raise ProblemError("it repeats flags, which MIOpen never does: the rest of another command is mixed in")
    if _is_cut_off(command, earlier, written.is_logged, is_last, ends_text):
        hint = "if it is whole, end it with a newline"
        if not command.is_fused and command.lacks(["forw"]) and (written.is_logged or not ends_text):
            hint = "MIOpen ends it with -F and -t"
        raise ProblemError(f"the command looks cut off: {hint}")
    if not command.stated and not is_alone:
        raise ProblemError(f"it names {command.name}, but has no flags")
    return command


def read(text: str, source: str, overrides: Mapping[str, Any]) -> Log:
    log = Log()
    by_line = [list(_commands(number, line)) for number, line in _lines(text)]
    log.other_lines = by_line.count([])
    found = [written for line in by_line for written in line]
    unfinished = by_line[-1][-1] if by_line and by_line[-1] and text.rpartition("\n")[2].strip() else None
    earlier: list[Command] = []
    for written in found:
        where = f"{source}, line {written.line}"
        try:
            command = _whole_command(written, earlier, written is found[-1], written is unfinished, len(found) == 1)
            earlier.append(command)
            draft = miopen_command.draft(where, command, overrides.get("layout"), is_logged=written.is_logged)
        except ProblemError as error:
            log.skipped.append(f"{where}: {error}")
            continue
        try:
            log.problems.update(entries.build(draft, overrides))
        except ProblemError as error:
            log.skipped.append(str(error))
            continue
        log.with_backward += "direction" not in overrides and command.has_unrun_passes
        log.partial_layouts += "layout" not in overrides and command.has_partial_layout
    return log
