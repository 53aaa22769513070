"""Atomic writes and the disk cache."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rawconv.errors import ArgumentError

_DIGEST_SIZE = hashlib.sha256().digest_size


@contextlib.contextmanager
def atomic_writer(path: str | os.PathLike[str], *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a file that appears at `path`, whole, only when the block ends without an error.

    Only its owner can read a private one.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:200]}.{os.urandom(6).hex()}.partial")
    try:
        file = open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666))  # noqa: SIM115
    except OSError as error:
        raise ArgumentError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise ArgumentError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(data)


def cache_folder() -> Path:
    """RAWCONV_CACHE if it is set, else the user's cache folder."""
    if chosen := os.environ.get("RAWCONV_CACHE"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("rawconv")


def cache_key(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()


def cache_read(section: str, key: str) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    try:
        stored = (cache_folder() / section / key).read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return data if hashlib.sha256(data).digest() == checksum else None


def cache_write(section: str, key: str, data: bytes) -> None:
    """Store an entry behind its SHA-256. A cache that cannot be written costs only time, so that is no error."""
    folder = cache_folder() / section
    with contextlib.suppress(OSError, ArgumentError):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / key, hashlib.sha256(data).digest() + data)
