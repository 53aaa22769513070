"""Names, types and fields from an image's DWARF. Nothing is read until a kernel is asked for."""

import re
import threading
from collections.abc import Callable
from dataclasses import replace

from rawconv.abi.c.declared import Declared
from rawconv.abi.c.fitting import fit_described
from rawconv.abi.signature import Signature
from rawconv.errors import ArgumentError, FormatError
from rawconv.objects.formats.debug import sections
from rawconv.text import shortened

# An abbreviation for DW_TAG_formal_parameter. Line tables have none, and are spared the reader's slow import.
_PARAMETER_ENTRY = re.compile(rb"\x05[\0\x01][^\0]")


class DebugInformation:
    def __init__(self, image_format: str, data: Callable[[], bytes]) -> None:
        self._format, self._data = image_format, data
        self._lookup: Callable[[str], list[Declared] | None] | None = None
        self._lock = threading.Lock()  # the reader seeks in shared streams

    def parameters(self, symbol: str) -> list[Declared] | None:
        """None if the kernel's parameters are not recorded. FormatError if the records are damaged."""
        with self._lock:
            if self._lookup is None:
                self._lookup = self._open()
            return self._lookup(symbol)

    def describe(self, signature: Signature) -> Signature:
        """The signature with what is recorded of it, or with a note of why that cannot be used."""
        try:
            declared = self.parameters(signature.name)
            return fit_described(signature, declared, "debug information") if declared else signature
        except (FormatError, ArgumentError) as error:
            note = f"its debug information is not used: {shortened(' '.join(str(error).split()), 300)}"
            return replace(signature, notes=(*signature.notes, note))

    def _open(self) -> Callable[[str], list[Declared] | None]:
        found = sections.of_ptx(self._data()) if self._format == "ptx" else sections.of_elf(self._data())
        if "info" not in found or not _PARAMETER_ENTRY.search(found.get("abbrev", b"")):
            return lambda symbol: None
        from rawconv.objects.formats.debug.functions import Functions

        return Functions(found).parameters
