"""Code object v2's YAML metadata, turned into the form that later versions use."""

import re
from typing import Any

from rawconv.errors import FormatError
from rawconv.objects.formats.binary import align_up
from rawconv.objects.limits import MAX_YAML_BYTES

_WHAT = "HSACO: the YAML metadata"
_MAX_DEPTH = 32
_CODE_PROPERTIES = {
    "KernargSegmentSize": ".kernarg_segment_size",
    "GroupSegmentFixedSize": ".group_segment_fixed_size",
    "PrivateSegmentFixedSize": ".private_segment_fixed_size",
    "WavefrontSize": ".wavefront_size",
    "NumSGPRs": ".sgpr_count",
    "NumVGPRs": ".vgpr_count",
    "MaxFlatWorkGroupSize": ".max_flat_workgroup_size",
    "NumSpilledSGPRs": ".sgpr_spill_count",
    "NumSpilledVGPRs": ".vgpr_spill_count",
}


def read_v2_metadata(note: memoryview) -> dict[str, Any]:
    document = _typed(_load(note), dict, "the document")
    return {"amdhsa.kernels": [_kernel(entry) for entry in _typed(document.get("Kernels") or [], list, "Kernels")]}


def _load(note: memoryview) -> Any:
    import yaml

    if len(note) > MAX_YAML_BYTES:
        raise FormatError(f"{_WHAT} has {len(note)} bytes, and the limit is {MAX_YAML_BYTES}")
    text = bytes(note).rstrip(b"\0")
    # The base loader keeps every scalar a string, so an argument named `n`, `on` or `null` keeps its name.
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                raise FormatError(f"{_WHAT} is nested too deeply, or uses aliases")
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise FormatError(f"{_WHAT} is malformed" + (f" at line {mark.line + 1}" if mark else "")) from None


def _typed(value: Any, kind: type, key: str) -> Any:
    if not isinstance(value, kind):
        raise FormatError(f"{_WHAT}: {key} is missing or malformed")
    return value


def _number(value: Any, key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}|0x[0-9a-fA-F]{1,16}", _typed(value, str, key)):
        raise FormatError(f"{_WHAT}: {key} is not a number")
    return int(value, 16 if value.startswith("0x") else 10)


def _kernel(entry: Any) -> dict[str, Any]:
    properties = _typed(_typed(entry, dict, "a kernel").get("CodeProps") or {}, dict, "CodeProps")
    kernel: dict[str, Any] = {".name": entry.get("Name"), ".vgpr_spill_count": 0, ".args": _arguments(entry)}
    kernel.update({new: _number(properties[old], old) for old, new in _CODE_PROPERTIES.items() if old in properties})
    if shape := _typed(entry.get("Attrs") or {}, dict, "Attrs").get("ReqdWorkGroupSize"):
        kernel[".reqd_workgroup_size"] = [_number(n, "ReqdWorkGroupSize") for n in _typed(shape, list, "Attrs")]
    return kernel


def _arguments(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """v2 gives each argument's alignment and no offset."""
    arguments = []
    end = 0
    for argument in _typed(entry.get("Args") or [], list, "Args"):
        size = _number(_typed(argument, dict, "an argument").get("Size"), "Size")
        offset = align_up(end, _number(argument.get("Align"), "Align") or 1)
        end = offset + size
        kind = re.sub(r"(?<!^)(?=[A-Z])", "_", _typed(argument.get("ValueKind"), str, "ValueKind")).lower()
        names = {".name": argument.get("Name"), ".type_name": argument.get("TypeName")}
        arguments.append({".offset": offset, ".size": size, ".value_kind": kind, **names})
    return arguments
