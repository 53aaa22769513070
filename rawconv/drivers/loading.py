"""Telling a shared library that is not there from one that does not load."""

import os
import sys


def is_absent(name: str, error: OSError) -> bool:
    if os.path.isabs(name):
        return not os.path.exists(name)
    if isinstance(error, FileNotFoundError):
        return True
    # dlopen reports only in words, which may be translated. It starts with the bare name if it found no such file,
    # and with the file's path, or the name of a missing dependency, if it did. macOS has no driver at all.
    return sys.platform == "darwin" or str(error).startswith((f"{name}:", f"Error loading shared library {name}:"))
