"""A layer imports only from the layers before it, and no folder's files and folders import each other in a circle."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "rawconv"
LAYERS = [
    *("errors", "storage", "host_memory", "text", "numerics", "abi", "objects", "problems", "reference", "drivers"),
    *("cpu", "runtime", "verify", "tracing", "tuning", "kernels", "ops", "cli", "torch", "pytest_plugin", "__main__"),
]
MOST_FILES = 18


def module_of(path):
    return tuple(part for part in path.relative_to(PACKAGE.parent).with_suffix("").parts if part != "__init__")


MODULES = {module_of(path): path for path in PACKAGE.rglob("*.py")}
FOLDERS = sorted(module for module, path in MODULES.items() if path.name == "__init__.py")


def imported(source, package):
    """By any statement, those in functions and those for type checkers too, or by a module's name in a string."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            names = [[*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"rawconv(\.\w+)+", str(node.value)):
            names = [name for name in [node.value.split(".")] if tuple(name) in MODULES]
        else:
            continue
        for name in names:
            if name[0] == "rawconv" and name[1:] not in (["__version__"], ["_first_device_opened"]):
                yield next(tuple(name[:end]) for end in range(len(name), 0, -1) if tuple(name[:end]) in MODULES)


@functools.cache
def imports():
    return {
        module: set(imported(path.read_bytes(), list(module_of(path.with_name("__init__.py"))))) - {module}
        for module, path in MODULES.items()
        if module != ("rawconv",)
    }


def circle(graph, folder):
    """Among the folder's own files and folders; None if there is none."""
    depth = len(folder)
    members = {}
    for module, targets in graph.items():
        if module[:depth] == folder:
            inside = {".".join(target[: depth + 1]) for target in targets if target[:depth] == folder}
            member = ".".join(module[: depth + 1])
            members.setdefault(member, set()).update(inside - {member})
    try:
        graphlib.TopologicalSorter(members).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_every_part_of_the_package_has_a_place():
    assert {module[1] for module in imports()} <= set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_to_earlier_layers(layer):
    allowed = [(name,) for name in LAYERS[: LAYERS.index(layer) + 1]]
    wrong = [
        f"{'.'.join(module)} imports {'.'.join(target)}"
        for module, targets in imports().items()
        for target in targets
        if module[1] == layer and target[1:2] not in allowed
    ]
    assert wrong == []


@pytest.mark.parametrize("folder", FOLDERS, ids=".".join)
def test_no_folder_has_a_circle(folder):
    assert circle(imports(), folder) is None


@pytest.mark.parametrize(
    ("part", "other"), [("cpu.amdgpu", "cpu.ptx"), ("cpu.ptx", "cpu.amdgpu"), ("drivers.hip", "drivers.cuda")]
)
def test_the_vendors_parts_are_apart(part, other):
    found = {target for module, targets in imports().items() if ".".join(module[1:3]) == part for target in targets}
    assert [target for target in found if ".".join(target[1:3]) == other] == []


def test_no_folder_is_crowded():
    sizes = {".".join(folder): len(list(MODULES[folder].parent.glob("*.py"))) for folder in FOLDERS}
    assert {name: size for name, size in sizes.items() if size > MOST_FILES} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import rawconv.ops.api",
        "from rawconv.ops import api",
        "from ..ops.api import conv",
        "def f():\n from ..ops import api",
        "importlib.import_module('rawconv.ops.api')",
    ],
)
def test_each_form_of_import_is_seen(source):
    assert list(imported(source, ["rawconv", "abi"])) == [("rawconv", "ops", "api")]


def test_a_circle_through_a_folder_is_seen():
    graph = {("p", "a", "one"): {("p", "b")}, ("p", "b"): {("p", "a", "two")}, ("p", "a", "two"): set()}
    assert set(circle(graph, ("p",))) == {"p.a", "p.b"}
    assert circle(graph, ("p", "a")) is None
