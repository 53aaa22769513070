"""Running an operation on whatever arrays it is given."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rawconv.errors import ArgumentError
from rawconv.ops import planner
from rawconv.ops.calls import INPUTS, Arrangement, Call
from rawconv.ops.frameworks import framework_of, layout_of
from rawconv.ops.strides import Layout, memory_order
from rawconv.problems.fields import INPUT_TYPES, listed, type_name
from rawconv.runtime import foreign
from rawconv.runtime.device import Device
from rawconv.runtime.streams import stream_handle

_ARRAYS = (*INPUTS, "out")
_PER_CHANNEL = (_ARRAYS.index("bias"), _ARRAYS.index("scale"))
_REMEMBERED_CALLS = 4096


class Operation(NamedTuple):
    arrange: Callable[..., Arrangement]
    options: tuple[str, ...]  # the names of its options, in the order in which they are passed


_calls: dict[Hashable, Call] = {}
_load = functools.lru_cache(_REMEMBERED_CALLS)(planner.load)


def run(operation: Operation, options: tuple[Any, ...], arrays: Sequence[Any], device: Any, stream: Any) -> Any:
    """`arrays` is x, w, bias, scale and out, with None for those absent."""
    framework = framework_of(arrays[0])
    if framework is None:
        return _run_from_host(operation, options, arrays, Device(device), stream)

    held, addresses, keys = [], [], []
    key: Hashable
    for slot, array in enumerate(arrays):
        if array is None or (slot in _PER_CHANNEL and isinstance(array, float | int)):
            keeper, address, key = None, 0, array
        elif slot and framework_of(array) is None:
            return _run_with_host_values(operation, options, arrays, slot, device, stream)
        else:
            keeper, address, key = framework.read(array)
        held.append(keeper)
        addresses.append(address)
        keys.append(key)

    try:
        call = _calls.get(whole_key := (operation.arrange, options, device, *keys))
    except TypeError:
        call = _calls.get(whole_key := (operation.arrange, _frozen(options), device, *keys))
    if call is None:
        call = _prepare(operation, options, arrays, device)
        if len(_calls) >= _REMEMBERED_CALLS:
            with contextlib.suppress(RuntimeError, KeyError):  # another thread may be here too
                del _calls[next(iter(_calls))]
        _calls[whole_key] = call

    out = arrays[-1]
    target = None if out is None else addresses[-1]
    if stream is None:
        handle = framework.current_stream(arrays[0])
        result = call.run(framework, addresses, target, handle)
    else:
        handle = stream_handle(stream, call.device)
        with framework.allocating_on(handle, call.device):
            result = call.run(framework, addresses, target, handle)
    return framework.deliver(result, call.device, handle) if out is None else out


def _frozen(value: Any) -> Hashable:
    if (items := listed(value)) is not None:
        return tuple(map(_frozen, items))
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, Hashable) else repr(value)


def _prepare(operation: Operation, options: tuple[Any, ...], arrays: Sequence[Any], asked: Any) -> Call:
    device = foreign.as_device_array(arrays[0]).device
    if asked is not None and Device(asked) is not device:
        raise ArgumentError(f"the arrays are on {device}, but device={Device(asked)}. Move them, or pass NumPy arrays.")
    if arrays[1] is None:
        raise ArgumentError("w: expected an array, got NoneType")
    if (out := foreign.describe(arrays[-1])) is not None and out.framework == "jax":
        raise ArgumentError("out is a JAX array, which must not be written to; use the result instead")
    numbers = {slot: value for slot, value in enumerate(arrays) if isinstance(value, float | int)}
    layouts = {
        name: layout_of(name, array, device)
        for slot, (name, array) in enumerate(zip(_ARRAYS, arrays, strict=True))
        if array is not None and slot not in numbers
    }
    layouts |= {_ARRAYS[slot]: Layout((), (), "fp32") for slot in numbers}
    named = dict(zip(operation.options, options, strict=True))
    algorithm = named.pop("algorithm", None)
    arrangement = operation.arrange(layouts, **named)

    # A number is spread over the channels once, here.
    inputs = {name: pair for name, pair in arrangement.inputs.items() if _ARRAYS.index(name) not in numbers}
    executable = _load(arrangement.problem, device, _frozen(algorithm))
    call = Call(
        Arrangement(arrangement.problem, inputs, arrangement.y, arrangement.empty), executable, layouts.get("out")
    )
    for slot, value in numbers.items():
        call.constants[slot] = device.array(np.full(arrangement.inputs[_ARRAYS[slot]][1].shape, value, np.float32))
    return call


def _per_channel_from_host(name: str, values: Any, device: Device) -> Any:
    try:
        host = np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} must be numbers: {error}") from None
    return host.item() if host.ndim == 0 else device.array(host)


def _run_with_host_values(
    operation: Operation, options: tuple[Any, ...], arrays: Sequence[Any], slot: int, device: Any, stream: Any
) -> Any:
    where = foreign.as_device_array(arrays[0]).device
    if slot not in _PER_CHANNEL:
        raise ArgumentError(f"x is on {where}, but {_ARRAYS[slot]} is in the host's memory. Put both in one place.")
    uploaded = _per_channel_from_host(_ARRAYS[slot], arrays[slot], where)
    return run(operation, options, [*arrays[:slot], uploaded, *arrays[slot + 1 :]], device, stream)


def _uploaded(name: str, array: Any, device: Device) -> Any:
    if not hasattr(array, "__array__"):
        raise ArgumentError(f"{name}: expected an array, got {type(array).__name__}")
    host = foreign.to_host(array)
    if type_name(host.dtype) not in INPUT_TYPES:
        raise ArgumentError(f"{name} is {host.dtype}; convert it to float16, bfloat16, float32 or int8")
    order, back = memory_order(host.strides)
    if host.flags.c_contiguous or not host.transpose(order).flags.c_contiguous:
        return device.array(host)
    return device.array(host.transpose(order)).transpose(*back)  # as it lies, so that its strides choose the kernel


def _run_from_host(
    operation: Operation, options: tuple[Any, ...], arrays: Sequence[Any], device: Device, stream: Any
) -> Any:
    x, w, bias, scale, out = arrays
    host_out = out is not None and framework_of(out) is None
    if host_out and not (isinstance(out, np.ndarray) and out.flags.writeable):
        raise ArgumentError("out must be a NumPy array that can be written to, or a device array")
    staged = device.empty(out.shape, out.dtype) if host_out else out
    on_device = [_uploaded("x", x, device), w if framework_of(w) else _uploaded("w", w, device), bias, scale, staged]
    result = run(operation, options, on_device, device, stream)
    if out is not None and not host_out:
        return out
    order, back = memory_order(result.strides)
    host = result.transpose(*order).numpy().transpose(back)
    if out is None:
        return sys.modules["jax"].numpy.asarray(host) if type(arrays[0]).__module__.startswith("jax") else host
    out[...] = host
    return out
