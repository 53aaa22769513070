"""What a compiler assumed of a kernel's arguments, as Triton does of the values that it first saw."""

from rawconv.abi.signature import Param, Signature
from rawconv.abi.types import Pointer


def broken(signature: Signature, data: bytes) -> list[str]:
    """A sentence for each argument in a packed buffer that breaks such an assumption."""
    found = []
    for number, param in enumerate(signature.explicit, 1):
        if param.offset is not None and (got := offence(param, data[param.offset : param.offset + param.size])):
            found.append(f"argument {param.name or f'#{number}'} is {got}, expected {requirement(param)}")
    return found


def offence(param: Param, data: bytes) -> str | None:
    """The value in words, if the kernel was not compiled for it."""
    number = int.from_bytes(data, "little", signed=not isinstance(param.type, Pointer))
    if number % param.multiple_of == 0:
        return None
    return f"the address {number:#x}" if isinstance(param.type, Pointer) else str(number)


def requirement(param: Param) -> str:
    return f"a multiple of {param.multiple_of}, which Triton specialised the kernel for"
