"""Cases for `tools.networks.workers` that only note when they ran. A worker imports this, so it imports little."""

import contextlib
import os
import time


@contextlib.contextmanager
def prepare(case):
    (name, folder), start = case, time.monotonic()
    if name == "exits":
        os._exit(3)
    if name == "fails once" and not (folder / name).exists():
        (folder / name).touch()
        raise MemoryError
    time.sleep({"slow": 0.2, "hangs": 600}.get(name, 0))
    prepared = start, time.monotonic()

    def measure():
        begun = time.monotonic()
        time.sleep(0.02)
        return {"process": os.getpid(), "prepared": prepared, "timed": (begun, time.monotonic())}

    yield measure
