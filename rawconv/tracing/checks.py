"""What `--check` finds in a launch before it runs. A problem is certain; a warning is only a sign."""

import ctypes
import functools
import os
import re
from collections.abc import Iterator

from rawconv.abi import specialisation
from rawconv.abi.addresses import ADDRESSES, USUAL_MAPPINGS
from rawconv.abi.types import Opaque, Pointer, Scalar, TensorMapType
from rawconv.objects import needs
from rawconv.objects.explain import values as argument_values
from rawconv.objects.explain.buffer import explain_buffer
from rawconv.tracing import words
from rawconv.tracing.record import TracedKernel, TracedLaunch
from rawconv.tracing.words import Word

_MOST_ALLOCATIONS = 4096
_FUNCTION_POINTER = re.compile(r"\(\*+\) ?\(")


class Checker:
    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], int] = {}  # allocations that launches were given: the last launch of each

    def examine(self, launch: TracedLaunch) -> None:
        """Fill in the launch's problems and warnings."""
        problems = list(_certain(launch))
        warnings: list[str] = []
        for word in () if launch.extras.owns_memory else words.of(launch):
            if found := self._pointer(launch, word):
                (problems if found[0] else warnings).append(f"{word.title} is {word.value:#x}, {found[1]}")
        if launch.extras.buffer_size is None:
            signs = explain_buffer(launch.signature, launch.data).problems
            warnings += [sign for sign in signs if sign not in problems]
        launch.problems, launch.warnings = tuple(problems), (*warnings, *_too_wide(launch), *_forgotten(launch))

    def _pointer(self, launch: TracedLaunch, word: Word) -> tuple[bool, str] | None:
        """Whether what is wrong with it is certain, and what that is. A struct may hold stale bytes that go unread."""
        param = launch.signature.explicit[word.param]
        is_pointer = isinstance(word.type, Pointer | TensorMapType)
        if not (is_pointer or word.value in ADDRESSES) or _FUNCTION_POINTER.search(param.declared or ""):
            return None
        backend = launch.of.function.backend
        if allocation := backend.allocation_at(word.value) or backend.allocation_at(word.value - 1):
            if len(self._seen) >= _MOST_ALLOCATIONS:
                del self._seen[next(iter(self._seen))]
            self._seen[allocation] = launch.number
            return None
        is_meant = is_pointer or word.is_argument
        users = [number for (start, size), number in self._seen.copy().items() if start <= word.value < start + size]
        if not (is_meant or users):
            return None
        if _is_host_memory(word.value):
            return (False, "which is the host's memory, where a kernel may not be able to read") if is_meant else None
        if users:
            return word.is_argument, f"in memory that was freed after launch #{max(users)} was given it"
        if is_pointer or word.value in USUAL_MAPPINGS:
            # In a graph it may be an address of the host's that was never read, and is gone by now.
            is_certain = is_pointer and word.is_argument and not launch.graph
            return is_certain, "which is in no allocation: it is wild, or its memory was freed"
        return None


def _certain(launch: TracedLaunch) -> Iterator[str]:
    given, size = launch.extras.buffer_size, launch.signature.size
    if given is not None:
        yield f"its argument buffer has {given} bytes, but the kernel takes {size}"
    else:
        yield from specialisation.broken(launch.signature, launch.data)
    if (triton := launch.signature.triton) and launch.shared < triton.shared:
        yield f"it has {launch.shared} bytes of dynamic shared memory, and Triton compiled it for {triton.shared}"


@functools.lru_cache(maxsize=1024)
def _needs(kernel: TracedKernel) -> tuple[bool, bool]:
    """Whether its code shows that it uses dynamic shared memory, and that it synchronises its grid."""
    code, signature = kernel.function.description.code, kernel.signature
    if code is None:
        return False, False
    image = code.images[0]
    return needs.dynamic_shared(image, signature) == "yes", needs.cooperative(image, signature, quickly=True) == "yes"


def _forgotten(launch: TracedLaunch) -> Iterator[str]:
    uses_shared, synchronises = _needs(launch.of)
    if uses_shared and not launch.shared and not launch.signature.triton:
        yield "it has no dynamic shared memory, and its code declares some"
    if synchronises and not launch.extras.cooperative:
        yield "its code synchronises the grid, and the launch is not cooperative"


def _too_wide(launch: TracedLaunch) -> Iterator[str]:
    """A caller gives only the address of each value, so a double in place of 4 bytes shows only in what follows."""
    pairs = list(zip(launch.signature.explicit, launch.values, strict=True))
    for number, following in launch.extras.following.items():
        param, value = pairs[number]
        is_number = isinstance(param.type, Scalar) or (isinstance(param.type, Opaque) and not param.type.name)
        real = argument_values.written_real(value + following)
        is_a_neighbour = any(other[:4] == following for _, other in pairs) or argument_values.written_real(value)
        if is_number and real and not is_a_neighbour:
            gets = argument_values.show(param.type, value)
            name = param.name or number + 1
            yield f"argument {name} takes 4 bytes and gets {gets}, which seems to be the first half of {real}"


def _is_host_memory(address: int) -> bool:
    """Whether the host can read there, which the system says by taking a byte from it. Drivers' ranges it cannot."""
    reading, writing = os.pipe()
    try:
        return bool(ctypes.CDLL(None).write(writing, ctypes.c_void_p(address), ctypes.c_size_t(1)) == 1)
    finally:
        os.close(reading)
        os.close(writing)
