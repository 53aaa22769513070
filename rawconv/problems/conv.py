"""A convolution in one, two or three dimensions, or one of its gradients."""

import dataclasses
import math
import operator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

from rawconv.errors import ProblemError
from rawconv.numerics.types import type_name
from rawconv.problems import fields
from rawconv.problems.base import Problem
from rawconv.problems.coverage import positions_read
from rawconv.problems.fields import quote
from rawconv.problems.operands import Epilogue, Operand
from rawconv.problems.phases import Phase, axis_phases, most_taps

LAYOUTS = ("nchw", "nhwc")
DIRECTIONS = ("forward", "data", "weights")
ACTIVATIONS = ("relu", "silu", "gelu")
BIAS_TYPES = ("fp32", "fp16", "bf16")
ROUNDINGS = ("even", "away")
VECTORS = (1, 4, 16, 32)
MAX_DIMENSIONS = 3

_LAYOUT_NAMES = {"ncw": "nchw", "ncdhw": "nchw", "nwc": "nhwc", "ndhwc": "nhwc"}
_WRITTEN = dict(zip(DIRECTIONS, "yxw", strict=True))
_UNSET: Any = None


def layout_name(layout: Any) -> str:
    """Either "nchw" or "nhwc", which serve every number of dimensions."""
    if isinstance(layout, str):
        layout = _LAYOUT_NAMES.get(layout.strip().lower(), layout)
    return fields.choice("layout", layout, LAYOUTS)


