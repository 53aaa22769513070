"""Python runs this first in each process of a traced program."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_the_real_one() -> None:
    ours = sys.modules.pop("sitecustomize")
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


try:
    _run_the_real_one()
finally:
    with open(os.path.join(_HERE, "rawconv_enter.py"), "rb") as _file:
        exec(compile(_file.read(), _file.name, "exec"), {"__name__": "rawconv.enter"})
