"""What a kernel may do to each buffer."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rawconv.errors import ArgumentError
from rawconv.verify.case import Buffer, Case

Role = Literal["input", "output", "inout", "scratch"]
Selector = Any  # a name, a position from 0, or the array itself
Selection = Sequence[Selector] | Selector | None
RESULT_ROLES = ("output", "inout")


def select(case: Case, sources: Sequence[Any], selector: Selector) -> list[int]:
    """The numbers of the buffers that a selector means. `sources` holds the caller's array for each buffer."""

    def matches(buffer: Buffer, source: Any) -> bool:
        if isinstance(selector, str):
            return buffer.name == selector or buffer.name.startswith((f"{selector}.", f"{selector}["))
        return buffer.position == selector if isinstance(selector, int | np.integer) else source is selector

    found = [number for number, pair in enumerate(zip(case.buffers, sources, strict=True)) if matches(*pair)]
    if not found and isinstance(selector, str):  # a field, by its last name alone
        found = [number for number, buffer in enumerate(case.buffers) if buffer.name.endswith(f".{selector}")]
    if not found:
        asked = repr(selector) if isinstance(selector, str | int) else f"that is this {type(selector).__name__}"
        known = ", ".join(
            buffer.name if buffer.position is None else f"{buffer.name} (position {buffer.position})"
            for buffer in case.buffers
        )
        unnamed = isinstance(selector, str) and any(buffer.name.startswith("argument ") for buffer in case.buffers)
        advice = "\n  Give a position or the array itself, or name the parameters with a prototype." * unnamed
        raise ArgumentError(f"{case.name} has no buffer {asked}. Its buffers: {known or 'none'}{advice}")
    return found


def assign(
    case: Case, sources: Sequence[Any], outputs: Selection = None, inout: Selection = None, scratch: Selection = None
) -> tuple[Role, ...]:
    """Each buffer's role. If `outputs` or `inout` is given, the arguments left out are inputs; else only const ones."""
    declared = outputs is not None or inout is not None
    roles: list[Role] = []
    for buffer in case.buffers:
        if buffer.const or (declared and buffer.position is not None and not buffer.private):
            roles.append("input")
        else:
            roles.append("scratch" if buffer.private else "inout")

    chosen: dict[int, Role] = {}
    listed: Mapping[Role, Selection] = {"output": outputs, "inout": inout, "scratch": scratch}
    for role, selection in listed.items():
        for selector in as_list(selection):
            found = select(case, sources, selector)
            writable = [number for number in found if not case.buffers[number].const]
            if not writable:
                raise ArgumentError(f"{case.name}: {case.buffers[found[0]].title} is const, so it cannot be {role}")
            for number in writable:
                if chosen.setdefault(number, role) != role:
                    title = case.buffers[number].title
                    raise ArgumentError(f"{case.name}: {title} is listed as both {chosen[number]} and {role}")
                roles[number] = role
    return tuple(roles)


def spare_aliased_outputs(case: Case, roles: Sequence[Role]) -> tuple[tuple[Role, ...], tuple[str, ...]]:
    """An output that overlaps something the kernel reads cannot be poisoned: make it inout, with a note."""
    spared, notes = list(roles), []
    for number, output in enumerate(case.buffers):
        if roles[number] != "output":
            continue
        data = case.regions[output.view.region].data
        for other, role in zip(case.buffers, roles, strict=True):
            reads = role in ("input", "inout") and other.view.region == output.view.region
            if reads and np.shares_memory(output.view.over(data), other.view.over(data)):
                spared[number] = "inout"
                notes.append(f"{output.title} overlaps {other.title}, so it was not poisoned")
                break
    return tuple(spared), tuple(notes)


def as_list(selection: Selection) -> Sequence[Selector]:
    if selection is None:
        return []
    return list(selection) if isinstance(selection, list | tuple | set | frozenset) else [selection]
