"""`rawconv inspect`."""

import contextlib
import functools
import gc
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from rawconv.cli import common, header_options, inspect_text
from rawconv.errors import ArgumentError, LoadError
from rawconv.objects.image import CodeObject, described
from rawconv.objects.limits import MAX_SEGMENT_BYTES
from rawconv.objects.lookup import find_kernel
from rawconv.objects.reader import Options, read_file
from rawconv.objects.variants import Variant, for_target, select_symbols, variants

_MOST_KERNELS_IN_FULL = 16
_MOST_REASONS = 10
_CAPTURE = b"\x89RCAP"
_LIBRARY_BYTES = 16 << 20
_SLOW_FILE_BYTES = 128 << 20
_MAX_BUFFER_BYTES = 4 * MAX_SEGMENT_BYTES


@click.command("inspect")
@click.argument("file")
@click.argument("kernel", required=False)
@click.option("--target", metavar="TARGET", help="Only the images for this target, such as sm_90 or gfx942:xnack-.")
@click.option("--full", is_flag=True, help=f"Show every layout, even for more than {_MOST_KERNELS_IN_FULL} kernels.")
@click.option("--search-data", is_flag=True, help="Search all of a large host binary's data for embedded objects.")
@click.option("--buffer", metavar="FILE", help="Explain the packed arguments in this file (- for standard input).")
@click.option("--hex", "hex_text", metavar="BYTES", help="Explain these packed arguments, given as hex digits.")
@click.option("--prototype", metavar="TEXT", help="Check a C prototype. With other options, it supplies the types.")
@header_options.options
@click.option("--struct", metavar="FILE.py:NAME", help="Run this Python file, and check its ctypes Structure or dtype.")
@click.option("--emit", type=click.Choice(["c", "python"]), help="Write the caller's side: a header or a typed module.")
@click.option("-o", "--output", metavar="FILE", help="Where --emit writes. The default is standard output.")
@common.json_option
def command(
    file: str,
    kernel: str | None,
    target: str | None,
    full: bool,
    search_data: bool,
    buffer: str | None,
    hex_text: str | None,
    prototype: str | None,
    header: tuple[str, ...],
    include_dirs: tuple[str, ...],
    defines: dict[str, str | None],
    struct: str | None,
    emit: str | None,
    output: str | None,
    as_json: bool,
) -> None:
    """Show the targets, kernels, argument layouts and resources in FILE.

    FILE is PTX, a cubin, a fatbin, an HSACO, an offload bundle, a host binary that embeds them, or a capture. KERNEL
    is a symbol, a demangled name or a pattern such as 'gemm*'. Exits with 1 if a buffer, prototype or struct looks
    wrong.
    """
    if sum(option is not None for option in (buffer, hex_text, struct, emit)) > 1:
        raise click.UsageError("give only one of --buffer, --hex, --struct and --emit")
    if output is not None and emit is None:
        raise click.UsageError("--output needs --emit")
    header_options.check_used(header, include_dirs, defines)
    # A library makes millions of objects and no cycles, so collecting would only cost time.
    gc.disable()
    click.get_current_context().call_on_close(gc.enable)
    requests = (kernel, target, buffer, hex_text, prototype, struct, emit, header or None)
    is_overview = not full and not as_json and all(request is None for request in requests)
    if _is_capture(file):
        from rawconv.cli import inspect_capture

        code_object = inspect_capture.read(file, show=not as_json and all(each is None for each in requests[2:]))
    else:
        code_object = _read(file, search_data, is_overview)
    for reason in code_object.unreadable[:_MOST_REASONS]:
        common.note(f"unreadable: {common.safe(reason)}")
    if len(code_object.unreadable) > _MOST_REASONS:
        common.note(f"unreadable: {len(code_object.unreadable) - _MOST_REASONS} more, which --json lists")
    if code_object.unsearched:
        common.note(
            f"note: {common.byte_size(code_object.unsearched)} of data may embed more objects: see --search-data"
        )
    code_object = for_target(code_object, target)
    symbols = select_symbols(code_object, kernel)

    # Finding them unpacks each image again, which would slow a library's listing.
    with_variables = full or not os.path.isfile(file) or os.path.getsize(file) <= _LIBRARY_BYTES
    keywords: dict[str, Any] = {} if prototype is None else {"prototype": prototype}  # for module.kernel
    if header:
        code_object, keywords = _with_header(code_object, symbols, kernel, prototype, header, include_dirs, defines)
        prototype = None
        with common.progress() as start:  # CUTLASS's headers take half a minute
            for image in code_object.images:
                for symbol in sorted(set(symbols).intersection(image.kernels)):
                    start(f"compiling the header for {image.target}")
                    image.kernels.get(symbol)

    if emit:
        _emit(code_object, symbols, kernel, prototype, keywords, emit, output, as_json)
    elif buffer is not None or hex_text is not None:
        data = _read_buffer(buffer) if buffer is not None else _parse_hex(hex_text or "")
        _check(_one_kernel(code_object, symbols, kernel), data, prototype, as_json)
    elif struct is not None:
        _check(_one_kernel(code_object, symbols, kernel), _import_layout(struct), prototype, as_json)
    elif prototype is not None:
        _check(_one_kernel(code_object, symbols, kernel), prototype, None, as_json)
    elif as_json:
        from rawconv.objects.records import json_listing

        brief = not full and not header and len(symbols) > _MOST_KERNELS_IN_FULL and _has_debug_information(code_object)
        if brief:
            common.note("note: debug information is left unread: name a kernel, or pass --full")
        for piece in json_listing(code_object, None if kernel is None else set(symbols), with_variables, brief=brief):
            click.echo(piece, nl=False)
    elif full or len(symbols) <= _MOST_KERNELS_IN_FULL:
        _print_paragraphs(inspect_text.in_full(code_object, variants(code_object, symbols), with_variables))
    else:
        _print_paragraphs(inspect_text.summary(code_object, symbols, with_variables))
        common.note("Name a kernel, or pass --full, to see argument layouts.")
    is_listing = all(request is None for request in (emit, buffer, hex_text, struct, prototype))
    if is_listing and (full or len(symbols) <= _MOST_KERNELS_IN_FULL):
        _warn_of_missing_waits(code_object, symbols)


