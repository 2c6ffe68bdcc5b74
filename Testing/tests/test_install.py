"""``pip install`` from a wheel and from a git URL gives a working command."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import SimpleITK as sitk

import regsure
from scans import compute_max_error, simulate_head

PROJECT_DIRECTORY = Path(__file__).resolve().parents[2]


def run_process(*command, **options):
    """Run ``command``, which must succeed, and return its standard output."""
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize("package_kind", ["wheel", "git"])
def test_an_installed_copy_registers(package_kind, tmp_path):
    source, site_directory = tmp_path / "source", tmp_path / "site"
    shutil.copytree(PROJECT_DIRECTORY / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT_DIRECTORY / name, source)
    pip, offline_flags = (sys.executable, "-m", "pip"), ("--no-deps", "--no-index", "--no-build-isolation")
    if package_kind == "wheel":
        run_process(*pip, "wheel", *offline_flags, source, "-w", tmp_path)
        (package,) = tmp_path.glob("regsure-*.whl")
    else:
        for git_arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=Test", "-c", "user.email=test@localhost", "commit", "-m", "Test"],
        ):
            run_process("git", *git_arguments, cwd=source)
        package = f"git+{source.as_uri()}"
    run_process(*pip, "install", *offline_flags, "--no-compile", "--target", site_directory, package)

    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    assert str(site_directory) in run_process(
        sys.executable, "-c", "import regsure; print(regsure.__file__)", env=environment, cwd=tmp_path
    )
    for name, moved in (("fixed.nrrd", False), ("moving.nrrd", True)):
        sitk.WriteImage(simulate_head(2, moved), tmp_path / name)
    command = [site_directory / "bin" / "regsure", "rigid", "fixed.nrrd", "moving.nrrd", "-o", "out"]
    run_process(*command, env=environment, cwd=tmp_path)
    assert compute_max_error(regsure.load_linear_result(tmp_path / "out")) < 0.1
