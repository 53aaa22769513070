"""The file that `rawconv trace --json` writes, with one versioned record a line, and the comparison of two."""

import collections
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rawconv.abi.addresses import ADDRESSES, WORD
from rawconv.errors import FormatError
from rawconv.objects.explain.values import written_real
from rawconv.text import counted, printable, shortened
from rawconv.tracing.settings import Settings

VERSION = 1
_START = b'{"version":'
_HEAD = 64
_IN_A_PROCESS = range(0x5000 << 32, 0x8000 << 32)  # the heap, the stack and the drivers' memory
_IN_A_POOL = range(1 << 33, 1 << 40)  # of cudaMallocAsync
_SETTINGS = ("grid", "block", "shared", "cluster", "cooperative")
_A_NUMBER = "number"

Record = dict[str, Any]


def line(event: str, fields: Mapping[str, Any]) -> bytes:
    return json.dumps({"version": VERSION, "event": event, "pid": os.getpid(), **fields}).encode() + b"\n"


def are_traces(*paths: str) -> bool:
    """Beside a trace, an empty file is that of a program that launched nothing."""
    heads = []
    for path in filter(os.path.isfile, paths):
        with open(path, "rb") as file:
            heads.append(file.read(_HEAD))
    kinds = [_START in head.replace(b"\0", b"").replace(b" ", b"") for head in heads if head]
    if any(kinds) and not (all(kinds) and len(heads) == len(paths)):
        raise FormatError("a trace can be compared only with another, and one of these is none")
    return any(kinds)


def launches(path: str) -> Iterator[Record]:
    with open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(_HEAD))
    with open(path, encoding=encoding, errors="replace") as lines:
        for number, text in enumerate(lines, 1):
            try:
                record: Record = json.loads(text) if text.strip() else {"version": VERSION, "event": None}
                if record["version"] != VERSION:
                    raise FormatError(f"{path} has trace format {record['version']}, and this rawconv reads {VERSION}")
                if record["event"] == "launch":
                    yield _known_part(record)
            except FormatError:
                raise
            except (ValueError, LookupError, TypeError, RecursionError):
                if text.endswith("\n"):  # else the disk was full, or the program is still writing
                    raise FormatError(f"{path}, line {number}: this is not a record of rawconv trace") from None


def _known_part(record: Record) -> Record:
    arguments = [{key: each[key] for key in ("name", "type", "value")} for each in record["arguments"]]
    return {key: record[key] for key in ("pid", "number", "kernel", "name", "source", *_SETTINGS)} | {
        "arguments": arguments
    }


@dataclass
class Parting:
    """Where two runs first differ. True if they do."""

    agreed: int = 0
    old: Record | None = None
    new: Record | None = None
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.differences)

    def as_dict(self) -> dict[str, Any]:
        return {"parted": bool(self), **vars(self)}

    def __str__(self) -> str:
        same = f"{self.agreed:,} launch{'es' * (self.agreed != 1)}"
        lines = [f"The runs part after {same}." if self else f"The runs agree in all {same}, addresses aside."]
        sides = (("old", self.old), ("new", self.new))
        lines += [f"  {side}: {_title(record)}" for side, record in sides if record]
        lines += [f"  {difference}" for difference in self.differences]
        return "\n".join(map(printable, [*lines, *(f"note: {note}" for note in self.notes)]))


def compare(old_path: str, new_path: str, kernel: str | None = None) -> Parting:
    """Processes are paired in the order of their first launches, since theirs interleave by chance."""
    parting, doubts, first_doubt = Parting(), 0, ""
    wanted = Settings(kernels=(kernel,) if kernel else ())
    for old, new in _pairs(old_path, new_path, wanted):
        differences, doubtful = _differences(old, new)
        if differences:
            parting.old, parting.new, parting.differences = old, new, differences
            break
        if doubtful and old:
            doubts, first_doubt = doubts + 1, first_doubt or f"{_title(old)}, {doubtful[0]}"
        parting.agreed += 1
    if doubts:
        parting.notes.append(
            f"in {counted(doubts, 'case')} the bytes of a struct of unknown fields differ, which may be only its "
            f"padding; --header tells. The first is {first_doubt}"
        )
    return parting


