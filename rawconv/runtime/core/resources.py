"""Driver objects that are released when the last reference to them goes."""

import atexit
import contextlib
from collections.abc import Callable

from rawconv.errors import Error
from rawconv.runtime.core.base import BaseDevice


class Resource:
    """A handle or an address, and the back end's method that releases it."""

    __slots__ = ("__weakref__", "_release", "device", "handle")
    exiting = False  # the driver reclaims everything at exit, and may have shut down already

    def __init__(self, device: BaseDevice, handle: int, release: Callable[[int], None]) -> None:
        self.device, self.handle, self._release = device, handle, release

    def __del__(self) -> None:
        if not self.exiting and not self.device.forked:
            self.device.when_not_capturing(_release_quietly, self._release, self.handle)


def _release_quietly(release: Callable[[int], None], handle: int) -> None:
    # After a kernel's fault every call fails, and the user's next one reports it.
    with contextlib.suppress(Error):
        release(handle)


atexit.register(setattr, Resource, "exiting", True)
