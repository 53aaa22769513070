"""A capture as a folder that needs only the driver: the objects, the data, and one C file."""

import os
import string
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rawconv import storage
from rawconv.errors import ArgumentError, LoadError
from rawconv.objects.image import Image
from rawconv.runtime import tensor_maps
from rawconv.runtime.device import Device
from rawconv.verify.case import ALIGNMENT, Case, MapSlot, Step

_HERE = Path(__file__).parent
_PLAIN_CHARACTERS = frozenset(string.ascii_letters + string.digits + " _.,:;<>()[]#=+-$'")
_BYTES_IN_A_LINE = 24
_PREFERENCE = ("hsaco", "cubin", "ptx")


def export(case: Case, folder: str | os.PathLike[str]) -> Path:
    """Write the reproducer, and return its C file. The folder may not hold anything yet."""
    home = Path(folder)
    if case.hidden:
        raise ArgumentError(f"{case.name} cannot run in another process: {', '.join(case.hidden)} is a raw address")
    if home.exists() and (not home.is_dir() or any(home.iterdir())):
        raise ArgumentError(f"{home} is there already, and is no empty folder")
    images = [sorted(code.read().images, key=lambda image: _PREFERENCE.index(image.format)) for code in case.codes]
    if not all(images) or not images:
        raise LoadError(f"the capture of {case.name} holds no code")
    vendor = "hip" if images[0][0].format == "hsaco" else "cuda"
    files: dict[str, bytes | memoryview] = {}
    objects = []
    for number, choices in enumerate(images):
        names = [_object_name(number, index, image) for index, image in enumerate(choices)]
        files |= {name: image.data for name, image in zip(names, choices, strict=True)}
        objects.append(f"  {{{', '.join(map(_quoted, names))}}},")
    regions = list(_regions(case, files))
    source = string.Template((_HERE / "repro.c").read_text(encoding="ascii")).substitute(
        about="".join(f"// {_plain(line)}\n" for line in _about(case)).rstrip("\n"),
        driver=(_HERE / f"{vendor}.h").read_text(encoding="ascii").rstrip("\n"),
        most_objects=max(map(len, images)) + 1,
        objects="\n".join(objects),
        region_count=len(regions),
        regions="\n".join(regions),
        launches="\n".join(line for step in case.steps for line in _launch(step)),
    )
    home.mkdir(0o700, parents=True, exist_ok=True)
    for name, data in (*files.items(), ("repro.c", source.encode())):
        with storage.atomic_writer(home / name, private=True) as file:
            file.write(data)
    return home / "repro.c"


def _about(case: Case) -> Iterator[str]:
    yield f"Launches {case.name[:200]} as it ran on {case.device[:80]}."
    if case.results is None:
        yield "That launch faulted or never finished, so there are no results to compare with."
    else:
        yield "It exits with 0 if memory then holds the same bytes as it did there."
    yield from (f"Incomplete: {reason}" for reason in case.missing)


def _object_name(number: int, index: int, image: Image) -> str:
    target = "".join(char for char in image.target.partition(":")[0] if char.isalnum() or char == "_")
    return f"module{number}{f'-{index}' * bool(index)}.{target}.{image.format}"


def _regions(case: Case, files: dict[str, bytes | memoryview]) -> Iterator[str]:
    for number, region in enumerate(case.regions):
        before = after = f"region{number}.bin"
        files[before] = region.data.data
        if case.results is not None and not np.array_equal(case.results[number], region.data):
            after = f"region{number}.after.bin"
            files[after] = case.results[number].data
        module, variable = region.variable or (0, None)
        name = ", ".join(buffer.name for buffer in case.buffers if buffer.view.region == number)
        fields = (_quoted(name[:100]), _quoted(before), _quoted(None if case.results is None else after))
        place = f"{region.misalignment}, {region.origin:#x}, {module}, {_quoted(variable)}"
        yield f"  {{{', '.join(fields)}, {len(region.data)}, {place}}},"


def _launch(step: Step) -> Iterator[str]:
    yield "  {"
    for number, value in enumerate(step.values):
        yield f"    static _Alignas(128) unsigned char arg{number}[{len(value) or 1}] = {{{_initialiser(value)}}};"
    for pointer in step.addresses:
        yield f"    point(arg{pointer.param} + {pointer.at}, {pointer.region}, {pointer.offset});"
    for slot in step.maps:
        yield _tensor_map(slot)
    config = step.config
    yield f"    void *args[] = {{{''.join(f'arg{number}, ' for number in range(len(step.values)))}NULL}};"
    shapes = ", ".join(
        f"(Dim){{{_numbers(shape)}}}" for shape in (config.grid, config.block, config.cluster or (0, 0, 0))
    )
    yield f"    launch(modules[{step.code}], {_quoted(step.kernel)},"
    yield f"           {shapes}, {config.shared}, {int(config.cooperative)}, args);"
    yield "  }"


def _tensor_map(slot: MapSlot) -> str:
    spec = tensor_maps.rebuild(Device("cpu"), ALIGNMENT, slot.recipe).spec
    head = [
        f"(CUtensorMap *)(arg{slot.param} + {slot.at})",
        f"CU_TENSOR_MAP_DATA_TYPE_{spec.element.upper()}",
        str(len(spec.shape)),
        f"(void *)(regions[{slot.region}].now + {slot.offset})",
        f"(cuuint64_t[]){{{_numbers(spec.shape)}}}",
        f"(cuuint64_t[]){{{_numbers((*spec.pitches, 0))}}}",
    ]
    if spec.corners:
        middle = [*(f"(int[]){{{_numbers(corner)}}}" for corner in spec.corners), _numbers(spec.box)]
    else:
        middle = [f"(cuuint32_t[]){{{_numbers(spec.box)}}}"]
    tail = [
        f"(cuuint32_t[]){{{_numbers(spec.element_strides)}}}",
        "CU_TENSOR_MAP_INTERLEAVE_NONE",
        f"CU_TENSOR_MAP_SWIZZLE_{f'{spec.swizzle}B' if spec.swizzle else 'NONE'}",
        f"CU_TENSOR_MAP_L2_PROMOTION_{f'L2_{spec.l2_promotion}B' if spec.l2_promotion else 'NONE'}",
        f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{'NAN_REQUEST_ZERO_FMA' if spec.fill_nan else 'NONE'}",
    ]
    arguments = ",\n        ".join(", ".join(group) for group in (head[:3], head[3:], middle, tail[:2], tail[2:]))
    return f"    CHECK(cuTensorMapEncode{'Im2col' if spec.corners else 'Tiled'}({arguments}));"


def _initialiser(value: bytes) -> str:
    value = value.rstrip(b"\0") or b"\0"
    rows = (value[start : start + _BYTES_IN_A_LINE] for start in range(0, len(value), _BYTES_IN_A_LINE))
    return ",\n        ".join(map(_numbers, rows))


def _numbers(values: Sequence[int]) -> str:
    return ", ".join(map(str, values))


def _plain(text: str) -> str:
    """For a comment. A capture's text must not become code."""
    return "".join(char if char in _PLAIN_CHARACTERS else "_" for char in text)


def _quoted(text: str | None) -> str:
    if text is None:
        return "NULL"
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if chr(byte) in _PLAIN_CHARACTERS else f"\\{byte:03o}" for byte in data) + '"'
