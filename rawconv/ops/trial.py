"""Running one problem from start to end: its data, its plan, its check and its time."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv import storage
from rawconv.errors import ArgumentError, Error, FormatError
from rawconv.kernels.family import Config
from rawconv.numerics.dtypes import resolve
from rawconv.numerics.rounding import round_to
from rawconv.numerics.types import FLOATS, type_name
from rawconv.ops import limits, planner
from rawconv.ops.plan import Plan
from rawconv.problems.base import Problem
from rawconv.problems.fields import quote
from rawconv.problems.operands import Operand
from rawconv.reference import data
from rawconv.reference.api import expect_all
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.tuning.timing import bench
from rawconv.verify.compare import compare
from rawconv.verify.compare.comparison import Comparison

Arrays = dict[str, NDArray[Any]]

_POISON = 0xFF  # NaN in every float type
_TIMING_SECONDS = 0.05
_MOST_COMPILERS = 16  # a container sees all of its host's cores, but has only a share of them and of the memory


@dataclass(frozen=True)
class Settings:
    x: str = "reals"  # a kind of data, or a .npy file
    w: str = "reals"
    y: str = "reals"
    seed: int = 0
    verify: bool = True
    verify_all: bool = False
    repeats: int | None = None
    tune: bool = False
    algorithm: str | None = None
    config: Config | None = None
    save: Path | None = None  # a folder
    force: bool = False  # however long the CPU device takes


@dataclass(frozen=True)
class Trial:
    plan: Plan
    microseconds: float
    comparison: Comparison | None
    unwritten: int = 0  # outputs outside the sample that still hold their poison
    warnings: tuple[str, ...] = ()

    @property
    def passed(self) -> bool | None:
        return None if self.comparison is None else self.comparison.passed and not self.unwritten

    @property
    def tflops(self) -> float:
        return self.plan.problem.flop / self.microseconds / 1e6

    @property
    def gbps(self) -> float:
        return self.plan.problem.min_bytes / self.microseconds / 1e3


def open_array(path: str) -> NDArray[Any]:
    """A .npy file, mapped and not yet read."""
    if not os.path.exists(path):
        raise ArgumentError(f"{quote(path)} is neither a kind of data ({', '.join(data.KINDS)}) nor a .npy file")
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # NumPy's header parser raises several kinds
        raise FormatError(f"{path} is not a .npy file of numbers: {error}") from None
    if array.dtype.kind == "V" and array.itemsize == 2 and not array.dtype.names:
        return array.view(resolve("bf16"))  # NumPy saves bfloat16 as two untyped bytes
    if array.dtype.kind not in "biuf":
        raise FormatError(f"{path} holds {array.dtype}, not real numbers")
    return array


def _load(name: str, path: str, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    array = open_array(path)
    if array.shape != shape:
        raise ArgumentError(f"{path} has shape {array.shape}, but this problem's {name} has shape {shape}")
    if array.dtype == resolve(dtype):
        return np.array(array, order="C")
    converted = round_to(array, dtype)
    lost = (converted != array) if dtype == "int8" else np.isfinite(array) & ~np.isfinite(converted)
    if lost.any():
        raise ArgumentError(f"{path} holds {array[lost][0]}, which does not fit in {dtype}")
    return converted


def _operands(problem: Problem, settings: Settings) -> Arrays:
    given = {name: getattr(settings, name) for name in data.factor_names(problem)}
    first_kind, second_kind = (kind if kind in data.KINDS else "reals" for kind in given.values())
    arrays = data.operands(problem, first_kind, second_kind, settings.seed)
    for name, source in given.items():
        if source not in data.KINDS:
            arrays[name] = _load(name, source, arrays[name].shape, problem.dtype)
    return arrays


def _poisoned(device: Device, output: Operand) -> DeviceArray:
    array = device.empty(output.shape, output.dtype)
    array.fill_bytes(_POISON)
    return array


def _save(folder: Path, arrays: Arrays) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot make the folder {folder}: {error.strerror}") from None
    for name, array in arrays.items():
        with storage.atomic_writer(folder / f"{name}.npy") as file:
            # The format has no bfloat16, and float32 holds every such value.
            np.save(file, array.astype(np.float32) if type_name(array.dtype) == "bf16" else array)


def _unwritten(y: NDArray[Any]) -> int:
    """How many outputs are still all ones: a NaN that no kernel makes."""
    if type_name(y.dtype) not in FLOATS:
        return 0
    return int(np.count_nonzero(y.view(f"i{y.itemsize}") == -1))


def check_limits(problem: Problem, device: Device, settings: Settings) -> None:
    limits.check_memory(problem, device)
    if device.info.emulated and not settings.force:
        limits.check_emulation(problem, from_shell=True)


def load_ahead(problems: Sequence[Problem], device: Device, settings: Settings) -> Iterator[Problem]:
    """Compile and load a list's kernels in parallel, yielding each problem when it is ready."""

    def load(problem: Problem) -> Problem:
        with contextlib.suppress(Error):  # its own run reports it
            check_limits(problem, device, settings)
            planner.load(problem, device, settings.algorithm, settings.config)
        return problem

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS))
    try:
        yield from pool.map(load, problems)
    finally:
        pool.shutdown(cancel_futures=True)


def run(problem: Problem, device: Device, settings: Settings) -> Trial:
    check_limits(problem, device, settings)
    host: dict[str, Any] = _operands(problem, settings)
    plan = planner.plan(problem, device, settings.tune, algorithm=settings.algorithm, config=settings.config)
    outputs = {output.name: _poisoned(device, output) for output in problem.outputs}
    arrays = outputs | {name: device.array(array) for name, array in host.items()}
    args = [arrays[operand.name] for operand in problem.operands]

    start = time.perf_counter()
    plan(*args)
    device.synchronize()
    microseconds = (time.perf_counter() - start) * 1e6
    warnings: tuple[str, ...] = ()
    if settings.repeats or not device.info.emulated:
        timing = bench(plan, *args, cold=not device.info.emulated, repeats=settings.repeats, seconds=_TIMING_SECONDS)
        microseconds, warnings = timing.median_us, tuple(timing.warnings)
    if not settings.verify and settings.save is None:
        return Trial(plan, microseconds, None, warnings=warnings)

    results = {name: array.numpy() for name, array in outputs.items()}
    if settings.save is not None:
        _save(settings.save, host | results)
    if not settings.verify:
        return Trial(plan, microseconds, None, warnings=warnings)
    sample = None if settings.verify_all else data.affordable_sample(problem)
    references = expect_all(problem, host, sample, device)
    comparisons = [compare(results[name], expected) for name, expected in references.items()]
    result, sampled = results[problem.written], references[problem.written].indices is not None
    shown = next((comparison for comparison in comparisons if not comparison.passed), comparisons[0])
    return Trial(plan, microseconds, shown, _unwritten(result) if sampled else 0, warnings)
