"""A layer imports only from the layers before it."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "rawconv"
LAYERS = [
    *(
        "errors",
        "storage",
        "host_memory",
        "text",
        "numerics",
        "abi",
        "objects",
        "problems",
        "reference",
        "drivers",
        "cpu",
    ),
    *("runtime", "verify", "tuning", "kernels", "ops", "cli", "torch", "pytest_plugin", "__main__"),
]


def imported_layers(source, package):
    """From every import statement, those in functions and those for type checkers too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            names = [[*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names]
        else:
            continue
        for top, *rest in names:
            if top == "rawconv" and rest != ["__version__"]:
                yield rest[0] if rest else "rawconv"


def test_every_part_of_the_package_has_a_place():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert parts == {*LAYERS, "__init__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_to_earlier_layers(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {found}"
        for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
        for found in imported_layers(path.read_bytes(), list(path.parent.relative_to(PACKAGE.parent).parts))
        if found not in allowed
    ]
    assert wrong == []


@pytest.mark.parametrize(
    "source",
    ["import rawconv.ops.api", "from rawconv import ops", "from ..ops import api", "def f():\n from .. import ops"],
)
def test_each_form_of_import_is_seen(source):
    assert list(imported_layers(source, ["rawconv", "abi"])) == ["ops"]