@dataclass(frozen=True)
class ConvProblem(Problem):
    """y = round(output_op(activation(sum(input_op(x) * weight_op(w)) * scale[k] + bias[k] + residual))).

    `c` and `k` are totals over the groups, and lists run D, H, W. A single number serves every dimension, and
    `pad_right` defaults to `pad_left`.

    The sizes are those of that forward layer in every `direction`. "data" writes the gradient of x from w and the
    gradient of y, and the epilogue then applies to x: it is also the transposed convolution. "weights" writes the
    gradient of w from x and the gradient of y, and with `bias` the bias's too. `out_dtype` is the written tensor's.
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
    direction: str = "forward"
    residual: bool = False  # a tensor like the output
    bias_dtype: str = "fp32"  # the scale's too

    def __post_init__(self) -> None:
        self._set(direction=fields.choice("direction", self.direction, DIRECTIONS))
        self._normalise_shape()
        self._normalise_options()
        self._check_channels()
        self._check_windows()
        self._check_direction()

    def _normalise_shape(self) -> None:
        dims = len(fields.listed(self.size) or [self.size])
        if dims > MAX_DIMENSIONS:
            raise ProblemError(f"size has {dims} values, but a convolution has 1, 2 or 3 spatial dimensions")
        pad_left = 0 if self.pad_left is None else self.pad_left
        # A transposed convolution's output_padding can reach past the last window, which crops the layer's input.
        least_right = -fields.LARGEST_EXTENT if self.direction == "data" else 0
        pad_right = pad_left if self.pad_right is None else self.pad_right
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
            pad_right=fields.integers("pad_right", pad_right, dims, least_right),
        )

    def _normalise_options(self) -> None:
        self._set(
            **fields.resolve_types(self.dtype, self.precision, self.out_dtype),
            layout=layout_name(self.layout),
            bias=fields.flag("bias", self.bias),
            scaled=fields.flag("scaled", self.scaled),
            residual=fields.flag("residual", self.residual),
            bias_dtype=fields.choice("bias_dtype", type_name(self.bias_dtype), BIAS_TYPES),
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
        if self.residual and self.out_dtype in ("int8", "int32"):
            raise ProblemError(f"a residual needs a floating-point output, not {self.out_dtype}")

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

    def _check_direction(self) -> None:
        if self.direction != "forward" and self.vector > 1:
            raise ProblemError("vectorised channels are for forward convolutions only")
        if self.direction != "weights":
            return
        if "int8" in (self.dtype, self.out_dtype):
            raise ProblemError("a weight gradient takes fp16, bf16, tf32 or fp32, and writes that type or fp32")
        for name in ("scaled", "residual", "activation", "input_op", "weight_op", "output_op"):
            if getattr(self, name):
                raise ProblemError(f"a weight gradient has no epilogue and no expressions, but {name} is set")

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

    @cached_property
    def x_shape(self) -> tuple[int, ...]:
        return self._shape(self.n, self.c, self.size)

    @cached_property
    def w_shape(self) -> tuple[int, ...]:
        channels = self.c // self.groups
        if self.filter_layout is None:
            return self._shape(self.k, channels, self.filter)
        lanes = (self.vector,) if self.vector > 1 else ()
        return (channels // self.vector, *self.filter, self.k, *lanes)

    @cached_property
    def y_shape(self) -> tuple[int, ...]:
        return self._shape(self.n, self.k, self.out_size)

    @cached_property
    def depth(self) -> int:
        if self.direction == "weights":
            return self.n * math.prod(self.out_size)
        if self.direction == "data":
            return self.k // self.groups * math.prod(map(most_taps, self.filter, self.stride, self.dilation))
        return self.c // self.groups * math.prod(self.filter)

    @cached_property
    def flop(self) -> int:
        return 2 * self.n * math.prod(self.out_size) * math.prod(self.w_shape)

    @property
    def written(self) -> str:
        return _WRITTEN[self.direction]

    @property
    def out_channels(self) -> int:
        return self.c if self.direction == "data" else self.k

    @cached_property
    def epilogue(self) -> Epilogue:
        if self.direction == "weights":
            return Epilogue(str(self.out_dtype))
        return Epilogue(
            str(self.out_dtype),
            self.scaled,
            self.bias,
            self.residual,
            self.activation,
            self.output_op,
            self.rounding,
            self.bias_dtype,
        )

    def _further_operands(self, output: Operand) -> list[Operand]:
        if self.direction == "weights" and self.bias:
            return [Operand("bias", "output", (self.k,), self.bias_dtype)]
        return super()._further_operands(output)

    def as_forward(self) -> "ConvProblem | None":
        """The convolution of y that gives its data gradient, once the filters are transposed and reversed.

        None with a stride, or with so much padding that it would have to crop y.
        """
        return self._as_forward

    @cached_property
    def _as_forward(self) -> "ConvProblem | None":
        axes = list(zip(self.filter, self.dilation, self.pad_left, strict=True))
        left = tuple((taps - 1) * dilation - pad for taps, dilation, pad in axes)
        sides = zip(self.size, self.out_size, self.pad_left, strict=True)
        right = tuple(size - outputs + pad for size, outputs, pad in sides)
        if max(self.stride) > 1 or min(left + right) < 0:
            return None
        return self.restated(
            direction="forward",
            c=self.k,
            k=self.c,
            size=self.out_size,
            pad_left=left,
            pad_right=right,
            filter_layout=None,
        )

    def phases(self, axis: int) -> list[Phase]:
        """How its data gradient falls apart along an axis."""
        fields_of_axis = (self.size, self.filter, self.stride, self.dilation, self.pad_left)
        return axis_phases(*(values[axis] for values in fields_of_axis))

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON. Later ones are left out at their defaults, so that any release can read it."""
        values = super().to_dict()
        for name, default in (("direction", "forward"), ("residual", False), ("bias_dtype", "fp32")):
            if values[name] == default:
                del values[name]
        return values

    @property
    def has_ops(self) -> bool:
        """Whether it holds C expressions, which need a compiler."""
        return bool(self.input_op or self.weight_op or self.output_op)

    @cached_property
    def min_bytes(self) -> int:
        """The least that any kernel must read and write: inputs that a stride skips do not count."""
        if self.direction == "data":
            return self.tensor_bytes
        axes = (self.size, self.filter, self.stride, self.dilation, self.pad_left, self.out_size)
        read = math.prod(map(positions_read, *axes))
        return self.tensor_bytes - self.n * self.c * (math.prod(self.size) - read) * self.itemsize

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
        if self.direction != "forward":
            parts.append(self.direction)
        return "_".join(parts)

    def restated(self, **changes: Any) -> "ConvProblem":
        """`dataclasses.replace` at a twentieth of the cost, for values that are valid and in their normal form."""
        twin = object.__new__(ConvProblem)
        twin.__dict__.update(zip(_FIELDS, _field_values(self), strict=True), **changes)
        return twin

    def as_3d(self) -> "ConvProblem":
        """The same problem over the same bytes, with leading dimensions of one."""
        return self if self.dims == MAX_DIMENSIONS else self._padded_to_3d

    @cached_property
    def _padded_to_3d(self) -> "ConvProblem":
        ones, zeros = (1,) * (MAX_DIMENSIONS - self.dims), (0,) * (MAX_DIMENSIONS - self.dims)
        return self.restated(
            size=ones + self.size,
            filter=ones + self.filter,
            stride=ones + self.stride,
            dilation=ones + self.dilation,
            pad_left=zeros + self.pad_left,
            pad_right=zeros + self.pad_right,
        )


_FIELDS = [field.name for field in dataclasses.fields(ConvProblem)]
_field_values = operator.attrgetter(*_FIELDS)


def _joined(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))


def _brief(values: tuple[int, ...]) -> str:
    return _joined(values[:1] if len(set(values)) == 1 else values)
