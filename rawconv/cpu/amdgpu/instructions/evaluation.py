"""An entry of the vector unit's tables, under the wave's mode and the instruction's clamp and output modifier."""

import re
from collections.abc import Sequence

import numpy as np

from rawconv.cpu.amdgpu import mode as modes
from rawconv.cpu.amdgpu.decoding.instruction import Operand, Unsupported
from rawconv.cpu.amdgpu.instructions.arithmetic import floats
from rawconv.cpu.amdgpu.instructions.arithmetic.table import Function, Operation, applied
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.operands import DTYPES, mask_reader, reader
from rawconv.cpu.amdgpu.waves import Reader
from rawconv.cpu.machine.values import DType, Value

_ALWAYS_FLUSHES = re.compile(r"v_(s_)?(rcp|rcp_iflag|rsq|sqrt|exp|log)_f32|v_(mad|mac|madak|madmk|mad_legacy)_f(16|32)")
_OUTPUT_FACTORS = (1, 2, 4, 0.5)
_SATURATES = re.compile(r"v_(pk_)?(add|sub|subrev|mad|mul|dot\d|m?sad)_")
_LARGEST_HALF = float(np.finfo(np.float16).max)


def _float_mode(context: Context, dtype: DType) -> modes.FloatMode:
    mode = modes.float_mode(context.mode, dtype.itemsize)
    return mode._replace(flush_inputs=True, flush_outputs=True) if _ALWAYS_FLUSHES.fullmatch(context.name) else mode


def _after(function: Function, change: Function) -> Function:
    return lambda *values: change(function(*values))


def _with_flushed_inputs(context: Context, operation: Operation, function: Function) -> Function:
    dtypes = {DTYPES[name] for name in operation.sources if name != "mask"}
    flushed = {dtype for dtype in dtypes if dtype.kind == "f" and _float_mode(context, dtype).flush_inputs}
    if not flushed or "class" in context.name:
        return function
    return lambda *values: function(*(floats.flushed(each) if each.dtype in flushed else each for each in values))


def _without_overflow(function: Function) -> Function:
    def limited(*values: Value) -> Value:
        result = function(*(each.astype(np.float32) if each.dtype == np.float16 else each for each in values))
        return np.where(np.isfinite(result), np.clip(result, -_LARGEST_HALF, _LARGEST_HALF), result)

    return limited


def _float_result(context: Context, function: Function, dtype: DType) -> Function:
    mode, factor = _float_mode(context, dtype), _OUTPUT_FACTORS[context.take("omod")]
    is_gfx12 = context.chip.generation >= 12
    function = floats.with_rounding(function, dtype, mode.rounding)
    if dtype.itemsize == 2 and context.mode & modes.FP16_OVERFLOW:
        function = _without_overflow(function)
    scales = factor != 1 and (is_gfx12 or (mode.flush_outputs and not context.mode & modes.IEEE))
    if scales:
        function = _after(function, lambda result: result.astype(dtype) * factor + 0)
    if scales or mode.flush_outputs:
        function = _after(function, lambda result: floats.flushed(result.astype(dtype, copy=False)))
    if context.take("clamp"):
        above_zero = np.fmax if is_gfx12 or context.mode & modes.DX10_CLAMP else np.maximum
        function = _after(function, lambda result: np.minimum(above_zero(result, 0), 1) + 0)
    return function


def _integer_result(context: Context, operation: Operation, dtype: DType) -> Function:
    context.take("omod")
    if not context.take("clamp") or context.name.startswith("v_cvt_"):
        return operation.function
    if not _SATURATES.match(context.name) or dtype.itemsize == 8:
        raise Unsupported("clamp")
    limits, function = np.iinfo(dtype), operation.function
    if context.name.endswith("24"):
        bound = 1 << 23 if dtype.kind == "i" else 0

        def function(a: Value, b: Value, c: Value = 0) -> Value:
            return ((a + bound) % (1 << 24) - bound) * ((b + bound) % (1 << 24) - bound) + c

    return lambda *values: np.clip(function(*(each.astype(np.int64) for each in values)), limits.min, limits.max)


def function_of(context: Context, operation: Operation) -> Function:
    """For an operation whose result is a number."""
    dtype = DTYPES[operation.result]
    if dtype.kind == "f":
        function = _float_result(context, operation.function, dtype)
    else:
        function = _integer_result(context, operation, dtype)
    return _with_flushed_inputs(context, operation, function)


def _readers(operation: Operation, sources: Sequence[Operand]) -> list[Reader]:
    typed = zip(sources, operation.source_types(len(sources)), strict=True)
    return [mask_reader(source) if type_name == "mask" else reader(source, type_name) for source, type_name in typed]


def result_of(context: Context, operation: Operation, sources: Sequence[Operand]) -> Reader:
    return applied(function_of(context, operation), _readers(operation, sources))


def outcome_of(context: Context, operation: Operation, sources: Sequence[Operand]) -> Reader:
    """For an operation that gives a truth value, or a number and one."""
    return applied(_with_flushed_inputs(context, operation, operation.function), _readers(operation, sources))
