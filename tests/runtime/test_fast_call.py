"""The generated `__call__` must pack what the full checks pack, and let through nothing that they refuse."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rawconv as rc
from rawconv.abi.c import prototype
from rawconv.abi.signature import Param, Signature
from rawconv.abi.types import Integer, Opaque, Pointer
from rawconv.drivers.backend import FunctionInfo, PreparedLaunch
from rawconv.runtime.fast_call import tensors

DECLARED = "bool, char, int8_t, uint16_t, int, unsigned, long long, size_t, half, __nv_bfloat16, float, double, int2"
TYPES = [param.type for param in prototype.parse(DECLARED + ", void*, float*, int*, float4*, char*, void**").params]
TYPES += [Integer(4), Integer(8, maybe_pointer=True), Opaque(4), Opaque(8), Pointer(size=4)]
NUMBERS = [0, 1, -1, 255, 2**31, -(2**31) - 1, 2**63, 2**64, 2**53 + 1, True, 0.1, -0.0, 7e4, 1e300, np.inf, np.nan]
NUMBERS += [np.int8(-3), np.uint32(2**32 - 1), np.int64(2**40), np.uint64(2**63), np.True_, ctypes.c_int(3)]
NUMBERS += [
    np.float16(1.5),
    np.float32(0.1),
    np.float64(1e300),
    np.uint32(0x7FA00001).view("f"),
    np.timedelta64(1, "s"),
]
OTHERS = [None, "1", 1j, (1, 2), b"abcd", np.ones(2, "f"), np.array(3), rc.ptr(64)]


class Recorder(PreparedLaunch):
    def __init__(self, size, log):
        self.buffer, self.grid, self.stream = ctypes.create_string_buffer(size), None, 0
        self.fire = lambda: log.append((self.grid, self.stream, self.buffer.raw))

    def set_grid(self, *grid):
        self.grid = grid

    def set_stream(self, stream):
        self.stream = stream

    def recover(self, status):
        raise AssertionError


@pytest.fixture(scope="module")
def rig(device):
    """A device that records launches, a way to make a kernel of any signature on it, and the record."""
    log = []

    class Recording:
        info = device.info

        def prepare(self, function, signature, config, size):
            return Recorder(size, log)

        def encode_tensor_map(self, spec):
            return bytes(range(128))

    recording = rc.Device.from_backend(Recording())
    owner = type("Owner", (), {"device": recording, "sites": set(), "check_loaded": lambda self: None})()

    def kernel(*types):
        params = tuple(Param(16 * index, kind.size, kind, name=f"p{index}") for index, kind in enumerate(types))
        return rc.Kernel(owner, 0, FunctionInfo(1024, 0, 0), Signature("k", params), None, False)

    return recording, kernel, log


def arrays(device):
    made = [rc.DeviceArray.at(device, address, 8, dtype) for address in (256, 260, 257) for dtype in ("f", "i", "b")]
    freed = rc.DeviceArray.at(device, 512, 8, "f")
    freed.free()
    return [*made, made[0][::2], freed, rc.DeviceArray.at(rc.Device("cpu"), 256, 8, "f")]


def outcome(action):
    try:
        return action()
    except rc.ArgumentError as error:
        return str(error)


@pytest.mark.parametrize("kind", TYPES, ids=repr)
def test_every_type_with_every_value(rig, kind):
    device, make, log = rig
    kernel, first = make(Pointer(), kind), arrays(device)[0]
    launch, accepted = kernel[1, 1], 0
    for value in NUMBERS + OTHERS + arrays(device):
        expected = outcome(lambda value=value: kernel.pack(first, value))
        assert outcome(lambda value=value: launch(first, value) or log.pop()[2]) == expected, value
        assert outcome(lambda value=value: launch(p1=value, p0=first) or log.pop()[2]) == expected, value
        accepted += isinstance(expected, bytes)
    assert accepted
    assert not log


JOB = (
    "struct Row { const float* x; short n; }; struct Job { Row row; float* y[2]; double a; CUtensorMap map; }; Job job"
)


@pytest.fixture
def general(monkeypatch):
    """The calls that reach the full checks."""
    calls, launch = [], rc.Launcher._launch
    monkeypatch.setattr(rc.Launcher, "_launch", lambda *args: calls.append(args) or launch(*args))
    return calls


def test_structs_of_arrays_and_tensor_maps_are_quick_and_checked(rig, general):
    device, make, log = rig
    kernel, (x, *others) = make(prototype.parse(JOB).params[0].type), arrays(device)
    under = [rc.DeviceArray.at(where, 256, (4, 8), "f") for where in (device, device, rc.Device("cpu"))]
    good, *bad_maps = (rc.tensor_map(array, (4, 8)) for array in under)
    under[1].free()
    job = {"row": {"x": x, "n": 3}, "y": [x, None], "a": 0.5, "map": good}
    launch = kernel[1, 1]
    launch(job)
    general.clear()
    launch(job)
    assert not general
    assert log.pop()[2] == log.pop()[2] == kernel.pack(job)
    variants = [job | {"more": 1}, {"other" if name == "a" else name: value for name, value in job.items()}]
    for value in NUMBERS + OTHERS + others + bad_maps + [bytes(128), [x], (x, x), [x] * 3]:
        variants += [job | {name: value} for name in job] + [job | {"y": (None, value)}]
        variants += [job | {"row": job["row"] | {name: value}} for name in job["row"]]
    for each in variants:
        expected = outcome(lambda each=each: kernel.pack(each))
        assert outcome(lambda each=each: launch(each) or log.pop()[2]) == expected, each


def test_the_guard_for_tensors_passes_only_what_the_usual_checks_would():
    torch = pytest.importorskip("torch")
    namespace, x = {}, torch.zeros(4, 6)
    tensors.Learner(namespace).learn(x, torch.zeros(()))
    recognise = namespace["recognise"]
    assert recognise(torch.zeros(9, 6), torch.ones(()))
    wrong = [x.half(), x[::2], x[:, :3], x.T.contiguous().T, x.to("meta"), x.to_sparse(), x[0], torch._neg_view(x)]
    for value in [*wrong, x[:1].expand(4, 6), x.as_subclass(type("Other", (torch.Tensor,), {})), x.numpy(), None]:
        assert not recognise(value, torch.ones(())), value


STEPS = st.tuples(st.integers(0, 3), st.sampled_from(["position", "keyword", "raw", "raw elsewhere", "refused"]))


@settings(max_examples=50)
@given(steps=st.lists(STEPS, max_size=12))
def test_launchers_that_share_a_slot_never_borrow_a_grid_or_a_stream(rig, steps):
    _, make, log = rig
    kernel, side, elsewhere = make(Integer(4)), 2**20, 2**21
    aims = [(1, None), (2, None), (1, side), (2, side)]
    launchers = [kernel[grid, 32, 0, stream] for grid, stream in aims]
    for index, way in steps:
        launch, (grid, stream) = launchers[index], aims[index]
        if way == "refused":
            assert "expected an integer" in outcome(lambda launch=launch: launch(0.5))
            continue
        if way.startswith("raw"):
            stream = elsewhere if way == "raw elsewhere" else stream
            launch.raw(b"\7\0\0\0", elsewhere if way == "raw elsewhere" else None)
        else:
            launch(7) if way == "position" else launch(p0=7)
        assert log.pop() == ((grid, 1, 1), stream or 0, b"\7\0\0\0")
