import pytest

from examples import gallery


@pytest.mark.parametrize("name", gallery.GALLERY)
def test_the_twin_passes_and_the_fault_is_named(name):
    diagnosis = gallery.diagnose(name)
    assert gallery.is_named(name, diagnosis), diagnosis or "nothing was noticed"
