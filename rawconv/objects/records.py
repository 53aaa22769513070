"""Code objects as JSON."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from rawconv.abi.signature import Param, Signature
from rawconv.abi.spelling import spell
from rawconv.objects import bytemap
from rawconv.objects.image import CodeObject, stated_kernels


def json_listing(code_object: CodeObject, symbols: Collection[str] | None = None) -> Iterator[str]:
    """One JSON document in pieces, a kernel a line: a library's listing is never whole in memory."""
    layouts: dict[tuple[str, int], str] = {}  # a kernel's builds mostly share their parameters, the costly part
    yield '{"images": ['
    separator = ""
    for image in code_object.images:
        lines = []
        for symbol, stated in stated_kernels(image).items():
            if symbols is None or symbol in symbols:
                key = symbol, id(stated.params)
                if key not in layouts:
                    layouts[key] = _members(_layout_record(image.kernels[symbol]))
                lines.append(f"\n    {{{layouts[key]}, {_members(_usage_record(stated))}}}")
        if lines or symbols is None:
            about = {"format": image.format, "target": image.target, "version": image.version, "unit": image.unit}
            yield f'{separator}\n  {{{_members(about)}, "kernels": [{",".join(lines)}]}}'
            separator = ","
    yield f'],\n "unreadable": {json.dumps(code_object.unreadable)}}}\n'


def _members(record: dict[str, Any]) -> str:
    """The object's JSON without its braces."""
    return json.dumps(record)[1:-1]


def _layout_record(signature: Signature) -> dict[str, Any]:
    return {
        "name": signature.name,
        "demangled": signature.demangled,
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
    }
