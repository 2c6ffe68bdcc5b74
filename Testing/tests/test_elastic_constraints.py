"""Masks, removed background, the linear stage, initial transforms, landmarks and rigid regions."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.distance import pdist

import regsure
from benchmarks.elastic_cases import simulate_sliding_pair
from benchmarks.elastic_pairs import compute_folded_fraction
from regsure.cli import main
from regsure.core.progress import Progress
from regsure.elastic import initialisation
from regsure.elastic.domain import get_voxel_weights
from regsure.images.grid import Grid, build_homogeneous_matrix
from regsure.images.volume import prepare_volume
from regsure.linear.initialisation import initialise_pose
from regsure.transforms.matrices import build_field_transform, map_grid, map_points
from warped_pairs import SHAPE_2D, create_anatomy, get_pair, map_values

ROWS, COLUMNS = np.indices(SHAPE_2D)


def build_true_transform(pair):
    grid = Grid.from_image(pair.fixed)
    return build_field_transform((pair.truth - grid.compute_voxel_centres()).reshape(-1, *grid.shape), grid)


def compute_scales(result):
    return np.linalg.svd(result.linear_matrix[:-1, :-1], compute_uv=False)


@pytest.mark.parametrize("side", ["fixed", "moving"])
def test_a_masked_lesion_has_no_influence(side):
    pair, is_lesion = get_pair(2), np.hypot(ROWS - 45, COLUMNS - 40) < 10
    mask, mapped_points = Grid.from_image(pair.fixed).create_image(np.uint8(~is_lesion)), []
    for intensity in (0, 1000):
        images = {"fixed": pair.fixed, "moving": pair.moving}
        images[side] = map_values(images[side], lambda values, fill=intensity: np.where(is_lesion, fill, values))
        result = regsure.register_elastic(**images, **{f"{side}_mask": mask}, linear="none")
        assert pair.compute_errors(result.transform)[is_lesion.ravel()[pair.is_scored]].mean() < 1.2
        mapped_points.append(map_grid(result.transform, result.fixed_grid))
    np.testing.assert_allclose(*mapped_points, atol=0.01)


@pytest.mark.parametrize("side", ["fixed", "moving"])
def test_a_mask_on_another_grid_excludes_displaced_content(side):
    pair, is_inside = get_pair(2), COLUMNS < 60
    images = {"fixed": pair.fixed, "moving": pair.moving}
    images[side] = map_values(images[side], lambda values: np.where(is_inside, values, np.roll(values, 7, 0)))
    mask = Grid.from_image(pair.fixed).create_image(np.uint8(is_inside))[::2, ::2]
    errors = pair.compute_errors(regsure.register_elastic(**images, **{f"{side}_mask": mask}).transform)
    assert errors[is_inside.ravel()[pair.is_scored]].mean() < 0.6
    assert errors.mean() < 2


@pytest.mark.parametrize("side", ["fixed", "moving"])
def test_anatomy_that_was_stripped_from_one_image_is_not_compressed(side):
    pair, images = get_pair(2), {}
    # The outline has lobes, because a circular one would be excluded as a scanner's field of view.
    radius = np.hypot(ROWS - 47.5, COLUMNS - 51.5) / (46 + 4 * np.cos(3 * np.arctan2(ROWS - 47.5, COLUMNS - 51.5)))
    for name, image in (("fixed", pair.fixed), ("moving", pair.moving)):
        scalp = 0 if name == side else np.interp(radius, [0.6, 0.64, 0.66, 0.8, 0.84], [100, 100, 600, 600, 0])
        images[name] = map_values(image, lambda values, scalp=scalp: np.where(radius < 0.6, 400 + 0.2 * values, scalp))
    result = regsure.register_elastic(**images)
    compared_stack = result.solution.finest[list(images).index(side)]
    is_compared = get_voxel_weights(compared_stack) > 0
    assert np.count_nonzero(is_compared) < 1.2 * np.count_nonzero(radius < 0.6)
    errors, radius = pair.compute_errors(result.transform), radius.ravel()[pair.is_scored]
    assert errors[radius < 0.5].mean() < 0.8
    volume_ratios = sitk.GetArrayViewFromImage(result.jacobian).ravel()[pair.is_scored]
    assert volume_ratios[(radius > 0.66) & (radius < 0.8)].mean() == pytest.approx(1, abs=0.3)


def test_the_linear_option_selects_the_model_of_the_linear_stage():
    pair = get_pair(2)
    moving = sitk.Image(pair.moving)
    moving.SetSpacing((1.8, 1.8))
    moving.SetOrigin((25.0, 0.0))
    results = {name: regsure.register_elastic(pair.fixed, moving, linear=name) for name in ("auto", "rigid", "none")}
    assert compute_scales(results["auto"]) == pytest.approx([1.2, 1.2], abs=0.05)
    assert compute_scales(results["rigid"]) == pytest.approx([1, 1])
    assert np.abs(results["rigid"].linear_matrix[:2, 2]).max() > 20
    np.testing.assert_array_equal(results["none"].linear_matrix, np.eye(3))


def test_a_non_linear_initial_transform_is_refined():
    pair = simulate_sliding_pair(create_anatomy(SHAPE_2D), 20, None, 1, noise=0.02, slide=False)
    offset = sitk.TranslationTransform(2, (2.0, -1.5))
    initial = sitk.CompositeTransform([offset, build_true_transform(pair)])
    # So strong a regulariser cannot represent the deformation, but can correct the offset.
    result = regsure.register_elastic(pair.fixed, pair.moving, initial=initial, smoothness=10)
    assert pair.compute_score(result.transform) < 0.4 * pair.compute_score(initial)
    assert compute_folded_fraction(result.transform, pair.fixed) == 0


def test_landmarks_determine_the_field_where_the_images_do_not(tmp_path):
    is_uniform = ndimage.gaussian_filter(1.0 * (np.hypot(ROWS - 48, COLUMNS - 52) < 25), 1)
    image = map_values(create_anatomy(SHAPE_2D), lambda values: values + is_uniform * (500 - values))
    points = np.array([[70.0, 72.0], [90.0, 70.0]]), np.array([[74.0, 66.0], [92.0, 75.0]])
    paths = [str(tmp_path / name) for name in ("image.nrrd", "fixed.csv", "moving.csv")]
    sitk.WriteImage(image, paths[0])
    for path, positions in zip(paths[1:], points, strict=True):
        np.savetxt(path, positions, delimiter=",", header="x,y", comments="")

    options = ["--fixed-landmarks", paths[1], "--moving-landmarks", paths[2], "--linear", "none"]
    assert main(["elastic", paths[0], paths[0], *options, "-o", str(tmp_path / "out"), "-q"]) == 0

    transform = sitk.ReadTransform(tmp_path / "out" / "transform.h5")
    assert np.linalg.norm(map_points(transform, points[0].T) - points[1].T, axis=0).max() < 0.5
    np.testing.assert_allclose(transform.TransformPoint((30.0, 72.0)), (30, 72), atol=0.3)


def test_landmarks_give_the_starting_pose():
    pair, rotation = get_pair(2), sitk.Euler2DTransform((70.0, 70.0), 2.0, (15.0, -30.0))
    moving = sitk.Image(pair.moving)
    moving.SetOrigin(rotation.TransformPoint(moving.GetOrigin()))
    moving.SetDirection(rotation.GetMatrix())
    indices = np.random.default_rng(0).choice(np.flatnonzero(pair.is_scored), 4)
    landmarks = (
        Grid.from_image(pair.fixed).compute_voxel_centres()[:, indices],
        map_points(rotation, pair.truth[:, indices]),
    )
    result = regsure.register_elastic(pair.fixed, moving, landmarks=(landmarks[0].T, landmarks[1].T))
    assert pair.compute_score(sitk.CompositeTransform([rotation.GetInverse(), result.transform])) < 0.6


@pytest.mark.parametrize(("dimension", "has_initial"), [(2, False), (2, True), (3, False)])
def test_each_region_of_a_rigid_mask_keeps_its_shape(dimension, has_initial):
    pair = get_pair(dimension)
    moving = sitk.Image(pair.moving)
    moving.SetSpacing(np.multiply(moving.GetSpacing(), 1.0 if has_initial else 1.08))
    grid = Grid.from_image(pair.fixed)
    points = grid.compute_voxel_centres()
    offset = 0.15 * np.ptp(points[0]) * np.eye(dimension)[0]
    regions = [np.linalg.norm(points.T - (grid.centre + sign * offset * 1.5), axis=1) < 8 for sign in (-1, 1)]
    initial = build_true_transform(pair) if has_initial else None

    result = regsure.register_elastic(
        pair.fixed, moving, rigid_mask=np.any(regions, axis=0).reshape(grid.shape), initial=initial
    )

    for region in regions:
        mapped_points = map_points(result.transform, points[:, region])
        np.testing.assert_allclose(pdist(mapped_points.T), pdist(points[:, region].T), atol=0.1)
        expected_centre = pair.truth[:, region].mean(axis=1) * (1.0 if has_initial else 1.08)
        assert np.linalg.norm(mapped_points.mean(axis=1) - expected_centre) < 1
    assert compute_folded_fraction(result.transform, pair.fixed) == 0


def test_a_pose_with_weak_agreement_is_refined_at_a_finer_level(monkeypatch):
    def find_offset_pose(*arguments):
        pose, matrix = initialise_pose(*arguments), build_homogeneous_matrix(np.eye(2), np.array([3.0, -3.0]))
        agreement = replace(pose.agreement, value=0.1)
        return replace(pose, matrix=matrix, rigid_matrix=matrix, agreement=agreement, rigid_agreement=agreement)

    monkeypatch.setattr(initialisation, "initialise_pose", find_offset_pose)
    volume = prepare_volume(get_pair(2).fixed, "image")
    matrix = initialisation.run_linear_stage(volume, volume, "auto", None, Progress())[2]
    np.testing.assert_allclose(matrix, np.eye(3), atol=0.3)


def test_landmarks_that_no_transform_can_satisfy_are_reported():
    pair = get_pair(2)
    landmarks = np.array([[60.0, 60.0], [61.0, 60.0]]), np.array([[40.0, 60.0], [90.0, 60.0]])
    result = regsure.register_elastic(pair.fixed, pair.moving, landmarks=landmarks, linear="none")
    assert "large_landmark_error" in [finding.code for finding in result.findings]
