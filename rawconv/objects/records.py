"""Code objects as JSON."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from rawconv.abi.c.mangled_types import with_mangled_types
from rawconv.abi.signature import Param, Signature
from rawconv.abi.spelling import spell
from rawconv.abi.types import BitField, Field
from rawconv.objects import bytemap
from rawconv.objects.image import CodeObject, Image, stated_kernels
from rawconv.objects.symbols import symbols_of


def json_listing(
    code_object: CodeObject, symbols: Collection[str] | None = None, with_variables: bool = True, *, brief: bool = False
) -> Iterator[str]:
    """One JSON document in pieces, a kernel a line: a library's listing is never whole in memory.

    If `brief`, debug information is left unread.
    """
    # The readers share equal parameter lists and resources, so the JSON of each is made once, under its id.
    kernels: dict[tuple[str, int], str] = {}
    layouts: dict[int, str] = {}
    usages: dict[object, str] = {}
    kept: list[Signature] = []  # so that no id is used again

    def kernel_json(image: Image, stated: Signature) -> str:
        is_described = getattr(image.kernels, "describe", None) is not None
        key = stated.name, id(image.kernels if is_described and not brief else stated.params)
        if key not in kernels:
            typed = with_mangled_types(stated) if is_described and brief else image.kernels[stated.name]
            kept.append(typed)
            if id(typed.params) not in layouts:
                layouts[id(typed.params)] = _members(_layout_record(typed))
            names = _members({"name": typed.name, "demangled": typed.demangled, "notes": typed.notes})
            kernels[key] = f"{names}, {layouts[id(typed.params)]}"
        bounds = stated.segment_size, stated.max_threads, stated.required_block, stated.cluster
        usage = id(stated.resources), id(stated.triton), bounds
        if usage not in usages:
            usages[usage] = _members(_usage_record(stated))
        return f"\n    {{{kernels[key]}, {usages[usage]}}}"

    yield '{"images": ['
    separator = ""
    for image in code_object.images:
        stated = stated_kernels(image).values()
        lines = [kernel_json(image, kernel) for kernel in stated if symbols is None or kernel.name in symbols]
        if lines or symbols is None:
            about = {"format": image.format, "target": image.target, "version": image.version, "unit": image.unit}
            about |= _symbols_record(image) if with_variables else {"variables": None, "undefined": None}
            yield f'{separator}\n  {{{_members(about)}, "kernels": [{",".join(lines)}]}}'
            separator = ","
    yield f'],\n "unreadable": {json.dumps(code_object.unreadable)}}}\n'


def _members(record: dict[str, Any]) -> str:
    """The object's JSON without its braces."""
    return json.dumps(record)[1:-1]


def _symbols_record(image: Image) -> dict[str, Any]:
    found = symbols_of(image)
    if found.damage:
        return {"variables": None, "undefined": None}
    return {"variables": [variable._asdict() for variable in found.variables], "undefined": found.undefined}


def _layout_record(signature: Signature) -> dict[str, Any]:
    return {
        "size": signature.size,
        "params": [_param_record(param) for param in signature.params],
        "padding": [{"offset": span.offset, "size": span.size} for span in bytemap.padding(signature)],
    }


def _usage_record(signature: Signature) -> dict[str, Any]:
    return {
        "segment_size": signature.segment_size,
        "max_threads": signature.max_threads,
        "required_block": signature.required_block,
        "cluster": signature.cluster,
        "resources": vars(signature.resources),
        "triton": signature.triton and vars(signature.triton),
    }


def _param_record(param: Param) -> dict[str, Any]:
    return {
        "offset": param.offset,
        "size": param.size,
        "hidden": param.hidden,
        "name": param.name,
        "type": spell(param.type),
        "type_source": param.type_source,
        "declared": param.declared,
        "align": param.align,
        "kind": param.kind,
        "multiple_of": param.multiple_of,
        "fields": [_field_record(field) for field in bytemap.leaves(param.type)],
    }


def _field_record(field: Field) -> dict[str, Any]:
    kind = field.type
    bits = {"shift": kind.shift, "width": kind.width} if isinstance(kind, BitField) else None
    return {"name": field.name, "offset": field.offset, "size": kind.size, "type": spell(kind), "bits": bits}
