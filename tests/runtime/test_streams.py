import gc

import numpy as np
import pytest

import rawconv as rc
from tests.runtime.kernels import SAXPY, SLOW, SLOW_PUT


def test_events_time_and_order(device, saxpy):
    first, second, x, y = device.stream(), device.stream(), device.array(np.ones(4, "f")), device.zeros(4)
    start = first.record()
    saxpy[1, 4, 0, first](1.0, x, y, 4)
    stop = device.event().record(first)
    second.wait(stop)
    second.wait(first)
    assert y.numpy(stream=second).tolist() == [1] * 4
    assert start.elapsed_ms(stop) >= 0
    assert stop.done
    with pytest.raises(rc.ArgumentError, match="record both events"):
        start.elapsed_ms(device.event())


@pytest.mark.gpu
def test_a_stream_really_waits(device, build, nvidia):
    put, first, second = build(SLOW_PUT).kernel(), device.stream(), device.stream()
    a, b, c = (device.zeros(1) for _ in range(3))
    put[1, 1, 0, first](b, a, 10 * SLOW)
    event = first.record()
    assert not event.done
    second.wait(event)
    put[1, 1, 0, second](c, b, 0)
    assert c.numpy(stream=second)[0] == 2


def test_a_graph_replays_what_was_captured(device, saxpy):
    stream, x, y = device.stream(), device.zeros(4), device.zeros(4)
    source = device.pinned(4)
    with stream.capture() as graph:
        x.copy_from(source, stream=stream)
        for a in (1.0, 10.0):
            saxpy[1, 4, 0, stream](a, x, y, 4)
    assert not y.numpy().any()
    for value, other in ((1, None), (2, device.stream())):
        source[:] = value
        graph.launch(other)
        device.synchronize()
    assert y.numpy().tolist() == [33] * 4


def test_a_graph_keeps_its_kernels_and_arrays(device, module):
    stream, x, y, doomed = device.stream(), device.array(np.ones(4, "f")), device.zeros(4), device.zeros(4)
    own, address, doomed_address = device.load(module.code), x.address, doomed.address
    with stream.capture() as graph:
        own.kernel("saxpy", SAXPY)[1, 4, 0, stream](3.0, x, y, 4)
        del doomed  # freeing must not spoil the capture
    assert device.allocation_at(doomed_address) is None
    own.unload()
    x.free()
    gc.collect()
    graph.launch()
    assert y.numpy().tolist() == [3] * 4
    del graph
    assert device.allocation_at(address) is None


def test_a_failed_capture_leaves_the_stream_usable(device, saxpy):
    stream, x = device.stream(), device.array(np.ones(4, "f"))
    with pytest.raises(rc.ArgumentError, match="is missing"), stream.capture() as graph:
        saxpy[1, 4, 0, stream](1.0, x, x)
    with pytest.raises(rc.ArgumentError, match="its capture failed"):
        graph.launch()
    saxpy[1, 4, 0, stream](1.0, x, x, 4)
    assert x.numpy().tolist() == [2] * 4


@pytest.mark.gpu
def test_forgetting_the_stream_in_a_capture_is_explained(device, saxpy, nvidia):
    stream, x = device.stream(), device.zeros(4)
    with pytest.raises(rc.DeviceError, match="give each launch and copy the capturing stream"), stream.capture():
        saxpy[1, 4](1.0, x, x, 4)
    assert not x.numpy().any()


def test_a_wrong_stream_is_refused(device, saxpy):
    other = rc.Device.from_backend(device.backend)
    for stream, words in (
        ("default", "got str as a stream"),
        (-1, "not a stream"),
        (other.stream(), "got a stream of"),
    ):
        with pytest.raises(rc.ArgumentError, match=words):
            saxpy[1, 1, 0, stream]
