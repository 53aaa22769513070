"""Our kernels as functions from dense tensors to a new one, with nothing left to decide at the call."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from rawconv.errors import ArgumentError, ProblemError
from rawconv.numerics.types import TYPES
from rawconv.ops import defaults, limits
from rawconv.ops.executable import Executable
from rawconv.ops.running.frameworks import Torch
from rawconv.ops.running.runner import Runner
from rawconv.problems import calls
from rawconv.problems.conv import MAX_DIMENSIONS, ConvProblem
from rawconv.runtime.array import as_device_array
from rawconv.runtime.core.discovery import named_cpu_device
from rawconv.runtime.device import Device
from rawconv.runtime.interop import foreign
from rawconv.torch import stock
from rawconv.torch.options import Options, Sizes, dense_strides

# (first factor, second factor, bias=None, scale=None, residual=None, out=None) -> the output
Launch = Callable[..., Any]

REMEMBERED = 4096
_UNASKED_EMULATION = 1.0  # seconds; past this, a layer on the CPU is PyTorch's unless RAWCONV_DEVICE names the CPU

_framework = Torch()


class Call(NamedTuple):
    """A convolution of dense tensors."""

    x_shape: Sizes
    w_shape: Sizes
    options: Options
    dtype: Any
    place: Any  # a torch.device
    bias: bool = False
    scaled: bool = False
    residual: bool = False
    per_channel_type: Any = torch.float32


def per_channel_type(bias: Any, scale: Any = None) -> Any:
    """The kernels read a bias and a scale of one 16-bit type as they are, and any others as fp32."""
    types = {values.dtype for values in (bias, scale) if values is not None}
    return types.pop() if types in ({torch.float16}, {torch.bfloat16}) else torch.float32


def remember(known: dict[Hashable, Launch], key: Hashable, launch: Launch) -> Launch:
    if len(known) >= REMEMBERED:
        with contextlib.suppress(RuntimeError, KeyError):  # another thread may be here too
            del known[next(iter(known))]
    known[key] = launch
    return launch


@functools.lru_cache(REMEMBERED)
def convolution(call: Call) -> Launch:
    """Takes x and w. Raises if no kernel of ours runs it."""
    options = call.options
    epilogue = {"bias": call.bias, "scaled": call.scaled, "residual": call.residual, "activation": options.activation}
    problem = _problem(call, "data" if options.transposed else "forward", bias_dtype=call.per_channel_type, **epilogue)
    return _launch(problem, call, options.output_shape(call.x_shape, call.w_shape))


@functools.lru_cache(REMEMBERED)
def convolution_or_stock(call: Call) -> Launch:
    try:
        check_worth_emulating(call)
        return convolution(call)
    except stock.REFUSALS as error:
        stock.note_refusal(call[:2], error)

    def launch(x: Any, w: Any, bias: Any = None, scale: Any = None, residual: Any = None, out: Any = None) -> Any:
        with torch.autocast(call.place.type, enabled=False):
            y = stock.convolution(x, w, bias, scale, residual, call.options)
        return stock.in_format(y, call.options) if out is None else out.copy_(y)

    return launch


@functools.lru_cache(REMEMBERED)
def weight_gradient(call: Call, out_dtype: Any) -> Launch:
    """Takes x and the output's gradient and, if the call has a bias, a vector to write its gradient to."""
    try:
        check_worth_emulating(call)
        problem = _problem(call, "weights", out_dtype=out_dtype, bias=call.bias, bias_dtype=call.per_channel_type)
        launch = _launch(problem, call, call.w_shape)
    except stock.REFUSALS as error:
        stock.note_refusal(call[:2], error)
        return functools.partial(_stock_weight_gradient, call, out_dtype)
    return (lambda x, gradient, out=None: launch(gradient, x, out=out)) if call.options.transposed else launch


def _stock_weight_gradient(call: Call, dtype: Any, x: Any, gradient: Any, bias: Any = None, out: Any = None) -> Any:
    if bias is not None:
        bias.copy_(stock.bias_gradient(gradient, bias.dtype))
    found = stock.weight_gradient(x, gradient, call.w_shape, call.options, dtype)
    return stock.in_format(found, call.options) if out is None else out.copy_(found)


