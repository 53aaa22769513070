"""Weights in another memory format, kept from one call to the next under `switch(model, keep_copies=True)`.

No one sign shows every write. A tensor's version misses those through `.data`, so its storage is also marked
copy-on-write, with nothing left to share it: the mark costs no copy, and goes when anyone asks to write there. Fused
optimisers slip past both, and so do graphs, so nothing is kept where those are at work.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rawconv.ops.running import scratch
from rawconv.runtime.interop import foreign

_is_marked = getattr(torch._C, "_is_cow_tensor", None)
_holders = getattr(torch._C, "_storage_Use_Count", None)
_OWN_HOLDERS = 2  # the tensor, and the storage's Python object


class _Unwritten(NamedTuple):
    """A storage since it was last written."""

    version: int | None  # a tensor made in inference mode has none
    kept: dict[Hashable, Any]


_storages: dict[int, _Unwritten | None] = {}  # by id
_optimisers: weakref.WeakSet[Any] = weakref.WeakSet()


def converted(tensor: Any, convert: Callable[[Any], Any], form: Hashable) -> Any:
    """`convert(tensor)`, or what it gave for this parameter before. `form` says what it is and what it becomes."""
    stream = 0
    if tensor.is_cuda:
        if torch.cuda.is_current_stream_capturing() or scratch.any_foreign_graph():
            return convert(tensor)
        stream = foreign.stream_reader("torch")(tensor.get_device())
    if type(tensor) is not torch.nn.Parameter or (state := _state(tensor)) is None:
        return convert(tensor)
    key = (form, tensor.storage_offset(), stream)
    if (kept := state.kept.get(key)) is None:
        kept = state.kept[key] = convert(tensor)
    return kept


def _state(tensor: Any) -> _Unwritten | None:
    """None if a write could go unseen."""
    if _is_marked is None or _holders is None:
        return None
    storage = tensor.untyped_storage()
    known = _storages.get(id(storage))
    if _holders(storage._cdata) > _OWN_HOLDERS:  # a list of `.data`, or another library, may write without asking
        if known is not None:
            _storages[id(storage)] = None
        return None
    if known is not None and _is_marked(tensor) and (known.version is None or known.version == tensor._version):
        return known
    _watch_optimisers()
    if (not tensor.is_cuda and storage.is_shared()) or _is_trained(tensor):
        return None
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # memory that PyTorch did not allocate
        return None
    if id(storage) not in _storages:
        weakref.finalize(storage, _storages.pop, id(storage), None)
    known = _storages[id(storage)] = _Unwritten(None if tensor.is_inference() else tensor._version, {})
    return known


def _is_trained(tensor: Any) -> bool:
    """Training code also swaps averaged weights in and out, at times with `_foreach` ops on `.data`."""
    return any(tensor in optimiser.state for optimiser in _optimisers if hasattr(optimiser, "state"))


def _after_step(optimiser: Any, *_: Any) -> None:
    if torch.compiler.is_compiling():  # compiled code asks before it writes
        return
    _optimisers.add(optimiser)
    forget()


def forget() -> None:
    for key in [key for key, known in list(_storages.items()) if known is not None]:
        _storages[key] = None


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_post_hook(_after_step)
