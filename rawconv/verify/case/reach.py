"""All the device memory that some addresses reach, through any pointers that are stored in it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rawconv.abi.addresses import ADDRESSES, USUAL_MAPPINGS
from rawconv.drivers.backend import Backend
from rawconv.runtime.core.memory import readable
from rawconv.runtime.interop import pools
from rawconv.verify.case import POINTER_SIZE, Bytes

DEFAULT_LIMIT = 1 << 30
_TWO_INTEGERS = 1 << 40
_NEIGHBOURHOOD_BITS = 36  # in bulk data, a word at an unusual address counts only this near to memory that is known
_GRAIN_BITS = 8  # allocations are aligned to this, so one question answers for its words
_MOST_QUESTIONS = 1 << 14


@dataclass(eq=False)
class Piece:
    start: int
    size: int
    variable: str | None = None

    @property
    def end(self) -> int:
        return self.start + self.size


def may_be_address(word: int, *, is_typed: bool = False) -> bool:
    """CUDA's pools lie so low that two small integers can spell an address there, so more is asked of those."""
    return word in ADDRESSES and (is_typed or word >= _TWO_INTEGERS or not word % 4)


def words_of(data: Bytes, start: int) -> tuple[NDArray[np.uint64], int]:
    """A view of the aligned words of memory that lies at `start`, and the offset of the first."""
    first = min(-start % POINTER_SIZE, len(data))
    return data[first : first + (len(data) - first) // POINTER_SIZE * POINTER_SIZE].view(np.uint64), first


def addresses_in(data: Bytes, start: int, known: Iterable[int]) -> NDArray[np.uint64]:
    """The words that are worth asking the driver about, sorted. `known` has addresses of device memory."""
    words = words_of(data, start)[0]
    words = words[(words >= ADDRESSES.start) & (words < ADDRESSES.stop)]
    near = {(address >> _NEIGHBOURHOOD_BITS) + step for address in known for step in (-1, 0, 1)}
    usual = (words >= USUAL_MAPPINGS.start) & (words < USUAL_MAPPINGS.stop)
    words = np.sort(words[usual | np.isin((words >> _NEIGHBOURHOOD_BITS).astype(np.int64), list(near))])
    return words[np.unique(words >> _GRAIN_BITS, return_index=True)[1]]


class Reach:
    """The driver knows each allocation's extent, so that is what is taken: for a framework, a whole pool."""

    def __init__(self, backend: Backend, stream: int, limit: int = DEFAULT_LIMIT) -> None:
        self.pieces: list[Piece] = []
        self.missing: list[str] = []
        self._backend, self._stream, self._limit = backend, stream, limit
        self._refused: list[tuple[int, int]] = []

    def add_variable(self, name: str, address: int, size: int) -> None:
        self._add(Piece(address, size, name), f"the variable {name}")

    def follow(self, address: int, title: str) -> bool:
        """Whether it is an address of device memory, or of an allocation's end."""
        if any(piece.start <= address < piece.end for piece in self.pieces):
            return True
        if any(low <= address < high for low, high in self._refused):
            return True
        found = self._backend.allocation_at(address)
        if found is None:
            if any(piece.end == address for piece in self.pieces):
                return True
            if (found := self._backend.allocation_at(address - 1)) is None:
                return False
        if found[1] > self._room():
            found = pools.block_at(address) or found
        self._add(Piece(*found), title)
        return True

    def read_all(self) -> list[tuple[Piece, Bytes]]:
        """Follow what is stored in the pieces too. Pieces that touch are joined: an end pointer may mean either."""
        contents = []
        for piece in self.pieces:  # which grows
            contents.append((piece, self.read(piece)))
            for word in self._stored_addresses(*contents[-1]):
                self.follow(word, "a word in device memory")
        joined: list[tuple[Piece, list[Bytes]]] = []
        for piece, data in sorted((pair for pair in contents if not pair[0].variable), key=lambda pair: pair[0].start):
            if joined and piece.start <= (last := joined[-1][0]).end:
                joined[-1][1].append(data[last.end - piece.start :])
                last.size = max(last.size, piece.end - last.start)
            else:
                joined.append((Piece(piece.start, piece.size), [data]))
        variables = [pair for pair in contents if pair[0].variable]
        return variables + [(piece, np.concatenate(parts) if parts[1:] else parts[0]) for piece, parts in joined]

    def read(self, piece: Piece) -> Bytes:
        data = np.empty(piece.size, np.uint8)
        sources = sorted((p for p in self.pieces if p.variable == piece.variable), key=lambda p: p.start)
        with self._backend.beside_captures():
            for part in sources:  # a copy may not span allocations
                if piece.start <= part.start and part.end <= piece.end:
                    to = data.ctypes.data + part.start - piece.start
                    self._backend.download(to, part.start, part.size, self._stream)
            self._backend.synchronize_stream(self._stream)
        return data

    def _room(self) -> int:
        return self._limit - sum(piece.size for piece in self.pieces)

    def _add(self, piece: Piece, title: str) -> None:
        if piece.size <= self._room():
            self.pieces.append(piece)
            return
        self._refused.append((piece.start, piece.end))
        self.missing.append(
            f"{title} reaches an allocation of {readable(piece.size)}, past the limit of {readable(self._limit)}"
        )

    def _stored_addresses(self, piece: Piece, data: Bytes) -> Iterator[int]:
        words = addresses_in(data, piece.start, [known.start for known in self.pieces])
        for _ in range(_MOST_QUESTIONS):
            if not len(words):
                return
            word = int(words[0])
            yield word
            spans = [*((known.start, known.end) for known in self.pieces), *self._refused]
            passed = max((high for low, high in spans if low <= word < high), default=word + 1)
            words = words[np.searchsorted(words, np.uint64(passed)) :]
        self.missing.append(f"over {_MOST_QUESTIONS:,} words in device memory look like addresses; the rest were left")
