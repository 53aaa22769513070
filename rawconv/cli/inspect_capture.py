"""`rawconv inspect` on a capture: its launches and its memory, before its code."""

import dataclasses
from collections.abc import Iterator

from rawconv.cli import common
from rawconv.objects.image import CodeObject, Kernels, stated_kernels
from rawconv.tracing.function import Extras
from rawconv.tracing.listing import Format
from rawconv.verify import capture_file
from rawconv.verify.case import POINTER_SIZE, Address, Case, MapSlot, Step
from rawconv.verify.guard.expectations import has_changed

_STAND_IN_SPACING = 1 << 40  # between the addresses shown for regions whose own were not kept


def read(path: str, *, show: bool) -> CodeObject:
    """The capture's images, with only the kernels that it launches."""
    case = capture_file.read(path)
    codes = [code.read() for code in case.codes]
    if show:
        common.echo("\n".join(_lines(case, codes)) + "\n")
    launched = {step.kernel for step in case.steps}
    images = [
        dataclasses.replace(image, kernels=Kernels({n: k for n, k in stated_kernels(image).items() if n in launched}))
        for code in codes
        for image in code.images
    ]
    return CodeObject(tuple(images), common.safe(path))


def _lines(case: Case, codes: list[CodeObject]) -> Iterator[str]:
    ending = "" if case.results is not None else "; it has no results, as it faulted or never finished"
    yield common.safe(f"A capture of {case.name} on {case.device}{ending}")
    starts = [region.origin or (number + 1) * _STAND_IN_SPACING for number, region in enumerate(case.regions)]
    for step in case.steps:
        yield f"  {_launch(step, codes[step.code], starts)}"
    rows = [
        (
            buffer.title,
            f"{starts[buffer.view.region] + buffer.view.offset:#x}",
            f"{buffer.view.dtype}{list(buffer.view.shape)}",
            "" if case.results is None else "yes" if has_changed(case, case.results, buffer) else "no",
        )
        for buffer in case.buffers
    ]
    yield from (f"  {row}" for row in common.table(("buffer", "address", "elements", "written"), rows).splitlines())
    yield from (common.safe(f"  incomplete: {reason}") for reason in case.missing)
    yield from (common.safe(f"  note: {note}") for note in case.notes)


def _launch(step: Step, code: CodeObject, starts: list[int]) -> str:
    signature = next((image.kernels[step.kernel] for image in code.images if step.kernel in image.kernels), None)
    if signature is None or [param.size for param in signature.explicit] != list(map(len, step.values)):
        return common.safe(f"{step.kernel}, which does not fit the code")
    values = [bytearray(value) for value in step.values]
    slots: list[Address | MapSlot] = [*step.addresses, *step.maps]
    for slot in slots:
        address = starts[slot.region] + slot.offset
        values[slot.param][slot.at : slot.at + POINTER_SIZE] = address.to_bytes(POINTER_SIZE, "little")
    config = step.config
    extras = Extras(config.cluster, config.cooperative, config.overlap)
    shape = (*config.grid, *config.block, config.shared)
    return Format("", signature).line(shape, 0, list(map(bytes, values)), extras).lstrip()
