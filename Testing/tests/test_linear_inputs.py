"""Irregular input to a linear registration gives the result of the regular pair, or an error that names the cause."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import regsure
from regsure.images.grid import Grid
from regsure.transforms.matrices import extract_matrix
from scans import TRUE_POSES, build_pose, compute_max_error, map_voxels, simulate_head


def assign_voxels(image, index, value):
    values = sitk.GetArrayFromImage(image)
    values[index] = value
    return Grid.from_image(image).create_image(values)


@pytest.fixture(scope="module")
def expected_matrix():
    return extract_matrix(regsure.register_rigid(simulate_head(2), simulate_head(2, True)).transform)


@settings(max_examples=8)
@given(st.floats(-6, 6), st.floats(-3, 3), st.booleans(), st.booleans(), st.integers(0, 30))
def test_rescaling_reorienting_and_padding_preserve_the_physical_result(
    expected_matrix, exponent, offset, flip, swap, pad
):
    moving = map_voxels(simulate_head(2, True), lambda values: (values.astype(float) + offset) * 10**exponent)
    moving = sitk.ZeroFluxNeumannPad(moving, (pad, 0), (0, pad))
    moving = moving[::-1, :] if flip else moving
    result = regsure.register_rigid(simulate_head(2), sitk.PermuteAxes(moving, (1, 0)) if swap else moving)
    assert compute_max_error(result, expected_matrix) < 0.02


@pytest.mark.parametrize("pixel_type", ["uint8", "int8", "int16", "uint16", "int32", "uint64", "float64"])
def test_any_pixel_type_works(expected_matrix, pixel_type):
    moving = map_voxels(simulate_head(2, True), lambda values: np.rint(values * 110).astype(pixel_type))
    assert compute_max_error(regsure.register_rigid(simulate_head(2), moving), expected_matrix) < 0.02


@pytest.mark.parametrize("padding", [-2048, -3024])
def test_ct_padding_is_not_an_edge(expected_matrix, padding):
    is_outside = np.hypot(*(np.indices((112, 112)) - 55.5)) > 46  # The field of view cuts through the head.

    def convert_to_ct(values):
        return np.where(is_outside, padding, values * 1500 - 1000).astype(np.int16)

    result = regsure.register_rigid(
        map_voxels(simulate_head(2), convert_to_ct), map_voxels(simulate_head(2, True), convert_to_ct)
    )
    assert result.verdict == "ok"
    assert compute_max_error(result, expected_matrix) < 0.06
    assert result.diagnostics.missing == (is_outside.sum(), is_outside.sum())


def test_a_hot_voxel_changes_nothing(expected_matrix):
    assert (
        compute_max_error(
            regsure.register_rigid(assign_voxels(simulate_head(2), (50, 60), 1e9), simulate_head(2, True)),
            expected_matrix,
        )
        < 0.03
    )


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd"])
def test_non_finite_voxels_are_excluded_and_counted(extension, tmp_path):
    moving = assign_voxels(assign_voxels(simulate_head(2, True), np.s_[30:50, 30:60], np.nan), (70, 70), np.inf)
    sitk.WriteImage(moving, tmp_path / f"holes{extension}")
    result = regsure.register_rigid(simulate_head(2), tmp_path / f"holes{extension}")
    assert (result.verdict, result.diagnostics.missing) == ("ok", (0, 601))
    assert compute_max_error(result) < 0.1


def test_blank_slices_are_excluded_and_counted():
    result = regsure.register_rigid(
        assign_voxels(simulate_head(3), np.s_[20:23], 0), assign_voxels(simulate_head(3, True), np.s_[32:], 0)
    )
    assert (result.verdict, result.diagnostics.missing) == ("ok", (3 * 56 * 50, 12 * 56 * 50))
    assert compute_max_error(result) < 0.2


def test_oblique_anisotropic_grids_give_the_same_physical_result():
    tilt = build_pose([20, -10, 35], [0, 0, 0]) @ np.diag([-1.0, 1, 1, 1])
    grid = Grid(
        (30, 70, 64),
        tilt @ Grid.from_image(simulate_head(3)).regrid((30, 70, 64), (0, 0, 0), np.array([1.5, 0.8, 0.8])).to_physical,
    )
    moving = sitk.Resample(
        simulate_head(3, True), grid.create_image(np.zeros(grid.shape)), interpolator=sitk.sitkBSpline
    )
    result = regsure.register_rigid(simulate_head(3), moving)
    assert result.verdict == "ok"
    assert compute_max_error(result) < 0.25


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "LA"])
def test_a_grey_image_saved_in_colour_is_read_as_grey(mode, tmp_path):
    pixels = (sitk.GetArrayFromImage(simulate_head(2)).clip(0, 1) * 255).astype(np.uint8)
    picture = Image.fromarray(pixels).convert(mode) if mode != "P" else Image.fromarray(255 - pixels).convert("P")
    if mode == "P":
        picture.putpalette(np.arange(256)[::-1].repeat(3).tolist())
    picture.save(tmp_path / "Schädel von oben.png")
    image = regsure.read_image(tmp_path / "Schädel von oben.png", "picture")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), pixels)


def test_strided_and_fortran_arrays_have_unit_spacing():
    values = sitk.GetArrayFromImage(simulate_head(2)).repeat(2, axis=1)
    result = regsure.register_rigid(values[:, ::2], np.asfortranarray(np.roll(values[:, ::2], (3, -2), (0, 1))))
    np.testing.assert_allclose(result.transform.GetParameters(), [0, -2, 3], atol=0.01)


@pytest.mark.parametrize("slice_count", [1, 3])
@pytest.mark.parametrize("register", [regsure.register_rigid, regsure.register_affine])
def test_slices_and_slabs_are_registered_in_their_plane(slice_count, register):
    tilt = build_pose([70, 20, 0], [5, 0, 80])

    def build_slab(image):
        grid = Grid.from_image(sitk.JoinSeries([image] * slice_count, 0.0, 5.0))
        return Grid(grid.shape, tilt @ grid.to_physical).create_image(
            np.array([sitk.GetArrayFromImage(image)] * slice_count)
        )

    result = register(build_slab(simulate_head(2)), build_slab(simulate_head(2, True)))
    points = result.fixed_grid.compute_voxel_centres()[:, 3000:9000:97]
    assert compute_max_error(result, tilt @ build_pose([0, 0, 7.0], [4.3, -6.1, 0]) @ np.linalg.inv(tilt), points) < 0.2
    assert result.undetermined
    assert result.verdict == ("ok" if slice_count == 1 else "check")
    assert (result.error_radius(points.T).max() < 0.5) == (slice_count == 1)


def test_out_of_plane_parameters_of_one_slice_are_named():
    result = regsure.register_rigid(*(sitk.JoinSeries([simulate_head(2, moved)]) for moved in (False, True)))
    assert result.undetermined == ("rotation x", "rotation y", "translation z")
    np.testing.assert_allclose(result.transform.GetParameters(), [0, 0, np.radians(7), 4.3, -6.1, 0], atol=0.05)


@pytest.mark.parametrize("slab_moves", [False, True])
@pytest.mark.parametrize("slice_count", [1, 3, 6])
def test_a_slab_is_located_within_a_whole_head(slice_count, slab_moves):
    slab, head = simulate_head(3)[:, :, 22 : 22 + slice_count], simulate_head(3, True)
    result = regsure.register_rigid(head, slab) if slab_moves else regsure.register_rigid(slab, head)
    matrix = extract_matrix(result.inverse if slab_moves else result.transform)
    points = Grid.from_image(slab).crop(np.s_[:, 15:-15, 15:-15]).compute_corners()
    assert result.verdict == "ok"
    assert np.abs((matrix - TRUE_POSES[3]) @ np.vstack([points, np.ones(8)])).max() < 0.6


def test_one_frame_stored_as_4d_and_one_slice_with_a_2d_image():
    assert compute_max_error(regsure.register_rigid(sitk.JoinSeries([simulate_head(3)]), simulate_head(3, True))) < 0.1
    assert compute_max_error(regsure.register_rigid(sitk.JoinSeries([simulate_head(2)]), simulate_head(2, True))) < 0.1


@pytest.mark.parametrize(
    ("moving", "options", "message"),
    [
        (np.full((40, 40), 7), {}, "moving image is constant: every voxel is 7"),
        (np.full((40, 40), np.nan), {}, "only NaN"),
        (np.eye(40)[:2], {}, "needs 4 voxels"),
        (np.zeros((3, 8, 8, 8)), {}, "series of 3 frames"),
        (np.arange(512.0).reshape(8, 8, 8), {}, r"moving image is 3D \(8 slices\)"),
        (np.eye(40), {"fixed_mask": np.zeros((112, 112))}, "mask of the fixed image is empty"),
        (np.eye(40), {"moving_mask": simulate_head(2)[:5, :5]}, "mask of the moving image lies outside"),
        ("no such file.nii", {}, "does not exist"),
        ([1, 2], {}, "is a list"),
    ],
)
def test_unusable_input_raises_input_error(moving, options, message):
    with pytest.raises(regsure.InputError, match=message):
        regsure.register_rigid(simulate_head(2), moving, **options)


@pytest.mark.parametrize("shape", [(4, 4), (5, 30), (4, 4, 4), (2, 9, 9), (40, 40)])
def test_noise_or_single_voxel_is_never_ok(shape):
    rng = np.random.default_rng(0)
    impulses = [np.arange(np.prod(shape)).reshape(shape) == index for index in (5, 7)]
    for pair in (rng.random((2, *shape)), impulses):
        assert regsure.register_rigid(*pair).verdict != "ok"
