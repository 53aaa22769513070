"""Python runs this first in each process of a traced program, whichever Python and whichever packages that has."""

import os
import sys


def _run_the_real_one() -> None:
    here, ours = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop("sitecustomize")
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _start_tracing() -> None:
    import importlib.util

    if sys.version_info < (3, 11):  # noqa: UP036
        raise ImportError("rawconv needs Python 3.11 or later")
    if not importlib.util.find_spec("rawconv"):
        sys.path += os.environ["RAWCONV_TRACE_PATH"].split(os.pathsep)
    from rawconv.tracing.program import child

    child.start()


try:
    _run_the_real_one()
finally:
    try:
        _start_tracing()
    except Exception as error:
        sys.stderr.write(f"rawconv: process {os.getpid()} is not traced: {error}\n")
