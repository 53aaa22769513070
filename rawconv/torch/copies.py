"""What is computed from parameters alone, such as weights in another format, kept from one call to the next.

A tensor's version misses what is written through `.data` and by fused optimisers. So a parameter's storage is marked
copy-on-write, with nothing left to share it: the mark then costs no copy, and goes when anyone asks to write there.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from rawconv.ops.running import scratch
from rawconv.runtime.interop import foreign

_is_marked = getattr(torch._C, "_is_cow_tensor", None)
_holders = getattr(torch._C, "_storage_Use_Count", None)
_OWN_HOLDERS = 2  # the tensor, and the storage's Python object

# By a storage's id: a token that is replaced whenever it may have been written, and what is kept with it.
_Kept = dict[Hashable, tuple[list[object], Any]]
_unwritten: dict[int, tuple[object, _Kept]] = {}


def converted(tensor: Any, convert: Callable[[Any], Any], form: Hashable) -> Any:
    """`convert(tensor)`, kept if it is a parameter. `form` says what it is and what it becomes."""
    return derived((tensor,), convert, form) if type(tensor) is torch.nn.Parameter else convert(tensor)


def derived(tensors: Sequence[Any], compute: Callable[..., Any], form: Hashable) -> Any:
    """`compute(*tensors)`, or what it gave last time if nothing has written to them since."""
    first, stream = tensors[0], 0
    if first.is_cuda:
        # A graph must compute as it replays. It may also hold an optimiser's step, which no mark would see.
        if torch.cuda.is_current_stream_capturing() or scratch.any_foreign_graph():
            return compute(*tensors)
        stream = foreign.stream_reader("torch")(first.get_device())
    stamps, home = [], None
    for tensor in tensors:
        if (state := _state(tensor)) is None:
            return compute(*tensors)
        stamps.append(state[0])
        home = state[1] if home is None else home
    assert home is not None
    key = (form, first.storage_offset(), stream)
    if (kept := home.get(key)) is None or kept[0] != stamps:
        kept = home[key] = (stamps, compute(*tensors))
    return kept[1]


def _state(tensor: Any) -> tuple[object, _Kept] | None:
    """None if a write could go unseen."""
    if _is_marked is None or _holders is None:
        return None
    storage = tensor.untyped_storage()
    known = _unwritten.get(id(storage))
    if known is not None and _is_marked(tensor):
        return known
    if _holders(storage._cdata) > _OWN_HOLDERS or (not tensor.is_cuda and storage.is_shared()):
        return None  # another library or process may hold the address, and write without asking
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # memory that PyTorch did not allocate
        return None
    if known is None:
        weakref.finalize(storage, _unwritten.pop, id(storage), None)
    known = _unwritten[id(storage)] = (object(), {})
    return known
