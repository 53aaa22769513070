"""The JSON that Triton saves beside a compiled kernel: its block, shared memory and trailing scratch pointers."""

import json
import math
import os
from dataclasses import replace
from typing import Any

from rawconv.abi.signature import TRITON_SCRATCH, Signature, TritonLaunch
from rawconv.abi.types import Pointer
from rawconv.errors import FormatError
from rawconv.objects.image import CodeObject, Image, Kernels
from rawconv.text import decode, printable, shortened

_MAX_JSON_BYTES = 1 << 20
_SCRATCH_NAMES = ("global_scratch", "profile_scratch")
_POINTER_SIZE = 8


def with_triton_metadata(code_object: CodeObject, path: str) -> CodeObject:
    """Apply `kernel.json` to `kernel.cubin`, `.hsaco` or `.ptx`. A JSON file that is not Triton's is left alone."""
    json_path = os.path.splitext(path)[0] + ".json"
    if len(code_object.images) != 1 or json_path == path or not os.path.isfile(json_path):
        return code_object
    try:
        with open(json_path, "rb") as file:
            text = decode(file.read(_MAX_JSON_BYTES))
    except OSError as error:
        raise FormatError(f"cannot read {printable(json_path)}: {error.strerror}") from None
    if '"num_warps"' not in text:
        return code_object
    try:
        metadata = json.loads(text)
        if not isinstance(metadata, dict) or not {"num_warps", "shared"} <= metadata.keys():
            return code_object
        return replace(code_object, images=(_apply(metadata, code_object.images[0]),))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{printable(json_path)}: Triton metadata: {error}") from None


def _count(metadata: dict[str, Any], key: str, default: int = 0) -> int:
    value = metadata.get(key)
    if value is None:
        return default
    if type(value) is not int or value < 0:
        raise FormatError(f"{key} must be a whole number, not {shortened(repr(value), 40)}")
    return value


def _apply(metadata: dict[str, Any], image: Image) -> Image:
    name = metadata.get("name", next(iter(image.kernels), ""))
    if not isinstance(name, str) or name not in image.kernels:
        raise FormatError(f"it describes the kernel {shortened(str(name))}, which the object beside it lacks")
    signature = _with_launch(image.kernels[name], metadata, is_amd=image.format == "hsaco")
    return replace(image, kernels=Kernels({**image.kernels, name: signature}))


def _scratch_sizes(metadata: dict[str, Any], is_amd: bool) -> tuple[int, ...]:
    """Triton 3.3 added the first pointer, and 3.5 the second. For AMD it records no size for the first."""
    if "profile_scratch_size" in metadata:
        count = 2
    else:
        count = int("global_scratch_size" in metadata or (is_amd and "launch_cooperative_grid" in metadata))
    return tuple(_count(metadata, f"{name}_size") for name in _SCRATCH_NAMES[:count])


def _with_launch(signature: Signature, metadata: dict[str, Any], is_amd: bool) -> Signature:
    threads = _count(metadata, "num_warps") * (signature.resources.warp_size or _count(metadata, "warp_size"))
    required = signature.required_block
    if not threads or (required and math.prod(required) != threads) or threads > (signature.max_threads or threads):
        allowed = math.prod(required) if required else signature.max_threads
        raise FormatError(f"num_warps gives {threads} threads, but the object beside it was built for {allowed}")

    scratch = _scratch_sizes(metadata, is_amd)
    params = list(signature.params)
    explicit = [index for index, param in enumerate(params) if not param.hidden]
    trailing = explicit[max(len(explicit) - len(scratch), 0) :]
    if len(trailing) != len(scratch) or any(params[index].size != _POINTER_SIZE for index in trailing):
        raise FormatError(f"it implies {len(scratch)} trailing scratch pointers, which the object beside it lacks")
    for index, name in zip(trailing, _SCRATCH_NAMES, strict=False):
        params[index] = replace(params[index], type=Pointer(), type_source="object", name=name, kind=TRITON_SCRATCH)

    launch = TritonLaunch(
        block=(threads, 1, 1),
        shared=_count(metadata, "shared"),
        scratch=scratch,
        num_ctas=_count(metadata, "num_ctas", 1) or 1,
        cooperative=bool(metadata.get("launch_cooperative_grid")),
        overlap=bool(metadata.get("launch_pdl")),
    )
    return replace(signature, params=tuple(params), required_block=launch.block, triton=launch)
