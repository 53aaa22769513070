import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import rawconv as rc

RECORD = np.dtype([("a", "i2"), ("b", "f8")], align=True)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint64", "float16", "complex64", "bfloat16", ml_dtypes.float8_e4m3fn, "int4", RECORD]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_any_type_and_shape_comes_back(device, dtype, shape):
    host = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    array = device.array(host)
    assert (array.shape, array.dtype, array.nbytes) == (host.shape, host.dtype, host.nbytes)
    assert np.array_equal(np.asarray(array), host)
    assert np.array_equal(array.copy().numpy(), host)
    assert device.zeros(shape, dtype).numpy().tobytes() == bytes(host.nbytes)


def test_one_element_has_its_own_truth(device):
    flags = device.array(np.array([0, 3], "int32"))
    assert (bool(flags[0]), bool(flags[1]), bool(flags[:0])) == (False, True, True)


def test_host_arrays_in_any_order_and_byte_order(device):
    host = np.arange(12, dtype=">i4").reshape(3, 4)
    assert device.array(host.T[::-1]).numpy().tolist() == host.T[::-1].tolist()
    assert device.array([1, 2], "bf16").dtype == ml_dtypes.bfloat16


@settings(max_examples=60)
@given(index=arrays.basic_indices((3, 4, 5), allow_newaxis=True))
def test_views_read_and_write_what_numpys_do(device, index):
    host = np.arange(60, dtype="int16").reshape(3, 4, 5)
    array = device.array(host)
    view = array[index]
    assert np.array_equal(view.numpy(), host[index])
    assert np.array_equal(view.T.copy().numpy(), host[index].T)
    array[index] = host[index] = -300
    assert np.array_equal(array.numpy(), host)


def test_reshape_view_and_astype(device):
    array = device.array(np.ones((2, 4), "f"))
    assert array.reshape(-1, 2).shape == array.reshape((4, 2)).shape == (4, 2)
    assert array.view("uint16").numpy()[0, :2].tolist() == [0, 0x3F80]
    assert array.astype("int8").numpy().tolist() == [[1] * 4] * 2
    assert [row.shape for row in array] == [(4,), (4,)]


def test_a_view_keeps_the_memory_until_it_goes(device):
    view = device.array([1, 2, 3])[1:]
    address = view.address
    assert device.allocation_at(address) == (address - 8, 24)
    assert view.numpy().tolist() == [2, 3]
    del view
    assert device.allocation_at(address) is None


def test_free_is_immediate_and_reaches_every_view(device):
    array = device.zeros(4)
    view, address = array[1:].view("uint8"), array.address
    array.free()
    array.free()
    assert device.allocation_at(address) is None
    for use in (array.numpy, view.numpy, view.copy, lambda: view.fill(0), lambda: array[0]):
        with pytest.raises(rc.ArgumentError, match="was freed"):
            use()


def test_pinned_memory_copies_in_stream_order(device):
    stream, source, result = device.stream(), device.pinned((2, 3), "bfloat16"), device.pinned((2, 3), "bfloat16")
    source[:] = 1.5
    array = device.empty((2, 3), "bfloat16").copy_from(source, stream=stream)
    array.copy_to(result, stream=stream)
    stream.synchronize()
    assert (result == 1.5).all()


def test_copies_and_pickles_do_not_share_memory(device):
    array = device.array([1, 2])
    for twin in (copy.deepcopy(array), pickle.loads(pickle.dumps(array))):
        assert twin.device is device
        assert twin.address != array.address
        assert twin.numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda device: device.empty(-1), "negative"),
        (lambda device: device.empty((2.0,)), "sequence of integers"),
        (lambda device: device.empty(1, "flaot"), "not a NumPy or ml_dtypes type"),
        (lambda device: device.array([object()]), "cannot hold"),
        (lambda device: device.array([[1], [1, 2]]), "cannot make an array"),
        (lambda device: device.empty(3).copy_from(np.ones(4)), r"shape \(4,\)"),
        (lambda device: device.empty(3).numpy(out=np.ones(3)), "float64"),
        (lambda device: device.empty(3).reshape(2), "reshape"),
        (lambda device: device.empty(3)[3], "out of bounds"),
        (lambda device: device.empty(3)[[0, 1]], "integers and slices"),
        (lambda device: device.empty(3, "uint8").view("float32"), "cannot view"),
        (lambda device: rc.Device("gpu"), "not a device"),
    ],
)
def test_misuse_is_refused(device, misuse, words):
    with pytest.raises(rc.ArgumentError, match=words):
        misuse(device)


def test_each_device_has_one_object(device):
    assert rc.Device(device) is rc.Device(device.spec) is rc.Device(device.spec.upper()) is device
