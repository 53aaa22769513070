"""The names of devices."""

import pytest

import rawconv as rc


def test_each_spelling_of_a_device_gives_the_one_object():
    assert rc.Device("cpu") is rc.Device(" CPU:0") is rc.Device("cpu:sm_80")
    for name in ("cpu:sm_90", "cpu:gfx942"):
        device = rc.Device(name)
        assert (str(device), device.info.target.partition(":")[0]) == (name, name[4:]) and device is rc.Device(name)


@pytest.mark.parametrize("name", ["cuda:sm_90", "tpu", "cpu:", "cuda:-1", "cpu:sm_90:0"])
def test_what_is_no_name_is_refused(name):
    with pytest.raises(rc.ArgumentError, match='is not a device: expected "cuda", "hip" or "cpu"'):
        rc.Device(name)