def check_worth_emulating(call: Call) -> None:
    if call.place.type == "cpu" and not named_cpu_device():
        seconds = limits.emulation_seconds(_problem(call, "data" if call.options.transposed else "forward"))
        if seconds > _UNASKED_EMULATION:
            raise ProblemError(f"emulating a GPU would take about {seconds:.0f} s")


def _device(place: Any) -> Device:
    if place.type == "cpu":
        return Device(named_cpu_device() or "cpu")
    if place.type != "cuda":
        raise ArgumentError(f"the tensors are on {place}, which is neither a GPU of ours nor the CPU")
    return Device(f"{'hip' if torch.version.hip else 'cuda'}:{place.index}")


def _problem(call: Call, direction: str, **more: Any) -> ConvProblem:
    """A transposed layer is the data gradient of the layer that goes the other way. An empty batch counts as one."""
    x_shape, w_shape, options = call[:3]
    if len(x_shape) != len(w_shape) or not 1 <= len(x_shape) - 2 <= MAX_DIMENSIONS:
        raise ProblemError(f"x has shape {x_shape} and w {w_shape}, but both need 3, 4 or 5 axes, the batch included")
    takes = w_shape[0] if options.transposed else w_shape[1] * options.groups
    if x_shape[1] != takes:
        raise ProblemError(f"x has {x_shape[1]} channels, but w of shape {w_shape} takes {takes} in all its groups")
    pad_right = options.pad_right
    if options.transposed:
        x_shape = options.output_shape(x_shape, w_shape)
        pad_right = tuple(map(_usual_padding, options.pad_left, pad_right, options.stride))
    return ConvProblem(
        max(x_shape[0], 1),
        x_shape[1],
        w_shape[0],
        tuple(x_shape[2:]),
        tuple(w_shape[2:]),
        options.stride,
        options.dilation,
        options.pad_left,
        pad_right,
        options.groups,
        calls.common_type(call.dtype, call.dtype),
        "nhwc" if options.channels_last else "nchw",
        precision=options.precision,
        direction=direction,
        **more,
    )


def _usual_padding(left: int, right: int, stride: int) -> int:
    """Padding on the right that no window reaches changes nothing, and kernels are best at equal sides."""
    return next((pad for pad in (left, 0) if 0 <= pad - right < stride), right)


def _launch(problem: ConvProblem, call: Call, shape: Sizes) -> Launch:
    device, place = _device(call.place), call.place
    strides = dense_strides(shape, call.options.channels_last)
    dtype = getattr(torch, TYPES[problem.out_dtype].numpy)
    if not call.x_shape[0]:
        return functools.partial(_zeros, shape, strides, dtype, place)
    if device.info.emulated:
        limits.check_emulation(problem, from_shell=False)
    executable = Executable(problem, device, defaults.in_turn(problem, device.info, many_sizes=True), None)
    run, framework, index = Runner(executable).run, _framework, device.info.index
    empty, address, stream_of = _tensor_functions(device)
    direction = problem.direction

    def launch(a: Any, b: Any, bias: Any = None, scale: Any = None, residual: Any = None, out: Any = None) -> Any:
        if out is None:
            out = empty(shape, strides, dtype)
        if direction == "forward":
            addresses: tuple[int, ...] = (address(a), address(b), address(out))
        elif direction == "data":
            addresses = (address(out), address(b), address(a))
        else:
            addresses = (address(a), address(out), address(b))
        if bias is not None:
            addresses += (address(bias),)
        if scale is not None:
            addresses += (address(scale),)
        if residual is not None:
            addresses += (address(residual),)
        run(addresses, stream_of(index), framework)
        return out

    return launch


def _zeros(shape: Sizes, strides: Sizes, dtype: Any, place: Any, *tensors: Any, out: Any = None) -> Any:
    return (torch.empty_strided(shape, strides, dtype=dtype, device=place) if out is None else out).zero_()


def allocator(place: Any) -> Callable[[Sizes, Sizes, Any], Any]:
    """The quickest way from a shape, strides and a type to a new tensor there."""
    return _tensor_functions(_device(place))[0]


@functools.cache
def _tensor_functions(device: Device) -> tuple[Callable[..., Any], Callable[[Any], int], Callable[[int], int]]:
    """The quickest ways to make a tensor there, to read one's address, and to find the current stream."""
    if device.info.emulated:
        return (
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
            lambda tensor: as_device_array(tensor, device).address,
            lambda index: 0,
        )
    return _framework.allocator(device), torch.Tensor.data_ptr, foreign.stream_reader("torch")
