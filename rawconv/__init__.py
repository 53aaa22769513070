"""Launch prebuilt GPU kernels through the raw driver, with the ABI read from the binary."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    pass

__version__ = "0.1.0"

# Imported on first use, so that `import rawconv` costs nothing and loads no driver.
_EXPORTS = {
    "errors": (
        "Error ArgumentError FormatError ProblemError CompileError LoadError DeviceError NoDeviceError "
        "OutOfMemoryError KernelError VerificationError"
    ),
    "abi.signature": "Param Signature",
    "objects.image": "CodeObject Image",
    "objects.reader": "read",
    "objects.diff": "diff",
    "objects.explain": "explain",
    "problems.conv": "ConvProblem",
    "problems.shift": "ShiftProblem",
    "problems.gemm": "GemmProblem",
    "problems.packing": "pack_channels unpack_channels pack_filter unpack_filter",
    "runtime.device": "Device",
    "runtime.array": "DeviceArray",
    "runtime.streams": "Stream Event Graph",
    "runtime.module": "Module",
    "runtime.kernel": "Kernel",
    "runtime.launcher": "Launcher",
    "runtime.pointers": "ptr",
    "runtime.compiler": "compile",
    "runtime.tensor_maps": "tensor_map im2col_map",
    "verify.compare": "compare assert_close",
    "verify.guard": "guard",
    "verify.capture": "capture",
    "verify.replay": "replay",
    "tuning.timing": "bench",
    "tuning.search": "tune",
    "ops.plan": "Plan",
    "ops.planner": "plan algorithms",
    "ops.api": "conv shift_conv gemm",
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}

__all__ = [*_HOMES, "reference"]


def __getattr__(name: str) -> Any:
    if name in ("reference", "torch"):
        return importlib.import_module(f"rawconv.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'rawconv' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"rawconv.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
