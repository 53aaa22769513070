"""A file's kernels across its images: those that a query means, grouped by layout."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import get_args

from rawconv.abi.signature import Signature, TypeSource
from rawconv.errors import ArgumentError, LoadError
from rawconv.objects.image import CodeObject, Image
from rawconv.objects.lookup import describe_missing, match_symbols
from rawconv.objects.selection import best_images
from rawconv.text import shortened

_TARGET = re.compile(r"sm_\d{2,3}[af]?|gfx\d[\w-]+(:(xnack|sramecc)[+-])*")
_INFORMATION = {source: rank for rank, source in enumerate(reversed(get_args(TypeSource)))}


@dataclass(frozen=True)
class Variant:
    """One layout of one kernel, and every image that has it."""

    signature: Signature  # the build that knows most about the types
    builds: tuple[tuple[Image, Signature], ...]

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(image_label(image) for image, _ in self.builds))


def image_label(image: Image) -> str:
    return f"{image.format} {image.target}"


def for_target(code_object: CodeObject, target: str | None) -> CodeObject:
    """Only the images built for exactly this target, else those that a device of it would load."""
    if target is None:
        return code_object
    images = [image for image in code_object.images if image.target == target]
    if not images and not (isinstance(target, str) and _TARGET.fullmatch(target)):
        raise ArgumentError(f"{target!r} is not a target. Targets look like sm_90, sm_90a, gfx942 or gfx90a:xnack-")
    return replace(code_object, images=tuple(images or best_images(code_object, target)))


def all_symbols(code_object: CodeObject) -> list[str]:
    return list(dict.fromkeys(symbol for image in code_object.images for symbol in image.kernels))


def select_symbols(code_object: CodeObject, query: str | None) -> list[str]:
    """The symbols that the query means, or all of them."""
    symbols = all_symbols(code_object)
    if query is None:
        return symbols
    if found := match_symbols(symbols, query, code_object.aliases):
        return found
    raise LoadError(describe_missing(symbols, query, code_object.origin))


def variants(code_object: CodeObject, symbols: Iterable[str]) -> list[Variant]:
    groups: dict[str, dict[object, list[tuple[Image, Signature]]]] = {symbol: {} for symbol in symbols}
    for image in code_object.images:
        for symbol in image.kernels:
            if symbol in groups:
                signature = image.kernels[symbol]
                layout = (image.format == "hsaco", *((p.offset, p.size, p.hidden, p.kind) for p in signature.params))
                groups[symbol].setdefault(layout, []).append((image, signature))
    return [
        Variant(max((signature for _, signature in builds), key=_information), tuple(builds))
        for layouts in groups.values()
        for builds in layouts.values()
    ]


def placed_variants(candidates: list[Variant]) -> list[Variant]:
    """Those whose offsets are all known, with layouts that differ only in hidden arguments merged."""
    merged: dict[object, Variant] = {}
    for variant in candidates:
        signature = variant.signature
        if signature.size is not None:
            key = (signature.name, *((param.offset, param.size) for param in signature.explicit))
            known = merged.get(key)
            merged[key] = variant if known is None else replace(known, builds=known.builds + variant.builds)
    placed_symbols = {variant.signature.name for variant in merged.values()}
    for variant in candidates:
        if variant.signature.name not in placed_symbols:
            raise LoadError(
                f"{shortened(variant.signature.demangled)} has an argument aligned above 16 bytes, "
                "whose offset depends on the target, and PTX does not give it.\n"
                "  Use a cubin for the target: ptxas -arch=sm_90 kernel.ptx -o kernel.cubin"
            )
    return list(merged.values())


def _information(signature: Signature) -> int:
    return sum(_INFORMATION[param.type_source] + (param.name is not None) for param in signature.params)
