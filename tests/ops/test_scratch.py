"""Who owns scratch memory, and for how long."""

import dataclasses
import gc
import threading

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels.family import Buffers
from rawconv.ops import dispatch, executable, planner
from rawconv.ops.choices import Choice
from rawconv.ops.running import binding, scratch
from rawconv.ops.running.runner import Runner
from tests.drivers import stand_in

WORKSPACE = 1 << 20
PROBLEM = rc.ConvProblem(1, 8, 8, (4, 4), (1, 1))


@pytest.fixture
def used(monkeypatch):
    """Every program asks for scratch memory. This lists the workspace and the counters that each call gets."""
    seen, build, run = [], Choice.build, binding.Bindings.run

    def greedy(self, device):
        program = build(self, device)
        return dataclasses.replace(program, workspace_size=WORKSPACE, counters_size=max(64, program.counters_size))

    def spy(self, addresses, stream):
        seen.append(addresses[-2:])
        run(self, addresses, stream)

    monkeypatch.setattr(Choice, "build", greedy)
    monkeypatch.setattr(binding.Bindings, "run", spy)
    monkeypatch.setattr(dispatch, "_calls", {})
    monkeypatch.setattr(dispatch, "_load", planner.load)
    return seen


@pytest.fixture
def arrays(device):
    shapes = PROBLEM.x_shape, PROBLEM.w_shape, PROBLEM.y_shape
    return [device.array(np.ones(shape, "float16")) for shape in shapes]


@pytest.mark.parametrize("planned", [False, True])
def test_each_graph_owns_its_scratch_for_as_long_as_it_lives(device, used, arrays, planned):
    x, w, y = arrays
    stream = device.stream()
    call = rc.plan(PROBLEM, device).on(stream) if planned else lambda x, w, y: rc.conv(x, w, out=y, stream=stream)
    call(x, w, y)
    graphs = []
    for _ in range(2):
        with stream.capture() as graph:
            call(x, w, y)
            call(x, w, y)
        graphs.append(graph)
    eager, first, again, second, _ = used
    assert first == again
    assert len({*eager, *first, *second}) == 6
    y.fill_bytes(0)
    graph.launch()
    assert (y.numpy() == 8).all()
    del graphs[0]
    assert not set(first) & set(device.allocations)
    assert set(second) <= set(device.allocations)


def test_a_threads_scratch_ends_with_it(device, used, arrays):
    x, w, y = arrays
    thread = threading.Thread(target=lambda: [rc.conv(x, w, out=y) for _ in range(2)])
    thread.start()
    thread.join()
    assert used[0] == used[1]
    assert not set(used[0]) & set(device.allocations)


def test_a_threads_streams_keep_only_a_share_of_the_memory(device, monkeypatch):
    monkeypatch.setattr(scratch, "_THREAD_SHARE", 3.5 * WORKSPACE / device.info.memory)
    monkeypatch.setattr(scratch._thread, "streams", {})
    for stream in range(1, 9):
        scratch.of_thread(device, stream, WORKSPACE).workspace_address(WORKSPACE)
    assert [stream for _, stream in scratch._thread.streams] == [6, 7, 8]


@pytest.mark.gpu
def test_pytorchs_allocator_gives_the_workspace(device, used):
    torch = pytest.importorskip("torch")
    x, w = (torch.ones(shape, dtype=torch.half, device="cuda") for shape in (PROBLEM.x_shape, PROBLEM.w_shape))
    y, before = rc.conv(x, w), torch.cuda.memory_allocated()
    assert device.allocation_at(used[0][0]) is None
    torch.cuda.reset_peak_memory_stats()
    rc.conv(x, w, out=y)
    assert torch.cuda.max_memory_allocated() - before >= WORKSPACE
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_a_cupy_graph_owns_its_scratch_until_it_is_destroyed(device, used):
    cupy = pytest.importorskip("cupy")
    x, w, y = (cupy.ones(shape, "float16") for shape in (PROBLEM.x_shape, PROBLEM.w_shape, PROBLEM.y_shape))

    def captured():
        stream.begin_capture()
        rc.conv(x, w, out=y)
        return stream.end_capture()

    with cupy.cuda.Stream() as stream:
        rc.conv(x, w)
        first, second = captured(), captured()
        assert device.allocation_at(used[0][0]) is None
        assert {*used[1], *used[2]} <= set(device.allocations)
        assert len({*used[1], *used[2]}) == 4
        first.launch(stream)
        assert (y == 8).all()
    watched = list(scratch._foreign_graphs.values())[-2:]
    assert not any(graph.is_destroyed() for graph in watched)
    del first
    gc.collect()
    for _ in range(500):  # the driver tells from a thread of its own
        if not watched[0].is_destroyed():
            threading.Event().wait(0.01)
    assert [graph.is_destroyed() for graph in watched] == [True, False]
    del second


@pytest.mark.parametrize(
    "problem",
    [
        rc.ConvProblem(1, 512, 512, (7, 7), (3, 3), pad_left=1, layout="nhwc", bias=True),
        rc.ConvProblem(8, 67, 64, (28, 28), (3, 3)),
        rc.ConvProblem(8, 3, 64, (64, 64), (7, 7), stride=2, layout="nhwc"),
    ],
    ids=lambda problem: problem.label,
)
def test_moved_launches_have_the_bytes_of_ones_bound_afresh(device, problem, tmp_path, monkeypatch):
    if device.info.emulated:
        monkeypatch.setenv("RAWCONV_NO_COMPILE", "1")
        device = stand_in.device(stand_in.load(stand_in.build(tmp_path)))
    loaded = executable.matching_executable(problem, device, None, None)
    bindings, rng = Runner(loaded)._bindings, np.random.default_rng(0)
    names = [*(operand.name for operand in problem.operands), "workspace", "counters"]
    for _ in range(4):
        addresses = tuple(0x7E00_0000_0000 + 256 * int(each) for each in rng.integers(1 << 30, size=len(names)))
        moved = bindings._add(bindings._packed, addresses, bindings._moved)
        steps = loaded.program.bind(Buffers(**dict(zip(names, addresses, strict=True))))
        assert [each.data for each in moved] == [step.launcher.kernel.pack(*step.args) for step in steps]
    assert all(bindings._movable.values())
    assert bindings._movable
