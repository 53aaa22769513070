"""What changed between two signatures of one kernel."""

import difflib
import itertools
import math
from collections.abc import Iterator

from rawconv.abi.signature import Dim3, Param, Signature
from rawconv.abi.spelling import spell
from rawconv.abi.types import Enumeration, Opaque, Pointer, Struct
from rawconv.objects.compatibility import types_conflict
from rawconv.objects.diff.fields import compare_parts, have_parts
from rawconv.objects.diff.finding import Finding
from rawconv.text import shortened

_MAX_THREADS_OF_ANY_GPU = 1024
_MAX_ALIGNED_PARAMS = 500  # matching by similarity takes quadratic time; longer lists are compared by position

_BARE = ("object", "size only")  # sources of a type that say less than its declared name

_Pair = tuple[int | None, int | None]


def compare_kernels(old: Signature, new: Signature, same_vendor: bool) -> Iterator[Finding]:
    findings = list(_compare_arguments(_arguments(old), _arguments(new)))
    yield from findings
    if old.size is not None and new.size is not None and old.size != new.size:
        # With no argument changed, only `pad` slots did. HIP takes a buffer up to the segment's size.
        still_fits = new.is_for_hip and new.size <= old.size <= (new.segment_size or 0)
        yield Finding("size changed", f"the buffer went from {old.size} to {new.size} bytes", not still_fits)
    old_hidden, new_hidden = ([(p.kind, p.offset) for p in side.params if p.hidden] for side in (old, new))
    if same_vendor and old_hidden != new_hidden:
        yield Finding("hidden changed", "the hidden arguments changed; the runtime fills them", False)
    yield from _compare_bounds(old, new)


def _arguments(signature: Signature) -> list[Param]:
    return [param for param in signature.explicit if not param.is_pad]


def _describe(index: int, param: Param) -> str:
    is_typed = not isinstance(param.type, Opaque) or param.type.name
    words = [*([spell(param.type)] if is_typed else []), *([param.name] if param.name else [])]
    return f"argument {index + 1}" + (f" ({shortened(' '.join(words))})" if words else "")


def _place(param: Param) -> str:
    return "a target-dependent offset" if param.offset is None else f"offset {param.offset}"


def _pair_up(old: list[Param], new: list[Param]) -> list[_Pair]:
    """Which argument became which: by name where there are names, else by position or by similarity."""
    old_names, new_names = ({p.name: index for index, p in enumerate(side) if p.name} for side in (old, new))
    if len(old_names) == len(old) and len(new_names) == len(new):
        added = [index for name, index in new_names.items() if name not in old_names]
        pairs: list[_Pair] = []
        for name, index in old_names.items():
            successor = new_names.get(name)
            if successor is None:  # renamed, if a new name took its place
                successor = next((other for other in added if new[other].offset == old[index].offset), None)
                added = [other for other in added if other != successor]
            pairs.append((index, successor))
        return pairs + [(None, index) for index in added]

    common = list(zip(old, new, strict=False))
    start_agrees = all(a.size == b.size and not types_conflict(a.type, b.type) for a, b in common)
    if len(old) == len(new) or start_agrees or max(len(old), len(new)) > _MAX_ALIGNED_PARAMS:
        return list(itertools.zip_longest(range(len(old)), range(len(new))))
    comparable = {param.type_source for param in old} == {param.type_source for param in new}
    old_keys, new_keys = ([(p.size, comparable and spell(p.type)) for p in side] for side in (old, new))
    pairs = []
    for _, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(
        None, old_keys, new_keys, False
    ).get_opcodes():
        pairs += itertools.zip_longest(range(old_start, old_end), range(new_start, new_end))
    return pairs


def _compare_arguments(old: list[Param], new: list[Param]) -> Iterator[Finding]:
    pairs = _pair_up(old, new)
    last_kept = max((after for before, after in pairs if before is not None and after is not None), default=-1)
    for before, after in pairs:
        if before is not None and after is not None:
            yield from _compare_argument(_describe(before, old[before]), old[before], new[after])
        elif before is not None:
            yield Finding("removed", f"{_describe(before, old[before])} was removed from {_place(old[before])}", True)
        elif after is not None:
            verb = "appended" if after > last_kept else "inserted"
            yield Finding(verb, f"{_describe(after, new[after])} was {verb} at {_place(new[after])}", True)


