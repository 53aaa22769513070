"""Starts the tracer in a process, whichever Python and whichever packages that has. It is executed, not imported."""

import importlib.machinery
import json
import os
import sys


class _LentPackages:
    """Finds the command's packages for rawconv alone: a program that tries an import must get what it always gets."""

    def __init__(self, folders: "list[str]") -> None:
        self._folders = folders
        self._lent = tuple(os.path.join(folder, "") for folder in folders[1:])  # the first has rawconv

    def find_spec(self, name: str, path: object, target: object = None) -> "importlib.machinery.ModuleSpec | None":
        asker = sys._getframe(1)
        while asker.f_back and asker.f_globals.get("__name__", "").partition(".")[0] == "importlib":
            asker = asker.f_back
        is_rawconv = asker.f_globals.get("__name__", "").partition(".")[0] == "rawconv"
        if path is None and (is_rawconv or asker.f_code.co_filename.startswith(self._lent)):
            return importlib.machinery.PathFinder.find_spec(name, self._folders)
        return None


def _start() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        raise ImportError("rawconv needs Python 3.11 or later")
    folders = os.environ["RAWCONV_TRACE_PATH"].split(os.pathsep)
    if not set(folders) <= set(sys.path):
        sys.meta_path.append(_LentPackages(folders))
    from rawconv.tracing.program import child

    child.start()


def _say_untraced(error: Exception) -> None:
    """In the summary, which would otherwise pass for that of a program with no launches."""
    os.environ["RAWCONV_TRACE_STARTED"] = str(os.getpid())
    folder = os.environ["RAWCONV_TRACE_FOLDER"]
    if os.path.isdir(folder):
        with open(os.path.join(folder, "remarks"), "ab", buffering=0) as remarks:
            remarks.write(json.dumps(["note", f"{sys.executable} was not traced: {error}"]).encode() + b"\n")


if "RAWCONV_TRACE_FOLDER" in os.environ:
    try:
        _start()
    except Exception as error:
        _say_untraced(error)
