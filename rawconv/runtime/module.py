"""A code object loaded on a device."""

import math
import os
import re
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rawconv.abi.mangled import demangled_text
from rawconv.abi.signature import Signature
from rawconv.errors import ArgumentError, LoadError
from rawconv.numerics import dtypes
from rawconv.objects.image import CodeObject, Image
from rawconv.objects.lookup import find_kernel
from rawconv.objects.placement import place
from rawconv.objects.reader import read
from rawconv.objects.selection import ranked_images
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.core import shapes
from rawconv.runtime.core.base import BaseDevice
from rawconv.runtime.core.resources import Resource
from rawconv.runtime.kernel import Kernel
from rawconv.runtime.launching.loaded import BaseModule
from rawconv.text import shortened

_MOST_LISTED = 12


def _unlinked_advice(image: Image) -> str:
    from rawconv.objects.symbols import unlinked_advice

    return unlinked_advice(image)


class _FirstOf(Mapping[str, Signature]):
    """The kernels of several images. None has its types worked out until it is asked for."""

    def __init__(self, each: list[Mapping[str, Signature]]) -> None:
        self._homes = {symbol: kernels for kernels in reversed(each) for symbol in kernels}

    def __getitem__(self, symbol: str) -> Signature:
        return self._homes[symbol][symbol]

    def __contains__(self, symbol: object) -> bool:
        return symbol in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


