"""Problems from a suite's name, a file or pasted text, whatever the notation."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from rawconv.errors import ProblemError
from rawconv.problems import fields, suites
from rawconv.problems.notations import composable_kernel, csv_list, entries, json_list, miopen
from rawconv.problems.notations.entries import Draft, Entry
from rawconv.text import decode

_LARGEST_FILE = 256 << 20
_MOST_NAMED_LINES = 5
_PASTED = "the command line"

# What runs when only flags are given, small enough for the CPU device.
_EXAMPLES: dict[str, dict[str, Any]] = {
    "conv": {"n": 2, "c": 16, "k": 32, "size": (16, 16), "filter": 3},
    "shift": {"n": 8, "c": 32, "k": 32, "size": (8, 8)},
    "gemm": {"m": 128, "n": 128, "k": 64},
}


@dataclass
class Reading:
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on whatever was merged or left out


def _plain(text: str) -> str:
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    return text.replace("\ufeff", "").replace("\u200b", "").replace("\N{NO-BREAK SPACE}", " ")


def _contents(file: BinaryIO, name: str) -> str:
    data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise ProblemError(f"{name} is over {_LARGEST_FILE >> 20} MiB. Keep only its MIOpenDriver lines, with grep.")
    return _plain(decode(data))


def _text(source: str) -> tuple[str, str]:
    """The text that a source stands for, and its name in messages."""
    if source == "-":
        return _contents(sys.stdin.buffer, "standard input"), "standard input"
    is_suite = source.lower() in suites.NAMES and not os.path.isfile(source)
    if not is_suite and not os.path.exists(source):
        return _plain(source), _PASTED
    try:
        with open(suites.path(source) if is_suite else source, "rb") as file:
            return _contents(file, source), source
    except OSError as error:
        raise ProblemError(f"cannot read {source}: {error.strerror}") from None


def _unrecognised(source: str, name: str) -> ProblemError:
    notations = "JSON, CSV with a header of field names, a MIOpenDriver line or Composable Kernel's arguments"
    if name != _PASTED:
        return ProblemError(f"{name} holds no problems: it is not {notations}")
    hint = entries.nearest(source[:100], list(suites.NAMES))
    return ProblemError(
        f"{fields.quote(source)} is not a file, a suite ({', '.join(suites.NAMES)}), {notations}.{hint}"
    )


def _from_log(text: str, name: str, overrides: Mapping[str, Any], notes: list[str]) -> list[Entry]:
    log = miopen.read(text, name, overrides)
    left = log.skipped[:_MOST_NAMED_LINES]
    if len(log.skipped) > len(left):
        left.append(f"{name}: {len(log.skipped) - len(left)} more line(s) that cannot run")
    if left and not log.problems:
        raise ProblemError("\n".join(left))
    merged = [Entry(problem.label, problem, count) for problem, count in log.problems.items()]
    notes += [f"skipped {reason}" for reason in left]
    if log.partial_layouts:
        notes.append(f"{name}: {log.partial_layouts} line(s) give only some tensors a layout; all three take it")
    if log.with_backward:
        notes.append(
            f"{name}: {log.with_backward} line(s) ask for the backward passes too; only the forward one runs "
            "without --direction all"
        )
    repeats = log.problems.total() - len(merged)
    if repeats or log.other_lines:
        notes.append(
            f"{name}: {len(merged)} problem(s); {repeats} repeat(s) merged, {log.other_lines} other line(s) skipped"
        )
    return merged


def _entries(drafts: Sequence[Draft], overrides: Mapping[str, Any], notes: list[str]) -> list[Entry]:
    found = []
    trained = [draft for draft in drafts if entries.has_gradients(draft, overrides)]
    if overrides.get("direction") == "weights" and 0 < len(trained) < len(drafts):
        notes.append(f"skipped {len(drafts) - len(trained)} problem(s) with no weight gradient: int8, shift or gemm")
        drafts = trained
    for draft in drafts:
        problems = entries.build(draft, overrides)
        for problem in problems:
            direction = getattr(problem, "direction", "forward")
            suffix = f"_{direction}" if len(problems) > 1 and direction != "forward" else ""
            found.append(Entry(draft.name + suffix if draft.name else problem.label, problem, settings=draft.settings))
    return found


def _is_log(text: str, header: tuple[int, str] | None) -> bool:
    """A log may hold lines that look like JSON or a CSV header, and a list of problems may quote commands."""
    commands = miopen.command_lines(text)
    if json_list.recognises(text):
        return any('"' not in line or "Command [LogCmd" in line for line in commands)
    if header is not None:
        offset, delimiter = header
        return any(delimiter not in line or text.startswith(line, offset) for line in commands)
    return any(commands) or "miopendriver" in text.lower()


def _from_source(source: str, overrides: Mapping[str, Any], notes: list[str]) -> list[Entry]:
    text, name = _text(source)
    header = csv_list.find_header(text)
    if _is_log(text, header):
        found = _from_log(text, name, overrides, notes)
    elif json_list.recognises(text):
        found = _entries(json_list.read(text, name), overrides, notes)
    elif header is not None:
        found = _entries(csv_list.read(text, name, *header, notes), overrides, notes)
    elif composable_kernel.recognises(text):
        found = _entries(composable_kernel.read(text, name), overrides, notes)
    elif name.lower().endswith(".json") or text.lstrip().startswith(("{", "[")):
        found = _entries(json_list.read(text, name), overrides, notes)  # for its message on where the JSON breaks
    else:
        raise _unrecognised(source, name)
    if not found:
        raise ProblemError(f"{name} holds no convolution")
    return found


def read(sources: Sequence[str], overrides: Mapping[str, Any] | None = None) -> Reading:
    """The problems in every source, with `overrides` in place of their own fields.

    With no source, the overrides change a small example.
    """
    overrides = overrides or {}
    reading = Reading()
    for source in sources:
        reading.entries += _from_source(source, overrides, reading.notes)
    if not sources:
        example = _EXAMPLES[fields.choice("op", overrides.get("op", "conv"), _EXAMPLES)]
        reading.entries = _entries([Draft(_PASTED, example)], overrides, reading.notes)
    return reading
