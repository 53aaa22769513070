"""A spawned process for launches that may fault or hang. A fault ruins a GPU context for good, so it gets its own.

It is started as a plain subprocess, since multiprocessing would run the caller's main script again.
"""

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from numbers import Real
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from rawconv.errors import ArgumentError, DeviceError, Error, KernelError, OutOfMemoryError

Result = TypeVar("Result")

DEFAULT_TIMEOUT = 60.0
_SECONDS_TO_DIE = 10.0
_LONGEST_POLL = 1e6
_BOOT = "import sys; sys.path[:0] = sys.argv[2:]; from rawconv.verify.worker import serve; serve(int(sys.argv[1]))"

_parent: Connection | None = None  # set in a worker


def deadline(timeout: float | None) -> float:
    if timeout is None:
        return DEFAULT_TIMEOUT
    if not isinstance(timeout, Real) or not float(timeout) > 0:
        raise ArgumentError(f"timeout must be a number of seconds above 0; got {timeout!r}")
    return float(timeout)


@contextlib.contextmanager
def on_the_clock(calls: int = 1) -> Iterator[None]:
    """Mark time spent waiting for the device. Only that counts against a deadline: start-up and copies do not."""
    if _parent is not None:
        _parent.send(("running", calls))
    try:
        yield
    finally:
        if _parent is not None:
            _parent.send(("idle", None))


class Worker:
    """Runs module-level functions in another process, and starts a fresh one after a fault or a hang."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._shared: dict[int, Any] = {}
        self._sent: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def share(self, value: Any) -> None:
        """Send a large value that never changes only once, however many calls hold it."""
        self._shared[id(value)] = value

    def call(self, function: Callable[..., Result], *args: Any, name: str, timeout: float) -> Result:
        """`function(*args)` in the worker. KernelError, naming `name`, if it hangs or takes the worker down."""
        process, connection = self._running or self._start()
        try:
            self._send(connection, (function, args))
            kind, payload = "idle", cast(Any, None)
            while kind in ("idle", "running"):
                if kind == "running" and not connection.poll(min(timeout * payload, _LONGEST_POLL)):
                    raise KernelError(
                        f"{name} hung: it was still running after {timeout:g} s, so its worker was killed"
                    )
                kind, payload = connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_DIE)
            self.stop()
            raise KernelError(f"{name}: its worker died ({_ending(process.returncode)})") from None
        except BaseException:
            self.stop()
            raise
        if kind == "error":
            if isinstance(payload, DeviceError):
                self.stop()
            if isinstance(payload, KernelError):
                raise KernelError(f"{payload}\n  It ran in a worker, so this process can go on using the device.")
            raise payload
        result: Result = payload
        return result

    def stop(self) -> None:
        if self._running is None:
            return
        (process, connection), self._running = self._running, None
        self._sent.clear()
        process.kill()
        connection.close()
        if process.stdin is not None:
            process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver may hold on to it for a while
            process.wait(_SECONDS_TO_DIE)

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        if sys.platform == "win32":
            raise ArgumentError("a launch cannot be isolated on Windows: pass isolate=False, and no timeout or fence")
        ours, theirs = Pipe()
        environment = {name: value for name, value in os.environ.items() if name != "RAWCONV_CAPTURE"}
        search_path = [*filter(None, sys.path), str(Path(__file__).parents[2])]
        with theirs:
            command = [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), *search_path]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=environment)
        self._running = process, ours
        return self._running

    def _send(self, connection: Connection, request: Any) -> None:
        shared, fresh = self._shared, {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if id(value) not in shared:
                    return None
                fresh[id(value)] = value
                return id(value)

        packed = io.BytesIO()
        Pickler(packed, pickle.HIGHEST_PROTOCOL).dump(request)
        connection.send({key: value for key, value in fresh.items() if key not in self._sent})
        connection.send_bytes(packed.getbuffer())
        self._sent.update(fresh)


def _ending(status: int | None) -> str:
    return signal.strsignal(-status) or f"signal {-status}" if status and status < 0 else f"exit status {status}"


def serve(descriptor: int) -> None:
    """The worker's main loop."""
    global _parent
    connection = _parent = Connection(descriptor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    shared: dict[int, Any] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return shared[key]

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            shared.update(connection.recv())
            function, args = Unpickler(io.BytesIO(connection.recv_bytes())).load()
            try:
                connection.send(("result", function(*args)))
            except Error as error:  # without its notes, whose advice is for this process
                connection.send(("error", type(error)(str(error))))
            except MemoryError:
                connection.send(("error", OutOfMemoryError("the host ran out of memory in a worker")))
    os._exit(0)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end closes, even if a kernel has the main thread
    os._exit(1)
