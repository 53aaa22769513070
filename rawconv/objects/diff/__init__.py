"""What changed in the ABI between two code objects, and whether a caller of the old one would break."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rawconv.abi import coverage
from rawconv.abi.mangled import demangled_name
from rawconv.abi.signature import Param, Signature
from rawconv.errors import LoadError
from rawconv.objects.diff.finding import Finding
from rawconv.objects.diff.kernel import compare_kernels
from rawconv.objects.image import CodeObject, Image
from rawconv.objects.lookup import describe_missing, match_symbols
from rawconv.objects.reader import Readable, read
from rawconv.objects.selection import ranked_images, suits
from rawconv.objects.variants import all_symbols, for_target, image_label
from rawconv.text import counted, printable, shortened

_NAME_WIDTH = 200
_MOST_UNJUDGED = 10
_ADVICE = (
    "build both with debug information (-G; for AMD, -g -fstandalone-debug), "
    "or give each its own header (--old-header and --new-header, or rc.with_header)"
)


@dataclass(frozen=True)
class Change:
    """One difference. `kernel` is the old symbol, or the new one if it was added; None for a whole target."""

    kind: str
    kernel: str | None
    message: str
    breaking: bool
    targets: tuple[str, ...] = ()  # the comparisons in which it appears: "cubin sm_90", "cubin sm_90 -> hsaco gfx942"


@dataclass(frozen=True)
class Diff:
    """What changed between two code objects, and which of their images were compared."""

    changes: tuple[Change, ...]
    compared: tuple[str, ...]
    # By the old symbol: the bytes whose type one side does not give, where a change would not be seen.
    unjudged: Mapping[str, tuple[coverage.Unjudged, ...]] = field(default_factory=dict, hash=False)

    @property
    def breaking(self) -> bool:
        """Whether a caller of the old object would break on the new one."""
        return any(change.breaking for change in self.changes)

    def as_dict(self) -> dict[str, Any]:
        changes = [dict(vars(change)) for change in self.changes]
        unjudged = [{"kernel": kernel, **span._asdict()} for kernel, spans in self.unjudged.items() for span in spans]
        return {"breaking": self.breaking, "compared": self.compared, "changes": changes, "unjudged": unjudged}

    def __str__(self) -> str:
        by_kernel: dict[str | None, list[Change]] = {}
        for change in self.changes:
            by_kernel.setdefault(change.kernel, []).append(change)
        lines = []
        for kernel, changes in by_kernel.items():
            lines.append("Images" if kernel is None else shortened(demangled_name(kernel).text, _NAME_WIDTH))
            for change in changes:
                is_partial = 0 < len(change.targets) < len(self.compared)
                where = f"  [{', '.join(change.targets)}]" if is_partial else ""
                lines.append(f"  {'BREAKS' if change.breaking else 'safe  '}  {printable(change.message + where)}")
        breaking = sum(change.breaking for change in self.changes)
        verdict = f"{counted(len(self.changes), 'change')}, {breaking} breaking" if self.changes else "No ABI changes"
        if self.unjudged:
            total = counted(sum(span.size for spans in self.unjudged.values() for span in spans), "byte")
            verdict = f"{verdict if self.changes else 'No change was seen'}, but {total} could not be judged"
            lines += self._unjudged_lines()
        return "\n".join([*lines, f"{verdict} (compared: {printable(', '.join(self.compared))})."])

    def _unjudged_lines(self) -> list[str]:
        lines = ["Not judged, since the objects do not describe them"]
        for kernel, spans in list(self.unjudged.items())[:_MOST_UNJUDGED]:
            lines.append(f"  {shortened(demangled_name(kernel).qualified)}, {coverage.in_words(spans)}")
        if len(self.unjudged) > _MOST_UNJUDGED:
            lines.append(f"  and {counted(len(self.unjudged) - _MOST_UNJUDGED, 'more kernel')}, which --json lists")
        return [*lines, f"  To compare their fields, {_ADVICE}."]


def diff(
    old: Readable | CodeObject | Image,
    new: Readable | CodeObject | Image,
    *,
    kernel: str | None = None,
    old_target: str | None = None,
    new_target: str | None = None,
) -> Diff:
    """Compare the kernels of two objects: target by target where they share any, else across targets or vendors.

    `kernel` is a name or a pattern. `old_target` and `new_target` choose the images to compare.
    """
    before, after = for_target(read(old), old_target), for_target(read(new), new_target)
    wanted = _wanted_symbols(before, after, kernel)
    pairs, changes = _pair_targets(before, after)
    changes += [Change("unreadable", None, f"not compared, in the old file: {why}", False) for why in before.unreadable]
    known = set(before.unreadable)
    for why in after.unreadable:
        # An image that cannot be read is no proof of compatibility.
        is_new = why not in known and len(after.unreadable) > len(before.unreadable)
        changes.append(Change("unreadable", None, f"not compared, in the new file: {why}", is_new))

    found: dict[tuple[str, Finding], list[str]] = {}
    compared = []
    unjudged: dict[str, tuple[coverage.Unjudged, ...]] = {}
    for old_image, new_image in pairs:
        names = dict.fromkeys([image_label(old_image), image_label(new_image)])
        compared.append(" -> ".join(names))
        same_vendor = (old_image.format == "hsaco") == (new_image.format == "hsaco")
        old_kernels, new_kernels = _kernels(before, old_image, wanted), _kernels(after, new_image, wanted)
        for key in _compare_sets(old_kernels, new_kernels, same_vendor):
            found.setdefault(key, []).append(compared[-1])
        unknown = dict(_unjudged(old_kernels, new_kernels))
        if unknown and not _are_identical(_builds(before, old_image), _builds(after, new_image)):
            unjudged = unknown | unjudged
    for (symbol, finding), targets in found.items():
        changes.append(Change(finding.kind, symbol, finding.message, finding.breaking, tuple(targets)))
    return Diff(tuple(changes), tuple(compared), unjudged)


def _unjudged(
    old: Mapping[str, Signature], new: Mapping[str, Signature]
) -> Iterator[tuple[str, tuple[coverage.Unjudged, ...]]]:
    successors = _renamed([symbol for symbol in old if symbol not in new], [s for s in new if s not in old])
    for symbol, signature in old.items():
        if successor := new.get(successors.get(symbol, symbol)):
            used = [side.header for side in (signature, successor) if side.header]
            is_shared = len(used) == 2 and used[0].digest == used[1].digest and not all(h.is_confirmed for h in used)
            doubt = functools.partial(_doubt, is_shared)
            spans, theirs = (coverage.unjudged(side, targets=True, doubt=doubt) for side in (signature, successor))
            places = {span[1:] for span in spans}
            if spans := spans + [span for span in theirs if span[1:] not in places]:
                yield symbol, tuple(spans)


def _doubt(share_a_header: bool, param: Param) -> str | None:
    if share_a_header and coverage.has_fields(param):
        return "by one header for both"
    return coverage.pointer_or_integer(param)


def _builds(code_object: CodeObject, like: Image) -> list[Image]:
    """The image of every translation unit that was built for one target."""
    return [image for image in code_object.images if image_label(image) == image_label(like)]


def _are_identical(old: list[Image], new: list[Image]) -> bool:
    return len(old) == len(new) and all(first.data == second.data for first, second in zip(old, new, strict=True))


def _wanted_symbols(before: CodeObject, after: CodeObject, query: str | None) -> set[str]:
    symbols = list(dict.fromkeys([*all_symbols(before), *all_symbols(after)]))
    if query is None:
        return set(symbols)
    found = match_symbols(symbols, query, {**before.aliases, **after.aliases})
    if not found:
        raise LoadError(describe_missing(symbols, query, f"{before.origin}, like {after.origin},"))
    # A kernel whose arguments changed has another symbol on the other side.
    names = {demangled_name(symbol).qualified for symbol in found}
    shared = set(all_symbols(before)) & set(all_symbols(after))
    if shared.issuperset(found):
        return set(found)
    return {*found, *(s for s in symbols if s not in shared and demangled_name(s).qualified in names)}


def _kernels(code_object: CodeObject, like: Image, wanted: set[str]) -> dict[str, Signature]:
    kernels: dict[str, Signature] = {}
    for image in _builds(code_object, like):
        for symbol in image.kernels:
            if symbol in wanted:
                kernels.setdefault(symbol, image.kernels[symbol])
    return kernels


def _pair_targets(before: CodeObject, after: CodeObject) -> tuple[list[tuple[Image, Image]], list[Change]]:
    """One image stands for each target."""
    old = {image_label(image): image for image in before.images}
    new = {image_label(image): image for image in after.images}
    if old.keys().isdisjoint(new):
        pairs = [(image, _successor(image, after) or _nearest(image, new)) for image in old.values()]
        paired = {image_label(image) for _, image in pairs}
        return pairs + [(_nearest(image, old), image) for name, image in new.items() if name not in paired], []

    pairs, changes = [], []
    for name, image in old.items():
        successor = new.get(name) or _successor(image, after)
        if successor is not None:
            pairs.append((image, successor))
        if successor is None:
            changes.append(Change("target removed", None, f"{name} was removed, and no image runs there now", True))
        elif name not in new:
            # PTX also serves every later GPU, which a cubin does not.
            narrower = image.format == "ptx" and successor.format != "ptx" and not image.target.endswith("a")
            outcome = "later GPUs lose it" if narrower else f"{image_label(successor)} serves instead"
            changes.append(Change("target removed", None, f"{name} was removed: {outcome}", narrower))
    changes += [Change("target added", None, f"{name} was added", False) for name in new if name not in old]
    return pairs, changes


def _successor(image: Image, after: CodeObject) -> Image | None:
    """What a device that ran `image` would load now; of the same format if there is one."""
    if not any(suits(other, image.target) for other in after.images):
        return None
    candidates = [other for ranked in ranked_images(after, image.target) for other in ranked]
    return next((other for other in candidates if other.format == image.format), candidates[0])


def _nearest(image: Image, others: Mapping[str, Image]) -> Image:
    return max(others.values(), key=lambda other: (other.format == image.format, other.format != "ptx"))


def _compare_sets(
    old: Mapping[str, Signature], new: Mapping[str, Signature], same_vendor: bool
) -> Iterator[tuple[str, Finding]]:
    successors = _renamed([symbol for symbol in old if symbol not in new], [s for s in new if s not in old])
    for symbol, signature in old.items():
        new_symbol = symbol if symbol in new else successors.get(symbol)
        if new_symbol is None:
            yield symbol, Finding("kernel removed", "the kernel was removed", True)
            continue
        if new_symbol != symbol:
            # The vendors' headers name one type differently, so across vendors only the arguments can tell.
            message = f"the symbol is now {shortened(new_symbol, _NAME_WIDTH)}"
            yield symbol, Finding("symbol changed", message, same_vendor)
        for finding in compare_kernels(signature, new[new_symbol], same_vendor):
            yield symbol, finding
    taken = set(successors.values())
    for symbol in new:
        if symbol not in old and symbol not in taken:
            yield symbol, Finding("kernel added", "the kernel was added", False)


def _renamed(removed: list[str], added: list[str]) -> dict[str, str]:
    """A mangled symbol changes with its arguments: pair those whose name is otherwise the same, and unique."""
    old_names = {symbol: demangled_name(symbol).qualified for symbol in removed}
    new_names = {symbol: demangled_name(symbol).qualified for symbol in added}
    old_counts, new_counts = Counter(old_names.values()), Counter(new_names.values())
    by_name = {name: symbol for symbol, name in new_names.items()}
    return {symbol: by_name[name] for symbol, name in old_names.items() if old_counts[name] == new_counts[name] == 1}
