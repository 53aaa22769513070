"""What can be said against a kernel's code without running it."""

from collections.abc import Collection, Iterator

from rawconv.cpu.amdgpu import chips
from rawconv.cpu.amdgpu.decoding import flow, waits
from rawconv.cpu.amdgpu.decoding.code_object import CodeObject
from rawconv.errors import FormatError, LoadError
from rawconv.objects import image as objects
from rawconv.text import counted, shortened

_MOST_INSTRUCTIONS = 100_000  # a few seconds


def missing_waits(code_object: objects.CodeObject, symbols: Collection[str]) -> Iterator[str]:
    """A line for each kernel that may use a register before its load has been waited for."""
    budget, unchecked = _MOST_INSTRUCTIONS, 0
    for image in code_object.images:
        target = chips.emulated_target([objects.CodeObject((image,))])
        names = [name for name in symbols if name in image.kernels]
        if target is None or not names:
            continue
        chip, code = chips.chip_of(target), None
        for name in names:
            if budget <= 0:
                unchecked += 1
                continue
            try:
                code = code or CodeObject(image.data)
                descriptor = code.descriptor(code.kernel(name))
            except (FormatError, LoadError) as error:
                yield f"note: the waits of {shortened(name)} ({image.target}) were not checked: {error}"
                continue
            reached = flow.reach(chip, code.contents, [descriptor.entry])
            budget -= len(reached.instructions)
            if uses := waits.early_uses(reached, descriptor.entry, chip, descriptor.width):
                yield f"warning: {shortened(name)} ({image.target}) {_in_words(uses, reached)}"
    if unchecked:
        yield f"note: the waits of {counted(unchecked, 'more kernel')} were not checked: name one, or give --target"


def _in_words(uses: list[waits.EarlyUse], reached: flow.Reached) -> str:
    first = uses[0]
    lines = [
        f"may use {first.register} before {first.wait}",
        f"at {first.address:#x}: {reached.instructions[first.address]}",
        f"loaded at {first.load:#x}: {reached.instructions[first.load]}",
        *[f"and likewise at {counted(len(uses) - 1, 'more place')}"] * (len(uses) > 1),
    ]
    return "\n  ".join(lines)
