"""Launch prebuilt GPU kernels through the raw driver, with the ABI read from the binary."""

import os
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Change",
    "ChosenBlocks",
    "CodeObject",
    "Comparison",
    "CompileError",
    "ConvProblem",
    "Device",
    "DeviceArray",
    "DeviceError",
    "DeviceInfo",
    "Diff",
    "Error",
    "Event",
    "Explanation",
    "Finding",
    "FormatError",
    "GemmProblem",
    "Graph",
    "Image",
    "Kernel",
    "KernelError",
    "LaunchReport",
    "Launcher",
    "LoadError",
    "Module",
    "NoDeviceError",
    "OutOfMemoryError",
    "Param",
    "Plan",
    "ProblemError",
    "Resources",
    "ShiftProblem",
    "Signature",
    "Stream",
    "Surface",
    "Tables",
    "TensorMap",
    "Texture",
    "Timing",
    "Trace",
    "TracedLaunch",
    "Trial",
    "Tuning",
    "VerificationError",
    "algorithms",
    "assert_close",
    "bench",
    "build_tables",
    "capture",
    "compare",
    "compile",
    "conv",
    "conv_transpose",
    "diff",
    "explain",
    "gemm",
    "guard",
    "im2col_map",
    "link",
    "only_blocks",
    "pack_channels",
    "pack_filter",
    "plan",
    "ptr",
    "read",
    "reference",
    "replay",
    "sanitize",
    "shift_conv",
    "surface",
    "tensor_map",
    "texture",
    "trace",
    "tune",
    "unpack_channels",
    "unpack_filter",
    "with_header",
]


def _first_device_opened() -> None:
    """The runtime calls this, and so needs to know nothing of tracing."""
    if os.environ.get("RAWCONV_TRACE") or os.environ.get("RAWCONV_CAPTURE"):
        from rawconv.tracing import environment

        environment.install()
    if "RAWCONV_TRACE_FOLDER" in os.environ:
        from rawconv.tracing import attaching

        attaching.attach_ours()


if TYPE_CHECKING:
    from rawconv import reference
    from rawconv.abi.signature import Param, Resources, Signature
    from rawconv.drivers.backend import DeviceInfo
    from rawconv.errors import (
        ArgumentError,
        CompileError,
        DeviceError,
        Error,
        FormatError,
        KernelError,
        LoadError,
        NoDeviceError,
        OutOfMemoryError,
        ProblemError,
        VerificationError,
    )
    from rawconv.objects.diff import Change, Diff, diff
    from rawconv.objects.explain import explain
    from rawconv.objects.explain.explanation import Explanation
    from rawconv.objects.image import CodeObject, Image
    from rawconv.objects.reader import read
    from rawconv.ops.api import conv, conv_transpose, gemm, shift_conv
    from rawconv.ops.plan import Plan
    from rawconv.ops.planner import algorithms, plan
    from rawconv.ops.tables import Tables, build_tables
    from rawconv.problems.conv import ConvProblem
    from rawconv.problems.gemm import GemmProblem
    from rawconv.problems.packing import pack_channels, pack_filter, unpack_channels, unpack_filter
    from rawconv.problems.shift import ShiftProblem
    from rawconv.runtime.array import DeviceArray
    from rawconv.runtime.compiler import compile
    from rawconv.runtime.device import Device
    from rawconv.runtime.headers import with_header
    from rawconv.runtime.kernel import Kernel
    from rawconv.runtime.launcher import Launcher
    from rawconv.runtime.linking import link
    from rawconv.runtime.module import Module
    from rawconv.runtime.pointers import ptr
    from rawconv.runtime.streams import Event, Graph, Stream
    from rawconv.runtime.tensor_maps import TensorMap, im2col_map, tensor_map
    from rawconv.runtime.textures import Surface, Texture, surface, texture
    from rawconv.tracing.api import Trace, trace
    from rawconv.tracing.record import TracedLaunch
    from rawconv.tuning.search import Tuning, tune
    from rawconv.tuning.timing import Timing, bench
    from rawconv.tuning.trials import Trial
    from rawconv.verify.capture import capture
    from rawconv.verify.compare import assert_close, compare
    from rawconv.verify.compare.comparison import Comparison
    from rawconv.verify.emulated import ChosenBlocks, only_blocks, sanitize
    from rawconv.verify.findings import Finding
    from rawconv.verify.guard import guard
    from rawconv.verify.guard.report import LaunchReport
    from rawconv.verify.replay import replay
else:
    import importlib

    # Names are imported on first use, so that `import rawconv` costs nothing and loads no driver.
    _EXPORTS = {
        "errors": "Error ArgumentError FormatError ProblemError CompileError LoadError "
        "DeviceError NoDeviceError OutOfMemoryError KernelError VerificationError",
        "abi.signature": "Param Signature Resources",
        "objects.image": "CodeObject Image",
        "objects.reader": "read",
        "objects.diff": "diff Diff Change",
        "objects.explain": "explain",
        "objects.explain.explanation": "Explanation",
        "problems.conv": "ConvProblem",
        "problems.shift": "ShiftProblem",
        "problems.gemm": "GemmProblem",
        "problems.packing": "pack_channels unpack_channels pack_filter unpack_filter",
        "drivers.backend": "DeviceInfo",
        "runtime.device": "Device",
        "runtime.array": "DeviceArray",
        "runtime.streams": "Stream Event Graph",
        "runtime.module": "Module",
        "runtime.kernel": "Kernel",
        "runtime.launcher": "Launcher",
        "runtime.pointers": "ptr",
        "runtime.compiler": "compile",
        "runtime.linking": "link",
        "runtime.textures": "Surface Texture surface texture",
        "runtime.headers": "with_header",
        "runtime.tensor_maps": "tensor_map im2col_map TensorMap",
        "verify.compare": "compare assert_close",
        "verify.emulated": "ChosenBlocks only_blocks sanitize",
        "verify.guard": "guard",
        "verify.findings": "Finding",
        "verify.compare.comparison": "Comparison",
        "verify.guard.report": "LaunchReport",
        "verify.capture": "capture",
        "verify.replay": "replay",
        "tracing.api": "trace Trace",
        "tracing.record": "TracedLaunch",
        "tuning.timing": "bench Timing",
        "tuning.search": "tune Tuning",
        "tuning.trials": "Trial",
        "ops.plan": "Plan",
        "ops.planner": "plan algorithms",
        "ops.api": "conv conv_transpose shift_conv gemm",
        "ops.tables": "build_tables Tables",
    }
    _HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}

    def __getattr__(name: str) -> object:
        if name in ("reference", "torch"):
            return importlib.import_module(f"rawconv.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rawconv' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"rawconv.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
