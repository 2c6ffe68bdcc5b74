"""Maps on different grids, transforms, distances and tolerances."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from medpy.metric import binary
from pytest import approx
from scipy import ndimage

import regsure
from label_cases import (
    compute_expected_overlap,
    create_cube,
    create_image,
    draw_label_patches,
    draw_memberships,
    encode_one_hot,
    get_label_values,
)

OBLIQUE = sitk.Euler3DTransform((0, 0, 0), 0.3, -0.2, 0.5).GetMatrix()
SPACING = (0.7, 1.1, 2.5)


@given(st.floats(0.01, 2.9))
def test_a_sub_voxel_shift_lowers_the_overlap(shift):
    expected = (6 - shift) / (6 + shift)
    shifted = create_image(create_cube(4), origin=(shift, 0, 0))
    assert regsure.overlap([create_image(create_cube(4)), shifted]).tanimoto == approx(expected, abs=1e-3)
    transform = sitk.TranslationTransform(3, (shift, 0, 0))
    assert regsure.overlap([create_cube(4), create_cube(4)], transforms=transform).tanimoto == approx(
        expected, abs=1e-3
    )


def test_crops_flips_and_rounded_headers_stay_crisp_and_lose_nothing():
    first, second = (
        create_image(np.pad(draw_label_patches(seed), 3), SPACING, (200, -300, 50), OBLIQUE) for seed in (1, 2)
    )
    rounded = sitk.Image(second)
    rounded.SetOrigin([round(value + 3e-5, 5) for value in second.GetOrigin()])
    left_handed = sitk.Flip(sitk.PermuteAxes(second, (1, 2, 0)), (True, False, False))
    for other in (rounded, second[2:-3, 3:, :-2], left_handed):
        for reference in (first, first[3:, :-3, 1:]):
            result = regsure.overlap([reference, other])
            assert not result.fuzzy
            assert get_label_values(result) == approx(get_label_values(regsure.overlap([first, second])), abs=1e-12)


def test_labels_beyond_the_other_maps_field_of_view_count_unless_a_reference_clips_them():
    uncropped = create_image(create_cube(4))
    assert regsure.overlap([uncropped[:7], uncropped]).tanimoto == 0.5
    assert regsure.overlap([uncropped[:7], uncropped], reference=uncropped[:7]).tanimoto == 1
    with pytest.raises(regsure.InputError, match="so far apart"):
        regsure.overlap([uncropped, create_image(create_cube(4), origin=(4e3, 4e3, 4e3))])


def test_a_coarse_map_keeps_its_volume_on_a_fine_grid():
    result = regsure.overlap([create_image(np.ones((3, 3, 3), np.uint8), (3, 3, 3)), create_image(create_cube(0))])
    assert result.labels[0].volumes == approx((27 * 27, 216), rel=1e-6)
    assert result.spacing == (1, 1, 1)
    whole_body = create_image(create_cube(0, 1, (200, 200, 200)), (6, 6, 6))
    assert regsure.overlap([whole_body, create_image(create_cube(0))]).labels[0].volumes == approx((216, 216), rel=1e-6)


def build_transforms(fixed):
    spline = sitk.BSplineTransformInitializer(fixed, [2, 2, 2])
    spline.SetParameters(np.random.default_rng(0).normal(0, 2, len(spline.GetParameters())).tolist())
    rigid = sitk.Euler3DTransform((5, 8, 10), 0.1, 0.05, -0.2, (0.4, -1, 0.7))
    field = sitk.TransformToDisplacementField(
        spline, sitk.sitkVectorFloat64, fixed.GetSize(), fixed.GetOrigin(), fixed.GetSpacing(), fixed.GetDirection()
    )
    return {
        "rigid": rigid,
        "spline": spline,
        "field": sitk.CompositeTransform([rigid, sitk.DisplacementFieldTransform(field)]),
    }


@pytest.mark.parametrize("kind", ["rigid", "spline", "field"])
@pytest.mark.parametrize("is_fuzzy", [False, True])
def test_resampling_equals_itks_linear_resampling_of_each_label(kind, is_fuzzy, tmp_path):
    labels = [np.pad(draw_label_patches(seed), 2) for seed in (1, 2)]
    channels = encode_one_hot(labels[1]) * (0.6 if is_fuzzy else 1)
    fixed = create_image(labels[0], SPACING, None, OBLIQUE)
    moving = {n: create_image(channel, (1.2, 0.9, 2.0)) for n, channel in enumerate(channels, 1)}
    transform = build_transforms(fixed)[kind]
    sitk.WriteTransform(transform, str(path := tmp_path / "transform.h5"))
    resampled = [sitk.GetArrayFromImage(sitk.Resample(label_map, fixed, transform)) for label_map in moving.values()]
    source = moving if is_fuzzy else create_image(labels[1], (1.2, 0.9, 2.0))
    result = regsure.overlap([fixed, source], transforms=[None, path], reference=fixed)
    assert list(get_label_values(result).values()) == approx(
        compute_expected_overlap([encode_one_hot(labels[0]), resampled])[1], abs=1e-5
    )
    assert min(get_label_values(result).values()) > 0


def test_without_a_reference_the_common_space_follows_the_transforms():
    distant_transform = sitk.Euler3DTransform((0, 0, 0), 0.3, 0.2, 0.1, (300, -200, 100))
    pair = [draw_label_patches(1), draw_label_patches(2)]
    assert regsure.overlap(pair, transforms=[distant_transform, distant_transform]).tanimoto == approx(
        regsure.overlap(pair).tanimoto
    )
    field = create_image(np.full((16, 18, 20, 3), -30.0), origin=(30, 30, 30), vector=True)
    warp = sitk.DisplacementFieldTransform(field)
    result = regsure.overlap([create_cube(4), create_cube(5)], transforms=[warp, warp])
    assert result.labels[0].volumes == approx((216, 216))


@pytest.mark.parametrize("shape", [(9, 14, 12), (30, 25)])
def test_distances_and_volumes_equal_medpys_on_anisotropic_voxels(shape):
    first, second = draw_label_patches(1, shape), draw_label_patches(2, shape)
    spacing = SPACING[: len(shape)]
    direction = OBLIQUE if len(shape) == 3 else None
    result = regsure.overlap(
        [create_image(label_map, spacing, None, direction) for label_map in (first, second)], distances=True
    )
    for row in result.labels:
        a, b = first == row.label, second == row.label
        expected = [measure(a, b, spacing[::-1]) for measure in (binary.hd, binary.hd95, binary.assd)]
        assert [row.hausdorff, row.hd95, row.mean_surface_distance] == approx(expected, abs=1e-9)
        assert row.volumes == approx((a.sum() * np.prod(spacing), b.sum() * np.prod(spacing)))


def test_distances_are_absent_unless_asked_for_and_defined():
    pair = [create_cube(0) + create_cube(8, value=2), create_cube(1)]
    assert get_label_values(regsure.overlap(pair), "hausdorff") == {1: None, 2: None}
    assert get_label_values(regsure.overlap(pair, distances=True), "hausdorff") == {1: approx(3**0.5), 2: None}


def test_one_slice_stored_as_3d_has_the_distances_of_its_plane():
    pair = [draw_label_patches(seed, (20, 20)) for seed in (1, 2)]
    flat, stored = (regsure.overlap(label_map, distances=True) for label_map in (pair, [array[None] for array in pair]))
    assert get_label_values(stored, "mean_surface_distance") == approx(get_label_values(flat, "mean_surface_distance"))


@pytest.mark.parametrize("map_count", [2, 3])
@pytest.mark.parametrize("is_fuzzy", [False, True])
def test_the_tolerance_curve_equals_a_grey_dilation_by_a_ball_in_mm(map_count, is_fuzzy):
    expected = [
        encode_one_hot(draw_label_patches(seed)) * (draw_memberships(seed, (9, 14, 12)) if is_fuzzy else 1)
        for seed in range(map_count)
    ]
    label_maps = [create_image(np.moveaxis(label_map, 0, -1), SPACING, vector=True) for label_map in expected]
    result = regsure.overlap(label_maps, tolerance=2.5, first_label=1)

    def compute_expected_within(tolerance):
        offsets = np.moveaxis(np.mgrid[-3:4, -6:7, -9:10], 0, -1) * SPACING[::-1]
        ball = np.linalg.norm(offsets, axis=-1) <= tolerance + 1e-9

        def numerator(a, b):
            dilated_a, dilated_b = (
                ndimage.grey_dilation(label_map, footprint=ball, mode="constant") for label_map in (a, b)
            )
            return np.maximum(np.minimum(dilated_a, b), np.minimum(a, dilated_b))

        return compute_expected_overlap(expected, numerator=numerator)

    assert result.tolerance.tanimoto == approx(compute_expected_within(2.5)[0], abs=1e-9)
    assert [row.tolerance.tanimoto for row in result.labels] == approx(compute_expected_within(2.5)[1], abs=1e-9)
    for tolerance, value in result.tolerance.curve[::20]:
        assert value == approx(compute_expected_within(tolerance)[0], abs=1e-9)
    assert (
        compute_expected_within(result.tolerance.distance)[0]
        >= 0.95
        > compute_expected_within(result.tolerance.distance - 1e-6)[0]
    )


def test_the_overlap_distance_of_a_shift_is_that_shift():
    pair = [create_image(create_cube(start), SPACING) for start in (2, (5, 2, 2))]
    assert regsure.overlap(pair, tolerance=0, level=1).tolerance.distance == approx(7.5)
    assert regsure.overlap([create_cube(0), create_cube(0, value=2)], tolerance=1).tolerance.distance is None


def test_a_huge_tolerance_on_fuzzy_labels_is_refused():
    with pytest.raises(regsure.InputError, match="smaller tolerance"):
        regsure.overlap([0.5 * create_cube(0, shape=(70, 70, 70))] * 2, tolerance=500)
