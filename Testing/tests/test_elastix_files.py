"""elastix's parameter files are read as the ITK transforms that they describe."""

import numpy as np
import pytest
import SimpleITK as sitk

import regsure
from regsure import InputError
from transform_cases import (
    FIXED_POINTS,
    create_affine_transform,
    create_bspline,
    create_fixed_image,
    create_moving_image,
    map_with_itk,
)

CENTRE = (1, -12, 8)


def write_parameters(path, class_name, transform, **entries):
    entries = {"Transform": class_name, "TransformParameters": transform.GetParameters(), **entries}
    lines = ['// (Transform "comment")']
    for key, value in entries.items():
        lines.append(
            f'({key} "{value}")' if isinstance(value, str) else f"({key} {' '.join(map(str, np.ravel(value)))})"
        )
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines))
    return path


def describe_grid(image, prefix=""):
    direction = np.reshape(image.GetDirection(), (3, 3)).T
    entries = {
        "Size": image.GetSize(),
        "Spacing": image.GetSpacing(),
        "Origin": image.GetOrigin(),
        "Direction": direction,
    }
    return {prefix + key: value for key, value in entries.items()}


def write_bspline(path, bspline, **entries):
    entries |= describe_grid(bspline.GetCoefficientImages()[0], "Grid")
    return write_parameters(
        path, "BSplineTransform", bspline, BSplineTransformSplineOrder=bspline.GetOrder(), **entries
    )


def create_zyx_euler():
    transform = sitk.Euler3DTransform(CENTRE, 0.2, -0.15, 0.3, (4, -3, 2))
    transform.SetComputeZYX(True)
    return transform


@pytest.mark.parametrize(
    ("class_name", "transform", "entries"),
    [
        ("TranslationTransform", sitk.TranslationTransform(3, (4, -3, 2)), {}),
        ("EulerTransform", sitk.Euler3DTransform(CENTRE, 0.2, -0.15, 0.3, (4, -3, 2)), {}),
        ("EulerTransform", create_zyx_euler(), {"ComputeZYX": "true"}),
        ("EulerTransform", sitk.Euler2DTransform(CENTRE[:2], 0.3, (4, -3)), {}),
        ("SimilarityTransform", sitk.Similarity3DTransform(1.1, (0, 0.6, 0.8), 0.3, (4, -3, 2), CENTRE), {}),
        ("SimilarityTransform", sitk.Similarity2DTransform(1.1, 0.3, (4, -3), CENTRE[:2]), {}),
        ("AffineTransform", sitk.AffineTransform((1.1, 0.2, -0.1, 0.9), (4, -3), CENTRE[:2]), {}),
    ],
)
def test_linear_classes(class_name, transform, entries, tmp_path):
    dimension = transform.GetDimension()
    path = write_parameters(
        tmp_path / "p.txt", class_name, transform, CenterOfRotationPoint=CENTRE[:dimension], **entries
    )
    points = FIXED_POINTS[:, :dimension]
    np.testing.assert_allclose(map_with_itk(regsure.read_transform(path), points), map_with_itk(transform, points))


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("combination", ["Compose", "Add"])
def test_a_bspline_follows_its_initial_transform_after_the_directory_has_moved(order, combination, tmp_path):
    affine, bspline = create_affine_transform(), create_bspline(order)
    write_parameters(tmp_path / "TransformParameters.0.txt", "AffineTransform", affine, CenterOfRotationPoint=(0, 0, 0))
    path = write_bspline(
        tmp_path / "TransformParameters.1.txt",
        bspline,
        InitialTransformParameterFileName="C:\\former (1)\\TransformParameters.0.txt",
        HowToCombineTransforms=combination,
    )
    composed = map_with_itk(bspline, map_with_itk(affine))
    expected = composed if combination == "Compose" else map_with_itk(affine) + map_with_itk(bspline) - FIXED_POINTS
    np.testing.assert_allclose(map_with_itk(regsure.read_transform(path)), expected, atol=1e-9)


def test_a_relative_initial_path_starts_where_elastix_ran(tmp_path):
    for directory_name, shift in (("first", 1), ("second", 50)):
        write_parameters(
            tmp_path / directory_name / "0.txt", "TranslationTransform", sitk.TranslationTransform(2, (shift, 0))
        )
    path = tmp_path / "second" / "1.toml"
    path.write_text(
        'Transform = "TranslationTransform"\nTransformParameters = [0, 2]\n'
        'InitialTransformParametersFileName = "first/0.txt"'
    )
    assert regsure.read_transform(path).TransformPoint((0, 0)) == (1, 2)


def test_a_chain_cannot_repeat_an_initial_transform(tmp_path):
    shift = sitk.TranslationTransform(2, (1, 0))
    first = write_parameters(tmp_path / "0.txt", "TranslationTransform", shift)
    second = write_parameters(
        tmp_path / "1.txt", "TranslationTransform", shift, InitialTransformParameterFileName="0.txt"
    )
    with pytest.raises(InputError, match="apply twice"):
        regsure.read_transform([first, second])


def test_without_direction_cosines_an_identity_maps_voxel_axes_to_voxel_axes(tmp_path):
    fixed, moving = create_fixed_image(), create_moving_image()
    moving.SetOrigin(fixed.GetOrigin())
    moving.SetSpacing(fixed.GetSpacing())
    identity = sitk.TranslationTransform(3)
    path = write_parameters(
        tmp_path / "p.txt", "TranslationTransform", identity, UseDirectionCosines="false", **describe_grid(fixed)
    )
    mapped = regsure.read_transform(path, moving=moving).TransformPoint(fixed.TransformIndexToPhysicalPoint((3, 4, 5)))
    np.testing.assert_allclose(mapped, moving.TransformIndexToPhysicalPoint((3, 4, 5)))


@pytest.mark.parametrize(
    ("class_name", "entries", "message"),
    [
        ("BSplineStackTransform", {}, "elastix BSplineStackTransform"),
        ("AffineTransform", {"CenterOfRotationPoint": CENTRE}, "has 3 values, expected 12"),
        (
            "TranslationTransform",
            {"InitialTransformParameterFileName": "missing.txt"},
            "'missing.txt', which was not found",
        ),
        ("TranslationTransform", {"InitialTransformParameterFileName": "other.txt"}, "refer to each other"),
    ],
)
def test_unusable_parameter_files_are_refused(class_name, entries, message, tmp_path):
    identity = sitk.TranslationTransform(3)
    write_parameters(
        tmp_path / "other.txt", "TranslationTransform", identity, InitialTransformParameterFileName="p.txt"
    )
    with pytest.raises(InputError, match=message):
        regsure.read_transform(write_parameters(tmp_path / "p.txt", class_name, identity, **entries))
