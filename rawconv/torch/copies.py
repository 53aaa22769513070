"""What is computed from parameters alone, such as weights in another format, kept from one call to the next.

No one sign shows every write. A tensor's version misses those through `.data`, so its storage is also marked
copy-on-write, with nothing left to share it: the mark costs no copy, and goes when anyone asks to write there. Fused
optimisers slip past both, and so do graphs, so nothing is kept where those are at work.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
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

    token: object
    version: int | None  # a tensor made in inference mode has none
    kept: dict[Hashable, tuple[list[object], Any]]  # each with the tokens of all that it was computed from


_storages: dict[int, _Unwritten | None] = {}  # by id
_optimisers: weakref.WeakSet[Any] = weakref.WeakSet()


def converted(tensor: Any, convert: Callable[[Any], Any], form: Hashable) -> Any:
    """`convert(tensor)`, kept if it is a parameter. `form` says what it is and what it becomes."""
    return derived((tensor,), convert, form) if type(tensor) is torch.nn.Parameter else convert(tensor)


def derived(tensors: Sequence[Any], compute: Callable[..., Any], form: Hashable) -> Any:
    """`compute(*tensors)`, or what it gave last time if nothing has written to them since."""
    first, stream = tensors[0], 0
    if first.is_cuda:
        if torch.cuda.is_current_stream_capturing() or scratch.any_foreign_graph():
            return compute(*tensors)
        stream = foreign.stream_reader("torch")(first.get_device())
    states = [state for tensor in tensors if (state := _state(tensor)) is not None]
    if len(states) < len(tensors):
        return compute(*tensors)
    key, tokens = (form, first.storage_offset(), stream), [state.token for state in states]
    if (kept := states[0].kept.get(key)) is None or kept[0] != tokens:
        kept = states[0].kept[key] = (tokens, compute(*tensors))
    return kept[1]


def _state(tensor: Any) -> _Unwritten | None:
    """None if a write could go unseen."""
    if _is_marked is None or _holders is None:
        return None
    storage = tensor.untyped_storage()
    known = _storages.get(id(storage))
    if known is not None and _is_marked(tensor) and (known.version is None or known.version == tensor._version):
        return known
    if _holders(storage._cdata) > _OWN_HOLDERS or (not tensor.is_cuda and storage.is_shared()):
        return None  # another library or process may hold the address, and write without asking
    if _is_trained(tensor):
        return None
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # memory that PyTorch did not allocate
        return None
    if id(storage) not in _storages:
        weakref.finalize(storage, _storages.pop, id(storage), None)
    known = _storages[id(storage)] = _Unwritten(object(), None if tensor.is_inference() else tensor._version, {})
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


register_optimizer_step_post_hook(_after_step)
