import pytest

import rawconv as rc
from rawconv.objects.selection import best_images, ranked_images


def holding(*labels):
    return rc.CodeObject(tuple(rc.Image(*label.split(), {}, b"") for label in labels), "lib.so")


@pytest.mark.parametrize(
    ("device", "labels", "expected"),
    [
        ("sm_90", ["ptx sm_90", "cubin sm_80", "cubin sm_90"], "cubin sm_90"),
        ("sm_90", ["cubin sm_90", "cubin sm_90a"], "cubin sm_90a"),
        ("sm_89", ["cubin sm_80", "cubin sm_86", "ptx sm_89", "cubin sm_90"], "cubin sm_86"),
        ("sm_90", ["cubin sm_80", "ptx sm_75", "ptx sm_80", "ptx sm_100"], "ptx sm_80"),
        ("sm_100", ["ptx sm_90a", "ptx sm_80"], "ptx sm_80"),
        ("sm_103", ["cubin sm_100a", "cubin sm_100f", "cubin sm_100"], "cubin sm_100f"),
        ("sm_103", ["ptx sm_100a", "ptx sm_100f", "ptx sm_90"], "ptx sm_100f"),
        ("sm_120", ["ptx sm_100f", "cubin sm_100", "ptx sm_90"], "ptx sm_90"),
        ("sm_100", ["cubin sm_103", "ptx sm_103f", "hsaco gfx942"], None),
        ("sm_80", ["cubin sm_86", "cubin sm_75"], None),
        (
            "gfx90a:sramecc+:xnack-",
            ["hsaco gfx90a:xnack+", "hsaco gfx90a", "hsaco gfx90a:xnack-"],
            "hsaco gfx90a:xnack-",
        ),
        ("gfx90a:sramecc+:xnack+", ["hsaco gfx90a:xnack-", "hsaco gfx90a"], "hsaco gfx90a"),
        ("gfx942:sramecc+:xnack-", ["hsaco gfx9-4-generic:xnack-", "hsaco gfx942"], "hsaco gfx942"),
        ("gfx1101", ["hsaco gfx1100", "hsaco gfx11-generic", "ptx sm_75"], "hsaco gfx11-generic"),
        ("gfx942:sramecc+:xnack-", ["hsaco gfx942:sramecc-", "hsaco gfx942:xnack+", "hsaco gfx9-generic"], None),
    ],
)
def test_best_image(device, labels, expected):
    for code in (holding(*labels), holding(*reversed(labels))):
        if expected is None:
            with pytest.raises(rc.LoadError, match=rf"lib\.so has no image that runs on .*{labels[0]}"):
                best_images(code, device)
        else:
            (image,) = best_images(code, device)
            assert f"{image.format} {image.target}" == expected


def test_each_unit_gets_its_own_ranking():
    builds = [("ptx", "sm_80", 0), ("cubin", "sm_90", 0), ("ptx", "sm_75", 1), ("cubin", "sm_100", 2)]
    images = tuple(rc.Image(kind, target, {}, b"", unit=unit) for kind, target, unit in builds)
    assert ranked_images(rc.CodeObject(images), "sm_90") == [[images[1], images[0]], [images[2]]]
    assert best_images(rc.CodeObject(images), "sm_90", formats=("ptx",)) == [images[0], images[2]]
