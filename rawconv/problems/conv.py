"""A forward convolution in one, two or three dimensions."""

import dataclasses
import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

from rawconv.errors import ProblemError
from rawconv.problems import fields
from rawconv.problems.base import Problem
from rawconv.problems.fields import quote
from rawconv.problems.operands import Epilogue

LAYOUTS = ("nchw", "nhwc")
ACTIVATIONS = ("relu", "silu", "gelu")
ROUNDINGS = ("even", "away")
VECTORS = (1, 4, 16, 32)
MAX_DIMENSIONS = 3

_LAYOUT_NAMES = {"ncw": "nchw", "ncdhw": "nchw", "nwc": "nhwc", "ndhwc": "nhwc"}
_UNSET: Any = None


def layout_name(layout: Any) -> str:
    """Either "nchw" or "nhwc", which serve every number of dimensions."""
    if isinstance(layout, str):
        layout = _LAYOUT_NAMES.get(layout.strip().lower(), layout)
    return fields.choice("layout", layout, LAYOUTS)


@dataclass(frozen=True)
class ConvProblem(Problem):
    """y = round(output_op(activation(sum(input_op(x) * weight_op(w)) * scale[k] + bias[k]))).

    `c` and `k` are totals over the groups, and lists run D, H, W. A single number serves every dimension, and
    `pad_right` defaults to `pad_left`.
    """

    op: ClassVar[str] = "conv"

    n: int
    c: int
    k: int
    size: tuple[int, ...]
    filter: tuple[int, ...]
    stride: tuple[int, ...] = _UNSET
    dilation: tuple[int, ...] = _UNSET
    pad_left: tuple[int, ...] = _UNSET
    pad_right: tuple[int, ...] = _UNSET
    groups: int = 1
    dtype: str = "fp16"
    layout: str = "nchw"
    _: KW_ONLY
    precision: str | None = None
    out_dtype: str = _UNSET
    bias: bool = False
    activation: str | None = None
    scaled: bool = False
    rounding: str = "even"  # of ties, for integer outputs
    vector: int = 1  # channels kept together in a last axis of x, w and y
    filter_layout: str | None = None  # "crsk" for C/groups,*filter,K
    input_op: str | None = None
    weight_op: str | None = None
    output_op: str | None = None

    def __post_init__(self) -> None:
        self._normalise_shape()
        self._normalise_options()
        self._check_channels()
        self._check_windows()

    def _normalise_shape(self) -> None:
        dims = len(fields.listed(self.size) or [self.size])
        if dims > MAX_DIMENSIONS:
            raise ProblemError(f"size has {dims} values, but a convolution has 1, 2 or 3 spatial dimensions")
        pad_left = 0 if self.pad_left is None else self.pad_left
        self._set(
            n=fields.integer("n", self.n),
            c=fields.integer("c", self.c),
            k=fields.integer("k", self.k),
            groups=fields.integer("groups", self.groups),
            size=fields.integers("size", self.size, dims),
            filter=fields.integers("filter", self.filter, dims),
            stride=fields.integers("stride", 1 if self.stride is None else self.stride, dims),
            dilation=fields.integers("dilation", 1 if self.dilation is None else self.dilation, dims),
            pad_left=fields.integers("pad_left", pad_left, dims, 0),
            pad_right=fields.integers("pad_right", pad_left if self.pad_right is None else self.pad_right, dims, 0),
        )

    def _normalise_options(self) -> None:
        self._set(
            **fields.resolve_types(self.dtype, self.precision, self.out_dtype),
            layout=layout_name(self.layout),
            bias=fields.flag("bias", self.bias),
            scaled=fields.flag("scaled", self.scaled),
            rounding=fields.choice("rounding", "even" if self.rounding is None else self.rounding, ROUNDINGS),
            vector=fields.integer("vector", self.vector),
        )
        if self.activation is not None:
            activation = fields.choice("activation", self.activation, (*ACTIVATIONS, "none"))
            self._set(activation=None if activation == "none" else activation)
        if self.filter_layout is not None:
            self._set(filter_layout=fields.choice("filter_layout", self.filter_layout, ("crsk",)))
        for name in ("input_op", "weight_op", "output_op"):
            text = getattr(self, name)
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise ProblemError(f"{name} must be a C expression in v, such as 'v * v'; got {quote(text)}")

    def _check_channels(self) -> None:
        for name, channels in (("c", self.c), ("k", self.k)):
            if channels % self.groups:
                raise ProblemError(f"{name} = {channels} is not a multiple of groups = {self.groups}")
        if self.vector == 1:
            return
        if self.vector not in VECTORS:
            raise ProblemError(f"vector must be 1, 4, 16 or 32, got {self.vector}")
        if (self.dtype, self.layout) != ("int8", "nchw"):
            raise ProblemError(f"vectorised channels are for int8 in nchw, not for {self.dtype} in {self.layout}")
        for name, channels in (("c / groups", self.c // self.groups), ("k", self.k)):
            if channels % self.vector:
                raise ProblemError(f"{name} = {channels} is not a multiple of vector = {self.vector}")

    def _check_windows(self) -> None:
        for axis, name in enumerate("DHW"[-self.dims :]):
            padded = self.pad_left[axis] + self.size[axis] + self.pad_right[axis]
            window = (self.filter[axis] - 1) * self.dilation[axis] + 1
            if window > padded:
                raise ProblemError(
                    f"the output is empty along {name}: the filter spans {window} ({self.filter[axis]} taps, dilation "
                    f"{self.dilation[axis]}), but the padded input is only {padded}"
                )
            fields.integer(f"the padded input along {name}", padded)

    @property
    def dims(self) -> int:
        return len(self.size)

    @cached_property
    def out_size(self) -> tuple[int, ...]:
        axes = zip(self.size, self.filter, self.stride, self.dilation, self.pad_left, self.pad_right, strict=True)
        return tuple(
            (left + size + right - (taps - 1) * dilation - 1) // stride + 1
            for size, taps, stride, dilation, left, right in axes
        )

    def _shape(self, outer: int, channels: int, extents: tuple[int, ...]) -> tuple[int, ...]:
        if self.vector > 1:
            return (outer, channels // self.vector, *extents, self.vector)
        return (outer, channels, *extents) if self.layout == "nchw" else (outer, *extents, channels)

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self._shape(self.n, self.c, self.size)

    @property
    def w_shape(self) -> tuple[int, ...]:
        channels = self.c // self.groups
        if self.filter_layout is None:
            return self._shape(self.k, channels, self.filter)
        lanes = (self.vector,) if self.vector > 1 else ()
        return (channels // self.vector, *self.filter, self.k, *lanes)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return self._shape(self.n, self.k, self.out_size)

    @property
    def depth(self) -> int:
        return self.c // self.groups * math.prod(self.filter)

    @property
    def out_channels(self) -> int:
        return self.k

    @cached_property
    def epilogue(self) -> Epilogue:
        return Epilogue(
            str(self.out_dtype), self.scaled, self.bias, False, self.activation, self.output_op, self.rounding
        )

    @property
    def has_ops(self) -> bool:
        """Whether it holds C expressions, which need a compiler."""
        return bool(self.input_op or self.weight_op or self.output_op)

    @cached_property
    def min_bytes(self) -> int:
        """The least that any kernel must read and write: inputs that a stride skips do not count."""
        read = math.prod(self._positions_read(axis) for axis in range(self.dims))
        return self.tensor_bytes - self.n * self.c * (math.prod(self.size) - read) * self.itemsize

    def _positions_read(self, axis: int) -> int:
        """Each tap reads a run of positions a stride apart; count the union of the runs, residue by residue."""
        stride, size = self.stride[axis], self.size[axis]
        if stride == 1 and self.dilation[axis] == 1:
            return size
        dilation, taps, outputs = self.dilation[axis], self.filter[axis], self.out_size[axis]
        if taps > outputs:  # a position is output * stride + tap * dilation, so the shorter loop serves
            stride, dilation, taps, outputs = dilation, stride, outputs, taps
        # Taps `period` apart share a residue, and their runs start `step` apart: they all join up, or none meet.
        shared = math.gcd(stride, dilation)
        period, step = stride // shared, dilation // shared
        joined = step <= outputs
        count = 0
        for tap in range(min(taps, period) if joined else taps):
            first, residue = divmod(tap * dilation - self.pad_left[axis], stride)
            length = outputs + (taps - 1 - tap) // period * step if joined else outputs
            count += max(0, min(first + length, -((residue - size) // stride)) - max(first, 0))
        return count

    @property
    def label(self) -> str:
        parts = [f"n{self.n}_c{self.c}_k{self.k}", _joined(self.size), f"f{_joined(self.filter)}"]
        parts.append(f"s{_brief(self.stride)}")
        if max(self.dilation) > 1:
            parts.append(f"d{_brief(self.dilation)}")
        if self.pad_left != self.pad_right:
            parts.append(f"p{_brief(self.pad_left)}+{_brief(self.pad_right)}")
        elif any(self.pad_left):
            parts.append(f"p{_brief(self.pad_left)}")
        if self.groups > 1:
            parts.append(f"g{self.groups}")
        return "_".join(parts)

    def as_3d(self) -> "ConvProblem":
        """The same problem over the same bytes, with leading dimensions of one."""
        missing = MAX_DIMENSIONS - self.dims
        if not missing:
            return self
        ones, zeros = (1,) * missing, (0,) * missing
        return dataclasses.replace(
            self,
            size=ones + self.size,
            filter=ones + self.filter,
            stride=ones + self.stride,
            dilation=ones + self.dilation,
            pad_left=zeros + self.pad_left,
            pad_right=zeros + self.pad_right,
        )


def _joined(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))


def _brief(values: tuple[int, ...]) -> str:
    return _joined(values[:1] if len(set(values)) == 1 else values)
