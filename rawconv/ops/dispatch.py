"""Running an operation on whatever arrays it is given."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rawconv.errors import ArgumentError
from rawconv.numerics.types import type_name
from rawconv.ops import limits, planner
from rawconv.ops.calls import INPUTS, Arrangement, Call
from rawconv.ops.running.frameworks import framework_of, layout_of
from rawconv.ops.strides import Layout, memory_order
from rawconv.problems.calls import refuse_flag
from rawconv.problems.fields import INPUT_TYPES, listed
from rawconv.runtime.array import as_device_array, to_host
from rawconv.runtime.core import discovery
from rawconv.runtime.device import Device
from rawconv.runtime.interop import foreign
from rawconv.runtime.streams import stream_handle

_ARRAYS = (*INPUTS, "out")
_PER_CHANNEL = (_ARRAYS.index("bias"), _ARRAYS.index("scale"))
_CONSTANTS = (type(None), float, int)
_REMEMBERED_CALLS = 4096


class Operation(NamedTuple):
    arrange: Callable[..., Arrangement]
    options: tuple[str, ...]  # the names of its options, in the order in which they are passed
    operands: tuple[str, str] = ("x", "w")  # as its caller knows them


_calls: dict[Hashable, Call] = {}
_load = functools.lru_cache(_REMEMBERED_CALLS)(planner.load)


def run(operation: Operation, options: tuple[Any, ...], arrays: Sequence[Any], device: Any, stream: Any) -> Any:
    """`arrays` is x, w, bias, scale, residual and out, with None for those absent."""
    x, w, bias, scale, residual, out = arrays
    framework = framework_of(x)
    if framework is None:
        return _run_from_host(operation, options, arrays, Device(device), stream)

    # Written out, not looped over: this runs on every call, and must cost less than a framework's own dispatch.
    read = framework.read
    try:
        _x, x_address, x_key = read(x)
        _w, w_address, w_key = read(w)
        _bias, bias_address, bias_key = (None, 0, bias) if isinstance(bias, _CONSTANTS) else read(bias)
        _scale, scale_address, scale_key = (None, 0, scale) if isinstance(scale, _CONSTANTS) else read(scale)
        _residual, residual_address, residual_key = (None, 0, None) if residual is None else read(residual)
        _out, out_address, out_key = (None, None, None) if out is None else read(out)
    except ArgumentError:
        on_host = [slot for slot, array in enumerate(arrays) if _is_host_array(slot, array)]
        if not on_host:
            raise
        return _run_with_host_values(operation, options, arrays, on_host[0], device, stream)

    if bias_key is not None or scale_key is not None:  # before the lookup, in which True equals 1
        refuse_flag("bias", bias)
        refuse_flag("scale", scale)

    key: tuple[Any, ...]
    key = (
        operation.arrange,
        options,
        device,
        x_key,
        w_key,
        bias_key,
        scale_key,
        residual_key,
        out_key,
    )
    try:
        call = _calls.get(key)
    except TypeError:
        call = _calls.get(key := (key[0], _frozen(options), _frozen(device), *key[3:]))
    if call is None:
        call = _remember(key, _prepare(operation, options, arrays, device))

    inputs = [x_address, w_address, bias_address, scale_address, residual_address]
    if stream is None:
        handle = framework.current_stream(x)
        result = call.run(framework, inputs, out_address, handle)
    else:
        handle = stream_handle(stream, call.device)
        with framework.allocating_on(handle, call.device):
            result = call.run(framework, inputs, out_address, handle)
    if framework.must_wait:
        call.device.backend.synchronize_stream(handle)
        result = result if out is not None else framework.adopt(result)
    return result if out is None else out


def _is_host_array(slot: int, array: Any) -> bool:
    if array is None:
        return slot == _ARRAYS.index("w")
    return framework_of(array) is None and not (slot in _PER_CHANNEL and isinstance(array, _CONSTANTS))


def _remember(key: Hashable, call: Call) -> Call:
    if len(_calls) >= _REMEMBERED_CALLS:
        with contextlib.suppress(RuntimeError, KeyError):  # another thread may be here too
            del _calls[next(iter(_calls))]
    _calls[key] = call
    return call


def _frozen(value: Any) -> Hashable:
    if (items := listed(value)) is not None:
        return tuple(map(_frozen, items))
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, Hashable) else repr(value)


def _device_for(x: Any, asked: Any) -> Device:
    """Where x is. A host tensor serves any emulated chip, so there the call or the environment may name one."""
    found = foreign.describe(x)
    assert found is not None
    if asked is None and found.device == "cpu" and found.framework != "rawconv":
        asked = discovery.named_cpu_device()
    if asked is None:
        return Device(as_device_array(x).device)
    if not found.is_on(device := Device(asked)):
        raise ArgumentError(f"the arrays are on {found.device}, but device={device}. Move them, or pass NumPy arrays.")
    return device


def _prepare(operation: Operation, options: tuple[Any, ...], arrays: Sequence[Any], asked: Any) -> Call:
    device = _device_for(arrays[0], asked)
    if (out := foreign.describe(arrays[-1])) is not None and out.framework == "jax":
        raise ArgumentError("out is a JAX array, which must not be written to; use the result instead")
    if out is not None and out.read_only:
        raise ArgumentError("out is marked read-only by its library")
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
    if device.info.emulated and not arrangement.empty:
        limits.check_emulation(arrangement.problem, from_shell=False)

    # A number is spread over the channels once, here.
    inputs = {name: pair for name, pair in arrangement.inputs.items() if _ARRAYS.index(name) not in numbers}
    executable = _load(arrangement.problem, device, _frozen(algorithm))
    call = Call(dataclasses.replace(arrangement, inputs=inputs), executable, layouts.get("out"))
    for slot, value in numbers.items():
        channels = arrangement.inputs[_ARRAYS[slot]][1].shape
        call.constants.append((slot, device.array(np.full(channels, value, np.float32))))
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
    where = _device_for(arrays[0], device)
    if slot not in _PER_CHANNEL:
        what = "in the host's memory" if hasattr(arrays[slot], "__array__") else f"a {type(arrays[slot]).__name__}"
        names = (*operation.operands, *_ARRAYS[2:])
        raise ArgumentError(
            f"{names[0]} is on the device {where}, but {names[slot]} is {what}.\n  Copy it there with dev.array()."
        )
    uploaded = _per_channel_from_host(_ARRAYS[slot], arrays[slot], where)
    return run(operation, options, [*arrays[:slot], uploaded, *arrays[slot + 1 :]], device, stream)


def _uploaded(name: str, array: Any, device: Device) -> Any:
    if not hasattr(array, "__array__"):
        raise ArgumentError(f"{name}: expected an array, got {type(array).__name__}")
    host = to_host(array)
    if type_name(host.dtype) not in INPUT_TYPES:
        raise ArgumentError(f"{name} is {host.dtype}; convert it to float16, bfloat16, float32 or int8")
    order, back = memory_order(host.strides)
    if host.flags.c_contiguous or not host.transpose(order).flags.c_contiguous:
        return device.array(host)
    return device.array(host.transpose(order)).transpose(*back)  # as it lies, so that its strides choose the kernel


def _run_from_host(
    operation: Operation, options: tuple[Any, ...], arrays: Sequence[Any], device: Device, stream: Any
) -> Any:
    x, w, bias, scale, residual, out = arrays
    host_out = out is not None and framework_of(out) is None
    if host_out and not (isinstance(out, np.ndarray) and out.flags.writeable):
        raise ArgumentError("out must be a NumPy array that can be written to, or a device array")
    staged = device.empty(out.shape, out.dtype) if host_out else out
    x_name, w_name = operation.operands
    x, w = _uploaded(x_name, x, device), w if framework_of(w) else _uploaded(w_name, w, device)
    if residual is not None and framework_of(residual) is None:
        residual = _uploaded("residual", residual, device)
    result = run(operation, options, [x, w, bias, scale, residual, staged], device, stream)
    if out is not None and not host_out:
        return out
    order, back = memory_order(result.strides)
    host = result.transpose(*order).numpy().transpose(back)
    if out is None:
        return sys.modules["jax"].numpy.asarray(host) if type(arrays[0]).__module__.startswith("jax") else host
    out[...] = host
    return out
