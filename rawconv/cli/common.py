"""Printing for every command: results to standard output, all else to standard error, and text stays text."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import click

_SECONDS_BETWEEN_LOG_LINES = 5.0

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
device_option = click.option(
    "--device",
    metavar="NAME",
    help="cuda, cuda:1, hip, cpu or cpu:gfx942. The default is RAWCONV_DEVICE, else the first GPU.",
)


def safe(text: object, *, keep_newlines: bool = False) -> str:
    """The text with control and other unprintable characters escaped, so that it cannot drive a terminal."""
    text = str(text)
    if (text.replace("\n", "") if keep_newlines else text).isprintable():
        return text
    kept = "\n\t" if keep_newlines else ""
    return "".join(char if char.isprintable() or char in kept else ascii(char)[1:-1] for char in text)


def _write(text: object, *, err: bool) -> None:
    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", None) or "utf-8"
    click.echo(safe(text, keep_newlines=True).encode(encoding, "backslashreplace").decode(encoding), err=err)


def echo(text: object = "") -> None:
    """Print a result."""
    _write(text, err=False)


def note(text: object) -> None:
    """Print a note or an error."""
    _write(text, err=True)


def explain(error: BaseException, subject: str | None = None) -> None:
    """Print an error with its notes, which `str` leaves out."""
    heading = type(error).__name__ if subject is None else f"{type(error).__name__}: {safe(subject)}"
    note("\n  ".join([f"{heading}: {error}", *getattr(error, "__notes__", ())]))


def _json_ready(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_ready(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN or infinity
    return _json_ready(value.tolist()) if hasattr(value, "tolist") else value


def print_json(value: Any) -> None:
    click.echo(json.dumps(_json_ready(value), indent=2))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()) -> str:
    """Aligned columns, never wrapped or cut, so that grep works. Those named in `right` align to the right."""
    lines = [list(header), *([safe(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligners = [str.rjust if title in right else str.ljust for title in header]
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligners, line, widths, strict=True)).rstrip()
        for line in lines
    )


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.3g} PiB"


@contextlib.contextmanager
def progress(total: int | None = None) -> Iterator[Callable[[str], None]]:
    """Yield a function to call with each item's name as work on it starts.

    A terminal gets a bar that vanishes at the end, and a log gets a line every few seconds.
    """
    with (_bar if sys.stderr.isatty() else _log_lines)(total) as start:
        yield start


@contextlib.contextmanager
def _bar(total: int | None) -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        done = 0

        def start(name: str) -> None:
            nonlocal done
            bar.update(task, description=safe(name), completed=done)
            done += 1

        yield start


@contextlib.contextmanager
def _log_lines(total: int | None) -> Iterator[Callable[[str], None]]:
    started, last_line = 0, time.monotonic()

    def start(name: str) -> None:
        nonlocal started, last_line
        started += 1
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LOG_LINES:
            note(f"[{started}/{total or '?'}] {safe(name)}")
            last_line = time.monotonic()

    yield start
