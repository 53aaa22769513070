"""Parameters in the type and memory format that the kernels read, kept from one call to the next.

A tensor's version misses what is written through `.data` and by fused optimisers. So a parameter's storage is marked
copy-on-write, with nothing left to share it: the mark then costs no copy, and goes when anyone asks to write there.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from rawconv.runtime.interop import foreign

_is_marked = getattr(torch._C, "_is_cow_tensor", None)
_holders = getattr(torch._C, "_storage_Use_Count", None)
_OWN_HOLDERS = 2  # the parameter, and the storage's Python object

_copies: dict[int, dict[Hashable, Any]] = {}  # by the id of the storage


def converted(tensor: Any, convert: Callable[[Any], Any], form: Hashable) -> Any:
    """`convert(tensor)`, or what it gave last time if nothing has written since. `form` says what it converts to."""
    if type(tensor) is not torch.nn.Parameter or _is_marked is None or _holders is None:
        return convert(tensor)
    # A graph must convert as it replays, and may hold an optimiser's step, which no mark would see.
    if tensor.grad is not None or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return convert(tensor)
    storage = tensor.untyped_storage()
    stream = foreign.stream_reader("torch")(tensor.get_device()) if tensor.is_cuda else 0
    key = (form, tensor.storage_offset(), stream)
    kept = _copies.get(id(storage))
    if kept is not None and not _is_marked(tensor):
        kept.clear()
    if kept and (copy := kept.get(key)) is not None:
        return copy
    copy = convert(tensor)
    if _mark(tensor, storage):
        if kept is None:
            kept = _copies[id(storage)] = {}
            weakref.finalize(storage, _copies.pop, id(storage), None)
        kept[key] = copy
    return copy


def _mark(tensor: Any, storage: Any) -> bool:
    if _holders is None or _holders(storage._cdata) > _OWN_HOLDERS or (not tensor.is_cuda and storage.is_shared()):
        return False  # another library or process may hold the address, and write without asking
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # memory that PyTorch did not allocate
        return False
    return True
