"""Chains, inverted steps, transforms for each frame, and export to other tools."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

import regsure
from regsure import InputError
from regsure.cli import main
from transform_cases import (
    FIXED_AFFINE,
    FIXED_INDICES,
    FIXED_POINTS,
    FIXED_SIZE,
    FIXED_TO_MOVING,
    MOVING_AFFINE,
    MOVING_SIZE,
    convert_to_fsl_coordinates,
    create_affine_transform,
    create_bspline,
    create_fixed_image,
    create_moving_image,
    create_warp,
    map_linearly,
    map_nonlinearly,
    map_with_itk,
)

FIXED, MOVING = create_fixed_image(), create_moving_image()
SHIFTS = [sitk.TranslationTransform(3, (1.5 * index, 0, -index)) for index in range(3)]


def assert_same_image(actual, expected):
    np.testing.assert_allclose(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected), atol=1e-4)
    np.testing.assert_allclose(actual.GetOrigin(), expected.GetOrigin(), atol=1e-4)


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture
def image_paths(tmp_path):
    paths = tmp_path / "fixed.nrrd", tmp_path / "moving.nrrd"
    for image, path in zip((FIXED, MOVING), paths, strict=True):
        sitk.WriteImage(image, path)
    return paths


def test_the_command_applies_a_chain_with_an_inverted_step_in_one_interpolation(image_paths, tmp_path):
    sitk.WriteImage(create_warp().GetDisplacementField(), tmp_path / "warp.nii.gz")
    sitk.WriteTransform(create_affine_transform().GetInverse(), tmp_path / "affine.mat")
    chain = [tmp_path / "warp.nii.gz", f"inverse:{tmp_path / 'affine.mat'}"]
    assert run_command("apply", *chain, image_paths[1], "--reference", image_paths[0], "-o", tmp_path / "out") == 0
    expected = sitk.Resample(MOVING, FIXED, sitk.CompositeTransform([create_affine_transform(), create_warp()]))
    assert_same_image(regsure.load_result(tmp_path / "out").content, expected)


@pytest.mark.parametrize("create_step", [create_warp, create_bspline])
def test_an_inverted_nonlinear_step_undoes_the_step(create_step):
    chain = regsure.compose_transforms([create_step(), FIXED_TO_MOVING])
    points = nib.affines.apply_affine(FIXED_AFFINE, FIXED_INDICES[::3, ::3, ::3].reshape(-1, 3))
    mapped = map_linearly(map_with_itk(create_step(), points))
    np.testing.assert_allclose(map_with_itk(chain, points), mapped, atol=1e-9)
    errors = np.linalg.norm(map_with_itk(regsure.compose_transforms([chain], invert=[True]), mapped) - points, axis=1)
    assert errors.mean() < 0.1
    assert errors.max() < 0.3
    np.testing.assert_allclose(regsure.apply_to_points(chain, mapped), points, atol=2e-3)


def test_a_chain_of_mixed_dimensions_is_refused():
    with pytest.raises(InputError, match=r"dimensions \[3, 2\]"):
        regsure.compose_transforms([FIXED_TO_MOVING, np.eye(3)])
    with pytest.raises(InputError, match="the transform 2D"):
        regsure.apply_to_image(np.eye(3), MOVING, FIXED)


@pytest.mark.parametrize("storage", ["list", "file", "directory", "array"])
def test_each_frame_gets_its_own_transform_after_a_shared_step(storage, tmp_path):
    for index, shift in enumerate(SHIFTS):
        sitk.WriteTransform(shift, tmp_path / f"frame-{index + 9}.tfm")
    sources = {
        "list": regsure.read_frame_transforms(SHIFTS),
        "directory": tmp_path,
        "file": tmp_path / ".all.tfm",
        "array": np.array([nib.affines.from_matvec(np.eye(3), shift.GetOffset()) for shift in SHIFTS]),
    }
    sources["file"].write_text("".join((tmp_path / f"frame-{index + 9}.tfm").read_text("utf-8") for index in range(3)))
    series = sitk.JoinSeries([MOVING * (index + 1) for index in range(3)], 0.0, 2.5)
    actual = regsure.apply_to_image([FIXED_TO_MOVING, sources[storage]], series, FIXED)
    assert actual.GetSpacing()[3] == 2.5
    for index, shift in enumerate(SHIFTS):
        expected = sitk.Resample(
            MOVING * (index + 1), FIXED, sitk.CompositeTransform([shift, create_affine_transform()])
        )
        assert_same_image(actual[:, :, :, index], expected)


def test_frame_transforms_are_never_mistaken_for_a_chain():
    frame_transforms = regsure.read_frame_transforms(SHIFTS)
    with pytest.raises(InputError, match="could be a chain"):
        regsure.apply_to_image(SHIFTS, sitk.JoinSeries([MOVING] * 3), FIXED)
    with pytest.raises(InputError, match="3 transforms, one for each frame, and the image has 4 frames"):
        regsure.apply_to_image(frame_transforms, sitk.JoinSeries([MOVING] * 4))
    with pytest.raises(InputError, match="3 transforms"):
        regsure.apply_to_points(frame_transforms, FIXED_POINTS)


@pytest.mark.parametrize("is_linear", [True, False])
@pytest.mark.parametrize(
    ("output_format", "names"),
    [
        ("itk", ("affine.mat", "composite.h5")),
        ("displacement-field", ("field.nrrd", "field.nii.gz")),
        ("elastix", ("parameters.txt", "parameters.txt")),
        ("fsl", ("flirt.mat", "warp.nii.gz")),
    ],
)
def test_every_output_format_is_read_back_without_naming_it(output_format, names, is_linear, tmp_path):
    chain = [FIXED_TO_MOVING] if is_linear else [create_warp(), FIXED_TO_MOVING]
    path = tmp_path / (names[0] if is_linear else names[1])
    regsure.write_transform(chain, path, format=output_format, fixed=FIXED, moving=MOVING)
    mapped = regsure.apply_to_points(path, FIXED_POINTS, direction="fixed-to-moving", fixed=FIXED, moving=MOVING)
    np.testing.assert_allclose(mapped, (map_linearly if is_linear else map_nonlinearly)(FIXED_POINTS), atol=1e-4)


def test_nested_composite_transforms_are_written_flat(tmp_path):
    for name, inner_step in (("linear.mat", SHIFTS[1]), ("nonlinear.h5", create_warp())):
        nested = sitk.CompositeTransform([create_affine_transform(), sitk.CompositeTransform([SHIFTS[2], inner_step])])
        written = sitk.ReadTransform(regsure.write_transform(nested, tmp_path / name))
        np.testing.assert_allclose(map_with_itk(written), map_with_itk(nested))


def test_the_command_writes_a_relative_fnirt_warp(image_paths, tmp_path):
    sitk.WriteTransform(sitk.CompositeTransform([create_affine_transform(), create_warp()]), tmp_path / "in.h5")
    options = ["--format", "fsl", "--fixed", image_paths[0], "--moving", image_paths[1]]
    assert run_command("convert-transform", tmp_path / "in.h5", *options, "-o", tmp_path / "warp.nii.gz") == 0
    warp = nib.load(tmp_path / "warp.nii.gz")
    points = nib.affines.apply_affine(FIXED_AFFINE, FIXED_INDICES)
    expected = convert_to_fsl_coordinates(map_nonlinearly(points), MOVING_AFFINE, MOVING_SIZE)
    expected -= convert_to_fsl_coordinates(points, FIXED_AFFINE, FIXED_SIZE)
    assert warp.header["intent_code"] == 2006
    np.testing.assert_allclose(warp.get_fdata(), expected, atol=1e-4)
    np.testing.assert_allclose(warp.affine, np.diag([-1, -1, 1, 1]) @ FIXED_AFFINE, atol=1e-5)


def test_writing_replaces_neither_an_input_nor_an_existing_file(image_paths, tmp_path):
    with pytest.raises(InputError, match="belongs to an input"):
        regsure.write_transform(FIXED_TO_MOVING, image_paths[0], fixed=image_paths[0], overwrite=True)
    (tmp_path / "parameters.txt").write_text("earlier")
    with pytest.raises(InputError, match="exists"):
        regsure.write_transform(create_warp(), tmp_path / "parameters.txt", format="elastix")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fixed.nrrd", "moving.nrrd", "parameters.txt"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("spline.mat", {}, r"\.h5 or \.tfm"),
        ("field.nii.gz", {}, "Give `fixed`"),
        ("warp.nii.gz", {"format": "fsl", "fixed": FIXED}, "both `fixed`"),
        ("warp.mat", {"format": "fsl", "fixed": FIXED, "moving": MOVING}, r"\.nii\.gz"),
    ],
)
def test_an_output_that_cannot_hold_the_transform_is_refused(name, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        regsure.write_transform(create_bspline(), tmp_path / name, **options)


def test_a_cropped_segmentation_does_not_define_the_grid_of_an_fsl_matrix(tmp_path):
    path = regsure.write_transform(FIXED_TO_MOVING, tmp_path / "flirt.mat", format="fsl", fixed=FIXED, moving=MOVING)
    segmentation = (MOVING > 0.5)[3:, 2:, 1:]
    segmentation.SetMetaData("Segment0_ID", "Segment_1")
    with pytest.raises(InputError, match="needs the moving image"):
        regsure.apply_to_image(path, segmentation, FIXED)
    expected = sitk.Resample(segmentation, FIXED, create_affine_transform(), sitk.sitkNearestNeighbor)
    assert_same_image(regsure.apply_to_image(path, segmentation, FIXED, moving=MOVING), expected)