def _compare_argument(subject: str, old: Param, new: Param) -> Iterator[Finding]:
    if old.offset is None or new.offset is None:
        if old.align and new.align and old.align != new.align:
            yield Finding("moved", f"{subject} moved: its alignment went from {old.align} to {new.align}", True)
        elif old.offset != new.offset:
            message = f"{subject} went from {_place(old)} to {_place(new)}; compare cubins to be sure"
            yield Finding("offset unknown", message, False)
    elif old.offset != new.offset:
        yield Finding("moved", f"{subject} moved from offset {old.offset} to {new.offset}", True)

    if old.size != new.size:
        is_typed = not isinstance(new.type, Opaque) and spell(old.type) != spell(new.type)
        now = f", and is now {shortened(spell(new.type))}" if is_typed else ""
        yield Finding("resized", f"{subject} was resized from {old.size} to {new.size} bytes{now}", True)
    elif not have_parts(old.type, new.type) and (
        types_conflict(old.type, new.type) or _declarations_conflict(old, new)
    ):
        yield Finding("retyped", f"{subject} was retyped to {shortened(_spelling(new))}", True)
    elif (
        isinstance(old.type, Pointer)
        and spell(old.type) != spell(new.type)
        and old.type_source == new.type_source != "object"
    ):
        yield Finding("retyped", f"{subject} was retyped to {shortened(spell(new.type))}", False)  # const, or void*
    if have_parts(old.type, new.type):
        yield from compare_parts(subject, old.type, new.type)
    if old.multiple_of != new.multiple_of and old.type_source == new.type_source:
        message = f"{subject} must now be a multiple of {new.multiple_of}, and was of {old.multiple_of}"
        yield Finding("specialisation changed", message, old.multiple_of % new.multiple_of != 0)
    if old.name and new.name and old.name != new.name:
        yield Finding("renamed", f"{subject} was renamed to {shortened(new.name)}", False)


def _spelling(param: Param) -> str:
    return param.declared if param.declared and param.type_source in _BARE else spell(param.type)


def _declarations_conflict(old: Param, new: Param) -> bool:
    """A class or an enum on one side and a built-in type on the other, or two that differ."""
    if old.declared is None or new.declared is None:
        return False
    targets = [param.type.pointee if isinstance(param.type, Pointer) else param.type for param in (old, new)]
    if old.type_source not in _BARE and new.type_source not in _BARE:
        are_classes = [isinstance(target, Opaque | Struct | Enumeration) for target in targets]
        return None not in targets and are_classes[0] != are_classes[1] and old.declared != new.declared
    return old.declared != new.declared


def _shape(shape: Dim3 | None) -> str:
    return "any" if shape is None else " x ".join(map(str, shape))


def _thread_limit(signature: Signature) -> int:
    return signature.max_threads or _MAX_THREADS_OF_ANY_GPU


def _compare_bounds(old: Signature, new: Signature) -> Iterator[Finding]:
    before, after = _thread_limit(old), _thread_limit(new)
    same_block = old.required_block == new.required_block
    if before != after and not (old.required_block and same_block):
        used = math.prod(old.required_block) if old.required_block else before
        yield Finding("bounds changed", f"the most threads in a block went from {before} to {after}", after < used)
    if not same_block:
        message = f"the required block went from {_shape(old.required_block)} to {_shape(new.required_block)}"
        yield Finding("bounds changed", message, new.required_block is not None)
    if old.cluster != new.cluster:
        yield Finding("bounds changed", f"the cluster went from {_shape(old.cluster)} to {_shape(new.cluster)}", True)
    warps = old.resources.warp_size, new.resources.warp_size
    if None not in warps and warps[0] != warps[1]:
        yield Finding("bounds changed", f"the warp size went from {warps[0]} to {warps[1]}", False)
    if old.triton and new.triton:
        needs = [("dynamic shared memory", old.triton.shared, new.triton.shared)]
        needs += [
            ("scratch memory a block", *sizes) for sizes in zip(old.triton.scratch, new.triton.scratch, strict=False)
        ]
        for what, was, now in needs:
            if was != now:
                yield Finding("bounds changed", f"the {what} went from {was} to {now} bytes", now > was)
