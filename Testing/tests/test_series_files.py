"""Time series in formats other than DICOM."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile

from image_cases import stack_frames
from regsure import InputError, read_image
from regsure.files.series import read_series

VOLUMES = np.random.default_rng(0).integers(0, 900, (3, 4, 6, 5)).astype(np.uint16)


def test_nifti_times_in_milliseconds_become_seconds(tmp_path):
    image = nibabel.Nifti1Image(VOLUMES.T, np.diag([2, 3, 4, 1]))
    image.header.set_zooms((2, 3, 4, 1500))
    image.header.set_xyzt_units("mm", "msec")
    image.to_filename(tmp_path / "series.nii")
    for series in map(read_series, (tmp_path / "series.nii", image)):
        np.testing.assert_array_equal(stack_frames(series), VOLUMES)
        np.testing.assert_allclose(series.times, [0, 1.5, 3])
        assert series.read_frame(1).GetSpacing() == (2, 3, 4)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(tmp_path / "series.nii#frame=2")), VOLUMES[2])


def test_a_4d_file_of_one_frame_is_one_volume(tmp_path):
    nibabel.Nifti1Image(VOLUMES[:1].T, np.eye(4)).to_filename(tmp_path / "one.nii")
    np.testing.assert_array_equal(stack_frames(read_series([tmp_path / "one.nii"])), VOLUMES[:1])


@pytest.mark.parametrize("direction", [(1, 0, 0, 0, 1, 0, 0, 0, 1), (1, 0, 0, 0, 0, 1, 0, -1, 0)])
def test_a_third_axis_is_time_and_joining_restores_the_geometry(direction):
    image = sitk.GetImageFromArray(VOLUMES[0])
    image.SetDirection(direction)
    image.SetSpacing((2, 3, 7))
    series = read_series(image)
    np.testing.assert_array_equal(stack_frames(series), VOLUMES[0])
    assert series.read_frame(0).GetSpacing() == (2, 3)
    assert series.join_frames([series.read_frame(index) for index in range(4)]).GetDirection() == direction


def test_colour_frames_become_grey_and_a_list_keeps_its_order(tmp_path):
    grey = (VOLUMES[0] // 4).astype(np.uint8)
    colour = sitk.GetImageFromArray(np.stack([grey] * 3, axis=-1), isVector=True)
    paths = [tmp_path / name for name in ("d.png", "c.png", "b.png", "a.png")]
    sitk.WriteImage(colour, [str(path) for path in paths])
    for source in (colour, paths):
        np.testing.assert_array_equal(stack_frames(read_series(source)), grey)


@pytest.mark.parametrize(("unit", "expected_times"), [("ms", [0, 0.5, 2]), ("min", [0, 30000, 120000])])
def test_the_index_of_a_sequence_becomes_seconds(unit, expected_times, tmp_path):
    header = (
        "NRRD0005\ntype: ushort\ndimension: 4\nsizes: 3 5 6 4\nendian: little\nencoding: raw\nspace: LPS\n"
        "space directions: none (1,0,0) (0,1,0) (0,0,1)\nkinds: list domain domain domain\n"
        f'units: "{unit}" "" "" ""\naxis 0 index values:=0 500 2000\n\n'
    )
    path = tmp_path / "series.seq.nrrd"
    path.write_bytes(header.encode() + np.moveaxis(VOLUMES, 0, -1).tobytes())
    series = read_series(path)
    np.testing.assert_array_equal(stack_frames(series), VOLUMES)
    np.testing.assert_allclose(series.times, expected_times)
    with pytest.raises(InputError, match="series of 3 frames"):  # Three unsigned components are otherwise RGB.
        read_image(path)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(f"{path}#frame=1")), VOLUMES[1])


@pytest.mark.parametrize(
    ("variant", "axes", "metadata"),
    [
        ("imagej", "TZYX", {"finterval": 2}),
        ("imagej", "TYX", {"finterval": 2000, "tunit": "ms"}),
        ("ome", "ZTYX", {"TimeIncrement": 2}),
        ("ome", "TYX", {"Plane": {"DeltaT": [0, 2, 4]}}),
    ],
)
def test_the_time_axis_of_a_tiff_hyperstack_gives_the_frames(variant, axes, metadata, tmp_path):
    expected = VOLUMES if "Z" in axes else VOLUMES[:, 0]
    pages = np.moveaxis(expected, 0, axes.index("T"))
    options = {variant: True, "metadata": {"axes": axes, **metadata}, "photometric": "minisblack"}
    tifffile.imwrite(tmp_path / "stack.tif", pages, **options)
    series = read_series(tmp_path / "stack.tif")
    np.testing.assert_array_equal(stack_frames(series), expected)
    np.testing.assert_allclose(series.times, [0, 2, 4])


@pytest.mark.parametrize(("metadata", "expected_frame_count"), [({"spacing": 2}, 1), ({}, 4)])
def test_a_tiff_stack_is_a_volume_if_it_has_a_slice_spacing(metadata, expected_frame_count, tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", VOLUMES[0], imagej=True, metadata={"axes": "ZYX", **metadata})
    assert read_series(tmp_path / "stack.tif").frame_count == expected_frame_count


def test_too_many_frames_are_refused_from_the_header(tmp_path):
    header = "NRRD0004\ntype: short\ndimension: 4\nsizes: 64 64 64 2001\nendian: little\nencoding: raw\n\n"
    (tmp_path / "long.nrrd").write_text(header)
    with pytest.raises(InputError, match="2,001 frames, over the limit"):
        read_series(tmp_path / "long.nrrd")