class Module(BaseModule):
    """Made by `dev.load(...)`. It is unloaded when it, its kernels and its variables are gone.

    A library holds many translation units. Each of those is loaded when something in it is first asked for.
    """

    def __init__(self, device: BaseDevice, source: str | os.PathLike[str] | bytes | CodeObject | Image) -> None:
        if isinstance(source, str) and re.search(r"__global__\s", source):
            raise ArgumentError("got source text, expected a code object.\n  Compile it: dev.load(rc.compile(source)).")
        if isinstance(source, Image):
            source = CodeObject((source,))
        self.device = device
        self.code = source if isinstance(source, CodeObject) else read(source)
        self.variables: dict[str, DeviceArray] = {}  # those that were asked for
        self.sites = weakref.WeakSet()
        formats = ("ptx",) if device.info.emulated and not device.info.is_amd else None
        # Each unit's images, best first. The emulator takes PTX for a later chip where there is none for its own.
        try:
            self._units = ranked_images(self.code, device.info.target, formats=formats, any_chip=formats is not None)
        except LoadError as error:
            from rawconv.cpu.amdgpu.chips import emulated_target

            if target := emulated_target([self.code]):
                hint = f'The CPU device can emulate {target}: use rc.Device("cpu:{target}"), or --device cpu:{target}'
                raise LoadError(f"{error}\n  {hint}") from None
            raise
        self._loaded: dict[int, tuple[Image, Resource]] = {}
        self._unloaded = False
        self._lock = threading.Lock()
        if len(self._units) == 1:
            self._load(0)

    @property
    def image(self) -> Image:
        """The image that was loaded; of a library, the first."""
        return next(iter(self._loaded.values()))[0] if self._loaded else self._units[0][0]

    @property
    def kernels(self) -> Mapping[str, Signature]:
        images = [self._image(unit) for unit in range(len(self._units))]
        return images[0].kernels if len(images) == 1 else _FirstOf([image.kernels for image in images])

    @property
    def resources(self) -> list[Resource]:
        return [resource for _, resource in self._loaded.values()]

    def kernel(
        self,
        name: str | None = None,
        prototype: str | None = None,
        *,
        strict: bool = False,
        header: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        defines: Mapping[str, Any] | None = None,
    ) -> Kernel:
        """The kernel with this symbol, demangled name or pattern; with none, the only one.

        `prototype` is its C parameter list. With `header`, a compiler works out the types that the prototype or the
        mangled name mention, using `include_dirs` and `defines`. With `strict`, every parameter's full type must be
        known.
        """
        if header is None and (include_dirs or defines):
            raise ArgumentError("include_dirs and defines are for a header: give header= too")
        if name is not None and not isinstance(name, str):
            raise ArgumentError(f"got {type(name).__name__} as a kernel's name, expected a string")
        symbol = find_kernel(self.kernels, name, aliases=self.code.aliases, origin=self.code.origin).name
        unit = next(unit for unit in range(len(self._units)) if symbol in self._image(unit).kernels)
        image, resource = self._load(unit)
        signature = find_kernel(image.kernels, symbol, origin=self.code.origin)
        try:
            handle, info = self.device.backend.function(resource.handle, symbol)
        except LoadError as error:  # the driver loads an unlinked cubin, and leaves out its unfinished kernels
            raise LoadError(f"{error}{_unlinked_advice(image)}") from None
        if info.layout is not None:
            signature = place(signature, info.layout)
        if signature.size is None:
            raise LoadError(f"{signature.short_name}: its offsets depend on the target, and {self.device} gives none")
        if header is not None:
            from rawconv.runtime import headers

            found = headers.Headers.of(header, include_dirs, defines)
            described = headers.describe(signature, image.target, found, prototype)
            for note in described.notes[len(signature.notes) :]:
                warnings.warn(f"{shortened(signature.short_name)}: {note}", stacklevel=2)
            signature, prototype = described, None
        return Kernel(self, handle, info, signature, prototype, strict, image)

    def variable(self, name: str, dtype: Any = "uint8", shape: shapes.Shape | None = None) -> DeviceArray:
        """An array over a `__device__` or `__constant__` variable, by its symbol or its name in C++.

        Without a shape it has one dimension.
        """
        if not isinstance(name, str) or "\0" in name:
            raise ArgumentError(f"got {name!r} as a variable's name, expected a string")
        self.check_loaded()
        if name not in self.variables:
            self.variables[name] = self._variable_named(name)
        whole, dtype = self.variables[name], dtypes.resolve(dtype)
        sizes = (whole.nbytes // dtype.itemsize,) if shape is None else shapes.check_shape(shape)
        if math.prod(sizes) * dtype.itemsize != whole.nbytes:
            wanted = f"a whole number of {dtype}" if shape is None else f"{dtype} {sizes}"
            raise ArgumentError(f"the variable {name!r} has {whole.nbytes} bytes, which is not {wanted}")
        return whole.view(dtype).reshape(sizes)

    def unload(self) -> None:
        """Unload it now. Its kernels and variables are refused from then on; a graph that uses it still works."""
        self._unloaded = True
        for site in list(self.sites):
            site.reset()
        for variable in self.variables.values():
            variable.free()
        self._loaded.clear()

    def check_loaded(self) -> None:
        if self._unloaded:
            raise LoadError(f"the module {self.code.origin} was unloaded")

    def _image(self, unit: int) -> Image:
        return self._loaded[unit][0] if unit in self._loaded else self._units[unit][0]

    def _load(self, unit: int) -> tuple[Image, Resource]:
        """Load the unit's best image that the driver takes: an old driver may refuse a cubin and compile the PTX."""
        with self._lock:
            self.check_loaded()
            if unit in self._loaded:
                return self._loaded[unit]
            backend, refusals = self.device.backend, []
            for image in self._units[unit]:
                try:
                    self._loaded[unit] = image, Resource(self.device, backend.load(image), backend.unload)
                except LoadError as error:
                    refusals.append(f"{error}{_unlinked_advice(image)}")
                else:
                    return self._loaded[unit]
        raise LoadError(f"cannot load {self.code.origin} on {self.device}: " + "\n  Then: ".join(refusals))

    def _variable_named(self, name: str) -> DeviceArray:
        if (found := self._find_variable(self.code.aliases.get(name, name))) is not None:
            return found
        from rawconv.objects.symbols import symbols_of

        images = map(self._image, range(len(self._units)))
        known = {each.name: demangled_text(each.name) for image in images for each in symbols_of(image).variables}
        wanted = name.replace(" ", "").removeprefix("::")
        spelled = {symbol: text.replace(" ", "") for symbol, text in known.items()}
        matches = [symbol for symbol, text in spelled.items() if text == wanted]
        matches = matches or [symbol for symbol, text in spelled.items() if text.endswith(f"::{wanted}")]
        if len(matches) == 1 and (found := self._find_variable(matches[0])) is not None:
            return found
        listed = ", ".join(shortened(known[symbol]) for symbol in (matches or list(known))[:_MOST_LISTED])
        if len(matches) > 1:
            raise LoadError(f"{self.code.origin} has {len(matches)} variables named {name!r}: {listed}")
        raise LoadError(
            f"{self.code.origin} has no __device__ or __constant__ variable named {name!r}.\n"
            f"  It has {listed or 'none'}. The compiler drops a static one that is not used."
        )

    def _find_variable(self, symbol: str) -> DeviceArray | None:
        for unit in range(len(self._units)):
            if symbol.encode() in self._image(unit).data:
                _, resource = self._load(unit)
                try:
                    address, size = self.device.backend.variable(resource.handle, symbol)
                except LoadError:
                    continue
                return DeviceArray.at(self.device, address, size, "uint8", owner=resource)
        return None

    def __repr__(self) -> str:
        return f"<Module {self.code.origin}: {self.image.format} for {self.image.target} on {self.device}>"
