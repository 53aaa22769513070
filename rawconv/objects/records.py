"""Code objects as plain data, for JSON."""

from typing import Any

from rawconv.abi.signature import Param, Signature
from rawconv.abi.spelling import spell
from rawconv.objects import bytemap
from rawconv.objects.image import Image


def image_record(image: Image) -> dict[str, Any]:
    return {
        "format": image.format,
        "target": image.target,
        "version": image.version,
        "unit": image.unit,
    }


def kernel_record(signature: Signature) -> dict[str, Any]:
    return {
        "name": signature.name,
        "demangled": signature.demangled,
        "size": signature.size,
        "segment_size": signature.segment_size,
        "params": [_param_record(param) for param in signature.params],
        "padding": [{"offset": span.offset, "size": span.size} for span in bytemap.padding(signature)],
        "max_threads": signature.max_threads,
        "required_block": signature.required_block,
        "cluster": signature.cluster,
        "resources": dict(vars(signature.resources)),
        "triton": signature.triton and dict(vars(signature.triton)),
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
