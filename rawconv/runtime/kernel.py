"""A loaded kernel."""

import functools
import operator
import warnings
from collections.abc import Sequence
from typing import Any

from rawconv.abi.c import prototype as prototypes
from rawconv.abi.c.fitting import exchanged_names
from rawconv.abi.comparison import is_padding_name
from rawconv.abi.packing.packer import Packer
from rawconv.abi.signature import Dim3, Param, Signature
from rawconv.abi.spelling import declare
from rawconv.abi.types import Integer, Opaque, Pointer, Struct
from rawconv.drivers.backend import FunctionInfo, LaunchConfig
from rawconv.errors import ArgumentError
from rawconv.objects.image import Image
from rawconv.runtime import arguments, fast_call
from rawconv.runtime.launcher import Launcher
from rawconv.runtime.launching.loaded import BaseKernel, BaseModule
from rawconv.runtime.launching.omissions import Omissions
from rawconv.runtime.launching.site import Site
from rawconv.runtime.streams import StreamLike, stream_handle
from rawconv.text import printable

Extent = int | Sequence[int]

_MOST_SITES = 64  # remembered for each kernel; a launcher keeps its own alive
_ONE_BLOCK = (1, 1, 1)
_ONES = {1: (1, 1), 2: (1,), 3: ()}  # what completes a grid of so many numbers
_LEFT_OUT = {2: (0, None), 3: (None,), 4: ()}  # the shared bytes and the stream


