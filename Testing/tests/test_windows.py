"""Behaviour that is particular to Windows. The tests run on any system, and on Windows meet its real restrictions."""

import json
import subprocess
import sys

import SimpleITK as sitk

from regsure.cli import expand_wildcards
from regsure.phantoms.brain import T1, compute_tissue_fractions, create_centred_grid, render_intensities


def test_wildcards_expand_to_sorted_matches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("scan[b]2.nrrd", "scan[b]1.nrrd", "scanb3.nrrd"):
        (tmp_path / name).touch()
    expanded = expand_wildcards(["overlap", "scan[b]*.nrrd", "absent?.nrrd", "-o", "scan[b]"])
    assert expanded == ["overlap", "scan[b]1.nrrd", "scan[b]2.nrrd", "absent?.nrrd", "-o", "scan[b]"]


def test_importing_the_readers_on_windows_selects_utf8_paths():
    program = (
        "import locale, sys, regsure; sys.platform = 'win32'; "
        "locale.setlocale = lambda category, name: print(category == locale.LC_CTYPE, name); import regsure.files"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", ".UTF-8"]


def test_worker_processes_read_and_write_non_ascii_paths(tmp_path):
    grid = create_centred_grid((48, 48), 4.0)
    image = grid.create_image(render_intensities(compute_tissue_fractions(grid), T1))
    directory = tmp_path / "患者 é"
    directory.mkdir()
    for name in ("tête.nii.gz", "голова.nrrd"):
        sitk.WriteImage(image, tmp_path / f"image{name[name.index('.') :]}")
        next(tmp_path.glob("image.*")).rename(directory / name)
    (directory / "pairs.csv").write_text("fixed,moving\ntête.nii.gz,голова.nrrd\n", "utf-8")
    arguments = ["elastic", directory / "pairs.csv", "--processes", "1", "-o", directory / "résultat"]
    subprocess.run([sys.executable, "-m", "regsure", *arguments], check=True)
    assert json.loads((directory / "résultat" / "result.json").read_bytes())["verdict"] == "ok"
