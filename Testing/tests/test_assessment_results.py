"""The results of overlap, model quality and label fusion: their findings, and saving, loading and pickling."""

import gc
import json
import pickle
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from pytest import approx

import regsure
from commands import STORED_DIRECTORY
from label_cases import create_cube, create_image, draw_label_patches, draw_memberships
from regsure import FindingCode
from regsure.cli import main
from regsure.core import array_store
from regsure.files.records import encode_record
from shape_groups import perturb_transforms, simulate_group


def compute_quality(ranked):
    images, transforms, template = simulate_group((48, 56), count=3)
    if not ranked:
        return regsure.model_quality(images, transforms, template, samples=5, voxels=100)
    registrations = {"true": transforms, "perturbed": perturb_transforms(transforms, template, 2)}
    return regsure.rank_registrations(images, registrations, template, samples=5)


RESULT_BUILDERS = {
    "pair": lambda: regsure.overlap(
        [draw_label_patches(1), draw_label_patches(2)], distances=True, tolerance=1, labels=[1, 2, 9]
    ),
    "group": lambda: regsure.overlap([draw_memberships(seed) for seed in range(3)]),
    "quality": lambda: compute_quality(ranked=False),
    "ranking": lambda: compute_quality(ranked=True),
    "staple": lambda: regsure.fuse_labels([create_cube(2), create_cube(3), create_cube((2, 2, 3))], "staple"),
}


def load_contents(result):
    """Return the content of each file of a result, and its record, in comparable forms."""
    contents = {"result.json": json.loads(encode_record(result.to_record())), "findings": result.findings}
    for output in result.list_outputs():
        if output.file_name is not None:
            content = output.load()
            if isinstance(content, sitk.Image):
                content = sitk.GetArrayFromImage(content).tolist(), content.GetOrigin()
            elif isinstance(content, dict):
                content = {name: array.tolist() for name, array in content.items()}
            else:
                content = content.to_csv()
            contents[output.file_name] = content
    return contents


@pytest.mark.parametrize("kind", RESULT_BUILDERS)
def test_a_result_is_unchanged_by_pickling_and_by_saving(kind, tmp_path):
    result = RESULT_BUILDERS[kind]()
    unpickled, loaded = pickle.loads(pickle.dumps(result)), regsure.load_result(result.save(tmp_path / "out"))
    assert type(loaded) is type(result) is getattr(regsure, type(result).__name__)
    assert load_contents(loaded) == load_contents(unpickled) == load_contents(result)
    assert load_contents(pickle.loads(pickle.dumps(loaded))) == load_contents(result)


def test_lazy_members_outlive_the_call_when_the_regions_are_on_disk(monkeypatch):
    label_maps = [draw_memberships(seed) for seed in range(3)]
    expected = regsure.overlap(label_maps, pairwise=True, disagreement=True)
    monkeypatch.setattr(array_store, "MEMORY_BUDGET_BYTES", 0)
    result = regsure.overlap(label_maps)
    gc.collect()
    for actual in (pickle.loads(pickle.dumps(result)), result):
        assert load_contents(actual) == load_contents(expected)


@pytest.mark.parametrize(("command", "function"), [("overlap", regsure.overlap), ("fuse", regsure.fuse_labels)])
def test_the_library_saves_the_files_of_the_command(command, function, tmp_path):
    paths = [str(tmp_path / f"reader{start}.nii.gz") for start in range(3)]
    for start, path in enumerate(paths):
        sitk.WriteImage(create_image(create_cube((2, 2, start))), path)
    assert main([command, *paths, "-o", str(tmp_path / "command")]) == 0
    files = [
        {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}
        for directory in (tmp_path / "command", function(paths).save(tmp_path / "library"))
    ]
    assert files[0] == files[1] and len(files[0]) >= 7


@pytest.mark.parametrize("command", ["overlap", "fuse"])
def test_overwriting_never_deletes_an_input_in_the_output_directory(command, tmp_path, capsys):
    output_directory = regsure.fuse_labels([create_cube(2), create_cube(3)]).save(tmp_path / "out")
    for name in ("labels.nii.gz", "probabilities"):
        inputs = [str(output_directory / name)] * 2
        assert main([command, *inputs, "-o", str(output_directory), "--overwrite"]) == 2
        with pytest.raises(regsure.InputError):
            regsure.fuse_labels(inputs).save(output_directory, overwrite=True)
    assert regsure.load_result(output_directory).probability(1).GetSize() == (20, 18, 16)


@pytest.mark.parametrize("name", ["overlap-1", "overlap-group-1", "quality-1", "ranking-1"])
def test_results_of_release_0_1_load_whole(name, tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path / name)
    result, record = regsure.load_result(directory), json.loads((directory / "result.json").read_text("utf-8"))
    contents = load_contents(result)
    for path in directory.glob("*.csv"):
        assert contents[path.name].encode() == path.read_bytes()
    if isinstance(result, regsure.Overlap):
        assert (result.tanimoto, list(result.notes)) == (record["tanimoto"], record["notes"])
        assert result.disagreement.GetSize() == sitk.ReadImage(directory / "disagreement.nii.gz").GetSize()
    assert (result.save(tmp_path / "copy") / "report.html").read_bytes() == (directory / "report.html").read_bytes()


@pytest.mark.parametrize(
    ("label_maps", "options", "code", "verdict"),
    [
        ([draw_memberships(1), draw_memberships(2)], {}, FindingCode.CHANNELS_NUMBERED, "ok"),
        ([create_cube(2), np.where(create_cube(2), 1, np.nan)], {}, FindingCode.NON_FINITE_LABELS, "ok"),
        ([create_cube(2), 0 * create_cube(2)], {}, FindingCode.EMPTY_LABEL_MAP, "check"),
        ([create_cube(2), create_cube(2) + create_cube(9, value=2)], {}, FindingCode.LABEL_MISSING, "ok"),
        ([create_cube(2), create_cube(2)], {"labels": [1, 2]}, FindingCode.LABEL_ABSENT, "ok"),
        ([create_cube(2), create_cube(9)], {}, FindingCode.NO_LABEL_OVERLAP, "check"),
        ([create_cube(2), create_cube(2)], {"weighting": "complexity"}, FindingCode.COMPLEXITY_FROM_OUTLINE, "ok"),
        ([create_cube(2), 0.7 * create_cube(2)], {"distances": True}, FindingCode.SURFACE_THRESHOLDED, "ok"),
        ([create_cube(2), 0.7 * create_cube(2)], {"tolerance": 1}, FindingCode.OVERLAP_LEVEL_NOT_REACHED, "ok"),
    ],
)
def test_overlap_findings_have_codes(label_maps, options, code, verdict):
    result = regsure.overlap(label_maps, **options)
    assert code in [finding.code for finding in result.findings] and result.verdict == verdict


def test_identical_maps_have_no_findings():
    result = regsure.overlap([draw_label_patches(1)] * 3)
    assert result.findings == () and result.pairwise == approx(np.ones((3, 3)))