def _warn_of_missing_waits(code_object: CodeObject, symbols: list[str]) -> None:
    if any(image.format == "hsaco" for image in code_object.images):
        from rawconv.cpu.amdgpu import lint

        for line in lint.missing_waits(code_object, symbols):
            common.note(line)


def _is_capture(file: str) -> bool:
    with contextlib.suppress(OSError), open(file if os.path.isfile(file) else os.devnull, "rb") as opened:
        return opened.read(len(_CAPTURE)) == _CAPTURE
    return False


def _read(file: str, search_data: bool, is_overview: bool) -> CodeObject:
    size = os.path.getsize(file) if os.path.isfile(file) else 0
    brief = is_overview and size > _LIBRARY_BYTES
    with common.progress() if size > _SLOW_FILE_BYTES else contextlib.nullcontext() as on_image:
        code_object = read_file(file, Options(search_data, mapped=True, skip_assembled_ptx=brief, on_image=on_image))
    if brief and any(image.format == "cubin" for image in code_object.images):
        common.note("note: PTX that has a cubin of the same target beside it is left out: see --full or --json")
    return code_object


def _has_debug_information(code_object: CodeObject) -> bool:
    return any(getattr(image.kernels, "describe", None) for image in code_object.images)


def _with_header(
    code_object: CodeObject,
    symbols: list[str],
    query: str | None,
    prototype: str | None,
    header: tuple[str, ...],
    include_dirs: tuple[str, ...],
    defines: dict[str, str | None],
) -> tuple[CodeObject, dict[str, Any]]:
    """Also what `module.kernel` needs to find the same types. Of several kernels, the header may describe only some."""
    from rawconv.runtime import headers

    found = headers.Headers.of(header, include_dirs, defines)
    paths = {"header": list(map(str, found.paths)), "include_dirs": list(map(str, found.folders))}
    keywords = {"prototype": prototype, **paths, "defines": defines}
    if len(symbols) > 1 and prototype is None:
        return headers.with_header(code_object, header, include_dirs=include_dirs, defines=defines), keywords
    _one_kernel(code_object, symbols, query)
    describe = functools.partial(headers.describe, headers=found, prototype=prototype)
    images = [described(image, functools.partial(describe, target=image.target)) for image in code_object.images]
    return replace(code_object, images=tuple(images)), keywords


