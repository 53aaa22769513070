"""The line of the user's Python that a launch came from."""

import os
import sys
import threading
from pathlib import Path
from types import FrameType

from rawconv.text import printable

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (
    "site-packages",
    "dist-packages",
    "torchinductor_",
    "<frozen ",
    "<rawconv ",
    "<eval_with_key>",
    "<string>",
)
_WAITING_FOR_AUTOGRAD = ("_engine_run_backward", "backward", "grad")
_MOST_FILES = 4096


class _UsersFiles(dict[str, str]):
    """How each file is shown; nothing for a library's."""

    def __missing__(self, path: str) -> str:
        if len(self) > _MOST_FILES:
            self.clear()
        is_library = path.startswith((_PACKAGE, _STANDARD_LIBRARY)) or any(part in path for part in _INSTALLED)
        self[path] = "" if is_library else printable(path.removeprefix(_START))
        return self[path]


_START = os.getcwd() + os.sep
_shown = _UsersFiles()


def source_line(frame: FrameType | None) -> str | None:
    """The innermost line that is no library's, from `frame` outwards; else that of `python -c`, or the innermost."""
    if frame is None:
        frame = _behind_autograd()
    innermost = outermost = frame
    while frame is not None:
        if name := _shown[frame.f_code.co_filename]:
            return f"{name}:{frame.f_lineno}"
        outermost, frame = frame, frame.f_back
    frame = outermost if outermost and outermost.f_code.co_filename == "<string>" else innermost
    return frame and f"{printable(frame.f_code.co_filename)}:{frame.f_lineno}"


def _behind_autograd() -> FrameType | None:
    """PyTorch runs a backward pass on a thread of its own, with no Python on it, while the caller's waits."""
    if "torch" not in sys.modules:
        return None
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame if frame and frame.f_code.co_name in _WAITING_FOR_AUTOGRAD else None
