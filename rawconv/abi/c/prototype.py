"""C prototypes. They give a signature its types and names, and never its offsets."""

import functools

from rawconv.abi.c import plain
from rawconv.abi.c.declared import Declared, Prototype
from rawconv.abi.c.fitting import fit
from rawconv.abi.c.mangled_types import dialect_of
from rawconv.abi.c.records import Unreadable
from rawconv.abi.c.type_names import THIS_HOST, Dialect
from rawconv.abi.mangled import without_template_arguments
from rawconv.abi.signature import Signature
from rawconv.errors import ArgumentError

__all__ = ["Declared", "Prototype", "apply", "parse", "parse_for"]

_CUDA_13_TENSOR_MAP_ALIGN = 128


@functools.lru_cache(maxsize=512)
def parse(text: str, dialect: Dialect = THIS_HOST, kernel: str | None = None) -> Prototype:
    """`kernel` chooses between the functions, if the text declares several."""
    if found := plain.parse(text, dialect):
        return found
    from rawconv.abi.c import parser

    try:
        return parser.parse(text, dialect, kernel)
    except Unreadable as reason:
        raise ArgumentError(f"cannot read the prototype: {reason}") from None
    except RecursionError:
        raise ArgumentError("cannot read the prototype: it is nested too deeply") from None


def parse_for(signature: Signature, text: str, **dialect: int) -> Prototype:
    if not isinstance(text, str):
        raise ArgumentError(f'a prototype is a string such as "float* x, int n", not {type(text).__name__}')
    kernel = without_template_arguments(signature.short_name).rpartition("::")[2] if "(" in text else None
    return parse(text, dialect_of(signature)._replace(**dialect), kernel)


def apply(signature: Signature, text: str) -> Signature:
    """The signature with the prototype's types and names. ArgumentError if the two disagree."""
    try:
        return fit(signature, parse_for(signature, text).params, "prototype")
    except ArgumentError as error:
        if fitted := _fitted(signature, text, tensor_map_align=_CUDA_13_TENSOR_MAP_ALIGN):
            return fitted
        # Taking it would pass a caller whose own `long` is the wrong one.
        if _fitted(signature, text, long=4):
            raise ArgumentError(f"{error}\n  If the object was built on Windows, write int for long.") from None
        raise


def _fitted(signature: Signature, text: str, **dialect: int) -> Signature | None:
    try:
        return fit(signature, parse_for(signature, text, **dialect).params, "prototype")
    except ArgumentError:
        return None
