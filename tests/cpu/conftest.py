import pytest

import rawconv as rc


@pytest.fixture(scope="session")
def cpu():
    """For what only the CPU device does, whichever device the other tests run on."""
    return rc.Device("cpu")
