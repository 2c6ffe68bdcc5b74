"""Resampled outputs keep their meaning: label values, segments, colour, and air outside a CT."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import regsure
from regsure.images import field_resampling
from regsure.images.grid import Grid
from regsure.images.image_content import is_ct, is_label_map
from transform_cases import MOVING_AFFINE, create_affine_transform, create_fixed_image, create_image, create_warp

SHAPE = (24, 28, 32)
SUBVOXEL_SHIFT = sitk.TranslationTransform(3, (0.4, -0.3, 0.45))


def create_noise(sigma=0.0, seed=0, shape=SHAPE):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return noise / noise.std()


def create_parcellation(parcel_count, shape=SHAPE):
    generator = np.random.default_rng(0)
    is_seed = np.zeros(shape, bool)
    is_seed.flat[generator.choice(is_seed.size, parcel_count, replace=False)] = True
    nearest_seed = ndimage.distance_transform_edt(~is_seed, return_distances=False, return_indices=True)
    return np.unique(np.ravel_multi_index(nearest_seed, shape), return_inverse=True)[1].astype(np.int32)


def create_seed_voxels():
    labels = np.zeros(SHAPE, np.uint8)
    labels[2:22:4, 3:23:4, 5] = np.arange(1, 26).reshape(5, 5)
    return labels


def create_ct():
    return (np.where(create_noise(3) > 0, 40, -1000) + 15 * create_noise(seed=1)).astype(np.int16)


LABEL_MAPS = {
    "large regions": lambda: create_parcellation(12),
    "parcels two voxels wide": lambda: 1000 + 3 * create_parcellation(3000),
    "floats with rounding errors": lambda: create_parcellation(30).astype(np.float32) * np.float32(0.99999),
    "floats with NaN": lambda: np.where(create_noise(3) > 1, np.nan, create_parcellation(30)),
    "unrelated thick slices": lambda: np.random.default_rng(0).permutation(create_parcellation(200)),
    "isolated voxels": create_seed_voxels,
    "speckled mask": lambda: (create_noise() > 0).astype(np.uint8),
}
INTENSITY_IMAGES = {
    "low noise": lambda: np.rint(100 + np.linspace(0, 9, SHAPE[-1]) + 0.7 * create_noise()).astype(np.uint8),
    "photon counts": lambda: np.random.default_rng(0).poisson(2, SHAPE).astype(np.int16),
    "probabilities with plateaus": lambda: (128 + 400 * create_noise(3)).clip(0, 255).astype(np.uint8),
    "duplicated slices": lambda: (500 + 50 * create_noise()).astype(np.int16).repeat(4, axis=0),
    "diffusivities": lambda: 5e-4 + 1e-4 * create_noise(2),
    "CT": create_ct,
    "CT with repeated voxels": lambda: np.kron(create_ct()[:12, :12, :12], np.ones((3, 3, 3), np.int16)),
}


@pytest.mark.parametrize("name", LABEL_MAPS)
def test_label_maps_are_recognised(name):
    assert is_label_map(sitk.GetImageFromArray(LABEL_MAPS[name]()))


@pytest.mark.parametrize("name", INTENSITY_IMAGES)
def test_intensity_images_are_not_label_maps(name):
    assert not is_label_map(sitk.GetImageFromArray(INTENSITY_IMAGES[name]()))


def test_only_hounsfield_units_are_ct():
    padded_ct = create_ct()
    padded_ct[:12] = -1500
    soft_tissue_ct = np.where(create_noise(3) > 0, 50, -100) + 12 * create_noise(seed=1)
    phase_image = np.random.default_rng(0).uniform(-4096, 4096, SHAPE)
    arrays = [create_ct(), padded_ct, soft_tissue_ct, phase_image, 400 * create_noise(), 60 * create_noise()]
    arrays.append(np.where(create_noise(3) > 1, -100, create_parcellation(5)))
    assert [is_ct(sitk.GetImageFromArray(array)) for array in arrays] == [True] * 3 + [False] * 4


def test_explicit_interpolation_and_fill_override_the_defaults():
    labels, ct = sitk.GetImageFromArray(10 * create_parcellation(12)), sitk.GetImageFromArray(create_ct())
    default = regsure.apply_to_image(SUBVOXEL_SHIFT, labels, labels)
    linear = regsure.apply_to_image(SUBVOXEL_SHIFT, labels, labels, interpolation="linear")
    assert not (sitk.GetArrayFromImage(default) % 10).any()
    assert (sitk.GetArrayFromImage(linear) % 10).any()
    assert regsure.apply_to_image(SUBVOXEL_SHIFT, ct[4:], ct)[0, 5, 5] == -1000
    assert regsure.apply_to_image(SUBVOXEL_SHIFT, ct[4:], ct, fill=0)[0, 5, 5] == 0


def test_a_blank_first_frame_does_not_set_the_defaults_of_a_series():
    ct = sitk.GetImageFromArray(create_ct())
    series = regsure.apply_to_image(SUBVOXEL_SHIFT, sitk.JoinSeries([0 * ct[4:], ct[4:]]), ct)
    expected = sitk.Resample(ct[4:], ct, SUBVOXEL_SHIFT, sitk.sitkLinear, -1000)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(series)[1], sitk.GetArrayFromImage(expected))


def test_a_fill_value_that_the_pixel_type_cannot_hold_is_refused():
    image = sitk.GetImageFromArray(create_seed_voxels())
    with pytest.raises(regsure.InputError, match="uint8"):
        regsure.apply_to_image(SUBVOXEL_SHIFT, image, image, fill=-1000)


@pytest.mark.parametrize(("pixel_type", "tolerance"), [(sitk.sitkInt16, 1), (sitk.sitkFloat32, 0.05)])
def test_the_resampler_for_large_images_reproduces_itk(pixel_type, tolerance, monkeypatch):
    monkeypatch.setattr(field_resampling, "MIN_VOXEL_COUNT", 0)
    image = sitk.Cast(create_image(create_ct().T, MOVING_AFFINE), pixel_type)
    field_grid = Grid.from_image(create_fixed_image())
    output_grid = field_grid.regrid((30, 40, 44), (-1.3, -2.1, -0.9), np.array([0.41, 0.43, 0.39]))
    transform = sitk.CompositeTransform([create_affine_transform(), create_warp()])
    actual = field_resampling.resample_through_parallel_field(image, output_grid, transform, -1000)
    expected = sitk.Resample(image, actual, transform, sitk.sitkLinear, -1000)
    assert actual.GetPixelID() == pixel_type
    assert np.abs(sitk.GetArrayFromImage(actual - expected)).max() <= tolerance
    assert np.abs(sitk.GetArrayFromImage(actual - expected)).mean() < 0.01
    assert field_resampling.resample_through_parallel_field(image, Grid.from_image(image), transform, 0) is None
