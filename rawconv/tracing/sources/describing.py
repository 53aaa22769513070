"""From the code that a program loaded to the best signature that can be had for one of its kernels."""

import contextlib
import dataclasses
import functools
import gc
import glob
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence

from rawconv.abi.c import prototype
from rawconv.abi.c.mangled_types import with_mangled_types
from rawconv.abi.signature import Param, Signature
from rawconv.abi.types import Opaque
from rawconv.errors import Error, FormatError, LoadError
from rawconv.objects import reader, selection
from rawconv.objects.formats.containers import fatbin
from rawconv.objects.image import CodeObject, Image
from rawconv.objects.placement import place
from rawconv.tracing.function import Description
from rawconv.tracing.sources.process import Loaded

_READ_WHOLE = 256 << 10  # a larger fatbin is a library's, with megabytes for each of many targets
_CUBIN = 2  # the kind of a fatbin's entry
_REMEMBERED_MODULES = 8


def describe(name: str, target: str, loaded: Loaded | None, layout: Sequence[tuple[int, int]]) -> Description:
    """`layout` is the driver's, which still gives sizes, and types by the mangled name, where there is no code."""
    try:
        if loaded is None:
            raise LoadError("its code was loaded before tracing began, or inside the driver")
        signature, code, _ = from_code(name, target, read(loaded, target))
        return Description(place(signature, layout), code)
    except Error as error:
        params = tuple(Param(offset, size, Opaque(size)) for offset, size in layout)
        return Description(with_mangled_types(Signature(name, params)), None, str(error).partition("\n")[0])


def from_code(name: str, target: str, code: CodeObject) -> Description:
    images = tuple(image for image in code.images if name in image.kernels)
    if not images:
        raise LoadError("the code that was loaded does not list it")
    code = CodeObject(tuple(image for image in images if image.unit == images[0].unit), code.origin)
    image = selection.best_images(code, target)[0]
    signature = (_tritons(name, image) or image).kernels[name]
    if "cupy" in sys.modules and not name.startswith(("cupy_", "_Z")):
        signature = _with_cupy_source(signature)
    return Description(signature, code)


@functools.lru_cache(maxsize=_REMEMBERED_MODULES)
def read(loaded: Loaded, target: str) -> CodeObject:
    data = loaded.fetch()
    if loaded.path:  # for what Triton saves beside it, if the file is still the same
        with contextlib.suppress(FormatError):
            if (code := reader.read(loaded.path)).images[0].data == data:
                return code
    if data.startswith(fatbin.MAGIC) and len(data) > _READ_WHOLE:
        sm = int(target.removeprefix("sm_"))
        parts = fatbin.fatbin_parts(memoryview(data))
        fitting = [p for p in parts if p.build and p.build[0] == _CUBIN and sm // 10 * 10 <= p.build[1] <= sm]
        with contextlib.suppress(FormatError):
            if images := tuple(image for part in fitting for image in reader.read(part.unpack()).images):
                return CodeObject(tuple(dataclasses.replace(image, unit=0) for image in images))
    return reader.read(data)


def _tritons(name: str, image: Image) -> Image | None:
    """The same object in Triton's cache, where its names, types and specialisations lie beside it."""
    signature = image.kernels[name]
    if signature.triton or name.startswith("_Z") or not ("triton" in sys.modules or signature.required_block):
        return None
    for folder in _triton_caches():
        for path in glob.glob(os.path.join(folder, "*", f"{glob.escape(name)}.{image.format}")):
            with contextlib.suppress(OSError, FormatError):
                if os.path.getsize(path) >= len(image.data):
                    (cached,) = reader.read(path).images
                    if cached.data.startswith(image.data):
                        return cached
    return None


def _triton_caches() -> Iterator[str]:
    """As glob patterns."""
    if chosen := os.environ.get("TRITON_CACHE_DIR"):
        yield glob.escape(chosen)
    yield glob.escape(os.path.join(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton", "cache"))
    if inductor := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        yield os.path.join(glob.escape(inductor), "triton", "*")
    yield os.path.join(glob.escape(tempfile.gettempdir()), "torchinductor_*", "triton", "*")


def _with_cupy_source(signature: Signature) -> Signature:
    """An extern "C" kernel's cubin has only sizes, but the RawKernel or RawModule that made it still has the source."""
    cupy = sys.modules["cupy"]
    holders = (getattr(cupy, "RawKernel", None), getattr(cupy, "RawModule", None))
    sources = {each.code for each in gc.get_objects() if type(each) in holders}
    typed = set()
    for source in sources:
        if isinstance(source, str) and signature.name in source:
            with contextlib.suppress(Error):
                typed.add(prototype.apply(signature, source).params)
    return dataclasses.replace(signature, params=typed.pop()) if len(typed) == 1 else signature
