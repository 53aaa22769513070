"""Says how many of the kernels in some AMD code objects or libraries the CPU device can emulate in full.

    python -m tools.survey_amd [--every N] FILE_OR_FOLDER...

A kernel counts if every instruction that its branches or its object's functions reach decodes and has a step.
"""

import collections
import re
from collections.abc import Iterator
from pathlib import Path

import click
from rich.console import Console
from rich.progress import track

import rawconv as rc
from rawconv.cpu.amdgpu.chips import CHIPS
from rawconv.cpu.amdgpu.decoding import flow, waits
from rawconv.cpu.amdgpu.decoding.code_object import CodeObject
from rawconv.cpu.amdgpu.program import Program

_SUFFIXES = (".co", ".hsaco")


def _files(paths: tuple[Path, ...]) -> list[Path]:
    inside = (sorted(file for file in path.rglob("*") if file.suffix in _SUFFIXES) or [path] for path in paths)
    return [file for files in inside for file in files]


def _programs(path: Path) -> Iterator[Program]:
    for image in rc.read(path).images:
        if chip := CHIPS.get(image.target.partition(":")[0]):
            code = CodeObject(image.data)
            descriptors = [code.descriptor(code.kernel(name)) for name in image.kernels]
            called = code.functions() - {each.first_instruction for each in descriptors}
            for descriptor in descriptors:
                program = Program(code, descriptor, chip)
                program.reached = flow.reach(chip, code.contents, [descriptor.entry, *called])
                yield program


@click.command(help=__doc__)
@click.option("--every", default=1, help="Take only every Nth file.")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(every: int, paths: tuple[Path, ...]) -> None:
    kernels = whole = waiting_too_little = 0
    lacking: collections.Counter[str] = collections.Counter()
    for path in track(_files(paths)[::every], "Decoding", console=Console(stderr=True), transient=True):
        for program in _programs(path):
            refusals = program.refusals()
            kernels, whole = kernels + 1, whole + (not refusals)
            lacking.update(re.sub(r" .*` at \w+|^at \w+, |`", "", reason) for reason in refusals)
            early = waits.early_uses(program.reached, program.descriptor.entry, program.chip, program.width)
            waiting_too_little += bool(early)
    click.echo(f"{whole} of {kernels} kernels in full; {waiting_too_little} may use a register before its load's wait")
    for name, count in lacking.most_common():
        click.echo(f"{count:6}  {name}")


if __name__ == "__main__":
    main()