def _pairs(old_path: str, new_path: str, wanted: Settings) -> Iterator[tuple[Record | None, Record | None]]:
    def by_process(path: str) -> Iterator[tuple[int, Record]]:
        order: dict[int, int] = {}
        for record in launches(path):
            if wanted.wants(str(record["name"]), str(record["kernel"])):
                yield order.setdefault(record["pid"], len(order)), record

    waiting: dict[int, tuple[collections.deque[Record], collections.deque[Record]]] = {}
    for step in itertools.zip_longest(by_process(old_path), by_process(new_path)):
        for side, (process, record) in ((side, each) for side, each in enumerate(step) if each):
            queues = waiting.setdefault(process, (collections.deque(), collections.deque()))
            queues[side].append(record)
            if all(queues):
                yield queues[0].popleft(), queues[1].popleft()
    for olds, news in waiting.values():
        yield from itertools.zip_longest(olds, news)


def _title(record: Record) -> str:
    place = f" at {record['source']}" if record["source"] else ""
    return f"#{record['number']} {shortened(str(record['kernel']))}{place}"


def _differences(old: Record | None, new: Record | None) -> tuple[list[str], list[str]]:
    """Those that are certain, and those in bytes that may be padding."""
    if old is None or new is None:
        return [f"the {'new' if old else 'old'} run has no more launches"], []
    if old["name"] != new["name"] or len(old["arguments"]) != len(new["arguments"]):
        return ["another kernel is launched"], []
    certain = [f"{key}: {old[key]} became {new[key]}" for key in _SETTINGS if old[key] != new[key]]
    doubtful: list[str] = []
    for before, after in zip(old["arguments"], new["arguments"], strict=True):
        spelling = str(before["type"])
        if spelling.endswith(("byte", "bytes")) and not str(old["name"]).startswith("_Z"):  # C takes few structs
            spelling = _A_NUMBER
        for is_certain, text in _changes(f"argument {before['name']}", before["value"], after["value"], spelling):
            (certain if is_certain else doubtful).append(text)
    return certain, doubtful


def _changes(name: str, old: Any, new: Any, spelling: str) -> Iterator[tuple[bool, str]]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            yield from _changes(f"{name}.{key}", old[key], new[key], "")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(f"{name}[{index}]", *pair, "")
    elif (data := _bytes_of(old)) and (other := _bytes_of(new)) and len(data) == len(other):
        yield from _changed_bytes(name, data, other, spelling)
    elif not _are_addresses(old, new, is_pointer=spelling.endswith("*")):
        yield True, f"{name}: {old} became {new}"


def _bytes_of(value: Any) -> bytes | None:
    try:
        return bytes.fromhex(value)
    except (TypeError, ValueError):
        return None


def _changed_bytes(name: str, old: bytes, new: bytes, spelling: str) -> Iterator[tuple[bool, str]]:
    """Padding holds what lay on the stack, which may be any integer, but seldom a round real."""
    is_number = spelling == _A_NUMBER and len(old) <= WORD
    for at in range(0, len(old), WORD):
        before, after = old[at : at + WORD], new[at : at + WORD]
        numbers = [int.from_bytes(each, "little") for each in (before, after)]
        if before == after or _are_addresses(*numbers, is_pointer=False):
            continue
        place = name if len(old) <= WORD else f"{name} (byte {at})"
        halves = [(before[half : half + 4], after[half : half + 4]) for half in (0, 4)]
        meant = [
            f"{place}: {readings[0]} became {readings[1]}"
            for pair in ((before, after), *halves)
            if pair[0] != pair[1] and all(readings := [written_real(each) if any(each) else "0" for each in pair])
        ]
        yield is_number or bool(meant), min(meant, key=len, default=f"{place}: {numbers[0]:#x} became {numbers[1]:#x}")


def _are_addresses(old: Any, new: Any, *, is_pointer: bool) -> bool:
    def is_likely(value: int) -> bool:
        return value in ADDRESSES if is_pointer else value in _IN_A_PROCESS or (value in _IN_A_POOL and not value % 16)

    return all(type(value) is int and is_likely(value) for value in (old, new))
