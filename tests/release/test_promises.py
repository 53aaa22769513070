import pytest

from tests.release import promises, surface


def is_broken(tmp_path, monkeypatch, name, old, new):
    (tmp_path / f"{name}.txt").write_text(old + "\n")
    monkeypatch.setattr(promises, "RELEASED", tmp_path)
    return promises.broken(name, [new]) == [old]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("f(a, b=1, *, c=None)", False),
        ("f(a, b=1, d=2, *, e=3, c=None)", False),
        ("f(a=0, b=1, c=None)", False),
        ("f(a, d=2, b=1, *, c=None)", True),
        ("f(a, b=2, *, c=None)", True),
        ("f(a, *, b=1, c=None)", True),
        ("f(a, /, b=1, *, c=None)", True),
        ("f(a, b=1)", True),
        ("f(a, b=1, *, c=None, d)", True),
        ("g(a, b=1, *, c=None)", True),
    ],
)
def test_a_signature_may_only_gain_options(tmp_path, monkeypatch, new, expected):
    assert is_broken(tmp_path, monkeypatch, "signatures", "f(a, b=1, *, c=None)", new) == expected


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("run -m --mode a|b|c", False),
        ("run -m --mode --way VALUE", False),
        ("run --mode a|b", True),
        ("run -m --mode a|c", True),
        ("run -m --mode", True),
        ("conv -m --mode a|b", True),
    ],
)
def test_a_flag_may_only_gain_names_and_choices(tmp_path, monkeypatch, new, expected):
    assert is_broken(tmp_path, monkeypatch, "flags", "run -m --mode a|b", new) == expected


def test_pins_that_break_a_release_are_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(surface, "PINNED", tmp_path)
    with pytest.raises(SystemExit, match="conv --tune"):
        surface.write({"flags": [line for line in surface.flags() if line != "conv --tune"]})
    assert list(tmp_path.iterdir()) == []
