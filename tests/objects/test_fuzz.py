import pytest

from tests.objects import building
from tools.fuzz_objects import fuzz


@pytest.mark.parametrize("family", ["ptx", "cubin", "fatbin", "hsaco", "bundle", "host", "archive"])
def test_mutations_are_read_or_refused(family):
    samples = {name: data for name, data in building.corpus().items() if name.startswith(family)}
    assert samples
    for name, data in samples.items():
        outcomes, faults = fuzz(name, data, cases=120)
        assert faults == []
        assert outcomes["refused"] + outcomes["read with changes"] > 0, "the mutations never reached the parser"
