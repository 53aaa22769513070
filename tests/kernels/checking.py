"""Runs one family's kernel on one problem, between canaries and over a poisoned output, and checks the result."""

import contextlib
import warnings
from dataclasses import dataclass

import numpy as np

import rawconv as rc
from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.families import FAMILIES
from rawconv.kernels.family import Buffers
from rawconv.reference import data
from rawconv.reference.api import expect_all

H100 = DeviceInfo(
    "cuda",
    0,
    "H100",
    "sm_90",
    "13.0",
    80 << 30,
    132,
    32,
    1024,
    (1024, 1024, 64),
    (2**31 - 1, 65535, 65535),
    232448,
    50 << 20,
)
KINDS = ("integers", "reals", "non-finite")
_MARGIN = 1024
_CANARY = 0xFF  # NaN in every float type, so that a read past an input shows too


def family_named(name):
    return next(family for family in FAMILIES if family.name == name)


def prebuilt_candidates(problem, info, families=FAMILIES):
    """Each (family, candidate) that runs the problem with no compiler."""
    return [
        (family, candidate)
        for family in families
        if family.takes(problem) and family.refusal(problem, info) is None
        for candidate in family.candidates(problem, info)
        if all(map(sources.is_prebuilt, candidate.sources))
    ]


class Arena:
    """Device buffers in one allocation, each between two margins of canaries."""

    def __init__(self):
        self.buffers, self.size = [], 0

    def add(self, array, skew=0):
        """It starts `skew` elements past an aligned address."""
        start = self.size + _MARGIN + skew * array.itemsize
        self.size = (start + array.nbytes) // _MARGIN * _MARGIN + 2 * _MARGIN
        self.buffers.append(Buffer(self, start, np.ascontiguousarray(array)))
        return self.buffers[-1]

    def upload(self, device):
        host = np.full(self.size, _CANARY, np.uint8)
        for buffer in self.buffers:
            host[buffer.start : buffer.start + buffer.array.nbytes] = buffer.array.reshape(-1).view(np.uint8)
        self.memory = device.array(host)

    def download(self):
        self.host = self.memory.numpy()
        self.memory.free()


@dataclass
class Buffer:
    arena: Arena
    start: int
    array: np.ndarray

    @property
    def address(self):
        return self.arena.memory.address + self.start

    def read(self, name):
        host, end = self.arena.host, self.start + self.array.nbytes
        assert (host[self.start - _MARGIN : self.start] == _CANARY).all(), f"written before the start of {name}"
        assert (host[end : end + _MARGIN] == _CANARY).all(), f"written past the end of {name}"
        return host[self.start : end].view(self.array.dtype).reshape(self.array.shape)


@dataclass
class Case:
    """A problem's data and its reference, which several kernels can share.

    With "integers" every order of summation gives the same bits, and the reference's bound is zero. With "non-finite"
    a few inputs are NaN or infinite, and exactly the outputs whose window holds one must be too.
    """

    problem: object
    kind: str = "integers"
    seed: int = 0

    def __post_init__(self):
        values = "integers" if self.kind == "integers" else "reals"
        self.arrays = data.operands(self.problem, values, values, self.seed)
        if self.kind == "non-finite" and self.problem.dtype != "int8":
            x = self.arrays[data.factor_names(self.problem)[0]].reshape(-1)
            places = [0, x.size - 1, *np.random.default_rng(self.seed).integers(x.size, size=2)]
            x[places] = np.roll([np.nan, np.inf, -np.inf, np.nan], self.seed)
        self.references = expect_all(self.problem, self.arrays)
        self.expected = self.references[self.problem.written]

    def check(self, device, family, config=None, skew=0):
        """`config` defaults to the best prebuilt one. A `skew` suits only candidates whose alignment is 1."""
        family = family_named(family) if isinstance(family, str) else family
        if config is None:
            config = prebuilt_candidates(self.problem, device.info, [family])[0][1].config
        return check_together(device, [Run(self, family, config, skew)])[0]

    def run(self, device, program):
        """The output of a program, with the canaries checked but not the values."""
        run = Run(self, None, {})
        arena = Arena()
        run.place(program, arena)
        arena.upload(device)
        run.launch()
        arena.download()
        return run.output()


@dataclass
class Chosen:
    """A planner's choice in the place of a family, so that it runs between canaries in whatever form it has."""

    choice: object

    @property
    def name(self):
        return self.choice.family.name

    def build(self, problem, device, config):
        return self.choice.build(device)


@dataclass
class Run:
    """One kernel on one case."""

    case: Case
    family: object
    config: dict
    skew: int = 0

    @contextlib.contextmanager
    def named_on_failure(self):
        try:
            yield
        except (AssertionError, rc.Error) as error:
            error.add_note(f"{self.family.name} {dict(self.config)}, skew {self.skew}: {self.case}")
            raise

    def place(self, program, arena):
        """Each output starts as the complement of its right bits, which is wrong in any type."""
        self.program = program
        self.inputs = {name: arena.add(array, self.skew * (array.ndim > 1)) for name, array in self.case.arrays.items()}
        self.outputs = {}
        for name, expected in self.case.references.items():
            right = np.ascontiguousarray(expected.values)
            self.outputs[name] = arena.add((~right.view(np.uint8)).view(right.dtype), self.skew)
        self.workspace = arena.add(np.full(self.program.workspace_size, 0xFF, np.uint8))
        self.counters = arena.add(np.zeros(self.program.counters_size, np.uint8))

    def launch(self):
        addresses = {name: buffer.address for name, buffer in (self.inputs | self.outputs).items()}
        workspace = self.workspace.address if self.program.workspace_size else 0
        addresses["counters"] = self.counters.address if self.program.counters_size else 0
        for step in self.program.bind(Buffers(workspace=workspace, **addresses)):
            step.launcher(*step.args)

    def output(self):
        for name, buffer in self.inputs.items():
            assert buffer.read(name).tobytes() == buffer.array.tobytes(), f"{name} was written"
        self.workspace.read("the workspace")
        assert not self.counters.read("the counters").any(), "the counters were not left at zero"
        written = self.case.problem.written
        return self.outputs[written].read(written)

    def verdict(self):
        result = self.output()
        with warnings.catch_warnings():
            # A reference of only zeros or non-finite values is a real check here, since the output starts poisoned.
            warnings.filterwarnings("ignore", "(?s)passed, but inconclusive.*(zero|nan)-reference")
            for name, expected in self.case.references.items():
                rc.assert_close(self.outputs[name].read(name), expected)
        return result


def check_together(device, runs):
    """One upload and one download for them all: on a GPU that is shared, each wait costs milliseconds."""
    arena, results = Arena(), []
    for run in runs:
        with run.named_on_failure():
            run.place(run.family.build(run.case.problem, device, run.config), arena)
    arena.upload(device)
    for run in runs:
        with run.named_on_failure():
            run.launch()
    arena.download()
    for run in runs:
        with run.named_on_failure():
            results.append(run.verdict())
    return results


def check(problem, device, family, config=None, kinds=("integers", "reals"), seed=0, skew=0):
    for kind in kinds:
        Case(problem, kind, seed).check(device, family, config, skew)
