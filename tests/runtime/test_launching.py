import gc

import numpy as np
import pytest

import rawconv as rc
from rawconv.runtime.launching import observers
from tests.runtime.kernels import COMMON, SLOW


def test_every_way_to_launch(device, saxpy):
    x, y, stream = device.array(np.ones(200, "f")), device.zeros(200), device.stream()
    saxpy[4, 64](1.0, x, y, 200)
    saxpy[4, 64, 0](1.0, x, y, n=200)
    saxpy[(4,), [64, 1], 0, stream](1.0, x, y, 200)
    saxpy[np.int64(4), np.array([64, 1]), 0, stream.handle](1.0, x, y, 200)
    launch = saxpy.launcher(4, 64, shared=0, stream=None)
    launch.on(stream)(1.0, x, y, 200)
    launch.raw(saxpy.pack(1.0, x, y, 200))
    launch.raw(saxpy.pack(1.0, x, y, 200), stream=stream)
    assert (y.numpy() == 7).all()
    assert isinstance(launch, rc.Launcher)


def test_launchers_that_share_a_block_keep_their_own_grids(device, module):
    kernel, out = module.kernel("geometry"), device.zeros(6, "uint32")
    launchers = {grid: kernel[grid, (2, 3, 4)] for grid in ((3, 1, 1), (1, 2, 3))}
    for grid in (*launchers, *launchers):
        launchers[grid](out)
        assert out.numpy().tolist() == [*grid, 2, 3, 4]
    for grid in (1, 2, 3):
        kernel[grid, 5](out)
        assert out.numpy().tolist() == [grid, 1, 1, 5, 1, 1]


@pytest.mark.parametrize("grid", [0, (3, 0), (1, 1, 0)])
def test_an_empty_grid_launches_nothing_but_is_checked(device, module, grid):
    kernel, out = module.kernel("geometry"), device.zeros(6, "uint32")
    kernel[1, 1](device.zeros(6, "uint32"))
    kernel[grid, 1](out)
    kernel[grid, 1].raw(kernel.pack(out))
    assert not out.numpy().any()
    with pytest.raises(rc.ArgumentError):
        kernel[grid, 1]()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ((-1, 1), r"the grid \(-1, 1, 1\)"),
        ((2**32 + 1, 1), "the grid"),
        ((1.0, 1), "1.0 as the grid"),
        ((1, 1.0), "1.0 as the block"),
        (((1, 1, 1, 1), 1), "one to three integers"),
        (((), 1), "one to three integers"),
        (({1: 2}, 1), "one to three integers"),
        ((1, 0), "at least one thread"),
        ((1, 2048), "a block of 2048 threads, expected at most 1024"),
        ((1, 1, -1), "-1 bytes of dynamic shared memory"),
        ((1, 1, 2**20), "1048576 bytes of dynamic shared memory"),
        ((1, 1, 0.5), "0.5 as shared"),
        (4, "no block"),
        ((1, 1, 0, None, 0), "5 items"),
    ],
)
def test_a_wrong_configuration_is_refused(saxpy, config, words):
    saxpy[1, 1]
    with pytest.raises(rc.ArgumentError, match=f"saxpy: got .*{words}"):
        saxpy[config]


def test_a_block_over_the_kernels_bound_is_refused(module):
    with pytest.raises(rc.ArgumentError, match=r"bounded: got a block of 128 threads, expected at most 64, .* bound"):
        module.kernel("bounded")[1, (64, 2)]


def test_a_kernel_called_with_no_grid_says_so(saxpy):
    with pytest.raises(rc.ArgumentError, match=r"kernel\[grid, block\]"):
        saxpy(1.0)


