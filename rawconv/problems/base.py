"""What every problem tells the planner, the references and the command line."""

import dataclasses
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from rawconv.numerics.types import TYPES


class Problem(ABC):
    """An operation that reads dense tensors x and w, and writes y. Subclasses are frozen dataclasses."""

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
        """How many products make one output."""

    @property
    @abstractmethod
    def label(self) -> str:
        """A short name made from the shape."""

    @property
    def math(self) -> str:
        """The type in which products are formed: fp16, bf16, tf32, fp32 or int8."""
        return str(getattr(self, "precision", None) or self.dtype)

    @property
    def itemsize(self) -> int:
        return TYPES[self.dtype].size

    @property
    def out_itemsize(self) -> int:
        return TYPES[self.out_dtype].size

    @property
    def flop(self) -> int:
        return 2 * math.prod(self.y_shape) * self.depth

    @property
    def tensor_bytes(self) -> int:
        """The memory that x, w and y take."""
        inputs = math.prod(self.x_shape) + math.prod(self.w_shape)
        return inputs * self.itemsize + math.prod(self.y_shape) * self.out_itemsize

    @property
    def min_bytes(self) -> int:
        """The least that any kernel must read and write."""
        return self.tensor_bytes

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: _plain(value) for name, value in values.items()}

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, str) else value
