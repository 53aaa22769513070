"""Checks on the options that comparing, guarding, timing and tuning share."""

import math
import os
from numbers import Integral, Real

from rawconv.errors import ArgumentError


def check_amounts(**amounts: object) -> None:
    for name, value in amounts.items():
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise ArgumentError(f"{name} must be a finite number, 0 or more; got {value!r}")


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ArgumentError(f"{name} must be a whole number, 1 or more; got {value!r}")


def check_path(value: object) -> None:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentError(f"the first argument must be the capture's path; got {type(value).__name__}")
