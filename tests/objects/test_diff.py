import pytest

import rawconv as rc
from tests.objects import building
from tests.objects.building import ptx_text

P, N, F = ".param .u64 k_param_0", ".param .u32 k_param_1", ".param .f32 k_param_2"


def kinds(result):
    return sorted((change.kind, change.breaking) for change in result.changes)


@pytest.mark.parametrize(
    ("old", "new", "breaking", "safe"),
    [
        ([f"k({P}, {N})"], [f"k({P}, {N})"], [], []),
        (["k()"], ["k()", "j()"], [], ["kernel added"]),
        (["k()", "j()"], ["k()"], ["kernel removed"], []),
        ([f"k({P})"], [f"k({P}, {N})"], ["appended", "size changed"], []),
        ([f"k({P}, {N})"], [f"k({P})"], ["removed", "size changed"], []),
        ([f"k({P}, {N})"], [f"k({P}, {F})"], ["retyped"], []),
        ([f"k({N})"], [f"k({P})"], ["resized", "size changed"], []),
        ([f"k({P}, {N})"], [f"k({P}, {F}, {N})"], ["inserted", "moved", "size changed"], []),
        (["k(.param .u32 m, .param .u32 n)"], ["k(.param .u32 n, .param .u32 m)"], ["moved", "moved"], []),
        (["k(.param .u32 m)"], ["k(.param .u32 rows)"], [], ["renamed"]),
        (["k(.param .align 64 .b8 m[128])"], ["k(.param .align 128 .b8 m[128])"], ["moved"], []),
        ([f"_Z1kPf({P})"], [f"_Z1kPd({P})"], ["retyped", "symbol changed"], []),
        ([f"_Z1kPf({P})"], [f"_Z1kPKf({P})"], ["symbol changed"], ["retyped"]),
        (["k() .maxntid 256"], ["k() .maxntid 128"], ["bounds changed"], []),
        (["k()"], ["k() .maxntid 512"], ["bounds changed"], []),
        (["k() .maxntid 128"], ["k()"], [], ["bounds changed"]),
        (["k() .reqntid 128"], ["k() .reqntid 64, 2"], ["bounds changed"], []),
        (["k() .reqntid 128"], ["k()"], [], ["bounds changed"]),
        (["k()"], ["k() .reqnctapercluster 2"], ["bounds changed"], []),
    ],
)
def test_changes_between_builds(old, new, breaking, safe):
    result = rc.diff(ptx_text(*old), ptx_text(*new))
    assert kinds(result) == sorted([(kind, True) for kind in breaking] + [(kind, False) for kind in safe])
    assert result.breaking == bool(breaking)


def test_one_source_is_compatible_across_formats_targets_and_vendors():
    builds = [
        building.ptx(),
        building.cubin(abi=7, target="sm_70"),
        building.cubin(),
        building.hsaco(),
        building.bundle(),
    ]
    for old in builds:
        for new in builds[:-1] if old is not builds[-1] else builds[:3]:
            assert not rc.diff(old, new).breaking, rc.diff(old, new)


def test_a_change_is_seen_across_vendors():
    result = rc.diff(building.cubin(), building.hsaco(building.SAMPLE.replace("int n)", "long n)")), kernel="saxpy")
    assert "BREAKS  argument 4 was resized from 4 to 8 bytes" in str(result)
    assert result.compared == ("cubin sm_90 -> hsaco gfx942",)


def test_an_over_aligned_argument_moves_between_targets():
    source = 'struct alignas(64) Map { char b[128]; }; extern "C" __global__ void k(int*, Map) {}'
    both = building.fatbin(source)
    assert rc.diff(both, both).changes == ()
    result = rc.diff(both, both, old_target="sm_80", new_target="sm_90")
    assert (result.changes[0].message, result.breaking) == ("argument 2 moved from offset 32 to 48", True)
    assert kinds(rc.diff(building.ptx(source), building.cubin(source))) == [("offset unknown", False)]


def test_dropping_a_target_breaks_only_if_nothing_serves_it():
    whole, bare = building.fatbin(), building.fatbin(with_ptx=False)
    assert kinds(rc.diff(whole, building.fatbin(targets=("sm_90a",)))) == [("target removed", False)]
    assert kinds(rc.diff(bare, building.fatbin(targets=("sm_90a",), with_ptx=False))) == [("target removed", True)]
    assert kinds(rc.diff(whole, bare)) == [("target removed", True)]
    assert kinds(rc.diff(bare, whole)) == [("target added", False)]


def test_a_newly_unreadable_image_does_not_pass():
    damaged = building.fatbin().replace(b"\x7fELF", b"\0ELF", 1)
    assert ("unreadable", True) in kinds(rc.diff(building.fatbin(), damaged))
    assert not rc.diff(damaged, damaged).breaking
