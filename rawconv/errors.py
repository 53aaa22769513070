"""The exception classes. `exit_code` is what the command line returns for each."""


class Error(Exception):
    """The base of every error that rawconv raises."""

    exit_code = 2


class ArgumentError(Error, TypeError, ValueError):
    """An argument or a launch configuration was refused before it reached the device."""


class FormatError(Error, ValueError):
    """A file is damaged, foreign, or past a stated limit."""


class ProblemError(Error, ValueError):
    """A convolution or matrix product is impossible, or cannot be run as asked."""


class CompileError(Error):
    """Source code did not compile, or there is no compiler."""


class LoadError(Error):
    """A code object does not suit the device, or lacks the kernel or variable asked for."""


class DeviceError(Error):
    """The driver or the device failed."""

    exit_code = 3


class NoDeviceError(DeviceError):
    """There is no such driver or device on this machine."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device has too little free memory. The device stays usable."""


class KernelError(DeviceError):
    """A running kernel faulted, raced or hung."""


class VerificationError(Error, AssertionError):
    """A result failed its check."""

    exit_code = 1
