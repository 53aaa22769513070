"""What every problem tells the planner, the references and the command line."""

import dataclasses
import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

from rawconv.numerics.types import TYPES
from rawconv.problems.operands import Epilogue, Operand


class Problem(ABC):
    """Sums of products, over dense tensors x, w and y. Subclasses are frozen dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    op: ClassVar[str]
    dtype: str
    out_dtype: str

    @property
    @abstractmethod
    def x_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def w_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def y_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many products make one output, at most."""

    @property
    @abstractmethod
    def label(self) -> str:
        """A short name made from the shape."""

    @property
    def written(self) -> str:
        """Which of x, w and y it writes. The other two are its factors."""
        return "y"

    @property
    @abstractmethod
    def out_channels(self) -> int:
        """The extent of the output along which a bias or a scale runs."""

    @cached_property
    def epilogue(self) -> Epilogue:
        return Epilogue(str(self.out_dtype))

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        """In the order in which a plan takes them: x, w and y, then any others."""
        shapes = {"x": self.x_shape, "w": self.w_shape, "y": self.y_shape}
        tensors = {name: Operand(name, "factor", shape, self.dtype) for name, shape in shapes.items()}
        output = tensors[self.written] = tensors[self.written]._replace(role="output", dtype=str(self.out_dtype))
        return (*tensors.values(), *self._further_operands(output))

    def _further_operands(self, output: Operand) -> list[Operand]:
        return self.epilogue.operands(output, self.out_channels)

    @property
    def output(self) -> Operand:
        """The tensor that `written` names."""
        return self.operands["xwy".index(self.written)]

    @property
    def inputs(self) -> list[Operand]:
        return [operand for operand in self.operands if operand.role != "output"]

    @property
    def outputs(self) -> list[Operand]:
        return [operand for operand in self.operands if operand.role == "output"]

    @cached_property
    def math(self) -> str:
        """The type in which products are formed: fp16, bf16, tf32, fp32 or int8."""
        return str(getattr(self, "precision", None) or self.dtype)

    @property
    def may_leave_int32(self) -> bool:
        """Whether it sums so many int8 products that 32 bits may not hold the total."""
        return self.math == "int8" and self.depth * 128 * 128 >= 2**31

    @cached_property
    def itemsize(self) -> int:
        return TYPES[self.dtype].size

    @cached_property
    def out_itemsize(self) -> int:
        return TYPES[self.out_dtype].size

    @property
    def flop(self) -> int:
        return 2 * math.prod(self.y_shape) * self.depth

    @cached_property
    def tensor_bytes(self) -> int:
        """The memory that its tensors take, without the vectors that have a value for each channel."""
        return sum(operand.nbytes for operand in self.operands if len(operand.shape) > 1)

    @property
    def min_bytes(self) -> int:
        """The least that any kernel must read and write."""
        return self.tensor_bytes

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON."""
        return {name: _plain(value) for name, value in self.__getstate__().items()}

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone, so that a pickle names none of what is derived from them."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, str) else value
