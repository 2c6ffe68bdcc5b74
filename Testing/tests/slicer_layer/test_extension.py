"""The extension as it is shipped: the archive, the CMake files and the checkout itself."""

import ast
import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import cmake
import pytest

from stand_ins.application import MODULES

ROOT = Path(__file__).resolve().parents[3]
MODULE_DIRECTORY = "lib/Slicer-5.12/qt-scripted-modules"
BUNDLED_PACKAGES = ("numpy", "scipy", "SimpleITK", "pillow", "pydicom", "vtk")
STAND_IN_PACKAGES = ("slicer-core", "PySide6-Essentials", "shiboken6")
SELF_TEST_COUNT = 7


def run_command(*command, **options):
    process = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archive") / "Éxtensions directory"
    run_command(
        sys.executable, "-S", ROOT / "scripts" / "build_extension.py", "-o", directory, "--mac-revision", "34045"
    )
    (path,) = directory.iterdir()
    with zipfile.ZipFile(path) as zip_file:
        zip_file.extractall(directory)
        return directory / "RegSure", zip_file.namelist()


def test_archive_has_a_tree_for_each_slicer_and_system(archive):
    top_directory, entry_names = archive
    assert entry_names[0] == "RegSure/share/Slicer-5.10/RegSure.s4ext"
    for root in (top_directory, top_directory / "Slicer.app/Contents/Extensions-34045/RegSure"):
        for version in ("5.10", "5.12"):
            lines = (root / f"share/Slicer-{version}/RegSure.s4ext").read_text("utf-8").splitlines()
            metadata = dict(line.split(" ", 1) for line in lines)
            assert metadata["category"] == "Registration" and metadata["description"] and metadata["contributors"]
            directory = root / MODULE_DIRECTORY.replace("5.12", version)
            assert {path.stem for path in directory.glob("*.py")} == set(MODULES)
            assert all((directory / "Resources" / "Icons" / f"{name}.svg").exists() for name in MODULES)
            assert read_files(directory) == read_files(top_directory / MODULE_DIRECTORY)


def test_cmake_installs_the_same_files_as_the_archive(archive, tmp_path):
    cmake_path, slicer_directory = Path(cmake.CMAKE_BIN_DIR) / "cmake", ROOT / "Testing" / "stand_ins" / "cmake"
    run_command(
        cmake_path, "-S", ROOT, "-B", tmp_path / "build", f"-DSlicer_DIR={slicer_directory}", "-DBUILD_TESTING=OFF"
    )
    run_command(cmake_path, "--install", tmp_path / "build", "--prefix", tmp_path / "installed")
    assert read_files(tmp_path / "installed" / MODULE_DIRECTORY) == read_files(archive[0] / MODULE_DIRECTORY)


def test_all_self_tests_pass_from_the_archive_with_only_what_slicer_bundles(archive, tmp_path):
    venv.create(tmp_path / "python", symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "python"}))
    for name in (*BUNDLED_PACKAGES, *STAND_IN_PACKAGES):
        package = importlib.metadata.distribution(name)
        for top_name in {path.parts[0] for path in package.files} - {"..", "__pycache__"}:
            (site_packages / top_name).symlink_to(package.locate_file(top_name))
    for name in ("stand_ins", "slicer_scene.py"):
        (site_packages / name).symlink_to(ROOT / "Testing" / name)
    (site_packages / "regsure.py").write_text("raise ImportError('A copy that pip installed must not be used.')")
    directory = archive[0] / MODULE_DIRECTORY
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    output = run_command(
        tmp_path / "python/bin/python", "-m", "stand_ins.self_tests", directory, cwd=tmp_path, env=environment
    )
    assert f"Ran {SELF_TEST_COUNT} tests" in output and f"Library: {directory}" in output


def test_drag_and_drop_finds_the_three_modules_and_nothing_else():
    """Slicer searches the directory and one level down for a class named like its file with exactly this base class."""
    module_directories = [
        path.parent
        for path in (*ROOT.glob("*.py"), *ROOT.glob("*/*.py"))
        for node in ast.parse(path.read_text("ascii", "replace")).body
        if isinstance(node, ast.ClassDef) and node.name == path.stem
        if [ast.unparse(base) for base in node.bases] == ["ScriptedLoadableModule"]
    ]
    assert sorted(directory.name for directory in module_directories) == sorted(MODULES)
    assert all(len(list(directory.glob("*.py"))) == 1 for directory in module_directories) and not list(
        ROOT.glob("*__init__.py")
    )


def test_catalog_entry_is_named_after_the_project():
    (path,) = ROOT.glob("*.json")
    assert f"project({path.stem})" in (ROOT / "CMakeLists.txt").read_text("utf-8")
    assert {"$schema", "category", "scm_url"} <= set(json.loads(path.read_text("utf-8")))
