"""A user's headers, and what tells whether they have changed."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rawconv import storage
from rawconv.errors import ArgumentError
from rawconv.runtime.core.flags import define_flags, several
from rawconv.text import decode, printable

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n]+)[">]|(\w))', re.MULTILINE)
_HEADER_SUFFIXES = frozenset({".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".def"})


@dataclass(frozen=True)
class Headers:
    paths: tuple[Path, ...]
    folders: tuple[Path, ...]
    defines: tuple[str, ...]  # as the compilers' flags

    @classmethod
    def of(
        cls, header: Paths, include_dirs: Iterable[str | os.PathLike[str]], defines: Mapping[str, Any] | None
    ) -> "Headers":
        folders = tuple(_path(folder, "an include folder").absolute() for folder in several(include_dirs))
        if missing := [folder for folder in folders if not os.path.isdir(folder)]:
            raise ArgumentError(f"the include folder {printable(str(missing[0]))} does not exist")
        names = header if isinstance(header, list | tuple) and header else [header]
        paths = tuple(_find(_path(name, "a header"), folders) for name in names)
        return cls(paths, folders, tuple(define_flags(defines or {})))

    def __str__(self) -> str:
        return printable(", ".join(path.name for path in self.paths))

    @property
    def flags(self) -> list[str]:
        return [*self.defines, *(f"-I{folder}" for folder in self._searched)]

    @property
    def _searched(self) -> list[Path]:
        return list(dict.fromkeys([*self.folders, *(path.parent for path in self.paths)]))

    def as_utf8(self, folder: Path) -> Iterator[Path]:
        """Each header, or a copy in `folder` of one that is saved in an encoding that compilers do not read."""
        for number, path in enumerate(self.paths):
            data = path.read_bytes()
            if b"\0" in data:
                path = folder / f"{number}_{path.name}"
                path.write_text(decode(data), encoding="utf-8", newline="")
            yield path

    @property
    def texts(self) -> Iterable[str]:
        """Of the headers, and of every file of the user's that they may include."""
        return self._reached.values()

    @functools.cached_property
    def fingerprint(self) -> str:
        parts = [part for path, text in self._reached.items() for part in (os.fsencode(path), text)]
        if any(macro for text in self.texts for _, macro in _INCLUDE.findall(text)):
            parts += self._listing()  # a macro may name any file
        return storage.cache_key(*map(os.fsencode, [*self.flags, *map(str, self.paths)]), *parts)

    @functools.cached_property
    def _reached(self) -> dict[str, str]:
        texts: dict[str, str] = {}
        tried: set[tuple[Path, str]] = set()
        pending = [os.path.realpath(path) for path in self.paths]
        while pending:
            path = pending.pop()
            if path in texts or not os.access(path, os.R_OK):
                continue
            texts[path] = decode(Path(path).read_bytes())
            for name, _ in _INCLUDE.findall(texts[path]):
                places = {(folder, name) for folder in (Path(path).parent, *self._searched)} - tried
                tried |= places
                pending += sorted(
                    os.path.realpath(folder / name) for folder, _ in places if os.path.isfile(folder / name)
                )
        return texts

    def _listing(self) -> Iterator[bytes]:
        beside = [path for header in self.paths for path in header.parent.iterdir()]
        for path in sorted([*beside, *(path for folder in self.folders for path in folder.rglob("*"))]):
            if path.suffix in _HEADER_SUFFIXES and path.is_file():
                status = path.stat()
                yield os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")


def _path(given: Any, what: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(f"got {type(given).__name__} as {what}, expected a path")
    if re.search(r'[\n\0";{]', os.fspath(given)):
        raise ArgumentError(f"got text as {what}, expected a path. Text goes in the prototype")
    return Path(given)


def _find(header: Path, folders: Sequence[Path]) -> Path:
    for path in (header, *(folder / header for folder in folders)):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            return path.absolute()
    raise ArgumentError(
        f"the header {printable(str(header))} does not exist" + ", here or in an include folder" * bool(folders)
    )
