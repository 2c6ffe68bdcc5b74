"""What earlier releases stored still loads whole, and current commands still write its files, keys and columns.

The samples never change; a new format version adds one.
"""

import json
import pickle
import shutil
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import regsure
from commands import STORED_DIRECTORY, read_result_files
from regsure.outputs.descriptors import ContentOutput

SAMPLE_NAMES = sorted(path.parent.name for path in STORED_DIRECTORY.glob("*/result.json"))

# The members that the manual of release 0.1 shows, by sample. A name that ends in "()" is called.
LINEAR_MEMBERS = """transform inverse covariance parameter_names intervals() region_limit() error_map() typical_radius()
    undetermined metric diagnostics.residual.effective_voxels diagnostics.residual.systematic"""
GROUP_MEMBERS = "template variance coverage transforms inverses members verdicts outliers"
MOTION_MEMBERS = "frames series() transforms inverses motions doubtful motion_table() time_curve() missing products()"
OVERLAP_MEMBERS = "tanimoto dice labels absent maps outliers disagreement fuzzy spacing notes"
DOCUMENTED_MEMBERS = {
    "affine-1": LINEAR_MEMBERS,
    "apply-1": "content",
    "elastic-1": "transform inverse warped jacobian saliency uncertainty data_term smoothness match.elastic missing",
    "group-elastic-1": f"{GROUP_MEMBERS} aligned atlas.most_likely overlap_after.build_label_table()",
    "group-rigid-1": f"{GROUP_MEMBERS} poses intervals()",
    "motion-elastic-1": MOTION_MEMBERS,
    "motion-rigid-1": f"{MOTION_MEMBERS} fits",
    "overlap-1": OVERLAP_MEMBERS,
    "overlap-group-1": f"{OVERLAP_MEMBERS} standard_error dice_error pairwise",
    "pairs-1": "rows",
    "prior-1": "density pairs",
    "quality-1": "specificity specificity_error generalisation generalisation_error to_sample modes settings notes",
    "ranking-1": "rows",
    "rigid-1": LINEAR_MEMBERS,
}
# Those of release 0.2.
ERROR_MEMBERS = "findings error_map() typical_radius()"
DOCUMENTED_MEMBERS |= {
    "curves-1": "",
    "elastic-2": f"{DOCUMENTED_MEMBERS['elastic-1']} {ERROR_MEMBERS} linear_matrix",
    "evaluation-1": f"transform landmark_errors jacobian_statistics {ERROR_MEMBERS}",
    "fuse-1": "labels",
    "group-elastic-2": f"{GROUP_MEMBERS} estimates atlas.most_likely",
    "group-rigid-2": f"{DOCUMENTED_MEMBERS['group-rigid-1']} estimates",
    "motion-elastic-2": f"{MOTION_MEMBERS} estimates",
    "motion-rigid-2": "frames transforms inverses motions fits estimates framewise_displacement",
    "overlap-2": "tanimoto dice labels maps",
    "pairs-2": "rows",
    "quality-2": DOCUMENTED_MEMBERS["quality-1"],
    "ranking-2": "rows",
    "rigid-2": f"{LINEAR_MEMBERS} {ERROR_MEMBERS}",
    "segment-1": "labels volumes atlases",
}


def read_record(sample_name):
    return json.loads((STORED_DIRECTORY / sample_name / "result.json").read_text("utf-8"))


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_a_sample_has_its_documented_members_and_every_output(name):
    result = pickle.loads(pickle.dumps(regsure.load_result(STORED_DIRECTORY / name)))
    for member_name in DOCUMENTED_MEMBERS[name].split():
        value = attrgetter(member_name.removesuffix("()"))(result)
        value = value() if member_name.endswith("()") else value
        items = list(value) if member_name in ("transforms", "inverses", "aligned", "fits", "estimates") else [value]
        assert items and all(item is not None for item in items), member_name
    record = read_record(name)
    if "verdict" in record:
        assert result.verdict == record["verdict"]
    for output in result.list_outputs():
        assert not isinstance(output, ContentOutput) or output.load() is not None, output


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_saving_a_loaded_sample_copies_it(name, tmp_path):
    directory = regsure.load_result(STORED_DIRECTORY / name).save(tmp_path / "copy")
    files, expected_files = read_result_files(directory), read_result_files(STORED_DIRECTORY / name)
    record, expected_record = json.loads(files.pop("result.json")), json.loads(expected_files.pop("result.json"))
    assert files == expected_files
    assert sorted(record.pop("files")) == sorted(expected_record.pop("files"))
    assert record == expected_record