def _print_paragraphs(paragraphs: Iterator[str]) -> None:
    for number, paragraph in enumerate(paragraphs):
        if number:
            common.echo()
        common.echo(paragraph)


def _one_kernel(code_object: CodeObject, symbols: list[str], query: str | None) -> list[Variant]:
    found = variants(code_object, symbols)
    find_kernel(
        {v.signature.name: v.signature for v in found}, query if len(symbols) > 1 else None, origin=code_object.origin
    )
    return found


def _check(candidates: list[Variant], what: Any, prototype: str | None, as_json: bool) -> None:
    """Hold `what` against each layout that the kernel has."""
    from rawconv.objects.explain import explain

    candidates = [variant for variant in candidates if variant.signature.size is not None] or candidates
    results = [(variant, explain(variant.signature, what, prototype=prototype)) for variant in candidates]
    passed = all(explanation for _, explanation in results)
    if as_json:
        checks = [{"targets": variant.targets, **explanation.as_dict()} for variant, explanation in results]
        common.print_json({"passed": passed, "checks": checks})
    else:
        common.echo("\n\n".join(f"{', '.join(variant.targets)}: {explanation}" for variant, explanation in results))
    if not passed:
        raise click.exceptions.Exit(1)


def _emit(
    code_object: CodeObject,
    symbols: list[str],
    query: str | None,
    prototype: str | None,
    keywords: dict[str, Any],
    language: str,
    output: str | None,
    as_json: bool,
) -> None:
    from rawconv.objects.emit.c_header import emit_c
    from rawconv.objects.emit.python_module import emit_python

    if not symbols:
        raise LoadError(f"{code_object.origin} has no kernels")
    if prototype is None:
        chosen = variants(code_object, symbols)
    else:
        from rawconv.abi.c.prototype import apply

        chosen = [replace(v, signature=apply(v.signature, prototype)) for v in _one_kernel(code_object, symbols, query)]
    origin = os.path.basename(code_object.origin)
    text = emit_c(chosen, origin) if language == "c" else emit_python(chosen, origin, keywords)
    if output is not None:
        from rawconv.storage import write_atomically

        write_atomically(output, text.encode())
    elif as_json:
        common.print_json({"language": language, "source": text})
    else:
        common.echo(text.rstrip("\n"))


def _read_buffer(path: str) -> bytes:
    with click.open_file(path, "rb") as file:
        data: bytes = file.read(_MAX_BUFFER_BYTES + 1)
    if len(data) > _MAX_BUFFER_BYTES:
        raise ArgumentError(f"{path} is no argument buffer: it is longer than {_MAX_BUFFER_BYTES} bytes")
    if data.endswith(b"\n") and data.isascii() and "".join(data.decode().split()).isprintable():
        raise ArgumentError(f"{path} is text. --buffer takes the raw bytes, and --hex takes what `xxd -p` prints")
    return data


def _parse_hex(text: str) -> bytes:
    words = [word.removeprefix("0x") for word in text.replace(",", " ").replace(":", " ").split()]
    try:
        return bytes.fromhex(" ".join(words))
    except ValueError:
        raise ArgumentError(
            "--hex takes pairs of hex digits in memory order, as `xxd -p` prints: '0000803f 00000000'"
        ) from None


def _import_layout(reference: str) -> Any:
    import runpy

    path, _, name = reference.rpartition(":")
    if not path:
        raise ArgumentError(f"--struct takes FILE.py:NAME, not {reference!r}")
    try:
        namespace = runpy.run_path(path)
    except Exception as error:  # the user's own code, which may raise anything
        raise ArgumentError(f"running {path} failed: {type(error).__name__}: {error}") from None
    if name not in namespace:
        raise ArgumentError(f"{path} defines no {name!r}")
    return namespace[name]
