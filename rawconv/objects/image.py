"""What reading a file gives: images, each of one format and target."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rawconv.abi.c.mangled_types import long_size_in, with_mangled_types
from rawconv.abi.c.type_names import THIS_HOST
from rawconv.abi.signature import Signature

Format = Literal["ptx", "cubin", "hsaco"]


class _BytesOnDemand:
    """A field that also takes a function for its bytes, so that a library's images need not all be unpacked at once."""

    def __get__(self, image: object, owner: type | None = None) -> bytes:
        if image is None:
            raise AttributeError("data")  # tells dataclasses that the field has no default
        stored = vars(image)["data"]
        return stored() if callable(stored) else stored  # type: ignore[no-any-return]

    def __set__(self, image: object, data: bytes | Callable[[], bytes]) -> None:
        vars(image)["data"] = data


@dataclass(frozen=True, repr=False)
class Image:
    """One loadable unit: PTX, a cubin or an HSACO."""

    format: Format
    target: str  # "sm_90a", "gfx942:xnack-"
    kernels: Mapping[str, Signature] = field(hash=False)
    # Unpacked and ready for a driver; PTX is clean UTF-8 with no NUL. A container's image is unpacked at each use.
    data: _BytesOnDemand = _BytesOnDemand()
    version: str = ""  # the PTX ISA ("8.4"), the cubin's ELF ABI ("8") or the code object's version ("5")
    unit: int = 0  # images with the same number are builds of one translation unit, for several targets

    def __repr__(self) -> str:
        return f"<Image {self.format} {self.target}: {len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Image, (self.format, self.target, self.kernels, self.data, self.version, self.unit)


class Kernels(Mapping[str, Signature]):
    """An image's signatures by symbol. Each gets its types when it is first asked for."""

    has_debug_information = False
    describe: Callable[[Signature], Signature] | None = None  # adds what debug information or a header says

    def __init__(self, stated: Mapping[str, Signature], *, has_debug_information: bool = False) -> None:
        self.stated, self.has_debug_information = stated, has_debug_information
        self._typed: dict[str, Signature] = {}

    def __getitem__(self, symbol: str) -> Signature:
        if symbol not in self._typed:
            typed = self._mangled(symbol)
            self._typed[symbol] = self.describe(typed) if self.describe else typed
        return self._typed[symbol]

    def _mangled(self, symbol: str) -> Signature:
        stated = self.stated[symbol]
        return with_mangled_types(stated if self._long_size is None else replace(stated, long_size=self._long_size))

    @functools.cached_property
    def _long_size(self) -> int | None:
        """None where it is this host's, or nothing shows it."""
        size = long_size_in(self.stated.values())
        return None if size == THIS_HOST.long else size

    def then(self, describe: Callable[[Signature], Signature]) -> "Kernels":
        """The same kernels, each passed through `describe` too."""
        kernels, earlier = Kernels(self.stated), self.describe
        kernels.describe = describe if earlier is None else lambda signature: describe(earlier(signature))
        return kernels

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernels, (dict(self) if self.describe else self.stated,)

    def __contains__(self, symbol: object) -> bool:
        return symbol in self.stated

    def __iter__(self) -> Iterator[str]:
        return iter(self.stated)

    def __len__(self) -> int:
        return len(self.stated)

    def __repr__(self) -> str:
        return f"Kernels({list(self)})"


def described(image: Image, describe: Callable[[Signature], Signature]) -> Image:
    """The image, with each signature passed through `describe` when it is asked for."""
    kernels = image.kernels if isinstance(image.kernels, Kernels) else Kernels(image.kernels)
    return replace(image, kernels=kernels.then(describe), data=vars(image)["data"])


def built_on_windows(image: Image) -> Image:
    """The image, known to have a `long` of 4 bytes."""
    stated = {symbol: replace(signature, long_size=4) for symbol, signature in stated_kernels(image).items()}
    has_debug_information = isinstance(image.kernels, Kernels) and image.kernels.has_debug_information
    return replace(
        image, kernels=Kernels(stated, has_debug_information=has_debug_information), data=vars(image)["data"]
    )


def stated_kernels(image: Image) -> Mapping[str, Signature]:
    """The signatures without the cost of demangling, for when types do not matter."""
    return image.kernels.stated if isinstance(image.kernels, Kernels) else image.kernels


@dataclass(frozen=True)
class CodeObject:
    """All the images in a file."""

    images: tuple[Image, ...]
    origin: str = "<bytes>"  # how messages name it
    unreadable: tuple[str, ...] = ()  # why each image that is not listed could not be read
    aliases: Mapping[str, str] = field(default_factory=dict, hash=False)  # a template's name as written -> its symbol
    unsearched: int = 0  # bytes of a large host binary's data that were not searched for embedded objects
