"""What reading a file gives: images, each of one format and target."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rawconv.abi.signature import Signature

Format = Literal["ptx", "cubin", "hsaco"]


@dataclass(frozen=True)
class Image:
    """One loadable unit: PTX, a cubin or an HSACO."""

    format: Format
    target: str  # "sm_90a", "gfx942:xnack-"
    kernels: Mapping[str, Signature] = field(repr=False)
    data: bytes = field(repr=False)  # unpacked and ready for a driver; PTX is clean UTF-8 with no NUL
    version: str = ""  # the PTX ISA ("8.4"), the cubin's ELF ABI ("8") or the code object's version ("5")


@dataclass(frozen=True)
class CodeObject:
    """All the images in a file."""

    images: tuple[Image, ...]
    origin: str = "<bytes>"  # how messages name it
    unreadable: tuple[str, ...] = ()  # why each image that is not listed could not be read
    aliases: Mapping[str, str] = field(default_factory=dict)  # a template's name as written -> its symbol
