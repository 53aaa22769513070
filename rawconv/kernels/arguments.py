"""The host side of ptx/src/common: values for the structs that kernels take."""

from typing import Any

from rawconv.errors import ProblemError
from rawconv.kernels.family import Buffers
from rawconv.problems.base import Problem
from rawconv.runtime.pointers import ptr

ELEMENT_TYPES = {"fp16": 0, "bf16": 1, "fp32": 2, "int8": 3, "int32": 4}
ACTIVATIONS = {None: 0, "relu": 1, "silu": 2, "gelu": 3}
INDEX_LIMIT = 2**31  # what a Divisor can divide is below this
WORKSPACE_ALIGNMENT = 256  # of each part of a workspace


def ceil_div(number: int, by: int) -> int:
    return -(-number // by)


def round_up(number: int, to: int) -> int:
    return -(-number // to) * to


def divisor(value: int) -> dict[str, int]:
    """A `Divisor`: n // value == (mulhi(n, multiplier) + n) >> shift for every n under 2^31."""
    if not 1 <= value <= INDEX_LIMIT:
        raise ProblemError(f"an extent of {value} is outside the kernels' range, 1 to 2^31")
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": (((1 << shift) - value) << 32) // value + 1, "shift": shift}


def pointer(address: int) -> Any:
    """A pointer argument or field; null for address 0."""
    return ptr(address) if address else None


def plain_epilogue(out_dtype: str) -> dict[str, Any]:
    """An `Epilogue` that only rounds."""
    return {
        "bias": None,
        "scale": None,
        "residual": None,
        "bias_type": ELEMENT_TYPES["fp32"],
        "scale_type": ELEMENT_TYPES["fp32"],
        "activation": 0,
        "out_type": ELEMENT_TYPES[out_dtype],
        "ties_away": 0,
        "plain": 1,
    }


def epilogue(problem: Problem, buffers: Buffers) -> dict[str, Any]:
    """A problem's `Epilogue`."""
    wanted = problem.epilogue
    types = {operand.name: operand.dtype for operand in problem.operands}
    return plain_epilogue(wanted.out_dtype) | {
        "bias": pointer(buffers.bias if wanted.bias else 0),
        "scale": pointer(buffers.scale),
        "residual": pointer(buffers.residual),
        "bias_type": ELEMENT_TYPES[types.get("bias", "fp32")],
        "scale_type": ELEMENT_TYPES[types.get("scale", "fp32")],
        "activation": ACTIVATIONS[wanted.activation],
        "ties_away": int(wanted.rounding == "away"),
        "plain": int(wanted.plain),
    }
