"""Says how many of the kernels in some AMD code objects or libraries the CPU device can emulate in full.

    python -m tools.survey_amd [--every N] [--sample N] FILE_OR_FOLDER...

A kernel counts if every instruction that its branches reach decodes and has a step, and if it makes calls,
every one in its object's functions.
"""

import collections
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
from rich.console import Console
from rich.progress import track

import rawconv as rc
from rawconv.cpu.amdgpu.chips import CHIPS, Chip
from rawconv.cpu.amdgpu.decoding import flow, waits
from rawconv.cpu.amdgpu.decoding.code_object import CodeObject
from rawconv.cpu.amdgpu.program import Program
from rawconv.objects.image import Image

_SUFFIXES = (".co", ".hsaco")


def _files(paths: tuple[Path, ...]) -> list[Path]:
    inside = (sorted(file for file in path.rglob("*") if file.suffix in _SUFFIXES) or [path] for path in paths)
    return [file for files in inside for file in files]


def _kernels(path: Path) -> list[tuple[Image, Chip, str]]:
    try:
        images = rc.read(path).images
    except rc.FormatError as error:
        click.echo(f"left out: {error}", err=True)
        return []
    chips = (CHIPS.get(image.target.partition(":")[0]) for image in images)
    return [(image, chip, name) for image, chip in zip(images, chips, strict=True) if chip for name in image.kernels]


def _programs(kernels: Iterable[tuple[Image, Chip, str]]) -> Iterator[Program]:
    last = None
    for image, chip, name in kernels:
        if image is not last:
            last, code = image, CodeObject(image.data)
            called = code.functions() - {code.descriptor(code.kernel(each)).first_instruction for each in image.kernels}
        program = Program(code, code.descriptor(code.kernel(name)), chip)
        if any(each.name.startswith("s_swappc") for each in program.reached.instructions.values()):
            program.reached = flow.reach(chip, code.contents, [program.descriptor.entry, *called])
        yield program


@click.command(help=__doc__)
@click.option("--every", default=1, type=click.IntRange(1), help="Take only every Nth file.")
@click.option("--sample", type=click.IntRange(1), help="Take only this many kernels, at random but repeatably.")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(every: int, sample: int | None, paths: tuple[Path, ...]) -> None:
    found = [kernel for path in _files(paths)[::every] for kernel in _kernels(path)]
    kernels = min(sample or len(found), len(found))
    chosen = [found[place] for place in sorted(random.Random(0).sample(range(len(found)), kernels))]
    whole = waiting_too_little = 0
    lacking: collections.Counter[str] = collections.Counter()
    for program in _programs(track(chosen, "Decoding", console=Console(stderr=True), transient=True)):
        refusals = program.refusals()
        whole += not refusals
        lacking.update(re.sub(r" .*` at \w+|^at \w+, |`", "", reason) for reason in refusals)
        early = waits.early_uses(program.reached, program.descriptor.entry, program.chip, program.width)
        waiting_too_little += bool(early)
    click.echo(f"{whole} of {kernels} kernels in full; {waiting_too_little} may use a register before its load's wait")
    for name, count in lacking.most_common():
        click.echo(f"{count:6}  {name}")


if __name__ == "__main__":
    main()