class Kernel(BaseKernel):
    """Made by `module.kernel(...)`. Launch it as `kernel[grid, block](*args)`, or through `kernel.launcher(...)`."""

    def __init__(
        self,
        module: BaseModule,
        handle: int,
        info: FunctionInfo,
        signature: Signature,
        prototype: str | None,
        strict: bool,
        image: Image | None = None,
    ) -> None:
        self.module, self.device, self.handle, self.info = module, module.device, handle, info
        self.name, self.prototype = signature.name, prototype
        self.signature = signature if prototype is None else prototypes.apply(signature, prototype)
        self.packer = Packer(self.signature)
        self.params, self.size = self.packer.params, self.packer.size
        self._has_warned = False
        self._omissions = None if image is None else Omissions(image, signature, self.packer.name)
        if spare := _spare_fields(self.params):
            self.warn_of_spare_bytes(spare)
        if prototype is not None and (exchanged := exchanged_names(signature, self.signature)):
            warnings.warn(f"{self.packer.name}: {printable('; '.join(exchanged))}", stacklevel=3)
        if strict:
            self._demand_types()
        triton = signature.triton
        offsets = [param.offset or 0 for param in signature.params if param.is_scratch]
        wanted = zip(offsets, triton.scratch if triton else (), strict=False)
        self.scratch_sizes = {offset: size for offset, size in wanted if size}  # bytes for each block
        self.needs_scratch = bool(self.scratch_sizes)
        self._sites: dict[object, Site] = {}
        # By shared bytes, then by the block as it was written in []: the site, the class, and the largest grid.
        self._seen: dict[int, dict[Extent, tuple[Site, type[Launcher], int, int, int]]] = {}

    def bind(self, /, *args: Any, **named: Any) -> tuple[Any, ...]:
        """The arguments in the order of `params`."""
        return self.packer.bind(args, named)

    def pack(self, /, *args: Any, **named: Any) -> bytes:
        """The checked argument buffer, for `launcher.raw`. It holds addresses, and does not keep their arrays alive."""
        return bytes(self.packer.pack(self.packer.bind(args, named), arguments.Arguments(self.device)))

    def launcher(
        self,
        grid: Extent,
        block: Extent | None = None,
        shared: int | None = None,
        stream: StreamLike = None,
        *,
        cluster: Extent | None = None,
        cooperative: bool = False,
        overlap: bool = False,
    ) -> Launcher:
        """`grid` counts blocks, `block` threads, and `shared` bytes of dynamic shared memory.

        `block` may be left out if the kernel requires one. With `overlap`, the kernel may start before earlier work
        on the stream has finished, and must wait for it itself (griddepcontrol.wait).
        """
        blocks = self._dim3(grid, "grid")
        threads = self.signature.required_block if block is None else self._dim3(block, "block")
        if threads is None:
            raise ArgumentError(f"{self.packer.name}: got no block, and the object does not say which it needs.")
        clustered = None if cluster is None else self._dim3(cluster, "cluster")
        dynamic = 0 if shared is None else self._integer(shared, "shared", "a number of bytes")
        if triton := self.signature.triton:
            if shared is not None and dynamic < triton.shared:
                raise ArgumentError(
                    f"{self.packer.name}: got {dynamic} bytes of dynamic shared memory, expected the {triton.shared} "
                    "that Triton's metadata asks for.\n  Leave shared out, or pass None."
                )
            dynamic = max(dynamic, triton.shared)
            cooperative, overlap = cooperative or triton.cooperative, overlap or triton.overlap
            if triton.num_ctas > 1:
                blocks, clustered = (blocks[0] * triton.num_ctas, *blocks[1:]), clustered or (triton.num_ctas, 1, 1)
        if self._omissions:
            self._omissions.check(has_shared=shared is not None or bool(triton), is_cooperative=bool(cooperative))
        return self._launcher(self._site(threads, dynamic, clustered, bool(cooperative), bool(overlap)), blocks, stream)

    def configured(self, config: LaunchConfig, stream: StreamLike = None) -> Launcher:
        """A launcher with exactly the configuration that another had."""
        site = self._site(config.block, config.shared, config.cluster, config.cooperative, config.overlap)
        return self._launcher(site, self._dim3(config.grid, "grid"), stream)

    def __getitem__(self, config: Any) -> Launcher:
        """[grid, block], [grid, block, shared] or [grid, block, shared, stream], as in CUDA C."""
        # Programs do this for every launch, so plain integers with a block that was seen before take a short cut.
        try:
            grid, block, shared, stream = config + _LEFT_OUT[len(config)]
            site, launcher_class, most_x, most_y, most_z = self._seen[shared][block]
            if type(grid) is int is type(block):
                fits, grid = 0 < grid <= most_x, (grid, 1, 1)
            else:
                x, y, z = (grid, 1, 1) if type(grid) is int else grid + _ONES[len(grid)]
                whole = type(x + y + z + (block if type(block) is int else sum(block))) is int  # 1.0 finds 1's entry
                fits, grid = whole and 0 < x <= most_x and 0 < y <= most_y and 0 < z <= most_z, (x, y, z)
            if fits and type(shared) is int:
                launcher = launcher_class()
                launcher.kernel, launcher._site, launcher._grid = self, site, grid
                launcher.stream = stream
                launcher._handle = None if stream is None else stream_handle(stream, self.device)
                return launcher
        except (LookupError, TypeError, ValueError):
            pass
        parts = config if isinstance(config, tuple) else (config,)
        if not 1 <= len(parts) <= 4:
            raise ArgumentError(
                f"{self.packer.name}: got {len(parts)} items in [], expected grid, block, shared, stream."
            )
        launcher = self.launcher(*parts)
        site = launcher._site
        if len(parts) > 1 and _is_plain(parts[1]) and not site.cluster and not self.signature.triton:
            self._seen.setdefault(site.config.shared, {})[parts[1]] = site, self._launcher_class, *site.max_grid
        return launcher

    def __call__(self, /, *args: Any, **named: Any) -> None:
        raise ArgumentError(f"{self.packer.name}: a launch needs a grid and a block, as in kernel[grid, block](...).")

    def warn_of_spare_bytes(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"{self.packer.name} takes {self.size} bytes, so it never sees {what}: HIP ignores the rest"
            warnings.warn(message, stacklevel=4)

    def dependencies(self, args: tuple[Any, ...] | None) -> list[object]:
        """What a graph that holds a launch with these arguments must keep alive."""
        return [*self.module.resources, *arguments.owners(args)]

    @functools.cached_property
    def _launcher_class(self) -> type[Launcher]:
        return Launcher if self.needs_scratch else fast_call.launcher_class(self.packer, self.device)

    def _launcher(self, site: Site, grid: Dim3, stream: StreamLike) -> Launcher:
        site.check_grid(grid)
        launcher = Launcher() if 0 in grid else self._launcher_class()
        launcher.kernel, launcher._site, launcher._grid, launcher.stream = self, site, grid, stream
        launcher._handle = None if stream is None else stream_handle(stream, self.device)
        return launcher

    def _site(self, block: Dim3, shared: int, cluster: Dim3 | None, cooperative: bool, overlap: bool) -> Site:
        key = (block, shared, cluster, cooperative, overlap)
        site = self._sites.get(key)
        if site is None:
            if len(self._sites) >= _MOST_SITES:
                self._sites.clear()
                self._seen.clear()
            site = Site(self, LaunchConfig(_ONE_BLOCK, block, shared, cluster, cooperative, overlap))
            site.slot(self)  # so that the driver's refusals come now, and nothing is left to do inside a capture
            self._sites[key] = site
        return site

    def _dim3(self, extent: Any, what: str) -> Dim3:
        if type(extent) is int:
            return extent, 1, 1
        try:
            if not isinstance(extent, Sequence) and not getattr(extent, "ndim", 0):
                return operator.index(extent), 1, 1
            x, y, z = (*extent, 1, 1)[: max(len(extent), 3)]
            if len(extent):
                return operator.index(x), operator.index(y), operator.index(z)
        except (TypeError, ValueError):
            pass
        raise ArgumentError(f"{self.packer.name}: got {extent!r} as the {what}, expected one to three integers.")

    def _integer(self, value: Any, what: str, expected: str) -> int:
        try:
            return operator.index(value)
        except TypeError:
            raise ArgumentError(f"{self.packer.name}: got {value!r} as {what}, expected {expected}.") from None

    def _demand_types(self) -> None:
        vague = [f"{number} ({declare(param)})" for number, param in enumerate(self.params, 1) if _is_vague(param)]
        if vague:
            raise ArgumentError(
                f"{self.packer.name}: strict=True, and the full type is not known for argument {', '.join(vague)}.\n"
                "  Give module.kernel a prototype or a header."
            )

    def __repr__(self) -> str:
        return f"<Kernel {self.packer.name}({', '.join(map(declare, self.params))}) on {self.device}>"


def _spare_fields(params: Sequence[Param]) -> str:
    """The fields of a struct that reach past the kernel's last parameter."""
    last = params[-1].type if params else None
    if not isinstance(last, Struct) or last.whole is None:
        return ""
    beyond = [field for field in last.whole.fields if field.offset + field.type.size > last.size]
    names = [("the end of " if each.offset < last.size else "") + each.name for each in beyond]
    return ", ".join(name for name in names if not is_padding_name(name))


def _is_plain(extent: Any) -> bool:
    return type(extent) is int or (type(extent) is tuple and all(type(size) is int for size in extent))


def _is_vague(param: Param) -> bool:
    if param.type_source == "prototype":
        return False
    if param.type_source not in ("object", "size only"):
        return isinstance(param.type, Opaque)
    return isinstance(param.type, Opaque | Integer | Pointer)
