"""Every registration keeps the meaning of the image that it resamples, and takes other tools' files."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import regsure
from regsure.cli import main
from regsure.images import field_resampling

TEXTURE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(48, 56)), 3)
TEXTURE /= TEXTURE.std()
OUTPUT_PATTERNS = {
    "rigid": "registered.*",
    "affine": "registered.*",
    "elastic": "warped.*",
    "group": "aligned/2_*",
    "motion": "corrected.*",
}


def create_labels(texture):
    return sitk.GetImageFromArray(np.array([0, 10, 40, 90], np.uint8)[np.digitize(texture, [-0.7, 0, 0.7])])


def create_segmentation(texture):
    segmentation = create_labels(texture)
    for key, value in {"ID": "S0", "Name": "liver", "LabelValue": "10", "Layer": "0", "Color": "1 0 0"}.items():
        segmentation.SetMetaData(f"Segment0_{key}", value)
    return segmentation


def create_colour_image(texture):
    channels = 128 + np.multiply.outer(texture.clip(-2, 2), [60, 30, -20])
    return sitk.GetImageFromArray(channels.astype(np.uint8), isVector=True)


def create_ct(texture):
    noise = np.random.default_rng(1).normal(0, 10, texture.shape)
    return sitk.GetImageFromArray((np.interp(texture, [-1, -0.8, 2], [-1000, 0, 400]) + noise).astype(np.int16))


def register_images(command, create_image, directory):
    """Register an image that is shifted by a fraction of a voxel and lacks its first columns; return its output."""
    paths = [str(directory / name) for name in ("first.nrrd", "second.nrrd")]
    sitk.WriteImage(create_image(TEXTURE), paths[0])
    moving = create_image(ndimage.shift(TEXTURE, (0.6, -1.4), mode="nearest")[:, 6:])
    moving.SetOrigin((6, 0))
    sitk.WriteImage(moving, paths[1])
    options = {"group": ["--aligned", "--model", "rigid"], "motion": ["--model", "rigid"]}.get(command, [])
    assert main([command, *paths, *options, "-o", str(directory / "out")]) in (0, 3)
    (path,) = (directory / "out").glob(OUTPUT_PATTERNS[command])
    output = sitk.ReadImage(path)
    return output[:, :, 1] if command == "motion" else output


@pytest.mark.parametrize("command", OUTPUT_PATTERNS)
def test_a_label_map_gets_no_new_values(command, tmp_path):
    output = register_images(command, create_labels, tmp_path)
    assert np.unique(sitk.GetArrayFromImage(output)).tolist() == [0, 10, 40, 90]


@pytest.mark.parametrize("command", OUTPUT_PATTERNS)
def test_colour_stays_colour(command, tmp_path):
    pixels = sitk.GetArrayFromImage(register_images(command, create_colour_image, tmp_path))[10:-10, 14:-10]
    assert np.corrcoef(pixels[..., 0].ravel(), pixels[..., 2].ravel())[0, 1] < -0.9


@pytest.mark.parametrize("command", OUTPUT_PATTERNS)
def test_outside_a_ct_is_air(command, tmp_path):
    assert (sitk.GetArrayFromImage(register_images(command, create_ct, tmp_path))[:, :3] == -1000).all()


@pytest.mark.parametrize("command", ["rigid", "elastic", "group"])
def test_a_segmentation_keeps_its_segments(command, tmp_path):
    output = register_images(command, create_segmentation, tmp_path)
    assert (output.GetMetaData("Segment0_Name"), output.GetMetaData("Segment0_Color")) == ("liver", "1 0 0")


def test_a_complex_image_keeps_its_phase():
    image = sitk.GetImageFromArray(((TEXTURE + 5) * (3 + 4j)).astype(np.complex64))
    result = regsure.register_rigid(image, image)
    np.testing.assert_allclose(np.angle(sitk.GetArrayFromImage(result.registered))[2:-2, 2:-2], np.angle(3 + 4j), 1e-5)


def test_a_registration_starts_from_voxel_indices_or_from_a_foreign_matrix(tmp_path):
    fixed, moving = sitk.GetImageFromArray(TEXTURE), sitk.GetImageFromArray(TEXTURE)
    moving.SetOrigin((200, -100))
    (tmp_path / "indices.txt").write_text("index\n2\n5 8\n40 30\n")
    (tmp_path / "affine.mat").write_text("1 0 -200\n0 1 100\n0 0 1\n")
    for start in ({"landmarks": (tmp_path / "indices.txt",) * 2}, {"initial": f"greedy:{tmp_path / 'affine.mat'}"}):
        mapped = regsure.register_rigid(fixed, moving, **start).transform.TransformPoint((20, 20))
        np.testing.assert_allclose(mapped, (220, -80), atol=0.05)


def test_the_transforms_of_a_motion_correction_apply_to_a_second_series_in_colour(tmp_path):
    textures = [ndimage.shift(TEXTURE, (0.8 * index, -index), mode="nearest") for index in range(4)]
    motion = regsure.correct_motion(textures, model="rigid")
    second_series = sitk.JoinSeries([create_colour_image(texture) for texture in textures])
    for transforms in (motion.transforms, motion.save(tmp_path / "out") / "transforms"):
        pixels = sitk.GetArrayFromImage(regsure.apply_to_image(transforms, second_series))
        assert pixels.shape == (4, *TEXTURE.shape, 3)
        assert (
            pixels[:, 8:-8, 8:-8].std(axis=0).mean() < 1 < 4 < sitk.GetArrayFromImage(second_series).std(axis=0).mean()
        )


def test_a_deformable_result_on_an_oblique_grid_takes_the_resampler_for_large_images(monkeypatch):
    images = [sitk.GetImageFromArray(ndimage.shift(TEXTURE, shift, np.float32, mode="nearest")) for shift in (0, 1.5)]
    for image in images:
        image.SetDirection((0.8, 0.6, 0.6, -0.8))
    result = regsure.register_elastic(*images)
    expected = sitk.GetArrayFromImage(sitk.Resample(images[1], images[0], result.transform))
    monkeypatch.setattr(field_resampling, "MIN_VOXEL_COUNT", 0)
    monkeypatch.delattr(sitk, "Resample")
    np.testing.assert_allclose(sitk.GetArrayFromImage(result.warped), expected, atol=1e-4)
