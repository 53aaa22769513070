"""`explain`: hold a packed buffer, or the caller's declaration of one, against a kernel's real layout."""

import ctypes
from typing import Any

from rawconv.abi.host_structs import from_ctypes, from_dtype
from rawconv.abi.signature import Signature
from rawconv.errors import ArgumentError
from rawconv.objects.explain.buffer import explain_buffer
from rawconv.objects.explain.explanation import Explanation
from rawconv.objects.explain.layout import explain_prototype, explain_struct


def explain(kernel: Any, what: Any, *, prototype: str | None = None) -> Explanation:
    """Say what a kernel would make of `what`, and what looks wrong. The result is true if nothing does.

    `kernel` is a Signature, a Kernel or a Launcher. `what` is a packed buffer (bytes, or an instance of a ctypes or
    NumPy struct), or a layout: a C prototype, a ctypes Structure class or a NumPy dtype. `prototype` supplies the
    types that the object lacks.
    """
    signature = getattr(getattr(kernel, "kernel", kernel), "signature", kernel)
    if not isinstance(signature, Signature):
        raise ArgumentError(
            f"explain takes a Signature, a Kernel or a Launcher, not {type(kernel).__name__}.\n"
            '  From a file: rawconv.read(path).images[0].kernels["name"]'
        )
    if prototype is not None:
        from rawconv.abi.c.prototype import apply

        signature = apply(signature, prototype)

    if isinstance(what, str):
        return explain_prototype(signature, what)
    if isinstance(what, bytes | bytearray | memoryview | ctypes.Structure | ctypes.Array):
        return explain_buffer(signature, bytes(what))
    if isinstance(what, type) and issubclass(what, ctypes.Structure):
        return explain_struct(signature, from_ctypes(what), "structure")
    import numpy as np

    if isinstance(what, np.dtype) and what.names is not None:
        return explain_struct(signature, from_dtype(what), "dtype")
    if isinstance(what, np.ndarray | np.void) and not what.dtype.hasobject:
        return explain_buffer(signature, what.tobytes())
    raise ArgumentError(
        f"explain takes bytes, a C prototype, a ctypes Structure or a NumPy dtype with fields, not {what!r:.80}"
    )
