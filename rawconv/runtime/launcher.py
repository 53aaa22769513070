"""A kernel with its grid, block and stream chosen: call it with the arguments."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from rawconv.abi.packing.refusal import mention
from rawconv.abi.signature import Dim3, Param
from rawconv.drivers.backend import LaunchConfig
from rawconv.errors import ArgumentError
from rawconv.runtime.arguments import Arguments
from rawconv.runtime.array import DeviceArray, new_bytes
from rawconv.runtime.launching import observers
from rawconv.runtime.launching.loaded import BaseKernel
from rawconv.runtime.launching.site import Site
from rawconv.runtime.streams import Event, StreamLike, stream_handle

_POINTER_SIZE = 8


class Launcher:
    """Made by `kernel.launcher(...)` or `kernel[grid, block]`. Any number of threads may call it at once."""

    __slots__ = ("__weakref__", "_grid", "_handle", "_scratch", "_site", "kernel", "stream")

    kernel: BaseKernel
    stream: StreamLike  # as it was given
    _site: Site
    _grid: Dim3  # a tuple that no other launcher has, so that its identity can stand for this one
    _handle: int | None  # None where the arguments choose the stream
    _scratch: dict[int, list[tuple[int, DeviceArray]]]  # by stream: Triton's buffers and their offsets

    @property
    def device(self) -> Any:
        """The kernel's `Device`, a class that is built on this one and so cannot be named here."""
        return self.kernel.device

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def params(self) -> tuple[Param, ...]:
        return self.kernel.params

    @property
    def config(self) -> LaunchConfig:
        return self._site.with_grid(self._grid)

    def on(self, stream: StreamLike) -> "Launcher":
        """The same launch on another stream."""
        launcher: Launcher = self.kernel.configured(self.config, stream)
        return launcher

    def __call__(self, /, *args: Any, **named: Any) -> None:
        """Check the arguments, pack them and launch. Most kernels get a quicker, generated version of this."""
        self._launch(args, named)

    def raw(self, data: bytes | bytearray | memoryview, stream: StreamLike = None) -> None:
        """Launch with a packed buffer, of which only the length is checked."""
        kernel = self.kernel
        if type(data) is not bytes or len(data) != kernel.size:
            data = self._fitted(data)
        handle = (self._handle or 0) if stream is None else stream_handle(stream, kernel.device)
        if observers.active or kernel.needs_scratch:
            self._observe(data, handle, None)
        else:
            self._fire(data, handle)

    def _launch(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> None:
        """The way that takes every kind of argument, and words every refusal."""
        packer, arguments = self.kernel.packer, Arguments(self.kernel.device)
        values = packer.bind(args, named)
        data = packer.pack(values, arguments)
        stream, others = self._handle, []
        if stream is None:
            stream, *others = arguments.streams or [0]
        for other in others:
            self._order(other, stream)
        self._observe(data, stream, values)
        for other in others:
            self._order(stream, other)
        if arguments.must_wait and not self.device.captures:
            self.device.backend.synchronize_stream(stream)

    def _order(self, first: int, second: int) -> None:
        event = Event(self.device).record(first)
        self.device.backend.wait_event(second, event.handle)

    def _observe(self, data: bytes | bytearray, stream: int, values: tuple[Any, ...] | None) -> None:
        if self.kernel.needs_scratch:
            data = self._with_scratch(data, stream)
        if observers.active and 0 not in self._grid:
            launch = observers.Launch(self.kernel, self.config, stream, bytes(data), values)
            observers.run(launch, functools.partial(self._fire, data, stream))
        else:
            self._fire(data, stream)

    def _fire(self, data: bytes | bytearray, stream: int) -> None:
        try:
            slot = self._site.local.slot
        except AttributeError:
            slot = self._site.slot(self.kernel)
        if slot.grid is not self._grid or slot.stream != stream:
            if 0 in self._grid:
                return
            slot.aim(self._grid, stream, None)
        slot.buffer[:] = data
        fire = slot.prepared.fire
        if status := fire():
            slot.prepared.recover(status)

    def _fitted(self, data: Any) -> bytes:
        kernel, name = self.kernel, self.kernel.packer.name
        try:
            given = memoryview(data).tobytes()
        except (TypeError, ValueError):
            raise ArgumentError(f"{name}: got {mention(data)} as a raw buffer, expected bytes.") from None
        is_hip, spare = kernel.device.info.is_amd, given[kernel.size :]
        if len(given) < kernel.size or (spare and not is_hip):
            expected = f"{'at least' if is_hip else 'exactly'} {kernel.size}"
            padded = 0 < len(spare) < max((param.size for param in kernel.params), default=0)
            advice = "\n  The buffer ends with the last argument: leave out a C struct's tail padding." * padded
            raise ArgumentError(f"{name}: got a raw buffer of {len(given)} bytes, expected {expected}.{advice}")
        # Tail padding holds no argument, and nor does room for the hidden ones, which the runtime fills.
        segment = kernel.signature.segment_size or 0
        is_padding = len(spare) <= -kernel.size % _POINTER_SIZE
        is_room = len(given) == segment or (len(given) < segment and not any(spare))
        if not is_padding and not is_room:
            kernel.warn_of_spare_bytes(f"the last {len(spare)} bytes of the buffer")
        return given[: kernel.size]

    def _with_scratch(self, data: bytes | bytearray, stream: int) -> bytearray:
        """Triton's trailing arguments point to memory for each block. Launches on one stream can share it."""
        if not hasattr(self, "_scratch"):
            self._scratch = {}
        if stream not in self._scratch:
            blocks = math.prod(self._grid)
            sizes = self.kernel.scratch_sizes.items()
            self._scratch[stream] = [(offset, new_bytes(self.device, size * blocks)) for offset, size in sizes]
        filled = bytearray(data)
        for offset, buffer in self._scratch[stream]:
            if not any(filled[offset : offset + 8]):
                filled[offset : offset + 8] = buffer.address.to_bytes(8, "little")
            self.device.captures.get(stream, []).append(buffer)
        return filled

    def __repr__(self) -> str:
        return f"<Launcher {self.kernel.packer.name}[{self._grid}, {self._site.config.block}] on {self.device}>"
