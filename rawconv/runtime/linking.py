"""`rc.link`: relocatable objects to one that loads."""

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rawconv.abi.mangled import demangled_text
from rawconv.drivers import registry
from rawconv.drivers.cuda import nvjitlink
from rawconv.drivers.cuda.nvjitlink import LinkInput
from rawconv.errors import ArgumentError, CompileError, FormatError, LoadError
from rawconv.objects.formats.containers import archive
from rawconv.objects.formats.ptx import may_be_ptx
from rawconv.objects.image import CodeObject, Image
from rawconv.objects.joining import joined_ptx
from rawconv.objects.reader import read
from rawconv.objects.selection import ranked_images
from rawconv.objects.symbols import exported, symbols_of
from rawconv.runtime.device import Device
from rawconv.text import printable

Linkable = str | os.PathLike[str] | bytes | bytearray | memoryview | CodeObject | Image

_LTO_IR_MAGIC = b"\xed\x43\x4e\x7f"


@dataclasses.dataclass(frozen=True)
class _Given:
    name: str
    data: bytes | None  # None for what was already read
    code: CodeObject | None  # None if all that it holds is LTO-IR
    has_lto_ir: bool = False

    @property
    def is_archive(self) -> bool:
        return (self.data or b"").startswith(archive.MAGIC)


def link(objects: Iterable[Linkable], *, target: str | Device | None = None, options: Iterable[str] = ()) -> CodeObject:
    """Join relocatable cubins, PTX, fatbins, object files, archives and LTO-IR into one object for `target`.

    Each is a path, bytes, or what `rc.compile` or `rc.read` returned. `target` is a device, or a name such as "sm_90",
    which needs no GPU. The result is a cubin, or PTX for the CPU device. `options` go to nvJitLink.
    """
    if isinstance(objects, str | os.PathLike | bytes | bytearray | memoryview | CodeObject | Image):
        objects = [objects]
    given = [_given(each, number) for number, each in enumerate(objects, 1)]
    if not given:
        raise ArgumentError("got no objects to link")
    on_device = target is None or isinstance(target, Device) or registry.match(str(target))
    device = Device(target) if on_device else None
    architecture = device.info.target if device else str(target)
    if not re.fullmatch(r"sm_\d+[af]?", architecture):
        advice = "link AMD objects with ld.lld -shared" if architecture.startswith("gfx") else 'one is "sm_90"'
        raise ArgumentError(f"got {architecture!r} as the target, expected an NVIDIA one; {advice}")
    flags = [options] if isinstance(options, str) else list(options)
    _refuse_repeats(given, architecture)
    if device and device.info.emulated:
        data = _as_ptx(given, architecture, flags)
    else:
        data = _linked(given, architecture, flags, as_ptx=False)
    aliases = {name: symbol for each in given if each.code for name, symbol in each.code.aliases.items()}
    linked = dataclasses.replace(read(data), origin=" + ".join(each.name for each in given), aliases=aliases)
    if undefined := symbols_of(linked.images[0]).undefined:
        raise CompileError(f"cannot link: nothing defines {', '.join(printable(demangled_text(n)) for n in undefined)}")
    return linked


def _given(source: Linkable, number: int) -> _Given:
    if isinstance(source, CodeObject | Image):
        code = read(source)
        return _Given(code.origin, None, code)
    if isinstance(source, bytes | bytearray | memoryview):
        name, data = f"object {number}", bytes(source)
    elif isinstance(source, str | os.PathLike):
        name = printable(os.fsdecode(source))
        try:
            data = Path(source).read_bytes()
        except (OSError, ValueError) as error:
            raise FormatError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    else:
        raise ArgumentError(f"got {type(source).__name__} to link, expected a path, bytes or a CodeObject")
    if data.startswith(_LTO_IR_MAGIC):
        return _Given(name, data, None, has_lto_ir=True)
    try:
        code = dataclasses.replace(read(data), origin=name)
    except FormatError as error:
        if "LTO-IR" not in str(error):
            raise FormatError(str(error).replace("<bytes>", name, 1)) from None
        return _Given(name, data, None, has_lto_ir=True)
    is_text = may_be_ptx(data[:4096])  # which the linker takes only clean
    return _Given(name, None if is_text else data, code, any("LTO-IR" in reason for reason in code.unreadable))


def _best_images(code: CodeObject, architecture: str, formats: tuple[str, ...] | None = None) -> list[Image]:
    return [images[0] for images in ranked_images(code, architecture.rstrip("af"), formats=formats)]


def _refuse_repeats(given: Sequence[_Given], architecture: str) -> None:
    """nvJitLink 13.0 only prints these, and may then crash. An archive's members are linked only as they are needed."""
    homes: dict[str, str] = {}
    for each in given:
        if each.code and not each.is_archive:
            for name in sorted(set().union(*map(exported, _best_images(each.code, architecture)))):
                if name in homes:
                    symbol = printable(demangled_text(name))
                    raise CompileError(f"cannot link: both {homes[name]} and {each.name} define {symbol}")
                homes[name] = each.name


def _linked(given: Sequence[_Given], architecture: str, options: Sequence[str], *, as_ptx: bool) -> bytes:
    inputs = []
    for each in given:
        if each.data is not None:
            inputs.append(LinkInput(each.name, each.data))
        elif each.code:
            images = _best_images(each.code, architecture)
            inputs += [LinkInput(each.name, image.data + b"\0" * (image.format == "ptx")) for image in images]
    # Code for the chip's own features links only for that very target.
    if any(image.target == f"{architecture}a" for each in given if each.code for image in each.code.images):
        architecture += "a"
    flags = [f"-arch={architecture}", *["-lto"] * any(each.has_lto_ir for each in given), *["-ptx"] * as_ptx]
    return nvjitlink.link(inputs, [*flags, *options], "ptx" if as_ptx else "cubin")


def _as_ptx(given: Sequence[_Given], architecture: str, options: Sequence[str]) -> bytes:
    if all(each.has_lto_ir for each in given):
        return _linked(given, architecture, options, as_ptx=True)
    images: list[Image] = []
    members: list[Image] = []
    for each in given:
        if each.code is None:
            raise LoadError(f"{each.name} is LTO-IR, which gives the CPU device its PTX only if every object is")
        (members if each.is_archive else images).extend(_best_images(each.code, architecture, ("ptx",)))
    return joined_ptx(_with_needed(images, members) if images else members)


def _with_needed(images: list[Image], members: list[Image]) -> list[Image]:
    """As a linker does, take an archive's member only for a symbol that nothing taken so far defines."""
    offers = {id(image): exported(image, weakly=True) for image in (*images, *members)}
    taken = list(images)
    for image in taken:  # it grows
        for name in symbols_of(image).undefined:
            if not any(name in offers[id(each)] for each in taken):
                taken += [member for member in members if name in offers[id(member)]][:1]
    return taken
