"""The files that Triton saves beside a kernel. The JSON has its block, shared memory and trailing scratch pointers."""

import functools
import math
import os
from dataclasses import replace
from typing import Any

from rawconv.abi.signature import TRITON_SCRATCH, Signature, TritonLaunch
from rawconv.abi.types import Pointer
from rawconv.errors import FormatError
from rawconv.objects.image import CodeObject, Image, Kernels, described
from rawconv.text import decode, printable, shortened

_MAX_BYTES = 4 << 20  # the parameters are near the start of a .ttir
_SCRATCH_NAMES = ("global_scratch", "profile_scratch")
_POINTER_SIZE = 8


def with_triton_metadata(code_object: CodeObject, path: str) -> CodeObject:
    """Apply `kernel.json` and `kernel.ttir` to `kernel.cubin`, `.hsaco` or `.ptx`. Others' JSON is left alone."""
    stem, suffix = os.path.splitext(path)
    if len(code_object.images) != 1 or suffix in (".json", ".ttir", ".ttgir"):
        return code_object
    text, ttir = _beside(f"{stem}.json"), _beside(f"{stem}.ttir") or _beside(f"{stem}.ttgir")  # Gluon has no .ttir
    if b'"num_warps"' not in text and not ttir:
        return code_object
    import json

    try:
        metadata = json.loads(text) if b'"num_warps"' in text else None
        is_tritons = isinstance(metadata, dict) and {"num_warps", "shared"} <= metadata.keys()
        image = describe(code_object.images[0], metadata if is_tritons else None, decode(ttir) if ttir else None)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{printable(stem)}.json: Triton metadata: {error}") from None
    return replace(code_object, images=(image,))


def describe(image: Image, metadata: dict[str, Any] | None, ttir: str | None) -> Image:
    """The image with the contents of Triton's JSON and of its .ttir."""
    if metadata is not None:
        image = _apply(metadata, image)
    if ttir is None:
        return image
    from rawconv.objects.formats.ttir import with_ttir

    return described(image, functools.partial(with_ttir, text=ttir))


def _beside(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_BYTES)
    except OSError as error:
        raise FormatError(f"cannot read {printable(path)}: {error.strerror}") from None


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
