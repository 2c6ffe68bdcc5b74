"""``register_elastic`` and its command, on known deformations."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation
from scipy.stats import spearmanr

import regsure
from benchmarks.elastic_pairs import compute_folded_fraction, compute_round_trip_error
from regsure.cli import main
from regsure.core.verdict import FindingCode
from regsure.elastic.level_solver import DATA_TERMS
from regsure.images.grid import Grid, apply_affine, build_homogeneous_matrix
from regsure.transforms.matrices import map_grid, map_points
from scans import PROBE_POINTS, simulate_head
from warped_pairs import SHAPE_2D, get_pair, get_result, map_values


@pytest.mark.parametrize("slide", [False, True])
@pytest.mark.parametrize("dimension", [2, 3])
def test_a_known_deformation_is_recovered_without_folds_and_inverted(dimension, slide):
    pair, result = get_pair(dimension, slide), get_result(dimension, slide)
    assert pair.compute_score(result.transform) < 0.8 < 2 < pair.compute_score(sitk.AffineTransform(dimension))
    assert (result.verdict, result.data_term) == ("ok", "correlation")
    assert compute_folded_fraction(result.transform, pair.fixed) == 0
    assert compute_round_trip_error(result.transform, result.inverse, pair.fixed) < 0.1


def test_the_uncertainty_ranks_the_true_error():
    pair, result = get_pair(3, True), get_result(3, True)
    uncertainty = sitk.GetArrayViewFromImage(result.uncertainty).ravel()[pair.is_scored]
    assert spearmanr(uncertainty, pair.compute_errors(result.transform))[0] > 0.45


def test_the_jacobian_is_that_of_the_whole_transform():
    pair = get_pair(2)
    moving = sitk.Image(pair.moving)
    moving.SetSpacing((1.65, 1.65))
    result = regsure.register_elastic(pair.fixed, moving)
    geometry = result.fixed_grid.get_itk_geometry()
    field = sitk.TransformToDisplacementField(result.transform, sitk.sitkVectorFloat64, *geometry)
    actual, expected, unscaled = (
        sitk.GetArrayFromImage(image).ravel()[pair.is_scored]
        for image in (result.jacobian, sitk.DisplacementFieldJacobianDeterminant(field), get_result(2).jacobian)
    )
    assert np.abs(actual - expected).mean() < 0.03
    assert actual.mean() / unscaled.mean() == pytest.approx(1.1**2, abs=0.02)


@pytest.mark.parametrize("data_term", DATA_TERMS)
def test_every_data_term_recovers_the_deformation(data_term):
    pair = get_pair(2)
    result = regsure.register_elastic(pair.fixed, pair.moving, data_term=data_term, linear="none")
    assert result.data_term == data_term
    assert pair.compute_score(result.transform) < 0.8


def test_a_larger_smoothness_gives_a_more_uniform_jacobian():
    smooth_result = regsure.register_elastic(get_pair(2).fixed, get_pair(2).moving, smoothness=30)
    smooth, default = (sitk.GetArrayFromImage(result.jacobian) for result in (smooth_result, get_result(2)))
    assert smooth.std() < 0.7 * default.std()


def test_an_image_registered_to_itself_does_not_move():
    image = get_pair(2).fixed
    grid = Grid.from_image(image)
    transform = regsure.register_elastic(image, image).transform
    assert np.abs(map_grid(transform, grid) - grid.compute_voxel_centres()).mean() < 0.02


def test_equal_input_gives_equal_output():
    result, grid = regsure.register_elastic(get_pair(2).fixed, get_pair(2).moving), get_result(2).fixed_grid
    np.testing.assert_array_equal(map_grid(result.transform, grid), map_grid(get_result(2).transform, grid))


def test_oblique_left_handed_and_distant_grids_give_the_same_physical_result():
    def move_header(image, pose):
        grid = Grid.from_image(image)
        return Grid(grid.shape, pose @ grid.to_physical).create_image(sitk.GetArrayFromImage(image))

    pair = get_pair(3)
    fixed_pose, moving_pose = (
        build_homogeneous_matrix(Rotation.from_rotvec(rotation).as_matrix(), np.array(translation))
        for rotation, translation in (([0.3, 0.2, -0.4], [50.0, 0, 9]), ([0.35, 0.25, -0.3], [-200.0, 300, 40]))
    )
    moving = move_header(sitk.PermuteAxes(pair.moving[::-1], [2, 0, 1]), moving_pose)
    result = regsure.register_elastic(move_header(pair.fixed, fixed_pose), moving)
    differences = map_grid(result.transform, result.fixed_grid) - apply_affine(moving_pose, pair.truth)
    errors = np.linalg.norm(differences, axis=0)[pair.is_scored]
    assert errors.mean() < pair.compute_score(get_result(3).transform) + 0.15


def test_negative_values_a_hot_voxel_and_nan_change_little():
    def corrupt_values(values):
        values = 3 * values - 1000
        values[40, 50], values[20:26, 30:36] = 1e7, np.nan
        return values

    pair = get_pair(2)
    result = regsure.register_elastic(map_values(pair.fixed, corrupt_values), sitk.Cast(pair.moving, sitk.sitkInt16))
    assert pair.compute_score(result.transform) < pair.compute_score(get_result(2).transform) + 0.1
    assert result.missing == (36, 0)


@pytest.mark.parametrize(("slice_count", "axis_order"), [(1, [0, 1, 2]), (3, [2, 0, 1])])
def test_a_thin_slab_is_registered_in_its_planes(slice_count, axis_order):
    pair = get_pair(2)
    result = regsure.register_elastic(
        *(
            sitk.PermuteAxes(sitk.JoinSeries([image] * slice_count, 0, 5), axis_order)
            for image in (pair.fixed, pair.moving)
        )
    )
    points = np.vstack([Grid.from_image(pair.fixed).compute_voxel_centres(), np.zeros(pair.is_scored.size)])
    mapped_points = map_points(result.transform, points)
    assert np.linalg.norm(mapped_points[:2] - pair.truth, axis=0)[pair.is_scored].mean() < 0.6
    assert np.abs(mapped_points[2]).max() < 1e-3
    assert FindingCode.IN_PLANE_ONLY in [finding.code for finding in result.findings]


def test_a_slab_is_located_inside_the_whole_volume():
    pair = get_pair(3)
    result = regsure.register_elastic(pair.fixed[:, :, 8:16], pair.moving)
    is_in_slab = (np.abs(np.indices(pair.fixed.GetSize()[::-1])[0] - 11.5) < 4).ravel()[pair.is_scored]
    assert pair.compute_errors(result.transform)[is_in_slab].mean() < 0.7


def test_a_small_field_of_view_does_not_deform_the_tissue_in_it():
    transform = regsure.register_elastic(
        simulate_head(2)[8:104, 8:104], simulate_head(2, seed=1)[28:78, 28:78]
    ).transform
    points = 0.8 * PROBE_POINTS[2]
    assert np.linalg.norm(map_points(transform, points) - points, axis=0).mean() < 0.25


def test_unrelated_images_are_not_ok():
    noise = np.random.default_rng(0).normal(size=(90, 90))
    assert regsure.register_elastic(get_pair(2).fixed, noise).verdict == "failed"
    assert regsure.register_elastic(get_pair(2).fixed, ndimage.gaussian_filter(noise, 2), linear="none").verdict != "ok"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_term": "mind"}, "'mind', which is unknown"),
        ({"linear": "similarity"}, "`linear` is 'similarity'"),
        ({"smoothness": 0}, "`smoothness` is 0"),
        ({"smoothness": float("nan")}, "`smoothness` is nan"),
        ({"moving": np.ones((20, 20))}, "moving image is constant"),
        ({"moving": np.eye(20)[:3]}, "4 voxels or more"),
        ({"fixed_mask": np.zeros(SHAPE_2D)}, "is empty"),
        ({"rigid_mask": np.zeros(SHAPE_2D)}, "is empty"),
        ({"initial": sitk.AffineTransform(3)}, "3D"),
        ({"initial": sitk.BSplineTransform(2), "linear": "rigid"}, "`initial` is not linear"),
        ({"landmarks": ([[10, 10]], [[10, -400]])}, "moving landmark 1.*outside"),
    ],
)
def test_unusable_input_is_refused(options, message):
    with pytest.raises(regsure.InputError, match=message):
        regsure.register_elastic(**{"fixed": get_pair(2).fixed, "moving": get_pair(2).moving, **options})


def test_progress_rises_to_one_and_can_cancel():
    pair, fractions = get_pair(2), []
    regsure.register_elastic(pair.fixed, pair.moving, progress=lambda fraction, _: fractions.append(fraction))
    assert fractions == sorted(fractions) and fractions[-1] == 1
    with pytest.raises(regsure.Cancelled):
        regsure.register_elastic(pair.fixed, pair.moving, progress=lambda fraction, _: fraction < 0.4)


def test_the_command_writes_a_transform_that_reproduces_its_image(tmp_path):
    pair, output_directory = get_pair(3), tmp_path / "résultat 1"
    moving = sitk.Image(pair.moving)
    moving.SetMetaData("descrip", "Doe^Jane")
    paths = [str(tmp_path / name) for name in ("fixé.nii.gz", "moving one.nii.gz")]
    for image, path in zip((pair.fixed, moving), paths, strict=True):
        sitk.WriteImage(image, path)

    assert main(["elastic", *paths, "-o", str(output_directory), "-q"]) == 0

    transform, inverse = (sitk.ReadTransform(output_directory / f"{name}.h5") for name in ("transform", "inverse"))
    warped, expected = sitk.ReadImage(output_directory / "warped.nii.gz"), sitk.Resample(moving, pair.fixed, transform)
    np.testing.assert_allclose(sitk.GetArrayViewFromImage(warped), sitk.GetArrayViewFromImage(expected), atol=0.05)
    assert compute_round_trip_error(transform, inverse, pair.fixed) < 0.1
    assert json.loads((output_directory / "result.json").read_text())["format"] == "regsure-elastic"
    assert sitk.ReadImage(output_directory / "saliency.nii.gz").GetSize() == pair.fixed.GetSize()
    assert "Doe" not in warped.GetMetaData("descrip")
    assert str(tmp_path) not in (output_directory / "report.html").read_text("utf-8")


def test_a_failed_result_is_written_with_status_3(tmp_path):
    paths = [str(tmp_path / f"{seed}.nrrd") for seed in (0, 1)]
    for seed, path in enumerate(paths):
        sitk.WriteImage(sitk.GetImageFromArray(np.random.default_rng(seed).normal(size=(64, 64))), path)
    assert main(["elastic", *paths, "-o", str(tmp_path / "out"), "-q"]) == 3
    assert "FAILED" in (tmp_path / "out" / "report.html").read_text("utf-8")
