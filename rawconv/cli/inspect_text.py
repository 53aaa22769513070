"""How `rawconv inspect` lays out its text."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator

from rawconv.abi.mangled import demangled_text
from rawconv.abi.signature import Dim3, Param, Signature
from rawconv.abi.spelling import spell
from rawconv.abi.types import BitField, Enumeration, Type
from rawconv.cli import common
from rawconv.objects import bytemap
from rawconv.objects.formats.ptx import MAX_PORTABLE_ALIGN
from rawconv.objects.image import CodeObject, Image, stated_kernels
from rawconv.objects.symbols import symbols_of
from rawconv.objects.variants import Variant, image_label
from rawconv.text import counted, printable, shortened

# Any file that includes libcu++ or Thrust gets dozens of their empty objects.
_LIBRARY_TAG = re.compile(r"_ZN\d+_INTERNAL_\w+?(4cuda3std|6thrust|4cute)")
_TYPE_WIDTH = 70
_NAME_WIDTH = 100
_VERSIONS = {"ptx": "ISA {}", "cubin": "ELF ABI {}", "hsaco": "code object v{}"}
_NUMBERS = (
    "offset",
    "size",
    "args",
    "bytes",
    "registers",
    "sgprs",
    "agprs",
    "shared",
    "lds",
    "stack",
    "spills",
    "warp",
)


def in_full(code_object: CodeObject, variants: list[Variant], with_variables: bool) -> Iterator[str]:
    """Paragraphs, to be printed as they come."""
    yield _heading(code_object)
    yield from _variables(code_object) if with_variables else ()
    yield from map(_variant, variants)


def summary(code_object: CodeObject, symbols: list[str], with_variables: bool) -> Iterator[str]:
    """A table for each target, with a row for each kernel."""
    yield _heading(code_object)
    yield from _variables(code_object) if with_variables else ()
    names = {symbol: printable(demangled_text(symbol)) for symbol in symbols}
    by_target: dict[str, list[Image]] = {}
    for image in code_object.images:
        by_target.setdefault(image_label(image), []).append(image)
    for target, images in by_target.items():
        kernels = [kernel for image in images for kernel in stated_kernels(image).values() if kernel.name in names]
        if kernels:
            yield f"{printable(target)}\n{_kernel_table(images[0], kernels, names)}"


def _variables(code_object: CodeObject) -> Iterator[str]:
    """Each once, however many targets have it."""
    found = [symbols_of(image) for image in code_object.images]
    rows: list[dict[str, object]] = [
        {"bytes": variable.size, "space": variable.space, "variable": printable(demangled_text(variable.name))}
        for variable in dict.fromkeys(variable for each in found for variable in each.variables)
        if variable.size > 1 or not _LIBRARY_TAG.match(variable.name)
    ]
    if rows:
        yield _table(rows)
    for damage in dict.fromkeys(each.damage for each in found if each.damage):
        yield f"variables could not be listed: {printable(damage)}"
    if undefined := dict.fromkeys(name for each in found for name in each.undefined):
        yield "undefined, until it is linked: " + ", ".join(printable(demangled_text(name)) for name in undefined)


def _kernel_table(image: Image, kernels: list[Signature], names: dict[str, str]) -> str:
    """Thousands of kernels share a few layouts and resources, so each such row is laid out once."""
    keys = [(id(k.params), id(k.resources), k.max_threads, k.required_block, k.cluster) for k in kernels]
    distinct = dict(zip(keys, kernels, strict=True))
    sizes = {}
    for kernel in {id(kernel.params): kernel for kernel in distinct.values()}.values():
        size = kernel.size
        sizes[id(kernel.params)] = {"args": len(kernel.explicit), "bytes": "?" if size is None else size}
    rows = [{**sizes[id(kernel.params)], **_resources(image, kernel)} for kernel in distinct.values()]
    header, *lines = _table(rows).split("\n")
    width = max(map(len, [header, *lines]))
    starts = {key: line.ljust(width + 2) for key, line in zip(distinct, lines, strict=True)}
    named = [starts[key] + names[kernel.name] for key, kernel in zip(keys, kernels, strict=True)]
    return "\n".join([f"{header:{width}}  kernel", *named])


def _heading(code_object: CodeObject) -> str:
    images: Counter[tuple[str, str]] = Counter()
    kernels: Counter[tuple[str, str]] = Counter()
    for image in code_object.images:
        key = image_label(image), _VERSIONS[image.format].format(image.version)
        images[key] += 1
        kernels[key] += len(image.kernels)
    lines = [f"{code_object.origin}: {counted(len(code_object.images), 'image')}"]
    for (name, version), count in images.items():
        where = f" in {count} images" if count > 1 else ""
        lines.append(f"  {printable(name)} ({version}): {counted(kernels[name, version], 'kernel')}{where}")
    return "\n".join(lines)


def _table(rows: list[dict[str, object]]) -> str:
    """Indented, and without the columns that no row has a value for."""
    titles = [title for title in rows[0] if any(row[title] is not None for row in rows)]
    cells = [["-" if row[title] is None else row[title] for title in titles] for row in rows]
    return "  " + common.table(titles, cells, right=_NUMBERS).replace("\n", "\n  ")


def _shape(shape: Dim3 | None) -> str | None:
    return shape and "x".join(map(str, shape))


def _resources(image: Image, signature: Signature) -> dict[str, object]:
    used = signature.resources
    is_amd = image.format == "hsaco"
    return {
        "block": _shape(signature.required_block) or (f"<= {signature.max_threads}" if signature.max_threads else None),
        "cluster": _shape(signature.cluster),
        "registers": used.registers,
        "sgprs": used.scalar_registers,
        "agprs": used.accumulator_registers,
        "lds" if is_amd else "shared": used.shared,
        "stack": used.stack,
        "spills": used.spills,
        "warp": used.warp_size if is_amd else None,
    }


def _variant(variant: Variant) -> str:
    signature = variant.signature
    lines = [printable(signature.demangled)]
    if signature.demangled != signature.name:
        lines.append(f"  symbol {printable(signature.name)}")
    builds = [{"image": image_label(image), **_resources(image, build)} for image, build in variant.builds]
    lines.append(_table(list({tuple(row.values()): row for row in builds}.values())))
    if triton := signature.triton:
        scratch = f", scratch bytes a block {', '.join(map(str, triton.scratch))}" if any(triton.scratch) else ""
        lines.append(f"  Triton: {triton.block[0]} threads, {triton.shared} bytes of dynamic shared memory{scratch}")
    if signature.params:
        lines += ["", _table(_argument_rows(signature)), "", textwrap.indent(bytemap.draw(signature), "  ")]
    lines += [f"  note: {printable(note)}" for note in signature.remarks]
    return "\n".join([*lines, f"  {_size_in_words(signature)}"])


def _argument_rows(signature: Signature) -> list[dict[str, object]]:
    gaps = {span.offset + span.size: span for span in bytemap.padding(signature)}
    rows: list[dict[str, object]] = []
    for name, param in zip(bytemap.labels(signature), signature.params, strict=True):
        if param.offset is not None and (gap := gaps.pop(param.offset, None)):
            rows.append({"offset": gap.offset, "size": gap.size, "name": "(padding)", "type": "", "type from": ""})
        type_, source = _type_in_words(param.type), str(param.type_source)
        if param.hidden or param.is_automatic:
            type_, source = "(hidden: the runtime fills it)" if param.hidden else "(rawconv fills it)", ""
        elif param.declared and param.type_source in ("object", "size only"):
            type_ += f" ({param.declared})"
        if param.multiple_of > 1:
            type_ += f", a multiple of {param.multiple_of}"
        if param.offset is None and (param.align or 0) > MAX_PORTABLE_ALIGN:
            type_ += f", aligned {param.align}"
        offset = "?" if param.offset is None else param.offset
        name, type_ = shortened(name, _TYPE_WIDTH), shortened(type_, _TYPE_WIDTH)
        rows.append({"offset": offset, "size": param.size, "name": name, "type": type_, "type from": source})
        rows += _field_rows(param)
    return rows


def _field_rows(param: Param) -> Iterator[dict[str, object]]:
    for field in bytemap.leaves(param.type):
        offset = f"+{field.offset}" if param.offset is None else param.offset + field.offset
        name, type_ = shortened(f"  .{field.name}", _NAME_WIDTH), shortened(_type_in_words(field.type), _TYPE_WIDTH)
        yield {"offset": offset, "size": field.type.size, "name": name, "type": type_, "type from": ""}


def _type_in_words(kind: Type) -> str:
    if isinstance(kind, BitField):
        return f"{spell(kind)}, from bit {kind.shift}"
    return f"{spell(kind)} (enum {kind.name})" if isinstance(kind, Enumeration) else spell(kind)


def _size_in_words(signature: Signature) -> str:
    size, segment = signature.size, signature.segment_size
    if size is None:
        return "An offset shown as ? depends on the target. Inspect a cubin to see it."
    hidden = f"; the runtime fills the rest of {segment}" if segment and segment > size else ""
    return f"Pass {counted(size, 'byte')}{hidden}."
