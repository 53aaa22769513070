"""What holds for the rig's release of ROCm, and need not for a later one."""

import pytest

import rawconv as rc


@pytest.mark.parametrize("target", ["gfx950", "gfx11-generic"])
def test_a_target_that_is_too_new_is_an_error_and_no_crash(target):
    with pytest.raises(rc.CompileError, match=target):
        rc.compile("__global__ void k() {}", target=target)
