"""Which of a file's images a device should load."""

import re
from collections.abc import Collection

from rawconv.errors import LoadError
from rawconv.objects.amd_targets import GENERIC_TARGETS, parse_target
from rawconv.objects.image import CodeObject, Image

_SM = re.compile(r"sm_(\d+)(\d)([af]?)")
_SPECIFICITY = {"": 0, "f": 1, "a": 2}
_RENAMED = {(10, 1): (11, 0)}  # CUDA 13 calls sm_101 sm_110; it never shared a family with sm_100
_SHOWN_REASONS = 3

_Rank = tuple[int, ...]


def suits(image: Image, target: str) -> bool:
    """Whether a device of this target ("sm_90", "gfx942:sramecc+:xnack-") can run the image."""
    return _rank(image, target) is not None


def ranked_images(
    code_object: CodeObject, target: str, *, formats: Collection[str] | None = None, any_chip: bool = False
) -> list[list[Image]]:
    """For each translation unit that has any, the images that suit the target, best first.

    With `any_chip`, PTX for other chips comes last, the earliest first.
    """
    units: dict[int, list[tuple[_Rank, Image]]] = {}
    for image in code_object.images:
        rank = _rank(image, target) if formats is None or image.format in formats else None
        if rank is None and any_chip and image.format == "ptx" and (built := _SM.fullmatch(image.target)):
            rank = (-1, -int(built[1]), -int(built[2]))
        if rank is not None:
            units.setdefault(image.unit, []).append((rank, image))
    if not units:
        raise LoadError(_why_none(code_object, target, formats))
    return [[image for _, image in sorted(ranked, key=lambda pair: pair[0], reverse=True)] for ranked in units.values()]


def best_images(code_object: CodeObject, target: str, *, formats: Collection[str] | None = None) -> list[Image]:
    """The best image of each translation unit."""
    return [images[0] for images in ranked_images(code_object, target, formats=formats)]


def _rank(image: Image, target: str) -> _Rank | None:
    return _rank_amd(image.target, target) if image.format == "hsaco" else _rank_nvidia(image, target)


def _rank_nvidia(image: Image, target: str) -> _Rank | None:
    """Machine code before PTX, then the nearest target, then the most specific."""
    built, device = _SM.fullmatch(image.target), _SM.fullmatch(target)
    if built is None or device is None:
        return None
    version, suffix = (int(built[1]), int(built[2])), built[3]
    device_version = (int(device[1]), int(device[2]))
    if suffix or image.format == "cubin":
        version, device_version = _RENAMED.get(version, version), _RENAMED.get(device_version, device_version)
        fits = version == device_version if suffix == "a" else version[0] == device_version[0]
    else:
        fits = True
    if not fits or version > device_version:
        return None
    return (image.format == "cubin", *version, _SPECIFICITY[suffix])


def _rank_amd(built_for: str, target: str) -> _Rank | None:
    """The processor's own build before a generic one, then the one that fixes more features."""
    built, device = parse_target(built_for), parse_target(target)
    exact = built.processor == device.processor
    if not exact and device.processor not in GENERIC_TARGETS.get(built.processor, ()):
        return None
    if any(device.features.get(feature, setting) != setting for feature, setting in built.features.items()):
        return None
    confirmed = len(built.features.keys() & device.features.keys())
    return (exact, confirmed - len(built.features), confirmed)


def _why_none(code_object: CodeObject, target: str, formats: Collection[str] | None) -> str:
    held = ", ".join(dict.fromkeys(f"{image.format} {image.target}" for image in code_object.images))
    wanted = f"{' or '.join(formats)} image" if formats else "image"
    lines = [f"{code_object.origin} has no {wanted} that runs on {target}. It holds: {held or 'nothing'}."]
    if {image.format == "hsaco" for image in code_object.images} == {not target.startswith("gfx")}:
        lines.append("Those are for the other vendor's GPUs.")
    elif formats and list(formats) == ["ptx"]:
        lines.append(f"The CPU device runs only PTX. Build some with: nvcc -ptx -arch={target}")
    else:
        lines.append(
            f"Build it for {target}"
            + ("." if target.startswith("gfx") else ", or add PTX for that or an older target.")
        )
    lines += [f"Unreadable: {reason}" for reason in code_object.unreadable[:_SHOWN_REASONS]]
    return "\n  ".join(lines)
