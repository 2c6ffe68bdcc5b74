"""Each package imports only from lower layers, and only the front ends import Slicer, VTK and Qt."""

import ast
from pathlib import Path

import pytest

LIBRARY_DIRECTORY = Path(__file__).parents[2] / "src" / "regsure"
# From the top down. Packages in one layer do not import each other.
LAYERS = [
    ["__main__", "__init__"],
    ["cli", "panels"],
    ["scene"],
    ["jobs"],
    ["api", "phantoms"],
    ["results"],
    ["group", "series", "assessment"],
    ["confidence"],
    ["elastic"],
    ["linear"],
    ["metrics", "labels", "outputs", "files"],
    ["transforms"],
    ["images"],
    ["core"],
    ["version"],
]
LAYER_INDICES = {package: index for index, packages in enumerate(LAYERS) for package in packages}
ALGORITHM_PACKAGES = {"group", "series", "assessment", "confidence", "elastic", "linear"}
INPUT_OUTPUT_PACKAGES = {"files", "outputs"}  # The algorithms take arrays and return values, so they import neither.
# The packages that may import each restricted external module.
PERMITTED_IMPORTERS = {
    "slicer": {"scene", "panels"},
    "vtk": {"scene", "panels"},
    "qt": {"panels"},
    "tqdm": {"cli"},
    "pickle": set(),
}


def list_imports(tree, package_parts):
    """Yield the parts of each imported module's absolute name, including imports under ``TYPE_CHECKING``."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base_parts = package_parts[: len(package_parts) + 1 - node.level] if node.level else []
            yield from ([*base_parts, *(node.module or alias.name).split(".")] for alias in node.names)


def is_permitted(package, module_parts):
    """Return whether ``package`` may import the module whose name has ``module_parts``."""
    if module_parts[0] != "regsure":
        return package in PERMITTED_IMPORTERS.get(module_parts[0], {package})
    imported_package = module_parts[1]
    if package in ALGORITHM_PACKAGES and imported_package in INPUT_OUTPUT_PACKAGES:
        return False
    return imported_package == package or LAYER_INDICES[imported_package] > LAYER_INDICES[package]


def list_violations(source, relative_path):
    """Describe each forbidden import in the ``source`` of the library's file at ``relative_path``."""
    package = relative_path.parts[0].removesuffix(".py")
    return [
        f"{relative_path} imports {'.'.join(module_parts)}"
        for module_parts in list_imports(ast.parse(source), ["regsure", *relative_path.parts[:-1]])
        if not is_permitted(package, module_parts)
    ]


def test_the_library_has_no_forbidden_import():
    paths = list(LIBRARY_DIRECTORY.rglob("*.py"))
    assert len(paths) > 100
    violations = []
    for path in paths:
        violations += list_violations(path.read_text("utf-8"), path.relative_to(LIBRARY_DIRECTORY))
    assert violations == []


@pytest.mark.parametrize(
    "source",
    [
        "from ..group.pipeline import GroupSolution",
        "def estimate_error():\n from ..confidence import sandwich",
        "if TYPE_CHECKING:\n from ..results.base import Result",
        "from ..files.paths import PathLike",
        "import vtk",
    ],
)
def test_a_forbidden_import_is_detected(source):
    assert len(list_violations(source, Path("elastic/pipeline.py"))) == 1
