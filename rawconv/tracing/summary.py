"""What a tracer says beside its launches, and the table that ends a run."""

import collections
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from rawconv.text import counted, printable, shortened

Kind = Literal["problem", "warning", "note", "captured", "not captured", "unjudged"]

_LONGEST_NAME = 160


class Remark(NamedTuple):
    kind: Kind
    text: str
    kernel: str | None = None  # its demangled name
    number: int | None = None  # of the launch

    def __str__(self) -> str:
        subject = [f"#{self.number}"] * bool(self.number) + [shortened(self.kernel or "", _LONGEST_NAME)]
        text = "\n  ".join(map(printable, self.text.splitlines()))
        return ": ".join(filter(None, [self.kind, " ".join(subject).strip(), text]))


def summarise(counts: Mapping[str, int], remarks: Iterable[Remark], *, checked: bool) -> str:
    by_kind: dict[Kind, list[Remark]] = collections.defaultdict(list)
    for remark in dict.fromkeys(remarks):
        by_kind[remark.kind].append(remark)
    launched = {name: count for name, count in counts.items() if count}
    lines = [
        f"{sum(launched.values()):,} launch{'es' * (sum(launched.values()) != 1)} of {counted(len(launched), 'kernel')}"
    ]
    width = len(f"{max(launched.values(), default=0):,}")
    for name, count in sorted(launched.items(), key=lambda pair: -pair[1]):
        lines.append(f"  {count:>{width},}  {shortened(name, _LONGEST_NAME)}")
    if saved := by_kind["captured"]:
        lines.append(f"{counted(len({remark.number for remark in saved}), 'capture')} saved")
    captured = {remark.kernel for remark in saved}
    lines += [str(remark) for remark in by_kind["not captured"] if remark.kernel not in captured]
    lines += [str(remark).partition("\n")[0] for remark in by_kind["note"]]
    if unjudged := {remark.kernel for remark in by_kind["unjudged"]}:
        lines.append(
            f"not judged: the bytes of unknown type in the arguments of {counted(len(unjudged), 'kernel')}. "
            "To judge them, give --header, or build with debug information"
        )
    if checked or by_kind["problem"]:
        lines += map(str, by_kind["problem"])
        lines.append(f"{counted(len(by_kind['problem']), 'problem')}, {counted(len(by_kind['warning']), 'warning')}")
    return "\n".join(lines)