def test_shared_memory_is_opted_in_and_static_counts(device, module):
    kernel, static = module.kernel("stage", "int* out, int last"), 16 * 1024
    most = device.info.max_shared - static
    launchers = {size: kernel[1, 2, size] for size in (most, 36 * 1024, 1024)}
    for size, launch in launchers.items():
        out = device.zeros(1, "int32")
        launch(out, size // 4 - 1)
        assert out.numpy()[0] == 42
    with pytest.raises(rc.ArgumentError, match=f"expected 0 to {most}: .* declares {static}"):
        kernel[1, 2, most + 1]


def test_variables(device, build):
    module, out = build(COMMON), device.zeros(4)
    table, counter = module.variable("table", "float32"), module.variable("counter", "int32", ())
    assert table.numpy().tolist() == [1, 2, 3, 4]
    assert module.variable("table").shape == (16,)
    module.variable("table").copy_from(np.array([5, 0, 0, 0], "f"))
    table[1:] = [6, 7, 8]
    module.kernel("look_up")[1, 4](out)
    module.kernel("count")[3, 5]()
    assert (out.numpy().tolist(), counter.numpy()) == ([5, 6, 7, 8], 15)
    with pytest.raises(rc.LoadError, match="no __device__ or __constant__ variable named 'saxpy'"):
        module.variable("saxpy")
    with pytest.raises(rc.ArgumentError, match="has 16 bytes"):
        module.variable("table", "float32", 5)
    del module
    gc.collect()
    assert counter.numpy() == 15


def test_an_unloaded_module_is_refused(device, module):
    own, out = device.load(module.code), device.zeros(4)
    kernel, table = own.kernel("look_up"), own.variable("table")
    launch = kernel[1, 4]
    launch(out)
    own.unload()
    for use in (lambda: launch(out), lambda: launch.raw(bytes(8)), lambda: kernel[2, 2], lambda: own.kernel("put")):
        with pytest.raises(rc.LoadError, match="was unloaded"):
            use()
    with pytest.raises(rc.ArgumentError, match="freed"):
        table.numpy()


def test_a_module_loads_from_a_path_or_bytes(device, module, tmp_path):
    (tmp_path / "object").write_bytes(module.image.data)
    for source in (tmp_path / "object", str(tmp_path / "object"), module.image.data, module.image):
        assert "saxpy" in device.load(source).kernels


def test_a_library_loads_each_unit_when_it_is_needed(device, module):
    source = '__device__ int answer = 42; extern "C" __global__ void other(int* out) { *out = answer; }'
    second = rc.compile(source, target=device).images[0]
    images = (module.image, rc.Image(second.format, second.target, second.kernels, second.data, second.version, unit=1))
    library, out = device.load(rc.CodeObject(images)), device.zeros(1, "int32")
    assert {"saxpy", "other"} <= library.kernels.keys()
    assert not library.resources
    library.kernel("other")[1, 1](out)
    assert (out.numpy()[0], library.variable("answer", "int32").numpy()[0], len(library.resources)) == (42, 42, 1)
    assert library.variable("table").nbytes == 16


@pytest.mark.gpu
def test_ptx_is_used_if_the_driver_refuses_the_cubin(device, module, nvidia):
    good = rc.compile(COMMON, target=device, output="cubin").images[0]
    too_new = rc.compile(COMMON, target="sm_121", output="cubin").images[0]
    mislabelled = rc.Image("cubin", good.target, good.kernels, too_new.data, good.version)
    assert device.load(rc.CodeObject((module.image, good))).image.format == "cubin"
    assert device.load(rc.CodeObject((module.image, mislabelled))).image.format == "ptx"


def test_a_failed_load_says_why(device, module):
    with pytest.raises(rc.LoadError, match=r"(?s)sapxy.*saxpy"):
        module.kernel("sapxy")
    with pytest.raises(rc.LoadError, match="geometry"):
        module.kernel()
    if device.info.emulated:  # it takes PTX for any target
        return
    with pytest.raises(rc.LoadError, match=f"(?s)(?=.*sm_121a)(?=.*{device.info.target.partition(':')[0]})"):
        device.load(b".version 9.0\n.target sm_121a\n.address_size 64\n.visible .entry f() { ret; }")


@pytest.mark.gpu
def test_the_drivers_own_refusals(device, nvidia):
    text = ".version {}\n.target sm_80\n.address_size 64\n.visible .entry f() {{ {}; }}"
    with pytest.raises(rc.LoadError, match=r"version 9\.9, newer than this driver"):
        device.load(text.format("9.9", "ret").encode())
    with pytest.raises(rc.LoadError, match=r"(?s)line 4.*frobnicate"):
        device.load(text.format("8.0", "frobnicate").encode())


def test_observers_see_every_launch_and_may_swallow_it(device, saxpy):
    x, y, seen = device.array(np.ones(4, "f")), device.zeros(4), []
    launch, data = saxpy[2, 2], saxpy.pack(1.0, x, y, 4)

    def watch(event):
        seen.append((event.kernel, event.config.grid, event.stream, event.data, event.args))
        return lambda: seen.append(y.numpy()[0])

    with observers.observing(watch):
        launch(1.0, x, y, n=4)
        launch.raw(data)
        with observers.observing(lambda event: True):
            launch(1.0, x, y, 4)
    launch(1.0, x, y, 4)
    assert seen == [(saxpy, (2, 1, 1), 0, data, (1.0, x, y, 4)), 1, (saxpy, (2, 1, 1), 0, data, None), 2]
    assert y.numpy()[0] == 3


CLUSTERS = """
#include <cooperative_groups.h>
extern "C" __global__ void neighbour(int* out) {
  __shared__ int mine;
  auto cluster = cooperative_groups::this_cluster();
  mine = blockIdx.x;
  cluster.sync();
  out[blockIdx.x] = *cluster.map_shared_rank(&mine, (cluster.block_rank() + 1) % cluster.num_blocks());
  cluster.sync();
}
extern "C" __global__ void __cluster_dims__(2) paired(int* out) {
  *out = cooperative_groups::this_cluster().num_blocks();
}
extern "C" __global__ void reverse(int* out, int* staged) {
  staged[blockIdx.x] = blockIdx.x;
  cooperative_groups::this_grid().sync();
  out[blockIdx.x] = staged[gridDim.x - 1 - blockIdx.x];
}
extern "C" __global__ void early(volatile int* flags, long long cycles) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); clock64() - start < cycles;) {}
  flags[0] = 1;
}
extern "C" __global__ void late(volatile int* flags) {
  flags[1] = flags[0];
  asm volatile("griddepcontrol.wait;" ::: "memory");
  flags[2] = flags[0];
}
"""


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4, 16])
def test_clusters(device, build, hopper, size):
    module, out = build(CLUSTERS), device.zeros(32, "int32")
    module.kernel("neighbour").launcher(32, 1, cluster=size)(out)
    assert np.array_equal(out.numpy().reshape(-1, size), np.roll(np.arange(32).reshape(-1, size), -1, axis=1))
    module.kernel("paired")[4, 1](out)
    assert out.numpy()[0] == 2
    with pytest.raises(rc.ArgumentError, match="a multiple of the cluster"):
        module.kernel("paired")[3, 1]
    with pytest.raises(rc.ArgumentError, match="which the kernel requires"):
        module.kernel("paired").launcher(8, 1, cluster=8)


@pytest.mark.gpu
def test_a_cooperative_launch(device, build, hopper):
    reverse, out = build(CLUSTERS).kernel("reverse"), device.zeros(64, "int32")
    reverse.launcher(64, 32, cooperative=True)(out, device.zeros(64, "int32"))
    assert out.numpy().tolist() == list(range(63, -1, -1))
    with pytest.raises(rc.ArgumentError, match=r"reverse: got a cooperative grid of 100000 blocks, expected at most"):
        reverse.launcher(100_000, 32, cooperative=True)(out, out)


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", [False, True])
def test_overlap_starts_a_kernel_before_the_last_has_ended(device, build, hopper, overlap):
    module, stream, flags = build(CLUSTERS), device.stream(), device.zeros(3, "int32")
    early, late = (
        module.kernel("early")[1, 1, 0, stream],
        module.kernel("late").launcher(1, 1, 0, stream, overlap=overlap),
    )
    with stream.capture() as graph:
        early(flags, SLOW)
        late(flags)
    graph.launch()
    assert flags.numpy().tolist() == [1, int(not overlap), 1]
