"""What an image shows of the launch options that a kernel cannot do without."""

import re
from typing import Literal

from rawconv.abi.signature import Signature
from rawconv.objects.formats import cubin
from rawconv.objects.formats.elf import Elf
from rawconv.objects.image import Image

Need = Literal["no", "perhaps", "yes"]

_DYNAMIC_SHARED = re.compile(rb"\.extern\s+\.shared[^;\[]*?([\w$%]+)\s*\[\s*\]")
_GRID_WORKSPACE = b"%envreg2"  # the driver sets it only in a cooperative launch
_FUNCTION = re.compile(rb"\.(?:entry|func)\b")
_FIRST_VERSION_WITHOUT_UNUSED = 5  # before it, an HSACO lists every hidden argument


def dynamic_shared(image: Image, signature: Signature) -> Need:
    if image.format == "hsaco":
        is_listed = any(
            param.kind in ("hidden_dynamic_lds_size", "dynamic_shared_pointer") for param in signature.params
        )
        return "yes" if is_listed else "no"
    data = image.data
    if image.format == "ptx":
        names = set(_DYNAMIC_SHARED.findall(data))
        body = _body(data, signature.name) if names else b""
        if any(re.search(rb"[\s,\[]" + re.escape(name) + rb"[;+\]]", body) for name in names):
            return "yes"
        return "perhaps" if names and b"call" in body else "no"
    # A module that declares some gives every kernel in it a section for shared memory, even an empty one.
    if not any(section.name == f".nv.shared.{signature.name}" for section in Elf(memoryview(data), "cubin").sections):
        return "no"
    return "yes" if len(image.kernels) == 1 and not signature.resources.shared else "perhaps"


def cooperative(image: Image, signature: Signature, *, quickly: bool = False) -> Need:
    """With `quickly`, nothing is read that could not give "yes"."""
    if image.format == "hsaco":
        kinds = {param.kind for param in signature.params}
        # Without optimisation, or with a call that it cannot follow, the compiler lists them all.
        is_pruned = int(image.version or 0) >= _FIRST_VERSION_WITHOUT_UNUSED and "hidden_default_queue" not in kinds
        return "no" if "hidden_multigrid_sync_arg" not in kinds else "yes" if is_pruned else "perhaps"
    if image.format == "cubin":
        return "perhaps" if not quickly and cubin.may_synchronize_grid(image.data, signature.name) else "no"
    if _GRID_WORKSPACE not in (data := image.data):
        return "no"
    body = _body(data, signature.name)
    return "yes" if _GRID_WORKSPACE in body and b"trap;" in body else "perhaps" if b"call" in body else "no"


def _body(ptx: bytes, name: str) -> bytes:
    """From the kernel's header to the next function's."""
    start = re.search(rb"\.entry\s+" + re.escape(name.encode()) + rb"(?![\w$])[^;{]*\{", ptx)
    if start is None:
        return b""
    end = _FUNCTION.search(ptx, start.end())
    return ptx[start.end() : end.start() if end else len(ptx)]
