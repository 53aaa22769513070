"""The public names, signatures, flags and JSON keys do not change by accident."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import rawconv as rc
from tests.release import promises, surface

ADVICE = "If the change is meant, run: python -m tests.release.surface"


def pinned(name):
    return (surface.PINNED / f"{name}.txt").read_text(encoding="utf-8").splitlines()


def test_signatures():
    assert surface.signatures() == pinned("signatures"), ADVICE


def test_flags():
    assert surface.flags() == pinned("flags"), ADVICE


def test_json_keys(tmp_path):
    assert surface.json_keys(tmp_path) == pinned("json_keys"), ADVICE


@pytest.mark.parametrize("name", ["signatures", "flags", "json_keys"])
def test_the_pins_keep_every_released_line(name):
    assert promises.broken(name, pinned(name)) == []


def returned_classes(annotation):
    """The names in a return annotation, whether it is evaluated or not."""
    return set(re.findall(r"\w+", str(annotation)))


def test_every_type_that_a_public_call_returns_has_a_public_name():
    public = {name: getattr(module, name) for module in (rc, rc.reference) for name in module.__all__}
    calls = [value for value in public.values() if inspect.isfunction(value)]
    for name, members in surface.MEMBERS.items():
        found = (getattr(public[name.rpartition(".")[2]], member, None) for member in members.split())
        calls += [getattr(member, "fget", member) for member in found]
    returned = set().union(*(returned_classes(getattr(call, "__annotations__", {}).get("return")) for call in calls))
    sources = "".join(path.read_text(encoding="utf-8") for path in Path(rc.__file__).parent.rglob("*.py"))
    assert "Comparison" in returned
    assert returned & set(re.findall(r"(?m)^class (\w+)", sources)) <= set(public)


def test_the_signatures_for_pytorch():
    pytest.importorskip("torch")
    assert [surface.spelled(name, getattr(rc.torch, name)) for name in rc.torch.__all__] == [
        "conv(x, w, bias=None, stride=1, padding=0, dilation=1, groups=1, *, activation=None, precision=None)",
        "restore(model)",
        "switch(model, *, precision=None, fold=False, keep_copies=False)",
    ]


@pytest.mark.parametrize("module", [rc, rc.reference], ids=["rawconv", "reference"])
def test_each_public_name_has_a_docstring_of_its_own(module):
    def documented(value):
        if inspect.isclass(value):  # a dataclass makes one up from its signature
            return value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")
        return value.__doc__

    assert [name for name in module.__all__ if not documented(getattr(module, name))] == []


def test_type_checkers_and_the_lazy_table_see_the_same_names():
    tree = ast.parse(Path(rc.__file__).read_bytes())
    (for_checkers,) = (node.body for node in tree.body if isinstance(node, ast.If))
    declared = {alias.name: statement.module for statement in for_checkers for alias in statement.names}
    assert declared == {"reference": "rawconv"} | {name: f"rawconv.{home}" for name, home in rc._HOMES.items()}
    assert sorted(declared) == sorted(rc.__all__)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'convolve'"):
        rc.convolve  # noqa: B018