@pytest.mark.parametrize(("name", "member_name"), [("group-rigid-1", "poses"), ("motion-rigid-1", "fits")])
def test_the_pose_of_a_member_or_frame_saves_as_a_linear_result(name, member_name, tmp_path):
    pose = getattr(regsure.load_result(STORED_DIRECTORY / name), member_name)[1]
    loaded = regsure.load_linear_result(pose.save(tmp_path / "pose"))
    np.testing.assert_allclose(loaded.intervals(), pose.intervals())
    assert sitk.ReadTransform(tmp_path / "pose" / "transform.tfm").GetParameters() == pose.transform.GetParameters()


@pytest.mark.parametrize("name", ["rigid-1", "affine-1"])
def test_a_linear_sample_has_the_radii_that_it_stored(name):
    result = regsure.load_result(STORED_DIRECTORY / name)
    assert result.typical_radius() == pytest.approx(read_record(name)["typical_error_radius_mm"])
    expected = sitk.GetArrayFromImage(sitk.ReadImage(STORED_DIRECTORY / name / "error_radius.nii.gz"))
    np.testing.assert_allclose(sitk.GetArrayFromImage(result.error_map()), expected, rtol=0.01)


@pytest.mark.parametrize(
    ("name", "expected_radius"),
    [
        ("elastic-2", 1.97418),
        ("evaluation-1", 0.64212),
        ("group-elastic-2", 0.98613),
        ("group-rigid-2", 0.43777),
        ("motion-elastic-2", 0.67993),
        ("motion-rigid-2", 0.62325),
        ("rigid-2", 0.64166),
    ],
)
def test_a_sample_has_the_radius_that_its_release_computed(name, expected_radius):
    result = regsure.load_result(STORED_DIRECTORY / name)
    estimate = result.estimates[1] if hasattr(result, "estimates") else result
    assert estimate.error_radius([[20, 10]])[0] == pytest.approx(expected_radius, rel=1e-3)


def test_a_linear_record_loads_without_its_directory():
    result = regsure.load_linear_result(STORED_DIRECTORY / "linear-1.json")
    assert (result.verdict, result.metric, result.fixed_grid.shape) == ("ok", "ncc", (112, 112))
    assert result.transform.TransformPoint((10, 20)) == pytest.approx((11.780766, 14.969763))
    assert result.error_radius([[10, 20]])[0] == pytest.approx(0.017891, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "point", "expected_radius"),
    [("non-rigid-1.json", [10, 20], 7.20358579), ("single-slice-1.json", [10, 20, 0], 0.01788759)],
)
def test_a_linear_record_keeps_its_non_rigid_mismatch_and_its_plane(name, point, expected_radius):
    result = regsure.load_result(STORED_DIRECTORY / name)
    assert result.error_radius([point])[0] == pytest.approx(expected_radius, rel=1e-6)


@pytest.mark.parametrize("load", [regsure.load_prior, regsure.load_result])
def test_a_prior_loads_without_result_json(load, tmp_path):
    path = shutil.copy(STORED_DIRECTORY / "prior-1" / "prior.json", tmp_path)
    prior, record = load(tmp_path), json.loads(Path(path).read_text("utf-8"))
    assert prior.pairs == record["pairs"]
    np.testing.assert_array_equal(prior.density, record["density"])
